"""Recognise what a kernel loads besides its data: segment bounds, page tables, scales and packed codes."""

import re

import libcst as cst

from kernelmut.mutation.python.calls import Call
from kernelmut.mutation.python.context import Context
from kernelmut.mutation.python.patterns import definition, is_operation
from kernelmut.mutation.python.tree import name_of
from kernelmut.mutation.python.usage import address_base

TABLE_NAME = re.compile(
    r"(?i)(block|page)_?(table|tbl|ind|id)|req_to_token|kv_indices|mapping|sorted|(^|(?<!start)_)loc($|_)"
)
ZERO_POINT_NAME = re.compile(r"(?i)zero|(^|_)a?zps?($|_)")
SCALE_NAME = re.compile(rf"{ZERO_POINT_NAME.pattern}|scale|^[ab]_?s($|_)")
_MOST_STEPS = 8


def origin(node: cst.BaseExpression, code: Context) -> cst.BaseExpression:
    """The expression that a value comes from, through casts, new axes and variables assigned once."""
    for _ in range(_MOST_STEPS):
        if type(node) is cst.Subscript:
            node = node.value
        elif (cast := code.call(node, "tl.cast")) and cast.first:
            node = cast.first
        elif len(values := code.values_of(name_of(node))) == 1:
            node = values[0]
    return node


def load_of(node: cst.BaseExpression, code: Context) -> Call | None:
    """The load whose result an expression is, if it is one."""
    return code.call(origin(node, code), "tl.load")


def reads(load: Call, pattern: re.Pattern[str], code: Context) -> bool:
    """Whether a load's pointer, or one that it was computed from, has a name that matches `pattern`."""
    names = address_base(load.first)
    for name in names:  # The loop appends to `names` as it goes.
        names += {base for value in code.values_of(name) for base in address_base(value)} - set(names)
    return any(pattern.search(name) for name in names)


def last_term(load: Call, code: Context) -> tuple[cst.BaseExpression, cst.BaseExpression] | None:
    """A load's address as two parts, of which the second is its last term. None if it is not a sum."""
    address = load.first and definition(load.first, code)
    if isinstance(address, cst.BinaryOperation) and is_operation(address, cst.Add):
        return address.left, address.right
    return None


def is_unpacked(load: Call, code: Context) -> bool:
    """Whether a load's result is shifted or masked, as packed codes are."""
    operands = (
        node.left
        for node in code.nodes
        if type(node) is cst.BinaryOperation and is_operation(node, cst.RightShift, cst.BitAnd)
    )
    return any(
        origin(operand, code) is load.node or load.node in code.values_of(name_of(operand))
        for operand in operands
    )
