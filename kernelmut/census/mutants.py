"""Make the mutants of some problems, and choose which of them to run."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from kernelmut import hashing
from kernelmut.errors import InputError
from kernelmut.mutating import edits_of
from kernelmut.mutation.catalogue import fault_rules, harmless_rewrites, select_rules
from kernelmut.mutation.edit import Edit
from kernelmut.mutation.rule import HARMLESS
from kernelmut.substrate.targets import Target, problem_order

_SAMPLED_HARMLESS = 3


@dataclass(frozen=True)
class Selection:
    """Which faults to run. The original and harmless rewrites always go with them."""

    rules: Sequence[str] = ()
    families: Sequence[str] = ()
    sample: int | None = None
    seed: int = 0
    shard: tuple[int, int] = (1, 1)
    """The K-th of N equal parts, counted from 1."""
    faults: bool = True
    """False runs the correct programs alone."""
    per_problem: int | None = None
    """The most faults of any one problem, taken before `sample`."""
    problems: Sequence[str] | None = None
    """Of what the other fields select, only these problems' part."""

    def __post_init__(self) -> None:
        for what, size in (("the sample", self.sample), ("the sample per problem", self.per_problem)):
            if size is not None and size < 1:
                raise InputError(f"{what} must hold at least one mutant, not {size}")
        if not 1 <= self.shard[0] <= self.shard[1]:
            raise InputError(f"there is no shard {self.shard[0]}/{self.shard[1]}: shards count from 1")


@dataclass(frozen=True)
class Mutants:
    target: Target
    edits: Sequence[Edit]
    """Every fault and harmless rewrite of the problem."""
    selected: frozenset[str]
    is_shard: bool = False


def mutant_id(target: Target, edit: Edit | None) -> str:
    return f"{target.id}:{edit.id if edit else 'original'}"


def make_mutants(targets: Sequence[Target], selection: Selection) -> list[Mutants]:
    """Problems of which nothing is selected are left out."""
    wanted = {rule.id for rule in select_rules(selection.rules, selection.families)}
    rules = (*fault_rules(), *harmless_rewrites())
    edits = {
        each.id: sorted(edits_of(each, rules), key=lambda edit: (edit.line, edit.id)) for each in targets
    }

    def ids(target: Target, keep: Callable[[Edit], bool]) -> list[str]:
        return [mutant_id(target, edit) for edit in edits[target.id] if keep(edit)]

    def sampled(names: list[str], size: int | None) -> set[str]:
        return set(sorted(names, key=lambda name: hashing.key(selection.seed, name))[:size])

    faults = [
        name
        for target in targets
        for name in sampled(ids(target, lambda edit: edit.rule in wanted), selection.per_problem)
    ]
    most_harmless = _SAMPLED_HARMLESS if selection.sample or selection.per_problem else None
    if selection.faults and not faults:
        raise InputError("the selected rules apply nowhere in these targets")
    chosen = sampled(faults if selection.faults else [], selection.sample)
    in_order: list[str] = []
    for target in sorted(targets, key=lambda target: problem_order(target.id)):
        own = chosen.intersection(ids(target, lambda _: True))
        if own or not selection.faults:
            harmless = ids(target, lambda edit: edit.family == HARMLESS)
            in_order += sorted(own | sampled(harmless, most_harmless))
    # Consecutive runs, so that few problems have their probes prepared by more than one shard.
    part, parts = selection.shard
    shard = frozenset(in_order[(part - 1) * len(in_order) // parts : part * len(in_order) // parts])
    made = [
        Mutants(each, edits[each.id], shard.intersection(ids(each, lambda _: True)), is_shard=parts > 1)
        for each in targets
        if selection.problems is None or each.id in selection.problems
    ]
    return [mutants for mutants in made if mutants.selected or not selection.faults]
