"""Judge the indices of a sort, a top-k or an arg-max by the values that they point to."""

import math
from typing import Any, NamedTuple

import torch

from kernelmut.worker.oracle.arithmetic import operator_name
from kernelmut.worker.oracle.exact import Reference, flatten_outputs
from kernelmut.worker.oracle.perturbation import SELECTIONS, reach_of, under
from kernelmut.worker.torch_compat.dispatch import EagerDispatchMode, parameters_of


class IndexSelection(NamedTuple):
    """A sort, top-k or arg-max of the reference: its operand, its axis and the indices that it chose."""

    operand: torch.Tensor
    dim: int
    indices: torch.Tensor
    """The chosen indices, with as many axes as the operand."""
    is_ordered: bool

    def gap(self, output: torch.Tensor, width: float) -> float:
        """The largest difference between the values that `output` selects and the right ones.

        It is scaled so that 1 is the most that a relative error of `width` explains.
        """
        indices = output.reshape(self.indices.shape).long()
        is_outside = ((indices < 0) | (indices >= self.operand.shape[self.dim])).any()
        if is_outside or (indices.sort(self.dim).values.diff(dim=self.dim) == 0).any():
            return math.inf
        picked, right = (self.operand.gather(self.dim, each) for each in (indices, self.indices))
        if not self.is_ordered:
            picked, right = (each.sort(self.dim).values for each in (picked, right))
        # Both of two nearly tied values may be off by that much, hence the factor of 2.
        reach = 2 * reach_of(self.operand, width).gather(self.dim, self.indices)
        gaps = (picked - right).abs() / (reach + torch.finfo(torch.float32).tiny)
        are_same = (picked == right) | (picked.isnan() & right.isnan())
        return float(gaps.nan_to_num(math.inf).masked_fill(are_same, 0).max())


def selections_of(reference: Reference) -> dict[int, IndexSelection]:
    """The selection behind each output that holds the indices of a sort, top-k or arg-max over floats.

    The keys are positions among the outputs.
    """
    recording = _Recording()
    outputs = under(recording, reference).exact()
    return {
        at: each
        for at, y in enumerate(outputs)
        for each in recording.selections
        if not y.is_floating_point() and torch.equal(y.flatten().long(), each.indices.flatten())
    }


class _Recording(EagerDispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self.selections: list[IndexSelection] = []

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **kwargs or {})
        if operator_name(func) not in SELECTIONS or not (args[0].is_floating_point() and args[0].numel() > 1):
            return result
        parameters, indices = parameters_of(func), flatten_outputs(result)[-1]
        given = {each.name: each.default_value for each in parameters}
        given |= dict(zip(given, args, strict=False)) | (kwargs or {})
        if "dim" in given and not indices.is_floating_point() and indices.numel():
            x, dim = (args[0].flatten(), 0) if given["dim"] is None else (args[0], given["dim"])
            shape = [-1 if axis == dim % x.dim() else size for axis, size in enumerate(x.shape)]
            self.selections.append(
                IndexSelection(
                    x.detach().clone(), dim, indices.reshape(shape).clone(), given.get("sorted", True)
                )
            )
        return result
