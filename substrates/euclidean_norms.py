"""Division by a Euclidean norm: of each row (L2), or of the whole tensor (Frobenius)."""

import torch
import triton
import triton.language as tl

from kernelmut.substrate import Dim, Official, Problem, Substrate, Tensor

BLOCK_SIZE = 1024
BLOCK_CHUNK = 8192  # The elements that one program reduces to a partial norm.


@triton.jit
def _norm(x_ptr, length, BLOCK: tl.constexpr):
    squares = tl.zeros((BLOCK,), dtype=tl.float32)
    for start in range(0, length, BLOCK):
        offsets = start + tl.arange(0, BLOCK)
        x = tl.load(x_ptr + offsets, mask=offsets < length, other=0.0).to(tl.float32)
        squares += x * x
    return tl.sqrt(tl.sum(squares, axis=0))


@triton.jit
def _l2_norm_kernel(x_ptr, y_ptr, n_cols, BLOCK: tl.constexpr):
    row_start = tl.program_id(0).to(tl.int64) * n_cols
    norm = _norm(x_ptr + row_start, n_cols, BLOCK)
    for start in range(0, n_cols, BLOCK):
        cols = start + tl.arange(0, BLOCK)
        in_row = cols < n_cols
        x = tl.load(x_ptr + row_start + cols, mask=in_row).to(tl.float32)
        tl.store(y_ptr + row_start + cols, x / norm, mask=in_row)


@triton.jit
def _chunk_norms_kernel(x_ptr, norms_ptr, n_elements, CHUNK: tl.constexpr, BLOCK: tl.constexpr):
    chunk = tl.program_id(0).to(tl.int64)
    chunk_start = chunk * CHUNK
    length = tl.minimum(n_elements - chunk_start, CHUNK)
    tl.store(norms_ptr + chunk, _norm(x_ptr + chunk_start, length, BLOCK))


@triton.jit
def _divide_by_norm_kernel(x_ptr, norm_ptr, y_ptr, n_elements, BLOCK: tl.constexpr):
    norm = tl.load(norm_ptr)
    offsets = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    mask = offsets < n_elements
    x = tl.load(x_ptr + offsets, mask=mask).to(tl.float32)
    tl.store(y_ptr + offsets, x / norm, mask=mask)


def l2_norm(x: torch.Tensor) -> torch.Tensor:
    x = x.contiguous()
    n_rows, n_cols = x.shape
    y = torch.empty_like(x)
    _l2_norm_kernel[(n_rows,)](x, y, n_cols, BLOCK=BLOCK_SIZE)
    return y


def _chunk_norms(x: torch.Tensor) -> torch.Tensor:
    n_chunks = triton.cdiv(x.numel(), BLOCK_CHUNK)
    norms = torch.empty(n_chunks, dtype=torch.float32, device=x.device)
    _chunk_norms_kernel[(n_chunks,)](x, norms, x.numel(), CHUNK=BLOCK_CHUNK, BLOCK=BLOCK_SIZE)
    return norms


def frobenius_norm(x: torch.Tensor) -> torch.Tensor:
    x = x.contiguous()
    # The norm of the chunks' norms is the norm of the whole.
    norms = _chunk_norms(x)
    while norms.numel() > 1:
        norms = _chunk_norms(norms)
    y = torch.empty_like(x)
    grid = (triton.cdiv(x.numel(), BLOCK_SIZE),)
    _divide_by_norm_kernel[grid](x, norms, y, x.numel(), BLOCK=BLOCK_SIZE)
    return y


def l2_norm_reference(x: torch.Tensor) -> torch.Tensor:
    norms: torch.Tensor = x.norm(p=2, dim=1, keepdim=True)
    return x / norms


def frobenius_norm_reference(x: torch.Tensor) -> torch.Tensor:
    norm: torch.Tensor = x.norm(p="fro")
    return x / norm


L2_NORM = Substrate(
    name="l2_norm",
    launcher="l2_norm",
    reference="l2_norm_reference",
    dims={"rows": Dim(independent=True), "cols": Dim(tile=BLOCK_SIZE)},
    tensors={"x": Tensor(("rows", "cols"))},
    reduces=("cols",),
    supports=("float16", "bfloat16", "strides", "huge-tensors"),
    problems=[
        Problem(
            "L1/39",
            "L2 norm",
            official={
                "current": Official({"rows": 32768, "cols": 65535}),
                "v0": Official({"rows": 16, "cols": 16384}, "normal"),
            },
        )
    ],
)

FROBENIUS_NORM = Substrate(
    name="frobenius_norm",
    launcher="frobenius_norm",
    reference="frobenius_norm_reference",
    dims={
        "batch": Dim(),
        "channels": Dim(),
        "height": Dim(),
        "width": Dim(tile=BLOCK_SIZE, extra_sizes=(BLOCK_CHUNK + 1,)),
    },
    tensors={"x": Tensor(("batch", "channels", "height", "width"))},
    reduces=("batch", "channels", "height", "width"),
    supports=("float16", "bfloat16", "strides"),
    problems=[
        Problem(
            "L1/37",
            "Frobenius norm",
            official={
                "current": Official({"batch": 112, "channels": 64, "height": 512, "width": 512}),
                "v0": Official({"batch": 16, "channels": 64, "height": 256, "width": 256}, "normal"),
            },
        )
    ],
)
