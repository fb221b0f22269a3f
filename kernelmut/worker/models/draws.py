"""Seed a problem's random numbers, detect whether it draws any, and give its fp64 run the same numbers."""

import pickle
import random
from typing import Any

import numpy as np
import torch

from kernelmut.worker.oracle.exact import Widened
from kernelmut.worker.torch_compat.trees import tree_map

_aten = torch.ops.aten
_SAMPLERS = (_aten.rand, _aten.randn, _aten.rand_like, _aten.randn_like, _aten.normal, _aten.bernoulli)
_FILLERS = (_aten.uniform_, _aten.normal_, _aten.bernoulli_, _aten.exponential_)


def seed_all(seed: int) -> None:
    """Seed PyTorch, NumPy and Python.

    KernelBench seeds only PyTorch, but two runs that are compared need the same numbers from all three.
    """
    random.seed(seed)
    np.random.seed(seed)
    torch.manual_seed(seed)


def generator_states(device: torch.device) -> list[object]:
    """The state of every random generator. Comparing two tells whether a run drew any number."""
    states = [torch.get_rng_state(), *([torch.cuda.get_rng_state(device)] if device.type == "cuda" else [])]
    return [random.getstate(), pickle.dumps(np.random.get_state()), *(x.numpy().tobytes() for x in states)]


class WidenedWithNarrowDraws(Widened):
    """Runs in fp64, but draws random numbers in fp32, since the same seed gives different numbers in fp64."""

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is _aten.native_dropout.default and args[1] < 1 and args[2] is not False:
            x, p, training = args
            kept = func(x.float(), p, training)[1]
            return x.double() * kept / (1 - p), kept
        if func.overloadpacket not in (*_SAMPLERS, *_FILLERS) or "out" in (kwargs or {}):
            return super().__torch_dispatch__(func, types, args, kwargs)
        drawn = func(*tree_map(_narrow, args), **tree_map(_narrow, kwargs or {}))
        if func.overloadpacket in _FILLERS:
            return args[0].copy_(drawn)
        return drawn.double() if drawn.is_floating_point() else drawn


def _narrow(value: object) -> object:
    if isinstance(value, torch.Tensor):
        return value.float() if value.dtype == torch.float64 else value
    return torch.float32 if value is torch.float64 else value
