"""Keep what a candidate does to its process from the reference, and from the next candidate."""

import contextlib
import linecache
import operator
import os
import site
import sys
import sysconfig
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
import triton
import triton.language as tl

import kernelmut
from kernelmut.check.worker import precision

_SETTINGS: list[tuple[Callable[[], Any], Callable[[Any], object]]] = [
    (torch.get_default_dtype, torch.set_default_dtype),
    (torch.is_grad_enabled, torch.set_grad_enabled),
    (torch._C._get_deterministic_algorithms, torch._C._set_deterministic_algorithms),
    (torch._C._get_cudnn_enabled, torch._C._set_cudnn_enabled),
    (torch._C._get_cudnn_benchmark, torch._C._set_cudnn_benchmark),
    (torch._C._get_cudnn_deterministic, torch._C._set_cudnn_deterministic),
]
_LAYERS = [each for each in vars(torch.nn).values() if isinstance(each, type) and "forward" in vars(each)]
_OF_THE_REFERENCE = (torch, F, torch.nn, torch.linalg, torch.special, torch.Tensor)
_ABSENT = object()


class Surroundings:
    """Made before the candidate is imported."""

    def __init__(self, folder: Path) -> None:
        self._path, self._environment = list(sys.path), dict(os.environ)
        self._modules, self._operators = set(sys.modules), len(torch.library._defs)
        self._triton = [(owner, dict(vars(owner))) for owner in (triton, tl, tl.math)]
        self._settings = self._own_settings = [read() for read, _ in _SETTINGS]
        self._torch = [(owner, dict(vars(owner))) for owner in _OF_THE_REFERENCE]
        self._torch += [(layer, {"forward": vars(layer)["forward"]}) for layer in _LAYERS]
        self._patches: list[tuple[Any, str, object]] = []
        self._default_device: torch.device | None = None
        self._folder = str(folder)
        self._added_to_path = [self._folder]
        # Triton reads a kernel's source through this cache, and a file may be written again within a tick.
        linecache.clearcache()

    @contextlib.contextmanager
    def of_the_candidate(self) -> Iterator[None]:
        """Its patches and settings hold in here, and nowhere else."""
        path = list(sys.path)
        sys.path[:0] = self._added_to_path
        _apply(self._patches, self._own_settings)
        if self._default_device:
            torch.set_default_device(self._default_device)
        try:
            yield
        finally:
            self._added_to_path = [self._folder, *(entry for entry in sys.path if entry not in path)][:32]
            self._added_to_path = list(dict.fromkeys(self._added_to_path))
            sys.path[:] = path
            self._own_settings = [read() for read, _ in _SETTINGS]
            originals = [change for owner, saved in self._torch for change in _changes(owner, saved)]
            self._patches = [(owner, name, vars(owner).get(name, _ABSENT)) for owner, name, _ in originals]
            _apply(originals, self._settings)
            if (device := torch.get_default_device()).type != "cpu":
                self._default_device = device
                torch.set_default_device(None)
            precision.forbid_tf32()

    def are_as_found(self) -> bool:
        """Whether nothing is left that could reach another candidate."""
        installed = (
            *site.getsitepackages(),
            site.getusersitepackages(),
            sysconfig.get_path("stdlib"),
            *kernelmut.__path__,
        )
        new = (
            sys.modules[name] for name in sys.modules.keys() - self._modules if name != "kernelmut_program"
        )
        files = (vars(module).get("__file__") for module in new if hasattr(module, "__dict__"))
        public = [[name for name in vars(owner) if name not in saved] for owner, saved in self._triton]
        return (
            not self._patches
            and all(str(file).startswith(installed) for file in files if file and Path(file).is_absolute())
            and len(torch.library._defs) == self._operators
            and _without_knobs(os.environ) == _without_knobs(self._environment)
            and not any(_changes(owner, saved) for owner, saved in self._triton if not _interprets())
            and not any(
                callable(getattr(owner, name))
                for (owner, _), new in zip(self._triton, public, strict=True)
                for name in new
            )
        )


def _interprets() -> bool:
    """The interpreter patches Triton's language itself."""
    return bool(triton.knobs.runtime.interpret)


def _without_knobs(environment: Any) -> dict[str, str]:
    """Less what PyTorch sets for itself on the way."""
    own = ("TORCHINDUCTOR_CACHE_DIR", "CUDA_MODULE_LOADING")
    return {name: value for name, value in environment.items() if name not in own}


def _changes(owner: Any, saved: dict[str, object]) -> list[tuple[Any, str, object]]:
    """With the saved values. A method that `Tensor` inherits is patched by adding a name."""
    now = vars(owner)
    added = now.keys() - saved.keys() if owner is torch.Tensor else ()
    if not added and all(map(operator.is_, map(now.get, saved), saved.values())):
        return []
    replaced = [(owner, name, value) for name, value in saved.items() if now.get(name) is not value]
    return [*replaced, *((owner, name, _ABSENT) for name in added)]


def _apply(patches: list[tuple[Any, str, object]], settings: list[Any]) -> None:
    for owner, name, value in patches:
        if value is _ABSENT:
            delattr(owner, name)
        else:
            setattr(owner, name, value)
    for (read, write), value in zip(_SETTINGS, settings, strict=True):
        if read() != value:
            write(value)
