"""Faults in how programs and warps share memory."""

import libcst as cst

from kernelmut.mutation.python.calls import ATOMICS, Call
from kernelmut.mutation.python.context import Context
from kernelmut.mutation.python.patterns import is_discarded, string
from kernelmut.mutation.rule import Changes, Scope, rule

_COMBINATIONS = {
    "tl.atomic_add": "old + value",
    "tl.atomic_max": "tl.maximum(old, value)",
    "tl.atomic_min": "tl.minimum(old, value)",
}
_OTHER_ATOMIC = {
    "tl.atomic_add": "tl.atomic_max",
    "tl.atomic_max": "tl.atomic_min",
    "tl.atomic_min": "tl.atomic_max",
}
_UNINITIALISED = {
    "torch.zeros": "torch.empty",
    "torch.zeros_like": "torch.empty_like",
    ".new_zeros": ".new_empty",
}


def _access(template: str, call: Call, code: Context, **parts: cst.BaseExpression) -> cst.BaseExpression:
    """A plain load or store with the atomic's mask, which goes in the place of `{}`."""
    if mask := call.get("mask"):
        return code.build(template.format(", mask=mask"), mask=mask, **parts)
    return code.build(template.format(""), **parts)


@rule(
    "synchronization",
    on=_COMBINATIONS,
    race=True,
    examples={'tl.atomic_add(y_ptr + cols, y, mask, sem="relaxed")': "tl.store(y_ptr + cols, y, mask=mask)"},
    near_misses=["ticket = tl.atomic_add(y_ptr, 1)"],
)
def store_for_atomic(call: Call, code: Context) -> Changes:
    """Programs that share an output each overwrite it, which a grid of one program hides."""
    pointer, value = call.get("pointer"), call.get("val")
    if pointer and value and is_discarded(call, code):
        yield call.node, _access("tl.store(p, value{})", call, code, p=pointer, value=value)


@rule(
    "synchronization",
    on=_COMBINATIONS,
    needs_gpu=True,
    race=True,
    examples={
        "tl.atomic_add(y_ptr, tl.sum(x))": "tl.store(y_ptr, tl.load(y_ptr) + tl.sum(x))",
        "tl.atomic_max(y_ptr + cols, y, mask=mask)": (
            "tl.store(y_ptr + cols, tl.maximum(tl.load(y_ptr + cols, mask=mask), y), mask=mask)"
        ),
    },
    near_misses=["ticket = tl.atomic_add(y_ptr, 1)"],
)
def split_atomic(call: Call, code: Context) -> Changes:
    """An update is a load and then a store, so programs that overlap lose each other's work."""
    pointer, value = call.get("pointer"), call.get("val")
    if pointer and value and is_discarded(call, code):
        old = _access("tl.load(p{})", call, code, p=pointer)
        combined = code.build(_COMBINATIONS[call.name], old=old, value=value)
        yield call.node, _access("tl.store(p, value{})", call, code, p=pointer, value=combined)


@rule(
    "synchronization",
    on=_COMBINATIONS,
    race=True,
    examples={"tl.atomic_add(y_ptr + cols, y)": "tl.atomic_xchg(y_ptr + cols, y)"},
    near_misses=["tl.atomic_xchg(y_ptr, 0)"],
)
def exchange_for_update(call: Call, code: Context) -> Changes:
    """A write is made atomic, but still replaces what other programs have contributed."""
    yield call.node, code.renamed(call, "tl.atomic_xchg")


@rule(
    "synchronization",
    on=_OTHER_ATOMIC,
    examples={
        "tl.atomic_add(y_ptr + cols, y)": "tl.atomic_max(y_ptr + cols, y)",
        "tl.atomic_max(y_ptr + cols, y)": "tl.atomic_min(y_ptr + cols, y)",
    },
    near_misses=["tl.atomic_xchg(y_ptr, 0)"],
)
def wrong_atomic(call: Call, code: Context) -> Changes:
    """Programs combine their partial results by another operation than the one that made them."""
    yield call.node, code.renamed(call, _OTHER_ATOMIC[call.name])


@rule(
    "synchronization",
    on=[*_UNINITIALISED, ".zero_"],
    scope=Scope.HOST,
    examples={
        "y = torch.zeros(n_rows, device=x.device)": "y = torch.empty(n_rows, device=x.device)",
        "y = x.new_zeros(n_rows)": "y = x.new_empty(n_rows)",
        "y.zero_()": "pass",
    },
    near_misses=["y = torch.empty_like(x)"],
)
def zeros_to_empty(call: Call, code: Context) -> Changes:
    """A buffer that programs add into is not cleared first, which freshly mapped memory hides."""
    if call.name in _UNINITIALISED:
        yield call.node, code.renamed(call, _UNINITIALISED[call.name])
    elif is_discarded(call, code):
        yield code.parents[call.node], cst.Pass()
    else:
        yield call.node, call.positional[0]


@rule(
    "synchronization",
    on=[*ATOMICS, "tl.atomic_cas"],
    needs_gpu=True,
    race=True,
    examples={
        "tl.atomic_xchg(y_ptr, 0)": 'tl.atomic_xchg(y_ptr, 0, sem="relaxed")',
        'held = tl.atomic_cas(y_ptr, 0, 1, "acquire")': 'held = tl.atomic_cas(y_ptr, 0, 1, "relaxed")',
    },
    near_misses=["tl.atomic_add(y_ptr + cols, y)", 'tl.atomic_xchg(y_ptr, 0, sem="relaxed")'],
)
def relax_memory_order(call: Call, code: Context) -> Changes:
    """A lock or counter no longer orders the accesses that it guards."""
    # A plain sum whose result nobody reads orders nothing, unless its author said so.
    signals = call.get("sem") or call.name == "tl.atomic_xchg" or not is_discarded(call, code)
    if signals and string(call.get("sem")) != "relaxed":
        yield call.node, call.with_argument("sem", cst.SimpleString('"relaxed"'))


@rule(
    "synchronization",
    on=[*ATOMICS, "tl.atomic_cas"],
    needs_gpu=True,
    race=True,
    examples={"tl.atomic_add(y_ptr + cols, y)": 'tl.atomic_add(y_ptr + cols, y, scope="cta")'},
    near_misses=['tl.atomic_add(y_ptr + cols, y, scope="cta")'],
)
def narrow_atomic_scope(call: Call, code: Context) -> Changes:
    """An update is atomic within one program only, although several share its target."""
    if string(call.get("scope")) != "cta":
        yield call.node, call.with_argument("scope", cst.SimpleString('"cta"'))


@rule(
    "synchronization",
    on=["tl.debug_barrier"],
    needs_gpu=True,
    race=True,
    examples={"tl.debug_barrier()": "pass"},
    near_misses=["tl.store(y_ptr + cols, y)"],
)
def drop_barrier(call: Call, code: Context) -> Changes:
    """A warp reads or releases memory before the others have finished writing it."""
    if is_discarded(call, code):
        yield code.parents[call.node], cst.Pass()
