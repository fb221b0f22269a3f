"""Whether workers grow as mutants pass through them."""

import itertools
import statistics
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor

from benchmarks.census.monitor import by_fifths, gpu_mib, resident_mib
from kernelmut.matrix.rows import Memory, Outcome
from kernelmut.matrix.witness import ended
from kernelmut.runtime.executor import Executor
from kernelmut.runtime.probe_jobs import MemoryTier, OracleJob
from kernelmut.workflows.census.plan import CensusPlan, subject_of

_PARTS = 5


def measure_worker_memory(plans: Sequence[CensusPlan], mutants: int) -> dict[str, list[int]]:
    """The census's programs go round again under new keys, so each is loaded anew, and meets one probe."""
    resident: list[float] = []
    on_gpu: list[int] = []
    with Executor("cuda") as executor:
        executor.connect()

        def run(task: OracleJob) -> None:
            list(executor.run(task))
            resident.append(max(map(resident_mib, executor.pools[MemoryTier.SMALL].pids)))

        tasks = list(_tasks(plans, mutants))
        with ThreadPoolExecutor(executor.pools[MemoryTier.SMALL].size) as threads:
            for part in range(_PARTS):
                list(threads.map(run, tasks[part * len(tasks) // _PARTS : (part + 1) * len(tasks) // _PARTS]))
                on_gpu.append(gpu_mib())
    return {
        "largest_worker_mib_by_fifth": by_fifths(resident, statistics.mean),
        "gpu_mib_by_fifth": on_gpu,
    }


def _tasks(plans: Sequence[CensusPlan], mutants: int) -> Iterator[OracleJob]:
    keys = itertools.count()
    for plan in itertools.cycle(plans):
        finished = ended(plan.results.cells[:, 0, 0, 0], Outcome.FINISHED)
        programs = [plan.program(at)._replace(key=next(keys)) for at in plan.selected if finished[at]]
        yield OracleJob(
            subject_of(plan.target, programs[0]), plan.probes[0], False, Memory.ZEROS, programs, None
        )
        mutants -= len(programs)
        if mutants <= 0:
            return
