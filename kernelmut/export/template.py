"""The code of a hidden test file, with a place for its problem and one for its tests."""

TEMPLATE = """
import math
import os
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
    problem = dict(__name__="problem", __file__=str(path))
    exec(compile(path.read_bytes(), str(path), "exec"), problem)
    with _Replacing(draws) as replacing:
        arguments = list(problem["get_inputs"]())
    if replacing.left:
        raise ValueError("get_inputs() makes fewer draws than these tests were written for")
    return arguments


class _Replacing(torch.overrides.TorchFunctionMode):
    def __init__(self, draws):
        super().__init__()
        self.left = list(draws)

    def __torch_function__(self, func, types, args=(), kwargs=None):
        kwargs = kwargs or dict()
        if func not in (torch.rand, torch.randn, torch.randint) or kwargs.get("generator"):
            return func(*args, **kwargs)
        if not self.left or ("scale" in self.left[0]) == (func is torch.randint):
            raise ValueError("get_inputs() makes other draws than these tests were written for")
        draw = self.left.pop(0)
        shape = kwargs["size"] if "size" in kwargs else args if isinstance(args[-1], int) else args[-1]
        shape = [new or old for new, old in zip(draw.get("sizes", shape), shape, strict=True)]
        # A small tensor is drawn on the CPU, so that it has the same values on every device.
        default_device = torch.empty(0).device
        device = default_device if math.prod(shape) > 2**20 else "cpu"
        torch.manual_seed(draw["seed"])
        if func is torch.randint:
            bounds = [n for n in (0, kwargs.get("low"), *args, kwargs.get("high")) if isinstance(n, int)]
            low, high = bounds[-2:]
            high = low + draw.get("choices", high - low)
            drawn = torch.randint(low, high, shape, device=device, dtype=kwargs.get("dtype"))
        else:
            drawn = torch.randn(shape, device=device, dtype=torch.float32)
            drawn.mul_(draw["scale"]).add_(draw["offset"])
        return drawn.to(default_device)
"""
