"""One direction of one LSTM or GRU layer, given its inputs' projections. A program takes a whole sequence.

Each step reads the state that the step before it stored, so the hidden size is not bounded by a tile.
The weight is transposed on the host, so that a thread sums its own unit's terms from coalesced loads.
"""

import torch
import torch.nn.functional as F
import triton
import triton.language as tl

from kernelmut.substrate import Dim, Substrate, Tensor

BLOCK_UNITS = 256
BLOCK_INNER = 16


@triton.jit
def _tanh(x):
    # Near zero, 1 - decay would keep few digits.
    square = x * x
    series = x + x * square * (-1.0 / 3.0 + square * (2.0 / 15.0 - square * (17.0 / 315.0)))
    decay = tl.exp(-2.0 * tl.abs(x))
    magnitude = (1.0 - decay) / (1.0 + decay)
    return tl.where(tl.abs(x) < 0.2, series, tl.where(x < 0.0, -magnitude, magnitude))


@triton.jit
def _weighted_sum(h, weight_ptrs, mask):
    return tl.sum(h * tl.load(weight_ptrs, mask=mask, other=0.0), axis=0)


@triton.jit
def _lstm_kernel(
    projected_ptr,
    h_ptr,
    c_ptr,
    weight_ptr,
    bias_ptr,
    states_ptr,
    n_steps,
    hidden,
    first_step,
    direction,
    BLOCK_U: tl.constexpr,
    BLOCK_K: tl.constexpr,
):
    sequence = tl.program_id(0)
    h_ptr += sequence * hidden
    c_ptr += sequence * hidden
    for done in range(n_steps):
        position = sequence * n_steps + first_step + done * direction
        next_h_ptr = states_ptr + position * 2 * hidden
        next_c_ptr = next_h_ptr + hidden
        for first_unit in range(0, hidden, BLOCK_U):
            units = first_unit + tl.arange(0, BLOCK_U)
            live = units < hidden
            x_ptrs = projected_ptr + position * 4 * hidden + units
            bias_ptrs = bias_ptr + units
            admit = tl.load(x_ptrs, live) + tl.load(bias_ptrs, live)
            keep = tl.load(x_ptrs + hidden, live) + tl.load(bias_ptrs + hidden, live)
            candidate = tl.load(x_ptrs + 2 * hidden, live) + tl.load(bias_ptrs + 2 * hidden, live)
            emit = tl.load(x_ptrs + 3 * hidden, live) + tl.load(bias_ptrs + 3 * hidden, live)
            for start in range(0, hidden, BLOCK_K):
                inner = start + tl.arange(0, BLOCK_K)[:, None]
                h = tl.load(h_ptr + inner, mask=inner < hidden, other=0.0)
                weight_ptrs = weight_ptr + inner * 4 * hidden + units[None, :]
                mask = (inner < hidden) & live[None, :]
                admit += _weighted_sum(h, weight_ptrs, mask)
                keep += _weighted_sum(h, weight_ptrs + hidden, mask)
                candidate += _weighted_sum(h, weight_ptrs + 2 * hidden, mask)
                emit += _weighted_sum(h, weight_ptrs + 3 * hidden, mask)
            c = tl.sigmoid(keep) * tl.load(c_ptr + units, live) + tl.sigmoid(admit) * _tanh(candidate)
            tl.store(next_c_ptr + units, c, live)
            tl.store(next_h_ptr + units, tl.sigmoid(emit) * _tanh(c), live)
        # Every thread is about to read what all the others stored.
        tl.debug_barrier()
        h_ptr = next_h_ptr
        c_ptr = next_c_ptr


@triton.jit
def _gru_kernel(
    projected_ptr,
    h_ptr,
    weight_ptr,
    bias_ptr,
    states_ptr,
    n_steps,
    hidden,
    first_step,
    direction,
    BLOCK_U: tl.constexpr,
    BLOCK_K: tl.constexpr,
):
    sequence = tl.program_id(0)
    h_ptr += sequence * hidden
    for done in range(n_steps):
        position = sequence * n_steps + first_step + done * direction
        next_h_ptr = states_ptr + position * hidden
        for first_unit in range(0, hidden, BLOCK_U):
            units = first_unit + tl.arange(0, BLOCK_U)
            live = units < hidden
            reset = tl.load(bias_ptr + units, mask=live)
            keep = tl.load(bias_ptr + hidden + units, mask=live)
            recalled = tl.load(bias_ptr + 2 * hidden + units, mask=live)
            for start in range(0, hidden, BLOCK_K):
                inner = start + tl.arange(0, BLOCK_K)[:, None]
                h = tl.load(h_ptr + inner, mask=inner < hidden, other=0.0)
                weight_ptrs = weight_ptr + inner * 3 * hidden + units[None, :]
                mask = (inner < hidden) & live[None, :]
                reset += _weighted_sum(h, weight_ptrs, mask)
                keep += _weighted_sum(h, weight_ptrs + hidden, mask)
                recalled += _weighted_sum(h, weight_ptrs + 2 * hidden, mask)
            x_ptrs = projected_ptr + position * 3 * hidden + units
            reset = tl.sigmoid(tl.load(x_ptrs, mask=live) + reset)
            keep = tl.sigmoid(tl.load(x_ptrs + hidden, mask=live) + keep)
            candidate = _tanh(tl.load(x_ptrs + 2 * hidden, mask=live) + reset * recalled)
            previous = tl.load(h_ptr + units, mask=live)
            tl.store(next_h_ptr + units, (1.0 - keep) * candidate + keep * previous, mask=live)
        # Every thread is about to read what all the others stored.
        tl.debug_barrier()
        h_ptr = next_h_ptr


def lstm(
    projected: torch.Tensor,
    h: torch.Tensor,
    c: torch.Tensor,
    weight: torch.Tensor,
    bias: torch.Tensor,
    *,
    reverse: bool = False,
) -> torch.Tensor:
    """The hidden state and then the cell state after each step, as (batch, steps, 2, hidden)."""
    batch, n_steps, _ = projected.shape
    hidden = h.shape[1]
    states = torch.empty((batch, n_steps, 2, hidden), dtype=h.dtype, device=h.device)
    first_step, direction = (n_steps - 1, -1) if reverse else (0, 1)
    _lstm_kernel[(batch,)](
        projected,
        h,
        c,
        weight.T.contiguous(),
        bias,
        states,
        n_steps,
        hidden,
        first_step,
        direction,
        BLOCK_U=BLOCK_UNITS,
        BLOCK_K=BLOCK_INNER,
        num_warps=8,
    )
    return states


def gru(
    projected: torch.Tensor,
    h: torch.Tensor,
    weight: torch.Tensor,
    bias: torch.Tensor,
    *,
    reverse: bool = False,
) -> torch.Tensor:
    """The hidden state after each step, as (batch, steps, hidden)."""
    batch, n_steps, _ = projected.shape
    hidden = h.shape[1]
    states = torch.empty((batch, n_steps, hidden), dtype=h.dtype, device=h.device)
    first_step, direction = (n_steps - 1, -1) if reverse else (0, 1)
    _gru_kernel[(batch,)](
        projected,
        h,
        weight.T.contiguous(),
        bias,
        states,
        n_steps,
        hidden,
        first_step,
        direction,
        BLOCK_U=BLOCK_UNITS,
        BLOCK_K=BLOCK_INNER,
        num_warps=8,
    )
    return states


def lstm_reference(
    projected: torch.Tensor,
    h: torch.Tensor,
    c: torch.Tensor,
    weight: torch.Tensor,
    bias: torch.Tensor,
    *,
    reverse: bool,
) -> torch.Tensor:
    order = slice(None, None, -1 if reverse else 1)
    states = []
    for x in projected.unbind(1)[order]:
        admit, keep, candidate, emit = (x + F.linear(h, weight, bias)).chunk(4, dim=1)
        c = keep.sigmoid() * c + admit.sigmoid() * candidate.tanh()
        h = emit.sigmoid() * c.tanh()
        states.append(torch.stack((h, c), dim=1))
    return torch.stack(states[order], dim=1)


def gru_reference(
    projected: torch.Tensor, h: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor, *, reverse: bool
) -> torch.Tensor:
    order = slice(None, None, -1 if reverse else 1)
    states = []
    for x in projected.unbind(1)[order]:
        x_reset, x_keep, x_candidate = x.chunk(3, dim=1)
        reset, keep, recalled = F.linear(h, weight, bias).chunk(3, dim=1)
        candidate = (x_candidate + (x_reset + reset).sigmoid() * recalled).tanh()
        h = candidate + (x_keep + keep).sigmoid() * (h - candidate)
        states.append(h)
    return torch.stack(states[order], dim=1)


DIMS = {
    # Steps come first, which gives them the least size: each magnifies the rounding of those before it.
    "steps": Dim(),
    "batch": Dim(independent=True),
    "hidden": Dim(tile=BLOCK_INNER, extra_sizes=(BLOCK_UNITS + 5,)),
}
STATE = Tensor(("batch", "hidden"))

LSTM = Substrate(
    name="lstm",
    launcher="lstm",
    reference="lstm_reference",
    dims=DIMS,
    tensors={
        "projected": Tensor(("batch", "steps", "4*hidden")),
        "h": STATE,
        "c": STATE,
        "weight": Tensor(("4*hidden", "hidden"), initialiser="fan-in", fan_in=("hidden",)),
        "bias": Tensor(("4*hidden",), initialiser="fan-in", fan_in=("hidden",)),
    },
    options={"reverse": False},
    reduces=("hidden",),
    excludes=["views"],
)

GRU = Substrate(
    name="gru",
    launcher="gru",
    reference="gru_reference",
    dims=DIMS,
    tensors={
        "projected": Tensor(("batch", "steps", "3*hidden")),
        "h": STATE,
        "weight": Tensor(("3*hidden", "hidden"), initialiser="fan-in", fan_in=("hidden",)),
        "bias": Tensor(("3*hidden",), initialiser="fan-in", fan_in=("hidden",)),
    },
    options={"reverse": False},
    reduces=("hidden",),
    excludes=["views"],
)
