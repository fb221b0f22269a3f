"""The mean triplet margin loss, by Euclidean distances between rows."""

import torch
import torch.nn.functional as F
import triton
import triton.language as tl

from kernelmut.substrate import Dim, Official, Problem, Substrate, Tensor

BLOCK_ROWS = 16
BLOCK_COLS = 64


@triton.jit
def _triplet_loss_kernel(
    anchor_ptr,
    positive_ptr,
    negative_ptr,
    loss_ptr,
    n_rows,
    n_cols,
    margin,
    eps,
    BLOCK_R: tl.constexpr,
    BLOCK_C: tl.constexpr,
):
    rows = tl.program_id(0).to(tl.int64) * BLOCK_R + tl.arange(0, BLOCK_R)
    row_mask = rows < n_rows
    near_squares = tl.zeros((BLOCK_R, BLOCK_C), dtype=tl.float32)
    far_squares = tl.zeros((BLOCK_R, BLOCK_C), dtype=tl.float32)
    square_gaps = tl.zeros((BLOCK_R, BLOCK_C), dtype=tl.float32)
    for start in range(0, n_cols, BLOCK_C):
        cols = start + tl.arange(0, BLOCK_C)
        mask = row_mask[:, None] & (cols[None, :] < n_cols)
        offsets = rows[:, None] * n_cols + cols[None, :]
        anchor = tl.load(anchor_ptr + offsets, mask=mask, other=0.0).to(tl.float32)
        positive = tl.load(positive_ptr + offsets, mask=mask, other=0.0).to(tl.float32)
        negative = tl.load(negative_ptr + offsets, mask=mask, other=0.0).to(tl.float32)
        # As in PyTorch, eps goes into each difference.
        shift = tl.where(mask, eps, 0.0)
        near = anchor - positive + shift
        far = anchor - negative + shift
        near_squares += near * near
        far_squares += far * far
        square_gaps += (negative - positive) * (near + far)
    # Subtracting the distances would cancel for a distant anchor, so their squares' gap goes over their sum.
    distances = tl.sqrt(tl.sum(near_squares, axis=1)) + tl.sqrt(tl.sum(far_squares, axis=1))
    excess = tl.where(distances > 0.0, tl.sum(square_gaps, axis=1) / distances, 0.0)
    losses = tl.where(row_mask, tl.maximum(excess + margin, 0.0), 0.0)
    tl.atomic_add(loss_ptr, tl.sum(losses, axis=0) / n_rows, sem="relaxed")


def triplet_loss(
    anchor: torch.Tensor, positive: torch.Tensor, negative: torch.Tensor, *, margin: float, eps: float
) -> torch.Tensor:
    anchor = anchor.contiguous()
    positive = positive.contiguous()
    negative = negative.contiguous()
    n_rows, n_cols = anchor.shape
    loss = torch.zeros((), dtype=torch.float32, device=anchor.device)
    _triplet_loss_kernel[(triton.cdiv(n_rows, BLOCK_ROWS),)](
        anchor, positive, negative, loss, n_rows, n_cols, margin, eps, BLOCK_R=BLOCK_ROWS, BLOCK_C=BLOCK_COLS
    )
    return loss.to(anchor.dtype)


def triplet_loss_reference(
    anchor: torch.Tensor, positive: torch.Tensor, negative: torch.Tensor, *, margin: float, eps: float
) -> torch.Tensor:
    return F.triplet_margin_loss(anchor, positive, negative, margin=margin, eps=eps)


MATRIX = Tensor(("rows", "cols"))

TRIPLET_LOSS = Substrate(
    name="triplet_loss",
    launcher="triplet_loss",
    reference="triplet_loss_reference",
    dims={"rows": Dim(tile=BLOCK_ROWS), "cols": Dim(tile=BLOCK_COLS)},
    tensors={"anchor": MATRIX, "positive": MATRIX, "negative": MATRIX},
    options={"margin": 1.0, "eps": 1e-6},
    reduces=("rows", "cols"),
    subtracts_sums=True,
    supports=("float16", "bfloat16", "strides"),
    problems=[
        Problem(
            "L1/99",
            "Triplet margin loss",
            official={
                "current": Official(
                    {"rows": 32768, "cols": 8192}, exceptions={"anchor": "uniform-times-scalar"}
                ),
                "v0": Official({"rows": 128, "cols": 4096}, "normal"),
            },
        )
    ],
)
