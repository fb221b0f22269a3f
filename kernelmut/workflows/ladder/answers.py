"""Saved prompts and answers, as JSON."""

import json
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated, Any, Self

from pydantic import Field, StrictInt, model_validator

from kernelmut.support.files import write_atomically
from kernelmut.support.stored import FileFormat, Stored
from kernelmut.workflows.ladder.completions import SERVER_FAILURES

ANSWERS_FORMAT_VERSION = 1
MODEL_RUNGS = ("R1", "R2", "R3")
MOST_INPUTS = 100


@dataclass
class Exchange:
    """One prompt, and the model's answer if it was asked."""

    prompt: str
    answer: str | None = None
    """The model's text as it came, or None until it has been asked."""
    request: dict[str, Any] = field(default_factory=dict)
    """What an endpoint was sent besides the prompt, such as a temperature."""
    finish_reason: str | None = None

    @property
    def is_answered(self) -> bool:
        """Whether there is an answer. Text that a server failure cut short does not count."""
        return self.answer is not None and self.finish_reason not in SERVER_FAILURES


@dataclass
class ProblemAnswers:
    """One problem's part of the file."""

    shown: list[str]
    """The mutants in R3's prompt, which no rung is scored on."""
    rungs: dict[str, Exchange]

    @property
    def answered(self) -> dict[str, str]:
        return {rung: each.answer or "" for rung, each in self.rungs.items() if each.is_answered}


@dataclass
class Answers:
    """The file of prompts and answers of one model."""

    model: str | None
    inputs: int
    seed: int
    problems: dict[str, ProblemAnswers] = field(default_factory=dict)

    @property
    def answered_rungs(self) -> list[str]:
        return [rung for rung in MODEL_RUNGS if any(rung in each.answered for each in self.problems.values())]

    def save(self, path: Path) -> None:
        problems = {
            problem: _StoredProblem(
                shown=each.shown,
                rungs={
                    rung: _StoredExchange(
                        prompt=e.prompt, answer=e.answer, request=e.request, finish_reason=e.finish_reason
                    )
                    for rung, e in each.rungs.items()
                },
            )
            for problem, each in self.problems.items()
        }
        stored = _StoredAnswers.model_construct(
            format_version=ANSWERS_FORMAT_VERSION,
            model=self.model,
            inputs=self.inputs,
            seed=self.seed,
            problems=problems,
        )
        write_atomically(path, (json.dumps(stored.model_dump(), indent=1) + "\n").encode())


class _StoredExchange(Stored):
    prompt: str
    answer: str | None = None
    request: dict[str, Any] | None = None
    finish_reason: str | None = None


class _StoredProblem(Stored):
    shown: list[str]
    rungs: dict[str, _StoredExchange]

    @model_validator(mode="after")
    def _has_known_rungs(self) -> Self:
        if unknown := self.rungs.keys() - MODEL_RUNGS:
            raise ValueError(f"'{min(unknown)}' is not one of the rungs {', '.join(MODEL_RUNGS)}")
        return self


class _StoredAnswers(Stored):
    format_version: StrictInt
    model: str | None = None
    inputs: Annotated[StrictInt, Field(ge=1, le=MOST_INPUTS)]
    seed: StrictInt
    problems: dict[str, _StoredProblem]


_FORMAT = FileFormat("a usable file of answers", _StoredAnswers, ANSWERS_FORMAT_VERSION)


def read_answers(path: Path) -> Answers:
    """Read a file that `Answers.save` wrote, and that a user may have filled in."""
    stored = _FORMAT.read(path)
    answers = Answers(stored.model, stored.inputs, stored.seed)
    for problem, each in stored.problems.items():
        exchanges = {
            rung: Exchange(e.prompt, e.answer, e.request or {}, e.finish_reason)
            for rung, e in each.rungs.items()
        }
        answers.problems[problem] = ProblemAnswers(each.shown, exchanges)
    if answers.answered_rungs and not (answers.model or "").strip():
        raise _FORMAT.refusal(path, "'model' must name the model that gave them")
    return answers
