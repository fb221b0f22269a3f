"""Reset PyTorch's caching allocator to the state that it has in a new process."""

import types

import torch

from kernelmut.worker.torch_compat.cuda import free_cublas_workspaces


def start_afresh() -> None:
    """Zero and release all memory that PyTorch's allocator has cached."""
    torch.cuda.synchronize()
    # A live cuBLAS workspace would keep its whole memory segment from being released.
    free_cublas_workspaces()
    # Zero the free blocks, since the driver may hand them back with an earlier trial's answers intact.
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
