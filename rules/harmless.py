"""The control group: rewrites that change how a result is computed, and leave it correct.

A witness against one of these is taken for a bug in the oracle, so each declines any site in doubt.
"""

import libcst as cst

from kernelmut.mutation.python.calls import LAUNCH, Call
from kernelmut.mutation.python.context import Context
from kernelmut.mutation.python.patterns import ascending_range, is_operation, number
from kernelmut.mutation.python.tree import name_of, names_in, walk
from kernelmut.mutation.python.value_kinds import ValueKind
from kernelmut.mutation.rule import HARMLESS, Changes, Scope, rule

_SMALLEST_DOT_TILE = 16
_DEFAULT_WARPS = 4
_WARP_COUNTS = (2, 4, 8)
_SIDE_EFFECTS = ("tl.store", "tl.atomic_", "tl.debug_barrier", "tl.inline_asm")


@rule(
    HARMLESS,
    on=[cst.Assign],
    scope=Scope.MODULE,
    examples={
        "BLOCK_SIZE = 64": ["BLOCK_SIZE = 32", "BLOCK_SIZE = 128"],
        "BLOCK_SIZE = 16": "BLOCK_SIZE = 32",
        "GROUP_SIZE = 8": ["GROUP_SIZE = 4", "GROUP_SIZE = 16"],
    },
    near_misses=["FACTOR = 64", "BLOCK_SIZE = 2 * 64"],
)
def resize_tile(node: cst.Assign, code: Context) -> Changes:
    """A module's `BLOCK*` or `GROUP*` constant is halved or doubled."""
    name = name_of(node.targets[0].target)
    if name.startswith(("BLOCK", "GROUP")) and isinstance(node.value, cst.Integer):
        size = node.value.evaluated_value
        if size // 2 >= (_SMALLEST_DOT_TILE if name.startswith("BLOCK") else 1):
            yield node.value, cst.Integer(str(size // 2))
        yield node.value, cst.Integer(str(size * 2))


@rule(
    HARMLESS,
    on=[LAUNCH],
    scope=Scope.HOST,
    examples={
        "kernel[(1,)](x)": ["kernel[(1,)](x, num_warps=2)", "kernel[(1,)](x, num_warps=8)"],
        "kernel[(1,)](x, num_warps=8)": ["kernel[(1,)](x, num_warps=2)", "kernel[(1,)](x, num_warps=4)"],
    },
    near_misses=["kernel[(1,)](x, **options)", "kernel[(1,)](x, num_warps=n_rows)", "imported[(1,)](x)"],
)
def change_warp_count(call: Call, code: Context) -> Changes:
    """A kernel is launched with another number of warps."""
    kernel = name_of(cst.ensure_type(call.node.func, cst.Subscript).value)
    # An autotuner refuses a launch that sets what it tunes.
    untuned = kernel in code.kernels.untuned or (kernel in code.parameters and code.kernels.all_untuned)
    given = call.get("num_warps")
    current = number(given, code) if given else _DEFAULT_WARPS
    if untuned and current and not any(arg.star == "**" for arg in call.node.args):
        for count in [count for count in _WARP_COUNTS if count != current][:2]:
            yield call.node, call.with_argument("num_warps", cst.Integer(str(count)))


@rule(
    HARMLESS,
    on=[cst.BinaryOperation],
    examples={"y = x + y + total": "y = x + (y + total)", "y = 0.5 * x * y": "y = 0.5 * (x * y)"},
    near_misses=[
        "y = x - y + total",
        "y = (x + y) + total",
        "at = row + cols + 1",
        "y = x * n_rows * n_cols",
    ],
)
def reassociate(node: cst.BinaryOperation, code: Context) -> Changes:
    """Three floats are added or multiplied in the other grouping."""
    left = node.left
    if not is_operation(node, cst.Add, cst.Multiply) or not isinstance(left, cst.BinaryOperation):
        return
    # Parentheses that precedence does not need say that the author chose the order.
    if type(left.operator) is not type(node.operator) or left.lpar:
        return
    pair = [code.fact(left.right), code.fact(node.right)]
    if all(fact.kind is ValueKind.VALUE for fact in pair) and any(fact.fp32 for fact in pair):
        template = "a + (b + c)" if is_operation(node, cst.Add) else "a * (b * c)"
        yield node, code.build(template, a=left.left, b=left.right, c=node.right)


@rule(
    HARMLESS,
    on=[cst.BinaryOperation],
    examples={"y = x / y": "y = x * (1.0 / y)", "y = x / n_cols": "y = x * (1.0 / n_cols)"},
    near_misses=["y = 1.0 / x", "y = x / tl.load(y_ptr)", "position = cols / n_cols"],
)
def multiply_by_reciprocal(node: cst.BinaryOperation, code: Context) -> Changes:
    """A division becomes a multiplication by the reciprocal."""
    dividend, divisor = code.fact(node.left), code.fact(node.right)
    # The reciprocal of a half-precision value would be rounded to half precision.
    if is_operation(node, cst.Divide) and dividend.fp32 and (divisor.fp32 or divisor.kind is ValueKind.INDEX):
        yield node, code.build("a * (1.0 / b)", a=node.left, b=node.right)


@rule(
    HARMLESS,
    on=["tl.exp"],
    examples={"y = tl.exp(x - y)": "y = tl.exp2((x - y) * 1.4426950408889634)"},
    near_misses=["y = tl.exp(tl.load(x_ptr))"],
)
def exp_through_exp2(call: Call, code: Context) -> Changes:
    """An exponential is taken in base 2, with the factor that converts it."""
    if call.first and code.fact(call.first).fp32:
        yield call.node, code.build("tl.exp2(x * 1.4426950408889634)", x=call.first)


@rule(
    HARMLESS,
    on=["tl.sum"],
    examples={"s = tl.sum(x * y, axis=0)": "s = tl.sum((x * y).to(tl.float64), axis=0).to(tl.float32)"},
    near_misses=["count = tl.sum(cols, axis=0)", "s = tl.sum(tl.load(x_ptr + cols))", "s = x.sum(0)"],
)
def widen_sum(call: Call, code: Context) -> Changes:
    """A block is summed in fp64, and the result rounded back."""
    is_function = code.names.resolve(call.node.func) == "tl.sum"
    if is_function and call.first and code.fact(call.first).fp32 and not call.get("dtype"):
        wide = call.with_argument("input", code.build("x.to(tl.float64)", x=call.first))
        yield call.node, code.build("total.to(tl.float32)", total=wide)


@rule(
    HARMLESS,
    on=[cst.For],
    examples={
        "for i in range(0, n_cols, BLOCK):\n    total += tl.load(x_ptr + i + cols)": (
            "for i in range((tl.cdiv(n_cols, BLOCK) - 1) * BLOCK, -1, -BLOCK):\n"
            "    total += tl.load(x_ptr + i + cols)"
        ),
        "for i in tl.static_range(BLOCK):\n    total += x": (
            "for i in tl.static_range(BLOCK - 1, -1, -1):\n    total += x"
        ),
    },
    near_misses=[
        "for i in range(n_rows):\n    total += x\n    tl.store(y_ptr + i + cols, x)",
        "for i in range(n_rows):\n    total += total * x",
        "for i in range(n_rows):\n    total += tl.load(x_ptr)\n    x_ptr += 1",
        "for i in range(n_rows):\n    y = x * i\n    total += y\ntotal += y",
        "for i in range(0, n_cols, n_rows):\n    total += x",
    ],
)
def reverse_summation(node: cst.For, code: Context) -> Changes:
    """A loop that only adds up its tiles visits them last to first."""
    call = code.call(node.iter, "range", "tl.range", "tl.static_range")
    loop = ascending_range(call, code) if call else None
    if loop is None or number(loop.start, code) != 0 or not _only_sums(node, code):
        return
    if loop.step is None:
        bounds = [code.build(text, n=loop.stop) for text in ("n - 1", "-1", "-1")]
        yield node.iter, loop.with_bounds(*bounds)
    elif name_of(loop.step) in code.constexprs:  # Triton counts down only by a step known at compile time.
        templates = ("(tl.cdiv(n, step) - 1) * step", "-1", "-step")
        yield (
            node.iter,
            loop.with_bounds(*(code.build(text, n=loop.stop, step=loop.step) for text in templates)),
        )


def _only_sums(loop: cst.For, code: Context) -> bool:
    """Whether the order of a loop's iterations matters to nothing but the rounding of its totals."""
    body = list(walk(loop.body))
    called = [code.read(node).name for node in body if isinstance(node, cst.Call)]
    if any(not name.startswith("tl.") or name.startswith(_SIDE_EFFECTS) for name in called):
        return False
    if any(isinstance(node, cst.If | cst.For | cst.While) for node in body):
        return False
    totals = [
        name_of(node.target)
        for node in body
        if isinstance(node, cst.AugAssign)
        and isinstance(node.operator, cst.AddAssign)
        and code.fact(node.target).fp32
    ]
    mentions = names_in(loop.body)
    carried = code.carried[loop]
    if not carried or any(name not in totals or mentions.count(name) > 1 for name in carried):
        return False
    return code.outputs_of(loop) <= carried
