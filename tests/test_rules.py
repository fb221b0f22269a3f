"""Each rule's record is its test: the examples it must produce and the near misses it must leave alone."""

import re
from pathlib import Path

import pytest

from kernelmut.errors import InputError
from kernelmut.mutation.catalogue import fault_rules, harmless_rewrites, select_rules
from kernelmut.mutation.document import COMMAND, catalogue_page
from kernelmut.mutation.examples import mutate_snippet
from kernelmut.mutation.rule import FAMILIES, Rule

RULES = fault_rules() + harmless_rewrites()
each_rule = pytest.mark.parametrize("rule", RULES, ids=lambda rule: rule.id)


@each_rule
def test_a_rule_makes_exactly_the_mutants_of_its_examples(rule: Rule) -> None:
    assert rule.examples
    for scope in rule.scope:
        for before in dict(rule.examples):
            expected = [example.after for example in rule.examples if example.before == before]
            assert sorted(mutate_snippet(rule, before, scope)) == sorted(expected)


@each_rule
def test_a_rule_leaves_its_near_misses_alone(rule: Rule) -> None:
    assert rule.near_misses
    for scope in rule.scope:
        for snippet in rule.near_misses:
            assert mutate_snippet(rule, snippet, scope) == []


def test_rules_have_distinct_ids_and_name_distinct_mistakes() -> None:
    assert len({rule.id for rule in RULES}) == len({rule.mistake for rule in RULES}) == len(RULES)
    for rule in RULES:
        assert re.fullmatch(r"[a-z0-9]+(-[a-z0-9]+)+|[a-z]+", rule.id)
        assert rule.mistake.endswith(".")


def test_fault_rules_cover_every_family_and_hold_no_harmless_rewrite() -> None:
    assert {rule.family for rule in fault_rules()} == set(FAMILIES)


def test_selection_joins_named_rules_and_families() -> None:
    chosen = select_rules(["Drop-Store"], ["precision"])
    assert {rule.id for rule in chosen if rule.family != "precision"} == {"drop-store"}
    assert len(chosen) == 1 + len(select_rules(families=["precision"]))
    assert select_rules() == fault_rules()


def test_an_unknown_name_suggests_the_nearest() -> None:
    with pytest.raises(InputError, match="did you mean 'drop-load-mask'"):
        select_rules(["drop-lod-mask"])
    with pytest.raises(InputError, match="did you mean 'synchronization'"):
        select_rules(families=["synchronisation"])


def test_the_catalogue_page_is_current() -> None:
    page = Path(__file__).parents[1] / "docs" / "rules.md"
    assert page.read_text() == catalogue_page(), f"regenerate it: {COMMAND}"
