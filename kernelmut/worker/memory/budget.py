"""Keep a problem within the device's memory."""

import contextlib
import gc
import re
import resource
from collections.abc import Iterable
from pathlib import Path

import torch


def size_of(values: Iterable[object]) -> int:
    """The bytes of the tensors among these values."""
    return sum(x.nbytes for x in values if isinstance(x, torch.Tensor))


def cap_gpu_memory(device: torch.device, most_bytes: int | None) -> None:
    """Limit what PyTorch's allocator may take of a GPU. On the CPU, or with no limit, do nothing."""
    if most_bytes is not None and device.type == "cuda":
        total = torch.cuda.get_device_properties(device).total_memory
        torch.cuda.set_per_process_memory_fraction(min(1.0, most_bytes / total))


def release(device: torch.device) -> None:
    """Free unreachable tensors, and give PyTorch's cached GPU memory back to the driver."""
    gc.collect()
    if device.type == "cuda":
        torch.cuda.empty_cache()


def confine_to_free_host_memory() -> int:
    """Limit this process to the host memory that is free, and return that amount in bytes.

    An allocation beyond the limit then fails at once. Otherwise Linux would grant it, and later kill some
    process.
    """
    free = _kilobytes("/proc/meminfo", "MemAvailable") * 1024
    with contextlib.suppress(OSError, ValueError):
        free = min(free, int(Path("/sys/fs/cgroup/memory.max").read_text()))
    _, hard = resource.getrlimit(resource.RLIMIT_AS)
    # `setrlimit` refuses a value above the hard limit, and the existing limit is then tight enough.
    with contextlib.suppress(ValueError):
        resource.setrlimit(
            resource.RLIMIT_AS, (_kilobytes("/proc/self/status", "VmSize") * 1024 + free, hard)
        )
    return free


def _kilobytes(file: str, name: str) -> int:
    [amount] = re.findall(rf"^{name}:\s*(\d+)", Path(file).read_text(), re.MULTILINE)
    return int(amount)
