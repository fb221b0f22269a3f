"""Recognise the idioms of kernel code that more than one rule looks for."""

import math
import re
from collections import Counter
from collections.abc import Collection
from dataclasses import dataclass

import libcst as cst

from kernelmut.mutation.python.calls import ACCESSES, RANGES, Call
from kernelmut.mutation.python.context import Context
from kernelmut.mutation.python.tree import bindings, name_of, names_in, walk
from kernelmut.mutation.python.usage import address_base
from kernelmut.mutation.python.value_kinds import ValueKind

_EPSILON_NAME = re.compile(r"(?i)(^|_)eps(ilon)?($|_)")
_LARGEST_EPSILON = 1e-4
_TILE_NAME = re.compile(r"BLOCK|GROUP|TILE|CHUNK|SPLIT|^B[A-Z]$")
_FILTER_NAME = re.compile(r"(?i)^(filter|kernel)_?([dhw]|depth|height|width|size|length)$|^k[dhw]$")
_NOT_AN_EXTENT = re.compile(r"(?i)stride|pad|dilation|offset|start")
_TAKE_SHAPES = ("tl.arange", "tl.zeros", "tl.full", "tl.make_block_ptr", "tl.make_tensor_descriptor")


def number(node: cst.CSTNode | None, code: Context) -> float | None:
    """The value of a literal such as `2`, `-0.5`, `float("-inf")` or `math.inf`."""
    match node:
        case cst.Integer() | cst.Float():
            return float(node.evaluated_value)
        case cst.UnaryOperation(operator=cst.Minus(), expression=inner):
            value = number(inner, code)
            return None if value is None else -value
        case cst.Call(func=cst.Name("float"), args=[cst.Arg(value=cst.SimpleString(raw_value=text))]):
            return {"inf": math.inf, "+inf": math.inf, "-inf": -math.inf}.get(text.lower())
        case cst.Attribute() if code.names.resolve(node) == "math.inf":
            return math.inf
    return None


def string(node: cst.CSTNode | None) -> str | None:
    """The text of a string literal, or None for any other node."""
    return node.raw_value if isinstance(node, cst.SimpleString) else None


def is_operation(node: cst.CSTNode | None, *operators: type[cst.BaseBinaryOp]) -> bool:
    """Whether a node is a binary operation with one of these operators."""
    return type(node) is cst.BinaryOperation and type(node.operator) in operators


def operand_pairs(node: cst.BinaryOperation) -> list[tuple[cst.BaseExpression, cst.BaseExpression]]:
    """Both ways to drop an operand, each as (kept, dropped). The right one is dropped first."""
    return [(node.left, node.right), (node.right, node.left)]


def is_epsilon(node: cst.CSTNode | None, code: Context) -> bool:
    """Whether a node is a small positive number, or is named like an epsilon."""
    return bool(_EPSILON_NAME.search(name_of(node))) or 0 < (number(node, code) or 0) <= _LARGEST_EPSILON


def is_stride(node: cst.CSTNode) -> bool:
    """Whether a node is named like a stride."""
    return "stride" in name_of(node).lower()


def is_tile_size(node: cst.CSTNode) -> bool:
    """Whether a node is named like a tile size, such as `BLOCK_M`."""
    return bool(_TILE_NAME.search(name_of(node)))


def is_filter_size(node: cst.CSTNode) -> bool:
    """Whether a node is named like the size of a convolution's filter."""
    return bool(_FILTER_NAME.search(name_of(node)))


def is_extent(node: cst.CSTNode, code: Context) -> bool:
    """Whether a name in a kernel is the size of a dimension."""
    name = name_of(node)
    is_integer_argument = (
        name in code.parameters and code.kind(node) is ValueKind.INDEX and code.fact(node).fixed
    )
    return is_integer_argument and not is_tile_size(node) and not _NOT_AN_EXTENT.search(name)


def is_data(node: cst.CSTNode | None, code: Context) -> bool:
    """Whether an expression holds loaded or computed values, as opposed to indices or constants."""
    return code.kind(node) is ValueKind.VALUE and not code.fact(node).fixed


def is_fp32_data(node: cst.CSTNode | None, code: Context) -> bool:
    """Whether an expression is data that is known to be fp32."""
    return is_data(node, code) and code.fact(node).fp32


def is_square(node: cst.BinaryOperation) -> bool:
    """Whether an operation multiplies an expression by itself."""
    return isinstance(node.operator, cst.Multiply) and node.left.deep_equals(node.right)


def is_rescale(factor: cst.BaseExpression, scaled: cst.BaseExpression, code: Context) -> bool:
    """Whether `factor` is the `exp(old_max - new_max)` that corrects the running total `scaled`."""
    if not code.is_carried(name_of(scaled), scaled):
        return False
    while isinstance(factor, cst.Subscript):
        factor = factor.value
    call = code.call(definition(factor, code), "tl.exp", "tl.exp2")
    return call is not None and is_operation(call.first, cst.Subtract)


def definition(node: cst.BaseExpression, code: Context) -> cst.BaseExpression:
    """The assigned expression, if `node` is a variable that is assigned once. Otherwise `node` itself."""
    values = code.assignments.get(name_of(node), [])
    return values[0] if len(values) == 1 else node


def compares_indices(node: cst.CSTNode | None, code: Context) -> bool:
    """Whether a node compares two integers, at least one of which varies within a launch."""
    if not isinstance(node, cst.Comparison) or len(node.comparisons) != 1 or code.fact(node).fixed:
        return False
    varying = [side for side in (node.left, node.comparisons[0].comparator) if not code.fact(side).fixed]
    return all(code.kind(side) is ValueKind.INDEX for side in varying)


def depends_on_data(mask: cst.BaseExpression, code: Context, depth: int = 4) -> bool:
    """Whether a mask compares loaded values, rather than only positions."""
    match mask:
        case cst.Comparison():
            return not compares_indices(mask, code)
        case cst.BinaryOperation(left=left, right=right):
            return depends_on_data(left, code, depth) or depends_on_data(right, code, depth)
        case cst.UnaryOperation(expression=inner) | cst.Subscript(value=inner):
            return depends_on_data(inner, code, depth)
        case cst.Name(value=name) if depth:
            return any(depends_on_data(value, code, depth - 1) for value in code.assignments.get(name, []))
    return False


def is_in_bound(node: cst.CSTNode, code: Context) -> bool:
    """Whether index arithmetic is part of a comparison or of a loop's range, rather than of an address."""
    for outer in code.ancestors(node):
        if type(outer) is cst.Comparison or code.call(outer, *RANGES):
            return True
        if code.call(outer, *ACCESSES):
            break
    return False


def is_in_shape(node: cst.CSTNode, code: Context) -> bool:
    """Whether an expression is in a call that sets a block's shape, where an edit would not compile."""
    return any(code.call(outer, *_TAKE_SHAPES) for outer in code.ancestors(node))


def is_index_term(node: cst.BinaryOperation, code: Context) -> bool:
    """Whether an operation computes a position, as opposed to a value or the size of a block."""
    return code.kind(node) in (ValueKind.INDEX, ValueKind.POINTER) and not is_in_shape(node, code)


def is_offset(node: cst.BinaryOperation, code: Context, *operators: type[cst.BaseBinaryOp]) -> bool:
    """Whether a node is one of these operations, and part of an address rather than of a bound."""
    return isinstance(node.operator, operators) and is_index_term(node, code) and not is_in_bound(node, code)


def factors(node: cst.BaseExpression) -> list[cst.BaseExpression]:
    """The operands of a product, however it is grouped. A node that is no product gives `[node]`."""
    if isinstance(node, cst.BinaryOperation) and is_operation(node, cst.Multiply):
        return [*factors(node.left), *factors(node.right)]
    return [node]


def are_interchangeable(first: str, second: str, code: Context) -> bool:
    """Whether a function uses two variables only to multiply them together."""
    uses: Counter[str] = Counter()
    for node in code.nodes:
        if type(node) is cst.Name:
            uses[node.value] += 1
        elif type(node) is cst.BinaryOperation and is_operation(node, cst.Multiply):
            if {name_of(factors(node.left)[-1]), name_of(node.right)} == {first, second}:
                uses.subtract((first, second))
        elif type(node) is cst.Assign:
            uses.subtract(name for target in node.targets for name in names_in(target))
    return uses[first] == uses[second] == 0


def sources_of(node: cst.CSTNode, code: Context) -> list[cst.CSTNode]:
    """The nodes of an expression, and of every assignment in its function that it is computed from."""
    found = list(walk(node))
    seen: set[str] = set()
    for inner in found:  # The loop appends to `found` as it goes.
        if (name := name_of(inner)) and name not in seen:
            seen.add(name)
            found += (part for value in code.values_of(name) for part in walk(value))
    return found


def comes_from(node: cst.CSTNode, code: Context, *functions: str) -> bool:
    """Whether an expression is computed from a call to one of `functions`."""
    return any(code.call(source, *functions) for source in sources_of(node, code))


def is_awaited(call: Call, code: Context) -> bool:
    """Whether a `while` loop polls the address that `call` accesses, so that a fault in it could deadlock."""
    tests = (loop.test for loop in code.carried if type(loop) is cst.While)
    polls = (code.call(node, *ACCESSES) for test in tests for node in walk(test))
    return any(poll and address_base(poll.first) == address_base(call.first) for poll in polls)


def shorter_sums(node: cst.BinaryOperation, code: Context) -> list[cst.BaseExpression]:
    """The operands that remain when one term of a sum or difference is dropped, if they keep its shape."""
    kept = [node.left]
    # If the left operand is itself a sum, it is not dropped whole. Each of its terms is dropped at its own
    # node.
    if isinstance(node.operator, cst.Add) and not is_operation(node.left, cst.Add, cst.Subtract):
        kept.append(node.right)
    whole = code.fact(node)
    return [term for term in kept if (code.kind(term), code.fact(term).shape) == (whole.kind, whole.shape)]


def nearest_parameter(name: str, candidates: Collection[str], code: Context) -> cst.Name | None:
    """The candidate closest to `name` in the function's signature, and so the likeliest mix-up for it."""
    order = list(code.parameters)
    others = [other for other in order if other in candidates and other != name]
    if name not in order or not others:
        return None
    return cst.Name(min(others, key=lambda other: abs(order.index(other) - order.index(name))))


def is_discarded(call: Call, code: Context) -> bool:
    """Whether a call's result is unused, because the call is a statement of its own."""
    return isinstance(code.parents[call.node], cst.Expr)


@dataclass(frozen=True)
class Range:
    """The arguments of `range` or one of Triton's versions of it."""

    call: Call
    start: cst.BaseExpression
    stop: cst.BaseExpression
    step: cst.BaseExpression | None

    def with_bounds(self, *bounds: cst.BaseExpression) -> cst.Call:
        """The call with new positional arguments, and its keywords other than the step."""
        options = [arg for arg in self.call.node.args if arg.keyword and arg.value is not self.step]
        return self.call.node.with_changes(args=[*map(cst.Arg, bounds), *options])


def ascending_range(call: Call, code: Context) -> Range | None:
    """A loop's range as its start, stop and step. None if it counts down or cannot be read."""
    step = call.get("step")
    if not call.positional or "arg2" in (name_of(arg.keyword) for arg in call.node.args):
        return None
    if isinstance(step, cst.UnaryOperation):
        return None
    start, stop = call.positional[:2] if len(call.positional) > 1 else (cst.Integer("0"), call.positional[0])
    return Range(call, start, stop, step)


@dataclass(frozen=True)
class Accumulation:
    """A statement that adds to a floating-point total that is carried across a loop's iterations."""

    total: cst.Name
    addition: cst.BaseExpression  # The value that is added to the total.
    keeps_shape: bool  # Whether `addition` has the shape of the total.


def accumulation(statement: cst.CSTNode | None, code: Context) -> Accumulation | None:
    """Match `total += x`, `total = total * factor + x` and `total = tl.dot(a, b, total)`."""
    pairs = bindings(statement) if statement else []
    if len(pairs) != 1:
        return None
    total, value = pairs[0]
    if not isinstance(total, cst.Name) or code.kind(total) is not ValueKind.VALUE:
        return None
    if not code.is_carried(total.value, value):
        return None
    if isinstance(statement, cst.AugAssign):
        if isinstance(statement.operator, cst.AddAssign):
            return Accumulation(total, value, code.can_replace(value, total))
    elif isinstance(value, cst.BinaryOperation) and isinstance(value.operator, cst.Add):
        for added, old in operand_pairs(value):
            if total.value in names_in(old) and total.value not in names_in(added):
                return Accumulation(total, added, code.can_replace(added, total))
    elif (dot := code.call(value, "tl.dot")) and name_of(dot.get("acc")) == total.value:
        return Accumulation(total, dot.without("acc"), keeps_shape=True)
    return None
