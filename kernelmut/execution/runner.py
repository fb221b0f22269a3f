"""Carry out a task in a worker: prepare its probe once, then run each program on it."""

import functools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from kernelmut.errors import BaselineError
from kernelmut.execution import readings
from kernelmut.execution.arena import red_zone
from kernelmut.execution.bench import Bench, Judge, Launcher, Run
from kernelmut.execution.judges import Oracle, operator_scale, protocol_judge
from kernelmut.execution.loading import describe_error, load
from kernelmut.execution.messages import (
    LARGEST_BATCH,
    Gate,
    OracleTask,
    ProbeTask,
    Program,
    ProtocolTask,
    Ready,
    Refusal,
    Result,
    Subject,
)
from kernelmut.matrix.rows import Outcome
from kernelmut.oracle.allowance import Allowance
from kernelmut.oracle.exact import Reference
from kernelmut.probe.draw import blank_inputs, draw_inputs, draw_into, keyword_options

_LARGEST_KEPT_BYTES = 32 * 2**20
_SLOWDOWN_LIMIT = 50
_LEAST_GPU_SECONDS = 3.0
_LEAST_INTERPRETER_SECONDS = 10.0
_LOADING_SECONDS = 60.0
"""On a GPU the worker times the kernels itself, so the run only has to notice a launcher that hangs."""


@dataclass
class _Prepared:
    """What is kept of a small probe from one task to the next."""

    inputs: list[torch.Tensor]
    oracle: Oracle | None = None


class Runner:
    def __init__(self, device: torch.device, memory: int | None = None) -> None:
        self._device = device
        self._bench = Bench(device, memory)
        self._subject: Subject | None = None
        self._modules: dict[tuple[int, bool], Any] = {}
        self._kept: dict[str, _Prepared] = {}
        self._needs: dict[tuple[str, bool], tuple[int, float]] = {}
        """By sizes: the arena's capacity, and the time limit."""
        self._scale: float | None = None

    def run(self, task: ProbeTask) -> Iterator[Ready | Refusal | list[Result]]:
        if task.subject != self._subject:
            self._subject, self._scale = task.subject, None
            for cache in (self._modules, self._kept, self._needs):
                cache.clear()
        try:
            limit, kept = self._place(task)
            judge, gate, arrange = self._judge(task, limit, kept)
        except (torch.OutOfMemoryError, MemoryError) as error:
            yield Refusal(describe_error(error), out_of_memory=True)
            return
        except Exception as error:
            yield Refusal(str(error) if isinstance(error, BaselineError) else describe_error(error))
            return
        yield Ready(limit + _LOADING_SECONDS if self._bench.on_gpu else limit, gate)
        programs, step = task.programs if judge else (), LARGEST_BATCH if task.batched and kept else 1
        for batch in (programs[start : start + step] for start in range(0, len(programs), step)):
            runs = self._bench.run([self._launcher(task, program) for program in batch], judge, limit)
            yield [
                Result(key, run.outcome, run.stray_write, arrange(run.readings), run.detail, run.worker_lost)
                for (key, _), run in zip(batch, runs, strict=False)
            ]
            if runs[0].worker_lost:
                return

    def _place(self, task: ProbeTask) -> tuple[float, _Prepared | None]:
        """Put the inputs in an arena that is large enough for the original, and derive the time limit."""
        substrate, probe = task.subject.substrate, task.probe
        layouts = blank_inputs(substrate, probe, "meta")
        size = sum(layout.nbytes for layout in layouts)
        kept = None
        if size <= _LARGEST_KEPT_BYTES and not task.specialised:
            if (recipe := probe.recipe) not in self._kept:
                self._kept[recipe] = _Prepared(draw_inputs(substrate, probe, self._device))
            kept = self._kept[recipe]

        def write(inputs: Sequence[torch.Tensor]) -> None:
            if kept is None:
                draw_into(inputs, substrate, probe)
            else:
                for tensor, pristine in zip(inputs, kept.inputs, strict=True):
                    tensor.copy_(pristine)

        def load_into(capacity: int) -> None:
            options = keyword_options(substrate, probe)
            self._bench.load(layouts, write, options, capacity, task.memory, small=kept is not None)

        size += len(layouts) * red_zone(size)
        sizes = (str(probe.sizes), task.specialised)
        if sizes in self._needs:
            load_into(self._needs[sizes][0])
        while sizes not in self._needs:
            # Room for a mutant that allocates somewhat more than the original.
            capacity = size + 2 * red_zone(size)
            load_into(capacity)
            if needed := self._run_original(task, None, _LOADING_SECONDS).needed_bytes:
                size = needed
                continue
            least = _LEAST_GPU_SECONDS if self._bench.on_gpu else _LEAST_INTERPRETER_SECONDS
            self._needs[sizes] = capacity, max(least, _SLOWDOWN_LIMIT * self._bench.last_seconds)
        return self._needs[sizes][1], kept

    def _judge(
        self, task: ProbeTask, limit: float, kept: _Prepared | None
    ) -> tuple[Judge | None, Gate | None, Callable[[Sequence[float]], Sequence[float]]]:
        """How to judge the task's runs, its gate if asked for, and how to lay out their readings."""
        substrate = task.subject.substrate
        function = getattr(self._module(task, task.subject.original), substrate.reference)
        reference = Reference(function, substrate, self._bench.inputs, keyword_options(substrate, task.probe))
        if isinstance(task, ProtocolTask):
            judge, positions = protocol_judge(self._bench, reference, task.tf32_settings, task.comparisons)
            count = readings.margin_readings(len(task.comparisons))
            return judge, None, lambda found: [x for at in positions for x in found[at * count :][:count]]
        assert isinstance(task, OracleTask)
        oracle = (kept and kept.oracle) or Oracle(self._bench, reference)
        if kept:
            kept.oracle = oracle
        if task.allowance:
            return oracle.judge(task.allowance), None, list
        gate, allowance = self._gate(task, oracle, reference, limit)
        return None if gate.invalid else oracle.judge(allowance), gate, list

    def _gate(
        self, task: ProbeTask, oracle: Oracle, reference: Reference, limit: float
    ) -> tuple[Gate, Allowance]:
        if self._scale is None:
            self._scale = operator_scale(reference, task.subject.scale_probe)
        conditioning = oracle.conditioning(reference, task.probe, self._scale)
        # The original is judged with itself left out of the noise, or its own bug would excuse it.
        invalid, allowance = conditioning.why_invalid(), conditioning.allowance()
        if invalid:
            return Gate(invalid, conditioning.noise()), allowance
        run = self._run_original(task, oracle.judge(allowance), limit)
        error = run.readings[readings.ERROR]
        bug = None
        if run.readings[readings.WRONG]:
            bug = f"its error against fp64 is {error:.2g}, where rounding explains {allowance.rtol:.2g}"
        elif run.stray_write:
            bug = "it writes to its inputs or outside its own tensors"
        invalid, allowance = conditioning.why_invalid(error), conditioning.allowance(error)
        zeros_pass = None if invalid else oracle.passes_zeros(allowance)
        return Gate(invalid, conditioning.noise(error), *allowance, zeros_pass, bug), allowance

    def _run_original(self, task: ProbeTask, judge: Judge | None, limit: float) -> Run:
        """Without a judge it is only sized up, and running out of arena is no failure."""
        [run] = self._bench.run([self._launcher(task, task.subject.original)], judge, limit)
        if run.outcome != Outcome.FINISHED and (judge or not run.needed_bytes):
            raise BaselineError(f"the unmutated code fails ({run.outcome}): {run.detail}")
        return run

    def _launcher(self, task: ProbeTask, program: Program) -> Launcher:
        """A mutant that fails on import does so when it is run."""
        name = task.subject.substrate.launcher
        try:
            launcher: Launcher = getattr(self._module(task, program), name)
        except Exception as error:
            return functools.partial(_raise, error)
        return launcher

    def _module(self, task: ProbeTask, program: Program) -> Any:
        key = program.key, task.specialised
        if key not in self._modules:
            self._modules[key] = load(task.subject, program, specialised=task.specialised)
        return self._modules[key]


def _raise(error: Exception, *_: object, **__: object) -> None:
    raise error
