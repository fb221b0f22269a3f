"""Slips in the sizes, strides, tensors and options that a launcher hands on."""

import itertools

import libcst as cst

from kernelmut.mutation.python.calls import LAUNCH, RANGES, Call
from kernelmut.mutation.python.context import Context
from kernelmut.mutation.python.expressions import exchanged
from kernelmut.mutation.python.launches import (
    WRITES,
    accessed,
    allocation_of,
    arguments_by_parameter,
    function_named,
    kernel_named,
    launch_of,
)
from kernelmut.mutation.python.patterns import (
    are_interchangeable,
    comes_from,
    factors,
    is_epsilon,
    is_extent,
    is_filter_size,
    number,
    sources_of,
)
from kernelmut.mutation.python.tree import bindings, elements, name_of
from kernelmut.mutation.python.usage import address_base
from kernelmut.mutation.python.value_kinds import ValueKind
from kernelmut.mutation.rule import Changes, Scope, rule

_VIEWS = (".view", ".reshape")
_LIBRARIES = ("torch.", "triton.", "tl.", "math.", "einops.", "functools.", "warnings.")


def _is_shape(node: cst.CSTNode, code: Context) -> bool:
    """Whether a node is `x.shape` or `x.size()`."""
    if size := code.call(node, ".size"):
        return len(size.positional) == 1
    return isinstance(node, cst.Attribute) and node.attr.value == "shape"


def _unpacked_sizes(code: Context) -> set[str]:
    shapes = (node for node in code.nodes if type(node) is cst.Assign and _is_shape(node.value, code))
    return {name_of(size) for shape in shapes for size in elements(shape.targets[0].target)} - {"", "_"}


def _index_tensors(kernel: Context) -> set[str]:
    """The pointers through which a kernel loads positions rather than values."""
    pairs = (pair for node in kernel.nodes for pair in bindings(node))
    loads = (
        kernel.call(value, "tl.load") for target, value in pairs if kernel.kind(target) is ValueKind.INDEX
    )
    return {name for load in loads if load for name in address_base(load.first)}


def _may_be_strided(tensor: cst.BaseExpression, code: Context) -> bool:
    name = name_of(tensor)
    return not allocation_of(name, code) and not comes_from(tensor, code, ".contiguous")


@rule(
    "indexing",
    on=[LAUNCH],
    scope=Scope.HOST,
    examples={
        "@triton.jit\ndef tile(p, M, N):\n    tl.load(p + M * 2 + N)\ntile[(1,)](x, n_rows, n_cols)": (
            "@triton.jit\ndef tile(p, M, N):\n    tl.load(p + M * 2 + N)\ntile[(1,)](x, n_cols, n_rows)"
        )
    },
    near_misses=["kernel[(1,)](x, y, n_rows, n_cols)"],
)
def swap_size_arguments(call: Call, code: Context) -> Changes:
    """Two sizes reach a kernel in the wrong order, which square shapes hide."""
    launch = launch_of(call, code)
    if launch is None:
        return
    kernel = launch.kernel
    sizes = {node.value for node in kernel.names_used if is_extent(node, kernel)} - kernel.constexprs
    # Most filters are square. A loop that ran to another axis's size could take a thousand times as long.
    sizes -= {node.value for node in kernel.names_used if is_filter_size(node)}
    sizes -= {name_of(part) for loop in kernel.calls(*RANGES) for part in sources_of(loop.node, kernel)}
    for first, second in reversed(list(itertools.pairwise(launch.arguments))):
        if {first, second} <= sizes and not are_interchangeable(first, second, kernel):
            yield call.node, exchanged(call.node, launch.arguments[first], launch.arguments[second])
            return


@rule(
    "semantic",
    on=[LAUNCH],
    scope=Scope.HOST,
    examples={"kernel[(1,)](x, y)": "kernel[(1,)](y, x)"},
    near_misses=["kernel[(1,)](x, None)", "imported[(1,)](x, y)"],
)
def swap_tensor_arguments(call: Call, code: Context) -> Changes:
    """Two inputs, such as a weight and a bias, reach a kernel in the wrong order."""
    launch = launch_of(call, code)
    if launch is None:
        return
    kernel = launch.kernel
    optional = {name_of(node.left) for node in kernel.nodes if type(node) is cst.Comparison}
    inputs = accessed(kernel, "tl.load") - accessed(kernel, *WRITES) - optional - _index_tensors(kernel)
    for pair in reversed(list(itertools.pairwise(launch.arguments))):
        first, second = (launch.arguments[parameter] for parameter in pair)
        if set(pair) <= inputs and "None" not in (name_of(first), name_of(second)):
            yield call.node, exchanged(call.node, first, second)
            return


@rule(
    "indexing",
    on=[cst.Subscript, ".size"],
    scope=Scope.HOST,
    examples={"n = x.shape[1]": "n = x.shape[0]", "n = x.size(-1)": "n = x.size(0)"},
    near_misses=["n = x.shape[0]", "leading = x.shape[:-1]", "x = x.view(-1, x.shape[-1])"],
)
def wrong_shape_axis(site: cst.Subscript | Call, code: Context) -> Changes:
    """A size is read from the first axis rather than from its own."""
    axis = None
    if isinstance(site, Call):
        axis = site.positional[-1]
    elif _is_shape(site.value, code) and isinstance(index := site.slice[0].slice, cst.Index):
        axis = index.value
    # A view of the wrong size would raise.
    if axis and number(axis, code) and not any(code.call(outer, *_VIEWS) for outer in code.ancestors(axis)):
        yield axis, cst.Integer("0")


@rule(
    "indexing",
    on=[cst.Assign],
    scope=Scope.HOST,
    examples={"n, h, w = x.shape\nrun(h, w)": "n, w, h = x.shape\nrun(h, w)"},
    near_misses=["n, h, w = x.shape\nrun(h * w)", "n, *rest = x.shape"],
)
def swap_unpacked_sizes(node: cst.Assign, code: Context) -> Changes:
    """A shape is unpacked with its last two sizes, such as height and width, the wrong way round."""
    # Autograd would refuse the gradients' shapes.
    if "ctx" in code.parameters:
        return
    target = node.targets[0].target
    if isinstance(target, cst.Tuple) and len(target.elements) > 1 and _is_shape(node.value, code):
        first, second = elements(target)[-2:]
        plain = all(type(element) is cst.Element for element in target.elements)
        if (
            plain
            and not is_filter_size(second)
            and not are_interchangeable(name_of(first), name_of(second), code)
        ):
            yield target, exchanged(target, first, second)


@rule(
    "boundary",
    on=[cst.Assign],
    scope=Scope.HOST,
    examples={"h, w = x.shape\nn = h * w": "h, w = x.shape\nn = h", "n = x.numel()": "n = x.shape[0]"},
    near_misses=["h, w = x.shape\nn = 2 * w"],
)
def undercount_elements(node: cst.Assign, code: Context) -> Changes:
    """A flattened size misses a dimension, which inputs of a lower rank hide."""
    value = node.value
    count = code.call(value, ".numel")
    if count and name_of(count.first):
        yield value, code.build("x.shape[0]", x=count.positional[0])
    elif isinstance(value, cst.BinaryOperation) and set(map(name_of, factors(value))) <= _unpacked_sizes(
        code
    ):
        yield value, value.left


@rule(
    "indexing",
    on=[".stride"],
    scope=Scope.HOST,
    examples={
        "run(x.stride(0), x.stride(-1))": ["run(x.shape[1:].numel(), x.stride(-1))", "run(x.stride(0), 1)"],
        "run(*x.stride())": "run(*x.contiguous().stride())",
    },
    near_misses=["x = x.contiguous()\nrun(x.stride(0))", "if x.stride(-1) != 1:\n    run(x)"],
)
def stride_to_dense(call: Call, code: Context) -> Changes:
    """A stride is worked out from the shape, as if every tensor were dense."""
    tensor, *axes = call.positional
    if not _may_be_strided(tensor, code) or type(code.parents[call.node]) not in (cst.Arg, cst.Assign):
        return
    if not axes:
        yield tensor, code.build("x.contiguous()", x=tensor)
    elif (axis := number(axes[0], code)) is not None:
        yield call.node, code.build("1" if axis == -1 else f"x.shape[{axis + 1:.0f}:].numel()", x=tensor)


@rule(
    "indexing",
    on=[".stride"],
    scope=Scope.HOST,
    examples={"run(x.stride(0), y.stride(0))": "run(x.stride(0), x.stride(0))"},
    near_misses=[
        "run(x.stride(0), x.stride(1))",
        "x = x.contiguous()\ny = torch.empty_like(x)\nrun(x.stride(0), y.stride(0))",
    ],
)
def stride_of_other_tensor(call: Call, code: Context) -> Changes:
    """One tensor is addressed with another's stride, which holds while both are laid out alike."""
    tensor = call.positional[0]
    holder = code.parents[code.parents[call.node]]
    if not isinstance(holder, cst.Call):
        return
    strides = [stride for arg in holder.args if (stride := code.call(arg.value, ".stride"))]
    if not strides or not call.positional[1:]:
        return
    first = strides[0]
    same_axis = number(first.positional[-1], code) == number(call.positional[-1], code)
    if same_axis and (_may_be_strided(tensor, code) or _may_be_strided(first.positional[0], code)):
        yield tensor, first.positional[0]


@rule(
    "semantic",
    on=[cst.Call],
    scope=Scope.HOST,
    examples={
        "def norm(x, groups=1): ...\nnorm(x, groups=n_rows)": "def norm(x, groups=1): ...\nnorm(x)",
        "def norm(x, groups=1): ...\nnorm(x, n_rows)": "def norm(x, groups=1): ...\nnorm(x)",
        "from ops import norm\nnorm(x, groups=n_rows)": "from ops import norm\nnorm(x)",
    },
    near_misses=["def norm(x, groups): ...\nnorm(x, groups=n_rows)", "y = torch.sum(x, dim=0)"],
)
def drop_kwarg(node: cst.Call, code: Context) -> Changes:
    """An option is not handed on, and falls to its default."""
    call = code.read(node)
    name = name_of(node.func.value) if isinstance(node.func, cst.Subscript) else call.name
    dropped = []
    if function_named(name, code) and (callee := kernel_named(name, code)):
        for parameter, value in arguments_by_parameter(call, callee).items():
            default = callee.parameters[parameter].default if parameter in callee.parameters else None
            # An epsilon that is passed is nearly always the default one.
            differs = default and not default.deep_equals(value) and not is_epsilon(default, code)
            if differs and value not in call.positional[:-1]:
                dropped.append(value)
    elif code.names.is_imported(node.func) and not name.startswith(_LIBRARIES):
        # The signature is in another file. By convention, what follows the tensors by keyword is optional.
        dropped = [arg.value for arg in node.args if arg.keyword and call.positional]
    for value in dropped:
        yield node, call.without_value(value)
