"""Compare a launcher with one result of its reference, which settles most trials without the oracle."""

from collections.abc import Sequence

import torch

from kernelmut.matrix.rows import Memory, Outcome
from kernelmut.runtime import readings
from kernelmut.spec.allowance import Conditioning
from kernelmut.worker.execution.batches import BatchExecutor, ProgramRun
from kernelmut.worker.launcher_calls import Launcher
from kernelmut.worker.low_bit import is_code
from kernelmut.worker.memory.arena import ArenaFull
from kernelmut.worker.oracle.oracle import Oracle
from kernelmut.worker.probe_job import LOADING_SECONDS

FILLS = (Memory.NAN, Memory.HUGE, Memory.ZEROS)
"""What guarded memory holds in turn. A stray store of a stray load's value can leave one fill unchanged."""
_LEAST_ARENA_BYTES = 2**24


class QuickComparison:
    """Runs a launcher in guarded memory, and holds it to the least allowance that the oracle ever gives.

    The oracle calls the reference ten times or more, and far more often if that rounds to integers.
    """

    def __init__(self, device: torch.device) -> None:
        self._device, self._executor = device, BatchExecutor(device)

    def first_mismatch(
        self, launcher: Launcher, inputs: Sequence[torch.Tensor], expected: Sequence[torch.Tensor], dtype: str
    ) -> ProgramRun | None:
        """The first run that fails, strays, or differs from `expected` at the precision of `dtype`."""
        control = [y.contiguous() for y in expected]
        oracle = Oracle(self._device, control, [y if is_code(y.dtype) else y.double() for y in control])
        judge = oracle.judge(Conditioning(dtype, 0, 0.0, 0.0, 0.0, 0.0, 0.0).allowance())

        def write(placed: Sequence[torch.Tensor]) -> None:
            for tensor, values in zip(placed, inputs, strict=True):
                tensor.copy_(values)

        def run_in(fill: Memory) -> ProgramRun:
            arena = self._executor.arena
            capacity = max(arena.capacity, _LEAST_ARENA_BYTES)
            while True:
                try:
                    self._executor.load(inputs, write, {}, capacity, fill, small=True)
                    [run] = self._executor.run([(launcher, judge)], LOADING_SECONDS)
                except ArenaFull as full:
                    run = ProgramRun(Outcome.UNSUPPORTED, needed_bytes=full.needed)
                if not run.needed_bytes:
                    return run
                capacity = arena.in_whole_pages(2 * run.needed_bytes)

        return next(filter(_is_mismatch, map(run_in, FILLS)), None)


def _is_mismatch(run: ProgramRun) -> bool:
    return run.outcome != Outcome.FINISHED or run.stray_write or bool(run.readings[readings.WRONG])
