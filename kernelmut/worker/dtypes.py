"""The names under which schemas and messages refer to dtypes."""

import torch


def dtype_name(dtype: torch.dtype) -> str:
    """A dtype's name in the module `torch`, such as `float16`."""
    return str(dtype).removeprefix("torch.")
