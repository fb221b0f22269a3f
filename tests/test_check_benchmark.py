"""The benchmark of `check`: what it exports, draws and counts, and one run on the interpreter."""

import json
import subprocess

import pytest

from benchmarks.catalogue.table import read_bugs
from benchmarks.check import bundled, outside
from benchmarks.check.__main__ import main
from benchmarks.check.items import GROUPS, Item, in_running_order, write_item, write_list
from benchmarks.check.results import CUT_OFF, Results
from benchmarks.check.upstream import Revision, needed_by, with_imports
from kernelmut.analysis.scoring.holdout import is_held_out
from kernelmut.errors import InputError
from kernelmut.matrix.rows import MutantRow
from kernelmut.spec.targets.target import resolve

DOUBLING = """
import torch, triton, triton.language as tl

@triton.jit
def kernel(x_ptr, y_ptr, n):
    at = tl.program_id(0) * 64 + tl.arange(0, 64)
    tl.store(y_ptr + at, tl.load(x_ptr + at, at < n) * 2, at < n)

def double(x):
    x = x.contiguous()
    y = torch.empty_like(x)
    kernel[(triton.cdiv(len(x), 64),)](x, y, len(x))
    return y
"""
PROBLEM = """
import torch

class Model(torch.nn.Module):
    def forward(self, x):
        return x + x

def get_inputs():
    return [torch.rand(128)]

def get_init_inputs():
    return []
"""


def test_a_module_is_exported_with_what_it_imports_and_no_more(tmp_path):
    files = {
        "lib/__init__.py": "from lib import models",
        "lib/models.py": "",
        "lib/ops/__init__.py": "",
        "lib/ops/norm.py": "import torch\nfrom .. import runtime\nfrom .helpers import tile",
        "lib/ops/helpers.py": "tile = 1",
        "lib/runtime.py": "import lib.vendors",
        "lib/vendors.py": "",
    }
    for name, text in files.items():
        (tmp_path / "src" / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / "src" / name).write_text(text)
    git = ["git", "-C", tmp_path, "-c", "user.name=test", "-c", "user.email=test@example.com"]
    for command in (["init"], ["add", "."], ["commit", "-m", "Start"]):
        subprocess.run([*git, *command], check=True, capture_output=True)

    exported = with_imports(
        Revision(tmp_path, "HEAD"), "src", "lib.ops.norm", ["lib"], {"lib/runtime.py": "ours"}
    )

    unchanged = {name: text for name, text in files.items() if name.startswith("lib/ops")}
    assert exported == {**unchanged, "lib/__init__.py": "", "lib/runtime.py": "ours"}
    with pytest.raises(InputError, match="rev-parse"):
        Revision(tmp_path, "HEAD^")


def test_a_tutorial_loses_its_benchmarks_and_the_names_that_they_bind_again():
    source = "import absent\nimport functools\nsizes = [2]\nprint(1 / 0)\n@functools.cache\ndef f():\n"
    source += "    return sizes[0]  # kept\nsizes = []\nabsent.run(f)\n"
    cut, names = needed_by(source, "f"), {}
    exec(cut, names)
    assert names["f"]() == 2 and "# kept" in cut and "@functools.cache" in cut


def test_every_case_has_its_files_and_every_bug_its_fix():
    fixed = {bug.number for bug in read_bugs() if any(claim.commit for claim in bug.claims)}
    for row in outside.read_cases("bug"):
        assert row["number"] in fixed and row["supplies"] and row["left"]
        assert (outside.CASES / row["case"] / row.get("adapter", "candidate.py")).is_file()
    for row in [*outside.read_cases("bug"), *outside.read_cases("tutorial")]:
        assert (outside.CASES / row["case"] / row.get("adapter", "problem.py")).is_file()


def test_faults_are_drawn_from_the_held_out_edits_once_each_in_any_order():
    mutants = [MutantRow(0, 0, f"L1/{n}:{edit}", "fault", str(edit)) for n in (1, 2) for edit in range(100)]
    drawn = bundled.draw_faults(mutants, 30)
    assert len({mutant.edit for mutant in drawn}) == 30 and all(map(is_held_out, drawn))
    assert {mutant.id.partition(":")[0] for mutant in drawn} == {"L1/1", "L1/2"}
    assert bundled.draw_faults(reversed(mutants), 10) == drawn[:10]


def test_a_rewrite_that_two_problems_share_is_listed_once():
    def edits(*problems):
        return sorted(item.name.partition(":")[2] for item in bundled.harmless(resolve(problems)))

    assert edits("L1/1", "L1/2") == edits("L1/1") != []


def item(group, name, expected, content="same"):
    return Item(group, name, expected, "", "", "", content)


def test_a_time_limit_would_leave_both_substrates_and_rewrites():
    names = {"harmless": "xyz", "substrates": "st", "faults": "f", "bugs": "b"}
    groups = {group: [item(group, name, "pass") for name in letters] for group, letters in names.items()}
    assert "".join(each.name for each in in_running_order(groups)) == "bfsxtyz"


def results_of(path, verdicts):
    items = {group: [each for each in verdicts if each.group == group] for group in GROUPS}
    results = Results(path, items, "a device")
    for each, verdict in verdicts.items():
        if verdict:
            results.add(each, {"verdict": verdict, "scaled": False, "detail": {}})
    return results


def test_only_a_failure_beside_a_passing_original_counts(tmp_path):
    verdicts = {
        item("bugs", "4/before", "fail"): "fail",
        item("bugs", "4/fixed", "pass"): "pass",
        item("bugs", "11/before", "fail"): "fail",
        item("bugs", "11/fixed", "pass"): "fail",
        item("substrates", "L1/2", "pass"): "fail",
        item("faults", "L1/1:a", "fail"): "fail",
        item("faults", "L1/1:b", "fail"): "error",
        item("faults", "L1/1:c", "fail"): "pass",
        item("faults", "L1/2:d", "fail"): "fail",
        item("faults", "L1/1:e", "fail"): CUT_OFF,
    }
    summary = results_of(tmp_path / "out.json", verdicts).summary()
    assert summary["bugs"]["told_from_their_fixes"] == [4]
    assert [summary["faults"][key] for key in ("detected", "share", "not_run")] == [1, 0.25, 1]
    assert not any(summary[group]["met"] for group in ("bugs", "faults", "substrates", "speed"))


def test_saved_verdicts_hold_for_the_same_files_and_device_and_a_retry_hides_none(tmp_path):
    path, good, bad = tmp_path / "out.json", item("harmless", "a", "pass"), item("harmless", "b", "pass")
    results_of(path, {good: "pass", bad: "fail"})

    resumed = results_of(path, {good: None, bad: None})
    assert [resumed.is_due(each, retry=retry) for each in (good, bad) for retry in (False, True)] == [
        0,
        0,
        0,
        1,
    ]
    resumed.add(bad, {"verdict": "pass", "scaled": False, "detail": {}})
    assert json.loads(path.read_text())["items"]["harmless"]["b"]["first_verdict"] == "fail"

    changed = item("harmless", "a", "pass", content="other")
    assert results_of(path, {changed: None}).is_due(changed, retry=False)
    with pytest.raises(InputError, match="measured on a device"):
        Results(path, {}, "another device")


def test_resuming_one_part_keeps_the_others(tmp_path):
    path, bug, rewrite = (
        tmp_path / "out.json",
        item("bugs", "4/before", "fail"),
        item("harmless", "a", "pass"),
    )
    before = results_of(path, {bug: "fail", item("bugs", "4/fixed", "pass"): None}).summary()
    Results(path, {"harmless": [rewrite]}, "a device").add(
        rewrite, {"verdict": "pass", "scaled": False, "detail": {}}
    )
    saved = json.loads(path.read_text())
    assert (saved["summary"]["bugs"], list(saved["items"]["bugs"])) == (before["bugs"], [bug.name])
    assert saved["summary"]["harmless"]["met"] and not saved["summary"]["tutorials"]["met"]


@pytest.mark.slow
def test_a_run_saves_each_verdict_survives_a_broken_item_and_resumes(tmp_path, capsys):
    def doubling(group, name, expected, factor):
        files = {"candidate.py": DOUBLING.replace("* 2", f"* {factor}"), "problem.py": PROBLEM}
        return write_item(tmp_path, group, name, expected, files, "candidate.py:double", "")

    lists = {
        "bugs": [doubling("bugs", "1/before", "fail", 3), doubling("bugs", "1/fixed", "pass", 2)],
        "tutorials": [doubling("tutorials", "alarm", "pass", 4), item("tutorials", "no file", "pass")],
        "speed": [doubling("speed", "timed", "pass", 2)],
    }
    for group in GROUPS:
        write_list(tmp_path, group, lists.get(group, []))
    out = tmp_path / "out.json"
    command = ["bugs", "correct", "speed", "--device", "cpu", "--inputs", str(tmp_path), "--out", str(out)]

    assert main([*command, "--time-limit", "0"]) == 4
    assert main(command) == 1
    saved = json.loads(out.read_text())
    assert saved["summary"]["bugs"]["told_from_their_fixes"] == [1]
    assert saved["summary"]["speed"]["timed"] == 1
    assert saved["items"]["tutorials"]["alarm"]["detail"]["failures"][0]["probe"]
    assert "InputError" in saved["items"]["tutorials"]["no file"]["traceback"]
    assert str(tmp_path / "tutorials") not in out.read_text()
    assert "alarm: fail in" in capsys.readouterr().out

    assert main(command) == 1
    assert json.loads(out.read_text()) == saved


def test_missing_and_stale_inputs_are_refused_before_anything_runs(tmp_path, capsys):
    out = tmp_path / "out.json"
    command = ["faults", "--device", "cpu", "--inputs", str(tmp_path), "--out", str(out)]
    assert main(command) == 2
    assert "run `prepare` first" in capsys.readouterr().err

    for group in GROUPS:
        write_list(tmp_path, group, [Item(group, "old", "fail", "relu", "L1/19", "", "of another source")])
    assert main(command) == 2
    assert "L1/19 has changed" in capsys.readouterr().err and not out.exists()
