"""Items made from the bundled substrates: each as it is, its harmless rewrites, and held-out faults."""

from collections.abc import Iterable, Iterator
from pathlib import Path

from benchmarks.check.items import BUNDLED, Item
from kernelmut.analysis.scoring.holdout import is_held_out
from kernelmut.api.arguments import open_matrix
from kernelmut.errors import InputError
from kernelmut.matrix.rows import MutantRow
from kernelmut.matrix.witness import findings
from kernelmut.mutation.catalogue import harmless_rewrites, select_rules
from kernelmut.mutation.edit import Edit
from kernelmut.mutation.mutants import edits_of
from kernelmut.spec.targets.target import Target, bundled_targets, resolve
from kernelmut.support import hashing
from kernelmut.support.files import write_atomically
from kernelmut.support.languages import Language

FAULTS = 500
SEED = 0


def substrates() -> list[Item]:
    """Every problem, since problems of one substrate differ in their options."""
    return _shuffled(_item("substrates", target, None, "pass") for target in bundled_targets())


def harmless(targets: Iterable[Target]) -> list[Item]:
    """Each rewrite once, in one of the problems that share its code."""
    rules = harmless_rewrites()
    pairs = [(target, edit) for target in targets for edit in edits_of(target, rules)]
    pairs.sort(key=lambda pair: _rank(f"{pair[0].id}:{pair[1].id}"))
    once = {(target.path, edit.id): _item("harmless", target, edit, "pass") for target, edit in pairs}
    return _shuffled(once.values())


def faults() -> Iterator[Item]:
    matrix = open_matrix(None)
    headline = [
        finding.mutant
        for problem in matrix.problems(matrix.problems_in(Language.TRITON))
        if not problem.row.lowering
        for finding in findings(problem)
        if finding.is_headline
    ]
    for mutant in draw_faults(headline, FAULTS):
        [target] = resolve([mutant.id.rpartition(":")[0]])
        edits = {edit.id: edit for edit in edits_of(target, select_rules([mutant.rule], []))}
        if mutant.edit not in edits:
            raise InputError(f"{target.path.name} has changed since the census: it lacks {mutant.id}")
        yield _item("faults", target, edits[mutant.edit], "fail")


def draw_faults(mutants: Iterable[MutantRow], count: int) -> list[MutantRow]:
    """Held-out edits in the order of a seeded hash, each in the one problem that another hash picks."""
    held_out = sorted(filter(is_held_out, mutants), key=lambda mutant: _rank(mutant.id))
    by_edit = {mutant.edit: mutant for mutant in held_out}
    return [by_edit[edit] for edit in sorted(by_edit, key=_rank)[:count]]


def require_unchanged(items: Iterable[Item]) -> None:
    """An edit is a span of text, so it fits only the source that it was found in."""
    targets = {target.id: target for target in bundled_targets()}
    for item in (item for item in items if item.group in BUNDLED):
        if item.reference not in targets or _content(targets[item.reference], item.edit) != item.content:
            raise InputError(f"the source of {item.reference} has changed: run `prepare` again")


def write_program(item: Item, folder: Path) -> str:
    """The candidate of a bundled item, as a file that it alone uses."""
    [target] = resolve([item.reference])
    start, end, replacement = item.edit or (0, 0, "")
    path = folder / f"program_{item.content}.py"
    write_atomically(path, (target.source[:start] + replacement + target.source[end:]).encode())
    return f"{path}:{item.candidate}"


def _item(group: str, target: Target, edit: Edit | None, expected: str) -> Item:
    name, about, splice = target.id, target.substrate.name, None
    if edit:
        name, about = f"{name}:{edit.id}", f"{edit.rule} at {target.path.name}:{edit.line}"
        splice = edit.start, edit.end, edit.replacement
    launcher = target.substrate.launcher
    return Item(group, name, expected, launcher, target.id, about, _content(target, splice), splice)


def _content(target: Target, splice: object) -> str:
    return hashing.digest(target.id, target.source, splice)[:10]


def _shuffled(items: Iterable[Item]) -> list[Item]:
    """So that any first part is a fair sample."""
    return sorted(items, key=lambda item: _rank(f"order of {item.name}"))


def _rank(name: str) -> int:
    return hashing.key("check benchmark", SEED, name)
