"""Restore the suite's state as it was after collection, so that each test runs as if it were the first."""

import contextlib
import copy
import functools
import weakref
from collections.abc import Iterable
from typing import Any

import torch

_MOST_BYTES = 2**28


class Snapshot:
    """The caches and tensors that a suite held after collection, which are restored before each test."""

    def __init__(self) -> None:
        self._namespaces: dict[int, dict[str, Any]] = {}
        self._containers: dict[int, tuple[Any, Any]] = {}
        self._tensors: weakref.WeakValueDictionary[int, torch.Tensor] = weakref.WeakValueDictionary()
        self._storages: list[tuple[torch.UntypedStorage, torch.UntypedStorage]] = []
        self._without_gradient: list[torch.Tensor] = []
        self._defaults = _PLAIN_DEFAULTS

    def notice(self, objects: Iterable[Any]) -> None:
        self._tensors.update({id(x): x for x in objects if type(x) in (torch.Tensor, torch.nn.Parameter)})

    def keep(self, namespaces: Iterable[dict[str, Any]]) -> None:
        """Track these modules' globals, so that `restore` resets their dicts, lists, sets and LRU caches."""
        for namespace in namespaces:
            if id(namespace) not in self._namespaces:
                self._namespaces[id(namespace)] = namespace
                for name, value in namespace.items():
                    if type(value) in (dict, list, set) and not name.startswith("__"):
                        self._containers.setdefault(id(value), (value, copy.copy(value)))

    def take(self) -> None:
        """Save PyTorch's defaults, and copies of the noticed tensors, the smallest first."""
        self._defaults = _defaults()
        dense = [x for x in self._tensors.values() if x.layout == torch.strided and not x.is_meta]
        self._tensors.clear()
        self._without_gradient = [x for x in dense if x.is_leaf and x.requires_grad and x.grad is None]
        storages = {(x.device, x.untyped_storage().data_ptr()): x.untyped_storage() for x in dense}
        room = _MOST_BYTES
        for storage in sorted(storages.values(), key=len):
            if (room := room - len(storage)) >= 0:
                self._storages.append((storage, storage.clone()))

    def restore(self, *, plain: bool) -> None:
        """Restore the snapshot.

        With `plain`, the default device, dtype and grad mode are PyTorch's own, as in a generated test.
        """
        if _defaults() != (wanted := _PLAIN_DEFAULTS if plain else self._defaults):
            device, dtype, differentiates = wanted
            torch.set_default_device(None if device.type == "cpu" else device)
            torch.set_default_dtype(dtype)
            torch.set_grad_enabled(differentiates)
        for container, contents in self._containers.values():
            container.clear()
            (container.extend if isinstance(container, list) else container.update)(contents)
        for namespace in self._namespaces.values():
            for value in list(namespace.values()):
                if issubclass(type(value), functools._lru_cache_wrapper):
                    value.cache_clear()
        for storage, contents in self._storages:
            # A test may have resized the storage.
            with contextlib.suppress(RuntimeError):
                if not _same(storage, contents):
                    storage.copy_(contents)
        for tensor in self._without_gradient:
            tensor.grad = None


_PLAIN_DEFAULTS = torch.device("cpu"), torch.float32, True


def _defaults() -> tuple[torch.device, torch.dtype, bool]:
    return torch.get_default_device(), torch.get_default_dtype(), torch.is_grad_enabled()


def _same(storage: torch.UntypedStorage, contents: torch.UntypedStorage) -> bool:
    """Whether a storage is on the CPU and unchanged, so that it need not be restored.

    A CPU tensor may map a file, which must not be written to without need.
    """
    if storage.device.type != "cpu":
        return False
    now, once = (torch.empty(0, dtype=torch.uint8, device="cpu").set_(each) for each in (storage, contents))
    return now.equal(once)
