"""Carry out a task in a worker: prepare its probe once, then run each program on it."""

import dataclasses
import functools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from kernelmut.errors import BaselineError
from kernelmut.execution import readings
from kernelmut.execution.arena import red_zone
from kernelmut.execution.bench import Bench, Judge, Run, digest_of
from kernelmut.execution.calling import Launcher, as_probed
from kernelmut.execution.loading import describe_error, lacks_memory, load
from kernelmut.execution.messages import (
    LARGEST_BATCH,
    FunctionTask,
    Gate,
    OracleTask,
    ProbeTask,
    Program,
    ProtocolTask,
    Ready,
    Refusal,
    Result,
    Subject,
    Tier,
)
from kernelmut.execution.oracle_judge import Oracle, operator_scale
from kernelmut.execution.protocol_judge import ProtocolJudge
from kernelmut.execution.user_checks import load_check
from kernelmut.matrix.rows import Outcome
from kernelmut.oracle.allowance import Allowance
from kernelmut.oracle.exact import Reference
from kernelmut.probe.draw import blank_inputs, distinct_elements, draw_inputs, draw_into, keyword_options
from kernelmut.probe.pool import in_direction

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


class _Setup(NamedTuple):
    limit_seconds: float
    gate: Gate | None
    batch_size: int
    run_batch: Callable[[Sequence[tuple[int, Launcher]]], list[Run]]
    """Takes each program's key and launcher."""
    input_digest: str | None = None
    """Every run of a task finds the same inputs."""


class Runner:
    def __init__(self, device: torch.device, memory: int | None = None) -> None:
        self._device = device
        self._bench = Bench(device, memory)
        self._subject: Subject | None = None
        self._modules: dict[tuple[int, bool], Any] = {}
        self._kept: dict[str, _Prepared] = {}
        self._needs: dict[str, tuple[int, float]] = {}
        """By sizes: the arena's capacity, and the time limit."""
        self._ignore_tf32: set[str] = set()
        """The kinds of large input on which the reference gave the same bits at every TF32 setting."""
        self._scales: dict[bool, float] = {}
        """The operator's own, by whether the pass is backward."""

    def run(self, task: ProbeTask) -> Iterator[Ready | Refusal | list[Result]]:
        if task.subject != self._subject:
            self._subject = task.subject
            for cache in (self._modules, self._kept, self._needs, self._ignore_tf32, self._scales):
                cache.clear()
        try:
            limit, gate, step, run_batch, input_digest = self._prepare(task)
        except Exception as error:
            reason = str(error) if isinstance(error, BaselineError) else describe_error(error)
            yield Refusal(reason, out_of_memory=lacks_memory(error))
            return
        yield Ready(limit + _LOADING_SECONDS if self._bench.on_gpu else limit, gate, batched=step > 1)
        programs = () if gate and gate.invalid else task.programs
        for batch in (programs[start : start + step] for start in range(0, len(programs), step)):
            runs = run_batch([(program.key, self._launcher(task, program)) for program in batch])
            yield [
                Result(
                    key,
                    run.outcome,
                    run.stray_write,
                    run.readings,
                    run.detail,
                    run.worker_lost,
                    input_digest,
                    run.output_digest,
                )
                for (key, _), run in zip(batch, runs, strict=False)
            ]
            if runs[0].worker_lost:
                return

    def _prepare(self, task: ProbeTask) -> _Setup:
        if isinstance(task, FunctionTask):
            return self._prepare_check(task)
        limit, kept = self._place(task)
        step = LARGEST_BATCH if task.batched and kept else 1
        reference = self._reference(task)
        if isinstance(task, ProtocolTask):
            by_protocol = self._protocol_judge(task, reference, small=kept is not None)
            return _Setup(limit, None, step, lambda batch: by_protocol.run(batch, limit))
        assert isinstance(task, OracleTask)
        oracle = (kept and kept.oracle) or Oracle(self._bench, reference, task.probe.sampled_rows)
        if kept:
            kept.oracle = oracle
        gate, allowance = (
            (None, task.allowance) if task.allowance else self._gate(task, oracle, reference, limit)
        )
        judge = oracle.judge(allowance)

        def run_batch(batch: Sequence[tuple[int, Launcher]]) -> list[Run]:
            return self._bench.run([(each, judge) for _, each in batch], limit, digests=task.digests)

        return _Setup(limit, gate, step, run_batch, digest_of(self._bench.inputs) if task.digests else None)

    def _place(self, task: ProbeTask) -> tuple[float, _Prepared | None]:
        """Put the inputs in an arena that is large enough for the original, and derive the time limit."""
        substrate, probe = task.subject.substrate, task.probe
        layouts = blank_inputs(substrate, probe, "meta")
        size = sum(layout.untyped_storage().nbytes() for layout in layouts)
        kept = None
        if size <= _LARGEST_KEPT_BYTES and task.tier != Tier.LARGE:
            kept = self._kept.get(probe.recipe) or _Prepared(draw_inputs(substrate, probe, self._device))
            # The pool comes back for hostile memory and replays. A protocol's case does not.
            if isinstance(task, OracleTask):
                self._kept[probe.recipe] = kept

        def write(inputs: Sequence[torch.Tensor]) -> None:
            if kept is None:
                draw_into(inputs, substrate, probe)
            else:
                for tensor, pristine in zip(inputs, kept.inputs, strict=True):
                    distinct_elements(tensor).copy_(distinct_elements(pristine))

        def load_into(capacity: int) -> None:
            options = keyword_options(substrate, probe)
            self._bench.load(
                layouts, write, options, capacity, task.memory, small=kept is not None, repeats=probe.repeats
            )

        needs = f"{probe.form} {task.specialised}"
        size += len(layouts) * red_zone(size)
        return self._fit(
            needs, size, load_into, lambda: self._run_original(task, None, _LOADING_SECONDS)
        ), kept

    def _fit(
        self, needs: str, size: int, load_into: Callable[[int], None], original: Callable[[], Run]
    ) -> float:
        """Load an arena that just fits the original, which takes at least `size`. Returns the time limit."""
        if needs in self._needs:
            load_into(self._needs[needs][0])
            return self._needs[needs][1]

        def with_room(used: int) -> int:
            """For a mutant that allocates somewhat more than the original."""
            return arena.in_whole_pages(used + 2 * red_zone(used))

        # Mapping an arena is slow, and the one in place often turns out to be the right size.
        arena = self._bench.arena
        load_into(max(with_room(size), arena.capacity))
        while needed := original().needed_bytes:
            load_into(with_room(needed))
        least = _LEAST_GPU_SECONDS if self._bench.on_gpu else _LEAST_INTERPRETER_SECONDS
        capacity, limit = with_room(arena.most_used), max(least, _SLOWDOWN_LIMIT * self._bench.last_seconds)
        if capacity != arena.capacity:
            load_into(capacity)
        self._needs[needs] = capacity, limit
        return limit

    def _reference(self, task: ProbeTask) -> Reference:
        return Reference.on(self._function(task), task.subject.substrate, task.probe, self._bench.inputs)

    def _function(self, task: ProbeTask) -> Launcher:
        function: Launcher = getattr(
            self._module(task, task.subject.original), task.subject.substrate.reference
        )
        return function

    def _protocol_judge(self, task: ProtocolTask, reference: Reference, *, small: bool) -> ProtocolJudge:
        inputs = dataclasses.replace(task.probe, seed=0, weight_seed=0).recipe
        original = self._launcher(task, task.subject.original)
        judge = ProtocolJudge(
            self._bench, task, reference, original, ignores_tf32=inputs in self._ignore_tf32
        )
        # A few outputs might agree by chance, and cost little to compute again.
        if judge.ignores_tf32 and not small:
            self._ignore_tf32.add(inputs)
        return judge

    def _prepare_check(self, task: FunctionTask) -> _Setup:
        substrate, bench = task.subject.substrate, self._bench
        accepts = load_check(task, self._function(task), self._device)

        def load_into(capacity: int) -> None:
            options = keyword_options(substrate, task.probe)
            bench.load([], lambda _: None, options, capacity, task.memory, small=False)

        def check_original() -> Run:
            run = bench.check(accepts, self._launcher(task, task.subject.original), _LOADING_SECONDS)
            if run.outcome != Outcome.FINISHED and not run.needed_bytes:
                raise BaselineError(f"{task.function.function} fails on the unmutated code: {run.detail}")
            return run

        limit = self._fit(f"{task.probe.sizes} {task.function.name}", 0, load_into, check_original)
        return _Setup(limit, None, 1, lambda batch: [bench.check(accepts, each, limit) for _, each in batch])

    def _gate(
        self, task: ProbeTask, oracle: Oracle, reference: Reference, limit: float
    ) -> tuple[Gate, Allowance]:
        substrate, backward = task.subject.substrate, task.probe.backward
        if backward not in self._scales:
            standard = in_direction(task.subject.scale_probe, substrate, backward=backward)
            self._scales[backward] = operator_scale(self._function(task), substrate, standard, self._device)
        conditioning = oracle.conditioning(reference, task.probe, self._scales[backward])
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
        [run] = self._bench.run([(self._launcher(task, task.subject.original), judge)], limit)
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
        is_checker = not isinstance(task, OracleTask)
        return as_probed(launcher, task.subject.substrate, task.probe, cold_tuner=is_checker)

    def _module(self, task: ProbeTask, program: Program) -> Any:
        key = program.key, task.specialised
        if key not in self._modules:
            self._modules[key] = load(task.subject, program, specialised=task.specialised)
        return self._modules[key]


def _raise(error: Exception, *_: object, **__: object) -> None:
    raise error
