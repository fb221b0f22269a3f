"""Try simpler forms of each witness, and keep those on which its fault still shows."""

from collections import defaultdict
from collections.abc import Mapping

from kernelmut.matrix.witness import Witness, died
from kernelmut.spec.probes.shrinking import shrinking_steps
from kernelmut.workflows.census.cells import CellMeasurer
from kernelmut.workflows.census.sweeps import shown_twice


def shrink(measurer: CellMeasurer, witnesses: Mapping[int, Witness]) -> None:
    """Run simpler forms of these witnesses.

    Storing their cells is enough, because reports show a mutant's smallest witness.
    """
    plan, results = measurer.plan, measurer.results
    # Crashes and hangs are not shrunk, as each try would cost a worker. Nor are races, which need contention.
    current = {
        at: witness
        for at, witness in witnesses.items()
        if not died(results.cells[at, witness.probe, witness.hostile, :1]).any()
        and not (results.mutants[at].race or plan.probes[witness.probe].repeats > 1)
    }
    steps = list(shrinking_steps(plan.target))
    for done, step in enumerate(steps if current else []):
        measurer.census.progress(results.row.id, "shrink", done, len(steps))
        sharing = defaultdict(list)
        for at, witness in current.items():
            sharing[witness].append(at)
        simpler = {
            witness: probe for witness in sorted(sharing) if (probe := step(plan.probes[witness.probe]))
        }
        trials: dict[Witness, list[int]] = defaultdict(list)
        for witness, place in zip(simpler, measurer.place(list(simpler.values())), strict=True):
            trials[witness._replace(probe=place)] += sharing[witness]
        for trial, programs in trials.items():
            tried = [results.original, *programs]
            showing = shown_twice(measurer, trial.probe, tried, trial.exposure, hostile=trial.hostile)
            current |= dict.fromkeys(showing, trial)
