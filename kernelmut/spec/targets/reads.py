"""The files, modules and variables that a user's code reads, and hashes of their current state.

This module runs none of the user's code.
"""

import ast
import contextlib
import hashlib
import importlib.util
import json
import os
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import asdict
from enum import StrEnum
from importlib.machinery import ModuleSpec, PathFinder
from pathlib import Path
from typing import NamedTuple

from kernelmut.errors import InputError
from kernelmut.spec.targets.declarations import declaring_statements
from kernelmut.spec.targets.project_code import INSTALL_FOLDERS
from kernelmut.spec.targets.target import Target
from kernelmut.support import hashing, syntax

ABSENT = ""
"""The state of a file, variable or module that does not exist."""
_HERE = "<here>/"
"""The prefix of a path relative to the code's own folder, which lets a moved project keep its results."""
_LOOKUPS_BY_NAME = {"globals", "locals", "vars", "eval", "exec", "modules", "__globals__", "f_globals"}
"""The builtins and attributes through which code can use a definition without naming it."""
_NUMERIC_VARIABLES = (
    "NVIDIA_TF32_OVERRIDE",
    "TORCH_ALLOW_TF32_CUBLAS_OVERRIDE",
    "TRITON_DEBUG",
    "TRITON_DEFAULT_FP_FUSION",
    "TRITON_F32_DEFAULT",
    "TRITON_FORCE_DISABLE_FP_FUSION",
)
"""The environment variables that change what CUDA, PyTorch or Triton computes for any code."""


class ReadKind(StrEnum):
    """The kinds of thing that code reads."""

    OWN_FILE = "own-file"
    """The file that defines a substrate or a model, at any path. The read's name lists its entry points."""
    SCHEMA = "schema"
    """The parts of a substrate's schema that the problem's key does not hash: its sizes and its claims."""
    MODULE = "module"
    FILE = "file"
    PATH = "path"
    """A file that the code looks for or names.

    It is tracked since a compiled library may read it unlogged.
    """
    FOLDER = "folder"
    VARIABLE = "variable"
    """An environment variable. A read with an empty name means the list of all variables' names."""
    WRITTEN = "written"
    """A file that the code itself writes, and which is therefore no input."""
    OUTSIDE = "outside"
    """Another process or the network, whose answer cannot be known without asking again."""


class Read(NamedTuple):
    """One module, file, folder or environment variable that code has read."""

    source: ReadKind
    name: str

    def __str__(self) -> str:
        name = self.name.removeprefix(_HERE)
        wordings = {
            ReadKind.OWN_FILE: "its file",
            ReadKind.SCHEMA: "its schema",
            ReadKind.MODULE: f"the module {name}",
            ReadKind.VARIABLE: f"${name}" if name else "the environment",
        }
        return wordings.get(self.source, name)


class ReadHasher(NamedTuple):
    """Hashes the current state of what a user's problem or check has read, even if its code has moved."""

    file: Path
    roots: Sequence[Path]
    """The folders that the code's imports start from."""
    declared: dict[Read, str]
    """The reads that are known without running the code, each with the hash of its state."""

    @classmethod
    def of_target(cls, target: Target) -> "ReadHasher":
        project, substrate = target.project, target.substrate
        reader = cls(target.path, project.roots if project else [target.path.parent], {})
        if project:
            for path, module in project.modules.items():
                reader.declared[reader.located(Read(ReadKind.FILE, str(path)))] = _state_of_code(module)
                reader._declare(module.body, path)
        else:
            # A model's target does not keep its source.
            module = syntax.parse(target.source or syntax.read_source(target.path), str(target.path))
            entries = [substrate.launcher, substrate.reference] if target.source else []
            reader.declared[Read(ReadKind.OWN_FILE, " ".join(entries))] = _state_of_code(module, entries)
            reader._declare(_bearing_on(module, entries), target.path)
        dims = {name: asdict(dim) for name, dim in substrate.dims.items()}
        official = {revision: asdict(each) for revision, each in target.problem.official.items()}
        sizes = hashing.digest(dims, official, target.problem.minimum, substrate.tuner_configs)
        reader.declared[Read(ReadKind.SCHEMA, "sizes")] = sizes
        # Each claim is a separate read, so that adding a claim keeps stored results and removing one does
        # not.
        reader.declared.update({Read(ReadKind.SCHEMA, claim): "claimed" for claim in substrate.supports})
        return reader

    @classmethod
    def of_check(cls, file: Path, statements: Sequence[ast.stmt]) -> "ReadHasher":
        reader = cls(file, [file.parent], {})
        reader._declare(statements, file)
        return reader

    @classmethod
    def of_file(cls, file: Path) -> "ReadHasher":
        """A hasher for what a file reads, where the file's own text is hashed elsewhere."""
        try:
            return cls.of_check(file, syntax.parse(syntax.read_source(file), str(file)).body)
        except InputError:
            return cls.of_check(file, [])

    def logged(self, lines: Iterable[bytes]) -> set[Read]:
        """The reads in these lines of a worker's log."""
        return {self.located(Read(ReadKind(source), name)) for source, name in map(json.loads, lines)}

    def _declare(self, statements: Sequence[ast.stmt], file: Path) -> None:
        nodes = [node for statement in statements for node in ast.walk(statement)]
        reads = [Read(ReadKind.VARIABLE, name) for name in _NUMERIC_VARIABLES]
        reads += (Read(ReadKind.PATH, name) for name in _files_named(nodes, file.parent))
        # Workers import numpy before the user's code does, so that import is never logged. Declare it here.
        if any(each.parts[0] == "numpy" for _, each in syntax.imports_among(nodes)):
            reads.append(Read(ReadKind.MODULE, "numpy.version"))
        self.declared.update({read: self.state(read) for read in map(self.located, reads)})

    def located(self, read: Read) -> Read:
        """The same read, with a path inside the project made relative."""
        is_path = read.source in (ReadKind.FILE, ReadKind.PATH, ReadKind.FOLDER, ReadKind.WRITTEN)
        if is_path and any(Path(read.name).is_relative_to(root) for root in self.roots):
            return read._replace(name=_HERE + os.path.relpath(read.name, self.file.parent))
        return read

    def state(self, read: Read) -> str:
        """A hash of the current content of the file, folder, module or variable that `read` names."""
        if read in self.declared:
            return self.declared[read]
        match read.source:
            case ReadKind.OWN_FILE:
                return _state_of_file(self.file, read.name.split())
            case ReadKind.FILE | ReadKind.PATH:
                return _state_of_file(self._path(read))
            case ReadKind.FOLDER:
                return _state_of_folder(self._path(read))
            case ReadKind.MODULE:
                states = {_state_of_file(Path(each)) for each in _origins(read.name, self.roots)}
                return hashing.digest(sorted(states)) if states else ABSENT
            case ReadKind.VARIABLE if read.name:
                return hashing.digest(read.name, os.environ[read.name]) if read.name in os.environ else ABSENT
            case ReadKind.VARIABLE:
                return hashing.digest(sorted(os.environ))
        return ABSENT

    def _path(self, read: Read) -> Path:
        name = read.name.removeprefix(_HERE)
        return Path(name if name == read.name else os.path.normpath(self.file.parent / name))


def _files_named(nodes: Iterable[ast.AST], folder: Path) -> Iterator[str]:
    """The existing files that string literals name, relative to the working folder or to `folder`."""
    for node in nodes:
        if isinstance(node, ast.Constant) and isinstance(node.value, str):
            yield from filter(os.path.isfile, (node.value, str(folder / node.value)))


def _bearing_on(module: ast.Module, entries: Sequence[str]) -> list[ast.stmt]:
    """The statements that may affect what the functions in `entries` compute.

    The main block is always left out. If `entries` is not empty, so are the declarations and plain functions
    that nothing uses.
    """
    statements = [each for each in module.body if not syntax.is_main_block(each)]
    names = syntax.names_in(statements)
    names |= {node.attr for each in statements for node in ast.walk(each) if isinstance(node, ast.Attribute)}
    if not entries or names & _LOOKUPS_BY_NAME:
        return statements
    inert = {*declaring_statements(module), *filter(_only_defines, statements)}
    active = [each for each in statements if each not in inert]
    kept = {*active, *syntax.statements_in_play(module, {*entries, *syntax.names_in(active)})}
    return [each for each in statements if each in kept]


def _only_defines(statement: ast.stmt) -> bool:
    """Whether a statement is a `def` whose decorators and default arguments call nothing but Triton."""
    if not isinstance(statement, ast.FunctionDef):
        return False
    inner = (node for each in (statement.args, *statement.decorator_list) for node in ast.walk(each))
    called = [*statement.decorator_list, *(node for node in inner if isinstance(node, ast.Call))]
    return all(ast.unparse(each).startswith("triton.") for each in called)


def _state_of_code(module: ast.Module, entries: Sequence[str] = ()) -> str:
    return hashing.digest(syntax.normal_form(_bearing_on(module, entries)))


def _state_of_file(path: Path, entries: Sequence[str] = ()) -> str:
    """A hash of a file. A project's Python is hashed by its syntax, so that a comment reruns nothing."""
    if not os.path.isfile(path):  # noqa: PTH113
        return "no regular file" if os.path.exists(path) else ABSENT  # noqa: PTH110
    if path.suffix == ".py" and not set(INSTALL_FOLDERS) & set(path.parts):
        with contextlib.suppress(InputError):
            return _state_of_code(syntax.parse(syntax.read_source(path), str(path)), entries)
    try:
        with path.open("rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest()
    except OSError:
        return "unreadable"


def _state_of_folder(path: Path) -> str:
    try:
        return hashing.digest(sorted({each.name for each in path.iterdir()} - {"__pycache__"}))
    except OSError:
        return ABSENT


def _origins(module: str, roots: Sequence[Path]) -> Iterator[str]:
    """The files that importing `module` could load, from `roots` or from `sys.path`. Nothing is imported."""
    top, *parts = module.split(".")
    specs: list[ModuleSpec | None] = [PathFinder.find_spec(top, list(map(str, roots)))]
    with contextlib.suppress(ImportError, ValueError):
        specs.append(importlib.util.find_spec(top))
    for spec in specs:
        for part in parts:
            spec = spec and PathFinder.find_spec(part, list(spec.submodule_search_locations or ()))
        if spec and spec.origin:
            yield spec.origin
