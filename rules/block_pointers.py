"""Faults in block pointers, which Triton had until they gave way to tensor descriptors."""

import libcst as cst

from kernelmut.mutation.python.calls import Call
from kernelmut.mutation.python.context import Context
from kernelmut.mutation.python.expressions import exchanged, tuple_of
from kernelmut.mutation.python.patterns import number, string
from kernelmut.mutation.python.tree import elements
from kernelmut.mutation.rule import Changes, rule


def _block(shape: str = "n_rows, n_cols", offsets: str = "row, 0") -> str:
    return f"p = tl.make_block_ptr(x_ptr, ({shape}), (n_cols, 1), ({offsets}), (16, 16), (1, 0))"


def _transposed(pair: cst.BaseExpression | None) -> Changes:
    if isinstance(pair, cst.Tuple) and len(pair.elements) > 1:
        yield pair, exchanged(pair, *elements(pair)[-2:])


@rule(
    "boundary",
    on=["tl.load", "tl.store"],
    examples={
        "x = tl.load(x_ptr, boundary_check=(0, 1))": [
            "x = tl.load(x_ptr, boundary_check=(0,))",
            "x = tl.load(x_ptr, boundary_check=(1,))",
        ]
    },
    near_misses=["x = tl.load(x_ptr, boundary_check=(0,))"],
)
def drop_checked_axis(call: Call, code: Context) -> Changes:
    """A block is checked against the tensor's end along some of its axes only."""
    checked = call.get("boundary_check")
    if checked and len(axes := elements(checked)) > 1:
        for dropped in axes:
            yield checked, tuple_of([axis for axis in axes if axis is not dropped])


@rule(
    "boundary",
    on=["tl.load"],
    examples={
        'x = tl.load(x_ptr, boundary_check=(0,), padding_option="zero")': (
            'x = tl.load(x_ptr, boundary_check=(0,), padding_option="nan")'
        )
    },
    near_misses=["x = tl.load(x_ptr, boundary_check=(0,))"],
)
def pad_block_with_nan(call: Call, code: Context) -> Changes:
    """The lanes of a block past the tensor's end are not zero, and reach a sum."""
    # With the option left out they are undefined, which in practice is zero, and no fault would show.
    if (option := call.get("padding_option")) and string(option) == "zero":
        yield option, cst.SimpleString('"nan"')


@rule(
    "indexing",
    on=["tl.advance"],
    examples={"x_ptr = tl.advance(x_ptr, (0, BLOCK))": "x_ptr = tl.advance(x_ptr, (BLOCK, 0))"},
    near_misses=["x_ptr = tl.advance(x_ptr, (BLOCK,))"],
)
def advance_wrong_axis(call: Call, code: Context) -> Changes:
    """A block moves along the axis that its partner in the product moves along."""
    return _transposed(call.get("offsets"))


@rule(
    "boundary",
    on=["tl.make_block_ptr"],
    examples={_block(): _block(shape="n_cols, n_rows")},
    near_misses=[_block(shape="n_rows, n_rows")],
)
def swap_block_bounds(call: Call, code: Context) -> Changes:
    """A block is checked against the shape of the tensor's transpose, which square shapes hide."""
    return _transposed(call.get("shape"))


@rule(
    "indexing",
    on=["tl.make_block_ptr"],
    examples={_block(): _block(offsets="0, 0")},
    near_misses=[_block(offsets="0, 0")],
)
def drop_block_offset(call: Call, code: Context) -> Changes:
    """Every program's block starts at the tensor's edge."""
    for offset in elements(call.get("offsets")):
        if number(offset, code) is None:
            yield offset, cst.Integer("0")
