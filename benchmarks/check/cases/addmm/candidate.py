import torch
from flag_gems.ops.addmm import addmm


class ModelNew(torch.nn.Module):
    def forward(self, c, a, b):
        return addmm(c, a, b)
