"""What kernelmut comes with, as lists of plain records."""

from collections.abc import Callable
from typing import Any

from kernelmut.errors import match_name
from kernelmut.spec.protocols.protocol_file import built_in_protocols
from kernelmut.spec.protocols.suite import read_suite, shipped_suites
from kernelmut.spec.targets.target import BUNDLED_PREFIX, bundled_targets, substrate_name
from kernelmut.support.languages import Language, language_named

Entries = list[dict[str, Any]]


def _rules(language: Language | None) -> Entries:
    from kernelmut.mutation.catalogue import fault_rules

    return [
        {"name": rule.id, "language": rule.language.value, "family": rule.family, "mistake": rule.mistake}
        for rule in fault_rules(language)
    ]


def _substrates(language: Language) -> Entries:
    entries: dict[str, dict[str, Any]] = {}
    for target in bundled_targets(language):
        name = substrate_name(target.id, target.substrate.name)
        file = target.location.removeprefix(BUNDLED_PREFIX)
        entries.setdefault(name, {"name": name, "language": language.value, "file": file, "problems": []})
        entries[name]["problems"].append(target.id)
    return [entries[name] for name in sorted(entries)]


def _problems(language: Language) -> Entries:
    return [
        {
            "name": target.id,
            "language": language.value,
            "title": target.problem.title,
            "substrate": substrate_name(target.id, target.substrate.name),
            "sizes": dict(official.sizes),
            "options": target.options,
        }
        for target in bundled_targets(language)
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


_CATALOGUES: dict[str, Callable[[Language | None], Entries]] = {
    "rules": _rules,
    "substrates": lambda language: _substrates(language or Language.TRITON),
    "problems": lambda language: _problems(language or Language.TRITON),
    "protocols": lambda _: _protocols(),
    "suites": lambda _: _suites(),
}


def catalogue(kind: str, *, language: str | None = None) -> Entries:
    """The bundled `rules`, `substrates`, `problems`, `protocols` or `suites`. Each entry has a `name`.

    Without a `language`, the rules are those of every language, and the substrates and problems are Triton's.
    Protocols and suites have no language.
    """
    return _CATALOGUES[match_name("catalogue", kind, _CATALOGUES)](language_named(language))
