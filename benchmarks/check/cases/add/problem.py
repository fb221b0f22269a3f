"""The sum of two vectors."""

import torch


class Model(torch.nn.Module):
    def forward(self, x, y):
        return x + y


size = 98432


def get_inputs():
    return [torch.rand(size), torch.rand(size)]


def get_init_inputs():
    return []
