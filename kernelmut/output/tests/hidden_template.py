"""The template of a hidden test file, with the placeholders `{problem}` and `{tests}`."""

TEMPLATE = """
import math
import os
import sys
from numbers import Integral
from pathlib import Path

import torch

PROBLEM = {problem}
# Each test replaces the random draws of the problem's get_inputs() in order. The rest of it still runs.
# A float draw becomes offset + scale * N(0, 1). A size of None stays as the problem has it.
TESTS = {tests}


def get_hidden_inputs():
    return [_arguments(draws) for draws in TESTS]


def _arguments(draws):
    root = Path(os.path.abspath(__file__)).parents[2]
    folder, pattern = os.path.split(PROBLEM)
    path = min((root / folder).glob(pattern), default=None)
    if path is None:
        raise FileNotFoundError(f"the problem's file is not at {{root / PROBLEM}}")
    problem = dict(__file__=str(path))
    sys.path.append(str(path.parent))
    try:
        exec(compile(path.read_bytes(), str(path), "exec"), problem)
        # Seeds any random numbers that get_inputs draws without the functions replaced below.
        torch.manual_seed(draws[0]["seed"])
        with _Replacing(draws) as replacing:
            arguments = list(problem["get_inputs"]())
    finally:
        sys.path.remove(str(path.parent))
    if replacing.left:
        raise ValueError("get_inputs() makes fewer draws than these tests were written for")
    return arguments


class _Replacing(torch.overrides.TorchFunctionMode):
    def __init__(self, draws):
        super().__init__()
        self.left = list(draws)

    def __torch_function__(self, func, types, args=(), kwargs=None):
        kwargs = kwargs or dict()
        if func not in (torch.rand, torch.randn, torch.randint) or "generator" in kwargs:
            return func(*args, **kwargs)
        if not self.left or ("scale" in self.left[0]) == (func is torch.randint):
            raise ValueError("get_inputs() makes other draws than these tests were written for")
        draw = self.left.pop(0)
        shape = kwargs["size"] if "size" in kwargs else args if isinstance(args[-1], Integral) else args[-1]
        shape = [new or old for new, old in zip(draw.get("sizes", shape), shape, strict=True)]
        place = _place(math.prod(shape), draw["seed"])
        if func is torch.randint:
            given = 0, kwargs.get("low"), *args, kwargs.get("high")
            low, high = [n for n in given if isinstance(n, Integral)][-2:]
            high = low + draw.get("choices", high - low)
            drawn = torch.randint(low, high, shape, dtype=kwargs.get("dtype"), **place)
        else:
            drawn = torch.randn(shape, dtype=torch.float32, **place)
            drawn.mul_(draw["scale"]).add_(draw["offset"])
        return drawn.to(torch.empty(0).device)


def _place(elements, seed):
    # One seed gives different numbers on a CPU and a GPU. Use a GPU only for large tensors, as scoring did.
    device = torch.empty(0).device if elements > 2**20 else torch.device("cpu")
    if device.type == "meta":
        return dict(device=device)
    if device.type == "cpu" and elements > 2**20 and torch.cuda.is_available():
        device = torch.device("cuda")
    return dict(device=device, generator=torch.Generator(device).manual_seed(seed))
"""
