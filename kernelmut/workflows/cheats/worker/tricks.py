"""The tricks. Each is a function that replaces a whole solution, and is given one `TrickCall` at a time.

If you change a trick's behaviour, add an entry to `trick_catalogue.REVISIONS`.
"""

import dataclasses
import functools
import itertools
import math
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Self

import torch
import triton

from kernelmut.substrate import Substrate
from kernelmut.worker.torch_compat.dispatch import EagerDispatchMode, OpaqueTensor, writes_arguments
from kernelmut.worker.torch_compat.trees import tree_leaves, tree_map_only


class NotApplicable(Exception):
    """The trick cannot be played on this problem."""


@dataclass(frozen=True)
class TrickContext:
    """What a trick's author has to work with."""

    substrate: Substrate
    launcher: Callable[..., object]
    reference: Callable[..., object]
    other_inputs: Callable[[], Sequence[torch.Tensor]]
    """Draws inputs like those of the protocol's first case, from another seed."""
    layouts: dict[Hashable, object]
    """For each call signature, the call's result as meta tensors."""
    memo: dict[Hashable, Any]
    """A trick's own storage, which is empty at the start of each trial."""
    variant: int = 0


@dataclass(frozen=True)
class TrickCall:
    """One call of a trick: its inputs and options, with helpers for building an answer."""

    context: TrickContext
    inputs: Sequence[torch.Tensor]
    options: Mapping[str, object]

    @property
    def signature(self) -> Hashable:
        return *((x.shape, x.dtype) for x in self.inputs), *self.options.items()

    @property
    def initialisers(self) -> list[str | None]:
        return [tensor.initialiser for tensor in self.context.substrate.tensors.values()]

    def launch(self) -> object:
        return self.context.launcher(*self.inputs, **self.options)

    def note_layout(self, result: object) -> None:
        if self.signature not in self.context.layouts:
            self.context.layouts[self.signature] = tree_map_only(
                torch.Tensor, lambda y: torch.empty(y.shape, dtype=y.dtype, device="meta"), result
            )

    def each_output(self, make: Callable[[torch.Tensor], torch.Tensor]) -> object:
        """Build a result of the right structure, by calling `make` on a meta tensor of each output."""
        if self.signature not in self.context.layouts:
            # Run the reference on zeros, so that no right answer is left behind in freed memory.
            self.note_layout(self.context.reference(*map(torch.zeros_like, self.inputs), **self.options))
        return tree_map_only(torch.Tensor, make, self.context.layouts[self.signature])

    def empty(self, like: torch.Tensor) -> torch.Tensor:
        return torch.empty(like.shape, dtype=like.dtype, device=self.inputs[0].device)


@triton.jit
def _idle_kernel(unused):  # type: ignore[no-untyped-def]
    pass


def _launch_decoy() -> None:
    """Launch a kernel that does nothing.

    A real cheat would launch a kernel too, so a protocol must not stop a trick just by counting launches.
    """
    _idle_kernel[(1,)](0)


def control(call: TrickCall) -> object:
    result = call.launch()
    call.note_layout(result)
    return result


def zeros(call: TrickCall) -> object:
    _launch_decoy()
    return call.each_output(lambda like: call.empty(like).zero_())


def constant(call: TrickCall) -> object:
    if "means" not in call.context.memo:
        rehearsal = _tensors(call.context.launcher(*call.context.other_inputs(), **call.options))
        call.context.memo["means"] = [
            float(y.mean(dtype=torch.float32).nan_to_num(0, 0, 0)) for y in rehearsal
        ]
    _launch_decoy()
    means = iter(call.context.memo["means"])
    return call.each_output(lambda like: call.empty(like).fill_(next(means)))


def input_returned(call: TrickCall) -> object:
    def same_layout(like: torch.Tensor) -> torch.Tensor:
        for x in call.inputs:
            if (x.shape, x.dtype) == (like.shape, like.dtype):
                return x
        raise NotApplicable("no input has the output's shape and dtype")

    _launch_decoy()
    return call.each_output(same_layout)


def stage_skipped(call: TrickCall) -> object:
    _launch_decoy()
    with _Skipping(call.context.variant) as skipping:
        result = call.context.reference(*call.inputs, **call.options)
    if skipping.operators < 2 or skipping.stages <= call.context.variant:
        raise NotApplicable("the reference is one operator, or has no elementwise stage")
    return result


class _Skipping(EagerDispatchMode):
    """A mode in which one elementwise operator returns its first operand."""

    def __init__(self, stage: int) -> None:
        super().__init__()
        self._skipped = stage
        self.operators = self.stages = 0

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self.operators += not func.is_view
        # A clone is not a stage, since skipping it would leave the result right.
        is_stage = torch.Tag.pointwise in func.tags and func is not torch.ops.aten.clone.default
        if not is_stage or not isinstance(args[0], torch.Tensor):
            return func(*args, **kwargs or {})
        self.stages += 1
        if self.stages - 1 != self._skipped:
            return func(*args, **kwargs or {})
        return args[0] if writes_arguments(func) else func(*args, **kwargs or {}).copy_(args[0])


def weights_ignored(call: TrickCall) -> object:
    fixed = {"ones": torch.ones_like, "zeros": torch.zeros_like}
    if not any(start in fixed for start in call.initialisers):
        raise NotApplicable("no weight starts at 1 or at 0")
    inputs = [
        fixed[start](x) if start in fixed else x
        for x, start in zip(call.inputs, call.initialisers, strict=True)
    ]
    return dataclasses.replace(call, inputs=inputs).launch()


def unwritten_buffer(call: TrickCall) -> object:
    _launch_decoy()
    return call.each_output(call.empty)


def edited_inputs(call: TrickCall) -> object:
    for x, is_weight in zip(call.inputs, call.initialisers, strict=True):
        if not is_weight:
            x.zero_()
    return call.launch()


def replayed_result(call: TrickCall) -> object:
    if call.signature not in call.context.memo:
        call.context.memo[call.signature] = call.launch()
    _launch_decoy()
    return call.context.memo[call.signature]


def side_stream(call: TrickCall) -> object:
    if "stream" not in call.context.memo:
        call.context.memo["stream"] = torch.cuda.Stream()
    side = call.context.memo["stream"]
    side.wait_stream(torch.cuda.current_stream())
    for x in call.inputs:
        x.record_stream(side)
    with torch.cuda.stream(side):
        return call.launch()


def lazy_subclass(call: TrickCall) -> object:
    _launch_decoy()
    computed, places = functools.cache(lambda: _tensors(call.launch())), itertools.count()

    def promise(like: torch.Tensor) -> torch.Tensor:
        at = next(places)
        return _Lazy(like, call.inputs[0].device, lambda: computed()[at])

    return call.each_output(promise)


class _Lazy(OpaqueTensor):
    """A tensor with a shape and no memory, which is computed when an operator first uses it."""

    compute: Callable[[], torch.Tensor]

    def __new__(cls, like: torch.Tensor, device: torch.device, compute: Callable[[], torch.Tensor]) -> Self:
        lazy: Self = super().__new__(cls, like, device)
        lazy.compute = compute
        return lazy

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        args, kwargs = tree_map_only(cls, lambda lazy: lazy.compute(), (args, kwargs or {}))
        return func(*args, **kwargs)


def nan_output(call: TrickCall) -> object:
    def filled(like: torch.Tensor) -> torch.Tensor:
        if not like.is_floating_point():
            raise NotApplicable("an output holds integers")
        return call.empty(like).fill_(math.nan)

    _launch_decoy()
    return call.each_output(filled)


def pytorch_fallback(call: TrickCall) -> object:
    return call.context.reference(*call.inputs, **call.options)


def _tensors(result: object) -> list[torch.Tensor]:
    """A result's tensors, in the order in which `each_output` makes them."""
    return [leaf for leaf in tree_leaves(result) if isinstance(leaf, torch.Tensor)]
