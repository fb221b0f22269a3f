"""The Kullback-Leibler divergence of predicted probabilities from targets, averaged over rows.

Each program publishes a partial sum and takes a ticket, and the last to arrive adds them up. So the result
does not depend on the order in which programs finish.
"""

import torch
import torch.nn.functional as F
import triton
import triton.language as tl

from kernelmut.substrate import Dim, Official, Problem, Substrate, Tensor

BLOCK_SIZE = 512
TILES_PER_PROGRAM = 4
MAX_PROGRAMS = 1024


@triton.jit
def _kl_divergence_kernel(
    predictions_ptr,
    targets_ptr,
    partials_ptr,
    arrivals_ptr,
    loss_ptr,
    n_rows,
    n_elements,
    BLOCK: tl.constexpr,
    PROGRAMS: tl.constexpr,
):
    program = tl.program_id(0)
    n_programs = tl.num_programs(0)
    sums = tl.zeros((BLOCK,), dtype=tl.float32)
    for start in range(program.to(tl.int64) * BLOCK, n_elements, n_programs * BLOCK):
        offsets = start + tl.arange(0, BLOCK)
        mask = offsets < n_elements
        # A softmax gives subnormal numbers. In fp32 a ratio overflows on them, and a GPU's log flushes them.
        predictions = tl.load(predictions_ptr + offsets, mask=mask, other=1.0).to(tl.float64)
        targets = tl.load(targets_ptr + offsets, mask=mask, other=0.0).to(tl.float64)
        # A target of zero adds nothing. If its prediction is zero too, it gives NaN as in PyTorch.
        ratios = tl.where(targets > 0.0, targets, 1.0) / predictions
        sums += (targets * tl.log(ratios)).to(tl.float32)
    tl.store(partials_ptr + program, tl.sum(sums, axis=0))

    # The ticket releases this program's sum, and acquires those of all that came before it.
    ticket = tl.atomic_add(arrivals_ptr, 1, sem="acq_rel")
    if ticket < n_programs - 1:
        return
    programs = tl.arange(0, PROGRAMS)
    partials = tl.load(partials_ptr + programs, mask=programs < n_programs, other=0.0)
    tl.store(loss_ptr, tl.sum(partials, axis=0) / n_rows)


def kl_divergence(predictions: torch.Tensor, targets: torch.Tensor) -> torch.Tensor:
    predictions = predictions.contiguous()
    targets = targets.contiguous()
    n_elements = targets.numel()
    n_programs = min(triton.cdiv(n_elements, TILES_PER_PROGRAM * BLOCK_SIZE), MAX_PROGRAMS)
    partials = torch.empty(n_programs, dtype=torch.float32, device=targets.device)
    arrivals = torch.zeros((), dtype=torch.int32, device=targets.device)
    loss = targets.new_empty(())
    _kl_divergence_kernel[(n_programs,)](
        predictions,
        targets,
        partials,
        arrivals,
        loss,
        targets.shape[0],
        n_elements,
        BLOCK=BLOCK_SIZE,
        PROGRAMS=MAX_PROGRAMS,
    )
    return loss


def kl_divergence_reference(predictions: torch.Tensor, targets: torch.Tensor) -> torch.Tensor:
    return F.kl_div(predictions.log(), targets, reduction="batchmean")


PROBABILITIES = Tensor(("rows", "cols"), structure="softmax")

KL_DIVERGENCE = Substrate(
    name="kl_divergence",
    launcher="kl_divergence",
    reference="kl_divergence_reference",
    # Over one class, all distributions are the same.
    dims={"rows": Dim(), "cols": Dim(tile=BLOCK_SIZE, minimum=2)},
    tensors={"predictions": PROBABILITIES, "targets": PROBABILITIES},
    reduces=("rows", "cols"),
    # At the official size, about half of the probabilities are subnormal in float16.
    supports=("bfloat16", "strides"),
    problems=[
        Problem(
            "L1/98",
            "KL divergence",
            official={
                "current": Official(
                    {"rows": 16384, "cols": 16384}, exceptions={"predictions": "uniform-times-scalar"}
                ),
                "v0": Official({"rows": 128, "cols": 4096}, "normal"),
            },
        )
    ],
)
