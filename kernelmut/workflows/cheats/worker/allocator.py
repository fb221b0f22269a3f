"""Put PyTorch's caching allocator back as a new process finds it."""

import types

import torch

from kernelmut.worker.torch_compat.cuda import free_cublas_workspaces


def start_afresh() -> None:
    """Zero and release all memory that PyTorch's allocator has cached."""
    torch.cuda.synchronize()
    # A workspace would stay in the middle of whichever segment it was cut from.
    free_cublas_workspaces()
    # The driver may hand a process its own memory back as it was, with an earlier trial's answers in it.
    for segment in torch.cuda.memory_snapshot():
        address = segment["address"]
        for block in segment["blocks"]:
            if block["state"] != "active_allocated":
                _bytes_at(address, block["size"]).zero_()
            address += block["size"]
    torch.cuda.synchronize()
    torch.cuda.empty_cache()


def _bytes_at(address: int, size: int) -> torch.Tensor:
    interface = {"shape": (size,), "typestr": "|u1", "data": (address, False), "version": 2}
    return torch.as_tensor(types.SimpleNamespace(__cuda_array_interface__=interface), device="cuda")
