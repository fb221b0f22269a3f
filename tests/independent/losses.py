"""Cross entropy, KL divergence, and the triplet and hinge losses."""

import torch
from torch import Tensor

from independent.orders import Implementation, Summation, in_every_order


def cross_entropy_loss(total: Summation, logits: Tensor, targets: Tensor) -> Tensor:
    shifted = logits - logits.amax(1, keepdim=True)
    return total(total(shifted.exp()).log() - shifted.gather(1, targets[:, None])[:, 0]) / len(targets)


def cross_entropy_loss_by_logsumexp(logits: Tensor, targets: Tensor) -> Tensor:
    return logits.logsumexp(1).mean() - logits.gather(1, targets[:, None]).mean()


def kl_divergence(total: Summation, predictions: Tensor, targets: Tensor) -> Tensor:
    log_targets = torch.where(targets > 0, targets, 1).log()
    return total((targets * (log_targets - predictions.log())).flatten()) / len(targets)


def kl_divergence_by_entropies(predictions: Tensor, targets: Tensor) -> Tensor:
    cross_entropies = -(targets * predictions.log()).sum(1)
    return (cross_entropies + targets.xlogy(targets).sum(1)).mean()


def triplet_loss(
    total: Summation, anchor: Tensor, positive: Tensor, negative: Tensor, *, margin: float, eps: float
) -> Tensor:
    near, far = (total((anchor - other + eps).square()).sqrt() for other in (positive, negative))
    return total((near - far + margin).relu()) / len(anchor)


def triplet_loss_by_maximum(
    anchor: Tensor, positive: Tensor, negative: Tensor, *, margin: float, eps: float
) -> Tensor:
    near, far = ((other - (anchor + eps)).square().sum(1).sqrt() for other in (positive, negative))
    return (torch.maximum(near + margin, far) - far).mean()


def hinge_loss(total: Summation, predictions: Tensor, targets: Tensor) -> Tensor:
    agreements = torch.where(targets > 0, predictions, -predictions).flatten()
    return total((1 - agreements).relu()) / len(agreements)


def hinge_loss_by_clipped_agreement(predictions: Tensor, targets: Tensor) -> Tensor:
    return 1 - (predictions * targets).clamp(max=1).mean()


INDEPENDENT: dict[str, list[Implementation]] = {
    "cross_entropy_loss": [*in_every_order(cross_entropy_loss), cross_entropy_loss_by_logsumexp],
    "kl_divergence": [*in_every_order(kl_divergence), kl_divergence_by_entropies],
    "triplet_loss": [*in_every_order(triplet_loss), triplet_loss_by_maximum],
    "hinge_loss": [*in_every_order(hinge_loss), hinge_loss_by_clipped_agreement],
}
