import torch
from liger_kernel.ops.layer_norm import LigerLayerNormFunction


class ModelNew(torch.nn.Module):
    def __init__(self, hidden_size):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.ones(hidden_size))
        self.bias = torch.nn.Parameter(torch.zeros(hidden_size))

    def forward(self, x):
        return LigerLayerNormFunction.apply(x, self.weight, self.bias, 1e-5)
