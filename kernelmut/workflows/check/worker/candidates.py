"""Adapt a problem file's candidate: a function, or a module whose weights are paired with the reference's."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import torch

from kernelmut.spec.probes.recipe import Probe
from kernelmut.substrate import Option
from kernelmut.support.words import some_of
from kernelmut.worker.models.arguments import FlatCall
from kernelmut.worker.models.weight_pairing import Pair, Pairing
from kernelmut.workflows.check.messages import CALLS, OWN_WEIGHTS, SKIP_WEIGHTS, TRAINING, TRANSPOSED
from kernelmut.workflows.check.results import Finding, FindingKind, Gap
from kernelmut.workflows.check.worker.live_module import LiveModule
from kernelmut.workflows.check.worker.model_calls import NotedDraws, ProblemVariant, in_dtype
from kernelmut.workflows.check.worker.outputs import Incomparable
from kernelmut.workflows.check.worker.task import CandidateAdapter, TaskCase

if TYPE_CHECKING:
    from kernelmut.workflows.check.worker.model_task import ModelTask


class _ProblemCandidate(CandidateAdapter):
    variant: ProblemVariant

    def __init__(self, task: ModelTask) -> None:
        self._task = task

    def _drawing_alike(self, probe: Probe, run: Callable[[], object]) -> object:
        if not self._task.is_random:
            return run()
        with NotedDraws() as draws:
            result = run()
        if draws.drawn != self._task.draws_of(probe):
            raise Incomparable("the reference draws random numbers, and the candidate draws its own")
        return result


class FunctionCandidate(_ProblemCandidate):
    """A function as a candidate. It takes the inputs, and then as many weights as its signature asks for."""

    def __init__(self, task: ModelTask, function: Callable[..., object]) -> None:
        super().__init__(task)
        self._function = function
        slots = task.module_state.slots
        weights = [at for at, slot in enumerate(slots) if slot.learned]
        order = [*weights, *(at for at in range(len(slots)) if at not in weights)]
        inputs = task.call.structure.num_children
        try:
            parameters = list(inspect.signature(function).parameters.values())
        except (TypeError, ValueError):
            parameters = []
        positional = [p for p in parameters if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)]
        required = sum(p.default is p.empty for p in positional) - inputs
        optional = sum(p.default is p.empty or p.default is None for p in positional) - inputs
        if required > len(order):
            raise TypeError(
                f"it takes {inputs + required} arguments, and the problem has {inputs + len(order)}"
            )
        takes_any = any(p.kind == p.VAR_POSITIONAL for p in parameters)
        self.given = order[: max(0, required, len(weights) if takes_any else min(optional, len(weights)))]
        self._compared = [at for at in self.given if task.is_output(at)]
        self.variant = variant = task.variant(self.given, self._compared)
        gaps = []
        if unvaried := [slots[at].name for at in weights if task.may_vary(at) and at not in self.given]:
            gaps.append(
                Gap(f"it does not take {some_of(unvaried)}, so no other values were tried", SKIP_WEIGHTS)
            )
        self.opened = task.opened(variant)._replace(gaps=gaps)

    def function(self, case: TaskCase) -> Callable[..., object]:
        call: FlatCall = case.structure
        probe = case.probe

        def function(*tensors: torch.Tensor) -> object:
            state = tensors[call.tensors :]
            arguments = [*call.filled(tensors), *(state[at] for at in self.given)]
            result = self._drawing_alike(probe, lambda: self._function(*arguments))
            return self._task.with_state(probe, result, tensors, [state[at] for at in self._compared])

        return function


class ModuleCandidate(_ProblemCandidate):
    """A `ModelNew` as a candidate, with its weights paired to the reference's."""

    def __init__(self, task: ModelTask, module_state: LiveModule, pairing: Pairing) -> None:
        super().__init__(task)
        self.module_state, self.pairs = module_state, pairing.pairs
        theirs = task.module_state.slots
        paired = {pair.theirs: at for at, pair in reversed(self.pairs.items())}
        missing = [at for at in range(len(theirs)) if at not in paired]
        # The constructor may have computed such tensors from weights, and they would go stale if those
        # changed.
        has_others = bool(pairing.unpaired) or module_state.has_hidden_tensors
        compared = [at for at in paired if task.is_output(at)]
        self._read = [paired[at] for at in compared]
        self.variant = variant = task.variant(range(len(theirs)), compared)

        findings, doubt = [], None
        differing = [at for at, pair in self.pairs.items() if not pair.equal]
        if differing:
            names = some_of([module_state.slots[at].name for at in differing])
            message = f"{names} started with other values than the reference's"
            findings.append(Finding(FindingKind.INITIALISED_DIFFERENTLY, message))
        lacking = [theirs[at].name for at in missing if theirs[at].learned or task.is_output(at)]
        if lacking:
            findings.append(
                Finding(FindingKind.UNPAIRED_WEIGHTS, f"nothing in it stands for {some_of(lacking)}")
            )
        unseeded = any(theirs[at].learned and not task.may_vary(at) for at in missing)
        if has_others and (differing or unseeded):
            names = some_of([module_state.slots[at].name for at in pairing.unpaired]) or "some of its tensors"
            doubt = f"{names} could not be paired with the reference's weights: map them with --weights"

        self._flippable = {at for at in differing if _is_square(module_state.slots[at].tensor)}
        readings: list[dict[str, Option]] = [{TRANSPOSED: True}] if self._flippable else []
        # The candidate's constructor may have scaled or rearranged a weight.
        readings += [{OWN_WEIGHTS: True}] if differing else []
        # A candidate's own dropout cannot be compared, but everything else can be, in eval mode.
        readings += [{TRAINING: False}] if task.is_random else []
        opened = task.opened(variant)
        self.opened = opened._replace(
            readings=readings,
            doubt=doubt,
            findings=[*opened.findings, *findings],
            may_derive_weights=has_others or pairing.is_guessed,
            is_stateful=task.is_stateful,
        )

    def forget(self) -> None:
        self.module_state.forget()

    def _own(self, at: int, pair: Pair, tensor: torch.Tensor, probe: Probe) -> torch.Tensor:
        """The reference's tensor, in the shape, type and layout of the candidate's."""
        like = self.module_state.slots[at].tensor
        flipped = bool(probe.options[TRANSPOSED]) and at in self._flippable
        shaped = pair.shaped(tensor, like, flipped=flipped)
        dtype = like.dtype if probe.dtype == "float32" else shaped.dtype
        if (shaped.stride(), shaped.dtype) == (like.stride(), dtype):
            return shaped
        return torch.empty_like(like, dtype=dtype, device=tensor.device, requires_grad=False).copy_(shaped)

    def function(self, case: TaskCase) -> Callable[..., object]:
        call: FlatCall = case.structure
        probe = case.probe
        read, slots = [] if probe.backward else self._read, self.module_state.slots
        keeps_own = probe.options.get(OWN_WEIGHTS)
        pairs = {at: pair for at, pair in self.pairs.items() if pair.equal or not keeps_own}

        written = {at - call.tensors for at in self._task.written}
        changing = {
            at: pair for at, pair in pairs.items() if pair.theirs in {*written, *self.variant.updated}
        }

        def function(*tensors: torch.Tensor) -> object:
            theirs = tensors[call.tensors :]
            wanted = changing if self.module_state.is_live else pairs
            state = {at: self._own(at, pair, theirs[pair.theirs], probe) for at, pair in wanted.items()}
            for at, slot in enumerate(slots):
                if at not in state and not self.module_state.is_live:
                    own = slot.tensor.detach().clone()
                    state[at] = (
                        own if probe.dtype == "float32" else in_dtype(own, getattr(torch, probe.dtype))
                    )
            training, calls = bool(probe.options[TRAINING]), int(probe.options.get(CALLS) or 1)
            outputs: Any = self._drawing_alike(
                probe,
                lambda: self.module_state.call(
                    call.filled(tensors), state, read, training=training, calls=calls
                ),
            )
            like = [theirs[self.pairs[at].theirs] for at in read]
            buffers = [y.reshape(x.shape).to(x.dtype) for y, x in zip(outputs[1], like, strict=True)]
            return self._task.with_state(probe, outputs[0], tensors, buffers)

        return function


def _is_square(tensor: torch.Tensor) -> bool:
    return tensor.dim() == 2 and tensor.shape[0] == tensor.shape[1] > 1
