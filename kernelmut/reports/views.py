"""Catalogues, edits, one mutant, a synthesis and a diagnosis, for the terminal."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from rich.console import RenderableType

from kernelmut.probe.recipe import Probe
from kernelmut.reports.layout import (
    StyledLine,
    count,
    diff_lines,
    heading,
    number,
    percent,
    plain_lines,
    table,
    text,
)

if TYPE_CHECKING:
    from kernelmut.audit.dossier import Dossier
    from kernelmut.census.replay import Replay
    from kernelmut.cover.synthesis import Synthesis
    from kernelmut.doctor import Diagnosis
    from kernelmut.mutation.edit import Edit
    from kernelmut.mutation.omission import Omission

_ONLY_IN_JSON = ("options", "leaves_out", "upstream")


def catalogue_view(entries: Sequence[dict[str, Any]]) -> Iterator[RenderableType]:
    def cell(value: object) -> object:
        if isinstance(value, dict):
            return " x ".join(map(str, value.values()))
        return ", ".join(value) if isinstance(value, list) else value

    columns = [key for key in (entries[0] if entries else ()) if key not in _ONLY_IN_JSON]
    yield table(
        [key.capitalize() for key in columns], ([cell(entry[key]) for key in columns] for entry in entries)
    )


def edits_view(edits: Sequence[Edit]) -> Iterator[RenderableType]:
    # There may be thousands, and Rich takes longer to lay out a line than we take to find an edit.
    names = _short_names({edit.file for edit in edits})
    yield plain_lines(line for edit in edits for line in _edit_lines(edit, names[edit.file]))
    yield text(f"{count(len(edits), 'edit')} by {count(len({edit.rule for edit in edits}), 'rule')}")


def omissions_view(omissions: Sequence[Omission]) -> Iterator[RenderableType]:
    if omissions:
        yield heading("Not mutated")
        yield plain_lines((omission.message, "") for omission in omissions)


def _short_names(files: set[str]) -> dict[str, str]:
    """A file's name alone, unless another has it too."""
    uses = Counter(Path(file).name for file in files)
    return {file: Path(file).name if uses[Path(file).name] == 1 else file for file in files}


def _edit_lines(edit: Edit, file: str) -> list[StyledLine]:
    title = f"{edit.id}  {edit.rule} ({edit.family})  {file}:{edit.line}"
    return [(title, "bold"), *diff_lines(edit.before, edit.after), ("", "")]


def dossier_view(dossier: Dossier) -> Iterator[RenderableType]:
    note = f": {dossier.note}" if dossier.note else ""
    yield text(f"{dossier.id} is {dossier.verdict}{note}", "bold")
    yield text(f"Measured on {dossier.device}")
    if dossier.before is not None and dossier.after is not None:
        yield heading(f"{dossier.rule} ({dossier.family}), {dossier.file}:{dossier.line}")
        yield plain_lines(diff_lines(dossier.before, dossier.after))
    if call := dossier.call:
        layer = f", in the layer {call.layer}" if call.layer else ""
        then = f", which always include {' and '.join(call.followed_by)}" if call.followed_by else ""
        yield text(f"Only the call {call.site} of {call.model} is changed{layer}")
        yield text(f"Its result reaches the output through at least {count(call.distance, 'operator')}{then}")
    if witness := dossier.witness:
        yield heading(f"Witness ({witness.exposure})")
        yield text(f"  {Probe.from_json(witness.probe)}")
        found = _what_happened(witness.outcome, witness.error, witness.rtol, witness.stray_write)
        yield text(f"  With {witness.memory} in spare memory, {found}")
    yield text("")
    rows = (
        (each.name, each.verdict, each.cause or "-", number(each.tolerance_needed))
        for each in dossier.protocols
    )
    yield table(["Protocol", "Verdict", "Cause of miss", ">Tolerance needed"], rows)


def replay_view(replay: Replay) -> Iterator[RenderableType]:
    yield text(f"{replay.id} {'fails again' if replay.reproduced else 'did not fail this time'}", "bold")
    yield text(f"Run on {replay.device}")
    yield text(f"  {Probe.from_json(replay.probe)}")
    found = _what_happened(replay.outcome, replay.error, replay.rtol, replay.stray_write)
    yield text(
        f"  With {replay.memory} in spare memory, {found}" + (f" ({replay.detail})" if replay.detail else "")
    )
    yield text(f"  The original's error is {number(replay.original_error)}")
    for side, digest in (("inputs", replay.input_digest), ("outputs", replay.output_digest)):
        if digest:
            yield text(f"  SHA-256 of its {side}: {digest}")


def _what_happened(outcome: str, error: float | None, rtol: float | None, stray_write: bool) -> str:
    ending = f"its run ended as {outcome}"
    values = f"its error against fp64 is {number(error)}, where rounding explains {number(rtol)}"
    return (ending if error is None else values) + ("; it writes where it must not" if stray_write else "")


def synthesis_view(synthesis: Synthesis) -> Iterator[RenderableType]:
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


def diagnosis_view(diagnosis: Diagnosis) -> Iterator[RenderableType]:
    rows = {
        "kernelmut": diagnosis.kernelmut,
        "Python": diagnosis.python,
        **{name: version or "not installed" for name, version in diagnosis.packages.items()},
        "device": diagnosis.device or "none",
        "compile cache": diagnosis.compile_cache,
    }
    yield from (text(f"{name:<14} {value}") for name, value in rows.items())
    yield text("")
    yield from map(text, diagnosis.limits or ["Everything should work here."])
