"""Tell whether a suite hard-codes CUDA, and then let it run on Triton's interpreter.

A suite is first run as it is, since one that picks the CPU by itself may not expect to be told of a GPU. The
signs that this module reads choose only how the suite is run, and decide no verdict.
"""

import contextlib
import inspect
import linecache
import re
import traceback
import types
from collections.abc import Collection, Iterator
from pathlib import Path

import pytest
import torch

from kernelmut.worker.torch_compat.cuda_emulation import emulate_cuda
from kernelmut.workflows.pytest_audit.worker.mutant_import import real_path

_NAMES_A_GPU = re.compile(r"cuda|gpu|nvidia", re.IGNORECASE)
_SKIPS_WITHOUT_CUDA = re.compile(r"not\s+(torch\.)?cuda\.is_available\(|skipUnless\(\s*torch\.cuda")
_OF_A_GPU = ("torch.cuda", "torch.accelerator", "triton.runtime.driver", "triton.backends")
_TOOLS = ("torch", "triton", "kernelmut")


@contextlib.contextmanager
def emulating(audited: Collection[str]) -> Iterator[None]:
    """Emulate CUDA for the project and the audited files. Installed libraries learn that there is no GPU."""
    with emulate_cuda(torch.device("cpu"), _ProjectFiles(audited)):
        yield


class _ProjectFiles:
    def __init__(self, audited: Collection[str]) -> None:
        self._audited = audited

    def __contains__(self, file: object) -> bool:
        path = real_path(str(file))
        is_ours = Path(path).is_relative_to(Path(real_path(__file__)).parents[3])
        return path in self._audited or not (is_ours or "-packages/" in path)


def may_want_cuda(error: BaseException, test_file: Path | None) -> bool:
    """Whether a test or its import may have failed, or been skipped, only because there is no GPU."""
    error = error.__cause__ or error
    if _is_of_a_gpu(error) or _NAMES_A_GPU.search(str(error)):
        return True
    with contextlib.suppress(OSError, TypeError, ValueError):
        if isinstance(error, pytest.skip.Exception):
            return bool(test_file and _SKIPS_WITHOUT_CUDA.search(test_file.read_text(encoding="utf-8")))
        *_, (frame, _) = traceback.walk_tb(error.__traceback__)
        is_the_users = str(frame.f_globals.get("__name__")).partition(".")[0] not in _TOOLS
        return is_the_users and "cuda" in inspect.getsource(frame)
    return False


def may_need_a_gpu(error: BaseException, *, has_launched: bool) -> bool:
    """Whether a test that fails with CUDA emulated might pass on a GPU.

    An error of PyTorch or Triton may come from what the emulation lacks. Once a kernel has run, so may a
    wrong value, since the interpreter rounds otherwise. Any other failure is the test's own.
    """
    if has_launched and isinstance(error, AssertionError | RuntimeError | pytest.fail.Exception):
        return True
    *_, last = (frame for frame, _ in traceback.walk_tb(error.__traceback__))
    module = str(last.f_globals.get("__name__"))
    is_of_a_tool = module.partition(".")[0] in _TOOLS and not module.startswith("torch.testing")
    # PyTorch's compiled code raises with no frame of its own, as does a stand-in that lacks an attribute.
    may_be_a_tools = isinstance(error, RuntimeError | AttributeError | ImportError)
    return is_of_a_tool or may_be_a_tools or _is_of_a_gpu(error) or _asks_about_cuda(last)


def _asks_about_cuda(frame: types.FrameType) -> bool:
    """Whether the line at which a frame stands names a GPU, as an assertion about the device does."""
    return bool(_NAMES_A_GPU.search(linecache.getline(frame.f_code.co_filename, frame.f_lineno)))


def _is_of_a_gpu(error: BaseException) -> bool:
    modules = (str(frame.f_globals.get("__name__")) for frame, _ in traceback.walk_tb(error.__traceback__))
    return any(module.startswith(_OF_A_GPU) for module in modules)
