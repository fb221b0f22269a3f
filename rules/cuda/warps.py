"""Faults in the shuffles and votes of a warp, and in atomics."""

from kernelmut.mutation.cuda.context import WARP_SIZE, Context
from kernelmut.mutation.cuda.expressions import Changes, Code, build
from kernelmut.mutation.cuda.loops import in_header
from kernelmut.mutation.cuda.patterns import is_statement, renamed
from kernelmut.mutation.cuda.tree import Node
from kernelmut.mutation.rule import rule

_SHUFFLES = ("__shfl_sync", "__shfl_down_sync", "__shfl_up_sync", "__shfl_xor_sync")
_OTHER_DIRECTION = {
    "__shfl_down_sync": "__shfl_up_sync",
    "__shfl_up_sync": "__shfl_down_sync",
    "__shfl_xor_sync": "__shfl_down_sync",
}
_OTHER_VOTE = {
    "__any_sync": "__all_sync",
    "__all_sync": "__any_sync",
    "__syncthreads_or": "__syncthreads_and",
    "__syncthreads_and": "__syncthreads_or",
}
_UPDATES = {
    "atomicAdd": "T += V",
    "atomicSub": "T -= V",
    "atomicMax": "T = max(T, V)",
    "atomicMin": "T = min(T, V)",
    "atomicOr": "T |= V",
    "atomicAnd": "T &= V",
}
_OTHER_ATOMIC = {"atomicMax": "atomicMin", "atomicMin": "atomicMax", "atomicOr": "atomicAnd"}
_DOWN = "a += __shfl_down_sync(0xffffffff, a, 4);"


def _target(atomic: Node) -> Code:
    """The element that an atomic updates."""
    address = atomic.arguments[0].bare
    return address["argument"] if address.op == "unary&" else build("*P", P=address)


def _is_plain_update(atomic: Node) -> bool:
    return len(atomic.arguments) == 2 and is_statement(atomic)


@rule("synchronization", on=_SHUFFLES, examples={_DOWN: "a += a;"}, near_misses=["a += b;"])
def cuda_drop_shuffle(node: Node, code: Context) -> Changes:
    """A lane uses its own value for another lane's, which equal values across the warp hide."""
    if len(node.arguments) > 2:
        yield node, node.arguments[1]


@rule(
    "synchronization",
    on=_OTHER_DIRECTION,
    examples={
        _DOWN: "a += __shfl_up_sync(0xffffffff, a, 4);",
        "a = __shfl_xor_sync(~0u, a, 1);": "a = __shfl_down_sync(~0u, a, 1);",
    },
    near_misses=["a = __shfl_sync(0xffffffff, a, 0);"],
)
def cuda_wrong_shuffle_direction(node: Node, code: Context) -> Changes:
    """Values move the wrong way through a warp, so the result ends in other lanes than those that use it."""
    yield renamed(node, _OTHER_DIRECTION[node.callee])


@rule(
    "synchronization",
    on=_SHUFFLES,
    examples={_DOWN: "a += __shfl_down_sync(0xffffffff, a, 4, 16);"},
    near_misses=["a = __shfl_sync(0xffffffff, a, 0, 8);"],
)
def cuda_half_warp_shuffle(node: Node, code: Context) -> Changes:
    """A shuffle has a width of 16, so the two halves of a warp never exchange values."""
    if len(node.arguments) == 3:
        yield node.arguments[2], f"{node.arguments[2].text}, {WARP_SIZE // 2}"


@rule(
    "synchronization",
    on=[*_SHUFFLES, "__ballot_sync", "__any_sync", "__all_sync"],
    race=True,
    examples={_DOWN: "a += __shfl_down_sync(0xffffu << (threadIdx.x & 16), a, 4);"},
    near_misses=["a += __shfl_down_sync(__activemask(), a, 4);"],
)
def cuda_half_warp_mask(node: Node, code: Context) -> Changes:
    """A mask names only the caller's half of the warp, so values from the other half are undefined."""
    # Each lane stays in its own mask, since calling with a mask that lacks the caller is undefined.
    if len(node.arguments) > 1 and "__" not in node.arguments[0].text:
        yield node.arguments[0], "0xffffu << (threadIdx.x & 16)"


@rule(
    "synchronization",
    on=_SHUFFLES,
    examples={_DOWN: "a += __shfl_down_sync(0xffffffff, a, 4 + 1);"},
    near_misses=["a += b;"],
)
def cuda_wrong_source_lane(node: Node, code: Context) -> Changes:
    """A shuffle reads from the lane beside the one that was meant."""
    if len(node.arguments) > 2:
        yield node.arguments[2], build("L + 1", L=node.arguments[2])


@rule(
    "synchronization",
    on=_OTHER_VOTE,
    examples={"col = __any_sync(~0u, a > 0);": "col = __all_sync(~0u, a > 0);"},
    near_misses=["col = __ballot_sync(~0u, a > 0);"],
)
def cuda_swap_any_all(node: Node, code: Context) -> Changes:
    """A vote asks whether all threads agree where one would do, or the reverse."""
    if not in_header(node):
        yield renamed(node, _OTHER_VOTE[node.callee])


@rule(
    "synchronization",
    on=_UPDATES,
    race=True,
    examples={"atomicAdd(&y[row], a);": "y[row] += a;", "atomicMax(y, a);": "*y = max(*y, a);"},
    near_misses=["col = atomicAdd(y, 1);"],
)
def cuda_plain_update(node: Node, code: Context) -> Changes:
    """An update that threads share is not atomic, so those that overlap lose each other's work."""
    if _is_plain_update(node):
        yield node, build(_UPDATES[node.callee], T=_target(node), V=node.arguments[1])


@rule(
    "synchronization",
    on=_UPDATES,
    race=True,
    examples={"atomicAdd(y + row, a);": "*(y + row) = a;"},
    near_misses=["col = atomicAdd(y, 1);"],
)
def cuda_store_for_atomic(node: Node, code: Context) -> Changes:
    """Blocks that share an output each overwrite it, which a grid of one block hides."""
    if _is_plain_update(node):
        yield node, build("T = V", T=_target(node), V=node.arguments[1])


@rule(
    "synchronization",
    on=["atomicAdd"],
    race=True,
    examples={"atomicAdd(y, a);": "atomicAdd_block(y, a);"},
    near_misses=["atomicAdd(&buffer[0], a);"],
)
def cuda_block_scope_atomic(node: Node, code: Context) -> Changes:
    """An update of global memory is atomic within its block only."""
    if _is_plain_update(node) and not code.is_shared(node.arguments[0]):
        yield renamed(node, "atomicAdd_block")


@rule(
    "synchronization",
    on=_OTHER_ATOMIC,
    examples={"atomicMax(y, col);": "atomicMin(y, col);"},
    near_misses=["atomicAdd(y, a);"],
)
def cuda_wrong_atomic(node: Node, code: Context) -> Changes:
    """Blocks combine their partial results by the opposite operation."""
    if _is_plain_update(node):
        yield renamed(node, _OTHER_ATOMIC[node.callee])
