"""Attention over an image's patches, with a bias for each key's row and another for its column."""

import torch
from torch.nn import functional


class Model(torch.nn.Module):
    def forward(self, q, k, v, row_bias, column_bias):
        bias = (row_bias[..., :, None] + column_bias[..., None, :]).flatten(-2)
        return functional.scaled_dot_product_attention(q, k, v, attn_mask=bias)


batch_size = 1
heads = 2
side = 64
head_dim = 64


def get_inputs():
    qkv = [torch.randn(batch_size, heads, side * side, head_dim, dtype=torch.float16) for _ in range(3)]
    biases = [torch.randn(batch_size, heads, side * side, side, dtype=torch.float16) for _ in range(2)]
    return [*qkv, *biases]


def get_init_inputs():
    return []
