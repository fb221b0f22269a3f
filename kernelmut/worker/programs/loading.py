"""Import a program's file as a module of its own."""

import functools
import sys
import types
from collections.abc import Callable
from pathlib import Path
from typing import Any

from kernelmut.runtime.probe_jobs import Program, Subject
from kernelmut.runtime.project_programs import SUFFIX, ProjectProgram
from kernelmut.worker.cuda_backend import extensions
from kernelmut.worker.programs.neighbours import forget_neighbours, import_from
from kernelmut.worker.programs.user_functions import load_project
from kernelmut.worker.triton_backend.kernels import unspecialise_module

# All programs share one module name. Triton's symbols include it, and equal code must give equal binaries.
_MODULE_NAME = "kernelmut_program"


def load_program(subject: Subject, program: Program, *, specialised: bool) -> types.ModuleType:
    """Import a program as `load` does, after forgetting the modules of any other problem's folder."""
    extensions.build_mutants_of(subject.original.key)
    if program.path.suffix == SUFFIX:
        forget_neighbours()
    else:
        import_from(subject.folder)
        if program != subject.original and b"cpp_extension" in program.path.read_bytes():
            _load_extensions(subject.original.path)
    return load(None, program.path, specialised=specialised)


def _load_extensions(original: Path) -> None:
    """Import the original of a mutant that has an extension, since the mutant shares its host build."""
    if not extensions.has_original():
        with extensions.recording_extensions():
            load(None, original, specialised=True)


def load(folder: Path | None, path: Path, *, specialised: bool) -> types.ModuleType:
    """Import a program's file, which may import the files in `folder`.

    Unless `specialised` is set, each kernel compiles once for all sizes. Triton would otherwise compile again
    for arguments that equal 1 or are multiples of 16.
    """
    if path.suffix == SUFFIX:
        return load_project(
            ProjectProgram.read(path), _leave_as_it_is if specialised else unspecialise_module
        )
    module = types.ModuleType(_MODULE_NAME)
    module.__file__ = str(path)
    if folder and str(folder) not in sys.path:
        sys.path.append(str(folder))
    sys.modules[_MODULE_NAME] = module
    code = compile(path.read_bytes(), module.__file__, "exec", dont_inherit=True)
    exec(code, module.__dict__)
    if not specialised:
        unspecialise_module(module)
    return module


def _leave_as_it_is(_: types.ModuleType) -> None:
    pass


def launcher_or_failure(module: Callable[[], object], name: str) -> Callable[..., Any]:
    """A program's launcher. If its import fails, a function that raises the same error when called."""
    try:
        launcher: Callable[..., Any] = getattr(module(), name)
    except Exception as error:
        return functools.partial(_raise, error)
    return launcher


def _raise(error: Exception, *_: object, **__: object) -> None:
    raise error
