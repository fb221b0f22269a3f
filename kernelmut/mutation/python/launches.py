"""Read a launcher together with the kernels that it launches: grids, arguments, buffers and tile sizes."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cache, cached_property, lru_cache, partial

import libcst as cst

from kernelmut.mutation.python.calls import ATOMICS, LAUNCH, Call, read_call
from kernelmut.mutation.python.context import Context
from kernelmut.mutation.python.names import Names
from kernelmut.mutation.python.patterns import definition, is_tile_size, sources_of, string
from kernelmut.mutation.python.tree import bindings, name_of, statements, walk
from kernelmut.mutation.python.usage import address_base

_FILLS = ("empty", "zeros", "ones", "full")
ALLOCATIONS = tuple(form.format(fill) for fill in _FILLS for form in ("torch.{}", "torch.{}_like", ".new_{}"))
WRITES = ("tl.store", "tl.atomic_cas", *ATOMICS)


class _File:
    """A file's functions and tile sizes, for rules that look outside the function that they edit."""

    def __init__(self, module: cst.CSTNode, names: Names) -> None:
        self._module = module
        self._names = names
        self.functions = {
            node.name.value: node for node in statements(module) if type(node) is cst.FunctionDef
        }
        self.read_kernel = cache(partial(read_call, names=names, in_kernel=True))
        self.kernels: dict[str, Context] = {}

    @cached_property
    def tile_lengths(self) -> dict[str, list[int]]:
        tuners = [item.decorator for function in self.functions.values() for item in function.decorators]
        constants: dict[str, cst.BaseExpression] = {}
        settings: list[tuple[str, cst.BaseExpression]] = []
        for node in (node for root in (self._module, *tuners) for node in walk(root)):
            if type(node) is cst.Arg and node.keyword:
                settings.append((node.keyword.value, node.value))
            elif type(node) is cst.DictElement:
                settings.append((string(node.key) or "", node.value))
            constants.update((name_of(target), value) for target, value in bindings(node))
        lengths = defaultdict(list)
        for name, value in settings:
            if isinstance(length := constants.get(name_of(value) or "?", value), cst.Integer):
                lengths[name].append(length.evaluated_value)
        return dict(lengths)


_read_file = lru_cache(maxsize=2)(_File)


def _file(code: Context) -> _File:
    return _read_file(code.module, code.names)


def function_named(name: str, code: Context) -> cst.FunctionDef | None:
    """The file's function of this name, if it has one."""
    return _file(code).functions.get(name)


def kernel_named(name: str, code: Context) -> Context | None:
    """The context of the file's Triton function of this name, if it has one."""
    file = _file(code)
    if name not in file.kernels and name in file.functions:
        file.kernels[name] = replace(code, function=file.functions[name], read=file.read_kernel)
    return file.kernels.get(name)


def tile_lengths(name: str, code: Context) -> list[int]:
    """The integers that the file's launches and configs pass for a parameter of this name."""
    return _file(code).tile_lengths.get(name, [])


def tiles_of(code: Context) -> list[str]:
    """A kernel's parameters that set the size of a tile."""
    return [name for name, item in code.parameters.items() if is_tile_size(item.name)]


def arguments_by_parameter(call: Call, callee: Context) -> dict[str, cst.BaseExpression]:
    """A call's arguments by the callee's parameter names. Positional ones after a `*` are left out."""
    found = {}
    for parameter, arg in zip(callee.parameters, call.node.args, strict=False):
        if arg.star or arg.keyword:
            break
        found[parameter] = arg.value
    return found | {arg.keyword.value: arg.value for arg in call.node.args if arg.keyword}


@dataclass(frozen=True)
class LaunchSite:
    kernel: Context
    arguments: dict[str, cst.BaseExpression]

    def tensors(self, *accesses: str) -> set[str]:
        """The launcher's names for the tensors that the kernel passes to `accesses`, such as "tl.store"."""
        return {name_of(self.arguments.get(name)) for name in accessed(self.kernel, *accesses)} - {""}


def launch_of(call: Call, code: Context) -> LaunchSite | None:
    """The kernel and the arguments of a launch, if this file defines that kernel."""
    kernel = kernel_named(name_of(cst.ensure_type(call.node.func, cst.Subscript).value), code)
    return LaunchSite(kernel, arguments_by_parameter(call, kernel)) if kernel else None


def launches(code: Context) -> list[LaunchSite]:
    return [launch for call in code.calls(LAUNCH) if (launch := launch_of(call, code))]


def accessed(kernel: Context, *accesses: str, depth: int = 3) -> set[str]:
    """The pointer parameters that a kernel or its helpers pass to any of `accesses`, such as "tl.load"."""
    addresses = [call.first for call in kernel.calls(*accesses)]
    for call in kernel.every_call if depth else ():
        if helper := kernel_named(call.name, kernel):
            arguments = arguments_by_parameter(call, helper)
            addresses += (arguments.get(name) for name in accessed(helper, *accesses, depth=depth - 1))
    return {name for address in addresses for name in _roots(address, kernel)}


def _roots(address: cst.CSTNode | None, kernel: Context, depth: int = 4) -> Iterator[str]:
    for name in address_base(address):
        if name in kernel.parameters:
            yield name
        elif depth and name in kernel.assignments:
            yield from _roots(kernel.assignments[name][0], kernel, depth - 1)


def grid_of(call: Call, code: Context) -> cst.Tuple | None:
    """A launch's grid, whether it is written in place, in a variable or in a function of the config."""
    subscript = cst.ensure_type(call.node.func, cst.Subscript).slice[0].slice
    if not isinstance(subscript, cst.Index):
        return None
    grid: cst.CSTNode | None = definition(subscript.value, code)
    if isinstance(grid, cst.Lambda):
        grid = grid.body
    for node in code.nodes if name_of(grid) else ():
        if type(node) is cst.FunctionDef and node.name.value == name_of(grid):
            grid = next((line.value for line in statements(node) if type(line) is cst.Return), None)
    return grid if isinstance(grid, cst.Tuple) else None


def allocation_of(name: str, code: Context) -> Call | None:
    """The call that makes a variable's tensor, if the launcher allocates it."""
    return code.call(next(iter(code.assignments.get(name, [])), None), *ALLOCATIONS)


def is_returned(name: str, code: Context) -> bool:
    """Whether a launcher's return value is computed from this variable, following host code only."""
    results = (node.value for node in code.nodes if type(node) is cst.Return and node.value)
    return any(name_of(source) == name for result in results for source in sources_of(result, code))


def assigned_name(node: cst.CSTNode, code: Context) -> str:
    """The variable that an expression is assigned to, or an empty string."""
    parent = code.parents[node]
    if type(parent) is cst.IfExp:
        parent = code.parents[parent]
    return next((name_of(target) for target, _ in bindings(parent)), "")
