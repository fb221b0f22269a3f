"""The blind trial of operators: what it counts, and how it goes on after a call that was cut off."""

import json
import shutil
from pathlib import Path

import pytest

from benchmarks import pytest_trial

FUNNEL = {"killed": 5, "witnessed": 2, "unwitnessed": 1, "unreached": 1, "not-run": 0}
AUDIT = {
    **dict.fromkeys(("device", "versions", "stopped", "mutants", "bounds")),
    "funnel": FUNNEL,
    "false_rejections": [],
    "unsearched": ["a"],
    "edits": [{"id": "a", "reached": False}],
    "harmless": {"tried": 3, "witnessed": 0},
    "tests": {"left_out": {}},
}
ADDED = {"witnessed": 2, "left_out": [], "not_killed": ["b"], "why_not_run": None, "tests": {"test_a": []}}


def test_a_finished_audit_is_not_repeated_even_if_only_the_record_and_its_zip_are_left(tmp_path, monkeypatch):
    def run(_, module, *arguments):
        steps.append(step := arguments[0] if module == "kernelmut" else module)
        if len(steps) in (1, 3):
            raise KeyboardInterrupt
        if step == "audit":
            assert arguments[arguments.index("--sample") + 1] == "9"
            witnesses.parent.mkdir(parents=True)
            witnesses.touch()
        assert witnesses.exists()
        return {"exit_code": 0, "seconds": 299.0}, json.dumps({"audit": AUDIT, "synth": ADDED}.get(step))

    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(pytest_trial.Operator, "_run", run)
    monkeypatch.setattr(
        "sys.argv", ["trial", ".", "work", "--out", "trial.json", "--sample", "9", "--device", "cpu"]
    )
    case = {"folder": ".", "pythonpath": [], "file": "cases.json", "pytest": ""}
    Path("cases.json").write_text(json.dumps({"operators": {"norm": case}}))
    steps, witnesses = [], Path("work/norm/audit/witnesses.json")
    for _ in range(2):
        with pytest.raises(KeyboardInterrupt):
            pytest_trial.main()
        shutil.rmtree("work")
    pytest_trial.main()
    pytest_trial.main()

    record = json.loads(Path("trial.json").read_text())
    assert steps == ["audit", "audit", "synth", "synth", "pytest"]
    assert (record["operators"]["norm"]["starts"], record["operators"]["norm"]["sample"]) == (2, 9)
    wanted = {"finished_in_time": 1, "survivors": 4, "survivors_searched": 3, "witnessed_and_killed": 1}
    assert wanted.items() <= record["summary"].items()
