"""Usage: python -m benchmarks.census WORK_DIR [STEP...]

Steps keep their figures in WORK_DIR/figures.json, so a run can be made in pieces on one machine.
"""

import argparse
import json
import os
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from benchmarks.agreement import compare_verdicts
from benchmarks.census.monitor import Monitor, StageClock
from benchmarks.census.obvious import time_obvious_way
from benchmarks.census.worker_memory import measure_worker_memory
from kernelmut import api
from kernelmut.matrix.store import shipped_matrix
from kernelmut.matrix.tables import Matrix
from kernelmut.runtime.triton_settings import triton_settings
from kernelmut.spec.protocols.protocol_file import built_in_protocols
from kernelmut.spec.targets.target import resolve
from kernelmut.workflows.census.capacity import Capacity
from kernelmut.workflows.census.mutants import MutantSelection, make_mutants
from kernelmut.workflows.census.plan import CensusPlan, make_plan
from kernelmut.workflows.census.run import CensusRequest, run_census

PROTOCOL = built_in_protocols()["kernelbench-official"]
_FULL_SIZE = Capacity(sys.maxsize, sys.maxsize)


class Benchmark:
    def __init__(self, options: argparse.Namespace, scratch: Path) -> None:
        self.options, self.scratch = options, scratch
        self.work: Path = options.work
        self.selection = MutantSelection(sample=options.sample)
        self.cache = self.work / "cache"
        os.environ["TRITON_CACHE_DIR"] = str(self.cache)

    def cold(self) -> dict[str, Any]:
        shutil.rmtree(self.cache, ignore_errors=True)
        figures = self._census("cold", reverse=False)
        # The shipped census was made by earlier code, so no tuning since may have changed a verdict.
        return figures | {
            "against_shipped": compare_verdicts(shipped_matrix(), self.work / "cold", [PROTOCOL])
        }

    def warm(self) -> dict[str, Any]:
        """It runs in reverse order too, which must change no verdict."""
        figures = self._census("warm", reverse=True)
        return figures | {
            "against_cold": compare_verdicts(self.work / "cold", self.work / "warm", [PROTOCOL])
        }

    def rerun(self) -> dict[str, Any]:
        return self._command(
            *self.options.targets, "--sample", self.options.sample, "--out", self.work / "warm"
        )

    def one_kernel(self) -> dict[str, Any]:
        return self._command(
            "softmax", "--out", self.scratch / "one", TRITON_CACHE_DIR=str(self.scratch / "cache")
        )

    def worker_memory(self) -> dict[str, Any]:
        return measure_worker_memory(self._plans(), 5 * self.options.sample)

    def obvious(self) -> dict[str, Any]:
        return time_obvious_way(self._plans(), self.options.obvious_seconds)

    def floor(self) -> dict[str, Any]:
        """It comes last, since it leaves this process holding GPU memory."""
        os.environ.update(triton_settings(interpret=False))
        from benchmarks.census.floor import measure_floor

        return measure_floor(self._plans(), PROTOCOL)

    def _census(self, name: str, *, reverse: bool) -> dict[str, Any]:
        shutil.rmtree(self.work / name, ignore_errors=True)
        request = CensusRequest(self.options.targets, [PROTOCOL], self.selection, "cuda", reverse=reverse)
        clock, started = StageClock(), time.monotonic()
        with Monitor() as monitor:
            report = run_census(request, self.work / name, clock)
        seconds = time.monotonic() - started
        if report.stopped or report.baseline_failures:
            sys.exit(f"the census did not finish: {report}")
        matrix = Matrix(self.work / name)
        [run] = matrix.runs
        # Work that was skipped must not pass for speed.
        audit = api.audit(PROTOCOL.name, matrix=self.work / name)
        [score] = audit.protocols
        return {
            "funnel": audit.matrix.funnel,
            "protocol": {"scored": score.scored, "not_run": score.not_run, "scaled": score.scaled},
            "environment": f"{matrix.environment}, {run.cores} cores",
            "mutants": run.mutants,
            "cells": run.cells,
            "workers_lost": run.workers_lost,
            "seconds": round(seconds, 1),
            "mutants_per_second": run.mutants / seconds,
            "stage_seconds": {stage: round(spent, 1) for stage, spent in clock.seconds.items()},
            **monitor.figures(),
        }

    def _command(self, *arguments: object, **environment: str) -> dict[str, Any]:
        command = [
            sys.executable,
            "-m",
            "kernelmut",
            "run",
            *map(str, arguments),
            "-p",
            PROTOCOL.name,
            "--json",
        ]
        started = time.monotonic()
        output = subprocess.run(
            command, env=os.environ | environment, stdout=subprocess.PIPE, check=True
        ).stdout
        result = json.loads(output)
        return {
            "seconds": round(time.monotonic() - started, 1),
            "mutants": result["mutants"],
            "cells": result["run"]["cells"],
        }

    def _plans(self) -> list[CensusPlan]:
        matrix = Matrix(self.work / "warm")
        mutants = make_mutants(resolve(self.options.targets), self.selection)
        plans = [make_plan(each, [PROTOCOL], matrix, _FULL_SIZE, self.scratch) for each in mutants]
        matrix.fill([plan.results for plan in plans])
        return plans


STEPS: dict[str, Callable[[Benchmark], dict[str, Any]]] = {
    step.__name__: step
    for step in (
        Benchmark.cold,
        Benchmark.warm,
        Benchmark.rerun,
        Benchmark.one_kernel,
        Benchmark.worker_memory,
        Benchmark.obvious,
        Benchmark.floor,
    )
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("work", type=Path)
    parser.add_argument("steps", nargs="*", help=f"by default all of: {', '.join(STEPS)}")
    parser.add_argument("--targets", nargs="+", default=["L1"])
    parser.add_argument("--sample", type=int, default=2000)
    parser.add_argument("--obvious-seconds", type=float, default=240)
    options = parser.parse_args()
    if unknown := set(options.steps) - set(STEPS):
        parser.error(f"unknown steps: {', '.join(sorted(unknown))}")

    options.work.mkdir(parents=True, exist_ok=True)
    saved = options.work / "figures.json"
    figures = json.loads(saved.read_text()) if saved.exists() else {}
    with tempfile.TemporaryDirectory() as scratch:
        benchmark = Benchmark(options, Path(scratch))
        for name in options.steps or STEPS:
            figures[name] = STEPS[name](benchmark)
            saved.write_text(json.dumps(figures, indent=2) + "\n")
            print(f"{name}: {json.dumps(figures[name])}", flush=True)
    if {"cold", "obvious"} <= figures.keys():
        speedup = figures["cold"]["mutants_per_second"] / figures["obvious"]["mutants_per_second"]
        print(f"Cold, kernelmut is {speedup:.0f} times faster than the obvious way")
    if {"warm", "floor"} <= figures.keys():
        print(
            f"Warm, it takes {figures['warm']['seconds'] / figures['floor']['seconds']:.2f} times the floor"
        )


if __name__ == "__main__":
    main()
