"""Slips in looking up a position's page in a table, or the scale of its block."""

import re

import libcst as cst

from kernelmut.mutation.python.calls import Call
from kernelmut.mutation.python.context import Context
from kernelmut.mutation.python.loads import SCALE_NAME, TABLE_NAME, last_term, origin, reads
from kernelmut.mutation.python.patterns import is_operation, is_stride, operand_pairs, sources_of
from kernelmut.mutation.python.tree import name_of
from kernelmut.mutation.rule import Changes, rule

_BLOCK_SIZE_NAME = re.compile(r"(?i)page|group|block|span|size|^gs?$")
_USUAL_SIZES = {TABLE_NAME: 16, SCALE_NAME: 128}
_PAGES = "pages = tl.load(block_table + row * row_stride + {})"
_SCALES = "groups = {}\nscales = tl.load(scales_ptr + groups * n_cols)"
_OTHER_QUOTIENT = "x = tl.load(x_ptr + cols // group_size)"


def _table_entry(call: Call, code: Context) -> tuple[cst.BaseExpression, cst.BaseExpression] | None:
    """For a load from a table of pages or slots: the address of its row, and the place in that row."""
    parts = last_term(call, code)
    if not parts or not reads(call, TABLE_NAME, code):
        return None
    row, place = parts
    if isinstance(place, cst.BinaryOperation) and is_operation(place, cst.Multiply):
        place = next((index for index, factor in operand_pairs(place) if is_stride(factor)), place)
    spans_result = code.fact(place).shape == code.fact(call.node).shape and not code.fact(row).shape
    return (row, place) if spans_result and not code.fact(place).fixed else None


@rule(
    "indexing",
    on=["tl.load"],
    examples={
        _PAGES.format("cols // page_size"): "pages = cols // page_size",
        "slot = tl.load(slot_mapping + row)": "slot = tl.cast(row, tl.int64)",
    },
    near_misses=["label = tl.load(labels_ptr + row)"],
)
def logical_for_physical(call: Call, code: Context) -> Changes:
    """A page's place in its table is used as the page, which a table that counts from zero hides."""
    if entry := _table_entry(call, code):
        # A scalar may be a loop's counter, which on the interpreter is a Python int and has no methods.
        template = "place" if code.fact(call.node).shape else "tl.cast(place, tl.int64)"
        yield call.node, code.build(template, place=entry[1])


@rule(
    "indexing",
    on=["tl.load"],
    examples={
        _PAGES.format("cols // page_size"): (
            "pages = tl.load(block_table + row * row_stride) + cols // page_size"
        )
    },
    near_misses=["x = tl.load(x_ptr + row * row_stride + cols)"],
)
def assume_adjacent_pages(call: Call, code: Context) -> Changes:
    """Pages or slots are taken to follow the first one, as they do in a cache that nothing was freed from."""
    if entry := _table_entry(call, code):
        yield call.node, code.build("tl.load(row) + place", row=entry[0], place=entry[1])


def _usual_block_size(node: cst.BinaryOperation, code: Context) -> int | None:
    """If `node` divides a position to look up its page or scale: the commonest size of such a block."""
    if not is_operation(node, cst.FloorDivide) or not _BLOCK_SIZE_NAME.search(name_of(node.right)):
        return None
    splits_grid = code.call(origin(node.left, code), "tl.program_id")
    if splits_grid or code.fact(node.left).fixed or not code.fact(node.right).fixed:
        return None
    for load in code.calls("tl.load"):
        for pattern, size in _USUAL_SIZES.items():
            if load.first and reads(load, pattern, code) and node in sources_of(load.first, code):
                return size
    return None


@rule(
    "indexing",
    on=[cst.BinaryOperation],
    examples={
        snippet.format("cols // size"): snippet.format("(tl.zeros_like(cols) + tl.min(cols)) // size")
        for snippet in (_PAGES, _SCALES)
    },
    near_misses=[_SCALES.format("row * BLOCK // size"), _OTHER_QUOTIENT],
)
def one_lookup_per_tile(node: cst.BinaryOperation, code: Context) -> Changes:
    """A whole tile takes the page or scale of its first lane, which blocks of whole tiles hide."""
    if any(code.fact(node.left).shape) and _usual_block_size(node, code):
        yield node.left, code.build("tl.zeros_like(lanes) + tl.min(lanes)", lanes=node.left)


@rule(
    "indexing",
    on=[cst.BinaryOperation],
    examples={
        _PAGES.format("cols // page_size"): _PAGES.format("cols // 16"),
        _SCALES.format("cols // group_size"): _SCALES.format("cols // 128"),
    },
    near_misses=[_SCALES.format("cols // 32"), _OTHER_QUOTIENT],
)
def hard_code_block_size(node: cst.BinaryOperation, code: Context) -> Changes:
    """A page is taken to hold 16 positions, or a scale to cover 128, whatever size was passed."""
    if size := _usual_block_size(node, code):
        yield node.right, cst.Integer(str(size))


@rule(
    "indexing",
    on=[cst.BinaryOperation],
    examples={
        snippet.format("cols // size"): snippet.format("tl.cdiv(cols, size)") for snippet in (_PAGES, _SCALES)
    },
    near_misses=[
        _SCALES.format("n_rows // size"),
        _SCALES.format("row // programs_per_group"),
        _OTHER_QUOTIENT,
    ],
)
def round_block_index_up(node: cst.BinaryOperation, code: Context) -> Changes:
    """A position's block is rounded up like a count of blocks, so the next page or scale is read."""
    if _usual_block_size(node, code):
        yield node, code.build("tl.cdiv(position, size)", position=node.left, size=node.right)
