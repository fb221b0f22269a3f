"""Slips in finding a program's share of a batch: its packed sequence, its key head, and its padding."""

import re

import libcst as cst

from kernelmut.mutation.python.calls import Call
from kernelmut.mutation.python.context import Context
from kernelmut.mutation.python.loads import last_term, load_of, origin
from kernelmut.mutation.python.patterns import is_operation, number
from kernelmut.mutation.python.tree import name_of, names_in
from kernelmut.mutation.rule import Changes, rule

_HEAD_NAME = re.compile(r"(?i)head|(^|_)hq?($|_)")
_GROUP_NAME = re.compile(r"(?i)group|per_?kv|ratio|n_rep|^n?g$")
_KEY_HEADS_NAME = re.compile(r"(?i)^((n|num)_?)?(kv?_?heads|h(eads)?_?kv?)$")
_SENTINEL_NAME = re.compile(r"(?i)pad_?(slot|id)|null|sentinel|invalid")
_BOUNDS = "start = {}\nend = tl.load(cu_seqlens + row + 1)"
_START = "tl.load(cu_seqlens + row)"
_SLOT = "slot = tl.load(slots_ptr + row)\nif {}:\n    tl.store(y_ptr + slot, 0.0)"


def _are_bounds(start: Call | None, end: Call | None, code: Context) -> bool:
    """Whether two loads read adjacent offsets, and so the start and the end of one segment."""
    if not (start and start.first and end and (parts := last_term(end, code))):
        return False
    is_next = number(parts[1], code) == 1 and parts[0].deep_equals(start.first)
    return is_next and not code.fact(start.node).shape and not code.fact(start.first).fixed


@rule(
    "indexing",
    on=["tl.load"],
    examples={_BOUNDS.format(_START): _BOUNDS.format("row * tl.load(cu_seqlens + 1)")},
    near_misses=[
        "length = tl.load(lengths + row)",
        "first, second = tl.load(pairs + row * 2), tl.load(pairs + row * 2 + 1)",
    ],
)
def assume_equal_lengths(call: Call, code: Context) -> Changes:
    """A packed sequence is located as if all were as long as the first, which an even batch hides."""
    parts = last_term(call, code)
    # After a product, such as `2 * i`, the next entry is a field of the same record.
    if not parts or is_operation(parts[1], cst.Multiply):
        return
    if any(_are_bounds(call, other, code) for other in code.calls("tl.load")):
        yield call.node, code.build("i * tl.load(offsets + 1)", offsets=parts[0], i=parts[1])


@rule(
    "boundary",
    on=[cst.BinaryOperation],
    examples={
        _BOUNDS.format(_START) + "\nlength = end - start": (
            _BOUNDS.format(_START) + "\nlength = tl.maximum(end - start, 1)"
        )
    },
    near_misses=["length = n_cols - row", "y = x - y"],
)
def assume_nonempty_segment(node: cst.BinaryOperation, code: Context) -> Changes:
    """An empty sequence is processed as if it had one element."""
    if is_operation(node, cst.Subtract) and _are_bounds(
        load_of(node.right, code), load_of(node.left, code), code
    ):
        yield node, code.build("tl.maximum(length, 1)", length=node)


@rule(
    "indexing",
    on=[cst.BinaryOperation],
    examples={
        "kv_head = head // (n_heads // n_kv_heads)": "kv_head = head % n_kv_heads",
        "head = tl.program_id(1)\nkv_head = head // group": (
            "head = tl.program_id(1)\nkv_head = head % (tl.num_programs(1) // group)"
        ),
        "i_hq = row % HQ\ni_h = i_hq // G": "i_hq = row % HQ\ni_h = i_hq % (HQ // G)",
    },
    near_misses=["batch = row // n_heads", "first = row // GROUP"],
)
def interleave_key_heads(node: cst.BinaryOperation, code: Context) -> Changes:
    """Query heads take the key heads in turn, and not in groups, which one key head or no sharing hides."""
    if not is_operation(node, cst.FloorDivide) or not _HEAD_NAME.search(name_of(node.left)):
        return
    if name_of(node.left) not in code.parameters and (count := _key_head_count(node, code)):
        yield node, code.build("head % count", head=node.left, count=count)


def _key_head_count(node: cst.BinaryOperation, code: Context) -> cst.BaseExpression | None:
    """How many key heads there are, if `node` divides a query head by the size of its group."""
    head, group = origin(node.left, code), origin(node.right, code)
    if isinstance(group, cst.BinaryOperation) and is_operation(group, cst.FloorDivide):
        return group.right if all(map(_HEAD_NAME.search, names_in(group.left))) else None
    if not _GROUP_NAME.search(name_of(node.right)):
        return None
    if count := next(filter(_KEY_HEADS_NAME.search, code.parameters), None):
        return cst.Name(count)
    if isinstance(head, cst.BinaryOperation) and is_operation(head, cst.Modulo):
        return code.build("heads // group", heads=head.right, group=node.right)
    if (program := code.call(head, "tl.program_id")) and program.first:
        return code.build("tl.num_programs(axis) // group", axis=program.first, group=node.right)
    return None


@rule(
    "boundary",
    on=[cst.If],
    examples={_SLOT.format(test): _SLOT.format("True") for test in ("slot >= 0", "slot != PAD_SLOT_ID")},
    near_misses=[_SLOT.format("row >= 0"), _SLOT.format("slot < n_rows")],
)
def drop_sentinel_test(node: cst.If, code: Context) -> Changes:
    """An entry that marks padding, such as a slot of -1, is used as an index."""
    test = node.test
    if not isinstance(test, cst.Comparison) or len(test.comparisons) > 1 or not load_of(test.left, code):
        return
    operator, limit = type(test.comparisons[0].operator), test.comparisons[0].comparator
    is_sentinel = (number(limit, code) or 0) < 0 or _SENTINEL_NAME.search(name_of(limit))
    is_not_negative = operator is cst.GreaterThanEqual and number(limit, code) == 0
    if is_not_negative or (is_sentinel and operator in (cst.NotEqual, cst.GreaterThan)):
        yield test, cst.Name("True")
