"""The suite that `synth` chose."""

from __future__ import annotations

from collections.abc import Iterator
from typing import TYPE_CHECKING

from rich.console import RenderableType

from kernelmut.cli.views.layout import text
from kernelmut.support.words import count, percent

if TYPE_CHECKING:
    from kernelmut.analysis.cover.synthesis import Synthesis


def synthesis_view(synthesis: Synthesis) -> Iterator[RenderableType]:
    """What `synth` prints of a suite."""
    proof = "proved optimal" if synthesis.optimal else "not proved optimal"
    problems = count(len(synthesis.suite.problems), "problem")
    yield text(f"{count(synthesis.inputs, 'input')} for {problems} ({proof})", "bold")
    yield text(f"From a matrix measured on {synthesis.device}")
    yield text(f"  Detection  {percent(synthesis.detection)} of {count(synthesis.scored, 'witnessed fault')}")
    held_out = f"{percent(synthesis.held_out_detection)} of {synthesis.held_out_scored:,}"
    yield text(f"  Held out   {held_out}, when chosen on the other half")
    yield text(
        f"  Greedy     {percent(synthesis.greedy_detection)} with {count(synthesis.greedy_inputs, 'input')}"
    )
    if not synthesis.target_met:
        yield text(
            "No suite from the pool reaches the target. This one catches all that the pool does.", "bold red"
        )
