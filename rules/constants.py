"""A formula of the right form, with a wrong number in it."""

import re

import libcst as cst

from kernelmut.mutation.python.calls import Call
from kernelmut.mutation.python.context import Context
from kernelmut.mutation.python.patterns import is_epsilon
from kernelmut.mutation.rule import Changes, rule

_ZEROS_AFTER_POINT = re.compile(r"0?\.0(0*[1-9]\d*)")


@rule(
    "arithmetic",
    on=[cst.Float],
    examples={"y = 0.01 * x": "y = 0.1 * x", "y = x + 0.0044 * y": "y = x + 0.044 * y"},
    near_misses=["y = 0.5 * x", "y = tl.maximum(x, 0.0)", "y = x + 0.00001"],
)
def misplace_decimal_point(node: cst.Float, code: Context) -> Changes:
    """A small coefficient loses a zero, and is ten times too large."""
    if (digits := _ZEROS_AFTER_POINT.fullmatch(node.value)) and not is_epsilon(node, code):
        yield node, cst.Float(f"0.{digits[1]}")


@rule(
    "arithmetic",
    on=["tl.sigmoid", "tl.tanh"],
    examples={
        "y = x * tl.sigmoid(x)": "y = x * tl.sigmoid(2.0 * x)",
        "y = tl.sigmoid(x - y)": "y = tl.sigmoid(2.0 * (x - y))",
    },
    near_misses=["y = tl.exp(x)"],
)
def double_gate_argument(call: Call, code: Context) -> Changes:
    """A sigmoid or tanh keeps the factor of two from the identity that turns one into the other."""
    if call.first:
        yield call.first, code.build("2.0 * x", x=call.first)
