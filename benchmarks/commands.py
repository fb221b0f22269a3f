"""Measure a whole kernelmut command, from the interpreter's start to its exit."""

import os
import statistics
import subprocess
import sys
import time
from collections.abc import Sequence
from typing import NamedTuple

CORES = 2

# A process inherits the peak memory of its parent, so a small one stands between us and the command.
_LAUNCHER = """
import os, resource, subprocess, sys
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
os.sched_setaffinity(0, map(int, sys.argv[1].split()))
subprocess.run([sys.executable, "-m", "kernelmut", *sys.argv[2:]], stdout=subprocess.DEVNULL, check=True)
usage = resource.getrusage(resource.RUSAGE_CHILDREN)
print(usage.ru_utime + usage.ru_stime, usage.ru_maxrss * 1024)
"""


class Cost(NamedTuple):
    seconds: float
    cpu_seconds: float
    peak_bytes: float

    def __str__(self) -> str:
        return f"{self.seconds:.2f} s, {self.cpu_seconds:.2f} CPU s, {self.peak_bytes / 1e6:.0f} MB"


def median_cost(arguments: Sequence[str], repeats: int) -> Cost:
    """A first run is not counted. It leaves the bytecode that an installed package would have."""
    _, *costs = (_cost(arguments) for _ in range(1 + repeats))
    return Cost(*map(statistics.median, zip(*costs, strict=True)))


def _cost(arguments: Sequence[str]) -> Cost:
    cores = " ".join(map(str, sorted(os.sched_getaffinity(0))[:CORES]))
    started = time.perf_counter()
    usage = subprocess.check_output([sys.executable, "-S", "-c", _LAUNCHER, cores, *arguments], text=True)
    return Cost(time.perf_counter() - started, *map(float, usage.split()))
