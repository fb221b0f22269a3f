"""Faults in what an autograd Function saves and returns, and in the formulas of derivatives."""

import itertools
import re
import textwrap

import libcst as cst

from kernelmut.mutation.python.calls import Call
from kernelmut.mutation.python.context import Context
from kernelmut.mutation.python.expressions import exchanged
from kernelmut.mutation.python.launches import ALLOCATIONS
from kernelmut.mutation.python.patterns import definition, is_data, is_operation, number
from kernelmut.mutation.python.tree import elements, name_of
from kernelmut.mutation.rule import Changes, Scope, rule

_SUMS = "dw = w_parts.sum(0)\ndb = b_parts.sum(0)\n"
# What a backward pass would use for an option of such a name, had it never been saved.
_DEFAULTS = {r"causal|^(is|has|use)_": "False", r"scale": "1.0", r"eps": "0.0", r"(index|idx)$": "-100"}
_METADATA = frozenset({"shape", "dtype", "device", "ndim", "size", "stride", "numel", "dim", "is_contiguous"})


def _forward(body: str) -> str:
    return "def forward(ctx, x, scale, causal):\n" + textwrap.indent(body, "    ")


def _backward(body: str) -> str:
    return "def backward(ctx, dy):\n" + textwrap.indent(body, "    ")


def _inputs(method: str, code: Context) -> list[str]:
    """The parameters after the context, if the function is this method of an autograd Function."""
    names = list(code.parameters)
    is_method = code.function and code.function.name.value == method and names[:1] == ["ctx"]
    return names[1:] if is_method else []


def _gradients(node: cst.Return, code: Context) -> list[cst.BaseExpression]:
    results = elements(node.value) if _inputs("backward", code) else []
    plain = (result for result in results if type(code.parents[result]) is cst.Element)
    return [result for result in plain if name_of(result) != "None"]


def _maker(gradient: cst.BaseExpression, code: Context) -> Call | None:
    """The call that made a gradient, before any cast."""
    cast = code.call(gradient, ".to")
    made = definition(cast.positional[0] if cast else gradient, code)
    return code.read(made) if isinstance(made, cst.Call) else None


def _measured(code: Context) -> set[str]:
    """The tensors whose shape is unpacked, so that none of another rank can stand in for them."""
    unpacked = (
        node.value for node in code.nodes if type(node) is cst.Assign and elements(node.targets[0].target)
    )
    return {name_of(shape.value) for shape in unpacked if isinstance(shape, cst.Attribute)}


@rule(
    "semantic",
    on=[cst.Return],
    scope=Scope.HOST,
    examples={_backward("return dx, dw, None"): _backward("return dx, None, None")},
    near_misses=[_backward("return dx, None"), _forward("return x, y")],
)
def drop_gradient(node: cst.Return, code: Context) -> Changes:
    """A later input, such as a weight, gets no gradient, which a test of the first input's alone hides."""
    for gradient in _gradients(node, code)[1:]:
        yield gradient, cst.Name("None")


@rule(
    "semantic",
    on=[cst.Return],
    scope=Scope.HOST,
    examples={_backward(_SUMS + "return dx, dw, db"): _backward(_SUMS + "return dx, db, dw")},
    near_misses=[_backward(_SUMS + "return dx, dw")],
)
def swap_gradients(node: cst.Return, code: Context) -> Changes:
    """Two gradients of one shape are returned in another order than their inputs came in."""
    pair = _gradients(node, code)[-2:]
    # Autograd refuses a gradient of another shape, so the two must have been made in the same way.
    makers = [_maker(gradient, code) for gradient in pair]
    if isinstance(node.value, cst.Tuple) and len(pair) == 2 and makers[0] and makers[1]:
        models = {name_of(maker.first) for maker in makers if maker}
        if makers[0].name == makers[1].name and (len(models) == 1 or models.isdisjoint(_measured(code))):
            yield node.value, exchanged(node.value, *pair)


@rule(
    "semantic",
    on=[cst.Name],
    scope=Scope.HOST,
    examples={
        _backward("n = dy.numel()\nrun(dy, n)"): _backward("n = dy.numel()\nrun(torch.ones_like(dy), n)")
    },
    near_misses=[_forward("run(x)")],
)
def ignore_upstream_gradient(node: cst.Name, code: Context) -> Changes:
    """A backward pass takes its incoming gradient to be all ones, which `y.sum().backward()` hides."""
    if node.value not in _inputs("backward", code):
        return
    for use in (other for other in code.nodes if name_of(other) == node.value):
        parent = code.parents[use]
        is_read = type(parent) is cst.Attribute and parent.attr.value not in _METADATA
        if type(parent) is cst.Arg:
            is_read = not code.read(cst.ensure_type(code.parents[parent], cst.Call)).name.endswith("_like")
        if is_read or type(parent) is cst.BinaryOperation:
            if use is node:
                yield node, code.build("torch.ones_like(x)", x=node)
            return


@rule(
    "semantic",
    on=[".save_for_backward"],
    scope=Scope.HOST,
    examples={
        _forward("y = run(x)\nctx.save_for_backward(y)\nreturn y"): _forward(
            "y = run(x)\nctx.save_for_backward(x)\nreturn y"
        ),
        _forward("y = torch.empty_like(x)\nctx.save_for_backward(x)\nreturn y"): _forward(
            "y = torch.empty_like(x)\nctx.save_for_backward(y)\nreturn y"
        ),
    },
    near_misses=[_forward("y = torch.empty(1)\nctx.save_for_backward(x)\nreturn y")],
)
def save_wrong_tensor(call: Call, code: Context) -> Changes:
    """The input is saved where the derivative is a formula of the output, or the reverse."""
    inputs = _inputs("forward", code)
    results = [name_of(node.value) for node in code.nodes if type(node) is cst.Return]
    if not inputs or len(results) != 1 or not results[0]:
        return
    saved = {name_of(tensor): tensor for tensor in call.positional[1:]}
    output, first = results[0], inputs[0]
    if output in saved:
        yield saved[output], cst.Name(first)
    elif first in saved and _is_shaped_like(output, first, call, code):
        yield saved[first], cst.Name(output)


def _is_shaped_like(output: str, model: str, before: Call, code: Context) -> bool:
    earlier = code.nodes[: code.nodes.index(before.node)]
    values = (value for value in code.assignments.get(output, []) if value in earlier)
    copies = (code.call(value, "torch.empty_like", "torch.zeros_like") for value in values)
    return any(copy and name_of(copy.first) == model for copy in copies)


@rule(
    "semantic",
    on=[cst.Assign],
    scope=Scope.HOST,
    examples={
        _backward("x, mean, rstd = ctx.saved_tensors"): _backward("x, rstd, mean = ctx.saved_tensors"),
    },
    near_misses=[_backward("(x,) = ctx.saved_tensors")],
)
def swap_saved_tensors(node: cst.Assign, code: Context) -> Changes:
    """A backward pass unpacks its tensors in another order than they were saved in."""
    target = node.targets[0].target
    if isinstance(target, cst.Tuple) and code.names.resolve(node.value) == "ctx.saved_tensors":
        # These give a gradient its shape, and autograd would refuse another.
        models = _measured(code) | {name_of(call.first) for call in code.calls(*ALLOCATIONS)}
        pairs = [
            pair for pair in itertools.pairwise(elements(target)) if models.isdisjoint(map(name_of, pair))
        ]
        yield from ((target, exchanged(target, *pair)) for pair in pairs[-1:])


@rule(
    "semantic",
    on=[cst.Assign],
    scope=Scope.HOST,
    examples={
        _forward("ctx.scale = scale"): _forward("ctx.scale = 1.0"),
        _forward("ctx.causal = causal"): _forward("ctx.causal = False"),
    },
    near_misses=[_forward("ctx.shape = x.shape")],
)
def forget_saved_option(node: cst.Assign, code: Context) -> Changes:
    """The backward pass runs with the default of a scale or flag, not with what the forward pass had."""
    owner, _, option = code.names.resolve(node.targets[0].target).partition(".")
    if owner == "ctx" and _inputs("forward", code):
        defaults = [default for pattern, default in _DEFAULTS.items() if re.search(pattern, option)]
        yield from ((node.value, code.build(default)) for default in defaults[:1])


@rule(
    "arithmetic",
    on=[cst.BinaryOperation],
    examples={"dx = y * x * (1.0 - x)": "dx = y * x * x"},
    near_misses=["y = x - 1.0", "y = 2.0 - x"],
)
def drop_complement(node: cst.BinaryOperation, code: Context) -> Changes:
    """A probability stands in for its complement, as in the derivative of a sigmoid or of tanh."""
    if is_operation(node, cst.Subtract) and number(node.left, code) == 1 and is_data(node.right, code):
        yield node, node.right
