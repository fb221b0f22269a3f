"""Faults in barriers, fences and the sharing of memory within a block."""

from kernelmut.mutation.cuda.context import WARP_SIZE, Context
from kernelmut.mutation.cuda.expressions import Changes, match, number, swapped
from kernelmut.mutation.cuda.loops import read_loop
from kernelmut.mutation.cuda.numbers import is_extreme
from kernelmut.mutation.cuda.patterns import NO_STATEMENT, is_statement, leaves_early
from kernelmut.mutation.cuda.tree import NOTHING, Node
from kernelmut.mutation.cuda.variables import declared_by
from kernelmut.mutation.rule import rule

_BLOCK_BARRIERS = ("__syncthreads", ".sync", "sync")
_FENCES = ("__threadfence", "__threadfence_block", "__threadfence_system")
_TREE = "for (int s = 128; s > 0; s >>= 1) {{ a += buffer[tid + s]; {} }}{}"


def _is_barrier(statement: Node) -> bool:
    return statement.type == "expression_statement" and statement.first.callee in _BLOCK_BARRIERS


def _leader_test(node: Node, code: Context) -> Node:
    """In `if (lane == 0)`, the zero, provided that the other side tells threads apart."""
    found = match(node["condition"], "T == Z")
    is_leader = found and number(found["Z"]) == 0 and code.depends_on(found["T"], "threadIdx")
    is_multiple = found and found["T"].bare.op == "%" and code.constant(found["T"].bare["right"]) != WARP_SIZE
    return found["Z"] if is_leader and not is_multiple else NOTHING


@rule(
    "synchronization",
    on=_BLOCK_BARRIERS,
    race=True,
    examples={"__syncthreads();": ";"},
    near_misses=["__syncwarp();"],
)
def cuda_drop_barrier(node: Node, code: Context) -> Changes:
    """A block's barrier is missing, so a warp reads or reuses shared memory before the others are done."""
    if is_statement(node):
        yield node.parent, NO_STATEMENT


@rule(
    "synchronization",
    on=_BLOCK_BARRIERS,
    race=True,
    examples={"__syncthreads();": "__syncwarp(__activemask());"},
    near_misses=["__syncwarp();"],
)
def cuda_warp_barrier_for_block(node: Node, code: Context) -> Changes:
    """Only a warp is synchronised, although the data cross warps."""
    if is_statement(node):
        yield node, "__syncwarp(__activemask())"


@rule(
    "synchronization",
    on=_BLOCK_BARRIERS,
    race=True,
    examples={"__syncthreads();": "__threadfence_block();"},
    near_misses=["__threadfence();"],
)
def cuda_fence_for_barrier(node: Node, code: Context) -> Changes:
    """A fence is taken for a barrier. It orders a thread's own writes, and waits for no other thread."""
    if is_statement(node):
        yield node, "__threadfence_block()"


def _can_cross(statement: Node, code: Context) -> bool:
    """Whether a barrier can move over a statement that uses shared memory, and all threads still reach it."""
    inside = list(statement.walk())
    uses_shared = any(each.name and code.is_shared(each) for each in inside)
    leaves = any(each.type == "return_statement" or _is_barrier(each) for each in inside)
    return uses_shared and not leaves and "__shared__" not in statement.text


@rule(
    "synchronization",
    on=_BLOCK_BARRIERS,
    race=True,
    examples={"buffer[tid] = a; __syncthreads();": "__syncthreads(); buffer[tid] = a;"},
    near_misses=["a = b; __syncthreads();"],
)
def cuda_barrier_too_early(node: Node, code: Context) -> Changes:
    """A barrier comes before the access to shared memory that it should follow."""
    if node.parent.parent.type == "compound_statement" and _can_cross(node.parent.sibling(-1), code):
        yield swapped(node.parent.sibling(-1), node.parent)


@rule(
    "synchronization",
    on=_BLOCK_BARRIERS,
    race=True,
    examples={"__syncthreads(); a = buffer[0];": "a = buffer[0]; __syncthreads();"},
    near_misses=["__syncthreads(); a = b;"],
)
def cuda_barrier_too_late(node: Node, code: Context) -> Changes:
    """A barrier comes after the access to shared memory that it should precede."""
    if node.parent.parent.type == "compound_statement" and _can_cross(node.parent.sibling(1), code):
        yield swapped(node.parent, node.parent.sibling(1))


@rule(
    "synchronization",
    on=["for_statement"],
    race=True,
    examples={_TREE.format("__syncthreads();", ""): _TREE.format("", " __syncthreads();").replace("  ", " ")},
    near_misses=[_TREE.format("", "")],
)
def cuda_barrier_after_loop(node: Node, code: Context) -> Changes:
    """The barrier that ends each pass of a loop stands after the loop, which a single pass hides."""
    body = node["body"]
    last = (
        body.children[-1] if node.parent.type == body.type == "compound_statement" and body.first else NOTHING
    )
    if _is_barrier(last):
        gap = body.source[last.end : body.end].lstrip(" ")
        yield body.part(last.start, body.end), f"{gap} {last.text}"


@rule(
    "synchronization",
    on=_BLOCK_BARRIERS,
    race=True,
    examples={_TREE.format("__syncthreads();", ""): _TREE.format("if (s > 32) __syncthreads();", "")},
    near_misses=["__syncthreads();"],
)
def cuda_assume_lockstep_warp(node: Node, code: Context) -> Changes:
    """The last steps of a reduction have no barrier, as if a warp ran in lockstep on volatile memory."""
    loop = node.enclosing("for_statement")
    if loop["body"] is node.parent.parent and (header := read_loop(loop)).halves:
        yield node.parent, f"if ({header.counter.text} > {WARP_SIZE}) {node.parent.text}"


@rule(
    "synchronization",
    on=["__syncwarp"],
    race=True,
    examples={"__syncwarp();": ";"},
    near_misses=["__syncthreads();"],
)
def cuda_drop_warp_barrier(node: Node, code: Context) -> Changes:
    """The lanes of a warp exchange data through memory without waiting for each other."""
    if is_statement(node):
        yield node.parent, NO_STATEMENT


@rule(
    "synchronization",
    on=[*_FENCES, "__pipeline_wait_prior"],
    race=True,
    examples={"__threadfence();": ";"},
    near_misses=["__syncthreads();"],
)
def cuda_drop_fence(node: Node, code: Context) -> Changes:
    """Data are announced or used before the writes that produce them are visible."""
    if is_statement(node):
        yield node.parent, NO_STATEMENT


@rule(
    "synchronization",
    on=["type_qualifier"],
    race=True,
    examples={"volatile float* v = buffer;": " float* v = buffer;"},
    near_misses=["const float* v = buffer;"],
)
def cuda_drop_volatile(node: Node, code: Context) -> Changes:
    """Memory that other threads write is not volatile, so the compiler keeps a stale value in a register."""
    # A loop that waits for a flag would never end.
    if node.text == "volatile" and node.parent.type == "declaration" and "while" not in code.names:
        yield node, ""


@rule(
    "synchronization",
    on=["if_statement"],
    race=True,
    examples={"if (tid == 0) y[row] = a;": "if (true) y[row] = a;"},
    near_misses=["if (row == 0) y[row] = a;"],
)
def cuda_every_thread_leads(node: Node, code: Context) -> Changes:
    """Every thread does what only the first should, so partial results overwrite the full one."""
    if _leader_test(node, code) and not leaves_early(node):
        yield node["condition"].bare, "true"


@rule(
    "synchronization",
    on=["if_statement"],
    examples={"if (tid == 0) y[row] = a;": "if (tid == 1) y[row] = a;"},
    near_misses=["if (row == 0) y[row] = a;"],
)
def cuda_wrong_leader(node: Node, code: Context) -> Changes:
    """The result of a reduction is taken from a thread or a warp that does not hold it."""
    if zero := _leader_test(node, code):
        yield zero, "1"


@rule(
    "synchronization",
    on=["type_qualifier"],
    examples={"__shared__ float total;": " float total;"},
    near_misses=["__shared__ float parts[32];"],
)
def cuda_unshare_scalar(node: Node, code: Context) -> Changes:
    """A value that one thread broadcasts to its block is not shared, so the others read their own copies."""
    if node.text == "__shared__" and not any(each.depth for each in declared_by(node.parent)):
        yield node, ""


@rule(
    "synchronization",
    on=["="],
    race=True,
    examples={"buffer[tid] = 0.0f;": ";"},
    near_misses=["buffer[tid] = a;", "if (col < cols) a = b; else buffer[tid] = 0.0f;"],
)
def cuda_drop_shared_reset(node: Node, code: Context) -> Changes:
    """Shared memory is assumed to start as zeros, but holds what an earlier block left."""
    is_reset = number(node["right"]) == 0 or is_extreme(node["right"])
    if is_reset and is_statement(node) and code.is_shared(node["left"]) and not node.enclosing("else_clause"):
        yield node.parent, NO_STATEMENT
