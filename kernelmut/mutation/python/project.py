"""Find a name's definition by following a project's imports and aliases, without running any code."""

from __future__ import annotations

import ast
import contextlib
import itertools
from collections import defaultdict
from collections.abc import Iterator
from functools import cache, cached_property, lru_cache
from pathlib import Path
from typing import NamedTuple, TypeAlias

from kernelmut.errors import InputError
from kernelmut.mutation.python.kernels import Kernels, find_kernels, jit_functions, unwrapped
from kernelmut.mutation.python.names import Names, dotted, is_triton, library_name
from kernelmut.spec.targets.project_code import INSTALL_FOLDERS, is_root
from kernelmut.support import syntax

_LIBRARIES = ("triton", "torch")  # Always the real libraries, even if a project has such a folder.
_FILES_KEPT = 512


class Definition(NamedTuple):
    """A function, and the file that defines it."""

    file: SourceFile
    function: ast.FunctionDef

    @property
    def is_jit(self) -> bool:
        return self.function in self.file.jitted


# What a name resolves to: a function of the project, a dotted name outside the project, or the error from a
# file that could not be read.
Origin: TypeAlias = Definition | str | InputError
_Trail: TypeAlias = frozenset[tuple[Path, str]]  # The (file, name) pairs followed so far, to stop cycles.


class SourceFile:
    """One parsed file. Without a project, no import is followed."""

    def __init__(self, source: str, name: str, project: Project | None = None) -> None:
        self.source = source
        self.name = name
        self.path = Path(name).resolve()
        self.syntax = syntax.parse(source, name)
        self._project = project
        self._walks: dict[ast.AST, list[ast.AST]] = {}
        self._origins: dict[str, list[Origin]] = {}

    @cached_property
    def nodes(self) -> list[ast.AST]:
        return list(ast.walk(self.syntax))

    @cached_property
    def names(self) -> Names:
        return Names(self.nodes, self._triton_name)

    @cached_property
    def jitted(self) -> list[ast.FunctionDef]:
        return jit_functions(self.nodes, self.names)

    @cached_property
    def kernels(self) -> Kernels:
        return find_kernels(self.syntax, self.nodes, self.names, self.jitted, self._is_imported_kernel)

    def walk(self, root: ast.AST) -> list[ast.AST]:
        if root not in self._walks:
            self._walks[root] = list(ast.walk(root))
        return self._walks[root]

    def follow(self, name: str) -> list[Origin]:
        """Everything that a dotted name may refer to. Every branch of a conditional definition counts."""
        if name not in self._origins:
            self._origins[name] = list(self._follow(tuple(name.split(".")), frozenset()))
        return self._origins[name]

    def definitions(self, name: str) -> list[Definition]:
        return [origin for origin in self.follow(name) if isinstance(origin, Definition)]

    def _is_imported_kernel(self, name: str) -> bool:
        return any(found.file.path != self.path and found.is_jit for found in self.definitions(name))

    def _triton_name(self, name: str) -> str | None:
        """Triton's name for an alias, a re-export, or another file's wrapper of one of its functions."""
        if direct := self._direct_triton_name(name):
            return direct
        for file, function in self.definitions(name):
            if file.path != self.path and file._wraps_its_namesake(function):
                return f"triton.language.{function.name}"
        return None

    def _direct_triton_name(self, name: str) -> str | None:
        return next((each for each in self.follow(name) if isinstance(each, str) and is_triton(each)), None)

    def _wraps_its_namesake(self, function: ast.FunctionDef) -> bool:
        """Whether a function only returns a call to Triton's function of the same name, perhaps with a cast.

        An example is `def exp(x): return tl.exp(x.to(tl.float32))`.
        """
        match function.body[ast.get_docstring(function) is not None :]:
            case [ast.Return(ast.Call(ast.Attribute(ast.Call(callee), "to")) | ast.Call(callee))]:
                return library_name(self._direct_triton_name(dotted(callee)) or "") == f"tl.{function.name}"
        return False

    @cached_property
    def _bindings(self) -> dict[str, list[syntax.Import | ast.FunctionDef | ast.expr]]:
        bindings: dict[str, list[syntax.Import | ast.FunctionDef | ast.expr]] = defaultdict(list)
        for name, imported in syntax.imports_among(_statements(self.syntax, into_definitions=True)):
            bindings[name].append(imported)
        for node in _statements(self.syntax, into_definitions=False):
            match node:
                case ast.FunctionDef(name=name):
                    bindings[name].append(node)
                case ast.Assign([ast.Name(name)], value) | ast.AnnAssign(
                    ast.Name(name), _, ast.expr() as value
                ):
                    bindings[name].append(value)
        return dict(bindings)

    def _follow(self, parts: tuple[str, ...], trail: _Trail) -> Iterator[Origin]:
        head, rest = parts[0], parts[1:]
        if head not in self._bindings:
            for file in self._starred:
                if head in file._bindings:
                    yield from file._follow(parts, trail)
            return
        if (self.path, head) in trail:
            return
        trail |= {(self.path, head)}
        for binding in self._bindings[head]:
            if isinstance(binding, syntax.Import):
                yield from self._imported(binding.level, binding.parts + rest, trail)
            elif isinstance(binding, ast.expr):
                for value in unwrapped(binding):
                    found = self._follow((*dotted(value).split("."), *rest), trail)
                    # A wrapped function is still that function. Any other result of a call is unknown.
                    is_call = isinstance(binding, ast.Call)
                    yield from (each for each in found if not is_call or isinstance(each, Definition))
            elif not rest:
                yield Definition(self, binding)

    @cached_property
    def _starred(self) -> list[SourceFile]:
        """The files of the project from which `import *` takes names, directly or through each other."""
        found = {self.path: self}
        pending = [self]
        while pending and self._project:
            for path in pending.pop()._star_paths():
                with contextlib.suppress(InputError):
                    if (file := self._project.read(path)).path not in found:
                        found[file.path] = file
                        pending.append(file)
        return list(found.values())[1:]

    def _star_paths(self) -> Iterator[Path]:
        for star in self._bindings.get("*", ()):
            if isinstance(star, syntax.Import) and (folder := self._folder_of(star.level, star.parts[0])):
                module = folder.joinpath(*star.parts[:-1])
                yield module / "__init__.py" if module.is_dir() else module.with_suffix(".py")

    def _imported(self, level: int, parts: tuple[str, ...], trail: _Trail) -> list[Origin]:
        if self._project and (folder := self._folder_of(level, parts[0])):
            return self._project.member(folder, parts, trail)
        return [] if level else [".".join(parts)]

    def _folder_of(self, level: int, package: str) -> Path | None:
        """The folder from which an import is resolved, or None if the import leads outside the project."""
        if level:
            return self.path.parents[level - 1] if level <= len(self.path.parents) else None
        if self._project is None or package in _LIBRARIES:
            return None
        return self._project.folder_with(package, self.path.parent)


class Project:
    """The files that a target's imports lead to. Recently used files are cached, already parsed."""

    def __init__(self) -> None:
        self.read = lru_cache(_FILES_KEPT)(self._read)
        self._entries = cache(_entries)
        self.folder_with = cache(_folder_with)

    def member(self, folder: Path, parts: tuple[str, ...], trail: _Trail) -> list[Origin]:
        """What a dotted name refers to in a package: in a submodule, or else in `__init__.py`."""
        head, rest, entries = parts[0], parts[1:], self._entries(folder)
        found: list[Origin] = []
        if rest and f"{head}.py" in entries:
            found = self._in_file(folder / f"{head}.py", rest, trail)
        elif rest and head in entries:
            found = self.member(folder / head, rest, trail)
        if found or "__init__.py" not in entries:
            return found
        return self._in_file(folder / "__init__.py", parts, trail)

    def _in_file(self, path: Path, parts: tuple[str, ...], trail: _Trail) -> list[Origin]:
        try:
            return list(self.read(path)._follow(parts, trail))
        except InputError as error:
            return [error]

    def _read(self, path: Path) -> SourceFile:
        return SourceFile(syntax.read_source(path), str(path), self)


def _entries(folder: Path) -> frozenset[str]:
    try:
        return frozenset(entry.name for entry in folder.iterdir())
    except OSError:
        return frozenset()


def _folder_with(package: str, importer: Path) -> Path | None:
    """The folder that holds a top-level package or module, as imported by code in the folder `importer`."""
    for folder in _search_path(importer):
        if folder.name in INSTALL_FOLDERS and not importer.is_relative_to(folder / package):
            continue  # Other packages in site-packages are separate projects.
        if (folder / package).is_dir() or (folder / f"{package}.py").is_file():
            return folder
    # A package needs no `__init__.py`, but its own files may still import it by name.
    return next((each.parent for each in (importer, *importer.parents) if each.name == package), None)


def _search_path(folder: Path) -> list[Path]:
    """The folders in which absolute imports are looked up.

    They are the non-package folders from `folder` up to its project's root, and any `src` folder in those.
    """
    upwards = [folder, *folder.parents]
    plain = [each for each in upwards if not (each / "__init__.py").is_file()]
    root = next((each for each in plain if is_root(each)), plain[0] if plain else folder)
    within = itertools.takewhile(lambda each: each.is_relative_to(root), plain)
    return [place for each in within for place in (each, each / "src") if place.is_dir()]


def _statements(block: ast.AST, *, into_definitions: bool) -> Iterator[ast.AST]:
    for field in ("body", "handlers", "orelse", "finalbody", "cases"):
        for statement in getattr(block, field, ()):
            yield statement
            if into_definitions or not isinstance(statement, syntax.DEFINITIONS):
                yield from _statements(statement, into_definitions=into_definitions)
