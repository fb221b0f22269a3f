"""Import a program's file as a module of its own."""

import dis
import functools
import re
import sys
import traceback
import types
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from triton.compiler.errors import CompilationError
from triton.runtime.errors import InterpreterError
from triton.runtime.jit import JITFunction

from kernelmut.runtime.messages import Program, Subject
from kernelmut.runtime.project_programs import SUFFIX, ProjectProgram
from kernelmut.worker.programs.neighbours import forget_neighbours, import_from
from kernelmut.worker.programs.user_functions import load_project

# One name for all: Triton's symbols include it, and equal code must compile to equal binaries.
_MODULE_NAME = "kernelmut_program"
_ALLOCATION_FAILED = re.compile(
    r"CUDA.*: out of memory|_ALLOC(ATION)?_FAILED|Allocator: can't allocate memory"
)
_OPEN_THE_GPU = {("torch.cuda", "_lazy_init"), ("triton.runtime.driver", "_create_driver")}


def load_program(subject: Subject, program: Program, *, specialised: bool) -> types.ModuleType:
    """As `load`, for a worker that may have served another problem."""
    if program.path.suffix == SUFFIX:
        forget_neighbours()
    else:
        import_from(subject.folder)
    return load(None, program.path, specialised=specialised)


def load(folder: Path | None, path: Path, *, specialised: bool) -> types.ModuleType:
    """Unless `specialised`, kernels compile once for all sizes, and not anew for 1 and multiples of 16.

    It can import the files in `folder`.
    """
    if path.suffix == SUFFIX:
        return load_project(ProjectProgram.read(path), _leave_as_it_is if specialised else _unspecialise)
    module = types.ModuleType(_MODULE_NAME)
    module.__file__ = str(path)
    if folder and str(folder) not in sys.path:
        sys.path.append(str(folder))
    sys.modules[_MODULE_NAME] = module
    code = compile(path.read_bytes(), module.__file__, "exec", dont_inherit=True)
    exec(code, module.__dict__)
    if not specialised:
        _unspecialise(module)
    return module


def _unspecialise(module: types.ModuleType) -> None:
    for value in vars(module).values():
        kernel = _unwrapped(value)
        if kernel and kernel.__module__ == module.__name__ and not _makes_descriptors(kernel, set()):
            for parameter in kernel.params:
                parameter.do_not_specialize |= not parameter.is_constexpr


def _makes_descriptors(kernel: JITFunction, seen: set[int]) -> bool:
    """A tensor descriptor compiles only if its last stride is specialised to the constant 1."""
    seen.add(id(kernel))
    names, scope = kernel.fn.__code__.co_names, kernel.fn.__globals__
    modules = [vars(scope[name]) for name in names if isinstance(scope.get(name), types.ModuleType)]
    helpers = (_unwrapped(each.get(name)) for each in (scope, *modules) for name in names)
    return any(name.endswith("make_tensor_descriptor") for name in names) or any(
        _makes_descriptors(helper, seen) for helper in helpers if helper and id(helper) not in seen
    )


def _leave_as_it_is(_: types.ModuleType) -> None:
    pass


def launcher_or_failure(module: Callable[[], object], name: str) -> Callable[..., Any]:
    """A mutant that fails on import does so when it is run."""
    try:
        launcher: Callable[..., Any] = getattr(module(), name)
    except Exception as error:
        return functools.partial(_raise, error)
    return launcher


def _raise(error: Exception, *_: object, **__: object) -> None:
    raise error


def _unwrapped(value: object) -> JITFunction | None:
    """The kernel beneath any `autotune` and `heuristics`."""
    while type(value).__module__.startswith("triton.runtime") and not isinstance(value, JITFunction):
        value = getattr(value, "fn", None)
    return value if isinstance(value, JITFunction) else None


def lacks_memory(error: BaseException) -> bool:
    """Whether an allocation failed, on the device or on the host.

    Triton's launcher, CUDA's libraries and the CPU's allocator have no exception type for it, so their status
    is read: but only from a `RuntimeError` that native code raised, which a program cannot word as it likes.
    """
    if isinstance(error, torch.OutOfMemoryError | MemoryError):
        return True
    is_native = isinstance(error, RuntimeError) and not is_deliberate(error)
    return is_native and bool(_ALLOCATION_FAILED.search(str(error).partition("\n")[0]))


def is_deliberate(error: BaseException) -> bool:
    """Whether a `raise` or an `assert` made it, and no faulty statement, native code or kernel."""
    last = error.__traceback__
    while last and last.tb_next:
        last = last.tb_next
    if last is None or isinstance(error, CompilationError):
        return False
    return dis.opname[last.tb_frame.f_code.co_code[last.tb_lasti]] == "RAISE_VARARGS"


def is_misnamed(error: BaseException) -> bool:
    """Whether its innermost cause is a variable, or a member of a module, that does not exist."""
    while error.__cause__:
        error = error.__cause__
    is_of_module = isinstance(error, AttributeError) and isinstance(error.obj, types.ModuleType)
    return is_of_module or isinstance(error, NameError)


def needs_a_gpu(error: BaseException) -> bool:
    """Whether code that failed with no GPU asked for one, or for something that the interpreter lacks."""
    causes = [error]
    while cause := causes[-1].__cause__:
        causes.append(cause)
    frames = (frame for cause in causes for frame, _ in traceback.walk_tb(cause.__traceback__))
    if any((frame.f_globals.get("__name__"), frame.f_code.co_name) in _OPEN_THE_GPU for frame in frames):
        return True
    # A name that does not exist fails to compile too.
    return any(isinstance(cause, InterpreterError) for cause in causes) and not is_misnamed(error)


def describe_error(error: BaseException) -> str:
    """One line: the innermost cause, since Triton wraps it once for each jit function on the way."""
    while error.__cause__:
        error = error.__cause__
    message = getattr(error, "error_message", None) or str(error)
    first_line = message.strip().partition("\n")[0]
    return f"{type(error).__name__}: {first_line}"[:200]
