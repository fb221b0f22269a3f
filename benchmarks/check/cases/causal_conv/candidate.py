import torch
from fla.modules.conv.triton.ops import CausalConv1dFunction


class ModelNew(torch.nn.Module):
    def __init__(self, channels):
        super().__init__()
        self.conv = torch.nn.Conv1d(channels, channels, 4, padding=3, groups=channels)

    def forward(self, x):
        by_token = x.transpose(1, 2).contiguous()
        y, _ = CausalConv1dFunction.apply(by_token, self.conv.weight.squeeze(1), self.conv.bias)
        return y.transpose(1, 2)
