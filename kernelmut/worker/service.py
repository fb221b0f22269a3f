"""A worker's life: take a task, stream its answers, take the next."""

import contextlib
import gc
import importlib
import os
import traceback
import warnings
from collections.abc import Iterator
from multiprocessing.connection import Connection
from unittest import mock

import numpy as np
import torch
import triton
from triton.runtime import jit
from triton.runtime.cache import triton_key

from kernelmut.errors import InputError
from kernelmut.runtime.messages import (
    BuildJob,
    DescribeJob,
    Device,
    Job,
    ProbeJob,
    ProbeRefusal,
    WorkerConfig,
    WorkerFailed,
)
from kernelmut.spec.targets.target import bundled_targets
from kernelmut.worker.lowering.adapters import adapters
from kernelmut.worker.probe_runner import JobRunner
from kernelmut.worker.programs.loading import describe_error, lacks_memory
from kernelmut.worker.read_log import watch
from kernelmut.worker.triton_backend import ahead_of_time
from kernelmut.worker.triton_backend.machine_errors import CompilerKilled, DiskFailure

_INTERPRETED_CAPABILITY = 90
"""With no GPU, mutants are still compiled, as if for an H100, to tell unviable and equivalent ones."""


def warm_up() -> None:
    """Work that every forked worker would otherwise repeat."""
    # Faulty kernels overflow and divide by zero all the time.
    warnings.simplefilter("ignore")
    np.seterr(all="ignore")
    torch.set_grad_enabled(False)
    if triton.knobs.runtime.interpret:
        _read_constexpr_under_any_alias()
    gc.freeze()


def _read_constexpr_under_any_alias() -> None:
    """The compiler takes any annotation that names `constexpr`. The interpreter knows only the alias `tl`."""
    normalise = jit._normalize_ty
    jit._normalize_ty = lambda hint: "constexpr" if str(hint).endswith(".constexpr") else normalise(hint)


def hash_compiler() -> None:
    """Triton keys its cache by a hash of itself, which takes a second and is inherited by forks."""
    if not triton.knobs.runtime.interpret:
        triton_key()
        # Autograd imports this, and SymPy with it, on its first call.
        importlib.import_module("torch.fx.experimental.symbolic_shapes")


def import_for_models() -> None:
    """PyTorch's meta operators import its compiler on their first call, which takes seconds."""
    # Should the import ask for a GPU, this way of asking leaves CUDA usable in forks.
    with mock.patch.dict(os.environ, PYTORCH_NVML_BASED_CUDA_CHECK="1"):
        importlib.import_module("torch._dynamo")
    adapters()
    bundled_targets()
    gc.freeze()


def serve(connection: Connection) -> None:
    with contextlib.suppress(EOFError, ConnectionError):
        config: WorkerConfig = connection.recv()
        runner = _runner_on(config.device, config.memory) if config.device else None
        while True:
            job = connection.recv()
            try:
                watch(job)
                for answer in job.answers(config) if isinstance(job, Job) else _answers(job, runner):
                    connection.send(answer)
            except DiskFailure as failure:
                connection.send(InputError(str(failure)))
            except CompilerKilled as killed:
                connection.send(killed.loss)
            except Exception as error:
                text = f"a worker failed:\n{traceback.format_exc()}"
                connection.send(WorkerFailed(text, describe_error(error), lacks_memory(error)))
            connection.send(None)


def _runner_on(device: str, memory: int | None) -> JobRunner | ProbeRefusal:
    """Other jobs may have left no room for a context. If the worker died of it, the code would be blamed."""
    try:
        return JobRunner(torch.device(device), memory)
    except RuntimeError as error:
        if not lacks_memory(error):
            raise
        return ProbeRefusal(describe_error(error), out_of_memory=True)


def _answers(
    job: DescribeJob | BuildJob | ProbeJob, runner: JobRunner | ProbeRefusal | None
) -> Iterator[object]:
    if isinstance(job, BuildJob):
        yield from ahead_of_time.build(job)
    elif isinstance(job, DescribeJob):
        yield from _describe(job.cuda)
    elif isinstance(runner, ProbeRefusal):
        yield runner
    elif runner:
        yield from runner.run(job)


def _describe(cuda: bool) -> Iterator[Device]:
    versions = str(torch.__version__), str(triton.__version__)
    if not cuda:
        yield Device("cpu (Triton interpreter)", _INTERPRETED_CAPABILITY, 0, *versions)
    elif torch.cuda.is_available() and torch.version.hip is None:
        gpu = torch.cuda.get_device_properties(0)
        yield Device(gpu.name, 10 * gpu.major + gpu.minor, gpu.total_memory, *versions)
