"""The shipped data, read and judged once for all sections."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from kernelmut import api
from kernelmut.analysis.scoring.depth import level_of
from kernelmut.analysis.scoring.summary import JudgedProblems, MatrixSummary, judge, summarise
from kernelmut.api.arguments import checkers_named, open_matrix, rescored
from kernelmut.matrix.witness import WitnessDefinition
from kernelmut.spec.protocols.lookup import Checker
from kernelmut.support.languages import Language

BENCHMARKS = Path(__file__).parent.parent
OFFICIAL, LOOSE = "kernelbench-official", "kernelbench-v0.1"
LEVELS = ("L1", "L2", "L3")


class Shipped:
    """The census. Its CUDA problems are only in `cuda`."""

    def __init__(self) -> None:
        self.matrix = open_matrix(None)
        problems = self.matrix.problems(self.matrix.problems_in(Language.TRITON))
        self.cuda = judge(
            self.matrix.problems(self.matrix.problems_in(Language.CUDA)), WitnessDefinition.ORACLE
        )
        self.judged = judge(problems, WitnessDefinition.ORACLE)
        self.by_paper = judge(problems, WitnessDefinition.PAPER)
        self.bundled, self.models = bundled(self.judged), models(self.judged)
        self.rulings = api.referee().problems

    def summary(
        self, judged: Sequence[JudgedProblems], definition: WitnessDefinition = WitnessDefinition.ORACLE
    ) -> MatrixSummary:
        return summarise(self.matrix, judged, definition)


def bundled(judged: Sequence[JudgedProblems]) -> list[JudgedProblems]:
    return [each for each in judged if not each.problem.row.lowering]


def models(judged: Sequence[JudgedProblems]) -> list[JudgedProblems]:
    return [each for each in judged if each.problem.row.lowering]


def at_level(judged: Sequence[JudgedProblems], level: str) -> list[JudgedProblems]:
    return [each for each in judged if level_of(each.problem) == level]


def protocol(name: str, tolerance: float | None = None, tf32: str | None = None) -> Checker:
    [checker] = rescored(checkers_named(name), tolerance, tolerance, tf32)
    return checker


def results(benchmark: str) -> Any:
    """None if it has not been run."""
    path = BENCHMARKS / "results" / f"{benchmark}.json"
    return json.loads(path.read_text("utf-8")) if path.exists() else None
