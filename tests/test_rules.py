"""Each rule's record is its test: the examples it must produce and the near misses it must leave alone."""

import re
from pathlib import Path

import pytest

from kernelmut.errors import InputError
from kernelmut.mutation.catalogue import fault_rules, harmless_rewrites, select_rules
from kernelmut.mutation.catalogue_page import COMMAND, catalogue_page
from kernelmut.mutation.cuda import examples as cuda_examples
from kernelmut.mutation.python import examples as triton_examples
from kernelmut.mutation.python.engine import find_edits
from kernelmut.mutation.rule import FAMILIES, Rule, Scope
from kernelmut.support.languages import Language

RULES = fault_rules() + harmless_rewrites()
each_rule = pytest.mark.parametrize("rule", RULES, ids=lambda rule: rule.id)


def mutate_snippet(rule: Rule, snippet: str, scope: Scope) -> list[str]:
    examples = cuda_examples if rule.language is Language.CUDA else triton_examples
    return examples.mutate_snippet(rule, snippet, scope)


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


@pytest.mark.parametrize("language", Language)
def test_fault_rules_cover_every_family_and_hold_no_harmless_rewrite(language: Language) -> None:
    assert {rule.family for rule in fault_rules(language)} == set(FAMILIES)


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


LOCKED_SUM = """
import torch
import triton
import triton.language as tl

ROWS = 16
COLS = 16
INNER = 32


@triton.jit
def add_into(target_ptr, value):
    tl.store(target_ptr, tl.load(target_ptr) + value)


@triton.jit
def kernel(x_ptr, w_ptr, y_ptr, locks_ptr, BLOCK_M, BLOCK_N, BLOCK_K):
    at = tl.program_id(0) * BLOCK_M
    value = tl.load(x_ptr + at) - tl.load(w_ptr + at)
    slot = at % 4
    while tl.atomic_cas(locks_ptr + slot, 0, 1) == 1:
        pass
    add_into(y_ptr + slot, value)
    tl.atomic_xchg(locks_ptr + slot, 0)


def launch(x, w, n):
    y = x.new_zeros(4)
    locks = torch.zeros(n, dtype=torch.int32)

    def grid(meta):
        return (triton.cdiv(n, ROWS),)

    kernel[grid](x, w, y, locks, BLOCK_M=ROWS, BLOCK_N=COLS, BLOCK_K=INNER)
    return y
"""


def lines_after(*rule_ids: str) -> list[str]:
    return [edit.after for edit in find_edits(LOCKED_SUM, "locked_sum.py", select_rules(rule_ids))]


def test_a_tensor_that_a_helper_writes_is_not_taken_for_an_input() -> None:
    [launch] = lines_after("swap-tensor-arguments")
    assert launch.startswith("kernel[grid](w, x, y, locks,")


def test_a_tile_size_is_never_exchanged_for_an_equal_one() -> None:
    assert lines_after("wrong-tile-size") == ["at = tl.program_id(0) * BLOCK_K"]


def test_a_grid_is_found_in_a_function_of_the_config() -> None:
    assert lines_after("grid-for-larger-tile") == ["return (triton.cdiv(n, 2 * ROWS),)"]


def test_no_rule_moves_shrinks_or_keeps_a_lock_since_that_would_only_hang() -> None:
    edits = find_edits(LOCKED_SUM, "locked_sum.py", fault_rules())
    on_locks = {edit.rule for edit in edits if re.search(r"locks(_ptr| =)", edit.before)}
    assert on_locks == {"leave-lock-open", "narrow-atomic-scope", "relax-memory-order", "zeros-to-empty"}
