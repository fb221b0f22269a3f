"""The delta rule with a decay for each key channel, one token at a time."""

import torch
from torch.nn import functional


class Model(torch.nn.Module):
    def forward(self, q, k, v, gate, beta):
        q = functional.normalize(q, dim=-1) * q.shape[-1] ** -0.5
        k = functional.normalize(k, dim=-1)
        decay, beta = gate.sigmoid(), beta.sigmoid()
        state = q.new_zeros(q.shape[0], q.shape[2], q.shape[3], v.shape[3])
        outputs = []
        for t in range(q.shape[1]):
            state = state * decay[:, t, :, :, None]
            surprise = v[:, t] - (state * k[:, t, :, :, None]).sum(-2)
            state = state + k[:, t, :, :, None] * (beta[:, t, :, None] * surprise)[:, :, None]
            outputs.append((state * q[:, t, :, :, None]).sum(-2))
        return torch.stack(outputs, dim=1)


batch_size = 2
length = 16
heads = 4
key_dim = 64
value_dim = 128


def get_inputs():
    q, k, gate = (torch.randn(batch_size, length, heads, key_dim) for _ in range(3))
    v = torch.randn(batch_size, length, heads, value_dim)
    return [q, k, v, gate, torch.randn(batch_size, length, heads)]


def get_init_inputs():
    return []
