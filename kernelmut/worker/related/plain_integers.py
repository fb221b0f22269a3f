"""Tell integer tensors that are plain data, such as packed codes, from those that may refer to something."""

import re

import torch

from kernelmut.worker.related.roles import Arguments

_LEAST_FOR_A_RANGE, _LEAST_FOR_AN_ORDER = 3, 8
_PACKED = re.compile(r"q_?(weight|zeros)|packed")


def spans_its_dtype(x: torch.Tensor) -> bool:
    """Whether a tensor's integers cover much of their dtype's range, as quantised or packed codes do."""
    low, high, info = int(x.min()), int(x.max()), torch.iinfo(x.dtype)
    is_wide = high - low > (info.max - info.min) // 4
    return x.numel() >= _LEAST_FOR_A_RANGE and is_wide and (low < 0 or x.itemsize > 2)


def holds_data(name: str, x: torch.Tensor, arguments: Arguments) -> bool:
    """Whether a tensor's integers are codes or plain numbers, which can refer to none of these arguments."""
    x = x.flatten()
    if len(x) < _LEAST_FOR_AN_ORDER or (x[1:] >= x[:-1]).all():
        return False
    sizes = [each.numel() if isinstance(each, torch.Tensor) else each for each in arguments.values()]
    is_out_of_range = len(x[x < 0].unique()) > 2 or int(x.max()) > max(2**16, *sizes)
    return spans_its_dtype(x) or is_out_of_range or bool(_PACKED.search(name))
