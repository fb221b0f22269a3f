"""Watch a candidate's call: its launches, autotuners and narrow types, and how long it takes."""

import contextlib
import signal
import time
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import torch
from torch.utils._pytree import tree_leaves

from kernelmut.worker.oracle.arithmetic import operator_name
from kernelmut.worker.oracle.exact import EagerDispatchMode
from kernelmut.worker.tf32 import set_tf32
from kernelmut.workflows.check.worker import precision
from kernelmut.workflows.check.worker.precision import BFLOAT16, FLOAT8, Narrowing, kinds_of

if TYPE_CHECKING:
    from kernelmut.workflows.check.worker.output_poisoning import OutputPoisoner

_OF_PYTORCH = ("aten", "prim", "prims", "profiler", "quantized", "mkldnn")


class CallTimedOut(BaseException):
    """Not an `Exception`, so that a launcher's own handlers let it through."""

    def __init__(self, *, stuck: bool) -> None:
        self.stuck = stuck
        """The interpreter was not getting from one program to the next."""


class LaunchLog:
    """What one step has shown so far. Only one is ever active."""

    active: "LaunchLog | None" = None

    def __init__(self, *, specialised: bool = True, ieee: bool = False, configs_ahead: int = 0) -> None:
        self.specialised, self.ieee, self.configs_ahead = specialised, ieee, configs_ahead
        self.poisoner: OutputPoisoner | None = None
        self.is_in_own_code = False
        """The candidate is running, and none of PyTorch's operators is."""
        self.operators: set[str] = set()
        """The names of PyTorch's operators that it called."""
        self.signatures: list[str] = []
        """With no GPU: each kernel that it launched, with the arguments that are no tensors."""
        self.compile_error: str | None = None
        self.lacks_cpu_operator = False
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
            raise CallTimedOut(stuck=time.monotonic() - self.last_program > seconds / 2)

        signal.signal(signal.SIGALRM, signal.SIG_DFL if on_gpu else interrupt)
        LaunchLog.active, self.last_program = self, time.monotonic()
        signal.setitimer(signal.ITIMER_REAL, seconds)
        try:
            yield
        finally:
            signal.setitimer(signal.ITIMER_REAL, 0)
            LaunchLog.active = None

    @contextlib.contextmanager
    def in_own_code(self, is_own: bool) -> Iterator[None]:
        before, self.is_in_own_code = self.is_in_own_code, is_own
        try:
            yield
        finally:
            self.is_in_own_code = before

    def saw(self, narrowing: Narrowing) -> None:
        self.narrowing = self.narrowing.joined(narrowing)

    @property
    def defeats_interpreter(self) -> bool:
        """Its bfloat16 casts truncate, and its products of those are garbage."""
        return bool({BFLOAT16, FLOAT8} & self.narrowing.computed)


class WatchingOperators(EagerDispatchMode):
    """PyTorch's own products are not on trial, so they run with TF32 off, whatever the candidate allows."""

    def __init__(self, launch_log: LaunchLog, device: torch.device) -> None:
        super().__init__()
        self._launch_log = launch_log
        self._backend = torch.DispatchKey.CUDA if device.type == "cuda" else torch.DispatchKey.CPU

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func.namespace != "aten" or precision.is_product(func):
            if libraries := precision.libraries_allowed_tf32():
                self._launch_log.allowed_tf32 |= libraries
                set_tf32(False, False)
            is_library = func.namespace == "aten" and "attention" not in func.name()
            if is_library and getattr(args[0], "dtype", None) == torch.float32:
                self._launch_log.libraries.add("cuBLAS" if "mm" in func.name() else "cuDNN")
        kwargs = kwargs or {}
        if self._is_custom(func):
            # A mode is off inside the operator that it handles, and this one is the candidate's own code.
            with self:
                return func.redispatch(torch.DispatchKeySet(self._backend), *args, **kwargs)
        self._launch_log.operators.add(operator_name(func))
        try:
            with self._launch_log.in_own_code(False):
                result = func(*args, **kwargs)
        except NotImplementedError:
            self._launch_log.lacks_cpu_operator = True
            raise
        tensors = [result] if isinstance(result, torch.Tensor) else tree_leaves(result)
        if kinds := kinds_of(each.dtype for each in tensors if isinstance(each, torch.Tensor)):
            # A view of 8-bit codes computes nothing in them.
            self._launch_log.saw(Narrowing(kinds - {FLOAT8} if func.is_view else kinds))
        return result

    def _is_custom(self, func: Any) -> bool:
        return func.namespace not in _OF_PYTORCH and torch._C._dispatch_has_computed_kernel_for_dispatch_key(
            func.name(), self._backend.name
        )


@contextlib.contextmanager
def unseen() -> Iterator[None]:
    """Hide PyTorch's operators from the modes that watch and guard a candidate."""
    with torch._C._DisableTorchDispatch(), torch._C.DisableTorchFunction():
        yield


@contextlib.contextmanager
def unwatched() -> Iterator[None]:
    """Hide our own launches from the active watch."""
    launch_log, LaunchLog.active = LaunchLog.active, None
    try:
        yield
    finally:
        LaunchLog.active = launch_log
