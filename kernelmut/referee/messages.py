"""What passes between the referee and its worker. Nothing here needs torch."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from kernelmut.execution.messages import Duty, Errand

Findings = dict[str, Any]
"""Some fields of a `Ruling`. Later ones replace earlier ones."""


@dataclass(frozen=True)
class ExamineTask(Errand):
    """The worker answers with `Findings` as it makes them, and last with `Clean` if it can be used again."""

    path: Path

    def answers(self, duty: Duty) -> Iterator[object]:
        from kernelmut.referee.worker import serve

        return serve(self.path, duty)


class Clean:
    """The problem left nothing behind in its worker."""
