"""Reductions over last, middle, scattered and all axes, scans and losses."""

import torch
import torch.nn.functional as F

from lowering_cases import Case

BOX = [(3, 4, 5)]
PAIR = [(3, 5), (3, 5)]


def masked(x):
    """Its first row is all -inf, and its second is until near its end."""
    x = x.clone()
    x[0] = float("-inf")
    x[1, :-2] = float("-inf")
    return x


CASES = {
    "sum of last axes": Case(lambda x: x.sum((-1, -2), keepdim=True), BOX, ["row_sum"]),
    "sum of long rows": Case(lambda x: x.sum(1), [(2, 2100)], ["row_sum"]),
    "sum of a middle axis": Case(lambda x: x.sum(1), BOX, ["sum_reduction"]),
    "sum of scattered axes": Case(lambda x: x.sum((0, 2)), [(2, 3, 4, 5)], ["row_sum"]),
    "sum of everything": Case(lambda x: x.sum(), BOX, ["row_sum", "row_sum"]),
    "sum of a scalar": Case(lambda x: x.sum(0), [()], []),
    "sum as integers": Case(lambda x: x.sum(1, dtype=torch.int64), BOX, []),
    "sum of integers": Case(lambda x: x.long().sum(1, dtype=torch.float32), BOX, []),
    "mean of leading axes": Case(lambda x: x.mean((0, 1), keepdim=True), BOX, ["mean_reduction"]),
    "mean of a view": Case(lambda x: x.transpose(0, 2).mean(-1), BOX, ["row_mean"]),
    "mean of a vector": Case(lambda x: x.mean(), [(7,)], ["row_mean"]),
    "mean of everything": Case(lambda x: x.mean((), keepdim=True), BOX, ["row_mean", "row_mean"]),
    "logsumexp of rows": Case(lambda x: masked(x).logsumexp(1), [(3, 70)], ["row_logsumexp"]),
    "logsumexp of channels": Case(lambda x: masked(x).logsumexp(1, True), BOX, ["channel_logsumexp"]),
    "norm of a middle axis": Case(lambda x: torch.linalg.vector_norm(x, dim=1), BOX, ["row_length"]),
    "Frobenius norm": Case(lambda x: x.norm(), BOX, ["row_length", "row_length"]),
    "older norm": Case(lambda x: torch.ops.aten.norm(x, 2.0, [2], True), BOX, ["row_length"]),
    "norm of order 1": Case(lambda x: x.norm(1, dim=1), BOX, []),
    "max with indices": Case(lambda x: x.max(1), BOX, ["max_reduction"]),
    "max of scattered axes": Case(lambda x: x.amax((0, 2), keepdim=True), BOX, ["max_reduction"]),
    "min of the last axis": Case(lambda x: x.min(-1, keepdim=True).values, BOX, ["min_reduction"]),
    "min of everything": Case(lambda x: x.min(), BOX, ["min_reduction"]),
    "argmax of the first axis": Case(lambda x: x.argmax(0), BOX, ["argmax"]),
    "argmax of a whole view": Case(lambda x: x.transpose(0, 1).argmax(keepdim=True), BOX, ["argmax"]),
    "argmin of the last axis": Case(lambda x: x.argmin(2), BOX, ["argmin"]),
    "cumsum": Case(lambda x: x.cumsum(0), BOX, ["cumsum"]),
    "cumprod": Case(lambda x: x.cumprod(-1), BOX, ["cumprod"]),
    "mean squared error": Case(F.mse_loss, PAIR, ["mse_loss"]),
    "smooth L1 loss": Case(F.smooth_l1_loss, PAIR, ["huber_loss"]),
    "Huber loss": Case(F.huber_loss, PAIR, ["huber_loss"]),
    "loss with another knee": Case(lambda x, y: F.smooth_l1_loss(x, y, beta=0.5), PAIR, []),
    "summed loss": Case(lambda x, y: F.smooth_l1_loss(x, y, reduction="sum"), PAIR, []),
}
