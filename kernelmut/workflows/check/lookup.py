"""Turn the names that a user gives into a candidate and a reference, without running either."""

import re
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

from kernelmut.errors import InputError, match_name
from kernelmut.spec.targets.lookup import is_lowered_problem
from kernelmut.spec.targets.lowered_model import digest_of_file
from kernelmut.spec.targets.model_files import (
    ModelFile,
    checkout_problems,
    is_level_or_problem,
    is_model,
    problems_named,
)
from kernelmut.spec.targets.target import Target, is_path, problem_order, resolve, targets_in
from kernelmut.substrate import Substrate
from kernelmut.support import hashing, syntax
from kernelmut.workflows.check.messages import Candidate

_RUN_FILE = re.compile(r"level_(\d+)_problem_(\d+)_sample_\d+_kernel\.py")


def _split(name: str) -> tuple[Path, str | None]:
    file, colon, part = name.rpartition(".py:")
    return (Path(f"{file}.py"), part) if colon else (Path(name), None)


def candidate_named(name: str) -> Candidate:
    """The candidate that `file.py` or `file.py:function` names."""
    path, function = _split(name)
    if path.is_dir():
        raise InputError(f"{path} is a folder: a Checker takes one candidate, and `check` a run directory")
    syntax.read_source(path)
    return Candidate(path.resolve(), None if function == "ModelNew" else function or None)


def candidates_in(folder: Path, reference: str | None) -> list[tuple[Path, str]]:
    """The candidate files in a run directory, each with the name of its reference.

    That is the problem in the file's name, or else `reference`. A `reference` that is a level or a problem id
    selects among the files that are named for problems.
    """
    files = sorted(folder.glob("*.py"), key=lambda file: problem_order(file.name))
    named = {file: f"L{match[1]}/{match[2]}" for file in files if (match := _RUN_FILE.fullmatch(file.name))}
    if reference is None or (named and is_level_or_problem(reference)):
        wanted = reference and reference.upper()
        found = [(file, own) for file, own in named.items() if wanted in (None, own, own.partition("/")[0])]
    else:
        found = [(file, reference) for file in named or files if named or b"ModelNew" in file.read_bytes()]
    if not found:
        like = "level_1_problem_23_sample_0_kernel.py"
        raise InputError(f"{folder} has no candidate for {reference or f'any problem: no file like {like}'}")
    return found


def is_run_directory(name: str) -> bool:
    """Whether a name is a folder of solutions that are named for their problems."""
    return is_path(name) and any(_RUN_FILE.fullmatch(file.name) for file in Path(name).glob("*.py"))


def solutions_named(names: Sequence[str], reference: str | None, checkout: Path | None) -> dict[Path, Path]:
    """The problem file of each solution that some files and folders hold."""
    found = {}
    for name in names:
        path = Path(name)
        for file, problem in candidates_in(path, reference) if path.is_dir() else [(path, str(reference))]:
            solution = candidate_named(str(file))
            if not isinstance(model := reference_named(problem, solution, checkout), ModelFile):
                raise InputError(
                    f"only a problem's file says how to build a ModelNew, and {problem} is none: give that"
                    " file as the reference, or name a checkout with --kernelbench DIR"
                )
            found[solution.path] = model.path
    for stem, count in Counter(file.stem for file in found).items():
        if count > 1:
            raise InputError(f"a solution's results go by its file's name, and {count} are named {stem}.py")
    return found


def reference_named(name: str, candidate: Candidate, checkout: Path | None) -> Target | ModelFile:
    """The reference that a problem file, a problem id or a substrate names."""
    path, part = _split(name)
    if part is not None or is_path(name):
        if is_model(path):
            return ModelFile.at(path)
        return _declared_in(path, part, candidate)
    if is_level_or_problem(name) and "/" not in name:
        raise InputError(f"{name} is a level: name one problem, such as {name}/1")
    if is_level_or_problem(name) and checkout:
        return problems_named(name, checkout_problems(checkout))[0]
    if is_lowered_problem(name):
        raise InputError(f"{name} is KernelBench's: name a checkout of it with --kernelbench DIR")
    return resolve([name])[0]


def _declared_in(path: Path, part: str | None, candidate: Candidate) -> Target:
    targets = targets_in(path)
    if not targets:
        raise InputError(
            f"{path} is no reference: it has neither Model and get_inputs nor a Substrate(...). A plain"
            ' function needs an example call, as in --example "f(torch.randn(64, 1000))"'
        )
    if lacking := [each for each in targets if not each.substrate.reference]:
        raise InputError(
            f"{path} names no reference for {lacking[0].id}, so there is nothing to compare with"
        )
    by_name = {name: each for each in reversed(targets) for name in (each.substrate.name, each.id)}
    if part:
        return by_name[match_name(f"substrate of {path}", part, by_name)]
    fitting = [
        each for each in targets if each.substrate.launcher.rpartition(":")[2] == candidate.function
    ] or targets
    if len(names := {each.substrate.name for each in fitting}) > 1:
        raise InputError(f"{path} declares several substrates: name one, as in {path}:{min(names)}")
    return fitting[0]


def key_of(reference: Target | ModelFile) -> str:
    """A hash of a reference's code, under which a worker caches its exact answers."""
    if isinstance(reference, ModelFile):
        return hashing.digest(str(reference.path), digest_of_file(reference.path))
    return hashing.digest(reference.fingerprint, repr(reference.substrate), reference.id)


def describing(reference: Target | ModelFile, candidate: Candidate) -> Substrate | None:
    """The substrate whose `supports` and `excludes` describe this candidate, if there is one.

    Those of a bundled substrate describe only its own launcher. They apply only if the candidate's file
    declares that substrate, with the candidate as its launcher.
    """
    if isinstance(reference, ModelFile):
        return None
    if reference.location == str(reference.path):
        return reference.substrate
    try:
        declared = targets_in(candidate.path) if b"Substrate(" in candidate.path.read_bytes() else []
    except InputError:
        return None
    own = (each.substrate for each in declared if each.substrate.launcher == candidate.function)
    return next((each for each in own if each.name == reference.substrate.name), None)
