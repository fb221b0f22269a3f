"""Sort the targets that a user names into substrates and models."""

from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

from kernelmut.errors import InputError
from kernelmut.spec.targets.model_files import (
    ModelFile,
    checkout_problems,
    declares_substrate,
    is_level_or_problem,
    models_at,
    problems_named,
)
from kernelmut.spec.targets.target import Target, bundled_targets, is_path, python_files, resolve
from kernelmut.support import syntax


class NamedTargets(NamedTuple):
    substrates: list[Target]
    models: list[ModelFile]


def resolve_named(names: Iterable[str], checkout: Path | None) -> NamedTargets:
    """Resolve names to substrates and model files.

    A KernelBench problem that has a bundled substrate resolves to that substrate and not to the model file,
    since a substrate's shapes can vary freely.
    """
    problems = checkout_problems(checkout) if checkout else []
    bundled = {target.id for target in bundled_targets()}
    plain: list[str] = []
    models: list[ModelFile] = []
    for name in names:
        if is_path(name):
            found = models_at(Path(name))
            models += found
            plain += _declaring_files(Path(name)) if found else [name]
        elif is_level_or_problem(name) and problems:
            chosen = problems_named(name, problems)
            models += [model for model in chosen if model.id not in bundled]
            plain += [model.id for model in chosen if model.id in bundled]
        elif is_lowered_problem(name):
            raise InputError(
                f"{name} is lowered from KernelBench's files: name a checkout with --kernelbench DIR"
            )
        else:
            plain.append(name)
    named = NamedTargets(resolve(plain), list(dict.fromkeys(models)))
    paths = {target.id: target.path for target in named.substrates}
    for model in named.models:
        if paths.setdefault(model.id, model.path) != model.path:
            raise InputError(
                f"problem {model.id} is declared twice: in {paths[model.id]} and in {model.path}"
            )
    return named


def without_models(names: Iterable[str], command: str) -> list[str]:
    """The names with model files filtered out, for a command that takes no models.

    Raises if a name selects only models.
    """
    plain: list[str] = []
    for name in names:
        has_models = bool(models_at(Path(name))) if is_path(name) else is_lowered_problem(name)
        others = _declaring_files(Path(name)) if has_models and is_path(name) else []
        if has_models and not others:
            raise takes_no_models(command, name)
        plain += others or [name]
    return plain


def is_lowered_problem(name: str) -> bool:
    """Whether a name is a KernelBench level or problem outside level 1."""
    return is_level_or_problem(name) and name.upper().partition("/")[0] != "L1"


def takes_no_models(command: str, name: str) -> InputError:
    """The error for a command that was given a PyTorch model but does not accept models."""
    checkout = "" if is_path(name) else ", with --kernelbench DIR"
    return InputError(
        f"`{command}` does not take PyTorch models, such as {name}: `audit`, `run` and `referee` do{checkout}"
    )


def _declaring_files(path: Path) -> list[str]:
    return [str(file) for file in python_files(path) if declares_substrate(_text_of(file))]


def _text_of(file: Path) -> str:
    try:
        return syntax.read_source(file)
    except InputError:
        return ""
