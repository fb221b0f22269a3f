"""The arc sine."""

import torch


class Model(torch.nn.Module):
    def forward(self, x):
        return torch.asin(x)


size = 98432


def get_inputs():
    return [torch.rand(size)]


def get_init_inputs():
    return []
