"""Norms of every rank, with and without weights, and softmax along any axis."""

import functools

import torch
import torch.nn.functional as F

from lowering_cases import Case
from lowering_cases.reductions import masked


def training(x, *affine):
    return F.batch_norm(x, None, None, *affine, training=True, eps=0.1)


def evaluating(x, mean, weight):
    return F.batch_norm(x, mean, torch.full_like(mean, 2.0), weight)


def reads_its_statistics(norm):
    def function(x, mean):
        mean, variance = mean.clone(), mean.exp2()
        return norm(x, mean, variance), F.batch_norm(x, mean, variance)

    return function


def layer_norm(x, *affine):
    return F.layer_norm(x, affine[0].shape, *affine, eps=0.1)


def group_norm(x, *affine):
    return F.group_norm(x, 2, *affine, eps=0.1)


CASES = {
    "batch norm of a matrix": Case(training, [(5, 3), (3,), (3,)], ["batch_norm"]),
    "batch norm of volumes": Case(training, [(2, 3, 2, 3, 4), (3,), (3,)], ["batch_norm"]),
    "batch norm of a view": Case(lambda x: training(x.transpose(1, 2)), [(2, 5, 3)], ["batch_norm"]),
    "batch norm in evaluation": Case(evaluating, [(2, 3, 4, 5), (3,), (3,)], ["batch_norm"]),
    "batch norm's running statistics": Case(
        reads_its_statistics(functools.partial(F.batch_norm, training=True, momentum=0.3)),
        [(2, 3, 5), (3,)],
        ["batch_norm"] * 2,
    ),
    "instance norm's running statistics": Case(
        reads_its_statistics(F.instance_norm),
        [(2, 3, 5), (3,)],
        ["batch_norm", "mean_reduction", "mean_reduction", "batch_norm"],
    ),
    "instance norm": Case(F.instance_norm, [(2, 3, 4, 5)], ["batch_norm"]),
    "group norm of images": Case(group_norm, [(2, 6, 3, 4), (6,), (6,)], ["group_norm"]),
    "group norm without weights": Case(group_norm, [(2, 4, 5)], ["group_norm"]),
    "group norm of a matrix": Case(group_norm, [(3, 10), (10,), (10,)], ["feature_norm"]),
    "layer norm": Case(layer_norm, [(2, 3, 5, 8), (5, 8), (5, 8)], ["feature_norm"]),
    "layer norm without weights": Case(lambda x: F.layer_norm(x.t(), (5,)), [(5, 3)], ["feature_norm"]),
    "layer norm of long rows": Case(layer_norm, [(2, 4100), (4100,)], ["layer_norm"]),
    "softmax of rows": Case(lambda x: masked(x)[1:].softmax(-1), [(3, 70)], ["row_softmax"]),
    "softmax of long rows": Case(lambda x: masked(x)[1:].softmax(1), [(3, 2100)], ["row_softmax"]),
    "softmax of channels": Case(lambda x: masked(x)[1:].softmax(-3), [(3, 4, 2, 5)], ["channel_softmax"]),
    "softmax of a scalar": Case(lambda x: x.softmax(0), [()], []),
    "softmax gives NaN": Case(lambda x: masked(x).softmax(1).isnan(), [(3, 4)], ["row_softmax"]),
    "safe softmax": Case(lambda x: torch.ops.aten._safe_softmax(masked(x), 1), [(3, 4, 5)], ["row_softmax"]),
    "log-softmax": Case(lambda x: masked(x)[1:].log_softmax(1), [(3, 40, 2)], ["row_log_softmax"]),
}
