import inspect

import torch
from liger_kernel.transformers.rms_norm import LigerRMSNorm

# The fix adds this option, and turns it off for Gemma 2.
OPTIONS = {"in_place": False} if "in_place" in inspect.signature(LigerRMSNorm).parameters else {}


class ModelNew(torch.nn.Module):
    def __init__(self, hidden_size):
        super().__init__()
        self.norm = LigerRMSNorm(hidden_size, eps=1e-6, **OPTIONS)

    def forward(self, x, residual):
        return residual + self.norm(x)
