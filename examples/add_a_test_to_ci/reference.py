import torch


def leaky_relu(x, slope):
    return torch.nn.functional.leaky_relu(x, slope)
