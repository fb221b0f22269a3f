import torch
from tutorial import attention


class ModelNew(torch.nn.Module):
    def forward(self, q, k, v):
        assert q.shape[2] % 128 == 0, "the tutorial's backward pass asserts whole tiles"
        causal, warp_specialize = True, False
        return attention(q, k, v, causal, q.shape[-1] ** -0.5, warp_specialize)
