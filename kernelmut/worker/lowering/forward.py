"""A model's forward pass as a function of tensors alone: its arguments, and then its state."""

from collections.abc import Sequence
from typing import Any

import torch

from kernelmut.worker.lowering.recording import record
from kernelmut.worker.lowering.tape import Tape
from kernelmut.worker.models.arguments import FlatCall
from kernelmut.worker.models.state import ModuleState


class FunctionalForward:
    """A model's forward pass as a function that takes its input tensors and then its weights."""

    def __init__(self, model: torch.nn.Module, arguments: Sequence[Any]) -> None:
        self._model, self._module_state = model, ModuleState(model)
        self._call, self.arguments = FlatCall.of(arguments)
        self.state = self._module_state.tensors

    def __call__(self, *tensors: torch.Tensor, training: bool = True) -> object:
        with self._module_state.holding(tensors[self._call.tensors :]):
            # Do not call `train()`. A model starts in that mode, and may have put some layers in eval mode.
            model = self._model if training else self._model.eval()
            return model(*self._call.filled(tensors))

    def tape(self, *, training: bool = True) -> Tape:
        inputs = [*self.arguments, *self.state]
        return record(lambda *tensors: self(*tensors, training=training), inputs, self._model)
