"""Run programs on protocols' cases. Protocols with the same first case are grouped, and share their runs."""

from collections import defaultdict
from collections.abc import Sequence

import numpy as np

from kernelmut.matrix.verdicts import case_probes
from kernelmut.runtime.probe_jobs import MemoryTier
from kernelmut.runtime.readings import MOST_COMPARISONS
from kernelmut.spec.protocols.cases import ProtocolCase
from kernelmut.spec.protocols.comparison import EXACT
from kernelmut.spec.protocols.protocol import Procedure
from kernelmut.workflows.census.cells import CellMeasurer
from kernelmut.workflows.census.plan import CensusPlan
from kernelmut.workflows.census.protocol_progress import ProtocolProgress, judgements


def groups_by_tier(
    plan: CensusPlan, procedures: Sequence[Procedure]
) -> dict[MemoryTier, list[list[Procedure]]]:
    """Group the procedures that share runs, and list the groups by the memory tier of their largest case."""
    groups = defaultdict(list)
    for procedure in procedures:
        groups[procedure.cases[0].name, procedure.relative_to, procedure.function].append(procedure)
    by_tier = defaultdict(list)
    for group in groups.values():
        if tiers := [plan.tier_of(row) for each in group for row in case_probes(plan.results, each) if row]:
            by_tier[max(tiers)].append(group)
    return dict(sorted(by_tier.items()))


def run_cases(measurer: CellMeasurer, group: Sequence[Procedure], programs: Sequence[int]) -> None:
    """Run programs through the cases of some protocols, until each protocol has a verdict on each."""
    progresses = [ProtocolProgress(measurer.results, each, programs) for each in judgements(group)]
    for position in range(max(len(each.cases) for each in group)):
        sharing = defaultdict(list)
        for protocol_progress in progresses:
            for case in protocol_progress.procedure.cases[position : position + 1]:
                sharing[case.name].append((protocol_progress, case))
        for meetings in sharing.values():
            _run_case(measurer, meetings, position)
            for protocol_progress, case in meetings:
                protocol_progress.advance(case)


def _run_case(
    measurer: CellMeasurer, meetings: Sequence[tuple[ProtocolProgress, ProtocolCase]], position: int
) -> None:
    first, case = meetings[0]
    probe = measurer.results.protocol_cases.get(case.name)
    if probe is None or not measurer.census.executor.can_run(case.dtype):
        return
    due = np.flatnonzero(
        np.any([protocol_progress.unanswered(case) for protocol_progress, _ in meetings], axis=0)
    ).tolist()
    procedures = [protocol_progress.procedure for protocol_progress, _ in meetings]
    references = list(dict.fromkeys(kind for each in procedures for kind in each.reference.at_each_tf32))
    comparisons = sorted({each.comparison(case) for each in procedures})

    # Where it is cheap, the original is also compared with the exact answer. `calibrate` needs that margin to
    # fit a tolerance.
    original, is_model = measurer.results.original, bool(measurer.results.row.lowering)
    is_cheap = measurer.plan.tier_of(measurer.results.probes[probe]) == MemoryTier.SMALL and not is_model
    meets_exact = is_cheap and original in due and EXACT not in references and not first.procedure.function

    def measure(programs: Sequence[int]) -> None:
        if first.procedure.function:
            measurer.by_function(probe, programs, first.procedure.function)
            return
        own = [EXACT, *references] if meets_exact and original in programs else references
        for start in range(0, len(comparisons), MOST_COMPARISONS):
            some = comparisons[start : start + MOST_COMPARISONS]
            measurer.by_protocols(probe, programs, own, some, in_schema=case.in_schema)

    # Each worker generates the case's inputs itself, so the programs can be split among workers.
    alone, rest = ([original], [at for at in due if at != original]) if meets_exact else ([], due)
    shares = filter(None, (alone, *(rest[start :: measurer.workers] for start in range(measurer.workers))))
    measurer.for_each(f"{measurer.tier.name.lower()} cases, number {position + 1}", shares, measure)
