"""Find the kernel code in a file that no rule can reach."""

import ast
import builtins
import re
from collections.abc import Iterator, Sequence

from kernelmut.errors import InputError
from kernelmut.mutation.omission import Finding, Obstacle, Omission, omissions_from
from kernelmut.mutation.python.kernels import callee
from kernelmut.mutation.python.names import dotted
from kernelmut.mutation.python.project import Definition, SourceFile
from kernelmut.support.syntax import lines_of, local_names

_JIT_IN_TEXT = re.compile(r"^\s*@triton\.jit\b", re.MULTILINE)
_OTHER_JIT = re.compile(r"\w\.(n?jit|kernel|prim_func)$")
_DEVICE_ONLY = ("tl.load", "tl.store", "tl.program_id")


def omissions_in(
    file: SourceFile, name: str, only: Sequence[ast.FunctionDef] | None = None
) -> list[Omission]:
    """The code in a file that cannot be mutated, or only that within the Triton functions in `only`.

    Messages call the file `name`.
    """
    found = [each for kernel in (file.jitted if only is None else only) for each in _in_kernel(file, kernel)]
    if only is None:
        generated = "Triton source in a string, which is compiled at run time"
        found += [(line, Obstacle.GENERATED, generated) for line in _generating_lines(file)]
        found += _foreign_functions(file)
    return omissions_from(found, name)


def _generating_lines(file: SourceFile) -> list[int]:
    if "@triton.jit" not in file.source:
        return []
    docstrings = {node.value for node in file.nodes if type(node) is ast.Expr}
    return [
        node.lineno
        for node in file.nodes
        if type(node) is ast.Constant and node not in docstrings
        if isinstance(node.value, str) and _JIT_IN_TEXT.search(node.value)
    ]


def _foreign_functions(file: SourceFile) -> Iterator[Finding]:
    """The functions that use another JIT compiler, or that hold Triton code with no visible `triton.jit`."""
    functions = [node for node in file.nodes if type(node) is ast.FunctionDef]
    accounted = set(lines_of(file.jitted))
    for function in functions:
        for decorator in function.decorator_list:
            name = file.names.resolve(callee(decorator))
            if function.lineno not in accounted and _OTHER_JIT.search(name):
                accounted |= lines_of([function])
                yield function.lineno, Obstacle.OTHER_JIT, f"{function.name} is compiled by {name}"
    device_lines = {
        node.lineno
        for node in file.nodes
        if type(node) is ast.Call and node.lineno not in accounted
        if f"tl.{dotted(node.func).rpartition('.')[2]}" in _DEVICE_ONLY
        if file.names.resolve(node.func) in _DEVICE_ONLY
    }
    # Reversed, because outer functions come first and the message should name the innermost.
    for function in reversed(functions) if device_lines else ():
        if inside := device_lines & lines_of([function]):
            device_lines -= inside
            reason = f"{function.name} is Triton code, but no triton.jit of it is in sight"
            yield function.lineno, Obstacle.NO_JIT, reason


def _in_kernel(file: SourceFile, kernel: ast.FunctionDef) -> Iterator[Finding]:
    for name in map(dotted, map(callee, kernel.decorator_list)):
        if any(
            each.file.path != file.path and _generating_lines(each.file) for each in file.definitions(name)
        ):
            reason = f"{name} generates the kernel around {kernel.name}, so only its body is mutated"
            yield kernel.lineno, Obstacle.GENERATED, reason
    nodes = file.walk(kernel)
    hidden = local_names(nodes)
    calls = [node for node in nodes if type(node) is ast.Call and node.lineno >= kernel.lineno]
    for call in calls:
        name = dotted(call.func)
        if name.partition(".")[0] in hidden:
            if name in hidden and not _hands_on_a_function(file):
                yield call.lineno, Obstacle.UNFOLLOWED, f"cannot follow {name}: it is chosen by the caller"
        elif file.names.resolve(call.func) == "tl.inline_asm_elementwise":
            yield call.lineno, Obstacle.ASSEMBLY, "inline assembly"
        elif why := _why_lost(file, call.func):
            yield call.lineno, Obstacle.UNFOLLOWED, f"cannot follow {name}: {why}"


def _why_lost(file: SourceFile, function: ast.expr) -> str | None:
    """Why a call cannot be traced to Triton's library or to a Triton function. None if nothing is missed."""
    name = dotted(function)
    is_method = "." in name and not file.names.is_imported(function)
    if not name or is_method or file.names.resolve(function).startswith(("tl.", "triton.")):
        return None
    origins = file.follow(name)
    if any(isinstance(each, Definition) and each.is_jit for each in origins):
        return None
    match origins:
        case [InputError() as error, *_]:
            return str(error)
        case [Definition(), *_]:
            return "it is no Triton function"
        case [str(outside), *_]:
            return f"{outside} is outside what was searched"
    if hasattr(builtins, name) or any(kernel.name == name for kernel in file.jitted):
        return None
    return "its definition was not found"


def _hands_on_a_function(file: SourceFile) -> bool:
    """Whether the file passes a Triton function as an argument. Such a function is mutated too."""
    return any(
        each.is_jit
        for call in file.nodes
        if type(call) is ast.Call
        for value in (*call.args, *(keyword.value for keyword in call.keywords))
        for each in file.definitions(dotted(value))
    )
