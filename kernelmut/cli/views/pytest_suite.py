"""What `synth --format pytest` chose."""

from __future__ import annotations

import shlex
from collections.abc import Iterator
from typing import TYPE_CHECKING

from rich.console import RenderableType

from kernelmut.cli.views.added_tests import gpu_only_view
from kernelmut.cli.views.layout import next_step, text
from kernelmut.cli.views.suspected_bugs import suspicions_view
from kernelmut.support.words import count, percent, some_of

if TYPE_CHECKING:
    from kernelmut.output.tests.pytest_suite import PytestSuite


def pytest_suite_view(suite: PytestSuite) -> Iterator[RenderableType]:
    """What `synth --format pytest` prints."""
    proof = "proved optimal" if suite.optimal else "not proved optimal"
    place = f" in {suite.file}" if suite.file else ""
    yield text(f"{count(len(suite.tests), 'test')}{place} ({proof})", "bold")
    if suite.helpers:
        yield text(f"They import {suite.helpers}, so commit that too.")
    if suite.needing_gpu:
        yield gpu_only_view(suite.needing_gpu)
    yield text(f"From a matrix measured on {suite.device}")
    yield text(f"  Detection  {percent(suite.detection)} of {count(suite.scored, 'witnessed fault')}")
    held_out = f"{percent(suite.held_out_detection)} of {suite.held_out_scored:,}"
    yield text(f"  Held out   {held_out}, when chosen on the other half")
    if suite.beyond_reach:
        kinds = ", ".join(f"{number:,} {kind}" for kind, number in suite.beyond_reach.items())
        yield text(f"Not scored, since a plain test cannot count on seeing them: {kinds}")
    if suite.not_covered:
        why = "they show only where rounding or a tie decides the result"
        yield text(f"Not covered, since {why}: {some_of(suite.not_covered)}")
    if suite.regression:
        yield text(f"With no reference, the tests of {some_of(suite.regression)} hold regression values.")
    if suite.skipped:
        yield text(f"No tests for {some_of(suite.skipped)}: each is a model, or has no fault to catch.")
    yield from suspicions_view(suite.suspected_bugs)
    if not suite.target_met:
        yield text("No choice of tests reaches the target. These catch all that any can.", "bold red")
    yield next_step(
        shlex.join(["pytest", suite.file]) if suite.file else "add --out test_kernel.py to keep them"
    )
