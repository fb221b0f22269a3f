"""The search directed at each survivor, and the shrinking of each witness.

A mutant's search reads no cell but its own, so it ends alike in any shard. Searches only travel together.
"""

import functools
import itertools
from collections import defaultdict
from collections.abc import Mapping, Sequence

import numpy as np
from numpy.typing import NDArray

from kernelmut.census.building import start_build
from kernelmut.census.measuring import Measurer
from kernelmut.census.plan import Plan
from kernelmut.census.sweeps import hunt, runnable, shown_twice, sweep
from kernelmut.census.variants import exposed_so_far
from kernelmut.errors import BaselineError
from kernelmut.execution.messages import Scope
from kernelmut.matrix.margins import NOT_RUN
from kernelmut.matrix.rows import GateRow, Kind, Origin, Outcome, SearchRow
from kernelmut.mutation.rule import HARMLESS
from kernelmut.probe.aiming import SEARCH_VERSION, Aim, Site, aimed_probes
from kernelmut.probe.huge import huge_probe
from kernelmut.probe.pool import in_direction
from kernelmut.probe.recipe import Probe
from kernelmut.probe.shrinking import shrinking_steps
from kernelmut.witness import Class, Exposure, Witness, best_witnesses, ceiling, died, exposures, findings

_HUGE_CONTROLS = 1
"""How many harmless rewrites meet the huge probe. Each compiles anew for it."""


def search_survivors(measurer: Measurer) -> None:
    plan, results = measurer.plan, measurer.results
    due, exposed, skipped_before = _unsearched(measurer), exposed_so_far(results), measurer.probes_skipped
    found: dict[int, int] = {}
    for hostile, backward in itertools.product(
        (0, 1), (False, True) if plan.target.substrate.backward else (False,)
    ):
        enough = Exposure.HOSTILE_MEMORY if hostile else Exposure.GRADIENT if backward else Exposure.CRASH
        survivors = [at for at in due if exposed[at] < enough and at not in found]
        hunters = [at for at in survivors if backward or _changes_forward(plan, at)]
        found |= _aim(measurer, hunters, exposed, backward=backward, hostile=hostile)

    witnesses = _own_witnesses(measurer, due, found) if due else {}
    _shrink(measurer, witnesses)
    # Those that may yet need a huge tensor wait for the worker that has room for one.
    whole = measurer.probes_skipped == skipped_before
    _record(measurer, [at for at in due if at in witnesses or (whole and not _huge_for(plan, at))], found)
    for probe, waiting in awaiting_huge(measurer):
        for at in _with_controls(measurer, waiting):
            start_build(
                plan, measurer.census.executor, at, [Scope(0, [probe], False)], trace=False, urgent=True
            )
    if not plan.is_shard:
        _share(measurer)


def awaiting_huge(measurer: Measurer) -> list[tuple[Probe, list[int]]]:
    """Each huge probe, forward or backward, with the programs whose searches end on it. They need a GPU."""
    waiting: dict[str, tuple[Probe, list[int]]] = {}
    for at in _unsearched(measurer) if measurer.census.executor.on_gpu else []:
        if probe := _huge_for(measurer.plan, at):
            waiting.setdefault(probe.recipe, (probe, []))[1].append(at)
    return list(waiting.values())


def search_huge(measurer: Measurer) -> None:
    """For the large worker, after `search_survivors`."""
    for huge, waiting in awaiting_huge(measurer):
        [probe] = measurer.place([huge])
        found = hunt(measurer, "huge tensors", {probe: _with_controls(measurer, waiting)})
        # On a card that it does not fit, the search stays open for a larger one.
        if measurer.results.probes[probe].key in measurer.results.gates:
            _record(measurer, waiting, found)


def _unsearched(measurer: Measurer) -> list[int]:
    results = measurer.results
    return [at for at in runnable(measurer) if results.mutants[at].key not in results.searches]


def _huge_for(plan: Plan, index: int) -> Probe | None:
    edit = plan.edits[index]
    if edit is None or edit.family == HARMLESS or "int64" not in edit.before:
        return None
    return huge_probe(plan.target, backward=not _changes_forward(plan, index))


def _with_controls(measurer: Measurer, programs: Sequence[int]) -> list[int]:
    harmless = [at for at in runnable(measurer) if measurer.results.mutants[at].kind == Kind.HARMLESS]
    return [measurer.results.original, *harmless[:_HUGE_CONTROLS], *programs]


def _changes_forward(plan: Plan, index: int) -> bool:
    results = plan.results
    own, original = (
        results.builds[results.mutants[at].key, results.pool_scope] for at in (index, results.original)
    )
    return own.reached and not (own.code and own.code == original.code)


def _aim(
    measurer: Measurer, programs: Sequence[int], exposed: NDArray[np.uint8], *, backward: bool, hostile: int
) -> dict[int, int]:
    plan, results, on_gpu = measurer.plan, measurer.results, measurer.census.executor.on_gpu
    hunters: dict[tuple[int, int, str], tuple[Aim, list[int]]] = {}
    aims_at = functools.cache(functools.partial(aimed_probes, plan.target))
    for at in programs:
        mutant = results.mutants[at]
        # Harmless rewrites have no site to aim at, and meet what the others' searches find.
        site = Site(mutant.line or 0, mutant.race, mutant.family == "precision")
        for aim in aims_at(site if mutant.kind == Kind.FAULT else Site()):
            can_add = aim.probe.dtype == "float32" or not exposed[at]
            if can_add and (aim.tests_a_bound or not hostile) and (on_gpu or not aim.is_large):
                hunters.setdefault(aim[:3], (aim, [results.original]))[1].append(at)

    found: dict[int, int] = {}
    for done, (aim, own) in enumerate(hunters[key] for key in sorted(hunters)):
        if len(standing := [at for at in own if at not in found]) > 1:
            measurer.census.progress(results.row.id, "directed search", done, len(hunters))
            [probe] = measurer.place([in_direction(aim.probe, plan.target.substrate, backward=backward)])
            found |= _try(measurer, aim, probe, standing, hostile)
    found.pop(results.original, None)
    return found


def _try(measurer: Measurer, aim: Aim, probe: int, programs: Sequence[int], hostile: int) -> dict[int, int]:
    try:
        return hunt(measurer, "directed search", {probe: programs}, hostile=hostile)
    except BaselineError as error:
        # A launcher may fairly refuse sizes beyond the pool's. It may not crash.
        key = measurer.results.probes[probe].key
        is_refusal = f"({Outcome.RAISED})" in str(error) or f"({Outcome.NO_COMPILE})" in str(error)
        if not aim.is_large or key in measurer.results.gates or not is_refusal:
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


def _record(measurer: Measurer, programs: Sequence[int], found: Mapping[int, int]) -> None:
    results = measurer.results
    measurer.record(
        SearchRow(
            results.mutants[at].key, SEARCH_VERSION, results.probes[found[at]].key if at in found else None
        )
        for at in programs
    )


def _share(measurer: Measurer) -> None:
    """What one search found is tried on the problem's other programs.

    All of them meet a probe that a suite could take, and only survivors meet any other.
    """
    results = measurer.results
    if found := [at for at in results.found_probes if not measurer.plan.probes[at].sampled_rows]:
        verdicts, viable = findings(results), runnable(measurer)
        programs = [at for at in viable if verdicts[at].verdict not in (Class.ALWAYS_FAILS, Class.UNVIABLE)]
        for_suites = [at for at in found if ceiling(results.probes[at]) == Exposure.VALUES]
        _compile_again(measurer, programs, for_suites)
        sweep(measurer, "found probes", programs, for_suites)
        exposed = exposed_so_far(results)
        others = [at for at in found if at not in for_suites]
        sweep(measurer, "found probes", [at for at in programs if not exposed[at]], others)


def _compile_again(measurer: Measurer, programs: Sequence[int], probes: list[int]) -> None:
    """After a merge the cache lacks the other shards' binaries, which the lane would make one by one."""
    plan, executor = measurer.plan, measurer.census.executor
    lacking = (measurer.results.cells["outcome"][:, probes, 0, 0] == NOT_RUN) & measurer.results.valid[probes]
    scopes = [Scope(0, [plan.probes[at] for at in probes], False)]
    due = [at for at in programs if executor.on_gpu and lacking[at].any()]
    for build in [start_build(plan, executor, at, scopes, trace=False, urgent=True) for at in due]:
        build.result()
