"""Slips in the geometry of convolutions and pooling windows."""

import libcst as cst

from kernelmut.mutation.python.context import Context
from kernelmut.mutation.python.patterns import (
    is_filter_size,
    is_offset,
    is_operation,
    is_stride,
    number,
    operand_pairs,
)
from kernelmut.mutation.python.tree import name_of
from kernelmut.mutation.rule import Changes, Scope, rule


def _is_first(node: cst.BinaryOperation, code: Context) -> bool:
    """Whether no earlier statement has the same formula for another axis. One edit stands for them all."""

    def outline(other: cst.CSTNode) -> object:
        if type(other) is cst.BinaryOperation:
            return type(other.operator), outline(other.left), outline(other.right)
        return number(other, code)

    return next(other for other in code.nodes if outline(other) == outline(node)) is node


def _window_steps(node: cst.BinaryOperation, code: Context) -> cst.BinaryOperation | None:
    """The quotient in `reach // stride + 1`."""
    steps = node.left
    if not (isinstance(steps, cst.BinaryOperation) and is_operation(steps, cst.FloorDivide)):
        return None
    counts_windows = is_operation(node, cst.Add) and number(node.right, code) == 1 and is_stride(steps.right)
    return steps if counts_windows and _is_first(node, code) else None


@rule(
    "boundary",
    on=[cst.BinaryOperation],
    scope=Scope.HOST,
    examples={"n = (size - span) // stride + 1": "n = (size - span) // stride"},
    near_misses=["n = size // 2 + 1"],
)
def drop_last_window(node: cst.BinaryOperation, code: Context) -> Changes:
    """An output's size counts the steps between windows rather than the windows."""
    if steps := _window_steps(node, code):
        yield node, steps


@rule(
    "boundary",
    on=[cst.BinaryOperation],
    scope=Scope.HOST,
    examples={"n = (size - span) // stride + 1": "n = triton.cdiv(size - span, stride) + 1"},
    near_misses=["n = size // 2 + 1"],
)
def keep_partial_window(node: cst.BinaryOperation, code: Context) -> Changes:
    """An output's size is rounded up, like a count of tiles, which a stride that divides evenly hides."""
    if steps := _window_steps(node, code):
        yield steps, code.build("triton.cdiv(a, b)", a=steps.left, b=steps.right)


@rule(
    "boundary",
    on=[cst.BinaryOperation],
    scope=Scope.HOST,
    examples={"n = size + 2 * padding": "n = size + padding"},
    near_misses=["n = 2 * size"],
)
def pad_one_side(node: cst.BinaryOperation, code: Context) -> Changes:
    """An output's size allows for the padding at one end only."""
    if is_operation(node, cst.Multiply):
        for padding, two in operand_pairs(node):
            if number(two, code) == 2 and "pad" in name_of(padding) and _is_first(node, code):
                yield node, padding


@rule(
    "boundary",
    on=[cst.BinaryOperation],
    scope=Scope.HOST,
    examples={"span = dilation * (size - 1) + 1": "span = size - 1 + 1"},
    near_misses=["n = stride * (size - 1)"],
)
def undilated_span(node: cst.BinaryOperation, code: Context) -> Changes:
    """A window's reach is taken to be its number of taps, which a dilation of 1 hides."""
    if is_operation(node, cst.Multiply):
        for taps, dilation in operand_pairs(node):
            if "dilation" in name_of(dilation) and _is_first(node, code):
                yield node, taps


@rule(
    "semantic",
    on=[cst.BinaryOperation],
    examples={"at = row + cols % FILTER_W": "at = row + (FILTER_W - 1 - cols % FILTER_W)"},
    near_misses=["at = row + cols % n_cols"],
)
def flip_filter(node: cst.BinaryOperation, code: Context) -> Changes:
    """A filter is applied back to front, as in a true convolution, which symmetric weights hide."""
    if is_filter_size(node.right) and is_offset(node, code, cst.Modulo):
        yield node, code.build("size - 1 - tap", size=node.right, tap=node)
