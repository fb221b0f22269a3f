"""From cells to findings: which cells are witnesses, and which class each mutant ends in."""

from dataclasses import dataclass
from enum import IntEnum, StrEnum
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from kernelmut.matrix.rows import Kind, MutantRow, Origin, Outcome
from kernelmut.matrix.tables import NOT_RUN, OUTCOME_CODES, ProblemMatrix

PAPER_TOLERANCE = 1e-2
_INT32_ELEMENTS = 2**31


class Definition(StrEnum):
    """What makes a cell a witness."""

    ORACLE = "oracle"
    PAPER = "paper"
    """The published study's: it fails `allclose` at 1e-2 against PyTorch on a valid probe."""


class Class(StrEnum):
    UNVIABLE = "unviable"
    EQUIVALENT = "equivalent"
    DUPLICATE = "duplicate"
    ALWAYS_FAILS = "always-fails"
    UNREACHED = "unreached"
    UNWITNESSED = "unwitnessed"
    WITNESSED = "witnessed"
    NOT_RUN = "not-run"


class Exposure(IntEnum):
    """What it takes to see a fault. A fault belongs to the highest that it shows."""

    NONE = 0
    GUARD = 1
    HOSTILE_MEMORY = 2
    CRASH = 3
    HUGE_TENSORS = 4
    VALUES = 5

    @property
    def label(self) -> str:
        return self.name.lower().replace("_", "-")


class Witness(NamedTuple):
    probe: int
    hostile: int
    exposure: Exposure


@dataclass(frozen=True)
class Finding:
    index: int
    mutant: MutantRow
    verdict: Class
    witness: Witness | None = None
    note: str | None = None

    @property
    def exposure(self) -> Exposure:
        return self.witness.exposure if self.witness else Exposure.NONE

    @property
    def is_headline(self) -> bool:
        """A seeded fault that gives wrong forward values with no help from hostile memory or a guard."""
        return self.mutant.kind == Kind.FAULT and self.exposure == Exposure.VALUES


def ended(cells: NDArray[np.void], *outcomes: Outcome) -> NDArray[np.bool_]:
    wanted = np.zeros(len(OUTCOME_CODES) + 1, dtype=bool)
    wanted[[OUTCOME_CODES[outcome] for outcome in outcomes]] = True
    return np.asarray(wanted[cells["outcome"]])


def died(cells: NDArray[np.void]) -> NDArray[np.bool_]:
    return ended(cells, Outcome.RAISED, Outcome.CRASHED, Outcome.HUNG)


def exposures(problem: ProblemMatrix, definition: Definition = Definition.ORACLE) -> NDArray[np.uint8]:
    """What each cell exposes, in the shape of `problem.cells`."""
    cells = problem.cells
    wrong = cells["wrong"]
    valid = problem.valid
    if definition == Definition.PAPER:
        wrong = cells["tolerance"] > np.float32(PAPER_TOLERANCE)
        valid = valid & ~wrong[problem.original, :, 0, 0]
    wrong = wrong | ended(cells, Outcome.WRONG_SHAPE)
    dead = died(cells)
    huge = np.array([probe.elements > _INT32_ELEMENTS for probe in problem.probes], dtype=bool)

    exposed = np.zeros(cells.shape, np.uint8)
    exposed[cells["stray_write"]] = Exposure.GUARD
    exposed[:, :, 1][(wrong | dead)[:, :, 1]] = Exposure.HOSTILE_MEMORY
    exposed[:, :, 0][dead[:, :, 0]] = Exposure.CRASH
    exposed[:, :, 0][wrong[:, :, 0]] = Exposure.HUGE_TENSORS
    exposed[:, :, 0][wrong[:, :, 0] & ~huge[:, None]] = Exposure.VALUES
    exposed[:, ~valid] = Exposure.NONE
    return exposed


def ranked_witnesses(problem: ProblemMatrix, mutant: int, exposed: NDArray[np.uint8]) -> list[Witness]:
    """A mutant's witnesses among `exposed[probe, hostile]`: the highest exposure first, then the smallest.

    A race shows most surely on the largest probe, so its witnesses go the other way.
    """
    direction = -1 if problem.mutants[mutant].race else 1
    found = [
        Witness(int(probe), int(hostile), Exposure(exposed[probe, hostile]))
        for probe, hostile in zip(*np.nonzero(exposed), strict=True)
    ]
    return sorted(found, key=lambda cell: (-cell.exposure, direction * problem.probes[cell.probe].elements))


def settled_by_build(problem: ProblemMatrix) -> dict[int, tuple[Class, str | None]]:
    """The mutants that need no run, or are not built yet, each with its class and a note."""
    scopes = list(dict.fromkeys(probe.scope for probe in problem.probes))
    pool_scope = next(probe.scope for probe in problem.probes if probe.origin == Origin.POOL)
    settled: dict[int, tuple[Class, str | None]] = {}
    first_with_code: dict[tuple[object, ...], MutantRow] = {}
    in_order = sorted(
        enumerate(problem.mutants), key=lambda item: (item[1].kind != Kind.ORIGINAL, item[1].id)
    )
    original_code = None
    for index, mutant in in_order:
        builds = [build for scope in scopes if (build := problem.builds.get((mutant.key, scope)))]
        pool_build = problem.builds.get((mutant.key, pool_scope))
        known = len(builds) == len(scopes) and all(build.code is not None for build in builds)
        code = tuple(build.code for build in builds) if known else None
        if mutant.kind == Kind.ORIGINAL:
            original_code = code
        elif pool_build is None:
            settled[index] = Class.NOT_RUN, "not compiled yet"
        elif pool_build.error:
            settled[index] = Class.UNVIABLE, pool_build.error
        elif not any(build.reached for build in builds):
            settled[index] = Class.UNREACHED, "no probe compiles or runs its line"
        elif code and code == original_code:
            settled[index] = Class.EQUIVALENT, None
        elif code and (twin := first_with_code.setdefault((mutant.kind, *code), mutant)) is not mutant:
            settled[index] = Class.DUPLICATE, f"same compiled code as {twin.id}"
    return settled


def findings(problem: ProblemMatrix, definition: Definition = Definition.ORACLE) -> list[Finding]:
    """One finding for each program of the problem: the original, harmless rewrites and faults alike."""
    settled = settled_by_build(problem)
    exposed = exposures(problem, definition)
    first, replay = exposed[..., 0], exposed[..., 1]
    # Replays were chosen by the oracle's definition. The published one asks for none.
    confirmed = first if definition == Definition.PAPER else np.minimum(first, replay)
    replayed = (problem.cells["outcome"][..., 1] != NOT_RUN).any(axis=(1, 2))

    pool = problem.cells[..., 0][:, problem.valid & problem.in_pool]
    ran = pool["outcome"] != NOT_RUN
    all_gated = all(probe.key in problem.gates for probe in problem.probes if probe.origin == Origin.POOL)
    complete = (ran & ~ended(pool, Outcome.UNSUPPORTED)).all(axis=(1, 2)) & all_gated
    tried = ran[:, :, 0].sum(axis=1)
    never_compiles = ended(pool[:, :, 0], Outcome.NO_COMPILE).sum(axis=1) == tried
    always_dies = died(pool[:, :, 0]).sum(axis=1) == tried

    def finding(index: int, mutant: MutantRow) -> Finding:
        if index in settled:
            verdict, note = settled[index]
            return Finding(index, mutant, verdict, note=note)
        if not tried[index]:
            return Finding(index, mutant, Class.NOT_RUN)
        if never_compiles[index]:
            return Finding(index, mutant, Class.UNVIABLE)
        if always_dies[index]:
            return Finding(index, mutant, Class.ALWAYS_FAILS)
        if witnesses := ranked_witnesses(problem, index, confirmed[index]):
            return Finding(index, mutant, Class.WITNESSED, witnesses[0])
        if first[index].any():
            verdict = Class.UNWITNESSED if replayed[index] else Class.NOT_RUN
            return Finding(index, mutant, verdict, note="it failed a probe, but not on a replay")
        # Hostile memory is not tried on a mutant that the oracle has already caught without it.
        searched = complete[index] or (definition == Definition.PAPER and replayed[index])
        return Finding(index, mutant, Class.UNWITNESSED if searched else Class.NOT_RUN)

    return [finding(index, mutant) for index, mutant in enumerate(problem.mutants)]


def original_bugs(problem: ProblemMatrix) -> list[str]:
    """One line for each probe on which the unmutated code is itself at fault."""
    exposed = exposures(problem)[problem.original].max(axis=(1, 2))
    bugs = []
    for probe, exposure in zip(problem.probes, exposed, strict=True):
        gate = problem.gates.get(probe.key)
        if gate and gate.original_bug:
            bugs.append(f"{probe.name}: {gate.original_bug}")
        elif exposure:
            bugs.append(f"{probe.name}: it has a witness ({Exposure(exposure).label})")
    return bugs
