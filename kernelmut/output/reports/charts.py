"""The HTML report's charts, as inline SVG. They are drawn in advance, so that the page opens quickly.

The charts contain only numbers and fixed labels, so the page can embed them without escaping.
"""

import contextlib
import io
import re
from collections.abc import Iterator, Sequence
from typing import Any

from matplotlib import rc_context, style
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator, PercentFormatter

from kernelmut.analysis.cover.curve import DetectionAtSize
from kernelmut.analysis.scoring.summary import MatrixSummary
from kernelmut.analysis.tolerance.curve import TolerancePoint
from kernelmut.output.reports.record import CheckerResult
from kernelmut.output.reports.wording import power

# Placeholder colours, which `_svg` replaces with CSS variables, so that charts follow the reader's light or
# dark theme.
_COLOURS = {name: f"#0000f{at}" for at, name in enumerate(("paper", "rule", "ink", "quiet", "good", "bad"))}
_PAPER, _RULE, _INK, _QUIET, _GOOD, _BAD = _COLOURS.values()
_STYLE: dict[str, Any] = {
    "svg.fonttype": "none",
    "font.size": 9.5,
    "axes.grid": True,
    "grid.color": _RULE,
    "legend.frameon": False,
    "lines.markersize": 5.5,
    **{f"axes.spines.{side}": False for side in ("left", "right", "top", "bottom")},
    **{f"{axis}tick.major.size": 0 for axis in "xy"},
    **dict.fromkeys(("text.color", "axes.labelcolor", "xtick.color", "ytick.color"), _QUIET),
}
_SETTLED_BY_COMPILER = ("unviable", "unreached", "equivalent", "duplicate")


def tolerance_chart(steps: Sequence[TolerancePoint], name: str) -> str:
    """The SVG of detection and false rejections by tolerance. `name` makes its ids unique in the page."""
    scored, places = [step for step in steps if step.scored], {step: at for at, step in enumerate(steps)}
    at = [places[step] for step in scored]
    with _chart() as axes:
        axes.fill_between(at, *_bounds(scored), color=_GOOD, alpha=0.2, linewidth=0)
        _detection_line(axes, at, scored, "Faults detected")
        axes.plot(list(map(_rejected, steps)), "s-", color=_BAD, label="Correct programs rejected")
        axes.set_xticks(range(len(steps)), [power(step.tolerance) for step in steps])
        axes.set(xlabel="Tolerance", ylim=(-0.03, 1.03))
        return _svg(_with_legend(axes), name, "Detection and false rejections by tolerance")


def trade_chart(steps: Sequence[TolerancePoint], own: CheckerResult, name: str) -> str:
    scored = [step for step in steps if step.scored]
    with _chart() as axes:
        rejected = list(map(_rejected, scored))
        axes.vlines(rejected, *_bounds(scored), color=_GOOD, alpha=0.2, linewidth=5)
        _detection_line(axes, rejected, scored, "Rescored")
        if own.scored:
            place = own.false_rejections / own.correct_programs, own.detected / own.scored
            axes.plot(*place, "D", color=_INK, fillstyle="none", markersize=10, label="As it is")
        low, high = max(0, axes.get_ylim()[0]), min(1, axes.get_ylim()[1])
        width, height = max(0.1, axes.get_xlim()[1]), max(0.1, high - low)
        axes.set(xlim=(-0.04 * width, 1.1 * width), ylim=(high - 1.08 * height, high + 0.04 * height))
        for step in _apart(scored, width, height):
            point = _rejected(step), step.detected / step.scored
            axes.annotate(power(step.tolerance), point, (8, -10), textcoords="offset points")
        axes.xaxis.set_major_formatter(PercentFormatter(1, 0))
        axes.set(xlabel="Correct programs rejected", ylabel="Faults detected")
        return _svg(_with_legend(axes), name, "Detection against false rejections")


def size_chart(sizes: Sequence[DetectionAtSize]) -> str:
    budgets = [size.budget for size in sizes]
    with _chart() as axes:
        axes.plot(
            budgets, [size.detected / size.scored for size in sizes], "o-", color=_GOOD, label="All faults"
        )
        if sizes[0].held_out_scored:
            unseen = [size.held_out_detected / size.held_out_scored for size in sizes]
            axes.plot(budgets, unseen, "s--", color=_INK, label="Held out")
        low = min(0.9, axes.get_ylim()[0])
        axes.set(xlabel="Inputs per problem, at most", ylabel="Faults detected", xticks=budgets)
        axes.set(ylim=(low, 1 + 0.03 * (1 - low)))
        return _svg(_with_legend(axes), "sizes", "Detection by inputs per problem")


def funnel_chart(matrix: MatrixSummary) -> str:
    stages = {
        "Mutants": matrix.mutants,
        "Left after compiling": matrix.mutants - sum(matrix.funnel[name] for name in _SETTLED_BY_COMPILER),
        "Witnessed": matrix.funnel["witnessed"],
        "By wrong values": matrix.witnessed_by["values"],
    }
    with _chart(height=2.1, area=(0.26, 0, 0.62, 1)) as axes:
        bars = axes.barh(list(stages), list(stages.values()), 0.62, color=_GOOD, alpha=0.4)
        bars[-1].set_alpha(1)
        axes.bar_label(bars, [f"{total:,}" for total in stages.values()], padding=5, color=_INK)
        axes.set(xticks=[], xlim=(0, max(1, matrix.mutants)))
        axes.grid(visible=False)
        axes.invert_yaxis()
        return _svg(axes, "funnel", ", ".join(f"{stage}: {total}" for stage, total in stages.items()))


def _rejected(step: TolerancePoint) -> float:
    return step.false_rejections / step.correct_programs


def _bounds(steps: Sequence[TolerancePoint]) -> tuple[list[float], list[float]]:
    """Each point's lowest and highest possible detection: with all unjudged faults missed, and all caught."""
    least = [step.detected / (step.scored + step.not_run) for step in steps]
    return least, [(step.detected + step.not_run) / (step.scored + step.not_run) for step in steps]


def _detection_line(axes: Axes, places: Sequence[float], steps: Sequence[TolerancePoint], label: str) -> None:
    """Plot the detection of each step at the x positions `places`.

    A point is drawn hollow if it scores fewer than half as many faults as the point that scores the most.
    """
    rates, most = [step.detected / step.scored for step in steps], max((s.scored for s in steps), default=0)
    thin = [at for at, step in enumerate(steps) if 2 * step.scored < most]
    axes.plot(places, rates, "o-", color=_GOOD, label=label)
    axes.plot(places, rates, "o", color=_GOOD, markerfacecolor=_PAPER, markevery=thin)


def _apart(steps: Sequence[TolerancePoint], width: float, height: float) -> Iterator[TolerancePoint]:
    """The points to label, chosen so that no labels overlap. Of two close points, the looser is labelled."""
    last_x = last_y = -1.0
    for step in reversed(steps):
        x, y = _rejected(step) / width, step.detected / step.scored / height
        if abs(x - last_x) > 0.09 or abs(y - last_y) > 0.07:
            last_x, last_y = x, y
            yield step


@contextlib.contextmanager
def _chart(
    height: float = 3.2, area: tuple[float, float, float, float] = (0.125, 0.14, 0.86, 0.75)
) -> Iterator[Axes]:
    with style.context(["default", _STYLE]):
        yield Figure((5.6, height)).add_axes(area)


def _with_legend(axes: Axes) -> Axes:
    axes.yaxis.set_major_locator(MaxNLocator(6, steps=[1, 2, 5, 10]))
    axes.yaxis.set_major_formatter(PercentFormatter(1, 0))
    axes.legend(loc="lower left", bbox_to_anchor=(0, 1), ncols=2, borderaxespad=0.3)
    return axes


def _svg(axes: Axes, name: str, description: str) -> str:
    figure, file = axes.get_figure(root=True), io.StringIO()
    assert figure
    with rc_context({"svg.hashsalt": name}):
        unsigned = dict.fromkeys(("Creator", "Date", "Format", "Type"))
        figure.savefig(file, format="svg", transparent=True, metadata=unsigned)
    box, body = re.split(r'<svg [^>]*viewBox="([^"]*)"[^>]*>', file.getvalue())[1:]
    body = re.sub(r'<g id="[^"]*"', "<g", body)
    for variable, colour in _COLOURS.items():
        body = body.replace(colour, f"var(--{variable})")
    return (
        f'<svg class="chart" viewBox="{box}" role="img" aria-label="{description}">{" ".join(body.split())}'
    )
