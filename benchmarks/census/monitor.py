"""Watch the GPU and the host while a census runs."""

import contextlib
import os
import statistics
import subprocess
import threading
import time
from collections import defaultdict
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Self

_QUERY = ["nvidia-smi", "--query-gpu=utilization.gpu,memory.used", "--format=csv,noheader,nounits", "--id=0"]


def resident_mib(pid: int) -> float:
    return int(Path(f"/proc/{pid}/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE") / 2**20


def _largest_worker_mib() -> float:
    """Over the grandchildren of this process, which are the compilers and every kind of GPU worker."""

    def children(pid: int) -> list[int]:
        return [child for child, parent in parents.items() if parent == pid]

    parents, sizes = {}, [0.0]
    for stat in Path("/proc").glob("[0-9]*/stat"):
        with contextlib.suppress(OSError):
            parents[int(stat.parent.name)] = int(stat.read_text().rpartition(")")[2].split()[1])
    for worker in (worker for server in children(os.getpid()) for worker in children(server)):
        with contextlib.suppress(OSError):
            sizes.append(resident_mib(worker))
    return max(sizes)


def by_fifths(samples: Sequence[float], summary: Callable[[Sequence[float]], float]) -> list[int]:
    return [round(summary(samples[at * len(samples) // 5 : (at + 1) * len(samples) // 5])) for at in range(5)]


def gpu_mib() -> int:
    return int(subprocess.check_output(_QUERY, text=True).split(",")[1])


def _host_mib() -> float:
    fields = dict(line.split()[:2] for line in Path("/proc/meminfo").read_text().splitlines())
    return (int(fields["MemTotal:"]) - int(fields["MemAvailable:"])) / 1024


class Monitor:
    """Samples five times a second. It sees the whole machine, so nothing else should run on it."""

    def __enter__(self) -> Self:
        self._samples: list[tuple[int, int, float]] = []
        self._largest_workers: list[float] = []
        self._host_before = _host_mib()
        self._process = subprocess.Popen([*_QUERY, "--loop-ms=200"], stdout=subprocess.PIPE, text=True)
        self._reader = threading.Thread(target=self._read)
        self._reader.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._process.terminate()
        self._process.wait()
        self._reader.join()

    def _read(self) -> None:
        for line in self._process.stdout or ():
            busy, _, used = (field.strip() for field in line.partition(","))
            if busy.isdigit() and used.isdigit():
                self._samples.append((int(busy), int(used), _host_mib()))
            if len(self._samples) % 10 == 1:
                self._largest_workers.append(_largest_worker_mib())

    def figures(self) -> dict[str, object]:
        busy, gpu, host = zip(*self._samples, strict=True)
        return {
            "gpu_busy_share": round(statistics.mean(busy) / 100, 2),
            "peak_gpu_gib": round(max(gpu) / 1024, 1),
            "peak_host_gib": round((max(host) - self._host_before) / 1024, 1),
            "largest_worker_mib_by_fifth": by_fifths(self._largest_workers, lambda own: max(own, default=0)),
        }


class StageClock:
    """A progress callback that adds up each stage's time over all problems, which overlap.

    The stage `compile` is only the wait for compilers.
    """

    def __init__(self) -> None:
        self.seconds: dict[str, float] = defaultdict(float)
        self._last: dict[str, float] = {}

    def __call__(self, problem: str, stage: str, done: int, total: int) -> None:
        now = time.monotonic()
        if problem and done:
            self.seconds[stage.partition(",")[0]] += now - self._last[problem]
        self._last[problem] = now
