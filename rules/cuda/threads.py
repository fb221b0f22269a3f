"""Slips with the indices of threads, warps and blocks, and with the layout of shared memory."""

from kernelmut.mutation.cuda.context import Context, assigned_name
from kernelmut.mutation.cuda.expressions import Changes, build, match, other_operand, swapped
from kernelmut.mutation.cuda.patterns import is_built_in, other_extent, without_casts
from kernelmut.mutation.cuda.tree import Node
from kernelmut.mutation.rule import rule

_NARROWER = {"%": {32: "16"}, "/": {32: "16"}, "&": {31: "15"}, ">>": {5: "4"}}


def _block_offset(node: Node) -> tuple[Node, Node] | None:
    """The two factors, if a node is `blockIdx.x * size` in either order."""
    for block, size in ((node["left"], node["right"]), (node["right"], node["left"])):
        if node.op == "*" and is_built_in(without_casts(block), "blockIdx"):
            return without_casts(block), without_casts(size)
    return None


@rule(
    "indexing",
    on=["field_expression"],
    examples={"col = threadIdx.y;": "col = threadIdx.x;", "row = blockIdx.z;": "row = blockIdx.y;"},
    near_misses=["col = threadIdx.x;"],
)
def cuda_wrong_axis(node: Node, code: Context) -> Changes:
    """A line is copied for the next axis of a block or a grid, and one `.x` is left as it was."""
    if is_built_in(node) and (axis := node["field"].text) in ("y", "z"):
        yield node["field"], "x" if axis == "y" else "y"


@rule(
    "indexing",
    on=["field_expression"],
    examples={"row = blockIdx.x;": "row = threadIdx.x;"},
    near_misses=["row = blockIdx.x * blockDim.x;"],
)
def cuda_thread_for_block(node: Node, code: Context) -> Changes:
    """The thread's index is used where the block's was meant."""
    if is_built_in(node, "blockIdx") and assigned_name(node) and not code.is_step(node):
        yield node["argument"], "threadIdx"


@rule(
    "indexing",
    on=["+"],
    examples={"col = blockIdx.x * blockDim.x + threadIdx.x;": "col = threadIdx.x;"},
    near_misses=["col = row * cols + threadIdx.x;"],
)
def cuda_drop_block_offset(node: Node, code: Context) -> Changes:
    """Every block works on the first tile, which an input that fits one block hides."""
    for side in (node["left"], node["right"]):
        if _block_offset(side.bare) and code.is_integer(node) and not code.is_step(node):
            yield node, other_operand(side.bare)


@rule(
    "indexing",
    on=["+"],
    examples={"col = blockIdx.x * blockDim.x + threadIdx.x;": "col = blockIdx.x * blockDim.x;"},
    near_misses=["col = row * cols + col;"],
)
def cuda_drop_thread_offset(node: Node, code: Context) -> Changes:
    """All threads of a block work on one element."""
    for side in (node["left"], node["right"]):
        if is_built_in(side, "threadIdx") and not code.is_step(node):
            yield node, other_operand(side.bare)


@rule(
    "indexing",
    on=["*"],
    examples={"col = blockIdx.x * blockDim.x;": "col = blockIdx.x * gridDim.x;"},
    near_misses=["col = gridDim.x * blockDim.x;"],
)
def cuda_grid_size_for_block_size(node: Node, code: Context) -> Changes:
    """A block's offset is scaled by the number of blocks, which a grid of one block hides."""
    if (factors := _block_offset(node)) and is_built_in(factors[1], "blockDim"):
        yield factors[1]["argument"], "gridDim"


@rule(
    "indexing",
    on=["*"],
    examples={"col = blockIdx.x * blockDim.x;": "col = blockIdx.x * (blockDim.x + 1);"},
    near_misses=["col = row * cols;"],
)
def cuda_gap_between_blocks(node: Node, code: Context) -> Changes:
    """Blocks are placed one element too far apart, so the element between two of them is missed."""
    if (factors := _block_offset(node)) and code.is_integer(node) and not other_extent(factors[1], code):
        yield factors[1], build("N + 1", N=factors[1])


@rule(
    "indexing",
    on=_NARROWER,
    examples={"col = tid % 32;": "col = tid % 16;", "col = threadIdx.x >> 5;": "col = threadIdx.x >> 4;"},
    near_misses=["col = cols % 32;", "col = tid % 8;"],
)
def cuda_wrong_warp_size(node: Node, code: Context) -> Changes:
    """A lane or a warp is numbered as if warps had 16 threads."""
    narrower = _NARROWER[node.op].get(int(code.constant(node["right"]) or 0))
    if narrower and code.is_integer(node) and code.depends_on(node["left"], "threadIdx"):
        yield node["right"], narrower


@rule(
    "indexing",
    on=["subscript_expression"],
    examples={"a = tile[row][col];": "a = tile[col][row];"},
    near_misses=["a = tile[col][col];", "a = x[col];"],
)
def cuda_transpose_tile(node: Node, code: Context) -> Changes:
    """The two subscripts of a tile in shared memory are in the wrong order."""
    if (found := match(node, "T[R][C]")) and code.is_shared(node) and not code.type_of(node).depth:
        yield swapped(found["R"], found["C"])


@rule(
    "indexing",
    on=["="],
    examples={"buffer[tid] = a;": "buffer[tid % 32] = a;"},
    near_misses=["buffer[0] = a;", "y[tid] = a;"],
)
def cuda_shared_slot_by_lane(node: Node, code: Context) -> Changes:
    """Shared memory is indexed by the lane, so all warps write the same slots. One warp's data hide it."""
    target = node["left"].bare
    if (
        is_built_in(code.origin(target.index), "threadIdx")
        and code.is_shared(target)
        and target["argument"].name
    ):
        yield target.index, build("I % 32", I=target.index)


@rule(
    "indexing",
    on=["*"],
    examples={"a = buffer[row * (16 + 1) + col];": "a = buffer[row * 16 + col];"},
    near_misses=["a = x[row * (cols + 1) + col];"],
)
def cuda_unpadded_pitch(node: Node, code: Context) -> Changes:
    """One access to a padded tile in shared memory uses the row length without the padding."""
    access = node.enclosing("subscript_expression")
    if (found := match(node, "R * (N + P)")) and code.constant(found["P"]) and code.is_shared(access):
        yield node["right"], found["N"]


@rule(
    "boundary",
    on=["array_declarator"],
    examples={
        "__shared__ float pairs[16][16];": "__shared__ float pairs[16][16 - 1];",
        "__shared__ float parts[256];": "__shared__ float parts[256 / 2];",
    },
    near_misses=["float own[4];", "extern __shared__ float parts[];", "__shared__ float pairs[16][16 + 1];"],
)
def cuda_shrink_shared_array(node: Node, code: Context) -> Changes:
    """An array in shared memory is declared too small, so its rows or its neighbours overlap."""
    size, is_shared = node["size"], any(child.text == "__shared__" for child in node.parent.children)
    if size and is_shared and size.bare.op != "+" and code.constant(size) != 1:
        yield size, build("N - 1" if node["declarator"]["size"] else "N / 2", N=size)
