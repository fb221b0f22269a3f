"""The bundled rules, discovered from the modules of `kernelmut.rules`."""

import importlib
import pkgutil
from collections.abc import Sequence
from functools import cache

from kernelmut.errors import match_name
from kernelmut.mutation.rule import FAMILIES, HARMLESS, Rule
from kernelmut.support.languages import Language


def fault_rules(language: Language | None = None) -> tuple[Rule, ...]:
    """The rules that seed faults, by language, family and id. By default, those of every language."""
    return tuple(
        rule for rule in _discover() if rule.family != HARMLESS and language in (None, rule.language)
    )


def harmless_rewrites() -> tuple[Rule, ...]:
    """The control group: rewrites that leave a correct program correct."""
    return tuple(rule for rule in _discover() if rule.family == HARMLESS)


def select_rules(ids: Sequence[str] = (), families: Sequence[str] = ()) -> tuple[Rule, ...]:
    """The fault rules that are in `ids` or in one of `families`. If both are empty, all fault rules."""
    rules = fault_rules()
    if not ids and not families:
        return rules
    chosen_ids = {match_name("rule", name, (rule.id for rule in rules)) for name in ids}
    chosen_families = {match_name("family", name, FAMILIES) for name in families}
    return tuple(rule for rule in rules if rule.id in chosen_ids or rule.family in chosen_families)


@cache
def _discover() -> tuple[Rule, ...]:
    package = importlib.import_module("kernelmut.rules")
    found = {
        value
        for module in pkgutil.walk_packages(package.__path__, f"{package.__name__}.")
        for value in vars(importlib.import_module(module.name)).values()
        if isinstance(value, Rule)
    }
    order = (*Language, *FAMILIES, HARMLESS)
    return tuple(sorted(found, key=lambda r: (order.index(r.language), order.index(r.family), r.id)))
