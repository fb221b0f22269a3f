import torch
from tutorial import matmul_tma


class ModelNew(torch.nn.Module):
    def forward(self, a, b):
        return matmul_tma(a, b.T.contiguous(), warp_specialize=False)
