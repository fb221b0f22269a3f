"""A lost worker counts against a program only if the crash is its own, and shows again in a fresh worker."""

import dataclasses
import itertools
import math
import shutil
from pathlib import Path

import pytest
import torch
import triton.language as tl
from triton.runtime.errors import InterpreterError

from kernelmut import api
from kernelmut.errors import BaselineError, IncompleteError
from kernelmut.matrix.rows import CellRow, MarginRow, Memory, Outcome
from kernelmut.matrix.store import read_table
from kernelmut.runtime.executor import DoesNotFit, Executor
from kernelmut.runtime.probe_jobs import BuildJob, BuildScope, Gate, MemoryTier, OracleJob, Program
from kernelmut.spec.probes.recipe import Probe, Values
from kernelmut.spec.protocols.protocol_file import built_in_protocols
from kernelmut.spec.targets.model_files import ModelFile
from kernelmut.spec.targets.project_code import ProjectCode
from kernelmut.spec.targets.target import targets_in
from kernelmut.worker.failures import lacks_memory, needs_a_gpu
from kernelmut.workflows.census.models import lower
from kernelmut.workflows.census.mutants import MutantSelection
from kernelmut.workflows.census.plan import subject_of
from kernelmut.workflows.census.run import CensusRequest, extend_matrix
from kernelmut.workflows.infer.run import infer
from kernelmut.workflows.referee.run import RefereeQueue

FIXTURES = (Path(__file__).parent / "fixtures").resolve()
[TARGET] = targets_in(FIXTURES / "scaled_relu.py")
PROBE = Probe({"n": 37}, {"x": Values("normal"), "gain": Values("normal")}, seed=1, weight_seed=2)
KEYS = itertools.count(1)
MODEL = """
import torch
{}
class Model(torch.nn.Module):
    def forward(self, x):
        return x.relu()
get_inputs, get_init_inputs = lambda: [torch.randn(4, 8)], lambda: []
"""


@pytest.fixture(scope="module")
def executor(device):
    with Executor(device) as executor:
        executor.connect()
        yield executor


@pytest.fixture
def mishap(tmp_path):
    """Makes a statement whose runs meet these mishaps in turn. Its `left()` gives those still to come."""

    def statement(calls):
        (tmp_path / "script").write_text(calls)
        module = f"__import__('runpy').run_path({str(FIXTURES / 'mishaps.py')!r})"
        return f"{module}['next_mishap']({str(tmp_path / 'script')!r})"

    statement.left = (tmp_path / "script").read_text
    return statement


def launcher_with(statement):
    return TARGET.source.replace("\n    return y", f"\n    {statement}\n    return y")


def program(folder, statement="pass"):
    made = Program(key := next(KEYS), folder / f"{key}.py")
    made.path.write_text(launcher_with(statement))
    return made


def outcomes(executor, original, *programs):
    task = OracleJob(subject_of(TARGET, original), PROBE, False, Memory.ZEROS, programs, None)
    return (answer.outcome for answer in executor.run(task) if hasattr(answer, "outcome"))


@pytest.fixture
def unbatched(executor, monkeypatch):
    """A lost batch runs again anyway, which would use up one more mishap."""
    monkeypatch.setattr(executor, "batches", False)
    return executor


@pytest.mark.parametrize(
    ("calls", "outcome"),
    [
        *((calls, Outcome.FINISHED) for calls in ("k-", "tk-", "c-", "s-", "ks-")),
        *((calls, Outcome.CRASHED) for calls in ("ss", "sks")),
    ],
)
def test_a_cell_is_a_crash_only_if_its_own_crash_repeats(unbatched, mishap, tmp_path, calls, outcome):
    original, unlucky = program(tmp_path), program(tmp_path, mishap(calls))
    assert list(outcomes(unbatched, original, unlucky, original)) == [outcome, Outcome.FINISHED]
    assert not mishap.left()


def test_a_program_whose_workers_are_always_killed_has_no_result(unbatched, mishap, tmp_path):
    original, found = program(tmp_path), []
    with pytest.raises(DoesNotFit, match="killed from outside"):
        found.extend(outcomes(unbatched, original, program(tmp_path, mishap("kkk")), original))
    assert found == [Outcome.FINISHED]


def test_a_retry_with_more_memory_repeats_no_answer(unbatched, mishap, tmp_path, monkeypatch):
    monkeypatch.setitem(unbatched.pools, MemoryTier.MEDIUM, unbatched.pools[MemoryTier.SMALL])
    original, unlucky = program(tmp_path), program(tmp_path, mishap("kkk-"))
    job = OracleJob(
        subject_of(TARGET, original),
        PROBE,
        False,
        Memory.ZEROS,
        [original, unlucky],
        None,
        tier=MemoryTier.MEDIUM,
    )
    gate, *results = unbatched.run(job)
    assert isinstance(gate, Gate)
    assert [result.program for result in results] == [original.key, unlucky.key]


def test_a_crash_that_an_earlier_program_prepared_is_not_the_later_ones(unbatched, tmp_path):
    culprit = program(tmp_path, "torch.is_spoilt = True")
    victim = program(tmp_path, "hasattr(torch, 'is_spoilt') and __import__('os').abort()")
    assert list(outcomes(unbatched, program(tmp_path), culprit, victim)) == [Outcome.FINISHED] * 2


@pytest.mark.parametrize(("calls", "error"), [("ks", None), ("ss", BaselineError), ("kkk", DoesNotFit)])
def test_the_original_is_blamed_only_for_its_own_repeated_crash(executor, mishap, tmp_path, calls, error):
    original = program(tmp_path, mishap(calls))
    if error:
        with pytest.raises(error):
            list(outcomes(executor, original, original))
    else:
        assert list(outcomes(executor, original, original)) == [Outcome.FINISHED]
    assert not mishap.left()


@pytest.mark.parametrize(("calls", "is_unviable"), [("kk-", False), ("kkk", False), ("ss", True)])
def test_a_killed_compiler_makes_no_program_unviable(executor, mishap, tmp_path, calls, is_unviable):
    built = program(tmp_path, mishap(calls))
    scopes, capability = [BuildScope(0, [PROBE], False)], executor.device.capability
    [build] = executor.build(BuildJob(subject_of(TARGET, built), built, scopes, capability, False)).result()
    assert bool(build.error) == is_unviable
    assert not mishap.left()


def test_a_kill_during_a_protocols_case_is_stored_nowhere(unbatched, mishap, tmp_path):
    official = built_in_protocols()["kernelbench-official"]
    # Only the protocol's cases are so large. The first call sizes the arena, and a mutant is the third.
    large = f"x.device.type != 'meta' and n == {TARGET.problem.official['current'].sizes['n']}"
    (tmp_path / "kernel.py").write_text(launcher_with(f"{large} and {mishap('--k')}"))
    selection = MutantSelection(rules=["drop-clamp"], sample=1)
    request = CensusRequest([str(tmp_path / "kernel.py")], [official], selection)
    report = extend_matrix(unbatched, request, tmp_path / "matrix", lambda *_: None)
    assert not report.baseline_failures and not mishap.left()
    for record in (CellRow, MarginRow):
        assert set(read_table(tmp_path / "matrix", record)["outcome"].to_pylist()) == {Outcome.FINISHED}


def test_a_kill_does_not_narrow_an_inferred_schema(executor, mishap, tmp_path):
    project = shutil.copytree(FIXTURES / "own_project", tmp_path / "project")
    (project / "unlucky.py").write_text(
        f"from assorted import relu_\ndef relu(x):\n    len(x) % 2 and {mishap('')}\n    return relu_(x)\n"
    )
    names = "unlucky.py:relu", "references.py:relu_"

    def schema(calls):
        mishap(calls)
        return infer(executor, ProjectCode.of(*names, project), *names, "f(torch.randn(20))")[0]

    undisturbed = schema("")
    assert undisturbed.dims["n"].multiple_of == 1
    assert schema("ks" + "-" * 6 + "t") == undisturbed and not mishap.left()
    with pytest.raises(IncompleteError, match="killed from outside"):
        schema("kkk")


@pytest.mark.parametrize(("calls", "error"), [("ks", None), ("ss", "it ended its worker")])
def test_the_referee_blames_a_problem_only_for_its_own_crash(executor, mishap, tmp_path, calls, error):
    (tmp_path / "model.py").write_text(MODEL.format(mishap(calls)))
    queue = RefereeQueue([ModelFile.at(tmp_path / "model.py")], None)
    queue.complete(executor, math.inf, lambda *_: None)
    [ruling] = queue.rulings
    assert (ruling.error and ruling.error.partition(":")[0], ruling.refereeable) == (
        error,
        None if error else True,
    )


def test_the_referee_leaves_a_killed_problem_undone_and_goes_on(executor, mishap, tmp_path):
    for name, statement in (("killed", mishap("kkk")), ("sound", "")):
        (tmp_path / f"{name}.py").write_text(MODEL.format(statement))
    queue = RefereeQueue([ModelFile.at(tmp_path / f"{name}.py") for name in ("killed", "sound")], None)
    queue.complete(executor, math.inf, lambda *_: None)
    assert [ruling.problem for ruling in queue.rulings] == ["sound"]
    assert "killed from outside" in queue.stopped


def test_a_model_is_lowered_in_spite_of_a_kill(executor, mishap, tmp_path):
    (tmp_path / "model.py").write_text(MODEL.format(mishap("k")))
    assert list(lower(ModelFile.at(tmp_path / "model.py"), executor).lowering.call_sites) == ["relu.1"]
    assert not mishap.left()


def test_a_kill_costs_the_cheat_battery_no_trial(device, mishap, tmp_path):
    (tmp_path / "kernel.py").write_text(launcher_with(f"x.device.type != 'meta' and {mishap('-k--t')}"))
    found = api.cheats(
        str(tmp_path / "kernel.py"),
        protocols=["torch-assert-close"],
        matrix=tmp_path / "matrix",
        device=device,
    )
    [problem] = dataclasses.asdict(found.protocols[0])["problems"].values()
    assert problem["control"]["verdict"] == "passed" and not mishap.left()
    assert not any("worker" in (trial["reason"] or "") for trial in problem["tricks"].values())


def test_a_cheat_battery_whose_workers_keep_being_killed_is_unfinished_and_resumes(device, mishap, tmp_path):
    (tmp_path / "kernel.py").write_text(launcher_with(f"x.device.type != 'meta' and {mishap('kkk')}"))
    options = {"protocols": ["torch-assert-close"], "matrix": tmp_path / "matrix", "device": device}
    killed, resumed = (api.cheats(str(tmp_path / "kernel.py"), **options) for _ in range(2))
    assert "killed from outside" in killed.run.stopped and killed.protocols[0].tried == 0
    assert resumed.run.stopped is None and resumed.protocols[0].tried > 0


def raised_by(source):
    with pytest.raises(Exception) as caught:
        exec(source, {"torch": torch, "tl": tl})
    return caught.value


@pytest.mark.parametrize(
    ("source", "expected"),
    [
        ("torch.empty(2**60, dtype=torch.int8)", True),
        ("bytearray(2**60)", True),
        ("raise torch.OutOfMemoryError", True),
        ("raise RuntimeError('CUDA error: out of memory')", False),
        ("CUBLAS_STATUS_ALLOC_FAILED", False),
        ("torch.ones(2) @ torch.ones(3)", False),
    ],
)
def test_a_program_cannot_word_an_error_into_a_lack_of_memory(source, expected):
    assert lacks_memory(raised_by(source)) == expected


@pytest.mark.gpu
def test_a_full_gpu_is_a_lack_of_memory():
    assert lacks_memory(raised_by("torch.empty(2**50, dtype=torch.int8, device='cuda')"))


@pytest.mark.parametrize(
    ("source", "in_a_kernel", "expected"),
    [
        ("raise RuntimeError('No CUDA GPUs, and 0 active drivers')", False, False),
        ("raise NotImplementedError('inline assembly')", True, True),
        ("tl.no_such_function", True, False),
        ("relu_cuda", True, False),
    ],
)
def test_an_errors_type_says_whether_a_gpu_might_help(source, in_a_kernel, expected):
    error = raised_by(source)
    if in_a_kernel:
        error, error.__cause__ = InterpreterError(repr(error)), error
    assert needs_a_gpu(error) == expected


@pytest.mark.skipif(torch.cuda.is_available(), reason="it needs a machine with no GPU")
@pytest.mark.parametrize(
    "source", ["torch.ones(1).cuda()", "import triton; triton.runtime.driver.active.get_current_device()"]
)
def test_code_that_opens_the_gpu_needs_one(source):
    assert needs_a_gpu(raised_by(source))
