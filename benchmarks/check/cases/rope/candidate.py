import torch
from liger_kernel.ops.rope import LigerRopeFunction


class ModelNew(torch.nn.Module):
    @torch.no_grad()  # The kernel gives the angles no gradient.
    def forward(self, q, k, angles):
        angles = torch.cat([angles, angles], dim=-1)
        # It rotates in place.
        return LigerRopeFunction.apply(q.clone(), k.clone(), angles.cos(), angles.sin())
