"""Tell the kinds of failure apart, by their types and the state of the machine."""

import contextlib
import errno
from collections.abc import Iterator

import torch

from kernelmut.worker.failures import describe_one, is_scratch_full, lacks_memory, was_tool_killed
from kernelmut.worker.torch_compat.cuda import is_compiler_error
from kernelmut.worker.triton_backend.errors import is_compile_error, is_interpreter_error
from kernelmut.workflows.pytest_audit.messages import AnswerKind, WorkerAnswer

_DISK_ERRORS = (errno.ENOSPC, errno.EDQUOT, errno.EROFS, errno.EACCES, errno.EFBIG)
_LEAST_FREE_BYTES = 2**28


def failure(error: BaseException) -> WorkerAnswer:
    """Classify an exception as `no-memory`, `no-disk`, `unviable` (a compile error) or `failed`."""
    chain = list(_chain(error))
    outcome: AnswerKind = "failed"
    if any(map(_may_lack_memory, chain)):
        outcome = "no-memory"
    elif any(isinstance(each, OSError) and each.errno in _DISK_ERRORS for each in chain) or is_scratch_full():
        outcome = "no-disk"
    elif any(map(_is_of_a_compiler, chain)):
        outcome = "unviable"
    cause = chain[-1] if outcome == "unviable" else error
    return {"outcome": outcome, "detail": describe_one(cause).removesuffix(": ")}


def _is_of_a_compiler(error: BaseException) -> bool:
    # The interpreter raises at run time for code that the compiler would have refused.
    return is_compile_error(error) or is_interpreter_error(error) or is_compiler_error(error)


def _may_lack_memory(error: BaseException) -> bool:
    """Whether an error may be due to a lack of memory.

    On a full GPU any `RuntimeError` counts, since other workers' tests may have caused it.
    """
    is_on_a_full_device = isinstance(error, RuntimeError) and _is_device_full()
    return lacks_memory(error) or was_tool_killed(error) or is_on_a_full_device


def _is_device_full() -> bool:
    # A kernel may have broken the context.
    with contextlib.suppress(RuntimeError):
        return torch.cuda.is_initialized() and torch.cuda.mem_get_info()[0] < _LEAST_FREE_BYTES
    return False


def _chain(error: BaseException | None) -> Iterator[BaseException]:
    seen = set()
    while error and id(error) not in seen:
        seen.add(id(error))
        yield error
        error = error.__cause__ or (None if error.__suppress_context__ else error.__context__)
