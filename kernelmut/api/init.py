"""Infer the schema of the user's own kernel, and write it out as a target."""

import ast
import os
from dataclasses import dataclass
from pathlib import Path

from kernelmut.api.arguments import AnyPath
from kernelmut.errors import InputError
from kernelmut.files import write_atomically
from kernelmut.substrate.guesses import OUTSIDE_THE_GUESS, REFUSED
from kernelmut.substrate.project_code import ProjectCode, function_from, split_function

_IN_A_MATRIX = "schemas"
_MARK = "# Each run with --example writes this file anew. `kernelmut init` makes one to edit.\n#\n"


@dataclass(frozen=True)
class Schema:
    file: str
    problem: str
    text: str
    notes: list[str]
    """What the trials showed that the user may not expect, such as a size with a silently wrong answer."""


def init(
    function: str,
    *,
    example: str,
    reference: str | None = None,
    out: AnyPath | None = None,
    device: str = "auto",
) -> Schema:
    """Infer a schema for `file.py:function` from an example call, such as `f(torch.randn(64, 1000))`.

    It goes to `out`, by default `FUNCTION_schema.py`, which must not exist. `run` takes it as a target.
    This runs the function, its reference and the example.
    """
    path = Path(out) if out is not None else Path(f"{_stem(function)}_schema.py")
    if path.suffix != ".py":
        raise InputError(f"a schema is a Python file, so {path} must end in .py")
    _require_absent(path)
    schema = _inferred(function, reference, example, path, device)
    _require_absent(path)
    write_atomically(path, schema.text.encode())
    return schema


def infer_into(matrix: Path, function: str, reference: str | None, example: str, device: str) -> Schema:
    """The same, for a run that was given a function. The file lies in its matrix, where `replay` finds it."""
    from kernelmut.matrix.store import check_writable

    check_writable(matrix)
    path = matrix / _IN_A_MATRIX / f"{_stem(function)}.py"
    if path.is_symlink() or (path.is_file() and not path.read_bytes().startswith(_MARK.encode())):
        raise InputError(f"{path} exists and kernelmut did not write it, so it is left as it is")
    schema = _inferred(function, reference, example, path, device)
    write_atomically(path, (_MARK + schema.text).encode())
    return schema


def left_out_probes(matrix: Path, problems: list[str]) -> dict[str, list[str]]:
    """By problem, each probe that an inferred schema allowed and that the unmutated code then failed."""
    from kernelmut.matrix.tables import Matrix

    stored = Matrix(matrix)
    rows = filter(None, map(stored.problem_rows.get, problems))
    inferred = {row.id for row in rows if "inferred" in row.source}
    found = {
        problem.row.id: [
            f"{probe.name}: {gate.invalid}"
            for probe in sorted(problem.probes, key=lambda probe: probe.elements)
            if (gate := problem.gates.get(probe.key))
            and (gate.invalid or "").startswith((OUTSIDE_THE_GUESS, REFUSED))
        ]
        for problem in (stored.problems(inferred) if inferred else [])
    }
    return {name: probes for name, probes in found.items() if probes}


def _inferred(function: str, reference: str | None, example: str, path: Path, device: str) -> Schema:
    from kernelmut.census.run import interruptible
    from kernelmut.execution.executor import Executor
    from kernelmut.inference.running import infer
    from kernelmut.inference.schema_file import schema_text

    try:
        ast.parse(example.strip())
    except (SyntaxError, ValueError) as error:
        raise InputError(f"the example is not Python: {getattr(error, 'msg', error)}") from error
    folder = path.resolve().parent
    launcher = function_from(folder, *split_function(function, Path()))
    other = function_from(folder, *split_function(reference, Path())) if reference else ""
    code = ProjectCode.of(launcher, other, folder)
    with interruptible(), Executor(device) as executor:
        substrate, notes = infer(executor, code, launcher, other, example)
    return Schema(str(path), substrate.name, schema_text(substrate, example, notes), notes)


def _stem(function: str) -> str:
    from kernelmut.export.python_text import fresh_name

    return fresh_name(split_function(function, Path())[1].removesuffix(".apply"), ())


def _require_absent(path: Path) -> None:
    if os.path.lexists(path):
        raise InputError(f"{path} exists, and `init` never overwrites: remove it, or name another with --out")
