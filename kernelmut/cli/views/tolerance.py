"""The result of `tolerance`, for the terminal."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING

from rich.console import RenderableType

from kernelmut.cli.views.layout import heading, listing, table, text
from kernelmut.support.words import number

if TYPE_CHECKING:
    from kernelmut.analysis.tolerance.ceiling import Ceiling
    from kernelmut.analysis.tolerance.problem import ProblemTolerance
    from kernelmut.analysis.tolerance.vacuity import Vacuity
    from kernelmut.api.tolerance import ToleranceResult

_TITLE_WIDTH = 30
SCALED = "Inputs were shrunk further to fit the device"


def tolerance_view(result: ToleranceResult) -> Iterator[RenderableType]:
    """What `tolerance` prints."""
    problems = result.problems
    yield text(f"Measured on {result.matrix.measured_on}")
    yield from listing(SCALED, (name for name, each in problems.items() if each.scaled))
    yield heading(f"What {result.protocol} lets through")
    yield from _vacuity(problems)
    yield heading("The input scale at which it first rejects a correct program")
    yield from _ceilings(result)


def _passing_error(found: Vacuity) -> str:
    if found.error_that_passes is not None:
        return number(found.error_that_passes)
    return "none" if found.error_that_fails == 0 else "?"


def _vacuity(problems: Mapping[str, ProblemTolerance]) -> Iterator[RenderableType]:
    rows = [
        (
            _titled(name, each),
            *map(number, (found.output_scale, found.atol, found.rtol)),
            {True: "PASS", False: "fail", None: "?"}[found.zeros_pass],
            _passing_error(found),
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
    yield from listing("Not run on every case", lacking)
    absent = (name for name, each in problems.items() if _is_absent(each))
    yield from listing("Not in the protocol's revision of the benchmark", absent)


def _is_absent(problem: ProblemTolerance) -> bool:
    return not problem.has_official_sizes and problem.vacuity.not_run == problem.vacuity.cases


def _ceilings(result: ToleranceResult) -> Iterator[RenderableType]:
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
    yield from listing("Not run at every scale", unswept)
    sizeless = (name for name, each in problems.items() if not each.has_official_sizes)
    yield from listing("No official sizes to sweep", sizeless)


def _own_cases(problem: ProblemTolerance) -> str:
    own = problem.own_cases
    if own.rejected:
        return f"{own.rejected} of {problem.correct_programs - own.not_run}"
    return "?" if own.not_run else "none"


def _against_own_cases(problems: Mapping[str, ProblemTolerance]) -> Iterator[RenderableType]:
    yield from listing(
        "The protocol's own cases already reject correct programs, whatever the sweep finds",
        (f"{name} ({_own_cases(each)})" for name, each in problems.items() if each.own_cases.rejected),
    )
    yield from listing(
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
