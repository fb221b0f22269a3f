"""A tensor argument of a substrate: its shape, and the values that it may hold."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal, get_args

from kernelmut.substrate.sizes import size_of

Domain = Literal["real", "positive", "sign", "index", "mask", "zero", "offsets", "lengths", "counts", "code"]
Structure = Literal["upper", "lower", "symmetric", "softmax", "sorted"]
Initialiser = Literal["ones", "zeros", "fan-in"]
Distinctness = Literal["all", "row"]
SEGMENT_DOMAINS = ("offsets", "lengths", "counts")
FLOAT8_DTYPES = ("float8_e4m3fn", "float8_e5m2")
INTEGER_DTYPES = ("int64", "int32", "int16", "int8", "uint8", "uint16", "uint32", "uint64")
FIXED_DTYPES = ("float64", "float32", "float16", "bfloat16", *FLOAT8_DTYPES, *INTEGER_DTYPES)
SAVED = "saved_"
"""Starts the name of a generator that loads the example's own values."""


@dataclass(frozen=True)
class Tensor:
    """A tensor argument. Each entry of its shape names a dimension or an integer option.

    An entry may also be a whole number, or follow from other sizes: `groups*channels`, `seqs+1`, `cols//2` or
    `cdiv(cols, group)`.
    """

    shape: Sequence[str]
    domain: Domain = "real"
    """The legal values: `real`, `positive`, `sign` (-1 or +1), `mask`, `zero`, or one of five integer kinds.

    An `index` is less than `below`. `offsets` rise from 0 to `upto`, `counts` sum to it, and `lengths` are at
    most it. A `code` has any bits of its dtype, as quantised or packed weights do.
    """
    below: str | None = None
    """For an `index`: the size that it is less than."""
    initialiser: Initialiser | None = None
    """Marks the tensor as a weight, and says how it is initialised: `ones`, `zeros` or `fan-in`."""
    fan_in: Sequence[str] = ()
    """For `fan-in`: the weight is uniform within +-1 / sqrt(n), where n is the product of these sizes."""
    structure: Structure | None = None
    """`upper`, `lower` or `symmetric` in the last two axes, or a `softmax` or `sorted` along the last."""
    dtype: str | None = None
    """A fixed dtype for this tensor, which overrides the probe's dtype."""
    # The fields below are left out of `repr`, because `check` keys its saved failures by the `repr`.
    upto: str | None = field(default=None, repr=False, kw_only=True)
    """For `offsets`, `counts` and `lengths`: the size of the axis that they describe."""
    least: int = field(default=0, repr=False, kw_only=True)
    """For `offsets`, `counts` and `lengths`: the shortest legal segment. With 0, some are empty."""
    distinct: Distinctness | None = field(default=None, repr=False, kw_only=True)
    """For an `index`: no value repeats in `all` of it, as in a page table, or in a `row`, as in routing."""
    sentinel: int | None = field(default=None, repr=False, kw_only=True)
    """For an `index`: a further value that some entries take, such as -100 for an ignored label."""
    generator: str | None = field(default=None, repr=False, kw_only=True)
    """A function of the declaring file that makes this tensor, for values that no domain describes.

    It gets the sizes by name, CPU copies of the earlier tensors by name, and a seeded `torch.Generator`.
    """
    generator_code: str | None = field(default=None, repr=False, kw_only=True)
    """The source of `generator` and of what it uses. It is filled in when the declaration is read."""

    @property
    def is_real(self) -> bool:
        """Whether its elements are floats that vary continuously. An 8-bit float is a code, and does not."""
        is_code = self.dtype in FLOAT8_DTYPES or (self.generator and self.dtype in INTEGER_DTYPES)
        return self.domain in ("real", "positive") and not is_code

    @property
    def bound(self) -> str | None:
        """The size that its values refer to, if they are indices or describe segments."""
        return self.below or self.upto

    @property
    def is_related(self) -> bool:
        """Whether its values must be drawn together, as offsets, distinct slots or a generator's must."""
        return bool(self.upto or self.distinct or self.generator) or self.sentinel is not None

    @property
    def is_saved(self) -> bool:
        """Whether its generator loads the values of an example call."""
        return (self.generator or "").startswith(SAVED) and "torch.load(" in (self.generator_code or "")

    def plain_bound(self, extents: Mapping[str, int]) -> int:
        """The bound of an integer index whose elements are drawn independently. 0 for any other tensor."""
        is_plain = not self.is_related and self.dtype in (None, *INTEGER_DTYPES)
        return size_of([self.below], extents) if self.below and is_plain else 0

    def dtype_in(self, probe_dtype: str) -> str:
        """Its dtype in a probe whose floats are of `probe_dtype`."""
        return self.dtype or ("int64" if self.bound else "bool" if self.domain == "mask" else probe_dtype)

    def check(self, name: str) -> None:
        """Raise `ValueError` if the fields contradict each other."""
        require_choice(f"the domain of '{name}'", self.domain, get_args(Domain))
        require_choice(f"the initialiser of '{name}'", self.initialiser, (None, *get_args(Initialiser)))
        require_choice(f"the dtype of '{name}'", self.dtype, (None, *FIXED_DTYPES))
        require_choice(f"the structure of '{name}'", self.structure, (None, *get_args(Structure)))
        require_choice(f"`distinct` of '{name}'", self.distinct, (None, *get_args(Distinctness)))
        if self.structure == "symmetric" and (len(self.shape) < 2 or len(set(self.shape[-2:])) > 1):
            raise ValueError(f"tensor '{name}' is symmetric, so its last two axes must be one dimension")
        if (self.domain == "index") != (self.below is not None):
            raise ValueError(f"tensor '{name}' needs `below` exactly when its domain is 'index'")
        if (self.domain in SEGMENT_DOMAINS) != (self.upto is not None):
            raise ValueError(f"tensor '{name}' needs `upto` exactly when it holds offsets, counts or lengths")
        if self.least < 0 or (self.least and not self.upto):
            raise ValueError(f"`least` of '{name}' is for offsets, counts or lengths, and is not negative")
        if (self.distinct or self.sentinel is not None) and self.domain != "index":
            raise ValueError(f"tensor '{name}' has `distinct` or `sentinel`, so its domain must be 'index'")
        if self.domain in ("offsets", "counts") and len(self.shape) != 1:
            raise ValueError(f"tensor '{name}' holds {self.domain}, so it must have one axis")
        if self.domain == "code":
            require_choice(f"the dtype of the codes in '{name}'", self.dtype, INTEGER_DTYPES)

    def shortfall(self, extents: Mapping[str, int]) -> str | None:
        """Why no values are legal at these sizes, or None if some are."""
        shape = [size_of([size], extents) for size in self.shape]
        if min(shape, default=0) < 0:
            return f"its shape is {shape}"
        if not self.bound:
            return None
        room, count = size_of([self.bound], extents), size_of(self.shape, extents)
        if self.domain == "offsets" and count < 2:
            return "offsets need at least two entries"
        needed = {
            "offsets": (count - 1) * self.least,
            "counts": count * self.least,
            "lengths": self.least,
            "index": {None: 1, "all": count, "row": shape[-1] if shape else 1}[self.distinct],
        }[self.domain]
        return f"{self.bound} is {room}, and must be at least {needed}" if room < needed else None


def require_choice(what: str, value: object, choices: Sequence[object]) -> None:
    """Raise `ValueError` unless the value is one of the choices."""
    if value not in choices:
        raise ValueError(f"{what} is {value!r}, not one of {', '.join(map(repr, choices))}")
