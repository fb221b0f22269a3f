"""Give a problem file's model the weights that a probe asks for."""

from collections.abc import Sequence

import torch

from kernelmut.spec.probes.layouts import VARIED_SPREAD
from kernelmut.spec.probes.pool import INITIAL
from kernelmut.spec.probes.recipe import Probe
from kernelmut.spec.targets.lowered_model import WEIGHTS
from kernelmut.workflows.check.messages import (
    OWN_WEIGHTS,
    UPDATED,
)
from kernelmut.workflows.check.worker.model_calls import ProblemVariant


def varied_state(
    own: Sequence[torch.Tensor], probe: Probe, variant: ProblemVariant, device: torch.device
) -> list[torch.Tensor]:
    """A model's tensors, with noise added to the weights that the probe varies or updates."""
    state = list(own)
    generator = torch.Generator().manual_seed(probe.weight_seed)
    on_device = torch.Generator(device).manual_seed(probe.weight_seed + 1)
    is_varied = probe.values[WEIGHTS] != INITIAL and not probe.options.get(OWN_WEIGHTS)
    if is_varied and variant.varied:
        noises = [torch.randn(state[at].shape, generator=generator).flatten() for at in variant.varied]
        moved = (torch.cat(noises) * VARIED_SPREAD).to(device).split(list(map(len, noises)))
        for at, noise in zip(variant.varied, moved, strict=True):
            state[at] = state[at] + noise.view(state[at].shape).to(state[at])
    for at in variant.updated if probe.values[WEIGHTS] == UPDATED else ():
        spread = VARIED_SPREAD * state[at].square().mean(dtype=torch.float32).sqrt()
        noise = torch.randn(state[at].shape, generator=on_device, device=device)
        state[at] = state[at] + noise.mul_(spread).to(state[at])
    return state
