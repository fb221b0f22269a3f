"""Whole runs, through the public API and the command line."""

import contextlib
import functools
import json
import os
import select
import shutil
from pathlib import Path
from unittest import mock

import pytest
from fixtures.runs import (
    FIXTURES,
    OFFICIAL,
    all_details,
    assert_same_results,
    descendants,
    halting,
    kernelmut,
    paused_midway,
    repeated_rows,
    stored,
)

from kernelmut import api
from kernelmut.matrix.rows import MarginRow
from kernelmut.matrix.tables import Matrix
from kernelmut.runtime.executor import DoesNotFit, Executor
from kernelmut.spec.probes.recipe import Probe, Values
from kernelmut.spec.protocols.lookup import find_checkers
from kernelmut.spec.protocols.suite import Suite
from kernelmut.workflows.census.mutants import MutantSelection
from kernelmut.workflows.census.run import CensusRequest, run_census

EVERY_CLASS = str(FIXTURES / "every_class.py")
RULES = [
    "drop-abs",
    "drop-negation",
    "drop-store-mask",
    "zeros-to-empty",
    "floor-for-ceiling",
    "drop-barrier",
]
SCALED_RELU = FIXTURES / "scaled_relu.py"
SMALL_RUN = ("run", SCALED_RELU, "--rule", "drop-clamp", "--device", "cpu")


def small_run(folder, source=SCALED_RELU, rules="drop-clamp", **options):
    return api.run(str(source), folder, rules=rules, device="cpu", **options)


@pytest.fixture(scope="module", autouse=True)
def one_executor_per_device():
    """Starting one takes seconds, so the runs made in this process share it. Commands start their own."""
    with contextlib.ExitStack() as running, pytest.MonkeyPatch.context() as patch:
        started = functools.cache(lambda device: running.enter_context(Executor(device)))
        for module in ("run", "replay"):
            patch.setattr(
                f"kernelmut.workflows.census.{module}.Executor",
                lambda device, *_: contextlib.nullcontext(started(device)),
            )
        yield


@pytest.fixture(scope="module")
def census_on(tmp_path_factory):
    """The matrix of every_class.py on a device, measured once."""
    folders = {}

    def census(device):
        if device not in folders:
            folder = tmp_path_factory.mktemp(device)
            report = api.run(EVERY_CLASS, folder, protocols=OFFICIAL, rules=RULES, device=device).run
            assert (report.stopped, report.baseline_failures) == (None, {})
            folders[device] = folder
        return folders[device]

    return census


@pytest.fixture(scope="module")
def census(census_on, device):
    return census_on(device)


@pytest.fixture(scope="module")
def found(census):
    return all_details(census)


def mutant(found, text):
    [details] = [each for each in found.values() if each.kind == "fault" and text in each.after]
    return details


def cells_added(folder, earlier):
    """The cells in `folder` that are not among the `earlier` ones."""
    assert not repeated_rows(folder)
    return set(stored(folder)) - set(earlier)


# Classes


@pytest.mark.parametrize(
    ("text", "verdict", "exposure"),
    [
        ("y = x", "witnessed", "values"),
        ("other=0.0) + y)", "witnessed", "guard"),
        ("torch.empty_like", "witnessed", "hostile-memory"),
        ("_unused = x", "equivalent", None),
        ("y = y - 1.0", "unreached", None),
        ("_typed =", "unviable", None),
        ("n = x.numel()", "always-fails", None),
    ],
)
def test_a_known_mutant_gets_its_class(found, text, verdict, exposure):
    details = mutant(found, text)
    assert (details.verdict, details.witness and details.witness.exposure) == (verdict, exposure)


def test_of_two_mutants_with_one_binary_only_one_runs(census, found):
    twins = mutant(found, "flipped = y"), mutant(found, "y = flipped")
    duplicate, witnessed = sorted(twins, key=lambda details: details.verdict)
    assert (duplicate.verdict, witnessed.verdict) == ("duplicate", "witnessed")
    assert witnessed.id in duplicate.note
    rows = Matrix(census).mutant_rows
    assert duplicate.id not in {rows[cell.mutant].id for cell in stored(census)}


def test_a_rule_that_needs_a_gpu_is_not_run_without_one(found, device):
    assert mutant(found, "pass").verdict == {"cpu": "not-run", "cuda": "unwitnessed"}[device]


def test_harmless_rewrites_run_and_none_has_a_witness(census):
    audit = api.audit(OFFICIAL, matrix=census)
    assert audit.matrix.harmless.tried > 0
    assert audit.matrix.harmless.witnessed == 0
    assert not audit.protocols[0].false_rejections


def test_a_fault_at_the_official_size_alone_is_witnessed_by_the_protocols_probe(found):
    details = mutant(found, "y, 0.0 - y)")
    assert (details.verdict, details.witness.exposure) == ("witnessed", "values")
    assert details.witness.probe["sizes"] == {"n": 512}
    assert details.protocols[0].verdict == "rejects"


def test_positive_inputs_let_a_dropped_abs_through(found):
    assert mutant(found, "y = x").protocols[0].verdict == "accepts"


# Order and shards


def test_reverse_order_gives_the_same_cells(census, device, tmp_path):
    request = CensusRequest(
        [EVERY_CLASS], find_checkers([OFFICIAL]), MutantSelection(RULES), device, reverse=True
    )
    run_census(request, tmp_path)
    assert set(stored(tmp_path)) == set(stored(census))
    assert_same_results(tmp_path, census)


def test_merged_shards_equal_the_unsharded_run(census_on, tmp_path):
    whole, shards = census_on("cpu"), [tmp_path / "1", tmp_path / "2"]
    counts = [
        api.run(
            EVERY_CLASS, out, protocols=OFFICIAL, rules=RULES, device="cpu", shard=(part, 2)
        ).matrix.mutants
        for part, out in enumerate(shards, start=1)
    ]
    merged = kernelmut("merge", *shards, "--out", tmp_path / "merged").result()
    assert min(counts) > 0
    assert merged["mutants"] == sum(counts)
    assert_same_results(tmp_path / "merged", whole)
    first, second = (
        kernelmut("audit", "-p", OFFICIAL, "--matrix", out).result() for out in (tmp_path / "merged", whole)
    )
    assert first == second


# Stopping and resuming


@pytest.fixture(scope="module")
def small(tmp_path_factory):
    folder = tmp_path_factory.mktemp("small")
    small_run(folder)
    return folder


def assert_resumes(folder, whole):
    kept, wanted = stored(folder), stored(whole)
    assert 0 < len(kept) < len(wanted)
    assert small_run(folder).run.cells == len(wanted) - len(kept)
    assert set(stored(folder)) == set(wanted)
    assert_same_results(folder, whole)


def test_a_moment_in_which_the_device_is_full_leaves_no_cell_out(small, tmp_path, monkeypatch):
    real_run, shortages = Executor.run, [DoesNotFit()]

    def run(executor, task):
        with contextlib.suppress(IndexError):
            raise shortages.pop()
        yield from real_run(executor, task)

    monkeypatch.setattr(Executor, "run", run)
    small_run(tmp_path)
    assert set(stored(tmp_path)) == set(stored(small))


def test_a_run_keeps_others_out_and_when_killed_leaves_no_worker_and_resumes(small, tmp_path):
    with paused_midway(*SMALL_RUN, "--out", tmp_path) as run:
        workers = [os.pidfd_open(pid) for pid in descendants(run.process.pid)]
        second = kernelmut(*SMALL_RUN, "--out", tmp_path)
        run.process.kill()
    assert second.code == 2
    assert "another run is writing" in second.stderr
    assert len(workers) > 2
    for worker in workers:
        assert select.select([worker], [], [], 60)[0], "a worker outlived the run"
        os.close(worker)
    assert_resumes(tmp_path, small)


def test_ctrl_c_saves_and_resumes(small, tmp_path):
    run = halting("ctrl-c", *SMALL_RUN, "--out", tmp_path).wait()
    assert run.result(code=4)["funnel"]["not-run"] > 0
    assert "interrupted" in run.stderr
    assert_resumes(tmp_path, small)


def test_the_time_limit_saves_and_resumes(small, tmp_path):
    run = halting("an-hour-passes", *SMALL_RUN, "--out", tmp_path, "--time-limit", 3000).wait()
    assert run.result(code=4)["run"]["cells"] == len(stored(tmp_path))
    assert "time limit" in run.stderr
    assert_resumes(tmp_path, small)


# What is run again


def run_two_problems(source, folder):
    # Harmless rewrites would be most of these cells, and other tests cover them.
    with mock.patch("kernelmut.workflows.census.mutants.harmless_rewrites", return_value=()):
        return small_run(folder, source, rules=["drop-abs", "swap-add-subtract"])


@pytest.fixture(scope="module")
def two_problems(tmp_path_factory):
    folder = tmp_path_factory.mktemp("two_problems")
    run_two_problems(FIXTURES / "two_stage.py", folder)
    return folder


def copy_of(folder, tmp_path):
    return shutil.copytree(folder, tmp_path / "matrix")


def edited(source, path, *replacements):
    text = Path(source).read_text()
    for old, new in replacements:
        assert old in text
        text = text.replace(old, new)
    path.write_text(text)
    return str(path)


def test_faults_in_each_kernel_show_in_nested_outputs(two_problems):
    found = all_details(two_problems)
    for text in ("total = ", "offsets, tl.load(x_ptr"):
        details = mutant(found, text)
        assert (details.problem, details.witness.exposure) == ("sum_and_magnitude", "values")


def test_a_rerun_runs_no_cell_and_writes_nothing(small, tmp_path):
    folder = copy_of(small, tmp_path)
    files = set(folder.rglob("*"))
    assert small_run(folder).run.cells == 0
    assert set(folder.rglob("*")) == files


def test_a_comment_a_reformat_and_a_move_run_no_cell(small, tmp_path):
    moved = edited(
        SCALED_RELU,
        tmp_path / "moved.py",
        ("    mask = offsets < n\n", "    # The last tile may be partial.\n\n    mask = (offsets<n)\n"),
        ("tl.maximum(x, 0.0)", "tl.maximum(\n        x,\n        0.,\n    )"),
        ("def reference(x, gain):\n", 'def reference(x, gain):\n    """In PyTorch."""\n'),
    )
    folder = copy_of(small, tmp_path)
    result = small_run(folder, source=moved)
    assert result.run.cells == 0
    assert result.matrix == api.audit(OFFICIAL, matrix=small).matrix


def test_a_changed_kernel_reruns_its_problem_alone(two_problems, tmp_path):
    changed = edited(FIXTURES / "two_stage.py", tmp_path / "two.py", ("tl.abs(a - b)", "tl.abs(b - a)"))
    folder = copy_of(two_problems, tmp_path)
    result = run_two_problems(changed, folder)
    added, rows = cells_added(folder, stored(two_problems)), Matrix(folder).mutant_rows
    assert result.run.cells == len(added)
    assert {rows[cell.mutant].id.partition(":")[0] for cell in added} == {"distance"}
    assert result.matrix.funnel == api.audit(OFFICIAL, matrix=two_problems).matrix.funnel


def test_a_new_rule_runs_its_own_cells_alone(small, tmp_path):
    folder = copy_of(small, tmp_path)
    result = small_run(folder, rules="drop-store")
    added, rows = cells_added(folder, stored(small)), Matrix(folder).mutant_rows
    assert result.run.cells == len(added)
    assert {rows[cell.mutant].rule for cell in added} == {"drop-store"}
    assert all_details(small).items() <= all_details(folder).items()


def test_a_new_protocol_runs_its_own_cells_alone(small, tmp_path):
    folder = copy_of(small, tmp_path)
    assert api.audit(OFFICIAL, matrix=folder).protocols[0].not_run > 0
    result = small_run(folder, protocols=OFFICIAL)
    assert not cells_added(folder, stored(small))
    assert result.run.cells == len({(row.mutant, row.probe) for row in stored(folder, MarginRow)})
    assert api.audit(OFFICIAL, matrix=folder).protocols[0].not_run == 0


def test_a_new_suite_probe_runs_its_own_cells_alone(small, tmp_path):
    probe = Probe({"n": 53}, {"x": Values("normal"), "gain": Values("normal")}, seed=5, weight_seed=6)
    suite = tmp_path / "mine.json"
    suite.write_text(json.dumps(Suite("mine", "", {"demo/1": [("odd", probe)]}).to_json()))
    folder = copy_of(small, tmp_path)
    result = small_run(folder, protocols=str(suite))
    added, rows = cells_added(folder, stored(small)), Matrix(folder).probe_rows
    assert result.run.cells == len(added)
    assert {rows[cell.probe].name for cell in added} == {"odd"}
    [score] = api.audit(str(suite), matrix=folder).protocols
    assert score.detected == score.scored > 0


# Faulty originals, replay and doctor


def test_faulty_originals_exit_with_3_and_no_mutant_of_theirs_runs(tmp_path):
    buggy = edited(SCALED_RELU, tmp_path / "buggy.py", ("0.0) * gain", "0.0) * gain * 1.01"))
    broken = edited(
        SCALED_RELU,
        tmp_path / "broken.py",
        ("arange(0, BLOCK)", "arange(0, BLOCK + 1)"),
        ("demo/1", "demo/9"),
    )
    folder = tmp_path / "matrix"
    run = kernelmut("run", buggy, broken, "--rule", "drop-clamp", "--device", "cpu", "--out", folder)
    assert run.result(code=3)["funnel"]["witnessed"] == 0
    assert "demo/1: the unmutated code has a bug" in run.stderr
    assert "demo/9: the unmutated code does not compile" in run.stderr
    rows = Matrix(folder).mutant_rows
    assert {rows[cell.mutant].id for cell in stored(folder)} <= {"demo/1:original"}


def test_a_witness_replays_by_id(census, found, device):
    details = mutant(found, "y = x")
    replay = kernelmut("replay", details.id, "--matrix", census, "--device", device).result()
    assert replay["reproduced"]
    assert replay["probe"] == details.witness.probe
    assert replay["original_error"] <= replay["rtol"] < replay["error"]


def test_a_saved_witness_replays_with_no_matrix(census_on, tmp_path):
    census = census_on("cpu")
    details = mutant(all_details(census), "torch.empty_like")
    shown = kernelmut("show", details.id, "--matrix", census)
    assert shown.result()["witness"]["probe"] == details.witness.probe
    (tmp_path / "witness.json").write_text(shown.stdout)
    replay = api.replay(tmp_path / "witness.json", device="cpu")
    assert replay.reproduced
    assert replay.memory == details.witness.memory != "zeros"


def test_doctor_names_the_device_that_runs_would_use(census_on):
    diagnosis = kernelmut("doctor").result()
    interpreted = diagnosis["device"] == Matrix(census_on("cpu")).environment.device
    assert diagnosis["device"]
    assert diagnosis["packages"]["triton"]
    assert interpreted == any("interpreter" in limit for limit in diagnosis["limits"])
