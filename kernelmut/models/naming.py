"""Tell the models among the targets that a user names from the substrates."""

from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

from kernelmut import syntax
from kernelmut.errors import InputError
from kernelmut.models.files import (
    ModelFile,
    checkout_problems,
    is_level_or_problem,
    models_at,
    problems_named,
)
from kernelmut.substrate.targets import Target, bundled_targets, is_path, python_files, resolve


class Named(NamedTuple):
    substrates: list[Target]
    models: list[ModelFile]


def resolve_named(names: Iterable[str], checkout: Path | None) -> Named:
    """A KernelBench problem that has a bundled substrate means that, since its shapes can vary freely."""
    problems = checkout_problems(checkout) if checkout else []
    bundled = {target.id for target in bundled_targets()}
    plain: list[str] = []
    models: list[ModelFile] = []
    for name in names:
        if is_path(name):
            found = models_at(Path(name))
            models += found
            files = python_files(Path(name)) if found else []
            declaring = [file for file in files if "Substrate(" in _text_of(file)]
            plain += map(str, declaring) if found else [name]
        elif is_level_or_problem(name) and problems:
            chosen = problems_named(name, problems)
            models += [model for model in chosen if model.id not in bundled]
            plain += [model.id for model in chosen if model.id in bundled]
        elif is_level_or_problem(name) and name.upper().partition("/")[0] != "L1":
            raise InputError(
                f"{name} is lowered from KernelBench's files: name a checkout with --kernelbench DIR"
            )
        else:
            plain.append(name)
    named = Named(resolve(plain), list(dict.fromkeys(models)))
    paths = {target.id: target.path for target in named.substrates}
    for model in named.models:
        if paths.setdefault(model.id, model.path) != model.path:
            raise InputError(
                f"problem {model.id} is declared twice: in {paths[model.id]} and in {model.path}"
            )
    return named


def _text_of(file: Path) -> str:
    try:
        return syntax.read_source(file)
    except InputError:
        return ""
