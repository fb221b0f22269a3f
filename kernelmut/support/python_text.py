"""Format generated Python source, escaping untrusted names and strings so that they never run as code."""

import keyword
import math
import re
import textwrap
from collections.abc import Container, Iterable, Sequence
from typing import NamedTuple

from kernelmut.errors import InputError

WIDTH = 88
_UNUSUAL = re.compile(r"[^A-Za-z0-9 .,:;/*+()'_=<>\[\]%&|`@-]")
_DIRECTIVES = re.compile(r"(?i)(coding|noqa|\btype|fmt|ruff|isort)(?=\s*[:=])|noqa")


class BracketGroup(NamedTuple):
    """Items in brackets, printed on one line if they fit, and otherwise one item per line."""

    opening: str
    items: Sequence["Code"]
    closing: str


Code = str | BracketGroup


def call(function: str, *arguments: Code) -> BracketGroup:
    """The code of a call with these arguments."""
    return BracketGroup(f"{function}(", arguments, ")")


def prefixed(prefix: str, code: Code) -> Code:
    """The same code after a prefix, such as `name=`."""
    return prefix + code if isinstance(code, str) else code._replace(opening=prefix + code.opening)


def one_line(code: Code) -> str:
    """Code as one line, however long."""
    if isinstance(code, str):
        return code
    lone = "," if code.opening.rpartition(" ")[2].rpartition("=")[2] == "(" and len(code.items) == 1 else ""
    return code.opening + ", ".join(map(one_line, code.items)) + lone + code.closing


def lines_of(code: Code, indent: int = 0, ending: str = "") -> list[str]:
    """Code as indented lines. A bracket group that is too long gets one item on each line."""
    margin = " " * indent
    if isinstance(code, str) or len(margin + one_line(code) + ending) <= WIDTH:
        return [margin + one_line(code) + ending]
    inner = [line for item in code.items for line in lines_of(item, indent + 4, ",")]
    return [margin + code.opening, *inner, margin + code.closing + ending]


def packed(items: Iterable[str], indent: int) -> list[str]:
    """Items that hold no spaces, such as numbers, joined into the longest runs that fit on a line."""
    lines = textwrap.wrap(
        ", ".join(items), WIDTH - indent - 1, break_long_words=False, break_on_hyphens=False
    )
    return [line.rstrip(",") for line in lines]


def literal(value: object) -> str:
    """Python source for None, a number or a string. NaN and infinity need no import."""
    if isinstance(value, str):
        escaped = value.encode("unicode_escape").decode("ascii")
        return '"' + escaped.replace('"', r"\x22") + '"'
    if isinstance(value, float):
        return repr(float(value)).replace("e+", "e") if math.isfinite(value) else f'float("{float(value)}")'
    if value is None or isinstance(value, bool):
        return repr(value)
    if isinstance(value, int):
        return repr(int(value))
    raise InputError(f"a {type(value).__name__} cannot be written out as a plain value")


def is_name(text: str) -> bool:
    """Whether a text can be used as a variable's name."""
    return text.isascii() and text.isidentifier() and not keyword.iskeyword(text) and text != "__debug__"


def fresh_name(wanted: str, taken: Container[str]) -> str:
    """A lower-case identifier that resembles `wanted` and is not in `taken`."""
    words = re.sub(r"(?<=[a-z0-9])(?=[A-Z][a-z])", "_", wanted)
    name = re.sub(r"[^a-z0-9]+", "_", words.lower()).strip("_")[:60].rstrip("_")
    name = name if is_name(name) and name != "l" else f"x_{name}".rstrip("_")
    numbered = (f"{name}_{number}" for number in range(2, 2**31))
    return name if name not in taken else next(each for each in numbered if each not in taken)


def plain(text: str) -> str:
    """Text made safe for a comment: it cannot end the line, name an encoding or instruct a linter."""
    return _DIRECTIVES.sub(lambda match: match[0][:-1] + "?", _UNUSUAL.sub("?", text))
