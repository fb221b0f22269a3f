import itertools

import numpy as np
import pytest
from matrices import Sketch, contents, pool_of, store, typical

from kernelmut import api
from kernelmut.analysis.cover import ilp
from kernelmut.analysis.cover.instance import CoverInstance, greedy_to_reach, greedy_within_budget
from kernelmut.analysis.scoring.holdout import is_held_out
from kernelmut.errors import InputError
from kernelmut.matrix.rows import MutantRow

# The first probe catches the most, but the other two catch everything.
GREEDY_TRAP = ["WW.", "WW.", "W.W", "W.W", ".W.", "..W"]


def instance(rows, costs):
    kills = np.array([[letter == "W" for letter in row] for row in rows], dtype=bool)
    return CoverInstance(kills.reshape(len(rows), len(costs)), np.array(costs))


def random_instance(rng, faults, probes):
    return CoverInstance(rng.random((faults, probes)) < 0.25, rng.choice(1000, probes, replace=False) + 1)


def subsets(problem, most):
    probes = range(len(problem.costs))
    return [list(each) for size in range(1, most + 1) for each in itertools.combinations(probes, size)]


def sketch_of(rows, sizes, id="L1/1", edits=None, **options):
    sketch = Sketch(id, pool=pool_of(*sizes), **options)
    for edit, cells in zip(edits or map(str, range(len(rows))), rows, strict=False):
        sketch.add(edit, cells)
    return sketch


def edits_that_are(held_out):
    rows = (MutantRow(0, 0, "", "fault", f"e{number}") for number in range(100))
    return [row.edit for row in rows if is_held_out(row) == held_out]


def chosen_sizes(synthesis):
    return {name: [each.probe.sizes["n"] for each in own] for name, own in synthesis.suite.problems.items()}


@pytest.mark.parametrize("seed", range(9))
def test_a_budget_gets_the_most_faults(seed):
    problem, budget = random_instance(np.random.default_rng(seed), 25, 8), seed % 3 + 1

    [chosen], optimal = ilp.most_within_budget([problem], budget)
    assert optimal
    assert len(chosen) <= budget
    assert problem.covered(chosen) == max(map(problem.covered, subsets(problem, budget)))


def test_a_budget_with_room_hedges_and_never_at_the_cost_of_a_fault():
    hedged = instance(["WWW.", "WW.W", "W..."], [1, 2, 3, 4])._replace(hedges=[[2], [3]])
    assert [ilp.most_within_budget([hedged], budget).choice for budget in (1, 3)] == [[[0]], [[0, 2, 3]]]


def test_of_equal_covers_a_budget_takes_the_probe_with_the_rarer_kills():
    # Either of the last two completes the first, and the dearer also makes a kill that few others make.
    problem = instance(["W...", "W..W", "WWW.", "..WW"], [1, 2, 3, 4])
    assert ilp.most_within_budget([problem], 2).choice == [[0, 3]]


@pytest.mark.parametrize("seed", range(9))
def test_a_target_gets_the_fewest_probes_at_the_least_cost(seed):
    rng = np.random.default_rng(seed)
    problems = [random_instance(rng, 15, 5) for _ in range(2)]
    wanted = sum(problem.coverable for problem in problems) - 2 * (seed % 3)

    def price(choice):
        return sum(map(len, choice)), sum(p.costs[at].sum() for p, at in zip(problems, choice, strict=True))

    every = itertools.product(*(subsets(problem, 5) for problem in problems))
    enough = [list(choice) for choice in every if sum(map(CoverInstance.covered, problems, choice)) >= wanted]
    choice, optimal = ilp.fewest_to_reach(problems, wanted)
    assert optimal
    assert [sorted(probes) for probes in choice] in enough
    assert price(choice) == min(map(price, enough))


def test_the_programme_wins_where_greedy_loses():
    trap = instance(GREEDY_TRAP, [1, 2, 3])
    assert trap.covered(*greedy_within_budget([trap], 2)) == 5
    assert greedy_to_reach([trap], 6) == [[0, 1, 2]]
    assert ilp.most_within_budget([trap], 2) == ilp.fewest_to_reach([trap], 6) == ([[1, 2]], True)


def test_a_problem_with_no_fault_keeps_its_cheapest_probe():
    problems = [instance([], [5, 2, 9]), instance(["..W"], [1, 2, 3])]
    assert ilp.most_within_budget(problems, 2).choice == [[1], [2]]
    assert ilp.fewest_to_reach(problems, 1).choice == [[1], [2]]


def test_a_solve_that_runs_out_of_time_is_not_called_optimal(monkeypatch):
    monkeypatch.setattr(ilp, "_SECONDS_PER_SOLVE", 0)
    problem = random_instance(np.random.default_rng(0), 200, 40)
    [chosen], optimal = ilp.most_within_budget([problem], 3)
    assert not optimal
    assert problem.covered(chosen) >= problem.covered(*greedy_within_budget([problem], 3))


def test_synth_reports_greedy_beside_its_own_figure(tmp_path):
    result = api.synth(matrix=store(tmp_path, sketch_of(GREEDY_TRAP, [1, 2, 3])), budget=2)
    assert (result.detection, result.greedy_detection, result.optimal) == (1, 5 / 6, True)


def test_ties_go_to_the_smallest_valid_probe(tmp_path):
    sketch = sketch_of(["WWWW"], [900, 30, 500, 2], gates="...I")
    assert chosen_sizes(api.synth(matrix=store(tmp_path, sketch), budget=3)) == {"L1/1": [30]}


def test_held_out_faults_have_no_say_in_the_suite_that_is_scored_on_them(tmp_path):
    edits = edits_that_are(held_out=False)[:1] + edits_that_are(held_out=True)[:4]
    # The problems share their edits, as those of one kernel do.
    sketches = [sketch_of(["W.", "WW", ".W", ".W", ".W"], [1, 2], id, edits) for id in ("L1/1", "L1/2")]
    result = api.synth(matrix=store(tmp_path, *sketches), budget=1)
    assert chosen_sizes(result) == {"L1/1": [2], "L1/2": [2]}
    assert (result.detection, result.held_out_scored, result.held_out_detection) == (4 / 5, 8, 1 / 4)


@pytest.mark.parametrize(("target", "inputs"), [(70, 1), (70.1, 2), (90, 2), (100, 3)])
def test_a_target_is_met_exactly(tmp_path, target, inputs):
    sketch = sketch_of(["W.."] * 7 + [".W."] * 2 + ["..W"], [1, 2, 3])
    result = api.synth(matrix=store(tmp_path, sketch), target=target)
    assert (result.inputs, result.target_met) == (inputs, True)


def test_an_unreachable_target_gives_all_that_the_pool_catches(tmp_path):
    sketch = sketch_of(["W..", "..W"], [1, 2, 3])
    sketch.pool[2] = sketch.pool[2]._replace(origin="suite")
    result = api.synth(matrix=store(tmp_path, sketch), target=100)
    assert (result.target_met, result.detection, chosen_sizes(result)) == (False, 0.5, {"L1/1": [1]})


@pytest.mark.parametrize("goal", [{"budget": 1}, {"budget": 2}, {"target": 80}])
def test_auditing_the_written_suite_gives_the_figure_of_synth(tmp_path, goal):
    rng = np.random.default_rng(1)
    sketches = [
        sketch_of(["".join(rng.choice(list(".....WWCS-"), 6)) for _ in range(30)], range(1, 7), f"L1/{n}")
        for n in range(3)
    ]
    matrix, suite = store(tmp_path / "m", *sketches), tmp_path / "suite.json"
    result = api.synth(matrix=matrix, out=suite, **goal)
    [score] = api.audit(suite, matrix=matrix).protocols
    assert 0 < result.detection < 1
    assert (score.scored, score.detected, score.detection) == (
        result.scored,
        result.detected,
        result.detection,
    )
    assert score.false_rejections == 0


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"budget": 1, "target": 90}, "not both"),
        ({"budget": 0}, "at least one input"),
        ({"target": 101}, "at most 100"),
        ({"out": "matrix.json"}, "is not a suite"),
    ],
)
def test_a_bad_request_changes_nothing(tmp_path, monkeypatch, options, message):
    monkeypatch.chdir(store(tmp_path, typical()))
    before = contents(tmp_path)
    with pytest.raises(InputError, match=message):
        api.synth(matrix=tmp_path, **options)
    assert contents(tmp_path) == before


def test_a_matrix_with_no_fault_has_no_suite(tmp_path):
    with pytest.raises(InputError, match="no witnessed fault"):
        api.synth(matrix=store(tmp_path, Sketch()))
