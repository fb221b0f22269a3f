"""Analyse a tape: each kernel call's distance from the output, what follows the call, and memory use."""

from collections import Counter
from typing import NamedTuple

from kernelmut.spec.targets.lowered_model import FOLLOWERS, CallSite, Footprint, Signature
from kernelmut.worker.dtypes import dtype_name
from kernelmut.worker.lowering.tape import Tape, TapeStep

_OPERATORS = {
    "normalisation": """
        native_batch_norm native_group_norm native_layer_norm _softmax _safe_softmax _log_softmax""",
    # Each of these is flat, or nearly flat, for very negative inputs, very positive ones, or both.
    "saturation": """
        relu hardtanh clamp clamp_min clamp_max minimum maximum sigmoid hardsigmoid tanh gelu silu mish
        hardswish softplus elu lstm gru""",
    "pooling": """
        max_pool2d_with_indices max_pool3d_with_indices avg_pool2d avg_pool3d _adaptive_avg_pool2d
        _adaptive_avg_pool3d adaptive_max_pool2d adaptive_max_pool3d mean sum max min amax amin logsumexp""",
    # These copy values or make constants, and compute nothing.
    "movement": """
        clone copy _to_copy to contiguous reshape flatten cat stack pad constant_pad_nd flip roll repeat fill
        zero empty empty_like empty_strided new_empty new_empty_strided zeros zeros_like new_zeros ones
        ones_like new_ones full full_like new_full scalar_tensor arange lift_fresh_copy seeded_draw
        as_strided t transpose squeeze unsqueeze""",
}
_KINDS = {operator: kind for kind, operators in _OPERATORS.items() for operator in operators.split()}


class _Onward(NamedTuple):
    """The paths from a storage to the output: the shortest length, and the operator kinds on every path."""

    distance: int
    always_meets: frozenset[str]


def computes(tape: Tape, step: TapeStep) -> bool:
    if step.substrate:
        return True
    is_view = not step.writes and {tape.storages[at] for at in step.makes} <= {
        tape.storages[at] for at in step.reads
    }
    return not is_view and _KINDS.get(step.operator) != "movement"


def left_in_pytorch(tape: Tape) -> dict[str, int]:
    """How often a tape uses each operator that has no kernel."""
    left = Counter(step.operator for step in tape.steps if not step.substrate and computes(tape, step))
    return dict(sorted(left.items()))


def calls_of(tape: Tape) -> list[CallSite]:
    """Each kernel call of a tape, with its distance from the output and what always follows it.

    Values are tracked by storage, which covers views and writes in place.
    """
    storages = tape.storages
    onward = {storages[slot]: _Onward(0, frozenset()) for slot in tape.outputs}
    calls = []
    for step in reversed(tape.steps):
        results = [onward[storages[slot]] for slot in (*step.makes, *step.writes) if storages[slot] in onward]
        # Skip a step whose result never reaches the output, or that uses only its input's layout.
        if not step.substrate and (
            not results or step.operator.startswith("new_") or step.operator.endswith("_like")
        ):
            continue
        way = _either(*results) if results else _Onward(0, frozenset())
        if step.substrate:
            calls.append(CallSite(step.substrate, step.layer, way.distance, sorted(way.always_meets)))
        if computes(tape, step):
            kinds = {kind for kind in FOLLOWERS if kind == _KINDS.get(step.operator)}
            way = _Onward(way.distance + 1, way.always_meets | kinds)
        reads = step.reads
        for slot in step.writes:
            layout = tape.layouts[slot]
            if layout.nbytes == layout.untyped_storage().nbytes():
                # The step overwrites the whole storage, so the old values reach the output only through this
                # step. If the step is a copy, they do not reach it at all.
                onward.pop(storages[slot], None)
                reads = [at for at in reads if at != slot or step.operator != "copy"]
        for memory in (storages[slot] for slot in reads):
            onward[memory] = _either(way, onward.get(memory, way))
    return calls[::-1]


def _either(*ways: _Onward) -> _Onward:
    return _Onward(
        min(way.distance for way in ways), frozenset.intersection(*(way.always_meets for way in ways))
    )


def footprint_of(tape: Tape, arguments: int, inputs: int) -> Footprint:
    """The memory that a tape needs.

    The tape has `inputs` input slots. The first `arguments` hold the model's arguments, and the rest weights.
    """
    storages = tape.storages
    sizes = {storages[slot]: each.untyped_storage().nbytes() // 4 for slot, each in enumerate(tape.layouts)}
    weights = {storages[slot] for slot in range(arguments, inputs)}
    holders = Counter(storages[slot] for slot in range(arguments))
    # The caller holds the arguments throughout, so they are never freed.
    alive = peak = sum(map(sizes.__getitem__, holders))
    computed = 0
    for step, freed in zip(tape.steps, tape.freed, strict=True):
        for memory in (storages[slot] for slot in step.makes if storages[slot] not in weights):
            alive += 0 if holders[memory] else sizes[memory]
            holders[memory] += 1
        peak = max(peak, alive)
        computed += sum(tape.layouts[slot].numel() for slot in step.makes) if computes(tape, step) else 0
        for memory in (storages[slot] for slot in freed if slot >= inputs and holders[storages[slot]]):
            holders[memory] -= 1
            alive -= 0 if holders[memory] else sizes[memory]
    output = sum(tape.layouts[slot].numel() for slot in tape.outputs)
    return Footprint(sum(map(sizes.__getitem__, weights)), peak, computed, output)


def signature_of(tape: Tape, step: TapeStep) -> Signature:
    """The layouts and options of one kernel call."""
    tensors = (tape.layouts[slot] for slot in step.reads)
    layouts = tuple((tuple(x.shape), x.stride(), dtype_name(x.dtype)) for x in tensors)
    return Signature(layouts, tuple(step.kwargs.items()))
