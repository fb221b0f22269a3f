"""One decoding step of a causal depthwise convolution, whose last inputs are kept in a ring buffer."""

import torch
import triton
import triton.language as tl

from kernelmut.substrate import Dim, Problem, Substrate, Tensor

BLOCK_CHANNELS = 32


@triton.jit
def _decode_step_kernel(
    x_ptr, ring_ptr, cursors_ptr, weight_ptr, y_ptr, n_channels, WIDTH: tl.constexpr, BLOCK: tl.constexpr
):
    batch = tl.program_id(0)
    channels = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    mask = channels < n_channels
    ring_ptr += batch * WIDTH * n_channels

    cursor = tl.load(cursors_ptr + batch)
    x = tl.load(x_ptr + batch * n_channels + channels, mask=mask)
    tl.store(ring_ptr + cursor * n_channels + channels, x, mask=mask)
    # The window is spread over the warps, so the one that reads the new slot need not have written it.
    tl.debug_barrier()

    taps = tl.arange(0, WIDTH)[:, None]
    slots = (cursor + 1 + taps) % WIDTH
    window = tl.load(ring_ptr + slots * n_channels + channels[None, :], mask=mask[None, :]).to(tl.float32)
    weight = tl.load(weight_ptr + taps * n_channels + channels[None, :], mask=mask[None, :]).to(tl.float32)
    tl.store(y_ptr + batch * n_channels + channels, tl.sum(window * weight, axis=0), mask=mask)


def conv_decode_step(
    x: torch.Tensor, ring: torch.Tensor, cursors: torch.Tensor, weight: torch.Tensor
) -> tuple[torch.Tensor, torch.Tensor]:
    """Returns the output and the new ring. A cursor names its sequence's oldest slot, which `x` replaces."""
    x = x.contiguous()
    cursors = cursors.contiguous()
    weight = weight.contiguous()
    new_ring = ring.clone(memory_format=torch.contiguous_format)
    n_sequences, width, n_channels = ring.shape
    y = torch.empty_like(x)
    grid = (n_sequences, triton.cdiv(n_channels, BLOCK_CHANNELS))
    _decode_step_kernel[grid](x, new_ring, cursors, weight, y, n_channels, WIDTH=width, BLOCK=BLOCK_CHANNELS)
    return y, new_ring


def conv_decode_step_reference(
    x: torch.Tensor, ring: torch.Tensor, cursors: torch.Tensor, weight: torch.Tensor
) -> tuple[torch.Tensor, torch.Tensor]:
    width = len(weight)
    slots = torch.arange(width, device=x.device)
    updated = torch.where((slots == cursors[:, None])[:, :, None], x[:, None], ring)
    taps = (slots - cursors[:, None] - 1) % width
    return (updated.float() * weight.float()[taps]).sum(dim=1).to(x.dtype), updated


CONV_DECODE_STEP = Substrate(
    name="conv_decode_step",
    launcher="conv_decode_step",
    reference="conv_decode_step_reference",
    dims={"batch": Dim(independent=True), "channels": Dim(tile=BLOCK_CHANNELS)},
    tensors={
        "x": Tensor(("batch", "channels")),
        "ring": Tensor(("batch", "width", "channels")),
        "cursors": Tensor(("batch",), "index", below="width"),
        "weight": Tensor(("width", "channels"), initialiser="fan-in", fan_in=("width",)),
    },
    constants={"width": 4},
    reduces=("width",),
    supports=("float16", "bfloat16", "strides"),
    problems=[Problem("conv_decode_step", "Decoding step of a causal convolution")],
)
