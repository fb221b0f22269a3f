"""What every guarded execution shares: an arena that holds the inputs, and a check for stray writes."""

from collections.abc import Callable, Sequence

import torch

from kernelmut.worker.memory.arena import Arena
from kernelmut.worker.oracle.comparers import measures_on

WriteInputs = Callable[[Sequence[torch.Tensor]], object]


class GuardedExecutor:
    """Holds one call's inputs in an arena, and finds any write outside the tensors that the call allocates.

    `BatchExecutor` runs many programs on one input, and `CandidateExecutor` one program on many.
    """

    def __init__(self, arena: Arena) -> None:
        self.arena, self.device = arena, arena.device
        self.on_gpu = self.device.type == "cuda"
        self.measures = measures_on(self.device)
        self.inputs: list[torch.Tensor] = []
        self._pristine: torch.Tensor | None = None

    def place(self, layouts: Sequence[torch.Tensor], write: WriteInputs, *, keep_copy: bool) -> torch.Tensor:
        """Allocate the inputs in a cleared arena, and fill them with `write`.

        Returns an int32 view of the arena from its start to the end of the last input.
        """
        self.inputs = [self.arena.allocate(layout) for layout in layouts]
        occupied = self.arena.keep_as_inputs()
        write(self.inputs)
        self._pristine = occupied.clone() if keep_copy else None
        return occupied

    def free_and_check(self, damage: torch.Tensor) -> None:
        """Free all but the inputs, and look for stray writes without waiting for the device.

        If `place` kept a copy of the inputs, any stray write is undone, and sets the int64 in `damage` to 1.
        Otherwise a checksum of the arena is added to `damage`, for the caller to compare.
        """
        arena = self.arena
        wiped = arena.release()
        if self._pristine is None:
            self.measures.checksum(damage, arena.words, arena.fill_word, wiped)
        else:
            self.measures.restore(damage, arena.words, self._pristine, arena.fill_word)

    def context_works(self) -> bool:
        """Whether CUDA can still be used. The text of an error does not say if it has broken the context."""
        try:
            if self.on_gpu:
                torch.cuda.synchronize()
        except RuntimeError:
            return False
        return True
