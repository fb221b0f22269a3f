"""Take one entry and its twin through the oracle, a replay and the strategies, on kernelmut's executor."""

import json
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import Future
from pathlib import Path
from typing import Any, NamedTuple

from benchmarks.gpuemu.corpus import Entry
from kernelmut.matrix.rows import Memory, Outcome
from kernelmut.runtime import readings
from kernelmut.runtime.executor import Executor
from kernelmut.runtime.probe_jobs import Build, BuildJob, BuildScope, CellResult, Gate, OracleJob, ProtocolJob
from kernelmut.spec.allowance import Allowance
from kernelmut.spec.probes.pool import NamedProbe, probe_pool
from kernelmut.spec.probes.recipe import Probe
from kernelmut.spec.probes.stored import probe_from_json
from kernelmut.spec.protocols.comparison import Comparison, ReferenceKind
from kernelmut.spec.protocols.protocol_file import built_in_files
from kernelmut.workflows.census.capacity import Capacity
from kernelmut.workflows.census.plan import subject_of

STRATEGIES = [name for name in built_in_files() if name.startswith("gpuemu-")]
CORRECT, FAULTY = "correct", "faulty"


class Extent(NamedTuple):
    """How much of the work is done. The defaults are all of it."""

    pool_step: int = 1
    cases: int | None = None
    capacity: Capacity | None = None


WHOLE = Extent()
REHEARSAL = Extent(pool_step=16, cases=2, capacity=Capacity(2**11, 2**22))


class Failure(NamedTuple):
    """A probe on which the oracle rejects a twin."""

    name: str
    probe: dict[str, Any]
    error: float | None
    rtol: float | None
    input_digest: str | None
    output_digest: str | None


class _Case(NamedTuple):
    probe: Probe
    reference: ReferenceKind
    comparison: Comparison
    sides: Sequence[str]


class Trial:
    def __init__(self, entry: Entry, scratch: Path, extent: Extent = WHOLE) -> None:
        self.entry, self._extent = entry, extent
        self.pool: Sequence[NamedProbe] = probe_pool(entry.target)[:: extent.pool_step]
        self._saved = scratch / f"{entry.name}_failures.json"
        sides = (CORRECT, FAULTY) if entry.twin else (CORRECT,)
        self._programs = {side: entry.program(scratch, faulty=side == FAULTY) for side in sides}
        self._subject = subject_of(entry.target, self._programs[CORRECT])
        self._cases = {strategy: list(self._cases_of(strategy)) for strategy in STRATEGIES}

    def build(self, executor: Executor) -> list[Future[list[Build]]]:
        """Start compiling every binary that will be run."""
        by_dtype: dict[str, dict[str, Probe]] = defaultdict(dict)
        drawn = (case.probe for cases in self._cases.values() for case in cases)
        for probe in (*(probe for _, probe in self.pool), *drawn):
            by_dtype[probe.dtype].setdefault(probe.form, probe)
        device = executor.device.capability, executor.on_gpu
        return [
            executor.build(
                BuildJob(self._subject, program, [BuildScope(0, [*forms.values()], False)], *device)
            )
            for forms in by_dtype.values()
            for program in self._programs.values()
        ]

    def meet_oracle(self, executor: Executor) -> dict[str, Any]:
        """The whole pool, and for the correct entry again on hostile memory. Saves the twin's failures."""
        valid, alarms, failures = 0, [], []
        for name, probe in self.pool:
            gate, failure = self._judge_twin(executor, name, probe)
            valid += not gate.invalid
            failures += [failure] if failure else []
            if gate.original_bug:
                alarms.append(f"{name}: {gate.original_bug}")
            elif not gate.invalid and self._fails_on_hostile_memory(executor, probe, gate):
                alarms.append(f"{name}: it fails on hostile memory")
        found = {
            "probes": len(self.pool),
            "valid": valid,
            "alarms": alarms,
            "passed": valid > 0 and not alarms,
        }
        if self.entry.twin:
            self._saved.write_text(json.dumps(failures))
            smallest = min(
                failures, key=lambda own: self.entry.target.elements(own.probe["sizes"]), default=None
            )
            found |= {"twin_failures": len(failures), "witness": smallest and smallest._asdict()}
        return found

    def replay(self, executor: Executor) -> dict[str, Any]:
        """Run each saved failure again from its recipe. `executor` must not be the one that found them."""
        saved = [Failure(*fields) for fields in json.loads(self._saved.read_text())]
        differing = []
        for before in saved:
            _, again = self._judge_twin(executor, before.name, probe_from_json(before.probe))
            digests = before.input_digest, before.output_digest
            if not (again and all(digests) and digests == (again.input_digest, again.output_digest)):
                differing.append(before.name)
        return {"identical": len(saved) - len(differing), "differing": differing}

    def meet_strategies(self, executor: Executor) -> dict[str, dict[str, list[bool]]]:
        """By strategy and side, whether each case fails."""
        failed: dict[str, dict[str, list[bool]]] = {}
        for strategy, cases in self._cases.items():
            failed[strategy] = {side: [] for side in self._programs}
            for probe, reference, comparison, sides in cases:
                programs = [self._programs[side] for side in sides]
                task = ProtocolJob(
                    self._subject, probe, False, Memory.ZEROS, programs, [reference], [comparison]
                )
                for side, result in zip(sides, _results(executor.run(task)), strict=True):
                    failed[strategy][side].append(_fails(result, readings.FIRST_VERDICT))
        return failed

    def _judge_twin(self, executor: Executor, name: str, probe: Probe) -> tuple[Gate, Failure | None]:
        """The gate itself judges the correct entry, which it leaves out of the noise."""
        twins = [self._programs[FAULTY]] if self.entry.twin else []
        task = OracleJob(self._subject, probe, False, Memory.ZEROS, twins, None, digests=bool(twins))
        gate, *answers = executor.run(task)
        assert isinstance(gate, Gate)
        for result in _results(answers):
            if _fails(result, readings.WRONG):
                error = result.readings[readings.ERROR] if result.readings else None
                digests = result.input_digest, result.output_digest
                return gate, Failure(name, probe.to_json(), error, gate.rtol, *digests)
        return gate, None

    def _fails_on_hostile_memory(self, executor: Executor, probe: Probe, gate: Gate) -> bool:
        allowance = Allowance(gate.rtol or 0, gate.atol or 0)
        task = OracleJob(self._subject, probe, False, Memory.NAN, [self._programs[CORRECT]], allowance)
        [result] = _results(executor.run(task))
        return result.stray_write or _fails(result, readings.WRONG)

    def _cases_of(self, strategy: str) -> Iterator[_Case]:
        """An entry and its twin share a case wherever they draw the same probe."""
        target, capacity = self.entry.target, self._extent.capacity
        cases: dict[tuple[int, str], _Case] = {}
        for side in self._programs:
            procedure = self.entry.procedure(strategy, faulty=side == FAULTY)
            for position, case in enumerate(procedure.cases[: self._extent.cases]):
                probe = case.probe(target)
                assert probe, f"{strategy} has no sizes for {target.id}"
                probe = capacity.fitted(target, probe) if capacity else probe
                key = position, probe.recipe
                sides = [*(cases[key].sides if key in cases else ()), side]
                cases[key] = _Case(probe, procedure.reference.without_tf32, procedure.comparison(case), sides)
        return (cases[key] for key in sorted(cases))


def _results(answers: Iterable[Gate | CellResult]) -> list[CellResult]:
    return [answer for answer in answers if isinstance(answer, CellResult)]


def _fails(result: CellResult, verdict: int) -> bool:
    if result.outcome in (Outcome.UNSUPPORTED, Outcome.NO_COMPILE):
        raise RuntimeError(f"a program could not be judged ({result.outcome}): {result.detail}")
    return result.outcome != Outcome.FINISHED or bool(result.readings[verdict])
