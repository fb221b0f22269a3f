"""Find the checker that a user names."""

from collections.abc import Iterable
from pathlib import Path

from kernelmut.errors import InputError, match_name
from kernelmut.protocols.protocol import Protocol, built_in_protocols
from kernelmut.protocols.suite import Suite, read_suite, shipped_suites

Checker = Protocol | Suite


def find_checkers(names: Iterable[str | Path]) -> list[Checker]:
    """Each name is a built-in protocol, a shipped suite, or the path of a suite."""
    checkers: list[Checker] = []
    for checker in map(_find_checker, names):
        if checker not in checkers:
            checkers.append(checker)
    return checkers


def _find_checker(name: str | Path) -> Checker:
    protocols, suites = built_in_protocols(), shipped_suites()
    if str(name) not in protocols | suites and (Path(name).suffix == ".json" or Path(name).is_file()):
        if Path(name).suffix == ".toml":
            raise InputError(f"{name}: only a suite can be given as a file, and protocols by their names")
        return read_suite(Path(name))
    known = match_name("protocol", str(name), [*protocols, *suites])
    return protocols[known] if known in protocols else read_suite(suites[known])
