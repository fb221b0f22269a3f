"""Idioms of CUDA code that several rules look for."""

import difflib
from collections.abc import Iterable

from kernelmut.mutation.cuda.context import Context, is_written
from kernelmut.mutation.cuda.expressions import Code, match, number, operands, same
from kernelmut.mutation.cuda.loops import LOOPS, in_header
from kernelmut.mutation.cuda.tree import NOTHING, Node
from kernelmut.mutation.cuda.value_types import BUILT_INS, COMPARISONS
from kernelmut.mutation.cuda.variables import Variable

MAXIMA = ("max", "fmax", "fmaxf")
MINIMA = ("min", "fmin", "fminf")
FUSED = ("fma", "fmaf", "__fmaf_rn")
ORDERINGS = ("<", "<=", ">", ">=")
NO_STATEMENT = ";"


def both_widths(*names: str) -> list[str]:
    """The names of math functions, for double and for float."""
    return [name + suffix for name in names for suffix in ("", "f")]


def is_statement(node: Node) -> bool:
    """Whether an expression is a statement of its own."""
    return node.parent.type == "expression_statement"


def is_load(node: Node, code: Context) -> bool:
    """Whether a node reads one element of an array."""
    is_element = node.type == "subscript_expression" and not code.type_of(node).depth
    return is_element and not is_written(node) and node.user.type != "subscript_expression"


def is_store(node: Node, code: Context) -> bool:
    """Whether a node is a statement that writes an element of memory which the function was given."""
    target = node["left"].bare
    is_element = target.type == "subscript_expression" or target.op == "unary*"
    return (
        node.type == "assignment_expression" and is_element and is_statement(node) and code.is_global(target)
    )


def is_accumulation(node: Node, code: Context) -> bool:
    """Whether an assignment in a loop updates a float that was declared before the loop."""
    variable = code.variable(node["left"]) or code.buffer(node["left"])
    loop = node.enclosing(*LOOPS)
    if not (loop and variable and is_statement(node) and code.is_float(node["left"])):
        return False
    return not loop.holds(variable.identifier)


def is_computed(node: Node, code: Context) -> bool:
    """Whether an expression has a float value, and decides no loop's end."""
    return code.is_float(node) and not in_header(node)


def is_guard(node: Node, code: Context) -> bool:
    """Whether a node compares the order of two integers, in a branch's condition or in a flag."""
    node = node.bare
    is_integer = code.is_integer(node["left"]) or code.is_integer(node["right"])
    is_float = code.is_float(node["left"]) or code.is_float(node["right"])
    return (
        node.op in ORDERINGS and is_integer and not is_float and not in_header(node) and not _ends_loop(node)
    )


def compares_floats(node: Node, code: Context) -> bool:
    is_float = node.op in COMPARISONS and (code.is_float(node["left"]) or code.is_float(node["right"]))
    return is_float and not in_header(node) and not _ends_loop(node)


def is_built_in(node: Node, *names: str) -> bool:
    """Whether a node is a component of one of these built-in variables, or of any if none is named."""
    return node.bare.type == "field_expression" and node.bare["argument"].name in (names or BUILT_INS)


def without_casts(node: Node) -> Node:
    node = node.bare
    while node.type == "cast_expression" or (node.callee == "static_cast" and node.arguments):
        node = (node["value"] or node.arguments[0]).bare
    return node


def is_whole_sum(node: Node) -> bool:
    """Whether a node is a sum or a difference, and no term of a longer one."""
    is_term = node.parent.op in ("+", "-") and node.role == "left"
    return node.op in ("+", "-") and not is_term


def rounded_up(node: Node) -> tuple[Node, Node] | None:
    """The dividend and the divisor, if an expression is an integer division that rounds up."""
    if found := match(node, "(A + B - 1) / B", "(B + A - 1) / B", "(A + (B - 1)) / B", "(A - 1 + B) / B"):
        return found["A"], found["B"]
    if found := match(node, "(A - 1) / B + 1", "1 + (A - 1) / B"):
        return (found["A"], found["B"]) if len(operands(found["A"], "+", "-")) == 1 else None
    if (found := match(node, "(A + C) / B")) and (divisor := number(found["B"])):
        return (found["A"], found["B"]) if number(found["C"]) == divisor - 1 else None
    name = node.callee.lower().replace("_", "")
    if name in ("cdiv", "ceildiv", "divup", "divceil", "divroundup") and len(node.arguments) == 2:
        return node.arguments[0], node.arguments[1]
    return None


def renamed(call: Node, name: str) -> tuple[Node, Code]:
    """The change that makes a call call another function."""
    return call["function"], name


def look_alike(variable: Variable, others: Iterable[Variable]) -> Variable | None:
    """The other variable that is most easily written for this one: the nearest in name, and then in place."""

    def likeness(other: Variable) -> tuple[float, int]:
        ratio = difflib.SequenceMatcher(None, variable.name, other.name).ratio()
        return round(ratio, 1), -abs(ordered.index(other) - ordered.index(variable))

    ordered = sorted({variable, *others}, key=lambda each: each.identifier.start)
    return max((other for other in ordered if other.name != variable.name), key=likeness, default=None)


def other_extent(node: Node, code: Context) -> Variable | None:
    """For an integer parameter, the one that is most easily written for it."""
    variable = code.variable(node)
    extents = [each for each in code.parameters if code.types.declared(each).is_integer and code.uses(each)]
    return look_alike(variable, extents) if variable and variable in extents else None


def only_statement(body: Node) -> Node:
    """The single statement of a branch or a loop, or `NOTHING` if it has more."""
    if body.type not in ("compound_statement", "else_clause"):
        return body
    return only_statement(body.first) if len(body.children) == 1 else NOTHING


def leaves_early(branch: Node) -> bool:
    """Whether an `if` only returns, continues or breaks."""
    exits = ("return_statement", "continue_statement", "break_statement")
    return only_statement(branch["consequence"]).type in exits


def mentions(node: Node, wanted: Node) -> bool:
    """Whether an expression occurs within another."""
    return any(each.type == wanted.bare.type and same(each, wanted) for each in node.walk())


def _ends_loop(node: Node) -> bool:
    """Whether a test lies in a loop that has no counter of its own, and so may be what ends that loop."""
    loop = node.enclosing(*LOOPS)
    if not loop or loop["update"] or not (branch := node.enclosing("if_statement")):
        return False
    return any(each.type in ("break_statement", "return_statement") for each in branch.walk())
