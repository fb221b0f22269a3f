"""Instance normalisation without weights: one program to each plane of each image."""

import torch
import torch.nn.functional as F
import triton
import triton.language as tl

from kernelmut.substrate import Dim, Official, Problem, Substrate, Tensor

BLOCK_PIXELS = 512


@triton.jit
def _instance_norm_kernel(x_ptr, y_ptr, n_pixels, eps, BLOCK: tl.constexpr):
    plane_start = tl.program_id(0).to(tl.int64) * n_pixels
    x_ptr += plane_start
    y_ptr += plane_start

    # Each tile's moments are merged into the running ones, so one pass gives both and nothing cancels.
    mean = 0.0
    m2 = 0.0
    for start in range(0, n_pixels, BLOCK):
        pixels = start + tl.arange(0, BLOCK)
        mask = pixels < n_pixels
        x = tl.load(x_ptr + pixels, mask, 0.0).to(tl.float32)
        tile_count = tl.minimum(n_pixels - start, BLOCK)
        tile_mean = tl.sum(x, axis=0) / tile_count
        centred = tl.where(mask, x - tile_mean, 0.0)
        shift = tile_mean - mean
        step = shift * (tile_count / (start + tile_count))
        mean += step
        m2 += tl.sum(centred * centred, axis=0) + shift * step * start
    variance = m2 / n_pixels
    rstd = tl.rsqrt(variance + eps)

    for start in range(0, n_pixels, BLOCK):
        pixels = start + tl.arange(0, BLOCK)
        mask = pixels < n_pixels
        x = tl.load(x_ptr + pixels, mask).to(tl.float32)
        tl.store(y_ptr + pixels, (x - mean) * rstd, mask)


def instance_norm(x: torch.Tensor, *, eps: float = 1e-5) -> torch.Tensor:
    x = x.contiguous()
    n_images, n_channels, height, width = x.shape
    y = torch.empty_like(x)
    _instance_norm_kernel[(n_images * n_channels,)](x, y, height * width, eps, BLOCK=BLOCK_PIXELS)
    return y


def instance_norm_reference(x: torch.Tensor, *, eps: float) -> torch.Tensor:
    return F.instance_norm(x, eps=eps)


INSTANCE_NORM = Substrate(
    name="instance_norm",
    launcher="instance_norm",
    reference="instance_norm_reference",
    dims={
        "batch": Dim(independent=True),
        "channels": Dim(independent=True),
        "height": Dim(),
        # PyTorch refuses a plane of one pixel.
        "width": Dim(tile=BLOCK_PIXELS, minimum=2),
    },
    tensors={"x": Tensor(("batch", "channels", "height", "width"))},
    options={"eps": 1e-5},
    reduces=("height", "width"),
    subtracts_sums=True,
    supports=("float16", "bfloat16", "strides", "huge-tensors"),
    problems=[
        Problem(
            "L1/34",
            "Instance norm",
            official={
                "current": Official({"batch": 112, "channels": 64, "height": 512, "width": 512}),
                "v0": Official({"batch": 16, "channels": 64, "height": 256, "width": 256}, "normal"),
            },
        )
    ],
)
