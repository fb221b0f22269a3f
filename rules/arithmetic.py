"""Slips in a formula. These rules touch float values only; `indexing` has the slips in addresses."""

import libcst as cst

from kernelmut.mutation.python.calls import Call
from kernelmut.mutation.python.context import Context
from kernelmut.mutation.python.patterns import (
    accumulation,
    is_epsilon,
    is_operation,
    is_rescale,
    is_square,
    number,
    operand_pairs,
    shorter_sums,
)
from kernelmut.mutation.python.value_kinds import ValueKind
from kernelmut.mutation.rule import Changes, rule

_OTHER_BASE = {"tl.exp": "tl.exp2", "tl.exp2": "tl.exp", "tl.log": "tl.log2", "tl.log2": "tl.log"}


def _is_formula(node: cst.BinaryOperation, code: Context, *operators: type[cst.BaseBinaryOp]) -> bool:
    return isinstance(node.operator, operators) and code.kind(node) is ValueKind.VALUE


def _has_epsilon(node: cst.BinaryOperation, code: Context) -> bool:
    """A slip in such a sum is tiny, and belongs to the precision family."""
    return is_epsilon(node.left, code) or is_epsilon(node.right, code)


@rule(
    "arithmetic",
    on=[cst.BinaryOperation, cst.AugAssign],
    examples={"y = x + 1.0": "y = x - 1.0", "y = x - y": "y = x + y", "total += x": "total -= x"},
    near_misses=["cols = cols + 1", "x_ptr += BLOCK", "y = x + eps"],
)
def swap_add_subtract(node: cst.BinaryOperation | cst.AugAssign, code: Context) -> Changes:
    """A term has the wrong sign."""
    if isinstance(node, cst.AugAssign):
        if code.kind(node.target) is ValueKind.VALUE and isinstance(node.operator, cst.AddAssign):
            yield node, node.with_changes(operator=cst.SubtractAssign())
        elif code.kind(node.target) is ValueKind.VALUE and isinstance(node.operator, cst.SubtractAssign):
            yield node, node.with_changes(operator=cst.AddAssign())
    elif _is_formula(node, code, cst.Add, cst.Subtract) and not _has_epsilon(node, code):
        yield node, code.build("a - b" if is_operation(node, cst.Add) else "a + b", a=node.left, b=node.right)


@rule(
    "arithmetic",
    on=[cst.BinaryOperation],
    examples={"y = x * scale": "y = x / scale", "y = x / (y + 1)": "y = x * (y + 1)"},
    near_misses=["start = row * BLOCK", "y = x * x"],
)
def swap_multiply_divide(node: cst.BinaryOperation, code: Context) -> Changes:
    """A factor is confused with its reciprocal."""
    if _is_formula(node, code, cst.Multiply, cst.Divide) and not is_square(node):
        template = "a / b" if is_operation(node, cst.Multiply) else "a * b"
        yield node, code.build(template, a=node.left, b=node.right)


@rule(
    "arithmetic",
    on=[cst.BinaryOperation],
    examples={"y = x * scale": "y = x + scale", "y = x * y / 2": "y = (x + y) / 2"},
    near_misses=["start = row * BLOCK"],
)
def add_for_multiply(node: cst.BinaryOperation, code: Context) -> Changes:
    """A scale is applied as a shift."""
    if _is_formula(node, code, cst.Multiply):
        yield node, code.build("a + b", a=node.left, b=node.right)


@rule(
    "arithmetic",
    on=[cst.BinaryOperation],
    examples={"y = x - y": "y = y - x", "y = x / (y * 2)": "y = y * 2 / x"},
    near_misses=["y = x + y", "left = n_cols - cols"],
)
def swap_operands(node: cst.BinaryOperation, code: Context) -> Changes:
    """A difference or a quotient is taken the wrong way round."""
    if _is_formula(node, code, cst.Subtract, cst.Divide):
        template = "b - a" if is_operation(node, cst.Subtract) else "b / a"
        yield node, code.build(template, a=node.left, b=node.right)


@rule(
    "arithmetic",
    on=[cst.BinaryOperation, cst.AugAssign],
    examples={"y = x + y": ["y = x", "y = y"], "y = (x - 1.0) * y": "y = x * y", "y += x": "pass"},
    near_misses=["y = x + eps", "cols = cols + 1"],
)
def drop_addend(node: cst.BinaryOperation | cst.AugAssign, code: Context) -> Changes:
    """A term, such as a bias or a mean, is left out."""
    if isinstance(node, cst.AugAssign):
        adds = isinstance(node.operator, cst.AddAssign | cst.SubtractAssign)
        if adds and code.kind(node.target) is ValueKind.VALUE:
            yield node, cst.Pass()
    elif _is_formula(node, code, cst.Add, cst.Subtract) and not _has_epsilon(node, code):
        running = accumulation(code.parents[node], code)
        for kept in shorter_sums(node, code):
            if code.can_replace(kept, node) and not (running and kept is running.addition):
                yield node, kept


@rule(
    "arithmetic",
    on=[cst.BinaryOperation, cst.AugAssign],
    examples={"y = 0.5 * x": "y = x", "y = x * y": ["y = x", "y = y"], "y *= scale": "pass"},
    near_misses=["y = x * x", "start = row * BLOCK"],
)
def drop_factor(node: cst.BinaryOperation | cst.AugAssign, code: Context) -> Changes:
    """A multiplier, such as a weight or a change of units, is left out."""
    if isinstance(node, cst.AugAssign):
        scales = isinstance(node.operator, cst.MultiplyAssign) and code.kind(node.target) is ValueKind.VALUE
        if scales and not is_rescale(node.value, node.target, code):
            yield node, cst.Pass()
    elif _is_formula(node, code, cst.Multiply) and not is_square(node):
        for kept, dropped in operand_pairs(node):
            several = dropped is node.left and is_operation(dropped, cst.Multiply)
            if code.can_replace(kept, node) and not several and not is_rescale(dropped, kept, code):
                yield node, kept


@rule(
    "arithmetic",
    on=[cst.BinaryOperation],
    examples={"y = x / n_cols": "y = x", "y = 1.0 / x": "y = x"},
    near_misses=["tile = cols // BLOCK", "y = scale / x"],
)
def drop_division(node: cst.BinaryOperation, code: Context) -> Changes:
    """A result is left unnormalised, or a reciprocal is not taken."""
    if _is_formula(node, code, cst.Divide):
        kept = node.right if number(node.left, code) == 1 else node.left
        if code.can_replace(kept, node):
            yield node, kept


@rule("arithmetic", on=[cst.BinaryOperation], examples={"y = x * x": "y = x"}, near_misses=["y = x * y"])
def drop_square(node: cst.BinaryOperation, code: Context) -> Changes:
    """Values are summed where their squares should be."""
    if is_square(node) and code.kind(node) is ValueKind.VALUE:
        yield node, node.left


@rule(
    "arithmetic",
    on=[cst.UnaryOperation],
    examples={"y = tl.exp(-x)": "y = tl.exp(x)"},
    near_misses=["y = x * -1.0", 'low = -float("inf")'],
)
def drop_negation(node: cst.UnaryOperation, code: Context) -> Changes:
    """A minus sign is lost."""
    negates = isinstance(node.operator, cst.Minus) and code.kind(node) is ValueKind.VALUE
    if negates and number(node, code) is None:
        yield node, node.expression


@rule(
    "arithmetic",
    on=[cst.BinaryOperation],
    examples={"y = (x - y) * scale": "y = x - y * scale", "y = x / (1.0 + y)": "y = x / 1.0 + y"},
    near_misses=["y = x + (y * scale)", "start = (row + 1) * BLOCK"],
)
def drop_parentheses(node: cst.BinaryOperation, code: Context) -> Changes:
    """A factor or divisor reaches only one term of a sum."""
    if not _is_formula(node, code, cst.Multiply, cst.Divide):
        return
    times = "*" if is_operation(node, cst.Multiply) else "/"
    for group, other in operand_pairs(node):
        if isinstance(group, cst.BinaryOperation) and is_operation(group, cst.Add, cst.Subtract):
            plus = "+" if is_operation(group, cst.Add) else "-"
            template = f"a {plus} b {times} c" if group is node.left else f"c {times} a {plus} b"
            yield node, code.build(template, a=group.left, b=group.right, c=other)


@rule(
    "arithmetic",
    on=_OTHER_BASE,
    examples={"y = tl.exp(x)": "y = tl.exp2(x)", "y = tl.math.log2(x)": "y = tl.math.log(x)"},
    near_misses=["y = tl.sqrt(x)"],
)
def wrong_base(call: Call, code: Context) -> Changes:
    """Base 2 and base e are mixed, without the factor that converts between them."""
    yield call.node, code.renamed(call, _OTHER_BASE[call.name])


@rule(
    "arithmetic",
    on=["tl.sqrt", "tl.rsqrt"],
    examples={"y = tl.rsqrt(x)": "y = tl.sqrt(x)", "y = tl.sqrt(x)": "y = tl.rsqrt(x)"},
    near_misses=["y = tl.exp(x)"],
)
def swap_root_and_reciprocal_root(call: Call, code: Context) -> Changes:
    """`sqrt` and `rsqrt`, one letter apart, are confused."""
    yield call.node, code.renamed(call, "tl.rsqrt" if call.name == "tl.sqrt" else "tl.sqrt")
