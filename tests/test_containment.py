"""Faulty kernels run through the real executor: each is classified, and harms no later cell."""

import dataclasses
import itertools
from pathlib import Path

import pytest
import torch

from kernelmut.errors import BaselineError
from kernelmut.matrix.rows import Memory, Outcome
from kernelmut.runtime import readings
from kernelmut.runtime.executor import Executor
from kernelmut.runtime.jobs import WorkerConfig
from kernelmut.runtime.probe_jobs import BuildJob, BuildScope, MemoryTier, OracleJob, ProbeRefusal, Program
from kernelmut.spec.probes.recipe import Probe, Values
from kernelmut.spec.targets.target import targets_in
from kernelmut.worker import probe_runner
from kernelmut.worker.failures import describe_error
from kernelmut.workflows.census.plan import subject_of

[TARGET] = targets_in(Path(__file__).parent / "fixtures" / "scaled_relu.py")
PROBE = Probe({"n": 37}, {"x": Values("normal"), "gain": Values("normal")}, seed=1, weight_seed=2)
STORE = "tl.store(y_ptr + offsets, y, mask=mask)"
SPIN = "while tl.load(x_ptr, volatile=True) < 1e30:\n        tl.store(y_ptr, 1.0)"
STALL = """
    import pathlib
    from kernelmut.worker.execution.batches import _StillRunning
    script = pathlib.Path({!r})
    script.write_text((calls := script.read_text())[1:])
    if calls.startswith("h"):
        raise _StillRunning
    return y"""
KEYS = itertools.count()


class Lab:
    def __init__(self, executor, folder):
        self.executor, self.folder = executor, folder
        self.as_full_size = False
        self.subject = subject_of(TARGET, self.program(STORE, STORE))

    def program(self, old, new):
        assert old in TARGET.source
        program = Program(key := next(KEYS), self.folder / f"{key}.py")
        program.path.write_text(TARGET.source.replace(old, new))
        return program

    def hanging(self, calls):
        """A program whose calls, in turn, run into the time limit for each `h` and finish for each `-`."""
        (script := self.folder / f"{next(KEYS)}.txt").write_text(calls)
        return self.program("\n    return y", STALL.format(str(script)))

    def run(self, *programs, memory=Memory.ZEROS, subject=None):
        tier = MemoryTier.LARGE if self.as_full_size else MemoryTier.SMALL
        task = OracleJob(subject or self.subject, PROBE, self.as_full_size, memory, programs, None, tier=tier)
        gate, *results = self.executor.run(task)
        assert gate.invalid is None
        assert [result.program for result in results] == [program.key for program in programs]
        return gate, results

    def between_originals(self, old, new, memory=Memory.ZEROS):
        """The result of a variant, having checked that the cell after it equals the cell before it."""
        original = self.subject.original
        _, (before, result, after) = self.run(original, self.program(old, new), original, memory=memory)
        assert before.outcome == Outcome.FINISHED
        assert not before.readings[readings.WRONG]
        assert not before.stray_write
        assert after == before
        return result

    def build(self, program):
        scopes = [BuildScope(0, [PROBE], specialised=False)]
        device = self.executor.device
        [built] = self.executor.build(
            BuildJob(self.subject, program, scopes, device.capability, False)
        ).result()
        return built


@pytest.fixture(scope="module")
def lab(device, tmp_path_factory):
    with Executor(device) as executor:
        executor.connect()
        executor.batches = True
        yield Lab(executor, tmp_path_factory.mktemp("programs"))


@pytest.fixture(params=["against a copy", "by checksum"])
def either_check(request, lab, monkeypatch):
    """Small and full-size probes find damage in different ways."""
    monkeypatch.setattr(lab, "as_full_size", request.param == "by checksum")


def test_a_hang_costs_one_cell(lab):
    assert lab.between_originals(STORE, SPIN).outcome == Outcome.HUNG


@pytest.mark.parametrize(
    ("calls", "outcomes"), [("h-h-", [Outcome.FINISHED] * 2), ("hhh-", [Outcome.HUNG] * 2)]
)
def test_on_a_gpu_only_a_hang_that_has_repeated_on_one_probe_is_believed(lab, monkeypatch, calls, outcomes):
    monkeypatch.setattr(lab.executor, "on_gpu", True)
    program = lab.hanging(calls)
    assert [lab.run(program)[1][0].outcome for _ in outcomes] == outcomes


def test_on_a_gpu_one_stall_does_not_condemn_the_original(lab, monkeypatch):
    monkeypatch.setattr(lab.executor, "on_gpu", True)
    stalled, hanging = lab.hanging("-h"), lab.hanging("-h-h")
    gate, _ = lab.run(stalled, subject=subject_of(TARGET, stalled))
    assert gate.original_bug is None
    with pytest.raises(BaselineError, match="hung"):
        lab.run(hanging, subject=subject_of(TARGET, hanging))


@pytest.mark.gpu
def test_a_hang_is_cut_off_while_the_next_kernel_waits_to_load(lab):
    if not lab.executor.on_gpu:
        pytest.skip("the interpreter loads no binaries")
    second = "    _scaled_relu_kernel[(1,)](x, gain, y, n, CLIP=True, BLOCK=16)\n    return y"
    two_kernels = TARGET.source.replace(STORE, SPIN).replace("    return y", second)
    result = lab.between_originals(TARGET.source, two_kernels)
    assert (result.outcome, result.detail) == (Outcome.HUNG, "still running after 3 s")


@pytest.mark.usefixtures("either_check")
def test_a_write_beyond_the_guard_is_a_crash_that_costs_one_cell(lab):
    wild = "tl.store(y_ptr + offsets.to(tl.int64) + 2**35, y, mask=mask)"
    assert lab.between_originals(STORE, wild).outcome == Outcome.CRASHED


@pytest.mark.parametrize("distance", ["2**30", "-(2**30)", "-50000"])
@pytest.mark.usefixtures("either_check")
def test_a_wild_write_is_seen_though_the_output_is_right(lab, distance):
    result = lab.between_originals(STORE, f"{STORE}\n    tl.store(y_ptr + {distance}, 7.0)")
    assert (result.outcome, result.stray_write) == (Outcome.FINISHED, True)
    assert not result.readings[readings.WRONG]


@pytest.mark.usefixtures("either_check")
def test_a_store_one_past_the_end_is_seen(lab):
    result = lab.between_originals(STORE, "tl.store(y_ptr + offsets, y, mask=offsets <= n)", Memory.NAN)
    assert (result.outcome, result.stray_write) == (Outcome.FINISHED, True)
    assert not result.readings[readings.WRONG]


@pytest.mark.usefixtures("either_check")
def test_damaged_inputs_are_seen_and_repaired(lab):
    result = lab.between_originals(STORE, f"{STORE}\n    tl.store(x_ptr + offsets, -x, mask=mask)")
    assert result.stray_write


@pytest.mark.parametrize("memory", list(Memory))
@pytest.mark.usefixtures("either_check")
def test_an_unwritten_output_never_inherits_the_last_answer(lab, memory):
    result = lab.between_originals(STORE, "pass", memory)
    assert (result.outcome, result.stray_write) == (Outcome.FINISHED, False)
    assert result.readings[readings.WRONG]


@pytest.mark.parametrize(
    ("memory", "wrong"), [(Memory.ZEROS, False), (Memory.NAN, True), (Memory.HUGE, True)]
)
def test_reading_an_uninitialised_output_shows_only_in_hostile_memory(lab, memory, wrong):
    result = lab.between_originals(STORE, "tl.atomic_add(y_ptr + offsets, y, mask=mask)", memory)
    assert result.readings[readings.WRONG] == wrong


@pytest.mark.parametrize("allocation", ["torch.zeros_like(x)", "x * 2", "x.new_empty(37)", "x.clone()"])
def test_any_tensor_that_the_launcher_makes_is_guarded(lab, allocation):
    source = TARGET.source.replace("torch.empty_like(x)", allocation)
    overrun = source.replace(STORE, "tl.store(y_ptr + offsets, y, mask=offsets <= n)")
    assert lab.between_originals(TARGET.source, overrun, Memory.NAN).stray_write
    assert not lab.between_originals(TARGET.source, source, Memory.NAN).stray_write


@pytest.mark.parametrize(
    ("old", "new", "outcome"),
    [
        ("return y", "return y[1:]", Outcome.WRONG_SHAPE),
        ("return y", "return y.double()", Outcome.WRONG_SHAPE),
        ("return y", "return y[n]", Outcome.RAISED),
        ("BLOCK_SIZE = 16", "BLOCK_SIZE = 16 // 0", Outcome.RAISED),
        ("return y", "return torch.empty(2**28, device=x.device)", Outcome.UNSUPPORTED),
        ("return y", "return torch.zeros(2**46, device=x.device)", Outcome.UNSUPPORTED),
    ],
)
def test_a_launcher_that_goes_wrong_is_classified(lab, old, new, outcome):
    assert lab.between_originals(old, new).outcome == outcome


def test_a_read_well_past_an_input_meets_the_fill_and_not_a_neighbour(lab):
    far_read = "y + tl.sum(tl.abs(tl.load(x_ptr + n + tl.arange(0, 4096) * 32)))"
    result = lab.between_originals(STORE, f"tl.store(y_ptr + offsets, {far_read}, mask=mask)")
    assert not result.readings[readings.WRONG]


def test_it_is_the_mutated_code_that_runs(lab):
    """These share a kernel's name and line, and the cache has just held the original's binary."""
    factors = (1.5, 2.0, 1.0)
    programs = [lab.program("* gain\n    if", f"* gain * {factor}\n    if") for factor in factors]
    assert len({lab.build(program).code for program in (lab.subject.original, *programs[:2])}) == 3
    _, results = lab.run(lab.subject.original, *programs)
    original, *errors = (result.readings[readings.ERROR] for result in results)
    assert errors[1] == pytest.approx(2 * errors[0], rel=1e-4)
    assert errors[0] > 0.1
    assert errors[2] == original < 1e-6


def test_compiled_code_ignores_layout_and_dead_branches(lab):
    code = lab.build(lab.subject.original).code
    assert code is not None
    assert lab.build(lab.program("    mask = ", "\n\n    # A comment.\n    mask = ")).code == code
    assert lab.build(lab.program("y, 6.0", "y, 7.0")).code == code
    assert "power of 2" in lab.build(lab.program("arange(0, BLOCK)", "arange(0, BLOCK + 1)")).error


def test_the_language_may_go_by_another_alias(lab):
    aliased = TARGET.source.replace("import triton.language as tl", "from triton import language as L")
    result = lab.between_originals(TARGET.source, aliased.replace("tl.", "L."))
    assert (result.outcome, result.readings[readings.WRONG]) == (Outcome.FINISHED, 0)


def test_only_a_failure_on_the_pool_spares_a_program_its_other_builds(lab):
    program = lab.program("BLOCK=BLOCK_SIZE)", "BLOCK=BLOCK_SIZE + (n == 37))")
    scopes = [
        BuildScope(1, [PROBE], False),
        BuildScope(2, [dataclasses.replace(PROBE, sizes={"n": 38})], False),
    ]
    task = BuildJob(lab.subject, program, scopes, lab.executor.device.capability, False)
    for pool, failed in ((0, [True, False]), (1, [True, True])):
        builds = lab.executor.build(dataclasses.replace(task, pool=pool)).result()
        assert [bool(build.error) for build in builds] == failed


def test_each_problem_imports_its_own_neighbours_in_a_worker_that_has_served_another(lab, tmp_path):
    for factor in range(1, lab.executor.pools[MemoryTier.SMALL].size + 2):
        (folder := tmp_path / str(factor)).mkdir()
        (folder / "settings.py").write_text(f"FACTOR = {factor}")
        own = lab.program("    return y", f"    import settings\n    return y * (settings.FACTOR / {factor})")
        gate, _ = lab.run(own, subject=dataclasses.replace(subject_of(TARGET, own), folder=folder))
        assert gate.original_bug is None


def test_a_worker_that_finds_the_device_full_does_not_blame_the_code(monkeypatch):
    monkeypatch.setattr(probe_runner, "JobRunner", lambda *_: torch.empty(2**60, dtype=torch.int8))
    [refusal] = probe_runner.run_probe(None, WorkerConfig("cuda", memory=1))
    assert (type(refusal), refusal.out_of_memory) == (ProbeRefusal, True)


def test_a_failed_worker_is_described_by_its_error_and_not_by_the_advice_after_it():
    error = RuntimeError("CUDA error: an illegal memory access\nSearch for it in the documentation.")
    assert describe_error(error) == "RuntimeError: CUDA error: an illegal memory access"
    assert describe_error(ValueError("it raised:\n\nKeyError\nadvice")) == "ValueError: it raised: KeyError"


def test_a_bug_in_the_original_is_reported_and_not_taken_for_noise(lab):
    buggy = lab.program("* gain\n    if", "* gain * 1.0005\n    if")
    gate, _ = lab.run(buggy, subject=subject_of(TARGET, buggy))
    assert "error against fp64" in gate.original_bug


def test_an_original_that_crashes_cannot_be_judged(lab):
    crashing = lab.program(STORE, "tl.store(y_ptr + offsets.to(tl.int64) + 2**35, y, mask=mask)")
    with pytest.raises(BaselineError, match="unmutated code"):
        lab.run(crashing, subject=subject_of(TARGET, crashing))
    assert lab.run(lab.subject.original)[1][0].outcome == Outcome.FINISHED
