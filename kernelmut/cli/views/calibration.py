"""Calibrated tolerances, for the terminal."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING

from rich.console import RenderableType

from kernelmut.cli.views.layout import heading, listing, table, text
from kernelmut.cli.views.tolerance import SCALED
from kernelmut.support.words import count, number, percent

if TYPE_CHECKING:
    from kernelmut.analysis.tolerance.calibration import CalibratedTolerance, CalibrationEffect
    from kernelmut.analysis.tolerance.spreads import Errors, Spread
    from kernelmut.api.tolerance import CalibrationResult


def calibration_view(result: CalibrationResult) -> Iterator[RenderableType]:
    """What `calibrate` prints."""
    operators = result.operators
    by_dtype = {
        dtype: {name: each.tolerances[dtype] for name, each in operators.items() if dtype in each.tolerances}
        for dtype in result.errors
    }
    by_dtype = {dtype: found for dtype, found in by_dtype.items() if found}
    yield text(f"Measured on {result.matrix.measured_on}")
    yield from listing(SCALED, (name for name, each in operators.items() if each.scaled))
    for dtype, found in by_dtype.items():
        yield heading(f"Tolerances for {result.protocol} in {dtype}")
        headers = ["Operator", ">atol", ">rtol", "Set by", ">Held-out\nrejected", ">Detected\nbefore", ">Now"]
        yield table(headers, (_row(name, each, operators[name].effect) for name, each in found.items()))
        yield from _held_out(found)
        yield from _loosened(found)
    yield text(
        f"\nEach is {result.safety_factor} times what the exact answer, the original and half of the harmless"
        f" rewrites need, and at least {result.floor_ulps} ULP of the largest output (the floor), or the"
        " protocol's own if that is tighter and passes them. It holds for this protocol's inputs alone."
        " Detections are over all dtypes, on the faults that both tolerances score."
    )
    kept = [(name, dtype, each) for name, each in operators.items() for dtype in each.not_calibrated]
    yield from listing(
        "Not calibrated, for want of a correct run that can pass",
        (f"{name} ({dtype})" for name, dtype, each in kept if dtype not in each.exact_unmeasured),
    )
    yield from listing(
        "Not calibrated until `calibrate TARGET` measures what the exact answer needs",
        (f"{name} ({dtype})" for name, dtype, each in kept if dtype in each.exact_unmeasured),
    )
    for dtype, found in by_dtype.items():
        yield heading(f"The largest error of each correct run in {dtype}")
        yield from _errors(result.errors[dtype], found)
    yield heading("With these tolerances")
    yield from map(text, _effect(result.effect))


def _row(name: str, found: CalibratedTolerance, effect: CalibrationEffect) -> list[str]:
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


def _held_out(found: Mapping[str, CalibratedTolerance]) -> Iterator[RenderableType]:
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
    yield from listing("Correct programs that no tolerance is shown to clear", beyond)


def _loosened(found: Mapping[str, CalibratedTolerance]) -> Iterator[RenderableType]:
    factors = {
        name: max(each.atol, each.rtol) / own
        for name, each in found.items()
        if (own := max(each.protocol_atol, each.protocol_rtol))
    }
    yield from listing(
        "Looser than the protocol's own, so more faults may pass",
        (f"{name} ({number(factor)} times)" for name, factor in factors.items() if factor > 1),
    )


def _errors(overall: Errors, found: Mapping[str, CalibratedTolerance]) -> Iterator[RenderableType]:
    spreads = {"Absolute": overall.absolute, "Relative": overall.relative, "ULP": overall.ulps}
    rows = (
        (name, f"{each.runs:,}", *map(number, (each.median, each.p90, each.p99, each.largest)))
        for name, each in spreads.items()
        if each
    )
    yield table(["Error", ">Runs", ">Median", ">90%", ">99%", ">Largest"], rows)
    yield from listing("Not in this matrix", (name for name, each in spreads.items() if not each))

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


def _effect(effect: CalibrationEffect) -> Iterator[str]:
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
