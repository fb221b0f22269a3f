"""Decide whether a harmless rewrite may change the last bit of a float."""

import functools
import re

from kernelmut.mutation.cuda.context import Context
from kernelmut.mutation.cuda.expressions import match
from kernelmut.mutation.cuda.loops import in_header
from kernelmut.mutation.cuda.tree import NOTHING, Node
from kernelmut.mutation.cuda.value_types import COMPARISONS

_ROUNDING = re.compile(r"(floor|ceil|round|rint|trunc|nearbyint|fmod|l?lrint|l?lround|signbit)f?|__float\w+")
_EXPONENTIAL = re.compile(r"(__)?exp2?f?")


def may_round_otherwise(node: Node, code: Context) -> bool:
    """Whether no device function of the source can turn a last bit into a large difference."""
    return not in_header(node) and not _is_sensitive(tuple(code.device_code))


@functools.lru_cache(maxsize=4)
def _is_sensitive(device_code: tuple[Context, ...]) -> bool:
    tests = (_becomes_integer, _decides, _cancels)
    return any(test(node, code) for code in device_code for node in code.nodes for test in tests)


def _becomes_integer(node: Node, code: Context) -> bool:
    if node.callee:
        value = node.arguments[0] if len(node.arguments) == 1 else NOTHING
    else:
        value = node["value"] or (node["right"] if node.type == "assignment_expression" else NOTHING)
    is_converted = code.is_float(value) and code.is_integer(node["declarator"] or node)
    return is_converted or bool(_ROUNDING.fullmatch(node.callee))


def _decides(node: Node, code: Context) -> bool:
    """Whether a comparison of floats tests for equality, or picks an index as an argmax does."""
    if node.op not in COMPARISONS or not (code.is_float(node["left"]) or code.is_float(node["right"])):
        return False
    branch = node.enclosing("if_statement", "conditional_expression")
    picks_index = any(each.op in ("=", "+=", "++") and code.is_integer(each) for each in branch.walk())
    return node.op in ("==", "!=") or picks_index or code.is_integer(branch)


def _cancels(node: Node, code: Context) -> bool:
    """Whether a difference relies on both of its sides being rounded alike.

    A softmax that computes its scores twice overflows if a large score exceeds its own maximum by one bit.
    A variance that is computed in one pass can turn negative.
    """
    if node.op != "-" or not code.is_float(node):
        return False
    return bool(_EXPONENTIAL.fullmatch(node.enclosing("call_expression").callee) or match(node, "S - M * M"))
