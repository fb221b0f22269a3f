"""What the pool leaves standing: variants, the directed search, shrinking and sharing."""

import dataclasses
import shutil
from unittest import mock

import pytest
from fixtures.runs import FIXTURES, all_details, stored

from kernelmut import api
from kernelmut.errors import InputError
from kernelmut.matrix.rows import Memory, SearchRow
from kernelmut.matrix.tables import Matrix
from kernelmut.matrix.witness import findings
from kernelmut.mutation.catalogue import select_rules
from kernelmut.mutation.mutants import edits_of
from kernelmut.runtime import readings
from kernelmut.runtime.executor import Executor
from kernelmut.runtime.probe_jobs import OracleJob
from kernelmut.spec.probes.pool import RANDOM_WEIGHTS, probe_of, probe_pool
from kernelmut.spec.probes.recipe import Values
from kernelmut.spec.probes.shrinking import shrinking_steps
from kernelmut.spec.targets.target import resolve
from kernelmut.workflows.census.plan import require_legal, subject_of, write_program

SQUARE = FIXTURES / "square.py"
RULES = ["drop-abs", "drop-contiguous", "drop-upcast"]
AT_ONE_VALUE = "14.5 - (0.0 - x)"


def run(folder, device="cpu", **options):
    # Harmless rewrites meet every probe, which would be most of these cells. The shipped census has them.
    with mock.patch("kernelmut.workflows.census.mutants.harmless_rewrites", return_value=()):
        return api.run(str(SQUARE), folder, **{"rules": RULES, "device": device} | options)


@pytest.fixture(scope="module")
def census_on(tmp_path_factory):
    folders = {}

    def census(device):
        if device not in folders:
            report = run(folder := tmp_path_factory.mktemp(device), device).run
            assert (report.stopped, report.baseline_failures) == (None, {})
            folders[device] = folder
        return folders[device]

    return census


@pytest.fixture(scope="module")
def executor(device):
    with Executor(device) as executor:
        executor.connect()
        yield executor


def mutant(folder, text):
    [details] = [each for each in all_details(folder).values() if each.kind == "fault" and text in each.after]
    return details


@pytest.mark.parametrize(
    ("text", "exposure", "needs"),
    [
        ("magnitude = x /", "gradient", {"backward": True, "dtype": "float32"}),
        ("x = x", "layout", {"dtype": "float32"}),
        ("dy = dy", "layout", {"backward": True, "layout": "dense"}),
        ("x = tl.load(x_ptr + offsets, mask=offsets < n)", "dtype", {"dtype": "float16"}),
        (AT_ONE_VALUE, "values", {"values": {"x": {"distribution": "ties", "scale": 7.25, "offset": 0}}}),
    ],
)
def test_a_fault_beyond_the_pool_gets_its_own_row_and_replays(census_on, device, text, exposure, needs):
    witness = (details := mutant(census_on(device), text)).witness
    assert (details.verdict, witness.exposure) == ("witnessed", exposure)
    assert witness.probe.items() >= needs.items()
    if exposure in ("gradient", "layout") and "backward" in needs:
        assert api.replay(details.id, matrix=census_on(device), device=device).reproduced


def test_shrinking_offers_plain_values_and_then_smaller_sizes():
    [target] = resolve(["softmax"])
    probe = probe_of(target, {"rows": 11, "cols": 9000}, Values("spikes"), RANDOM_WEIGHTS)
    offers = [step(probe) for step in shrinking_steps(target)]
    assert (offers[0].has_plain_values, offers[0].sizes) == (True, probe.sizes)
    assert [tuple(each.sizes.values()) for each in offers[1:]] == [
        (1, 9000),
        (2, 9000),
        (11, 1),
        (11, 2),
        (11, 4097),
    ]
    small = probe_of(target, {"rows": 3, "cols": 5}, Values("normal"), RANDOM_WEIGHTS)
    assert not any(step(small) for step in shrinking_steps(target))


def test_a_finished_search_is_not_run_again(census_on, tmp_path):
    folder = shutil.copytree(census_on("cpu"), tmp_path / "copy")
    assert run(folder).run.cells == 0


def test_shards_find_the_same_probes_and_a_last_pass_shares_them(census_on, tmp_path):
    whole, shards, merged = census_on("cpu"), [tmp_path / "1", tmp_path / "2"], tmp_path / "merged"
    for part, folder in enumerate(shards, start=1):
        run(folder, shard=(part, 2))
    api.merge(shards, merged)
    assert set(stored(merged, SearchRow)) == set(stored(whole, SearchRow))
    assert set(stored(merged)) < set(stored(whole))
    run(merged)
    assert set(stored(merged)) == set(stored(whole))
    assert all_details(merged) == all_details(whole)


def test_a_suite_takes_a_found_probe_and_audits_with_it(census_on, tmp_path):
    folder = census_on("cpu")
    synthesis = api.synth(matrix=folder, budget=1, out=tmp_path / "suite.json")
    [[name, _]] = synthesis.suite.problems["square"]
    assert name.startswith("directed/")
    [score] = api.audit(tmp_path / "suite.json", matrix=folder).protocols
    assert (score.scored, score.detected) == (1, 1)


def test_a_checker_in_fp16_is_scored_on_the_faults_that_show_in_fp16(census_on, tmp_path):
    folder = shutil.copytree(census_on("cpu"), tmp_path / "copy")
    (protocol := tmp_path / "half.toml").write_text(
        'extends = "kernelbench-official"\n[inputs]\ndtypes = ["float16"]\nsizes = { last = [40] }\n'
    )
    run(folder, protocols=str(protocol))
    [score] = api.audit(protocol, matrix=folder).protocols
    assert [miss.rule for miss in score.misses] == ["drop-upcast"]
    # No fp16 variant holds the one value at which the other headline fault shows.
    assert (score.scored, score.other_faults["dtype"].scored) == (1, 1)


def test_a_survivor_is_not_run_until_its_search_is_over(census_on):
    [problem] = Matrix(census_on("cpu")).problems()
    [survivor] = (at for at, row in enumerate(problem.mutants) if AT_ONE_VALUE in (row.after or ""))
    problem.cells[survivor, ~problem.in_pool] = 0
    assert findings(problem)[survivor].verdict == "unwitnessed"
    problem.searches.clear()
    assert findings(problem)[survivor].verdict == "not-run"


def is_wrong(executor, target, source, probe, folder):
    original = write_program(folder, 0, target, None)
    (path := folder / f"edited_{abs(hash(source))}.py").write_text(source)
    programs = [original._replace(key=abs(hash(source)), path=path)]
    gate, result = executor.run(
        OracleJob(subject_of(target, original), probe, False, Memory.ZEROS, programs, None)
    )
    assert (gate.invalid, gate.original_bug) == (None, None)
    return bool(result.readings[readings.WRONG])


@pytest.mark.parametrize(("row", "seen"), [(39, True), (0, True), (20, False)])
def test_only_the_sampled_rows_are_judged(executor, tmp_path, row, seen):
    [target] = resolve([str(SQUARE)])
    probe = dataclasses.replace(probe_of(target, {"n": 40}, Values("normal"), RANDOM_WEIGHTS), sampled_rows=4)
    source = target.source.replace("x * x / 1024.0", f"x * x / 1024.0 + (offsets == {row})")
    assert is_wrong(executor, target, source, probe, tmp_path) == seen


def test_the_worst_of_the_repeats_counts(executor, tmp_path):
    [target] = resolve([str(SQUARE)])
    probe = probe_of(target, {"n": 5}, Values("normal"), RANDOM_WEIGHTS)
    second_call_fails = "def square(x, calls=[]):\n    calls.append(1)\n    x = x + (len(calls) == 2)"
    for repeats in (1, 3):
        source = target.source.replace("def square(x):", f"# {repeats}\n{second_call_fails}")
        assert is_wrong(executor, target, source, dataclasses.replace(probe, repeats=repeats), tmp_path) == (
            repeats > 1
        )


def test_a_lost_reset_shows_on_a_cold_tuner_alone_however_often_it_runs(executor, tmp_path):
    [target] = resolve(["L1/4"])
    [edit] = edits_of(target, select_rules(["drop-reset"]))
    pool = dict(probe_pool(target))
    labels = ["sharp/normal", "sharp/normal/cold tuner", "sharp/normal/config 1", "sharp/normal/cold tuner"]
    wrong = [is_wrong(executor, target, edit.apply(target.source), pool[label], tmp_path) for label in labels]
    assert wrong == [False, True, False, True]


@pytest.mark.parametrize("change", [{"backward": True}, {"layout": "strided"}])
def test_a_probe_is_refused_what_its_substrate_does_not_claim(change):
    [target] = resolve([str(FIXTURES / "scaled_relu.py")])
    with pytest.raises(InputError, match="which scaled_relu does not declare"):
        require_legal(target, dataclasses.replace(probe_pool(target)[0].probe, **change))
