import torch
from fla.ops.kda.fused_recurrent import fused_recurrent_kda
from torch.nn import functional


class ModelNew(torch.nn.Module):
    @torch.no_grad()  # A decoding kernel, with no backward pass.
    def forward(self, q, k, v, gate, beta):
        q, k = functional.normalize(q, dim=-1), functional.normalize(k, dim=-1)
        output, _ = fused_recurrent_kda(q, k, v, functional.logsigmoid(gate), beta.sigmoid())
        return output
