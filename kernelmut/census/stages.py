"""The stages of one problem's census. Each looks at the cells so far and asks only for those it lacks."""

from collections import defaultdict
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from kernelmut.census.building import Builds
from kernelmut.census.measuring import Measurer
from kernelmut.errors import BaselineError
from kernelmut.matrix.rows import Kind, Origin, Outcome
from kernelmut.matrix.tables import NOT_RUN
from kernelmut.mutation.catalogue import fault_rules
from kernelmut.protocols.protocol import Protocol, built_in_protocols
from kernelmut.protocols.verdicts import case_margins, case_probes, protocol_verdicts, rejects
from kernelmut.witness import (
    MOST_HANGS,
    Class,
    Exposure,
    ended,
    exposures,
    findings,
    original_bugs,
    ranked_witnesses,
    settled_by_build,
)

_MOST_REPLAYS = 5


def search_pool(measurer: Measurer, builds: Builds) -> None:
    """The small probes. Raises `BaselineError`, before any mutant runs, if the unmutated code is at fault."""
    results = measurer.results
    measurer.census.progress(results.row.id, "compile", 0, len(builds))
    for done, rows in enumerate(builds, start=1):
        measurer.record(rows)
        measurer.census.progress(results.row.id, "compile", done, len(builds))
        measurer.census.check_time()
    original = results.mutants[results.original].key
    if error := results.builds[original, results.pool_scope].error:
        raise BaselineError(f"the unmutated code does not compile: {error}")

    _run_pool(measurer, "baseline", [results.original], hostile=0)
    _run_pool(measurer, "baseline", [results.original], hostile=1)
    _require_sound_original(measurer)

    programs = _runnable(measurer)
    _run_pool(measurer, "pool", programs, hostile=0)
    exposed = exposures(results)[:, results.in_pool, 0, 0].max(axis=1)
    _run_pool(measurer, "hostile memory", [at for at in programs if exposed[at] < Exposure.CRASH], hostile=1)
    _replay(measurer, programs)


def run_at_full_size(measurer: Measurer, protocols: Sequence[Protocol]) -> None:
    """The protocols' cases, and those of them that propose a witness. The pool must have been searched."""
    results = measurer.results
    verdicts = [finding.verdict for finding in findings(results)]
    programs = [at for at in _runnable(measurer) if verdicts[at] not in (Class.ALWAYS_FAILS, Class.UNVIABLE)]
    sharing_cases = defaultdict(list)
    for protocol in protocols:
        sharing_cases[*protocol.case_names, protocol.comparison.relative_to].append(protocol)
    for group in sharing_cases.values():
        _run_protocols(measurer, group, [results.original, *programs])
    _try_proposed_probes(measurer, protocols, programs)
    _replay(measurer, programs)
    _require_sound_original(measurer)


def _require_sound_original(measurer: Measurer) -> None:
    results = measurer.results
    if bugs := original_bugs(results):
        others = f" (and {len(bugs) - 1} more probes)" if len(bugs) > 1 else ""
        raise BaselineError(f"the unmutated code has a bug, on {bugs[0]}{others}")
    if not results.valid.any():
        raise BaselineError("no probe is valid, so the problem cannot be judged")


def _runnable(measurer: Measurer) -> list[int]:
    plan = measurer.plan
    settled = settled_by_build(plan.results)
    on_gpu = measurer.census.executor.on_gpu
    beyond_device = set() if on_gpu else {rule.id for rule in fault_rules() if rule.needs_gpu}
    return [
        index
        for index in plan.selected
        if (edit := plan.edits[index]) and index not in settled and edit.rule not in beyond_device
    ]


def _run_pool(measurer: Measurer, stage: str, programs: Sequence[int], *, hostile: int) -> None:
    results = measurer.results
    origins = (Origin.POOL,) if hostile else (Origin.POOL, Origin.SUITE)
    wanted = np.zeros(results.cells.shape[:2], dtype=bool)
    wanted[list(programs)] = [probe.origin in origins for probe in results.probes]

    def due() -> NDArray[np.bool_]:
        return np.asarray(wanted & (results.cells["outcome"][:, :, hostile, 0] == NOT_RUN))

    def losses(*outcomes: Outcome) -> NDArray[np.int_]:
        return np.asarray(ended(results.cells[..., 0][:, results.in_pool], *outcomes).sum(axis=(1, 2)))

    def run_together(probe: int) -> None:
        safe_so_far = due()[:, probe] & (losses(Outcome.CRASHED, Outcome.HUNG) == 0)
        measurer.by_oracle(probe, np.flatnonzero(safe_so_far).tolist(), hostile=hostile)

    def run_alone(cell: list[int]) -> None:
        program, probe = cell
        if losses(Outcome.HUNG)[program] < MOST_HANGS:
            measurer.by_oracle(probe, [program], hostile=hostile)

    # A lost worker takes every loaded binary with it, so a program that has lost one waits for the others.
    measurer.for_each(stage, np.flatnonzero(due().any(axis=0)).tolist(), run_together)
    measurer.for_each(stage, np.argwhere(due() & results.valid).tolist(), run_alone)


def _replay(measurer: Measurer, programs: Sequence[int]) -> None:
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
                # Its stores collide, whatever its rule, and a collision shows most surely on a large probe.
                alike = (witness for witness in untried if witness.exposure == best.exposure)
                best = max(alike, key=lambda witness: results.probes[witness.probe].elements)
            due[best.probe, best.hostile].append(index)
        measurer.for_each(
            "replay",
            due.items(),
            lambda step: measurer.by_oracle(step[0][0], step[1], hostile=step[0][1], repetition=1),
        )


def _run_protocols(measurer: Measurer, protocols: Sequence[Protocol], programs: Sequence[int]) -> None:
    """Run protocols that share their cases. A fault goes on to the next case until all have rejected it."""
    results, first = measurer.results, protocols[0]
    settings = sorted({"off", *(protocol.reference_tf32 for protocol in protocols)})
    # Further comparisons cost nothing, and spare a later run of another built-in protocol these cells.
    comparisons = {protocol.comparison for protocol in (*protocols, *built_in_protocols().values())}
    alike = sorted(check for check in comparisons if check.relative_to == first.comparison.relative_to)
    positions = {probe.key: index for index, probe in enumerate(results.probes)}
    workers = measurer.workers

    for case, probe in enumerate(case_probes(results, first)):
        if probe is None:
            continue
        due: set[int] = set()
        for protocol in protocols:
            for setting in {"off", protocol.reference_tf32}:
                verdicts = protocol_verdicts(results, protocol, setting)
                margins = case_margins(results, protocol, setting)
                for index in programs:
                    row = margins[index][case]
                    unanswered = row is None or (
                        row.outcome == Outcome.FINISHED and verdicts[index][case] is None
                    )
                    is_fault = results.mutants[index].kind == Kind.FAULT
                    if unanswered and not (is_fault and rejects(verdicts[index][:case]) is not False):
                        due.add(index)
        # Each worker draws the case for itself, so they share out the programs.
        shares = [(positions[probe.key], sorted(due)[start::workers]) for start in range(workers)]
        stage = f"{first.revision} inputs, draw {case + 1}"
        measurer.for_each(stage, shares, lambda share: measurer.by_protocols(*share, settings, alike))


def _try_proposed_probes(measurer: Measurer, protocols: Sequence[Protocol], programs: Sequence[int]) -> None:
    """A protocol that rejects a mutant with no wrong value so far has proposed its case as a witness."""
    results = measurer.results
    found = findings(results)
    positions = {probe.key: index for index, probe in enumerate(results.probes)}
    candidates = [
        index
        for index in programs
        if results.mutants[index].kind == Kind.FAULT and found[index].exposure < Exposure.CRASH
    ]
    proposed: dict[int, set[int]] = defaultdict(set)
    for protocol in protocols:
        probes = case_probes(results, protocol)
        for setting in {"off", protocol.reference_tf32}:
            verdicts = protocol_verdicts(results, protocol, setting)
            if rejects(verdicts[results.original]) is not False:
                continue
            for index in candidates:
                if True in verdicts[index] and (probe := probes[verdicts[index].index(True)]):
                    proposed[positions[probe.key]].add(index)

    def try_probe(probe: int) -> None:
        untried = results.cells["outcome"][:, probe, 0, 0] == NOT_RUN
        measurer.by_oracle(probe, [index for index in proposed[probe] if untried[index]])

    measurer.for_each("proposed probes", sorted(proposed), try_probe)
