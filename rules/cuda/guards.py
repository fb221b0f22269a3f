"""Faults in the tests that keep threads within bounds."""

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
from kernelmut.mutation.cuda.loops import LOOPS, in_header
from kernelmut.mutation.cuda.numbers import is_extreme
from kernelmut.mutation.cuda.patterns import (
    NO_STATEMENT,
    ORDERINGS,
    both_widths,
    is_guard,
    leaves_early,
    only_statement,
    other_extent,
    renamed,
    rounded_up,
)
from kernelmut.mutation.cuda.tree import NOTHING, Node
from kernelmut.mutation.rule import Scope, rule

_OTHER_STRICTNESS = {"<": "<=", "<=": "<", ">": ">=", ">=": ">"}


def _tests(condition: Node) -> list[Node]:
    return operands(condition.bare, "&&", "||")


def _is_bounds_check(condition: Node, code: Context) -> bool:
    return all(is_guard(test, code) for test in _tests(condition))


@rule(
    "boundary",
    on=ORDERINGS,
    examples={
        "if (col < cols) y[col] = a;": "if (col <= cols) y[col] = a;",
        "if (col >= 0) a = b;": "if (col > 0) a = b;",
    },
    near_misses=["if (a < b) a = b;", "for (int i = 0; i < cols; ++i) a += b;"],
)
def cuda_guard_off_by_one(node: Node, code: Context) -> Changes:
    """A bounds check is wrong for the one index that lies on its bound."""
    if is_guard(node, code):
        yield node, with_operator(node, _OTHER_STRICTNESS[node.op])


@rule(
    "boundary",
    on=["<", ">="],
    examples={
        "if (col < cols) y[col] = a;": "if (col < cols - 1) y[col] = a;",
        "if (col >= cols) return;": "if (col >= cols - 1) return;",
    },
    near_misses=["if (col >= 0) a = b;"],
)
def cuda_guard_excludes_last(node: Node, code: Context) -> Changes:
    """A bounds check takes the size for the last index, so the last element is left out."""
    if is_guard(node, code) and number(node["right"]) != 0:
        yield node["right"], build("N - 1", N=node["right"])


@rule(
    "boundary",
    on=["if_statement", "conditional_expression"],
    examples={
        "if (col < cols) y[col] = a;": "if (true) y[col] = a;",
        "if (col >= cols) return;": "if (false) return;",
        "a = col < cols ? x[col] : 0;": "a = true ? x[col] : 0;",
    },
    near_misses=["if (a < b) a = b;", "if (col == 0) a = b;"],
)
def cuda_drop_guard(node: Node, code: Context) -> Changes:
    """A bounds check is missing, which sizes that fill whole blocks hide."""
    if _is_bounds_check(node["condition"], code):
        yield node["condition"].bare, "false" if leaves_early(node) else "true"


@rule(
    "boundary",
    on=["&&", "||"],
    examples={"if (row < rows && col < cols) a = b;": ["if (row < rows) a = b;", "if (col < cols) a = b;"]},
    near_misses=["if (a < b && b < 1) a = b;"],
)
def cuda_drop_guard_clause(node: Node, code: Context) -> Changes:
    """A bounds check covers all but one of its axes or ends."""
    for side in (node["left"], node["right"]):
        if is_guard(side, code):
            yield node, other_operand(side.bare)


@rule(
    "boundary",
    on=["&&", "||"],
    examples={"if (row >= rows || col >= cols) return;": "if (row >= rows && col >= cols) return;"},
    near_misses=["if (a < b || b < 1) a = b;"],
)
def cuda_swap_and_or(node: Node, code: Context) -> Changes:
    """Two bounds checks are joined by the wrong connective, so only the corner is excluded."""
    if node.parent.op != node.op and _is_bounds_check(node, code):
        yield node, with_operator(node, "||" if node.op == "&&" else "&&")


@rule(
    "boundary",
    on=["<", ">="],
    examples={"if (col < cols) y[col] = a;": "if (col < rows) y[col] = a;"},
    near_misses=["if (col < 32) y[col] = a;"],
)
def cuda_wrong_bound(node: Node, code: Context) -> Changes:
    """An index is checked against the size of another axis, which equal sizes hide."""
    if is_guard(node, code) and (other := other_extent(node["right"], code)):
        yield node["right"], other.name


def _fill(node: Node) -> Node:
    """The constant that a conditional expression, or an `else` with one assignment, gives out of bounds."""
    other = node["alternative"]
    fill = other if node.type == "conditional_expression" else only_statement(other).first["right"]
    return fill if fill and (number(fill) == 0 or is_extreme(fill)) else NOTHING


@rule(
    "boundary",
    on=["if_statement", "conditional_expression"],
    examples={
        "a = col < cols ? x[col] : 0.0f;": "a = col < cols ? x[col] : 1.0f;",
        "if (col < cols) a = x[col]; else a = -FLT_MAX;": "if (col < cols) a = x[col]; else a = 0.0f;",
    },
    near_misses=["a = b > 0 ? b : 0.0f;", "col = col < cols ? col : 0;"],
)
def cuda_wrong_fill(node: Node, code: Context) -> Changes:
    """Positions out of bounds are padded with a value that is not neutral, which whole tiles hide."""
    if (fill := _fill(node)) and _is_bounds_check(node["condition"], code) and code.is_float(fill.user):
        yield fill, "1.0f" if number(fill) == 0 else "0.0f"


@rule(
    "boundary",
    on=["if_statement"],
    examples={
        "if (col < cols) buffer[tid] = a; else buffer[tid] = 0;": "if (col < cols) buffer[tid] = a; else ;"
    },
    near_misses=["if (col < cols) a = x[col]; else a = b;"],
)
def cuda_drop_fill(node: Node, code: Context) -> Changes:
    """Positions out of bounds are not padded, and keep what the last tile left there."""
    if _fill(node) and _is_bounds_check(node["condition"], code):
        yield only_statement(node["alternative"]), NO_STATEMENT


@rule(
    "boundary",
    on=["min", "max"],
    examples={"col = min(col + 32, cols);": "col = col + 32;", "col = max(0, col);": "col = col;"},
    near_misses=["a = max(a, b);"],
)
def cuda_drop_index_clamp(node: Node, code: Context) -> Changes:
    """A window or a tile is not cut off at the edge of its tensor."""
    if len(node.arguments) == 2 and code.is_integer(node) and not code.is_step(node):
        first, second = node.arguments
        is_limit = number(first) is not None or (first.name and second.type == "binary_expression")
        yield node, second if is_limit else first


@rule(
    "boundary",
    on=["continue_statement"],
    examples={
        "for (int i = 0; i < 3; ++i) if (i < col) continue;": (
            "for (int i = 0; i < 3; ++i) if (i < col) break;"
        )
    },
    near_misses=["for (int i = 0; i < 3; ++i) if (i > col) break;"],
)
def cuda_break_for_continue(node: Node, code: Context) -> Changes:
    """A loop ends at the first position that it should only skip, which inputs without padding hide."""
    if node.enclosing(*LOOPS)["update"]:
        yield node, "break;"


@rule(
    "boundary",
    on=["/", "+", "call_expression"],
    scope=Scope.KERNEL | Scope.HOST,
    examples={
        "int n = (cols + 255) / 256; k<<<n, 256>>>(x);": "int n = cols / 256; k<<<n, 256>>>(x);",
        "int n = ceil(cols / 256.0); k<<<n, 256>>>(x);": "int n = floor(cols / 256.0); k<<<n, 256>>>(x);",
    },
    near_misses=["int n = (cols + 2) / 256; k<<<n, 256>>>(x);"],
)
def cuda_round_tiles_down(node: Node, code: Context) -> Changes:
    """The number of blocks or tiles is rounded down, so a last partial one is never computed."""
    if (parts := rounded_up(node)) and not code.is_float(node) and not code.is_step(node):
        yield node, build("A / B", A=parts[0], B=parts[1])
    elif node.callee in both_widths("ceil") and node.arguments and node.arguments[0].bare.op == "/":
        yield renamed(node, node["function"].text.replace("ceil", "floor"))


@rule(
    "boundary",
    on=["<", "<="],
    examples={"if (col + 3 < cols) a = x[col + 3];": "if (col < cols) a = x[col + 3];"},
    near_misses=["if (col + row < cols) a = b;"],
)
def cuda_guard_first_of_vector(node: Node, code: Context) -> Changes:
    """Only the first element of a vector is checked against the bound, which sizes that it divides hide."""
    found = match(node["left"], "I + K")
    if found and code.constant(found["K"]) and code.is_integer(node["left"]):
        yield node, build("I < N", I=found["I"], N=node["right"])


@rule(
    "boundary",
    on=["/", ">>"],
    examples={"float4 v; col = cols / 4;": "float4 v; col = (cols + 3) / 4;"},
    near_misses=["col = cols / 4;"],
)
def cuda_round_vectors_up(node: Node, code: Context) -> Changes:
    """A last partial vector is handled as a whole one, and runs past the end of its row."""
    found = match(node, "N / 4", "N >> 2")
    uses_vectors = not code.names.isdisjoint(("float4", "int4", "uint4"))
    if found and uses_vectors and code.is_integer(node) and not rounded_up(node):
        yield node, build("(N + 3) / 4", **found)


@rule(
    "boundary",
    on=["=="],
    examples={
        "if (cols % 4 == 0) a = b;": "if (true) a = b;",
        "if (col % rows == 0) a = b;": "if (true) a = b;",
    },
    near_misses=["if (tid % 32 == 0) a = b;"],
)
def cuda_assume_divisible(node: Node, code: Context) -> Changes:
    """A size or a position is assumed to be a multiple of a vector's width or of a stride."""
    found = match(node, "N % K == 0")
    is_lane = found and code.constant(found["K"]) == WARP_SIZE
    if found and not is_lane and not in_header(node):
        yield node, "true"
