"""The search directed at each survivor, and the shrinking of each witness.

A mutant's search reads no cell but its own, so it ends alike in any shard. Searches only travel together.
"""

from collections import defaultdict
from collections.abc import Mapping, Sequence

import numpy as np

from kernelmut.census.building import start_build
from kernelmut.census.measuring import Measurer
from kernelmut.census.plan import Plan
from kernelmut.census.sweeps import hunt, runnable, shown_twice, sweep
from kernelmut.census.variants import exposed_so_far
from kernelmut.errors import BaselineError
from kernelmut.execution.messages import Scope
from kernelmut.matrix.rows import GateRow, Kind, Origin, Outcome, SearchRow
from kernelmut.mutation.rule import HARMLESS
from kernelmut.probe.aiming import SEARCH_VERSION, Aim, aimed_probes, huge_probe
from kernelmut.probe.pool import in_direction
from kernelmut.probe.shrinking import shrinking_steps
from kernelmut.witness import Class, Exposure, Witness, best_witnesses, died, exposures, findings

_HUGE_CONTROLS = 1
"""How many harmless rewrites meet the huge probe. Each compiles anew for it."""


def search_survivors(measurer: Measurer) -> None:
    plan, results = measurer.plan, measurer.results
    due = [at for at in runnable(measurer) if results.mutants[at].key not in results.searches]
    exposed = exposed_so_far(results)
    found: dict[int, int] = {}
    skipped_before = measurer.probes_skipped
    passes = [
        (False, Exposure.CRASH),
        *([(True, Exposure.GRADIENT)] if plan.target.substrate.backward else []),
    ]
    for backward, enough in passes:
        survivors = [at for at in due if exposed[at] < enough and at not in found]
        found |= _aim(
            measurer, [at for at in survivors if backward or _changes_forward(plan, at)], backward, 0
        )
    for backward, _ in passes:
        survivors = [at for at in due if exposed[at] < Exposure.HOSTILE_MEMORY and at not in found]
        found |= _aim(
            measurer, [at for at in survivors if backward or _changes_forward(plan, at)], backward, 1
        )

    witnesses = _own_witnesses(measurer, due, found) if due else {}
    _shrink(measurer, witnesses)
    # Those that may yet need a huge tensor wait for the worker that has room for one.
    whole = measurer.probes_skipped == skipped_before
    finished = [at for at in due if at in witnesses or (whole and not _needs_huge(plan, at))]
    _record(measurer, finished, found)
    if (
        measurer.census.executor.on_gpu
        and (waiting := awaiting_huge(measurer))
        and (probe := huge_probe(plan.target))
    ):
        for at in _with_controls(measurer, waiting):
            start_build(
                plan, measurer.census.executor, at, [Scope(0, [probe], False)], trace=False, urgent=True
            )
    if not plan.is_shard:
        _share(measurer)


def awaiting_huge(measurer: Measurer) -> list[int]:
    results = measurer.results
    unfinished = (at for at in runnable(measurer) if results.mutants[at].key not in results.searches)
    return [at for at in unfinished if _needs_huge(measurer.plan, at)]


def search_huge(measurer: Measurer) -> None:
    """For the large worker, after `search_survivors`."""
    waiting, huge = awaiting_huge(measurer), huge_probe(measurer.plan.target)
    if waiting and huge:
        [probe] = measurer.place([huge])
        found = hunt(measurer, "huge tensors", {probe: _with_controls(measurer, waiting)})
        # On a card that it does not fit, the search stays open for a larger one.
        if measurer.results.probes[probe].key in measurer.results.gates:
            _record(measurer, waiting, found)


def _needs_huge(plan: Plan, index: int) -> bool:
    edit = plan.edits[index]
    at_int64 = edit is not None and edit.family != HARMLESS and "int64" in edit.before
    return at_int64 and _changes_forward(plan, index) and huge_probe(plan.target) is not None


def _with_controls(measurer: Measurer, programs: Sequence[int]) -> list[int]:
    harmless = [at for at in runnable(measurer) if measurer.results.mutants[at].kind == Kind.HARMLESS]
    return [measurer.results.original, *harmless[:_HUGE_CONTROLS], *programs]


def _changes_forward(plan: Plan, index: int) -> bool:
    results = plan.results
    own, original = (
        results.builds[results.mutants[at].key, results.pool_scope] for at in (index, results.original)
    )
    return own.reached and not (own.code and own.code == original.code)


def _aim(measurer: Measurer, programs: Sequence[int], backward: bool, hostile: int) -> dict[int, int]:
    plan, results = measurer.plan, measurer.results
    hunters: dict[tuple[int, int, str], tuple[Aim, list[int]]] = {}
    by_site: dict[tuple[int, bool], list[Aim]] = {}
    for at in programs:
        mutant = results.mutants[at]
        # Harmless rewrites have no site to aim at, and meet what the others' searches find.
        line = (mutant.line or 0) if mutant.kind == Kind.FAULT else 0
        site = line, mutant.race and measurer.census.executor.on_gpu
        if site not in by_site:
            by_site[site] = aimed_probes(plan.target, site[0], race=site[1])
        for aim in by_site[site]:
            if aim.at_sizes or not hostile:
                hunters.setdefault(aim[:3], (aim, [results.original]))[1].append(at)

    found: dict[int, int] = {}
    for done, (aim, own) in enumerate(hunters[key] for key in sorted(hunters)):
        if len(standing := [at for at in own if at not in found]) > 1:
            measurer.census.progress(results.row.id, "directed search", done, len(hunters))
            [probe] = measurer.place([in_direction(aim.probe, plan.target.substrate, backward=backward)])
            found |= _try(measurer, probe, standing, hostile)
    found.pop(results.original, None)
    return found


def _try(measurer: Measurer, probe: int, programs: Sequence[int], hostile: int) -> dict[int, int]:
    try:
        return hunt(measurer, "directed search", {probe: programs}, hostile=hostile)
    except BaselineError as error:
        # A race's sizes go beyond the pool's, and a launcher may fairly refuse them. It may not crash.
        key = measurer.results.probes[probe].key
        is_refusal = f"({Outcome.RAISED})" in str(error) or f"({Outcome.NO_COMPILE})" in str(error)
        if measurer.plan.probes[probe].repeats == 1 or key in measurer.results.gates or not is_refusal:
            raise
        measurer.record([GateRow(key, "the original refuses it")])
        return {}


def _own_witnesses(
    measurer: Measurer, programs: Sequence[int], found: Mapping[int, int]
) -> dict[int, Witness]:
    """The best that each program has from the pool, the variants and its own search."""
    results = measurer.results
    fixed = np.array([row.origin in (Origin.POOL, Origin.VARIANT) for row in results.probes])
    own = fixed | (np.arange(len(fixed)) == np.array([found.get(at, -1) for at in programs])[:, None])
    exposed = exposures(results, programs=programs)[..., 0] * own[:, :, None]
    best = best_witnesses(results, [results.mutants[at] for at in programs], exposed)
    return {at: witness for at, witness in zip(programs, best, strict=True) if witness.exposure}


def _shrink(measurer: Measurer, witnesses: Mapping[int, Witness]) -> None:
    """The simpler cells are all that it leaves: of a mutant's witnesses, the smallest is the one shown."""
    plan, results = measurer.plan, measurer.results
    # Each try would cost a worker, or lose the contention that a race needs.
    current = {
        at: witness
        for at, witness in witnesses.items()
        if not died(results.cells[at, witness.probe, witness.hostile, :1]).any()
        and not results.mutants[at].race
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


def _record(measurer: Measurer, programs: Sequence[int], found: Mapping[int, int]) -> None:
    results = measurer.results
    measurer.record(
        SearchRow(
            results.mutants[at].key, SEARCH_VERSION, results.probes[found[at]].key if at in found else None
        )
        for at in programs
    )


def _share(measurer: Measurer) -> None:
    """What one search found is tried on all the problem's other programs, so that a suite may take it."""
    results = measurer.results
    if found := [at for at in results.found_probes if not measurer.plan.probes[at].sampled_rows]:
        verdicts = [finding.verdict for finding in findings(results)]
        programs = [
            at for at in runnable(measurer) if verdicts[at] not in (Class.ALWAYS_FAILS, Class.UNVIABLE)
        ]
        sweep(measurer, "found probes", programs, found)
