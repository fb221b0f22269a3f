"""A model on a device, given the inputs and weights that a probe asks for."""

import contextlib
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import torch

from kernelmut.spec.probes.layouts import VARIED_SPREAD
from kernelmut.spec.probes.recipe import Probe, Values
from kernelmut.spec.targets.lowered_model import WEIGHTS
from kernelmut.substrate import Substrate, Tensor
from kernelmut.worker.inputs import draw_inputs, draw_values
from kernelmut.worker.lowering.forward import FunctionalForward
from kernelmut.worker.lowering.tape import Tape
from kernelmut.worker.models.problem_file import ProblemFile
from kernelmut.worker.models.randomness import RepeatingDraws
from kernelmut.worker.oracle.exact import Reference

_OTHER_SEEDS = 2**20


class ModelInputs(NamedTuple):
    """A model's tape and its reference, both bound to one probe's inputs."""

    tape: Tape
    reference: Reference
    """The model itself, in PyTorch. The tape runs on the same inputs."""


class ModelInstance:
    """A problem file's model on a device, which can be bound to any probe."""

    def __init__(self, path: Path, substrate: Substrate, device: torch.device) -> None:
        self._problem, self._substrate, self._device = ProblemFile(path), substrate, device
        self._models: dict[int, torch.nn.Module] = {}
        self._tapes: dict[tuple[str, bool], Tape] = {}

    def bind(self, probe: Probe, *, same_draws: bool) -> ModelInputs:
        """Draw a probe's inputs and weights, and return the tape and the reference that run on them.

        With `same_draws`, the reference gets the same random numbers (such as dropout masks) as the tape.
        Without it the numbers differ, as they do in a benchmark's harness.
        """
        if probe.weight_seed not in self._models:
            self._models.clear()
            self._models[probe.weight_seed] = self._problem.model(probe.weight_seed, self._device)
        model, training = self._models[probe.weight_seed], bool(probe.options["training"])
        draws = iter(draw_inputs(self._substrate, probe, self._device))
        forward = FunctionalForward(
            model, self._problem.arguments(probe.seed, self._device, lambda _: next(draws))
        )
        if (probe.form, training) not in self._tapes:
            self._tapes[probe.form, training] = forward.tape(training=training)
        tape = self._tapes[probe.form, training]

        learned = set(map(id, model.parameters()))
        is_weight = [False] * len(forward.arguments) + [id(each) in learned for each in forward.state]
        inputs = [tensor.detach().to(self._device) for tensor in (*forward.arguments, *forward.state)]
        weights = [tensor for tensor, weight in zip(inputs, is_weight, strict=True) if weight]
        drawn = iter(_weights(weights, probe.values[WEIGHTS], probe.weight_seed))
        inputs = [next(drawn) if weight else tensor for tensor, weight in zip(inputs, is_weight, strict=True)]

        # Share only the weights that nothing writes to. Buffers are always copied, since a tape omits writes
        # that no output depends on, such as updates of running statistics.
        only_read = [
            weight and tape.storages[at] not in tape.last_writes for at, weight in enumerate(is_weight)
        ]

        def function(*tensors: torch.Tensor) -> object:
            own = [x if shared else x.clone() for x, shared in zip(tensors, only_read, strict=True)]
            draws = RepeatingDraws(first_seed=0 if same_draws else _OTHER_SEEDS + probe.seed)
            with draws if tape.is_random else contextlib.nullcontext():
                return forward(*own, training=training)

        schema = _schema(inputs, is_weight, len(forward.arguments), max(step.terms for step in tape.steps))
        return ModelInputs(tape, Reference(function, schema, inputs, {}))


def _schema(
    inputs: Sequence[torch.Tensor], is_weight: Sequence[bool], arguments: int, terms: int
) -> Substrate:
    """A minimal `Substrate` for the oracle.

    Buffers get the domain `mask`, so that the oracle does not perturb them when it estimates rounding noise.
    """
    tensors = {
        str(at): Tensor(
            (),
            "real" if tensor.is_floating_point() and (weight or at < arguments) else "mask",
            initialiser=None if at < arguments else "ones",
        )
        for at, (tensor, weight) in enumerate(zip(inputs, is_weight, strict=True))
    }
    return Substrate("", "", "", {}, tensors, reduces=[str(terms)])


def _weights(initial: Sequence[torch.Tensor], values: Values, seed: int) -> Sequence[torch.Tensor]:
    if values.distribution == "initial" or not initial:
        return initial
    generator = torch.Generator(initial[0].device).manual_seed(seed)

    def drawn(like: torch.Tensor, values: Values) -> torch.Tensor:
        out = torch.empty(like.shape, device=like.device)
        draw_values(out, values, generator)
        return torch.empty_like(like).copy_(out)

    if values.distribution != "varied":
        return [drawn(weight, values) for weight in initial]
    flat = torch.stack([(weight == weight.flatten()[:1]).all() for weight in initial]).tolist()
    spread = Values("normal", scale=VARIED_SPREAD)
    return [
        weight + drawn(weight, spread) if own else weight for weight, own in zip(initial, flat, strict=True)
    ]
