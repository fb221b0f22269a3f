"""`--baseline` and `--fail-under` on sketched matrices, and the figures that they rest on."""

import json
from pathlib import Path

import pytest
from matrices import LOOSE, OFFICIAL, Sketch, store, typical
from test_cli import kernelmut  # noqa: F401

from kernelmut import api
from kernelmut.matrix.rows import ProgramKind

AUDIT, REPORT = f"audit -p {OFFICIAL}", f"report -p {OFFICIAL} --out r.md"
each_command = pytest.mark.parametrize("command", [AUDIT, REPORT], ids=["audit", "report"])
_NEW_KEYS = ("unreached", "unsearched", "also_caught", "also_passed", "correct_not_run", "left_out")


@pytest.fixture
def run(kernelmut):  # noqa: F811
    return kernelmut


@pytest.fixture(params=["audit", "report", "released audit", "released report"])
def gate(request, run):
    """Runs a command on one matrix, against a baseline that was saved from another in one of its forms."""

    def saved(matrix):
        if request.param.endswith("audit"):
            data, added = json.loads(run(f"{AUDIT} --matrix {matrix} --json").out), ("caught", "unjudged")
        else:
            data, added = json.loads(run(f"{REPORT} --matrix {matrix} --json").out), ("falsely_rejected",)
        for part in (data["matrix"], *data["protocols"]) if request.param.startswith("released") else ():
            for key in (*_NEW_KEYS, *added):
                part.pop(key, None)
        return json.dumps(data)

    def against(command, before, after):
        Path("old.json").write_text(saved(store(Path("before"), *before)))
        assert run(f"{command} --matrix before --baseline old.json").code == 0
        return run(f"{command} --matrix {store(Path('after'), *after)} --baseline old.json")

    return against


def with_one_more(*arguments, **options):
    sketch = typical()
    sketch.add("ee06", *arguments, **options)
    return sketch


def second_problem(**options):
    sketch = Sketch("L1/2", **options)
    sketch.add("aa01", "WWWWW", official="R----")
    return sketch


@each_command
def test_a_detected_mutant_that_now_survives_fails_although_it_has_lost_its_witness(gate, command):
    done = gate(command, [with_one_more("WWWWW", official="R----")], [with_one_more(official=".....")])
    assert done.code == 1
    assert "passes 1 mutant that it detected before: L1/1:ee06" in done.err or "1 fault fewer" in done.err


def test_so_does_one_outside_the_headline(run):
    store(Path("a"), with_one_more("R...R", official="R----"))
    store(Path("b"), with_one_more("R...R", official="....."))
    Path("old.json").write_text(run(f"{AUDIT} --matrix a --json").out)
    assert run(f"{REPORT} --matrix b --baseline old.json").code == 1
    assert "passes 1 mutant that it detected before" in Path("r.md").read_text()


@each_command
def test_a_check_that_starts_to_reject_an_original_fails(gate, command):
    done = gate(command, [typical(), second_problem()], [typical(), second_problem(official="r....")])
    assert (done.code, "newly rejects 1 correct program" in done.err) == (1, True)


def test_and_so_does_one_that_starts_to_reject_a_rewrite(gate):
    before, after = (with_one_more(official=each, kind=ProgramKind.HARMLESS) for each in (".....", "r...."))
    assert gate(AUDIT, [before], [after]).code == 1


def test_a_false_rejection_that_the_baseline_has_is_accepted(gate):
    before, after = ([typical(), second_problem(official="r....")] for _ in range(2))
    assert gate(AUDIT, before, after).code == 0


@each_command
def test_new_code_that_nothing_reaches_fails(gate, command):
    done = gate(command, [typical()], [with_one_more("-----", hostile="-----", reached=False)])
    assert (done.code, "no test or input runs some new code" in done.err, "L1/1:ee06" in done.err) == (
        1,
        True,
        True,
    )


@each_command
@pytest.mark.parametrize(
    "open_one",
    [{"cells": "WWWWW"}, {"cells": "..---", "hostile": "-----", "official": "....."}],
    ids=["unmeasured", "unsearched"],
)
def test_a_mutant_that_may_be_a_new_survivor_leaves_the_gate_incomplete(gate, command, open_one):
    done = gate(command, [typical()], [with_one_more(**open_one)])
    assert (done.code, "L1/1:ee06" in done.err) == (4, True)


def test_one_that_the_baseline_left_open_too_is_accepted(gate):
    assert gate(AUDIT, [with_one_more("WWWWW")], [with_one_more("WWWWW")]).code == 0


@each_command
def test_no_gate_passes_while_the_original_is_wrong(gate, run, command):
    done = gate(command, [typical()], [typical(), Sketch("L1/3", gates="B....")])
    assert (done.code, "L1/3 has a bug" in done.err) == (3, True)
    assert run(f"{AUDIT} --matrix after --fail-under 0").code == 3


def test_no_gate_passes_while_one_of_its_checks_is_unscored(run):
    both = f"-p {OFFICIAL} -p kernelbench-v0 --matrix m"
    Path("old.json").write_text(run(f"audit {both} --json").out)
    for command in (
        "audit --fail-under 0",
        "audit --baseline old.json",
        "report --out r.md --baseline old.json",
    ):
        done = run(f"{command} {both}")
        assert (done.code, "no fault was scored by kernelbench-v0" in done.err) == (4, True)


def test_an_audit_that_scores_nothing_is_incomplete(run):
    assert run("audit -p kernelbench-v0 --matrix m").code == 4
    assert run(f"audit -p kernelbench-v0 -p {LOOSE} --matrix m").code == 0


def test_an_unsearched_survivor_makes_the_headline_a_range_and_the_gate_takes_its_worse_end(run):
    store(Path("a"), with_one_more("..---", hostile="-----", official="....."))
    [score] = api.audit(OFFICIAL, matrix="a").protocols
    assert (score.unsearched, score.bounds) == (["L1/1:ee06"], pytest.approx((2 / 4, 2 / 3)))
    for command in (AUDIT, REPORT):
        shown = run(f"{command} --matrix a").out
        assert "2 of 3 witnessed faults: 50.0-66.7%" in shown and "L1/1:ee06" in shown
    assert [run(f"{AUDIT} --matrix a --fail-under {least}").code for least in (50, 51, 76)] == [0, 4, 1]


def test_a_problem_whose_original_is_rejected_does_not_help_to_pass(run):
    store(Path("a"), second_problem(official="r...."), typical())
    assert [run(f"{AUDIT} --matrix a --fail-under {least}").code for least in (50, 60, 70)] == [0, 4, 1]


def test_correct_programs_with_no_verdict_yet_stay_in_the_denominator(run):
    store(Path("a"), typical(), second_problem(official="r...."))
    Path("more.toml").write_text(f'extends = "{OFFICIAL}"\n[[more_inputs]]\ndraws = 1\nvalues = "normal"\n')
    done = run("audit -p more.toml --matrix a")
    assert done.code == 4
    assert "Wrongly rejects 1 of 3 correct programs, and has no verdict yet on 2 of them" in done.out


def test_a_rescored_protocol_is_compared_with_itself_on_the_same_faults(run):
    store(Path("a"), with_one_more("WWWWW", official="..t.."))
    words = f"{AUDIT} -p {LOOSE} --matrix a --atol 1e-5 --rtol 1e-5"
    assert [each["against"] for each in run(f"{words} --json").json()["protocols"]] == [
        {"baseline": OFFICIAL, "common": 4, "detected": 3, "baseline_detected": 2},
        {"baseline": LOOSE, "common": 4, "detected": 3, "baseline_detected": 1},
    ]
    assert "as it really is, scores too, it detects 3 (75.0%) against 2 (50.0%)" in run(words).out
