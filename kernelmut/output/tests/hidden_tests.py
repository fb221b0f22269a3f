"""Choose hidden tests for every problem of a matrix, score them, and write their files."""

import glob
import re
import shlex
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from kernelmut.analysis.scoring.summary import JudgedProblems
from kernelmut.errors import IncompleteError, InputError
from kernelmut.matrix.rows import Environment, ProblemRow
from kernelmut.output.tests.generated_files import may_overwrite
from kernelmut.output.tests.hidden_choice import HiddenTestCounts, select, tally
from kernelmut.output.tests.hidden_evidence import default_tolerance, evidence_of
from kernelmut.output.tests.hidden_file import MARK, file_text
from kernelmut.spec.protocols.protocol_file import CANDIDATES
from kernelmut.spec.targets.model_files import in_checkout
from kernelmut.support.files import write_atomically
from kernelmut.support.languages import twin_of

FOLDERS = ("hidden_tests", "hidden_tests_resized")
_KERNELBENCH_ID = re.compile(r"L([0-9]+)/([0-9]+)")
_MOST_NAMED_OF_A_LEVEL = 10


@dataclass(frozen=True)
class ProblemTests:
    """The hidden tests of one problem."""

    same_size: list[str]
    """The distribution of input values in each test at the official sizes."""
    resized: list[str]
    reference_tf32: str
    rejects_original: bool
    scaled: bool
    faults: HiddenTestCounts


@dataclass(frozen=True)
class HiddenTests:
    """The result of `synth --format kernelbench`.

    Its detection figures count the standard trials and the same-size tests, but not the resized tests.
    """

    device: str
    tolerance: float
    budget: int
    detection: float | None
    held_out_detection: float | None
    greedy_detection: float | None
    optimal: bool
    faults: HiddenTestCounts
    held_out: HiddenTestCounts
    problems: dict[str, ProblemTests]
    files: list[str]
    unmeasured: list[str]
    """The problems that have not been measured, and so have no file and no score."""
    partly_measured: list[str]
    command: str | None
    """The command that finishes measuring the `unmeasured` and `partly_measured` problems, if any."""
    skipped: list[str]
    """The problems that are neither KernelBench's nor a model in its format."""


def export(
    judged: Sequence[JudgedProblems],
    environment: Environment,
    *,
    budget: int,
    tolerance: float | None,
    matrix: Path | None,
    out: Path | None,
) -> HiddenTests:
    """Choose and score hidden tests for these problems. If `out` is given, write their files under it."""
    _require_no_twins([each.problem.row.id for each in judged])
    tolerance = tolerance or default_tolerance()
    problems, held_out, greedy, texts = {}, [], [], {}
    skipped, unmeasured, partly_measured, optimal = [], [], [], True
    for each in judged:
        row, target, place = each.problem.row, each.problem.target, _place(each.problem.row)
        if target is None or place is None:
            skipped.append(row.id)
            continue
        if (evidence := evidence_of(each, target, tolerance)) is None:
            unmeasured.append(row)
            continue
        every = np.ones_like(evidence.standard)
        selection = select(evidence, budget, every)
        faults = tally(evidence, selection, every)
        held_out.append(tally(evidence, select(evidence, budget, ~evidence.held_out), evidence.held_out))
        greedy.append(tally(evidence, select(evidence, budget, every, greedy=True), every))
        optimal &= selection.optimal
        if evidence.unmeasured or evidence.unscored:
            partly_measured.append(row)
        same_size, resized = ([test.values for test in tests] for tests in selection[:2])
        problems[row.id] = ProblemTests(
            same_size, resized, evidence.tf32, evidence.rejects_original, evidence.scaled, faults
        )
        name, problem_file = place
        for folder, is_resized in zip(FOLDERS, (False, True), strict=True):
            texts[Path(folder, name)] = file_text(
                evidence, selection, problem_file, tolerance, str(environment), resized=is_resized
            )

    lacking = unmeasured + partly_measured
    command = _command(lacking, tolerance, matrix) if lacking else None
    if not problems and not unmeasured:
        raise InputError("the matrix has no KernelBench problem, nor a model in that format")
    if not problems:
        raise IncompleteError(f"no problem has met the candidate inputs yet. Measure them with: {command}")
    files = _write({out / name: text for name, text in texts.items()}) if out else []
    totals = [
        HiddenTestCounts.total(each) for each in ([own.faults for own in problems.values()], held_out, greedy)
    ]
    detection, held_out_detection, greedy_detection = (each.share(each.with_same_size) for each in totals)
    return HiddenTests(
        device=str(environment),
        tolerance=tolerance,
        budget=budget,
        detection=detection,
        held_out_detection=held_out_detection,
        greedy_detection=greedy_detection,
        optimal=optimal,
        faults=totals[0],
        held_out=totals[1],
        problems=problems,
        files=files,
        unmeasured=[row.id for row in unmeasured],
        partly_measured=[row.id for row in partly_measured],
        command=command,
        skipped=skipped,
    )


def _require_no_twins(ids: Sequence[str]) -> None:
    """Raise if two problems solve the same one of KernelBench's, which has one file of hidden tests."""
    for name in ids:
        if name != (twin := twin_of(name)) and twin in ids:
            raise InputError(
                f"{twin} and {name} are the same problem of KernelBench: choose one of them with --language"
            )


def _place(row: ProblemRow) -> tuple[str, str] | None:
    """The name of a problem's hidden test file, and a glob for the problem's own file."""
    if match := _KERNELBENCH_ID.fullmatch(twin_of(row.id)):
        level, number = match.groups()
        return f"level{level}/{number}_hidden.py", f"KernelBench/level{level}/{number}_*.py"
    file = Path(row.file)
    if row.lowering and file.stem == row.id:
        return f"models/{file.stem}_hidden.py", str(file.with_name(glob.escape(file.name)))
    return None


def _command(rows: Sequence[ProblemRow], tolerance: float, matrix: Path | None) -> str:
    levels = {row.id: row.id.partition("/")[0] for row in rows if _KERNELBENCH_ID.fullmatch(twin_of(row.id))}
    sizes = Counter(levels.values())

    def named(row: ProblemRow) -> str:
        if row.id not in levels:
            return row.file
        return levels[row.id] if sizes[levels[row.id]] > _MOST_NAMED_OF_A_LEVEL else row.id

    words = [*dict.fromkeys(map(named, rows)), "--protocol", CANDIDATES]
    if any(in_checkout(row.file) for row in rows):
        words += ["--kernelbench", "CHECKOUT"]
    if tolerance != default_tolerance():
        words += ["--atol", f"{tolerance:g}", "--rtol", f"{tolerance:g}"]
    return shlex.join(["kernelmut", "audit", *words, "--matrix", str(matrix or ".kernelmut")])


def _write(texts: Mapping[Path, str]) -> list[str]:
    """Write the files, or none of them if any would overwrite a file of the user's."""
    if theirs := next((path for path in texts if not may_overwrite(path, MARK)), None):
        raise InputError(f"{theirs} exists and kernelmut did not write it, so no file was written")
    for path, text in texts.items():
        write_atomically(path, text.encode())
    return list(map(str, texts))
