"""Carry out a task in a worker: prepare its probe once, then run each program on it."""

import functools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from kernelmut.errors import BaselineError
from kernelmut.execution import readings
from kernelmut.execution.arena import RED_ZONE, ArenaFull
from kernelmut.execution.bench import Bench, Judge, Run
from kernelmut.execution.judges import Oracle, operator_scale, protocol_judge
from kernelmut.execution.loading import describe_error, load
from kernelmut.execution.messages import (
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

_SPARE_BYTES = 2 * 2**20
"""Room for small allocations, and for a mutant that allocates somewhat more than the original."""
_LARGEST_KEPT_BYTES = 16 * 2**20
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

    def run(self, task: ProbeTask) -> Iterator[Ready | Refusal | Result]:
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
        for program in task.programs if judge else ():
            try:
                run = self._bench.run(self._launcher(task, program), judge, limit)
            except ArenaFull:
                run = Run(Outcome.UNSUPPORTED, detail="it allocates far more than the original")
            yield Result(program.key, *run._replace(readings=run.readings and arrange(run.readings)))
            if run.worker_lost:
                return

    def _place(self, task: ProbeTask) -> tuple[float, _Prepared | None]:
        """Put the inputs in an arena that is large enough for the original, and derive the time limit."""
        substrate, probe = task.subject.substrate, task.probe
        layouts = blank_inputs(substrate, probe, "meta")
        size = sum(layout.nbytes + 2 * RED_ZONE for layout in layouts)
        kept = self._kept.get(probe.recipe)
        if kept is None and size <= _LARGEST_KEPT_BYTES:
            kept = self._kept[probe.recipe] = _Prepared(draw_inputs(substrate, probe, self._device))

        def write(inputs: Sequence[torch.Tensor]) -> None:
            if kept is None:
                draw_into(inputs, substrate, probe)
            else:
                for tensor, pristine in zip(inputs, kept.inputs, strict=True):
                    tensor.copy_(pristine)

        def load_into(capacity: int) -> None:
            self._bench.load(layouts, write, keyword_options(substrate, probe), capacity, task.memory)

        sizes = (str(probe.sizes), task.specialised)
        if sizes in self._needs:
            load_into(self._needs[sizes][0])
        while sizes not in self._needs:
            load_into(size + _SPARE_BYTES)
            try:
                self._run_original(task, None, _LOADING_SECONDS)
            except ArenaFull as full:
                size = full.needed
                continue
            least = _LEAST_GPU_SECONDS if self._bench.on_gpu else _LEAST_INTERPRETER_SECONDS
            self._needs[sizes] = size + _SPARE_BYTES, max(least, _SLOWDOWN_LIMIT * self._bench.last_seconds)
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
        run = self._bench.run(self._launcher(task, task.subject.original), judge, limit)
        if run.outcome != Outcome.FINISHED:
            raise BaselineError(f"the unmutated code fails ({run.outcome}): {run.detail}")
        return run

    def _launcher(self, task: ProbeTask, program: Program) -> Callable[..., object]:
        """A mutant that fails on import does so when it is run."""
        name = task.subject.substrate.launcher
        try:
            launcher: Callable[..., object] = getattr(self._module(task, program), name)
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
