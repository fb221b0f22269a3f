"""The strides of a probe's tensors, computed without torch."""

from collections.abc import Sequence

from kernelmut.spec.probes.recipe import VIEWS, Probe
from kernelmut.substrate import Substrate

VARIED_SPREAD = 0.25


def layout_of(substrate: Substrate, probe: Probe, name: str) -> str:
    """The layout of one of a probe's tensors.

    Offsets, page tables and the like stay dense, as callers make them. A tensor that has a `structure` is
    never broadcast.
    """
    if probe.edge == VIEWS and name not in _main_operands(substrate):
        return "dense"
    layout = probe.layout if name in substrate.tensors else probe.upstream_layout
    tensor = substrate.tensors_for(backward=probe.backward)[name]
    # Broadcasting repeats one row, which cannot give a triangular or symmetric matrix.
    return (
        "dense" if tensor.is_related or (tensor.structure and layout in ("broadcast", "scalar")) else layout
    )


def _main_operands(substrate: Substrate) -> list[str]:
    """The float inputs that are only read, are no weights, and have as many axes as the first float input."""
    floats = {name: each for name, each in substrate.tensors.items() if "float" in each.dtype_in("float32")}
    axes = next((len(each.shape) for each in floats.values()), None)
    written = (*substrate.writes, *substrate.overwrites)
    return [
        name
        for name, each in floats.items()
        if len(each.shape) == axes and not each.initialiser and name not in written
    ]


def strides_of(shape: Sequence[int], layout: str, position: int) -> list[int]:
    """The strides of a tensor in this layout.

    The padding depends on `position`, the tensor's place among the inputs. That exposes a kernel that uses
    one tensor's strides for another.
    """
    axes = list(range(len(shape)))
    if layout == "permuted":
        axes[-3:-1] = reversed(axes[-3:-1])
    stride = 2 + position % 2 if layout == "strided" else 1
    gap = 1 + position if layout in ("padded", "strided") else 0
    strides = [0] * len(shape)
    for axis in axes if layout == "transposed" else reversed(axes):
        repeats = layout == "scalar" or (layout == "broadcast" and axis == 0)
        strides[axis] = 0 if repeats else stride
        stride *= max(1, shape[axis]) + gap
    return strides
