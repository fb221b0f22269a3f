"""`--help`, and the order and layout of what an audit prints."""

import re
from pathlib import Path

import pytest
import typer
from matrices import OFFICIAL
from reporting import suite_audit
from test_cli import kernelmut  # noqa: F401

from kernelmut.cli.main import COMMANDS, app
from kernelmut.cli.output import show
from kernelmut.cli.views.layout import table
from kernelmut.cli.views.pytest_audit import suite_audit_view

# ruff: noqa: F811

CLI = typer.main.get_command(app)


def test_help_groups_the_commands_by_their_users(kernelmut):
    shown = kernelmut("--help").out
    assert (
        shown.index("If you write kernels")
        < shown.index("Say whether a kernel")
        < shown.index("If you maintain")
    )
    assert all(heading in shown for heading in COMMANDS) and "<bool>" not in shown


@pytest.mark.parametrize("name", CLI.commands)
def test_a_commands_help_has_an_example_no_python_type_and_no_broken_name(kernelmut, monkeypatch, name):
    monkeypatch.setattr("typer.rich_utils.MAX_WIDTH", 80)
    shown = kernelmut(f"{name} --help").out
    assert shown.splitlines()[-1].startswith(f"Example: kernelmut {name} ")
    assert not re.search(r"<(bool|str|int|float|path|list)", shown, re.IGNORECASE)
    options = [each for each in CLI.commands[name].params if each.param_type_name == "option"]
    assert [word for each in options for word in (*each.opts, each.metavar or "") if word not in shown] == []


@pytest.mark.parametrize("columns", [10, 50, 200])
def test_a_table_wraps_at_spaces_alone(monkeypatch, capsys, columns):
    monkeypatch.setenv("COLUMNS", str(columns))
    row = ["gpuemu-single-dtype-f16", "L3/33:45caaceec3@linear.1", "only another shape shows it"]
    show(None, False, [table(["Protocol", "Mutant", "Why"], [row])])
    printed = capsys.readouterr().out
    assert set(" ".join(row).split()) <= set(printed.split())
    assert (row[2] in printed) == (columns == 200)


def test_an_audit_gives_the_score_then_what_to_change_then_the_detail(kernelmut):
    shown = kernelmut(f"audit --matrix m -p {OFFICIAL}").out
    assert shown.startswith(f"{OFFICIAL}\n  Detects ")
    places = list(map(shown.index, ("What to change", "Family", "Missed at", "Measured on")))
    assert places == sorted(places)


def test_a_suites_audit_leads_with_its_score_and_lists_every_survivor(tmp_path, capsys, monkeypatch):
    monkeypatch.setenv("COLUMNS", "200")
    survivors = {f"{at:03x}": status for at, status in enumerate(["witnessed", "unwitnessed"] * 20)}
    show(None, False, suite_audit_view(suite_audit(tmp_path, survivors | {"dead": "killed"})))
    shown = capsys.readouterr().out
    assert shown.startswith("Detection ") and shown.index("What to change") < shown.index("with a witness\n")
    listed = " ".join(line for line in shown.splitlines() if "demo.py:7" in line).split()
    assert set(survivors) <= set(listed) and "dead" not in listed


def test_show_finds_a_suites_survivor(kernelmut):
    suite_audit(Path(".kernelmut-pytest"), {"fade01": "witnessed", "fade02": "killed"})
    shown = kernelmut("show FADE01").out
    assert shown.startswith("fade01 is witnessed") and "+ a - b" in shown and "f(x=float32[3])" in shown
    assert "synth --format pytest" in shown.splitlines()[-1]
    assert kernelmut("show fade02 --json").json()["status"] == "killed"
    assert "names 2 mutants" in kernelmut("show fade --matrix .kernelmut-pytest").complaint()
