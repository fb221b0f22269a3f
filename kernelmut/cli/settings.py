"""Defaults for any command's options and arguments, from `[tool.kernelmut]` in pyproject.toml."""

import itertools
import os
import shlex
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import Any

import typer

from kernelmut.cli.parameters import Parameter
from kernelmut.support.toml_document import Place, Reader, Shape, TomlDocument, flag, list_of, number, whole

_TABLE = ("tool", "kernelmut")
_DIFFER_BY_COMMAND = ("out", "format", "baseline", "target", "tolerance")
_TAKE_AN_EXPRESSION = ("-k", "-m")
"""The options of pytest whose value is never a path, even if a file has that name."""


def find_settings() -> Path | None:
    """The nearest pyproject.toml with a `[tool.kernelmut]` table, up to the repository's root."""
    try:
        folder = Path.cwd()
    except FileNotFoundError:
        return None
    for each in (folder, *folder.parents):
        path = Path(os.path.relpath(each / "pyproject.toml"))
        # A file that does not parse is an error, since it may hold a CI gate such as `fail-under`.
        if os.path.isfile(path) and TomlDocument(path).at(_TABLE) is not None:  # noqa: PTH113
            return path
        if os.path.exists(each / ".git"):  # noqa: PTH110
            break
    return None


class Settings:
    """The `[tool.kernelmut]` table of one file. Every key is validated, whichever command runs."""

    def __init__(self, path: Path, commands: Mapping[str, Sequence[Parameter]]) -> None:
        self.path = path
        self._document = TomlDocument(path)
        self._commands = commands
        shared = {each.key for own in commands.values() for each in own if _may_be_shared(each)}
        shape: dict[str, Shape] = dict.fromkeys(sorted(shared), _as_written)
        for name, own in commands.items():
            if name not in shared or isinstance(self._document.at((*_TABLE, name)), dict):
                shape[name] = {each.key: _reader(each) for each in own}
        table = self._document.at(_TABLE)
        self._table: dict[str, Any] = {} if table is None else self._document.read(shape, _TABLE)
        for key in self._table.keys() & set(_DIFFER_BY_COMMAND):
            if shape[key] is _as_written:
                advice = "so it belongs in a table such as [tool.kernelmut.synth]"
                self._document.refuse(
                    (*_TABLE, key), f"'{key}' means something else to each command, {advice}"
                )

    def defaults(self, command: str, given: Collection[str], context: Any) -> dict[Parameter, Any]:
        """The settings for a command's parameters, except those `given` on the command line."""
        parameters = self._commands[command]
        places = {each.key: place for each in parameters if (place := self._place_of(each))}
        return {
            each: self._value(each, places[each.key], context)
            for each in parameters
            if each.key in places and each.key not in given
        }

    def targets_have_a_suite(self, command: str) -> bool:
        """Whether this command's `targets` setting is the one that `audit` uses with a `pytest` setting."""
        own, audits = (
            {each.key: self._place_of(each) for each in self._commands[name]} for name in (command, "audit")
        )
        return bool(audits["pytest"]) and own.get("targets") == audits["targets"]

    def _place_of(self, parameter: Parameter) -> Place:
        own = self._table.get(parameter.command)
        if isinstance(own, dict) and parameter.key in own:
            return (*_TABLE, parameter.command, parameter.key)
        is_shared = _may_be_shared(parameter) and parameter.key not in _DIFFER_BY_COMMAND
        return (*_TABLE, parameter.key) if is_shared and parameter.key in self._table else ()

    def _value(self, parameter: Parameter, place: Place, context: Any) -> Any:
        read = self._document.read(_reader(parameter), place)
        value = (
            [self._located(parameter, each) for each in read]
            if parameter.is_list
            else self._located(parameter, read)
        )
        try:
            parameter.declared.process_value(context, value)
        except typer.BadParameter as error:
            self._document.refuse(place, f"{parameter.key}: {error.message}")
        return value

    def _located(self, parameter: Parameter, value: Any) -> Any:
        """A setting's value, with any path resolved from the settings file's folder."""
        folder = self.path.parent
        if parameter.kind is Path:
            return str(folder / os.path.expanduser(value))  # noqa: PTH111
        if not parameter.may_be_path or folder == Path() or not value:
            return value
        if parameter.key == "pytest":
            return self._located_arguments(parameter, value)
        return self._located_name(parameter, value)

    def _located_arguments(self, parameter: Parameter, arguments: str) -> str:
        try:
            words = shlex.split(arguments)
        except ValueError:
            # Leave malformed arguments for the command to report.
            return arguments
        return shlex.join(
            word if not word or before in _TAKE_AN_EXPRESSION else self._located_name(parameter, word)
            for before, word in itertools.pairwise(["", *words])
        )

    def _located_name(self, parameter: Parameter, value: str) -> str:
        folder = self.path.parent
        # The value may be `checks.py:check`. Unlike `Path.exists`, this does not raise on an overlong name.
        is_path = os.path.exists(folder / value.partition(":")[0])  # noqa: PTH110
        if is_path and value.casefold() not in map(str.casefold, parameter.known_values()):
            return str(folder / value)
        return value


def as_typed(defaults: Mapping[Parameter, Any]) -> str:
    """Settings as the command-line words that would have had the same effect."""
    words: list[str] = []
    for parameter, value in defaults.items():
        name = [f"--{parameter.key}"] if parameter.is_option else []
        if parameter.kind is bool:
            words += name if value else []
        else:
            words += (
                word for each in (value if parameter.is_list else [value]) for word in (*name, str(each))
            )
    return shlex.join(words)


def _may_be_shared(parameter: Parameter) -> bool:
    return parameter.is_option or parameter.key == "targets"


def _reader(parameter: Parameter) -> Reader:
    readers: dict[type, Reader] = {bool: flag, int: whole(-(2**63)), float: number()}
    one = readers.get(parameter.kind, _text)
    return list_of(one, may_be_empty=True) if parameter.is_list else one


def _text(value: Any) -> str:
    if type(value) not in (str, int, float):
        raise ValueError("text")
    return str(value)


def _as_written(value: Any) -> Any:
    """Accept a shared setting as it is. Each command that takes it validates it."""
    if isinstance(value, dict):
        raise ValueError("a value or a list of them")
    return value
