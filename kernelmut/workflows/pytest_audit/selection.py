"""Choose the edits of an audit from its files and folders, and divide them into pieces."""

import dataclasses
import os
from collections import defaultdict
from collections.abc import Container, Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path

from kernelmut.errors import InputError
from kernelmut.mutation.catalogue import harmless_rewrites
from kernelmut.mutation.edit import Edit
from kernelmut.mutation.mutants import list_edits
from kernelmut.mutation.python.engine import NoKernelError, find_edits
from kernelmut.spec.targets.target import python_files
from kernelmut.support import hashing, syntax
from kernelmut.workflows.pytest_audit.changes import changed_lines
from kernelmut.workflows.pytest_audit.entries import is_test_file
from kernelmut.workflows.pytest_audit.sites import Layout, MutantSite

_HARMLESS, _SAMPLED_HARMLESS = 6, 3
"""How many harmless rewrites to run, in a full audit and in a sample. More files get one each.

Each runs every test and every probe, so it costs as much as twenty faults.
"""
_PIECE = 300
"""The fewest mutants in a piece. Workers idle at the end of each stage, so pieces should not be small."""


@dataclass(frozen=True)
class EditSelection:
    """Which of the files' edits an audit takes."""

    rules: Sequence[str] = ()
    families: Sequence[str] = ()
    sample: int | None = None
    seed: int = 0
    changed_since: str | None = None
    ids: Sequence[str] | None = None
    """If set, only the faults with these ids, and no harmless rewrite."""


@dataclass(frozen=True)
class AuditedCode:
    """The edits to try, and the files that they are in. Files are given by their real paths."""

    sites: list[MutantSite]
    sources: dict[str, str]
    named: list[str]
    """The files that the user named, or whose folder. The others hold Triton functions that these call."""
    rewrites: list[MutantSite]
    """Every harmless rewrite, in the order of choice. `sites` holds the first few."""

    def with_controls_among(self, reached: Container[MutantSite]) -> "AuditedCode":
        """The same faults with as many harmless rewrites, of which those that tests reach come first.

        A rewrite that nothing runs is no control: it could get no witness, and no test could reject it.
        """
        faults = [site for site in self.sites if not site.is_harmless]
        controls = sorted(self.rewrites, key=lambda site: site not in reached)
        return dataclasses.replace(self, sites=[*controls[: len(self.sites) - len(faults)], *faults])


def choose_sites(paths: Sequence[Path], selection: EditSelection) -> AuditedCode:
    """The edits of these files and folders, shuffled by the seed so that any first few are a fair sample."""
    if selection.sample is not None and selection.sample < 1:
        raise InputError(f"the sample must hold at least one mutant, not {selection.sample}")
    faults = _faults(paths, selection)
    names = {os.path.realpath(edit.file): edit.file for edit in faults}
    names = {os.path.realpath(path): str(path) for path in paths if path.is_file()} | names
    sources = {file: syntax.read_source(Path(names[file])) for file in sorted(names)}
    listed = {os.path.realpath(file) for path in paths for file in python_files(path)}
    named = [file for file in sources if file in listed]
    layouts = {name: Layout(name, sources[file]) for file, name in names.items()}
    harmless = [edit for file in named for edit in _harmless(sources[file], names[file])]
    sites = [layouts[edit.file].site(edit) for edit in _with_own_ids([*faults, *harmless])]
    if selection.changed_since is not None:
        changed = {name: changed_lines(Path(name), selection.changed_since) for name in layouts}
        sites = [s for s in sites if not changed[s.edit.file].isdisjoint(layouts[s.edit.file].span(s.edit))]
    if selection.ids is not None:
        sites = [site for site in sites if site.edit.id in selection.ids]
    sites.sort(key=lambda site: hashing.key(selection.seed, site.edit.id))
    chosen = [site for site in sites if not site.is_harmless][: selection.sample]
    controls = _by_file(site for site in sites if site.is_harmless and chosen)
    in_turn = sorted(((at, site) for some in controls for at, site in enumerate(some)), key=lambda x: x[0])
    most = _SAMPLED_HARMLESS if selection.sample else max(_HARMLESS, len(controls))
    rewrites = [site for _, site in in_turn]
    return AuditedCode([*rewrites[:most], *chosen], sources, named, rewrites)


def pieces_of(sites: Sequence[MutantSite]) -> list[list[MutantSite]]:
    """Divide edits into pieces of whole files. An audit finishes one piece before it starts the next."""
    pieces: list[list[MutantSite]] = []
    for of_a_file in sorted(_by_file(sites), key=lambda some: some[0].file):
        if not pieces or len(pieces[-1]) >= _PIECE:
            pieces.append([])
        pieces[-1] += of_a_file
    order = {site: at for at, site in enumerate(sites)}
    return [sorted(piece, key=order.__getitem__) for piece in pieces]


def _by_file(sites: Iterable[MutantSite]) -> list[list[MutantSite]]:
    groups = defaultdict(list)
    for site in sites:
        groups[site.file].append(site)
    return list(groups.values())


def _faults(paths: Sequence[Path], selection: EditSelection) -> list[Edit]:
    """The faults of every path, each once, and with one name for each file."""
    found: dict[tuple[object, ...], Edit] = {}
    names: dict[str, str] = {}
    refusals = []
    for path in paths:
        if not path.exists():
            raise InputError(f"{path} does not exist")
        if not (path.is_dir() or (path.is_file() and path.suffix == ".py")):
            raise InputError(f"{path} is not a Python file or a folder")
    for path in paths:
        try:
            edits, _ = list_edits(str(path), selection.rules, selection.families, triton_only=True)
        except NoKernelError as error:
            # A shell pattern also matches files such as `__init__.py`.
            refusals.append(error)
            continue
        for edit in edits:
            if not (path.is_dir() and is_test_file(Path(edit.file))):
                name = names.setdefault(os.path.realpath(edit.file), edit.file)
                place = name, edit.start, edit.end, edit.replacement, edit.rule
                found.setdefault(place, dataclasses.replace(edit, file=name))
    if len(refusals) == len(paths):
        raise refusals[0]
    if not found:
        raise InputError(f"the selected rules apply nowhere in {' '.join(map(str, paths))}")
    return list(found.values())


def _harmless(source: str, name: str) -> list[Edit]:
    try:
        return find_edits(source, name, harmless_rewrites())
    except NoKernelError:
        return []


def _with_own_ids(edits: Iterable[Edit]) -> list[Edit]:
    """The edits, with a new id for any whose id is taken, as by a copy of its kernel in another file."""
    by_id: dict[str, Edit] = {}
    for edit in edits:
        name = edit.id
        while name in by_id:
            name = hashing.digest(name)[: len(name)]
        by_id[name] = dataclasses.replace(edit, id=name)
    return list(by_id.values())
