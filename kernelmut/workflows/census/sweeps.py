"""Ways to run programs over probes. Each asks only for the cells that the matrix lacks."""

from collections import defaultdict
from collections.abc import Mapping, Sequence

import numpy as np
from numpy.typing import NDArray

from kernelmut.matrix.margins import NOT_RUN
from kernelmut.matrix.rows import Outcome
from kernelmut.matrix.witness import (
    MOST_CUDA_CRASHES,
    MOST_HANGS,
    Exposure,
    MutantClass,
    ceiling,
    cuda_programs,
    ended,
    exposures,
    findings,
    ranked_witnesses,
    settled_by_build,
)
from kernelmut.mutation.catalogue import fault_rules
from kernelmut.workflows.census.cells import CellMeasurer

_MOST_REPLAYS = 5


def runnable(measurer: CellMeasurer) -> list[int]:
    """The selected mutants that need a run, less those whose faults need a GPU if there is none.

    A mutant needs no run if compiling it has already decided its class.
    """
    plan = measurer.plan
    settled = settled_by_build(plan.results)
    on_gpu = measurer.census.executor.on_gpu
    beyond_device = set() if on_gpu else {rule.id for rule in fault_rules() if rule.needs_gpu}
    return [
        index
        for index in plan.selected
        if (edit := plan.edits[index]) and index not in settled and edit.rule not in beyond_device
    ]


def worth_running(measurer: CellMeasurer) -> list[int]:
    """The runnable mutants, less those that the pool has shown to fail on every probe."""
    found = findings(measurer.results)
    return [
        at
        for at in runnable(measurer)
        if found[at].verdict not in (MutantClass.ALWAYS_FAILS, MutantClass.UNVIABLE)
    ]


def sweep(
    measurer: CellMeasurer, stage: str, programs: Sequence[int], probes: Sequence[int], *, hostile: int = 0
) -> None:
    """Run every one of these programs on every one of these probes."""
    results = measurer.results
    chosen = np.isin(np.arange(len(results.probes)), probes)
    wanted = np.isin(np.arange(len(results.mutants)), programs)
    outcomes, counted = results.cells["outcome"][:, :, hostile, 0], results.in_pool | chosen

    def due() -> NDArray[np.bool_]:
        return np.asarray(wanted[:, None] & chosen & (outcomes == NOT_RUN))

    so_far = results.cells[..., 0][:, counted]
    safe_so_far = wanted & ~ended(so_far, Outcome.CRASHED, Outcome.HUNG).any(axis=(1, 2))

    def run_together(probe: int) -> None:
        together = np.flatnonzero(safe_so_far & (outcomes[:, probe] == NOT_RUN))
        measurer.by_oracle(probe, together.tolist(), hostile=hostile)
        safe_so_far[ended(results.cells[:, probe, hostile, 0], Outcome.CRASHED, Outcome.HUNG)] = False

    def run_alone(cell: list[int]) -> None:
        program, probe = cell
        so_far = results.cells[program, counted, :, 0]
        # Stop after a few hangs. On hostile memory, where no suite needs every cell, stop after a few
        # crashes.
        crashes = ended(so_far[:, 1], Outcome.CRASHED).sum()
        if ended(so_far, Outcome.HUNG).sum() < MOST_HANGS and not (hostile and crashes >= MOST_HANGS):
            measurer.by_oracle(probe, [program], hostile=hostile)

    def run_until_crashes(program: int) -> None:
        """Run a CUDA mutant on the shapes that are least likely to crash it, until a few have."""
        forms = np.array([probe.form for probe in measurer.plan.probes])
        left = np.flatnonzero(due()[program] & results.valid).tolist()
        while left:
            crashed = ended(results.cells[program, :, hostile, 0], Outcome.CRASHED) & counted
            if crashed.sum() >= MOST_CUDA_CRASHES:
                return
            risks = dict.fromkeys(forms[outcomes[program] != NOT_RUN], -1) | dict.fromkeys(forms[crashed], 1)
            left.sort(key=lambda probe: risks.get(forms[probe], 0))
            run_alone([program, left.pop(0)])

    # A lost worker loses its loaded binaries, so programs that have crashed or hung run last, and alone.
    measurer.for_each(stage, np.flatnonzero(due().any(axis=0)).tolist(), run_together)
    alone, is_cuda = due() & results.valid, cuda_programs(results)
    measurer.for_each(stage, np.argwhere(alone & ~is_cuda[:, None]).tolist(), run_alone)
    measurer.for_each(stage, np.flatnonzero(alone.any(axis=1) & is_cuda).tolist(), run_until_crashes)


def shown_twice(
    measurer: CellMeasurer, probe: int, programs: Sequence[int], least: Exposure, *, hostile: int = 0
) -> list[int]:
    """The programs whose exposure on one probe is at least `least`, both in a first run and in a replay."""
    results, showing = measurer.results, list(programs)
    for repetition in (0, 1):
        outcomes = results.cells["outcome"][:, probe, hostile, repetition]
        due = [at for at in showing if outcomes[at] == NOT_RUN]
        measurer.by_oracle(probe, due, hostile=hostile, repetition=repetition)
        exposed = exposures(results, probes=[probe])[:, 0, hostile, repetition]
        if not (showing := [at for at in showing if exposed[at] >= least]):
            break
    return showing


def hunt(
    measurer: CellMeasurer, stage: str, hunters: Mapping[int, Sequence[int]], *, hostile: int = 0
) -> dict[int, int]:
    """Run each probe in turn on the programs listed for it, dropping a program once a probe exposes it.

    Returns the probe that exposed each such program.
    """
    results = measurer.results
    found: dict[int, int] = {}
    most = Exposure.HOSTILE_MEMORY if hostile else Exposure.CRASH
    for done, (probe, programs) in enumerate(hunters.items()):
        if standing := [at for at in programs if at not in found]:
            measurer.census.progress(results.row.id, stage, done, len(hunters))
            least = min(most, ceiling(results.probes[probe]))
            found |= dict.fromkeys(shown_twice(measurer, probe, standing, least, hostile=hostile), probe)
    return found


def replay_witnesses(measurer: CellMeasurer, programs: Sequence[int]) -> None:
    """Run each program's best witness again, and the next best if it does not show a second time."""
    results = measurer.results
    for _ in range(_MOST_REPLAYS):
        exposed = exposures(results)
        replayed = results.cells["outcome"][..., 1] != NOT_RUN
        confirmed = np.minimum(exposed[..., 0], exposed[..., 1])
        failures = (replayed & (confirmed < exposed[..., 0])).sum(axis=(1, 2))
        unreplayed = np.where(replayed, 0, exposed[..., 0])
        improvable = (unreplayed.max(axis=(1, 2)) > confirmed.max(axis=(1, 2))) & (failures < _MOST_REPLAYS)
        if not improvable[list(programs)].any():
            return
        due: dict[tuple[int, int], list[int]] = defaultdict(list)
        for index in filter(improvable.__getitem__, programs):
            untried = ranked_witnesses(results, index, unreplayed[index])
            best = untried[0]
            if failures[index]:
                # A witness that did not repeat suggests colliding stores, which show most reliably on a large
                # probe.
                alike = (witness for witness in untried if witness.exposure == best.exposure)
                best = max(alike, key=lambda witness: results.probes[witness.probe].elements)
            due[best.probe, best.hostile].append(index)
        measurer.for_each(
            "replay",
            due.items(),
            lambda step: measurer.by_oracle(step[0][0], step[1], hostile=step[0][1], repetition=1),
        )
