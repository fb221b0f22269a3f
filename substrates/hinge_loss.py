"""The mean hinge loss of a matrix of predictions, with one target for each column.

The benchmark draws a target for each row, but its matrix is square, and they broadcast along the last axis.
"""

import torch
import triton
import triton.language as tl

from kernelmut.substrate import Dim, Official, Problem, Substrate, Tensor

BLOCK_COLS = 1024
# Each program's atomic rounds the mean once more, so programs take several rows.
ROWS_PER_SPLIT = 2
MAX_SPLITS = 32


@triton.autotune(
    configs=[
        triton.Config({"BLOCK": BLOCK_COLS}, num_warps=4),
        triton.Config({"BLOCK": 2 * BLOCK_COLS}, num_warps=8),
    ],
    key=["n_rows", "n_cols"],
    reset_to_zero=["loss_ptr"],
)
@triton.jit
def _hinge_loss_kernel(
    predictions_ptr, targets_ptr, loss_ptr, row_stride, col_stride, n_rows, n_cols, BLOCK: tl.constexpr
):
    cols = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    mask = cols < n_cols
    targets = tl.load(targets_ptr + cols, mask=mask).to(tl.float32)
    sums = tl.zeros((BLOCK,), dtype=tl.float32)
    for row in range(tl.program_id(1).to(tl.int64), n_rows, tl.num_programs(1)):
        predictions = tl.load(predictions_ptr + row * row_stride + cols * col_stride, mask=mask)
        sums += tl.maximum(1.0 - predictions.to(tl.float32) * targets, 0.0)
    total = tl.sum(tl.where(mask, sums, 0.0), axis=0)
    tl.atomic_add(loss_ptr, total / n_rows / n_cols, sem="relaxed")


def hinge_loss(predictions: torch.Tensor, targets: torch.Tensor) -> torch.Tensor:
    targets = targets.contiguous()
    n_rows, n_cols = predictions.shape
    loss = torch.zeros((), dtype=torch.float32, device=predictions.device)
    n_splits = min(triton.cdiv(n_rows, ROWS_PER_SPLIT), MAX_SPLITS)

    def grid(meta: dict[str, int]) -> tuple[int, int]:
        return triton.cdiv(n_cols, meta["BLOCK"]), n_splits

    _hinge_loss_kernel[grid](
        predictions, targets, loss, predictions.stride(0), predictions.stride(1), n_rows, n_cols
    )
    return loss.to(predictions.dtype)


def hinge_loss_reference(predictions: torch.Tensor, targets: torch.Tensor) -> torch.Tensor:
    return (1 - predictions * targets).clamp(min=0).mean()


HINGE_LOSS = Substrate(
    name="hinge_loss",
    launcher="hinge_loss",
    reference="hinge_loss_reference",
    dims={"rows": Dim(), "cols": Dim(tile=BLOCK_COLS)},
    tensors={"predictions": Tensor(("rows", "cols")), "targets": Tensor(("cols",), domain="sign")},
    reduces=("rows", "cols"),
    supports=("float16", "bfloat16", "strides"),
    tuner_configs=2,
    # In v0 the targets were a column, one for each row.
    problems=[Problem("L1/100", "Hinge loss", {"current": Official({"rows": 32768, "cols": 32768})})],
)
