"""Find model files in KernelBench's format, without running them."""

import re
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from kernelmut.errors import InputError, match_name
from kernelmut.spec.targets.target import CHECKOUT_PREFIX, problem_order, python_files
from kernelmut.support import syntax

_PROBLEM_FILE = re.compile(r"level(\d+)/(\d+)_(.+)\.py")
_LEVEL_OR_PROBLEM = re.compile(r"L\d+(/\d+)?", re.IGNORECASE)
ENTRY_POINTS = ("Model", "get_inputs", "get_init_inputs")


@dataclass(frozen=True)
class ModelFile:
    """A file in KernelBench's format, with its problem id and title."""

    id: str
    title: str
    path: Path
    location: str
    """How a matrix refers to the file. A KernelBench problem's location is valid in any checkout."""

    @classmethod
    def at(cls, path: Path) -> "ModelFile":
        return cls(path.stem, "", path.resolve(), str(path.resolve()))


def is_model(path: Path) -> bool:
    """Whether a file's text looks like a model in KernelBench's format.

    A file with a syntax error still counts, so that the error is reported later.
    """
    try:
        source = syntax.read_source(path)
    except InputError:
        return False
    named = sum(bool(re.search(rf"\b{name}\b", source)) for name in ENTRY_POINTS)
    return named >= 2 and not declares_substrate(source)


def declares_substrate(source: str) -> bool:
    """Whether a file's text mentions `Substrate(`, under any import alias."""
    return bool(re.search(r"Substrate\s*\(|\bSubstrate\s+as\b", source))


def models_at(path: Path) -> list[ModelFile]:
    """The model files at a path, which is a file or a folder."""
    return [ModelFile.at(file) for file in python_files(path) if is_model(file)]


def checkout_problems(checkout: Path) -> list[ModelFile]:
    """The problems in a checkout of KernelBench, or in its folder of levels."""
    levels = checkout / "KernelBench" if any(checkout.glob("KernelBench/level*")) else checkout
    found = [
        ModelFile(
            f"L{name[1]}/{name[2]}", name[3].replace("_", " "), path.resolve(), CHECKOUT_PREFIX + name[0]
        )
        for path in levels.glob("level*/*.py")
        if (name := _PROBLEM_FILE.fullmatch(path.relative_to(levels).as_posix()))
    ]
    if not found:
        raise InputError(f"{checkout} is no KernelBench checkout: it has no file like level1/1_name.py")
    return sorted(found, key=lambda model: problem_order(model.id))


def is_level_or_problem(name: str) -> bool:
    """Whether a name is like `L2` or `L2/7`."""
    return bool(_LEVEL_OR_PROBLEM.fullmatch(name))


def problems_named(name: str, problems: Iterable[ModelFile]) -> list[ModelFile]:
    """The problems that a level such as `L2`, or an id, selects."""
    by_name: dict[str, list[ModelFile]] = {}
    for problem in problems:
        for known in (problem.id, problem.id.partition("/")[0]):
            by_name.setdefault(known, []).append(problem)
    return by_name[match_name("KernelBench problem", name, by_name)]


def in_checkout(location: str) -> bool:
    """Whether a stored location refers to a file in a checkout of KernelBench."""
    return location.startswith(CHECKOUT_PREFIX)


def model_at(location: str, checkout: Path | None) -> ModelFile:
    """The file that a matrix or a witness refers to."""
    if not in_checkout(location):
        return ModelFile.at(Path(location))
    name = location.removeprefix(CHECKOUT_PREFIX)
    if checkout is None:
        raise InputError(f"{name} is KernelBench's: name a checkout of it with --kernelbench DIR")
    for problem in checkout_problems(checkout):
        if problem.location == location:
            return problem
    raise InputError(f"{checkout} has no {name}")
