"""A model's nested arguments as a flat list of tensors."""

from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import torch

from kernelmut.worker.torch_compat.trees import tree_flatten, tree_unflatten


class FlatCall(NamedTuple):
    """A model's arguments, flattened, with a placeholder for each tensor."""

    leaves: list[Any]
    structure: Any
    tensors: int
    """The number of placeholders."""

    @classmethod
    def of(cls, arguments: Sequence[Any]) -> tuple["FlatCall", list[torch.Tensor]]:
        leaves, structure = tree_flatten(list(arguments))
        tensors = [leaf for leaf in leaves if isinstance(leaf, torch.Tensor)]
        gaps = [torch.Tensor if isinstance(leaf, torch.Tensor) else leaf for leaf in leaves]
        return cls(gaps, structure, len(tensors)), tensors

    def filled(self, tensors: Iterable[torch.Tensor]) -> list[Any]:
        """Rebuild the arguments with `tensors` in place of the placeholders. Extra tensors are ignored."""
        given = iter(tensors)
        leaves = [next(given) if leaf is torch.Tensor else leaf for leaf in self.leaves]
        return list(tree_unflatten(leaves, self.structure))
