"""Measure cells of one problem: turn a request into a task, and its results into rows."""

import contextlib
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import TypeVar

from kernelmut import hashing
from kernelmut.census.plan import Plan
from kernelmut.execution import readings
from kernelmut.execution.executor import DoesNotFit, Executor
from kernelmut.execution.messages import Gate, OracleTask, Program, ProtocolTask, Result
from kernelmut.matrix.rows import (
    FORWARD,
    BuildRow,
    CellRow,
    GateRow,
    MarginRow,
    Memory,
    Outcome,
    round_up,
)
from kernelmut.matrix.store import Writer
from kernelmut.oracle.allowance import Allowance
from kernelmut.protocols.protocol import Comparison

Progress = Callable[[str, str, int, int], None]
"""Called with a problem, a stage, and how many of that stage's steps are done and planned."""

_HOSTILE = (Memory.NAN, Memory.HUGE, Memory.NEGATIVE_HUGE)
_FAILS_ANY_CHECK = (Outcome.WRONG_SHAPE, Outcome.RAISED, Outcome.CRASHED, Outcome.NO_COMPILE)
_Step = TypeVar("_Step")
_Measured = BuildRow | GateRow | CellRow | MarginRow


class OutOfTime(Exception):
    pass


@dataclass
class Census:
    """What all problems of one run share."""

    executor: Executor
    writer: Writer
    progress: Progress
    deadline: float
    reverse: bool = False
    cells: int = 0
    lock: threading.Lock = field(default_factory=threading.Lock)

    def check_time(self) -> None:
        if time.monotonic() > self.deadline:
            raise OutOfTime


class Measurer:
    def __init__(self, plan: Plan, census: Census, workers: int) -> None:
        self.plan, self.results, self.census = plan, plan.results, census
        self.workers = workers
        """How many this problem may keep busy at once."""

    def for_each(self, stage: str, steps: Iterable[_Step], work: Callable[[_Step], None]) -> None:
        steps = list(steps)
        if steps:
            self.census.progress(self.plan.target.id, stage, 0, len(steps))
        with ThreadPoolExecutor(self.workers) as threads:
            for done, _ in enumerate(threads.map(work, steps), start=1):
                self.census.progress(self.plan.target.id, stage, done, len(steps))

    def record(self, rows: Iterable[_Measured]) -> None:
        """Store rows as they come, so that a run cut short keeps them."""
        recorded = []
        try:
            for row in rows:
                self.census.writer.add([row])
                recorded.append(row)
        finally:
            with self.census.lock:
                self.results.add(recorded)

    def by_oracle(
        self, probe: int, programs: Sequence[int], *, hostile: int = 0, repetition: int = 0
    ) -> None:
        """Judge programs against fp64 on one probe, passing it through the validity gate if it is new."""
        row = self.results.probes[probe]
        gate = self.results.gates.get(row.key)
        if not programs or (gate and gate.invalid):
            return
        # One fill for each probe, by its content: `max` swallows a NaN, and a negative value hides from ReLU.
        memory = _HOSTILE[hashing.key(row.recipe) % len(_HOSTILE)] if hostile else Memory.ZEROS
        allowance = Allowance(gate.rtol or 0, gate.atol or 0) if gate else None
        task = OracleTask(
            self.plan.subject,
            self.plan.probes[probe],
            row.specialised,
            memory,
            self._programs(programs),
            allowance,
        )

        self.record(
            GateRow(row.key, *answer)
            if isinstance(answer, Gate)
            else _cell_row(answer, row.key, memory, repetition)
            for answer in self._answers(task)
        )

    def by_protocols(
        self, probe: int, programs: Sequence[int], settings: Sequence[str], comparisons: Sequence[Comparison]
    ) -> None:
        """Compare programs with the reference, at each of its TF32 settings, on one case of a protocol."""
        if not programs:
            return
        key = self.results.probes[probe].key
        task = ProtocolTask(
            self.plan.subject,
            self.plan.probes[probe],
            True,
            Memory.ZEROS,
            self._programs(programs),
            settings,
            comparisons,
        )
        self.record(
            row
            for result in self._answers(task)
            if isinstance(result, Result)
            for row in _margin_rows(result, key, settings, comparisons)
        )

    def _programs(self, indices: Sequence[int]) -> list[Program]:
        with self.census.lock:
            return [self.plan.program(index) for index in sorted(indices, reverse=self.census.reverse)]

    def _answers(self, task: OracleTask | ProtocolTask) -> Iterator[Gate | Result]:
        """A probe that does not fit the device leaves its cells not-run, for a larger one to measure."""
        self.census.check_time()
        with contextlib.suppress(DoesNotFit):
            for answer in self.census.executor.run(task):
                with self.census.lock:
                    self.census.cells += isinstance(answer, Result)
                yield answer
                self.census.check_time()


def _cell_row(result: Result, probe: int, memory: Memory, repetition: int) -> CellRow:
    row = CellRow(
        result.program, probe, FORWARD, memory, repetition, result.outcome, False, result.stray_write
    )
    if not result.readings:
        return row
    return row._replace(
        wrong=bool(result.readings[readings.WRONG]),
        error=round_up(result.readings[readings.ERROR], digits=1),
        tolerance=round_up(result.readings[readings.CONTROL_TOLERANCE], digits=1),
    )


def _margin_rows(
    result: Result, probe: int, settings: Sequence[str], comparisons: Sequence[Comparison]
) -> Iterator[MarginRow]:
    names = [comparison.name for comparison in comparisons]
    count = readings.margin_readings(len(comparisons))
    for position, setting in enumerate(settings):
        key = (probe, result.program, FORWARD, Memory.ZEROS, 0, setting, comparisons[0].relative_to)
        if not result.readings:
            rejected = names if result.outcome in _FAILS_ANY_CHECK else []
            yield MarginRow(*key, result.outcome, result.stray_write, [], rejected)
            continue
        *found, scale = result.readings[position * count :][:count]
        failed = dict(zip(names, found[readings.FIRST_VERDICT :], strict=True))
        margins = [round_up(value, digits=2) for value in (scale, *found[: readings.FIRST_VERDICT])]
        accepted, rejected = (
            [name for name in names if not failed[name]],
            [name for name in names if failed[name]],
        )
        yield MarginRow(*key, result.outcome, result.stray_write, accepted, rejected, *margins)
