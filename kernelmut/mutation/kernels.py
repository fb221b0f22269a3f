"""Find a file's Triton functions and the host functions that launch them."""

import ast
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

from kernelmut.mutation.names import Names
from kernelmut.syntax import bound_names, lines_of, statements_in_play

_JIT = frozenset({"triton.jit", "triton.runtime.jit", "triton.runtime.jit.jit"})
_AUTOGRAD = frozenset({"torch.autograd.Function", "torch.autograd.function.Function"})


@dataclass(frozen=True)
class Kernels:
    lines: frozenset[int]  # The `def` line of each Triton function.
    launcher_lines: frozenset[int]  # The same for each function that launches one, and each autograd method.
    wrappers: Mapping[int, int]  # From the line of a call such as `autotune(...)(kernel)` to its kernel's.
    decorator_lines: frozenset[int]  # All lines of the top-level code that decorators and wrappers use.
    untuned: frozenset[str]  # The kernels whose `num_warps` nothing but the launch sets or reads.
    all_untuned: bool


def find_kernels(module: ast.Module, nodes: Sequence[ast.AST], names: Names) -> Kernels:
    functions = [node for node in nodes if isinstance(node, ast.FunctionDef)]
    jitted_by_call = {
        names.resolve(node.args[0])
        for node in nodes
        if isinstance(node, ast.Call) and node.args and _is_jit(node.func, names)
    }
    kernels = [
        function
        for function in functions
        if function.name in jitted_by_call
        or any(_is_jit(decorator, names) for decorator in function.decorator_list)
    ]
    launchable = {kernel.name for kernel in kernels}
    aliases: set[str] = set()
    for node in nodes:
        if isinstance(node, ast.Assign) and _refers_to(node.value, launchable | aliases):
            aliases.update(target.id for target in node.targets if isinstance(target, ast.Name))
    launch_lines = [
        node.lineno
        for node in nodes
        if isinstance(node, ast.Call)
        and isinstance(node.func, ast.Subscript)
        and _refers_to(node.func.value, launchable | aliases)
    ]
    launchers = [
        function
        for function in functions
        if any(function.lineno <= line <= (function.end_lineno or 0) for line in launch_lines)
    ]
    launchers += _autograd_methods(module, names, launchable)
    wrappers = {
        node.func: kernel
        for node in nodes
        if isinstance(node, ast.Call) and isinstance(node.func, ast.Call)
        for kernel in kernels
        if _refers_to(node, {kernel.name})
    }
    decorators = [*wrappers, *(decorator for kernel in kernels for decorator in kernel.decorator_list)]
    used = {node.id for root in decorators for node in ast.walk(root) if isinstance(node, ast.Name)}
    untuned = frozenset(kernel.name for kernel in kernels if _is_untuned(kernel)) - aliases
    return Kernels(
        lines=frozenset(kernel.lineno for kernel in kernels),
        launcher_lines=frozenset(function.lineno for function in launchers),
        wrappers={call.lineno: kernel.lineno for call, kernel in wrappers.items()},
        decorator_lines=lines_of(statements_in_play(module, used)),
        untuned=untuned,
        all_untuned=untuned == launchable | aliases,
    )


def _autograd_methods(module: ast.Module, names: Names, kernels: set[str]) -> Iterator[ast.FunctionDef]:
    """They choose what a backward pass is given, even where another function makes the launch."""
    for node in module.body:
        if isinstance(node, ast.ClassDef) and any(names.resolve(base) in _AUTOGRAD for base in node.bases):
            used = statements_in_play(module, [node.name])
            if any(name in kernels for statement in used for name in bound_names(statement)):
                yield from (method for method in node.body if isinstance(method, ast.FunctionDef))


def _is_jit(node: ast.expr, names: Names) -> bool:
    return names.resolve(node.func if isinstance(node, ast.Call) else node) in _JIT


def _refers_to(node: ast.expr, kernels: set[str]) -> bool:
    """Whether an expression is one of `kernels`, perhaps wrapped, as in `autotune(...)(jit(kernel))`."""
    match node:
        case ast.Name(id=name) | ast.Attribute(attr=name):
            return name in kernels
        case ast.Call(args=[wrapped]):
            return _refers_to(wrapped, kernels)
        case ast.IfExp(body=first, orelse=second):
            return _refers_to(first, kernels) or _refers_to(second, kernels)
    return False


def _is_untuned(kernel: ast.FunctionDef) -> bool:
    return len(kernel.decorator_list) == 1 and all(arg.arg != "num_warps" for arg in kernel.args.args)
