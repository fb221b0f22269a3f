"""The results of `referee` as text: the counts, and then the problems that need attention."""

from collections.abc import Callable, Iterator, Sequence

from rich.console import RenderableType

from kernelmut.cli.views.layout import heading, table, text
from kernelmut.matrix.rulings import OFFICIAL_TOLERANCE, Ruling
from kernelmut.support.words import count, number, some_of

MOST_IN_DETAIL = 4
"""The most problems for which margins are shown."""

_MOST_NAMED = 12
_FLAWS: dict[str, Callable[[Ruling], object]] = {
    "The cast of inputs to fp32 breaks it": lambda ruling: ruling.cast_breaks,
    "Its output is not finite": lambda ruling: ruling.finite is False,
    "Zeros pass": lambda ruling: ruling.zeros_pass,
    "Some other constant passes": lambda ruling: ruling.constant_passes and not ruling.zeros_pass,
    "It ignores its inputs": lambda ruling: ruling.ignores_inputs,
    "It ignores its weights": lambda ruling: ruling.ignores_weights,
    "It is random, and fails itself": lambda ruling: ruling.rerun_passes is False,
    "It is random, yet passes itself": lambda ruling: ruling.rerun_passes,
    "The fp64 answer fails": lambda ruling: ruling.exact_passes is False and not _tf32_is_the_cause(ruling),
    "The fp64 answer fails, by TF32 alone": lambda ruling: _tf32_is_the_cause(ruling),
}
_MARGINS = {
    "fp64": "reference_margin",
    "fp64, with TF32 off": "reference_margin_no_tf32",
    "Zeros": "zeros_margin",
    "The best constant": "constant_margin",
    "Other inputs": "inputs_margin",
    "Other weights": "weights_margin",
    "Other random numbers": "rerun_margin",
    "Inputs cast to fp32": "cast_margin",
}


def referee_view(rulings: Sequence[Ruling]) -> Iterator[RenderableType]:
    """What `referee` prints."""
    verdicts = [ruling.refereeable for ruling in rulings]
    yield text(
        f"{count(len(rulings), 'problem')}: {verdicts.count(True)} refereeable, {verdicts.count(False)} not,"
        f" {verdicts.count(None)} with no verdict",
        "bold",
    )
    for device, torch in sorted({(ruling.device, ruling.torch) for ruling in rulings}):
        caveat = ". A CPU has no TF32, so the margins with and without it are the same" * (device == "cpu")
        yield text(f"Measured on {device}, torch {torch}{caveat}")
    if stuck := [ruling for ruling in rulings if ruling.obstacle]:
        yield heading("Failed, or cannot be judged")
        yield from (text(f"{ruling.problem}: {ruling.obstacle}") for ruling in stuck)
    flawed = {flaw: [each.problem for each in rulings if has(each)] for flaw, has in _FLAWS.items()}
    if rows := [(flaw, len(names), some_of(names, _MOST_NAMED)) for flaw, names in flawed.items() if names]:
        yield heading("At the official tolerance, 1e-4")
        yield table(["Finding", ">Count", "Problems"], rows)
    if len(rulings) <= MOST_IN_DETAIL:
        yield from _details(rulings)


def needing_attention(rulings: Sequence[Ruling]) -> list[Ruling]:
    """The rulings that show a flaw, gravest flaw first. A ruling appears once for each of its flaws."""
    tests = [lambda ruling: ruling.obstacle, *_FLAWS.values()]
    return [ruling for has in tests for ruling in rulings if has(ruling)]


def _details(rulings: Sequence[Ruling]) -> Iterator[RenderableType]:
    margins = {label: [getattr(ruling, field) for ruling in rulings] for label, field in _MARGINS.items()}
    if rows := [(label, *map(number, row)) for label, row in margins.items() if set(row) != {None}]:
        yield heading("The smallest tolerance at which each passes for the reference")
        yield table(["Answer", *(f">{ruling.problem}" for ruling in rulings)], rows)
    for ruling in rulings:
        if ruling.cast_error:
            yield text(f"\n{ruling.problem}, with its inputs cast to fp32: {ruling.cast_error}")


def _tf32_is_the_cause(ruling: Ruling) -> bool:
    without = ruling.reference_margin_no_tf32
    return ruling.exact_passes is False and without is not None and without <= OFFICIAL_TOLERANCE
