"""Exported hidden tests, as text."""

from __future__ import annotations

from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING

from rich.console import RenderableType

from kernelmut.cli.views.layout import next_step, table, text
from kernelmut.support.words import count, percent, some_of

if TYPE_CHECKING:
    from kernelmut.output.tests.hidden_tests import HiddenTests

_ROWS = {
    "standard": "The five standard trials",
    "with_same_size": "With the same-size tests",
    "with_resized": "With the resized ones too",
}


def hidden_tests_view(tests: HiddenTests, out: Path | None) -> Iterator[RenderableType]:
    """What `synth --format kernelbench` prints."""
    problems = tests.problems.values()
    same_size, resized = sum(len(p.same_size) for p in problems), sum(len(p.resized) for p in problems)
    yield text(
        f"{same_size:,} same-size and {count(resized, 'resized test')} for {count(len(problems), 'problem')},"
        f" at a tolerance of {tests.tolerance:g} ({'proved' if tests.optimal else 'not proved'} optimal)",
        "bold",
    )
    yield text(f"From a matrix measured on {tests.device}\n")
    tallies = (tests.faults, tests.held_out)
    yield table(
        [
            "Detection",
            f">Of {count(tests.faults.scored, 'fault')}",
            f">Of {tests.held_out.scored:,} held out",
        ],
        (
            [label, *(percent(each.share(getattr(each, name))) for each in tallies)]
            for name, label in _ROWS.items()
        ),
    )
    yield text("")
    if tests.faults.not_run:
        yield text(f"Counted as missed, with no verdict on some test: {count(tests.faults.not_run, 'fault')}")
    for note, names in _notes(tests).items():
        if names:
            yield text(f"{note}: {some_of(names)}")
    if tests.command:
        yield text(f"Measure the rest with: {tests.command}")
    if out:
        yield text(f"Wrote {count(len(tests.files), 'file')} under {out}")
        yield next_step("put its two folders beside the folder KernelBench in a checkout")
    else:
        yield next_step("add --out DIR to write them")


def _notes(tests: HiddenTests) -> dict[str, list[str]]:
    scored = {name: each for name, each in tests.problems.items() if not each.rejects_original}
    return {
        "Scored with TF32 off, since with it the standard trials reject a correct kernel": [
            name for name, each in scored.items() if each.reference_tf32 == "off"
        ],
        "No test and no score, since they reject a correct kernel even with TF32 off": [
            name for name in tests.problems if name not in scored
        ],
        "No same-size input is shown to be safe": [name for name in scored if not scored[name].same_size],
        "Measured on smaller sizes than the official ones": [name for name in scored if scored[name].scaled],
        "No file and no score, since no candidate input was measured": tests.unmeasured,
        "Measured only in part": tests.partly_measured,
        f"Skipped {count(len(tests.skipped), 'problem')} from outside KernelBench": tests.skipped,
    }
