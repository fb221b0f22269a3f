"""Judge the indices of a sort, a top-k or an arg-max by the values that they point to."""

from collections.abc import Sequence

import torch

from kernelmut.worker.low_bit import computable, is_code
from kernelmut.worker.oracle.choices import ChoiceKind
from kernelmut.worker.oracle.exact import flatten_outputs
from kernelmut.worker.oracle.measures import distance_between
from kernelmut.worker.oracle.reach import ExactChoice


class IndexSelection:
    """A sort, top-k or arg-max of the reference, whose indices are one of its outputs."""

    def __init__(self, number: int, exact: ExactChoice) -> None:
        parameters, x = exact.choice.parameters, computable(exact.choice.operand)
        self.number = number
        """The position of this selection among the reference's choices."""
        self.is_ordered = bool(parameters.get("sorted", True))
        self.dim = parameters["dim"] or 0
        self._operand = x.flatten() if parameters["dim"] is None else x
        self._reach = exact.reach.at(exact.choice).reshape(self._operand.shape)
        shape = [-1 if axis == self.dim % x.dim() else size for axis, size in enumerate(self._operand.shape)]
        self._indices = flatten_outputs(exact.result)[-1].reshape(shape)
        self._is_loose = torch.zeros_like(self._indices, dtype=torch.bool).any(self.dim, keepdim=True)
        """For each row, whether an earlier choice that is open changes the values to select from."""

    @property
    def shape(self) -> torch.Size:
        return self._indices.shape

    @property
    def has_open_rows(self) -> bool:
        """Whether some row may hold any indices, since it has a NaN or an earlier choice changes it."""
        return bool(self._is_loose.any() or self._operand.isnan().any())

    def note(self, operand: torch.Tensor) -> None:
        """Take account of the operand in another correct run."""
        change = distance_between(operand.double().reshape(self._operand.shape), self._operand.double())
        self._is_loose |= (2 * change > self._reach).any(self.dim, keepdim=True)

    def settled(self, output: torch.Tensor) -> torch.Tensor:
        """The output, with the exact indices in each row whose own are right.

        They are right if they are distinct, and each points to a value within reach of the one at its place.
        A row with a NaN has no order, and is not judged.
        """
        given = output.reshape(self._indices.shape).long()
        indices = self._in_range(given)
        picked, right = (self._operand.gather(self.dim, each) for each in (indices, self._indices))
        reach = self._reach.gather(self.dim, indices) + self._reach.gather(self.dim, self._indices)
        is_near = picked == right if is_code(picked.dtype) else distance_between(picked, right) <= reach
        is_right = ((is_near | self._is_loose) & (indices == given)).all(self.dim, keepdim=True)
        is_right &= (given.sort(self.dim).values.diff(dim=self.dim) != 0).all(self.dim, keepdim=True)
        is_right |= self._operand.isnan().any(self.dim, keepdim=True)
        return torch.where(is_right, self._indices, given).to(output.dtype).reshape(output.shape)

    def in_exact_order(self, outputs: Sequence[torch.Tensor], at: int) -> list[torch.Tensor]:
        """Reorder the indices of an unsorted top-k, which are output `at`, as the exact run has them.

        Every output of the same shape, such as the weights, is reordered with them.
        """
        shape = self._indices.shape

        def order(indices: torch.Tensor) -> torch.Tensor:
            return self._operand.gather(self.dim, indices).argsort(dim=self.dim, stable=True)

        ranks = order(self._indices).argsort(dim=self.dim)
        places = order(self._in_range(outputs[at].reshape(shape).long())).gather(self.dim, ranks)
        return [
            computable(y).reshape(shape).gather(self.dim, places).reshape(y.shape).to(y.dtype)
            if y.shape == outputs[at].shape
            else y
            for y in outputs
        ]

    def _in_range(self, indices: torch.Tensor) -> torch.Tensor:
        return indices.clamp(0, self._operand.shape[self.dim] - 1)


def selections_of(choices: Sequence[ExactChoice], exact: Sequence[torch.Tensor]) -> dict[int, IndexSelection]:
    """The selection behind each output that holds a selection's indices, by the output's position."""
    return {
        at: IndexSelection(number, each)
        for number, each in enumerate(choices)
        if each.choice.kind == ChoiceKind.SELECTION
        and each.choice.operand.dim()
        and "dim" in each.choice.parameters
        and not each.choice.name.startswith("cum")
        for at, y in enumerate(exact)
        if holds_indices(y, flatten_outputs(each.result)[-1])
    }


def holds_indices(output: torch.Tensor, indices: torch.Tensor) -> bool:
    """Whether an output is these indices, in any shape and integer dtype."""
    is_integer = is_code(output.dtype) and not output.is_floating_point() and output.dtype != torch.bool
    return is_integer and output.numel() > 0 and torch.equal(output.flatten().long(), indices.flatten())
