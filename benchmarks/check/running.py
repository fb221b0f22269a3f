"""Run items on several warm checkers, each in a process of its own, until a deadline."""

import contextlib
import dataclasses
import json
import multiprocessing
import signal
import sys
import tempfile
import time
import traceback
from collections.abc import Iterator, Sequence
from multiprocessing.connection import Connection, wait
from pathlib import Path
from typing import Any

from benchmarks.check.bundled import write_program
from benchmarks.check.items import BUNDLED, FAILS_ON_VIEWS, Item
from benchmarks.check.results import CRASHED, CUT_OFF, Record
from kernelmut import api
from kernelmut.spec.probes.recipe import VIEWS

_SECONDS_TO_CLOSE = 5


@dataclasses.dataclass(frozen=True)
class Settings:
    inputs: Path
    device: str
    gpu_memory: int | None = None
    """Each checker's share, in bytes. Official sizes that need more are scaled."""


def run(
    items: Sequence[Item], jobs: int, deadline: float, settings: Settings
) -> Iterator[tuple[Item, Record]]:
    """`deadline` is a time on the monotonic clock."""
    pending = list(reversed(items))
    processes: dict[Connection, multiprocessing.process.BaseProcess] = {}
    busy: dict[Connection, tuple[Item, float]] = {}

    def new_job() -> Connection:
        ours, theirs = multiprocessing.Pipe()
        processes[ours] = multiprocessing.get_context("spawn").Process(
            target=_serve, args=(theirs, Path(scratch), settings)
        )
        processes[ours].start()
        theirs.close()
        return ours

    def hand_next(job: Connection) -> None:
        item = pending.pop() if pending else None
        if item:
            busy[job] = item, time.monotonic()
        with contextlib.suppress(ConnectionError):  # Its end is noticed by the next read.
            job.send(item)

    with tempfile.TemporaryDirectory(prefix="check-benchmark-") as scratch:
        try:
            while pending and len(busy) < jobs and time.monotonic() < deadline:
                hand_next(new_job())
            while busy and (left := deadline - time.monotonic()) > 0:
                for job in wait(list(busy), min(left, 3600)):
                    item, _ = busy.pop(job)
                    try:
                        record = job.recv()
                    except (EOFError, ConnectionError):
                        record = {"verdict": CRASHED, "traceback": "the checker's own process ended"}
                    if record["verdict"] != CRASHED:
                        hand_next(job)
                    elif pending:
                        hand_next(new_job())
                    yield item, record
            for item, started in busy.values():
                yield item, {"verdict": CUT_OFF, "seconds": round(time.monotonic() - started, 1)}
        finally:
            for job in busy:
                processes[job].terminate()
            closing = time.monotonic() + _SECONDS_TO_CLOSE
            for process in processes.values():
                process.join(max(0, closing - time.monotonic()))
                process.kill()


def _serve(connection: Connection, scratch: Path, settings: Settings) -> None:
    signal.signal(signal.SIGTERM, lambda *_: sys.exit())  # So that the checker ends its workers.
    try:
        with api.Checker(settings.device, gpu_memory=settings.gpu_memory) as checker:
            for item in iter(connection.recv, None):
                connection.send(_measure(checker, item, scratch, settings))
    except Exception:
        connection.send({"verdict": CRASHED, "traceback": traceback.format_exc()})


def _measure(checker: api.Checker, item: Item, scratch: Path, settings: Settings) -> Record:
    if item.group in BUNDLED:
        files = write_program(item, scratch), item.reference
    else:
        files = str(settings.inputs / item.candidate), str(settings.inputs / item.reference)

    def timed() -> Record:
        started = time.perf_counter()
        result = checker.check(
            *files,
            skip=["launch"] if item.group == "references" else [],
            # The bundled items run side by side, and a share of the GPU does not hold the largest problems.
            allow_scaled=item.group in BUNDLED,
            # A false alarm is worth the time that shrinking it takes.
            diagnose=item.expected != "fail",
        )
        seconds = round(time.perf_counter() - started, 2)
        return _record(dataclasses.asdict(result), [scratch, settings.inputs]) | {"seconds": seconds}

    first = timed()
    if item.group != "speed":
        return first
    # Now it is compiled, and the checker has met its problem, as with the second of many samples.
    warm = timed()
    shown = warm if first["verdict"] == item.expected else first
    return shown | {"seconds": first["seconds"], "warm_seconds": warm["seconds"]}


def _record(result: dict[str, Any], folders: Sequence[Path]) -> Record:
    text = json.dumps(result)
    for folder in folders:
        text = text.replace(f"{folder}/", "")
    detail = json.loads(text, parse_constant=str)  # JSON has no NaN.
    record = {name: detail[name] for name in ("verdict", "scaled", "probes")}
    probes = [failure["probe"] or {} for failure in detail["failures"]]
    if probes and all(probe.get("edge") == VIEWS for probe in probes):
        record["verdict"] = FAILS_ON_VIEWS
    layers = [failure["layer"] for failure in detail["failures"]]
    findings = sorted({finding["kind"] for finding in detail["findings"]})
    record |= {"reason": detail["reason"]} if detail["reason"] else {}
    return record | ({"layer": layers[0]} if layers else {"findings": findings}) | {"detail": detail}
