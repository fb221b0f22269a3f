"""Make the mutants of some problems, and choose which of them to run."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from kernelmut.errors import InputError
from kernelmut.matrix.witness import RESIZE_TILE
from kernelmut.mutation.catalogue import fault_rules, harmless_rewrites, select_rules
from kernelmut.mutation.edit import Edit
from kernelmut.mutation.mutants import edits_of
from kernelmut.mutation.python.engine import NoKernelError
from kernelmut.mutation.rule import HARMLESS
from kernelmut.spec.targets.lowered_model import ModelTarget
from kernelmut.spec.targets.target import Target, bundled_substrate, problem_order
from kernelmut.support import hashing, limits
from kernelmut.support.languages import Language

MODEL_FAULTS = 100
"""The default number of faults sampled from a lowered model. A deep model has tens of thousands."""
_SAMPLED_HARMLESS, _MODEL_HARMLESS = 3, 4


@dataclass(frozen=True)
class MutantSelection:
    """Which faults to run. The original and harmless rewrites always go with them."""

    rules: Sequence[str] = ()
    families: Sequence[str] = ()
    sample: int | None = None
    seed: int = 0
    shard: tuple[int, int] = (1, 1)
    """The K-th of N equal parts, counted from 1."""
    faults: bool = True
    """Whether to run faults at all, and not only the correct programs."""
    per_problem: int | None = None
    """The most faults to take from any one problem. This limit is applied before `sample`."""
    problems: Sequence[str] | None = None
    """If set, the other fields select as usual, and then only these problems' mutants are kept."""
    alone: bool = False
    """Whether scores should leave out the faults that only earlier runs selected."""

    def __post_init__(self) -> None:
        for what, size in (("the sample", self.sample), ("the sample per problem", self.per_problem)):
            if size is not None and size < 1:
                raise InputError(f"{what} must hold at least one mutant, not {size}")
        if not 1 <= self.shard[0] <= self.shard[1]:
            raise InputError(f"there is no shard {self.shard[0]}/{self.shard[1]}: shards count from 1")


@dataclass(frozen=True)
class Mutants:
    """One problem's edits, and those of them that a run has selected."""

    target: Target
    edits: Sequence[Edit]
    """Every fault and harmless rewrite of the problem."""
    selected: frozenset[str]
    is_shard: bool = False
    alone: bool = False


def mutant_id(target: Target, edit: Edit | None) -> str:
    """A program's id, such as `L1/23:c61be2de85`. With no edit it is the original's."""
    if edit is None:
        return f"{target.id}:original"
    return f"{target.id}:{edit.id}" + (f"@{edit.call_site}" if edit.call_site else "")


def every_edit(target: Target) -> list[Edit]:
    """A problem's faults and harmless rewrites. A model has those of each call's kernel, in call order."""
    if not isinstance(target, ModelTarget):
        # Tile sizes are not changed in a project's own kernel, which may be right at only one size.
        unsafe = RESIZE_TILE if target.substrate.is_elsewhere else None
        rules = (*fault_rules(), *(rule for rule in harmless_rewrites() if rule.id != unsafe))
        return sorted(edits_of(target, rules), key=lambda edit: (edit.line, edit.id))
    by_substrate = functools.cache(lambda name: every_edit(bundled_substrate(name)))
    return [
        replace(edit, call_site=site)
        for site, call in target.lowering.call_sites.items()
        for edit in by_substrate(call.substrate)
    ]


def has_cuda(target: Target) -> bool:
    """Whether a problem has CUDA kernels, which cannot run without a GPU."""
    try:
        return not isinstance(target, ModelTarget) and bool(edits_of(target, fault_rules(Language.CUDA)))
    except NoKernelError:
        return False


def make_mutants(targets: Sequence[Target], selection: MutantSelection) -> list[Mutants]:
    """Make each problem's mutants and apply the selection. A problem with none selected is left out."""
    wanted = {rule.id for rule in select_rules(selection.rules, selection.families)}
    edits = {each.id: every_edit(each) for each in targets}

    def ids(target: Target, keep: Callable[[Edit], bool]) -> list[str]:
        return [mutant_id(target, edit) for edit in edits[target.id] if keep(edit)]

    def sampled(names: list[str], size: int | None) -> set[str]:
        return set(sorted(names, key=lambda name: hashing.key(selection.seed, name))[:size])

    def most_faults(target: Target) -> int | None:
        asks_for_size = selection.per_problem or selection.sample
        return (
            MODEL_FAULTS if isinstance(target, ModelTarget) and not asks_for_size else selection.per_problem
        )

    def most_harmless(target: Target) -> int | None:
        if isinstance(target, ModelTarget):
            return _MODEL_HARMLESS
        return _SAMPLED_HARMLESS if selection.sample or selection.per_problem else None

    counts = [(sum(e.rule in wanted for e in edits[each.id]), most_faults(each)) for each in targets]
    total = sum(min(count, most or count) for count, most in counts) if selection.faults else 0
    limits.MUTANTS.require(min(total, selection.sample or total) // selection.shard[1], "this run")
    faults = [
        name
        for target in targets
        for name in sampled(ids(target, lambda edit: edit.rule in wanted), most_faults(target))
    ]
    if selection.faults and not faults:
        raise InputError("the selected rules apply nowhere in these targets")
    chosen = sampled(faults if selection.faults else [], selection.sample)
    in_order: list[str] = []
    for target in sorted(targets, key=lambda target: problem_order(target.id)):
        own = chosen.intersection(ids(target, lambda _: True))
        if own or not selection.faults:
            harmless = ids(target, lambda edit: edit.family == HARMLESS)
            in_order += sorted(own | sampled(harmless, most_harmless(target)))
    # Each shard is a contiguous slice, so that few problems have their probes prepared by several shards.
    part, parts = selection.shard
    shard = frozenset(in_order[(part - 1) * len(in_order) // parts : part * len(in_order) // parts])
    made = [
        Mutants(
            each, edits[each.id], shard.intersection(ids(each, lambda _: True)), parts > 1, selection.alone
        )
        for each in targets
        if selection.problems is None or each.id in selection.problems
    ]
    return [mutants for mutants in made if mutants.selected or not selection.faults]
