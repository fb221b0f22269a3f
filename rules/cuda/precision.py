"""Narrow types, fast intrinsics, rough constants and missing numerical safeguards."""

import itertools

from kernelmut.mutation.cuda.context import Context
from kernelmut.mutation.cuda.expressions import Changes, build, match, number, same
from kernelmut.mutation.cuda.numbers import float_literal, is_epsilon, is_extreme
from kernelmut.mutation.cuda.patterns import (
    FUSED,
    both_widths,
    is_accumulation,
    is_computed,
    is_load,
    is_store,
    mentions,
    renamed,
)
from kernelmut.mutation.cuda.tree import Node
from kernelmut.mutation.cuda.variables import declared_by
from kernelmut.mutation.rule import rule

_HALF = "__half2float(__float2half(X))"
_BFLOAT16 = "__uint_as_float((__float_as_uint(X) + 0x8000u) & 0xffff0000u)"
_TF32 = "__uint_as_float(__float_as_uint(X) & 0xffffe000u)"
_FAST = {
    name + f: f"__{name}f" for name in ("exp", "log", "log2", "pow", "sin", "cos", "tan") for f in ("", "f")
}
_EXPONENTIALS = (*both_widths("exp", "exp2"), "__expf")
_ROOTS = both_widths("sqrt", "rsqrt")
_SUM = "for (int i = 0; i < cols; ++i) {};"


def _rounded_sum(node: Node, code: Context, rounding: str) -> Changes:
    total, value = node["left"], node["right"]
    if not is_accumulation(node, code):
        return
    if node.op == "+=":
        yield node, build("S = R", S=total, R=build(rounding, X=build("S + V", S=total, V=value)))
    elif (value.op == "+" or value.callee in FUSED) and mentions(value, total):
        yield value, build(rounding, X=value)


def _is_result(node: Node, code: Context) -> bool:
    return is_store(node, code) and code.is_float(node) and number(node["right"]) is None


@rule(
    "precision",
    on=["+=", "="],
    examples={_SUM.format("sum += x[i]"): _SUM.format("sum = __half2float(__float2half(sum + x[i]))")},
    near_misses=["sum += a;"],
)
def cuda_half_accumulator(node: Node, code: Context) -> Changes:
    """A running sum is kept in fp16, so it stalls once it is large. Short sums hide it."""
    yield from _rounded_sum(node, code, _HALF)


@rule(
    "precision",
    on=["+=", "="],
    examples={_SUM.format("sum += a"): _SUM.format(f"sum = {_BFLOAT16.replace('X', 'sum + a')}")},
    near_misses=["sum += a;"],
)
def cuda_bfloat16_accumulator(node: Node, code: Context) -> Changes:
    """A running sum is kept in bf16, which has the range of fp32 and only eight bits."""
    yield from _rounded_sum(node, code, _BFLOAT16)


@rule(
    "precision",
    on=["="],
    examples={"y[col] = a;": "y[col] = __half2float(__float2half(a));"},
    near_misses=["a = b;", "y[col] = 0.0f;"],
)
def cuda_half_store(node: Node, code: Context) -> Changes:
    """An fp32 result passes through fp16 on its way out, which a loose tolerance hides."""
    if _is_result(node, code):
        yield node["right"], build(_HALF, X=node["right"])


@rule(
    "precision",
    on=["="],
    examples={"y[col] = a;": f"y[col] = {_BFLOAT16.replace('X', 'a')};"},
    near_misses=["a = b;"],
)
def cuda_bfloat16_store(node: Node, code: Context) -> Changes:
    """An fp32 result is rounded to bf16, an error of up to four parts in a thousand."""
    if _is_result(node, code):
        yield node["right"], build(_BFLOAT16, X=node["right"])


@rule(
    "precision",
    on=["subscript_expression"],
    examples={"a = x[col];": "a = __half2float(__float2half(x[col]));"},
    near_misses=["y[col] = a;", "a = buffer[tid];"],
)
def cuda_half_load(node: Node, code: Context) -> Changes:
    """An fp32 input is converted to fp16, so it loses bits, and large values overflow."""
    if is_load(node, code) and code.is_global(node) and is_computed(node, code):
        yield node, build(_HALF, X=node)


@rule(
    "precision",
    on=["="],
    examples={"buffer[tid] = a;": "buffer[tid] = __half2float(__float2half(a));"},
    near_misses=["buffer[tid] = 0.0f;", "y[tid] = a;"],
)
def cuda_half_shared(node: Node, code: Context) -> Changes:
    """A tile or a partial result is kept as fp16, to save shared memory."""
    value = node["right"]
    if (
        code.is_shared(node["left"])
        and code.is_float(node)
        and number(value) is None
        and not is_extreme(value)
    ):
        yield value, build(_HALF, X=value)


@rule(
    "precision",
    on=["+="],
    examples={_SUM.format("sum += a * b"): _SUM.format(f"sum += {_TF32.replace('X', 'a')} * b")},
    near_misses=[_SUM.format("sum += a")],
)
def cuda_tf32_product(node: Node, code: Context) -> Changes:
    """A factor of a dot product is cut to the ten bits of TF32, as tensor cores do."""
    if is_accumulation(node, code) and (found := match(node["right"], "A * B")) and code.is_float(found["A"]):
        yield found["A"], build(_TF32, X=found["A"])


@rule(
    "precision",
    on=[*_EXPONENTIALS, *_ROOTS, *both_widths("log", "tanh", "erf")],
    examples={"a = expf(b);": "a = __half2float(__float2half(expf(b)));"},
    near_misses=["a = fabsf(b);"],
)
def cuda_half_function(node: Node, code: Context) -> Changes:
    """A math function is taken from the fp16 library, so its result is coarse and may overflow."""
    if is_computed(node, code):
        yield node, build(_HALF, X=node)


@rule(
    "precision",
    on=_FAST,
    examples={"a = logf(b);": "a = __logf(b);", "a = powf(b, 3);": "a = __powf(b, 3);"},
    near_misses=["a = __expf(b);"],
)
def cuda_fast_intrinsic(node: Node, code: Context) -> Changes:
    """A fast intrinsic replaces a math function, although it is accurate on a narrow range only."""
    yield renamed(node, _FAST[node.callee])


@rule(
    "precision",
    on=["/"],
    examples={"a = a / b;": "a = a * __half2float(__float2half(1.0f / b));"},
    near_misses=["a = 1.0f / b;", "col = tid / cols;"],
)
def cuda_coarse_reciprocal(node: Node, code: Context) -> Changes:
    """A division uses an fp16 reciprocal, which underflows for a large divisor."""
    if is_computed(node, code) and number(node["left"]) != 1 and number(node["right"]) not in (2, 4, 8):
        yield node, build("A * R", A=node["left"], R=build(_HALF, X=build("1.0f / B", B=node["right"])))


@rule(
    "precision",
    on=both_widths("tanh"),
    examples={"a = tanhf(b);": "a = (expf(2.0f * b) - 1.0f) / (expf(2.0f * b) + 1.0f);"},
    near_misses=["a = expf(b);"],
)
def cuda_tanh_by_exponentials(node: Node, code: Context) -> Changes:
    """The hyperbolic tangent is written as a quotient of exponentials, which is NaN for large arguments."""
    if len(node.arguments) == 1:
        yield node, build("(expf(2.0f * X) - 1.0f) / (expf(2.0f * X) + 1.0f)", X=node.arguments[0])


@rule(
    "precision",
    on=["/"],
    examples={"a = 1.0f / (1.0f + expf(-b));": "a = 1.0f * expf(b) / (1.0f + expf(b));"},
    near_misses=["a = 1.0f / (1.0f + b);"],
)
def cuda_overflowing_sigmoid(node: Node, code: Context) -> Changes:
    """The sigmoid is written with a positive exponent, which is NaN for large arguments."""
    if found := match(node, *(f"A / (1 + {name}(-X))" for name in ("exp", "expf", "__expf"))):
        yield node, build("A * expf(X) / (1.0f + expf(X))", **found)


@rule(
    "precision",
    on=both_widths("log1p", "expm1"),
    examples={"a = log1pf(b);": "a = logf(1.0f + b);", "a = expm1f(b);": "a = expf(b) - 1.0f;"},
    near_misses=["a = logf(b);"],
)
def cuda_cancel_near_zero(node: Node, code: Context) -> Changes:
    """`log1p` or `expm1` is spelt out, so a small argument is rounded away."""
    if len(node.arguments) == 1:
        yield node, build("logf(1.0f + X)" if "log" in node.callee else "expf(X) - 1.0f", X=node.arguments[0])


@rule(
    "precision",
    on=["number_literal"],
    examples={"a = 0.7978845608f * b;": "a = 0.798f * b;"},
    near_misses=["a = 0.5f * b;"],
)
def cuda_rough_constant(node: Node, code: Context) -> Changes:
    """A mathematical constant is given to three digits."""
    if (value := number(node)) and code.is_float(node) and not is_extreme(node):
        rough = float_literal(value, like=node, digits=3)
        if float(rough.removesuffix("f")) != value:
            yield node, rough


@rule(
    "precision",
    on=["+"],
    examples={"a = rsqrtf(b + eps);": "a = rsqrtf(b);", "a = a / (b + 1e-6f);": "a = a / (b);"},
    near_misses=["a = b + 1.0f;"],
)
def cuda_drop_epsilon(node: Node, code: Context) -> Changes:
    """Nothing keeps a divisor from zero, which data with a large spread hide."""
    if is_computed(node, code) and is_epsilon(node["right"]):
        yield node, node["left"]


@rule(
    "precision",
    on=_ROOTS,
    examples={
        "a = sqrtf(b + eps);": "a = sqrtf(b) + eps;",
        "a = rsqrtf(b + eps);": "a = 1.0f / (sqrtf(b) + eps);",
    },
    near_misses=["a = sqrtf(a + b);"],
)
def cuda_epsilon_outside_root(node: Node, code: Context) -> Changes:
    """The epsilon is added to the standard deviation and not to the variance."""
    if node.arguments and (found := match(node.arguments[0], "V + E")) and is_epsilon(found["E"]):
        yield node, build("1.0f / (sqrtf(V) + E)" if node.callee[0] == "r" else "sqrtf(V) + E", **found)


@rule(
    "precision",
    on=["compound_statement"],
    examples={
        "__device__ float f(float a, float top) { return expf(a - top) / expf(top - top); }": (
            "__device__ float f(float a, float top) { return expf(a) / expf(top); }"
        )
    },
    near_misses=["a = expf(b);"],
)
def cuda_unshifted_exponentials(node: Node, code: Context) -> Changes:
    """A softmax does not subtract its maximum, so large scores overflow. Small ones give the same result."""
    calls = (
        [each for each in code.nodes if each.callee in _EXPONENTIALS] if node is code.function.body else []
    )
    shifted = [each.arguments[0] for each in calls if each.arguments and each.arguments[0].op == "-"]
    has_one_shift = all(same(each["right"], shifted[0]["right"]) for each in shifted)
    if (
        shifted
        and has_one_shift
        and not any(outer.holds(inner) for outer, inner in itertools.pairwise(shifted))
    ):
        gaps = [node.source[a.end : b.start] for a, b in itertools.pairwise(shifted)]
        text = "".join(each["left"].text + gap for each, gap in zip(shifted, [*gaps, ""], strict=True))
        yield node.part(shifted[0].start, shifted[-1].end), text


@rule(
    "precision",
    on=["declaration"],
    examples={"double total = 0;": "float total = 0;"},
    near_misses=["float total = 0;", "__shared__ double parts[32];"],
)
def cuda_float_for_double(node: Node, code: Context) -> Changes:
    """A value that needs fp64, such as a long sum of squares, is kept in fp32."""
    if node["type"].text == "double" and not any(each.depth for each in declared_by(node)):
        yield node["type"], "float"


@rule(
    "precision",
    on=["init_declarator"],
    examples={
        "int i = blockIdx.x * blockDim.x + threadIdx.x;": (
            "int i = (long long)(float)(blockIdx.x * blockDim.x + threadIdx.x);"
        )
    },
    near_misses=["int i = threadIdx.x;"],
)
def cuda_index_through_float(node: Node, code: Context) -> Changes:
    """A thread's index passes through fp32, so it is rounded beyond 16 million elements."""
    value = node["value"]
    if (
        value.op == "+"
        and code.is_integer(value)
        and all(name in value.text for name in ("blockIdx.x", "threadIdx.x"))
    ):
        yield value, build("(long long)(float)(I)", I=value)
