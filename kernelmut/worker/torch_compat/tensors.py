"""The private parts of tensors and modules."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

# On a GPU, `_foreach_copy_` raises for the rarer dtypes, such as uint32.
_COPIED_TOGETHER = (torch.float16, torch.bfloat16, torch.float32, torch.float64, torch.int32, torch.int64)


class Tables(NamedTuple):
    """The dictionaries in which one module keeps its tensors."""

    parameters: dict[str, Any]
    buffers: dict[str, Any]
    attributes: dict[str, Any]


def tables_of(module: torch.nn.Module) -> Tables:
    """A module's own dictionaries of tensors. Editing them changes the module without running its hooks."""
    return Tables(module._parameters, module._buffers, vars(module))


def repack_weights(layer: torch.nn.RNNBase) -> None:
    """Put a recurrent layer's weights in the one buffer that cuDNN wants. It fails under a dispatch mode."""
    layer._init_flat_weights()


def write_count(tensor: torch.Tensor) -> int:
    """A number that rises whenever an operator writes to this tensor."""
    return int(tensor._version)


def unfused_attention(*args: Any, **options: Any) -> tuple[torch.Tensor, torch.Tensor]:
    """`scaled_dot_product_attention` from plain operators. Returns its output and its weights."""
    output, weights = torch.ops.aten._scaled_dot_product_attention_math(*args, **options)
    return output, weights


def copy_all(targets: Sequence[torch.Tensor], sources: Sequence[torch.Tensor]) -> None:
    """Copy each source to its target, in as few launches as possible."""
    if targets and all(target.dtype in _COPIED_TOGETHER for target in targets):
        torch._foreach_copy_(list(targets), list(sources))
        return
    for target, source in zip(targets, sources, strict=True):
        target.copy_(source)
