"""Two matrix products of different sizes, in fp16."""

import torch


class Model(torch.nn.Module):
    def forward(self, a, b, c, d):
        return a @ b, c @ d


large = 512
small = 256


def get_inputs():
    return [torch.rand(side, side, dtype=torch.float16) for side in (large, large, small, small)]


def get_init_inputs():
    return []
