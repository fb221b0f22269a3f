"""Share a census among a cluster's actors, and gather their shards into one matrix."""

import contextlib
import dataclasses
import signal
import threading
import time
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from kernelmut.errors import IncompleteError
from kernelmut.matrix.repair import prepare_for_run
from kernelmut.runtime.cluster.connection import connected
from kernelmut.runtime.runtime import device_named
from kernelmut.spec.targets.target import resolve
from kernelmut.support.interrupts import TERMINATIONS
from kernelmut.workflows.census.cells import Progress
from kernelmut.workflows.census.cluster.actor import MeasuredShard, digest_of
from kernelmut.workflows.census.cluster.actors import Actor, Actors, common_setup
from kernelmut.workflows.census.cluster.destination import Destination
from kernelmut.workflows.census.cluster.shards import Shard, split, whole_problems
from kernelmut.workflows.census.cluster.transfer import pack_problems, pack_sources
from kernelmut.workflows.census.mutants import make_mutants
from kernelmut.workflows.census.run import CensusRequest, RunReport


def run_on_cluster(request: CensusRequest, folder: Path, progress: Progress, address: str) -> RunReport:
    """`run_census`, on the Ray cluster at `address`."""
    try:
        return _run(request, folder, progress, address)
    except KeyboardInterrupt:
        raise IncompleteError("it was interrupted. The shards that had arrived are saved") from None


def _run(request: CensusRequest, folder: Path, progress: Progress, address: str) -> RunReport:
    started = time.monotonic()
    deadline = None if request.time_limit is None else started + request.time_limit
    targets, device = resolve(request.targets), device_named(request.device)
    prepare_for_run(folder)
    mutants, sources = make_mutants(targets, request.selection), pack_sources(targets)
    report = RunReport([each.target.id for each in mutants])

    with connected(address, device), Actors(device) as actors:
        setups = actors.start(dataclasses.replace(request, device=actors.device), sources)
        setup = common_setup(setups, digest_of(mutants))
        shards = split(targets, request.selection, len(actors.actors))
        owed = Counter(problem for shard in shards for problem in shard.problems)
        with Destination(folder, setup.environment) as destination:
            destination.plan(mutants, request.checkers, setup.capacity, report)
            progress("", "problems", 0, len(report.problems))
            with _deferred_interrupt() as interrupted:

                def gather(shards: Sequence[Shard], owed: Counter[str]) -> None:
                    for measured in _measure(actors, shards, folder, deadline, progress, interrupted):
                        if measured.matrix:
                            destination.merge(measured.matrix)
                        report.cells += measured.report.cells
                        report.baseline_failures |= measured.report.baseline_failures
                        report.stopped = report.stopped or measured.report.stopped
                        if not measured.report.stopped:
                            _count_arrival(shards[measured.shard], owed, progress)

                gather(shards, owed)
                if not owed.total() and request.selection.shard == (1, 1):
                    last_pass = whole_problems(folder, report.problems, request.selection)
                    owed.update(problem for shard in last_pass for problem in shard.problems)
                    gather(last_pass, owed)

    if owed.total() and not report.stopped:
        report.stopped = "every node of the Ray cluster was lost"
    report.seconds = time.monotonic() - started
    return report


def _measure(
    actors: Actors,
    shards: Sequence[Shard],
    folder: Path,
    deadline: float | None,
    progress: Progress,
    interrupted: threading.Event,
) -> Iterator[MeasuredShard]:
    def submit(actor: Actor, number: int) -> Any:
        selection, problems = shards[number]
        known = pack_problems(folder, problems)
        time_limit = None if deadline is None else max(0.0, deadline - time.monotonic())
        return actor.measure.remote(number, selection, time_limit, known)

    def waiting() -> None:
        if step := actors.poll(interrupted.is_set()):
            progress(*step)

    return actors.measure(range(len(shards)), submit, waiting)


def _count_arrival(shard: Shard, owed: Counter[str], progress: Progress) -> None:
    """Report progress if a shard completes a problem. `owed` counts each problem's outstanding shards."""
    owed.subtract(shard.problems)
    if not all(owed[problem] for problem in shard.problems):
        progress("", "problems", list(owed.values()).count(0), len(owed))


@contextlib.contextmanager
def _deferred_interrupt() -> Iterator[threading.Event]:
    """Yield an event that the first Ctrl-C or SIGTERM sets, so that the actors can send what they have.

    A second Ctrl-C raises.
    """
    interrupted = threading.Event()
    numbers = (signal.SIGINT, *TERMINATIONS) if threading.current_thread() is threading.main_thread() else ()
    previous = {number: handler for number in numbers if callable(handler := signal.getsignal(number))}

    def defer(*_: object) -> None:
        interrupted.set()
        if signal.SIGINT in previous:
            signal.signal(signal.SIGINT, previous[signal.SIGINT])

    for number in previous:
        signal.signal(number, defer)
    try:
        yield interrupted
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)
