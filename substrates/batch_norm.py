"""Batch normalisation of images, by the statistics of the batch or by running ones.

One program sums each plane, and the planes of a channel meet in atomic adds. The running statistics are
only read.
"""

import torch
import torch.nn.functional as F
import triton
import triton.language as tl

from kernelmut.substrate import Dim, Official, Problem, Substrate, Tensor

BLOCK_PIXELS = 512


@triton.jit
def _mean_kernel(x_ptr, mean_ptr, n_channels, n_pixels, count, BLOCK: tl.constexpr):
    plane = tl.program_id(0)
    x_ptr += plane.to(tl.int64) * n_pixels
    sums = tl.zeros((BLOCK,), dtype=tl.float32)
    for start in range(0, n_pixels, BLOCK):
        pixels = start + tl.arange(0, BLOCK)
        sums += tl.load(x_ptr + pixels, mask=pixels < n_pixels, other=0.0).to(tl.float32)
    tl.atomic_add(mean_ptr + plane % n_channels, tl.sum(sums, axis=0) / count, sem="relaxed")


@triton.jit
def _variance_kernel(x_ptr, mean_ptr, variance_ptr, n_channels, n_pixels, count, BLOCK: tl.constexpr):
    plane = tl.program_id(0)
    channel = plane % n_channels
    x_ptr += plane.to(tl.int64) * n_pixels
    mean = tl.load(mean_ptr + channel)
    squares = tl.zeros((BLOCK,), dtype=tl.float32)
    for start in range(0, n_pixels, BLOCK):
        pixels = start + tl.arange(0, BLOCK)
        mask = pixels < n_pixels
        centred = tl.where(mask, tl.load(x_ptr + pixels, mask=mask).to(tl.float32) - mean, 0.0)
        squares += centred * centred
    tl.atomic_add(variance_ptr + channel, tl.sum(squares, axis=0) / count, sem="relaxed")


@triton.jit
def _normalise_kernel(
    x_ptr, mean_ptr, variance_ptr, weight_ptr, bias_ptr, y_ptr, n_channels, n_pixels, eps, BLOCK: tl.constexpr
):
    plane = tl.program_id(0)
    channel = plane % n_channels
    mean = tl.load(mean_ptr + channel).to(tl.float32)
    variance = tl.load(variance_ptr + channel).to(tl.float32)
    scale = tl.load(weight_ptr + channel).to(tl.float32) * tl.rsqrt(variance + eps)
    bias = tl.load(bias_ptr + channel).to(tl.float32)

    pixels = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    mask = pixels < n_pixels
    offsets = plane.to(tl.int64) * n_pixels + pixels
    x = tl.load(x_ptr + offsets, mask=mask).to(tl.float32)
    tl.store(y_ptr + offsets, (x - mean) * scale + bias, mask=mask)


def _batch_statistics(x: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    n_images, n_channels, n_pixels = x.shape
    count = n_images * n_pixels
    mean = torch.zeros(n_channels, dtype=torch.float32, device=x.device)
    variance = torch.zeros_like(mean)
    grid = (n_images * n_channels,)
    # Two passes, since the mean square less the squared mean cancels.
    _mean_kernel[grid](x, mean, n_channels, n_pixels, count, BLOCK=BLOCK_PIXELS)
    _variance_kernel[grid](x, mean, variance, n_channels, n_pixels, count, BLOCK=BLOCK_PIXELS)
    return mean, variance


def batch_norm(
    x: torch.Tensor,
    weight: torch.Tensor,
    bias: torch.Tensor,
    running_mean: torch.Tensor,
    running_var: torch.Tensor,
    *,
    training: bool = True,
    eps: float = 1e-5,
) -> torch.Tensor:
    x = x.contiguous()
    weight = weight.contiguous()
    bias = bias.contiguous()
    n_images, n_channels, height, width = x.shape
    n_pixels = height * width
    if training:
        mean, variance = _batch_statistics(x.flatten(2))
    else:
        mean, variance = running_mean.contiguous(), running_var.contiguous()
    y = torch.empty_like(x)
    grid = (n_images * n_channels, triton.cdiv(n_pixels, BLOCK_PIXELS))
    _normalise_kernel[grid](x, mean, variance, weight, bias, y, n_channels, n_pixels, eps, BLOCK=BLOCK_PIXELS)
    return y


def batch_norm_reference(
    x: torch.Tensor,
    weight: torch.Tensor,
    bias: torch.Tensor,
    running_mean: torch.Tensor,
    running_var: torch.Tensor,
    *,
    training: bool,
    eps: float,
) -> torch.Tensor:
    # Copies, because PyTorch updates the running statistics as it trains.
    running = running_mean.clone(), running_var.clone()
    return F.batch_norm(x, *running, weight.contiguous(), bias.contiguous(), training=training, eps=eps)


BATCH_NORM = Substrate(
    name="batch_norm",
    launcher="batch_norm",
    reference="batch_norm_reference",
    dims={
        "batch": Dim(),
        "channels": Dim(independent=True),
        "height": Dim(),
        # PyTorch refuses to train on one value per channel.
        "width": Dim(tile=BLOCK_PIXELS, minimum=2),
    },
    tensors={
        "x": Tensor(("batch", "channels", "height", "width")),
        "weight": Tensor(("channels",), initialiser="ones"),
        "bias": Tensor(("channels",), initialiser="zeros"),
        "running_mean": Tensor(("channels",), initialiser="zeros"),
        "running_var": Tensor(("channels",), domain="positive", initialiser="ones"),
    },
    options={"training": True, "eps": 1e-5},
    reduces=("batch", "height", "width"),
    subtracts_sums=True,
    supports=("float16", "bfloat16", "strides"),
    problems=[
        Problem(
            "L1/33",
            "Batch norm",
            official={
                "current": Official({"batch": 64, "channels": 64, "height": 512, "width": 512}),
                "v0": Official({"batch": 16, "channels": 64, "height": 256, "width": 256}, "normal"),
            },
        )
    ],
)
