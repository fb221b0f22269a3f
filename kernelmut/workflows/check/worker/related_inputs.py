"""Draw a problem file's offsets, lengths, page tables and slots anew for each probe, where that is safe."""

import contextlib
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch

from kernelmut.spec.probes.recipe import EMPTY_SEGMENTS, Probe
from kernelmut.worker.oracle.arithmetic import operator_name
from kernelmut.worker.related.recognition import recognise
from kernelmut.worker.related.redrawing import NoValidValues, may_have_empty_segments, redrawn
from kernelmut.worker.related.roles import PACKED, Derived, Role
from kernelmut.worker.torch_compat.dispatch import EagerDispatchMode
from kernelmut.worker.torch_compat.trees import tree_leaves
from kernelmut.workflows.check.worker.model_calls import ResizedProblem

_PLAIN_OPERATORS = frozenset(
    [
        *("_to_copy", "clone", "_unsafe_view", "lift_fresh", "normal", "uniform", "zero", "fill"),
        *("_softmax", "_log_softmax", "log_sigmoid_forward", "softplus", "topk"),
        *("linalg_vector_norm", "sum", "mean", "max", "amax"),
    ]
)
"""The operators, beside pointwise ones, that `get_inputs` may apply to floats without regard to segments."""


class Segments(NamedTuple):
    """How a probe draws related integers. The default leaves the problem's own, if they fit."""

    pattern: str = "ordinary"
    seed: int = 0
    adds_empty: bool = False

    @classmethod
    def of(cls, probe: Probe) -> "Segments":
        if probe.edge == EMPTY_SEGMENTS:
            return cls("empty", probe.seed, adds_empty=True)
        return cls(next(iter(probe.values.values())).pattern, probe.seed)


class CallContext(NamedTuple):
    """What is known of a model's call beside its arguments."""

    parameters: Sequence[str]
    """The names of the parameters of `forward`."""
    constants: Mapping[str, torch.Tensor | int]
    """The model's weights, its constructor's numbers, and the maxima that the file names."""
    writes: bool = False

    @classmethod
    def of(
        cls,
        problem: ResizedProblem,
        parameters: Sequence[str],
        weights: Mapping[str, torch.Tensor],
    ) -> "CallContext":
        given = dict(zip(problem.parameters, problem.init_arguments(), strict=False))
        # A maximum that is also passed to `forward` changes with the segments, and so limits nothing.
        maxima = {n: x for n, x in problem.namespace.items() if "max" in n.lower() and n not in parameters}
        known: dict[str, torch.Tensor | int] = {
            name: value for name, value in (maxima | given).items() if type(value) is int
        }
        return cls(parameters, {f"self.{name}": x for name, x in {**known, **weights}.items()})


class FloatMixing(EagerDispatchMode):
    """Notices whether `get_inputs` may build float inputs to suit its integers, as by padding each sequence.

    Such inputs would no longer suit other integers.
    """

    found = False

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result, name = func(*args, **kwargs or {}), operator_name(func)
        operands = [x for x in tree_leaves((args, kwargs)) if isinstance(x, torch.Tensor)]
        is_float = any(isinstance(y, torch.Tensor) and y.is_floating_point() for y in tree_leaves(result))
        if is_float and operands and not (func.is_view or name.endswith("_like") or name.startswith("new_")):
            is_plain = torch.Tag.pointwise in func.tags or name in _PLAIN_OPERATORS
            if name in ("cat", "stack"):
                is_plain = not any(map(_may_be_padding, operands))
            writes_a_part = result is operands[0] and result.nbytes < result.untyped_storage().nbytes()
            self.found |= writes_a_part or not (is_plain and all(x.is_floating_point() for x in operands))
        return result


def _may_be_padding(x: torch.Tensor) -> bool:
    """Whether a tensor is a constant, and so no random draw."""
    return x.numel() > 0 and bool(x.min() == x.max()) and (x.numel() > 1 or not x.any())


class RelatedInputs:
    """The roles of a problem's integer arguments, which are known by their positions among the leaves."""

    def __init__(self, arguments: Sequence[Any], context: CallContext, free: Collection[int]) -> None:
        """`free` has the positions of the integer tensors that are plain random draws."""
        self._names, self._constants = list(_leaf_names(arguments, context.parameters)), context.constants
        example = self._named(tree_leaves(arguments))
        self._shapes = _shapes(example)
        self._roles = recognise(
            example, constant=self._constants, free=[self._names[at] for at in free], writes=context.writes
        )
        self.positions = {at for at, name in enumerate(self._names) if name in self._roles}
        roles = {name: role for name, role in self._roles.items() if isinstance(role, Role)}
        self.token_counts = {role.relation.bound for role in roles.values() if role.kind in PACKED}
        """The official sizes of the axes that run over the tokens of all sequences."""
        self.token_counts |= {
            len(torch.as_tensor(example[name])) for name in roles if roles[name].kind in ("slots", "routing")
        }
        self.may_be_empty = may_have_empty_segments(self._roles)

    def takes_a_sentinel(self, at: int) -> bool:
        """Whether some entries of the leaf at this position can be replaced without breaking a relation."""
        role, derived = self._roles.get(name := self._names[at]), self._roles.values()
        is_source = any(isinstance(each, Derived) and each.source == name for each in derived)
        return role is None or (isinstance(role, Role) and role.kind in ("slots", "labels") and not is_source)

    def redrawn(self, leaves: Sequence[Any], segments: Segments) -> list[Any]:
        """The leaves, with integers that suit the others' shapes. Raises `NoValidValues` if none do."""
        arguments = self._named(leaves)
        if segments.pattern == "ordinary" and not segments.adds_empty and _shapes(arguments) == self._shapes:
            return list(leaves)
        new = redrawn(self._roles, arguments, "ordinary", 0)
        # Sizes were accepted with the draw above, and may leave no room for another pattern.
        with contextlib.suppress(NoValidValues):
            pattern, seed, adds_empty = segments
            new = redrawn(self._roles, arguments, pattern, seed, adds_empty=adds_empty)
        return [new.get(name, x) for name, x in zip(self._names, leaves, strict=True)]

    def _named(self, leaves: Sequence[Any]) -> dict[str, torch.Tensor | int]:
        named = zip(self._names, leaves, strict=True)
        return {n: x for n, x in named if isinstance(x, torch.Tensor) or type(x) is int} | {**self._constants}


def _shapes(arguments: Mapping[str, torch.Tensor | int]) -> list[object]:
    return [x.shape if isinstance(x, torch.Tensor) else x for x in arguments.values()]


def _leaf_names(arguments: Sequence[Any], parameters: Sequence[str]) -> Iterator[str]:
    """A distinct name for each leaf: its parameter's, with its key or position if that is a container."""
    for at, argument in enumerate(arguments):
        name, count = (
            parameters[at] if at < len(parameters) else f"input_{at + 1}",
            len(tree_leaves(argument)),
        )
        keys = list(argument) if isinstance(argument, dict) and len(argument) == count else range(count)
        yield from [name] if count == 1 else (f"{name}_{key}" for key in keys)
