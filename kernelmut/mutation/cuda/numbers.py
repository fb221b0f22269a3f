"""Recognise and write the float constants of CUDA code."""

import re

from kernelmut.mutation.cuda.expressions import number
from kernelmut.mutation.cuda.patterns import without_casts
from kernelmut.mutation.cuda.tree import Node

_LARGEST_EPSILON = 1e-4
_SMALLEST_EXTREME = 1e8
_EXTREME = re.compile(
    r"-?\s*(INFINITY|(FLT|DBL)_MAX|CUDART_INF(_F)?|HUGE_VALF?|.*numeric_limits.*::(infinity|max|lowest)\(\))"
)


def is_epsilon(node: Node) -> bool:
    """Whether an expression is a tiny constant, or is named like one."""
    node = without_casts(node)
    return 0 < (number(node) or 0) <= _LARGEST_EPSILON or "eps" in node.name.lower().replace("steps", "")


def is_extreme(node: Node) -> bool:
    """Whether an expression is an infinity of either sign, or a huge constant that stands in for one."""
    node = without_casts(node)
    is_huge = abs(number(node) or 0) >= _SMALLEST_EXTREME and "x" not in node.text.lower()
    return is_huge or (node.type != "binary_expression" and bool(_EXTREME.fullmatch(node.text)))


def float_literal(value: float, like: Node, digits: int = 6) -> str:
    """A literal for a value, with the suffix of another literal."""
    return repr(float(f"{value:.{digits}g}")) + "f" * like.text.lower().endswith("f")
