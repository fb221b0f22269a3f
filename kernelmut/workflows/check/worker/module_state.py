"""A model's tensors by name, and calls of it with others in their place."""

import contextlib
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch.utils._pytree import tree_leaves

from kernelmut.workflows.check.worker.flags import are_identical
from kernelmut.workflows.check.worker.launch_log import unseen, unwatched

_OF_EVERY_MODULE = frozenset(vars(torch.nn.Module()))


class StateTensor(NamedTuple):
    name: str
    tensor: torch.Tensor
    learned: bool
    places: list[tuple[dict[str, Any], str]]
    """Tied weights have several."""


class ModuleState:
    def __init__(self, model: torch.nn.Module) -> None:
        self.model = model
        slots: dict[int, StateTensor] = {}
        self._containers: list[Any] = []
        for prefix, layer in model.named_modules():
            own = [value for name, value in vars(layer).items() if name not in _OF_EVERY_MODULE]
            self._containers += [value for value in own if type(value) in (list, dict, set)]
            for table in (layer._parameters, layer._buffers, vars(layer)):
                self._containers.append(table)
                for key, value in table.items():
                    if isinstance(value, torch.Tensor):
                        name, learned = f"{prefix}.{key}".lstrip("."), table is layer._parameters
                        slots.setdefault(id(value), StateTensor(name, value, learned, [])).places.append(
                            (table, key)
                        )
        self.slots = list(slots.values())
        self._saved = [container.copy() for container in self._containers]
        self._given: dict[int, torch.Tensor] | None = None
        self.recurrent = [layer for layer in model.modules() if isinstance(layer, torch.nn.RNNBase)]

    @property
    def is_live(self) -> bool:
        """Whether it holds an earlier call's tensors, and whatever it has kept on itself since."""
        return self._given is not None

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
        calls: int = 1,
    ) -> tuple[object, list[torch.Tensor]]:
        """Its last result, and what the slots at `read` hold afterwards. `forget` undoes the rest."""
        # cuDNN's one buffer for a recurrent layer cannot be made under a dispatch mode.
        with unseen(), unwatched():
            if self._given is None:
                self._install(state)
            else:
                self._update(state, self._given)
        self._given = {**(self._given or {}), **state}
        # A model is born training, and may have put some of its layers out of it.
        model = self.model if training else self.model.eval()
        for _ in range(calls):
            result = model(*arguments)
        return result, [table[key] for table, key in (self.slots[at].places[0] for at in read)]

    def _install(self, state: Mapping[int, torch.Tensor]) -> None:
        for at, tensor in state.items():
            slot = self.slots[at]
            if slot.learned and not tensor.requires_grad:
                tensor = torch.nn.Parameter(tensor, requires_grad=False)
            for table, key in slot.places:
                table[key] = tensor
        for layer in self.recurrent:
            layer._init_flat_weights()

    def _update(self, state: Mapping[int, torch.Tensor], given: Mapping[int, torch.Tensor]) -> None:
        """Change its tensors in place, as an optimiser does, and tell it as `load_state_dict` does."""
        has_new_weights = False
        learned = [at for at in state if self.slots[at].learned]
        is_same = dict(zip(learned, are_identical((given[at], state[at]) for at in learned), strict=True))
        for at, tensor in state.items():
            table, key = self.slots[at].places[0]
            own, is_learned = table.get(key), self.slots[at].learned
            # It may have rearranged a weight, so one is written only if it is not the last that was given.
            if not is_same.get(at) and isinstance(own, torch.Tensor) and own.shape == tensor.shape:
                own.copy_(tensor)
                has_new_weights |= is_learned
        if has_new_weights:
            with contextlib.suppress(RuntimeError):
                self.model.load_state_dict(self.model.state_dict())

    def forget(self) -> None:
        self._given = None
        for container, saved in zip(self._containers, self._saved, strict=True):
            container.clear()
            (container.extend if isinstance(container, list) else container.update)(saved)
