"""A tolerance's analysis and its calibration, for the terminal."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping
from typing import TYPE_CHECKING

from rich.console import RenderableType

from kernelmut.reports.layout import heading, table, text
from kernelmut.words import count, number, percent, some_of

if TYPE_CHECKING:
    from kernelmut.api.tolerance import Calibration, Tolerance
    from kernelmut.tolerance.analysis import ProblemTolerance
    from kernelmut.tolerance.calibration import Calibrated, Effect
    from kernelmut.tolerance.ceiling import Ceiling
    from kernelmut.tolerance.spreads import Errors, Spread

_MOST_NAMED = 16
_TITLE_WIDTH = 30
_SCALED = "Inputs were shrunk further to fit the device"


def tolerance_view(result: Tolerance) -> Iterator[RenderableType]:
    problems = result.problems
    yield text(f"Measured on {result.matrix.measured_on}")
    yield from _listing(_SCALED, (name for name, each in problems.items() if each.scaled))
    yield heading(f"What {result.protocol} lets through")
    yield from _vacuity(problems)
    yield heading("The input scale at which it first rejects a correct program")
    yield from _ceilings(result)


def _vacuity(problems: Mapping[str, ProblemTolerance]) -> Iterator[RenderableType]:
    rows = [
        (
            _titled(name, each),
            *map(number, (found.output_scale, found.atol, found.rtol)),
            {True: "PASS", False: "fail", None: "?"}[found.zeros_pass],
            "?" if found.error_that_passes is None else number(found.error_that_passes),
        )
        for name, each in problems.items()
        if (found := each.vacuity).output_scale is not None
    ]
    if rows:
        yield table(["Problem", ">Output", ">atol", ">rtol", ">Zeros", ">Error"], rows)
        yield text(
            "Output is the reference's largest element, rounded up. Zeros is the verdict on an all-zero"
            " output. Error is a relative error that passes in every element at once: 0.01 is 1%."
            + " ? marks what the stored numbers do not settle."
            * any("?" in row for row in rows)
        )
    lacking = (name for name, each in problems.items() if each.vacuity.not_run and not _is_absent(each))
    yield from _listing("Not run on every case", lacking)
    absent = (name for name, each in problems.items() if _is_absent(each))
    yield from _listing("Not in the protocol's revision of the benchmark", absent)


def _is_absent(problem: ProblemTolerance) -> bool:
    return not problem.has_official_sizes and problem.vacuity.not_run == problem.vacuity.cases


def _ceilings(result: Tolerance) -> Iterator[RenderableType]:
    problems, sweep = result.problems, result.sweep
    rows = [
        (_titled(name, each), *cells, _own_cases(each))
        for name, each in problems.items()
        for cells in [list(map(_ceiling, (*each.ceilings.values(), *each.ceilings_no_tf32.values())))]
        if set(cells) != {"?"}
    ]
    if rows:
        signs = [f">{name.capitalize()}\nsigns" for name in sweep.signs]
        no_tf32 = [f">{name.capitalize()},\nTF32 off" for name in sweep.signs]
        yield table(["Problem", *signs, *no_tf32, ">Own cases\nreject"], rows)
        dtypes = " or ".join(sorted({each.sweep_dtype for each in problems.values()}))
        yield text(
            f"One {dtypes} draw of U[0, 1) and one of N(0, 1), times {sweep.scales[0]:g} to"
            f" {sweep.scales[-1]:g} by decades. Sizes are the official ones, with independent dimensions"
            f" shrunk towards {sweep.most_elements:,} elements. Reductions keep their length. PyTorch may"
            " choose another algorithm at those sizes, so a ceiling can be higher or lower at full size."
            + " ? marks scales with no verdict."
            * any("?" in cell for _, *cells in rows for cell in cells)
        )
    yield from _against_own_cases(problems)
    unswept = [name for name, each in problems.items() if each.has_official_sizes and not each.is_swept]
    yield from _listing("Not run at every scale", unswept)
    sizeless = (name for name, each in problems.items() if not each.has_official_sizes)
    yield from _listing("No official sizes to sweep", sizeless)


def _own_cases(problem: ProblemTolerance) -> str:
    own = problem.own_cases
    if own.rejected:
        return f"{own.rejected} of {problem.correct_programs - own.not_run}"
    return "?" if own.not_run else "none"


def _against_own_cases(problems: Mapping[str, ProblemTolerance]) -> Iterator[RenderableType]:
    yield from _listing(
        "The protocol's own cases already reject correct programs, whatever the sweep finds",
        (f"{name} ({_own_cases(each)})" for name, each in problems.items() if each.own_cases.rejected),
    )
    yield from _listing(
        "The original matches the reference exactly on the protocol's own cases, but not on the sweep's"
        " U[0, 1), so the ceiling may not hold at their sizes",
        (name for name, each in problems.items() if _is_exact_only_on_own_cases(each)),
    )


def _is_exact_only_on_own_cases(problem: ProblemTolerance) -> bool:
    has_ceiling = any(ceiling.fails_at for ceiling in problem.ceilings.values())
    unscaled = next(step for step in problem.ceilings["same"].steps if step.scale == 1)
    return has_ceiling and problem.own_cases.original_error == 0 and bool(unscaled.original_error)


def _ceiling(ceiling: Ceiling) -> str:
    open_scales = [step.scale for step in ceiling.steps if step.not_run]
    if ceiling.fails_at is not None:
        return f"{ceiling.fails_at:g}" + "?" * any(scale < ceiling.fails_at for scale in open_scales)
    if not open_scales:
        return "none"
    return "?" if ceiling.passes_up_to is None else f">{ceiling.passes_up_to:g}?"


def _titled(name: str, problem: ProblemTolerance) -> str:
    title = f"{name} {problem.title}".strip()
    return title if len(title) <= _TITLE_WIDTH else f"{title[: max(len(name), _TITLE_WIDTH - 3)]}..."


def calibration_view(result: Calibration) -> Iterator[RenderableType]:
    operators = result.operators
    by_dtype = {
        dtype: {name: each.tolerances[dtype] for name, each in operators.items() if dtype in each.tolerances}
        for dtype in result.errors
    }
    by_dtype = {dtype: found for dtype, found in by_dtype.items() if found}
    yield text(f"Measured on {result.matrix.measured_on}")
    yield from _listing(_SCALED, (name for name, each in operators.items() if each.scaled))
    for dtype, found in by_dtype.items():
        yield heading(f"Tolerances for {result.protocol} in {dtype}")
        headers = ["Operator", ">atol", ">rtol", "Set by", ">Held-out\nrejected", ">Detected\nbefore", ">Now"]
        yield table(headers, (_row(name, each, operators[name].effect) for name, each in found.items()))
        yield from _held_out(found)
        yield from _loosened(found)
    yield text(
        f"\nEach is {result.safety_factor} times what the original and half of the harmless rewrites need,"
        f" and at least {result.floor_ulps} ULP of the largest output (the floor), or the protocol's own if"
        " that is tighter and passes them. It holds for this protocol's inputs alone. Detections are over"
        " all dtypes, on the faults that both tolerances score."
    )
    lacking = (f"{name} ({dtype})" for name, each in operators.items() for dtype in each.not_calibrated)
    yield from _listing("Not calibrated, for want of a correct run that can pass", lacking)
    for dtype, found in by_dtype.items():
        yield heading(f"The largest error of each correct run in {dtype}")
        yield from _errors(result.errors[dtype], found)
    yield heading("With these tolerances")
    yield from map(text, _effect(result.effect))


def _row(name: str, found: Calibrated, effect: Effect) -> list[str]:
    held_out = found.held_out
    return [
        name,
        number(found.atol),
        number(found.rtol),
        "refit" if found.refitted else found.set_by,
        f"{len(held_out.rejected)} of {held_out.tried}" if held_out.tried else "untested",
        *(
            f"{detected:,}/{effect.common:,}" if effect.common else "-"
            for detected in (effect.common_detected_before, effect.common_detected)
        ),
    ]


def _held_out(found: Mapping[str, Calibrated]) -> Iterator[RenderableType]:
    tried = sum(each.held_out.tried for each in found.values())
    rejected = sum(len(each.held_out.rejected) for each in found.values())
    not_run = sum(each.held_out.not_run for each in found.values())
    summary = f"Wrongly rejected {rejected:,} of {count(tried, 'held-out rewrite')}"
    yield text(summary + f", with no verdict on {not_run:,} more" * bool(not_run))
    for name, each in found.items():
        if each.refitted:
            yield text(
                f"{name}: atol {number(each.held_out.atol)} and rtol {number(each.held_out.rtol)} did not"
                " clear its held-out rewrites. The tolerance above is fitted to them too, so they are no"
                " longer held out."
            )
    beyond = (f"{name} ({len(each.still_rejected)})" for name, each in found.items() if each.still_rejected)
    yield from _listing("Correct programs that no tolerance is shown to clear", beyond)


def _loosened(found: Mapping[str, Calibrated]) -> Iterator[RenderableType]:
    factors = {
        name: max(each.atol, each.rtol) / own
        for name, each in found.items()
        if (own := max(each.protocol_atol, each.protocol_rtol))
    }
    yield from _listing(
        "Looser than the protocol's own, so more faults may pass",
        (f"{name} ({number(factor)} times)" for name, factor in factors.items() if factor > 1),
    )


def _errors(overall: Errors, found: Mapping[str, Calibrated]) -> Iterator[RenderableType]:
    spreads = {"Absolute": overall.absolute, "Relative": overall.relative, "ULP": overall.ulps}
    rows = (
        (name, f"{each.runs:,}", *map(number, (each.median, each.p90, each.p99, each.largest)))
        for name, each in spreads.items()
        if each
    )
    yield table(["Error", ">Runs", ">Median", ">90%", ">99%", ">Largest"], rows)
    yield from _listing("Not in this matrix", (name for name, each in spreads.items() if not each))

    def ends(spread: Spread | None) -> list[str]:
        return [number(spread.median), number(spread.largest)] if spread else ["-", "-"]

    yield text("")
    yield table(
        ["Operator", *(header for name in spreads for header in (f">{name}\nmedian", ">largest"))],
        (
            [name, *ends(each.errors.absolute), *ends(each.errors.relative), *ends(each.errors.ulps)]
            for name, each in found.items()
        ),
    )


def _effect(effect: Effect) -> Iterator[str]:
    if effect.common:
        now, before = effect.common_detected, effect.common_detected_before
        yield (
            f"On the {count(effect.common, 'fault')} that both score, it detects {now:,}"
            f" ({percent(now / effect.common)}) against {before:,} ({percent(before / effect.common)})"
        )
    if effect.scored > effect.common:
        yield f"In all it detects {effect.detected:,} of {count(effect.scored, 'witnessed fault')}"
    if not effect.scored and 0 < effect.correct_programs == effect.false_rejections:
        yield "It scores no fault, since a problem counts only if its original passes"
    elif not effect.scored:
        yield "It scores no fault in this matrix; `kernelmut audit TARGET` runs them"
    if effect.not_run:
        yield (
            f"It has no verdict on {count(effect.not_run, 'witnessed fault')}, of which the protocol's own"
            f" tolerance detects {effect.not_run_detected_before:,}"
        )
    correct = count(effect.correct_programs, "correct program")
    yield (
        f"It wrongly rejects {effect.false_rejections:,} of {correct},"
        f" against {effect.false_rejections_before:,} of {effect.correct_programs_before:,}"
    )


def _listing(title: str, names: Iterable[str]) -> Iterator[RenderableType]:
    if joined := some_of(list(names), _MOST_NAMED):
        yield text(f"{title}: {joined}")
