"""Faults in which programs a launcher starts."""

import libcst as cst

from kernelmut.mutation.python.calls import LAUNCH, Call
from kernelmut.mutation.python.context import Context
from kernelmut.mutation.python.expressions import tuple_of
from kernelmut.mutation.python.launches import grid_of, launch_of
from kernelmut.mutation.python.patterns import comes_from, factors, is_discarded, number
from kernelmut.mutation.python.tree import elements, name_of, statements, walk
from kernelmut.mutation.rule import Changes, Scope, rule


def _axes(call: Call, code: Context) -> list[cst.BaseExpression]:
    """The axes of a grid that must be just so. A kernel that asks for the grid's size adapts to it."""
    launch = launch_of(call, code)
    if launch and launch.kernel.calls("tl.num_programs"):
        return []
    return [axis for axis in elements(grid_of(call, code)) if number(axis, code) is None]


def _counts_tiles(axis: cst.BaseExpression, code: Context) -> bool:
    return comes_from(axis, code, "triton.cdiv")


def _tile_counts(call: Call, code: Context) -> list[Call]:
    found = (code.call(node, "triton.cdiv") for axis in _axes(call, code) for node in walk(axis))
    return [count for count in found if count and len(count.positional) == 2]


@rule(
    "boundary",
    on=[LAUNCH],
    scope=Scope.HOST,
    examples={
        "kernel[(n_rows, n_cols)](x)": "kernel[(n_rows,)](x)",
        "kernel[(n_rows * n_cols,)](x)": "kernel[(n_cols,)](x)",
    },
    near_misses=["kernel[(n_rows,)](x)", "kernel[(n_rows, 1)](x)"],
)
def drop_grid_dimension(call: Call, code: Context) -> Changes:
    """The grid leaves out a dimension, so only its first slice or tile is computed."""
    grid, axes = grid_of(call, code), _axes(call, code)
    if grid and len(axes) > 1:
        yield grid, tuple_of(elements(grid)[: elements(grid).index(axes[-1])])
    elif axes and len(parts := factors(axes[0])) > 1:
        product = cst.ensure_type(code.parents[parts[0]], cst.BinaryOperation)
        yield product, product.right


@rule(
    "boundary",
    on=[LAUNCH],
    scope=Scope.HOST,
    examples={"kernel[(triton.cdiv(n_cols, 64),)](x)": "kernel[(triton.cdiv(n_cols, 2 * 64),)](x)"},
    near_misses=["kernel[(n_rows,)](x)"],
)
def grid_for_larger_tile(call: Call, code: Context) -> Changes:
    """The grid is counted with a larger tile than the kernel gets, which a single tile hides."""
    for count in _tile_counts(call, code)[:1]:
        yield count.positional[1], code.build("2 * tile", tile=count.positional[1])


@rule(
    "boundary",
    on=[LAUNCH],
    scope=Scope.HOST,
    examples={
        "kernel[(n_rows, triton.cdiv(n_cols, 64))](x)": "kernel[(n_rows, triton.cdiv(n_rows, 64))](x)",
    },
    near_misses=["kernel[(triton.cdiv(n_cols, 64),)](x)", "kernel[(n_rows, n_cols)](x)"],
)
def grid_from_other_dimension(call: Call, code: Context) -> Changes:
    """One axis of the grid is copied from another and keeps its size, which square shapes hide."""
    # An axis with one program per slice is mostly the shorter. Surplus programs would be slow, and no fault.
    whole = [axis for axis in _axes(call, code) if name_of(axis) and not _counts_tiles(axis, code)]
    for count, size in zip(_tile_counts(call, code)[:1], whole, strict=False):
        yield count.positional[0], size


@rule(
    "boundary",
    on=[LAUNCH],
    scope=Scope.HOST,
    examples={"kernel[(n_rows,)](x)": "kernel[(triton.next_power_of_2(n_rows),)](x)"},
    near_misses=["kernel[(triton.cdiv(n_cols, 64),)](x)"],
)
def round_grid_up(call: Call, code: Context) -> Changes:
    """The grid is rounded up like a tile, although no mask stops the extra programs."""
    for axis in _axes(call, code)[:1]:
        if all(name_of(part) and not _counts_tiles(part, code) for part in factors(axis)):
            yield axis, code.build("triton.next_power_of_2(n)", n=axis)


@rule(
    "semantic",
    on=[LAUNCH],
    scope=Scope.HOST,
    examples={"kernel[(1,)](x)\nkernel[(1,)](y)": ["pass\nkernel[(1,)](y)", "kernel[(1,)](x)\npass"]},
    near_misses=["kernel[(1,)](x)"],
)
def drop_launch(call: Call, code: Context) -> Changes:
    """One pass of an operator that takes several is never launched."""
    if len(code.calls(LAUNCH)) > 1 and is_discarded(call, code):
        yield code.parents[call.node], cst.Pass()


@rule(
    "semantic",
    on=[cst.While],
    scope=Scope.HOST,
    examples={"while x.numel() > 1:\n    x = reduce(x)": "while False:\n    x = reduce(x)"},
    near_misses=["while True:\n    x = reduce(x)", "while n_rows > 1:\n    last = x\nx = last"],
)
def single_pass(node: cst.While, code: Context) -> Changes:
    """A launcher takes one pass to be enough, where large inputs need it repeated."""
    leaves_early = any(type(line) in (cst.Break, cst.Return) for line in statements(node))
    if isinstance(node.test, cst.Comparison) and not leaves_early and not code.defines_for_later(node):
        yield node.test, cst.Name("False")
