"""The contract of Triton's tensor descriptors (TMA): a tensor's address and rows are aligned to 16 bytes.

A GPU does not check this for `tl.make_tensor_descriptor`, and silently reads other elements. A wrong result
on such a tensor therefore shows no fault in the kernel. A descriptor that the host makes raises instead.
"""

import ast
import functools
import inspect
import textwrap
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import torch

from kernelmut.worker.triton_backend.launches import KernelCall

UNALIGNED_ROWS = "its tensor descriptors need contiguous rows that are aligned to 16 bytes"
_ALIGNMENT = 16
_MAKERS = ("make_tensor_descriptor", "_experimental_make_tensor_descriptor")
_MOST_NESTED_CALLS = 4


def mentions_descriptors(nodes: Iterable[ast.AST]) -> bool:
    """Whether this code makes tensor descriptors, in a kernel or on the host."""
    return any(_last_name(node) in (*_MAKERS, "TensorDescriptor") for node in nodes)


def describes_unaligned_rows(call: KernelCall) -> bool:
    """Whether a launch makes a descriptor of a tensor whose rows no descriptor can address."""
    arguments = call.with_defaults
    unaligned = {name for name, x in arguments.items() if _is_unaligned(x)}
    flags = frozenset((name, bool(x)) for name, x in arguments.items() if x is None or type(x) is bool)
    return bool(unaligned and unaligned & _described(call.kernel.fn, flags, _MOST_NESTED_CALLS))


def _is_unaligned(x: object) -> bool:
    if not isinstance(x, torch.Tensor) or x.dim() < 2:
        return False
    steps = (x.storage_offset(), *x.stride()[:-1])
    return x.stride(-1) != 1 or any(step * x.element_size() % _ALIGNMENT for step in steps)


@functools.lru_cache(maxsize=256)
def _described(function: Any, flags: frozenset[tuple[str, bool]], depth: int) -> frozenset[str]:
    """The names in a kernel's source that the base of a descriptor is computed from."""
    try:
        nodes = list(_reached(ast.parse(textwrap.dedent(inspect.getsource(function))), dict(flags)))
    except (OSError, TypeError, SyntaxError):
        return frozenset()
    calls = (node for node in nodes if isinstance(node, ast.Call))
    names = {name for call in calls for base in _bases(call, function, depth) for name in _pointers(base)}
    assigned = [node for node in nodes if isinstance(node, ast.Assign)]
    for node in reversed(assigned):
        if any(names.intersection(_pointers(target)) for target in node.targets):
            names.update(_pointers(node.value))
    return frozenset(names)


def _reached(node: ast.AST, flags: Mapping[str, bool]) -> Iterator[ast.AST]:
    """The syntax under a node in source order, without the branches that a flag turns off."""
    yield node
    children: Iterable[ast.AST] = ast.iter_child_nodes(node)
    match node:
        case ast.If(ast.Name(name), body, orelse) if name in flags:
            children = body if flags[name] else orelse
        case ast.If(ast.UnaryOp(ast.Not(), ast.Name(name)), body, orelse) if name in flags:
            children = orelse if flags[name] else body
    for child in children:
        yield from _reached(child, flags)


def _bases(call: ast.Call, caller: Any, depth: int) -> list[ast.expr]:
    """The arguments of a call that become the base of a descriptor, directly or in a jitted helper."""
    helper = getattr(caller.__globals__.get(ast.unparse(call.func)), "fn", None)
    if _last_name(call.func) in _MAKERS:
        parameters, wanted = ["base"], frozenset(["base"])
    elif depth and inspect.isfunction(helper):
        parameters = list(inspect.signature(helper).parameters)
        wanted = _described(helper, frozenset(), depth - 1)
    else:
        return []
    given = [*zip(parameters, call.args, strict=False), *((each.arg, each.value) for each in call.keywords)]
    return [value for name, value in given if name in wanted]


def _pointers(node: ast.AST) -> Iterator[str]:
    """The names in an expression, except in loads, which give offsets and not the pointer."""
    if isinstance(node, ast.Name):
        yield node.id
    elif not (isinstance(node, ast.Call) and _last_name(node.func) == "load"):
        for child in ast.iter_child_nodes(node):
            yield from _pointers(child)


def _last_name(node: ast.AST) -> str | None:
    return getattr(node, "attr", getattr(node, "id", None))
