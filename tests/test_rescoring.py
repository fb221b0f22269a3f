"""Margins answer for tolerances that never ran, and never wrongly."""

import itertools
import math

import numpy as np
import pytest
import torch
from fixtures.runs import kernelmut
from matrices import LOOSE, OFFICIAL, Sketch, store, typical

from kernelmut import api
from kernelmut.errors import InputError
from kernelmut.matrix.rescoring import FAILS, PASSES, UNKNOWN, rescore
from kernelmut.matrix.rows import Outcome
from kernelmut.matrix.tables import ProblemMatrix
from kernelmut.runtime import readings
from kernelmut.runtime.probe_jobs import CellResult
from kernelmut.spec.protocols.comparison import Comparison, ReferenceKind
from kernelmut.worker.oracle import measures
from kernelmut.workflows.census.margin_rows import margin_rows

RAN = Comparison(0.37, 0.37)
FP64 = ReferenceKind("fp64", "off")


@pytest.fixture(scope="module")
def outputs():
    """Pairs of a candidate and a reference, with errors of every size and kind."""
    generator = torch.Generator().manual_seed(0)

    def normal():
        return torch.randn(200, generator=generator)

    pairs = []
    for scale, error in itertools.product([1e-4, 1, 300], np.logspace(-7, 0, 15).tolist()):
        reference = scale * normal()
        pairs += [(reference + error * normal(), reference), (reference * (1 + error * normal()), reference)]
        pairs += [(reference.index_add(0, torch.tensor([7]), torch.tensor([error])), reference)]
    for ours, theirs in itertools.product([0.0, math.nan, math.inf], repeat=2):
        pairs.append((torch.tensor([ours, *[0.0] * 199]), torch.tensor([theirs, *[1e-6] * 199])))
    return pairs


def stored_margins(outputs, comparisons=(RAN,), problem=None):
    sketch = Sketch()
    mutants = [sketch.add(f"{at}") for at in range(len(outputs))]
    problem = problem or ProblemMatrix(sketch.rows()[-len(sketch.results) - 1], mutants, sketch.cases)
    results = []
    for mutant, pair in zip(mutants, outputs, strict=True):
        out = torch.zeros(readings.margin_readings(len(comparisons)), dtype=torch.float64)
        measures.against_reference(out, *pair, "reference", [check[:2] for check in comparisons])
        results.append(CellResult(mutant.key, Outcome.FINISHED, readings=out.tolist()))
    problem.add(list(margin_rows(results, problem, 0, [FP64], comparisons)))
    return problem


def rescored(problem, comparison):
    return rescore(problem.margins.grid([0], ["fp64"], "reference"), problem.margins.labels, comparison)[:, 0]


def truly_fails(candidate, reference, check):
    close = torch.isclose(candidate, reference, check.rtol, check.atol, check.non_finite == "must-match")
    if check.rule == "either":
        close = torch.isclose(candidate, reference, 0, check.atol) | torch.isclose(
            candidate, reference, check.rtol, 0
        )
    if check.forbids_non_finite and not candidate.isfinite().all():
        return True
    if check.zeros_fail and reference.nan_to_num(0, 0, 0).any() and not candidate.any():
        return True
    return close.double().mean().item() < check.matched_ratio


@pytest.mark.parametrize(
    "kind",
    [
        {},
        {"rule": "either"},
        {"non_finite": "must-match"},
        {"non_finite": "candidate-fails"},
        {"matched_ratio": 0.99},
        {"zeros_fail": True},
    ],
)
def test_a_rescored_verdict_is_the_true_one_or_none(outputs, kind):
    problem, tolerances, answered = stored_margins(outputs), [0, 1.3e-6, 1e-4, 3.21e-3, 0.5], []
    for atol, rtol in itertools.product(tolerances, repeat=2):
        check = Comparison(atol, rtol, **kind)
        truth = np.array([FAILS if truly_fails(*pair, check) else PASSES for pair in outputs])
        verdicts = rescored(problem, check)
        assert (verdicts == truth)[verdicts != UNKNOWN].all(), check
        answered.append((verdicts != UNKNOWN).mean())
    assert np.mean(answered) > 0.5


@pytest.mark.parametrize(
    ("atol", "rtol"), [(1e-4, 1e-4), (2.5e-3, 2.5e-3), (5e-2, 0), (1.7e-5, 1e-3), (0, 1e-2)]
)
def test_two_digits_with_equal_tolerances_or_a_stored_rtol_are_always_answered(outputs, atol, rtol):
    assert UNKNOWN not in rescored(stored_margins(outputs), Comparison(atol, rtol))


def test_a_case_that_runs_again_keeps_its_earlier_verdicts(outputs):
    odd, other = Comparison(1.234e-4, 4.321e-4), Comparison(0.0123, 0.00456)
    assert UNKNOWN in rescored(stored_margins(outputs, [other]), odd)
    problem = stored_margins(outputs, [other], stored_margins(outputs, [odd]))
    assert UNKNOWN not in [*rescored(problem, odd), *rescored(problem, other)]


def test_a_tighter_tolerance_detects_more_and_a_looser_one_leaves_skipped_cases_unknown(tmp_path):
    sketch = typical()
    sketch.add("ee06", "WWWWW", official="..t..")
    sketch.add("ff07", "WWWWW", official="r----")
    matrix = store(tmp_path, sketch)

    def rates(tolerance):
        [score] = api.audit(OFFICIAL, matrix=matrix, atol=tolerance, rtol=tolerance).protocols
        return score.detected, score.scored, score.not_run, score.false_rejections

    assert [rates(each) for each in (None, 1e-5, 1e-2)] == [(3, 5, 0, 0), (4, 5, 0, 0), (1, 4, 1, 0)]
    assert api.audit(OFFICIAL, matrix=matrix, atol=1e-2, rtol=1e-2).protocols[0].bounds == (0.2, 0.4)
    gate = ["audit", "-p", OFFICIAL, "--matrix", matrix, "--atol", 1e-2, "--rtol", 1e-2, "--fail-under"]
    assert [kernelmut(*gate, least).code for least in (20, 30, 41)] == [0, 4, 1]
    assert rates(1e-9) == (0, 0, 0, 2)
    assert api.audit(OFFICIAL, matrix=matrix, atol=1e-2, rtol=1e-2).protocols[0].misses == (
        api.audit(LOOSE, matrix=matrix).protocols[0].misses
    )


def test_turning_tf32_off_clears_a_false_rejection_and_is_compared_with_the_real_protocol(tmp_path):
    sketch = Sketch(official="rrrrr")
    sketch.add("aa01", "WWWWW", official="R----")
    words = ["audit", "-p", OFFICIAL, "--matrix", store(tmp_path, sketch), "--against", OFFICIAL]
    result = kernelmut(*words, "--reference-tf32", "OFF").result()
    [score] = result["protocols"]
    assert (score["false_rejections"], score["detected"], score["against"]["common"]) == (0, 1, 0)
    assert result["what_if"] == {"reference_tf32": "off"}
    [never_measured] = api.audit(OFFICIAL, matrix=tmp_path, reference_tf32="on").protocols
    assert (never_measured.scored, never_measured.not_run) == (0, 1)


@pytest.mark.parametrize(
    ("protocol", "change", "message"),
    [
        (OFFICIAL, {"atol": -1}, "atol must be a number of at least 0"),
        (OFFICIAL, {"rtol": math.nan}, "rtol must be"),
        (OFFICIAL, {"reference_tf32": "of"}, "did you mean 'off'"),
        (OFFICIAL, {"atol": "1e-3"}, "atol must be a number"),
        ("gpuemu", {"reference_tf32": "on"}, "TF32 cannot change"),
        ("tritonbench", {"atol": 1}, "compares no values"),
        ("budget-2", {"atol": 1}, "budget-2 has no tolerance"),
    ],
)
def test_a_senseless_what_if_is_refused(protocol, change, message):
    with pytest.raises(InputError, match=message):
        api.audit(protocol, **change)


def test_a_gain_is_split_between_inputs_and_tolerance(tmp_path):
    sketch = Sketch()
    sketch.add("both", "WWWWW", official="R----")
    sketch.add("by-inputs", "WWWWW", official="...R-", family="boundary")
    sketch.add("by-tolerance", "WWWWW", official="r....")
    sketch.add("by-either", "WWWWW", official="r----")
    sketch.add("neither", "WWWWW", official=".....")
    sketch.add("unscored", "WWWWW")
    (tmp_path / "one.toml").write_text(f'extends = "{LOOSE}"\ninputs.seeds = [734796314]\n')
    matrix = store(tmp_path / "matrix", sketch)

    forward = api.compare(tmp_path / "one.toml", OFFICIAL, matrix=matrix)
    assert (forward.common, forward.first_detected, forward.second_detected) == (5, 1, 4)
    assert vars(forward.gain) == {"faults": 3, "inputs": 1, "tolerance": 1, "unsplit": 1}
    assert {each.id: each.by for each in forward.only_second} == {
        "L1/1:by-inputs": "inputs",
        "L1/1:by-tolerance": "tolerance",
        "L1/1:by-either": None,
    }
    assert (forward.only_first, forward.families["boundary"].inputs) == ([], 1)
    backward = kernelmut("compare", OFFICIAL, tmp_path / "one.toml", "--matrix", matrix).result()
    assert backward["gain"] == {"faults": -3, "inputs": -1, "tolerance": -2, "unsplit": 0}


def test_the_league_counts_cases_where_faults_meet_them_all(tmp_path):
    sketch = Sketch()
    sketch.add("aa01", "WWWWW", official="R.R..")
    sketch.add("bb02", "WWWWW", official=".r...", family="boundary")
    (tmp_path / "all.toml").write_text(f'extends = "{LOOSE}"\ninputs.stop = "never"\n')
    matrix = store(tmp_path / "matrix", sketch)
    league = api.league([OFFICIAL, tmp_path / "all.toml"], matrix=matrix)
    official, every = league.protocols
    assert (official.faulty_cases, official.cost, official.tricks_tried) == (None, None, None)
    assert [vars(every.faulty_cases), vars(every.correct_cases)] == [
        {"run": 10, "failed": 2},
        {"run": 5, "failed": 0},
    ]
    assert (every.against.detected, every.against.baseline_detected) == (1, 2)
    assert sum(league.judged_by_all.values()) == 2
    listed = kernelmut("league", "--matrix", matrix).result()
    assert not any(listed["judged_by_all"].values())
    assert {each["name"] for each in listed["protocols"] if each["scored"]} == {OFFICIAL, LOOSE, "kernelgym"}
