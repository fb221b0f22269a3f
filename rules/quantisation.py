"""Slips in making low-bit codes, and in turning them back into values."""

import libcst as cst

from kernelmut.mutation.python.calls import EXTREMES, Call
from kernelmut.mutation.python.context import Context
from kernelmut.mutation.python.loads import ZERO_POINT_NAME, load_of, reads
from kernelmut.mutation.python.patterns import comes_from, definition, is_operation, number, operand_pairs
from kernelmut.mutation.python.tree import name_of, names_in
from kernelmut.mutation.rule import Changes, Scope, rule

_NIBBLE = 0xF
_ROUNDINGS = frozenset({"round", "rint", "nearbyint", "llrint", "llround"})
_OTHER_LIMITS = {127.0: 128, 448.0: 240}
_PACKED = "b = tl.load(x_ptr + cols)\n"
_ZERO_POINT = "zp = tl.load(zeros_ptr + cols)\n"
_NOT_PACKED = ["lane = cols & 15", "tile = cols >> 4"]


def _masked_word(node: cst.CSTNode, code: Context) -> cst.BaseExpression | None:
    """The `word` of `word & 0xF`, if it comes from memory or is a helper's argument."""
    if type(node) is not cst.BinaryOperation or not is_operation(node, cst.BitAnd):
        return None
    word = next((word for word, mask in operand_pairs(node) if number(mask, code) == _NIBBLE), None)
    if word is None:
        return None
    is_argument = not code.calls("tl.load") and not code.parameters.keys().isdisjoint(names_in(word))
    return word if is_argument or comes_from(word, code, "tl.load") else None


@rule(
    "indexing",
    on=[cst.BinaryOperation],
    examples={
        _PACKED + "q = (b >> shifts) & 0xF": _PACKED + "q = (b >> (shifts ^ 4)) & 0xF",
        _PACKED + "low = b & 15": _PACKED + "low = b >> 4 & 15",
    },
    near_misses=_NOT_PACKED,
)
def swap_nibbles(node: cst.BinaryOperation, code: Context) -> Changes:
    """A 4-bit code is read from the other half of its byte."""
    if word := _masked_word(node, code):
        shifted = definition(word, code)
        if isinstance(shifted, cst.BinaryOperation) and is_operation(shifted, cst.RightShift):
            yield shifted.right, code.build("shift ^ 4", shift=shifted.right)
        else:
            yield word, code.build("word >> 4", word=word)


@rule(
    "semantic",
    on=[cst.BinaryOperation],
    examples={_PACKED + "q = (b >> shifts) & 0xF": _PACKED + "q = b >> shifts"},
    near_misses=_NOT_PACKED,
)
def drop_nibble_mask(node: cst.BinaryOperation, code: Context) -> Changes:
    """A 4-bit code keeps the bits above it, which are other codes or copies of the sign."""
    if word := _masked_word(node, code):
        yield node, word


@rule(
    "semantic",
    on=[cst.BinaryOperation],
    examples={_PACKED + "q = b & 0xF": _PACKED + "q = (b & 0xF ^ 8) - 8"},
    near_misses=_NOT_PACKED,
)
def read_nibble_as_signed(node: cst.BinaryOperation, code: Context) -> Changes:
    """An unsigned 4-bit code is read as two's complement, which codes below 8 hide."""
    if _masked_word(node, code):
        yield node, code.build("(nibble ^ 8) - 8", nibble=node)


def _subtracts_zero_point(node: cst.BinaryOperation, code: Context) -> bool:
    if not is_operation(node, cst.Subtract) or is_operation(node.right, cst.Multiply):
        return False
    if load := load_of(node.right, code):
        return reads(load, ZERO_POINT_NAME, code)
    is_named = any(map(ZERO_POINT_NAME.search, names_in(node.right)))
    return is_named and comes_from(node.right, code, "tl.load")


@rule(
    "arithmetic",
    on=[cst.BinaryOperation],
    examples={_ZERO_POINT + "w = (x - zp) * scale": _ZERO_POINT + "w = (x - (zp + 1)) * scale"},
    near_misses=["w = (x - y) * scale"],
)
def shift_zero_point(node: cst.BinaryOperation, code: Context) -> Changes:
    """One is added to a zero point, as for the GPTQ checkpoints that store it less one."""
    if _subtracts_zero_point(node, code):
        yield node.right, code.build("zero + 1", zero=node.right)


@rule(
    "semantic",
    on=[cst.BinaryOperation],
    examples={
        _PACKED + _ZERO_POINT + "w = (b & 15) - zp": _PACKED + _ZERO_POINT + "w = (b & 15) - 8",
    },
    near_misses=[_ZERO_POINT + "w = x - zp"],
)
def assume_symmetric_codes(node: cst.BinaryOperation, code: Context) -> Changes:
    """The zero point of 4-bit codes is taken to be 8, which symmetric quantisation hides."""
    if _subtracts_zero_point(node, code) and any(_masked_word(other, code) for other in code.nodes):
        yield node.right, cst.Integer("8")


@rule(
    "precision",
    on=[cst.Call],
    examples={
        "q = tl.floor(x / scale + 0.5).to(tl.int8)": "q = (x / scale).to(tl.int8)",
        "q = tl.extra.cuda.libdevice.rint(x).to(tl.int8)": "q = x.to(tl.int8)",
    },
    near_misses=["q = tl.floor(x / scale)"],
)
def truncate_for_round(node: cst.Call, code: Context) -> Changes:
    """A value is not rounded, so the cast to an integer cuts it towards zero."""
    if unrounded := _unrounded(code.read(node), code):
        yield node, unrounded


def _unrounded(call: Call, code: Context) -> cst.BaseExpression | None:
    """The operand of a call that rounds to the nearest integer."""
    function = call.node.func
    name = function.attr.value if isinstance(function, cst.Attribute) else name_of(function)
    if len(call.positional) != 1:
        return None
    [operand] = call.positional
    if name == "floor" and isinstance(operand, cst.BinaryOperation) and is_operation(operand, cst.Add):
        return next((kept for kept, half in operand_pairs(operand) if number(half, code) == 0.5), None)
    return operand if name in _ROUNDINGS else None


@rule(
    "precision",
    on=[cst.Float, cst.Integer],
    scope=Scope.KERNEL | Scope.MODULE,
    examples={"FACTOR = 448.0": "FACTOR = 240.0", "FACTOR = min(x, 127)": "FACTOR = min(x, 128)"},
    near_misses=["FACTOR = 127", "FACTOR = 65504.0"],
)
def wrong_code_limit(node: cst.Float | cst.Integer, code: Context) -> Changes:
    """The largest code is that of another format: 128 for int8, or 240 for an fp8 that reaches 448."""
    limit = _OTHER_LIMITS.get(node.evaluated_value)
    if limit is None:
        return
    parent = code.parents[node]
    if isinstance(node, cst.Float):
        yield node, cst.Float(f"{limit}.0")
    elif is_operation(parent, cst.Divide) or code.call(code.parents.get(parent), *EXTREMES, "tl.clamp"):
        yield node, cst.Integer(str(limit))
