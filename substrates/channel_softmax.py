"""Softmax and log-sum-exp over the middle axis of a (batch, channels, pixels) tensor.

Each lane walks through the channels of one pixel, so lanes never meet and their loads are contiguous.
"""

import torch
import triton
import triton.language as tl

from kernelmut.substrate import Dim, Substrate, Tensor

BLOCK_PIXELS = 512
# A running maximum starts here. From -inf, a masked element would give exp(-inf + inf).
LOWEST = tl.constexpr(-3.4028234663852886e38)


@triton.jit
def _program_pixels(n_channels, n_pixels, BLOCK: tl.constexpr):
    """This program's pixels, counted through the whole batch, and the offsets of their first channel."""
    pixels = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    return pixels, pixels // n_pixels * n_channels * n_pixels + pixels % n_pixels


@triton.jit
def _peak_and_total(x_ptrs, mask, n_channels, n_pixels, BLOCK: tl.constexpr):
    """Each pixel's maximum, and its sum of exponentials shifted by that maximum, in one pass."""
    peak = tl.full((BLOCK,), LOWEST, dtype=tl.float32)
    total = tl.zeros((BLOCK,), dtype=tl.float32)
    for _ in range(n_channels):
        x = tl.load(x_ptrs, mask=mask)
        new_peak = tl.maximum(peak, x)
        total = total * tl.exp(peak - new_peak) + tl.exp(x - new_peak)
        peak = new_peak
        x_ptrs += n_pixels
    return peak, total


@triton.jit
def _softmax_kernel(x_ptr, y_ptr, n_channels, n_pixels, batch_pixels, BLOCK: tl.constexpr):
    pixels, offsets = _program_pixels(n_channels, n_pixels, BLOCK)
    mask = pixels < batch_pixels
    peak, total = _peak_and_total(x_ptr + offsets, mask, n_channels, n_pixels, BLOCK)
    for _ in range(n_channels):
        x = tl.load(x_ptr + offsets, mask=mask)
        tl.store(y_ptr + offsets, tl.exp(x - peak) / total, mask=mask)
        offsets += n_pixels


@triton.jit
def _logsumexp_kernel(x_ptr, y_ptr, n_channels, n_pixels, batch_pixels, BLOCK: tl.constexpr):
    pixels, offsets = _program_pixels(n_channels, n_pixels, BLOCK)
    mask = pixels < batch_pixels
    peak, total = _peak_and_total(x_ptr + offsets, mask, n_channels, n_pixels, BLOCK)
    tl.store(y_ptr + pixels, peak + tl.log(total), mask=mask)


def _over_pixels(kernel: triton.JITFunction, x: torch.Tensor, y: torch.Tensor) -> torch.Tensor:
    x = x.contiguous()
    n_images, n_channels, n_pixels = x.shape
    batch_pixels = n_images * n_pixels
    grid = (triton.cdiv(batch_pixels, BLOCK_PIXELS),)
    kernel[grid](x, y, n_channels, n_pixels, batch_pixels, BLOCK=BLOCK_PIXELS)
    return y


def channel_softmax(x: torch.Tensor) -> torch.Tensor:
    return _over_pixels(_softmax_kernel, x, x.new_empty(x.shape))


def channel_logsumexp(x: torch.Tensor) -> torch.Tensor:
    n_images, _, n_pixels = x.shape
    return _over_pixels(_logsumexp_kernel, x, x.new_empty((n_images, n_pixels)))


def channel_softmax_reference(x: torch.Tensor) -> torch.Tensor:
    return torch.softmax(x, dim=1)


def channel_logsumexp_reference(x: torch.Tensor) -> torch.Tensor:
    return torch.logsumexp(x, dim=1)


DIMS = {
    "batch": Dim(independent=True),
    "channels": Dim(),
    # Tiles run on through the batch, so a part of one spans several in most probes.
    "pixels": Dim(tile=BLOCK_PIXELS // 2, independent=True),
}
TENSORS = {"x": Tensor(("batch", "channels", "pixels"))}

CHANNEL_SOFTMAX = Substrate(
    name="channel_softmax",
    launcher="channel_softmax",
    reference="channel_softmax_reference",
    dims=DIMS,
    tensors=TENSORS,
    reduces=("channels",),
    supports=("strides",),
)

CHANNEL_LOGSUMEXP = Substrate(
    name="channel_logsumexp",
    launcher="channel_logsumexp",
    reference="channel_logsumexp_reference",
    dims=DIMS,
    tensors=TENSORS,
    reduces=("channels",),
    supports=("strides",),
)
