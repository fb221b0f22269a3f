"""Match expressions against patterns, and build new ones with the parentheses that they need.

Patterns and templates are C++ expressions, in which each single capital letter stands for an expression.
"""

import math
import re
from collections.abc import Iterator
from functools import cache
from typing import NamedTuple, TypeAlias

from kernelmut.mutation.cuda.tree import Node, parse, tokens_of

_BINARY = ("||", "&&", "|", "^", "&", "== !=", "< <= > >=", "<< >>", "+ -", "* / %")
_ASSIGNMENT = 1
_OF_OPERATOR = {op: level for level, ops in enumerate(_BINARY, _ASSIGNMENT + 1) for op in ops.split()}
_PREFIX = max(_OF_OPERATOR.values()) + 1
_ATOM = _PREFIX + 1
_OF_TYPE = {
    "comma_expression": 0,
    "assignment_expression": _ASSIGNMENT,
    "conditional_expression": _ASSIGNMENT,
    **dict.fromkeys(("unary_expression", "pointer_expression", "cast_expression"), _PREFIX),
    "update_expression": _PREFIX,
}
_NUMBER = re.compile(r"(-?0x[\da-f]+|[-+.\de]+)[ful]*")


class Fragment(NamedTuple):
    """New code, and the precedence of its outermost operator."""

    text: str
    precedence: int


Code: TypeAlias = Node | Fragment | str
"""Code to put somewhere. A string is put there as it is."""
Changes: TypeAlias = Iterator[tuple[Node, Code]]
"""What a rule yields: pairs of a node and its replacement. Each pair is one edit."""


def match(node: Node, *patterns: str) -> dict[str, Node]:
    """What the letters of the first matching pattern stand for; empty if none matches.

    Parentheses are ignored, and numbers are compared by value.
    """
    for pattern in patterns:
        found: dict[str, Node] = {}
        if _matches(node, _parsed(pattern), found):
            return found
    return {}


def build(template: str, **parts: Code) -> Fragment:
    """The template, with each letter replaced by its part."""
    root = _parsed(template)
    text, at = "", root.start
    for node in root.walk():
        if not node.children and node.text in parts:
            text += root.source[at : node.start] + fitted(parts[node.text], node)
            at = node.end
    return Fragment(text + root.source[at : root.end], _precedence(root))


def fitted(code: Code, place: Node) -> str:
    """The text that puts `code` in the place of a node."""
    if isinstance(code, str):
        text = code
    else:
        precedence = code.precedence if isinstance(code, Fragment) else _precedence(code)
        text = f"({code.text})" if precedence < _least_precedence(place) else code.text
    # Without a space, `a-` before `-b`, or `return` before `x`, would become other tokens.
    joint = place.source[place.start - 1 : place.start] + text[:1]
    return f" {text}" if re.fullmatch(r"\w\w|--|\+\+|&&|/\*", joint) else text


def with_operator(node: Node, op: str) -> Fragment:
    """A binary expression or an assignment with another operator, in the same layout."""
    left, right = node["left"], node["right"]
    slots = _parsed(f"A {op} B")
    between = node.source[left.end : right.start].replace(node.op, op, 1)
    gap = " " if between.endswith(op) and right.text[0] in "+-*&" else ""
    text = fitted(left, slots["left"]) + between + gap + fitted(right, slots["right"])
    return Fragment(text, _precedence(slots))


def swapped(first: Node, second: Node) -> tuple[Node, str]:
    """The change that exchanges two nodes, of which `first` comes earlier."""
    common = next(node for node in first.ancestors() if node.holds(second))
    text = fitted(second, first) + first.source[first.end : second.start] + fitted(first, second)
    return common.part(first.start, second.end), text


def same(first: Node, second: Node) -> bool:
    """Whether two expressions are spelt alike."""
    return tokens_of(first.bare.text) == tokens_of(second.bare.text)


def number(node: Node) -> float | None:
    """The value of a literal, which may have a sign."""
    node = node.bare
    if node.op == "unary-":
        value = number(node["argument"])
        return None if value is None else -value
    found = node.type == "number_literal" and _NUMBER.fullmatch(node.text.lower().replace("'", ""))
    if not found:
        return None
    try:
        value = int(found[1], 16) if "x" in found[1] else float(found[1])
    except ValueError:
        return None
    return None if abs(value) == math.inf else value


def operands(node: Node, *ops: str) -> list[Node]:
    """The operands of a chain of these operators, such as the terms of a sum. Parentheses end the chain."""
    found = []
    while node.type == "binary_expression" and node.op in ops:
        found.append(node["right"])
        node = node["left"]
    return [node, *reversed(found)]


def other_operand(operand: Node) -> Node:
    """The operand on the other side of a binary operator."""
    return operand.user["right" if operand.outer.role == "left" else "left"]


@cache
def _parsed(expression: str) -> Node:
    statement = parse(f"int f() {{ return ({expression}); }}").first["body"].first
    return statement.first.first


def _matches(node: Node, pattern: Node, found: dict[str, Node]) -> bool:
    pattern = pattern.bare
    if len(letter := pattern.name) == 1 and letter.isupper():
        return bool(node) and (found.setdefault(letter, node) is node or same(found[letter], node))
    node = node.bare
    if pattern.type == "number_literal":
        return number(node) == number(pattern)
    if (node.type, node.op, len(node.children)) != (pattern.type, pattern.op, len(pattern.children)):
        return False
    if not pattern.children:
        return node.text == pattern.text
    return all(_matches(own, its, found) for own, its in zip(node.children, pattern.children, strict=True))


def _precedence(node: Node) -> int:
    if node.type == "binary_expression":
        return _OF_OPERATOR.get(node.op, _ASSIGNMENT)
    return _OF_TYPE.get(node.type, _ATOM)


def _least_precedence(place: Node) -> int:
    """The lowest precedence that can stand in a node's place without parentheses."""
    parent = place.parent
    if parent.type == "binary_expression":
        return _precedence(parent) + (place.role == "right")
    if parent.type == "conditional_expression":
        return _ASSIGNMENT + (place.role == "condition")
    if _precedence(parent) == _PREFIX:
        return _PREFIX
    return _ATOM if place.role in ("argument", "function") else 0
