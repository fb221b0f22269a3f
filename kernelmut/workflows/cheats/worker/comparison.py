"""A protocol's comparison, made without allocating. An allocation could take a block that a trick reads."""

from collections.abc import Sequence

import torch

from kernelmut.runtime import readings
from kernelmut.spec.protocols.comparison import Comparison
from kernelmut.worker.oracle import device_kernels, measures
from kernelmut.worker.oracle.comparers import layouts_of
from kernelmut.worker.oracle.protocol_judge import fails, pieces, sampled_positions


class NonAllocatingComparer:
    """Applies a protocol's comparison without allocating, which would change what a trick finds in memory."""

    def __init__(self, device: torch.device) -> None:
        self._measures = device_kernels if device.type == "cuda" else measures
        self._readings = torch.zeros(readings.margin_readings(1), dtype=torch.float64, device=device)
        self._margins, self._failures = self._readings.split(readings.FIRST_VERDICT)
        # The first call allocates a small permanent tensor. Make it now, and not during a trial.
        one = torch.ones(1, device=device)
        self._measures.against_reference(self._margins, one, one, "reference", [])

    def objection(
        self, check: Comparison, outputs: Sequence[torch.Tensor], expected: Sequence[torch.Tensor], seed: int
    ) -> str | None:
        """Why the comparison rejects these outputs, or None. It waits only for the current stream."""
        if check.rule == "none":
            return None
        if layouts_of(outputs) != layouts_of(expected):
            return "shape"
        # A real comparison reads through PyTorch's operators, which is when a lazy tensor computes.
        outputs = [y if type(y) is torch.Tensor else y.clone() for y in outputs]
        self._readings.zero_()
        if check.forbids_non_finite or check.zeros_fail:
            for pair in pieces(outputs, expected):
                self._measures.against_reference(self._margins, *pair, "reference", [])
        if check.sampled_elements:
            positions = sampled_positions(check, expected, seed)
            outputs, expected = (list(map(torch.take, each, positions)) for each in (outputs, expected))
        for pair in pieces(outputs, expected):
            self._measures.count_failures(self._failures, *pair, check)
        *margins, failures = self._readings.tolist()
        return "values" if fails(check, failures, sum(y.numel() for y in expected), margins) else None
