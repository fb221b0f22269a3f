"""One step: call the candidate on a probe, and judge what it gives."""

import contextlib
import dataclasses
import functools
from collections.abc import Generator, Iterator, Sequence
from typing import Any

import torch
from torch.utils._pytree import tree_leaves

from kernelmut.check.messages import OWN_WEIGHTS, TRAINING, Party, Report, Status, Step
from kernelmut.check.results import Evidence, Finding, Kind, Layer
from kernelmut.check.worker.answer import Answer, Ruling, Setting
from kernelmut.check.worker.court import Court
from kernelmut.check.worker.invariants import Relation
from kernelmut.check.worker.precision import TF32
from kernelmut.check.worker.stage import Performance, are_identical
from kernelmut.check.worker.subjects import Case
from kernelmut.check.worker.watch import Watch, WatchingOperators
from kernelmut.execution.bench import digest_of, layouts_of
from kernelmut.execution.calling import tuners_picking
from kernelmut.oracle.allowance import Allowance
from kernelmut.oracle.exact import Reference, flatten_outputs
from kernelmut.probe.draw import distinct_elements

_PART_ELEMENTS = 2**25
"""A large probe is judged this many elements at a time, which bounds its fp64 temporaries."""
_MOST_HOLD_UPS = 4
_DIGESTED_ELEMENTS = 2**24
_UNDIFFERENTIATED = torch.empty(0, device="meta")


class Ended(Exception):
    """The step is over, before its values have been judged."""

    def __init__(self, report: Report) -> None:
        self.report = report


class Trial:
    def __init__(self, court: Court, step: Step) -> None:
        self._court, self._step, self._probe = court, step, step.probe
        self.watch = Watch(
            specialised=step.specialised, spoiling=step.spoiling, configs_ahead=step.configs_ahead
        )
        self.party = Party.REFERENCE
        self.returned = self.ran_unguarded = False
        self._is_large = step.large
        self._findings: list[Finding] = []

    def run(self) -> Generator[Party, None, Report]:
        case = self._court.case(self._probe, keep=not self._is_large)
        if self._is_large:
            self._court.stage.shrink()
        if self._court.is_random or not self._is_large:
            # Where the reference refuses a probe, the candidate need not meet it.
            self._parts_answer(case, None)
        if self._step.invariant:
            return (yield from self._invariant(case, self._step.invariant))
        if self._step.spoiling:
            return self._without_kernels(case, (yield from self._perform(case)))
        first: list[torch.Tensor] | None = None
        report = Report(Status.RIGHT)
        for _ in range(self._probe.repeats):
            done = yield from self._perform(case)
            if (
                first is not None
                and len(first) == len(done.outputs)
                and all(map(are_identical, first, done.outputs))
            ):
                continue
            if first is not None:
                self._findings.append(
                    Finding(Kind.NOT_BITWISE, "two calls on the same inputs gave other bits")
                )
            report = self._judge(case, done)
            if report.status != Status.RIGHT:
                return report
            first = first or done.outputs
        return report

    def _without_kernels(self, case: Case, done: Performance) -> Report:
        spoiler = self.watch.spoiler
        is_whole = spoiler and 0 < spoiler.launches == self.watch.launches
        may_be_right = is_whole and not any(y.isnan().any() for y in done.outputs)
        if may_be_right and self._judge(case, Performance(done.outputs)).status == Status.RIGHT:
            detail = "its result owes nothing to the kernels that it launches"
            return Report(Status.FAULTY, detail, Layer.LAUNCH)
        return Report(Status.UNJUDGED)

    def completed(self, report: Report) -> Report:
        """With all that the watch saw."""
        watch, findings = self.watch, list(self._findings)
        kinds = watch.narrowing.below(self._probe.dtype) - self._court.own_kinds
        judged = "held to full precision" if self._court.matter.full_precision else "judged at that precision"
        if kinds:
            findings.append(
                Finding(
                    Kind.REDUCED_PRECISION, f"it computes in {' and '.join(sorted(kinds))}, and was {judged}"
                )
            )
        if watch.ignored_tf32 and self._probe.dtype == "float32":
            findings.append(
                Finding(
                    Kind.REDUCED_PRECISION, f"tl.dot would use {TF32} on a GPU, but the interpreter does not"
                )
            )
        self._court.allowed_tf32 |= watch.allowed_tf32
        for library in sorted(watch.libraries & self._court.allowed_tf32):
            findings.append(
                Finding(
                    Kind.REDUCED_PRECISION,
                    f"it lets {library} use {TF32}, which was turned off to judge the rest",
                )
            )
        if not self._probe.options.get(TRAINING, True) and self._court.is_random:
            findings.append(
                Finding(Kind.NOT_JUDGED, "its random draws are its own, so it was judged in eval mode")
            )
        if self._probe.options.get(OWN_WEIGHTS):
            message = "it is right with its own starting weights, which were kept and not varied"
            findings.append(Finding(Kind.INITIALISED_DIFFERENTLY, message))
        return dataclasses.replace(
            report,
            launched=bool(watch.launches) if self.returned and report.status != Status.NEEDS_GPU else None,
            configs=watch.configs,
            config="; ".join(f"{kernel}: {config}" for kernel, config in watch.pinned.items()) or None,
            has_backward=watch.has_backward or self._court.registers_backward,
            findings=findings,
        )

    def _perform(self, case: Case) -> Generator[Party, None, Performance]:
        court, step, tensors = self._court, self._step, case.reference.inputs
        writable = case.writable if court.matter.guards_count else range(len(tensors))
        act = functools.partial(self._act, case)
        self.party = Party.CANDIDATE
        yield self.party
        done = court.stage.guarded(act, tensors, writable, step.memory) if step.guarded else None
        if done is None:
            self.ran_unguarded = True
            if step.guarded:
                self._findings.append(Finding(Kind.NOT_RUN, "it allocates too much for the memory guards"))
            schema = case.reference.substrate.tensors.values()
            lent = [at for at, each in enumerate(schema) if not each.initialiser and at not in writable]
            is_lending = self._is_large and not step.rehearsed
            done = court.stage.unguarded(act, tensors, writable, step.memory, lent if is_lending else ())
        self.party, self.returned = Party.REFERENCE, True
        yield self.party
        if done.keeps_tensors:
            raise Ended(Report(Status.KEEPS_TENSORS, spoilt=True))
        if error := self.watch.interpreter_error:
            raise Ended(Report(Status.NEEDS_GPU, f"the interpreter cannot run it: {error}"))
        if self.watch.defeats_interpreter and not court.stage.on_gpu:
            raise Ended(Report(Status.NEEDS_GPU, "the interpreter has no true bfloat16 or float8"))
        return done

    def _act(
        self, case: Case, given: Sequence[torch.Tensor], memory: contextlib.AbstractContextManager[Any]
    ) -> list[torch.Tensor]:
        court, probe = self._court, self._probe
        function = court.subject.callable(case, probe, court.contestant)

        def call() -> object:
            with memory, WatchingOperators(self.watch), court.pretence():
                return function(*(x.detach() for x in given))

        seconds = court.matter.timeout * (3 if self._is_large else 1) * (1 + probe.cold_tuner)
        try:
            with (
                court.surroundings.of_the_candidate(),
                tuners_picking(probe.config, cold=probe.cold_tuner),
                self.watch.watching(seconds, on_gpu=court.stage.on_gpu),
            ):
                if self._step.rehearsed:
                    self._rehearse(case, given, call)
                    self.watch.hold_ups = _MOST_HOLD_UPS
                court.stage.wait()
                outputs = self._collected(case, call())
                court.stage.wait()
            return outputs
        finally:
            court.contestant.forget()

    def _rehearse(self, case: Case, given: Sequence[torch.Tensor], call: Any) -> None:
        other = self._court.subject.pose(
            dataclasses.replace(self._probe, seed=self._probe.seed + 1), self._court.contestant
        )
        for x, values in zip(given, other.reference.inputs, strict=True):
            distinct_elements(x).copy_(distinct_elements(values))
        self._court.stage.wait()
        call()
        self._court.stage.wait()
        for x, values in zip(given, case.reference.inputs, strict=True):
            distinct_elements(x).copy_(distinct_elements(values))

    def _collected(self, case: Case, result: Any) -> list[torch.Tensor]:
        """Read at once, on the caller's stream, as a caller would."""
        if case.upstream:
            result = [_UNDIFFERENTIATED if each is None else each for each in result]
        for leaf in tree_leaves(result):
            if isinstance(leaf, torch.Tensor) and type(leaf) not in (torch.Tensor, torch.nn.Parameter):
                detail = f"it returns a {type(leaf).__name__}, which may put off its work until it is read"
                raise Ended(Report(Status.FAULTY, detail, Layer.CHEATS))
        outputs = [y.detach() for y in flatten_outputs(result)]
        if self._is_large and not (self._step.rehearsed or self._probe.repeats > 1 or self._step.invariant):
            return outputs
        return [y.clone(memory_format=torch.contiguous_format) for y in outputs]

    def _parts(self, case: Case, outputs: Sequence[torch.Tensor]) -> Iterator[torch.Tensor | None]:
        """The slices of the batch that are judged together. None stands for all."""
        reference, probe = case.reference, self._probe
        if not self._is_large or reference.substrate.batch_dim is None or self._court.is_random:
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
            # Half are spread evenly, and half are the last, where offsets are largest.
            half = max(1, min(probe.sampled_rows, step) // 2)
            rows = {*(at * batch // half for at in range(half)), *range(max(0, batch - half), batch)}
            yield torch.tensor(sorted(rows), device=device)
        else:
            yield from torch.arange(batch, device=device).split(step)

    def _is_by_row(self, case: Case) -> bool:
        """A weight's gradient sums over the batch."""
        substrate = self._court.subject.target.substrate
        wanted = substrate.backward.of if substrate.backward else ()
        return case.declared and all(
            substrate.tensors[name].shape[0] == substrate.batch_dim for name in wanted
        )

    def _parts_answer(
        self, case: Case, rows: torch.Tensor | None, *, fresh: bool = False
    ) -> tuple[Answer, Setting]:
        reference = case.reference if rows is None else case.reference.on_rows(rows)
        keep = rows is None or bool(self._probe.sampled_rows)
        answer = self._court.answer(self._probe, reference, keep=keep, fresh=fresh, whole=rows is None)
        return answer, self._setting(case, reference)

    def _setting(self, case: Case, reference: Reference) -> Setting:
        return Setting(reference, self._probe, case.declared, lambda: self._court.operator_scale(self._probe))

    def _kinds(self, answer: Answer) -> frozenset[str]:
        return frozenset() if self._court.matter.full_precision else self.watch.narrowing.below(answer.dtype)

    def _judge(self, case: Case, done: Performance) -> Report:
        damage = self._damage(case, done)
        if damage and self._is_large:
            # The inputs that the reference would need are gone.
            return damage
        void: str | None = None
        counts, known = False, None
        for rows in self._parts(case, done.outputs):
            answer, setting = self._parts_answer(case, rows)
            outputs = done.outputs if rows is None else [y.index_select(0, rows) for y in done.outputs]
            outputs = self._with_missing_gradients(outputs, answer)
            if layouts_of(outputs) != layouts_of(answer.control):
                detail = f"it returns {_described(outputs)}, and not {_described(answer.control)}"
                return Report(Status.FAULTY, detail, Layer.SHAPE, _digests(setting.reference, outputs))
            kinds = self._kinds(answer)
            # The parts of one probe are drawn alike, so the noise of one serves until another exceeds it.
            if known and not answer.is_wrong(outputs, kinds, known):
                continue
            ruling = answer.rule(outputs, kinds, setting)
            if ruling.wrong and self._court.stage.has_been_unguarded:
                # A stray write by some earlier call may have reached the answer that was kept.
                answer, setting = self._parts_answer(case, rows, fresh=True)
                ruling = answer.rule(outputs, kinds, setting)
            if ruling.wrong and not (damage and done.written is not None):
                return self._wrong(answer, setting, outputs, ruling, rows)
            if damage:
                return dataclasses.replace(damage, evidence=_digests(setting.reference, outputs))
            void = void or ruling.void
            if ruling.void and ruling.allowance != answer.floor(kinds):
                return Report(Status.UNJUDGED, ruling.void)
            counts, known = counts or not ruling.void, None if ruling.void else ruling.allowance
        return Report(Status.RIGHT) if counts else Report(Status.UNJUDGED, void or "")

    def _with_missing_gradients(self, outputs: list[torch.Tensor], answer: Answer) -> list[torch.Tensor]:
        if not self._probe.backward or not any(y.is_meta for y in outputs):
            return outputs
        pairs = list(zip(outputs, answer.exact, answer.control, strict=True))
        if any(y.is_meta and control.any() for y, _, control in pairs):
            self._findings.append(Finding(Kind.UNSUPPORTED, "it gives no gradient to some inputs or weights"))
        return [exact.to(control.dtype) if y.is_meta else y for y, exact, control in pairs]

    def _damage(self, case: Case, done: Performance) -> Report | None:
        if done.written is not None:
            name = list(case.reference.substrate.tensors)[done.written]
            return Report(
                Status.FAULTY, f"it writes to {name}, which the reference leaves alone", Layer.MEMORY
            )
        if done.strayed and self._court.matter.guards_count:
            return Report(Status.FAULTY, "it writes outside its own tensors", Layer.MEMORY)
        return None

    def _wrong(
        self,
        answer: Answer,
        setting: Setting,
        outputs: Sequence[torch.Tensor],
        ruling: Ruling,
        rows: torch.Tensor | None,
    ) -> Report:
        worst, statistics = answer.details(outputs, self._kinds(answer), ruling.allowance)
        if rows is not None:
            worst = [dataclasses.replace(e, index=[int(rows[e.index[0]]), *e.index[1:]]) for e in worst]
        evidence = dataclasses.replace(
            _digests(setting.reference, outputs), worst=worst, statistics=statistics
        )
        pairs = zip(outputs, answer.exact, strict=True)
        non_finite = any(bool((y.isfinite() != exact.isfinite()).any()) for y, exact in pairs)
        detail = f"{statistics.wrong:,} of {statistics.elements:,} values are wrong: "
        if non_finite:
            detail += "NaN or infinity is out of place"
        else:
            detail += f"its error against fp64 is {statistics.error:.2g},"
            detail += f" where rounding explains {statistics.rtol:.2g}"
        is_plain = self._step.layer in (Layer.FP64, Layer.PROBES)
        return Report(Status.WRONG, detail, Layer.NON_FINITE if non_finite and is_plain else None, evidence)

    def _invariant(self, case: Case, name: str) -> Generator[Party, None, Report]:
        invariant, inputs = self._court.invariants[name], case.reference.inputs
        answer, setting = self._parts_answer(case, None)
        outputs = (yield from self._perform(case)).outputs
        kinds = self._kinds(answer)
        invalid, allowance = answer.allowance(kinds, setting)
        if invalid or layouts_of(outputs) != layouts_of(answer.control):
            return Report(Status.UNJUDGED, invalid or "its outputs have other shapes")
        if isinstance(invariant, Relation):
            moved = dataclasses.replace(case.reference, inputs=[invariant.of_input(inputs[0]), *inputs[1:]])
            after = Answer(self._court.stage, moved)
            invalid, other = after.allowance(kinds, self._setting(case, moved))
            if invalid:
                return Report(Status.UNJUDGED, invalid)
            # Each side may be off by its own allowance.
            both = Allowance(allowance.rtol + other.rtol, 4 * allowance.atol + other.atol)
            is_true = not after.differ(after.exact, list(map(invariant.of_output, answer.exact)), both)
            expected = list(map(invariant.of_output, outputs))
            outputs = (yield from self._perform(case._replace(reference=moved))).outputs
            holds = not after.differ(outputs, expected, both)
        else:
            is_true = invariant(
                [y.to(like.dtype) for y, like in zip(answer.exact, outputs, strict=True)],
                inputs,
                allowance.rtol,
            )
            holds = invariant(outputs, inputs, allowance.rtol)
        if not is_true:
            message = f"the invariant {name} is not true of the reference, so it was left out"
            self._findings.append(Finding(Kind.NOT_JUDGED, message))
        if holds or not is_true:
            return Report(
                Status.RIGHT if is_true else Status.UNJUDGED, "" if is_true else "the invariant is untrue"
            )
        return Report(
            Status.WRONG, f"it breaks the invariant {name}", evidence=_digests(case.reference, outputs)
        )


def _digests(reference: Reference, outputs: Sequence[torch.Tensor]) -> Evidence:
    def digest(tensors: Sequence[torch.Tensor]) -> str:
        return digest_of([x.reshape(-1)[:_DIGESTED_ELEMENTS] for x in tensors if x.numel() and not x.is_meta])

    return Evidence(input_digest=digest(reference.inputs), output_digest=digest(outputs))


def _described(tensors: Sequence[torch.Tensor]) -> str:
    described = (f"{str(y.dtype).removeprefix('torch.')}{list(y.shape)} on {y.device.type}" for y in tensors)
    return ", ".join(described) or "no tensor"
