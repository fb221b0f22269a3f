"""Find a target's edits, and write their mutants to files. The target is parsed and never imported."""

import ast
import contextlib
import dataclasses
import functools
import os
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path

from kernelmut.errors import InputError
from kernelmut.mutation.catalogue import select_rules
from kernelmut.mutation.cuda.edits import edits_in_cuda, edits_in_loaded, edits_in_python
from kernelmut.mutation.cuda.extensions import Extensions
from kernelmut.mutation.cuda.obstacles import omissions_in_cuda, omissions_in_python
from kernelmut.mutation.cuda.placed import PlacedSource
from kernelmut.mutation.edit import Edit
from kernelmut.mutation.omission import Obstacle, Omission
from kernelmut.mutation.python.callees import reached_from
from kernelmut.mutation.python.engine import NoKernelError, edits_in
from kernelmut.mutation.python.obstacles import omissions_in
from kernelmut.mutation.python.project import Project, SourceFile
from kernelmut.mutation.rule import Rule
from kernelmut.spec.targets.lookup import takes_no_models, without_models
from kernelmut.spec.targets.model_files import models_at
from kernelmut.spec.targets.project_code import ProjectCode
from kernelmut.spec.targets.target import Target, is_path, resolve, source_files, targets_of
from kernelmut.support import hashing, limits, syntax, user_files
from kernelmut.support.files import write_atomically
from kernelmut.support.languages import CUDA_SUFFIXES, Language


def edits_of(target: Target, rules: Sequence[Rule]) -> list[Edit]:
    """The edits of the code that a substrate's launcher uses and its reference does not."""
    substrate = target.substrate
    if target.project:
        return _distinct(_edits_across(target.project, rules))
    return list(
        _edits_in_play(target.source, target.path, tuple(rules), substrate.launcher, substrate.reference)
    )


def _edits_across(code: ProjectCode, rules: Sequence[Rule]) -> Iterator[Edit]:
    project = Project()
    for path, names in code.launcher_names.items():
        file, protected = (
            SourceFile(code.sources[path], str(path), project),
            code.reference_names.get(path, ()),
        )
        extensions, callers = Extensions(file), code.launcher_statements
        yield from edits_in_loaded(extensions, rules, sorted(set(names) - set(protected)))
        with contextlib.suppress(NoKernelError):
            yield from _in_both_languages(extensions, rules, sorted(names), sorted(protected), callers)


@functools.lru_cache(maxsize=256)
def _edits_in_play(
    source: str, path: Path, rules: tuple[Rule, ...], launcher: str, reference: str
) -> list[Edit]:
    return _in_both_languages(Extensions(SourceFile(source, str(path))), rules, [launcher], [reference])


def _in_both_languages(
    extensions: Extensions,
    rules: Sequence[Rule],
    roots: Sequence[str] | None = None,
    protected: Sequence[str] = (),
    callers: Sequence[ast.stmt] = (),
) -> list[Edit]:
    """The edits of a Python file's Triton and of its CUDA strings, in source order."""
    file = extensions.file
    edits = edits_in_python(extensions, file.name, rules, roots=roots, protected=protected, callers=callers)
    try:
        edits += edits_in(file, file.name, rules, roots=roots, protected=protected)
    except NoKernelError:
        if not extensions.has_kernels:
            reason = "no function in it is compiled by triton.jit, and it gives load_inline no kernel"
            raise NoKernelError(f"{file.name} has no Triton or CUDA kernel: {reason}") from None
    return sorted(edits, key=lambda edit: (edit.start, edit.rule))


def list_edits(
    name: str,
    rule_ids: Sequence[str],
    families: Sequence[str],
    progress: Callable[[str, str, int, int], None] = lambda *_: None,
    *,
    triton_only: bool = False,
) -> tuple[list[Edit], list[Omission]]:
    """The edits of a target, and the code in it that could not be mutated."""
    rules = select_rules(rule_ids, families)
    if triton_only:
        rules = tuple(rule for rule in rules if rule.language is Language.TRITON)
    if not is_path(name):
        return _distinct(_of_targets(resolve(without_models([name], "mutate")), rules)), []
    path = Path(name)
    survey = _Survey(rules, relative=not path.is_absolute(), triton_only=triton_only)
    refusal = InputError(f"{path} holds no {'Triton' if triton_only else 'Triton or CUDA'} kernel")
    files = source_files(path, (".py",) if triton_only else (".py", *CUDA_SUFFIXES))
    # Check the size first, since the limit on mutants would be reached only after minutes of work.
    limits.KERNEL_BYTES.require(sum(map(_kernel_bytes, files)), path)
    for done, file in enumerate(files):
        progress(name, "files", done, len(files))
        try:
            survey.add(file)
        except NoKernelError as error:
            refusal = error if file == path else refusal
        except InputError as error:
            if file == path:
                raise
            survey.omissions.append(Omission(Obstacle.UNREADABLE, str(file), str(error)))
        limits.MUTANTS.require(len(survey.edits), path)
    survey.add_loaded()
    if not survey.mutated:
        # A model's file that has kernels of its own is mutated like any other.
        if not survey.omissions and path.suffix not in CUDA_SUFFIXES and models_at(path):
            refusal = InputError(f"{refusal}, and {takes_no_models('mutate', name)}")
        raise InputError(f"{refusal} ({survey.omissions[0].message})") if survey.omissions else refusal
    survey.add_reached()
    return _distinct(survey.edits), survey.omissions


def _kernel_bytes(file: Path) -> int:
    """A file's size if it seems to hold kernels, and otherwise 0.

    An unreadable file gives 0 here, and is reported later when it is parsed.
    """
    with contextlib.suppress(InputError):
        # A pipe can be read only once.
        raw = user_files.read_bytes(file) if file.is_file() else b""
        return len(raw) if (b"triton" in raw and b"jit" in raw) or b"__global__" in raw else 0
    return 0


def write_mutants(edits: Sequence[Edit], folder: Path) -> None:
    """Write each edit's mutant into `folder`, as a full copy of the edited file."""
    sources = {file: _read(Path(file)) for file in {edit.file for edit in edits}}
    paths = {folder / f"{Path(edit.file).stem}_{edit.id}{_suffix(edit.file)}": edit for edit in edits}

    def content(edit: Edit) -> bytes:
        mutant = edit.apply(sources[edit.file])
        return mutant.encode() if edit.file.endswith(CUDA_SUFFIXES) else syntax.encode_source(mutant)

    for path, edit in paths.items():
        if path.is_file() and path.read_bytes() != content(edit):
            raise InputError(f"{path} exists with other content, so nothing was written: use another folder")
    for path, edit in paths.items():
        write_atomically(path, content(edit))


def _read(path: Path) -> str:
    return user_files.read_cuda(path) if path.suffix in CUDA_SUFFIXES else syntax.read_source(path)


def _suffix(file: str) -> str:
    return Path(file).suffix if file.endswith(CUDA_SUFFIXES) else ".py"


class _Survey:
    """Collects the edits of the given files, then of the Triton functions and CUDA files that they use."""

    def __init__(self, rules: Sequence[Rule], *, relative: bool, triton_only: bool) -> None:
        self.edits: list[Edit] = []
        self.omissions: list[Omission] = []
        self.mutated: set[Path] = set()
        self._rules = rules
        self._relative = relative
        self._triton_only = triton_only
        self._project = Project()
        self._met: set[Path] = set()
        self._reached: dict[Path, set[int]] = defaultdict(set)
        self._loaded: list[Path] = []

    def add(self, path: Path) -> None:
        source = _read(path)
        if path.resolve() in self._met:
            return  # A link to a file that is listed already.
        self._met.add(path.resolve())
        if path.suffix in CUDA_SUFFIXES:
            self._add_cuda(PlacedSource.of_file(source), str(path))
        else:
            self._add_python(SourceFile(source, str(path), self._project), path)
        self.mutated.add(path.resolve())

    def _add_cuda(self, placed: PlacedSource, name: str) -> None:
        self.omissions += omissions_in_cuda(placed, name)
        if not placed.source.has_kernels:
            raise NoKernelError(f"{name} has no CUDA kernel: no function in it is __global__ or __device__")
        self.edits += edits_in_cuda(placed, name, self._rules)

    def _add_python(self, file: SourceFile, path: Path) -> None:
        targets = targets_of(file.source, path) if "Substrate" in file.source else []
        self.omissions += omissions_in(file, file.name)
        extensions = Extensions(file)
        if not self._triton_only:
            self.omissions += omissions_in_python(extensions, file.name)
            self._loaded += [each for _, each in extensions.files if each.is_file()]
        if any(target.project for target in targets):
            self.edits += _of_targets(targets, self._rules)
        elif targets:
            self.edits += [dataclasses.replace(e, file=file.name) for e in _of_targets(targets, self._rules)]
            for each in reached_from(file):
                reason = f"{each.function.name} is in {each.file.path.name}, outside the substrate's file"
                self.omissions.append(Omission(Obstacle.UNFOLLOWED, file.name, f"{file.name}: {reason}"))
        else:
            if self._triton_only:
                self.edits += edits_in(file, file.name, self._rules)
            else:
                self.edits += _in_both_languages(extensions, self._rules)
            for each in reached_from(file):
                self._reached[each.file.path].add(each.function.lineno)

    def add_loaded(self) -> None:
        for path in self._loaded:
            try:
                self.add(path)
            except NoKernelError:
                continue
            except InputError as error:
                self.omissions.append(Omission(Obstacle.UNREADABLE, str(path), str(error)))

    def add_reached(self) -> None:
        for path in sorted(self._reached.keys() - self._met):
            name = os.path.relpath(path) if self._relative else str(path)
            lines = self._reached[path]
            try:
                file = self._project.read(path)
                self.edits += [e for e in edits_in(file, name, self._rules) if e.function_line in lines]
                self.omissions += omissions_in(file, name, [f for f in file.jitted if f.lineno in lines])
            except InputError as error:
                self.omissions.append(Omission(Obstacle.UNREADABLE, name, str(error)))


def _of_targets(targets: Sequence[Target], rules: Sequence[Rule]) -> list[Edit]:
    edits = {edit for target in targets for edit in edits_of(target, rules)}
    return sorted(edits, key=lambda edit: (edit.file, edit.line, edit.column, edit.id))


def _distinct(edits: Iterable[Edit]) -> list[Edit]:
    """The same edits, with a new id for any whose id is already taken.

    An id does not hash the file's name, so two copies of one kernel would otherwise share ids.
    """
    by_id: dict[str, Edit] = {}
    latest: dict[str, str] = {}
    for edit in edits:
        name = latest.get(edit.id, edit.id)
        while name in by_id:
            name = hashing.digest(name)[: len(name)]
        latest[edit.id] = name
        by_id[name] = edit if name == edit.id else dataclasses.replace(edit, id=name)
    return list(by_id.values())
