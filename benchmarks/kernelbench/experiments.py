"""Changes to a run of the evaluator, each of which takes away one difference between it and our model.

No verdict on agreement comes from these. They only explain a disagreement that the unchanged run has shown.
"""

import math
from collections.abc import Callable
from typing import Any
from unittest import mock

import torch

from kernelmut.spec.protocols.lookup import find_checkers
from kernelmut.spec.targets.target import Target, resolve
from kernelmut.worker.inputs import draw_inputs

_RED_ZONE_BYTES = 32 * 2**20
_IMPORT = f"\n\nimport {__name__} as _experiments\n"

notes: list[dict[str, Any]] = []
"""What this process has seen, in order. Each process makes one run."""


def set_up(experiment: str, target: Target, protocol: str, problem: str, candidate: str) -> tuple[str, str]:
    """Prepare this process for one of `report.CAUSES`, or `tf32-off`. Returns the two sources to evaluate."""
    launcher = target.substrate.launcher
    if experiment == "zeroed":
        candidate += f"{_IMPORT}{launcher} = _experiments.zeroed({launcher})\n"
    if experiment in ("red-zones", "our-inputs"):
        candidate += f"{_IMPORT}{launcher} = _experiments.between_red_zones({launcher})\n"
    if experiment == "our-inputs":
        problem += f"{_IMPORT}get_inputs = _experiments.our_inputs({target.id!r}, {protocol!r})\n"
    if experiment == "tf32-off":
        torch.backends.cudnn.allow_tf32 = False
    # Measuring allocates, and these two must leave the allocator's history as it was.
    if experiment not in ("repeat", "zeroed"):
        torch.allclose = _measuring(torch.allclose)
    return problem, candidate


def zeroed(launcher: Callable[..., torch.Tensor]) -> Callable[..., torch.Tensor]:
    """The launcher gets the same blocks from PyTorch's allocator, but filled with zeros."""

    def launch(*tensors: torch.Tensor, **options: Any) -> torch.Tensor:
        with _replacing_new_tensors(torch.Tensor.zero_):
            return launcher(*tensors, **options)

    return launch


def between_red_zones(launcher: Callable[..., torch.Tensor]) -> Callable[..., torch.Tensor]:
    """The launcher gets copies of its inputs, and zeros for new tensors, each with zeros on either side."""

    def launch(*tensors: torch.Tensor, **options: Any) -> torch.Tensor:
        zones = []

        def padded(like: torch.Tensor) -> torch.Tensor:
            margin = _RED_ZONE_BYTES // like.element_size()
            block = like.new_zeros(like.numel() + 2 * margin)
            zones.extend([block[:margin], block[-margin:]])
            return block[margin:-margin].view(like.shape)

        copies = [padded(tensor).copy_(tensor) for tensor in tensors]
        with _replacing_new_tensors(padded):
            output = launcher(*copies, **options)
        notes.append(
            {
                "stray_writes": sum(int(zone.count_nonzero()) for zone in zones),
                "inputs_changed": not all(map(torch.equal, copies, tensors)),
            }
        )
        return output

    return launch


def our_inputs(problem: str, protocol: str) -> Callable[[], list[torch.Tensor]]:
    """A `get_inputs` that gives the inputs of our cases, in order. The weights stay the models' own."""
    [target], [checker] = resolve([problem]), find_checkers([protocol])
    substrate, cases = target.substrate, iter(checker.procedure(target.substrate.name).cases)

    def get_inputs() -> list[torch.Tensor]:
        probe = next(cases).probe(target)
        drawn = zip(substrate.tensors, draw_inputs(substrate, probe, "cuda"), strict=True)
        return [tensor for name, tensor in drawn if name not in substrate.weights]

    return get_inputs


def _replacing_new_tensors(replace: Callable[[torch.Tensor], torch.Tensor]) -> Any:
    def replacing(make: Callable[..., torch.Tensor]) -> Callable[..., torch.Tensor]:
        return lambda *arguments, **options: replace(make(*arguments, **options))

    return mock.patch.multiple(torch, empty=replacing(torch.empty), empty_like=replacing(torch.empty_like))


def _measuring(allclose: Callable[..., bool]) -> Callable[..., bool]:
    def compare(reference: torch.Tensor, output: torch.Tensor, *, atol: float, rtol: float) -> bool:
        notes.append(_margin(reference, output, atol))
        return allclose(reference, output, atol=atol, rtol=rtol)

    return compare


def _margin(reference: torch.Tensor, output: torch.Tensor, tolerance: float) -> dict[str, Any]:
    needed = (reference - output).abs_().div_(output.abs().add_(1)).nan_to_num_(math.inf, math.inf)
    failing = needed > tolerance
    return {
        "tolerance_needed": float(needed.max()),
        "elements": output.numel(),
        "failing": int(failing.count_nonzero()),
        # With zeros in new tensors, these were most likely never written.
        "failing_and_zero": int((failing & (output == 0)).count_nonzero()),
    }
