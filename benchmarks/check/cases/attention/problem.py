"""Causal attention in fp16."""

import torch


class Model(torch.nn.Module):
    def forward(self, q, k, v):
        return torch.nn.functional.scaled_dot_product_attention(q, k, v, is_causal=True)


batch_size = 2
heads = 4
length = 1024
head_dim = 64


def get_inputs():
    return [torch.randn(batch_size, heads, length, head_dim, dtype=torch.float16) for _ in range(3)]


def get_init_inputs():
    return []
