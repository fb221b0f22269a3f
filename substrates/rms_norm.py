"""RMS normalisation over the channels of an NCHW tensor, without a weight."""

import torch
import triton
import triton.language as tl

from kernelmut.substrate import Dim, Official, Problem, Substrate, Tensor

BLOCK_CHANNELS = 16
BLOCK_PIXELS = 128


@triton.jit
def _rms_norm_kernel(x_ptr, y_ptr, n_channels, n_pixels, eps, BLOCK_C: tl.constexpr, BLOCK_P: tl.constexpr):
    image_start = tl.program_id(0).to(tl.int64) * n_channels * n_pixels
    x_ptr += image_start
    y_ptr += image_start
    pixels = tl.program_id(1) * BLOCK_P + tl.arange(0, BLOCK_P)
    pixel_mask = pixels[None, :] < n_pixels

    squares = tl.zeros((BLOCK_C, BLOCK_P), dtype=tl.float32)
    for start in range(0, n_channels, BLOCK_C):
        channels = start + tl.arange(0, BLOCK_C)
        offsets = channels[:, None] * n_pixels + pixels[None, :]
        mask = (channels[:, None] < n_channels) & pixel_mask
        x = tl.load(x_ptr + offsets, mask=mask, other=0.0).to(tl.float32)
        squares += x * x
    inverse_rms = tl.rsqrt(tl.sum(squares, axis=0) / n_channels + eps)

    for start in range(0, n_channels, BLOCK_C):
        channels = start + tl.arange(0, BLOCK_C)
        offsets = channels[:, None] * n_pixels + pixels[None, :]
        mask = (channels[:, None] < n_channels) & pixel_mask
        x = tl.load(x_ptr + offsets, mask=mask).to(tl.float32)
        tl.store(y_ptr + offsets, x * inverse_rms[None, :], mask=mask)


def rms_norm(x: torch.Tensor, *, eps: float) -> torch.Tensor:
    x = x.contiguous()
    n_images, n_channels, height, width = x.shape
    n_pixels = height * width
    y = torch.empty_like(x)
    grid = (n_images, triton.cdiv(n_pixels, BLOCK_PIXELS))
    _rms_norm_kernel[grid](x, y, n_channels, n_pixels, eps, BLOCK_C=BLOCK_CHANNELS, BLOCK_P=BLOCK_PIXELS)
    return y


def rms_norm_reference(x: torch.Tensor, *, eps: float) -> torch.Tensor:
    mean_square = x.pow(2).mean(dim=1, keepdim=True)
    return x / (mean_square + eps).sqrt()


RMS_NORM = Substrate(
    name="rms_norm",
    launcher="rms_norm",
    reference="rms_norm_reference",
    dims={
        "batch": Dim(independent=True),
        "channels": Dim(tile=BLOCK_CHANNELS),
        "height": Dim(independent=True),
        "width": Dim(tile=BLOCK_PIXELS, independent=True),
    },
    tensors={"x": Tensor(("batch", "channels", "height", "width"))},
    options={"eps": 1e-5},
    reduces=("channels",),
    supports=("float16", "bfloat16", "strides", "huge-tensors"),
    problems=[
        Problem(
            "L1/36",
            "RMS norm",
            official={
                "current": Official({"batch": 112, "channels": 64, "height": 512, "width": 512}),
                "v0": Official({"batch": 16, "channels": 64, "height": 256, "width": 256}, "normal"),
            },
        )
    ],
)
