"""A model that keeps its state from one call to the next, while its weights are changed as training does."""

import contextlib
from collections.abc import Mapping, Sequence
from typing import Any

import torch

from kernelmut.worker.flags import are_identical
from kernelmut.worker.models.state import ModuleState
from kernelmut.worker.standalone import uncompiled
from kernelmut.worker.torch_compat.dispatch import without_any_mode
from kernelmut.worker.torch_compat.trees import tree_leaves
from kernelmut.worker.triton_backend.launches import unobserved


class LiveModule(ModuleState):
    """The reference's or the candidate's module, called with given tensors as its weights and buffers."""

    def __init__(self, model: torch.nn.Module, *, is_reference: bool) -> None:
        super().__init__(model)
        self._is_reference = is_reference
        self._given: dict[int, torch.Tensor] | None = None

    @property
    def is_live(self) -> bool:
        """Whether the module still holds the tensors and the state of an earlier call."""
        return self._given is not None

    @property
    def has_hidden_tensors(self) -> bool:
        """Whether the module keeps tensors in a list, tuple or dictionary, where they cannot be replaced."""
        own = [vars(layer)[name] for layer, name in self.containers if layer not in self.recurrent]
        nested = tree_leaves(own)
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
        """Call the module `calls` times, with the tensors of `state` in its slots.

        Returns the last result, and the tensors that the `read` slots hold afterwards.
        """
        # cuDNN's flat weight buffer for a recurrent layer cannot be built under a dispatch mode.
        with without_any_mode(), unobserved():
            if self._given is None:
                self._install(state)
            else:
                self._update(state, self._given)
        self._given = {**(self._given or {}), **state}
        # Never call `train()`: a model starts in training mode, and may have set some layers to eval mode.
        model = self.model if training else self.model.eval()
        with uncompiled() if self._is_reference else contextlib.nullcontext():
            for _ in range(calls):
                result = model(*arguments)
        return result, [table[key] for table, key in (self.slots[at].places[0] for at in read)]

    def _install(self, state: Mapping[int, torch.Tensor]) -> None:
        def as_declared(at: int, tensor: torch.Tensor) -> torch.Tensor:
            is_parameter = self.slots[at].learned and not tensor.requires_grad
            return torch.nn.Parameter(tensor, requires_grad=False) if is_parameter else tensor

        self.install({at: as_declared(at, tensor) for at, tensor in state.items()})
        self.repack_recurrent_weights()

    def _update(self, state: Mapping[int, torch.Tensor], given: Mapping[int, torch.Tensor]) -> None:
        """Change the module's tensors in place, as an optimiser does, and run its `load_state_dict` hooks."""
        has_new_weights = False
        learned = [at for at in state if self.slots[at].learned]
        is_same = dict(zip(learned, are_identical((given[at], state[at]) for at in learned), strict=True))
        for at, tensor in state.items():
            table, key = self.slots[at].places[0]
            own, is_learned = table.get(key), self.slots[at].learned
            # The module may have rearranged a weight in place, so overwrite it only if the given value
            # changed.
            if not is_same.get(at) and isinstance(own, torch.Tensor) and own.shape == tensor.shape:
                own.copy_(tensor)
                has_new_weights |= is_learned
        if has_new_weights:
            with contextlib.suppress(RuntimeError):
                self.model.load_state_dict(self.model.state_dict())

    def forget(self) -> None:
        self._given = None
        self.restore()
