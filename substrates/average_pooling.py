"""Average pooling: over disjoint squares in two dimensions, and over padded, overlapping cubes in three."""

import torch
import torch.nn.functional as F
import triton
import triton.language as tl

from kernelmut.substrate import Dim, Official, Problem, Substrate, Tensor

BLOCK_SQUARES = 64
BLOCK_CUBES = 512


@triton.jit
def _avg_pool2d_kernel(
    x_ptr,
    y_ptr,
    height,
    width,
    out_width,
    n_outputs,
    WINDOW: tl.constexpr,
    LANES: tl.constexpr,
    BLOCK: tl.constexpr,
):
    plane = tl.program_id(0).to(tl.int64)
    outputs = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    output_mask = outputs < n_outputs
    corners = ((outputs // out_width) * width + outputs % out_width) * WINDOW
    # Each window's row is read by neighbouring lanes, so that wide windows still load in whole lines.
    lanes = tl.arange(0, LANES)
    x_ptrs = x_ptr + plane * height * width + corners[:, None] + lanes[None, :]
    mask = output_mask[:, None] & (lanes[None, :] < WINDOW)

    sums = tl.zeros((BLOCK, LANES), dtype=tl.float32)
    for row in range(WINDOW):
        sums += tl.load(x_ptrs + row * width, mask=mask, other=0.0).to(tl.float32)
    means = tl.sum(sums, axis=1) / (WINDOW * WINDOW)
    tl.store(y_ptr + plane * n_outputs + outputs, means, mask=output_mask)


@triton.jit
def _avg_pool3d_kernel(
    x_ptr,
    y_ptr,
    depth,
    height,
    width,
    out_height,
    out_width,
    n_outputs,
    stride,
    padding,
    WINDOW: tl.constexpr,
    BLOCK: tl.constexpr,
):
    volume = tl.program_id(0).to(tl.int64)
    outputs = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    x_ptr += volume * depth * height * width
    out_lines = outputs // out_width
    front = (out_lines // out_height) * stride - padding
    top = (out_lines % out_height) * stride - padding
    left = (outputs % out_width) * stride - padding

    sums = tl.zeros((BLOCK,), dtype=tl.float32)
    for i in range(WINDOW):
        layers = front + i
        layer_mask = (layers >= 0) & (layers < depth)
        for j in range(WINDOW):
            rows = top + j
            line_mask = layer_mask & (rows >= 0) & (rows < height)
            line_ptrs = x_ptr + (layers * height + rows) * width
            for k in tl.static_range(WINDOW):
                cols = left + k
                sums += tl.load(line_ptrs + cols, line_mask & (cols >= 0) & (cols < width), 0.0).to(
                    tl.float32
                )
    # Padding counts towards the divisor, as it does by default in PyTorch.
    tl.store(y_ptr + volume * n_outputs + outputs, sums / (WINDOW * WINDOW * WINDOW), outputs < n_outputs)


def avg_pool2d(x: torch.Tensor, *, kernel_size: int) -> torch.Tensor:
    x = x.contiguous()
    batch, channels, height, width = x.shape
    out_height, out_width = height // kernel_size, width // kernel_size
    n_outputs = out_height * out_width
    y = torch.empty((batch, channels, out_height, out_width), dtype=x.dtype, device=x.device)
    _avg_pool2d_kernel[(batch * channels, triton.cdiv(n_outputs, BLOCK_SQUARES))](
        x,
        y,
        height,
        width,
        out_width,
        n_outputs,
        WINDOW=kernel_size,
        LANES=triton.next_power_of_2(kernel_size),
        BLOCK=BLOCK_SQUARES,
    )
    return y


def avg_pool3d(x: torch.Tensor, *, kernel_size: int, stride: int, padding: int) -> torch.Tensor:
    x = x.contiguous()
    batch, channels, depth, height, width = x.shape
    out_depth, out_height, out_width = (
        (size + 2 * padding - kernel_size) // stride + 1 for size in (depth, height, width)
    )
    n_outputs = out_depth * out_height * out_width
    y = torch.empty((batch, channels, out_depth, out_height, out_width), dtype=x.dtype, device=x.device)
    _avg_pool3d_kernel[(batch * channels, triton.cdiv(n_outputs, BLOCK_CUBES))](
        x,
        y,
        depth,
        height,
        width,
        out_height,
        out_width,
        n_outputs,
        stride,
        padding,
        WINDOW=kernel_size,
        BLOCK=BLOCK_CUBES,
    )
    return y


def avg_pool2d_reference(x: torch.Tensor, *, kernel_size: int) -> torch.Tensor:
    return F.avg_pool2d(x, kernel_size)


def avg_pool3d_reference(x: torch.Tensor, *, kernel_size: int, stride: int, padding: int) -> torch.Tensor:
    # On a CPU, PyTorch has this operator in no half type.
    return F.avg_pool3d(x.float(), kernel_size, stride, padding).to(x.dtype)


AVG_POOL2D = Substrate(
    name="avg_pool2d",
    launcher="avg_pool2d",
    reference="avg_pool2d_reference",
    dims={
        "batch": Dim(independent=True),
        "channels": Dim(independent=True),
        # Tiles run over the flattened plane, so these are nominal: four windows each way.
        "height": Dim(tile=44),
        "width": Dim(tile=44),
    },
    tensors={"x": Tensor(("batch", "channels", "height", "width"))},
    options={"kernel_size": 11},
    reduces=("kernel_size", "kernel_size"),
    supports=("float16", "bfloat16", "strides", "huge-tensors"),
    problems=[
        Problem(
            "L1/45",
            "Average pooling, 2D",
            official={"current": Official({"batch": 16, "channels": 64, "height": 2048, "width": 2048})},
            minimum={"height": 11, "width": 11},
            output_share=0.0082,
        )
    ],
)

SIZES_3D = {"batch": 16, "channels": 32}

AVG_POOL3D = Substrate(
    name="avg_pool3d",
    launcher="avg_pool3d",
    reference="avg_pool3d_reference",
    dims={
        "batch": Dim(independent=True),
        "channels": Dim(independent=True),
        # Tiles run over the flattened volume, so these are nominal: ragged sizes fill over two real tiles.
        "depth": Dim(tile=4),
        "height": Dim(tile=8),
        "width": Dim(tile=8),
    },
    tensors={"x": Tensor(("batch", "channels", "depth", "height", "width"))},
    options={"kernel_size": 3, "stride": 2, "padding": 1},
    reduces=("kernel_size", "kernel_size", "kernel_size"),
    supports=("float16", "bfloat16", "strides", "huge-tensors"),
    problems=[
        Problem(
            "L1/46",
            "Average pooling, 3D",
            official={
                "current": Official({**SIZES_3D, "depth": 128, "height": 128, "width": 256}),
                "v0": Official({**SIZES_3D, "depth": 64, "height": 64, "width": 64}, "normal"),
            },
            # PyTorch refuses a volume smaller than the window, even where the padding would fill it.
            minimum={"depth": 3, "height": 3, "width": 3},
        )
    ],
)
