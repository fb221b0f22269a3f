"""Run one launcher on one probe, and leave the arena as it was for the next."""

import contextlib
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import NamedTuple

import torch
from triton import knobs
from triton.compiler.errors import CompilationError
from triton.runtime.errors import InterpreterError, OutOfResources, PTXASError

from kernelmut.execution import device_kernels, measures
from kernelmut.execution.arena import AllocatingIn, Arena, ArenaFull
from kernelmut.execution.loading import describe_error
from kernelmut.matrix.rows import Memory, Outcome
from kernelmut.oracle.exact import flatten_outputs
from kernelmut.substrate.schema import Option

_MOST_READINGS = 127
_SPIN_SECONDS = 2e-4
"""Most small cells end within this. Past it the worker sleeps between looks, to leave compilers its core."""


class Judge(NamedTuple):
    """What to do with a run's outputs."""

    like: Sequence[torch.Tensor]
    """The shapes and dtypes that they must have."""
    readings: int
    measure: Callable[[torch.Tensor, Sequence[torch.Tensor]], None]
    """Fills that many readings, given the outputs."""


class Run(NamedTuple):
    outcome: Outcome
    stray_write: bool = False
    readings: Sequence[float] = ()
    detail: str | None = None
    worker_lost: bool = False


class _StillRunning(BaseException):
    """Not an `Exception`, so that a launcher's own handlers let it through."""


class Bench:
    def __init__(self, device: torch.device, memory: int | None = None) -> None:
        self.on_gpu = device.type == "cuda"
        self.measures = device_kernels if self.on_gpu else measures
        self.arena = Arena(device, memory)
        self.last_seconds = 0.0
        """How long the last run kept the device busy."""
        self._readings = torch.zeros(_MOST_READINGS + 1, dtype=torch.float64, device=device)
        self._checksum = self._readings[-1:].view(torch.int64)
        self._on_host = torch.zeros(len(self._readings), dtype=torch.float64, pin_memory=self.on_gpu)
        self._stream = torch.cuda.current_stream() if self.on_gpu else None

    def load(
        self,
        layouts: Sequence[torch.Tensor],
        write: Callable[[Sequence[torch.Tensor]], None],
        options: Mapping[str, Option],
        capacity: int,
        memory: Memory,
    ) -> None:
        """Place a probe's inputs. `write` must give the same values each time, as it also repairs them."""
        self.arena.clear(capacity, memory)
        self.inputs = [self.arena.allocate(layout) for layout in layouts]
        self.arena.keep_as_inputs()
        self._write, self._options = write, options
        write(self.inputs)
        self._intact = self._settle(float("inf"))

    def read(self, count: int, measure: Callable[[torch.Tensor], None]) -> list[float]:
        """Take readings of trusted tensors, outside any run."""
        measure(self._readings[:count])
        readings: list[float] = self._readings[:count].tolist()
        self._readings.zero_()
        return readings

    def run(self, launcher: Callable[..., object], judge: Judge | None, limit_seconds: float) -> Run:
        """Raises `ArenaFull`, with the arena restored, if the launcher allocates more than there is."""
        started = time.perf_counter()
        overflow = None
        try:
            try:
                with self._limiting_loads(limit_seconds):
                    outcome, detail = self._launch(launcher, judge)
            except ArenaFull as full:
                overflow = full
            # On a GPU the launcher's own time is mostly that of loading binaries.
            started = time.perf_counter() if self.on_gpu else started
            damaged = self._settle(limit_seconds) != self._intact
        except _StillRunning:
            return Run(Outcome.HUNG, detail=f"still running after {limit_seconds:.0f} s", worker_lost=True)
        except RuntimeError as error:
            if self._context_works():
                raise
            return Run(Outcome.CRASHED, detail=describe_error(error), worker_lost=True)
        self.last_seconds = time.perf_counter() - started
        if damaged:
            self.arena.refill()
            self._write(self.inputs)
        if overflow:
            raise overflow
        finished = judge and outcome == Outcome.FINISHED
        return Run(
            outcome, damaged, self._on_host[: judge.readings].tolist() if judge and finished else (), detail
        )

    def _launch(self, launcher: Callable[..., object], judge: Judge | None) -> tuple[Outcome, str | None]:
        # Fresh views, since a launcher may reshape its arguments in place.
        inputs = [tensor.detach() for tensor in self.inputs]
        try:
            with AllocatingIn(self.arena):
                outputs = flatten_outputs(launcher(*inputs, **self._options))
        except (CompilationError, PTXASError, OutOfResources) as error:
            return Outcome.NO_COMPILE, describe_error(error)
        except (InterpreterError, torch.OutOfMemoryError, MemoryError) as error:
            # A GPU, or a larger one, might run it well, so this is no evidence of a fault.
            return Outcome.UNSUPPORTED, describe_error(error)
        except (Exception, SystemExit) as error:
            return Outcome.RAISED, describe_error(error)
        if judge:
            if _layouts(outputs) != _layouts(judge.like):
                return Outcome.WRONG_SHAPE, f"gave {_describe(outputs)}, not {_describe(judge.like)}"
            judge.measure(self._readings[: judge.readings], outputs)
        return Outcome.FINISHED, None

    def _context_works(self) -> bool:
        """The text of a CUDA error does not say whether it is one that poisons the context."""
        try:
            if self._stream:
                self._stream.synchronize()
        except RuntimeError:
            return False
        return True

    def _settle(self, limit_seconds: float) -> int:
        """Free the launcher's tensors, wait for the device, and return the checksum of all that is left."""
        wiped = self.arena.release()
        self.measures.checksum(self._checksum, self.arena.words, self.arena.fill_word, wiped)
        self._on_host.copy_(self._readings, non_blocking=True)
        self._readings.zero_()
        self._wait(limit_seconds)
        return int(self._on_host.numpy()[-1:].view("int64")[0])

    def _wait(self, limit_seconds: float) -> None:
        started = time.perf_counter()
        while self._stream and not self._stream.query():
            waited = time.perf_counter() - started
            if waited > limit_seconds:
                raise _StillRunning
            if waited > _SPIN_SECONDS:
                time.sleep(_SPIN_SECONDS / 4)

    @contextlib.contextmanager
    def _limiting_loads(self, limit_seconds: float) -> Iterator[None]:
        """Loading a binary waits for the kernels before it, where the driver would know no limit."""

        def wait(*_: object) -> None:
            self._wait(limit_seconds)

        knobs.runtime.kernel_load_start_hook.add(wait)
        try:
            yield
        finally:
            knobs.runtime.kernel_load_start_hook.remove(wait)


def _layouts(tensors: Sequence[torch.Tensor]) -> list[tuple[object, ...]]:
    return [(tensor.shape, tensor.dtype, tensor.device) for tensor in tensors]


def _describe(tensors: Sequence[torch.Tensor]) -> str:
    return ", ".join(f"{tensor.dtype}{list(tensor.shape)}" for tensor in tensors) or "no tensor"
