"""The edits of a target, and their mutants as files. The target is read and never imported."""

import dataclasses
import functools
from collections.abc import Iterable, Sequence
from pathlib import Path

from kernelmut import hashing, syntax
from kernelmut.errors import InputError
from kernelmut.files import write_atomically
from kernelmut.mutation.catalogue import select_rules
from kernelmut.mutation.edit import Edit
from kernelmut.mutation.engine import NoKernelError, find_edits
from kernelmut.mutation.rule import Rule
from kernelmut.substrate.targets import Target, is_path, python_files, resolve, targets_in


def edits_of(target: Target, rules: Sequence[Rule]) -> list[Edit]:
    """The edits of the code that a substrate's launcher uses and its reference does not."""
    substrate = target.substrate
    return list(
        _edits_in_play(target.source, target.path, tuple(rules), substrate.launcher, substrate.reference)
    )


@functools.lru_cache(maxsize=256)
def _edits_in_play(
    source: str, path: Path, rules: tuple[Rule, ...], launcher: str, reference: str
) -> list[Edit]:
    return find_edits(source, str(path), rules, roots=[launcher], protected=[reference])


def list_edits(name: str, rule_ids: Sequence[str], families: Sequence[str]) -> list[Edit]:
    rules = select_rules(rule_ids, families)
    if not is_path(name):
        return _distinct(_of_targets(resolve([name]), rules))
    path = Path(name)
    by_file = []
    for file in python_files(path):
        try:
            by_file.append(_of_file(file, rules))
        except NoKernelError:
            if file == path:
                raise
    if not by_file:
        raise InputError(f"{path} holds no Triton kernel")
    return _distinct(edit for edits in by_file for edit in edits)


def write_mutants(edits: Sequence[Edit], folder: Path) -> None:
    sources = {file: syntax.read_source(Path(file)) for file in {edit.file for edit in edits}}
    files = {
        folder / f"{Path(edit.file).stem}_{edit.id}.py": syntax.encode_source(edit.apply(sources[edit.file]))
        for edit in edits
    }
    for path, content in files.items():
        if path.is_file() and path.read_bytes() != content:
            raise InputError(f"{path} exists with other content, so nothing was written: use another folder")
    for path, content in files.items():
        write_atomically(path, content)


def _of_file(file: Path, rules: Sequence[Rule]) -> list[Edit]:
    source = syntax.read_source(file)
    if "Substrate" in source and (targets := targets_in(file)):
        return [dataclasses.replace(edit, file=str(file)) for edit in _of_targets(targets, rules)]
    return find_edits(source, str(file), rules)


def _of_targets(targets: Sequence[Target], rules: Sequence[Rule]) -> list[Edit]:
    edits = {edit for target in targets for edit in edits_of(target, rules)}
    return sorted(edits, key=lambda edit: (edit.file, edit.line, edit.column, edit.id))


def _distinct(edits: Iterable[Edit]) -> list[Edit]:
    """Ids leave out the file's name, so the same kernel in a second file needs other ones."""
    by_id: dict[str, Edit] = {}
    for edit in edits:
        while edit.id in by_id:
            edit = dataclasses.replace(edit, id=hashing.digest(edit.id)[: len(edit.id)])
        by_id[edit.id] = edit
    return list(by_id.values())
