"""Each command's options and arguments, read from its Typer declaration, for settings and completion."""

import inspect
import re
import types
import typing
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from kernelmut.api.catalogue import catalogue
from kernelmut.api.check import CHECK_CLAIMS
from kernelmut.api.report import SUFFIXES
from kernelmut.spec.protocols.protocol_file import named_files
from kernelmut.spec.protocols.suite import shipped_suites
from kernelmut.spec.targets.target import bundled_targets, names_selecting, problem_order
from kernelmut.support.languages import Language

_CHOICES = re.compile(r"[a-z][\w-]*(\|[a-z][\w-]*)+")

_PATH_METAVAR = re.compile("FILE|DIR|PATH|ARGS")
_NAME_OR_PATH = ("protocol", "against", "baseline", "reference")


@dataclass(frozen=True)
class Parameter:
    """One option or argument of a command."""

    command: str
    declared: Any
    """Typer's own record, whose class differs between its versions."""
    kind: type
    is_list: bool

    @property
    def name(self) -> str:
        return str(self.declared.name)

    @property
    def is_option(self) -> bool:
        return bool(self.declared.param_type_name == "option")

    @property
    def key(self) -> str:
        """An option's first long flag without its dashes, or an argument's name."""
        flags: list[str] = [flag[2:] for flag in self.declared.opts if flag.startswith("--")]
        return flags[0] if flags else self.name.replace("_", "-")

    @property
    def may_be_path(self) -> bool:
        says_so = _PATH_METAVAR.search(self.declared.metavar or "")
        return self.kind is str and (not self.is_option or self.key in _NAME_OR_PATH or bool(says_so))

    def known_values(self) -> list[str]:
        """The names that the parameter accepts. It may accept paths besides."""
        if _CHOICES.fullmatch(metavar := self.declared.metavar or ""):
            return metavar.split("|")
        names = _NAMES.get(f"{self.command} {self.key}") or _NAMES.get(self.key)
        return list(names()) if names and self.kind is str else []


def parameters_of(name: str, command: Any) -> list[Parameter]:
    """A command's options and arguments, with their Python types."""
    hints = typing.get_type_hints(inspect.unwrap(command.callback))
    return [
        Parameter(name, each, *_kind_of(hints[each.name])) for each in command.params if each.name in hints
    ]


def _kind_of(hint: Any) -> tuple[type, bool]:
    if typing.get_origin(hint) in (types.UnionType, typing.Union):
        return _kind_of(typing.get_args(hint)[0])
    if typing.get_origin(hint) is list:
        return _kind_of(typing.get_args(hint)[0])[0], True
    return hint if hint in (bool, int, float, Path) else str, False


def _checkers() -> list[str]:
    return [*named_files(), *shipped_suites()]


def _targets() -> list[str]:
    targets = [each for language in Language for each in bundled_targets(language)]
    names = {name for each in targets for name in names_selecting(each.id, each.substrate.name)}
    return sorted(names, key=problem_order)


def _of_rules(field: str) -> Callable[[], Iterable[str]]:
    return lambda: dict.fromkeys(rule[field] for rule in catalogue("rules"))


_NAMES: dict[str, Callable[[], Iterable[str]]] = {
    **dict.fromkeys(("protocol", "against", "compare first", "compare second", "ladder baseline"), _checkers),
    **dict.fromkeys(("targets", "target", "problem", "check reference"), _targets),
    "report format": lambda: SUFFIXES,
    "claim": lambda: CHECK_CLAIMS,
    "rule": _of_rules("name"),
    "family": _of_rules("family"),
    "list kind": lambda: ("rules", "substrates", "problems", "protocols", "suites"),
}
