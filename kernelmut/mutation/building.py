"""Build expressions from templates, with parentheses exactly where precedence needs them."""

from collections.abc import Mapping
from functools import cache
from typing import Any

import libcst as cst

from kernelmut.mutation.tree import code_fields

_LOOSEST, _CONDITIONAL, _OR, _AND, _NOT, _COMPARISON = range(6)
_UNARY, _POWER, _INTEGER, _ATOM = range(12, 16)
_OPERATORS: dict[type[cst.CSTNode], int] = {
    cst.Or: _OR,
    cst.And: _AND,
    cst.Not: _NOT,
    cst.BitOr: 6,
    cst.BitXor: 7,
    cst.BitAnd: 8,
    **dict.fromkeys((cst.LeftShift, cst.RightShift), 9),
    **dict.fromkeys((cst.Add, cst.Subtract), 10),
    **dict.fromkeys((cst.Multiply, cst.Divide, cst.FloorDivide, cst.Modulo, cst.MatrixMultiply), 11),
    **dict.fromkeys((cst.Minus, cst.Plus, cst.BitInvert), _UNARY),
    cst.Power: _POWER,
}


def fill(template: str, parts: Mapping[str, cst.BaseExpression]) -> cst.BaseExpression:
    """The expression `template`, with each name in `parts` replaced by its node."""

    def substitute(node: Any) -> Any:
        if isinstance(node, cst.Name):
            return parts.get(node.value, node)
        changes: dict[str, object] = {}
        for field in code_fields(node):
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
    """`new`, parenthesised only if it must be to take the place of `old` under `parent`."""
    if _precedence(new) < _required_precedence(parent, old):
        return parenthesise(new)
    return new.with_changes(lpar=(), rpar=()) if new.lpar else new


def parenthesise(node: cst.BaseExpression) -> cst.BaseExpression:
    return node if node.lpar else node.with_changes(lpar=[cst.LeftParen()], rpar=[cst.RightParen()])


@cache
def _parse(template: str) -> cst.BaseExpression:
    return cst.parse_expression(template)


def _precedence(node: cst.CSTNode) -> int:
    match node:
        case cst.BinaryOperation() | cst.BooleanOperation() | cst.UnaryOperation():
            return _OPERATORS[type(node.operator)]
        case cst.Comparison():
            return _COMPARISON
        case cst.IfExp():
            return _CONDITIONAL
        case cst.Tuple() | cst.GeneratorExp() | cst.Lambda() | cst.NamedExpr() | cst.Yield() | cst.Await():
            return _LOOSEST
        case cst.Integer():
            return _INTEGER  # Looser than an atom, since `1.to(...)` does not parse.
    return _ATOM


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
    return _CONDITIONAL
