"""Each walk-through of examples/ runs as its README has it, on the interpreter, and shows what it says."""

import re
import shutil

import pytest
from manual import WALK_THROUGHS, shell, shell_lines

CODE = re.compile(r"\s*[-+#] |\s+\w+=")
"""It is never wrapped."""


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


def save_awkwardly(path):
    source = path.read_text("utf-8").replace("tl.constexpr", "L.constexpr").replace("    ", "\t")
    source = source.replace("language as tl", "language as tl, triton.language as L")
    path.write_text(f"{source}# Café\n", "utf-8-sig", newline="\r\n")


@pytest.mark.parametrize("readme", WALK_THROUGHS, ids=lambda readme: readme.parent.name)
def test_a_walk_through_runs_as_written(readme, tmp_path, monkeypatch):
    """On files as people save them, and at 80 columns."""
    monkeypatch.setenv("COLUMNS", "80")
    leftovers = shutil.ignore_patterns(".*", "failures", "*_schema.py")
    folder = shutil.copytree(readme.parent, tmp_path / "Zoë's example", ignore=leftovers)
    for path in folder.rglob("*.py"):
        save_awkwardly(path)
    results = [(line, shell(line, folder)) for line in shell_lines(readme)]
    for result in (result for line, result in results if line.startswith("kernelmut ")):
        *lines, last = result.splitlines()
        assert last.startswith("Next: ")
        assert [line for line in lines if len(line) > 80 and not CODE.match(line)] == []
    SHOWN[readme.parent.name](*(re.sub(r"\n {2,}(?=\S)", " ", result) for _, result in results))
