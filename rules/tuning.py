"""Faults in autotuners, heuristics and the tile sizes that a launcher picks."""

import libcst as cst

from kernelmut.mutation.python.calls import RANGES, Call
from kernelmut.mutation.python.context import Context
from kernelmut.mutation.python.launches import kernel_named, tiles_of
from kernelmut.mutation.python.patterns import ascending_range, is_operation, number, sources_of, string
from kernelmut.mutation.python.tree import name_of, names_in, walk
from kernelmut.mutation.rule import Changes, Scope, rule

_RESETS = ("reset_to_zero", "restore_value", "pre_hook")
_CAUSAL = """
@triton.jit
def causal(x_ptr, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr):
    for start in range(0, tl.program_id(0) * BLOCK_M, BLOCK_N):
        tl.store(x_ptr + start, 0.0)
@triton.heuristics({})"""


def _tuned(rows: int, cols: int) -> str:
    return f'@triton.autotune([triton.Config({{"BLOCK_M": {rows}, "BLOCK_N": {cols}}})], key=[]){_CAUSAL}'


@rule(
    "synchronization",
    on=[cst.Call],
    scope=Scope.DECORATOR,
    examples={
        '@triton.autotune(CONFIGS, key=[], reset_to_zero=["y_ptr"])': "@triton.autotune(CONFIGS, key=[])",
        '@triton.autotune(CONFIGS, key=[], restore_value=["x_ptr"])': "@triton.autotune(CONFIGS, key=[])",
        "@triton.autotune([triton.Config({}, pre_hook=clear)], key=[])": (
            "@triton.autotune([triton.Config({})], key=[])"
        ),
    },
    near_misses=['@triton.autotune(CONFIGS, key=["n_cols"])'],
)
def drop_reset(node: cst.Call, code: Context) -> Changes:
    """The trials of an autotuner pile up in a tensor that the kernel adds to, on its first call only."""
    call = code.read(node)
    yield from ((node, call.without(option)) for option in _RESETS if call.get(option))


@rule(
    "boundary",
    on=[cst.Dict],
    scope=Scope.DECORATOR,
    examples={_tuned(64, 32): _tuned(64, 128)},
    near_misses=[_tuned(32, 64), '@triton.autotune([triton.Config({"BLOCK": 64})], key=[])'],
)
def scale_config(node: cst.Dict, code: Context) -> Changes:
    """One config has a tile that is wider than tall, for a kernel whose loop needs whole steps per tile."""
    sizes = _settings(node)
    # That every config keeps the order is the only sign that the kernel depends on it.
    listing = next((outer for outer in code.ancestors(node) if type(outer) is cst.List), node)
    for outer, step in _nested_tiles(code):
        configs = [_settings(other) for other in walk(listing) if type(other) is cst.Dict]
        pairs = [(number(config.get(outer), code), number(config.get(step), code)) for config in configs]
        if {outer, step} <= sizes.keys() and all(tall and wide and tall >= wide for tall, wide in pairs):
            yield sizes[step], cst.Integer(f"{2 * (number(sizes[outer], code) or 0):.0f}")
            return


def _settings(config: cst.Dict) -> dict[str | None, cst.BaseExpression]:
    return {string(item.key): item.value for item in config.elements if isinstance(item, cst.DictElement)}


def _nested_tiles(code: Context) -> list[tuple[str, str]]:
    """Each tile that places an end of one of the kernel's loops, with the tile that the loop steps by."""
    kernel = kernel_named(code.function.name.value, code) if code.function else None
    if kernel is None:
        return []
    found = []
    for call in kernel.calls(*RANGES):
        if (loop := ascending_range(call, kernel)) and (step := name_of(loop.step)):
            ends = {name_of(source) for end in (loop.start, loop.stop) for source in sources_of(end, kernel)}
            found += [(tile, step) for tile in tiles_of(kernel) if tile in ends and tile != step]
    return found


def _divisibility(node: cst.Comparison, code: Context) -> cst.BinaryOperation | None:
    """The remainder in a flag such as `K % BLOCK_K == 0`."""
    target, left = node.comparisons[0], node.left
    tests_zero = isinstance(target.operator, cst.Equal) and number(target.comparator, code) == 0
    if tests_zero and isinstance(left, cst.BinaryOperation) and is_operation(left, cst.Modulo):
        spelling = " ".join([*names_in(left.right), *filter(None, map(string, walk(left.right)))])
        return left if spelling != spelling.lower() or "block" in spelling else None
    return None


@rule(
    "boundary",
    on=[cst.Comparison],
    scope=Scope.DECORATOR | Scope.HOST,
    examples={
        'flags = {"EVEN": lambda args: args["K"] % args["BLOCK_K"] == 0}': (
            'flags = {"EVEN": lambda args: args["K"] % 2 == 0}'
        ),
        "even = n_cols % BLOCK_SIZE == 0": "even = n_cols % 2 == 0",
    },
    near_misses=["whole = n_cols % n_rows == 0"],
)
def weaken_even_flag(node: cst.Comparison, code: Context) -> Changes:
    """The unmasked path is taken for any even size, and not only for whole tiles."""
    if remainder := _divisibility(node, code):
        yield remainder.right, cst.Integer("2")


@rule(
    "boundary",
    on=["triton.next_power_of_2"],
    scope=Scope.DECORATOR | Scope.HOST,
    examples={"block = triton.next_power_of_2(n_cols)": "block = triton.next_power_of_2(n_cols + 1) // 2"},
    near_misses=["block = min(triton.next_power_of_2(n_cols), 4096)"],
)
def round_tile_down(call: Call, code: Context) -> Changes:
    """A tile that must hold a whole row is rounded down to a power of two, which such widths hide."""
    # A tile with an upper limit belongs to a kernel that loops, and any size is right for that.
    if call.first and not any(code.call(outer, "min") for outer in code.ancestors(call.node)):
        yield call.node, code.build("up(n + 1) // 2", up=call.node.func, n=call.first)
