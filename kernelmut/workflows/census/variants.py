"""Run the pool's survivors on the variants: the backward pass, other layouts and other dtypes."""

from collections.abc import Collection, Sequence

import numpy as np
from numpy.typing import NDArray

from kernelmut.matrix.probe_traits import traits_of
from kernelmut.matrix.rows import Origin
from kernelmut.matrix.tables import ProblemMatrix
from kernelmut.matrix.witness import Exposure, MutantClass, ceiling, exposures, settled_by_build
from kernelmut.spec.probes.recipe import DTYPES
from kernelmut.workflows.census.builds import Builds
from kernelmut.workflows.census.cells import CellMeasurer
from kernelmut.workflows.census.sweeps import hunt, runnable, sweep


def exposed_by_pool(results: ProblemMatrix) -> NDArray[np.uint8]:
    """Each program's highest `Exposure` on the pool, in zero-filled memory."""
    pool = np.flatnonzero(results.in_pool).tolist()
    return np.asarray(exposures(results, probes=pool)[:, :, 0, 0].max(axis=1))


def exposed_so_far(results: ProblemMatrix) -> NDArray[np.uint8]:
    """Each program's highest `Exposure` on the pool and the fp32 variants. Search results are ignored."""
    own = [
        at
        for at, row in enumerate(results.probes)
        if row.origin in (Origin.POOL, Origin.VARIANT) and traits_of(row).dtype == "float32"
    ]
    return np.asarray(exposures(results, probes=own)[..., 0].max(axis=(1, 2)))


def meet_fp32_variants(measurer: CellMeasurer) -> None:
    """Run the survivors on the backward pass and on other layouts."""
    results, programs = measurer.results, [measurer.results.original, *runnable(measurer)]
    variants = _smallest_first(results, measurer.plan.variants("float32"))
    for exposure in (Exposure.GRADIENT, Exposure.LAYOUT, Exposure.HOSTILE_MEMORY) if variants else ():
        exposed = exposed_so_far(results)
        survivors = [at for at in programs if exposed[at] < exposure]
        hostile = int(exposure == Exposure.HOSTILE_MEMORY)
        probes = [at for at in variants if hostile or ceiling(results.probes[at]) == exposure]
        hunt(measurer, exposure.label, dict.fromkeys(probes, survivors), hostile=hostile)


def meet_half_types(measurer: CellMeasurer, for_all: Collection[str]) -> bool:
    """Run the half-precision variants, and return whether the problem has any."""
    plan, results, executor = measurer.plan, measurer.results, measurer.census.executor
    by_dtype = {dtype: probes for dtype in DTYPES if dtype != "float32" and (probes := plan.variants(dtype))}
    if not by_dtype:
        return False
    settled, exposed = settled_by_build(results), exposed_so_far(results)
    hopeless = {
        at for at, (verdict, _) in settled.items() if verdict in (MutantClass.UNVIABLE, MutantClass.DUPLICATE)
    }
    viable = [at for at in plan.selected if at not in hopeless]
    survivors = [at for at in viable if not exposed[at]]
    # A mutant is not known to be equivalent until it is built in half precision too, so these are built even
    # if this run did not select them.
    undecided = [
        at
        for at in settled
        if at not in hopeless and (results.mutants[at].key, results.pool_scope) in results.builds
    ]
    for builds in [
        Builds(
            plan,
            executor,
            [*undecided, *(viable if dtype in for_all else survivors)],
            [plan.scope_of(probes)],
            urgent=True,
        )
        for dtype, probes in by_dtype.items()
    ]:
        measurer.compile(builds)

    programs = [results.original, *runnable(measurer)]
    standing = [at for at in programs if at in survivors]
    for dtype, probes in by_dtype.items():
        if not executor.can_run(dtype):
            continue
        # Skip mutants that do not compile in this dtype. Triton would try to compile them for every probe.
        scope = results.probes[probes[0]].scope
        broken = {
            results.places[key]
            for (key, own), build in results.builds.items()
            if own == scope and build.error
        }
        broken -= {results.original}
        hunters = [at for at in standing if at not in broken]
        found = hunt(measurer, dtype, dict.fromkeys(_smallest_first(results, probes), hunters))
        standing = [at for at in standing if at not in found]
        if dtype in for_all:
            dense = [at for at in probes if not plan.probes[at].backward]
            by_pool = exposed_by_pool(results)
            sound = [at for at in programs if by_pool[at] != Exposure.CRASH and at not in broken]
            sweep(measurer, dtype, sound, dense)
    return True


def _smallest_first(results: ProblemMatrix, probes: Sequence[int]) -> list[int]:
    return sorted(probes, key=lambda at: results.probes[at].elements)
