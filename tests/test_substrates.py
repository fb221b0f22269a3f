"""Every bundled substrate is correct, and has a control group."""

import pytest

from kernelmut.matrix.rows import Memory
from kernelmut.mutation.catalogue import harmless_rewrites
from kernelmut.mutation.mutants import edits_of
from kernelmut.runtime.executor import Executor
from kernelmut.runtime.probe_jobs import OracleJob
from kernelmut.spec.probes.pool import probe_pool
from kernelmut.spec.probes.variants import variant_probes
from kernelmut.spec.targets.target import bundled_targets, resolve
from kernelmut.workflows.census.plan import subject_of, write_program

TARGETS = {target.substrate.name: target for target in bundled_targets()}
CLAIMS = [
    "sharp/normal/strided",
    "sharp/normal/cold tuner",
    "ragged/normal/backward",
    "sharp/normal/backward/strided upstream",
]


@pytest.fixture(scope="module")
def interpreter():
    with Executor("cpu") as executor:
        executor.connect()
        yield executor


@pytest.mark.parametrize("name", TARGETS)
def test_the_kernel_matches_fp64_in_hostile_memory_on_all_that_it_claims(name, interpreter, tmp_path):
    target = TARGETS[name]
    probes = {
        label.replace("/weights", ""): probe
        for label, probe in (*probe_pool(target), *variant_probes(target))
    }
    subject = subject_of(target, write_program(tmp_path, 0, target, None))

    def gate_of(label):
        [gate] = interpreter.run(OracleJob(subject, probes[label], False, Memory.NAN, [], None))
        assert gate.original_bug is None, label
        return gate

    for label in ["ragged/normal", *(label for label in CLAIMS if label in probes)]:
        assert gate_of(label).zeros_pass is False, label
    if "float16" in target.substrate.supports:
        # With so few digits, any one probe may be ill-conditioned.
        labels = [label for label in probes if label.endswith("/float16")]
        labels.sort(key=lambda label: target.elements(probes[label].sizes))
        assert any(gate_of(label).zeros_pass is False for label in labels)


def test_level_1_is_whole():
    assert {target.id for target in resolve(["L1"])} == {f"L1/{number}" for number in range(1, 101)}


@pytest.mark.parametrize("name", TARGETS)
def test_it_has_at_least_three_harmless_rewrites(name):
    assert len(edits_of(TARGETS[name], harmless_rewrites())) >= 3
