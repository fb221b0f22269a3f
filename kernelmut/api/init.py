"""Infer the schema of the user's own kernel, and write it out as a target."""

from __future__ import annotations

import ast
import contextlib
import functools
import math
import os
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from kernelmut.api.arguments import AnyPath
from kernelmut.api.run import noting_failure
from kernelmut.errors import InputError
from kernelmut.spec.targets.project_code import ProjectCode, function_from, split_function
from kernelmut.substrate import Substrate
from kernelmut.support import hashing
from kernelmut.support.files import write_atomically

if TYPE_CHECKING:
    from kernelmut.analysis.scoring.suspected_bugs import SuspectedBug
    from kernelmut.runtime.executor import Executor
    from kernelmut.workflows.check.session import CheckWorkers

_Inference = Callable[[ProjectCode, str, str, str], tuple[Substrate, list[str]]]
_IN_A_MATRIX = "schemas"
_PROBLEM_CALL = "f(*get_init_inputs())(*get_inputs())"
_MARK = "# Each run with --example writes this file anew. `kernelmut init` makes one to edit.\n#\n"


@dataclass(frozen=True)
class InferredSchema:
    """The result of `init`: the schema that it wrote, and the bugs that its trial calls found."""

    file: str
    problem: str
    text: str
    notes: list[str]
    """Remarks on what the trial calls showed, where the user may not expect it."""
    suspected_bugs: list[SuspectedBug]
    """The inputs that the schema leaves out because the code is silently wrong on them."""


def init(
    function: str,
    *,
    example: str,
    reference: str | None = None,
    out: AnyPath | None = None,
    device: str = "auto",
) -> InferredSchema:
    """Infer a schema for `file.py:function` from an example call, such as `f(torch.randn(64, 1000))`.

    The schema is written to `out`, by default `FUNCTION_schema.py`, which must not exist yet. `run` takes
    that file as a target. This runs the function, its reference and the example.
    """
    from kernelmut.workflows.infer.draft import problem_name

    path = Path(out) if out is not None else Path(f"{problem_name(function)}_schema.py")
    if path.suffix != ".py":
        raise InputError(f"a schema is a Python file, so {path} must end in .py")
    _require_absent(path)
    schema = _inferred(function, reference, example, path, functools.partial(_on_device, device, math.inf))
    _require_absent(path)
    write_atomically(path, schema.text.encode())
    return schema


def infer_into(
    matrix: Path, function: str, reference: str | None, example: str, device: str | Executor, deadline: float
) -> InferredSchema:
    """Infer a schema as `init` does, and write it into a matrix's folder, where `replay` finds it."""
    from kernelmut.matrix.store import check_writable
    from kernelmut.workflows.infer.draft import problem_name

    check_writable(matrix)
    path = matrix / _IN_A_MATRIX / f"{problem_name(function)}.py"
    _require_ours(path)
    with noting_failure(matrix, [problem_name(function)]):
        schema = _inferred(
            function, reference, example, path, functools.partial(_on_device, device, deadline)
        )
    write_atomically(path, (_MARK + schema.text).encode())
    return schema


def infer_solution(
    matrix: Path, solution: Path, problem: Path, device: str | Executor, deadline: float = math.inf
) -> InferredSchema:
    """Infer the schema of a KernelBench solution from its problem file, as `infer_into` does."""
    return infer_into(matrix, f"{solution}:ModelNew", f"{problem}:Model", _PROBLEM_CALL, device, deadline)


def infer_for_check(
    folder: Path, function: str, reference: str, example: str, workers: CheckWorkers
) -> InferredSchema:
    """Infer a schema that keeps the inputs on which the kernel is wrong, and write it under `folder`.

    Each example has a file of its own, since saved failures refer to it.
    """
    from kernelmut.workflows.infer.draft import problem_name
    from kernelmut.workflows.infer.run import infer_on

    named = [str(part) for each in (function, reference) for part in split_function(each, Path())]
    path = folder / _IN_A_MATRIX / f"{problem_name(function)}_{hashing.digest(named, example)[:8]}.py"
    _require_ours(path)
    inference = functools.partial(infer_on, workers.runner, values_file=path.resolve().with_suffix(".pt"))
    schema = _inferred(function, reference, example, path, inference)
    write_atomically(path, (_MARK + schema.text).encode())
    return schema


def _require_ours(path: Path) -> None:
    if path.is_symlink() or (path.is_file() and not path.read_bytes().startswith(_MARK.encode())):
        raise InputError(f"{path} exists and kernelmut did not write it, so it is left as it is")


def _on_device(
    device: str | Executor, deadline: float, code: ProjectCode, launcher: str, reference: str, example: str
) -> tuple[Substrate, list[str]]:
    from kernelmut.runtime.executor import Executor
    from kernelmut.workflows.infer.run import infer

    with Executor(device) if isinstance(device, str) else contextlib.nullcontext(device) as executor:
        return infer(executor, code, launcher, reference, example, deadline)


def _inferred(
    function: str, reference: str | None, example: str, path: Path, inference: _Inference
) -> InferredSchema:
    from kernelmut.analysis.scoring.suspected_bugs import found_by_trials
    from kernelmut.workflows.infer.schema_file import schema_text

    try:
        ast.parse(example.strip())
    except (SyntaxError, ValueError) as error:
        raise InputError(f"the example is not Python: {getattr(error, 'msg', error)}") from error
    folder = path.resolve().parent
    launcher = function_from(folder, *split_function(function, Path()))
    other = function_from(folder, *split_function(reference, Path())) if reference else ""
    substrate, notes = inference(ProjectCode.of(launcher, other, folder), launcher, other, example)
    text = schema_text(substrate, example, notes)
    return InferredSchema(str(path), substrate.name, text, notes, found_by_trials(substrate))


def _require_absent(path: Path) -> None:
    if os.path.lexists(path):
        raise InputError(f"{path} exists, and `init` never overwrites: remove it, or name another with --out")
