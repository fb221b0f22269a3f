"""What Triton's exceptions mean."""

import subprocess

from triton.compiler.errors import CompilationError, CompileTimeAssertionFailure
from triton.runtime.errors import InterpreterError, OutOfResources, PTXASError

UNFIT_CONFIG = (OutOfResources, CompileTimeAssertionFailure, PTXASError)
"""The errors that make an autotuner skip a config."""
OPENS_DRIVER = ("triton.runtime.driver", "_create_driver")
"""The module and the function in which code that asks for an absent GPU fails."""
DRIVER_MODULES = ("triton.backends", "triton.runtime.driver")


def is_source_error(error: BaseException) -> bool:
    """Whether the compiler's front end refused a kernel's source."""
    return isinstance(error, CompilationError)


def source_line(error: BaseException, text: str) -> int | None:
    """The line number in `text` that the compiler rejected. None if `text` lacks the kernel's source."""
    source, line = getattr(error, "src", None), getattr(getattr(error, "node", None), "lineno", None)
    if not (isinstance(error, CompilationError) and source and line) or source not in text:
        return None
    return text.count("\n", 0, text.index(source)) + int(line)


def is_static_assertion(error: BaseException) -> bool:
    """Whether a `tl.static_assert` failed."""
    return isinstance(error, CompileTimeAssertionFailure)


def is_compile_error(error: BaseException) -> bool:
    """Whether a kernel does not compile, or does not fit the device."""
    return isinstance(error, CompilationError | PTXASError | OutOfResources)


def is_interpreter_error(error: BaseException) -> bool:
    """Whether a kernel raised on the interpreter, which lacks parts of Triton."""
    return isinstance(error, InterpreterError)


def is_of_a_tool(error: BaseException) -> bool:
    """Whether a program that Triton runs has failed, such as ptxas or the C compiler."""
    return isinstance(error, PTXASError | subprocess.CalledProcessError)


def tool_status(error: BaseException) -> int | None:
    """The exit status of the tool, such as ptxas, whose failure raised this error. None if unknown."""
    process = error.__context__ if isinstance(error, PTXASError) else error
    return process.returncode if isinstance(process, subprocess.CalledProcessError) else None
