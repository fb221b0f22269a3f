"""Code that runs as written, but computes another operator than the one that was meant."""

import math

import libcst as cst

from kernelmut.mutation.python.calls import EXTREMES, Call
from kernelmut.mutation.python.context import Context
from kernelmut.mutation.python.patterns import (
    accumulation,
    compares_indices,
    depends_on_data,
    is_discarded,
    is_epsilon,
    is_operation,
    is_rescale,
    number,
    operand_pairs,
)
from kernelmut.mutation.python.tree import name_of
from kernelmut.mutation.python.value_kinds import ValueKind
from kernelmut.mutation.rule import Changes, rule

_OPPOSITES = {"tl.maximum": "tl.minimum", "tl.max": "tl.min", "tl.argmax": "tl.argmin", "max": "min"}
_OPPOSITES |= {low: high for high, low in _OPPOSITES.items()}
_OTHER_STRICTNESS: dict[type, str] = {
    cst.LessThan: "a <= b",
    cst.LessThanEqual: "a < b",
    cst.GreaterThan: "a >= b",
    cst.GreaterThanEqual: "a > b",
}


def _loop(body: str) -> str:
    return f"for i in range(n_rows):\n    {body}"


def _unwrapped(call: Call) -> Changes:
    if call.first:
        yield call.node, call.first


def _orders_values(node: cst.Comparison, code: Context) -> bool:
    orders = len(node.comparisons) == 1 and type(node.comparisons[0].operator) in _OTHER_STRICTNESS
    return orders and not code.fact(node).fixed and not compares_indices(node, code)


@rule(
    "semantic",
    on=[cst.Assign, cst.AugAssign],
    examples={
        _loop("total += x"): _loop("total = x"),
        _loop("total = total * scale + x"): _loop("total = x"),
        _loop("total = tl.dot(x, y, total)"): _loop("total = tl.dot(x, y)"),
    },
    near_misses=["total += x", _loop("total += scale"), _loop("x_ptr += BLOCK")],
)
def overwrite_accumulator(node: cst.Assign | cst.AugAssign, code: Context) -> Changes:
    """A running total is assigned rather than added to, so only the last tile counts."""
    if (running := accumulation(node, code)) and running.keeps_shape:
        yield node, cst.Assign([cst.AssignTarget(running.total)], running.addition)


@rule(
    "semantic",
    on=["tl.maximum", "tl.minimum"],
    examples={_loop("total = tl.maximum(total, x)"): _loop("total = x")},
    near_misses=["total = tl.maximum(total, x)"],
)
def forget_running_extreme(call: Call, code: Context) -> Changes:
    """A running maximum or minimum is taken over the current tile only."""
    if code.kind(call.node) is ValueKind.VALUE and len(call.positional) == 2:
        for running, current in (call.positional, call.positional[::-1]):
            if code.is_carried(name_of(running), running) and code.can_replace(current, call.node):
                yield call.node, current


@rule(
    "semantic",
    on=[cst.Assign],
    examples={_loop("y = x - total\n    total = x"): _loop("y = x - total\n    pass")},
    near_misses=[_loop("y = x"), _loop("total = total + x")],
)
def drop_state_update(node: cst.Assign, code: Context) -> Changes:
    """What a loop carries from tile to tile is never brought up to date."""
    target = node.targets[0].target
    is_state = code.kind(target) is not ValueKind.POINTER and not accumulation(node, code)
    if is_state and code.is_carried(name_of(target), node):
        yield node, cst.Pass()


@rule(
    "semantic",
    on=[cst.BinaryOperation, cst.AugAssign],
    examples={
        _loop("total = total * tl.exp(x - y) + x"): _loop("total = total + x"),
        _loop("alpha = tl.exp2(x - y)\n    total *= alpha"): _loop("alpha = tl.exp2(x - y)\n    pass"),
    },
    near_misses=["total = total * tl.exp(x - y)", _loop("total *= scale")],
)
def drop_rescale(node: cst.BinaryOperation | cst.AugAssign, code: Context) -> Changes:
    """An online softmax does not correct its running sum when the maximum rises."""
    if isinstance(node, cst.AugAssign):
        if isinstance(node.operator, cst.MultiplyAssign) and is_rescale(node.value, node.target, code):
            yield node, cst.Pass()
    elif is_operation(node, cst.Multiply):
        yield from ((node, kept) for kept, dropped in operand_pairs(node) if is_rescale(dropped, kept, code))


@rule(
    "semantic",
    on=[cst.Assign],
    examples={
        'best = float("-inf")\n' + _loop("best = max(best, x)"): "best = 0.0\n"
        + _loop("best = max(best, x)"),
        "total = tl.zeros((BLOCK,), tl.float32)\n" + _loop("total += x"): (
            "total = tl.zeros((BLOCK,), tl.float32) + 1\n" + _loop("total += x")
        ),
    },
    near_misses=['low = float("-inf")', "count = 0\n" + _loop("count += 1")],
)
def wrong_initial_value(node: cst.Assign, code: Context) -> Changes:
    """A reduction starts from a value that is not its identity, such as 0 for a maximum."""
    target = node.targets[0].target
    name = name_of(target)
    starts_reduction = not code.is_carried(name, node) and any(
        name in names for names in code.carried.values()
    )
    if not starts_reduction or code.kind(target) is not ValueKind.VALUE:
        return
    full = code.call(node.value, "tl.full")
    initial = full.get("value") if full else node.value
    if initial and (value := number(initial, code)) is not None:
        yield initial, cst.Float("1.0" if value == 0 else "0.0")
    elif code.call(node.value, "tl.zeros", "tl.zeros_like"):
        yield node.value, code.build("zeros + 1", zeros=node.value)


@rule(
    "semantic",
    on=_OPPOSITES,
    examples={"y = tl.maximum(x, 0.0)": "y = tl.minimum(x, 0.0)", "low = x.min(0)": "low = x.max(0)"},
    near_misses=["last = tl.minimum(row, n_rows)"],
)
def swap_min_max(call: Call, code: Context) -> Changes:
    """A minimum is taken for a maximum, or the reverse."""
    # Of two indices, the minimum is a bound. Over a block of them it chooses among ties.
    if call.name not in EXTREMES or code.kind(call.node) is ValueKind.VALUE:
        yield call.node, code.renamed(call, _OPPOSITES[call.name])


@rule(
    "semantic",
    on=["tl.sum", "tl.max"],
    examples={"s = tl.sum(x, axis=0)": "s = tl.max(x, axis=0)", "m = tl.max(x, 0)": "m = tl.sum(x, 0)"},
    near_misses=["m, at = tl.max(x, 0, return_indices=True)", "count = tl.sum(mask, 0)"],
)
def wrong_reduction(call: Call, code: Context) -> Changes:
    """A sum and a maximum are confused, in a reduction copied from a sibling kernel."""
    shared_arguments = len(call.positional) <= 2 and set(call.arguments) <= {"input", "axis", "keep_dims"}
    if shared_arguments and code.kind(call.node) is ValueKind.VALUE:
        yield call.node, code.renamed(call, "tl.max" if call.name == "tl.sum" else "tl.sum")


@rule(
    "semantic",
    on=["tl.where"],
    examples={"y = tl.where(x > 0, x, x * scale)": "y = tl.where(x > 0, x * scale, x)"},
    near_misses=["y = tl.where(mask, x, x)"],
)
def swap_where_arms(call: Call, code: Context) -> Changes:
    """A selection has its condition backwards."""
    condition, first, second = call.get("condition"), call.get("x"), call.get("y")
    if condition and first and second:
        yield call.node, code.build("where(c, b, a)", where=call.node.func, c=condition, a=first, b=second)


@rule(
    "semantic",
    on=["tl.where"],
    examples={"y = tl.where(x > 0, x, x * scale)": ["y = x", "y = x * scale"]},
    near_misses=["y = tl.where(mask, x, 0.0)"],
)
def drop_piecewise_case(call: Call, code: Context) -> Changes:
    """A piecewise function uses one of its formulas everywhere."""
    condition = call.get("condition")
    if condition and depends_on_data(condition, code):
        for arm in (call.get("x"), call.get("y")):
            if arm and code.can_replace(arm, call.node) and not code.is_carried(name_of(arm), arm):
                yield call.node, arm


@rule(
    "semantic",
    on=[*EXTREMES, "tl.clamp"],
    examples={
        "y = tl.maximum(x, 0.0)": "y = x",
        "y = tl.clamp(x, -1.0, 1.0)": ["y = tl.maximum(x, -1.0)", "y = tl.minimum(x, 1.0)"],
    },
    near_misses=["y = tl.maximum(x, y)", "y = tl.maximum(x, eps)", "last = tl.minimum(row, n_rows)"],
)
def drop_clamp(call: Call, code: Context) -> Changes:
    """A ReLU or one side of a clamp is left out, which inputs in [0, 1) hide."""
    if code.kind(call.node) is not ValueKind.VALUE:
        return
    if call.name == "tl.clamp":
        for template, limit in (("tl.maximum(x, a)", call.get("min")), ("tl.minimum(x, a)", call.get("max"))):
            if call.first and limit:
                yield call.node, code.build(template, x=call.first, a=limit)
        return
    for kept, limit in ((call.get("x"), call.get("y")), (call.get("y"), call.get("x"))):
        is_limit = limit and code.fact(limit).fixed and not is_epsilon(limit, code)
        if kept and is_limit and code.can_replace(kept, call.node):
            yield call.node, kept


@rule("semantic", on=["tl.abs"], examples={"y = -tl.abs(x - y)": "y = -(x - y)"}, near_misses=["y = -x"])
def drop_abs(call: Call, code: Context) -> Changes:
    """An absolute value is left out, which positive inputs hide."""
    return _unwrapped(call)


@rule(
    "semantic",
    on=["tl.sqrt", "tl.sqrt_rn", "tl.rsqrt"],
    examples={"y = x / tl.sqrt(y + eps)": "y = x / (y + eps)", "y = tl.rsqrt(x)": "y = 1.0 / x"},
    near_misses=["y = tl.exp(x)"],
)
def drop_sqrt(call: Call, code: Context) -> Changes:
    """A variance is used as the deviation, which unit-variance inputs hide."""
    if call.first:
        yield call.node, code.build("1.0 / x" if call.name == "tl.rsqrt" else "x", x=call.first)


@rule(
    "semantic",
    on=["tl.exp", "tl.exp2", "tl.log", "tl.log2", "tl.erf", "tl.tanh", "tl.sigmoid"],
    examples={"y = x - tl.log(total)": "y = x - total"},
    near_misses=["y = tl.abs(x)"],
)
def drop_nonlinearity(call: Call, code: Context) -> Changes:
    """An exponential, a logarithm or a squashing function is never applied."""
    return _unwrapped(call)


@rule(
    "semantic",
    on=["tl.store"],
    examples={"tl.store(y_ptr + cols, y, mask=mask)": "pass"},
    near_misses=["tl.atomic_add(y_ptr + cols, y)"],
)
def drop_store(call: Call, code: Context) -> Changes:
    """A result is computed and never written."""
    if is_discarded(call, code):
        yield code.parents[call.node], cst.Pass()


@rule(
    "semantic",
    on=[cst.Comparison, "tl.argmax", "tl.argmin"],
    examples={
        "better = x > y": "better = x >= y",
        "at = tl.argmax(x, 0)": "at = tl.argmax(x, 0, tie_break_left=False)",
    },
    near_misses=["mask = cols < n_cols", "same = x == y"],
)
def flip_tie(site: cst.Comparison | Call, code: Context) -> Changes:
    """Equal values go the other way, which continuous random inputs never show."""
    if isinstance(site, Call):
        if len(site.positional) <= 2:
            yield site.node, site.with_argument("tie_break_left", cst.Name("False"))
    elif _orders_values(site, code):
        target = site.comparisons[0]
        yield site, code.build(_OTHER_STRICTNESS[type(target.operator)], a=site.left, b=target.comparator)


@rule(
    "semantic",
    on=[cst.Comparison],
    examples={
        "small = x < 1.0": "small = x < 1.25",
        "positive = x > 0": "positive = x > 0.05",
        "small = x < scale": "small = x < 1.25 * scale",
    },
    near_misses=["better = x > y", "mask = cols < n_cols", 'finite = x > float("-inf")'],
)
def move_threshold(node: cst.Comparison, code: Context) -> Changes:
    """A piecewise function changes formula at slightly the wrong place."""
    threshold = node.comparisons[0].comparator
    if not _orders_values(node, code) or not code.fact(threshold).fixed:
        return
    value = number(threshold, code)
    if value is None:
        yield threshold, code.build("1.25 * threshold", threshold=threshold)
    elif math.isfinite(value):
        yield threshold, code.build(f"{1.25 * value or 0.05:.6g}")


@rule(
    "semantic",
    on=["tl.cumsum"],
    examples={"y = total + tl.cumsum(x, axis=0)": "y = total + (tl.cumsum(x, axis=0) - x)"},
    near_misses=["s = tl.sum(x, axis=0)"],
)
def exclusive_scan(call: Call, code: Context) -> Changes:
    """A prefix sum leaves out the element at its own position."""
    if call.first and code.kind(call.first) is not ValueKind.MASK:
        yield call.node, code.build("scan - x", scan=call.node, x=call.first)


@rule(
    "semantic",
    on=["tl.cumsum", "tl.cumprod", "tl.associative_scan"],
    examples={
        "y = tl.cumsum(x, axis=0)": "y = tl.cumsum(x, axis=0, reverse=True)",
        "y = tl.cumsum(x, 0, reverse=True)": "y = tl.cumsum(x, 0)",
    },
    near_misses=["s = tl.sum(x, axis=0)"],
)
def reverse_scan(call: Call, code: Context) -> Changes:
    """A scan runs from the wrong end."""
    if name_of(call.get("reverse")) == "True":
        yield call.node, call.without("reverse")
    else:
        yield call.node, call.with_argument("reverse", cst.Name("True"))


@rule(
    "semantic",
    on=[cst.If],
    examples={"if HAS_BIAS:\n    x += y": "if False:\n    x += y"},
    near_misses=["if row == 0:\n    x += y", "if HAS_BIAS:\n    bias = y\nx += bias"],
)
def ignore_option(node: cst.If, code: Context) -> Changes:
    """An optional input or flag, such as a bias, is accepted and has no effect."""
    if code.fact(node.test).fixed and (node.orelse or not code.defines_for_later(node)):
        yield node.test, cst.Name("False")
