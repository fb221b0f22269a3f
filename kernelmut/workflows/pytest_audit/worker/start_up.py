"""Let a worker start sooner, by reusing what an earlier one learned as it imported the suite."""

import contextlib
import hashlib
import inspect
import json
import os
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

_LIBRARIES = ("torch.", "triton.", "numpy.", "sympy.")


class LibraryImports:
    """An import hook that finds nothing, and notes which modules of PyTorch and its libraries are sought."""

    def __init__(self) -> None:
        self._sought: dict[str, None] = {}
        self._settings = _torch_settings()
        sys.meta_path.insert(0, self)

    def find_spec(self, name: str, path: object = None, target: object = None) -> None:
        if name.startswith(_LIBRARIES):
            self._sought[name] = None

    def names(self) -> list[str]:
        """The modules that a fork server may import in advance, in the order in which their imports began.

        There are none if the suite has changed one of PyTorch's variables, which an import may read.
        """
        is_alike = _torch_settings() == self._settings
        return [name for name in self._sought if name in sys.modules and is_alike]


def _torch_settings() -> dict[str, str]:
    # PyTorch sets the folder of its cache itself.
    names = (name for name in os.environ if name.startswith("TORCH") and name != "TORCHINDUCTOR_CACHE_DIR")
    return {name: os.environ[name] for name in names}


class SourceBlocks:
    """Remembers where `inspect` found each function to end, in a file that all workers read.

    `triton.jit` asks that for every kernel, which can take half the time of importing a library of kernels.
    """

    def __init__(self, file: Path) -> None:
        self._file, self._find = file, inspect.getblock
        self._lengths: dict[str, int] = {}
        vars(inspect)["getblock"] = self._block

    def load(self) -> None:
        with contextlib.suppress(OSError):
            self._lengths |= json.loads(self._file.read_bytes())

    def save(self) -> None:
        """Share what this process has found, unless another has shared already."""
        with contextlib.suppress(OSError):
            if not self._file.exists():
                own = self._file.with_suffix(f".{os.getpid()}")
                own.write_text(json.dumps(self._lengths), encoding="utf-8")
                own.replace(self._file)

    def _block(self, lines: Sequence[str]) -> Any:
        key = hashlib.sha256("".join(lines).encode(errors="replace")).hexdigest()[:24]
        if key not in self._lengths:
            self._lengths[key] = len(self._find(lines))
        return lines[: self._lengths[key]]
