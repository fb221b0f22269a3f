"""Run a user's kernel, and the mutants that no other probe exposes, on edge inputs."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from kernelmut.errors import BaselineError
from kernelmut.matrix.witness import Exposure, ceiling
from kernelmut.runtime.exits import WorkerLost
from kernelmut.runtime.probe_jobs import EdgeJob, MemoryTier
from kernelmut.runtime.retries import WorkersKilled, until_conclusive
from kernelmut.runtime.runtime import SETUP_SECONDS
from kernelmut.spec.probes.edges import EdgeTensors, edge_probes
from kernelmut.workflows.census.cells import CellMeasurer
from kernelmut.workflows.census.sweeps import hunt


def try_edges(measurer: CellMeasurer, programs: Sequence[int], exposed: NDArray[np.uint8]) -> dict[int, int]:
    """Run the original on every edge probe, and each program on those that could raise its exposure.

    Returns the probe that exposed each program. A probe that the original fails is invalid, and is reported
    as a suspected bug.
    """
    results = measurer.results
    probes = measurer.place(edge_probes(measurer.plan.target, _edge_tensors(measurer)))
    hunters = {}
    for probe in probes:
        enough = min(Exposure.CRASH, ceiling(results.probes[probe]))
        hunters[probe] = [results.original, *(at for at in programs if exposed[at] < enough)]
    found = hunt(measurer, "edge inputs", hunters)
    found.pop(results.original, None)
    return found


def _edge_tensors(measurer: CellMeasurer) -> EdgeTensors:
    plan, pool = measurer.plan, measurer.census.executor.pools[MemoryTier.SMALL]

    def attempt(fresh: bool) -> list[EdgeTensors]:
        with pool.lease(plan.subject.original, fresh=fresh) as worker:
            return list(worker.stream(EdgeJob(plan.subject, plan.target), SETUP_SECONDS))

    measurer.census.check_time()
    try:
        [found] = until_conclusive(attempt)
    except WorkerLost as loss:
        raise BaselineError(f"the reference ended its worker on an edge input: {loss}") from loss
    except WorkersKilled:
        # This leaves the search unfinished, for a later run to resume.
        measurer.probes_skipped += 1
        return EdgeTensors()
    return found
