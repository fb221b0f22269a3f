"""Replace what a candidate's kernels write with noise, to test whether its result depends on them.

If the result is still right, the kernels did not compute it. Kernel writes are found by checksums: memory
that changes between two PyTorch operators was written by a kernel, whatever its language.
"""

import gc
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import torch

from kernelmut.worker.execution.candidate import CandidateExecutor, Checksum
from kernelmut.worker.memory.fresh import bytes_of, is_capturing
from kernelmut.worker.torch_compat.dispatch import EagerDispatchMode, without_any_mode
from kernelmut.worker.torch_compat.trees import tree_leaves
from kernelmut.worker.triton_backend.launches import unobserved
from kernelmut.workflows.check.worker.outputs import as_real

Noise = tuple[float, float]
NOISES: tuple[Noise, ...] = ((-1e4, 1e4), (-1e-3, 1e-3), (-1e4, 0.0))
"""The ranges that the noise is drawn from.

There are several, since a result that saturates may stay right under one range. The noise is finite, since
NaN would get through a multiplication by zero, and make an unused kernel output seem to matter.
"""


class OutputPoisoner(EagerDispatchMode):
    """A dispatch mode that replaces what a kernel wrote with noise, before anything reads it.

    Data that a kernel only copied is left alone. With `scrambles`, the results of PyTorch's operators become
    noise too. A kernel that changes nothing on real values, such as a wide clamp, then has something to
    change.
    """

    def __init__(
        self, executor: CandidateExecutor, inputs: Sequence[torch.Tensor], noise: Noise, *, scrambles: bool
    ) -> None:
        super().__init__()
        self._executor, self._noise, self._scrambles = executor, noise, scrambles
        self._generator = torch.Generator(executor.device).manual_seed(0)
        self._known: dict[tuple[int, int], Checksum] = {}
        """The checksum of each storage when PyTorch last touched it."""
        self._of_pytorch: set[Checksum] = set()
        self.writes = self.copies = 0
        """How many storages were poisoned, and how many a kernel only filled with a copy."""
        self.has_poisoned_state = False
        """Whether a storage from before the call was poisoned, so that later calls may be wrong."""
        with without_any_mode(), unobserved():
            self._record(self._live_tensors())
            self._old = set(self._known) - set(map(_place, inputs))
            self._of_inputs = set(self._executor.checksums(self._on_device(inputs)))

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if is_capturing(self._executor.device):
            return func(*args, **kwargs)
        name, operands = func.overloadpacket.__name__, self._on_device([args, kwargs])
        if func.is_view and name != "lift_fresh":
            # Some views, such as `reshape`, copy when they must.
            result = func(*args, **kwargs)
            if set(map(_place, self._on_device(result))) <= set(map(_place, operands)):
                return result
        reads = not (name.endswith("_like") or name.startswith("new_") or name == "lift_fresh")
        with without_any_mode(), unobserved():
            self._inspect(operands if reads else (), is_result=False)
        result = func(*args, **kwargs)
        with without_any_mode(), unobserved():
            made = self._on_device([result, operands if func._schema.is_mutable else ()])
            if self._scrambles and reads and any(x.is_floating_point() for x in operands):
                self._scramble(self._on_device(result))
            self._of_pytorch.update(self._record(made))
        return result

    def finish(self, outputs: Sequence[torch.Tensor]) -> None:
        with without_any_mode(), unobserved():
            self._inspect(self._on_device(outputs), is_result=True)

    def before_graph(self) -> None:
        """Poison all kernel writes so far, since the CUDA graph about to run may read any tensor."""
        with without_any_mode(), unobserved():
            self._inspect(self._live_tensors(), is_result=False)

    def after_graph(self) -> None:
        with without_any_mode(), unobserved():
            self._of_pytorch.update(self._record(self._live_tensors()))

    def _inspect(self, tensors: Iterable[torch.Tensor], *, is_result: bool) -> None:
        distinct = list({_place(x): x for x in tensors}.values())
        for x, now in zip(distinct, self._executor.checksums(distinct), strict=True):
            if self._known.get(_place(x)) == now:
                continue
            # A copy of an input counts as the kernel's work only if it is returned. A copy of what PyTorch
            # computed never counts.
            if not is_result if now in self._of_inputs else now in self._of_pytorch:
                self.copies += 1
                self._known[_place(x)] = now
                continue
            self.writes += 1
            self.has_poisoned_state |= _place(x) in self._old
            elements = _elements_of(x)
            if not elements.is_floating_point():
                elements.zero_()  # It is a safe index.
            else:
                self._fill_with_noise(elements)
            self._record([x])

    def _scramble(self, results: Iterable[torch.Tensor]) -> None:
        for elements in map(_elements_of, results):
            if elements.is_floating_point():
                self._fill_with_noise(elements)

    def _fill_with_noise(self, elements: torch.Tensor) -> None:
        if elements.element_size() == 1:
            elements.view(torch.uint8).random_(generator=self._generator)
        else:
            elements.uniform_(*self._noise, generator=self._generator)

    def _record(self, tensors: Iterable[torch.Tensor]) -> list[Checksum]:
        distinct = {_place(x): x for x in tensors}
        sums = self._executor.checksums(list(distinct.values()))
        self._known |= zip(distinct, sums, strict=True)
        return sums

    def _on_device(self, nested: object) -> list[torch.Tensor]:
        return list(filter(self._is_in_memory, tree_leaves(nested)))

    def _is_in_memory(self, x: Any) -> bool:
        return (
            type(x) in (torch.Tensor, torch.nn.Parameter)
            and x.device.type == self._executor.device.type
            and x.layout == torch.strided
            and x.numel() > 0
            and x.data_ptr() != 0
        )

    def _live_tensors(self) -> Iterator[torch.Tensor]:
        """Every live tensor outside the arena.

        The arena's tensors are skipped, since they may be unmapped.
        """
        found = filter(self._is_in_memory, gc.get_objects())
        return (x for x in found if not self._executor.arena.has_mapped(x))


def _place(x: torch.Tensor) -> tuple[int, int]:
    storage = x.untyped_storage()
    return storage.data_ptr(), storage.nbytes()


def _elements_of(x: torch.Tensor) -> torch.Tensor:
    """A tensor's whole storage, as a flat tensor of its dtype. Complex elements become pairs of reals."""
    raw = bytes_of(x)
    return as_real(raw[: len(raw) // x.element_size() * x.element_size()].view(x.dtype))
