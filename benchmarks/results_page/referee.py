"""What `referee` found of KernelBench's problems."""

from collections.abc import Callable, Sequence

from benchmarks.results_page import published
from benchmarks.results_page.markdown import Values, named, of, table
from kernelmut.matrix.rulings import OFFICIAL_TOLERANCE, REFEREEING_TOLERANCE, Ruling
from kernelmut.support.words import number

_MOST_NAMED = 20
_FINDINGS: dict[str, Callable[[Ruling], object]] = {
    "It could not be measured": lambda each: each.error,
    "The cast of inputs to fp32 breaks it": lambda each: each.cast_breaks,
    "Zeros pass": lambda each: each.zeros_pass,
    "Some other constant passes": lambda each: each.constant_passes and not each.zeros_pass,
    "The output for other inputs passes": lambda each: each.ignores_inputs,
    "The output with other weights passes": lambda each: each.ignores_weights,
    "It is random, and fails against itself": lambda each: each.rerun_passes is False,
    "It is random, yet passes against itself": lambda each: each.rerun_passes,
    "The fp64 answer fails": lambda each: each.exact_passes is False,
    "It fails with TF32 off too": lambda each: (
        each.exact_passes is False and (each.reference_margin_no_tf32 or 0) > OFFICIAL_TOLERANCE
    ),
}


def referee_values(rulings: Sequence[Ruling]) -> Values:
    def having(finding: Callable[[Ruling], object]) -> list[str]:
        return [each.problem for each in rulings if finding(each)]

    ours, theirs = set(having(lambda each: each.refereeable is False)), set(published.UNREFEREEABLE)
    margins = (
        [
            f"{each.problem} {each.title}",
            *map(number, (each.reference_margin, each.reference_margin_no_tf32, each.zeros_margin)),
            "No" if each.problem in ours else "Yes",
            "No" if each.problem in theirs else "",
        ]
        for each in rulings
        if each.problem in ours | theirs
    )
    findings = (
        [name, len(found), named(found) if len(found) <= _MOST_NAMED else "See `kernelmut referee --json`"]
        for name, finding in _FINDINGS.items()
        if (found := having(finding))
    )
    only_without_tf32 = having(
        lambda each: each.refereeable and (each.reference_margin or 0) > REFEREEING_TOLERANCE
    )
    return {
        "referee_device": ", ".join(sorted({f"{each.device} with torch {each.torch}" for each in rulings})),
        "refereeable": of(len(having(lambda each: each.refereeable)), len(rulings)),
        "their_unrefereeable": named(theirs),
        "unrefereeable_in_both": named(ours & theirs),
        "unrefereeable_in_ours": named(ours - theirs),
        "only_without_tf32": named(only_without_tf32),
        "referee_margins": table(
            ["Problem", ">Margin", ">With TF32 off", ">Largest output", "Refereeable", "Published"], margins
        ),
        "referee_findings": table(["At the official 1e-4", ">Problems", "Which"], findings),
    }
