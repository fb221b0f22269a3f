"""Transposed 3D convolution at a stride of one, in which each output gathers the inputs that reach it.

A tile of taps runs over channels and filter columns together. Loops go over the filter's planes and rows.
"""

import torch
import torch.nn.functional as F
import triton
import triton.language as tl

from kernelmut.substrate import Dim, Official, Problem, Substrate, Tensor

BLOCK_FILTERS = 32
BLOCK_VOXELS = 128
BLOCK_TAPS = 16


@triton.jit
def _conv_transpose3d_kernel(
    x_ptr,
    weight_ptr,
    y_ptr,
    in_channels,
    depth,
    height,
    width,
    out_channels,
    out_height,
    out_width,
    n_voxels,
    filter_depth,
    filter_height,
    filter_width,
    BLOCK_F: tl.constexpr,
    BLOCK_V: tl.constexpr,
    BLOCK_T: tl.constexpr,
):
    voxels = tl.program_id(0) * BLOCK_V + tl.arange(0, BLOCK_V)
    filters = tl.program_id(1) * BLOCK_F + tl.arange(0, BLOCK_F)
    sample = tl.program_id(2)
    n_taps = in_channels * filter_width
    filter_mask = filters[:, None] < out_channels
    out_planes = voxels // (out_height * out_width)
    out_rows = voxels // out_width % out_height
    out_cols = voxels % out_width

    y = tl.zeros((BLOCK_F, BLOCK_V), dtype=tl.float32)
    for start in range(0, n_taps, BLOCK_T):
        taps = start + tl.arange(0, BLOCK_T)
        tap_mask = taps < n_taps
        volumes = sample * in_channels + taps // filter_width
        cols = out_cols[None, :] - (taps % filter_width)[:, None]
        col_mask = tap_mask[:, None] & (cols >= 0) & (cols < width)
        col_offsets = volumes[:, None] * (depth * height * width) + cols
        weight_ptrs = weight_ptr + taps[None, :] * out_channels + filters[:, None]
        for line in range(filter_depth * filter_height):
            planes = out_planes - line // filter_height
            rows = out_rows - line % filter_height
            row_mask = (planes >= 0) & (planes < depth) & (rows >= 0) & (rows < height)
            offsets = col_offsets + ((planes * height + rows) * width)[None, :]
            x = tl.load(x_ptr + offsets, col_mask & row_mask[None, :], other=0.0)
            weights = tl.load(weight_ptrs, filter_mask & tap_mask[None, :], other=0.0)
            y = tl.dot(weights, x, y, input_precision="ieee")
            weight_ptrs += n_taps * out_channels

    y_ptrs = y_ptr + (sample * out_channels + filters[:, None]) * n_voxels + voxels[None, :]
    tl.store(y_ptrs, y, filter_mask & (voxels[None, :] < n_voxels))


def conv_transpose3d(x: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
    x = x.contiguous()
    batch, in_channels, depth, height, width = x.shape
    _, out_channels, filter_depth, filter_height, filter_width = weight.shape
    # One dense (taps, filters) matrix for each plane and row of the filter, so that its loads coalesce.
    weight = weight.permute(2, 3, 0, 4, 1).contiguous()
    out_depth = depth + filter_depth - 1
    out_height = height + filter_height - 1
    out_width = width + filter_width - 1
    n_voxels = out_depth * out_height * out_width
    y = x.new_empty((batch, out_channels, out_depth, out_height, out_width))
    grid = (triton.cdiv(n_voxels, BLOCK_VOXELS), triton.cdiv(out_channels, BLOCK_FILTERS), batch)
    _conv_transpose3d_kernel[grid](
        x,
        weight,
        y,
        in_channels,
        depth,
        height,
        width,
        out_channels,
        out_height,
        out_width,
        n_voxels,
        filter_depth,
        filter_height,
        filter_width,
        BLOCK_F=BLOCK_FILTERS,
        BLOCK_V=BLOCK_VOXELS,
        BLOCK_T=BLOCK_TAPS,
        num_stages=1,
    )
    return y


def conv_transpose3d_reference(x: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
    return F.conv_transpose3d(x, weight)


CONV_TRANSPOSE3D = Substrate(
    name="conv_transpose3d",
    launcher="conv_transpose3d",
    reference="conv_transpose3d_reference",
    # Small probes already span several tiles of taps and of voxels. This order keeps them small.
    dims={
        "batch": Dim(independent=True),
        "depth": Dim(),
        "in_channels": Dim(),
        "height": Dim(),
        "width": Dim(),
        "out_channels": Dim(tile=BLOCK_FILTERS),
    },
    tensors={
        "x": Tensor(("batch", "in_channels", "depth", "height", "width")),
        # PyTorch takes the fan-in from a weight's second axis, which here counts outputs.
        "weight": Tensor(
            ("in_channels", "out_channels", "filter_depth", "filter_height", "filter_width"),
            initialiser="fan-in",
            fan_in=("out_channels", "filter_depth", "filter_height", "filter_width"),
        ),
    },
    constants={"filter_depth": 3, "filter_height": 3, "filter_width": 3},
    reduces=("in_channels", "filter_depth", "filter_height", "filter_width"),
    supports=("float16", "bfloat16", "strides"),
    problems=[
        Problem(
            "L1/58",
            "Transposed convolution, 3D, with an oblong volume and filter",
            official={
                "current": Official(
                    {
                        "batch": 16,
                        "in_channels": 32,
                        "out_channels": 16,
                        "depth": 16,
                        "height": 32,
                        "width": 64,
                    }
                ),
                "v0": Official(
                    {
                        "batch": 16,
                        "in_channels": 32,
                        "out_channels": 16,
                        "depth": 16,
                        "height": 32,
                        "width": 64,
                    },
                    "normal",
                ),
            },
            options={"filter_depth": 3, "filter_height": 5, "filter_width": 7},
        ),
        Problem(
            "L1/61",
            "Transposed convolution, 3D",
            official={
                "current": Official(
                    {
                        "batch": 8,
                        "in_channels": 48,
                        "out_channels": 48,
                        "depth": 64,
                        "height": 64,
                        "width": 64,
                    }
                ),
                "v0": Official(
                    {
                        "batch": 16,
                        "in_channels": 3,
                        "out_channels": 64,
                        "depth": 32,
                        "height": 32,
                        "width": 32,
                    },
                    "normal",
                ),
            },
        ),
        Problem(
            "L1/68",
            "Transposed convolution, 3D, with an oblong filter",
            official={
                "current": Official(
                    {
                        "batch": 16,
                        "in_channels": 32,
                        "out_channels": 64,
                        "depth": 64,
                        "height": 64,
                        "width": 64,
                    }
                ),
                "v0": Official(
                    {
                        "batch": 16,
                        "in_channels": 32,
                        "out_channels": 64,
                        "depth": 64,
                        "height": 64,
                        "width": 64,
                    },
                    "normal",
                ),
            },
            options={"filter_depth": 3, "filter_height": 5, "filter_width": 5},
        ),
        Problem(
            "L1/70",
            "Transposed convolution, 3D, to fewer channels",
            official={
                "current": Official(
                    {
                        "batch": 8,
                        "in_channels": 48,
                        "out_channels": 24,
                        "depth": 96,
                        "height": 96,
                        "width": 96,
                    }
                ),
                "v0": Official(
                    {
                        "batch": 16,
                        "in_channels": 32,
                        "out_channels": 16,
                        "depth": 16,
                        "height": 32,
                        "width": 64,
                    },
                    "normal",
                ),
            },
        ),
    ],
)
