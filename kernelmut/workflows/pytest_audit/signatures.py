"""What the source of a recorded function says about its parameters. The file is read and never imported."""

import ast
import contextlib
import os
from pathlib import Path
from typing import NamedTuple

from kernelmut.errors import InputError
from kernelmut.support import syntax
from kernelmut.workflows.pytest_audit.messages import RecordedCall


class Parameter(NamedTuple):
    annotation: str = ""
    defaults_to_none: bool = False


def file_of(call: RecordedCall) -> str:
    """The real path of the module that defines a call's function."""
    path = Path(call.get("folder", ""), *call["module"].split("."))
    package = path / "__init__.py"
    return os.path.realpath(package if package.is_file() else path.with_suffix(".py"))


def source_of(call: RecordedCall) -> str:
    """The text of the module that defines a call's function. Empty if it cannot be read."""
    with contextlib.suppress(OSError, InputError):
        syntax.parse(source := syntax.read_source(Path(file := file_of(call))), file)
        return source
    return ""


def parameters_of(call: RecordedCall) -> dict[str, Parameter]:
    """The named parameters of a call's function. For an autograd function, they are those of `forward`."""
    owner, _, name = call["name"].rpartition(".")
    scope: ast.AST = ast.parse(source_of(call))
    if owner:
        classes = (each for each in ast.walk(scope) if isinstance(each, ast.ClassDef) and each.name == owner)
        scope, name = next(classes, ast.Pass()), "forward" if name == "apply" else name
    for function in ast.walk(scope):
        if isinstance(function, ast.FunctionDef) and function.name == name:
            return _parameters(function.args)
    return {}


def _parameters(signature: ast.arguments) -> dict[str, Parameter]:
    named = [*signature.posonlyargs, *signature.args, *signature.kwonlyargs]
    defaults = syntax.defaults_of(signature).values()
    return {
        each.arg: Parameter(
            ast.unparse(each.annotation) if each.annotation else "",
            isinstance(default, ast.Constant) and default.value is None,
        )
        for each, default in zip(named, defaults, strict=True)
    }
