"""Mean regression losses: one kernel, which takes the penalty to put on each error."""

import torch
import torch.nn.functional as F
import triton
import triton.language as tl

from kernelmut.substrate import Dim, Official, Problem, Substrate, Tensor

BLOCK_SIZE = 1024
# Every program rounds the total once more with its atomic, so there are few, each with several tiles.
TILES_PER_PROGRAM = 4
MAX_PROGRAMS = 1024


@triton.jit
def _mean_loss_kernel(
    predictions_ptr, targets_ptr, loss_ptr, n_elements, PENALTY: tl.constexpr, BLOCK: tl.constexpr
):
    first = tl.program_id(0).to(tl.int64) * BLOCK
    sums = tl.zeros((BLOCK,), dtype=tl.float32)
    for start in range(first, n_elements, tl.num_programs(0) * BLOCK):
        offsets = start + tl.arange(0, BLOCK)
        mask = offsets < n_elements
        predictions = tl.load(predictions_ptr + offsets, mask=mask, other=0.0).to(tl.float32)
        targets = tl.load(targets_ptr + offsets, mask=mask, other=0.0).to(tl.float32)
        sums += PENALTY(predictions - targets)
    tl.atomic_add(loss_ptr, tl.sum(sums, axis=0) / n_elements, sem="relaxed")


@triton.jit
def _squared(error):
    return error * error


@triton.jit
def _huber(error):
    distance = tl.abs(error)
    return tl.where(distance < 1.0, 0.5 * error * error, distance - 0.5)


def _mean_loss(penalty: triton.JITFunction, predictions: torch.Tensor, targets: torch.Tensor) -> torch.Tensor:
    predictions = predictions.contiguous()
    targets = targets.contiguous()
    n_elements = predictions.numel()
    loss = torch.zeros((), dtype=torch.float32, device=predictions.device)
    grid = (min(triton.cdiv(n_elements, TILES_PER_PROGRAM * BLOCK_SIZE), MAX_PROGRAMS),)
    _mean_loss_kernel[grid](predictions, targets, loss, n_elements, PENALTY=penalty, BLOCK=BLOCK_SIZE)
    return loss.to(predictions.dtype)


def mse_loss(predictions: torch.Tensor, targets: torch.Tensor) -> torch.Tensor:
    return _mean_loss(_squared, predictions, targets)


def huber_loss(predictions: torch.Tensor, targets: torch.Tensor) -> torch.Tensor:
    return _mean_loss(_huber, predictions, targets)


def mse_loss_reference(predictions: torch.Tensor, targets: torch.Tensor) -> torch.Tensor:
    return (predictions - targets).pow(2).mean()


def huber_loss_reference(predictions: torch.Tensor, targets: torch.Tensor) -> torch.Tensor:
    return F.smooth_l1_loss(predictions, targets)


DIMS = {"rows": Dim(), "cols": Dim(tile=BLOCK_SIZE, extra_sizes=(TILES_PER_PROGRAM * BLOCK_SIZE + 1,))}
TENSORS = {"predictions": Tensor(("rows", "cols")), "targets": Tensor(("rows", "cols"))}
OFFICIAL = {
    "current": Official({"rows": 32768, "cols": 32768}, exceptions={"predictions": "uniform-times-scalar"}),
    "v0": Official({"rows": 128, "cols": 4096}, "normal"),
}
SUPPORTS = ("float16", "bfloat16", "strides")

MSE_LOSS = Substrate(
    name="mse_loss",
    launcher="mse_loss",
    reference="mse_loss_reference",
    dims=DIMS,
    tensors=TENSORS,
    reduces=("rows", "cols"),
    supports=SUPPORTS,
    problems=[Problem("L1/94", "Mean squared error", OFFICIAL)],
)

HUBER_LOSS = Substrate(
    name="huber_loss",
    launcher="huber_loss",
    reference="huber_loss_reference",
    dims=DIMS,
    tensors=TENSORS,
    reduces=("rows", "cols"),
    supports=SUPPORTS,
    problems=[Problem("L1/96", "Huber loss", OFFICIAL)],
)
