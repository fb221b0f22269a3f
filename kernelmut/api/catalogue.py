"""What kernelmut comes with, as lists of plain records."""

from collections.abc import Callable
from typing import Any

from kernelmut.errors import match_name
from kernelmut.spec.protocols.protocol_file import built_in_protocols
from kernelmut.spec.protocols.suite import read_suite, shipped_suites
from kernelmut.spec.targets.target import bundled_targets

Entries = list[dict[str, Any]]


def _rules() -> Entries:
    from kernelmut.mutation.catalogue import fault_rules

    return [
        {"name": rule.id, "language": rule.language.value, "family": rule.family, "mistake": rule.mistake}
        for rule in fault_rules()
    ]


def _substrates() -> Entries:
    entries: dict[str, dict[str, Any]] = {}
    for target in bundled_targets():
        name = target.substrate.name
        entries.setdefault(name, {"name": name, "file": target.path.name, "problems": []})["problems"].append(
            target.id
        )
    return [entries[name] for name in sorted(entries)]


def _problems() -> Entries:
    return [
        {
            "name": target.id,
            "title": target.problem.title,
            "substrate": target.substrate.name,
            "sizes": dict(official.sizes),
            "options": target.options,
        }
        for target in bundled_targets()
        if (official := target.problem.official.get("current"))
    ]


def _protocols() -> Entries:
    return [
        {
            "name": name,
            "description": each.description,
            "upstream": each.upstream,
            "caveat": each.caveat,
            "leaves_out": each.leaves_out,
        }
        for name, each in built_in_protocols().items()
    ]


def _suites() -> Entries:
    return [
        {
            "name": suite.name,
            "inputs": sum(map(len, suite.problems.values())),
            "description": suite.description,
        }
        for suite in map(read_suite, shipped_suites().values())
    ]


_CATALOGUES: dict[str, Callable[[], Entries]] = {
    "rules": _rules,
    "substrates": _substrates,
    "problems": _problems,
    "protocols": _protocols,
    "suites": _suites,
}


def catalogue(kind: str) -> Entries:
    """The bundled `rules`, `substrates`, `problems`, `protocols` or `suites`. Each entry has a `name`."""
    return _CATALOGUES[match_name("catalogue", kind, _CATALOGUES)]()
