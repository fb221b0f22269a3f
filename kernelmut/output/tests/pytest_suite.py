"""Choose tests for the problems of a matrix, score them, and write them as one pytest file."""

import contextlib
import dataclasses
import functools
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from kernelmut.analysis.cover.instance import Choice
from kernelmut.analysis.scoring.holdout import is_held_out
from kernelmut.analysis.scoring.summary import JudgedProblems
from kernelmut.analysis.scoring.suspected_bugs import SuspectedBug, suspected_bugs
from kernelmut.errors import InputError
from kernelmut.matrix.rows import Environment, ProgramKind
from kernelmut.matrix.witness import MutantClass
from kernelmut.output.tests.pytest_cases import GeneratedTest, Leeway
from kernelmut.output.tests.pytest_choice import ChosenProbes, ProbeOffer, choose
from kernelmut.output.tests.pytest_file import write_tests
from kernelmut.output.tests.pytest_leeway import leeway_on
from kernelmut.output.tests.pytest_probes import case_of
from kernelmut.output.tests.pytest_regression import regression_values, related_values, require_as_measured
from kernelmut.runtime.executor import Executor
from kernelmut.spec.probes.stored import probe_from_recipe
from kernelmut.support.languages import Language, language_of
from kernelmut.support.words import count

_Executors = Callable[[str], Executor]
"""Gives a connected executor for a device, which starts on first use."""
_Leeways = dict[tuple[str, int], Sequence[Leeway] | None]
"""The leeway on each probe that was examined, by problem and probe."""
_WITHOUT_CUDA = "With no GPU they run on Triton's interpreter."
_WITH_CUDA = "They need a GPU and a CUDA compiler."


@dataclass(frozen=True)
class ChosenTest:
    """One generated test, and its probe."""

    problem: str
    name: str
    probe: dict[str, object]
    kills: list[str]
    """The ids of the faults that the test's probe caught when it was measured."""


@dataclass(frozen=True)
class PytestSuite:
    """The result of `synth --format pytest`.

    It is scored on faults that give wrong values or gradients on dense or strided fp32 tensors.
    """

    device: str
    file: str | None
    tests: list[ChosenTest]
    scored: int
    detected: int
    detection: float | None
    held_out_scored: int
    held_out_detection: float | None
    """The held-out detection. It covers headline faults only, since other faults did not run every probe."""
    greedy_detection: float | None
    optimal: bool
    target_met: bool
    beyond_reach: dict[str, int]
    """How many witnessed faults of each exposure a test file cannot catch."""
    regression: list[str]
    """The problems that have no reference, so that their tests compare with recorded outputs."""
    skipped: list[str]
    """The problems that got no test: lowered models, and problems with no fault that a test could catch."""
    suspected_bugs: dict[str, list[SuspectedBug]]
    """For each problem, the inputs on which the unmutated code is wrong. No test uses such an input."""
    helpers: str | None = None
    """The helper file beside `file`, which the tests import."""
    needing_gpu: int = 0
    """How many of the written tests are skipped without a GPU, since they round to bfloat16 or fp8."""
    not_covered: list[str] = field(default_factory=list)
    """The ids of the faults that show only on inputs where a test could reject a correct kernel."""


def export(
    judged: Sequence[JudgedProblems],
    environment: Environment,
    budget: int | None,
    target: float | None,
    out: Path | None,
) -> PytestSuite:
    """Choose and score tests for these problems. If `out` is given, write them to that file."""
    with contextlib.ExitStack() as stack:

        @functools.cache
        def executor(device: str) -> Executor:
            started = stack.enter_context(Executor(device))
            started.connect()
            return started

        return _export(judged, environment, budget, target, out, executor)


def _export(
    judged: Sequence[JudgedProblems],
    environment: Environment,
    budget: int | None,
    target: float | None,
    out: Path | None,
    executor: _Executors,
) -> PytestSuite:
    plain = [(each, each.problem.target) for each in judged if not each.problem.row.lowering]
    offers = [ProbeOffer.of(each, own) for each, own in plain if own]
    offers = [offer for offer in offers if offer.instance.coverable]
    if not offers:
        raise InputError("the matrix has no witnessed fault of a kernel to choose tests for")
    unseen = {
        f.mutant.id for offer in offers for f in offer.faults if f.is_headline and is_held_out(f.mutant)
    }
    scored = {fault.mutant.id for offer in offers for fault in offer.faults}
    catchable, device = _catchable(offers), "cpu" if "interpreter" in environment.device else "auto"
    offers, chosen, from_half, leeways = _chosen_safely(offers, budget, target, lambda: executor(device))

    def caught(choice: Choice) -> set[str]:
        return {f.mutant.id for offer, own in zip(offers, choice, strict=True) for f in offer.caught_by(own)}

    detected = len(caught(chosen.probes))
    suspected = suspected_bugs(each.problem for each in judged)
    shared, needing_gpu = None, 0
    if out is not None:
        is_cuda = any(language_of(f.mutant.rule or "") is Language.CUDA for own in offers for f in own.faults)
        header = (
            f"These tests catch {detected} of {len(scored)} faults that were seeded into the code under test,"
            f" as measured on {environment}. {_WITH_CUDA if is_cuda else _WITHOUT_CUDA}",
            "Each tolerance is the most that rounding can explain on that test's input.",
            *(
                f"No test has an input on which {problem} was wrong, such as {bug.input}: {bug.failure}."
                for problem, (bug, *_) in suspected.items()
            ),
        )
        cases = list(_cases(offers, chosen.probes, leeways, environment, executor))
        shared, needing_gpu = write_tests(out, cases, header), sum(case.needs_gpu for case in cases)
    in_file = [offer.target.id for offer in offers]
    others = Counter(
        f.exposure.label if not f.mutant.race else "race"
        for each in judged
        for f in each.findings
        if each.problem.row.id in in_file and f.verdict == MutantClass.WITNESSED
        if f.mutant.kind == ProgramKind.FAULT and f.mutant.id not in scored
    )
    return PytestSuite(
        device=str(environment),
        file=None if out is None else str(out),
        tests=[_test(offer, at) for offer, own in zip(offers, chosen.probes, strict=True) for at in own],
        scored=len(scored),
        detected=detected,
        detection=detected / len(scored),
        held_out_scored=len(unseen),
        held_out_detection=len(caught(from_half.probes) & unseen) / len(unseen) if unseen else None,
        greedy_detection=len(caught(chosen.greedy)) / len(scored),
        optimal=chosen.optimal,
        target_met=chosen.target_met,
        beyond_reach=dict(others.most_common()),
        regression=[offer.target.id for offer in offers if not offer.target.substrate.reference],
        skipped=[each.problem.row.id for each in judged if each.problem.row.id not in in_file],
        suspected_bugs=suspected,
        helpers=None if shared is None else str(shared),
        needing_gpu=needing_gpu,
        not_covered=sorted(catchable - _catchable(offers)),
    )


def _catchable(offers: Sequence[ProbeOffer]) -> set[str]:
    return {fault.mutant.id for offer in offers for fault in offer.caught_by(offer.probes)}


def _chosen_safely(
    offers: list[ProbeOffer], budget: int | None, target: float | None, executor: Callable[[], Executor]
) -> tuple[list[ProbeOffer], ChosenProbes, ChosenProbes, _Leeways]:
    """The offers that are left, the choices from all their faults and from half, and the probes' leeway.

    A chosen probe is withdrawn if a test cannot state its leeway, and the choice is then made again.
    """
    leeways: _Leeways = {}
    while offers:
        chosen = choose(offers, budget, target)
        from_half = choose([offer.without_held_out() for offer in offers], budget, target)
        withdrawn = []
        for offer, *choices in zip(offers, chosen.probes, chosen.greedy, from_half.probes, strict=True):
            new = sorted({at for own in choices for at in own if (offer.target.id, at) not in leeways})
            leeways |= {(offer.target.id, at): leeway_on(offer, at, executor) for at in new}
            withdrawn.append([at for at in new if leeways[offer.target.id, at] is None])
        if not any(withdrawn):
            return offers, chosen, from_half, leeways
        offers = [each for each in map(ProbeOffer.without, offers, withdrawn) if each.instance.coverable]
    raise InputError(
        "no test can be written: on each input that exposes a fault, rounding or a tie decides so much of the"
        " result that a test could reject a correct kernel"
    )


def _test(offer: ProbeOffer, at: int) -> ChosenTest:
    row, kills = offer.problem.probes[at], [fault.mutant.id for fault in offer.caught_by([at])]
    return ChosenTest(offer.target.id, row.name, probe_from_recipe(row.recipe).to_json(), kills)


def _cases(
    offers: Sequence[ProbeOffer],
    choice: Choice,
    leeways: _Leeways,
    environment: Environment,
    executor: _Executors,
) -> Iterator[GeneratedTest]:
    """The test for each chosen probe. Related tensors and regression values need a worker."""
    for offer, probes in zip(offers, choice, strict=True):
        for at in probes:
            problem, row, substrate = offer.problem, offer.problem.probes[at], offer.target.substrate
            probe, gate = probe_from_recipe(row.recipe), problem.gates[row.key]
            device = "cpu" if "interpreter" in environment.device or substrate.reference else "cuda"
            is_related = any(
                each.is_related for each in substrate.tensors_for(backward=probe.backward).values()
            )
            listed = related_values(executor(device), offer.target, probe) if is_related else {}
            case = case_of(offer.target, probe, gate, listed)
            if not substrate.reference:
                require_as_measured(offer.target, problem, executor(device).connect())
                wrong = [
                    f.mutant.id for f in offer.caught_by([at]) if problem.cells["wrong"][f.index, at, 0, 0]
                ]
                dtypes, stored = regression_values(executor(device), offer.target, probe, gate, wrong)
                case = dataclasses.replace(case, expected=stored, dtypes=dtypes)
            leeway = leeways[offer.target.id, at] or ()
            yield dataclasses.replace(case, leeway=leeway, notes=[_note(offer, at, probes)])


def _note(offer: ProbeOffer, at: int, probes: Sequence[int]) -> str:
    own, by_others = offer.caught_by([at]), offer.caught_by([other for other in probes if other != at])
    alone = [fault.mutant for fault in own if fault not in by_others]
    note = f"Catches {count(len(own), 'seeded fault')}"
    if not alone:
        return f"{note}."
    if len(alone) < len(own):
        note += f", with {len(alone)} that no other test here does"
    place = f"{Path(offer.problem.file_of(alone[0])).name}:{alone[0].line}"
    return f"{note}{', such as' if len(own) > 1 else ':'} {alone[0].rule} at {place}."
