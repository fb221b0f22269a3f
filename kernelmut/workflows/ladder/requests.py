"""Lay out the prompts that a file of answers lacks, and put them to a model."""

import time
from collections.abc import Sequence
from pathlib import Path

from kernelmut.errors import IncompleteError, KernelmutError
from kernelmut.workflows.census.cells import Progress
from kernelmut.workflows.ladder.answers import Answers, Exchange, ProblemAnswers
from kernelmut.workflows.ladder.client import Endpoint
from kernelmut.workflows.ladder.faults import FaultSplit
from kernelmut.workflows.ladder.prompts import prompts_for
from kernelmut.workflows.ladder.recipes import answer_schema

_RESUME = "Any answers so far are saved, and the same command resumes"


def add_prompts(answers: Answers, problems: Sequence[FaultSplit]) -> None:
    """Add the prompts that a file lacks.

    Answered prompts, and the mutants chosen for R3, stay as they are.
    """
    for faults in problems:
        sheet = answers.problems.setdefault(
            faults.target.id, ProblemAnswers(faults.choose_shown(answers.seed), {})
        )
        if "R3" not in sheet.answered and len(faults.rows(sheet.shown)) < len(sheet.shown):
            # The kernel has been edited, and some of the chosen mutants no longer exist.
            sheet.shown = faults.choose_shown(answers.seed)
        for rung, prompt in prompts_for(faults.target, answers.inputs, faults.rows(sheet.shown)).items():
            if rung not in sheet.answered:
                sheet.rungs[rung] = Exchange(prompt)


def changed_prompts(answers: Answers, problems: Sequence[FaultSplit]) -> list[str]:
    """Name the answers whose saved prompt differs from today's, as it does after a kernel is edited."""
    return [
        f"{faults.target.id} {rung}"
        for faults in problems
        if (sheet := answers.problems.get(faults.target.id))
        for rung, prompt in prompts_for(faults.target, answers.inputs, faults.rows(sheet.shown)).items()
        if rung in sheet.answered and sheet.rungs[rung].prompt != prompt
    ]


def ask(
    endpoint: Endpoint,
    answers: Answers,
    problems: Sequence[FaultSplit],
    path: Path,
    deadline: float,
    progress: Progress,
) -> None:
    """Put each unanswered prompt to the endpoint on its own, and save each answer at once."""
    due = [
        (faults.target, rung, exchange)
        for faults in problems
        for rung, exchange in answers.problems[faults.target.id].rungs.items()
        if not exchange.is_answered
    ]
    if due:
        # Save first, so that an unwritable file fails before any answer is paid for.
        answers.save(path)
    for done, (target, rung, exchange) in enumerate(due):
        progress("", "answers", done, len(due))
        try:
            if time.monotonic() > deadline:
                raise IncompleteError("the time limit was reached")
            reply = endpoint.ask(exchange.prompt, answer_schema(target, answers.inputs), deadline)
            exchange.answer, exchange.finish_reason, exchange.request = *reply, endpoint.settings
            answers.save(path)
        except KernelmutError as error:
            raise type(error)(f"{target.id} {rung}: {error}. {_RESUME}") from None
        except KeyboardInterrupt:
            raise IncompleteError(f"it was interrupted. {_RESUME}") from None
        progress("", "answers", done + 1, len(due))
