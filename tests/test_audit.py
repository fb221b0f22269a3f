import json
import re

import pytest
from matrices import LOOSE, OFFICIAL, POOL, Sketch, store, typical

from kernelmut import api
from kernelmut.analysis.scoring.intervals import detection_interval
from kernelmut.errors import InputError
from kernelmut.matrix.rows import ProgramKind
from kernelmut.spec.probes.pool import NamedProbe
from kernelmut.spec.probes.stored import probe_from_recipe
from kernelmut.spec.protocols.suite import Suite


@pytest.fixture
def score(tmp_path):
    def of(*sketches, protocol=OFFICIAL, **options):
        return api.audit(protocol, matrix=store(tmp_path / "m", *sketches), **options).protocols[0]

    return of


@pytest.fixture
def suite(tmp_path):
    def of(sketch, *probes):
        rows = [(sketch.pool + sketch.cases)[at] for at in probes]
        chosen = Suite("", "", {sketch.id: [NamedProbe(r.name, probe_from_recipe(r.recipe)) for r in rows]})
        path = tmp_path / "suite.json"
        path.write_text(json.dumps(chosen.to_json()))
        return path

    return of


def counts(rate):
    return rate.detected, rate.scored, rate.not_run


def test_detection_is_detected_over_witnessed(score):
    found = score(typical())
    assert (*counts(found), found.detection) == (2, 3, 0, 2 / 3)
    assert [miss.id for miss in found.misses] == ["L1/1:bb03"]
    families = {name: counts(rate) for name, rate in found.families.items() if rate.scored}
    assert families == {"arithmetic": (1, 1, 0), "indexing": (1, 1, 0), "boundary": (0, 1, 0)}
    assert (found.false_rejections, found.correct_programs) == (0, 2)


def test_the_summary_counts_edits_and_mutants_apart(tmp_path):
    other = Sketch("L1/2", gates="....I")
    other.add("aa01", code=1)
    other.add("ee06", "..W..", replay="--.--", kind=ProgramKind.HARMLESS)
    summary = api.audit(OFFICIAL, matrix=store(tmp_path, typical(), other)).matrix
    assert (summary.edits, summary.mutants, summary.device) == (4, 5, "Test GPU")
    funnel = {name: total for name, total in summary.funnel.items() if total}
    assert funnel == {"witnessed": 3, "unwitnessed": 1, "equivalent": 1}
    assert (summary.harmless.tried, summary.harmless.witnessed) == (2, 1)
    assert (summary.valid_probes, summary.invalid_probes) == (9, 1)


def test_a_problem_whose_original_is_rejected_is_listed_and_left_out(score):
    rejected = Sketch("L1/2", official="..r..")
    rejected.add("a", "WWWWW", official="R----")
    found = score(typical(), rejected)
    assert counts(found) == (2, 3, 0)
    assert found.problems["L1/2"].rejects_original
    assert counts(found.problems["L1/2"]) == (0, 0, 0)
    [listed] = found.falsely_rejected
    assert (listed.id, listed.tolerance_needed, listed.tolerance_needed_no_tf32) == (
        "L1/2:original",
        1e-3,
        1e-8,
    )


def test_a_rejected_rewrite_is_a_false_rejection_but_the_problem_is_scored(score):
    sketch = typical()
    sketch.add("ee06", official="r....", kind=ProgramKind.HARMLESS)
    found = score(sketch)
    assert (found.false_rejections, found.correct_programs, found.scored) == (1, 3, 3)


@pytest.mark.parametrize(
    ("original", "cells", "official", "expected"),
    [
        (".....", "W....", "-----", (0, 0, 1)),
        (".....", "W....", "....-", (0, 0, 1)),
        (".....", "W....", "-R---", (1, 1, 0)),
        ("....-", "W....", "R----", (0, 0, 1)),
        # A run that passed our time limit may only be slow, unless it hangs on a small probe too.
        (".....", "W....", "H----", (0, 0, 1)),
        (".....", "WH...", "H----", (1, 1, 0)),
    ],
)
def test_what_was_not_run_is_neither_a_miss_nor_a_detection(score, original, cells, official, expected):
    sketch = Sketch(official=original)
    sketch.add("m", cells, official=official)
    found = score(sketch)
    assert counts(found) == expected
    assert not found.misses


def test_a_protocol_with_other_inputs_scores_nothing(score):
    found = score(typical(), protocol="kernelbench-v0")
    assert (*counts(found), found.detection, found.interval) == (0, 0, 3, None, None)


def test_faults_that_no_check_of_values_could_see_have_their_own_rows(score):
    sketch = Sketch()
    sketch.add("a", "S....", official=".....")
    sketch.add("b", "C....", official="R----")
    sketch.add("c", hostile="W....", official=".....")
    found = score(sketch)
    assert found.scored == 0
    rows = {name: counts(rate) for name, rate in found.other_faults.items() if rate.scored}
    assert rows == {"guard": (0, 1, 0), "crash": (1, 1, 0), "hostile-memory": (0, 1, 0)}


@pytest.mark.parametrize(
    ("cells", "official", "cause"),
    [
        ("WWWWW", "..t..", "tolerance"),
        (".W..W", ".....", "shape"),
        ("W....", ".....", "shape"),
        ("..W.W", ".....", "values"),
        ("...WW", ".....", "weights"),
        ("....W", ".....", "shape+values+weights"),
    ],
)
def test_cause_of_a_miss(score, cells, official, cause):
    sketch = Sketch()
    sketch.add("m", cells, official=official)
    assert score(sketch).causes == {cause: 1}


def test_an_error_that_a_correct_program_has_too_does_not_blame_the_tolerance(score):
    sketch = Sketch()
    sketch.add("m", ".W...", official="ttttt")
    sketch.add("h", official="ttttt", kind=ProgramKind.HARMLESS)
    assert score(sketch).causes == {"shape": 1}


def test_a_miss_has_a_cause_when_the_miniature_is_the_ragged_shape(score):
    sketch = Sketch(pool=[POOL[1], ("ragged/normal", 35, "normal", "initial")])
    sketch.add("m", ".W", official=".....")
    assert score(sketch).causes == {"values": 1}


def test_a_suite_is_scored_on_plain_memory_with_no_guard(score, suite):
    sketch = Sketch()
    for edit, cells in enumerate(["W....", "C.W..", "S.W..", "t.W..", "-.W..", "U.W.."]):
        sketch.add(str(edit), cells, hostile="W....")
    found = score(sketch, protocol=suite(sketch, 0))
    assert counts(found) == (2, 4, 2)
    assert {miss.id: miss.cause for miss in found.misses} == {"L1/1:2": "values", "L1/1:3": "tolerance"}


def test_a_suite_does_not_score_a_problem_that_it_lacks(score, suite):
    assert counts(score(typical(), protocol=suite(Sketch("L1/2"), 0))) == (0, 0, 3)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"format_version": 2}, "newer"),
        ({"comparison": {"kind": "allclose"}}, "comparison"),
        ({"problems": {"L1/1": [{"name": "x"}]}}, "lacks .*probe"),
        ({"problems": []}, "not a usable suite"),
    ],
)
def test_a_bad_suite_is_refused(score, suite, change, message):
    path = suite(typical(), 0)
    path.write_text(json.dumps(json.loads(path.read_text()) | change))
    with pytest.raises(InputError, match=message):
        score(typical(), protocol=path)


@pytest.mark.parametrize("field", ["scale", "offset"])
@pytest.mark.parametrize(
    "written", ["NaN", '"nan"', "-Infinity", "1e999", "1" + "0" * 400], ids=lambda text: text[:9]
)
def test_a_suite_whose_values_are_not_finite_is_refused(score, suite, field, written):
    path = suite(typical(), 0)
    path.write_text(re.sub(rf'"{field}": [^,}}]+', f'"{field}": {written}', path.read_text()))
    with pytest.raises(InputError, match=r"not a usable suite: .*(must be finite|must be a valid number)"):
        score(typical(), protocol=path)


def test_protocols_are_compared_on_the_faults_that_both_score(score):
    only_loose = Sketch("L1/2", official="r....")
    only_loose.add("a", "W....", official="R----")
    found = score(typical(), only_loose, protocol=LOOSE, against=OFFICIAL)
    assert counts(found) == (2, 4, 0)
    assert vars(found.against) == {"baseline": OFFICIAL, "common": 3, "detected": 1, "baseline_detected": 2}


def test_failures_per_case_count_the_faults_that_got_that_far(score):
    cases = [(case.failed, case.run) for case in score(typical()).cases]
    assert cases == [(1, 3), (1, 2), (0, 1), (0, 1), (0, 1)]


def test_a_shrunken_case_marks_the_problem_and_the_score(score):
    found = score(typical(), Sketch("L1/2", scaled=True))
    assert (found.scaled, found.problems["L1/1"].scaled, found.problems["L1/2"].scaled) == (True, False, True)


def test_the_published_definition_scores_other_faults(score):
    sketch = Sketch()
    sketch.add("a", "w....", official=".....")
    sketch.add("b", "W....", official="R----")
    assert counts(score(sketch)) == (1, 2, 0)
    assert counts(score(sketch, witness="paper")) == (1, 1, 0)


def test_problems_are_chosen_by_id_or_level_and_listed_in_numeric_order(tmp_path):
    store(tmp_path, *map(Sketch, ["L1/19", "L2/1", "L1/2", "L2/3"]))
    chosen = api.audit(OFFICIAL, matrix=tmp_path, problems=["l1", "L2/3"])
    assert chosen.matrix.problems == ["L1/2", "L1/19", "L2/3"]


def test_the_interval_is_wide_when_misses_gather_in_few_kernels():
    gathered = detection_interval((kernel, kernel < 5) for kernel in range(10) for _ in range(100))
    spread = detection_interval((kernel, fault < 50) for kernel in range(10) for fault in range(100))
    assert gathered == pytest.approx((0.2, 0.8), abs=0.01)
    assert spread == pytest.approx((0.469, 0.531), abs=0.001)


def test_no_miss_in_ten_is_not_certainty():
    assert detection_interval([("kernel", True)] * 10) == (0.7225, 1.0)


def test_the_audit_resamples_by_kernel(score):
    sketch = Sketch()
    for edit in range(40):
        sketch.add(str(edit), "W....", official="R----" if edit % 2 else ".....", function=f"k{edit % 2}")
    assert score(sketch).interval == (0.0, 1.0)


def test_show_gives_the_witness_and_what_each_protocol_says(tmp_path):
    details = api.show("bb", matrix=store(tmp_path, typical()))
    assert (details.id, details.verdict, details.after) == ("L1/1:bb03", "witnessed", "a - b")
    witness = details.witness
    assert (witness.name, witness.probe["sizes"], witness.error) == ("ragged/uniform", {"n": 35}, 1)
    said = {each.name: (each.verdict, each.cause) for each in details.protocols}
    assert said[OFFICIAL] == ("accepts", "shape")
    assert said["kernelbench-v0"] == ("not-run", None)


def test_show_does_not_credit_a_protocol_that_rejects_the_original(tmp_path):
    sketch = Sketch(official="r....")
    sketch.add("m", "W....", official="R----")
    [said] = api.show("L1/1:m", matrix=store(tmp_path, sketch), protocols=OFFICIAL).protocols
    assert said.verdict == "rejects-original"
