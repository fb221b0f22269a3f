"""Stands in for the library's launch cache, which at this commit knows no Triton after 3.3."""

import torch


def libentry():
    return lambda kernel: kernel


def broadcastable_to(shape, target):
    return torch.broadcast_shapes(shape, target) == target
