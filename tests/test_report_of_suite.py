"""Reports on the result of `audit --pytest`."""

import json
import shutil
from pathlib import Path

import pytest
from fixtures.runs import FIXTURES
from matrices import OFFICIAL
from reporting import SOURCE, run_reports_step, suite_audit, valid_junit, valid_sarif
from test_cli import kernelmut  # noqa: F401

from kernelmut import api
from kernelmut.workflows.pytest_audit.saved import RESULT_FILE, RESULT_FOLDER

STATUSES = {
    "a": "killed",
    "b": "witnessed",
    "far": "witnessed",
    "d": "not-run",
    "e": "unwitnessed",
    "f": "equivalent",
}
KERNEL = (FIXTURES / "format-1" / "project" / "relu.py").read_text()
WEAK_TEST = """\
import torch
from relu import relu


def test_relu():
    x = torch.rand(32)
    assert torch.equal(relu(x), x)
"""


@pytest.fixture
def run(kernelmut):  # noqa: F811
    Path("demo.py").write_text(SOURCE)
    return kernelmut


def test_every_format_has_the_suites_numbers_and_survivors(run):
    audit = suite_audit(Path("s"), STATUSES, stopped="The time limit passed")
    for suffix in ("json", "md", "xml", "sarif"):
        assert run(f"report --matrix s --out r.{suffix}").code == 0
    [tally] = json.loads(Path("r.json").read_text())["protocols"]
    assert all(tally[key] == getattr(audit, key) for key in ("scored", "detected", "not_run", "detection"))
    assert [(miss["id"], miss["cause"]) for miss in tally["misses"]] == [
        ("b", "unnoticed"),
        ("far", "untested"),
    ]
    assert (tally["caught"], tally["unjudged"]) == (["a"], ["d", "e"])
    [suite] = valid_junit(Path("r.xml"))
    assert (suite.get("tests"), suite.get("failures")) == ("3", "2")
    places = [each["locations"][0]["physicalLocation"] for each in valid_sarif(Path("r.sarif"))["results"]]
    assert [(each["artifactLocation"]["uri"], each["region"]["startLine"]) for each in places] == [
        ("demo.py", 7)
    ] * 3
    text = Path("r.md").read_text()
    for phrase in (
        "not of a GPU",
        "incomplete",
        "no proof of a fault",
        "anywhere in 20-60%",
        "Left out as flaky",
    ):
        assert phrase in text
    assert "Replay" not in text


@pytest.mark.parametrize("baseline", ["old.json", f"old/{RESULT_FILE}"])
@pytest.mark.parametrize(
    ("statuses", "code"),
    [
        ({"b": "witnessed"}, 0),
        ({"a": "witnessed"}, 1),
        ({}, 0),
        ({"a": "equivalent"}, 1),
        ({"a": "not-run"}, 4),
    ],
)
def test_a_baseline_fails_only_where_a_mutant_newly_survives(run, baseline, statuses, code):
    suite_audit(Path("old"), STATUSES)
    api.report("old.json", matrix="old")
    suite_audit(Path("s"), statuses)
    assert run(f"report --matrix s --out r.md --baseline {baseline}").code == code


def test_a_suite_that_was_audited_in_another_folder_is_shown_in_its_own_file(run):
    Path("below").mkdir()
    Path("below/demo.py").write_text(f"# Not the file of that name above.\n{SOURCE}")
    suite_audit("below" / RESULT_FOLDER, STATUSES)
    [tally] = api.report("r.sarif", matrix="below" / RESULT_FOLDER).protocols
    assert {(miss.file, miss.line) for miss in tally.misses} == {("below/demo.py", 8)}


def test_suites_and_protocols_are_not_mixed_up(run):
    suite_audit(Path("s"), STATUSES)
    api.report("protocol.json", matrix="m", protocols=OFFICIAL)
    for options, message in {
        f"--matrix s -p {OFFICIAL}": "has no protocols",
        "--matrix s --baseline protocol.json": "and not pytest",
        f"--matrix m --baseline s/{RESULT_FILE}": "is of a test suite",
    }.items():
        assert message in run(f"report --out r.md {options}").complaint()
    Path("s", RESULT_FILE).write_text('{"edits": [{}]}')
    assert "is not the result of" in run("report --out r.md --matrix s").complaint()


def test_the_example_writes_its_reports_despite_a_new_survivor(run):
    suite_audit(RESULT_FOLDER, STATUSES)
    shutil.copy(RESULT_FOLDER / RESULT_FILE, "kernelmut-baseline.json")
    suite_audit(RESULT_FOLDER, STATUSES | {"a": "witnessed"})
    assert "**1 new survivor**" in run_reports_step("pytest.yml")


def test_a_real_suite_is_gated_and_reported(run):
    Path("relu.py").write_text(KERNEL)
    Path("test_relu.py").write_text(WEAK_TEST)
    suite_audit(Path("old"), {})
    audit = "audit relu.py --pytest test_relu.py --rule floor-for-ceiling --device cpu --workers 1 --baseline"
    failed = run(f"{audit} old/{RESULT_FILE}")
    assert (failed.code, "pytest has 1 new survivor" in failed.err) == (1, True), failed.err
    for name in ("r.sarif", "r.json"):
        assert run(f"report --matrix {RESULT_FOLDER} --out {name}").code == 0
    [found] = valid_sarif(Path("r.sarif"))["results"]
    place = found["locations"][0]["physicalLocation"]
    assert (place["artifactLocation"]["uri"], place["region"]["startLine"]) == ("relu.py", 14)
    assert run(f"{audit} r.json").code == 0
