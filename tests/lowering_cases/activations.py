"""Functions of one element."""

import torch
import torch.nn.functional as F

from lowering_cases import Case

IMAGE = [(2, 3, 4, 5)]


def wide(function):
    """Its argument reaches past the bends at 3, 6 and 20, on both sides."""
    return lambda x: function(x.ldexp(torch.tensor(4, device=x.device)))


def of_tiny_values(function):
    """The logarithm shows an error that is small only because the result is."""
    return lambda x: function(x.erfc().ldexp(torch.tensor(-20, device=x.device))).log()


CASES = {
    "relu of a scalar": Case(torch.relu, [()], ["relu"]),
    "leaky relu": Case(F.leaky_relu, IMAGE, ["leaky_relu"]),
    "leaky relu, whole slope": Case(lambda x: F.leaky_relu(x, 2), [(7,)], ["leaky_relu"]),
    "sigmoid": Case(torch.sigmoid, IMAGE, ["sigmoid"]),
    "tanh": Case(torch.tanh, IMAGE, ["tanh"]),
    "tanh of a slice": Case(lambda x: x[:, 1::2].tanh(), [(3, 8)], ["tanh"]),
    "tanh, permuted": Case(lambda x: x.permute(2, 0, 3, 1).tanh(), IMAGE, ["tanh"]),
    "tanh, expanded": Case(lambda x: x.expand(2, 3, 4).tanh(), [(3, 1)], ["tanh"]),
    "gelu": Case(F.gelu, IMAGE, ["gelu"]),
    "gelu by tanh": Case(lambda x: F.gelu(x, approximate="tanh"), IMAGE, ["gelu_tanh"]),
    "silu": Case(F.silu, IMAGE, ["swish"]),
    "elu": Case(lambda x: F.elu(x, 0.5), IMAGE, ["elu"]),
    "selu": Case(F.selu, IMAGE, ["selu"]),
    "elu, scaled input": Case(lambda x: torch.ops.aten.elu(x, 1, 1, 2), IMAGE, []),
    "softplus": Case(F.softplus, IMAGE, ["softplus"]),
    "softplus, sharper": Case(lambda x: F.softplus(x, beta=2), IMAGE, []),
    "softplus, cut early": Case(lambda x: F.softplus(x, threshold=1), IMAGE, []),
    "hard sigmoid": Case(wide(F.hardsigmoid), IMAGE, ["hard_sigmoid"]),
    "hard swish": Case(wide(F.hardswish), IMAGE, ["hard_swish"]),
    "mish": Case(wide(F.mish), IMAGE, ["mish"]),
    "mish of tiny values": Case(of_tiny_values(F.mish), IMAGE, ["mish"]),
    "hardtanh": Case(F.hardtanh, IMAGE, ["hardtanh"]),
    "relu6 in place": Case(wide(lambda x: F.relu6(x, inplace=True)), IMAGE, ["clamp"]),
    "clamp": Case(lambda x: x.clamp(0, 1), IMAGE, ["clamp"]),
    "clamp, crossed bounds": Case(lambda x: x.clamp(1, -1), IMAGE, ["clamp"]),
    "clamp above": Case(lambda x: (x.clamp(max=0.5), x.clamp_max(0.5)), IMAGE, ["clamp"] * 2),
    "clamp below": Case(lambda x: (x.clamp(min=0.5), x.clamp_min(0.5)), IMAGE, ["clamp"] * 2),
    "clamp keeps NaN": Case(lambda x: x.sqrt().clamp(0, 1).isnan(), IMAGE, ["clamp"]),
    "exp": Case(torch.exp, IMAGE, ["exponential"]),
    "exp of integers": Case(lambda x: x.long().exp(), IMAGE, ["exponential"]),
    "relu of integers": Case(lambda x: x.long().relu(), IMAGE, []),
}
