"""Formulas that are right on paper or for everyday values, and fail on large, tiny or offset ones."""

import math

import libcst as cst

from kernelmut.mutation.python.calls import ROOTS, Call
from kernelmut.mutation.python.context import Context
from kernelmut.mutation.python.patterns import (
    definition,
    is_data,
    is_epsilon,
    is_fp32_data,
    is_operation,
    is_square,
    number,
)
from kernelmut.mutation.python.tree import names_in
from kernelmut.mutation.rule import Changes, rule

_CENTRED = "centred = tl.where(mask, x - mean, 0.0)\n"


@rule(
    "precision",
    on=[cst.BinaryOperation],
    examples={
        "d = x - mean\ntotal += d * d": "d = x - mean\ntotal += x * x - mean * mean",
        _CENTRED + "total += centred * centred": (
            _CENTRED + "total += tl.where(mask, x * x - mean * mean, 0.0)"
        ),
    },
    near_misses=["d = x - y\ntotal += d * d"],
)
def one_pass_variance(node: cst.BinaryOperation, code: Context) -> Changes:
    """A variance is the mean square less the squared mean, which cancels when the mean is large."""
    if not is_square(node):
        return
    centred = definition(node.left, code)
    masked = code.call(centred, "tl.where")
    match masked.get("x") if masked else centred:
        case cst.BinaryOperation(x, cst.Subtract(), mean) if any("mean" in name for name in names_in(mean)):
            expanded = code.build("x * x - mean * mean", x=x, mean=mean)
            yield node, masked.with_argument("x", expanded) if masked else expanded


@rule(
    "precision",
    on=["tl.exp", "tl.exp2"],
    examples={"y = tl.exp(x - y)": "y = tl.exp(x) / tl.exp(y)"},
    near_misses=["y = tl.exp(x + y)", "y = tl.exp(x - 1.0)"],
)
def split_exponential(call: Call, code: Context) -> Changes:
    """The exponential of a difference is taken as a quotient, whose two sides overflow."""
    match call.first:
        case cst.BinaryOperation(a, cst.Subtract(), b) if is_fp32_data(a, code) and is_fp32_data(b, code):
            yield call.node, code.build(f"{call.name}(a) / {call.name}(b)", a=a, b=b)


@rule(
    "precision",
    on=[cst.Call],
    examples={"y = tl.sigmoid(x)": "y = tl.exp(x) / (1.0 + tl.exp(x))"},
    near_misses=["y = tl.exp(x)"],
)
def overflowing_sigmoid(node: cst.Call, code: Context) -> Changes:
    """A sigmoid is written with the exponential of its argument, and is NaN where that overflows."""
    call = code.read(node)
    if call.name in ("tl.sigmoid", "sigmoid", "_sigmoid") and call.first:
        yield node, code.build("tl.exp(x) / (1.0 + tl.exp(x))", x=call.first)


@rule(
    "precision",
    on=ROOTS,
    examples={"norm = tl.sqrt(tl.sum(x * x))": "norm = tl.sqrt(tl.sum(x * x) + 1e-6)"},
    near_misses=["norm = tl.sqrt(tl.sum(x * x) + eps)", "root = tl.sqrt(scale)"],
)
def add_epsilon(call: Call, code: Context) -> Changes:
    """A norm gets a guard that the operator does not have, and that swamps small inputs."""
    guarded = any(is_epsilon(node, code) for node in code.nodes)
    if call.first and is_data(call.first, code) and not guarded:
        yield call.first, code.build("x + 1e-6", x=call.first)


@rule(
    "precision",
    on=[cst.Name],
    examples={"y = tl.rsqrt(x + eps)": "y = tl.rsqrt(x + 1e-3)"},
    near_misses=["y = tl.rsqrt(x + scale)"],
)
def hard_code_epsilon(node: cst.Name, code: Context) -> Changes:
    """The epsilon that was passed is ignored for another library's default."""
    if node.value in code.parameters and is_epsilon(node, code) and is_operation(code.parents[node], cst.Add):
        yield node, cst.Float("1e-3")


@rule(
    "precision",
    on=["tl.load", "tl.where", "tl.full"],
    examples={
        'x = tl.load(x_ptr + cols, mask, other=float("-inf"))': "x = tl.load(x_ptr + cols, mask, other=-1e4)",
        'x = tl.where(mask, x, float("inf"))': "x = tl.where(mask, x, 1e4)",
    },
    near_misses=["x = tl.where(mask, x, 0.0)"],
)
def finite_infinity(call: Call, code: Context) -> Changes:
    """A large number that fits in fp16 stands for infinity, and real values lie beyond it."""
    # In a softmax it takes a whole row beyond that number to show.
    if code.calls("tl.exp", "tl.exp2"):
        return
    for fill in map(call.get, ("other", "y", "value")):
        if fill and math.isinf(value := number(fill, code) or 0):
            yield fill, code.build("1e4" if value > 0 else "-1e4")
