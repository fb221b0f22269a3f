"""Count the launches of kernels in any language, with CUPTI's callbacks on the CUDA runtime and driver."""

import ctypes
import functools
import re
from typing import Any

import torch

from kernelmut.workflows.check.worker.launch_log import LaunchLog

_DOMAINS = (1, 2)
"""CUPTI_CB_DOMAIN_DRIVER_API and CUPTI_CB_DOMAIN_RUNTIME_API."""
_MOST_CALLBACKS = 2048
_LAUNCH = re.compile(rb"Launch(Cooperative)?Kernel")


def _on_launch(*_: Any) -> None:
    if (log := LaunchLog.current()) and log.is_in_own_code:
        log.launches += 1


_CALLBACK = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_int, ctypes.c_uint32, ctypes.c_void_p)(
    _on_launch
)


@functools.cache
def count_driver_launches() -> None:
    """From now on, count in the current `LaunchLog` each kernel launched outside PyTorch's operators."""
    # PyTorch has loaded this library for its profiler.
    cupti = ctypes.CDLL(f"libcupti.so.{str(torch.version.cuda).partition('.')[0]}")
    subscriber, name = ctypes.c_void_p(), ctypes.c_char_p()
    _require(cupti.cuptiSubscribe(ctypes.byref(subscriber), _CALLBACK, None))
    for domain in _DOMAINS:
        for callback in range(1, _MOST_CALLBACKS):
            is_known = cupti.cuptiGetCallbackName(domain, callback, ctypes.byref(name)) == 0
            if is_known and _LAUNCH.search(name.value or b""):
                _require(cupti.cuptiEnableCallback(1, subscriber, domain, callback))


def is_counting_launches() -> bool:
    """Whether `count_driver_launches` has been called in this process."""
    return count_driver_launches.cache_info().currsize > 0


def _require(result: int) -> None:
    if result:
        raise RuntimeError(f"CUPTI cannot count launches here: its error is {result}")
