"""A matrix product added to a matrix."""

import torch


class Model(torch.nn.Module):
    def forward(self, c, a, b):
        return torch.addmm(c, a, b)


M = 256
K = 128
N = 512


def get_inputs():
    return [torch.randn(M, N), torch.randn(M, K), torch.randn(K, N)]


def get_init_inputs():
    return []
