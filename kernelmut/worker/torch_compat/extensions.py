"""Reach PyTorch's builder of extensions, `torch.utils.cpp_extension`.

Importing it initialises CUDA, after which a process cannot fork workers. So we import it late.
"""

import functools
import importlib
import inspect
import re
import sys
import types
from collections.abc import Callable, Sequence
from importlib.machinery import ModuleSpec, PathFinder
from typing import Any

BUILDER = "torch.utils.cpp_extension"


def builder() -> Any:
    """The module, which this imports if need be."""
    return importlib.import_module(BUILDER)


def when_builder_is_imported(prepare: Callable[[types.ModuleType], None]) -> None:
    """Call `prepare` on the module before any code can use it."""
    if BUILDER in sys.modules:
        prepare(sys.modules[BUILDER])
    else:
        sys.meta_path.insert(0, _Preparing(prepare))


class _Preparing:
    def __init__(self, prepare: Callable[[types.ModuleType], None]) -> None:
        self._prepare = prepare

    def find_spec(self, name: str, path: Sequence[str] | None, target: object = None) -> ModuleSpec | None:
        spec = PathFinder.find_spec(name, path) if name == BUILDER else None
        if spec and spec.loader:
            execute = spec.loader.exec_module

            def exec_module(module: types.ModuleType) -> None:
                execute(module)
                self._prepare(module)

            vars(spec.loader)["exec_module"] = exec_module
        return spec


@functools.cache
def cxx_standard() -> str:
    """The flag with which this PyTorch chooses the C++ standard, such as `-std=c++17`."""
    source = inspect.getsource(builder()._write_ninja_file_to_build_library)
    return str(re.findall(r"-std=c\+\+\d+", source)[0])
