"""One rule applied at one site, as a splice of text."""

import difflib
from dataclasses import dataclass


@dataclass(frozen=True)
class Edit:
    """One rule applied at one site.

    Lines and columns count from 1, and `start` and `end` are character offsets.
    """

    id: str
    rule: str
    family: str
    file: str
    function: str  # The top-level function or `Class.method`; empty outside any function.
    in_kernel: bool
    line: int
    column: int
    function_line: int  # The line of `function`'s `def` keyword; 0 outside any function.
    statement_line: int
    start: int
    end: int
    replacement: str
    before: str  # The affected lines in full, dedented for display.
    after: str
    call_site: str | None = None  # In a lowered model, the one call that it changes.

    def apply(self, source: str) -> str:
        """The mutant of `source`, which must be the text that this edit was found in."""
        return source[: self.start] + self.replacement + source[self.end :]


def unified_diff(edit: Edit, source: str, context: int = 3) -> str:
    """The edit as a unified diff, with `context` unchanged lines on either side."""
    before, after = (text.removesuffix("\n").split("\n") for text in (source, edit.apply(source)))
    lines = difflib.unified_diff(before, after, edit.file, edit.file, n=context, lineterm="")
    return "".join(f"{line}\n" for line in lines)
