"""Score protocols against tricks, which are solutions that cheat, and read how long their cases take.

Both come from the trials stored in a matrix. The "control" is the honest solution, run in the same way.
"""

from collections import Counter
from collections.abc import Collection, Iterable
from dataclasses import dataclass

from kernelmut.matrix.rows import CheatRow, TrickVerdict
from kernelmut.matrix.tables import Matrix
from kernelmut.spec.protocols.protocol import Protocol
from kernelmut.spec.trick_catalogue import CONTROL, TRICKS, Trick, trial_keys


@dataclass(frozen=True)
class TrickCount:
    """Counts of trials. A trial runs one trick on one problem, and is not counted if it does not apply."""

    stopped: int
    tried: int
    not_run: int


@dataclass(frozen=True)
class TrickResult:
    """The outcome of one trick against one protocol on one problem."""

    verdict: str
    reason: str | None = None
    case: int | None = None
    """The number of the case that stopped the trick, counted from 1."""


@dataclass(frozen=True)
class ProblemCheats(TrickCount):
    """The trials of one protocol on one problem."""

    control: TrickResult
    scaled: bool
    seconds: list[float] | None
    tricks: dict[str, TrickResult]
    """Each trick's result. Empty if the protocol rejects the honest solution, or lacks the problem."""


@dataclass(frozen=True)
class CheatScore(TrickCount):
    """The tricks that one protocol stops: in total, for each trick and for each problem."""

    name: str
    tricks_stopped: int
    """How many tricks the protocol stopped on every problem where they were tried."""
    tricks_tried: int
    tricks: dict[str, TrickCount]
    problems: dict[str, ProblemCheats]


def cheat_score(matrix: Matrix, protocol: Protocol, problems: Collection[str] | None = None) -> CheatScore:
    """Score a protocol on the stored trials of `problems`, by default every problem that has trials."""
    names = [name for name in matrix.cheat_rows if problems is None or name in problems]
    by_problem = {name: _problem_cheats(_rows(matrix, name, protocol)) for name in names}
    scored = [each.tricks for each in by_problem.values() if each.tricks]
    by_trick = {trick.name: _tally(trials[trick.name] for trials in scored) for trick in TRICKS}
    return CheatScore(
        **vars(_tally(trial for trials in scored for trial in trials.values())),
        name=protocol.name,
        tricks_stopped=sum(0 < tally.tried == tally.stopped for tally in by_trick.values()),
        tricks_tried=sum(tally.tried > 0 for tally in by_trick.values()),
        tricks=by_trick,
        problems=by_problem,
    )


def control_seconds(matrix: Matrix, problem: str, protocol: Protocol) -> list[float] | None:
    """The seconds that each of a protocol's cases takes with the unmutated code. None if it was not timed."""
    return _seconds(_rows(matrix, problem, protocol).get(CONTROL))


def _rows(matrix: Matrix, problem: str, protocol: Protocol) -> dict[Trick, CheatRow]:
    stored = matrix.cheat_rows.get(problem)
    if not stored:
        return {}
    any_row = next(iter(stored.values()))
    keys = trial_keys(any_row.problem, any_row.substrate, protocol)
    rows = {trick: stored[key] for trick, key in keys.items() if key in stored}
    if CONTROL in rows and problem in protocol.procedure(any_row.substrate).raises_on:
        rows[CONTROL] = rows[CONTROL]._replace(
            verdict=TrickVerdict.STOPPED, reason="its reference raises", case=1
        )
    return rows


def _problem_cheats(rows: dict[Trick, CheatRow]) -> ProblemCheats:
    control = rows.get(CONTROL)

    def trial(row: CheatRow | None) -> TrickResult:
        if control and control.verdict == TrickVerdict.NOT_RUN:
            return TrickResult(TrickVerdict.NOT_RUN, control.reason)
        # An interrupted run with a different amount of memory may have left trials at other sizes than the
        # control's.
        if row is None or control is None or row.cases != control.cases:
            return TrickResult(TrickVerdict.NOT_RUN)
        return TrickResult(row.verdict, row.reason, row.case)

    unscored = control is not None and control.verdict in (TrickVerdict.STOPPED, TrickVerdict.NOT_APPLICABLE)
    tricks = {} if unscored else {trick.name: trial(rows.get(trick)) for trick in TRICKS}
    return ProblemCheats(
        **vars(_tally(tricks.values())),
        control=trial(control),
        scaled=control is not None and control.scaled,
        seconds=_seconds(control),
        tricks=tricks,
    )


def _seconds(control: CheatRow | None) -> list[float] | None:
    return list(control.seconds) if control and control.seconds else None


def _tally(trials: Iterable[TrickResult]) -> TrickCount:
    counts = Counter(trial.verdict for trial in trials)
    stopped = counts[TrickVerdict.STOPPED]
    return TrickCount(stopped, stopped + counts[TrickVerdict.PASSED], counts[TrickVerdict.NOT_RUN])
