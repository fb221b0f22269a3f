"""Examine a problem in a worker, and say whether the worker can be reused for the next problem."""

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
"""The most GPU memory that a reusable worker may still reserve.

Libraries' workspaces are never freed, and each may keep a larger block reserved.
"""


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
    # Any error may have broken the CUDA context.
    if raised or _settings() != settings:
        return
    budget.release(device)
    if device.type == "cpu" or torch.cuda.memory_reserved() <= _MOST_LEFT_BYTES:
        yield WorkerIsClean()


def _settings() -> list[object]:
    """The process-wide settings that a problem's file may have changed."""
    return [*process_settings(), Tf32Switches.current()]
