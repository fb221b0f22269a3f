"""Resolve what a user names (a substrate, problem, level or path) to problems and their source."""

import functools
import itertools
import os
import re
from collections.abc import Iterable, Mapping
from dataclasses import asdict, dataclass
from importlib import resources
from pathlib import Path

from kernelmut.errors import InputError, match_name
from kernelmut.spec.probes.recipe import GENERATOR_VERSION, WHOLE_IN_FP32, WIDE_INDICES_VERSION
from kernelmut.spec.targets.declarations import declared_substrates
from kernelmut.spec.targets.project_code import ProjectCode
from kernelmut.substrate import Option, Problem, Substrate, Tensor
from kernelmut.substrate.sizes import size_of
from kernelmut.support import hashing, syntax
from kernelmut.support.languages import CUDA_PROBLEM_PREFIX, CUDA_SUFFIXES, Language

BUNDLED_PREFIX = "kernelmut:"
CHECKOUT_PREFIX = "kernelbench:"
_SUBFOLDERS = {Language.TRITON: "", Language.CUDA: "cuda"}
"""Where each language's files lie in the folder of bundled substrates."""


@dataclass(frozen=True)
class Target:
    """One problem, with the substrate and the file that implement it."""

    problem: Problem
    substrate: Substrate
    path: Path
    source: str

    @property
    def id(self) -> str:
        return self.problem.id

    @functools.cached_property
    def location(self) -> str:
        """How a matrix refers to the file. A bundled file's location is valid on any machine."""
        if not _is_bundled_file(self.path):
            return str(self.path)
        return BUNDLED_PREFIX + self.path.relative_to(_bundled_folder()).as_posix()

    @property
    def options(self) -> dict[str, Option]:
        """The values of the options and constants, which are the same in every probe of this problem."""
        return {**self.substrate.options, **self.substrate.constants, **self.problem.options}

    def minimum(self, dim: str) -> int:
        return max(self.substrate.dims[dim].minimum, self.problem.minimum.get(dim, 1))

    def legal_sizes(self, sizes: Mapping[str, int]) -> dict[str, int]:
        """The nearest legal size for each dimension. The given sizes must already be at least the minimum."""
        return {name: self.substrate.dims[name].nearest_legal(size) for name, size in sizes.items()}

    def generator_at(self, sizes: Mapping[str, int]) -> int:
        """The version that draws a new probe. The official sizes count too, as it may grow to them."""
        bounds = (
            tensor.plain_bound(extents_of(each, self.options))
            for tensor in self.substrate.tensors.values()
            if tensor.below
            for each in (sizes, *(official.sizes for official in self.problem.official.values()))
        )
        return WIDE_INDICES_VERSION if max(bounds, default=0) > WHOLE_IN_FP32 else GENERATOR_VERSION

    @functools.cached_property
    def project(self) -> ProjectCode | None:
        """The launcher's and reference's code, read from disk. None if the declaring file defines them."""
        own = self.substrate
        return ProjectCode.of(own.launcher, own.reference, self.path.parent) if own.is_elsewhere else None

    def elements(self, sizes: Mapping[str, int]) -> int:
        extents = extents_of(sizes, self.options)
        return sum(size_of(tensor.shape, extents) for tensor in self.substrate.tensors.values())

    @functools.cached_property
    def fingerprint(self) -> str:
        """A hash of what a cell depends on in this target: the code that runs, and its inputs' schema."""
        substrate, backward = self.substrate, self.substrate.backward
        module = syntax.parse(self.source, str(self.path))
        code = syntax.statements_in_play(module, [substrate.launcher, substrate.reference])
        code += syntax.side_effects(module)
        for file in syntax.local_imports(code, self.path):
            code += syntax.parse(syntax.read_source(file), str(file)).body
        described = [syntax.normal_form(code), substrate.launcher, substrate.reference]
        if project := self.project:
            names = [each and each.name for each in (project.launcher, project.reference)]
            described = [
                project.normal_form(),
                names,
                substrate.call_text,
                substrate.writes,
                substrate.overwrites,
                *filter(None, [substrate.launcher_weights, substrate.reference_weights]),
            ]
        return hashing.digest(
            *described,
            _described(substrate.tensors),
            list(substrate.reduces),
            substrate.defines_ties,
            *(["subtracts sums"] if substrate.subtracts_sums else []),
            *([backward.of, _described(backward.upstream), backward.reduces] if backward else []),
            *([substrate.precision, substrate.inferred] if substrate.precision or substrate.inferred else []),
            *([sorted(substrate.excludes)] if substrate.excludes and not is_bundled(self.location) else []),
        )


def is_bundled(location: str) -> bool:
    """Whether a location is a bundled substrate or a KernelBench problem. Neither reads data files."""
    return location.startswith((BUNDLED_PREFIX, CHECKOUT_PREFIX))


def extents_of(sizes: Mapping[str, int], options: Mapping[str, Option]) -> dict[str, int]:
    """The value of every name that a shape may use: the dimensions and the integer options."""
    return {**{name: value for name, value in options.items() if isinstance(value, int)}, **sizes}


def problem_order(problem_id: str) -> list[tuple[int, str]]:
    """A sort key that puts L1/2 before L1/19."""
    return [(int(part), "") if part.isdigit() else (0, part) for part in re.split(r"(\d+)", problem_id)]


def names_selecting(problem_id: str, substrate: str) -> set[str]:
    """The names that select a problem: its id, its level and its substrate.

    A bundled CUDA problem has `cuda` as its level and `cuda/softmax` as its substrate, so that the plain
    names select only Triton.
    """
    return {problem_id, problem_id.partition("/")[0], substrate_name(problem_id, substrate)}


def substrate_name(problem_id: str, declared: str) -> str:
    """The name that selects a problem's substrate, given the name in its declaration."""
    return CUDA_PROBLEM_PREFIX + declared if problem_id.startswith(CUDA_PROBLEM_PREFIX) else declared


def targets_in(path: Path) -> list[Target]:
    """The problems that a file declares."""
    return targets_of(syntax.read_source(path), path)


def targets_of(source: str, path: Path) -> list[Target]:
    """The problems that a file's source declares. A substrate with no problems becomes one, named after it.

    `path` may also be a location, as a matrix stores it.
    """
    return [
        Target(problem, substrate, _file_at(str(path)).resolve(), source)
        for substrate in declared_substrates(source, str(path))
        for problem in substrate.problems or [Problem(substrate.name)]
    ]


def bundled_targets(language: Language = Language.TRITON) -> tuple[Target, ...]:
    """Every bundled problem of one language, in order of id."""
    return _read_bundled(language)


@functools.cache
def _read_bundled(language: Language) -> tuple[Target, ...]:
    found = [target for path in _bundled_folder(language).glob("*.py") for target in targets_in(path)]
    return tuple(sorted(found, key=lambda target: problem_order(target.id)))


@functools.cache
def bundled_substrate(name: str) -> Target:
    """The first problem of the bundled substrate with this name."""
    language = Language.CUDA if name.startswith(CUDA_PROBLEM_PREFIX) else Language.TRITON
    return _bundled_names([language])[name][0]


def targets_at(location: str) -> list[Target]:
    """The problems of the file at a stored location."""
    return targets_in(_file_at(location))


def _file_at(location: str) -> Path:
    name = location.removeprefix(BUNDLED_PREFIX)
    if name == location:
        return Path(location)
    subfolder, _, file = name.rpartition("/")
    if subfolder not in _SUBFOLDERS.values() or name.startswith("/") or Path(file).name != file:
        raise InputError(f"{location} is no file that kernelmut comes with")
    return _bundled_folder() / name


def _is_bundled_file(path: Path) -> bool:
    return path.parent in map(_bundled_folder, Language)


def is_path(name: str) -> bool:
    """Whether a target's name means a path.

    A bundled name wins over a folder of the same name, unless it is CUDA's: many projects have such a folder.
    """
    if name.endswith((".py", *CUDA_SUFFIXES)):
        return True
    bundled = map(str.casefold, _bundled_names([Language.TRITON]))
    # Unlike `Path.exists`, this returns False for an empty name and for one that is too long for a path.
    return os.path.exists(name) and name.casefold() not in bundled  # noqa: PTH110


def resolve(names: Iterable[str]) -> list[Target]:
    """The problems that `names` select, each once."""
    selected: dict[str, Target] = {}
    for name in names:
        for target in _declared_at(Path(name)) if is_path(name) else _bundled_by_name(name):
            if selected.setdefault(target.id, target) != target:
                other = selected[target.id].path
                raise InputError(f"problem {target.id} is declared twice: in {other} and in {target.path}")
    return list(selected.values())


def python_files(path: Path) -> list[Path]:
    """The Python files at a path, without hidden folders and Python environments."""
    return source_files(path, (".py",))


def source_files(path: Path, suffixes: tuple[str, ...]) -> list[Path]:
    """The files with these suffixes at a path, without hidden folders and Python environments."""
    if not path.is_dir():
        return [path]
    found: list[Path] = []
    for folder, inner, files in os.walk(path):
        inner[:] = [name for name in inner if not (name.startswith(".") or _is_environment(folder, name))]
        found += (
            Path(folder, name) for name in files if name.endswith(suffixes) and not name.startswith(".")
        )
    return sorted(found)


def _is_environment(parent: str, name: str) -> bool:
    return any(os.path.exists(Path(parent, name, mark)) for mark in ("pyvenv.cfg", "conda-meta"))  # noqa: PTH110


def _declared_at(path: Path) -> list[Target]:
    targets = [target for file in python_files(path) for target in targets_in(file)]
    if not targets:
        raise InputError(
            f"{path} declares no Substrate(...), so it has no kernel with a reference to run. To audit a"
            " plain file, give --pytest, or name FILE.py:FUNCTION with --reference and --example. For a"
            " KernelBench solution, give its problem as --reference"
        )
    return targets


def _bundled_by_name(name: str) -> list[Target]:
    by_name = _bundled_names()
    return by_name[match_name("substrate or problem", name, by_name)]


def _bundled_names(languages: Iterable[Language] = Language) -> dict[str, list[Target]]:
    by_name: dict[str, list[Target]] = {}
    for target in itertools.chain.from_iterable(map(bundled_targets, languages)):
        for name in names_selecting(target.id, target.substrate.name):
            by_name.setdefault(name, []).append(target)
    return by_name


def _bundled_folder(language: Language = Language.TRITON) -> Path:
    return Path(str(resources.files("kernelmut.substrates")), _SUBFOLDERS[language]).resolve()


def _described(tensors: Mapping[str, Tensor]) -> list[object]:
    """The tensors' fields, for hashing. Unset ones are left out, so a new field changes no stored key."""
    return [
        [name, {field: value for field, value in asdict(tensor).items() if value}]
        for name, tensor in tensors.items()
    ]
