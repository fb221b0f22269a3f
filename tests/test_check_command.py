"""The `check` command, a run directory, and the evidence for reduced precision."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from fixtures.runs import WARM

from kernelmut import api
from kernelmut.analysis.scoring.holdout import is_held_out
from kernelmut.errors import InputError

ROOT = Path(__file__).parents[1]
EXAMPLE = ROOT / "examples" / "check_a_candidate"


def kernelmut(*words):
    command = [sys.executable, *WARM, *map(str, words), "--device", "cpu"]
    return subprocess.run(command, cwd=ROOT, capture_output=True, text=True)


def test_a_run_directory_gets_a_verdict_for_each_file_and_its_failure_replays(tmp_path):
    level, run = tmp_path / "KernelBench" / "level1", tmp_path / "run"
    level.mkdir(parents=True)
    run.mkdir()
    shutil.copy(EXAMPLE / "problem.py", level / "7_Linear_softmax.py")
    source = (EXAMPLE / "candidate.py").read_text()
    samples = [
        source.encode(),
        source.replace("tl.exp(", "tl.exp2(").encode(),
        b"class Other: ...",
        b"\xff\xfe",
    ]
    for number, sample in enumerate(samples):
        (run / f"level_1_problem_7_sample_{number}_kernel.py").write_bytes(sample)

    done = kernelmut(
        "check", run, "--kernelbench", tmp_path, "--probes", 1, "--out", tmp_path / "saved", "--json"
    )
    result = json.loads(done.stdout)
    assert (done.returncode, result["verdict"]) == (1, "fail")
    assert [each["verdict"] for each in result["candidates"]] == ["pass", "fail", "error", "error"]
    assert "does not define ModelNew" in result["candidates"][2]["reason"]

    replayed = kernelmut("replay", result["failures"][0]["artefact"])
    assert replayed.returncode == 0
    assert "fails again" in replayed.stdout
    assert "are as saved, byte for byte" in replayed.stdout


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ([EXAMPLE / "candidate.py"], "--reference"),
        (["missing.py", "--reference", "softmax"], "cannot read"),
        ([EXAMPLE / "candidate.py", "--reference", "softmax", "--weights", "w"], "OURS=THEIRS"),
        ([ROOT / "docs"], "no candidate"),
    ],
)
def test_bad_usage_exits_with_2(words, message):
    done = kernelmut("check", *words)
    assert (done.returncode, done.stdout) == (2, "")
    assert message in " ".join(done.stderr.split())


def test_reading_a_saved_failure_runs_no_code(tmp_path):
    from kernelmut.runtime.jobs import Device
    from kernelmut.spec.probes.pool import scale_probe
    from kernelmut.workflows.check import lookup, saved_failure
    from kernelmut.workflows.check.messages import CheckRequest, CheckStep
    from kernelmut.workflows.check.results import Failure, Layer

    (tmp_path / "trap.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')\n")
    candidate = lookup.candidate_named(f"{tmp_path}/trap.py:solve")
    reference = lookup.reference_named("softmax", candidate, None)
    matter = CheckRequest(candidate, reference, lookup.key_of(reference), {}, (), False, 5.0)
    step = CheckStep(Layer.PROBES, scale_probe(reference))
    path = saved_failure.save(
        tmp_path, matter, step, Failure(Layer.PROBES, "wrong"), Device("cpu", 90, 0, "", "")
    )
    assert saved_failure.SavedFailure.read(path, None).step == step
    assert not (tmp_path / "ran").exists()


def test_a_closed_checker_says_so():
    checker = api.Checker("cpu")
    checker.close()
    with pytest.raises(InputError, match="closed"):
        checker.check(EXAMPLE / "candidate.py", EXAMPLE / "problem.py")


def test_the_probes_expose_held_out_faults_that_played_no_part_in_choosing_them():
    from kernelmut.api.arguments import open_matrix
    from kernelmut.matrix.witness import Exposure, exposures, findings
    from kernelmut.spec.probes.directed import EditSite, aimed_probes
    from kernelmut.spec.probes.pool import probe_pool
    from kernelmut.workflows.check.messages import OpenedCheck
    from kernelmut.workflows.check.plan import CheckPlan

    matrix = open_matrix(None)
    problems = matrix.problems([f"L1/{number}" for number in range(5, 101, 5)])
    matrix.fill(problems)
    caught = []
    for problem in problems:
        target = problem.target
        plan = CheckPlan(OpenedCheck(target, None, 0, (), (), None, ()), (), is_model_candidate=False)
        recipes = {probe.recipe for probe in plan.small_probes()}
        general = [*probe_pool(target), *aimed_probes(target, EditSite(precision=True))]
        assert recipes <= {each.probe.recipe for each in general}
        tried = [at for at, row in enumerate(problem.probes) if row.recipe in recipes]
        exposed = (exposures(problem, probes=tried)[:, :, 0, 0] == Exposure.VALUES).any(axis=1)
        caught += [
            exposed[each.index] for each in findings(problem) if each.is_headline and is_held_out(each.mutant)
        ]
    assert len(caught) > 500
    assert sum(caught) >= 0.99 * len(caught)


COMPILING = """
import json, torch, triton, triton.language as tl
from kernelmut.workflows.check.worker import hooks, precision, launch_log
from kernelmut.worker.triton_backend.compilation import compile_without_device
from kernelmut.worker.triton_backend.tuning import pinned_config

@triton.jit
def kernel(x_ptr, n, WAY: tl.constexpr):
    at = tl.arange(0, 16)[:, None] * 16 + tl.arange(0, 16)[None, :]
    x_f16 = tl.load(x_ptr + at, mask=at < n)
    if WAY == "default":
        y = tl.dot(x_f16, x_f16)
    elif WAY == "ieee":
        y = tl.dot(x_f16, x_f16, input_precision="ieee")
    elif WAY == "bfloat16":
        y = tl.dot(x_f16.to(tl.bfloat16), x_f16.to(tl.bfloat16))
    elif WAY is None:
        y = tl.arange(0, 3)
    else:
        y = x_f16.to(tl.float16).to(tl.float32) * 2
    tl.store(x_ptr + at, y)

compile_without_device(90)
hooks.install_hooks(on_gpu=True)

def compiled(n, way, specialised=False):
    with launch_log.LaunchLog(specialised=specialised).watching(60, on_gpu=True):
        return kernel.warmup(torch.empty(256), n, way, grid=(1,))

ways = ("default", "ieee", "bfloat16", "round trip")
kinds = {way: sorted(precision.narrowing_in(compiled(256, way).asm["ttir"]).below("float32")) for way in ways}
shared = [compiled(256, "round trip") is compiled(7, "round trip", own) for own in (False, True)]

# The third config cannot compile.
tuned = triton.autotune([triton.Config({"WAY": way}, num_warps=n) for way, n in
                         [("ieee", 4), ("other", 1), (None, 8), ("other", 2)]], key=[])(kernel)
binaries = kernel.caches_for_any_size[triton.runtime.driver.active.get_current_device()][0]
before = set(binaries)
log = launch_log.LaunchLog(specialised=False, configs_ahead=4)
with pinned_config(0, cold=False), log.watching(60, on_gpu=True):
    tuned.run(torch.empty(256), 256, grid=(1,), warmup=True)
ahead = sorted(each.metadata.num_warps for key, each in binaries.items() if key not in before)
print(json.dumps([kinds, shared, ahead]))
"""


def test_compiled_kernels_show_their_precision_and_small_probes_share_one_binary(tmp_path, monkeypatch):
    (tmp_path / "compiling.py").write_text(COMPILING)
    for name, value in {"PYTHONPATH": ROOT, "TRITON_CACHE_DIR": tmp_path, "TRITON_INTERPRET": 0}.items():
        monkeypatch.setenv(name, str(value))
    monkeypatch.delenv("TRITON_STORE_BINARY_ONLY", raising=False)
    done = subprocess.run(
        [sys.executable, tmp_path / "compiling.py"], capture_output=True, text=True, check=True
    )
    kinds, shared, ahead = json.loads(done.stdout)
    assert kinds == {"default": ["TF32"], "ieee": [], "bfloat16": ["bfloat16"], "round trip": []}
    assert shared == [True, False]
    assert ahead == [1, 2, 4]
