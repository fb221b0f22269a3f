"""The results file. It is written again after every run, and a later start measures only what it lacks."""

import dataclasses
import functools
import json
import signal
import sys
from collections import deque
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from benchmarks.kernelbench.processes import Ended, Job, run_apart
from benchmarks.kernelbench.report import UNCHANGED, runs_lacking, summarise
from benchmarks.kernelbench.sample import Candidate
from kernelmut.errors import InputError
from kernelmut.support import hashing
from kernelmut.support.files import write_atomically

_MARGIN = "our_margin"
_CRASHES = (signal.SIGSEGV, signal.SIGBUS, signal.SIGABRT, signal.SIGFPE, signal.SIGILL)


class Results:
    def __init__(self, path: Path, candidates: Sequence[Candidate]) -> None:
        self._path = path
        self._candidates = {candidate.id: candidate for candidate in candidates}
        self.about: dict[str, Any] = {}
        self.records = {}
        for candidate in candidates:
            fields = dataclasses.asdict(candidate)
            digest = hashing.digest(fields.pop("source"))
            self.records[candidate.id] = fields | {"source_digest": digest, _MARGIN: None, "runs": {}}
        if path.exists():
            self._resume()

    def _resume(self) -> None:
        try:
            stored = json.loads(self._path.read_bytes())
            self.about = dict(stored["about"])
            runs = {(each["id"], each["source_digest"]): each["runs"] for each in stored["candidates"]}
        except (OSError, ValueError, KeyError, TypeError) as error:
            raise InputError(
                f"{self._path} exists and holds no such results, so it is left as it is"
            ) from error
        for record in self.records.values():
            record["runs"] = runs.pop((record["id"], record["source_digest"]), {})
        if any(runs.values()):
            raise InputError(f"{self._path} holds the results of another sample, so it is left as it is")

    def save(self) -> None:
        records = list(self.records.values())
        content = {"about": self.about, "summary": summarise(records), "candidates": records}
        write_atomically(self._path, (json.dumps(content, indent=1) + "\n").encode())

    def measure(
        self,
        evaluate: Callable[[Candidate, str], dict[str, Any]],
        margin: Callable[[str], float | None],
        at_once: int,
        time_limit: float,
    ) -> None:
        """Make the runs that are lacking. One that gives no verdict is tried once more, unless it hung."""
        asked: set[tuple[str, str]] = set()
        retried: set[tuple[str, str]] = set()

        def job(name: str, experiment: str) -> Job:
            asked.add((name, experiment))
            return Job((name, experiment), functools.partial(evaluate, self._candidates[name], experiment))

        def new_jobs(name: str) -> list[Job]:
            return [job(name, each) for each in runs_lacking(self.records[name]) if (name, each) not in asked]

        queue = deque(each for name in self.records for each in new_jobs(name))
        # These need no GPU, and fill the cores that the last runs leave idle.
        queue.extend(Job((name, _MARGIN), functools.partial(margin, name)) for name in self.records)
        for ended in run_apart(queue, at_once, time_limit):
            name, experiment = ended.name
            record = self.records[name]
            if experiment == _MARGIN:
                record[_MARGIN] = ended.answer
                if ended.exit_code:
                    print(f"{name}: our margin could not be read\n{ended.log}", file=sys.stderr)
            else:
                run = record["runs"][experiment] = _as_run(ended)
                if run["verdict"] is None and not ended.timed_out and ended.name not in retried:
                    retried.add(ended.name)
                    queue.append(job(name, experiment))
                queue.extendleft(new_jobs(name))
                if experiment == UNCHANGED:
                    print(f"{name} {run['how']} {ended.seconds} s", file=sys.stderr)
            self.save()


def _as_run(ended: Ended) -> dict[str, Any]:
    if not ended.exit_code:
        run = ended.answer
    elif -ended.exit_code in _CRASHES:
        run = {"verdict": "rejects", "how": f"crash with {signal.Signals(-ended.exit_code).name}"}
    else:
        # Our time limit is tighter than KernelBench's, so a run that outlasts it may only be slow.
        run = {"verdict": None, "how": "timed out" if ended.timed_out else f"exit code {ended.exit_code}"}
    return run | {"seconds": ended.seconds, "log": ended.log}
