"""A residual connection around RMSNorm, as after Gemma 2's attention."""

import torch


class Model(torch.nn.Module):
    def __init__(self, hidden_size):
        super().__init__()
        self.norm = torch.nn.RMSNorm(hidden_size, eps=1e-6)

    def forward(self, x, residual):
        return residual + self.norm(x)


rows = 512
hidden_size = 1024


def get_inputs():
    return [torch.randn(rows, hidden_size), torch.randn(rows, hidden_size)]


def get_init_inputs():
    return [hidden_size]
