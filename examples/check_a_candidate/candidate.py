"""A correct solution with the habits of generated code: it autotunes, wants a GPU and renames weights."""

import torch
import triton
import triton.language as tl
from torch import nn


@triton.autotune([triton.Config({"ROWS": 16}), triton.Config({"ROWS": 32})], key=["n_rows"])
@triton.jit
def linear_softmax(
    x_ptr, w_ptr, b_ptr, y_ptr, n_rows, n_out, IN: tl.constexpr, OUT: tl.constexpr, ROWS: tl.constexpr
):
    rows = tl.program_id(0) * ROWS + tl.arange(0, ROWS)[:, None]
    inner, cols = tl.arange(0, IN), tl.arange(0, OUT)[None, :]
    x = tl.load(x_ptr + rows * IN + inner[None, :], mask=rows < n_rows, other=0.0)
    w = tl.load(w_ptr + cols * IN + inner[:, None], mask=cols < n_out, other=0.0)
    logits = tl.dot(x, w) + tl.load(b_ptr + cols, mask=cols < n_out, other=float("-inf"))
    weights = tl.exp(logits - tl.max(logits, axis=1)[:, None])
    y = weights / tl.sum(weights, axis=1)[:, None]
    tl.store(y_ptr + rows * n_out + cols, y, mask=(rows < n_rows) & (cols < n_out))


class ModelNew(nn.Module):
    def __init__(self, in_features, out_features):
        super().__init__()
        self.w = nn.Parameter(torch.randn(out_features, in_features))
        self.b = nn.Parameter(torch.zeros(out_features))

    def forward(self, x):
        assert x.is_cuda
        (n_rows, n_in), n_out = x.shape, len(self.b)
        y = torch.empty(n_rows, n_out, device="cuda")
        linear_softmax[lambda meta: (triton.cdiv(n_rows, meta["ROWS"]),)](
            x.contiguous(), self.w, self.b, y, n_rows, n_out, IN=n_in, OUT=triton.next_power_of_2(n_out)
        )
        return y
