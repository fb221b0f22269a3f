"""The stages of one problem's census. Each looks at the cells so far and asks only for those it lacks."""

from collections import defaultdict
from collections.abc import Collection, Sequence

import numpy as np

from kernelmut.errors import BaselineError
from kernelmut.matrix.margins import NOT_RUN
from kernelmut.matrix.rescoring import FAILS, PASSES
from kernelmut.matrix.rows import Origin, ProgramKind
from kernelmut.matrix.tables import ProblemMatrix
from kernelmut.matrix.verdicts import procedure_verdicts
from kernelmut.matrix.witness import Exposure, findings, original_bugs
from kernelmut.spec.protocols.cases import ProtocolCase
from kernelmut.spec.protocols.protocol import Procedure
from kernelmut.workflows.census.builds import Builds
from kernelmut.workflows.census.call_builds import CallBuilds
from kernelmut.workflows.census.cases import run_cases
from kernelmut.workflows.census.cells import CellMeasurer
from kernelmut.workflows.census.search import search_survivors
from kernelmut.workflows.census.sweeps import replay_witnesses, runnable, sweep, worth_running
from kernelmut.workflows.census.variants import exposed_by_pool, meet_fp32_variants, meet_half_types


def compile_programs(measurer: CellMeasurer, builds: Builds | CallBuilds) -> None:
    """Store every program's build. Raises `BaselineError` if the original does not compile."""
    results = measurer.results
    measurer.compile(builds)
    original = results.mutants[results.original].key
    if error := results.builds[original, results.pool_scope].error:
        raise BaselineError(f"the unmutated code does not compile: {error}")


def search_pool(
    measurer: CellMeasurer, builds: Builds | CallBuilds, half_types: Collection[str] = ()
) -> None:
    """Run the programs on the pool and its variants, and search for the survivors' witnesses.

    Raises `BaselineError`, before any mutant runs, if the original is at fault. Every mutant runs the
    variants in `half_types`, and only survivors run the others.
    """
    results = measurer.results
    compile_programs(measurer, builds)
    pool = np.flatnonzero(results.in_pool).tolist()
    with_suites = pool + [at for at, row in enumerate(results.probes) if row.origin == Origin.SUITE]
    sweep(measurer, "baseline", [results.original], with_suites)
    sweep(measurer, "baseline", [results.original], pool, hostile=1)
    if measurer.probes_skipped and not results.valid.any():
        raise BaselineError("it does not fit this device: even its small probes ran out of memory")
    require_sound_original(results)

    def meet_pool() -> None:
        # The original is included in case a full device made it skip a probe in the baseline.
        programs = [results.original, *runnable(measurer)]
        sweep(measurer, "pool", programs, with_suites)
        exposed = exposed_by_pool(results)
        survivors = [at for at in programs if exposed[at] < Exposure.CRASH]
        sweep(measurer, "hostile memory", survivors, pool, hostile=1)

    meet_pool()
    meet_fp32_variants(measurer)
    if meet_half_types(measurer, half_types):
        # Mutants whose binaries differ from the original's only in half precision have not yet run in fp32.
        meet_pool()
        meet_fp32_variants(measurer)
    search_survivors(measurer)
    replay_witnesses(measurer, runnable(measurer))
    require_sound_original(results)


def meet_protocols(measurer: CellMeasurer, groups: Sequence[Sequence[Procedure]]) -> None:
    """Run the protocols' cases, and try as a witness any case that rejects a survivor.

    Call `search_pool` first.
    """
    results, programs = measurer.results, worth_running(measurer)
    for group in groups:
        run_cases(measurer, group, [results.original, *programs])
    _try_proposed_probes(measurer, [procedure for group in groups for procedure in group], programs)
    replay_witnesses(measurer, programs)


def require_sound_original(results: ProblemMatrix) -> None:
    """Raise if the original is wrong on a probe, or no probe is valid."""
    if bugs := original_bugs(results):
        others = f" (and {len(bugs) - 1} more probes)" if len(bugs) > 1 else ""
        raise BaselineError(f"the unmutated code has a bug, on {bugs[0]}{others}")
    if not results.valid.any():
        raise BaselineError("no probe is valid, so the problem cannot be judged")


def _try_proposed_probes(
    measurer: CellMeasurer, procedures: Sequence[Procedure], programs: Sequence[int]
) -> None:
    """Try as a witness each case on which a protocol rejects a mutant, by judging it against fp64.

    Mutants already shown to crash, or to give wrong forward values on dense fp32 tensors, are skipped.
    """
    results = measurer.results
    found = findings(results)
    candidates = [
        index
        for index in programs
        if results.mutants[index].kind == ProgramKind.FAULT and found[index].exposure < Exposure.CRASH
    ]

    def could_witness(case: ProtocolCase) -> bool:
        probe = results.protocol_cases.get(case.name)
        options = measurer.plan.target.options
        return probe is not None and case.in_schema and measurer.plan.probes[probe].options == options

    proposed: dict[int, set[int]] = defaultdict(set)
    for procedure in (each for own in procedures if not own.function for each in (own, own.without_tf32())):
        if cases := list(filter(could_witness, procedure.cases)):
            verdicts = procedure_verdicts(results, procedure, cases)
            proposes = (verdicts == FAILS) & (verdicts[results.original] == PASSES)
            for index in candidates:
                if proposes[index].any():
                    proposed[results.protocol_cases[cases[proposes[index].argmax()].name]].add(index)

    def try_probe(probe: int) -> None:
        untried = results.cells["outcome"][:, probe, 0, 0] == NOT_RUN
        measurer.by_oracle(probe, [index for index in proposed[probe] if untried[index]])

    measurer.for_each("proposed probes", sorted(proposed), try_probe)
