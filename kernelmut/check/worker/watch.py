"""Watch a candidate's call: its launches, autotuners and narrow types, and how long it takes."""

import contextlib
import signal
import time
from collections.abc import Iterator
from typing import Any

import torch
from torch.utils._pytree import tree_leaves

from kernelmut.check.worker import precision
from kernelmut.check.worker.precision import BFLOAT16, FLOAT8, Narrowing, kinds_of
from kernelmut.check.worker.spoiling import Spoiler
from kernelmut.oracle.exact import EagerDispatchMode


class OutOfTime(BaseException):
    """Not an `Exception`, so that a launcher's own handlers let it through."""

    def __init__(self, *, stuck: bool) -> None:
        self.stuck = stuck
        """The interpreter was not getting from one program to the next."""


class Watch:
    """What one step has shown so far. Only one is ever active."""

    active: "Watch | None" = None

    def __init__(self, *, specialised: bool = True, spoiling: bool = False, configs_ahead: int = 0) -> None:
        self.specialised, self.configs_ahead = specialised, configs_ahead
        self.spoiler = Spoiler() if spoiling else None
        self.hold_ups = 0
        """How many more launches on a side stream are made to wait."""
        self.launches = self.configs = 0
        self.pinned: dict[str, str] = {}
        """By kernel, for those that have several configs."""
        self.tuners: dict[int, list[Any]] = {}
        """The configs of each, by its id."""
        self.narrowing = Narrowing()
        self.ignored_tf32 = self.has_backward = self.wants_binary = False
        self.interpreter_error: str | None = None
        """The candidate may have caught it, and gone on without the kernel."""
        self.libraries: set[str] = set()
        """Those of cuDNN and cuBLAS that it called in fp32."""
        self.allowed_tf32: set[str] = set()
        self.last_program = 0.0

    @contextlib.contextmanager
    def watching(self, seconds: float, *, on_gpu: bool) -> Iterator[None]:
        """On a GPU the alarm ends the process, since no handler could interrupt a wait for the device."""

        def interrupt(*_: object) -> None:
            raise OutOfTime(stuck=time.monotonic() - self.last_program > seconds / 2)

        signal.signal(signal.SIGALRM, signal.SIG_DFL if on_gpu else interrupt)
        Watch.active, self.last_program = self, time.monotonic()
        signal.setitimer(signal.ITIMER_REAL, seconds)
        try:
            yield
        finally:
            signal.setitimer(signal.ITIMER_REAL, 0)
            Watch.active = None

    def saw(self, narrowing: Narrowing) -> None:
        self.narrowing = self.narrowing.joined(narrowing)

    @property
    def defeats_interpreter(self) -> bool:
        """Its bfloat16 casts truncate, and its products of those are garbage."""
        return bool({BFLOAT16, FLOAT8} & self.narrowing.computed)


class WatchingOperators(EagerDispatchMode):
    """PyTorch's own products are not on trial, so they run with TF32 off, whatever the candidate allows."""

    def __init__(self, watch: Watch) -> None:
        super().__init__()
        self._watch = watch

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func.namespace != "aten" or precision.is_product(func):
            if libraries := precision.libraries_allowed_tf32():
                self._watch.allowed_tf32 |= libraries
                precision.forbid_tf32()
            is_library = func.namespace == "aten" and "attention" not in func.name()
            if is_library and getattr(args[0], "dtype", None) == torch.float32:
                self._watch.libraries.add("cuBLAS" if "mm" in func.name() else "cuDNN")
        result = func(*args, **kwargs or {})
        tensors = [result] if isinstance(result, torch.Tensor) else tree_leaves(result)
        if kinds := kinds_of(each.dtype for each in tensors if isinstance(each, torch.Tensor)):
            self._watch.saw(Narrowing(kinds))
        return result
