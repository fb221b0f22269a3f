"""A matrix product in fp16."""

import torch


class Model(torch.nn.Module):
    def forward(self, a, b):
        return a @ b


M = 512
K = 256
N = 768


def get_inputs():
    return [torch.randn(M, K, dtype=torch.float16), torch.randn(K, N, dtype=torch.float16)]


def get_init_inputs():
    return []
