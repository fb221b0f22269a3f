"""What the example's integer options mean to the reference."""

from dataclasses import replace

import torch

from kernelmut.workflows.infer.draft import Draft
from kernelmut.workflows.infer.worker.trials import SchemaTrials

_LEAST_SIZE = 3
"""A smaller number is taken for an axis or a mode, and not for a size."""


def ignored_numbers(trials: SchemaTrials, draft: Draft) -> list[str]:
    """The integer options that do not affect the reference.

    Such a number may tell the kernel something about the sizes, such as how many blocks they make. A wrong
    answer at other sizes then proves nothing.
    """

    def is_ignored(name: str, value: int) -> bool:
        def answers(option: int) -> list[torch.Tensor]:
            changed = replace(draft, options={**draft.options, name: option})
            _, reference, inputs = trials.functions(changed)
            return [y.double() for y in reference(*inputs)]

        def compare() -> bool:
            own = answers(value)
            return all(all(map(torch.equal, own, answers(other))) for other in (1, 2 * value))

        return trials.attempt(compare, "ignored", draft, name) is True

    numbers = {
        name: each for name, each in draft.options.items() if type(each) is int and each >= _LEAST_SIZE
    }
    return [name for name, value in numbers.items() if is_ignored(name, value)]
