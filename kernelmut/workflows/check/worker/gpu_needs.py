"""Decide whether a candidate's error is due only to the lack of a GPU, from its type and its traceback."""

import builtins
import contextlib
import re
import traceback
import types
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch

from kernelmut.worker.cuda_backend.errors import BuildError, NeedsGpu
from kernelmut.worker.failures import is_deliberate
from kernelmut.worker.torch_compat.cuda_emulation import emulate_cuda
from kernelmut.worker.triton_backend.compilation import BINARY_ATTRIBUTES
from kernelmut.worker.triton_backend.errors import DRIVER_MODULES, is_interpreter_error
from kernelmut.worker.triton_backend.kernels import is_launchable
from kernelmut.workflows.check.worker.launch_log import LaunchLog

_OTHER_KERNELS = (
    *("torch.utils.cpp_extension", "cupy", "cuda", "pycuda", "numba", "tilelang", "cutlass", "helion"),
    *("flash_attn", "flashinfer", "thunderkittens"),
)
_OF_A_GPU = (*_OTHER_KERNELS, "torch.cuda", *DRIVER_MODULES)
_NAMES_A_DEVICE = re.compile(r"\b(cuda|is_cuda|pin_memory|Generator)\b")


class GpuNeeds:
    """What one candidate has asked of a GPU while it ran on the interpreter."""

    def __init__(self, candidate: Path, device: torch.device) -> None:
        self._candidate, self._device = str(candidate), device
        self._told_of_no_gpu: set[object] = set()
        self.wants_other_kernels = False

    def __contains__(self, file: object) -> bool:
        """Whether code in `file` is told that CUDA is available.

        Only the candidate's own file is, since a library may have a fallback for the CPU.
        """
        if file != self._candidate:
            self._told_of_no_gpu.add(file)
        return file == self._candidate

    @contextlib.contextmanager
    def pretending(self) -> Iterator[None]:
        """Make the interpreter's CPU tensors look like CUDA tensors, and note imports of kernel libraries."""
        real_import = builtins.__import__

        # The parameters have `__import__`'s own names, since callers may pass them by keyword.
        def noted(
            name: str, globals: Any = None, locals: Any = None, fromlist: Any = (), level: int = 0
        ) -> Any:
            is_theirs = not _is_within(str((globals or {}).get("__name__")), ("torch", "triton", "kernelmut"))
            if is_theirs and not level:
                names = [name, *(f"{name}.{part}" for part in fromlist or ())]
                self.wants_other_kernels |= any(_is_within(each, _OTHER_KERNELS) for each in names)
            return real_import(name, globals, locals, fromlist, level)

        vars(builtins)["__import__"] = noted if self._device.type == "cpu" else real_import
        try:
            with emulate_cuda(self._device, available_to=self):
                yield
        finally:
            builtins.__import__ = real_import

    def explains(self, error: BaseException, launch_log: LaunchLog) -> bool:
        """Whether the lack of a GPU may be all that is wrong."""
        if isinstance(error, BuildError | NeedsGpu):
            return isinstance(error, NeedsGpu)
        if launch_log.interpreter_error or launch_log.wants_binary or is_interpreter_error(error):
            return True
        frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
        if any(_is_within(str(frame.f_globals.get("__name__")), _OF_A_GPU) for frame in frames):
            return True
        if isinstance(error, ImportError):
            return _is_within(error.name or "", _OTHER_KERNELS)
        if isinstance(error, AttributeError):
            # The interpreter's stand-ins for kernels and device properties lack some attributes, and it gives
            # None in place of a compiled kernel.
            is_stand_in = is_launchable(error.obj) or isinstance(error.obj, types.SimpleNamespace)
            return is_stand_in or (error.obj is None and error.name in BINARY_ATTRIBUTES)
        if isinstance(error, NotImplementedError) and launch_log.lacks_cpu_operator:
            return True
        if is_deliberate(error):
            cause = error.__cause__ or error.__context__
            was_told = frames[-1].f_code.co_filename in self._told_of_no_gpu
            return was_told or (cause is not None and self.explains(cause, launch_log))
        # PyTorch's native code has no frame, and refuses a CUDA device with a plain RuntimeError.
        line = traceback.extract_tb(error.__traceback__)[-1].line or ""
        return isinstance(error, RuntimeError) and bool(_NAMES_A_DEVICE.search(line))


def _is_within(module: str, packages: tuple[str, ...]) -> bool:
    return any(module == each or module.startswith(f"{each}.") for each in packages)
