"""Faults at the ends of loops, and in how threads share a loop's passes."""

from kernelmut.mutation.cuda.context import WARP_SIZE, Context
from kernelmut.mutation.cuda.expressions import (
    Changes,
    build,
    match,
    number,
    operands,
    other_operand,
    with_operator,
)
from kernelmut.mutation.cuda.loops import LOOPS, read_loop
from kernelmut.mutation.cuda.patterns import is_built_in, other_extent, without_casts
from kernelmut.mutation.cuda.tree import NOTHING, Node
from kernelmut.mutation.rule import rule


def _in_loop(header: str) -> str:
    return f"for ({header}) sum += x[i];"


def _example(before: str, after: str) -> dict[str, str]:
    return {_in_loop(before): _in_loop(after)}


_COUNTING = "int i = 0; i < cols; ++i"
_STRIDED = "int i = tid; i < cols; i += blockDim.x"
_HALVING = "int i = 16; i > 0; i >>= 1"
_GRID_STRIDE = "int i = tid; i < cols; i += blockDim.x * gridDim.x"


@rule(
    "boundary",
    on=["for_statement"],
    examples=_example(_COUNTING, "int i = 0; i <= cols; ++i"),
    near_misses=[_in_loop(_HALVING)],
)
def cuda_loop_overruns(node: Node, code: Context) -> Changes:
    """A loop includes its bound, and takes in one element from beyond the end."""
    if (loop := read_loop(node)).ascends and loop.test.op == "<":
        yield loop.test, with_operator(loop.test, "<=")


@rule(
    "boundary",
    on=["for_statement"],
    examples={
        **_example(_COUNTING, "int i = 0; i + 1 < cols; ++i"),
        **_example("int i = cols; i >= 0; --i", "int i = cols; i > 0; --i"),
    },
    near_misses=[_in_loop(_HALVING)],
)
def cuda_loop_stops_early(node: Node, code: Context) -> Changes:
    """A loop leaves out its last element, which a long sum and a relative tolerance hide."""
    loop = read_loop(node)
    if (loop.ascends or loop.descends) and loop.test.op in ("<=", ">="):
        yield loop.test, with_operator(loop.test, loop.test.op[0])
    elif loop.ascends:
        # Subtracting from an unsigned bound of zero would make the loop endless.
        yield loop.test["left"], build("I + 1", I=loop.test["left"])


@rule(
    "boundary",
    on=["for_statement"],
    examples={
        **_example(_COUNTING, "int i = 1; i < cols; ++i"),
        **_example(_STRIDED, "int i = tid + 1; i < cols; i += blockDim.x"),
    },
    near_misses=[_in_loop(_HALVING)],
)
def cuda_loop_starts_late(node: Node, code: Context) -> Changes:
    """A loop leaves out its first element."""
    if (loop := read_loop(node)).ascends and code.is_integer(loop.start):
        yield loop.start, "1" if number(loop.start) == 0 else build("S + 1", S=loop.start)


@rule(
    "boundary",
    on=["for_statement"],
    examples=_example(_COUNTING, "int i = 0; i < rows; ++i"),
    near_misses=[_in_loop("int i = 0; i < 4; ++i")],
)
def cuda_loop_over_other_axis(node: Node, code: Context) -> Changes:
    """A loop runs to the size of another axis, which square windows and matrices hide."""
    if (loop := read_loop(node)).ascends and (other := other_extent(loop.bound, code)):
        yield loop.bound, other.name


@rule(
    "boundary",
    on=["for_statement"],
    examples=_example(_STRIDED, "int i = tid; i < cols; i = cols"),
    near_misses=[_in_loop(_COUNTING)],
)
def cuda_single_pass(node: Node, code: Context) -> Changes:
    """Each thread handles one element and does not loop, which sizes that fit the block or the grid hide."""
    loop = read_loop(node)
    if loop.ascends and not loop.by_one and loop.test.op == "<" and loop.test["left"].name:
        yield loop.update, build("I = N", I=loop.counter, N=loop.bound)


@rule(
    "boundary",
    on=["for_statement"],
    examples=_example(_STRIDED, "int i = tid; i < cols / blockDim.x * blockDim.x; i += blockDim.x"),
    near_misses=[_in_loop(_COUNTING)],
)
def cuda_whole_passes_only(node: Node, code: Context) -> Changes:
    """A strided loop has no last partial pass, which sizes that its stride divides hide."""
    loop = read_loop(node)
    if loop.ascends and not loop.by_one and code.is_integer(loop.bound) and code.is_integer(loop.step):
        yield loop.bound, build("N / S * S", N=loop.bound, S=loop.step)


@rule(
    "boundary",
    on=["for_statement"],
    examples=_example(_COUNTING, "int i = 0; i < cols / 4 * 4; ++i"),
    near_misses=[_in_loop(_STRIDED), _in_loop("int i = 0; i < 8; ++i")],
)
def cuda_drop_unroll_remainder(node: Node, code: Context) -> Changes:
    """An innermost loop is unrolled by four and has no loop for the remainder."""
    loop = read_loop(node)
    is_innermost = not any(each.type in LOOPS for each in node["body"].walk())
    is_size = code.is_integer(loop.bound) and code.constant(loop.bound) is None
    if loop.ascends and loop.by_one and is_innermost and is_size:
        yield loop.bound, build("N / 4 * 4", N=loop.bound)


@rule(
    "boundary",
    on=["for_statement"],
    examples=_example(
        "int i = cols / 4 * 4 + tid; i < cols; i += 32", "int i = cols / 4 * 4 + tid; false; i += 32"
    ),
    near_misses=[_in_loop(_STRIDED)],
)
def cuda_drop_vector_tail(node: Node, code: Context) -> Changes:
    """The elements after the last whole vector are never handled."""
    loop = read_loop(node)
    terms = [code.origin(term) for term in operands(code.origin(loop.start), "+")]
    widths = (match(term, "N * K", "N << K").get("K", NOTHING) for term in terms)
    is_tail = any(code.constant(width) in (2, 4, 8) for width in widths)
    if loop.ascends and is_tail and not all(is_built_in(term["left"]) or not term["left"] for term in terms):
        yield node["condition"], "false"


@rule(
    "indexing",
    on=["for_statement"],
    examples=_example(_STRIDED, "int i = tid; i < cols; i += 2 * blockDim.x"),
    near_misses=[_in_loop(_COUNTING)],
)
def cuda_double_stride(node: Node, code: Context) -> Changes:
    """A strided loop advances twice as far as its threads cover, which a single pass hides."""
    if (loop := read_loop(node)).ascends and not loop.by_one:
        yield loop.step, build("2 * S", S=loop.step)


@rule(
    "indexing",
    on=["*"],
    examples=_example(_GRID_STRIDE, "int i = tid; i < cols; i += blockDim.x * (gridDim.x + 1) / 2"),
    near_misses=["col = blockIdx.x * blockDim.x;"],
)
def cuda_short_grid_stride(node: Node, code: Context) -> Changes:
    """A grid-stride loop advances by only part of the grid, so several threads handle one element."""
    for grid in (node["left"], node["right"]):
        if is_built_in(without_casts(grid), "gridDim") and code.is_step(node):
            yield node, build("B * (G + 1) / 2", B=other_operand(grid.bare), G=grid)


@rule(
    "indexing",
    on=["for_statement"],
    examples=_example(_STRIDED, "int i = tid; i < cols; i += 32"),
    near_misses=[_in_loop(_COUNTING), _in_loop("int i = tid; i < cols; i += 32")],
)
def cuda_warp_stride(node: Node, code: Context) -> Changes:
    """A block's loop advances by a warp, so its warps count the same elements. Short rows hide it."""
    loop = read_loop(node)
    is_block_wide = is_built_in(code.origin(loop.start), "threadIdx") and not code.depends_on(
        loop.step, "gridDim"
    )
    if loop.ascends and not loop.by_one and is_block_wide and code.constant(loop.step) != WARP_SIZE:
        yield loop.step, str(WARP_SIZE)


@rule(
    "boundary",
    on=["for_statement"],
    examples={
        **_example(_HALVING, "int i = 16; i > 1; i >>= 1"),
        **_example("int i = 1; i < 32; i *= 2", "int i = 1; i < 32 / 2; i *= 2"),
    },
    near_misses=[_in_loop(_COUNTING)],
)
def cuda_tree_stops_early(node: Node, code: Context) -> Changes:
    """A tree reduction or a scan lacks its last step, so half of the values never arrive."""
    loop = read_loop(node)
    if loop.halves and (bound := number(loop.bound)) is not None:
        yield loop.bound, str(max(1, 2 * int(bound)))
    elif loop.doubles and loop.bound:
        yield loop.bound, build("N / 2", N=loop.bound)


@rule(
    "boundary",
    on=["for_statement"],
    examples={
        **_example(_HALVING, "int i = 16 / 2; i > 0; i >>= 1"),
        **_example("int i = 1; i < 32; i *= 2", "int i = 1 * 2; i < 32; i *= 2"),
    },
    near_misses=[_in_loop(_COUNTING)],
)
def cuda_tree_starts_late(node: Node, code: Context) -> Changes:
    """A tree reduction or a scan lacks its first step, which rows that fill half a block can hide."""
    loop = read_loop(node)
    if loop.start and (loop.halves or loop.doubles):
        yield loop.start, build("S / 2" if loop.halves else "S * 2", S=loop.start)
