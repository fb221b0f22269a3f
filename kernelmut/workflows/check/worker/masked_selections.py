"""Notice a probe whose sizes leave a top-k fewer candidates than it selects."""

from typing import Any

import torch

from kernelmut.worker.low_bit import is_code
from kernelmut.worker.oracle.arithmetic import operator_name
from kernelmut.worker.oracle.exact import Reference
from kernelmut.worker.torch_compat.dispatch import EagerDispatchMode

TOO_FEW_CANDIDATES = "the reference's top-k selects entries that it has masked out"


def selects_masked_entries(reference: Reference) -> bool:
    """Whether a top-k returns a -inf that the reference itself put there, as in grouped expert routing."""
    if any(map(_has_minus_infinity, reference.inputs)):
        return False
    with (watching := _Watching()):
        reference.in_working_dtype()
    return watching.found


def _has_minus_infinity(x: torch.Tensor) -> bool:
    return x.is_floating_point() and not is_code(x.dtype) and bool(x.isneginf().any())


class _Watching(EagerDispatchMode):
    found = False

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **kwargs or {})
        self.found |= operator_name(func) == "topk" and _has_minus_infinity(result[0])
        return result
