"""Compile and run programs in worker processes, so that a crash or a hang costs one cell."""

import collections
import contextlib
import dataclasses
import functools
import importlib.util
import os
import sys
from collections.abc import Generator, Iterator
from concurrent.futures import Future
from typing import Any, Self

from kernelmut.errors import IncompleteError, InputError, match_name
from kernelmut.matrix.rows import Environment, Outcome
from kernelmut.runtime.messages import (
    Build,
    BuildJob,
    CellResult,
    DescribeJob,
    Device,
    Gate,
    Job,
    MemoryTier,
    OracleJob,
    OriginalFailed,
    ProbeJob,
    ProbeReady,
    ProbeRefusal,
    WorkerConfig,
)
from kernelmut.runtime.pool import WorkerPool
from kernelmut.runtime.priority_threads import PriorityThreadPool
from kernelmut.runtime.retries import RetryCount, WorkersKilled, killed_in_words, until_conclusive
from kernelmut.runtime.workers import ForkServer, Worker, WorkerLost
from kernelmut.spec.allowance import ORACLE_VERSION, Allowance
from kernelmut.spec.probes.recipe import GENERATOR_VERSION

DEVICES = ("auto", "cuda", "cpu")
_SETUP_SECONDS = 300.0
_GIB = 2**30
_WORKER_BYTES = 9 * _GIB // 8
"""What a worker takes on the GPU with no large tensor: its context, cuDNN, and small probes."""
_MOST_LANES = 8
_MEDIUM_WORKERS, _MEDIUM_BYTES = 2, 6 * _GIB
_ROOM_FOR_MEDIUM_BYTES = 78 * _GIB
"""With less, their share would force the largest official inputs to be scaled."""
_PROBLEMS_PER_WORKER = 8
_BUILDS_PER_WORKER = 200


def device_named(name: str) -> str:
    return match_name("device", "cuda" if name.casefold() == "gpu" else name, DEVICES)


class DoesNotFit(Exception):
    """The probe needs more memory than the device has, or its workers keep being killed from outside."""


class _BatchLost(Exception):
    """A worker was lost to one of several programs."""


class _Killed(Exception):
    """A worker was killed from outside: while it ran a program, or else while it prepared the probe."""

    def __init__(self, loss: WorkerLost, *, in_program: bool) -> None:
        super().__init__(killed_in_words(loss))
        self.in_program = in_program


class Executor:
    """Owns every worker of one run. Use it as a context manager.

    A worker keeps a GPU busy for only part of its time, so several share it. Each `MemoryTier` has a crew: many
    lanes for small probes, two workers for medium ones if there is room, and one with the rest of the memory.
    """

    def __init__(self, device: str = "auto", gpu_memory: int | None = None) -> None:
        self._gpu_memory = gpu_memory
        self._requested = device_named(device)
        missing = [name for name in ("torch", "triton") if importlib.util.find_spec(name) is None]
        if missing or sys.platform != "linux":
            needs = " and ".join(missing) if sys.platform == "linux" else "Linux, where Triton runs"
            raise IncompleteError(
                f"running kernels needs {needs}. `mutate`, and commands on a stored matrix, work without"
            )
        self.cores = len(os.sched_getaffinity(0))
        # The zygotes import torch while the caller makes its mutants.
        self._servers = [ForkServer(interpret=False)]
        if self._requested == "cpu":
            self._servers.append(ForkServer(interpret=True))
        self._known_to_hang: set[int] = set()
        self._compiling = PriorityThreadPool(self.cores)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        """End every worker at once. Cells in flight are dropped, never recorded as crashes."""
        self._compiling.cancel()
        for server in self._servers:
            server.close()
        self._compiling.join()

    def connect(self) -> Environment:
        """Wait for the workers' libraries, and settle which device runs the kernels."""
        if not hasattr(self, "device"):
            self._choose_device()
        device = self.device
        return Environment(device.name, device.torch, device.triton, ORACLE_VERSION, GENERATOR_VERSION)

    def _choose_device(self) -> None:
        gpu = self._describe(cuda=True) if self._requested != "cpu" else []
        if self._requested == "cuda" and not gpu:
            raise IncompleteError("no NVIDIA GPU is visible to PyTorch; `--device cpu` uses the interpreter")
        self.on_gpu = bool(gpu)
        self.batches = self.on_gpu
        """Whether small cells are launched in batches. The interpreter would gain nothing."""
        if not gpu and len(self._servers) == 1:
            self._servers.append(ForkServer(interpret=True))
        [self.device] = gpu or self._describe(cuda=False)
        self._compilers = WorkerPool(
            self._servers[0], WorkerConfig(), self.cores, most_jobs=_BUILDS_PER_WORKER
        )
        self.tensor_bytes: int | None = None
        """The GPU memory that a benchmark-sized case may fill."""
        lanes, medium, standby = self.cores, 0, False
        if gpu:
            memory = min(self.device.memory, self._gpu_memory or self.device.memory)
            lanes = max(1, min(_MOST_LANES, self.cores // 2, (memory - 16 * _GIB) // (8 * _GIB)))
            standby = lanes > 1
            medium = _MEDIUM_WORKERS if standby and memory >= _ROOM_FOR_MEDIUM_BYTES else 0
            others = _WORKER_BYTES * (lanes + medium + 1 + 2 * standby) + medium * _MEDIUM_BYTES
            self.tensor_bytes = memory - others
            if self.tensor_bytes < _GIB:
                raise InputError(
                    f"{memory / _GIB:.1f} GB of GPU memory is too little: it takes at least 3.5 GB"
                )

        def pool(size: int, memory: int | None, *, standby: bool) -> WorkerPool:
            config = WorkerConfig("cuda" if gpu else "cpu", memory)
            return WorkerPool(
                self._servers[-1], config, size, most_jobs=_PROBLEMS_PER_WORKER, standby=standby
            )

        # Judging the largest case against fp64 needs memory that medium workers seldom take.
        spare = 0 if self._gpu_memory else medium * _MEDIUM_BYTES
        large = pool(
            1 if gpu else self.cores, self.tensor_bytes and self.tensor_bytes + spare, standby=standby
        )
        self.pools = {
            MemoryTier.SMALL: pool(lanes, self.tensor_bytes, standby=standby),
            MemoryTier.MEDIUM: pool(medium, _MEDIUM_BYTES, standby=False) if medium else large,
            MemoryTier.LARGE: large,
        }

    @property
    def workers_lost(self) -> int:
        return sum(pool.lost for pool in set(self.pools.values()))

    def can_run(self, dtype: str) -> bool:
        """The interpreter's bfloat16 truncates, and its products are garbage."""
        return self.on_gpu or dtype != "bfloat16"

    def build(self, job: BuildJob, *, urgent: bool = False) -> Future[list[Build]]:
        """Compile ahead, on every core, in the order asked. What a worker already waits for is `urgent`."""
        return self._compiling.submit(functools.partial(self._build, job), urgent=urgent)

    def prepare_for_models(self) -> None:
        """Workers that start from now on have imported what recording a tape needs."""
        self.connect()
        for server in self._servers:
            server.request("models")

    def on_a_core(self, job: Job | DescribeJob) -> list[Any]:
        """Its answers, from a new worker that does nothing else. It raises as `until_conclusive` does."""

        def attempt() -> list[Any]:
            worker = Worker(self._servers[0], WorkerConfig())
            try:
                return list(worker.stream(job, _SETUP_SECONDS))
            finally:
                worker.end()

        return until_conclusive(lambda _: attempt())

    def run(self, job: ProbeJob) -> Generator[Gate | CellResult]:
        """The gate if the task asks for it, then a result for each program, whatever becomes of workers.

        A program whose workers keep being killed from outside has none: `DoesNotFit` follows the others'.
        """
        try:
            yield from self._run(job)
        except DoesNotFit:
            # Tiers go by the size of the inputs, and an output or a reference may be far larger.
            if self.pools[job.tier] is self.pools[MemoryTier.LARGE] or job.tier == MemoryTier.SMALL:
                raise
            yield from self._run(dataclasses.replace(job, tier=MemoryTier.LARGE))

    def _run(self, job: ProbeJob) -> Iterator[Gate | CellResult]:
        pool = self.pools[job.tier]
        remaining = collections.deque(job.programs)
        batched, fresh = self.batches, False
        # Another worker's fault can hold up the whole GPU, so a hang counts only if it happens again.
        hung_once: set[int] = set()
        gate_has_hung = False
        # By program, and under None for the preparation of the probe.
        losses: dict[int | None, RetryCount] = collections.defaultdict(RetryCount)
        given_up: _Killed | None = None
        while True:
            job = dataclasses.replace(job, programs=list(remaining), batched=batched and len(remaining) > 1)
            try:
                with (
                    pool.lease(job.subject.original, fresh=fresh) as worker,
                    contextlib.closing(self._attempt(worker, job)) as answers,
                ):
                    fresh = False
                    for answer in answers:
                        losses.pop(None, None)
                        if isinstance(answer, CellResult):
                            if answer.outcome == Outcome.HUNG and self._may_be_a_stall(answer, hung_once):
                                break
                            if answer.outcome == Outcome.CRASHED and not losses[answer.program].crashed():
                                fresh = True
                                break
                            remaining.popleft()
                        elif answer.rtol is None or answer.atol is None or answer.invalid:
                            remaining.clear()
                        elif isinstance(job, OracleJob):
                            job = dataclasses.replace(job, allowance=Allowance(answer.rtol, answer.atol))
                        yield answer
            except _BatchLost:
                # Any of the batch may be to blame, so they go again, one at a time.
                batched = False
            except _Killed as kill:
                fresh = True
                if not losses[remaining[0].key if kill.in_program else None].killed():
                    continue
                if not kill.in_program:
                    raise DoesNotFit(str(kill)) from kill
                given_up = kill
                remaining.popleft()
            except OriginalFailed as failure:
                if failure.outcome == Outcome.CRASHED and not losses[None].crashed():
                    fresh = True
                elif failure.outcome == Outcome.HUNG and self.on_gpu and not gate_has_hung:
                    gate_has_hung = True
                else:
                    raise
                continue
            if not remaining:
                break
        if given_up:
            raise DoesNotFit(str(given_up)) from given_up

    def _may_be_a_stall(self, hang: CellResult, hung_once: set[int]) -> bool:
        """A program that has hung twice on one probe is believed from then on."""
        if hang.program in hung_once:
            self._known_to_hang.add(hang.program)
        hung_once.add(hang.program)
        return self.on_gpu and hang.program not in self._known_to_hang

    def _attempt(self, worker: Worker, job: ProbeJob) -> Generator[Gate | CellResult]:
        """Run a task until it is done or its worker is lost."""
        ready: ProbeReady | None = None
        running = job.programs
        try:
            with contextlib.closing(worker.stream(job, _SETUP_SECONDS)) as answers:
                for answer in answers:
                    if isinstance(answer, ProbeRefusal):
                        if answer.out_of_memory:
                            raise DoesNotFit(answer.reason)
                        raise OriginalFailed(answer.reason, answer.outcome)
                    if isinstance(answer, ProbeReady):
                        ready, worker.patience = answer, answer.limit_seconds
                        yield from [answer.gate] if answer.gate else []
                        continue
                    if answer[0].worker_lost and ready and ready.batched:
                        raise _BatchLost
                    running = running[len(answer) :]
                    yield from answer
                    if answer[0].worker_lost:
                        return
        except WorkerLost as loss:
            if ready is None and loss.from_outside:
                raise _Killed(loss, in_program=False) from loss
            if ready is None:
                reason = f"the unmutated code or its reference ended its worker: {loss}"
                raise OriginalFailed(reason, None if loss.hung else Outcome.CRASHED) from loss
            if ready.batched:
                raise _BatchLost from loss
            for program in running[:1]:
                if loss.from_outside:
                    raise _Killed(loss, in_program=True) from loss
                outcome = Outcome.HUNG if loss.hung else Outcome.CRASHED
                yield CellResult(program.key, outcome, detail=str(loss), worker_lost=True)

    def _build(self, job: BuildJob) -> list[Build]:
        def attempt(fresh: bool) -> list[Build]:
            with self._compilers.lease(job.program, fresh=fresh) as worker:
                return list(worker.stream(job, _SETUP_SECONDS))

        try:
            return until_conclusive(attempt, repeat_hangs=True)
        except WorkerLost as loss:
            return [Build(scope.key, error=f"the compiler failed: {loss}") for scope in job.scopes]
        except WorkersKilled:
            # As for a launcher that cannot be compiled ahead: running it will tell.
            return [Build(scope.key) for scope in job.scopes]

    def _describe(self, *, cuda: bool) -> list[Device]:
        # Looking for a GPU initialises CUDA, so it takes a worker that is used for nothing else.
        try:
            return self.on_a_core(DescribeJob(cuda))
        except WorkerLost as loss:
            raise IncompleteError(f"cannot query the device: {loss}") from loss
