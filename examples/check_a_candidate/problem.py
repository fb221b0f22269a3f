"""A problem in KernelBench's format: a linear layer, and then a softmax over each row."""

import torch
from torch import nn

INVARIANTS = ["rows-sum-to-one"]


class Model(nn.Module):
    def __init__(self, in_features, out_features):
        super().__init__()
        self.linear = nn.Linear(in_features, out_features)

    def forward(self, x):
        return torch.softmax(self.linear(x), dim=1)


def get_inputs():
    return [torch.rand(16, 32)]


def get_init_inputs():
    return [32, 48]
