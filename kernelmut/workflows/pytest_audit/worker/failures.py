"""Tell the kinds of failure apart, by their types and the state of the machine."""

import contextlib
import errno
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Iterator

import torch
from triton.compiler.errors import CompilationError
from triton.runtime.errors import InterpreterError, OutOfResources, PTXASError

from kernelmut.workflows.pytest_audit.worker import Message, was_killed_from_outside

_DISK_ERRORS = (errno.ENOSPC, errno.EDQUOT, errno.EROFS, errno.EACCES, errno.EFBIG)
_CUDA_ERROR_MEMORY_ALLOCATION = 2
_LEAST_FREE_BYTES = 2**28


def failure(error: BaseException) -> Message:
    """The outcome is `no-memory` or `no-disk` for the machine's failure, or else `unviable` or `failed`."""
    chain = list(_chain(error))
    outcome = "failed"
    if any(map(_lacks_memory, chain)):
        outcome = "no-memory"
    elif (
        any(isinstance(each, OSError) and each.errno in _DISK_ERRORS for each in chain) or _is_scratch_full()
    ):
        outcome = "no-disk"
    elif any(map(_is_of_a_compiler, chain)):
        # The interpreter meets at run time what the compiler would have refused.
        outcome = "unviable"
    cause = chain[-1] if outcome == "unviable" else error
    message = getattr(cause, "error_message", None) or str(cause)
    first_line = str(message).strip().partition("\n")[0]
    return {"outcome": outcome, "detail": f"{type(cause).__name__}: {first_line}".removesuffix(": ")[:200]}


def _is_of_a_compiler(error: BaseException) -> bool:
    # The base of the errors of `torch.compile`'s backends. Its module is slow to import.
    of_backends = getattr(sys.modules.get("torch._dynamo.exc"), "ShortenTraceback", ())
    return isinstance(error, (CompilationError, InterpreterError, OutOfResources, PTXASError, of_backends))


def _lacks_memory(error: BaseException) -> bool:
    if isinstance(error, OSError):
        return error.errno == errno.ENOMEM
    if isinstance(error, subprocess.CalledProcessError):
        return was_killed_from_outside(error.returncode)
    if isinstance(error, MemoryError | torch.cuda.OutOfMemoryError):
        return True
    # `torch.AcceleratorError` has a code. cuBLAS and Triton's driver raise a plain RuntimeError.
    return isinstance(error, RuntimeError) and (
        getattr(error, "error_code", None) == _CUDA_ERROR_MEMORY_ALLOCATION or _is_device_full()
    )


def _is_device_full() -> bool:
    # A kernel may have broken the context.
    with contextlib.suppress(RuntimeError):
        return torch.cuda.is_initialized() and torch.cuda.mem_get_info()[0] < _LEAST_FREE_BYTES
    return False


def _is_scratch_full() -> bool:
    """A compiler in another process does not say that it was the disk."""
    usage = shutil.disk_usage(tempfile.gettempdir())
    return bool(usage.total) and usage.free < 2**20


def _chain(error: BaseException | None) -> Iterator[BaseException]:
    seen = set()
    while error and id(error) not in seen:
        seen.add(id(error))
        yield error
        error = error.__cause__ or (None if error.__suppress_context__ else error.__context__)
