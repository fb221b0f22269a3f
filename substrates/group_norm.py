"""Group normalisation, for groups of millions of elements.

Several programs share a group. Each publishes the moments of its tiles and takes a ticket, and the last to
arrive merges them.
"""

import torch
import torch.nn.functional as F
import triton
import triton.language as tl

from kernelmut.substrate import Dim, Official, Problem, Substrate, Tensor

BLOCK_SIZE = 512
TILES_PER_SPLIT = 4
MAX_SPLITS = 16


@triton.jit
def _merge_moments(count_a, mean_a, m2_a, count_b, mean_b, m2_b):
    """The count, mean and centred sum of squares of two sets together. Either may be empty."""
    count = count_a + count_b
    shift = mean_b - mean_a
    step = shift * (count_b / tl.maximum(count, 1.0))
    return count, mean_a + step, m2_a + m2_b + shift * step * count_a


@triton.jit
def _statistics_kernel(
    x_ptr,
    partials_ptr,
    arrivals_ptr,
    mean_ptr,
    rstd_ptr,
    group_size,
    eps,
    BLOCK: tl.constexpr,
    SPLITS: tl.constexpr,
):
    group = tl.program_id(0)
    split = tl.program_id(1)
    n_splits = tl.num_programs(1)
    x_ptr += group.to(tl.int64) * group_size

    count = 0.0
    mean = 0.0
    m2 = 0.0
    for start in range(split * BLOCK, group_size, n_splits * BLOCK):
        offsets = start + tl.arange(0, BLOCK)
        mask = offsets < group_size
        x = tl.load(x_ptr + offsets, mask=mask, other=0.0).to(tl.float32)
        tile_count = tl.minimum(group_size - start, BLOCK).to(tl.float32)
        tile_mean = tl.sum(x, axis=0) / tile_count
        centred = tl.where(mask, x - tile_mean, 0.0)
        tile_m2 = tl.sum(centred * centred, axis=0)
        count, mean, m2 = _merge_moments(count, mean, m2, tile_count, tile_mean, tile_m2)

    counts_ptr = partials_ptr + group * 3 * n_splits
    means_ptr = counts_ptr + n_splits
    m2s_ptr = means_ptr + n_splits
    tl.store(counts_ptr + split, count)
    tl.store(means_ptr + split, mean)
    tl.store(m2s_ptr + split, m2)

    # The ticket releases this program's moments, and acquires those of all that came before it.
    ticket = tl.atomic_add(arrivals_ptr + group, 1, sem="acq_rel")
    if ticket == n_splits - 1:
        splits = tl.arange(0, SPLITS)
        launched = splits < n_splits
        counts = tl.load(counts_ptr + splits, mask=launched, other=0.0)
        means = tl.load(means_ptr + splits, mask=launched, other=0.0)
        m2s = tl.load(m2s_ptr + splits, mask=launched, other=0.0)
        group_count, group_mean, group_m2 = tl.reduce((counts, means, m2s), 0, _merge_moments)
        tl.store(mean_ptr + group, group_mean)
        tl.store(rstd_ptr + group, tl.rsqrt(group_m2 / group_count + eps))


@triton.jit
def _normalise_kernel(
    x_ptr,
    mean_ptr,
    rstd_ptr,
    weight_ptr,
    bias_ptr,
    y_ptr,
    n_groups,
    group_channels,
    n_pixels,
    BLOCK: tl.constexpr,
):
    group = tl.program_id(0)
    group_size = group_channels * n_pixels
    within = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    mask = within < group_size
    channels = group % n_groups * group_channels + within // n_pixels
    weight = tl.load(weight_ptr + channels, mask=mask).to(tl.float32)
    bias = tl.load(bias_ptr + channels, mask=mask).to(tl.float32)
    offsets = group.to(tl.int64) * group_size + within
    x = tl.load(x_ptr + offsets, mask=mask).to(tl.float32)
    normalised = (x - tl.load(mean_ptr + group)) * tl.load(rstd_ptr + group)
    tl.store(y_ptr + offsets, normalised * weight + bias, mask=mask)


def _row_statistics(rows: torch.Tensor, eps: float = 1e-5) -> tuple[torch.Tensor, torch.Tensor]:
    n_rows, group_size = rows.shape
    n_splits = min(triton.cdiv(group_size, TILES_PER_SPLIT * BLOCK_SIZE), MAX_SPLITS)
    partials = torch.empty((n_rows, 3, n_splits), dtype=torch.float32, device=rows.device)
    arrivals = torch.zeros(n_rows, dtype=torch.int32, device=rows.device)
    mean = torch.empty(n_rows, dtype=torch.float32, device=rows.device)
    rstd = torch.empty_like(mean)
    _statistics_kernel[(n_rows, n_splits)](
        rows, partials, arrivals, mean, rstd, group_size, eps, BLOCK=BLOCK_SIZE, SPLITS=MAX_SPLITS
    )
    return mean, rstd


def group_norm(
    x: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor, *, groups: int, eps: float
) -> torch.Tensor:
    x = x.contiguous()
    weight = weight.contiguous()
    bias = bias.contiguous()
    n_images, n_channels, height, width = x.shape
    rows = x.view(n_images * groups, -1)
    mean, rstd = _row_statistics(rows, eps=eps)
    y = torch.empty_like(x)
    grid = (rows.shape[0], triton.cdiv(rows.shape[1], BLOCK_SIZE))
    _normalise_kernel[grid](
        x, mean, rstd, weight, bias, y, groups, n_channels // groups, height * width, BLOCK=BLOCK_SIZE
    )
    return y


def group_norm_reference(
    x: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor, *, groups: int, eps: float
) -> torch.Tensor:
    return F.group_norm(x.contiguous(), groups, weight.contiguous(), bias.contiguous(), eps)


GROUP_NORM = Substrate(
    name="group_norm",
    launcher="group_norm",
    reference="group_norm_reference",
    dims={
        "batch": Dim(independent=True),
        "group_channels": Dim(),
        "height": Dim(),
        # Tiles run on through a group's lines and channels, so a part of one spans several in most probes.
        # PyTorch refuses a lone group of one element.
        "width": Dim(tile=BLOCK_SIZE // 4, minimum=2),
    },
    tensors={
        "x": Tensor(("batch", "groups*group_channels", "height", "width")),
        "weight": Tensor(("groups*group_channels",), initialiser="ones"),
        "bias": Tensor(("groups*group_channels",), initialiser="zeros"),
    },
    options={"groups": 8, "eps": 1e-5},
    reduces=("group_channels", "height", "width"),
    subtracts_sums=True,
    supports=("float16", "bfloat16", "strides", "huge-tensors"),
    problems=[
        Problem(
            "L1/35",
            "Group norm",
            official={
                "current": Official({"batch": 112, "group_channels": 8, "height": 512, "width": 512}),
                "v0": Official({"batch": 16, "group_channels": 8, "height": 256, "width": 256}, "normal"),
            },
        )
    ],
)
