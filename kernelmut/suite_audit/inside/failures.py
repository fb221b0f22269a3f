"""Tell the kinds of failure apart."""

import errno
from collections.abc import Iterator

from triton.compiler.errors import CompilationError
from triton.runtime.errors import InterpreterError, OutOfResources, PTXASError

from kernelmut.suite_audit.inside import Message

_OUT_OF_MEMORY = ("out of memory", "ALLOC_FAILED", "can't allocate memory", "CUBLAS_STATUS_NOT_INITIALIZED")
_DISK_ERRORS = (errno.ENOSPC, errno.EDQUOT, errno.EROFS, errno.EACCES, errno.EFBIG)


def failure(error: BaseException) -> Message:
    chain = list(_chain(error))
    outcome = "failed"
    if any(
        isinstance(each, MemoryError) or any(map(str(each).__contains__, _OUT_OF_MEMORY)) for each in chain
    ):
        outcome = "no-memory"
    elif any(isinstance(each, OSError) and each.errno in _DISK_ERRORS for each in chain):
        outcome = "no-disk"
    elif any(
        isinstance(each, CompilationError | InterpreterError | OutOfResources | PTXASError) for each in chain
    ):
        # The interpreter meets at run time what the compiler would have refused.
        outcome = "unviable"
    cause = chain[-1] if outcome == "unviable" else error
    message = getattr(cause, "error_message", None) or str(cause)
    first_line = str(message).strip().partition("\n")[0]
    return {"outcome": outcome, "detail": f"{type(cause).__name__}: {first_line}".removesuffix(": ")[:200]}


def _chain(error: BaseException | None) -> Iterator[BaseException]:
    seen = set()
    while error and id(error) not in seen:
        seen.add(id(error))
        yield error
        error = error.__cause__ or (None if error.__suppress_context__ else error.__context__)
