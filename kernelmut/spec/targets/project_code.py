"""The code behind `file.py:function`, followed through its project's imports without running any of it."""

import ast
import os
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

from kernelmut.errors import InputError
from kernelmut.support import syntax

_ROOT_MARKERS = (".git", "pyproject.toml", "setup.py")
INSTALL_FOLDERS = ("site-packages", "dist-packages")
_LIBRARIES = ("torch", "triton", "kernelmut")
_HIGHEST_ROOT = 4
"""How many folders above a file's package are tried as the root of its imports."""

_LONGEST_NAME = 8
"""The most parts of a dotted name that are followed, since imports may form a cycle."""

_Parts = tuple[str, ...]


class EntryPoint(NamedTuple):
    """A function, and how to import it."""

    file: Path
    name: str
    root: Path

    @property
    def module(self) -> str:
        return ".".join(self.file.relative_to(self.root).with_suffix("").parts).removesuffix(".__init__")


def split_function(named: str, folder: Path) -> tuple[Path, str]:
    """Split `file.py:function` into the file's path, relative to `folder`, and the function's name."""
    file, _, name = named.rpartition(":")
    if not file.endswith(".py") or not all(part.isidentifier() for part in name.split(".")):
        raise InputError(f"name a function as file.py:function, not '{named}'")
    return (folder / file).resolve(), name


def function_from(folder: Path, file: Path, name: str) -> str:
    """Name a function as `file.py:function`, relative to `folder`."""
    return f"{Path(os.path.relpath(file, folder.resolve())).as_posix()}:{name}"


@dataclass(frozen=True)
class ProjectCode:
    """The files and definitions that a user's launcher and reference use."""

    launcher: EntryPoint
    reference: EntryPoint | None
    sources: Mapping[Path, str]
    """The source of each file that the launcher or reference uses, with its packages' `__init__.py` files."""
    launcher_names: Mapping[Path, set[str]]
    reference_names: Mapping[Path, set[str]]
    """For each file, the top-level names that the reference uses. `launcher_names` is the launcher's."""

    @classmethod
    def of(cls, launcher: str, reference: str, folder: Path) -> "ProjectCode":
        """Trace both functions, named as `file.py:function` relative to `folder`.

        `reference` may be empty.
        """
        files = _Files()
        own, uses = _traced(*split_function(launcher, folder), files, [])
        other = None
        its_uses: dict[Path, set[str]] = {}
        if reference:
            other, its_uses = _traced(*split_function(reference, folder), files, [own.root])
            if other.root != own.root and (top := _top_of(other)) == _top_of(own):
                raise InputError(f"{own.file} and {other.file} would both be imported as {top}: rename one")
        return cls(
            own, other, {path: files[path].source for path in sorted({*uses, *its_uses})}, uses, its_uses
        )

    @property
    def roots(self) -> list[Path]:
        return list(dict.fromkeys(each.root for each in (self.launcher, self.reference) if each))

    @cached_property
    def modules(self) -> dict[Path, ast.Module]:
        return {path: syntax.parse(source, str(path)) for path, source in self.sources.items()}

    @cached_property
    def launcher_statements(self) -> list[ast.stmt]:
        return [
            statement
            for path, names in self.launcher_names.items()
            for statement in syntax.statements_in_play(self.modules[path], names)
        ]

    @property
    def launcher_nodes(self) -> Iterator[ast.AST]:
        return (node for statement in self.launcher_statements for node in ast.walk(statement))

    @property
    def asks_for_cuda(self) -> bool:
        return any("cuda" in source for source in self.sources.values())

    def normal_form(self) -> list[object]:
        """The code in use, for hashing. It holds no path, so a project that moves keeps its results."""
        return [
            syntax.normal_form([*syntax.statements_in_play(module, names), *syntax.side_effects(module)])
            for path, module in self.modules.items()
            for names in [{*self.launcher_names.get(path, ()), *self.reference_names.get(path, ())}]
        ]


class _File(NamedTuple):
    source: str
    module: ast.Module
    defined: set[str]
    imports: dict[str, list[syntax.Import]]
    """The file's imports at any depth, by the name that each binds."""


class _Files(dict[Path, _File]):
    def __missing__(self, path: Path) -> _File:
        source = syntax.read_source(path)
        module = syntax.parse(source, str(path))
        imports: dict[str, list[syntax.Import]] = {}
        for name, imported in syntax.imports_among(ast.walk(module)):
            imports.setdefault(name, []).append(imported)
        defined = {name for statement in module.body for name in syntax.bound_names(statement)}
        self[path] = _File(source, module, defined, imports)
        return self[path]


def _traced(
    file: Path, name: str, files: _Files, others: Sequence[Path]
) -> tuple[EntryPoint, dict[Path, set[str]]]:
    """A function's entry point, and the top-level names that it uses in each file.

    The import root is the folder from which its imports reach the most files, and the nearest in a tie.
    """
    if files[file].defined.isdisjoint({name.partition(".")[0], "*"}):
        raise InputError(f"{file} does not define {name}")
    if "." in file.stem:
        raise InputError(f"Python cannot import {file}, since its name has a further dot")
    walks = {root: _Walk(files, [root, *others], file) for root in _possible_roots(file)}
    for walk in walks.values():
        walk.use(file, tuple(name.split(".")))
    root = max(walks, key=lambda root: len(walks[root].used))
    return EntryPoint(file, name, root), dict(sorted(walks[root].used.items()))


def import_root(file: Path) -> Path:
    """The folder from which a file's imports reach the most files, and the nearest in a tie."""
    files = _Files()
    walks = {root: _Walk(files, [root], file) for root in _possible_roots(file)}
    for walk in walks.values():
        for name in files[file].defined | files[file].imports.keys():
            walk.use(file, (name,))
    return max(walks, key=lambda root: len(walks[root].used))


def _possible_roots(file: Path) -> Iterator[Path]:
    plain = [folder for folder in file.parents if not (folder / "__init__.py").is_file()]
    for folder in plain[:_HIGHEST_ROOT]:
        yield folder
        if "." in folder.name or is_root(folder):
            return


def is_root(folder: Path) -> bool:
    """Whether a folder is the top of a project or of installed packages. Imports start no higher."""
    return folder.name in INSTALL_FOLDERS or any((folder / name).exists() for name in _ROOT_MARKERS)


def _top_of(entry: EntryPoint) -> str:
    return entry.module.partition(".")[0]


class _Walk:
    def __init__(self, files: _Files, roots: Sequence[Path], start: Path) -> None:
        self.used: dict[Path, set[str]] = {}
        self._files, self._roots, self._start = files, roots, start
        self._seen: set[tuple[Path, _Parts]] = set()

    def use(self, path: Path, parts: _Parts) -> None:
        pending = [(path, parts)]
        while pending:
            if (wanted := pending.pop()) not in self._seen:
                self._seen.add(wanted)
                pending += self._step(*wanted)

    def _step(self, path: Path, parts: _Parts) -> Iterator[tuple[Path, _Parts]]:
        file, names = self._files[path], self.used.setdefault(path, set())
        for package in path.parents:
            if package in self._roots:
                break
            if (package / "__init__.py").is_file():
                yield package / "__init__.py", ()
        if not parts:
            return
        head = parts[0]
        if parts[:2] == ("torch", "ops") and len(parts) > 3:
            yield from self._operator(path, f"{parts[2]}::{parts[3]}")
        for level, named in file.imports.get(head, []):
            yield from self._imported(path, level, named + parts[1:])
        if head not in file.defined:
            for level, named in file.imports.get("*", []):
                for other, _ in self._imported(path, level, named[:-1]):
                    if not self._files[other].defined.isdisjoint({head, "*"}):
                        yield other, parts
        elif head not in names:
            names.add(head)
            for statement in file.module.body:
                if head in syntax.bound_names(statement) or _gives_a_backward(statement, head):
                    yield from ((path, mention) for mention in _mentions(statement))

    def _operator(self, path: Path, name: str) -> Iterator[tuple[Path, _Parts]]:
        """The function that defines a custom operator, in this file or in one that it imports."""
        imports = [each for own in self._files[path].imports.values() for each in own]
        for file in {path, *(found for each in imports for found, _ in self._imported(path, *each))}:
            for statement in self._files[file].module.body:
                if isinstance(statement, ast.FunctionDef):
                    arguments = (node for each in statement.decorator_list for node in ast.walk(each))
                    if any(isinstance(node, ast.Constant) and node.value == name for node in arguments):
                        yield file, (statement.name,)

    def _imported(self, importer: Path, level: int, parts: _Parts) -> Iterator[tuple[Path, _Parts]]:
        if level:
            folder = importer.parents[min(level, len(importer.parents)) - 1]
            if any(root in folder.parents for root in self._roots):
                yield from _members(folder, parts)
            return
        for root in self._roots if parts[0] not in _LIBRARIES else ():
            # In site-packages, follow imports only within the same package. The others are separate projects.
            if root.name not in INSTALL_FOLDERS or self._start.is_relative_to(root / parts[0]):
                yield from _members(root, parts, is_package=False)


def _members(folder: Path, parts: _Parts, *, is_package: bool = True) -> Iterator[tuple[Path, _Parts]]:
    """The files of a package that may define a dotted name, each with the rest of the name to look up.

    The name may be a submodule, or be bound by `__init__.py`, or both.
    """
    if is_package and (folder / "__init__.py").is_file():
        yield folder / "__init__.py", parts[:_LONGEST_NAME]
    if parts and (folder / f"{parts[0]}.py").is_file():
        yield folder / f"{parts[0]}.py", parts[1:_LONGEST_NAME]
    elif parts and (folder / parts[0]).is_dir():
        yield from _members(folder / parts[0], parts[1:])


def _gives_a_backward(statement: ast.stmt, name: str) -> bool:
    is_call = isinstance(statement, ast.Expr) and isinstance(statement.value, ast.Call)
    return is_call and (name, "register_autograd") in _mentions(statement)


def _mentions(statement: ast.stmt) -> Iterator[_Parts]:
    for node in ast.walk(statement):
        attributes: list[str] = []
        while isinstance(node, ast.Attribute):
            attributes.insert(0, node.attr)
            node = node.value
        if isinstance(node, ast.Name):
            yield node.id, *attributes
