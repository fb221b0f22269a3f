"""The floor: the device time of a census's kernels, fills, damage checks and comparisons, by the profiler.

Cells run here one at a time, since workers that share the GPU would stretch each other's kernels. Every
program runs on the protocol's first draw, and counts once for each draw that it met in the census. Of the
pool, a seeded tenth of the programs run, and stand for the rest. Crashes and hangs count as no time.
"""

import random
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence

import numpy as np
import torch
from torch.profiler import ProfilerActivity, profile

from kernelmut.matrix.margins import NOT_RUN
from kernelmut.matrix.rows import Memory, Outcome, ProgramKind
from kernelmut.matrix.verdicts import case_margins
from kernelmut.matrix.witness import ended
from kernelmut.runtime.probe_jobs import MemoryTier, OracleJob, ProbeRefusal, ProtocolJob
from kernelmut.spec.allowance import Allowance
from kernelmut.spec.protocols.protocol import Protocol
from kernelmut.worker.probe_runner import JobRunner
from kernelmut.workflows.census.plan import CensusPlan

_POOL_SHARE = 0.1


def measure_floor(plans: Sequence[CensusPlan], protocol: Protocol) -> dict[str, float]:
    runner = JobRunner(torch.device("cuda"))
    pool = sum(_pool_seconds(runner, plan) for plan in plans)
    full_size = sum(_full_size_seconds(runner, plan, protocol) for plan in plans)
    return {"seconds": round(pool + full_size, 1), "pool": round(pool, 1), "full_size": round(full_size, 1)}


def _pool_seconds(runner: JobRunner, plan: CensusPlan) -> float:
    results = plan.results
    cells = results.cells[:, results.in_pool]
    counts = (cells["outcome"] != NOT_RUN).sum(axis=(1, 2, 3))
    fatal = ended(cells, Outcome.CRASHED, Outcome.HUNG).any(axis=(1, 2, 3))
    ran = [int(index) for index in np.flatnonzero((counts > 0) & ~fatal)]
    programs = [
        plan.program(at) for at in random.Random(0).sample(ran, max(1, round(_POOL_SHARE * len(ran))))
    ]
    gates = {
        int(at): results.gates[results.probes[at].key]
        for at in np.flatnonzero(results.valid & results.in_pool)
    }

    def task(probe: int, *, empty: bool) -> OracleJob:
        allowance = Allowance(gates[probe].rtol or 0, gates[probe].atol or 0)
        return OracleJob(
            plan.subject,
            plan.probes[probe],
            False,
            Memory.ZEROS,
            [] if empty else programs,
            allowance,
            batched=True,
        )

    def whole_pool(*, empty: bool) -> Iterator[object]:
        return (answer for probe in gates for answer in runner.run(task(probe, empty=empty)))

    # The first pass computes the exact answers. The second times the placing of probes, which is taken off.
    list(whole_pool(empty=True))
    placing = _device_seconds(whole_pool(empty=True))
    seconds = _device_seconds(whole_pool(empty=False)) - placing
    return seconds / (len(gates) * len(programs)) * int(counts[ran].sum())


def _full_size_seconds(runner: JobRunner, plan: CensusPlan, protocol: Protocol) -> float:
    results = plan.results
    procedure = protocol.procedure(plan.target.substrate.name)
    margins = case_margins(results, procedure)
    finished = ended(margins, Outcome.FINISHED)
    by_draws = defaultdict(list)
    for index in np.flatnonzero(
        finished.any(axis=1) & (finished | (margins["outcome"] == NOT_RUN)).all(axis=1)
    ):
        by_draws[int(finished[index].sum())].append(plan.program(int(index)))
    case = procedure.cases[0]
    task = ProtocolJob(
        plan.subject,
        plan.probes[results.protocol_cases[case.name]],
        True,
        Memory.ZEROS,
        [program for group in by_draws.values() for program in group],
        procedure.reference.at_each_tf32,
        [procedure.comparison(case)],
        {row.key for row in results.mutants if row.kind != ProgramKind.FAULT},
        tier=MemoryTier.LARGE,
    )
    answers = runner.run(task)
    if isinstance(ready := next(answers), ProbeRefusal):
        raise RuntimeError(ready.reason)
    return sum(draws * _device_seconds(next(answers) for _ in group) for draws, group in by_draws.items())


def _device_seconds(work: Iterable[object]) -> float:
    torch.cuda.synchronize()
    with profile(activities=[ProfilerActivity.CUDA]) as profiler:
        list(work)
    assert profiler.profiler
    events = profiler.profiler.kineto_results.events()
    return float(sum(e.duration_ns() for e in events if e.device_type().name == "CUDA") / 1e9)
