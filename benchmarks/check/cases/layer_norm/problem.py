"""LayerNorm over the last axis."""

import torch


class Model(torch.nn.Module):
    def __init__(self, hidden_size):
        super().__init__()
        self.norm = torch.nn.LayerNorm(hidden_size)

    def forward(self, x):
        return self.norm(x)


rows = 512
hidden_size = 1024


def get_inputs():
    return [torch.randn(rows, hidden_size)]


def get_init_inputs():
    return [hidden_size]
