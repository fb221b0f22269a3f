"""Find which edge values a reference's inputs are meant to accept, and insert them into probes.

A reference returns something for almost any input. So an edge value is tried only where the reference's
operators give it a meaning, as softmax does for -inf.
"""

import contextlib
import math
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch

from kernelmut.spec.probes.layouts import strides_of
from kernelmut.spec.probes.pool import INITIAL, probe_of
from kernelmut.spec.probes.recipe import EMPTY_SEGMENTS, MINUS_INFINITY, SENTINELS, WIDE_INTEGERS, Values
from kernelmut.spec.probes.shapes import sharp_sizes
from kernelmut.spec.targets.target import Target
from kernelmut.worker.inputs import LARGEST_HOST_DRAW, draw_inputs, keyword_options
from kernelmut.worker.low_bit import computable, is_code
from kernelmut.worker.models.bounds import LABEL_LOSSES, CheckingBounds
from kernelmut.worker.oracle.arithmetic import operator_name
from kernelmut.worker.oracle.exact import flatten_outputs
from kernelmut.worker.standalone import logit_mask, scattered
from kernelmut.worker.torch_compat.dispatch import EagerDispatchMode
from kernelmut.worker.torch_compat.trees import tree_leaves

_ORDERING = frozenset(["sort", "topk", "max", "min", "amax", "amin", "argmax", "argmin", "cummax", "cummin"])
_TAKING_MASKS = frozenset(
    [
        *("_softmax", "_safe_softmax", "_log_softmax", "logsumexp", "logaddexp", "_logcumsumexp"),
        *("sort", "topk", "max", "amax", "argmax", "cummax"),
    ]
)
_COPIES = ("clone", "_to_copy")
_DEFAULT_IGNORED_LABEL = -100
_COMPARISONS = ("eq", "ne", "ge", "gt", "le", "lt")
_TESTS_OF_SIGN = (("ge", 0), ("lt", 0), ("gt", -1), ("le", -1))
_SIGNED = (torch.int8, torch.int16, torch.int32, torch.int64)
_OFTEN, _RARELY = 1 / 4, 1 / 64
Run = Callable[[Sequence[torch.Tensor]], list[torch.Tensor]]
"""A function from the reference's input tensors to its outputs."""


@dataclass(frozen=True)
class EdgeValues:
    """The inputs that may hold -inf, a sentinel or wide integers, by their positions."""

    masked: Collection[int] = ()
    """The inputs that are logits or scores, in which -inf masks an element out."""
    sentinels: Mapping[int, int] = field(default_factory=dict)
    """The sentinel, such as an ignored label, of each integer input that the reference tests for one."""
    keys: Collection[int] = ()
    """The integer inputs that the reference only sorts or takes extremes of, so that any value is legal."""
    takes_empty_segments: bool = False
    infinite: Sequence[int] = ()
    """The float inputs that the reference tests for +inf, which is their sentinel."""

    @property
    def kinds(self) -> list[str]:
        found = {
            MINUS_INFINITY: self.masked,
            SENTINELS: self.sentinels or self.infinite,
            WIDE_INTEGERS: self.keys,
        }
        kinds = [kind for kind, positions in found.items() if positions]
        return [*kinds, EMPTY_SEGMENTS] if self.takes_empty_segments else kinds

    def applied(self, kind: str, tensors: Sequence[torch.Tensor], seed: int) -> list[torch.Tensor]:
        """The tensors, with this kind of edge value in those that take it."""
        changed = list(tensors)
        for at, x in enumerate(tensors):
            if kind == MINUS_INFINITY and at in self.masked:
                changed[at] = x.masked_fill(
                    logit_mask(x.shape, _generator(x, seed + at)).to(x.device), -math.inf
                )
            elif kind == SENTINELS and at in self.sentinels:
                changed[at] = x.masked_fill(_some(x, seed + at, _OFTEN), self.sentinels[at])
            elif kind == SENTINELS and at in self.infinite:
                # Two inputs that are infinite in the same place may leave the answer undefined.
                turns = torch.arange(x.numel(), device=x.device).view(x.shape) + seed
                is_own_turn = turns % (len(self.infinite) + 1) == self.infinite.index(at)
                changed[at] = x.masked_fill(is_own_turn, math.inf)
            elif kind == WIDE_INTEGERS and at in self.keys:
                changed[at] = _wide_integers(x, seed + at)
        return changed


def find_edge_values(
    run: Run, tensors: Sequence[torch.Tensor], free: Collection[int], *, names_ignored_label: bool
) -> EdgeValues:
    """Run a reference to find which of its inputs accept edge values.

    Only the inputs at the `free` positions, which are drawn anew for each probe, are considered.
    """
    integers = {at: tensors[at] for at in free if tensors[at].dtype in _SIGNED}
    with _IntegerUses(integers, names_ignored_label) as uses, _MaskUses() as own:
        run(tensors)
    floats = [at for at in free if tensors[at].is_floating_point() and not is_code(tensors[at].dtype)]
    masked = [at for at in floats if own.has_operator and _takes_masks(run, tensors, [at], own.masked)]
    if len(masked) > 1 and not _takes_masks(run, tensors, masked, own.masked):
        masked = masked[:1]
    infinite = [
        at for at in floats if own.tests_for_infinity and _takes_infinity(run, tensors, at, own.infinite)
    ]
    return EdgeValues(masked, uses.sentinels, sorted(uses.ordered - uses.used_otherwise), infinite=infinite)


def declared_edge_values(
    target: Target, reference: Callable[..., object], device: torch.device
) -> EdgeValues:
    """The edge values that a substrate's reference gives a meaning to."""
    substrate, probe = target.substrate, probe_of(target, sharp_sizes(target), Values("normal"), INITIAL)
    free = [
        at
        for at, (name, tensor) in enumerate(substrate.tensors.items())
        if (tensor.domain, tensor.structure) in (("real", None), ("index", None))
        and not (tensor.initialiser or tensor.is_related or name in substrate.writes)
    ]

    def run(tensors: Sequence[torch.Tensor]) -> list[torch.Tensor]:
        return flatten_outputs(reference(*(x.clone() for x in tensors), **keyword_options(substrate, probe)))

    code = str(target.project.normal_form()) if target.project else target.source
    found = EdgeValues()
    with contextlib.suppress(Exception), CheckingBounds():
        tensors = draw_inputs(substrate, probe, device)
        found = find_edge_values(run, tensors, free, names_ignored_label="ignore_index" in code)
    # The schema gives each index its range, so there are no wide integers.
    return replace(found, keys=())


def laid_out(x: torch.Tensor, layout: str, position: int) -> torch.Tensor:
    """A copy of the input at this position, in another layout."""
    strides = strides_of(x.shape, layout, position)
    return torch.empty_strided(x.shape, strides, dtype=x.dtype, device=x.device).copy_(x)


def as_views(tensors: Sequence[torch.Tensor], layout: str, dense: Collection[int]) -> list[torch.Tensor]:
    """The tensors, with the main operands in this layout, apart from those at the `dense` positions.

    The main operands are the float inputs that have as many axes as the first float input.
    """
    axes = next((x.dim() for x in tensors if x.is_floating_point()), None)
    return [
        laid_out(x, layout, at) if x.is_floating_point() and x.dim() == axes and at not in dense else x
        for at, x in enumerate(tensors)
    ]


def with_nan(x: torch.Tensor, seed: int) -> torch.Tensor:
    """A copy of a tensor with NaN in a few elements."""
    return x.masked_fill(_some(x, seed, _RARELY), math.nan)


def _takes_masks(run: Run, tensors: Sequence[torch.Tensor], positions: Sequence[int], own: int) -> bool:
    """Whether -inf in the inputs at `positions` reaches a softmax or the like, and leaves no NaN in outputs.

    `own` is how many -inf elements reach such operators anyway, as from the reference's causal mask.
    """
    with contextlib.suppress(Exception):
        masked = EdgeValues(masked=positions).applied(MINUS_INFINITY, tensors, 0)
        with _MaskUses() as uses:
            outputs = run(masked)
        return uses.masked > own and not any(computable(y).isnan().any() for y in outputs)
    return False


def _takes_infinity(run: Run, tensors: Sequence[torch.Tensor], at: int, own: int) -> bool:
    """Whether +inf in an input meets a test for that value, and leaves the outputs finite.

    `own` is how many elements of +inf meet such tests anyway.
    """
    with contextlib.suppress(Exception):
        marked = EdgeValues(infinite=[at]).applied(SENTINELS, tensors, 0)
        with _MaskUses() as uses:
            outputs = run(marked)
        return uses.infinite > own and all(computable(y).isfinite().all() for y in outputs)
    return False


class _MaskUses(EagerDispatchMode):
    """Counts the -inf that reaches a softmax, a maximum or the like, and the +inf that is tested for."""

    has_operator = tests_for_infinity = False
    masked = infinite = 0

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = operator_name(func)
        if name == "isposinf" or (name == "eq" and isinstance(args[1], float) and args[1] == math.inf):
            self.tests_for_infinity = True
            self.infinite += int(computable(args[0]).isposinf().sum())
        if name in _TAKING_MASKS or "attention" in name:
            floats = (x for x in _tensors(args, kwargs) if x.is_floating_point())
            self.has_operator = True
            self.masked += sum(int(computable(x).isneginf().sum()) for x in floats)
        return func(*args, **kwargs or {})


class _IntegerUses(EagerDispatchMode):
    """Notes what is done with some integer tensors, and with their views and copies."""

    def __init__(self, tensors: Mapping[int, torch.Tensor], names_ignored_label: bool) -> None:
        super().__init__()
        self._names_ignored_label = names_ignored_label
        self._origins = {x.untyped_storage().data_ptr(): (at, x) for at, x in tensors.items()}
        """For each storage address, the position of the input that it comes from, and a tensor in it.

        Holding the tensor stops the address from being reused.
        """
        self._compared_with: dict[int, set[int | None]] = defaultdict(set)
        """For each input, the constants that it is tested for. None marks a test that names no sentinel."""
        self.ordered: set[int] = set()
        self.used_otherwise: set[int] = set()

    @property
    def sentinels(self) -> dict[int, int]:
        """The sentinel of each input that is tested for exactly one constant.

        An input that is compared with several constants, as in a count for each class, has no sentinel.
        """
        single = {at: found for at, found in self._compared_with.items() if len(found) == 1}
        return {at: value for at, found in single.items() for value in found if value is not None}

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **kwargs or {})
        for x in _tensors(args, kwargs):
            if origin := self._origins.get(x.untyped_storage().data_ptr()):
                self._note(origin[0], x, func, args, result)
        return result

    def _note(self, at: int, x: torch.Tensor, func: Any, args: Any, result: Any) -> None:
        name = operator_name(func)
        first = next(iter(_tensors(result)), None)
        is_carried = name in _COPIES or (name in _ORDERING and not name.startswith("arg"))
        if is_carried and first is not None and first.dtype in _SIGNED:
            self._origins[first.untyped_storage().data_ptr()] = at, first
        if name in _ORDERING:
            self.ordered.add(at)
        elif not ((func.is_view or is_carried) and first is not None and first.dtype == x.dtype):
            self.used_otherwise.add(at)
        for value in self._singled_out(name, x, args):
            limits = torch.iinfo(x.dtype)
            self._compared_with[at].add(value if value is None or limits.min <= value <= limits.max else None)

    def _singled_out(self, name: str, x: torch.Tensor, args: Any) -> Iterator[int | None]:
        if name in LABEL_LOSSES and (self._names_ignored_label or args[4] != _DEFAULT_IGNORED_LABEL):
            yield int(args[4])
        elif name == "embedding" and len(args) > 2 and args[2] >= 0:
            yield int(args[2])
        elif name in _COMPARISONS and args[0] is x and type(args[1]) is int:
            if name in ("eq", "ne"):
                yield args[1]
            else:
                yield -1 if (name, args[1]) in _TESTS_OF_SIGN else None


def _tensors(*trees: object) -> list[torch.Tensor]:
    return [x for x in tree_leaves(trees) if isinstance(x, torch.Tensor) and x.layout == torch.strided]


def _generator(like: torch.Tensor, seed: int) -> torch.Generator:
    """A generator for a tensor of this size. For a small one, it draws the same numbers on every device."""
    return torch.Generator("cpu" if like.numel() <= LARGEST_HOST_DRAW else like.device).manual_seed(seed)


def _wide_integers(like: torch.Tensor, seed: int) -> torch.Tensor:
    """A tensor that is uniform over its dtype's whole range."""
    generator = _generator(like, seed)
    drawn = torch.empty(like.shape, dtype=like.dtype, device=generator.device)
    return drawn.random_(torch.iinfo(like.dtype).min, None, generator=generator).to(like.device)


def _some(like: torch.Tensor, seed: int, share: float) -> torch.Tensor:
    return scattered(like.shape, share, _generator(like, seed)).to(like.device)
