import torch
from tutorial import group_gemm_fn


class ModelNew(torch.nn.Module):
    def forward(self, a, b, c, d):
        assert a.shape[0] % 128 == c.shape[0] % 128 == 0, "the tutorial says that it assumes whole tiles"
        return tuple(group_gemm_fn([a, c], [b, d]))
