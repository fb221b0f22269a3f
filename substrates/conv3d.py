"""3D convolution without padding, as an implicit matrix product.

Tiles run over channels and filter positions together, so an input of few channels wastes few lanes.
"""

import torch
import torch.nn.functional as F
import triton
import triton.language as tl

from kernelmut.substrate import Dim, Official, Problem, Substrate, Tensor

BLOCK_FILTERS = 64
BLOCK_VOXELS = 128
BLOCK_TAPS = 16


@triton.jit
def _input_offsets(indices, box_height, box_width, height, width):
    """Where a box's elements, counted in order, lie in a volume that starts at the same corner."""
    lines = indices // box_width
    return ((lines // box_height) * height + lines % box_height) * width + indices % box_width


@triton.jit
def _conv3d_kernel(
    x_ptr,
    weight_ptr,
    y_ptr,
    in_channels,
    height,
    width,
    in_voxels,
    out_channels,
    out_height,
    out_width,
    out_voxels,
    filter_height,
    filter_width,
    filter_voxels,
    BLOCK_F: tl.constexpr,
    BLOCK_V: tl.constexpr,
    BLOCK_T: tl.constexpr,
):
    voxels = tl.program_id(0) * BLOCK_V + tl.arange(0, BLOCK_V)
    filters = tl.program_id(1) * BLOCK_F + tl.arange(0, BLOCK_F)
    sample = tl.program_id(2)
    n_taps = in_channels * filter_voxels
    voxel_mask = voxels[:, None] < out_voxels
    filter_mask = filters[None, :] < out_channels
    corners = _input_offsets(voxels, out_height, out_width, height, width)
    corner_ptrs = x_ptr + sample * in_channels * in_voxels + corners[:, None]

    # Where Triton sees no contiguous axis it runs threads along the first, so that one follows the input.
    y = tl.zeros((BLOCK_V, BLOCK_F), dtype=tl.float32)
    for start in range(0, n_taps, BLOCK_T):
        taps = start + tl.arange(0, BLOCK_T)
        tap_mask = taps < n_taps
        weight_ptrs = weight_ptr + taps[:, None] * out_channels + filters[None, :]
        weights = tl.load(weight_ptrs, mask=filter_mask & tap_mask[:, None], other=0.0)
        shifts = _input_offsets(taps % filter_voxels, filter_height, filter_width, height, width)
        tap_offsets = (taps // filter_voxels) * in_voxels + shifts
        patches = tl.load(corner_ptrs + tap_offsets[None, :], mask=tap_mask[None, :] & voxel_mask, other=0.0)
        y += tl.dot(patches, weights, input_precision="ieee")

    y_ptrs = y_ptr + (sample * out_channels + filters[None, :]) * out_voxels + voxels[:, None]
    tl.store(y_ptrs, y, mask=filter_mask & voxel_mask)


def conv3d(x: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
    x = x.contiguous()
    batch, in_channels, depth, height, width = x.shape
    out_channels, _, filter_depth, filter_height, filter_width = weight.shape
    weight = weight.flatten(1).t().contiguous()
    out_depth = depth - filter_depth + 1
    out_height = height - filter_height + 1
    out_width = width - filter_width + 1
    out_voxels = out_depth * out_height * out_width
    y = torch.empty((batch, out_channels, out_depth, out_height, out_width), dtype=x.dtype, device=x.device)
    grid = (triton.cdiv(out_voxels, BLOCK_VOXELS), triton.cdiv(out_channels, BLOCK_FILTERS), batch)
    _conv3d_kernel[grid](
        x,
        weight,
        y,
        in_channels,
        height,
        width,
        depth * height * width,
        out_channels,
        out_height,
        out_width,
        out_voxels,
        filter_height,
        filter_width,
        filter_depth * filter_height * filter_width,
        BLOCK_F=BLOCK_FILTERS,
        BLOCK_V=BLOCK_VOXELS,
        BLOCK_T=BLOCK_TAPS,
        num_warps=8,
        num_stages=1,
    )
    return y


def conv3d_reference(x: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
    return F.conv3d(x, weight)


TAPS = ("in_channels", "filter_depth", "filter_height", "filter_width")

CONV3D = Substrate(
    name="conv3d",
    launcher="conv3d",
    reference="conv3d_reference",
    # Tiles run over the flattened output, so the spatial ones are nominal. This order keeps probes small.
    dims={
        "batch": Dim(independent=True),
        "in_channels": Dim(),
        "height": Dim(tile=2),
        "depth": Dim(tile=2),
        "width": Dim(tile=2),
        "out_channels": Dim(tile=BLOCK_FILTERS),
    },
    tensors={
        "x": Tensor(("batch", "in_channels", "depth", "height", "width")),
        "weight": Tensor(
            ("out_channels", "in_channels", "filter_depth", "filter_height", "filter_width"),
            initialiser="fan-in",
            fan_in=TAPS,
        ),
    },
    constants={"filter_depth": 3, "filter_height": 3, "filter_width": 3},
    reduces=TAPS,
    supports=("float16", "bfloat16", "strides"),
    problems=[
        Problem(
            "L1/54",
            "Convolution, 3D",
            official={
                "current": Official(
                    {
                        "batch": 16,
                        "in_channels": 3,
                        "out_channels": 64,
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
                        "depth": 64,
                        "height": 64,
                        "width": 64,
                    },
                    "normal",
                ),
            },
            minimum={"depth": 3, "height": 3, "width": 3},
            output_share=19,
        ),
        Problem(
            "L1/59",
            "Convolution, 3D, with a flat filter",
            official={
                "current": Official(
                    {
                        "batch": 16,
                        "in_channels": 3,
                        "out_channels": 64,
                        "depth": 256,
                        "height": 256,
                        "width": 10,
                    }
                ),
                "v0": Official(
                    {
                        "batch": 16,
                        "in_channels": 3,
                        "out_channels": 64,
                        "depth": 256,
                        "height": 256,
                        "width": 10,
                    },
                    "normal",
                ),
            },
            options={"filter_width": 1},
            minimum={"depth": 3, "height": 3},
            output_share=21,
        ),
        Problem(
            "L1/60",
            "Convolution, 3D, with an oblong filter",
            official={
                "current": Official(
                    {
                        "batch": 16,
                        "in_channels": 3,
                        "out_channels": 64,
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
                        "depth": 64,
                        "height": 64,
                        "width": 64,
                    },
                    "normal",
                ),
            },
            options={"filter_depth": 3, "filter_height": 5, "filter_width": 7},
            minimum={"depth": 3, "height": 5, "width": 7},
            output_share=18,
        ),
        Problem(
            "L1/66",
            "Convolution, 3D, with an oblong volume and filter",
            official={
                "current": Official(
                    {
                        "batch": 8,
                        "in_channels": 3,
                        "out_channels": 64,
                        "depth": 16,
                        "height": 128,
                        "width": 128,
                    }
                ),
                "v0": Official(
                    {
                        "batch": 16,
                        "in_channels": 3,
                        "out_channels": 64,
                        "depth": 16,
                        "height": 256,
                        "width": 256,
                    },
                    "normal",
                ),
            },
            options={"filter_depth": 3, "filter_height": 5, "filter_width": 7},
            minimum={"depth": 3, "height": 5, "width": 7},
            output_share=17,
        ),
    ],
)
