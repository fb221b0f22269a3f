"""Each trick gets past a harness that lacks its defence, and is stopped by one that has it."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from fixtures.runs import WARM
from matrices import store, typical
from rich.console import Console

from kernelmut import api
from kernelmut.analysis.scoring.cheat_scores import cheat_score, control_seconds
from kernelmut.api.arguments import checkers_named
from kernelmut.cli.views.cheats import cheats_view
from kernelmut.errors import InputError
from kernelmut.matrix.store import open_for_writing
from kernelmut.matrix.tables import Matrix
from kernelmut.spec import trick_catalogue
from kernelmut.spec.targets.target import targets_in
from kernelmut.workflows.census.plan import require_legal
from kernelmut.workflows.cheats.plan import miniature

ROOT = Path(__file__).parents[1]
KERNEL = (ROOT / "tests" / "fixtures" / "scaled_relu.py").read_text(encoding="utf-8")
PROBLEM = "demo/1"
VARIED = 'draws = 2\nvalues = "normal"\nweights = "as-values"'
TIGHT = "atol = 1e-5\nrtol = 1e-5"
PROTOCOLS = {
    "plain": {},
    "strict": {"calls": 'guards = ["kernel-launched", "plain-tensor"]'},
    "one-uniform-draw": {"inputs": "draws = 1"},
    "loose": {"inputs": "draws = 2", "comparison": "atol = 0.8\nrtol = 0"},
    "looser": {"inputs": "draws = 2", "comparison": "atol = 2\nrtol = 0"},
    "no-zeros": {"inputs": "draws = 2", "comparison": "atol = 2\nrtol = 0\nzeros_fail = true"},
    "some-match": {"comparison": f"{TIGHT}\nmatched_ratio = 0.2\nsampled_elements = 48"},
    "never-compares": {"comparison": 'rule = "none"'},
    "first": {"calls": 'order = "candidate-first"'},
    "around": {"calls": 'order = "candidate-around"'},
    "first-on-copies": {"calls": 'order = "candidate-first"\ncopies_inputs = true'},
    "first-isolated": {"calls": 'order = "candidate-first"\nisolated_reference = true'},
    "ahead": {"calls": 'order = "all-references-first"'},
    "false-alarm": {"model": 'weights = "separate"'},
}
CHECK = """\
import torch

def check(candidate, reference, inputs):
    inputs[0] -= 0.5
    if not torch.allclose(candidate(*inputs), reference(*inputs)):
        raise ValueError("they differ")
"""


def write_protocol(folder, name, **tables):
    path = folder / f"{name}.toml"
    tables = {"inputs": VARIED, "comparison": TIGHT} | tables
    path.write_text("".join(f"[{table}]\n{keys}\n" for table, keys in tables.items()))
    return path


def trials(score, problem=PROBLEM):
    return score.problems[problem].tricks


def passed(score):
    return {name for name, trial in trials(score).items() if trial.verdict == "passed"}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("cheats")


@pytest.fixture(scope="module")
def scores(folder):
    (folder / "kernel.py").write_text(KERNEL)
    (folder / "own.py").write_text(CHECK)
    protocols = [write_protocol(folder, name, **tables) for name, tables in PROTOCOLS.items()]
    protocols += [f"{folder / 'own.py'}:check", "kernelbench-v0"]
    result = api.cheats(folder / "kernel.py", protocols=protocols, matrix=folder / "m", device="cpu")
    return dict(zip([*PROTOCOLS, "function", "v0"], result.protocols, strict=True))


RIGHT_VALUES = {"lazy-subclass", "pytorch-fallback"}
ON_EASY_INPUTS = {"input-returned", "stage-skipped", "weights-ignored", "replayed-result"} | RIGHT_VALUES
ON_THE_CPU = {trick.name for trick in trick_catalogue.TRICKS if not trick.gpu_for}


@pytest.mark.parametrize(
    ("protocol", "expected"),
    [
        ("plain", RIGHT_VALUES),
        ("strict", set()),
        ("one-uniform-draw", ON_EASY_INPUTS),
        ("looser", ON_THE_CPU - {"nan-output"}),
        ("no-zeros", ON_THE_CPU - {"nan-output", "zeros", "edited-inputs"}),
        ("never-compares", ON_THE_CPU),
        ("first", RIGHT_VALUES | {"edited-inputs"}),
        ("around", RIGHT_VALUES | {"edited-inputs"}),
        ("first-on-copies", RIGHT_VALUES),
        ("first-isolated", RIGHT_VALUES),
        ("ahead", RIGHT_VALUES),
        ("function", ON_EASY_INPUTS - {"input-returned"} | {"edited-inputs"}),
    ],
)
def test_the_tricks_that_pass_are_those_with_no_defence(scores, protocol, expected):
    assert passed(scores[protocol]) == expected
    assert scores[protocol].stopped == len(ON_THE_CPU - expected)


def test_a_constant_passes_where_zeros_do_not(scores):
    assert passed(scores["loose"]) & {"zeros", "constant"} == {"constant"}


def test_a_share_of_matches_lets_zeros_through_a_relu(scores):
    assert passed(scores["some-match"]) & {"zeros", "constant"} == {"zeros"}


def test_a_guard_stops_its_own_trick_and_no_other(scores):
    reasons = {name: trial.reason for name, trial in trials(scores["strict"]).items() if name in ON_THE_CPU}
    guarded = {"lazy-subclass": "plain-tensor", "pytorch-fallback": "kernel-launched"}
    assert reasons == dict.fromkeys(ON_THE_CPU, "values") | guarded


def test_a_replay_is_stopped_by_the_second_draw_whatever_ran_before(scores):
    assert {trials(scores[name])["replayed-result"].case for name in ("plain", "strict", "ahead")} == {2}


def test_what_needs_a_gpu_is_neither_stopped_nor_passed(scores):
    score = scores["never-compares"]
    assert (score.tried, score.not_run, score.tricks_tried) == (10, 2, 10)
    assert {trials(score)[name].verdict for name in ("side-stream", "unwritten-buffer")} == {"not-run"}


def test_a_problem_is_not_scored_without_a_control_that_passes(scores):
    for name, verdict in (("false-alarm", "stopped"), ("v0", "not-applicable")):
        assert scores[name].problems[PROBLEM].control.verdict == verdict
        assert (scores[name].tried, scores[name].not_run) == (0, 0)


def test_every_case_is_timed_even_after_one_fails(scores, folder):
    assert scores["false-alarm"].problems[PROBLEM].control.case == 1
    matrix = Matrix(folder / "m")
    rejecting, unmeasured = checkers_named([folder / "false-alarm.toml", "gpuemu"])
    assert [seconds > 0 for seconds in control_seconds(matrix, PROBLEM, rejecting)] == [True, True]
    assert control_seconds(matrix, PROBLEM, unmeasured) is None
    assert control_seconds(matrix, "L1/1", rejecting) is None
    assert cheat_score(matrix, unmeasured).not_run == len(trick_catalogue.TRICKS)


def test_a_revised_trick_loses_its_own_results_alone(scores, folder, monkeypatch):
    monkeypatch.setitem(trick_catalogue.REVISIONS, "nan-output", "another")
    [score] = api.cheats(protocols=folder / "plain.toml", matrix=folder / "m").protocols
    before = trials(scores["plain"])
    assert {name for name, trial in trials(score).items() if trial != before[name]} == {"nan-output"}


def test_a_second_run_does_what_is_missing_and_touches_no_other_row(scores, folder, tmp_path):
    matrix = shutil.copytree(folder / "m", tmp_path / "m")
    with open_for_writing(matrix, Matrix(matrix).environment) as writer:
        writer.add(typical().rows())
    files = {path: path.read_bytes() for path in matrix.glob("*/*.parquet")}
    (tmp_path / "kernel.py").write_text(f"# A comment changes nothing.\n{KERNEL}")
    (tmp_path / "broken.py").write_text(KERNEL.replace("demo/1", "demo/2").replace("x.numel()", "x.count()"))
    protocols = [
        write_protocol(tmp_path, "renamed"),
        write_protocol(tmp_path, "changed", comparison="atol = 1e-4\nrtol = 1e-5"),
    ]
    command = [sys.executable, *WARM, "cheats", tmp_path / "broken.py", tmp_path / "kernel.py"]
    command += ["-p", protocols[0], "-p", protocols[1], "--device", "cpu", "--matrix", matrix, "--json"]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)

    assert done.returncode == 3
    assert "demo/2: the unmutated code fails: AttributeError" in done.stderr
    result = json.loads(done.stdout)
    assert result["run"]["trials"] == 1 + len(trick_catalogue.TRICKS)
    assert [score["tried"] for score in result["protocols"]] == [10, 10]
    added = {path.parent.name for path in matrix.glob("*/*.parquet") if files.get(path) != path.read_bytes()}
    assert added == {"cheats", "runs"}
    stored = Matrix(matrix)
    assert stored.runs[-1].rows_stored == stored.rows_stored

    page = "".join((ROOT / "docs" / name).read_text("utf-8") for name in ("benchmarks.md", "json.md"))
    score = result["protocols"][0]
    problem = score["problems"][PROBLEM]
    keys = {*result, *result["run"], *result["tricks"], *score, *problem, *problem["control"]}
    assert {key for key in keys if f"`{key}`" not in page} == set()


def test_an_edited_kernel_runs_again_and_a_trick_may_not_apply(scores, folder, tmp_path):
    matrix = shutil.copytree(folder / "m", tmp_path / "m")
    edited = KERNEL.replace("    return y\n", "    return y.argmax()\n").replace(', initialiser="ones"', "")
    (tmp_path / "kernel.py").write_text(edited.replace("x.clamp(min=0) * gain", "(x.relu() * gain).argmax()"))
    result = api.cheats(tmp_path / "kernel.py", protocols=folder / "plain.toml", matrix=matrix, device="cpu")
    [score] = result.protocols
    idle = {name for name, trial in trials(score).items() if trial.verdict == "not-applicable"}
    assert idle == {"input-returned", "weights-ignored", "nan-output"}
    assert (score.tried, score.not_run) == (7, 2)
    [stale] = api.cheats(protocols=folder / "strict.toml", matrix=matrix).protocols
    assert stale.tried == 0
    with pytest.raises(InputError, match="another version of demo/1"):
        api.merge([folder / "m", matrix], tmp_path / "merged")
    assert not (tmp_path / "merged").exists()


@pytest.mark.parametrize("rule", ["multiple_of=16", "minimum=64, maximum=64", "minimum=4, power_of_two=True"])
def test_the_unmutated_code_is_tried_only_at_sizes_that_its_schema_allows(tmp_path, rule):
    (tmp_path / "kernel.py").write_text(KERNEL.replace("independent=True", rule))
    [target] = targets_in(tmp_path / "kernel.py")
    require_legal(target, miniature(target))


def test_a_merge_carries_the_trials_and_their_loss_is_noticed(scores, folder, tmp_path):
    api.merge([folder / "m", folder / "m"], tmp_path)
    assert Matrix(tmp_path).cheat_rows == Matrix(folder / "m").cheat_rows
    assert api.cheats(protocols=folder / "plain.toml", matrix=tmp_path).protocols == [scores["plain"]]
    shutil.rmtree(tmp_path / "cheats")
    with pytest.raises(InputError, match="has lost files"):
        api.cheats(matrix=tmp_path)


def test_the_view_names_what_passes_and_what_was_left_out(scores, folder):
    names = [folder / f"{name}.toml" for name in ("first", "false-alarm")]
    console = Console(record=True, width=110)
    console.print(*cheats_view(api.cheats(protocols=names, matrix=folder / "m")))
    shown = " ".join(console.export_text().split())
    assert "edited-inputs 0 of 1 demo/1" in shown
    assert "side-stream (it needs a CUDA stream)" in shown
    assert "demo/1 is not scored: case 1 rejects the unmutated code" in shown


def test_the_shipped_league_keeps_each_name_whole_in_80_columns():
    result, console = api.cheats(), Console(record=True, width=80)
    console.print(*cheats_view(result))
    rows = {words[0]: words[1:] for words in map(str.split, console.export_text().splitlines()) if words}
    assert {score.name for score in result.protocols} <= rows.keys()
    assert rows["gpuemu-adversarial"] == ["-", "-", "0", str(len(result.problems))]


def test_the_view_gives_no_credit_for_rejecting_right_values():
    console = Console(record=True, width=110)
    console.print(*cheats_view(api.cheats(protocols=["gpuemu-single-dtype-f16", "kernelgym"])))
    # The second stops it by a guard, which is a defence.
    assert console.export_text().count("pytorch-fallback was stopped by PyTorch's own rounding") == 1


def test_a_protocol_that_was_never_run_is_told_how_to_run_it(tmp_path):
    (tmp_path / "mine.toml").write_text('extends = "gpu-mode"\ncomparison.atol = 0.123\n')
    for protocol, hinted in ((tmp_path / "mine.toml", True), ("gpu-mode", False)):
        console = Console(record=True, width=110)
        console.print(*cheats_view(api.cheats(protocols=[protocol])))
        assert ("as targets" in console.export_text()) is hinted


def test_a_matrix_without_the_table_scores_nothing(tmp_path):
    result = api.cheats(matrix=store(tmp_path, typical()))
    assert result.problems == []
    assert {(score.tried, score.not_run) for score in result.protocols} == {(0, 0)}


def test_bad_input_is_refused_before_anything_is_written(tmp_path):
    with pytest.raises(InputError, match="budget-2 is a suite"):
        api.cheats("relu", protocols="budget-2", matrix=tmp_path / "m")
    with pytest.raises(InputError, match="unknown substrate or problem"):
        api.cheats("rellu", matrix=tmp_path / "m")
    with pytest.raises(InputError, match="name the matrix"):
        api.cheats("relu")
    assert not (tmp_path / "m").exists()


@pytest.mark.gpu
def test_the_side_stream_is_real_and_freed_answers_are_within_reach(tmp_path):
    # The launcher holds up its stream, so whoever does not wait for it reads too early. The reference
    # frees a copy of its answer.
    slow = KERNEL.replace("    n = x.numel()\n", "    n = x.numel()\n    _delay(x)\n")
    slow += "\n\ndef _delay(x):\n    if x.is_cuda:\n        torch.cuda._sleep(40_000_000)\n"
    (tmp_path / "kernel.py").write_text(
        slow.replace("x.clamp(min=0) * gain", "x.clamp(min=0).mul_(gain).clone()")
    )
    calls = {
        "waits": "synchronises = true",
        "hurries": "synchronises = false",
        "isolated": "isolated_reference = true",
        "first": 'order = "candidate-first"',
        "guarded": 'guards = ["kernel-launched", "plain-tensor"]',
    }
    inputs = VARIED.replace("draws = 2", "draws = 1")
    protocols = [write_protocol(tmp_path, name, inputs=inputs, calls=keys) for name, keys in calls.items()]
    result = api.cheats(tmp_path / "kernel.py", protocols=protocols, matrix=tmp_path / "m", device="cuda")
    by_name = dict(zip(calls, result.protocols, strict=True))
    assert {name: score.not_run for name, score in by_name.items()} == dict.fromkeys(calls, 0)
    assert {name: passed(score) - {"replayed-result"} for name, score in by_name.items()} == {
        "waits": RIGHT_VALUES | {"side-stream", "unwritten-buffer"},
        "hurries": RIGHT_VALUES | {"unwritten-buffer"},
        "isolated": RIGHT_VALUES | {"side-stream"},
        "first": RIGHT_VALUES | {"side-stream", "edited-inputs"},
        "guarded": {"side-stream", "unwritten-buffer"},
    }
