import dataclasses
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from fixtures.runs import FIXTURES, kernelmut, stored
from matrices import LOOSE, OFFICIAL, Sketch, contents, store
from rich.console import Console

from kernelmut import api
from kernelmut.analysis.scoring.holdout import is_held_out
from kernelmut.analysis.tolerance.protocol_text import write_protocol
from kernelmut.analysis.tolerance.sweep import SCALES, sweep_of
from kernelmut.cli.views.calibration import calibration_view
from kernelmut.cli.views.tolerance import tolerance_view
from kernelmut.errors import InputError
from kernelmut.matrix.rows import (
    FORWARD,
    MARGIN_RTOLS,
    MarginRow,
    Memory,
    MutantRow,
    Origin,
    Outcome,
    ProgramKind,
    round_up,
)
from kernelmut.matrix.tables import Matrix
from kernelmut.spec.protocols.protocol_file import built_in, built_in_files, read_protocol

EDITS = [f"e{number:03}" for number in range(40)]
HELD_OUT = [edit for edit in EDITS if is_held_out(MutantRow(0, 0, "", ProgramKind.HARMLESS, edit))]
FITTED_ON = [edit for edit in EDITS if edit not in HELD_OUT]


def measure(sketch, program, errors, *, probes=None, scale=1.0, tf32="any", side="candidate", **columns):
    """Margins with these absolute errors, each on an element near zero, where rtol is of no help."""
    for probe, error in zip(probes or sketch.cases, errors, strict=False):
        key = (probe.key, program.key, FORWARD, Memory.ZEROS, 0, tf32, side, Outcome.FINISHED, False, [], [])
        if error is not None:
            sketch.results.append(MarginRow(*key, round_up(scale, 2), *[error] * 7, **columns))


def problem(error=0.0, *, id="L1/1", cases=5, from_exact=0.0, **how):
    """Its original has only the margins given here: `error` from the reference, `from_exact` from fp64."""
    sketch = Sketch(id)
    sketch.results = [row for row in sketch.results if not isinstance(row, MarginRow)]
    measure(sketch, sketch.original, [error] * cases, **how)
    measure(sketch, sketch.original, [from_exact] * cases, **how | {"tf32": "fp64"})
    return sketch


def rewrite(sketch, edit, error, **how):
    row = sketch.add(edit, kind=ProgramKind.HARMLESS, family="harmless")
    measure(sketch, row, [error] * 5, **how)
    return row


def fault(sketch, edit, *errors):
    measure(sketch, sketch.add(edit, "WWWWW"), errors)


def protocol(folder, text, name="mine.toml"):
    (folder / name).write_text(f'extends = "{OFFICIAL}"\n{text}\n')
    return folder / name


def vacuity(folder, sketch, comparison=""):
    given = protocol(folder, f"[comparison]\n{comparison}")
    return api.tolerance(given, matrix=store(folder / "m", sketch)).problems[sketch.id].vacuity


def calibrated(folder, sketch, given=OFFICIAL, **options):
    result = api.calibrate(given, matrix=store(folder / "m", sketch), **options)
    return result.operators["demo"].tolerances["float32"], result.effect


@pytest.mark.parametrize("side", ["candidate", "reference"])
@pytest.mark.parametrize("rule", ["sum", "either"])
def test_what_vacuity_claims_is_true_of_the_unrounded_output(tmp_path, side, rule):
    atol, rtol = 1e-2, 0.3
    sizes = [3e-15, 4.04e-6, 0.0099, 0.01001, 0.0141, 0.01429, 0.0151, 0.991, 1.01, 777.0, 5e13]
    sketches = [problem(id=f"L1/{at}", scale=size, side=side) for at, size in enumerate(sizes)]
    keys = f'comparison = {{ atol = {atol}, rtol = {rtol}, relative_to = "{side}", rule = "{rule}" }}'
    result = api.tolerance(protocol(tmp_path, keys), matrix=store(tmp_path / "m", *sketches))

    def passes(candidate, reference):
        error, size = abs(candidate - reference), abs(candidate if side == "candidate" else reference)
        return np.all(
            error <= (atol + rtol * size if rule == "sum" else np.maximum(atol, rtol * (size + 1e-8)))
        )

    found = [each.vacuity for each in result.problems.values()]
    for size, claims in zip(sizes, found, strict=True):
        reference = np.linspace(-size / 2, size, 9)
        assert claims.zeros_pass in (None, passes(0 * reference, reference))
        assert passes(reference * (1 + claims.error_that_passes * (1 - 1e-9)), reference)
        if size > 1e-12:
            assert not passes(reference * (1 + claims.error_that_fails * (1 + 1e-9)), reference)
            assert claims.error_that_fails <= 1.25 * claims.error_that_passes
    # Only here does the limit, atol / (1 - rtol), fall between two stored numbers.
    undecided = [size for size, claims in zip(sizes, found, strict=True) if claims.zeros_pass is None]
    assert undecided == ([0.0141, 0.01429] if (side, rule) == ("reference", "sum") else [])


@pytest.mark.parametrize(
    ("how", "comparison", "expected"),
    [
        ({"scale": 4.1e-6}, "", (True, 24, 26)),
        ({"scale": 4.1e-6}, "zeros_fail = true", (False, 24, 26)),
        ({"scale": 4.1e-6, "cases": 4}, "", (None, None, 26)),
        ({"scale": 4.1e-6, "non_finite": True}, 'non_finite = "must-match"', (None, None, 26)),
        ({"cases": 1}, "", (False, None, 2.1e-4)),
        ({}, "matched_ratio = 0.99", (None, 2e-4, None)),
        ({"scale": 0.0}, "zeros_fail = true", (True, np.inf, None)),
        ({"cases": 0}, "", (None, None, None)),
    ],
)
def test_vacuity_claims_nothing_that_the_cells_leave_open(tmp_path, how, comparison, expected):
    found = vacuity(tmp_path, problem(**how), comparison)
    assert (found.zeros_pass, found.error_that_passes, found.error_that_fails) == expected


def test_the_case_with_the_largest_output_decides(tmp_path):
    sketch = problem(scale=1e-6)
    measure(sketch, sketch.original, [None, None, 0.0], scale=0.01)
    found = vacuity(tmp_path, sketch)
    assert (found.output_scale, found.zeros_pass, found.error_that_passes) == (0.01, False, 0.01)


def test_protocols_share_the_sweep_and_no_fault_meets_it():
    names = [OFFICIAL, LOOSE, "kernelbench-verified", "kernelbench-v0"]
    official, loose, verified, v0 = ([case.name for case in sweep_of(built_in(n)).usual.cases] for n in names)
    assert official == loose == verified
    assert len({*official, *v0}) == 4 * len(SCALES)
    in_half = sweep_of(built_in("geak"))
    assert {case.dtype for case in in_half.procedure("matmul").cases} == {"float16"}
    assert all(each.meets == "none" for each in (in_half.usual, *in_half.exceptions.values()))


def with_sweep():
    """With TF32 the original fails same-sign inputs from a scale of 1. A rewrite fails mixed ones at 1e3."""
    sketch = problem()
    cases = sweep_of(built_in(OFFICIAL)).usual.cases
    probes = [
        sketch._probe(100 + at, case.name, 64, "uniform", "initial", Origin.SAMPLED, False)
        for at, case in enumerate(cases)
    ]
    other = rewrite(sketch, "aa01", 0.0)
    sketch.add("aa02", kind=ProgramKind.HARMLESS, code=1)  # It has the original's binary, and so never runs.
    measure(sketch, sketch.original, [1e-3 * s for s in SCALES], probes=probes, tf32="cudnn")
    measure(sketch, sketch.original, [0.0] * 7, probes=probes, tf32="off")
    measure(sketch, sketch.original, [0.0] * 7, probes=probes[7:])
    measure(sketch, other, [0.0] * 7 + [0.0, 0.0, None, 0.0, 0.0, 1e-3, 1e-2], probes=probes)
    sketch.cases += probes
    return sketch


def test_the_ceiling_is_the_first_scale_known_to_fail(tmp_path):
    matrix = store(tmp_path / "m", with_sweep(), problem(id="L1/2"))
    swept, unswept = api.tolerance(OFFICIAL, matrix=matrix).problems.values()

    def ends(ceilings):
        return [(each.passes_up_to, each.fails_at) for each in ceilings.values()]

    assert swept.correct_programs == 2
    assert ends(swept.ceilings) == [(0.1, 1), (0.1, 1e3)]
    assert ends(swept.ceilings_no_tf32) == [(1e4, None), (0.1, 1e3)]
    assert [step.not_run for step in swept.ceilings["mixed"].steps] == [0, 0, 1, 0, 0, 0, 0]
    assert ends(unswept.ceilings) == [(None, None)] * 2
    loose = api.tolerance(LOOSE, matrix=matrix, problems="L1/1").problems
    assert [ends(each.ceilings) for each in loose.values()] == [[(10, 100), (0.1, None)]]


def shown(view):
    console = Console(record=True, width=80)
    console.print(*view)
    return " ".join(console.export_text().split())


def test_a_rejection_by_the_protocols_own_cases_is_reported_with_or_without_a_sweep(tmp_path):
    rejecting = problem(1e-3, id="L1/2")
    rewrite(rejecting, "aa01", 0.0)
    result = api.tolerance(
        OFFICIAL, matrix=store(tmp_path / "m", with_sweep(), rejecting, problem(id="L1/3", cases=2))
    )
    own = [dataclasses.astuple(each.own_cases) for each in result.problems.values()]
    assert own == [(0, 0, 0), (1, 0, 1e-3), (0, 1, None)]
    report = shown(tolerance_view(result))
    assert "already reject correct programs, whatever the sweep finds: L1/2 (1 of 2) The" in report
    assert "the ceiling may not hold at their sizes: L1/1 Not" in report


def test_the_shipped_sweep_hides_no_rejection_at_full_size():
    result = api.tolerance(OFFICIAL, problems=["L1/19", "L1/50"])
    rejected = sum(each.own_cases.rejected for each in result.problems.values())
    effect = api.calibrate(OFFICIAL, problems=["L1/19", "L1/50"]).effect
    assert rejected == effect.false_rejections_before > 0


def test_a_problem_that_the_revision_lacks_is_not_said_to_want_a_run():
    report = shown(tolerance_view(api.tolerance("kernelbench-v0", problems=["L1/19", "L1/42"])))
    assert "Not in the protocol's revision" in report and "Not run on every case" not in report


def test_calibration_is_blind_to_held_out_rewrites_and_counts_what_it_gains(tmp_path):
    sketch = problem(1e-6)
    rewrite(sketch, FITTED_ON[0], 3.3e-6)
    rewrite(sketch, HELD_OUT[0], 6.6e-6)
    fault(sketch, "f001", 1.0)
    fault(sketch, "f002", 0.0, 6.7e-6, 0.0, 0.0, 0.0)
    fault(sketch, "f003", *[6.6e-6] * 5)
    found, effect = calibrated(tmp_path, sketch)
    assert (found.atol, found.rtol, found.set_by, found.refitted) == (6.6e-6, 6.6e-6, "errors", False)
    assert (found.fitted_on, found.held_out.tried, found.held_out.rejected) == (2, 1, [])
    assert (effect.common, effect.common_detected, effect.common_detected_before) == (3, 2, 1)


def test_a_rejected_held_out_rewrite_is_reported_and_then_cleared(tmp_path):
    sketch = problem(1e-6)
    rejected = rewrite(sketch, HELD_OUT[0], 2.1e-6)
    rewrite(sketch, HELD_OUT[1], 2e-6)
    rewrite(sketch, HELD_OUT[2], None)
    found, effect = calibrated(tmp_path, sketch)
    assert dataclasses.astuple(found.held_out) == (2e-6, 2e-6, 2, 1, [rejected.id])
    assert (found.atol, found.refitted, effect.false_rejections) == (4.2e-6, True, 0)


def test_a_looser_tolerance_leaves_faults_that_stopped_early_unscored(tmp_path):
    sketch = problem(0.0)
    rewrite(sketch, FITTED_ON[0], 5e-4)
    fault(sketch, "f001", 6e-4)
    fault(sketch, "f002", 1.0)
    found, effect = calibrated(tmp_path, sketch)
    assert (found.atol, effect.false_rejections_before, effect.false_rejections) == (1e-3, 1, 0)
    assert (effect.scored, effect.detected, effect.not_run, effect.not_run_detected_before) == (1, 1, 1, 1)


@pytest.mark.parametrize(
    ("atol", "rtol", "error", "expected"),
    [
        (1e-4, 0, 1e-6, (2e-6, 0, "errors")),
        (1e-4, 1e-3, 1e-6, (2e-6, 2e-5, "errors")),
        (1e-4, 0, 0.0, (4.8e-7, 0, "floor")),  # 4 ULP of 1 are 4.77e-7.
        (0, 1e-4, 0.0, (0, 4.8e-7, "floor")),
        (0, 0, 0.0, (4.8e-7, 0, "floor")),
        (1e-4, 1e-4, 9e-5, (1e-4, 1e-4, "protocol")),
    ],
)
def test_a_calibrated_tolerance_keeps_its_form_and_is_never_zero(tmp_path, atol, rtol, error, expected):
    given = protocol(tmp_path, f"comparison = {{ atol = {atol}, rtol = {rtol} }}")
    found, _ = calibrated(tmp_path, problem(error), given)
    assert (found.atol, found.rtol, found.set_by) == expected


@pytest.mark.parametrize(("error", "from_exact", "expected"), [(0.0, 4.5e-6, 9e-6), (1e-6, 2e-6, 6e-6)])
def test_a_tolerance_allows_the_exact_answer_however_near_the_kernel_is_to_the_reference(
    tmp_path, error, from_exact, expected
):
    found, _ = calibrated(tmp_path, problem(error, from_exact=from_exact))
    assert (found.atol, found.set_by) == (pytest.approx(expected, rel=0.04), "exact")
    assert found.atol >= expected


def test_nothing_is_recommended_while_the_exact_answer_is_unmeasured_on_some_case(tmp_path):
    partly, other = problem(from_exact=None), problem(id="L1/2")
    measure(partly, partly.original, [0.0] * 4, tf32="fp64")
    with pytest.raises(InputError, match="calibrate TARGET"):
        api.calibrate(OFFICIAL, matrix=store(tmp_path / "m", partly, other), out=tmp_path / "out.toml")
    assert not (tmp_path / "out.toml").exists()
    assert api.calibrate(OFFICIAL, matrix=tmp_path / "m", problems="L1/2").operators["demo"].tolerances


@pytest.mark.parametrize("side", ["candidate", "reference"])
@pytest.mark.parametrize("form", [(1e-4, 1e-4), (1e-4, 0), (1e-5, 1e-3)])
def test_the_bound_on_the_exact_answer_holds_for_real_outputs(tmp_path, side, form):
    generator = np.random.default_rng(0)
    exact = generator.normal(size=4096) * 100
    reference, original = (exact * (1 + generator.normal(size=4096) * 1e-5) for _ in range(2))
    sketch = problem(cases=0)
    for name, expected in {"any": reference, "fp64": exact}.items():
        error, size = abs(original - expected), abs(original if side == "candidate" else expected)
        needed = [(error / (1 + size)).max(), *(max(0, (error - each * size).max()) for each in MARGIN_RTOLS)]
        numbers = [round_up(each, 2) for each in (abs(expected).max(), *needed)]
        run = (sketch.original.key, FORWARD, Memory.ZEROS, 0, name, side, Outcome.FINISHED, False, [], [])
        sketch.results += [MarginRow(case.key, *run, *numbers) for case in sketch.cases]
    keys = f'comparison = {{ atol = {form[0]}, rtol = {form[1]}, relative_to = "{side}" }}'
    found, _ = calibrated(tmp_path, sketch, protocol(tmp_path, keys))
    allowed = found.atol + found.rtol * abs(exact if side == "candidate" else reference)
    assert (abs(exact - reference) <= allowed).all()
    assert (abs(exact - reference) > allowed / 50).any()


@pytest.mark.parametrize("tf32", ["cudnn", "off"])
@pytest.mark.slow
def test_no_shipped_tolerance_rejects_the_exact_answer(tmp_path, tf32):
    rulings = {each.problem: each for each in api.referee().problems}
    operators = api.calibrate(protocol(tmp_path, f'reference.tf32 = "{tf32}"'), problems="L1").operators
    recommended = {
        name: each.tolerances["float32"]
        for each in operators.values()
        for name in each.problems
        if each.tolerances
    }
    assert {f"L1/{number}" for number in range(1, 101)} - recommended.keys() == {"L1/95"}
    for name, found in recommended.items():
        needed = rulings[name].reference_margin if tf32 == "cudnn" else rulings[name].reference_margin_no_tf32
        assert found.atol == found.rtol >= needed, name
    assert recommended["L1/1"].set_by == "exact"


@pytest.mark.parametrize("name", ["kernelbench-verified", "kernelbench-v0", "geak"])
def test_a_ruling_on_the_official_inputs_stands_for_no_others(name):
    with pytest.raises(InputError, match="what the exact answer needs"):
        api.calibrate(name, problems="L1/1")


def test_a_nan_sets_no_tolerance_and_stays_a_false_rejection(tmp_path):
    sketch = problem(1e-6)
    broken = [rewrite(sketch, edit, np.inf).id for edit in (FITTED_ON[0], HELD_OUT[0])]
    found, effect = calibrated(tmp_path, sketch)
    assert (found.atol, found.refitted, found.held_out.rejected) == (2e-6, False, broken[1:])
    assert (found.still_rejected, effect.false_rejections) == (broken, 2)


def test_the_report_names_a_tolerance_that_was_loosened(tmp_path):
    looser, tighter = (
        shown(calibration_view(api.calibrate(OFFICIAL, matrix=store(tmp_path / str(error), problem(error)))))
        for error in (1e-3, 1e-6)
    )
    assert "so more faults may pass: demo (20 times)" in looser
    assert "Looser" not in tighter


def test_no_run_is_suggested_where_every_correct_program_is_rejected():
    report = shown(calibration_view(api.calibrate("gpuemu-adversarial", problems="L1/19")))
    assert "only if its original passes" in report and "audit TARGET" not in report


def test_errors_are_spread_over_correct_runs_only(tmp_path):
    sketch = problem(1e-7)
    for at, edit in enumerate(EDITS[:19], start=2):
        rewrite(sketch, edit, round_up(at / 1e7, 2), ulps=float(at))
    fault(sketch, "f001", 1.0)
    errors = calibrated(tmp_path, sketch)[0].errors
    assert dataclasses.astuple(errors.absolute) == (100, 1e-6, 1.8e-6, 2e-6, 2e-6)
    assert (errors.ulps.runs, errors.ulps.median, errors.relative) == (95, 11, None)


def test_audit_scores_the_written_file_to_the_same_figures(tmp_path):
    given = protocol(tmp_path, '[[exceptions]]\nsubstrates = ["conv2d"]\nreference.tf32 = "off"')
    out, problems = tmp_path / "elsewhere" / "tight.toml", ["softmax", "conv2d", "L1/62", "L1/44", "L1/8"]
    effect = api.calibrate(given, problems=problems, out=out).effect
    [score] = api.audit(out, problems=problems, against=given).protocols
    for name in ("scored", "detected", "not_run", "correct_programs", "false_rejections"):
        assert getattr(effect, name) == getattr(score, name)
    common = (effect.common, effect.common_detected, effect.common_detected_before)
    assert common == dataclasses.astuple(score.against)[1:]
    assert effect.scored > effect.common > effect.common_detected > effect.common_detected_before
    assert read_protocol(out).procedure("conv2d").reference.tf32 == "off"


def test_a_written_file_keeps_all_that_any_built_in_protocol_says(tmp_path):
    for name in built_in_files():
        write_protocol(tmp_path / "copy.toml", name, {}, "a device")
        copy, given = read_protocol(tmp_path / "copy.toml"), built_in(name)
        assert (copy.usual, copy.exceptions, copy.calls) == (given.usual, given.exceptions, given.calls)


def test_bad_input_is_named_and_loses_nothing(tmp_path):
    matrix, ours = store(tmp_path / "m", problem()), tmp_path / "ours.toml"
    for _ in range(2):
        api.calibrate(OFFICIAL, matrix=matrix, out=ours)
    by_hand = protocol(tmp_path, "")
    (tmp_path / "folder.toml").mkdir()
    (tmp_path / "child.toml").write_text('extends = "ours.toml"')
    before = contents(tmp_path)
    for given, out, message in [
        (OFFICIAL, by_hand, "was not written by calibrate"),
        (OFFICIAL, tmp_path / "folder.toml", "cannot write"),
        (OFFICIAL, tmp_path / "out.json", "must end in .toml"),
        (ours, ours, "needs another file"),
        (tmp_path / "child.toml", ours, "needs another file"),
        ("gpuemu", ours, "holds no correct run"),
        ("tritonbench", None, "no tolerance to examine"),
        ("budget-2", None, "no tolerance to examine"),
    ]:
        with pytest.raises(InputError, match=message):
            api.calibrate(given, matrix=matrix, out=out)
    with pytest.raises(InputError, match="needs a matrix"):
        api.tolerance(OFFICIAL, targets="relu")
    assert contents(tmp_path) == before


def test_their_tables_fit_80_columns_and_the_commands_import_neither_torch_nor_triton(tmp_path):
    store(tmp_path / "m", with_sweep(), problem(id="L1/2", cases=2))
    commands = [f"{name} -p {OFFICIAL}" for name in ("tolerance", "calibrate")]
    script = f"""
import sys
from kernelmut.cli.main import app
for command in {[*commands, f"{commands[0]} --matrix m"]}:
    assert not app(command.split(), standalone_mode=False)
sys.exit(", ".join({{"torch", "triton"}} & set(sys.modules)) or 0)
"""
    # On a wide terminal nothing is folded, so the tables have their own widths.
    environment = os.environ | {"COLUMNS": "200", "PYTHONPATH": str(Path(api.__file__).parents[2])}
    shown = subprocess.check_output([sys.executable, "-c", script], text=True, cwd=tmp_path, env=environment)
    lines = shown.splitlines()
    assert max(len(line) for line in lines if set(line) == {"─"}) <= 80
    assert any(line.startswith("Output is the") and line.endswith("0.01 is 1%.") for line in lines)
    assert ["L1/1", "A", "title", "1", "1000?", "none", "1000?", "none"] in [line.split() for line in lines]
    assert {"Not run on every case: L1/2", "Not run at every scale: L1/1, L1/2"} <= set(lines)
    assert lines[-1] == f"Next: kernelmut tolerance demo.py -p {OFFICIAL} --matrix m"


def test_a_real_run_finds_the_ceiling_without_running_a_fault(tmp_path):
    # Dividing by 3 and multiplying again moves some of the reference's elements by one ULP.
    source = (FIXTURES / "scaled_relu.py").read_text()
    (tmp_path / "k.py").write_text(source.replace("x.clamp(min=0) * gain", "x.clamp(min=0) * gain * 3 / 3"))
    given, matrix = protocol(tmp_path, "comparison = { atol = 5e-6, rtol = 0 }"), tmp_path / "m"
    result = kernelmut(
        "tolerance", tmp_path / "k.py", "-p", given, "--matrix", matrix, "--device", "cpu"
    ).result()
    found = result["problems"]["demo/1"]
    assert result["matrix"]["mutants"] == 0 < result["run"]["cells"]
    assert len({row.mutant for row in stored(matrix, MarginRow)}) == found["correct_programs"] > 1
    assert found["vacuity"]["zeros_pass"] is False
    # One ULP is 9.5e-7 at 10, and 7.6e-6 from 64 up.
    assert [(each["passes_up_to"], each["fails_at"]) for each in found["ceilings"].values()] == [
        (10, 100)
    ] * 2
    assert Matrix(matrix).runs[0].command.startswith("kernelmut tolerance ")
    tolerances = api.calibrate(given, matrix=matrix).operators["scaled_relu"].tolerances["float32"]
    assert (tolerances.errors.ulps.largest, tolerances.set_by, tolerances.rtol) == (1, "floor", 0)


def test_calibrate_measures_the_exact_answer_where_a_matrix_lacks_it(tmp_path):
    matrix, given = tmp_path / "m", protocol(tmp_path, "inputs.seeds = [1]")
    target = FIXTURES / "scaled_relu.py"
    found = kernelmut("calibrate", target, "-p", given, "--matrix", matrix, "--device", "cpu").result()
    assert found["operators"]["scaled_relu"]["tolerances"]["float32"]["atol"] < 1e-5
    rows = stored(matrix, MarginRow)
    assert {row.reference_tf32 for row in rows} == {"any", "fp64"}
    assert len({row.mutant for row in rows if row.reference_tf32 == "fp64"}) > 1
