"""One call of a lowered model in the arena, with plain PyTorch in place of its kernel."""

import pytest
import torch

from kernelmut.matrix.rows import Memory, Outcome
from kernelmut.worker.execution import model_call
from kernelmut.worker.execution.batches import BatchExecutor
from kernelmut.worker.lowering.tape import Tape, TapeSlot, TapeStep
from kernelmut.worker.oracle.comparers import OutputComparer

MIB = 2**20
X = torch.ones(8)
TAPE = Tape([TapeStep(None, "relu", [TapeSlot(0)], {}, [0], [1])], [1], [X.to("meta")] * 2, [0, 1])
JUDGE = OutputComparer([X], 1, lambda *_: None)


def allocating(size):
    def launcher(x):
        torch.empty(size, dtype=torch.uint8)
        return x.relu()

    return "relu.1", launcher, JUDGE


@pytest.mark.parametrize("order", [[[20], [30], [200]], [[200], [30], [20]], [[20, 30, 200]]])
def test_the_room_that_a_mutant_gets_depends_on_neither_order_nor_batches(monkeypatch, order):
    monkeypatch.setattr(model_call, "_LARGEST_SMALL_ARENA", 32 * MIB)
    bench = BatchExecutor(torch.device("cpu"))
    calls = model_call.ModelCallExecutor(
        bench, TAPE, lambda _: torch.relu, [X], Memory.ZEROS, ["relu.1"], costly=False
    )
    outcomes = {}
    for sizes in order:
        runs = calls.run([allocating(size * MIB) for size in sizes], limit=10)
        outcomes |= {size: run.outcome for size, run in zip(sizes, runs, strict=True)}
    assert outcomes == {20: Outcome.FINISHED, 30: Outcome.UNSUPPORTED, 200: Outcome.UNSUPPORTED}
