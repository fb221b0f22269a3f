"""A model's weights and buffers, and a way to run the model with other tensors in their place."""

import collections
import contextlib
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch

from kernelmut.worker.torch_compat.tensors import repack_weights, tables_of

_OF_EVERY_MODULE = frozenset(vars(torch.nn.Module()))
_CONTAINERS = (list, tuple, dict, set, collections.deque)


class StateTensor(NamedTuple):
    """One parameter, buffer or tensor attribute of a model."""

    name: str
    tensor: torch.Tensor
    learned: bool
    places: list[tuple[dict[str, Any], str]]
    """Each dictionary that holds the tensor, with its key there. Tied weights have several."""


class ModuleState:
    """Lists a model's distinct tensors as `slots`, and lets them be replaced and then restored.

    `restore` also undoes any assignment that a forward pass has made to the model's attributes.
    """

    def __init__(self, model: torch.nn.Module) -> None:
        self.model = model
        self.containers: list[tuple[torch.nn.Module, str]] = []
        """Each layer's own lists, tuples, sets and dictionaries, by name. They may hold further tensors."""
        slots: dict[int, StateTensor] = {}
        mutable: list[Any] = []
        for prefix, layer in model.named_modules():
            for name, value in vars(layer).items():
                if isinstance(value, _CONTAINERS) and name not in _OF_EVERY_MODULE:
                    self.containers.append((layer, name))
                    mutable += [value] * (type(value) in (list, dict, set))
            for table in (tables := tables_of(layer)):
                mutable.append(table)
                for key, value in table.items():
                    if isinstance(value, torch.Tensor):
                        slot = StateTensor(
                            f"{prefix}.{key}".lstrip("."), value, table is tables.parameters, []
                        )
                        slots.setdefault(id(value), slot).places.append((table, key))
        self.slots = list(slots.values())
        self.recurrent = [layer for layer in model.modules() if isinstance(layer, torch.nn.RNNBase)]
        self._saved = [(container, container.copy()) for container in mutable]

    @property
    def tensors(self) -> list[torch.Tensor]:
        return [slot.tensor for slot in self.slots]

    def install(self, tensors: Mapping[int, torch.Tensor]) -> None:
        """Replace some of the model's tensors. Each key of `tensors` is an index into `slots`."""
        for at, tensor in tensors.items():
            for table, key in self.slots[at].places:
                table[key] = tensor

    def repack_recurrent_weights(self) -> None:
        """Repack each recurrent layer's weights for cuDNN.

        The layer's next `forward` would do so itself, but that fails under a dispatch mode.
        """
        for layer in self.recurrent:
            repack_weights(layer)

    def restore(self) -> None:
        """Make the model as it was when this object was made."""
        for container, saved in self._saved:
            container.clear()
            (container.extend if isinstance(container, list) else container.update)(saved)

    @contextlib.contextmanager
    def holding(self, tensors: Sequence[torch.Tensor]) -> Iterator[None]:
        """Replace all of the model's tensors inside a `with` block, and then restore the model."""
        self.install(dict(zip(range(len(self.slots)), tensors, strict=True)))
        try:
            yield
        finally:
            self.restore()
