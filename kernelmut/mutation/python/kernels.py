"""Find a file's Triton functions, the code that wraps them, and the host functions that launch them."""

import ast
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cache

from kernelmut.mutation.python.names import Names, dotted
from kernelmut.support.syntax import Definitions, lines_of, statements_in_play

_JIT = frozenset({"triton.jit", "triton.runtime.jit", "triton.runtime.jit.jit"})
_AUTOGRAD = frozenset({"torch.autograd.Function", "torch.autograd.function.Function"})


@dataclass(frozen=True)
class Kernels:
    """Where a file's Triton functions, their launches and their launchers are."""

    lines: frozenset[int]  # The `def` line of each Triton function.
    launches: tuple[ast.Call, ...]  # Every launch, including those of kernels from other files.
    launcher_lines: frozenset[int]  # The `def` line of each function with a launch, and of autograd methods.
    wrappers: Mapping[int, int]  # Maps the line of `autotune(...)(kernel)` to the kernel's `def` line.
    decorator_lines: frozenset[int]  # All lines of the top-level code that decorators and wrappers use.
    untuned: frozenset[str]  # The kernels with no second decorator and no `num_warps` parameter.
    all_untuned: bool


def jit_functions(nodes: Sequence[ast.AST], names: Names) -> list[ast.FunctionDef]:
    """The functions that `triton.jit` compiles, by decorator or by call."""
    jitted_by_call = {
        dotted(node.args[0])
        for node in nodes
        if type(node) is ast.Call and len(node.args) == 1 and dotted(node.args[0])
        if _is_jit(node.func, names)
    }
    return [
        node
        for node in nodes
        if type(node) is ast.FunctionDef
        and (node.name in jitted_by_call or any(_is_jit(each, names) for each in node.decorator_list))
    ]


def find_kernels(
    module: ast.Module,
    nodes: Sequence[ast.AST],
    names: Names,
    kernels: Sequence[ast.FunctionDef],
    is_imported_kernel: Callable[[str], bool],
) -> Kernels:
    """Locate a file's launches, launchers and wrappers, given its Triton functions."""
    launchable = {kernel.name for kernel in kernels}
    aliases: set[str] = set()
    known = set(launchable)
    for node in nodes:
        if type(node) is ast.Assign and _refers_to(node.value, known):
            targets = {target.id for target in node.targets if isinstance(target, ast.Name)}
            aliases |= targets
            known |= targets

    def is_launch(call: ast.Call) -> bool:
        if not isinstance(call.func, ast.Subscript):
            # A library's decorator may let a kernel be called with no `[grid]`, by computing the grid itself.
            return dotted(call.func) in launchable
        launched = call.func.value
        return _refers_to(launched, known) or any(map(is_imported_kernel, map(dotted, unwrapped(launched))))

    calls = [node for node in nodes if type(node) is ast.Call]
    in_kernels = lines_of(kernels)
    launches = [call for call in calls if call.lineno not in in_kernels and is_launch(call)]
    launch_lines = {call.lineno for call in launches}
    launchers = [
        node
        for node in nodes
        if type(node) is ast.FunctionDef and launch_lines and not launch_lines.isdisjoint(lines_of([node]))
    ]
    launchers += _autograd_methods(module, names, launch_lines)
    wrappers = {
        call.func: kernel
        for call in calls
        if isinstance(call.func, ast.Call)
        for kernel in kernels
        if _refers_to(call, {kernel.name})
    }
    decorators = [*wrappers, *(decorator for kernel in kernels for decorator in kernel.decorator_list)]
    used = {node.id for root in decorators for node in ast.walk(root) if isinstance(node, ast.Name)}
    untuned = frozenset(kernel.name for kernel in kernels if _is_untuned(kernel)) - aliases
    return Kernels(
        lines=frozenset(kernel.lineno for kernel in kernels),
        launches=tuple(launches),
        launcher_lines=frozenset(function.lineno for function in launchers),
        wrappers={call.lineno: kernel.lineno for call, kernel in wrappers.items()},
        decorator_lines=lines_of(statements_in_play(module, used) if used else ()),
        untuned=untuned,
        all_untuned=bool(known) and untuned == known,
    )


def unwrapped(node: ast.expr) -> Iterator[ast.expr]:
    """The names that an expression may refer to, looking through wrappers and conditionals.

    For example, `autotune(...)(jit(kernel))` gives `kernel`.
    """
    match node:
        case ast.Name() | ast.Attribute():
            yield node
        case ast.Call(args=[wrapped]):
            yield from unwrapped(wrapped)
        case ast.IfExp(body=first, orelse=second):
            yield from unwrapped(first)
            yield from unwrapped(second)


def callee(decorator: ast.expr) -> ast.expr:
    """A decorator without its arguments."""
    return decorator.func if isinstance(decorator, ast.Call) else decorator


def _autograd_methods(module: ast.Module, names: Names, launch_lines: set[int]) -> Iterator[ast.FunctionDef]:
    """The methods of each `torch.autograd.Function` that leads to a launch.

    They count as launchers, since they choose what the backward pass is given.
    """
    definitions = cache(lambda: Definitions(module))
    for node in module.body if launch_lines else ():
        if (
            isinstance(node, ast.ClassDef)
            and any(names.resolve(base) in _AUTOGRAD for base in node.bases)
            and not launch_lines.isdisjoint(lines_of(definitions().in_play([node.name])))
        ):
            yield from (method for method in node.body if isinstance(method, ast.FunctionDef))


def _is_jit(node: ast.expr, names: Names) -> bool:
    return names.resolve(callee(node)) in _JIT


def _refers_to(node: ast.expr, kernels: set[str]) -> bool:
    return any(getattr(name, "attr", dotted(name)) in kernels for name in unwrapped(node))


def _is_untuned(kernel: ast.FunctionDef) -> bool:
    return len(kernel.decorator_list) == 1 and all(arg.arg != "num_warps" for arg in kernel.args.args)
