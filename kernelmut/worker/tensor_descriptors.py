"""The contract of Triton's tensor descriptors (TMA): a tensor's address and rows are aligned to 16 bytes.

A GPU does not check this for `tl.make_tensor_descriptor`, and silently reads other elements. A wrong result
on such a tensor therefore shows no fault in the kernel.
"""

import ast
from collections.abc import Iterable

import torch

UNALIGNED_ROWS = "its tensor descriptors need contiguous rows that are aligned to 16 bytes"
_ALIGNMENT = 16
_MAKERS = ("make_tensor_descriptor", "_experimental_make_tensor_descriptor", "TensorDescriptor")


def mentions_descriptors(nodes: Iterable[ast.AST]) -> bool:
    """Whether this code makes tensor descriptors, in a kernel or on the host."""
    return any(getattr(node, "attr", getattr(node, "id", None)) in _MAKERS for node in nodes)


def has_unaligned_rows(arguments: Iterable[object]) -> bool:
    """Whether a launch has a tensor of two or more axes that no descriptor could describe."""
    return any(
        x.stride(-1) != 1
        or any(step * x.element_size() % _ALIGNMENT for step in (x.storage_offset(), *x.stride()[:-1]))
        for x in arguments
        if isinstance(x, torch.Tensor) and x.dim() > 1
    )
