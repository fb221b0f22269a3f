"""Make a test's result independent of the tests and the mutants that ran before it."""

import contextlib
import gc
import math
import random
import sys
from collections.abc import Callable, Iterator
from typing import Any

import torch
from triton.runtime.autotuner import Autotuner

from kernelmut.workflows.pytest_audit.worker.zeroing import Zeroing

_TRIALS = 2
"""A tuner must try two configs for a missing reset to show. Each more would cost every mutant a compile."""


class Isolation:
    def __init__(self, *, on_gpu: bool) -> None:
        self._on_gpu = on_gpu
        self._tuners: dict[int, Any] = {}
        self._take_timing_out_of_tuning()
        # The suite is imported later, so if it fills fresh tensors itself, it has the last word.
        self._zeroing = Zeroing()

    @property
    def has_tuned(self) -> bool:
        return bool(self._tuners)

    def reset(self, seed: int) -> None:
        seed_everything(seed)
        for tuner in self._tuners.values():
            tuner.cache.clear()
        self._tuners.clear()

    @contextlib.contextmanager
    def for_a_test(self) -> Iterator[None]:
        if self._on_gpu:
            torch.cuda.reset_peak_memory_stats()
        with self._zeroing.switched_on():
            yield

    def release(self) -> bool:
        """Gives the GPU's memory back, and tells if it could. Raises if a kernel has broken the context."""
        for name in ("last_type", "last_value", "last_traceback", "last_exc"):
            vars(sys).pop(name, None)
        if self._on_gpu:
            torch.cuda.synchronize()
            # A failure's traceback keeps the test's tensors in a cycle.
            if torch.cuda.memory_allocated() > 2**27:
                gc.collect()
            torch.cuda.empty_cache()
        return not self._on_gpu or torch.cuda.memory_allocated() < 2**30

    def _take_timing_out_of_tuning(self) -> None:
        """A tuner always chooses the first config that fits."""
        real_run, real_bench = Autotuner.run, Autotuner._slot

        def run(tuner: Any, *args: Any, **kwargs: Any) -> Any:
            self._tuners[id(tuner)] = tuner
            tuner.cache_results, tuner.kernelmut_trials = False, 0

            def call_once(call: Callable[[], object], **_: object) -> list[float]:
                call()
                tuner.kernelmut_trials += 1
                return [float(tuner.kernelmut_trials)] * 3

            tuner.do_bench = call_once
            return real_run(tuner, *args, **kwargs)

        def slot(tuner: Any, *args: Any, **kwargs: Any) -> Any:
            if getattr(tuner, "kernelmut_trials", 0) >= _TRIALS:
                return [math.inf] * 3
            return real_bench(tuner, *args, **kwargs)

        Autotuner.run, Autotuner._slot = run, slot


def seed_everything(seed: int) -> None:
    random.seed(seed)
    torch.manual_seed(seed)
    if "numpy" in sys.modules:
        sys.modules["numpy"].random.seed(seed)
