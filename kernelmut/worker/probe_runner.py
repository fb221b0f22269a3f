"""Carry out a task in a worker: prepare its probe once, then run each program on it."""

import dataclasses
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from kernelmut.matrix.rows import Outcome
from kernelmut.runtime.messages import (
    LARGEST_BATCH,
    FunctionTask,
    Gate,
    OracleTask,
    OriginalFailed,
    ProbeTask,
    Program,
    ProtocolTask,
    Ready,
    Refusal,
    Result,
    Subject,
    Tier,
)
from kernelmut.spec.allowance import Allowance
from kernelmut.spec.probes.pool import in_direction
from kernelmut.worker.guarded_executor import Bench, Judge, Run, digest_of
from kernelmut.worker.inputs import blank_inputs, distinct_elements, draw_inputs, draw_into, keyword_options
from kernelmut.worker.launcher_calls import Launcher, as_probed
from kernelmut.worker.memory.arena import red_zone
from kernelmut.worker.model_runner import ModelRunner
from kernelmut.worker.oracle.exact import Reference
from kernelmut.worker.oracle.oracle import Oracle, operator_scale
from kernelmut.worker.oracle.protocol_judge import ProtocolJudge
from kernelmut.worker.programs.loading import launcher_or_failure, load_program
from kernelmut.worker.task_setup import (
    LOADING_SECONDS,
    Setup,
    answers,
    finished,
    measure_gate,
    time_limit,
    within_a_guessed_schema,
)
from kernelmut.worker.user_checks import load_check

_LARGEST_KEPT_BYTES = 32 * 2**20


@dataclass
class _Prepared:
    """What is kept of a small probe from one task to the next."""

    inputs: list[torch.Tensor]
    oracle: Oracle | None = None


class Runner:
    def __init__(self, device: torch.device, memory: int | None = None) -> None:
        self._device = device
        self._bench = Bench(device, memory)
        self._models = ModelRunner(self._bench)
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
            self._models.forget()
        prepare = self._models.prepare if task.subject.call_sites else self._prepare
        return answers(task, prepare, on_gpu=self._bench.on_gpu)

    def _prepare(self, task: ProbeTask) -> Setup:
        if isinstance(task, FunctionTask):
            return self._prepare_check(task)
        limit, kept = self._place(task)
        step = LARGEST_BATCH if task.batched and kept else 1
        reference = self._reference(task)
        if isinstance(task, ProtocolTask):
            by_protocol = self._protocol_judge(task, reference, small=kept is not None)

            def run_cases(batch: Sequence[Program]) -> list[Run]:
                launches = [(self._launcher(task, each), by_protocol.judge_of(each.key)) for each in batch]
                return by_protocol.arranged(self._bench.run(launches, limit))

            return Setup(limit, None, step, run_cases)
        assert isinstance(task, OracleTask)
        oracle = (kept and kept.oracle) or Oracle(self._bench, reference, task.probe.sampled_rows)
        if kept:
            kept.oracle = oracle
        gate, allowance = (
            (None, task.allowance) if task.allowance else self._gate(task, oracle, reference, limit)
        )
        judge = oracle.judge(allowance)

        def run_batch(batch: Sequence[Program]) -> list[Run]:
            launches = [(self._launcher(task, each), judge) for each in batch]
            return self._bench.run(launches, limit, digests=task.digests)

        return Setup(limit, gate, step, run_batch, digest_of(self._bench.inputs) if task.digests else None)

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
            needs, size, load_into, lambda: self._run_original(task, None, LOADING_SECONDS)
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
        capacity, limit = (
            with_room(arena.most_used),
            time_limit(self._bench.last_seconds, on_gpu=self._bench.on_gpu),
        )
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

    def _prepare_check(self, task: FunctionTask) -> Setup:
        substrate, bench = task.subject.substrate, self._bench
        accepts = load_check(task, self._function(task), self._device)

        def load_into(capacity: int) -> None:
            options = keyword_options(substrate, task.probe)
            bench.load([], lambda _: None, options, capacity, task.memory, small=False)

        def check_original() -> Run:
            run = bench.check(accepts, self._launcher(task, task.subject.original), LOADING_SECONDS)
            if run.out_of_memory:
                raise MemoryError(run.detail)
            if run.outcome != Outcome.FINISHED and not run.needed_bytes:
                reason = f"{task.function.function} fails on the unmutated code: {run.detail}"
                raise OriginalFailed(reason, run.outcome)
            return run

        limit = self._fit(f"{task.probe.sizes} {task.function.name}", 0, load_into, check_original)

        def run_batch(batch: Sequence[Program]) -> list[Run]:
            return [accepts.explained(bench.check(accepts, self._launcher(task, batch[0]), limit))]

        return Setup(limit, None, 1, run_batch)

    def _gate(
        self, task: ProbeTask, oracle: Oracle, reference: Reference, limit: float
    ) -> tuple[Gate, Allowance]:
        substrate, backward = task.subject.substrate, task.probe.backward
        if backward not in self._scales:
            standard = in_direction(task.subject.scale_probe, substrate, backward=backward)
            self._scales[backward] = operator_scale(self._function(task), substrate, standard, self._device)
        conditioning = oracle.conditioning(reference, task.probe, self._scales[backward])
        gate, allowance = measure_gate(
            oracle, reference, conditioning, lambda judge: self._run_original(task, judge, limit)
        )
        return within_a_guessed_schema(gate, oracle) if substrate.inferred else gate, allowance

    def _run_original(self, task: ProbeTask, judge: Judge | None, limit: float) -> Run:
        """Without a judge it is only sized up, and running out of arena is no failure."""
        [run] = self._bench.run([(self._launcher(task, task.subject.original), judge)], limit)
        return run if run.needed_bytes and not judge else finished(run)

    def _launcher(self, task: ProbeTask, program: Program) -> Launcher:
        launcher = launcher_or_failure(lambda: self._module(task, program), task.subject.substrate.launcher)
        is_checker = not isinstance(task, OracleTask)
        return as_probed(launcher, task.subject.substrate, task.probe, cold_tuner=is_checker)

    def _module(self, task: ProbeTask, program: Program) -> Any:
        key = program.key, task.specialised
        if key not in self._modules:
            self._modules[key] = load_program(task.subject, program, specialised=task.specialised)
        return self._modules[key]
