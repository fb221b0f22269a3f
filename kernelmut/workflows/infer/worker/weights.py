"""The weights of an example's module that become tensors of the schema, which both modules then take."""

import math
from collections.abc import Mapping
from typing import NamedTuple

import torch

from kernelmut.errors import InputError
from kernelmut.substrate.calls import Construction
from kernelmut.support.words import some_of
from kernelmut.worker.models.state import ModuleState, StateTensor
from kernelmut.worker.models.weight_pairing import pair_up
from kernelmut.worker.programs.user_functions import UserFunction


class SharedWeights(NamedTuple):
    """The weights that may vary, by the reference's names. Any others stay as the constructors made them."""

    tensors: Mapping[str, torch.Tensor]
    pairs: Mapping[str, tuple[str, bool]]
    """For each of the launcher's names, the weight in `tensors` that it takes, and whether transposed."""


def shared_weights(
    construction: Construction, launcher: UserFunction, reference: UserFunction | None
) -> SharedWeights:
    """Build both modules from one seed, and pair their weights."""
    ours = _slots(construction, launcher)
    if reference is None:
        learned = {each.name: each.tensor for each in ours if each.learned}
        return SharedWeights(learned, {name: (name, False) for name in learned})
    theirs = _slots(construction, reference)
    pairing = pair_up(ours, theirs, {})
    if pairing.unpaired:
        # The constructor may have computed such a tensor from weights, which therefore must not change.
        if differing := [ours[at].name for at, pair in pairing.pairs.items() if not pair.equal]:
            unpaired = some_of([ours[at].name for at in pairing.unpaired])
            raise InputError(
                f"{some_of(differing)} start with other values than the reference's, and cannot be set, since"
                f" nothing in the reference stands for {unpaired}"
            )
        return SharedWeights({}, {})

    def is_shared(at: int) -> bool:
        """Whether a tensor is learned or starts differently, and its pairs have its axes."""
        pairs = {own: pair for own, pair in pairing.pairs.items() if pair.theirs == at}
        axes = sorted(theirs[at].tensor.squeeze().shape)
        is_alike = all(sorted(ours[own].tensor.squeeze().shape) == axes for own in pairs)
        return is_alike and any(theirs[at].learned or not pair.equal for pair in pairs.values())

    return SharedWeights(
        {each.name: each.tensor for at, each in enumerate(theirs) if is_shared(at)},
        {
            ours[at].name: (theirs[pair.theirs].name, pair.transposed)
            for at, pair in pairing.pairs.items()
            if is_shared(pair.theirs)
        },
    )


def _slots(construction: Construction, function: UserFunction) -> list[StateTensor]:
    cpu = torch.device("cpu")
    with function.context(cpu):
        instance = function.callee.built(construction, cpu)
    slots = ModuleState(instance).slots if isinstance(instance, torch.nn.Module) else []
    return [each._replace(tensor=each.tensor.detach().cpu()) for each in slots if each.tensor.numel()]


def fan_in_owner(name: str, weights: Mapping[str, torch.Tensor]) -> str | None:
    """The weight whose fan-in bounds this one, as in PyTorch's layers: itself, or a bias's weight."""
    owner = name.removesuffix("bias") + "weight" if name.endswith("bias") else name
    x, matrix = weights[name], weights.get(owner)
    if matrix is None or matrix.dim() < 2 or not x.is_floating_point() or x.min() == x.max() == 0:
        return None
    bound = math.prod(matrix.shape[1:]) ** -0.5 * (1 + torch.finfo(x.dtype).eps)
    return owner if x.abs().max() <= bound and matrix.min() < 0 and matrix.abs().max() > bound / 2 else None
