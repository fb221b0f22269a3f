"""An audit of a pytest suite, for the terminal."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING

from rich.console import RenderableType

from kernelmut.cli.views.layout import diff_lines, heading, plain_lines, table, text
from kernelmut.support.words import count, percent, percent_range, some_of
from kernelmut.workflows.pytest_audit.results import EditResult, PytestAudit, bounds_of, by_line

if TYPE_CHECKING:
    from kernelmut.output.tests.pytest_survivors import AddedTests

_SHOWN_SURVIVORS, _SHOWN_TESTS, _SHOWN_LINES = 8, 8, 40
_LEAST_SAMPLE = 20
"""The fewest scored mutants for which a stopped audit's sample is printed."""
_REASONS = {
    "elsewhere": "run none of this code",
    "failing": "fail on the original",
    "needs-gpu": "fail without a GPU",
    "out-of-memory": "do not fit in memory",
}


def suite_audit_view(audit: PytestAudit) -> Iterator[RenderableType]:
    """What `audit --pytest` prints: the score, what to change, the survivors and the detail."""
    if not audit.mutants:
        yield text(f"No line of {audit.file} that a rule edits has changed, so there is nothing to audit.")
        return
    yield from _headline(audit)
    yield from _warnings(audit)
    if changes := list(_changes(audit)):
        yield heading("What to change")
        yield from (text(f"  {each}") for each in changes)
    yield from _witnessed(audit)
    yield from _unsearched(audit)
    if unwitnessed := [each for each in audit.edits if each.status == "unwitnessed" and each.probes]:
        yield heading(f"{count(len(unwitnessed), 'survivor')} that no varied call showed to be a fault")
        yield from _lines(unwitnessed)
    yield from _detail(audit)


def _detail(audit: PytestAudit) -> Iterator[RenderableType]:
    tests, harmless = audit.tests, audit.harmless
    yield heading(f"{count(audit.mutants, 'mutant')} of {audit.file}, in {audit.seconds:.0f} s")
    if audit.device:
        versions = (f"{name} {audit.versions[name]}" for name in ("torch", "triton") if audit.versions)
        yield text(f"On {audit.device}, {', '.join(versions)}")
    if audit.emulates_cuda:
        yield text("The suite asks for CUDA, which was emulated on the CPU.")
    if audit.passes_cpu_tensors:
        yield text("The suite gives its kernels CPU tensors, so the GPU was not used.")
    if audit.held_fixed:
        yield text(
            f"Held fixed, with the sizes that these integers may refer to: {some_of(audit.held_fixed)}."
        )
    if audit.reused:
        yield text(f"The results of {count(audit.reused, 'mutant')} were reused from an earlier audit.")
    elif audit.why_not_reused:
        yield text(f"No earlier result was reused: {audit.why_not_reused}.")
    left_out = "".join(f", {len(names)} {_REASONS.get(why, why)}" for why, names in tests.left_out.items())
    yield text(f"{count(tests.collected, 'test')}: {tests.used} used{left_out}")
    yield text(
        f"Harmless rewrites: {harmless.tried} tried, {harmless.witnessed} witnessed,"
        f" {len(audit.false_rejections)} rejected by a test\n"
    )
    yield table(["Class", ">Mutants"], [(name, f"{number:,}") for name, number in audit.funnel.items()])
    if audit.families:
        rows = [
            (name, r.scored, r.detected, _detection(bounds_of(e for e in audit.edits if e.family == name)))
            for name, r in audit.families.items()
        ]
        yield from (text(""), table(["Family", ">Scored", ">Killed", ">Detection"], rows))
    if len(audit.files) > 1:
        yield from (text(""), _files(audit))
    if tier := audit.fast_tier.tests:
        yield heading(
            f"Fast tier: {count(len(tier), 'test')}, {audit.fast_tier.seconds:.2f} s of {tests.seconds:.2f} s"
        )
        yield text("These keep every kill. Keep the others too: they may guard what no rule imitates.")
        yield plain_lines((f"  {name}", "") for name in tier[:_SHOWN_TESTS])
        if len(tier) > _SHOWN_TESTS:
            yield text(f"  and {len(tier) - _SHOWN_TESTS} more, in --json")


def _files(audit: PytestAudit) -> RenderableType:
    """A table of the files' scores, with the most witnessed survivors first."""
    unknown = Counter(each.file for each in audit.edits if each.is_unjudged)
    ranked = sorted(audit.files.items(), key=lambda item: item[1].detected - item[1].scored)
    rows = [(file, each.detected, each.scored - each.detected, unknown[file]) for file, each in ranked]
    return table(["File", ">Killed", ">Witnessed", ">Not judged"], rows)


def _headline(audit: PytestAudit) -> Iterator[RenderableType]:
    kills = f"the tests kill {audit.detected:,} of {audit.scored:,}"
    if not (audit.not_run and audit.bounds):
        yield text(f"Detection {percent(audit.detection)}: {kills}", "bold")
        return
    yield text(
        f"Detection {percent_range(audit.bounds)}: {kills}, and {audit.not_run:,} more may be faults", "bold"
    )
    yield text(
        f"{len(audit.unsearched):,} of those survive and were not searched,"
        f" and {audit.funnel['not-run']:,} were not run. A gate takes the lower figure."
    )
    if (sample := audit.fair_sample) and sample.scored >= _LEAST_SAMPLE and sample.mutants < audit.mutants:
        yield text(
            f"On the {count(sample.mutants, 'mutant')} started so far, in a random order within each file,"
            f" detection is {_detection(sample.bounds)}."
        )


def _detection(bounds: tuple[float, float] | None) -> str:
    return percent(bounds[0]) if bounds and bounds[0] == bounds[1] else percent_range(bounds)


def _warnings(audit: PytestAudit) -> Iterator[RenderableType]:
    for why in ("failing", "flaky"):
        if why in audit.tests.left_out:
            yield text(f"Left out as {why}: {some_of(audit.tests.left_out[why], 2)}", "yellow")
    if names := audit.tests.left_out.get("needs-gpu"):
        yield text(f"Left out, since they fail with CUDA emulated: {some_of(names, 2)}", "yellow")
    if audit.original_differs:
        calls = count(len(audit.original_differs), "call")
        yield text(
            f"The original differs from the reference on {calls}, such as {audit.original_differs[0]}", "red"
        )
    if witnessed := [each for each in audit.harmless.edits if each.witness]:
        yield text("These harmless rewrites have a witness, so no witness can be trusted:", "red")
        for each in witnessed:
            yield from _edit(each)


def _changes(audit: PytestAudit) -> Iterator[str]:
    if witnessed := audit.funnel["witnessed"]:
        yield f"Add tests for the {count(witnessed, 'survivor')} with a witness. `synth` writes them."
    untested = Counter(each.function or "the module" for each in audit.edits if not each.reached)
    if untested and not audit.stopped:
        places = [f"{name} ({number})" for name, number in untested.most_common()]
        yield f"No test runs the lines of {count(untested.total(), 'mutant')}. Cover {some_of(places)}."
    for each in audit.harmless.edits:
        if each.killed_by and not each.witness:
            yield f"Loosen {each.killed_by}: it rejects the harmless {each.rule} at {each.file}:{each.line}."


def _witnessed(audit: PytestAudit) -> Iterator[RenderableType]:
    if not (witnessed := [each for each in audit.edits if each.witness]):
        return
    yield heading(f"{count(len(witnessed), 'survivor')} with a witness")
    if any(each.witness and "original" in each.witness.evidence for each in witnessed):
        yield text(
            "To differ from the original is no proof of a fault. With --reference it is judged against fp64."
        )
    yield from _some_edits(witnessed)


def _unsearched(audit: PytestAudit) -> Iterator[RenderableType]:
    if not (survivors := [each for each in audit.edits if each.is_unsearched]):
        return
    if audit.stopped:
        yield heading(f"{count(len(survivors), 'survivor')} not yet judged")
        yield from _some_edits(survivors)
        return
    yield heading(f"{count(len(survivors), 'survivor')} that no varied call could judge")
    yield text(
        "A call is varied if its arguments are tensors, plain values or containers of them, and the original"
        " gives finite, repeatable tensors for it. Complex results, and stray writes that change none, are"
        " not compared."
    )
    yield from _some_edits(survivors)


def _some_edits(survivors: Sequence[EditResult]) -> Iterator[RenderableType]:
    """Show the worst survivor of each of the worst few lines. List the other lines' ids."""
    lines = by_line(survivors)
    for worst, *others in lines[:_SHOWN_SURVIVORS]:
        yield from _edit(worst)
        if others:
            yield text(f"Also at {worst.file}:{worst.line}  {' '.join(each.id for each in others)}", "dim")
    if rest := [each for line in lines[_SHOWN_SURVIVORS:] for each in line]:
        yield text(f"\nAnd {len(rest):,} more. `kernelmut show ID` gives the diff of each.")
        yield from _lines(rest)


def _lines(survivors: Sequence[EditResult]) -> Iterator[RenderableType]:
    lines = by_line(survivors)
    for line in lines[:_SHOWN_LINES]:
        yield text(f"  {line[0].file}:{line[0].line}  {' '.join(each.id for each in line)}{_error(line[0])}")
    if len(lines) > _SHOWN_LINES:
        yield text(f"  and {count(len(lines) - _SHOWN_LINES, 'more line')}, in --json")


def _error(edit: EditResult) -> str:
    if not edit.witness or edit.witness.error is None:
        return ""
    if edit.witness.exposure == "crash":
        return " (crash)"
    return " (error 100% or more)" if edit.witness.error >= 1 else f" (error {100 * edit.witness.error:.2g}%)"


def witness_in_a_line(edit: EditResult) -> str:
    """What `audit --pytest` says of a survivor as soon as it has a witness."""
    return f"the tests miss {edit.id} {edit.rule} at {edit.file}:{edit.line}{_error(edit)}"


def _edit(edit: EditResult) -> Iterator[RenderableType]:
    untested = "" if edit.reached else ", which no test runs"
    yield text(f"\n{edit.id} {edit.rule} at {edit.file}:{edit.line}{untested}{_error(edit)}")
    yield plain_lines(diff_lines(edit.before, edit.after))
    if witness := edit.witness:
        yield text(f"It {witness.evidence} on {witness.call}: {witness.detail}", "dim")


def edit_view(edit: EditResult) -> Iterator[RenderableType]:
    """What `show` prints of one mutant of an audited suite."""
    killer = f" by {edit.killed_by}" if edit.killed_by else ""
    yield text(f"{edit.id} is {edit.status}{killer}" + (f": {edit.detail}" if edit.detail else ""), "bold")
    yield from _edit(edit)
    if edit.status == "unwitnessed":
        judged = (
            f"none of {count(edit.probes, 'varied call')} showed it"
            if edit.probes
            else "no call could show it"
        )
        yield text(f"It passes the tests, and {judged} to be a fault.")


def added_tests_view(added: AddedTests) -> Iterator[RenderableType]:
    """What `synth` prints of the tests that it wrote for a suite's survivors."""
    if not added.out:
        yield text(f"No survivor in {added.file} has a witness, so there is no test to write.")
        return
    yield text(
        f"Wrote {count(len(added.tests), 'test')} for {count(added.witnessed, 'survivor')} to {added.out}"
    )
    yield text(f"They import {added.helpers}, so commit that too.")
    if "regression values" in added.expected:
        yield text("They hold regression values: what the code gives now, which nothing shows to be right.")
