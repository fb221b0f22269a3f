"""Judge the result of one call of the candidate, and identify the kind of fault where possible."""

import dataclasses
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch

from kernelmut.spec.allowance import Allowance
from kernelmut.spec.probes.recipe import NAN
from kernelmut.support.words import count
from kernelmut.worker.execution.batches import digest_of
from kernelmut.worker.low_bit import computable
from kernelmut.worker.oracle.arithmetic import LARGE_LOGITS
from kernelmut.worker.oracle.comparers import layouts_of
from kernelmut.worker.oracle.exact import Reference
from kernelmut.workflows.check.messages import CheckStep, ExcusableFault, StepReport, StepStatus
from kernelmut.workflows.check.results import FailureEvidence, Finding, FindingKind, Layer
from kernelmut.workflows.check.worker.answer import ExactAnswer, Kinds
from kernelmut.workflows.check.worker.approximations import Approximating, approximations_of
from kernelmut.workflows.check.worker.candidate_call import FinishedCall, write_to
from kernelmut.workflows.check.worker.decision import Decision, rule
from kernelmut.workflows.check.worker.launch_log import LaunchLog
from kernelmut.workflows.check.worker.loaded_check import LoadedCheck
from kernelmut.workflows.check.worker.masked_selections import TOO_FEW_CANDIDATES, selects_masked_entries
from kernelmut.workflows.check.worker.noise import NoiseSetting, arithmetic_of
from kernelmut.workflows.check.worker.precision import EPSILONS, FLOAT8, TF32
from kernelmut.workflows.check.worker.task import TaskCase

_PART_ELEMENTS = 2**25
"""A large probe is judged this many elements at a time, which bounds its fp64 temporaries."""
_DIGESTED_ELEMENTS = 2**24


class JudgedPart(NamedTuple):
    """The exact answer and the noise setting for a slice of a probe's batch, or for the whole probe."""

    answer: ExactAnswer
    setting: NoiseSetting
    rows: torch.Tensor | None
    """The rows of the batch that it covers, or None for all."""


class CallJudge:
    """Compares one step's calls with the exact answer, and names the fault where it can."""

    def __init__(self, loaded: LoadedCheck, step: CheckStep, launch_log: LaunchLog) -> None:
        self._loaded, self._step, self._launch_log = loaded, step, launch_log
        self.findings: list[Finding] = []
        self.narrower: Kinds = frozenset()
        """The formats that the candidate used with less precision than the problem allows, such as TF32."""
        self._form: str | None = None
        """The excused form of GELU that the candidate uses, which the reference is then run with too."""

    def part(self, case: TaskCase, rows: torch.Tensor | None, *, fresh: bool = False) -> JudgedPart:
        reference = case.reference if rows is None else case.reference.on_rows(rows)
        if self._form:
            return self._approximated(case, reference, rows, self._form)
        keep = rows is None or bool(case.probe.sampled_rows)
        answer = self._loaded.answer(case, reference, keep=keep, fresh=fresh, whole=rows is None)
        return JudgedPart(answer, self._loaded.setting(case, reference), rows)

    def _approximated(
        self, case: TaskCase, reference: Reference, rows: torch.Tensor | None, form: str
    ) -> JudgedPart:
        reference = reference.under(Approximating(form))
        return JudgedPart(
            ExactAnswer(self._loaded.executor.device, reference, case.result),
            self._loaded.setting(case, reference),
            rows,
        )

    def kinds(self, part: JudgedPart) -> Kinds:
        """The lower-precision formats whose rounding error is allowed for. Also sets `narrower`.

        These are the formats that the reference computes in, and some that the candidate used: the task's
        declared precision, TF32, and any other if the step excuses half-precision arithmetic. With
        `full_precision`, TF32 and the declared precision get no such exemption.
        """
        loaded, dtype = self._loaded, part.answer.dtype
        types = loaded.narrow_types(part.answer, part.setting)
        # The reference's 8-bit floats are exact codes, so they widen no allowance.
        own = frozenset(kind for kind in types - {FLOAT8} if EPSILONS[kind] > EPSILONS[dtype])
        used = self._launch_log.narrowing.below(dtype) - types
        declared = frozenset() if loaded.request.full_precision else used & {loaded.task.declared_precision}
        self.narrower = used - declared
        excused = used if ExcusableFault.HALF_ARITHMETIC in self._step.excused else used & {TF32}
        return own | declared | (excused - {TF32} if loaded.request.full_precision else excused)

    def judge(self, case: TaskCase, called: FinishedCall) -> StepReport:
        if damage := self._damage(case, called):
            return damage
        done, void = called.execution, None
        counts, known = False, list[Allowance]()
        for rows in self._rows(case, done.outputs):
            part = self.part(case, rows)
            outputs = done.outputs if rows is None else [y.index_select(0, rows) for y in done.outputs]
            outputs = self._completed(case, called, outputs, part.answer)
            if mismatch := _mismatch(case, called, outputs, part.answer):
                return StepReport(
                    StepStatus.FAULTY, mismatch, Layer.SHAPE, digests(part.setting.reference, outputs)
                )
            if case.probe.edge == NAN:
                return _on_nan(part, outputs)
            kinds = self.kinds(part)
            # A probe's parts have the same distribution, so reuse an earlier part's allowance. Measure the
            # noise again only for a part that exceeds it.
            if known and not part.answer.is_wrong(outputs, kinds, known[-1]):
                continue
            ruling = rule(part.answer, outputs, kinds, part.setting)
            if ruling.wrong and self._loaded.executor.has_left_arena:
                # A stray write by an earlier call may have corrupted the cached answer, so compute it again.
                part = self.part(case, rows, fresh=True)
                ruling = rule(part.answer, outputs, kinds, part.setting)
            if ruling.wrong and self._has_too_few_candidates(case, part):
                return StepReport(StepStatus.UNJUDGED, TOO_FEW_CANDIDATES)
            if ruling.wrong and self._loses_its_logits(part, kinds):
                return StepReport(StepStatus.UNJUDGED, LARGE_LOGITS)
            if ruling.wrong:
                if isinstance(found := self._explained(case, part, outputs, ruling), StepReport):
                    return found
                ruling = found
            if ruling.void and not ruling.is_vacuous:
                return StepReport(StepStatus.UNJUDGED, ruling.void, is_suspect=ruling.is_suspect)
            void, counts = void or ruling.void, counts or ruling.right
            known += [ruling.allowance] if ruling.right else []
        return StepReport(StepStatus.RIGHT) if counts else StepReport(StepStatus.UNJUDGED, void or "")

    def _has_too_few_candidates(self, case: TaskCase, part: JudgedPart) -> bool:
        is_resized = not self._loaded.has_official_sizes(case.probe)
        return part.answer.has_choices and is_resized and selects_masked_entries(part.setting.reference)

    def _loses_its_logits(self, part: JudgedPart, kinds: Kinds) -> bool:
        """Whether the candidate sums in an allowed half type, in which one ULP of a logit is about 1 or more.

        Threads may round such a sum differently, and the exponential of their difference may overflow.
        """
        halves = self._launch_log.narrowing.summed & {*kinds, part.answer.dtype}
        logit = arithmetic_of(part.answer, part.setting.reference).largest_summed_logit
        return any(logit * EPSILONS[half] >= 1 for half in halves)

    def _explained(
        self, case: TaskCase, part: JudgedPart, outputs: Sequence[torch.Tensor], ruling: Decision
    ) -> StepReport | Decision:
        """Look for the cause of wrong outputs: another form of GELU, or lower precision.

        Returns the failure's report, or a new `Decision` if the cause is one that is allowed.
        """
        kinds, excused = self.kinds(part), self._step.excused
        halves = self.narrower - kinds - {TF32}
        report = self._wrong(case, part, outputs, ruling)
        operators = arithmetic_of(part.answer, part.setting.reference).operators
        for form in () if self._form else approximations_of(operators):
            other = self._approximated(case, part.setting.reference, part.rows, form)
            # A form of GELU explains the error only if it at least halves that error.
            if 2 * other.answer.error(outputs, kinds) > part.answer.error(outputs, kinds):
                continue
            again = rule(other.answer, outputs, kinds, other.setting)
            if ExcusableFault.APPROXIMATION in excused and not again.wrong:
                self._form = form
                self.findings.append(Finding(FindingKind.ALLOWED, f"it uses {form}"))
                return again
            if again.right:
                detail = f"it uses {form}, and the reference does not: {report.detail}"
                return _named(report, ExcusableFault.APPROXIMATION, Layer.APPROXIMATION, detail)
        if not halves:
            return report
        computes = f"it computes in {' and '.join(sorted(halves))}"
        if rule(part.answer, outputs, kinds | halves, part.setting).wrong:
            return dataclasses.replace(
                report, detail=f"{report.detail}; {computes}, and is wrong for that too"
            )
        detail = f"{computes}, and the problem is in {part.answer.dtype}: {report.detail}"
        return _named(report, ExcusableFault.HALF_ARITHMETIC, Layer.PRECISION, detail)

    def _rows(self, case: TaskCase, outputs: Sequence[torch.Tensor]) -> Iterator[torch.Tensor | None]:
        reference, probe = case.reference, case.probe
        if not self._step.large or reference.substrate.batch_dim is None or self._loaded.is_random:
            yield None
            return
        batch, device = len(reference.inputs[0]), reference.inputs[0].device
        if not all(y.shape[:1] == (batch,) for y in outputs) or (
            probe.backward and not self._is_by_row(case)
        ):
            yield None
            return
        step = max(1, _PART_ELEMENTS * batch // max(x.numel() for x in (reference.inputs[0], *outputs)))
        if probe.sampled_rows:
            # Half of the sampled rows are spread evenly. The rest are the last rows, with the largest
            # offsets.
            half = max(1, min(probe.sampled_rows, step) // 2)
            rows = {*(at * batch // half for at in range(half)), *range(max(0, batch - half), batch)}
            yield torch.tensor(sorted(rows), device=device)
        else:
            yield from torch.arange(batch, device=device).split(step)

    def _is_by_row(self, case: TaskCase) -> bool:
        """Whether a backward case can be judged a few rows at a time.

        It cannot if it has a weight's gradient, which is a sum over the whole batch.
        """
        substrate = self._loaded.task.target.substrate
        wanted = substrate.backward.of if substrate.backward else ()
        return case.declared and all(
            substrate.tensors[name].shape[0] == substrate.batch_dim for name in wanted
        )

    def _completed(
        self, case: TaskCase, called: FinishedCall, outputs: list[torch.Tensor], answer: ExactAnswer
    ) -> list[torch.Tensor]:
        """The outputs, made comparable with the exact answer.

        A missing gradient gets its exact value, and a Python number gets the reference's dtype.
        """
        if len(outputs) != len(answer.control):
            return outputs
        outputs = list(outputs)
        for at, (y, control) in enumerate(zip(outputs, answer.control, strict=True)):
            if case.probe.backward and y.is_meta:
                outputs[at] = answer.exact[at].to(control.dtype)
                if control.any():
                    message = "it gives no gradient to some inputs or weights"
                    self.findings.append(Finding(FindingKind.UNSUPPORTED, message))
            elif not case.probe.backward and at in called.result.numbers and y.to(control.dtype) == y:
                outputs[at] = y.to(control.dtype)
        return outputs

    def _damage(self, case: TaskCase, called: FinishedCall) -> StepReport | None:
        done = called.execution
        if done.written is not None:
            fault, name = write_to(case, done.written), list(case.reference.substrate.tensors)[done.written]
            detail = f"it writes to {name}, which the reference leaves alone"
            if fault == ExcusableFault.GRADIENT_WRITE:
                detail = "its backward pass overwrites the upstream gradient, which autograd may still need"
        elif done.strayed and ExcusableFault.STRAY_WRITE not in self._step.excused:
            fault, detail = ExcusableFault.STRAY_WRITE, "it writes outside its own tensors"
        else:
            return None
        layer = Layer.UPSTREAM_GRADIENT if fault == ExcusableFault.GRADIENT_WRITE else Layer.MEMORY
        return StepReport(
            StepStatus.FAULTY, detail, layer, digests(case.reference, done.outputs), fault=fault
        )

    def _wrong(
        self, case: TaskCase, part: JudgedPart, outputs: Sequence[torch.Tensor], ruling: Decision
    ) -> StepReport:
        worst, statistics = part.answer.details(ruling.outputs, self.kinds(part), ruling.allowance)
        if part.rows is not None:
            worst = [dataclasses.replace(e, index=[int(part.rows[e.index[0]]), *e.index[1:]]) for e in worst]
        evidence = dataclasses.replace(
            digests(part.setting.reference, outputs), worst=worst, statistics=statistics
        )
        pairs = zip(ruling.outputs, part.answer.exact, strict=True)
        non_finite = any(bool((computable(y).isfinite() != exact.isfinite()).any()) for y, exact in pairs)
        name = case.output_name(worst[0].output, len(outputs)) if worst else None
        detail = (
            f"{statistics.wrong:,} of {statistics.elements:,} values{f' of {name}' if name else ''} are wrong"
        )
        if non_finite:
            detail += ": NaN or infinity is out of place"
        elif not (worst and worst[0].output in part.answer.codes):
            detail += f": its error against fp64 is {statistics.error:.2g},"
            detail += f" where rounding explains {statistics.rtol:.2g}"
        is_plain = self._step.layer in (Layer.FP64, Layer.PROBES)
        return StepReport(
            StepStatus.WRONG, detail, Layer.NON_FINITE if non_finite and is_plain else None, evidence
        )


def _on_nan(part: JudgedPart, outputs: Sequence[torch.Tensor]) -> StepReport:
    """Judge a probe that has NaN in its input.

    Only a number in place of an expected NaN is wrong, since another correct formula may give more NaNs.
    """
    triples = zip(
        map(computable, outputs), part.answer.exact, map(computable, part.answer.control), strict=True
    )
    lost = sum(int((exact.isnan() & control.isnan() & ~y.isnan()).sum()) for y, exact, control in triples)
    if not lost:
        return StepReport(StepStatus.RIGHT)
    detail = f"with NaN in its input, it gives a number for {count(lost, 'value')} that should be NaN"
    return StepReport(StepStatus.WRONG, detail, evidence=digests(part.setting.reference, outputs))


def _named(report: StepReport, fault: ExcusableFault, layer: Layer, detail: str) -> StepReport:
    return dataclasses.replace(report, fault=fault, symptom=layer, detail=detail)


def _mismatch(
    case: TaskCase, called: FinishedCall, outputs: Sequence[torch.Tensor], answer: ExactAnswer
) -> str | None:
    if not case.probe.backward and called.result.outline != answer.outline:
        return f"it returns {called.result.outline}, and not {answer.outline}"
    if layouts_of(outputs) != layouts_of(answer.control):
        return f"it returns {_described(outputs)}, and not {_described(answer.control)}"
    return None


def digests(reference: Reference, outputs: Sequence[torch.Tensor]) -> FailureEvidence:
    """Evidence that holds the hashes of a call's inputs and outputs."""

    def digest(tensors: Sequence[torch.Tensor]) -> str:
        return digest_of([x.reshape(-1)[:_DIGESTED_ELEMENTS] for x in tensors if x.numel() and not x.is_meta])

    return FailureEvidence(input_digest=digest(reference.inputs), output_digest=digest(outputs))


def _described(tensors: Sequence[torch.Tensor]) -> str:
    described = (f"{str(y.dtype).removeprefix('torch.')}{list(y.shape)} on {y.device.type}" for y in tensors)
    return ", ".join(described) or "no tensor"
