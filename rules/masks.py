"""Boundary faults in masks, comparisons and the lanes that pad a tile."""

import libcst as cst

from kernelmut.mutation.python.calls import ATOMICS, EXTREMES, RANGES, Call
from kernelmut.mutation.python.context import Context
from kernelmut.mutation.python.patterns import (
    ascending_range,
    compares_indices,
    depends_on_data,
    is_in_bound,
    is_index_term,
    is_operation,
    nearest_parameter,
    number,
    shorter_sums,
)
from kernelmut.mutation.python.tree import name_of
from kernelmut.mutation.python.value_kinds import ValueKind
from kernelmut.mutation.rule import Changes, rule


def _joins_masks(node: cst.BinaryOperation, code: Context) -> bool:
    return is_operation(node, cst.BitAnd) and code.kind(node) is ValueKind.MASK


def _unmasked(call: Call) -> Changes:
    if call.get("mask") or call.get("boundary_check"):
        yield call.node, call.without("mask", "other", "boundary_check", "padding_option")


@rule(
    "boundary",
    on=["tl.load"],
    examples={
        "x = tl.load(x_ptr + cols, mask=mask, other=0.0)": "x = tl.load(x_ptr + cols)",
        'x = tl.load(x_ptr + cols, mask, cache_modifier=".cg")': (
            'x = tl.load(x_ptr + cols, cache_modifier=".cg")'
        ),
        "x = tl.load(x_ptr, boundary_check=(0, 1))": "x = tl.load(x_ptr)",
    },
    near_misses=["x = tl.load(x_ptr + cols)", "x = tl.load(x_ptr + cols, mask=None)"],
)
def drop_load_mask(call: Call, code: Context) -> Changes:
    """A ragged tile is read whole, with whatever lies past the end."""
    return _unmasked(call)


@rule(
    "boundary",
    on=["tl.store"],
    examples={"tl.store(y_ptr + cols, y, mask=mask)": "tl.store(y_ptr + cols, y)"},
    near_misses=["tl.store(y_ptr + cols, y)"],
)
def drop_store_mask(call: Call, code: Context) -> Changes:
    """A ragged tile is written whole, over whatever lies past the end."""
    return _unmasked(call)


@rule(
    "boundary",
    on=ATOMICS,
    examples={
        "tl.atomic_add(y_ptr + cols, y, mask=mask)": "tl.atomic_add(y_ptr + cols, y)",
        'tl.atomic_max(y_ptr + cols, y, mask, "relaxed")': 'tl.atomic_max(y_ptr + cols, y, None, "relaxed")',
    },
    near_misses=["tl.atomic_add(y_ptr + cols, y)"],
)
def drop_atomic_mask(call: Call, code: Context) -> Changes:
    """The padding lanes of a tile take part in an atomic update."""
    return _unmasked(call)


@rule(
    "boundary",
    on=[cst.BinaryOperation],
    examples={"mask = (cols >= 0) & (cols < n_cols)": ["mask = cols >= 0", "mask = cols < n_cols"]},
    near_misses=["odd = cols & 1"],
)
def drop_conjunct(node: cst.BinaryOperation, code: Context) -> Changes:
    """A mask guards one edge and forgets another."""
    if _joins_masks(node, code):
        yield node, node.left
        # A conjunction on the left is several conditions, each of which is dropped at its own node.
        if not is_operation(node.left, cst.BitAnd):
            yield node, node.right


@rule(
    "boundary",
    on=[cst.BinaryOperation],
    examples={"mask = mask & (row < n_rows)": "mask = mask | (row < n_rows)"},
    near_misses=["odd = cols & 1"],
)
def or_for_and(node: cst.BinaryOperation, code: Context) -> Changes:
    """A lane passes if it is inside either edge, rather than both."""
    if _joins_masks(node, code):
        yield node, code.build("a | b", a=node.left, b=node.right)


@rule(
    "boundary",
    on=[cst.Comparison],
    examples={"mask = cols < n_cols": "mask = cols <= n_cols", "mask = cols >= 0": "mask = cols >= -1"},
    near_misses=["positive = x > 0", "first = row == 0", "small = n_cols < BLOCK"],
)
def widen_bound(node: cst.Comparison, code: Context) -> Changes:
    """A bound lets one position too many through."""
    templates = {
        cst.LessThan: "a <= b",
        cst.GreaterThan: "a >= b",
        cst.LessThanEqual: "a <= b + 1",
        cst.GreaterThanEqual: "a >= -1"
        if number(node.comparisons[0].comparator, code) == 0
        else "a >= b - 1",
    }
    return _recompare(node, code, templates)


@rule(
    "boundary",
    on=[cst.Comparison],
    examples={"mask = cols < n_cols": "mask = cols < n_cols - 1", "mask = cols >= 0": "mask = cols > 0"},
    near_misses=["positive = x >= 0", "first = row == 0"],
)
def narrow_bound(node: cst.Comparison, code: Context) -> Changes:
    """A bound shuts out its last valid position."""
    templates = {
        cst.LessThan: "a < b - 1",
        cst.GreaterThan: "a > b + 1",
        cst.LessThanEqual: "a < b",
        cst.GreaterThanEqual: "a > b",
    }
    return _recompare(node, code, templates)


def _recompare(node: cst.Comparison, code: Context, templates: dict[type[cst.BaseCompOp], str]) -> Changes:
    target = node.comparisons[0]
    if compares_indices(node, code) and type(target.operator) in templates:
        yield node, code.build(templates[type(target.operator)], a=node.left, b=target.comparator)


@rule(
    "boundary",
    on=[cst.Comparison],
    examples={"in_range = row < n_rows": "in_range = row < n_cols"},
    near_misses=["mask = cols < n_cols", "positive = x > scale"],
)
def bound_from_other_dimension(node: cst.Comparison, code: Context) -> Changes:
    """A mask is copied from another axis and keeps that axis's size, which square shapes hide."""
    if compares_indices(node, code):
        bound = node.comparisons[0].comparator
        bounds = {
            name_of(other.comparisons[0].comparator)
            for other in code.nodes
            if type(other) is cst.Comparison and compares_indices(other, code)
        }
        if other := nearest_parameter(name_of(bound), bounds, code):
            yield bound, other


@rule(
    "boundary",
    on=[cst.BinaryOperation],
    examples={"mask = row * BLOCK + cols < n_cols": "mask = cols < n_cols"},
    near_misses=["cols = row * BLOCK + cols", "large = x + y > 0"],
)
def drop_bound_term(node: cst.BinaryOperation, code: Context) -> Changes:
    """A bound ignores where its tile starts, and so is right for the first tile only."""
    if is_operation(node, cst.Add, cst.Subtract) and is_index_term(node, code) and is_in_bound(node, code):
        yield from ((node, kept) for kept in shorter_sums(node, code))


@rule(
    "boundary",
    on=[cst.Call],
    examples={
        'x = tl.load(x_ptr + cols, mask, other=float("-inf"))': "x = tl.load(x_ptr + cols, mask, other=0.0)",
        "x = tl.load(x_ptr + cols, mask, 0)": "x = tl.load(x_ptr + cols, mask, 1)",
    },
    near_misses=["x = tl.load(x_ptr + cols, mask)", "x = tl.load(x_ptr + cols, mask, other=scale)"],
)
def wrong_fill(node: cst.Call, code: Context) -> Changes:
    """Masked lanes are filled with a value that is not neutral for the reduction that follows."""
    fill = code.read(node).get("other")
    value = number(fill, code)
    if fill and value is not None:
        wrong = int(value == 0)
        yield fill, code.build(str(wrong if code.kind(fill) is ValueKind.INDEX else float(wrong)))


@rule(
    "boundary",
    on=["tl.where"],
    examples={"y = tl.where(mask, x - scale, 0.0)": "y = x - scale"},
    near_misses=["y = tl.where(x > 0, x, 0.0)", "y = tl.where(mask, x, y)"],
)
def keep_padding_lanes(call: Call, code: Context) -> Changes:
    """Padding that arithmetic has made non-zero is not cleared before a reduction."""
    condition, first, second = call.get("condition"), call.get("x"), call.get("y")
    if condition and first and second and not depends_on_data(condition, code):
        for kept, dropped in ((first, second), (second, first)):
            if code.fact(dropped).fixed and code.can_replace(kept, call.node):
                yield call.node, kept


@rule(
    "boundary",
    on=EXTREMES,
    examples={
        "length = tl.minimum(n_cols - row * BLOCK, BLOCK)": [
            "length = n_cols - row * BLOCK",
            "length = BLOCK",
        ]
    },
    near_misses=["y = tl.minimum(x, 6.0)"],
)
def drop_index_clamp(call: Call, code: Context) -> Changes:
    """The last tile is taken to be full, or a full tile to run to the end."""
    if code.kind(call.node) is ValueKind.INDEX and len(call.positional) == 2:
        shape = code.fact(call.node).shape
        yield from ((call.node, kept) for kept in call.positional if code.fact(kept).shape == shape)


@rule(
    "boundary",
    on=[cst.If],
    examples={"if row >= n_rows:\n    return": "if False:\n    return"},
    near_misses=["if row >= n_rows:\n    y = x"],
)
def drop_early_return(node: cst.If, code: Context) -> Changes:
    """Programs past the end of the data are not sent home."""
    last = node.body.body[-1]
    if isinstance(last, cst.SimpleStatementLine):
        last = last.body[-1]
    if isinstance(last, cst.Return) and last.value is None and not code.fact(node.test).fixed:
        yield node.test, cst.Name("False")


@rule(
    "boundary",
    on=[cst.BinaryOperation],
    examples={
        "for i in range(0, n_cols, BLOCK):\n    total += x\nmean = total / n_cols": (
            "for i in range(0, n_cols, BLOCK):\n    total += x\n"
            "mean = total / (tl.cdiv(n_cols, BLOCK) * BLOCK)"
        )
    },
    near_misses=["mean = total / n_cols"],
)
def count_padding_in_mean(node: cst.BinaryOperation, code: Context) -> Changes:
    """A mean is divided by the lanes visited, padding included, rather than by the elements."""
    if not is_operation(node, cst.Divide):
        return
    for call in code.calls(*RANGES):
        loop = ascending_range(call, code)
        if loop and loop.step and code.fact(loop.step).fixed and loop.stop.deep_equals(node.right):
            yield node.right, code.build("tl.cdiv(n, tile) * tile", n=node.right, tile=loop.step)
