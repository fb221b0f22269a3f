"""A draft: a schema that is still being inferred."""

import ast
import math
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import NamedTuple

from kernelmut.errors import InputError
from kernelmut.spec.probes.recipe import WIDE_INDICES_VERSION, Probe, Values
from kernelmut.spec.protocols.cases import MODE_OPTION
from kernelmut.substrate import Backward, Dim, Option, Precision, Substrate, Tensor
from kernelmut.substrate.sizes import names_in, size_of, substituted
from kernelmut.support.python_text import fresh_name, literal

_TRIAL_TERMS = 1024
SHAPE = "__shape__"
"""Stands for its tensor's shape in the code of a draft's generator."""


class AxisSlot(NamedTuple):
    """A place where the example has a size: an axis of a tensor, or a whole-number argument."""

    owner: str
    axis: int | None = None

    def __str__(self) -> str:
        return self.owner if self.axis is None else f"{self.owner}.shape[{self.axis}]"


class NamedArgument(NamedTuple):
    """An argument that is a tensor or an option."""

    name: str


class SizedArgument(NamedTuple):
    """An integer argument that is the product of the sizes in these slots."""

    slots: Sequence[AxisSlot]


class LiteralArgument(NamedTuple):
    """An argument that is passed as the example has it."""

    code: str


class RecordArgument(NamedTuple):
    """An argument that is built from named fields, as a dataclass is."""

    cls: str
    """The code in `call` that names its class."""
    fields: Mapping[str, object]


class SizeForm(NamedTuple):
    """How a slot's size follows from its dimension, `{0}`, and from the sizes of other slots, `{1}` on.

    `{dim}` is the dimension of the first of those slots.
    """

    text: str
    others: Sequence[AxisSlot] = ()
    name: str | None = None
    """A name for the dimension, if no axis has just its size."""


Product = tuple[AxisSlot, ...]
"""A size that is the product of the sizes in some slots."""


class ModuleCall(NamedTuple):
    """How the example builds its module, and the tensor that each weight of the two modules takes."""

    args: Sequence[object]
    kwargs: Mapping[str, object]
    settings: Sequence[str]
    launcher_weights: Mapping[str, str]
    reference_weights: Mapping[str, str]


class KernelMistake(NamedTuple):
    """A trial on which the kernel raised nothing and was wrong."""

    dim: str | None
    """The dimension whose size the trial changed, or None if it changed something else."""
    sizes: Mapping[str, int]
    detail: str
    manner: str = ""
    """How else the input differed from the example, such as `backward` or `float16`."""


@dataclass(frozen=True)
class Draft:
    """A schema in progress. Each step of inference returns a changed copy."""

    launcher: str
    reference: str
    args: Sequence[object]
    kwargs: Mapping[str, object]
    tensors: Mapping[str, Tensor]
    """The tensors, with empty shapes. Each has the example's dtype until it is shown to take fp32."""
    values: Mapping[str, Values]
    """For each tensor, a distribution that resembles the example's."""
    options: Mapping[str, Option]
    example: Mapping[AxisSlot, int]
    groups: Mapping[AxisSlot, str]
    """The dimension of each slot."""
    sizes: Mapping[str, int]
    """A size for each dimension at which the kernel is known to work, and is quick to run."""
    dims: Mapping[str, Dim] = field(default_factory=dict)
    """The dimensions that may vary. The others stay as the example has them."""
    wants_gradients: Sequence[str] = ()
    writes: Sequence[str] = ()
    overwrites: Sequence[str] = ()
    precision: Precision | None = None
    reduces: Sequence[str] = (str(_TRIAL_TERMS),)
    """The summed sizes, which set the rounding allowance.

    The default is generous, since early trials look only for gross errors.
    """
    backward: Backward | None = None
    strided: Sequence[str] = ()
    """The tensors that are not contiguous in the example. Trials pass contiguous ones instead."""
    module: ModuleCall | None = None
    fan_ins: Mapping[str, Sequence[AxisSlot]] = field(default_factory=dict)
    """For each weight that is initialised by its fan-in, the slots whose product that is."""
    forms: Mapping[AxisSlot, SizeForm] = field(default_factory=dict)
    """The slots whose size only follows from their dimension's. `example` holds the dimension's for them."""
    bounds: Mapping[str, Sequence[Product]] = field(default_factory=dict)
    """For each tensor of indices or segments, the sizes that it may refer to. It is drawn for the first."""
    frozen: Sequence[AxisSlot] = ()
    """The slots that must keep their size, since integers of unknown role may refer to them."""
    has_roles: bool = False
    """Whether its integers are drawn by roles that were recognised, and not by a guess."""
    masks_outputs: bool = False
    """Whether the reference gives -inf on input like the example's, as a mask on logits does."""
    alternatives: Mapping[str, Sequence[Option]] = field(default_factory=dict, repr=False)
    mistakes: Sequence[KernelMistake] = field(default=(), repr=False)
    """The trials that the kernel got wrong. Left out of `repr`, which is the key of cached trials."""

    @property
    def function(self) -> str:
        return self.launcher.rpartition(":")[2]

    @property
    def identity(self) -> object:
        """What a trial's result depends on. A tensor's `repr` leaves some of its fields out."""
        return self, [vars(each) for each in self.tensors.values()]

    @property
    def call_identity(self) -> object:
        """What the result of one call depends on. Drafts that only name or group sizes otherwise share it."""
        if self.backward:
            return self.identity
        ungrouped = replace(self, example={}, groups={}, sizes={}, dims={}, forms={}, frozen=())
        summed = [self.size_at(*self.slots_of(name)[:1]) for name in self.reduces if name in self.sizes]
        return ungrouped.identity, [(slot, self.size_at(slot)) for slot in self.groups], summed

    @property
    def is_saved(self) -> bool:
        """Whether its tensors are the example's own."""
        return any(each.is_saved for each in self.tensors.values())

    def slots_of(self, dim: str) -> list[AxisSlot]:
        return [slot for slot, own in self.groups.items() if own == dim]

    def shape_of(self, tensor: str) -> tuple[str, ...]:
        return tuple(
            dim for slot, dim in self.groups.items() if slot.owner == tensor and slot.axis is not None
        )

    def axes_of(self, tensor: str) -> list[AxisSlot]:
        return [slot for slot in self.groups if slot.owner == tensor and slot.axis is not None]

    def extent(self, *slots: AxisSlot) -> str:
        """The product of these slots' sizes, as an expression in the dimensions."""

        def of(slot: AxisSlot) -> str:
            form = self.forms.get(slot, SizeForm("{0}"))
            sizes = (_factor(of(other)) for other in form.others)
            return form.text.format(self.groups[slot], *sizes, dim=self.groups[(*form.others, slot)[0]])

        return of(slots[0]) if len(slots) == 1 else "*".join(_factor(of(slot)) for slot in slots)

    def size_at(self, *slots: AxisSlot) -> int:
        return size_of([self.extent(slot) for slot in slots], self.sizes)

    def is_frozen(self, dim: str) -> bool:
        return any(slot in self.frozen for slot in self.slots_of(dim))

    def rewritten(self, dim: str, form: SizeForm, example: int, *, into: str | None = None) -> "Draft":
        """A copy in which a dimension's slots have a form, of the same dimension or of `into`.

        `example` is the size at which that dimension gives the example's sizes.
        """
        slots = self.slots_of(dim)
        sizes = {name: size for name, size in self.sizes.items() if name != dim}
        return replace(
            self,
            forms={**self.forms, **dict.fromkeys(slots, form)},
            example={**self.example, **dict.fromkeys(slots, example)},
            groups={**self.groups, **dict.fromkeys(slots, into or dim)},
            sizes={**(sizes if into else self.sizes), into or dim: example},
            dims={name: each for name, each in self.dims.items() if name != dim or not into},
        )

    def holding(self, dims: Collection[str]) -> "Draft":
        """A copy in which these dimensions stay as the example has them."""
        free = {name: each for name, each in self.dims.items() if name not in dims}
        return replace(self, dims=free).at({name: self.example_size(name) for name in dims})

    def example_size(self, dim: str) -> int:
        return self.example[self.slots_of(dim)[0]]

    @property
    def example_sizes(self) -> dict[str, int]:
        return {dim: self.example_size(dim) for dim in self.sizes}

    def at(self, sizes: Mapping[str, int]) -> "Draft":
        return replace(self, sizes={**self.sizes, **sizes})

    def allowing_for_its_sums(self) -> "Draft":
        """A copy whose rounding allowance covers a sum over its largest size, for trials at large sizes."""
        return replace(self, reduces=(str(max([_TRIAL_TERMS, *self.sizes.values()])),))

    def with_tensor(self, name: str, tensor: Tensor, values: Values) -> "Draft":
        return replace(self, tensors={**self.tensors, name: tensor}, values={**self.values, name: values})

    def having_erred(self, manner: str, detail: str) -> "Draft":
        """A copy that records a `KernelMistake` at the current sizes."""
        return replace(self, mistakes=[*self.mistakes, KernelMistake(None, self.sizes, detail, manner)])

    @property
    def elements(self) -> int:
        return sum(self.size_at(*self.axes_of(name)) for name in self.tensors)

    def substrate(self, spelling: Mapping[str, str] | None = None) -> Substrate:
        """The draft as a `Substrate`.

        `spelling` maps each dimension to its name in the schema. Without it, all sizes are constants.
        """

        def spelt(size: str) -> str:
            return substituted(size, spelling or {})

        def summed(size: str) -> str:
            slots = sorted(self.slots_of(size), key=self.forms.__contains__)
            return spelt(self.extent(slots[0]) if slots else size)

        def code(value: object) -> str:
            match value:
                case NamedArgument(text) | LiteralArgument(text):
                    return text
                case RecordArgument(cls, fields):
                    return f"{cls}({listed((), fields)})"
                case SizedArgument(slots):
                    return spelt(self.extent(*slots)).replace("*", " * ")
                case list():
                    return f"[{', '.join(map(code, value))}]"
                case tuple():
                    return f"({', '.join(map(code, value))}{',' * (len(value) == 1)})"
                case dict():
                    return (
                        f"{{{', '.join(f'{plain_data(key)}: {code(each)}' for key, each in value.items())}}}"
                    )
            return plain_data(value)

        def listed(args: Sequence[object], kwargs: Mapping[str, object]) -> str:
            return ", ".join([*map(code, args), *(f"{name}={code(value)}" for name, value in kwargs.items())])

        def described(name: str, tensor: Tensor) -> Tensor:
            shape, fan_in = (
                tuple(spelt(self.extent(slot)) for slot in slots)
                for slots in (self.axes_of(name), self.fan_ins.get(name, ()))
            )
            if name in self.bounds:
                bound = spelt(self.extent(*self.bounds[name][0]))
                tensor = replace(tensor, upto=bound) if tensor.upto else replace(tensor, below=bound)
            source = tensor.generator_code and tensor.generator_code.replace(SHAPE, _in_a_generator(shape))
            return replace(tensor, shape=shape, fan_in=fan_in, generator_code=source)

        module, callee = self.module, "f"
        if module:
            callee = f"f({listed(module.args, module.kwargs)})" + "".join(f".{s}()" for s in module.settings)
        backward = self.backward and Backward(
            self.backward.of,
            {
                name: replace(each, shape=tuple(map(spelt, each.shape)))
                for name, each in self.backward.upstream.items()
            },
            tuple(map(summed, self.backward.reduces)),
        )
        call = f"{callee}({listed(self.args, self.kwargs)})"
        tensors = {name: described(name, tensor) for name, tensor in self.tensors.items()}
        # A call can read a size from an axis that has just that size. Any other must be an option.
        on_axes = {size for tensor in tensors.values() for size in tensor.shape}
        used = {node.id for node in ast.walk(ast.parse(call)) if isinstance(node, ast.Name)} - on_axes
        sizes = {spelt(name): self.example_size(name) for name in self.dims} if spelling else self.sizes
        return Substrate(
            name="draft",
            launcher=self.launcher,
            reference=self.reference,
            call=call,
            launcher_weights=module.launcher_weights if module else {},
            reference_weights=module.reference_weights if module else {},
            dims={spelling[name]: dim for name, dim in self.dims.items()} if spelling else {},
            constants={} if spelling else self.sizes,
            tensors=tensors,
            options={**self.options, **{name: size for name, size in sizes.items() if name in used}},
            alternatives=self.alternatives if spelling is not None else {},
            reduces=tuple(map(summed, self.reduces)),
            writes=self.writes,
            overwrites=self.overwrites,
            precision=self.precision,
            backward=backward,
        )

    def probe(self) -> Probe:
        options = {**self.options, **self.sizes}
        return Probe({}, self.values, seed=1, weight_seed=2, options=options, generator=WIDE_INDICES_VERSION)


def _in_a_generator(shape: Sequence[str]) -> str:
    """A shape as Python code that reads a generator's `sizes`."""
    entries = (substituted(size, {name: f'sizes["{name}"]' for name in names_in(size)}) for size in shape)
    return f"[{', '.join(entries)}]".replace("cdiv(", "(lambda a, b: -(-a // b))(")


def _factor(size: str) -> str:
    return size if size.isidentifier() else f"({size})"


def problem_name(function: str) -> str:
    """The name of the problem for `file.py:function`."""
    file, _, name = function.rpartition(":")
    # Every KernelBench solution has the same class, so its file names it.
    return fresh_name(Path(file).stem if name == "ModelNew" else name.removesuffix(".apply"), ())


def plain_data(value: object) -> str:
    """A value as Python source with no function call, as a schema's file requires."""
    if isinstance(value, float) and math.isnan(value):
        raise InputError("an argument of the example is NaN, which a schema cannot hold")
    return "-" * (value < 0) + "1e999" if isinstance(value, float) and math.isinf(value) else literal(value)


def may_be_an_option(name: str) -> bool:
    """Whether an argument may become an option. `training` may not, since protocols set it."""
    return name != MODE_OPTION


def runs_of(slots: Sequence[AxisSlot]) -> Iterator[Sequence[AxisSlot]]:
    """Every run of two or more neighbouring slots, the longest first."""
    for length in range(len(slots), 1, -1):
        yield from (slots[start : start + length] for start in range(len(slots) - length + 1))
