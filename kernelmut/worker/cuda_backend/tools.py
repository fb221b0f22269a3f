"""Run compilers with the flags that PyTorch gives them, and tell the machine's failures from the source's."""

import contextlib
import functools
import os
import re
import signal
import subprocess
import sysconfig
import time
from collections.abc import Sequence
from pathlib import Path

import torch

from kernelmut.runtime.cuda_toolkit import HOST_COMPILER, Toolkit, find_toolkit, missing_tools
from kernelmut.support.files import DISK_FULL
from kernelmut.worker.cuda_backend.errors import CannotBuildHere
from kernelmut.worker.time_limits import postpone_limits
from kernelmut.worker.torch_compat.extensions import builder

NATIVE = Path(__file__).with_name("native")
_MOST_SECONDS = 1200
_KILLED = re.compile(r"(Killed|Terminated|Interrupt|Hangup)( signal terminated|$)|signal (1|2|9|15)\b", re.M)
_CUDA_LIBRARY = r"cu(?:blas|dnn|sparse|solver|fft|rand|file)\w*|nvrtc|nvToolsExt"
_LACKS_CUDA_HEADERS = re.compile(r"\b(CUDAConfig|cuda_cmake_macros)\.h: No such file")
_MISSING = re.compile(
    rf"\b((?:{_CUDA_LIBRARY}|Python)\.h): No such file"
    rf"|cannot find (-l(?:{_CUDA_LIBRARY}|cuda))\b"
)


def toolkit() -> Toolkit:
    """The CUDA toolkit. Raises if it is missing."""
    if (found := find_toolkit()) is None:
        raise CannotBuildHere(f"building CUDA needs {missing_tools()[0]}")
    return found


def half_flags() -> list[str]:
    """The macros by which PyTorch turns off the operators of CUDA's half types."""
    return [flag for flag in builder().COMMON_NVCC_FLAGS if flag.startswith("-D")]


def common_flags(*, with_cuda: bool) -> list[str]:
    """The macros and headers of every source of an extension."""
    python = sysconfig.get_path("include", scheme="posix_prefix")
    folders = [*builder().include_paths(), *(toolkit().includes if with_cuda else ()), python]
    return [
        "-DTORCH_API_INCLUDE_EXTENSION_H",
        *(word for folder in folders for word in ("-isystem", str(folder))),
    ]


def link_flags(*, with_cuda: bool) -> list[str]:
    """The libraries that every extension is linked to."""
    names = ["c10", "torch_cpu", "torch", "torch_python"]
    names += ["c10_cuda", "torch_cuda"] if with_cuda and torch.version.cuda else []
    flags = [f"-L{Path(torch.__file__).with_name('lib')}", *(f"-l{name}" for name in names)]
    if with_cuda:
        folders = toolkit().libraries
        flags += [flag for folder in folders for flag in (f"-L{folder}", f"-Wl,-rpath,{folder}")]
        flags.append(versioned_library("-lcudart"))
    return flags


def versioned_library(flag: str) -> str:
    """A flag such as `-lcublas`, with the library's file named. PyPI's have none without a version."""
    if not re.fullmatch(rf"-l(cudart|{_CUDA_LIBRARY})", flag):
        return flag
    found = (path for folder in toolkit().libraries for path in sorted(folder.glob(f"lib{flag[2:]}.so*")))
    return f"-l:{path.name}" if (path := next(found, None)) else flag


@functools.cache
def versions(*, with_cuda: bool) -> list[object]:
    """What a build depends on beside its sources and flags."""
    if with_cuda and (missing := missing_tools()):
        raise CannotBuildHere(f"building CUDA needs {missing[0]}")
    try:
        compiler = subprocess.check_output([HOST_COMPILER, "--version"], text=True)
    except FileNotFoundError:
        raise CannotBuildHere(f"building an extension needs {HOST_COMPILER}") from None
    nvcc = toolkit().nvcc.stat() if with_cuda else None
    return [
        compiler,
        torch.__version__,
        torch.version.git_version,
        nvcc and [nvcc.st_size, nvcc.st_mtime],
    ]


@functools.cache
def native_text(name: str) -> str:
    """The text of a file in `NATIVE`."""
    return (NATIVE / name).read_text()


def run_tool(command: Sequence[str | Path], folder: Path) -> str | None:
    """Run a compiler or the linker in a folder. Returns its output if the source is at fault."""
    words, started = list(map(str, command)), time.monotonic()
    environment = os.environ | {"LC_ALL": "C", "TMPDIR": str(folder)}
    with subprocess.Popen(
        words, cwd=folder, env=environment, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, errors="replace"
    ) as process:
        while process.returncode is None:
            with contextlib.suppress(subprocess.TimeoutExpired):
                output, _ = process.communicate(timeout=1)
            postpone_limits()
            if process.returncode is None and time.monotonic() - started > _MOST_SECONDS:
                process.kill()
                raise CannotBuildHere(f"{Path(words[0]).name} did not finish in {_MOST_SECONDS} s")
    if not process.returncode:
        return None
    if process.returncode < 0 or _KILLED.search(output):
        raise subprocess.CalledProcessError(min(process.returncode, 0) or -signal.SIGKILL, words[:1], output)
    if code := next((each for each in DISK_FULL if os.strerror(each) in output), None):
        raise OSError(code, os.strerror(code), str(folder))
    if "virtual memory exhausted" in output or "out of memory allocating" in output:
        raise MemoryError(f"{Path(words[0]).name} ran out of memory")
    if _LACKS_CUDA_HEADERS.search(output):
        raise CannotBuildHere("it needs a PyTorch that is built for CUDA")
    if missing := _MISSING.search(output):
        raise CannotBuildHere(f"it needs {missing[1] or missing[2]}, which is not installed here")
    return output
