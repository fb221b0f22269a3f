"""A model's tensors by name, and calls of it with others in their place."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch.utils._pytree import tree_leaves

_OF_EVERY_MODULE = frozenset(vars(torch.nn.Module()))


class Slot(NamedTuple):
    name: str
    tensor: torch.Tensor
    learned: bool
    places: list[tuple[dict[str, Any], str]]
    """Tied weights have several."""


class Holder:
    def __init__(self, model: torch.nn.Module) -> None:
        self.model = model
        slots: dict[int, Slot] = {}
        self._containers: list[Any] = []
        for prefix, layer in model.named_modules():
            own = [value for name, value in vars(layer).items() if name not in _OF_EVERY_MODULE]
            self._containers += [value for value in own if type(value) in (list, dict, set)]
            for table in (layer._parameters, layer._buffers, vars(layer)):
                self._containers.append(table)
                for key, value in table.items():
                    if isinstance(value, torch.Tensor):
                        name, learned = f"{prefix}.{key}".lstrip("."), table is layer._parameters
                        slots.setdefault(id(value), Slot(name, value, learned, [])).places.append(
                            (table, key)
                        )
        self.slots = list(slots.values())
        self._saved = [container.copy() for container in self._containers]
        self.recurrent = [layer for layer in model.modules() if isinstance(layer, torch.nn.RNNBase)]

    @property
    def has_hidden_tensors(self) -> bool:
        """In a list, a tuple or a dictionary, where nothing can take their place."""
        layers = (layer for layer in self.model.modules() if not isinstance(layer, torch.nn.RNNBase))
        own = [
            value for layer in layers for name, value in vars(layer).items() if name not in _OF_EVERY_MODULE
        ]
        nested = tree_leaves([value for value in own if not isinstance(value, torch.Tensor)])
        return any(isinstance(x, torch.Tensor) and x.is_floating_point() for x in nested)

    def call(
        self,
        arguments: Sequence[Any],
        state: Mapping[int, torch.Tensor],
        read: Sequence[int],
        *,
        training: bool,
    ) -> tuple[object, list[torch.Tensor]]:
        """Its result, and what the slots at `read` hold afterwards. `forget` undoes the rest."""
        for at, tensor in state.items():
            slot = self.slots[at]
            if slot.learned and not tensor.requires_grad:
                tensor = torch.nn.Parameter(tensor, requires_grad=False)
            for table, key in slot.places:
                table[key] = tensor
        # cuDNN wants these in one buffer, which cannot be made under a dispatch mode.
        with torch._C._DisableTorchDispatch():
            for layer in self.recurrent:
                layer._init_flat_weights()
        # A model is born training, and may have put some of its layers out of it.
        result = (self.model if training else self.model.eval())(*arguments)
        return result, [table[key] for table, key in (self.slots[at].places[0] for at in read)]

    def forget(self) -> None:
        for container, saved in zip(self._containers, self._saved, strict=True):
            container.clear()
            (container.extend if isinstance(container, list) else container.update)(saved)
