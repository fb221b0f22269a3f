"""Log a candidate's kernel launches, autotuners and lower-precision dtypes, and enforce its time limit."""

import contextlib
import signal
import time
import traceback
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any, ClassVar

import torch

from kernelmut.worker.cuda_backend.calls import CudaLaunch, ExtensionCall
from kernelmut.worker.failures import describe_error
from kernelmut.worker.memory.outside_reads import OutsideReads
from kernelmut.worker.oracle.arithmetic import operator_name
from kernelmut.worker.tensor_descriptors import describes_unaligned_rows
from kernelmut.worker.time_limits import off_the_clock
from kernelmut.worker.torch_compat.cuda import stall_stream
from kernelmut.worker.torch_compat.dispatch import EagerDispatchMode, has_kernel, without_any_mode
from kernelmut.worker.torch_compat.tf32 import set_tf32
from kernelmut.worker.torch_compat.trees import tree_leaves
from kernelmut.worker.triton_backend.compilation import after_front_end, ir_of, is_binary, threads_of
from kernelmut.worker.triton_backend.errors import is_source_error, is_static_assertion
from kernelmut.worker.triton_backend.launches import KernelCall, LaunchObserver, observing
from kernelmut.workflows.check.worker import precision
from kernelmut.workflows.check.worker.precision import BFLOAT16, FLOAT8, TF32, Narrowing, kinds_of
from kernelmut.workflows.check.worker.tile_limits import TileLimits

if TYPE_CHECKING:
    from kernelmut.workflows.check.worker.output_poisoning import OutputPoisoner

_HOLD_UP_CYCLES = 2 * 10**8
_LAST_DEFAULT_STREAM = 2
"""The handles up to this one name the default stream, in its forms."""
_OF_PYTORCH = ("aten", "prim", "prims", "profiler", "quantized", "mkldnn")


class CallTimedOut(BaseException):
    """A candidate's call exceeded its time limit. The candidate's `except Exception` does not catch this."""

    def __init__(self, *, stuck: bool) -> None:
        self.stuck = stuck
        """Whether the interpreter was stuck in one program, as opposed to making slow progress."""


class LaunchLog(LaunchObserver):
    """What the candidate has done so far in one step."""

    compiles_only: ClassVar[bool] = False
    """Whether this worker only compiles kernels for a GPU that it lacks, and does not run them."""

    def __init__(
        self,
        *,
        specialised: bool = True,
        ieee: bool = False,
        configs_ahead: int = 0,
        tiles: TileLimits | None = None,
    ) -> None:
        self.specialised, self.configs_ahead, self.tiles = specialised, configs_ahead, tiles or TileLimits()
        self.spills = False
        """Whether these sizes gave a kernel a tile that overflows the registers."""
        self.ieee = ieee and not self.compiles_only
        self.poisoner: OutputPoisoner | None = None
        self.outside_reads: OutsideReads | None = None
        self.is_in_own_code = False
        """Whether the candidate's code is running, outside any PyTorch operator."""
        self.operators: set[str] = set()
        """The names of the PyTorch operators that the candidate called."""
        self.signatures: list[str] = []
        """The name and scalar arguments of each kernel that was launched. Recorded only without a GPU."""
        self.compile_error: Exception | None = None
        self.lacks_cpu_operator = False
        self.hold_ups = 0
        """How many more side-stream launches to delay, to expose a candidate that never joins the stream."""
        self.launches = self.configs = 0
        self.pinned: dict[str, str] = {}
        """The pinned config of each kernel that has several, by the kernel's name."""
        self._has_tuners = False
        self.has_unaligned_rows = False
        """Whether a kernel made a TMA descriptor of rows that it cannot address."""
        self.narrowing = Narrowing()
        self.ignored_tf32 = self.has_backward = self.wants_binary = False
        self.interpreter_error: str | None = None
        """The error of a kernel that raised on the interpreter, kept even if the candidate caught it."""
        self.libraries: set[str] = set()
        """Which of cuDNN and cuBLAS the candidate called in fp32."""
        self.allowed_tf32: set[str] = set()
        self.allocator: str | None = None
        """How an extension that was called takes GPU memory without making a tensor."""
        self.last_program = 0.0

    @contextlib.contextmanager
    def watching(self, seconds: float, *, on_gpu: bool) -> Iterator[None]:
        """Log a call, under a time limit.

        On a GPU the alarm ends the process, since a device wait cannot be interrupted.
        """

        def interrupt(*_: object) -> None:
            raise CallTimedOut(stuck=time.monotonic() - self.last_program > seconds / 2)

        signal.signal(signal.SIGALRM, signal.SIG_DFL if on_gpu else interrupt)
        self.last_program = time.monotonic()
        with observing(self):
            signal.setitimer(signal.ITIMER_REAL, seconds)
            try:
                yield
            finally:
                signal.setitimer(signal.ITIMER_REAL, 0)

    @staticmethod
    def current() -> "LaunchLog | None":
        """The log of the call that is being watched."""
        return active if isinstance(active := LaunchObserver.active, LaunchLog) else None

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
        """Whether the call computed in bfloat16, which the interpreter gets wrong."""
        return BFLOAT16 in self.narrowing.computed

    def on_call(self, call: KernelCall) -> Any:
        self.has_unaligned_rows |= describes_unaligned_rows(call)
        if self.outside_reads and not call.is_warm_up:
            return self.outside_reads.launch(call, self._launch)
        return self._launch(call)

    def _launch(self, call: KernelCall) -> Any:
        if call.is_interpreted:
            return self._interpret(call)
        if self.compiles_only:
            return self._compile(call)
        return call.run(specialised=self.specialised, ieee=self.ieee)

    def on_compile(self, key: object, compile_it: Callable[[], Any]) -> Any:
        is_limited = self.tiles.long_axis or self.tiles.sizes is not None
        limit = after_front_end(self.tiles.check) if is_limited else contextlib.nullcontext()
        with off_the_clock(), limit:
            binary = compile_it()
        if is_binary(binary):
            binary.spills = self.tiles.note(ir_of(binary), threads_of(binary))
        return binary

    def compiling_ahead(self) -> contextlib.AbstractContextManager[object]:
        return off_the_clock()

    def on_launch(self, binary: Any, tensors: list[torch.Tensor]) -> None:
        self._launched(tensors)
        if "narrowing" not in vars(binary):
            binary.narrowing = precision.narrowing_in(ir_of(binary))
        self.saw(binary.narrowing)
        self.spills |= vars(binary).get("spills", False)
        if self.hold_ups and torch.cuda.current_stream() != torch.cuda.default_stream():
            self.hold_ups -= 1
            stall_stream(_HOLD_UP_CYCLES)

    def on_extension_call(self, call: ExtensionCall) -> Any:
        self.allocator = call.allocator or self.allocator
        if self.outside_reads:
            return self.outside_reads.launch(call, ExtensionCall.run)
        return call.run()

    def on_cuda_launch(self, launch: CudaLaunch) -> None:
        narrowing = precision.narrowing_in_ptx(launch.ptx)
        if self.ieee and TF32 in narrowing.computed:
            raise RuntimeError(f"{launch.name} has {TF32} instructions, which have no IEEE form")
        self.launches += 1
        self.saw(narrowing)
        if (
            self.hold_ups
            and launch.stream > _LAST_DEFAULT_STREAM
            and not torch.cuda.is_current_stream_capturing()
        ):
            self.hold_ups -= 1
            with torch.cuda.stream(torch.cuda.ExternalStream(launch.stream)):
                stall_stream(_HOLD_UP_CYCLES)

    def on_tuner(self, kernel: str, configs: int, pinned: str) -> None:
        self.configs, self.pinned[kernel], self._has_tuners = max(self.configs, configs), pinned, True

    def on_program(self) -> None:
        self.last_program = time.monotonic()

    def on_arithmetic(
        self, dtype: object, *, is_cast: bool = False, is_sum: bool = False, asks_for_tf32: bool = False
    ) -> None:
        kinds = kinds_of([dtype])
        summed = kinds if is_sum else frozenset()
        self.saw(Narrowing(cast=kinds) if is_cast else Narrowing(kinds, summed=summed))
        self.ignored_tf32 |= asks_for_tf32

    def _launched(self, tensors: list[torch.Tensor]) -> None:
        self.launches += 1
        self.saw(Narrowing(kinds_of(x.dtype for x in tensors)))

    def _interpret(self, call: KernelCall) -> Any:
        self.wants_binary |= call.is_warm_up
        self.signatures.append(_signature(call))
        try:
            # The interpreter makes its own views of the arguments, which must not be logged as the
            # candidate's.
            with without_any_mode():
                result = call.run()
        except Exception as error:
            *_, (frame, _line) = traceback.walk_tb(error.__traceback__)
            # A grid function that raises, or arguments that do not bind, would fail on a GPU too.
            if frame.f_globals["__name__"].startswith("triton."):
                self.interpreter_error = describe_error(error)
            raise
        if not call.is_warm_up:
            self._launched(call.tensors)
        return result

    def _compile(self, call: KernelCall) -> Any:
        """Compile a kernel without running it, and record the first launch that does not compile."""
        try:
            return call.compile()
        except Exception as error:
            # An autotuner skips a config whose static assertion fails, so that is not an error.
            is_passed_over = self._has_tuners and is_static_assertion(error)
            if is_source_error(error) and not (self.compile_error or is_passed_over):
                self.compile_error, self.signatures = error, [_signature(call)]
            raise


def _signature(call: KernelCall) -> str:
    given = call.arguments
    scalars = [(name, given[name]) for name in call.parameters if isinstance(given.get(name), int | str)]
    return f"{call.name}{scalars}"


class WatchingOperators(EagerDispatchMode):
    """A dispatch mode that logs the PyTorch operators that a candidate calls.

    It turns TF32 off for PyTorch's matmuls and convolutions, since only the candidate's own kernels are being
    judged.
    """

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
            # PyTorch turns a mode off inside the operator that it handles. A custom operator is the
            # candidate's own code, so enter the mode again.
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
            # Taking a view of a float8 tensor does not count as computing in float8.
            self._launch_log.saw(Narrowing(kinds - {FLOAT8} if func.is_view else kinds))
        return result

    def _is_custom(self, func: Any) -> bool:
        return func.namespace not in _OF_PYTORCH and has_kernel(func, self._backend)
