"""A short depthwise convolution over past steps, with a bias and SiLU, as in state-space models."""

import torch
import torch.nn.functional as F
import triton
import triton.language as tl

from kernelmut.substrate import Backward, Dim, Problem, Substrate, Tensor

BLOCK_STEPS = 16
BLOCK_CHANNELS = 16


@triton.jit
def _locate(n_steps, n_channels, BLOCK_T: tl.constexpr, BLOCK_C: tl.constexpr):
    """This program's sequence, steps and channels, and its tile's offsets in a dense tensor."""
    batch = tl.cast(tl.program_id(0), tl.int64)
    steps = tl.program_id(1) * BLOCK_T + tl.arange(0, BLOCK_T)[:, None]
    channels = tl.program_id(2) * BLOCK_C + tl.arange(0, BLOCK_C)[None, :]
    offsets = batch * n_steps * n_channels + steps * n_channels + channels
    channel_mask = channels < n_channels
    return batch, steps, channels, offsets, channel_mask, (steps < n_steps) & channel_mask


@triton.jit
def _convolve(x_ptrs, weight_ptrs, bias_ptrs, steps, channel_mask, mask, n_channels, width):
    total = tl.zeros(mask.shape, dtype=tl.float32)
    for tap in range(width):
        lag = width - 1 - tap
        x = tl.load(x_ptrs - lag * n_channels, mask=mask & (steps >= lag), other=0.0).to(tl.float32)
        total += x * tl.load(weight_ptrs + tap, mask=channel_mask).to(tl.float32)
    return total + tl.load(bias_ptrs, mask=channel_mask).to(tl.float32)


@triton.jit
def _conv_forward_kernel(
    x_ptr,
    weight_ptr,
    bias_ptr,
    y_ptr,
    n_steps,
    n_channels,
    width,
    BLOCK_T: tl.constexpr,
    BLOCK_C: tl.constexpr,
):
    _, steps, channels, offsets, channel_mask, mask = _locate(n_steps, n_channels, BLOCK_T, BLOCK_C)
    weight_ptrs = weight_ptr + channels * width
    z = _convolve(
        x_ptr + offsets, weight_ptrs, bias_ptr + channels, steps, channel_mask, mask, n_channels, width
    )
    tl.store(y_ptr + offsets, z * tl.sigmoid(z), mask=mask)


@triton.jit
def _conv_backward_kernel(
    x_ptr,
    weight_ptr,
    bias_ptr,
    dy_ptr,
    dx_ptr,
    dweight_ptr,
    dbias_ptr,
    dy_batch_stride,
    dy_step_stride,
    dy_channel_stride,
    n_steps,
    n_channels,
    width,
    BLOCK_T: tl.constexpr,
    BLOCK_C: tl.constexpr,
):
    batch, steps, channels, offsets, channel_mask, mask = _locate(n_steps, n_channels, BLOCK_T, BLOCK_C)
    filters = channels * width
    z = _convolve(
        x_ptr + offsets,
        weight_ptr + filters,
        bias_ptr + channels,
        steps,
        channel_mask,
        mask,
        n_channels,
        width,
    )
    dy_ptrs = dy_ptr + batch * dy_batch_stride + steps * dy_step_stride + channels * dy_channel_stride
    dy = tl.load(dy_ptrs, mask=mask, other=0.0).to(tl.float32)
    sigmoid = tl.sigmoid(z)
    dz = dy * sigmoid * (1.0 + z * (1.0 - sigmoid))
    tl.atomic_add(dbias_ptr + channels, tl.sum(dz, axis=0, keep_dims=True), mask=channel_mask, sem="relaxed")

    for tap in range(width):
        lag = width - 1 - tap
        sources = offsets - lag * n_channels
        source_mask = mask & (steps >= lag)
        x = tl.load(x_ptr + sources, mask=source_mask, other=0.0).to(tl.float32)
        weight = tl.load(weight_ptr + filters + tap, mask=channel_mask).to(tl.float32)
        # A step near the end of a tile also feeds the next tile's outputs.
        tl.atomic_add(dx_ptr + sources, dz * weight, mask=source_mask, sem="relaxed")
        dweight = tl.sum(dz * x, axis=0, keep_dims=True)
        tl.atomic_add(dweight_ptr + filters + tap, dweight, mask=channel_mask, sem="relaxed")


def _grid(x: torch.Tensor) -> tuple[int, int, int]:
    n_sequences, n_steps, n_channels = x.shape
    return n_sequences, triton.cdiv(n_steps, BLOCK_STEPS), triton.cdiv(n_channels, BLOCK_CHANNELS)


class _CausalConv1d(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, weight, bias):
        x = x.contiguous()
        weight = weight.contiguous()
        bias = bias.contiguous()
        n_steps = x.shape[1]
        n_channels, width = weight.shape
        y = torch.empty_like(x)
        _conv_forward_kernel[_grid(x)](
            x, weight, bias, y, n_steps, n_channels, width, BLOCK_T=BLOCK_STEPS, BLOCK_C=BLOCK_CHANNELS
        )
        ctx.save_for_backward(x, weight, bias)
        return y

    @staticmethod
    def backward(ctx, dy):
        x, weight, bias = ctx.saved_tensors
        n_steps = x.shape[1]
        n_channels, width = weight.shape
        dx = torch.zeros_like(x, dtype=torch.float32)
        dweight = torch.zeros_like(weight, dtype=torch.float32)
        dbias = torch.zeros_like(bias, dtype=torch.float32)
        _conv_backward_kernel[_grid(x)](
            x,
            weight,
            bias,
            dy,
            dx,
            dweight,
            dbias,
            dy.stride(0),
            dy.stride(1),
            dy.stride(2),
            n_steps,
            n_channels,
            width,
            BLOCK_T=BLOCK_STEPS,
            BLOCK_C=BLOCK_CHANNELS,
        )
        return dx.to(x.dtype), dweight.to(weight.dtype), dbias.to(bias.dtype)


def causal_conv1d(x, weight, bias):
    """`x` is (batch, steps, channels). A filter's last tap weighs the present step."""
    return _CausalConv1d.apply(x, weight, bias)


def causal_conv1d_reference(x: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor) -> torch.Tensor:
    n_channels, width = weight.shape
    padded = F.pad(x.float().mT, (width - 1, 0))
    z = F.conv1d(padded, weight.float()[:, None], bias.float(), groups=n_channels)
    return F.silu(z).mT.to(x.dtype)


SEQUENCES = Tensor(("batch", "steps", "channels"))

CAUSAL_CONV1D = Substrate(
    name="causal_conv1d",
    launcher="causal_conv1d",
    reference="causal_conv1d_reference",
    dims={
        "batch": Dim(independent=True),
        "steps": Dim(tile=BLOCK_STEPS),
        "channels": Dim(tile=BLOCK_CHANNELS),
    },
    tensors={
        "x": SEQUENCES,
        "weight": Tensor(("channels", "width"), initialiser="fan-in", fan_in=("width",)),
        "bias": Tensor(("channels",), initialiser="fan-in", fan_in=("width",)),
    },
    constants={"width": 4},
    reduces=("width",),
    supports=("float16", "bfloat16", "strides", "huge-tensors"),
    backward=Backward(of=("x", "weight", "bias"), upstream={"dy": SEQUENCES}, reduces=("batch", "steps")),
    problems=[Problem("causal_conv1d", "Causal depthwise convolution")],
)
