"""One name or term in the place of its neighbour, as after copying a line."""

import itertools

import libcst as cst

from kernelmut.mutation.python.calls import ACCESSES, Call
from kernelmut.mutation.python.context import Context
from kernelmut.mutation.python.expressions import exchanged
from kernelmut.mutation.python.launches import kernel_named
from kernelmut.mutation.python.patterns import (
    are_interchangeable,
    is_data,
    is_extent,
    is_filter_size,
    is_offset,
    is_operation,
    nearest_parameter,
    operand_pairs,
)
from kernelmut.mutation.python.tree import bindings, elements, name_of, names_in, walk
from kernelmut.mutation.python.usage import address_base
from kernelmut.mutation.rule import Changes, rule

_ONLINE = "for i in range(n_rows):\n    new = tl.maximum(total, x)\n    y = tl.exp(x - {})\n    total = new"
_HELPER = "@triton.jit\ndef moments(a, b):\n    return a - b, a * b\n"


def _offsets(address: cst.BaseExpression | None) -> list[str]:
    """The names in an address after the pointer that it starts from."""
    return names_in(address)[1:] if address else []


@rule(
    "indexing",
    on=["tl.load"],
    examples={"bias = tl.load(b_ptr + cols)": "bias = tl.load(y_ptr + cols)"},
    near_misses=["bias = tl.load(b_ptr + row)"],
)
def load_wrong_tensor(call: Call, code: Context) -> Changes:
    """A load is copied from the one above, and still reads that tensor."""
    loads = code.calls("tl.load")
    previous = next((first for first, second in itertools.pairwise(loads) if second.node is call.node), None)
    if not (previous and call.first and _offsets(call.first)):
        return
    if _offsets(call.first) == _offsets(previous.first):
        for own, other in zip(address_base(call.first), address_base(previous.first), strict=False):
            pointer = next(node for node in walk(call.first) if name_of(node) == own)
            yield pointer, cst.Name(other)


@rule(
    "semantic",
    on=[cst.Assign],
    examples={_ONLINE.format("new"): _ONLINE.format("total")},
    near_misses=["new = tl.maximum(total, x)\ny = tl.exp(x - new)\ntotal = new"],
)
def use_stale_state(node: cst.Assign, code: Context) -> Changes:
    """A tile is processed with the running maximum or mean from before it was updated."""
    old, new = name_of(node.targets[0].target), name_of(node.value)
    if not new or not is_data(node.value, code) or not code.is_carried(old, node):
        return
    for earlier in code.nodes[: code.nodes.index(node)]:
        if type(earlier) is cst.BinaryOperation and old not in names_in(earlier):
            operand = earlier.right.value if isinstance(earlier.right, cst.Subscript) else earlier.right
            if name_of(operand) == new:
                yield operand, cst.Name(old)
                return


@rule(
    "semantic",
    on=[cst.Assign],
    examples={_HELPER + "low, high = moments(x, y)": _HELPER + "high, low = moments(x, y)"},
    near_misses=["low, at = tl.max(x, 0, return_indices=True)"],
)
def swap_results(node: cst.Assign, code: Context) -> Changes:
    """Two results of a helper are unpacked in the wrong order."""
    target = node.targets[0].target
    if isinstance(target, cst.Tuple) and isinstance(node.value, cst.Call):
        for first, second in reversed(list(itertools.pairwise(elements(target)))):
            # Two tiles of one rank may still differ in their lengths, and would not compile.
            if code.can_replace(first, second) and sum(code.fact(first).shape) < 2:
                yield target, exchanged(target, first, second)
                return


@rule(
    "indexing",
    on=[cst.Call],
    examples={
        "@triton.jit\ndef at(M, N):\n    return M // N\ntl.load(x_ptr + at(n_rows, n_cols))": (
            "@triton.jit\ndef at(M, N):\n    return M // N\ntl.load(x_ptr + at(n_cols, n_rows))"
        )
    },
    near_misses=["tiles = tl.cdiv(n_rows, n_cols)"],
)
def swap_helper_sizes(node: cst.Call, code: Context) -> Changes:
    """A kernel hands two sizes to its helper in the wrong order."""
    call = code.read(node)
    helper = kernel_named(call.name, code)
    if helper is None:
        return
    for (first, a), (second, b) in itertools.pairwise(zip(helper.parameters, call.positional, strict=False)):
        are_sizes = (
            is_extent(a, code) and is_extent(b, code) and helper.constexprs.isdisjoint((first, second))
        )
        if are_sizes and not is_filter_size(a) and not are_interchangeable(first, second, helper):
            yield node, exchanged(node, a, b)
            return


@rule(
    "arithmetic",
    on=[cst.BinaryOperation],
    examples={
        "x = tl.load(x_ptr + n_rows)\nmean = x / n_cols": "x = tl.load(x_ptr + n_rows)\nmean = x / n_rows"
    },
    near_misses=["mean = total / n_cols", "y = x / scale"],
)
def divide_by_other_dimension(node: cst.BinaryOperation, code: Context) -> Changes:
    """A mean is divided by the size of an axis that it was not taken over."""
    if is_operation(node, cst.Divide) and is_data(node.left, code) and is_extent(node.right, code):
        extents = {other.value for other in code.names_used if is_extent(other, code)}
        if other := nearest_parameter(name_of(node.right), extents, code):
            yield node.right, other


@rule(
    "indexing",
    on=[cst.BinaryOperation],
    examples={"at = (row + cols) * col_stride": "at = row + cols * col_stride"},
    near_misses=["y = (x + y) * scale", "mask = cols < (row + 1) * BLOCK"],
)
def shift_paren(node: cst.BinaryOperation, code: Context) -> Changes:
    """A stride multiplies the last term of an index, and not the sum."""
    for index, stride in operand_pairs(node) if is_offset(node, code, cst.Multiply) else ():
        steps = code.fact(stride).fixed and not code.fact(index).fixed
        if steps and isinstance(index, cst.BinaryOperation) and is_operation(index, cst.Add):
            yield node, code.build("a + b * stride", a=index.left, b=index.right, stride=stride)


@rule(
    "semantic",
    on=[cst.Comparison],
    examples={"is_target = cols == row": "is_target = cols != row", "kept = x != 0": "kept = x == 0"},
    near_misses=["even = n_cols % 2 == 0", "while tl.atomic_cas(y_ptr, 0, 1) == 1:\n    pass"],
)
def invert_equality(node: cst.Comparison, code: Context) -> Changes:
    """A test for the target, the maximum or an ignored label picks out everything else."""
    target = node.comparisons[0]
    template = {cst.Equal: "a != b", cst.NotEqual: "a == b"}.get(type(target.operator))
    polls = any(code.call(inner, *ACCESSES) for inner in walk(node)) and type(code.parents[node]) is cst.While
    if template and len(node.comparisons) == 1 and not code.fact(node).fixed and not polls:
        yield node, code.build(template, a=node.left, b=target.comparator)


@rule(
    "indexing",
    on=[cst.BinaryOperation],
    examples={"at = row.to(tl.int64) * n_rows * n_cols": "at = (row * n_rows * n_cols).to(tl.int64)"},
    near_misses=[
        "at = (row * n_cols).to(tl.int64)",
        "rows = row.to(tl.int64) * BLOCK + cols\nat = rows * n_cols",
    ],
)
def widen_too_late(node: cst.BinaryOperation, code: Context) -> Changes:
    """An offset is cast to 64 bits only after the product that overflows."""
    cast = code.call(node.left, "tl.cast")
    dtype = cast and cast.get("dtype")
    if not (cast and cast.first and dtype and code.names.resolve(dtype) == "tl.int64"):
        return
    product, whole = cast.first, node.left
    while isinstance(outer := code.parents[whole], cst.BinaryOperation) and outer.left is whole:
        if not is_offset(outer, code, cst.Multiply):
            break
        product, whole = code.build("a * b", a=product, b=outer.right), outer
    # The index of a row does not overflow. Its product with a stride would, and that stays wide.
    if whole is not node.left and not _is_scaled_later(whole, code):
        yield whole, code.build("x.to(dtype)", x=product, dtype=dtype)


def _is_scaled_later(node: cst.CSTNode, code: Context) -> bool:
    names = {name_of(target) for outer in code.ancestors(node) for target, _ in bindings(outer)} - {""}
    products = (other for other in code.nodes if is_operation(other, cst.Multiply))
    return any(names.intersection(names_in(product)) for product in products)
