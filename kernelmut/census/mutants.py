"""Make the mutants of some problems, and choose which of them to run."""

from collections.abc import Sequence
from dataclasses import dataclass

from kernelmut import hashing
from kernelmut.errors import InputError
from kernelmut.mutation.catalogue import fault_rules, harmless_rewrites, select_rules
from kernelmut.mutation.edit import Edit
from kernelmut.mutation.engine import find_edits
from kernelmut.mutation.rule import HARMLESS, Rule
from kernelmut.substrate.targets import Target

_SAMPLED_HARMLESS = 3


@dataclass(frozen=True)
class Selection:
    """Which faults to run. The original and harmless rewrites always go with them."""

    rules: Sequence[str] = ()
    families: Sequence[str] = ()
    sample: int | None = None
    seed: int = 0


@dataclass(frozen=True)
class Mutants:
    target: Target
    edits: Sequence[Edit]
    """Every fault and harmless rewrite of the problem."""
    selected: frozenset[str]


def mutant_id(target: Target, edit: Edit | None) -> str:
    return f"{target.id}:{edit.id if edit else 'original'}"


def edits_of(target: Target, rules: Sequence[Rule]) -> list[Edit]:
    substrate = target.substrate
    return find_edits(
        target.source, str(target.path), rules, roots=[substrate.launcher], protected=[substrate.reference]
    )


def make_mutants(targets: Sequence[Target], selection: Selection) -> list[Mutants]:
    """Problems of which no fault is selected are left out."""
    if selection.sample is not None and selection.sample < 1:
        raise InputError(f"the sample must hold at least one mutant, not {selection.sample}")
    wanted = {rule.id for rule in select_rules(selection.rules, selection.families)}
    by_substrate: dict[tuple[object, ...], list[Edit]] = {}
    edits: dict[str, list[Edit]] = {}
    for target in targets:
        substrate = target.path, target.substrate.name
        if substrate not in by_substrate:
            by_substrate[substrate] = edits_of(target, (*fault_rules(), *harmless_rewrites()))
        edits[target.id] = by_substrate[substrate]

    def sampled(ids: list[str], size: int | None) -> set[str]:
        return set(sorted(ids, key=lambda name: hashing.key(selection.seed, name))[:size])

    faults = [mutant_id(target, edit) for target in targets for edit in edits[target.id] if edit.rule in wanted]
    if not faults:
        raise InputError("the selected rules apply nowhere in these targets")
    chosen = sampled(faults, selection.sample)
    made = []
    for target in targets:
        selected = chosen.intersection(mutant_id(target, edit) for edit in edits[target.id])
        if selected:
            harmless = [mutant_id(target, edit) for edit in edits[target.id] if edit.family == HARMLESS]
            selected |= sampled(harmless, selection.sample and _SAMPLED_HARMLESS)
            made.append(Mutants(target, edits[target.id], frozenset(selected)))
    return made
