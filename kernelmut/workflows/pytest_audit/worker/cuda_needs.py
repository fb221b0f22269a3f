"""Tell whether a suite hard-codes CUDA, and then let it run on Triton's interpreter.

A suite is first run as it is, since one that picks the CPU by itself may not expect to be told of a GPU. The
signs that this module reads choose only how the suite is run, and decide no verdict.
"""

import contextlib
import inspect
import re
import traceback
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


def _is_of_a_gpu(error: BaseException) -> bool:
    modules = (str(frame.f_globals.get("__name__")) for frame, _ in traceback.walk_tb(error.__traceback__))
    return any(module.startswith(_OF_A_GPU) for module in modules)
