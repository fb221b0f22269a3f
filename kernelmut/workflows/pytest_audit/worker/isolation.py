"""Make a test's result independent of the tests and the mutants that ran before it."""

import contextlib
import gc
import multiprocessing.synchronize
import random
import sys
from collections.abc import Iterable, Iterator
from typing import Any

import torch

from kernelmut.worker.torch_compat.zeroing import Zeroing
from kernelmut.worker.triton_backend.tuning import UntimedTuning


class Isolation:
    """Resets seeds and autotuners before each test, and fills uninitialised tensors with zeros."""

    def __init__(self, *, on_gpu: bool) -> None:
        self._on_gpu = on_gpu
        self.tuning = UntimedTuning()
        # This patch precedes the suite's import, so a suite's own fill of new tensors overrides ours.
        self._zeroing = Zeroing()
        self._locks: list[Any] = []

    def notice(self, objects: Iterable[Any]) -> None:
        kinds = multiprocessing.synchronize.Lock, multiprocessing.synchronize.RLock
        self._locks += [each for each in objects if type(each) in kinds]

    def unshare_locks(self) -> None:
        """Give a forked worker its own copy of each noticed lock.

        Workers would otherwise wait for each other, and for ever if one crashed while it held a lock.
        """
        for lock in self._locks:
            lock.__init__(ctx=multiprocessing.get_context("fork"))

    def reset(self, seed: int) -> None:
        seed_everything(seed)
        self.tuning.forget()

    @contextlib.contextmanager
    def for_a_test(self) -> Iterator[None]:
        if self._on_gpu:
            torch.cuda.reset_peak_memory_stats()
        with self._zeroing.switched_on():
            yield

    def release(self) -> bool:
        """Free cached GPU memory, and return whether under 1 GiB is still allocated.

        Raises if a kernel has broken the CUDA context.
        """
        for name in ("last_type", "last_value", "last_traceback", "last_exc"):
            vars(sys).pop(name, None)
        if self._on_gpu:
            torch.cuda.synchronize()
            # A failure's traceback keeps the test's tensors in a cycle.
            if torch.cuda.memory_allocated() > 2**27:
                gc.collect()
            torch.cuda.empty_cache()
        return not self._on_gpu or torch.cuda.memory_allocated() < 2**30


def seed_everything(seed: int) -> None:
    """Seed Python, PyTorch, and NumPy if it is imported."""
    random.seed(seed)
    torch.manual_seed(seed)
    if "numpy" in sys.modules:
        sys.modules["numpy"].random.seed(seed)
