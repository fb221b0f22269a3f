"""Views, writes in place and constants, which a tape must play back as they were."""

import torch

from lowering_cases import Case


def writes_through_a_view(x):
    y = x.clone()
    y[:, 1:].relu_()
    return y


def relies_on_strides(x):
    return torch.relu(x.t()).t().view(-1)


def drops_a_result(x):
    torch.relu(x.sin())
    return torch.relu(x)


def makes_a_constant(x):
    return torch.atan2(torch.relu(x), torch.tensor([0.5, -1.0, 2.0], device=x.device))


CASES = {
    "in place": Case(lambda x: x.sin().relu_().cos(), [(4, 3)], ["relu"]),
    "through a view": Case(writes_through_a_view, [(4, 3)], ["relu"]),
    "strides": Case(relies_on_strides, [(4, 3)], ["relu"]),
    "unused result": Case(drops_a_result, [(4, 3)], ["relu"]),
    "constant": Case(makes_a_constant, [(4, 3)], ["relu"]),
    "several outputs": Case(lambda x: torch.sort(torch.relu(x.exp2())), [(4, 3)], ["relu"]),
    "no kernel": Case(lambda x: torch.fft.rfft(x).imag, [(4, 8)], []),
}
