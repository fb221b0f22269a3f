"""Every bundled substrate is correct, and has a control group."""

import pytest

from kernelmut.census.plan import subject_of, write_program
from kernelmut.execution.executor import Executor
from kernelmut.execution.messages import OracleTask
from kernelmut.matrix.rows import Memory
from kernelmut.mutating import edits_of
from kernelmut.mutation.catalogue import harmless_rewrites
from kernelmut.probe.pool import probe_pool
from kernelmut.substrate.targets import bundled_targets

TARGETS = {target.substrate.name: target for target in bundled_targets()}


@pytest.fixture(scope="module")
def interpreter():
    with Executor("cpu") as executor:
        executor.connect()
        yield executor


@pytest.mark.parametrize("name", TARGETS)
def test_the_kernel_matches_fp64_on_ragged_sizes_in_hostile_memory(name, interpreter, tmp_path):
    target = TARGETS[name]
    probe = next(probe for label, probe in probe_pool(target) if label.startswith("ragged/normal"))
    original = write_program(tmp_path, 0, target, None)
    [gate] = interpreter.run(OracleTask(subject_of(target, original), probe, False, Memory.NAN, [], None))
    assert (gate.invalid, gate.original_bug, gate.zeros_pass) == (None, None, False)


@pytest.mark.parametrize("name", TARGETS)
def test_it_has_at_least_three_harmless_rewrites(name):
    assert len(edits_of(TARGETS[name], harmless_rewrites())) >= 3
