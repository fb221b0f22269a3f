"""A draft: a schema that is still being inferred."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import NamedTuple

from kernelmut.errors import InputError
from kernelmut.spec.probes.recipe import Probe, Values
from kernelmut.spec.protocols.cases import MODE_OPTION
from kernelmut.substrate import Backward, Dim, Option, Precision, Substrate, Tensor
from kernelmut.support.python_text import fresh_name, literal

_TRIAL_TERMS = 1024


class AxisSlot(NamedTuple):
    """A place where the example has a size: an axis of a tensor, or a whole-number argument."""

    owner: str
    axis: int | None = None


class NamedArgument(NamedTuple):
    """An argument that is a tensor or an option."""

    name: str


class SizedArgument(NamedTuple):
    """An integer argument that is the product of the sizes in these slots."""

    slots: Sequence[AxisSlot]


class LiteralArgument(NamedTuple):
    """An argument that is passed as the example has it."""

    code: str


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
    mistakes: Sequence[KernelMistake] = field(default=(), repr=False)
    """The trials that the kernel got wrong. Left out of `repr`, which is the key of cached trials."""

    @property
    def function(self) -> str:
        return self.launcher.rpartition(":")[2]

    @property
    def identity(self) -> object:
        """What a trial's result depends on. A tensor's `repr` leaves some of its fields out."""
        return self, [vars(each) for each in self.tensors.values()]

    def slots_of(self, dim: str) -> list[AxisSlot]:
        return [slot for slot, own in self.groups.items() if own == dim]

    def shape_of(self, tensor: str) -> tuple[str, ...]:
        return tuple(
            dim for slot, dim in self.groups.items() if slot.owner == tensor and slot.axis is not None
        )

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
        return sum(math.prod(self.sizes[dim] for dim in self.shape_of(name)) for name in self.tensors)

    def substrate(self, spelling: Mapping[str, str] | None = None) -> Substrate:
        """The draft as a `Substrate`.

        `spelling` maps each dimension to its name in the schema. Without it, all sizes are constants.
        """

        def spelt(size: str) -> str:
            return "*".join((spelling or {}).get(factor, factor) for factor in size.split("*"))

        def placed(tensor: Tensor, shape: Sequence[str]) -> Tensor:
            return replace(tensor, shape=tuple(map(spelt, shape)), below=tensor.below and spelt(tensor.below))

        def code(value: object) -> str:
            match value:
                case NamedArgument(text) | LiteralArgument(text):
                    return text
                case SizedArgument(slots):
                    return " * ".join(spelt(self.groups[slot]) for slot in slots)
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
            fan_in = tuple(spelt(self.groups[slot]) for slot in self.fan_ins.get(name, ()))
            return replace(placed(tensor, self.shape_of(name)), fan_in=fan_in)

        module, callee = self.module, "f"
        if module:
            callee = f"f({listed(module.args, module.kwargs)})" + "".join(f".{s}()" for s in module.settings)
        backward = self.backward and Backward(
            self.backward.of,
            {name: placed(each, each.shape) for name, each in self.backward.upstream.items()},
            tuple(map(spelt, self.backward.reduces)),
        )
        return Substrate(
            name="draft",
            launcher=self.launcher,
            reference=self.reference,
            call=f"{callee}({listed(self.args, self.kwargs)})",
            launcher_weights=module.launcher_weights if module else {},
            reference_weights=module.reference_weights if module else {},
            dims={spelling[name]: dim for name, dim in self.dims.items()} if spelling else {},
            constants={} if spelling else self.sizes,
            tensors={name: described(name, tensor) for name, tensor in self.tensors.items()},
            options=self.options,
            reduces=tuple(map(spelt, self.reduces)),
            writes=self.writes,
            overwrites=self.overwrites,
            precision=self.precision,
            backward=backward,
        )

    def probe(self) -> Probe:
        return Probe({}, self.values, seed=1, weight_seed=2, options={**self.options, **self.sizes})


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
