import torch
from fla.modules.rotary import rotary_embedding


class ModelNew(torch.nn.Module):
    @torch.no_grad()  # The kernel gives the angles no gradient.
    def forward(self, x, angles, padding):
        return rotary_embedding(x, angles.cos(), angles.sin(), seqlen_offsets=-padding)
