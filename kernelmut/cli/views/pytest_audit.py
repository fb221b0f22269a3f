"""An audit of a pytest suite, for the terminal."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING

from rich.console import RenderableType

from kernelmut.cli.views.layout import diff_lines, heading, plain_lines, table, text
from kernelmut.support.words import count, percent, percent_range, some_of
from kernelmut.workflows.pytest_audit.results import EditResult, PytestAudit

if TYPE_CHECKING:
    from kernelmut.output.tests.pytest_survivors import AddedTests

_SHOWN_SURVIVORS, _SHOWN_TESTS = 8, 8
_REASONS = {
    "elsewhere": "run none of this code",
    "failing": "fail on the original",
    "out-of-memory": "do not fit in memory",
}


def suite_audit_view(audit: PytestAudit) -> Iterator[RenderableType]:
    if not audit.mutants:
        yield text(f"No line of {audit.file} that a rule edits has changed, so there is nothing to audit.")
        return
    tests = audit.tests
    versions = ", ".join(f"{name} {audit.versions[name]}" for name in ("torch", "triton") if audit.versions)
    yield text(f"{count(audit.mutants, 'mutant')} of {audit.file}, in {audit.seconds:.0f} s")
    if audit.device:
        yield text(f"On {audit.device}, {versions}")
    if audit.reused:
        yield text(f"The results of {count(audit.reused, 'mutant')} were reused from an earlier audit.")
    elif audit.why_not_reused:
        yield text(f"No earlier result was reused: {audit.why_not_reused}.")
    left_out = "".join(f", {len(names)} {_REASONS.get(why, why)}" for why, names in tests.left_out.items())
    yield text(f"{count(tests.collected, 'test')}: {tests.used} used{left_out}")
    for why in ("failing", "flaky"):
        if why in tests.left_out:
            yield text(f"Left out as {why}: {some_of(tests.left_out[why], 2)}", "yellow")
    yield text("")
    yield table(["Class", ">Mutants"], [(name, f"{number:,}") for name, number in audit.funnel.items()])
    yield from _headline(audit)
    if audit.families:
        rows = [
            (name, r.scored, r.detected, percent(r.detected / r.scored)) for name, r in audit.families.items()
        ]
        yield table(["Family", ">Scored", ">Killed", ">Detection"], rows)
    yield from _controls(audit)
    yield from _survivors(audit)
    yield from _unsearched(audit)
    if tier := audit.fast_tier.tests:
        yield heading(
            f"Fast tier: {count(len(tier), 'test')}, {audit.fast_tier.seconds:.2f} s of {tests.seconds:.2f} s"
        )
        yield text("These keep every kill. Keep the others too: they may guard what no rule imitates.")
        yield plain_lines((f"  {name}", "") for name in tier[:_SHOWN_TESTS])
        if len(tier) > _SHOWN_TESTS:
            yield text(f"  and {len(tier) - _SHOWN_TESTS} more, in --json")


def _headline(audit: PytestAudit) -> Iterator[RenderableType]:
    kills = f"the tests kill {audit.detected:,} of {audit.scored:,}"
    if not (audit.not_run and audit.bounds):
        yield heading(f"Detection {percent(audit.detection)}: {kills}")
        return
    yield heading(
        f"Detection {percent_range(audit.bounds)}: {kills}, and {audit.not_run:,} more may be faults"
    )
    yield text(
        f"{len(audit.unsearched):,} of those survive and were not searched,"
        f" and {audit.funnel['not-run']:,} were not run. A gate takes the lower figure."
    )


def _controls(audit: PytestAudit) -> Iterator[RenderableType]:
    harmless, rejections = audit.harmless, audit.false_rejections
    yield text(
        f"\nHarmless rewrites: {harmless.tried} tried, {harmless.witnessed} witnessed,"
        f" {len(rejections)} rejected by a test"
    )
    for each in harmless.edits:
        if each.witness:
            yield from _edit(each)
        elif each.killed_by:
            yield text(f"{each.killed_by} rejects {each.rule} at line {each.line}", "yellow")
    if audit.original_differs:
        calls = count(len(audit.original_differs), "call")
        yield text(
            f"The original differs from the reference on {calls}, such as {audit.original_differs[0]}", "red"
        )


def _survivors(audit: PytestAudit) -> Iterator[RenderableType]:
    witnessed = [each for each in audit.edits if each.witness]
    untested = Counter(each.function or "the module" for each in audit.edits if not each.reached)
    if untested and not audit.stopped:
        places = [f"{name} ({number})" for name, number in untested.most_common()]
        yield text(f"No test runs the lines of {count(untested.total(), 'mutant')}, in {some_of(places)}")
    if not witnessed:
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
    yield heading(f"{count(len(survivors), 'survivor')} that no varied call could judge")
    yield text(
        "Calls are varied at a public function or an autograd function that a test calls with tensors and"
        " plain values, and not at a method such as a module's forward. Only real tensors can be witnesses."
    )
    yield from _some_edits(survivors)


def _some_edits(survivors: Sequence[EditResult]) -> Iterator[RenderableType]:
    """One for each line, and those that a test runs first."""
    by_line = {(each.file, each.line): each for each in reversed(survivors)}
    shown = sorted(by_line.values(), key=lambda each: (not each.reached, each.file, each.line))
    for each in (shown := shown[:_SHOWN_SURVIVORS]):
        yield from _edit(each)
    if len(survivors) > len(shown):
        yield text(f"\nAnd {len(survivors) - len(shown):,} more, in --json")


def _edit(verdict: EditResult) -> Iterator[RenderableType]:
    untested = "" if verdict.reached else ", which no test runs"
    yield text(f"\n{verdict.id} {verdict.rule} at {verdict.file}:{verdict.line}{untested}")
    yield plain_lines(diff_lines(verdict.before, verdict.after))
    if witness := verdict.witness:
        yield text(f"It {witness.evidence} on {witness.call}: {witness.detail}", "dim")


def added_tests_view(added: AddedTests) -> Iterator[RenderableType]:
    if not added.out:
        yield text(f"No survivor in {added.file} has a witness, so there is no test to write.")
        return
    yield text(
        f"Wrote {count(len(added.tests), 'test')} for {count(added.witnessed, 'survivor')} to {added.out}"
    )
    if "regression values" in added.expected:
        yield text("They hold regression values: what the code gives now, which nothing shows to be right.")
