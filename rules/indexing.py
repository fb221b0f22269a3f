"""Slips in working out which element to read or write."""

import libcst as cst

from kernelmut.mutation.python.calls import ACCESSES, LAUNCH, Call
from kernelmut.mutation.python.context import Context
from kernelmut.mutation.python.expressions import exchanged
from kernelmut.mutation.python.launches import grid_of
from kernelmut.mutation.python.patterns import (
    definition,
    is_awaited,
    is_extent,
    is_offset,
    is_operation,
    is_stride,
    is_tile_size,
    nearest_parameter,
    number,
    operand_pairs,
    shorter_sums,
)
from kernelmut.mutation.python.tree import elements, name_of
from kernelmut.mutation.python.value_kinds import ValueKind
from kernelmut.mutation.rule import Changes, Scope, rule


def _moves_position(node: cst.AugAssign, code: Context) -> bool:
    adds = isinstance(node.operator, cst.AddAssign | cst.SubtractAssign)
    return adds and code.kind(node.target) in (ValueKind.POINTER, ValueKind.INDEX)


@rule(
    "indexing",
    on=["tl.program_id", "tl.num_programs"],
    examples={
        "row = tl.program_id(0)": "row = tl.program_id(1)",
        "n = tl.num_programs(axis=2)": "n = tl.num_programs(axis=1)",
    },
    near_misses=["row = tl.program_id(AXIS)"],
)
def wrong_program_axis(call: Call, code: Context) -> Changes:
    """A program reads its place from the wrong axis of the grid."""
    axis = call.get("axis")
    if isinstance(axis, cst.Integer):
        yield axis, cst.Integer("0" if axis.evaluated_value == 1 else "1")


@rule(
    "indexing",
    on=[cst.BinaryOperation, cst.AugAssign],
    examples={
        "p = x_ptr + row * row_stride + cols": "p = x_ptr + cols",
        "cols = row * BLOCK + cols": "cols = cols",
        "at = cols[:, None] + cols[None, :]": [
            "at = cols[:, None] + 0 * cols[None, :]",
            "at = 0 * cols[:, None] + cols[None, :]",
        ],
        "x_ptr += row * row_stride": "pass",
    },
    near_misses=["p = x_ptr + cols", "y = x + y", "mask = row + cols < n_cols"],
)
def drop_offset_term(node: cst.BinaryOperation | cst.AugAssign, code: Context) -> Changes:
    """An address lacks its batch, row or tile term."""
    if isinstance(node, cst.AugAssign):
        target = name_of(node.target)
        keeps_shape = not any(code.fact(node.value).shape)
        if _moves_position(node, code) and keeps_shape and not code.is_carried(target, node):
            yield node, cst.Pass()
        return
    if not is_offset(node, code, cst.Add, cst.Subtract) or _addresses_lock(node, code):
        return
    shorter = shorter_sums(node, code)
    yield from ((node, kept) for kept in shorter)
    # A term that alone spans one axis of a tile is multiplied by zero, so that the tile keeps its shape.
    for kept, dropped in operand_pairs(node):
        spans_one_axis = sorted(code.fact(dropped).shape) == [False, True]
        single = code.kind(dropped) is ValueKind.INDEX and not is_operation(dropped, cst.Add, cst.Subtract)
        if spans_one_axis and single and kept not in shorter and _is_in_tile_sum(node, code):
            yield dropped, code.build("0 * term", term=dropped)


def _addresses_lock(node: cst.CSTNode, code: Context) -> bool:
    accesses = (code.call(outer, *ACCESSES) for outer in code.ancestors(node))
    return any(access and is_awaited(access, code) for access in accesses)


def _is_in_tile_sum(node: cst.CSTNode, code: Context) -> bool:
    while is_operation(code.parents[node], cst.Add, cst.Subtract):
        node = code.parents[node]
    return code.fact(node).shape == (True, True)


@rule(
    "indexing",
    on=[cst.AugAssign, "tl.advance"],
    examples={
        "for i in range(n_rows):\n    x_ptr += row_stride": "for i in range(n_rows):\n    pass",
        "x_ptr = tl.advance(x_ptr, (0, BLOCK))": "x_ptr = x_ptr",
    },
    near_misses=["x_ptr += row_stride", "for i in range(n_rows):\n    total += x"],
)
def drop_pointer_advance(site: cst.AugAssign | Call, code: Context) -> Changes:
    """A loop never moves on, and reads its first tile every time."""
    if isinstance(site, Call):
        if site.first:
            yield site.node, site.first
    elif _moves_position(site, code) and code.is_carried(name_of(site.target), site):
        yield site, cst.Pass()


@rule(
    "indexing",
    on=[cst.BinaryOperation],
    examples={"at = cols * col_stride": "at = cols", "at = n_cols * row + cols": "at = row + cols"},
    near_misses=["start = row * BLOCK", "size = n_rows * n_cols", "y = x * scale"],
)
def drop_stride(node: cst.BinaryOperation, code: Context) -> Changes:
    """An index is not multiplied by its stride, as if the axis were contiguous."""
    if is_offset(node, code, cst.Multiply):
        for kept, dropped in operand_pairs(node):
            steps = is_stride(dropped) or (code.fact(dropped).fixed and not code.fact(kept).fixed)
            if steps and not is_tile_size(dropped):
                yield node, kept


@rule(
    "indexing",
    on=[cst.BinaryOperation],
    examples={"cols = row * BLOCK + cols": "cols = row + cols"},
    near_misses=["at = row * row_stride", "pairs = tl.arange(0, 2 * BLOCK)"],
)
def drop_tile_scale(node: cst.BinaryOperation, code: Context) -> Changes:
    """A tile's number is used as the index of its first element."""
    if is_offset(node, code, cst.Multiply):
        yield from ((node, kept) for kept, dropped in operand_pairs(node) if is_tile_size(dropped))


@rule(
    "indexing",
    on=[cst.BinaryOperation],
    examples={
        "p = x_ptr + row * n_cols + cols * col_stride": "p = x_ptr + row * col_stride + cols * n_cols",
        "at = cols[:, None] * n_cols + cols[None, :]": "at = cols[:, None] + cols[None, :] * n_cols",
    },
    near_misses=["cols = row * BLOCK + cols", "p = x_ptr + row * row_stride"],
)
def swap_strides(node: cst.BinaryOperation, code: Context) -> Changes:
    """Two axes exchange strides, so that a tensor is addressed as its transpose."""
    if not is_offset(node, code, cst.Add):
        return
    base, first = None, node.left
    if isinstance(first, cst.BinaryOperation) and is_operation(first, cst.Add):
        base, first = first.left, first.right
    outer, outer_stride = _index_and_stride(first, code)
    inner, inner_stride = _index_and_stride(node.right, code)
    if outer_stride is None or code.fact(inner).fixed:
        return
    swapped = code.build("i * s", i=outer, s=inner_stride) if inner_stride else outer
    if base:
        swapped = code.build("base + term", base=base, term=swapped)
    yield node, code.build("start + j * s", start=swapped, j=inner, s=outer_stride)


def _index_and_stride(
    term: cst.BaseExpression, code: Context
) -> tuple[cst.BaseExpression, cst.BaseExpression | None]:
    if isinstance(term, cst.BinaryOperation) and is_operation(term, cst.Multiply):
        for index, stride in operand_pairs(term):
            if code.fact(stride).fixed and not code.fact(index).fixed and not is_tile_size(stride):
                return index, stride
    return term, None


@rule(
    "indexing",
    on=[cst.BinaryOperation],
    examples={
        "at = row % n_rows * n_cols": ["at = row % n_cols * n_cols", "at = row % n_rows * n_rows"],
    },
    near_misses=["at = row * row_stride", "mask = cols < n_rows", "y = x / n_rows"],
)
def wrong_extent(node: cst.BinaryOperation, code: Context) -> Changes:
    """An index is flattened or split by the size of the wrong dimension, which square shapes hide."""
    if is_offset(node, code, cst.Multiply, cst.FloorDivide, cst.Modulo) and is_extent(node.right, code):
        extents = {name_of(other) for other in code.names_used if is_extent(other, code)}
        if other := nearest_parameter(name_of(node.right), extents, code):
            yield node.right, other


@rule(
    "indexing",
    on=[cst.BinaryOperation],
    examples={"i = row // n_cols": "i = row % n_cols", "j = row % n_cols": "j = row // n_cols"},
    near_misses=["half = tl.arange(0, BLOCK // 2)", "half = n_cols // 2"],
)
def swap_quotient_remainder(node: cst.BinaryOperation, code: Context) -> Changes:
    """A flat index is split into its coordinates the wrong way round."""
    if is_offset(node, code, cst.FloorDivide, cst.Modulo) and not code.fact(node).fixed:
        template = "a % b" if is_operation(node, cst.FloorDivide) else "a // b"
        yield node, code.build(template, a=node.left, b=node.right)


@rule(
    "indexing",
    on=[cst.BinaryOperation],
    examples={"j = (row + cols) % n_cols": "j = row + cols"},
    near_misses=["i = row // n_cols", "rest = n_cols % BLOCK"],
)
def drop_remainder(node: cst.BinaryOperation, code: Context) -> Changes:
    """A coordinate is never wrapped, which goes unseen while the outer dimension is 1."""
    if is_offset(node, code, cst.Modulo) and not code.fact(node).fixed and code.can_replace(node.left, node):
        yield node, node.left


@rule(
    "indexing",
    on=[cst.BinaryOperation],
    examples={"left = cols - n_rows": "left = cols + n_rows"},
    near_misses=["y = x - y", "mask = cols < n_cols - 1"],
)
def flip_offset_sign(node: cst.BinaryOperation, code: Context) -> Changes:
    """An offset, such as the padding, is added where it should be taken away."""
    if is_offset(node, code, cst.Subtract):
        yield node, code.build("a + b", a=node.left, b=node.right)


@rule(
    "indexing",
    on=ACCESSES,
    examples={
        "x = tl.load(x_ptr + cols)": "x = tl.load(x_ptr + cols + 1)",
        "tl.store(y_ptr, 0.0)": "tl.store(y_ptr + 1, 0.0)",
    },
    near_misses=["x = tl.load(x_ptr, boundary_check=(0,))"],
)
def shift_address(call: Call, code: Context) -> Changes:
    """One access is off by one element."""
    address = call.first
    if address is None or call.get("boundary_check") or is_awaited(call, code):
        return
    if not code.call(definition(address, code), "tl.make_block_ptr"):
        yield address, code.build("address + 1", address=address)


@rule(
    "indexing",
    on=["tl.arange"],
    examples={"cols = tl.arange(0, BLOCK)": "cols = tl.arange(1, BLOCK + 1)"},
    near_misses=["upper = tl.arange(BLOCK, 2 * BLOCK)"],
)
def count_lanes_from_one(call: Call, code: Context) -> Changes:
    """Lanes are numbered from 1, so the first element is never visited."""
    end = call.get("end")
    if end and number(call.get("start"), code) == 0:
        yield call.node, code.build("arange(1, end + 1)", arange=call.node.func, end=end)


@rule(
    "indexing",
    on=["tl.cast"],
    examples={
        "row = tl.program_id(0).to(tl.int64)": "row = tl.program_id(0)",
        "at = tl.cast(row + 1, tl.int64) * n_cols": "at = (row + 1) * n_cols",
    },
    near_misses=["bins = x.to(tl.int64)", "row = row.to(tl.int32)"],
)
def drop_int64(call: Call, code: Context) -> Changes:
    """An offset is formed in 32 bits, and wraps in a tensor of more than 2^31 elements."""
    dtype = call.get("dtype")
    if call.first and dtype and code.names.resolve(dtype) == "tl.int64":
        widened_in_loop = code.is_carried(name_of(call.first), call.node)
        if code.kind(call.first) is ValueKind.INDEX and not widened_in_loop:
            yield call.node, call.first


@rule(
    "indexing",
    on=[".stride"],
    scope=Scope.HOST,
    examples={"step = x.stride(0)": "step = x.stride(1)", "step = x.stride(-1)": "step = x.stride(-2)"},
    near_misses=["steps = x.stride()"],
)
def wrong_stride_axis(call: Call, code: Context) -> Changes:
    """The launcher passes the stride of a neighbouring axis."""
    axis = number(call.positional[-1], code)
    if axis is not None:
        neighbour = {0: 1, -1: -2}.get(int(axis), int(axis) - 1 if axis > 0 else int(axis) + 1)
        yield call.positional[-1], code.build(str(neighbour))


@rule(
    "indexing",
    on=[LAUNCH],
    scope=Scope.HOST,
    examples={
        "kernel[(n_rows, n_cols)](x)": "kernel[(n_cols, n_rows)](x)",
        "grid = (n_rows, n_cols, 2)\nkernel[grid](x)": "grid = (n_cols, n_rows, 2)\nkernel[grid](x)",
    },
    near_misses=["kernel[(n_rows,)](x)"],
)
def swap_grid_axes(call: Call, code: Context) -> Changes:
    """The launcher lists the axes of the grid in another order than the kernel reads them."""
    grid = grid_of(call, code)
    if grid and len(axes := elements(grid)) > 1:
        yield grid, exchanged(grid, *axes[:2])


@rule(
    "indexing",
    on=[".contiguous"],
    scope=Scope.HOST,
    examples={"x = x.contiguous()": "x = x"},
    near_misses=["dense = x.is_contiguous()"],
)
def drop_contiguous(call: Call, code: Context) -> Changes:
    """A strided view reaches a kernel that takes it to be dense."""
    yield call.node, call.positional[0]
