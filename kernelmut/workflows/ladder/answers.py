"""Saved prompts and answers, as JSON. docs/ladder.md describes the format."""

import json
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, TypeVar

from kernelmut.errors import InputError
from kernelmut.support import user_files
from kernelmut.support.files import write_atomically
from kernelmut.workflows.ladder.completions import SERVER_FAILURES

ANSWERS_FORMAT_VERSION = 1
MODEL_RUNGS = ("R1", "R2", "R3")
MOST_INPUTS = 100
_Value = TypeVar("_Value")


@dataclass
class Exchange:
    prompt: str
    answer: str | None = None
    """The model's text as it came, or None until it has been asked."""
    request: dict[str, Any] = field(default_factory=dict)
    """What an endpoint was sent besides the prompt, such as a temperature."""
    finish_reason: str | None = None

    @property
    def is_answered(self) -> bool:
        """A text that the server broke off is no answer, whoever saved it."""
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
    model: str | None
    inputs: int
    seed: int
    problems: dict[str, ProblemAnswers] = field(default_factory=dict)

    @property
    def answered_rungs(self) -> list[str]:
        return [rung for rung in MODEL_RUNGS if any(rung in each.answered for each in self.problems.values())]

    def save(self, path: Path) -> None:
        data = {"format_version": ANSWERS_FORMAT_VERSION, **asdict(self)}
        write_atomically(path, (json.dumps(data, indent=1) + "\n").encode())


def read_answers(path: Path) -> Answers:
    data = user_files.read_json(path)
    try:
        if (version := _field(data, "format_version", int)) > ANSWERS_FORMAT_VERSION:
            raise ValueError(f"it has format {version}, newer than this kernelmut reads")
        answers = Answers(
            _optional(data, "model", str),
            _field(data, "inputs", int),
            _field(data, "seed", int),
            {problem: _sheet(sheet) for problem, sheet in _field(data, "problems", dict).items()},
        )
        if not 1 <= answers.inputs <= MOST_INPUTS:
            raise ValueError(f"'inputs' must be from 1 to {MOST_INPUTS}")
        if answers.answered_rungs and not (answers.model or "").strip():
            raise ValueError("'model' must name the model that gave them")
    except ValueError as error:
        raise InputError(f"{path} is not a usable file of answers: {error}") from error
    return answers


def _sheet(data: object) -> ProblemAnswers:
    shown, rungs = _field(data, "shown", list), _field(data, "rungs", dict)
    if not all(isinstance(mutant, str) for mutant in shown):
        raise ValueError("'shown' must list mutants' ids")
    if unknown := rungs.keys() - MODEL_RUNGS:
        raise ValueError(f"'{min(unknown)}' is not one of the rungs {', '.join(MODEL_RUNGS)}")
    exchanges = {
        rung: Exchange(
            _field(each, "prompt", str),
            _optional(each, "answer", str),
            _optional(each, "request", dict) or {},
            _optional(each, "finish_reason", str),
        )
        for rung, each in rungs.items()
    }
    return ProblemAnswers(shown, exchanges)


def _field(data: object, name: str, kind: type[_Value]) -> _Value:
    if (value := _optional(data, name, kind)) is None:
        raise ValueError(f"it lacks '{name}'")
    return value


def _optional(data: object, name: str, kind: type[_Value]) -> _Value | None:
    value = data.get(name) if isinstance(data, dict) else None
    if value is not None and type(value) is not kind:
        wanted = {int: "a whole number", str: "a string", list: "a list", dict: "an object"}[kind]
        raise ValueError(f"'{name}' must be {wanted}")
    return value
