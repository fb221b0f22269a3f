"""Faults in how programs divide one result among themselves: locks, counters and splits."""

import libcst as cst

from kernelmut.mutation.python.calls import ATOMICS, Call
from kernelmut.mutation.python.context import Context
from kernelmut.mutation.python.patterns import comes_from, definition, is_awaited, is_discarded, number
from kernelmut.mutation.python.tree import walk
from kernelmut.mutation.rule import Changes, rule

_SPIN = "while tl.atomic_cas(y_ptr, 0, 1) == 1:\n    pass"
_TICKET = "ticket = tl.atomic_add(y_ptr, 1)\n"
_COUNT = _SPIN + "\ncount = tl.load(y_ptr)\n"


def _sides(
    node: cst.If, operator: type[cst.BaseCompOp] = cst.Equal
) -> tuple[cst.BaseExpression, cst.BaseExpression] | None:
    """The two sides of a branch on `a == b`, or on another comparison."""
    match node.test:
        case cst.Comparison(left=left, comparisons=[target]) if isinstance(target.operator, operator):
            return left, target.comparator
    return None


@rule(
    "synchronization",
    on=[cst.While],
    needs_gpu=True,
    race=True,
    examples={_SPIN: "while tl.atomic_cas(y_ptr, 0, 0) == 1:\n    pass"},
    near_misses=["while row < n_rows:\n    row += 1"],
)
def leave_lock_open(node: cst.While, code: Context) -> Changes:
    """A lock is tested but never taken, so programs enter its critical section together."""
    for attempt in (code.call(inner, "tl.atomic_cas") for inner in walk(node.test)):
        if attempt and (free := attempt.get("cmp")) and (held := attempt.get("val")):
            yield held, free


@rule(
    "synchronization",
    on=ATOMICS,
    examples={"tl.atomic_add(y_ptr + cols, y)": "pass"},
    near_misses=[_TICKET.strip(), _SPIN + "\ntl.atomic_xchg(y_ptr, 0)"],
)
def drop_atomic(call: Call, code: Context) -> Changes:
    """A program keeps its share of a result, or the news that it has written one, to itself."""
    if is_discarded(call, code) and not is_awaited(call, code):
        yield code.parents[call.node], cst.Pass()


@rule(
    "synchronization",
    on=[cst.If],
    race=True,
    examples={
        _COUNT + "if count == 0:\n    y = x": _COUNT + "if True:\n    y = x",
        _COUNT + "if count != 0:\n    y += x": _COUNT + "if False:\n    y += x",
    },
    near_misses=["if row == 0:\n    y = x"],
)
def assume_first_arrival(node: cst.If, code: Context) -> Changes:
    """Every program takes itself for the first at a shared buffer, and starts it afresh."""
    for operator, verdict in ((cst.Equal, "True"), (cst.NotEqual, "False"), (cst.GreaterThan, "False")):
        sides = _sides(node, operator)
        count = sides and code.call(definition(sides[0], code), "tl.load", *ATOMICS)
        if sides and count and number(sides[1], code) == 0 and code.calls("tl.atomic_cas"):
            yield node.test, cst.Name(verdict)


@rule(
    "synchronization",
    on=[cst.If],
    race=True,
    examples={_TICKET + "if ticket == n_rows - 1:\n    y = x": _TICKET + "if ticket == 0:\n    y = x"},
    near_misses=["if row == n_rows - 1:\n    y = x"],
)
def finish_on_first_arrival(node: cst.If, code: Context) -> Changes:
    """The first program to finish merges the partial results, rather than the last."""
    sides = _sides(node)
    if sides and number(sides[1], code) is None and comes_from(sides[0], code, "tl.atomic_add"):
        yield sides[1], cst.Integer("0")


@rule(
    "synchronization",
    on=[cst.If],
    examples={
        "if row == 0:\n    x += y\ntl.atomic_add(y_ptr, x)": "if True:\n    x += y\ntl.atomic_add(y_ptr, x)",
    },
    near_misses=["if row == 0:\n    tl.store(y_ptr, 0.0)"],
)
def drop_leader_guard(node: cst.If, code: Context) -> Changes:
    """Each split adds a term, such as a bias, that only one of them should."""
    sides = _sides(node)
    if sides and code.call(definition(sides[0], code), "tl.program_id") and code.calls("tl.atomic_add"):
        yield node.test, cst.Name("True")
