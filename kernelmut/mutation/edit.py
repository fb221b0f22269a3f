"""One rule applied at one site, as a splice of text."""

import difflib
import itertools
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass

from kernelmut.support.hashing import digest
from kernelmut.support.languages import Language, language_of

_ID_DIGITS = 10


@dataclass(frozen=True)
class Edit:
    """One rule applied at one site.

    Lines and columns count from 1, and `start` and `end` are character offsets.
    """

    id: str
    rule: str
    family: str
    file: str
    function: str  # The top-level function, `Class.method` or C++ function; empty outside any function.
    in_kernel: bool
    line: int
    column: int
    function_line: int  # The line of `function`'s `def`, or its first line in C++; 0 outside any function.
    statement_line: int
    start: int
    end: int
    replacement: str
    before: str  # The affected lines in full, dedented for display.
    after: str
    call_site: str | None = None  # In a lowered model, the one call that it changes.

    @property
    def language(self) -> Language:
        return language_of(self.rule)

    def apply(self, source: str) -> str:
        """The mutant of `source`, which must be the text that this edit was found in."""
        return source[: self.start] + self.replacement + source[self.end :]


class EditIds:
    """Gives the edits of one file their ids, which hash an edit's content and never its position."""

    def __init__(self) -> None:
        self._taken: set[str] = set()
        self._occurrences: dict[tuple[str, ...], Iterator[int]] = defaultdict(itertools.count)

    def new(self, *content: str) -> str:
        """A new edit's id. Identical edits in one function are told apart by their order."""
        candidates = (digest(*content, occurrence)[:_ID_DIGITS] for occurrence in self._occurrences[content])
        chosen = next(candidate for candidate in candidates if candidate not in self._taken)
        self._taken.add(chosen)
        return chosen


def unified_diff(edit: Edit, source: str, context: int = 3) -> str:
    """The edit as a unified diff, with `context` unchanged lines on either side."""
    before, after = (text.removesuffix("\n").split("\n") for text in (source, edit.apply(source)))
    lines = difflib.unified_diff(before, after, edit.file, edit.file, n=context, lineterm="")
    return "".join(f"{line}\n" for line in lines)
