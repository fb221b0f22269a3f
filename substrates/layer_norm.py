"""Layer normalisation over every axis but the first, for a few very long rows.

One program per row would leave most of a GPU idle. So rows are cut into chunks, whose means and
centred sums of squares are then merged.
"""

import torch
import torch.nn.functional as F
import triton
import triton.language as tl

from kernelmut.substrate import Dim, Official, Problem, Substrate, Tensor

BLOCK_COLS = 1024
BLOCK_CHUNKS = 32


@triton.jit
def _chunk_moments_kernel(x_ptr, chunk_mean_ptr, chunk_m2_ptr, n_cols, n_chunks, CHUNK: tl.constexpr):
    row = tl.program_id(0).to(tl.int64)
    chunk = tl.program_id(1)
    cols = chunk * CHUNK + tl.arange(0, CHUNK)
    mask = cols < n_cols
    x = tl.load(x_ptr + row * n_cols + cols, mask=mask, other=0.0).to(tl.float32)
    mean = tl.sum(x, axis=0) / tl.minimum(n_cols - chunk * CHUNK, CHUNK)
    centred = tl.where(mask, x - mean, 0.0)
    tl.store(chunk_mean_ptr + row * n_chunks + chunk, mean)
    tl.store(chunk_m2_ptr + row * n_chunks + chunk, tl.sum(centred * centred, axis=0))


@triton.jit
def _merge_moments_kernel(
    chunk_mean_ptr,
    chunk_m2_ptr,
    mean_ptr,
    rstd_ptr,
    n_cols,
    n_chunks,
    eps,
    CHUNK: tl.constexpr,
    BLOCK: tl.constexpr,
):
    row = tl.program_id(0)
    chunk_mean_ptr += row * n_chunks
    chunk_m2_ptr += row * n_chunks

    sums = tl.zeros((BLOCK,), dtype=tl.float32)
    for start in range(0, n_chunks, BLOCK):
        chunks = start + tl.arange(0, BLOCK)
        counts = tl.minimum(n_cols - chunks * CHUNK, CHUNK)
        sums += counts * tl.load(chunk_mean_ptr + chunks, mask=chunks < n_chunks, other=0.0)
    mean = tl.sum(sums, axis=0) / n_cols

    m2 = tl.zeros((BLOCK,), dtype=tl.float32)
    for start in range(0, n_chunks, BLOCK):
        chunks = start + tl.arange(0, BLOCK)
        mask = chunks < n_chunks
        counts = tl.minimum(n_cols - chunks * CHUNK, CHUNK)
        shift = tl.load(chunk_mean_ptr + chunks, mask=mask) - mean
        chunk_m2 = tl.load(chunk_m2_ptr + chunks, mask=mask)
        m2 += tl.where(mask, chunk_m2 + counts * shift * shift, 0.0)
    variance = tl.sum(m2, axis=0) / n_cols

    tl.store(mean_ptr + row, mean)
    tl.store(rstd_ptr + row, 1.0 / tl.sqrt(variance + eps))


@triton.jit
def _layer_norm_kernel(x_ptr, weight_ptr, bias_ptr, mean_ptr, rstd_ptr, y_ptr, n_cols, BLOCK: tl.constexpr):
    row = tl.program_id(0).to(tl.int64)
    cols = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    mask = cols < n_cols
    mean = tl.load(mean_ptr + row)
    rstd = tl.load(rstd_ptr + row)
    x = tl.load(x_ptr + row * n_cols + cols, mask=mask).to(tl.float32)
    weight = tl.load(weight_ptr + cols, mask=mask).to(tl.float32)
    bias = tl.load(bias_ptr + cols, mask=mask).to(tl.float32)
    tl.store(y_ptr + row * n_cols + cols, (x - mean) * rstd * weight + bias, mask=mask)


def layer_norm(x: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor, *, eps: float) -> torch.Tensor:
    x = x.contiguous()
    weight = weight.contiguous()
    bias = bias.contiguous()
    n_rows, n_cols = x.shape[0], weight.numel()
    n_chunks = triton.cdiv(n_cols, BLOCK_COLS)

    chunk_mean = torch.empty((n_rows, n_chunks), dtype=torch.float32, device=x.device)
    chunk_m2 = torch.empty_like(chunk_mean)
    _chunk_moments_kernel[(n_rows, n_chunks)](x, chunk_mean, chunk_m2, n_cols, n_chunks, CHUNK=BLOCK_COLS)

    mean = torch.empty(n_rows, dtype=torch.float32, device=x.device)
    rstd = torch.empty_like(mean)
    _merge_moments_kernel[(n_rows,)](
        chunk_mean,
        chunk_m2,
        mean,
        rstd,
        n_cols,
        n_chunks,
        eps,
        CHUNK=BLOCK_COLS,
        BLOCK=BLOCK_CHUNKS,
        num_warps=1,
    )

    y = torch.empty_like(x)
    _layer_norm_kernel[(n_rows, n_chunks)](x, weight, bias, mean, rstd, y, n_cols, BLOCK=BLOCK_COLS)
    return y


def layer_norm_reference(
    x: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor, *, eps: float
) -> torch.Tensor:
    return F.layer_norm(x, weight.shape, weight, bias, eps)


OFFICIAL_SIZES = {"batch": 16, "channels": 64, "height": 256, "width": 256}

LAYER_NORM = Substrate(
    name="layer_norm",
    launcher="layer_norm",
    reference="layer_norm_reference",
    dims={
        "batch": Dim(independent=True),
        "channels": Dim(),
        "height": Dim(),
        # The extra size has more chunks than one step of the merge takes.
        "width": Dim(tile=BLOCK_COLS, extra_sizes=((BLOCK_CHUNKS + 1) * BLOCK_COLS + 5,)),
    },
    tensors={
        "x": Tensor(("batch", "channels", "height", "width")),
        "weight": Tensor(("channels", "height", "width"), initialiser="ones"),
        "bias": Tensor(("channels", "height", "width"), initialiser="zeros"),
    },
    options={"eps": 1e-5},
    reduces=("channels", "height", "width"),
    supports=("float16", "bfloat16", "strides", "huge-tensors"),
    problems=[
        Problem(
            "L1/40",
            "Layer norm",
            official={"current": Official(OFFICIAL_SIZES), "v0": Official(OFFICIAL_SIZES, "normal")},
        )
    ],
)
