"""Analyse a protocol's tolerance on one problem: the errors it accepts, and when it rejects correct code."""

from dataclasses import dataclass

from kernelmut.analysis.scoring.summary import JudgedProblems
from kernelmut.analysis.tolerance.ceiling import Ceiling, OwnCases, ceilings, own_cases
from kernelmut.analysis.tolerance.programs import correct_programs
from kernelmut.analysis.tolerance.sweep import swept
from kernelmut.analysis.tolerance.vacuity import Vacuity, vacuity
from kernelmut.matrix.tables import ProblemMatrix
from kernelmut.matrix.verdicts import case_probes
from kernelmut.spec.protocols.protocol import Procedure, Protocol


@dataclass(frozen=True)
class ProblemTolerance:
    """How loose and how tight a protocol's tolerance is on one problem."""

    title: str
    file: str
    has_official_sizes: bool
    """Whether the benchmark gives sizes for this problem. The sweep over input scales needs them."""
    scaled: bool
    """Whether any case of the protocol or of the sweep was shrunk to fit the device."""
    vacuity: Vacuity
    correct_programs: int
    sweep_dtype: str
    ceilings: dict[str, Ceiling]
    ceilings_no_tf32: dict[str, Ceiling]
    own_cases: OwnCases

    @property
    def is_swept(self) -> bool:
        both = (*self.ceilings.values(), *self.ceilings_no_tf32.values())
        return not any(step.not_run for ceiling in both for step in ceiling.steps)


def analyse(judged: JudgedProblems, protocol: Protocol) -> ProblemTolerance:
    """Find what a protocol's tolerance lets through on one problem, and its validity ceilings."""
    problem, programs = judged.problem, correct_programs(judged)
    procedure = protocol.procedure(problem.row.substrate)
    sweep = swept(procedure)
    sweep_probes = case_probes(problem, sweep)
    return ProblemTolerance(
        title=problem.row.title,
        file=problem.row.file,
        has_official_sizes=any(sweep_probes) or not _lacks_sizes(problem, sweep),
        scaled=any(probe.scaled for probe in (*case_probes(problem, procedure), *sweep_probes) if probe),
        vacuity=vacuity(problem, procedure),
        correct_programs=len(programs),
        sweep_dtype=sweep.cases[0].dtype,
        ceilings=ceilings(problem, sweep, programs),
        ceilings_no_tf32=ceilings(problem, sweep.without_tf32(), programs),
        own_cases=own_cases(problem, procedure, programs),
    )


def _lacks_sizes(problem: ProblemMatrix, sweep: Procedure) -> bool:
    return problem.target is not None and sweep.cases[0].probe(problem.target) is None
