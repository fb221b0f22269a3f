"""Examine a problem in a worker, and say whether the worker is fit for the next."""

import os
from collections.abc import Iterator

import torch

from kernelmut.runtime.jobs import WorkerConfig
from kernelmut.worker.memory import budget
from kernelmut.worker.read_log import log_problem_reads
from kernelmut.worker.torch_compat.settings import process_settings
from kernelmut.worker.torch_compat.tf32 import Tf32Switches
from kernelmut.workflows.referee.messages import ExamineJob, Findings, WorkerIsClean
from kernelmut.workflows.referee.worker.examination import examine

_MOST_LEFT_BYTES = 2**30
"""The libraries' own workspaces stay, and may pin a larger block."""


def serve(job: ExamineJob, config: WorkerConfig) -> Iterator[Findings | WorkerIsClean]:
    """The handler of `ExamineJob`."""
    log_problem_reads(job.log)
    device, host_bytes = torch.device(config.device or "cpu"), None
    if device.type == "cpu":
        torch.set_num_threads(len(os.sched_getaffinity(0)))
        host_bytes = budget.confine_to_free_host_memory()
    budget.cap_gpu_memory(device, config.memory)
    settings, raised = _settings(), False
    for findings in examine(job.path, device, host_bytes):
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
    return [*process_settings(), Tf32Switches.current()]
