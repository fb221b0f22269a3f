"""Stop a candidate's changes to global state from affecting the reference or the next candidate."""

import contextlib
import linecache
import operator
import os
import re
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
import triton
import triton.language as tl

from kernelmut.worker.torch_compat.settings import overridden_operators, read_settings, write_settings
from kernelmut.worker.torch_compat.tf32 import set_tf32
from kernelmut.worker.triton_backend.interpreter import is_interpreting

_LAYERS = [each for each in vars(torch.nn).values() if isinstance(each, type) and "forward" in vars(each)]
_OF_THE_REFERENCE = (torch, F, torch.nn, torch.linalg, torch.special, torch.Tensor)
_ABSENT = object()
_SWITCHES = re.compile(r"TRITON|PYTORCH|NVIDIA|CUBLAS|TORCH_ALLOW|CUDA_(?!MODULE_LOADING)")
_OVERRIDES = re.compile(r"aten/.*/(CUDA|CPU)$")


class GlobalStateGuard:
    """Confines a candidate's patches and settings of PyTorch to the candidate's own calls.

    Create it before the candidate is imported.
    """

    def __init__(self, folder: Path) -> None:
        self._environment = dict(os.environ)
        self._modules, self._operators = set(sys.modules), overridden_operators()
        self._triton = [(owner, dict(vars(owner))) for owner in (triton, tl, tl.math)]
        self._settings = self._own_settings = read_settings()
        self._torch: list[Any] = [(owner, dict(vars(owner))) for owner in _OF_THE_REFERENCE]
        self._torch += [(layer, {"forward": vars(layer)["forward"]}) for layer in _LAYERS]
        self._patches: list[tuple[Any, str, object]] = []
        self._default_device: torch.device | None = None
        self._added_to_path = [str(folder)]
        # Triton reads a kernel's source through this cache, which can miss a file that was just rewritten.
        linecache.clearcache()

    @contextlib.contextmanager
    def of_the_candidate(self) -> Iterator[None]:
        """Apply the candidate's patches and settings for a block, and take them back afterwards."""
        path = list(sys.path)
        sys.path[:0] = self._added_to_path
        _apply(self._patches, self._own_settings)
        if self._default_device:
            torch.set_default_device(self._default_device)
        try:
            yield
        finally:
            added = (os.path.realpath(entry) for entry in sys.path if entry not in path)
            self._added_to_path = list(dict.fromkeys([*added, *self._added_to_path]))
            sys.path[:] = path
            self._own_settings = read_settings()
            originals = [change for owner, saved in self._torch for change in _changes(owner, saved)]
            self._patches = [(owner, name, vars(owner).get(name, _ABSENT)) for owner, name, _ in originals]
            _apply(originals, self._settings)
            if (device := torch.get_default_device()).type != "cpu":
                self._default_device = device
                torch.set_default_device(None)
            set_tf32(False, False)

    def leave(self) -> bool:
        """Whether the candidate has left no global change behind that could affect the next candidate."""
        names = {*os.environ, *self._environment}
        changed = [name for name in names if os.environ.get(name) != self._environment.get(name)]
        operators = overridden_operators() - self._operators
        return not (
            self._patches
            or self._has_patched_triton()
            or self._has_imported_neighbours()
            or any(map(_SWITCHES.match, changed))
            or any(map(_OVERRIDES.match, operators))
        )

    def _has_imported_neighbours(self) -> bool:
        """Whether the candidate imported modules from its own folder.

        They would stay in `sys.modules`, and shadow the next candidate's modules of the same names.
        """
        new = {name for name in sys.modules.keys() - self._modules if "." not in name}
        beside = (Path(folder, name) for folder in self._added_to_path for name in new)
        return any(path.is_dir() or path.with_name(f"{path.name}.py").is_file() for path in beside)

    def _has_patched_triton(self) -> bool:
        """Whether the candidate has added or replaced anything in Triton's namespaces.

        On the interpreter only added functions count, since the interpreter itself replaces names there.
        """
        added = (
            value for owner, saved in self._triton for name, value in vars(owner).items() if name not in saved
        )
        replaced = (_changes(owner, saved) for owner, saved in self._triton)
        return any(map(callable, added)) or (not is_interpreting() and any(replaced))


def _changes(owner: Any, saved: dict[str, object]) -> list[tuple[Any, str, object]]:
    """The attributes of an object that have changed or been added, each with its saved value."""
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
    write_settings(settings)
