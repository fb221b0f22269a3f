"""A causal depthwise convolution, in PyTorch's own layout of batch, channels and time."""

import torch


class Model(torch.nn.Module):
    def __init__(self, channels):
        super().__init__()
        self.conv = torch.nn.Conv1d(channels, channels, 4, padding=3, groups=channels)

    def forward(self, x):
        return self.conv(x)[..., : x.shape[-1]]


batch_size = 2
channels = 128
length = 256


def get_inputs():
    return [torch.randn(batch_size, channels, length)]


def get_init_inputs():
    return [channels]
