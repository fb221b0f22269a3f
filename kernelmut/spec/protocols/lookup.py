"""Find the checker that a user names."""

import dataclasses
from collections.abc import Callable, Iterable
from os import PathLike
from pathlib import Path
from typing import TypeGuard

from kernelmut.errors import InputError, match_name
from kernelmut.spec.protocols.check_function import CheckFunction, locate_function, read_function
from kernelmut.spec.protocols.protocol import Protocol
from kernelmut.spec.protocols.protocol_file import built_in, named_files, read_protocol
from kernelmut.spec.protocols.suite import Suite, read_suite, shipped_suites

Checker = Protocol | Suite
Naming = str | PathLike[str] | Callable[..., object]
"""How a user names a checker.

It is the name or file of a protocol or suite, `file.py:function`, or the function object itself.
"""


def has_tolerance(checker: Checker) -> TypeGuard[Protocol]:
    """Whether a checker is a protocol with atol and rtol settings, and not a suite or a Python function."""
    return isinstance(checker, Protocol) and checker.usual.function is None


def find_checkers(namings: Iterable[Naming]) -> list[Checker]:
    """The checkers that these names, files and functions refer to, without duplicates."""
    checkers: list[Checker] = []
    for checker in map(_find_checker, namings):
        if checker not in checkers:
            checkers.append(checker)
    return checkers


def _find_checker(naming: Naming) -> Checker:
    if callable(naming):
        return _around(locate_function(naming))
    name, known = str(naming), named_files() | shipped_suites()
    file, _, function = name.rpartition(":")
    suffix = Path(name).suffix.casefold()
    if file.casefold().endswith(".py"):
        return _around(read_function(Path(file), function))
    if suffix == ".py":
        raise InputError(f"name the function too, as in {name}:check")
    if suffix == ".toml":
        return read_protocol(Path(name))
    if name not in known and Path(f"{name}.toml").is_file():
        raise InputError(f"unknown protocol '{name}'; did you mean '{name}.toml'?")
    if name not in known and (suffix == ".json" or Path(name).is_file()):
        return read_suite(Path(name))
    name = match_name("protocol", name, known)
    return built_in(name) if name in named_files() else read_suite(known[name])


def _around(function: CheckFunction) -> Protocol:
    """The protocol for a check function, which gets one draw of the problem's official inputs."""
    official = built_in("kernelbench-official").usual
    [draws] = official.inputs
    one_draw = dataclasses.replace(draws, seeds=draws.seeds[:1])
    return Protocol(
        name=f"{function.path.name}:{function.function}",
        usual=dataclasses.replace(official, inputs=[one_draw], function=function, raises_on=frozenset()),
        description=f"The function {function.function} of {function.path.name}",
    )
