"""Results that are nearly right: narrow types, rough constants and missing numerical safeguards."""

import libcst as cst

from kernelmut.mutation.python.calls import ROOTS, Call
from kernelmut.mutation.python.context import Context
from kernelmut.mutation.python.loads import is_unpacked
from kernelmut.mutation.python.patterns import (
    accumulation,
    is_data,
    is_epsilon,
    is_operation,
    operand_pairs,
    string,
)
from kernelmut.mutation.python.tree import bindings, name_of
from kernelmut.mutation.python.usage import address_base
from kernelmut.mutation.python.value_kinds import ValueKind
from kernelmut.mutation.rule import Changes, Scope, rule

_KEPT_DIGITS = 3
# GELU's tanh form in terms of erf's argument, by way of tanh(t) = 2 sigmoid(2t) - 1: Triton has no tanh.
_APPROXIMATE_ERF = "2.0 * tl.sigmoid(z * (2.2567583 + 0.2018219 * z * z)) - 1.0"


def _loop(body: str) -> str:
    return f"for i in range(n_rows):\n    {body}"


def _without_epsilon(
    node: cst.CSTNode | None, code: Context
) -> list[tuple[cst.BaseExpression, cst.BaseExpression]]:
    """The two terms of `value + eps`, in that order."""
    if isinstance(node, cst.BinaryOperation) and is_operation(node, cst.Add):
        return [pair for pair in operand_pairs(node) if is_epsilon(pair[1], code) and is_data(pair[0], code)]
    return []


@rule(
    "precision",
    on=[cst.Assign, cst.AugAssign],
    examples={
        _loop("total += x"): _loop("total = (total + x).to(tl.float16).to(tl.float32)"),
        _loop("total = tl.dot(x, y, total)"): _loop(
            "total = tl.dot(x, y, total).to(tl.float16).to(tl.float32)"
        ),
    },
    near_misses=["total += x", _loop("x_ptr += BLOCK")],
)
def half_accumulator(node: cst.Assign | cst.AugAssign, code: Context) -> Changes:
    """A running total is kept in fp16, so long sums drift, stall or overflow."""
    if running := accumulation(node, code):
        updated = node.value
        if isinstance(node, cst.AugAssign):
            updated = code.build("total + x", total=running.total, x=node.value)
        rounded = code.build("x.to(tl.float16).to(tl.float32)", x=updated)
        yield node, cst.Assign([cst.AssignTarget(running.total)], rounded)


@rule(
    "precision",
    on=["tl.load"],
    examples={
        "x = tl.load(x_ptr).to(tl.float32)": "x = tl.load(x_ptr).to(tl.float16).to(tl.float32)",
        "x = tl.load(x_ptr + cols)": "x = tl.load(x_ptr + cols).to(tl.float16).to(x_ptr.dtype.element_ty)",
    },
    near_misses=[
        "at = tl.load(x_ptr)\ntl.store(y_ptr + at, 0.0)",
        "at = tl.load(x_ptr).to(tl.int64)",
        "packed = tl.load(x_ptr)\nlow = packed & 0xF",
    ],
)
def half_load(call: Call, code: Context) -> Changes:
    """An input passes through fp16 on its way in, as in a kernel first written for half precision."""
    parent = code.parents[call.node]
    cast = code.call(code.parents[parent], "tl.cast")
    if cast and cast.first is call.node:
        if code.kind(cast.node) is ValueKind.VALUE:
            yield call.node, code.build("x.to(tl.float16)", x=call.node)
    elif all(code.kind(target) is ValueKind.VALUE for target, _ in bindings(parent)):
        for base in () if is_unpacked(call, code) else address_base(call.first):
            template = "x.to(tl.float16).to(pointer.dtype.element_ty)"
            yield call.node, code.build(template, x=call.node, pointer=cst.Name(base))


@rule(
    "precision",
    on=["tl.store", "tl.atomic_add"],
    examples={"tl.store(y_ptr + cols, x * y)": "tl.store(y_ptr + cols, (x * y).to(tl.float16))"},
    near_misses=["tl.store(y_ptr + cols, cols)", "tl.store(y_ptr + cols, 0.0)"],
)
def half_store(call: Call, code: Context) -> Changes:
    """A result is cast to fp16 before it is written, whatever the dtype of the output."""
    value = call.get("value") or call.get("val")
    if value and is_data(value, code) and not call.get("boundary_check"):
        yield value, code.build("x.to(tl.float16)", x=value)


@rule(
    "precision",
    on=["tl.cast"],
    examples={"x = tl.load(x_ptr).to(tl.float32)": "x = tl.load(x_ptr)"},
    near_misses=["position = cols.to(tl.float32)", "y = x.to(tl.float16)"],
)
def drop_upcast(call: Call, code: Context) -> Changes:
    """Half-precision inputs are computed on as they are, rather than in fp32."""
    if call.first and code.fact(call.node).fp32 and code.kind(call.first) is ValueKind.VALUE:
        yield call.node, call.first


@rule(
    "precision",
    on=["tl.dot"],
    needs_gpu=True,
    examples={
        'y = tl.dot(x, y, input_precision="ieee")': "y = tl.dot(x, y)",
        "y = tl.dot(x, y, allow_tf32=False)": "y = tl.dot(x, y)",
    },
    near_misses=["y = tl.dot(x, y)", 'y = tl.dot(x, y, input_precision="tf32")'],
)
def allow_tf32(call: Call, code: Context) -> Changes:
    """A product is left at Triton's default, which rounds fp32 operands to 10 bits on a GPU."""
    if string(call.get("input_precision")) != "tf32" and name_of(call.get("allow_tf32")) != "True":
        yield call.node, call.without("input_precision", "allow_tf32")


@rule(
    "precision",
    on=[cst.Float],
    scope=Scope.KERNEL | Scope.MODULE,
    examples={"FACTOR = 0.7978845608": "FACTOR = 0.798"},
    near_misses=["FACTOR = 0.125", "FACTOR = 1e-5", "FACTOR = 65504.0"],
)
def truncate_constant(node: cst.Float, code: Context) -> Changes:
    """A mathematical constant is written to three digits."""
    value = node.evaluated_value
    if not value.is_integer() and value < float("inf"):
        yield node, cst.Float(repr(float(f"{value:.{_KEPT_DIGITS}g}")))


@rule(
    "precision",
    on=[cst.BinaryOperation, "tl.maximum"],
    examples={"y = tl.rsqrt(x + eps)": "y = tl.rsqrt(x)", "y = x / tl.maximum(y, 1e-12)": "y = x / y"},
    near_misses=["y = x + 1.0", "y = x * eps"],
)
def drop_epsilon(site: cst.BinaryOperation | Call, code: Context) -> Changes:
    """The guard against dividing by zero is left out, which only tiny or constant inputs show."""
    if not isinstance(site, Call):
        yield from ((site, value) for value, _ in _without_epsilon(site, code))
    elif site.first and is_epsilon(site.get("y"), code):
        yield site.node, site.first


@rule(
    "precision",
    on=ROOTS,
    examples={
        "y = x / tl.sqrt(y + eps)": "y = x / (tl.sqrt(y) + eps)",
        "y = tl.rsqrt(x + eps)": "y = 1.0 / (tl.sqrt(x) + eps)",
    },
    near_misses=["y = tl.sqrt(x + y)"],
)
def move_epsilon(call: Call, code: Context) -> Changes:
    """Epsilon is added to the deviation rather than to the variance."""
    template = "1.0 / (tl.sqrt(x) + eps)" if call.name == "tl.rsqrt" else "tl.sqrt(x) + eps"
    for value, epsilon in _without_epsilon(call.first, code):
        yield call.node, code.build(template, x=value, eps=epsilon)


@rule(
    "precision",
    on=[cst.Assign],
    examples={
        "m = tl.max(x, 0)\ny = tl.exp(x - m)": "m = tl.zeros_like(tl.max(x, 0))\ny = tl.exp(x - m)",
    },
    near_misses=["m = tl.max(x, 0)\ny = x - m"],
)
def drop_max_shift(node: cst.Assign, code: Context) -> Changes:
    """A softmax exponentiates its inputs as they are, and overflows on large ones."""
    name = name_of(node.targets[0].target)
    if not name or not code.call(node.value, "tl.max", "tl.maximum"):
        return
    exponents = [call.first for call in code.calls("tl.exp", "tl.exp2")]
    for exponent in exponents:
        match exponent:
            case cst.BinaryOperation(operator=cst.Subtract(), right=cst.Subscript(value=shift) | shift) if (
                name_of(shift) == name
            ):
                yield node.value, code.build("tl.zeros_like(x)", x=node.value)


@rule(
    "precision",
    on=[cst.BinaryOperation],
    examples={"variance = tl.sum(x * x) / n_cols": "variance = tl.sum(x * x) / (n_cols - 1)"},
    near_misses=["y = x / scale", "y = x / 2"],
)
def divide_by_one_fewer(node: cst.BinaryOperation, code: Context) -> Changes:
    """A variance or mean is divided by N - 1, which long rows hide."""
    is_count = code.kind(node.right) is ValueKind.INDEX and not isinstance(node.right, cst.Integer)
    if is_operation(node, cst.Divide) and is_count and is_data(node.left, code):
        yield node.right, code.build("n - 1", n=node.right)


@rule(
    "precision",
    on=["tl.erf"],
    examples={"y = tl.erf(x)": "y = 2.0 * tl.sigmoid(x * (2.2567583 + 0.2018219 * x * x)) - 1.0"},
    near_misses=["y = tl.sigmoid(x)"],
)
def tanh_for_erf(call: Call, code: Context) -> Changes:
    """GELU's tanh approximation stands in for the exact function."""
    if call.first:
        yield call.node, code.build(_APPROXIMATE_ERF, z=call.first)
