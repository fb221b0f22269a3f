"""Rotary embedding as in Llama, with an angle for each sample, position and pair of channels."""

import torch


def rotate(x, cos, sin):
    first, second = x.chunk(2, dim=-1)
    return torch.cat([first * cos - second * sin, second * cos + first * sin], dim=-1)


class Model(torch.nn.Module):
    def forward(self, q, k, angles):
        cos, sin = angles.cos()[:, :, None], angles.sin()[:, :, None]
        return rotate(q, cos, sin), rotate(k, cos, sin)


batch_size = 2
query_heads = 8
key_heads = 4
length = 128
pairs = 32


def get_inputs():
    q = torch.randn(batch_size, length, query_heads, 2 * pairs)
    k = torch.randn(batch_size, length, key_heads, 2 * pairs)
    return [q, k, torch.randn(batch_size, length, pairs)]


def get_init_inputs():
    return []
