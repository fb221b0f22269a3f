"""The mean cross entropy of logits against class indices."""

import torch
import torch.nn.functional as F
import triton
import triton.language as tl

from kernelmut.substrate import Dim, Official, Problem, Substrate, Tensor

BLOCK_CLASSES = 1024
# Each program's atomic rounds the mean once more, so programs take several rows.
ROWS_PER_PROGRAM = 2
MAX_PROGRAMS = 1024


@triton.jit
def _row_loss(logits_ptr, target, class_stride, n_classes, BLOCK: tl.constexpr):
    peak = float("-inf")
    total = 0.0
    for start in range(0, n_classes, BLOCK):
        classes = start + tl.arange(0, BLOCK)
        logits = tl.load(logits_ptr + classes * class_stride, classes < n_classes, float("-inf"))
        logits = logits.to(tl.float32)
        new_peak = tl.maximum(peak, tl.max(logits, axis=0))
        total = total * tl.exp(peak - new_peak) + tl.sum(tl.exp(logits - new_peak), axis=0)
        peak = new_peak
    target_logit = tl.load(logits_ptr + target * class_stride).to(tl.float32)
    # The two logits may be large and close, so they meet before the logarithm joins them.
    return (peak - target_logit) + tl.log(total)


@triton.jit
def _cross_entropy_kernel(
    logits_ptr, targets_ptr, loss_ptr, row_stride, class_stride, n_rows, n_classes, BLOCK: tl.constexpr
):
    loss = 0.0
    for row in range(tl.program_id(0).to(tl.int64), n_rows, tl.num_programs(0)):
        target = tl.load(targets_ptr + row)
        loss += _row_loss(logits_ptr + row * row_stride, target, class_stride, n_classes, BLOCK)
    tl.atomic_add(loss_ptr, loss / n_rows, sem="relaxed")


def cross_entropy_loss(logits: torch.Tensor, targets: torch.Tensor) -> torch.Tensor:
    targets = targets.contiguous()
    n_rows, n_classes = logits.shape
    loss = logits.new_zeros((), dtype=torch.float32)
    grid = (min(triton.cdiv(n_rows, ROWS_PER_PROGRAM), MAX_PROGRAMS),)
    _cross_entropy_kernel[grid](
        logits, targets, loss, logits.stride(0), logits.stride(1), n_rows, n_classes, BLOCK=BLOCK_CLASSES
    )
    return loss.to(logits.dtype)


def cross_entropy_loss_reference(logits: torch.Tensor, targets: torch.Tensor) -> torch.Tensor:
    return F.cross_entropy(logits, targets)


CROSS_ENTROPY_LOSS = Substrate(
    name="cross_entropy_loss",
    launcher="cross_entropy_loss",
    reference="cross_entropy_loss_reference",
    dims={"rows": Dim(), "classes": Dim(tile=BLOCK_CLASSES)},
    tensors={
        "logits": Tensor(("rows", "classes")),
        "targets": Tensor(("rows",), domain="index", below="classes"),
    },
    reduces=("rows", "classes"),
    supports=("float16", "bfloat16", "strides"),
    problems=[
        Problem(
            "L1/95",
            "Cross entropy",
            official={
                "current": Official({"rows": 32768, "classes": 4096}),
                "v0": Official({"rows": 4096, "classes": 10}, "normal"),
            },
        )
    ],
    excludes=["minus-infinity"],
)
