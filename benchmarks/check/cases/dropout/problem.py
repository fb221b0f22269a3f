"""Dropout with a given mask."""

import torch


class Model(torch.nn.Module):
    def forward(self, x, keep, p):
        return x * keep / (1 - p)


size = 98432


def get_inputs():
    return [torch.randn(size), (torch.rand(size) > 0.5).int(), 0.5]


def get_init_inputs():
    return []
