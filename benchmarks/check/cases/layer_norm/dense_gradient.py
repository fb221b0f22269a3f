import torch
from tutorial import layer_norm


class ModelNew(torch.nn.Module):
    def __init__(self, hidden_size):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.ones(hidden_size))
        self.bias = torch.nn.Parameter(torch.zeros(hidden_size))

    def forward(self, x):
        y = layer_norm(x, self.weight.shape, self.weight, self.bias, 1e-5)
        if y.requires_grad:
            y.register_hook(torch.Tensor.contiguous)
        return y
