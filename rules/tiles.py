"""Slips in which axis of a tile is meant, and in the scans and reductions along one."""

import libcst as cst

from kernelmut.mutation.python.calls import Call
from kernelmut.mutation.python.context import Context
from kernelmut.mutation.python.launches import tile_lengths, tiles_of
from kernelmut.mutation.python.patterns import (
    compares_indices,
    is_data,
    is_offset,
    is_tile_size,
    nearest_parameter,
    operand_pairs,
)
from kernelmut.mutation.python.tree import elements, name_of
from kernelmut.mutation.python.value_kinds import ValueKind
from kernelmut.mutation.rule import Changes, Scope, rule

_OTHER_SCAN = {"tl.cumsum": "tl.cumprod", "tl.cumprod": "tl.cumsum"}
_MIRRORED: dict[type, str] = {
    cst.LessThan: "a > b",
    cst.LessThanEqual: "a >= b",
    cst.GreaterThan: "a < b",
    cst.GreaterThanEqual: "a <= b",
}
_SQUARE = "tile = tl.zeros((BLOCK, BLOCK), tl.float32)\n"
_OBLONG = "tile = tl.zeros((BLOCK, 2 * BLOCK), tl.float32)\n"
_TWO_TILES = "@triton.jit\ndef tiled(p, BLOCK_M, BLOCK_N):\n    tl.load(p + tl.program_id(0) * {})"


def _are_equal(first: cst.BaseExpression, second: cst.BaseExpression, code: Context) -> bool:
    lengths = [tile_lengths(name_of(side), code) for side in (first, second)]
    return first.deep_equals(second) or (bool(lengths[0]) and set(lengths[0]) == set(lengths[1]))


def _has_square_tiles(code: Context) -> bool:
    """Whether a mix-up of two axes would compile, as far as the kernel's accumulators tell."""
    shapes = [elements(call.get("shape")) for call in code.calls("tl.zeros", "tl.full")]
    pairs = [shape for shape in shapes if len(shape) == 2]
    return bool(pairs) and all(_are_equal(rows, cols, code) for rows, cols in pairs)


@rule(
    "indexing",
    on=["tl.trans", "tl.permute", ".t", ".transpose", ".permute", cst.Attribute],
    scope=Scope.KERNEL | Scope.HOST,
    examples={"y = tl.trans(x)": "y = x", "y = x.T": "y = x", "y = x.permute(1, 0)": "y = x"},
    near_misses=["y = x.dtype", "y = x.T if transposed else x"],
)
def drop_transpose(site: Call | cst.Attribute, code: Context) -> Changes:
    """A tile or a tensor is used as it is stored, which symmetric inputs hide."""
    # One that an option turns on would be no fault wherever the option is off.
    if type(code.parents[site.node if isinstance(site, Call) else site]) is cst.IfExp:
        return
    if isinstance(site, Call):
        yield from ((site.node, operand) for operand in site.positional[:1])
    elif site.attr.value in ("T", "mT"):
        yield site, site.value


@rule(
    "indexing",
    on=[cst.Subscript],
    examples={_SQUARE + "tile += x[:, None]": _SQUARE + "tile += x[None, :]"},
    near_misses=[_OBLONG + "tile += x[:, None]", _SQUARE + "at = cols[:, None]"],
)
def broadcast_wrong_axis(node: cst.Subscript, code: Context) -> Changes:
    """A bias or a row's statistic is spread along the other axis of a square tile."""
    shape = code.fact(node).shape
    if is_data(node, code) and sorted(shape) == [False, True] and _has_square_tiles(code):
        yield node, code.build("x[None, :]" if shape[0] else "x[:, None]", x=node.value)


@rule(
    "semantic",
    on=["tl.sum", "tl.max", "tl.min"],
    examples={_OBLONG + "y = tl.sum(tile, axis=1)": _OBLONG + "y = tl.sum(tile)"},
    near_misses=["s = tl.sum(x, axis=0)", _OBLONG + "y = tl.exp(x - tl.max(tile, 1))"],
)
def drop_reduction_axis(call: Call, code: Context) -> Changes:
    """A reduction covers its whole tile, and mixes rows that should stay apart."""
    # Any shift serves a softmax, the maximum of the whole tile too.
    is_shift = call.name == "tl.max" and code.calls("tl.exp", "tl.exp2")
    is_tile = code.fact(call.first).shape == (True, True)
    if is_tile and not is_shift and set(call.arguments) == {"input", "axis"}:
        yield call.node, call.without("axis")


@rule(
    "indexing",
    on=[cst.BinaryOperation],
    examples={_TWO_TILES.format("BLOCK_M"): _TWO_TILES.format("BLOCK_N")},
    near_misses=["start = row * BLOCK"],
)
def wrong_tile_size(node: cst.BinaryOperation, code: Context) -> Changes:
    """A tile's start is worked out with the tile size of another axis."""
    for index, tile in operand_pairs(node):
        if is_tile_size(tile) and not code.fact(index).fixed and is_offset(node, code, cst.Multiply):
            others = [name for name in tiles_of(code) if not _are_equal(cst.Name(name), tile, code)]
            if other := nearest_parameter(name_of(tile), others, code):
                yield tile, other


@rule(
    "semantic",
    on=[cst.Comparison],
    examples={"seen = cols[:, None] >= cols[None, :]": "seen = cols[:, None] <= cols[None, :]"},
    near_misses=["mask = cols < n_cols", "larger = x[:, None] > y[None, :]"],
)
def mirror_triangle(node: cst.Comparison, code: Context) -> Changes:
    """A causal or triangular mask keeps the other side of the diagonal."""
    target = node.comparisons[0]
    shapes = {code.fact(side).shape for side in (node.left, target.comparator)}
    template = _MIRRORED.get(type(target.operator))
    if template and shapes == {(True, False), (False, True)} and compares_indices(node, code):
        yield node, code.build(template, a=node.left, b=target.comparator)


@rule(
    "semantic",
    on=[*_OTHER_SCAN, "tl.associative_scan"],
    examples={"y = total + tl.cumsum(x, axis=0)": "y = total + x"},
    near_misses=["s = tl.sum(x, axis=0)"],
)
def drop_scan(call: Call, code: Context) -> Changes:
    """The lanes of a tile see what earlier tiles carried, but not each other."""
    if call.first and code.kind(call.first) is not ValueKind.MASK:
        yield call.node, call.first


@rule(
    "semantic",
    on=_OTHER_SCAN,
    examples={"y = tl.cumprod(x, 0)": "y = tl.cumsum(x, 0)", "y = tl.cumsum(x, 0)": "y = tl.cumprod(x, 0)"},
    near_misses=["at = tl.cumsum(cols, 0)"],
)
def wrong_scan(call: Call, code: Context) -> Changes:
    """A running sum and a running product are confused, in a scan copied from a sibling kernel."""
    if is_data(call.first, code) and call.get("dtype") is None:
        yield call.node, code.renamed(call, _OTHER_SCAN[call.name])
