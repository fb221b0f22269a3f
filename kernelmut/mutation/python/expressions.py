"""Build expressions from templates, with parentheses exactly where precedence needs them."""

from collections.abc import Mapping, Sequence
from functools import cache
from typing import Any, TypeVar

import libcst as cst

from kernelmut.mutation.python.tree import fields_of

_Listing = TypeVar("_Listing", cst.Call, cst.Tuple)

_LOOSEST, _CONDITIONAL, _OR, _AND, _NOT, _COMPARISON = range(6)
_UNARY, _POWER, _INTEGER, _ATOM = range(12, 16)
# The key is the operator's type for an operation, and the node's own type for any other expression.
_PRECEDENCE: dict[type[cst.CSTNode], int] = {
    **dict.fromkeys((cst.Tuple, cst.GeneratorExp, cst.Lambda, cst.NamedExpr, cst.Yield, cst.Await), _LOOSEST),
    cst.IfExp: _CONDITIONAL,
    cst.Or: _OR,
    cst.And: _AND,
    cst.Not: _NOT,
    cst.Comparison: _COMPARISON,
    cst.BitOr: 6,
    cst.BitXor: 7,
    cst.BitAnd: 8,
    **dict.fromkeys((cst.LeftShift, cst.RightShift), 9),
    **dict.fromkeys((cst.Add, cst.Subtract), 10),
    **dict.fromkeys((cst.Multiply, cst.Divide, cst.FloorDivide, cst.Modulo, cst.MatrixMultiply), 11),
    **dict.fromkeys((cst.Minus, cst.Plus, cst.BitInvert), _UNARY),
    cst.Power: _POWER,
    cst.Integer: _INTEGER,  # Looser than an atom, since `1.to(...)` does not parse.
}


def fill(template: str, parts: Mapping[str, cst.BaseExpression]) -> cst.BaseExpression:
    """The expression `template`, with each name in `parts` replaced by its node."""

    def substitute(node: Any) -> Any:
        if type(node) is cst.Name:
            return parts.get(node.value, node)
        changes: dict[str, object] = {}
        for field in fields_of(node.__class__):
            child = getattr(node, field)
            if isinstance(child, tuple | list):
                changes[field] = [substitute(item) for item in child]
            elif isinstance(child, cst.BaseExpression):
                changes[field] = fit(substitute(child), node, child)
            elif isinstance(child, cst.CSTNode):
                changes[field] = substitute(child)
        return node.with_changes(**changes) if changes else node

    filled: cst.BaseExpression = substitute(_parse(template))
    return filled


def fit(new: cst.BaseExpression, parent: cst.CSTNode, old: cst.CSTNode) -> cst.BaseExpression:
    """`new`, with parentheses only if precedence needs them where it replaces `old` under `parent`."""
    precedence = _precedence(new)
    if precedence < _ATOM and precedence < _required_precedence(parent, old):
        return parenthesise(new)
    return new.with_changes(lpar=(), rpar=()) if new.lpar else new


def parenthesise(node: cst.BaseExpression) -> cst.BaseExpression:
    """The expression in parentheses, unless it has them already."""
    return node if node.lpar else node.with_changes(lpar=[cst.LeftParen()], rpar=[cst.RightParen()])


def exchanged(listing: _Listing, first: cst.CSTNode, second: cst.CSTNode) -> _Listing:
    """A call or tuple in which two of its values have changed places."""
    field = "args" if isinstance(listing, cst.Call) else "elements"
    other = {first: second, second: first}
    items = [item.with_changes(value=other.get(item.value, item.value)) for item in getattr(listing, field)]
    return listing.with_changes(**{field: items})


def tuple_of(values: Sequence[cst.BaseExpression]) -> cst.Tuple:
    """A tuple of these expressions."""
    return cst.Tuple([cst.Element(value) for value in values])


@cache
def _parse(template: str) -> cst.BaseExpression:
    return cst.parse_expression(template)


def _precedence(node: cst.CSTNode) -> int:
    return _PRECEDENCE.get(type(getattr(node, "operator", node)), _ATOM)


def _required_precedence(parent: cst.CSTNode, child: cst.CSTNode) -> int:
    match parent:
        case cst.BinaryOperation(operator=cst.Power()):
            return _INTEGER if child is parent.left else _UNARY
        case cst.BinaryOperation() | cst.BooleanOperation():
            return _precedence(parent) + (child is parent.right)
        case cst.UnaryOperation():
            return _precedence(parent)
        case cst.Comparison() | cst.ComparisonTarget() | cst.StarredElement() | cst.StarredDictElement():
            return _COMPARISON + 1
        case cst.IfExp():
            return _CONDITIONAL if child is parent.orelse else _OR
        case cst.CompFor() | cst.CompIf():
            return _OR
        case cst.Attribute() | cst.Subscript() | cst.Call() | cst.Await():
            return _ATOM
        case cst.AssignTarget() | cst.Return() if isinstance(child, cst.Tuple) and not child.lpar:
            return _LOOSEST
    return _CONDITIONAL
