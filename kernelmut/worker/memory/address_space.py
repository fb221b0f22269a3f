"""Guarded memory on the GPU and on the host, laid out alike:

    unmapped | guard | real memory | guard | unmapped

Each guard is one page mapped over and over, so it costs almost nothing, and a write anywhere in it shows in
that page. Any 32-bit offset from a tensor lands in a guard, and larger offsets fault.
"""

import contextlib
import ctypes
import functools
import mmap
import os
import types
import weakref
from collections.abc import Iterable, Iterator

import torch

from kernelmut.worker import cuda_driver

GUARD_BYTES = 16 * 2**30
_UNMAPPED_BYTES = 2**39
_GPU_PAGE_BYTES, _FENCE_BYTES = 2 * 2**20, 2**32
_FIXED, _PRIVATE = 0x10, mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS
_NO_ACCESS, _READ_WRITE = 0, mmap.PROT_READ | mmap.PROT_WRITE


def page_bytes(device: torch.device) -> int:
    """The size of a guard page, in bytes.

    A larger page needs fewer calls to map a guard, but takes longer to check after each cell.
    """
    return 32 * 2**20 if device.type == "cuda" else 4 * 2**20


def guarded_memory(device: torch.device, size: int) -> contextlib.AbstractContextManager[torch.Tensor]:
    """A context manager that maps `size` bytes between two guards.

    It yields a byte tensor over those bytes and the guard page that follows them. `size` must be a multiple
    of `page_bytes`.
    """
    page = page_bytes(device)
    if device.type != "cuda":
        return _on_host(size, page)
    torch.cuda.empty_cache()
    return _guarded_on_gpu(size, page)


@contextlib.contextmanager
def fenced_gpu_memory(size: int) -> Iterator[torch.Tensor]:
    """A context manager that yields at least `size` bytes, with unmapped addresses on both sides."""
    size = -(-size // _GPU_PAGE_BYTES) * _GPU_PAGE_BYTES
    with _GpuSpace() as space:
        start = space.reserve(size + 2 * _FENCE_BYTES, _GPU_PAGE_BYTES) + _FENCE_BYTES
        space.map(size, [start])
        space.allow_access(start, size)
        yield _gpu_bytes(start, size)


def _guard_pages(start: int, size: int, page: int) -> list[int]:
    return [*range(start - GUARD_BYTES, start, page), *range(start + size, start + size + GUARD_BYTES, page)]


@contextlib.contextmanager
def _guarded_on_gpu(size: int, page: int) -> Iterator[torch.Tensor]:
    margin = GUARD_BYTES + _UNMAPPED_BYTES
    with _GpuSpace() as space:
        start = space.reserve(size + 2 * margin, page) + margin
        space.map(size, [start])
        space.map(page, _guard_pages(start, size, page))
        space.allow_access(start - GUARD_BYTES, size + 2 * GUARD_BYTES)
        yield _gpu_bytes(start, size + page)


class _GpuSpace(contextlib.ExitStack):
    """Addresses and memory from the CUDA driver, which are released when the `with` block ends."""

    def __init__(self) -> None:
        super().__init__()
        self._driver = driver = cuda_driver.driver()
        self._properties, self._access = driver.CUmemAllocationProp(), driver.CUmemAccessDesc()
        self._properties.type = driver.CUmemAllocationType.CU_MEM_ALLOCATION_TYPE_PINNED
        self._access.flags = driver.CUmemAccess_flags.CU_MEM_ACCESS_FLAGS_PROT_READWRITE
        for location in (self._properties.location, self._access.location):
            location.type = driver.CUmemLocationType.CU_MEM_LOCATION_TYPE_DEVICE
            location.id = torch.cuda.current_device()

    def reserve(self, size: int, alignment: int) -> int:
        """Reserve `size` bytes of unmapped addresses, and return the first."""
        base = cuda_driver.checked(self._driver.cuMemAddressReserve, size, alignment, 0, 0)
        self.callback(self._driver.cuMemAddressFree, base, size)
        return int(base)

    def map(self, size: int, addresses: Iterable[int]) -> None:
        """Allocate `size` bytes, and map them at each of the addresses."""
        handle = cuda_driver.checked(self._driver.cuMemCreate, size, self._properties, 0)
        self.callback(self._driver.cuMemRelease, handle)
        for address in addresses:
            cuda_driver.checked(self._driver.cuMemMap, address, size, 0, handle, 0)
            self.callback(self._driver.cuMemUnmap, address, size)

    def allow_access(self, start: int, size: int) -> None:
        """Let kernels use a mapped range. They are waited for before it is unmapped."""
        cuda_driver.checked(self._driver.cuMemSetAccess, start, size, [self._access], 1)
        self.callback(torch.cuda.synchronize)


def _gpu_bytes(start: int, size: int) -> torch.Tensor:
    interface = {"shape": (size,), "typestr": "|u1", "data": (start, False), "version": 2}
    return torch.as_tensor(types.SimpleNamespace(__cuda_array_interface__=interface), device="cuda")


class _HostSpace:
    """Guarded memory on the host. Mapping its guards takes thousands of calls, so a resize keeps them."""

    def __init__(self, page: int) -> None:
        self._page, self._size = page, 0
        self._guard_pages: set[int] = set()
        reserved = 2 * (GUARD_BYTES + _UNMAPPED_BYTES)
        base = _map(None, reserved, _NO_ACCESS, _PRIVATE)
        weakref.finalize(self, _libc().munmap, base, reserved)
        self._start = base + _UNMAPPED_BYTES + GUARD_BYTES
        self._guard = os.memfd_create("guard")
        weakref.finalize(self, os.close, self._guard)
        os.ftruncate(self._guard, page)

    def resize(self, size: int) -> torch.Tensor:
        """Make `size` bytes of real memory, and return them with the guard page that follows."""
        start, page, before = self._start, self._page, self._size
        if size > before:
            _map(start + before, size - before, _READ_WRITE, _PRIVATE | _FIXED)
        elif size < before:
            _map(start + size + GUARD_BYTES, before - size, _NO_ACCESS, _PRIVATE | _FIXED)
        guard_pages = set(_guard_pages(start, size, page))
        for address in guard_pages - self._guard_pages:
            _map(address, page, _READ_WRITE, mmap.MAP_SHARED | _FIXED, self._guard)
        self._size, self._guard_pages = size, guard_pages
        return torch.frombuffer((ctypes.c_uint8 * (size + page)).from_address(start), dtype=torch.uint8)


_unused_host_spaces: list[_HostSpace] = []
"""Mappings that no arena holds at present. They are kept for the next one, which only resizes them."""


@contextlib.contextmanager
def _on_host(size: int, page: int) -> Iterator[torch.Tensor]:
    space = _unused_host_spaces.pop() if _unused_host_spaces else _HostSpace(page)
    yield space.resize(size)
    _unused_host_spaces.append(space)


@functools.cache
def _libc() -> ctypes.CDLL:
    libc = ctypes.CDLL(None, use_errno=True)
    libc.mmap.restype = ctypes.c_ssize_t
    libc.mmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t, *[ctypes.c_int] * 3, ctypes.c_long]
    libc.munmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t]
    return libc


def _map(address: int | None, length: int, protection: int, flags: int, file: int = -1) -> int:
    mapped: int = _libc().mmap(address, length, protection, flags, file, 0)
    if mapped == -1:
        raise MemoryError(f"cannot map the arena: {os.strerror(ctypes.get_errno())}")
    return mapped
