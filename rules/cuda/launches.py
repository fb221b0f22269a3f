"""Faults in the sizes of a launch, and in the integers that it passes."""

import itertools

from kernelmut.mutation.cuda.context import Context
from kernelmut.mutation.cuda.expressions import Changes, build, swapped
from kernelmut.mutation.cuda.launches import Purpose, dim3_arguments, launch_expressions
from kernelmut.mutation.cuda.tree import Node
from kernelmut.mutation.rule import Scope, rule

_OLD_GRID_LIMIT = 65535


def _is_passed(node: Node, code: Context, purpose: Purpose) -> bool:
    """Whether an integer is itself given to a launch or to a `dim3`, for this purpose."""
    return launch_expressions(code).get(node) is purpose and node.parent.type != "init_declarator"


_EXPRESSIONS = ["identifier", "binary_expression", "call_expression", "field_expression", "number_literal"]
_EXPRESSIONS += ["cast_expression", "parenthesized_expression", "subscript_expression"]


@rule(
    "boundary",
    on=_EXPRESSIONS,
    scope=Scope.HOST,
    examples={"k<<<rows, 256>>>(x);": "k<<<rows - (rows > 1), 256>>>(x);"},
    near_misses=["k<<<1, 256>>>(x);"],
)
def cuda_grid_one_short(node: Node, code: Context) -> Changes:
    """A grid of several blocks lacks its last one."""
    if _is_passed(node, code, Purpose.GRID) and code.constant(node) != 1:
        yield node, build("N - (N > 1)", N=node)


@rule(
    "boundary",
    on=_EXPRESSIONS,
    scope=Scope.HOST,
    examples={"k<<<rows, 256>>>(x);": "k<<<rows < 65535 ? rows : 65535, 256>>>(x);"},
    near_misses=["k<<<1, 256>>>(x);"],
)
def cuda_cap_grid(node: Node, code: Context) -> Changes:
    """A grid is capped at 65,535 blocks, although the kernel has no loop to cover the rest."""
    is_first = not dim3_arguments(node.parent) or node is node.parent.first
    if _is_passed(node, code, Purpose.GRID) and is_first and code.constant(node) is None:
        yield node, build("N < M ? N : M", N=node, M=str(_OLD_GRID_LIMIT))


@rule(
    "boundary",
    on=_EXPRESSIONS,
    scope=Scope.HOST,
    examples={"k<<<rows, 256>>>(x);": "k<<<rows, (256 + 1) / 2>>>(x);"},
    near_misses=["k<<<rows, 1>>>(x);"],
)
def cuda_halve_block(node: Node, code: Context) -> Changes:
    """A launch has half the threads for which its grid and its kernel were written."""
    if _is_passed(node, code, Purpose.BLOCK) and code.constant(node) != 1:
        yield node, build("(N + 1) / 2", N=node)


@rule(
    "boundary",
    on=_EXPRESSIONS,
    scope=Scope.HOST,
    examples={"k<<<rows, 256, 256 * sizeof(float)>>>(x);": "k<<<rows, 256, 256 * sizeof(float) / 4>>>(x);"},
    near_misses=["k<<<rows, 256, 0>>>(x);"],
)
def cuda_shared_size_in_elements(node: Node, code: Context) -> Changes:
    """Dynamic shared memory is requested in floats, where the launch takes bytes."""
    if _is_passed(node, code, Purpose.SHARED_BYTES) and code.constant(node) != 0:
        yield node, build("N / 4", N=node)


@rule(
    "indexing",
    on=_EXPRESSIONS,
    scope=Scope.HOST,
    examples={"dim3 grid(cols, rows); k<<<grid, 256>>>(x);": "dim3 grid(rows, cols); k<<<grid, 256>>>(x);"},
    near_misses=["dim3 block(32, 8); k<<<rows, block>>>(x);"],
)
def cuda_swap_grid_axes(node: Node, code: Context) -> Changes:
    """A grid's first two sizes are in the wrong order, which square outputs hide."""
    sizes = dim3_arguments(node.parent)
    if (
        len(sizes) > 1
        and node is sizes[0]
        and all(_is_passed(each, code, Purpose.GRID) for each in sizes[:2])
    ):
        yield swapped(sizes[0], sizes[1])


@rule(
    "indexing",
    on=_EXPRESSIONS,
    scope=Scope.HOST,
    examples={"k<<<1, 256>>>(x, rows, cols);": "k<<<1, 256>>>(x, cols, rows);"},
    near_misses=["k<<<1, 256>>>(x, y, cols);"],
)
def cuda_swap_size_arguments(node: Node, code: Context) -> Changes:
    """Two adjacent sizes are passed to a kernel in the wrong order, which equal sizes hide."""
    following = node.sibling(1)
    if _is_passed(node, code, Purpose.ARGUMENT) and _is_passed(following, code, Purpose.ARGUMENT):
        # Of a long list of sizes, each takes part in one swap only.
        earlier = itertools.takewhile(code.is_integer, (node.sibling(-n) for n in itertools.count(1)))
        later = itertools.takewhile(code.is_integer, (node.sibling(n) for n in itertools.count(1)))
        if len(list(later)) % 2 or not any(earlier):
            yield swapped(node, following)


@rule(
    "boundary",
    on=_EXPRESSIONS,
    scope=Scope.HOST,
    examples={"k<<<1, 256>>>(x, cols);": "k<<<1, 256>>>(x, cols - (cols > 1));"},
    near_misses=["k<<<1, 256>>>(x, 4);"],
)
def cuda_last_index_for_size(node: Node, code: Context) -> Changes:
    """A kernel is given the last index where it expects the number of elements."""
    is_first = not code.is_integer(node.sibling(-1))
    if _is_passed(node, code, Purpose.ARGUMENT) and is_first and code.constant(node) is None:
        yield node, build("N - (N > 1)", N=node)
