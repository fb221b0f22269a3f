"""Cross entropy of each row of logits. A row whose target is the padding class has no loss or gradient."""

import torch
import torch.nn.functional as F
import triton
import triton.language as tl

from kernelmut.substrate import Backward, Dim, Problem, Substrate, Tensor

BLOCK_CLASSES = 256


@triton.jit
def _cross_entropy_forward_kernel(
    logits_ptr, targets_ptr, losses_ptr, max_ptr, sum_ptr, n_classes, ignore_index, BLOCK: tl.constexpr
):
    row = tl.program_id(0).to(tl.int64)
    target = tl.load(targets_ptr + row)
    if target == ignore_index:
        return
    logits_ptr += row * n_classes

    row_max = float("-inf")
    row_sum = 0.0
    for start in range(0, n_classes, BLOCK):
        classes = start + tl.arange(0, BLOCK)
        logits = tl.load(logits_ptr + classes, mask=classes < n_classes, other=float("-inf")).to(tl.float32)
        new_max = tl.maximum(row_max, tl.max(logits, axis=0))
        row_sum = row_sum * tl.exp(row_max - new_max) + tl.sum(tl.exp(logits - new_max), axis=0)
        row_max = new_max

    target_logit = tl.load(logits_ptr + target).to(tl.float32)
    tl.store(losses_ptr + row, (row_max - target_logit) + tl.log(row_sum))
    # Kept apart: added to a large maximum, the logarithm of the sum would lose its low bits.
    tl.store(max_ptr + row, row_max)
    tl.store(sum_ptr + row, row_sum)


@triton.jit
def _cross_entropy_backward_kernel(
    logits_ptr,
    targets_ptr,
    max_ptr,
    sum_ptr,
    dlosses_ptr,
    dlogits_ptr,
    dlosses_stride,
    n_classes,
    ignore_index,
    BLOCK: tl.constexpr,
):
    row = tl.program_id(0).to(tl.int64)
    target = tl.load(targets_ptr + row)
    if target == ignore_index:
        return
    classes = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    mask = classes < n_classes
    offsets = row * n_classes + classes
    logits = tl.load(logits_ptr + offsets, mask=mask).to(tl.float32)
    probabilities = tl.exp(logits - tl.load(max_ptr + row)) / tl.load(sum_ptr + row)
    slopes = tl.where(classes == target, probabilities - 1.0, probabilities)
    dloss = tl.load(dlosses_ptr + row * dlosses_stride).to(tl.float32)
    tl.store(dlogits_ptr + offsets, slopes * dloss, mask=mask)


class _CrossEntropy(torch.autograd.Function):
    @staticmethod
    def forward(ctx, logits, targets, ignore_index):
        logits = logits.contiguous()
        targets = targets.contiguous()
        n_rows, n_classes = logits.shape
        losses = logits.new_zeros(n_rows)
        row_max = logits.new_empty(n_rows, dtype=torch.float32)
        row_sum = logits.new_empty(n_rows, dtype=torch.float32)
        _cross_entropy_forward_kernel[(n_rows,)](
            logits, targets, losses, row_max, row_sum, n_classes, ignore_index, BLOCK=BLOCK_CLASSES
        )
        ctx.save_for_backward(logits, targets, row_max, row_sum)
        ctx.ignore_index = ignore_index
        return losses

    @staticmethod
    def backward(ctx, dlosses):
        logits, targets, row_max, row_sum = ctx.saved_tensors
        n_rows, n_classes = logits.shape
        dlogits = torch.zeros_like(logits)
        grid = (n_rows, triton.cdiv(n_classes, BLOCK_CLASSES))
        _cross_entropy_backward_kernel[grid](
            logits,
            targets,
            row_max,
            row_sum,
            dlosses,
            dlogits,
            dlosses.stride(0),
            n_classes,
            ctx.ignore_index,
            BLOCK=BLOCK_CLASSES,
        )
        return dlogits, None, None


def cross_entropy_train(logits, targets, *, ignore_index):
    return _CrossEntropy.apply(logits, targets, ignore_index)


def cross_entropy_train_reference(
    logits: torch.Tensor, targets: torch.Tensor, *, ignore_index: int
) -> torch.Tensor:
    return F.cross_entropy(logits, targets, ignore_index=ignore_index, reduction="none")


CROSS_ENTROPY_TRAIN = Substrate(
    name="cross_entropy_train",
    launcher="cross_entropy_train",
    reference="cross_entropy_train_reference",
    dims={"rows": Dim(independent=True), "classes": Dim(tile=BLOCK_CLASSES, minimum=2)},
    tensors={"logits": Tensor(("rows", "classes")), "targets": Tensor(("rows",), "index", below="classes")},
    options={"ignore_index": 1},
    reduces=("classes",),
    supports=("float16", "bfloat16", "strides", "huge-tensors"),
    backward=Backward(of=("logits",), upstream={"dlosses": Tensor(("rows",))}),
    problems=[Problem("cross_entropy_train", "Cross entropy, with gradients")],
    excludes=["minus-infinity"],
)
