"""Each walk-through of examples/ runs as its README has it, on the interpreter, and shows what it says."""

import re
import shutil

import pytest
from manual import WALK_THROUGHS, shell, shell_lines


def check_a_candidate(correct, _copied, faulty, replayed):
    assert correct.startswith("pass")
    assert "initialised-differently" in correct
    assert faulty.startswith("fail")
    assert "non-finite" in faulty and "values" in faulty
    assert "byte for byte" in replayed


def audit_a_test_suite(before, report, _written, tests, after):
    killed, scored = map(int, re.search(r"kill (\d+) of (\d+)", before).groups())
    assert 0 < killed < scored
    assert "differs from the reference on rms_norm(" in before
    assert re.search(r"Harmless rewrites: [1-9] tried, 0 witnessed, 0 rejected", before)
    assert f"detects {killed} of {scored}" in report
    assert " passed" in tests
    assert int(re.search(r"kill (\d+) of \1\n", after)[1]) >= scored


def add_a_test_to_ci(schema, audit, report, written, tests):
    assert "tile=128" in schema
    detected, scored = map(int, re.search(r"Detects (\d+) of (\d+)", audit).groups())
    assert 0 < detected < scored
    assert "only other input values show it" in audit and "only another shape shows it" in audit
    assert f"detects {detected} of {scored}" in report
    assert "100.0%" in written
    assert " passed" in tests


SHOWN = {each.__name__: each for each in (check_a_candidate, audit_a_test_suite, add_a_test_to_ci)}


@pytest.mark.parametrize("readme", WALK_THROUGHS, ids=lambda readme: readme.parent.name)
def test_a_walk_through_runs_as_written(readme, tmp_path):
    leftovers = shutil.ignore_patterns(".*", "failures", "*_schema.py")
    folder = shutil.copytree(readme.parent, tmp_path / "example", ignore=leftovers)
    SHOWN[readme.parent.name](*(shell(line, folder) for line in shell_lines(readme)))
