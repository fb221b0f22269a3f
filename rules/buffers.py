"""Faults in the tensors that a launcher allocates, and in how it merges what programs left in them."""

import libcst as cst

from kernelmut.mutation.python.calls import LAUNCH, Call
from kernelmut.mutation.python.context import Context
from kernelmut.mutation.python.launches import ALLOCATIONS, allocation_of, assigned_name, is_returned
from kernelmut.mutation.python.patterns import comes_from, number
from kernelmut.mutation.python.tree import elements, name_of
from kernelmut.mutation.rule import Changes, Scope, rule

_LIKE = ("torch.empty_like", "torch.zeros_like")
_FP32 = ("torch.float32", "torch.float")
_PARTIALS = "parts = torch.empty((n_rows, n_cols))\n"


def _is_launched(name: str, code: Context) -> bool:
    return any(name_of(arg.value) == name for call in code.calls(LAUNCH) for arg in call.node.args)


def _holds_locks(call: Call, code: Context) -> bool:
    """Whether an allocation is of int32, like locks and counters, a fault in which would be a deadlock."""
    dtype = call.get("dtype")
    return dtype is not None and code.names.resolve(dtype) == "torch.int32"


def _owner(node: cst.CSTNode | None, attribute: str) -> cst.BaseExpression | None:
    """The `x` of `x.shape`, for one."""
    return node.value if isinstance(node, cst.Attribute) and node.attr.value == attribute else None


def _model(call: Call) -> cst.BaseExpression | None:
    """The tensor whose shape and dtype an allocation copies."""
    if call.name in _LIKE:
        return None if call.get("dtype") else call.first
    shaped = _owner(call.positional[-1], "shape") if call.positional else None
    typed = call.first if call.name.startswith(".") else _owner(call.get("dtype"), "dtype")
    return shaped if shaped and typed and shaped.deep_equals(typed) else None


@rule(
    "synchronization",
    on=ALLOCATIONS,
    scope=Scope.HOST,
    examples={"out = torch.empty_like(x)": "out = x", "out = torch.empty(x.shape, dtype=x.dtype)": "out = x"},
    near_misses=["out = torch.empty_like(x, dtype=torch.int64)", _PARTIALS + "out = torch.empty_like(parts)"],
)
def alias_output(call: Call, code: Context) -> Changes:
    """A result is written over an input that the caller still needs."""
    model = _model(call)
    if model and name_of(model) and not allocation_of(name_of(model), code):
        yield call.node, model


@rule(
    "synchronization",
    on=ALLOCATIONS,
    scope=Scope.HOST,
    examples={
        _PARTIALS + "more = torch.empty_like(parts)": _PARTIALS + "more = parts",
        _PARTIALS + "more = torch.empty((n_rows, n_cols))": _PARTIALS + "more = parts",
    },
    near_misses=["out = torch.empty_like(x)", _PARTIALS + "more = torch.empty(n_rows)"],
)
def share_buffer(call: Call, code: Context) -> Changes:
    """Two results that are needed at the same time share one buffer."""
    for earlier in code.calls(*ALLOCATIONS):
        if earlier.node is call.node or _holds_locks(call, code):
            return
        name = assigned_name(earlier.node, code)
        if name and (name == name_of(_model(call)) or earlier.node.deep_equals(call.node)):
            yield call.node, cst.Name(name)
            return


@rule(
    "boundary",
    on=["torch.empty", "torch.zeros", ".new_empty", ".new_zeros"],
    scope=Scope.HOST,
    examples={
        _PARTIALS + "kernel[(1,)](x, parts)": "parts = torch.empty((1, n_cols))\nkernel[(1,)](x, parts)",
    },
    near_misses=[_PARTIALS + "kernel[(1,)](x, parts)\nreturn parts"],
)
def undersize_scratch(call: Call, code: Context) -> Changes:
    """A scratch buffer has room for one slice, and the others write past its end."""
    name = assigned_name(call.node, code)
    sizes = call.positional[call.name.startswith(".") :]
    if (
        not sizes
        or _holds_locks(call, code)
        or not name
        or not _is_launched(name, code)
        or is_returned(name, code)
    ):
        return
    leading = (elements(sizes[0]) or sizes)[0]
    if name_of(leading):
        yield leading, cst.Integer("1")


@rule(
    "precision",
    on=ALLOCATIONS,
    scope=Scope.HOST,
    examples={
        "s = torch.zeros(1, dtype=torch.float32, device=x.device)": (
            "s = torch.zeros(1, dtype=x.dtype, device=x.device)"
        ),
        "s = torch.zeros_like(x, dtype=torch.float)": "s = torch.zeros_like(x)",
    },
    near_misses=["s = torch.zeros(1, dtype=torch.int32, device=x.device)"],
)
def narrow_buffer(call: Call, code: Context) -> Changes:
    """Partial results are kept in the dtype of the inputs rather than in fp32."""
    dtype = call.get("dtype")
    if dtype is None or code.names.resolve(dtype) not in _FP32 or "full" in call.name:
        return
    if call.name.startswith(".") or call.name.endswith("_like"):
        yield call.node, call.without("dtype")
    elif tensor := _owner(call.get("device"), "device"):
        yield dtype, code.build("x.dtype", x=tensor)


@rule(
    "synchronization",
    on=[".clone"],
    scope=Scope.HOST,
    examples={"out = x.clone()": "out = x"},
    near_misses=["out = x.detach()"],
)
def drop_clone(call: Call, code: Context) -> Changes:
    """A kernel that works in place is given the caller's tensor rather than a copy."""
    yield call.node, call.positional[0]


@rule(
    "synchronization",
    on=["torch.full", "torch.full_like", ".new_full"],
    scope=Scope.HOST,
    examples={'best = torch.full((n_rows,), float("-inf"))': "best = torch.full((n_rows,), 0.0)"},
    near_misses=["out = torch.full((n_rows,), 1.0)"],
)
def zero_for_identity(call: Call, code: Context) -> Changes:
    """The target of an atomic maximum or minimum is cleared to zero, like that of a sum."""
    fill = call.get("fill_value") or next(reversed(call.positional), None)
    if fill and abs(number(fill, code) or 0) == float("inf"):
        yield fill, cst.Float("0.0")


@rule(
    "synchronization",
    on=[".sum"],
    scope=Scope.HOST,
    examples={
        _PARTIALS + "y = parts.sum(dim=0)": _PARTIALS + "y = parts.select(0, 0)",
        _PARTIALS + "y = parts.sum()": _PARTIALS + "y = parts.flatten()[0]",
    },
    near_misses=["y = x.sum(0)"],
)
def keep_first_partial(call: Call, code: Context) -> Changes:
    """The programs' partial sums are never merged, which a single split hides."""
    parts, axis = call.positional[0], call.get("dim")
    if call.get("keepdim") or not comes_from(parts, code, *ALLOCATIONS):
        return
    if axis is None:
        yield call.node, code.build("x.flatten()[0]", x=parts)
    elif number(axis, code) is not None:
        yield call.node, code.build("x.select(axis, 0)", x=parts, axis=axis)
