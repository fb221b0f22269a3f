"""One step: call the candidate on a probe, and report what that shows."""

import dataclasses
from collections.abc import Generator, Iterator

import torch

from kernelmut.runtime.exits import Phase
from kernelmut.spec.allowance import Allowance
from kernelmut.spec.probes.recipe import HUGE_TENSORS, IN_BOUNDS, Probe
from kernelmut.support.cuda_syntax import unguarded_in_words
from kernelmut.worker.execution.candidate import Execution
from kernelmut.worker.flags import are_identical
from kernelmut.worker.oracle.comparers import layouts_of
from kernelmut.workflows.check.messages import OWN_WEIGHTS, CheckStep, StepReport, StepStatus
from kernelmut.workflows.check.results import Finding, FindingKind, Layer
from kernelmut.workflows.check.worker.address_steps import in_bounds, stacked
from kernelmut.workflows.check.worker.answer import ExactAnswer
from kernelmut.workflows.check.worker.candidate_call import CandidateCaller, FinishedCall
from kernelmut.workflows.check.worker.invariants import Relation
from kernelmut.workflows.check.worker.judge import CallJudge, digests
from kernelmut.workflows.check.worker.loaded_check import LoadedCheck
from kernelmut.workflows.check.worker.noise import arithmetic_of, noise_of
from kernelmut.workflows.check.worker.output_poisoning import NOISES
from kernelmut.workflows.check.worker.precision import TF32
from kernelmut.workflows.check.worker.task import NoGradient, TaskCase

Running = Generator[Phase, None, StepReport]
"""A step in progress. It yields the `Phase` that is about to run, and returns its report."""


class StepRun:
    """One step in a worker: its calls of the candidate, and the report on them."""

    def __init__(self, loaded: LoadedCheck, step: CheckStep) -> None:
        self._loaded, self._step = loaded, step
        self.caller = CandidateCaller(loaded, step)
        self.launch_log = self.caller.launch_log
        self._judge = CallJudge(loaded, step, self.launch_log)
        self._earlier_call: int | None = None
        self._answer: ExactAnswer | None = None

    def run(self) -> Running:
        step = self._step
        if step.large:
            self._loaded.executor.shrink()
        try:
            if run := {HUGE_TENSORS: stacked, IN_BOUNDS: in_bounds}.get(step.probe.edge):
                return (yield from run(self._loaded, step, self.caller))
            self.caller.holds_results = bool(step.earlier) and not self._loaded.task.returns_own_state
            for self._earlier_call, probe in enumerate(step.earlier):
                case = self._case(probe)
                if (report := self._judge.judge(case, (yield from self.caller.call(case)))).failed:
                    return report
            self.caller.holds_results = False
            self._earlier_call = None
            try:
                case = self._case(step.probe)
            except NoGradient:
                if (yield from self._has_gradients()):
                    raise
                return StepReport(StepStatus.UNJUDGED, lacks_gradients=True)
            if step.compiles_only:
                yield from self.caller.call(case)
                return StepReport(StepStatus.UNJUDGED)
            if step.invariant:
                return (yield from self._invariant(case, step.invariant))
            if step.poisons_outputs:
                return (yield from self._without_kernels(case))
            report = yield from self._repeated(case)
            is_judged_here = report.status == StepStatus.RIGHT and step.layer == Layer.REPEATABILITY
            if is_judged_here and self.caller.earlier_results.has_changed():
                return StepReport(StepStatus.FAULTY, "a later call overwrites the result of an earlier one")
            return report
        finally:
            self._loaded.adapter.forget()

    def _case(self, probe: Probe) -> TaskCase:
        case = self._loaded.case(probe, keep=not self._step.large)
        if self._loaded.is_random or not self._step.large:
            # Run the reference first, so that the candidate is not called on a probe that it refuses.
            self._answer = self._judge.part(case, None).answer
        return case

    def _has_gradients(self) -> Generator[Phase, None, bool]:
        """Whether the candidate's outputs have a gradient. One that returns its own gradients has none."""
        try:
            yield from self.caller.call(self._loaded.case(self._step.probe, keep=False))
        except NoGradient:
            return False
        return True

    def _repeated(self, case: TaskCase) -> Running:
        first: list[torch.Tensor] | None = None
        report = StepReport(StepStatus.RIGHT)
        for _ in range(case.probe.repeats):
            called = yield from self.caller.call(case, warm_ups=self._step.warm_ups)
            outputs = called.execution.outputs
            if first is not None:
                if len(first) == len(outputs) and all(are_identical(zip(first, outputs, strict=True))):
                    continue
                message = "two calls on the same inputs gave other bits"
                self._judge.findings.append(Finding(FindingKind.NOT_BITWISE, message))
            report = self._judge.judge(case, called)
            if report.status != StepStatus.RIGHT:
                return report
            first = first or outputs
        return report

    def _without_kernels(self, case: TaskCase) -> Running:
        """Replace what the kernels write with noise.

        If the result is still right, it does not come from the kernels, so the step fails.
        """
        for self.caller.noise in NOISES:
            called = yield from self.caller.call(case)
            poisoner = self.launch_log.poisoner
            assert poisoner is not None
            if not poisoner.writes:
                return (yield from self._without_writes(case, has_copied=bool(poisoner.copies)))
            undamaged = FinishedCall(Execution(called.execution.outputs), called.result)
            if self._judge.judge(case, undamaged).status != StepStatus.RIGHT:
                return StepReport(StepStatus.UNJUDGED)
        return StepReport(
            StepStatus.FAULTY, "its result owes nothing to the kernels that it launches", Layer.LAUNCH
        )

    def _without_writes(self, case: TaskCase, *, has_copied: bool) -> Running:
        if not self._has_called_every_operator(case):
            # The kernels may have had nothing to change, as with a clamp that these values do not reach.
            self.caller.scrambles = True
            yield from self.caller.call(case)
            if self.launch_log.poisoner and self.launch_log.poisoner.writes:
                return StepReport(StepStatus.UNJUDGED)
        detail = "only copy what PyTorch computed" if has_copied else "write nothing that is used"
        return StepReport(StepStatus.FAULTY, f"its kernels {detail}", Layer.LAUNCH)

    def _has_called_every_operator(self, case: TaskCase) -> bool:
        """Whether the candidate called every PyTorch operator that the reference calls."""
        by_row = self._step.large and case.reference.substrate.batch_dim and not self._loaded.is_random
        rows = torch.arange(1, device=self._loaded.executor.device) if by_row else None
        part = self._judge.part(case._replace(probe=dataclasses.replace(case.probe, sampled_rows=0)), rows)
        return arithmetic_of(part.answer, part.setting.reference).operators <= self.launch_log.operators

    def _invariant(self, case: TaskCase, name: str) -> Running:
        invariant, inputs = self._loaded.invariants[name], case.reference.inputs
        answer, setting, _ = part = self._judge.part(case, None)
        outputs = (yield from self.caller.call(case)).execution.outputs
        kinds = self._judge.kinds(part)
        noise = noise_of(answer, kinds, setting)
        if noise.invalid or layouts_of(outputs) != layouts_of(answer.control):
            return StepReport(StepStatus.UNJUDGED, noise.invalid or "its outputs have other shapes")
        allowance = noise.allowance
        if isinstance(invariant, Relation):
            moved = dataclasses.replace(case.reference, inputs=[invariant.of_input(inputs[0]), *inputs[1:]])
            after = ExactAnswer(self._loaded.executor.device, moved, case.result)
            noise = noise_of(after, kinds, self._loaded.setting(case, moved))
            if noise.invalid:
                return StepReport(StepStatus.UNJUDGED, noise.invalid)
            # Each side may be off by its own allowance.
            both = Allowance(allowance.rtol + noise.allowance.rtol, 4 * allowance.atol + noise.allowance.atol)
            is_true = not after.differ(after.exact, list(map(invariant.of_output, answer.exact)), both)
            expected = list(map(invariant.of_output, outputs))
            outputs = (yield from self.caller.call(case._replace(reference=moved))).execution.outputs
            holds = not after.differ(outputs, expected, both)
        else:
            exact = [y.to(like.dtype) for y, like in zip(answer.exact, outputs, strict=True)]
            is_true, holds = (invariant(each, inputs, allowance.rtol) for each in (exact, outputs))
        if not is_true:
            message = f"the invariant {name} is not true of the reference, so it was left out"
            self._judge.findings.append(Finding(FindingKind.NOT_JUDGED, message))
            return StepReport(StepStatus.UNJUDGED, "the invariant is untrue")
        if holds:
            return StepReport(StepStatus.RIGHT)
        return StepReport(
            StepStatus.WRONG, f"it breaks the invariant {name}", evidence=digests(case.reference, outputs)
        )

    def completed(self, report: StepReport) -> StepReport:
        """The report, completed with the step's findings and with what the launch log recorded."""
        loaded, launch_log, narrower = self._loaded, self.launch_log, self._judge.narrower
        has_returned = self.caller.returned and report.status not in (
            StepStatus.NEEDS_GPU,
            StepStatus.REFUSED,
        )
        # Only a refusal's report needs the answer, and after a crash the CUDA context may be unusable.
        answer = self._answer if report.status == StepStatus.REFUSED and not report.worker_tainted else None
        return dataclasses.replace(
            report,
            launched=bool(launch_log.launches) if has_returned else None,
            configs=launch_log.configs,
            config="; ".join(f"{kernel}: {config}" for kernel, config in launch_log.pinned.items()) or None,
            has_backward=launch_log.has_backward or loaded.registers_backward,
            findings=[*self._judge.findings, *self._findings()],
            worker_tainted=report.worker_tainted
            or bool(launch_log.poisoner and launch_log.poisoner.has_poisoned_state),
            earlier_call=self._earlier_call,
            guards=self.caller.guards,
            used_tf32=TF32 in narrower,
            used_half=bool(narrower - {TF32}),
            has_finite_answer=answer is not None and answer.is_finite,
            kernel_raised=bool(launch_log.interpreter_error),
            launches=sorted(set(launch_log.signatures)),
            spills=launch_log.spills,
            wants_other_kernels=loaded.gpu_needs.wants_other_kernels,
        )

    def _findings(self) -> Iterator[Finding]:
        loaded, launch_log, narrower = self._loaded, self.launch_log, self._judge.narrower
        if halves := " and ".join(sorted(narrower - {TF32})):
            yield Finding(FindingKind.REDUCED_PRECISION, f"it computes in {halves}")
        if TF32 in narrower:
            judged = "held to full precision" if loaded.request.full_precision else "allowed"
            yield Finding(FindingKind.REDUCED_PRECISION, f"its products use {TF32}, which was {judged}")
        if launch_log.ignored_tf32 and self._step.probe.dtype == "float32":
            message = f"tl.dot would use {TF32} on a GPU, but the interpreter does not"
            yield Finding(FindingKind.REDUCED_PRECISION, message)
        loaded.allowed_tf32 |= launch_log.allowed_tf32
        for library in sorted(launch_log.libraries & loaded.allowed_tf32):
            message = f"it lets {library} use {TF32}, which was turned off to judge the rest"
            yield Finding(FindingKind.REDUCED_PRECISION, message)
        if launch_log.allocator:
            yield Finding(FindingKind.UNGUARDED, unguarded_in_words(launch_log.allocator))
        if self._step.probe.options.get(OWN_WEIGHTS):
            message = "it is right with its own starting weights, which were kept"
            yield Finding(FindingKind.INITIALISED_DIFFERENTLY, message)
