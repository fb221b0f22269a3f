"""A fully connected layer, `x @ weight.T + bias`, computed as its own transpose.

An fp32 dot reads its second operand from shared memory without bank conflicts only if that is contiguous
along the output. Taking the weight first gets that by copying `x`, which is usually far smaller.
"""

import torch
import torch.nn.functional as F
import triton
import triton.language as tl

from kernelmut.substrate import Dim, Substrate, Tensor

BLOCK_FEATURES = 64
BLOCK_ROWS = 64
BLOCK_INNER = 16


@triton.jit
def _linear_kernel(
    xt_ptr,
    weight_ptr,
    bias_ptr,
    y_ptr,
    n_rows,
    in_features,
    out_features,
    BLOCK_F: tl.constexpr,
    BLOCK_R: tl.constexpr,
    BLOCK_K: tl.constexpr,
):
    # Neighbouring programs share a tile of the weight.
    rows = tl.program_id(0) * BLOCK_R + tl.arange(0, BLOCK_R)[None, :]
    features = tl.program_id(1) * BLOCK_F + tl.arange(0, BLOCK_F)[:, None]
    inner = tl.arange(0, BLOCK_K)
    row_mask = rows < n_rows
    feature_mask = features < out_features
    weight_ptrs = weight_ptr + features * in_features + inner[None, :]
    xt_ptrs = xt_ptr + inner[:, None] * n_rows + rows

    product = tl.zeros((BLOCK_F, BLOCK_R), dtype=tl.float32)
    for start in range(0, in_features, BLOCK_K):
        inner_mask = inner < in_features - start
        weight = tl.load(weight_ptrs, mask=feature_mask & inner_mask[None, :], other=0.0)
        xt = tl.load(xt_ptrs, mask=inner_mask[:, None] & row_mask, other=0.0)
        product = tl.dot(weight, xt, product, input_precision="ieee")
        weight_ptrs += BLOCK_K
        xt_ptrs += BLOCK_K * n_rows
    bias = tl.load(bias_ptr + features, mask=feature_mask)
    tl.store(y_ptr + rows * out_features + features, product + bias, mask=feature_mask & row_mask)


def linear(x: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor) -> torch.Tensor:
    n_rows, in_features = x.shape
    out_features = weight.shape[0]
    y = torch.empty((n_rows, out_features), dtype=x.dtype, device=x.device)
    grid = (triton.cdiv(n_rows, BLOCK_ROWS), triton.cdiv(out_features, BLOCK_FEATURES))
    _linear_kernel[grid](
        x.T.contiguous(),
        weight.contiguous(),
        bias.contiguous(),
        y,
        n_rows,
        in_features,
        out_features,
        BLOCK_F=BLOCK_FEATURES,
        BLOCK_R=BLOCK_ROWS,
        BLOCK_K=BLOCK_INNER,
    )
    return y


def linear_reference(x: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor) -> torch.Tensor:
    return F.linear(x, weight, bias)


LINEAR = Substrate(
    name="linear",
    launcher="linear",
    reference="linear_reference",
    dims={
        "rows": Dim(tile=BLOCK_ROWS, independent=True),
        "in_features": Dim(tile=BLOCK_INNER),
        "out_features": Dim(tile=BLOCK_FEATURES, independent=True),
    },
    tensors={
        "x": Tensor(("rows", "in_features")),
        "weight": Tensor(("out_features", "in_features"), initialiser="fan-in", fan_in=("in_features",)),
        "bias": Tensor(("out_features",), initialiser="fan-in", fan_in=("in_features",)),
    },
    reduces=("in_features",),
    supports=("strides",),
)
