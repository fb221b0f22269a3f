"""Run a lowered model in which one kernel call is mutated.

Only that call runs in the arena, on copies of its arguments. The steps before the call run once for all of
its mutants, and the steps after it run again for each mutant.
"""

import functools
import time
from collections.abc import Mapping, Sequence
from typing import Any

import torch

from kernelmut.matrix.rows import Memory
from kernelmut.worker.execution.batches import BatchExecutor, ProgramRun
from kernelmut.worker.launcher_calls import Launcher
from kernelmut.worker.lowering.tape import Launchers, Playback, Tape
from kernelmut.worker.memory.arena import AllocatingIn, red_zone
from kernelmut.worker.memory.fresh import reach_of
from kernelmut.worker.oracle.comparers import OutputComparer
from kernelmut.worker.torch_compat.dispatch import without_innermost_mode

_LARGEST_SMALL_ARENA = 2**30
_STEPS_WORTH_A_WAIT = 40
"""The number of launches that cost about as much as one wait for the device."""


class ModelCallExecutor:
    """Runs mutants of a lowered model on one probe.

    It is fastest if the mutants are sorted by the position of their call in the forward pass.
    """

    def __init__(
        self,
        executor: BatchExecutor,
        tape: Tape,
        launchers: Launchers,
        inputs: Sequence[torch.Tensor],
        memory: Memory,
        call_sites: Sequence[str],
        *,
        costly: bool,
    ) -> None:
        """Size the arena for the calls in `call_sites`.

        A mutated call that gives the original's result need not run the remaining steps. Checking for that
        costs a wait, so it is done only if many steps remain or the model is `costly`.
        """
        self._executor, self._tape, self._launchers, self._memory = executor, tape, launchers, memory
        self._inputs, self._costly = inputs, costly
        arena = executor.arena
        needed = arena.in_whole_pages(max(map(self._room_for, call_sites), default=1))
        self.small = needed <= _LARGEST_SMALL_ARENA
        # Mapping an arena is slow, and so is checking one that is far too large.
        self._capacity = arena.capacity if needed <= arena.capacity <= 2 * needed + 2**28 else needed
        self._load([], {})
        self._most_for: dict[str | None, int] = {
            site: max(_LARGEST_SMALL_ARENA, 2 * self._room_for(site)) for site in call_sites
        }
        """The most bytes that a mutant may allocate, by call site.

        Each limit depends only on that call, so a result does not depend on the other mutants in the job.
        """
        self._most_for[None] = max(self._most_for.values(), default=_LARGEST_SMALL_ARENA)
        self._prefix = self._start()
        self._seated: str | None = None
        self._outputs: list[torch.Tensor] | None = None
        self._unchanged: torch.Tensor | None = None

    def time_original(self) -> float:
        """The seconds of an unmutated pass. On a GPU an untimed pass first loads the binaries."""
        for _ in range(1 + self._executor.on_gpu):
            started, self._outputs = time.perf_counter(), None
            self._original_outputs()
            self._executor.wait(float("inf"))
        return time.perf_counter() - started

    def run(
        self,
        launches: Sequence[tuple[str | None, Launcher | None, OutputComparer]],
        limit: float,
        *,
        digests: bool = False,
    ) -> list[ProgramRun]:
        """Run the model once for each `(call site, mutated launcher, comparer)` in `launches`.

        For the original model, the call site and the launcher are None.
        """
        steps = [functools.partial(self._step, *launch, limit, digests) for launch in launches]
        readings = max(judge.readings for *_, judge in launches)
        while True:
            runs = self._executor.run_steps(steps, readings, limit)
            needs = zip((run.needed_bytes or 0 for run in runs), launches, strict=False)
            needed = max((size for size, (site, *_) in needs if size <= self._most_for[site]), default=0)
            if not needed:
                return runs
            # Grow the arena and retry. The estimate omits what the interpreter allocates at a launch, and
            # whatever a mutant allocates beyond the original.
            self._capacity, self._seated = needed + min(needed, 2**28), None
            self._load([], {})

    def _step(
        self,
        site: str | None,
        launcher: Launcher | None,
        judge: OutputComparer,
        limit: float,
        digests: bool,
        slot: int,
    ) -> ProgramRun:
        if site and launcher:
            self._seat(site)
            whole: Launcher = functools.partial(self._mutated, launcher, limit)
        else:
            whole = functools.partial(self._original, slot)
        return self._executor.launch(whole, judge, limit if digests else None, slot)

    def _mutated(self, launcher: Launcher, limit: float, *inputs: torch.Tensor, **options: object) -> object:
        result = launcher(*inputs, **options)
        [made] = self._tape.steps[self._prefix.position].makes
        like = self._tape.layouts[made]
        if not isinstance(result, torch.Tensor) or (result.shape, result.dtype) != (like.shape, like.dtype):
            return ()
        with without_innermost_mode():
            if result.stride() != like.stride():
                result = result.new_empty_strided(like.shape, like.stride()).copy_(result)
            if self._unchanged is not None:
                self._executor.wait(limit)
                if torch.equal(result, self._unchanged):
                    return self._original_outputs()
            return self._prefix.finish_from(result)

    def _original(self, slot: int, *_: object, **__: object) -> object:
        with without_innermost_mode():
            if self._memory == Memory.ZEROS or not self.small:
                return self._original_outputs()
            # Run every call of the original on hostile memory too. Otherwise a mutant might be blamed for a
            # failure that the original shares.
            self._seated = None
            return self._start(lambda name: functools.partial(self._guarded, name, slot)).finish()

    def _guarded(self, name: str, slot: int, *tensors: torch.Tensor, **options: object) -> torch.Tensor:
        self._load(tensors, options)
        with AllocatingIn(self._executor.arena):
            result = self._launchers(name)(*self._executor.inputs, **options)
        result = result.clone()
        self._executor.end_run(slot)
        return result

    def _original_outputs(self) -> list[torch.Tensor]:
        self._outputs = self._outputs or self._start().finish()
        return self._outputs

    def _seat(self, site: str) -> None:
        if site == self._seated:
            return
        position, self._unchanged = self._tape.calls[site], None
        if position < self._prefix.position:
            self._prefix = self._start()
        self._prefix.advance(position)
        step, arguments = self._tape.steps[position], self._prefix.arguments
        if self._costly or len(self._tape.steps) - position > _STEPS_WORTH_A_WAIT:
            self._unchanged = self._launchers(str(step.substrate))(*arguments, **step.kwargs)
        self._load(arguments, step.kwargs)
        self._executor.arena.usable = min(self._executor.arena.capacity, self._most_for[site])
        self._seated = site

    def _load(self, tensors: Sequence[torch.Tensor], options: Mapping[str, Any]) -> None:
        def write(copies: Sequence[torch.Tensor]) -> None:
            for copy, tensor in zip(copies, tensors, strict=True):
                _span(copy).copy_(_span(tensor))

        self._executor.load(tensors, write, options, self._capacity, self._memory, small=self.small)

    def _start(self, launchers: Launchers | None = None) -> Playback:
        return Playback.of(
            self._tape, launchers or self._launchers, self._executor.arena.device, self._inputs
        )

    def _room_for(self, site: str) -> int:
        step = self._tape.steps[self._tape.calls[site]]
        sizes = [*(_span(self._tape.layouts[slot]).nbytes for slot in step.reads), *step.allocations]
        gap = red_zone(max(sizes))
        return sum(sizes) + gap * (len(sizes) + 2)


def _span(tensor: torch.Tensor) -> torch.Tensor:
    """A flat view from a tensor's first element to its last, with whatever lies in its gaps."""
    return tensor.as_strided((reach_of(tensor) + 1,), (1,))
