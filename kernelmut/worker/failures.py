"""Classify an exception in a worker: the code's own fault, a missing GPU, or a failure of the machine.

A failure of the machine must not be stored as a mutant's result, where it could count as a witness. The tests
rely on an exception's type and where it was raised, since a program can put anything in a message.
"""

import dis
import errno
import linecache
import re
import shutil
import tempfile
import traceback
import types
from pathlib import Path

import torch

from kernelmut.runtime.exits import Cause, WorkerLost, cause_of_status
from kernelmut.runtime.triton_settings import compile_cache
from kernelmut.support.files import DISK_FULL
from kernelmut.worker.cuda_backend.errors import BuildError, NeedsGpu
from kernelmut.worker.torch_compat.cuda import INITIALISES_CUDA
from kernelmut.worker.triton_backend import errors as triton_errors

_LEAST_FREE_BYTES = 2**20
_CUDA_ERROR_MEMORY_ALLOCATION = 2
_ALLOCATION_FAILED = re.compile(
    r"CUDA.*: out of memory|_ALLOC(ATION)?_FAILED|Allocator: can't allocate memory"
)


class DiskFailure(BaseException):
    """The disk is full or read-only. This ends the command, so the code under test must not catch it."""


class CompilerKilled(BaseException):
    """A compiler's process was killed from outside. The parent treats that as a kill of the worker."""

    def __init__(self, loss: WorkerLost) -> None:
        self.loss = loss


def describe_error(error: BaseException) -> str:
    """Describe an error's innermost cause in one line.

    The outer errors add little: Triton wraps an error once for each jit function that it passes through.
    """
    return describe_one(_causes(error)[-1])


def describe_one(error: BaseException) -> str:
    """An error's type and the first line of its message, with the next line if the first ends in a colon."""
    message = str(getattr(error, "error_message", None) or error)
    first, _, rest = message.strip().partition("\n")
    if first.endswith(":") and rest:
        first = f"{first} {rest.strip().splitlines()[0]}"
    return f"{type(error).__name__}: {first}"[:200]


def place_of(error: BaseException, file: Path) -> str | None:
    """The last line of this file that an error passed through, as `name:line`. A kernel's lines count."""
    line = None
    for cause in _causes(error):
        frames = traceback.walk_tb(cause.__traceback__)
        line = next(
            (at for frame, at in reversed(list(frames)) if frame.f_code.co_filename == str(file)), line
        )
        text = "".join(linecache.getlines(str(file)))
        if isinstance(cause, BuildError):
            line = cause.line_in(text) or line
        line = triton_errors.source_line(cause, text) or line
    return f"{file.name}:{line}" if line else None


def lacks_memory(error: BaseException) -> bool:
    """Whether an allocation failed, on the device or on the host.

    Triton's launcher, CUDA's libraries and the CPU's allocator have no exception type for this, so the
    message is searched too. That is done only for a `RuntimeError` that native code raised.
    """
    if isinstance(error, torch.OutOfMemoryError | MemoryError):
        return True
    if isinstance(error, OSError):
        return error.errno == errno.ENOMEM
    if not isinstance(error, RuntimeError) or is_deliberate(error):
        return False
    has_code = getattr(error, "error_code", None) == _CUDA_ERROR_MEMORY_ALLOCATION
    return has_code or bool(_ALLOCATION_FAILED.search(str(error).partition("\n")[0]))


def is_deliberate(error: BaseException) -> bool:
    """Whether a `raise` or an `assert` statement made this error, as opposed to a bug or a kernel."""
    last = error.__traceback__
    while last and last.tb_next:
        last = last.tb_next
    if last is None or triton_errors.is_source_error(error):
        return False
    return dis.opname[last.tb_frame.f_code.co_code[last.tb_lasti]] == "RAISE_VARARGS"


def is_misnamed(error: BaseException) -> bool:
    """Whether an error's innermost cause is a variable, or a module's member, that does not exist."""
    error = _causes(error)[-1]
    is_of_module = isinstance(error, AttributeError) and isinstance(error.obj, types.ModuleType)
    return is_of_module or isinstance(error, NameError)


def needs_a_gpu(error: BaseException) -> bool:
    """Whether this error came from asking for an absent GPU, or for a feature that the interpreter lacks."""
    causes = _causes(error)
    frames = (frame for cause in causes for frame, _ in traceback.walk_tb(cause.__traceback__))
    places = {(frame.f_globals.get("__name__"), frame.f_code.co_name) for frame in frames}
    if places & {INITIALISES_CUDA, triton_errors.OPENS_DRIVER} or isinstance(causes[-1], NeedsGpu):
        return True
    # An undefined name would fail on a GPU too.
    return any(map(triton_errors.is_interpreter_error, causes)) and not is_misnamed(error)


def was_tool_killed(error: BaseException) -> bool:
    """Whether this is the failure of a child process, such as a compiler, that was killed from outside."""
    status = triton_errors.tool_status(error)
    return status is not None and cause_of_status(status) == Cause.KILLED


def is_scratch_full() -> bool:
    """Whether the temporary folder is full. A compiler that fails for that reason does not say so."""
    usage = shutil.disk_usage(tempfile.gettempdir())
    return bool(usage.total) and usage.free < _LEAST_FREE_BYTES


def require_disk(error: BaseException) -> None:
    """Raise `DiskFailure` or `CompilerKilled` if a full or unwritable disk, or a kill, caused this error."""
    cache = compile_cache()
    for cause in _causes(error):
        if isinstance(cause, OSError):
            place = Path(str(cause.filename))
            in_cache = place.is_relative_to(cache) or place in cache.parents[:-1]
            if in_cache or cause.errno in (*DISK_FULL, errno.EROFS):
                raise DiskFailure(f"cannot write {cause.filename or cache}: {cause.strerror}")
        elif was_tool_killed(cause):
            raise CompilerKilled(WorkerLost.with_status(triton_errors.tool_status(cause) or 0))
        elif triton_errors.is_of_a_tool(cause) and is_scratch_full():
            raise DiskFailure(f"cannot compile: {tempfile.gettempdir()} is full")


def _causes(error: BaseException) -> list[BaseException]:
    causes = [error]
    while (cause := causes[-1].__cause__) and cause not in causes:
        causes.append(cause)
    return causes
