"""A TOML file, checked against the keys that it may have. Each error names its line."""

import bisect
import contextlib
import difflib
import math
import re
import tomllib
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NoReturn

from kernelmut.errors import InputError, folded
from kernelmut.support import user_files

Place = tuple[str | int, ...]
Reader = Callable[[Any], Any]
"""A function that validates and converts one value. Its `ValueError` says what the value must be."""
_TOKEN = re.compile(
    r'"""(?:\\.|[^\\])*?"{3,5}|"(?:\\.|[^"\\])*"' r"|'''.*?'{3,5}|'[^']*'|#[^\n]*|[][{}\n]", re.DOTALL
)


@dataclass(frozen=True)
class Each:
    """The schema of a repeated entry.

    Given a mapping, it describes a list of tables with those keys. Given a reader, it describes one table
    with arbitrary keys, whose values all go through that reader.
    """

    keys: "Mapping[str, Shape] | Reader"


Shape = Mapping[str, "Shape"] | Each | Reader


class TomlDocument:
    """A parsed TOML file, which validates its keys and can name the line of each."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._text = user_files.read_text(path, "TOML")
        self._data = user_files.parse_toml(self._text, path)

    def read(self, shape: Shape, place: Place = ()) -> Any:
        """Validate and convert the whole file, or its value at `place`. Keys are spelt as in `shape`."""
        return self._read(self.at(place), shape, place)

    def at(self, place: Place) -> Any:
        """The unvalidated value at `place`, or None if the file has none."""
        return _at(self._data, place)

    def require_format(self, known: int) -> None:
        """Raise if the file's format is newer than `known`.

        Call this before `read`, since a newer format may have keys that `read` would reject.
        """
        if isinstance(version := self.at(("format_version",)), int) and version > known:
            self.refuse(("format_version",), f"it has format {version}, newer than this kernelmut reads")

    def refuse(self, place: Place, problem: str) -> NoReturn:
        raise InputError(f"{self.path}:{self._line(place)}: {problem}")

    def _read(self, value: Any, shape: Shape, place: Place) -> Any:
        name = ".".join(part for part in place if isinstance(part, str))
        if callable(shape):
            try:
                return shape(value)
            except ValueError as error:
                self.refuse(place, f"{name} must be {error}, not {value!r}")
        if isinstance(shape, Each) and not callable(shape.keys):
            if not isinstance(value, list):
                self.refuse(place, f"{name} must be a list of tables, each headed [[{name}]]")
            return [self._read(item, shape.keys, (*place, at)) for at, item in enumerate(value)]
        if not isinstance(value, dict):
            self.refuse(place, f"{name} must be a table, not {value!r}")
        shapes = dict.fromkeys(value, shape.keys) if isinstance(shape, Each) else shape
        written: dict[str, str] = {}
        for key in value:
            if (meant := _key_among(shapes, key)) is None:
                nearest = difflib.get_close_matches(key.casefold(), shapes, n=1)
                hint = f"did you mean '{nearest[0]}'?" if nearest else f"the keys are {', '.join(shapes)}"
                self.refuse((*place, key), f"unknown key '{key}'{f' in [{name}]' if name else ''}; {hint}")
            if written.setdefault(meant, key) != key:
                self.refuse((*place, key), f"'{written[meant]}' and '{key}' are one key, given twice")
        return {meant: self._read(value[key], shapes[meant], (*place, key)) for meant, key in written.items()}

    def _line(self, place: Place) -> int:
        """The line number of a key.

        `tomllib` keeps no positions, so this searches for the longest prefix of the file that lacks the key.
        """
        while self.at(place) is None:
            place = place[:-1]
        ends = [0, *_statement_ends(self._text)]
        first = bisect.bisect(
            ends, False, key=lambda end: _at(tomllib.loads(self._text[:end]), place) is not None
        )
        return self._text.count("\n", 0, ends[max(0, first - 1)]) + 1


def _statement_ends(text: str) -> Iterator[int]:
    """Where valid TOML can be cut: after each line that ends outside any string or bracket."""
    depth = 0
    for token in _TOKEN.finditer(text):
        depth += (token[0] in ("[", "{")) - (token[0] in ("]", "}"))
        if token[0] == "\n" and not depth:
            yield token.end()
    yield len(text)


def _key_among(keys: Collection[str], key: str) -> str | None:
    """The entry of `keys` that matches `key`, ignoring letter case and `-` versus `_`, or None."""
    if key in keys:
        return key
    return next(
        (each for each in keys if folded(each).replace("-", "_") == folded(key).replace("-", "_")), None
    )


def _at(data: Any, place: Place) -> Any:
    for part in place:
        if isinstance(part, str):
            data = data.get(_key_among(data, part)) if isinstance(data, dict) else None
        else:
            data = data[part] if isinstance(data, list) and part < len(data) else None
    return data


def of_type(kind: type, called: str) -> Reader:
    """A reader that accepts only values of this type."""

    def read(value: Any) -> Any:
        if type(value) is not kind:
            raise ValueError(called)
        return value

    return read


def flag(value: Any) -> bool:
    """Read true or false, also in quotes."""
    if type(value) not in (bool, str) or folded(str(value)) not in ("true", "false"):
        raise ValueError("true or false")
    return folded(str(value)) == "true"


def number(least: float = -math.inf, most: float = math.inf) -> Reader:
    """A reader of a number within these bounds, also in quotes."""
    bounds = f" from {least:g} to {most:g}" if most < math.inf else f" of at least {least:g}"

    def read(value: Any) -> float:
        with contextlib.suppress(ValueError, TypeError, OverflowError):
            if not isinstance(value, bool) and math.isfinite(float(value)) and least <= float(value) <= most:
                return float(value)
        raise ValueError("a number" + (bounds if least > -math.inf else ""))

    return read


def whole(least: int, most: int = 2**63 - 1) -> Reader:
    """A reader of a whole number within these bounds, also in quotes or written as 1e6."""

    def read(value: Any) -> int:
        with contextlib.suppress(ValueError):
            value = (
                (int(value) if value.strip().isdecimal() else float(value)) if type(value) is str else value
            )
        if type(value) is float and value.is_integer() and abs(value) <= 2**53:
            value = int(value)
        if type(value) is not int or not least <= value <= most:
            raise ValueError(f"a whole number from {least} to {most:,}")
        return value

    return read


def choice(*words: str) -> Reader:
    """A reader of one of these words, in any letter case."""

    def read(value: Any) -> str:
        if not isinstance(value, str) or folded(value) not in words:
            raise ValueError(f"one of {', '.join(map(repr, words))}" if words[1:] else repr(words[0]))
        return folded(value)

    return read


def list_of(item: Reader, *, may_be_empty: bool = False) -> Reader:
    """A reader of a list whose entries `item` reads. A single value counts as a list of one."""

    def read(value: Any) -> tuple[Any, ...]:
        if value == [] and not may_be_empty:
            raise ValueError("a list that is not empty")
        try:
            return tuple(map(item, value if isinstance(value, list) else [value]))
        except ValueError as error:
            raise ValueError(f"a list, each entry {error}") from error

    return read


def either(*readers: Reader) -> Reader:
    """A reader that tries these readers in turn."""

    def read(value: Any) -> Any:
        wanted = []
        for reader in readers:
            try:
                return reader(value)
            except ValueError as error:
                wanted.append(str(error))
        raise ValueError("; or ".join(wanted))

    return read
