"""A model's forward pass as a function of tensors alone: its arguments, and then its state."""

from collections.abc import Sequence
from typing import Any

import torch
from torch.utils._pytree import tree_flatten, tree_unflatten

from kernelmut.worker.lowering.recording import record
from kernelmut.worker.lowering.tape import Tape
from kernelmut.worker.models.problem_file import holding, state_of


class FunctionalForward:
    def __init__(self, model: torch.nn.Module, arguments: Sequence[Any]) -> None:
        self._model = model
        self._leaves, self._structure = tree_flatten(list(arguments))
        self.arguments = [leaf for leaf in self._leaves if isinstance(leaf, torch.Tensor)]
        self.state = state_of(model)

    def __call__(self, *tensors: torch.Tensor, training: bool = True) -> object:
        given = iter(tensors)
        leaves = [next(given) if isinstance(leaf, torch.Tensor) else leaf for leaf in self._leaves]
        with holding(self._model, list(given)):
            # A model is born training, and may have put some of its layers out of it.
            model = self._model if training else self._model.eval()
            return model(*tree_unflatten(leaves, self._structure))

    def tape(self, *, training: bool = True) -> Tape:
        inputs = [*self.arguments, *self.state]
        return record(lambda *tensors: self(*tensors, training=training), inputs, self._model)
