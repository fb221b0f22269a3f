"""Examine a problem in a worker, and say whether the worker is fit for the next."""

import os
from collections.abc import Iterator
from pathlib import Path

import torch

from kernelmut.runtime.messages import WorkerConfig
from kernelmut.worker.memory import budget
from kernelmut.worker.tf32 import Tf32Switches
from kernelmut.workflows.referee.messages import Findings, WorkerIsClean
from kernelmut.workflows.referee.worker.examination import examine

_MOST_LEFT_BYTES = 2**30
"""The libraries' own workspaces stay, and may pin a larger block."""


def serve(path: Path, config: WorkerConfig) -> Iterator[Findings | WorkerIsClean]:
    device, host_bytes = torch.device(config.device or "cpu"), None
    if device.type == "cpu":
        torch.set_num_threads(len(os.sched_getaffinity(0)))
        host_bytes = budget.confine_to_free_host_memory()
    elif config.memory is not None:
        total = torch.cuda.get_device_properties(device).total_memory
        torch.cuda.set_per_process_memory_fraction(config.memory / total)
    settings, raised = _settings(), False
    for findings in examine(path, device, host_bytes):
        raised |= "error" in findings or "cast_error" in findings
        yield findings
    # Any error may have poisoned the context.
    if raised or _settings() != settings:
        return
    budget.release(device)
    if device.type == "cpu" or torch.cuda.memory_reserved() <= _MOST_LEFT_BYTES:
        yield WorkerIsClean()


def _settings() -> list[object]:
    """What a file may set for its whole process."""
    cudnn = torch.backends.cudnn
    return [
        torch.get_default_dtype(),
        torch.get_default_device(),
        torch.is_grad_enabled(),
        torch.are_deterministic_algorithms_enabled(),
        (cudnn.enabled, cudnn.benchmark, cudnn.deterministic),
        Tf32Switches.current(),
    ]
