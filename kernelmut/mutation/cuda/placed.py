"""A CUDA source, and where its characters lie in the file that holds it."""

import bisect
import itertools
import re
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

from kernelmut.mutation.cuda.literals import Piece, Text, is_hole, rewritten
from kernelmut.mutation.cuda.sites import Source


@dataclass(frozen=True)
class PlacedSource:
    """A CUDA source in a file: either all of a CUDA file, or a string in a Python file."""

    source: Source
    file_text: str
    pieces: Sequence[Piece] | None = None

    @classmethod
    def of_file(cls, text: str) -> "PlacedSource":
        return cls(Source(text), text)

    @classmethod
    def in_python(cls, text: Text, file_text: str) -> "PlacedSource":
        # A hole on a line of its own stands for whole statements, and would not parse as an identifier.
        cuda = re.sub(
            r"(?m)^[ \t]*\w+[ \t]*$",
            lambda line: " " * len(line[0]) if is_hole(line[0].strip()) else line[0],
            "".join(piece.text for piece in text),
        )
        return cls(Source(cuda), file_text, text)

    def offset(self, at: int) -> int:
        """Where in the file the source's character at this offset lies."""
        return at if self.pieces is None else self.pieces[self._piece_at(at)].start

    def splice(self, start: int, end: int, replacement: str) -> tuple[int, int, str] | None:
        """The splice of the file that makes this splice of the source, or None if there is none."""
        if self.pieces is None:
            return start, end, replacement
        old = self.pieces[self._piece_at(start) : self._piece_at(end - 1) + 1]
        text = rewritten(old, replacement, self.file_text)
        return None if text is None else (old[0].start, old[-1].end, text)

    def _piece_at(self, at: int) -> int:
        return min(bisect.bisect_right(self._ends, at), len(self._ends) - 1)

    @cached_property
    def _ends(self) -> list[int]:
        return list(itertools.accumulate(len(piece.text) for piece in self.pieces or ()))
