"""One step of a computation that is done in too narrow a type."""

import libcst as cst

from kernelmut.mutation.python.calls import Call
from kernelmut.mutation.python.context import Context
from kernelmut.mutation.python.patterns import is_fp32_data, is_operation, is_square, operand_pairs
from kernelmut.mutation.python.tree import children, name_of
from kernelmut.mutation.python.value_kinds import ValueKind
from kernelmut.mutation.rule import Changes, rule

_FUNCTIONS = ("tl.exp", "tl.exp2", "tl.log", "tl.sigmoid", "tl.sqrt", "tl.sqrt_rn", "tl.rsqrt")
_LEAKY = "@triton.jit\ndef leaky(x, slope):\n    return x.to(tl.float32) * {}"
_OFTEN_EXACT = {"alpha", "beta", "scale"}  # Mostly 1 or another power of two.


@rule(
    "precision",
    on=[cst.BinaryOperation],
    examples={
        "y = x - 1.0": "y = x.to(tl.bfloat16).to(tl.float32) - 1.0",
        "y = 1.0 - x": "y = 1.0 - x.to(tl.bfloat16).to(tl.float32)",
    },
    near_misses=["y = x + 1.0", "left = n_cols - cols"],
)
def round_trip(node: cst.BinaryOperation, code: Context) -> Changes:
    """A value passes through a bf16 buffer just before a subtraction, which magnifies the rounding."""
    if is_operation(node, cst.Subtract):
        for operand in [side for side in (node.left, node.right) if is_fp32_data(side, code)][:1]:
            yield operand, code.build("x.to(tl.bfloat16).to(tl.float32)", x=operand)


@rule(
    "precision",
    on=["tl.cast"],
    examples={"y = x.to(tl.float16).to(tl.float32) * y": "y = x * y"},
    near_misses=["y = x.to(tl.float16)", "y = tl.load(x_ptr).to(tl.float32)"],
)
def drop_cast(call: Call, code: Context) -> Changes:
    """A backward pass recomputes a value without the rounding that the forward pass applied.

    This differs from PyTorch in half precision. It is often closer to the exact answer, and then no fault.
    """
    narrowing = code.call(call.first, "tl.cast")
    if (
        narrowing
        and narrowing.first
        and is_fp32_data(call.node, code)
        and is_fp32_data(narrowing.first, code)
    ):
        yield call.node, narrowing.first


@rule(
    "precision",
    on=[cst.BinaryOperation],
    examples={"y = x * x": "y = (x.to(tl.float16) * x.to(tl.float16)).to(tl.float32)"},
    near_misses=["y = x * y"],
)
def square_before_upcast(node: cst.BinaryOperation, code: Context) -> Changes:
    """Values are squared in fp16 and widened afterwards, so that any above 256 overflows."""
    if is_square(node) and is_fp32_data(node.left, code):
        yield node, code.build("(x.to(tl.float16) * x.to(tl.float16)).to(tl.float32)", x=node.left)


@rule(
    "precision",
    on=["tl.sum", "tl.cumsum", "tl.cumprod"],
    examples={"s = tl.sum(x, axis=0)": "s = tl.sum(x.to(tl.float16), axis=0).to(tl.float32)"},
    near_misses=["count = tl.sum(cols, axis=0)", "s = x.sum(0)"],
)
def half_reduction(call: Call, code: Context) -> Changes:
    """The lanes of a tile are summed in fp16, and only their total is widened."""
    if call.first and is_fp32_data(call.first, code) and code.names.is_imported(call.node.func):
        narrow = call.with_argument("input", code.build("x.to(tl.float16)", x=call.first))
        yield call.node, code.build("total.to(tl.float32)", total=narrow)


@rule(
    "precision",
    on=_FUNCTIONS,
    examples={"y = x * tl.rsqrt(y)": "y = x * tl.rsqrt(y).to(tl.float16).to(tl.float32)"},
    near_misses=["y = tl.abs(x)", "y = tl.sqrt(scale)"],
)
def half_intermediate(call: Call, code: Context) -> Changes:
    """A probability or a norm is kept in fp16 until it is used, and loses its digits or its range."""
    # The factor that corrects a running sum is 1 for most tiles, which fp16 holds exactly.
    corrects = any(code.is_carried(name_of(part), part) for part in children(call.first or call.node)[:1])
    if is_fp32_data(call.node, code) and not corrects:
        yield call.node, code.build("x.to(tl.float16).to(tl.float32)", x=call.node)


@rule(
    "precision",
    on=["tl.dot"],
    needs_gpu=True,
    examples={"total = tl.dot(x, y, total)": "total = tl.dot(x.to(tl.bfloat16), y.to(tl.bfloat16), total)"},
    near_misses=["y = tl.sum(x * y)"],
)
def bfloat16_product(call: Call, code: Context) -> Changes:
    """The operands of a matrix product are cast to bf16 to reach the tensor cores, whatever their dtype."""
    operands = call.positional[:2]
    if len(operands) == 2 and code.names.is_imported(call.node.func):
        args = [
            arg.with_changes(value=code.build("x.to(tl.bfloat16)", x=arg.value)) for arg in call.node.args[:2]
        ]
        yield call.node, call.node.with_changes(args=[*args, *call.node.args[2:]])


@rule(
    "precision",
    on=[cst.BinaryOperation],
    examples={_LEAKY.format("slope"): _LEAKY.format("tl.cast(slope, tl.bfloat16).to(tl.float32)")},
    near_misses=["y = x * 0.5", "y = x * n_cols"],
)
def half_scalar(node: cst.BinaryOperation, code: Context) -> Changes:
    """A scalar argument, such as a slope, is rounded to bf16 like a tensor."""
    if is_operation(node, cst.Multiply):
        for data, scalar in operand_pairs(node):
            is_float = code.kind(scalar) is ValueKind.VALUE and code.fact(scalar).fixed
            is_argument = name_of(scalar) in code.parameters.keys() - _OFTEN_EXACT
            if is_float and is_argument and is_fp32_data(data, code):
                yield scalar, code.build("tl.cast(x, tl.bfloat16).to(tl.float32)", x=scalar)
