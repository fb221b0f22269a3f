"""Boundary faults in how many tiles a loop or a grid covers."""

import libcst as cst

from kernelmut.mutation.python.calls import RANGES, Call
from kernelmut.mutation.python.context import Context
from kernelmut.mutation.python.patterns import Range, ascending_range, is_operation, number
from kernelmut.mutation.rule import Changes, Scope, rule

_BODY = "\n    total += x"


def _loop(header: str) -> str:
    return f"for i in {header}:{_BODY}"


def _step(loop: Range) -> cst.BaseExpression:
    return loop.step or cst.Integer("1")


@rule(
    "boundary",
    on=RANGES,
    examples={
        _loop("range(0, n_cols, BLOCK)"): _loop("range(BLOCK, n_cols, BLOCK)"),
        _loop("tl.range(n_rows, num_stages=2)"): _loop("tl.range(1, n_rows, num_stages=2)"),
        _loop("range(row, n_rows)"): _loop("range(row + 1, n_rows)"),
    },
    near_misses=[_loop("range(n_rows, 0, -1)")],
)
def skip_first_iteration(call: Call, code: Context) -> Changes:
    """A loop starts one step late, as if its first tile had been peeled off."""
    if loop := ascending_range(call, code):
        template = "step" if number(loop.start, code) == 0 else "start + step"
        start = code.build(template, start=loop.start, step=_step(loop))
        if len(call.positional) > 1:
            yield loop.start, start
        else:
            yield call.node, loop.with_bounds(start, loop.stop, *filter(None, [loop.step]))


@rule(
    "boundary",
    on=RANGES,
    examples={
        _loop("range(0, n_cols, BLOCK)"): _loop("range(0, n_cols - BLOCK, BLOCK)"),
        _loop("tl.static_range(3)"): _loop("tl.static_range(3 - 1)"),
    },
    near_misses=[_loop("range(n_rows, 0, -1)")],
)
def skip_last_iteration(call: Call, code: Context) -> Changes:
    """A loop stops one step early."""
    if loop := ascending_range(call, code):
        yield loop.stop, code.build("stop - step", stop=loop.stop, step=_step(loop))


@rule(
    "boundary",
    on=RANGES,
    examples={_loop("range(0, n_cols, BLOCK)"): _loop("range(0, n_cols - BLOCK + 1, BLOCK)")},
    near_misses=[_loop("range(n_rows)")],
)
def skip_partial_tile(call: Call, code: Context) -> Changes:
    """A loop visits whole tiles only, and nothing handles the remainder."""
    loop = ascending_range(call, code)
    if loop and loop.step and number(loop.step, code) != 1:
        yield loop.stop, code.build("stop - step + 1", stop=loop.stop, step=loop.step)


@rule(
    "boundary",
    on=RANGES,
    examples={_loop("range(n_rows)"): _loop("range(n_rows + 1)")},
    near_misses=[_loop("range(0, n_cols, BLOCK)")],
)
def extra_iteration(call: Call, code: Context) -> Changes:
    """A loop takes its exclusive end for an inclusive one."""
    # A tiled loop masks its lanes, so an extra tile would change nothing.
    if (loop := ascending_range(call, code)) and loop.step is None:
        yield loop.stop, code.build("stop + 1", stop=loop.stop)


@rule(
    "boundary",
    on=RANGES,
    examples={_loop("range(0, n_cols, BLOCK)"): _loop("range(0, n_cols, 2 * BLOCK)")},
    near_misses=[_loop("range(n_rows)")],
)
def double_step(call: Call, code: Context) -> Changes:
    """A loop keeps the step of a version that was unrolled twice, and skips every other tile."""
    if (loop := ascending_range(call, code)) and loop.step:
        yield loop.step, code.build("2 * step", step=loop.step)


@rule(
    "boundary",
    on=["tl.cdiv", "triton.cdiv", cst.BinaryOperation],
    scope=Scope.KERNEL | Scope.HOST,
    examples={
        "tiles = tl.cdiv(n_cols, BLOCK)": "tiles = n_cols // BLOCK",
        "tiles = 2 * triton.cdiv(n_cols + 1, BLOCK)": "tiles = 2 * ((n_cols + 1) // BLOCK)",
        "tiles = (n_cols + BLOCK - 1) // BLOCK": "tiles = n_cols // BLOCK",
    },
    near_misses=["tiles = (n_cols + n_rows - 1) // BLOCK"],
)
def floor_for_ceiling(site: Call | cst.BinaryOperation, code: Context) -> Changes:
    """Tiles are counted rounding down, so the last, partial one is never processed."""
    if isinstance(site, Call):
        size, tile = site.first, site.get("div") or site.get("y")
        if size and tile:
            yield site.node, code.build("size // tile", size=size, tile=tile)
        return
    match site.left:
        case cst.BinaryOperation(
            left=cst.BinaryOperation(left=size, operator=cst.Add(), right=tile),
            operator=cst.Subtract(),
            right=cst.Integer(value="1"),
        ) if is_operation(site, cst.FloorDivide) and tile.deep_equals(site.right):
            yield site.left, size
