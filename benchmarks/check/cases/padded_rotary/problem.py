"""Rotary embedding of a batch that is padded on the left. Padding comes out as zeros."""

import torch


class Model(torch.nn.Module):
    def forward(self, x, angles, padding):
        positions = torch.arange(x.shape[1], device=x.device) - padding[:, None]
        angles = angles[positions.clamp(min=0)][:, :, None]
        cos, sin = angles.cos(), angles.sin()
        first, second = x.chunk(2, dim=-1)
        rotated = torch.cat([first * cos - second * sin, second * cos + first * sin], dim=-1)
        return rotated.masked_fill(positions[:, :, None, None] < 0, 0)


batch_size = 4
length = 64
heads = 2
pairs = 32


def get_inputs():
    x = torch.randn(batch_size, length, heads, 2 * pairs)
    return [x, torch.randn(length, pairs), torch.randint(0, length, (batch_size,))]


def get_init_inputs():
    return []
