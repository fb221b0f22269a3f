"""The text of Python string literals, with each character traced to its place in the file."""

import itertools
import re
import unicodedata
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from kernelmut.support.hashing import digest

_OPENING = re.compile(r"""([a-zA-Z]{0,2})(\"\"\"|'''|"|')|#[^\r\n]*""")
_ESCAPE = re.compile(r"\\(\r\n|[0-7]{1,3}|x[\da-fA-F]{2}|u[\da-fA-F]{4}|U[\da-fA-F]{8}|N\{[^}]*\}|.)", re.S)
_SIMPLE = dict(zip("\\'\"abfnrtv", "\\'\"\a\b\f\n\r\t\v", strict=True))
_HOLE = re.compile(r"hole_[\da-f]{8}_")


class Quoting(NamedTuple):
    """How text is written inside one literal."""

    quote: str
    is_raw: bool
    doubled: str = ""  # The characters that formatting halves: braces, or the percent sign.


class Piece(NamedTuple):
    """One character of a string, or one hole, and the span of the file that gives it.

    A hole is text that is known only at run time. It is read as an identifier.
    """

    text: str
    start: int
    end: int
    quoting: Quoting | None  # None for text that no literal holds, such as the newline between two sources.
    is_movable: bool = True  # False for a hole that is filled by its position, as `%d` is.


Text = Sequence[Piece]


def hole_name(*content: object) -> str:
    """The identifier that stands for a hole."""
    return f"hole_{digest(*content)[:8]}_"


def is_hole(text: str) -> bool:
    return bool(_HOLE.fullmatch(text))


def read_literals(source: str, start: int, end: int) -> Iterator[Piece]:
    """The text of the adjacent string literals between two offsets. An f-string's fields become holes."""
    at = start
    while opening := _OPENING.search(source, at, end):
        at = opening.end()
        if not opening[2]:
            continue
        prefix = opening[1].lower()
        quoting = Quoting(opening[2], "r" in prefix, "{}" * ("f" in prefix))
        while at < end and not source.startswith(quoting.quote, at):
            for piece in _next_pieces(source, at, quoting):
                at = piece.end
                if piece.text:
                    yield piece
        at += len(quoting.quote)


def _next_pieces(source: str, at: int, quoting: Quoting) -> list[Piece]:
    char = source[at]
    if char == "\r":
        return [Piece("\n", at, at + 1 + source.startswith("\r\n", at), quoting)]
    if char in quoting.doubled:
        if source[at + 1] == char:
            return [Piece(char, at, at + 2, quoting)]
        end = _end_of_field(source, at)
        return [Piece(hole_name("".join(source[at:end].split())), at, end, quoting)]
    if escape := _ESCAPE.match(source, at):
        value = None if quoting.is_raw else _unescaped(escape[1])
        if value is not None:
            return [Piece(value, at, escape.end(), quoting)]
        if escape[1] in "\\'\"":
            return [Piece(char, at, at + 1, quoting), Piece(escape[1], at + 1, at + 2, quoting)]
    return [Piece(char, at, at + 1, quoting)]


def _unescaped(code: str) -> str | None:
    """The value of what follows a backslash, or None if Python keeps the backslash."""
    if code[0] in "\r\n":
        return ""
    if code[0] in "01234567":
        return chr(int(code, 8))
    if len(code) > 1:
        return unicodedata.lookup(code[2:-1]) if code[0] == "N" else chr(int(code[1:], 16))
    return _SIMPLE.get(code)


def _end_of_field(source: str, start: int) -> int:
    depth = 0
    for found in re.compile(r"""[{}]|'[^'\n]*'|"[^"\n]*\"""").finditer(source, start):
        depth += {"{": 1, "}": -1}.get(found[0], 0)
        if not depth:
            return found.end()
    return len(source)


def rewritten(old: Text, new: str, source: str) -> str | None:
    """The file's text that makes a stretch of a string read as `new`. None if the literal cannot hold it.

    It takes the place of the file from the first piece's start to the last one's end, on as many lines.
    """
    quoting = old[0].quoting
    neighbours = list(itertools.pairwise(old))
    if quoting is None or any(b.start < a.end or b.quoting is None for a, b in neighbours):
        return None
    holes = {piece.text: source[piece.start : piece.end] for piece in old if is_hole(piece.text)}
    fixed = [piece.text for piece in old if not piece.is_movable]
    named = _HOLE.findall(new)
    if not holes.keys() >= set(named) or [name for name in named if name in fixed] != fixed:
        return None
    if holes and any(piece.quoting != quoting for piece in old):
        return None
    written = (source[piece.start : piece.end] for piece in old if piece.text == "\n")
    line_breaks = [text for text in written if text[0] in "\r\n"]
    escaped = _escaped(new, quoting, line_breaks)
    if escaped is None:
        return None
    # What lies between the pieces stays: quotes between adjacent literals, and escaped line breaks.
    between = "".join(source[a.end : b.start] for a, b in neighbours)
    text = _HOLE.sub(lambda found: holes[found[0]], escaped) + between
    return text if text.count("\n") == source.count("\n", old[0].start, old[-1].end) else None


def _escaped(text: str, quoting: Quoting, line_breaks: list[str]) -> str | None:
    """`text` as the literal writes it. Its first newlines become `line_breaks`, and the rest escapes."""
    for char in quoting.doubled:
        text = text.replace(char, char * 2)
    mark = quoting.quote[0]
    closes = quoting.quote in text or text.startswith(mark) or text.endswith(mark)
    if line_breaks and len(quoting.quote) == 1:
        return None
    if not quoting.is_raw:
        text = text.replace("\\", "\\\\")
        text = text.replace(mark, f"\\{mark}") if closes else text
    elif closes or text.count("\n") > len(line_breaks):
        return None
    remaining = iter(line_breaks)
    return re.sub("\n", lambda _: next(remaining, "\\n"), text)
