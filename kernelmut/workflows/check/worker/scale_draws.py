"""Find the draws of a problem file that make its scales, which a kernel may rely on being positive."""

import dataclasses
import re
from collections.abc import Callable, Mapping, Sequence

import torch

from kernelmut.spec.probes.recipe import Probe, Values
from kernelmut.spec.targets.lowered_model import Draw
from kernelmut.worker.flags import are_identical

_SCALE = re.compile(r"(^|_)(scales?|temperatures?)(_|$)", re.IGNORECASE)


def scale_draws(
    draws: Sequence[Draw],
    inputs: Mapping[str, torch.Tensor],
    probe: Probe,
    tensors_at: Callable[[Probe], Sequence[torch.Tensor]],
) -> set[int]:
    """The positions of the uniform draws that affect only inputs which are named as scales.

    `inputs` are those of `probe`, by name. `tensors_at` makes the inputs of another probe.
    """
    if not any(map(_SCALE.search, inputs)):
        return set()
    found = set()
    for at in (at for at, draw in enumerate(draws) if draw.distribution == "uniform"):
        halved = {**probe.values, f"x{at + 1}": Values("uniform", scale=0.5)}
        others = tensors_at(dataclasses.replace(probe, values=halved))
        is_same = are_identical(zip(inputs.values(), others, strict=True))
        changed = [name for name, same in zip(inputs, is_same, strict=True) if not same]
        if changed and all(map(_SCALE.search, changed)):
            found.add(at)
    return found


def as_positive(drawn: torch.Tensor) -> torch.Tensor:
    """A draw without its signs, and with an ordinary value in place of zero."""
    return drawn.abs().masked_fill_(drawn == 0, 0.5)
