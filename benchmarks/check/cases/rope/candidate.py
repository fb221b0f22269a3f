import torch
from liger_kernel.ops.rope import LigerRopeFunction


class ModelNew(torch.nn.Module):
    @torch.no_grad()  # The kernel gives the angles no gradient.
    def forward(self, q, k, angles):
        angles = torch.cat([angles, angles], dim=-1)
        # It rotates in place, and expects the transposed views that Llama's attention makes.
        q, k = q.clone().transpose(1, 2), k.clone().transpose(1, 2)
        q, k = LigerRopeFunction.apply(q, k, angles.cos(), angles.sin())
        return q.transpose(1, 2), k.transpose(1, 2)
