"""The private parts of PyTorch's CUDA runtime and of its compiler."""

import importlib
import os
import sys
from collections.abc import Callable
from typing import Any
from unittest import mock

import torch

INITIALISES_CUDA = ("torch.cuda", "_lazy_init")
"""The module and the function in which code that asks for an absent GPU fails."""


def stall_stream(cycles: int) -> None:
    """Keep the current stream busy for so many clock cycles."""
    torch.cuda._sleep(cycles)


def free_cublas_workspaces() -> None:
    """Give cuBLAS's workspaces back to the caching allocator."""
    torch._C._cuda_clearCublasWorkspaces()


def count_gpus_safely() -> int:
    """Count the GPUs in a child process, since asking the driver here would leave CUDA unusable in forks.

    PyTorch is then patched to return this count without asking the driver.
    """
    core: Any = torch._C
    if not hasattr(core, "_cuda_getDeviceCount"):
        return 0
    if not (child := os.fork()):
        try:
            os._exit(core._cuda_getDeviceCount())
        finally:
            os._exit(0)
    gpus = max(0, os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]))
    core._cuda_getDeviceCount = lambda: gpus
    return gpus


def before_cuda_starts(callback: Callable[[], None]) -> None:
    """Have PyTorch call this just before it initialises CUDA. A build without CUDA never does."""
    if initialise := getattr(torch._C, "_cuda_init", None):

        def announced() -> Any:
            callback()
            return initialise()

        vars(torch._C)["_cuda_init"] = announced


def import_compiler() -> None:
    """Import `torch.compile`'s front end, and leave CUDA usable in forks."""
    # If the import checks for a GPU, the NVML check does so without initialising the CUDA driver.
    with mock.patch.dict(os.environ, PYTORCH_NVML_BASED_CUDA_CHECK="1"):
        importlib.import_module("torch._dynamo")


def has_captured_kernels() -> bool:
    """Whether `torch.compile` has captured a Triton kernel in this process.

    The compiled code runs its own copy of the kernel's source, so a change to the kernel does not reach it.
    """
    capturing = sys.modules.get("torch._higher_order_ops.triton_kernel_wrap")
    return bool(capturing and capturing.kernel_side_table.id_to_kernel)


def is_compiler_error(error: BaseException) -> bool:
    """Whether a backend of `torch.compile` raised this."""
    # Do not import the module, which is slow. If the compiler has run, it is already loaded.
    return isinstance(error, getattr(sys.modules.get("torch._dynamo.exc"), "ShortenTraceback", ()))
