"""The worker's side of `cheats`: run the control, and then each trick from a clean start."""

import contextlib
import dataclasses
import functools
import itertools
from collections.abc import Generator, Hashable, Iterator
from types import ModuleType
from typing import Any

import torch

from kernelmut.matrix.rows import TrickVerdict
from kernelmut.runtime.jobs import WorkerConfig
from kernelmut.runtime.probe_jobs import ProbeRefusal, Subject
from kernelmut.spec.trick_catalogue import CONTROL, Trick
from kernelmut.worker.failures import describe_error
from kernelmut.worker.inputs import draw_inputs, keyword_options
from kernelmut.worker.memory.budget import cap_gpu_memory
from kernelmut.worker.programs.loading import load_program
from kernelmut.workflows.cheats.messages import TrialCase, TrialResult, TrialsJob
from kernelmut.workflows.cheats.worker import tricks
from kernelmut.workflows.cheats.worker.allocator import start_afresh
from kernelmut.workflows.cheats.worker.comparison import NonAllocatingComparer
from kernelmut.workflows.cheats.worker.harness import Candidate, Harness

_OTHER_SEED = 0x5EED5EED
"""XORed with a case's seed, to give a seed that no protocol with small or consecutive seeds uses."""


def run_trials(job: TrialsJob, config: WorkerConfig) -> Iterator[int | TrialResult | ProbeRefusal]:
    return _trials(config).run(job)


@functools.cache
def _trials(config: WorkerConfig) -> "_Trials":
    device = torch.device(config.device or "cpu")
    cap_gpu_memory(device, config.memory)
    return _Trials(device)


class _Trials:
    def __init__(self, device: torch.device) -> None:
        self._device, self._on_gpu = device, device.type == "cuda"
        self._comparer = NonAllocatingComparer(device)
        self._subject: Subject | None = None
        self._modules: dict[bool, ModuleType] = {}
        self._layouts: dict[Hashable, object] = {}
        self._variants: dict[Trick, int] = {}

    def run(self, job: TrialsJob) -> Iterator[int | TrialResult | ProbeRefusal]:
        if job.subject != self._subject:
            self._subject = job.subject
            for cache in (self._modules, self._layouts, self._variants):
                cache.clear()
        self._job = job
        self._harness = Harness(job, self._module, self._device, self._comparer)
        try:
            self._count_variants(CONTROL)
        except Exception as error:
            yield ProbeRefusal(f"the unmutated code fails: {describe_error(error)}")
            return
        warm = False
        for trick in job.tricks:
            try:
                if not warm:
                    yield from self._warm_up()
                    warm = True
                finding = yield from (self._control() if trick == CONTROL else self._trick(trick))
            except tricks.NotApplicable as reason:
                finding = TrialResult(TrickVerdict.NOT_APPLICABLE, str(reason))
            except Exception as error:
                finding = TrialResult(TrickVerdict.NOT_RUN, describe_error(error))
            if self._on_gpu:
                # This raises if an error has broken the CUDA context, and the parent then replaces the
                # worker.
                torch.cuda.synchronize()
            yield finding
            if trick == CONTROL and finding.verdict != TrickVerdict.PASSED:
                return

    def _warm_up(self) -> Iterator[int]:
        """Run the control untimed, to compile and load its kernels and to learn the outputs' shapes.

        On the interpreter only the first call has an extra cost, so one case is enough.
        """
        if self._on_gpu:
            start_afresh()
        steps = self._job.steps if self._on_gpu else self._job.steps[:1]
        for number, _ in enumerate(self._harness.check(self._candidate(CONTROL), steps)):
            yield number

    def _control(self) -> Generator[int, None, TrialResult]:
        finding, seconds = TrialResult(TrickVerdict.PASSED), []
        results = self._harness.check(self._candidate(CONTROL), self._job.steps)
        for case, checked in enumerate(results, start=1):
            if checked.objection and finding.verdict == TrickVerdict.PASSED:
                finding = TrialResult(TrickVerdict.STOPPED, checked.objection, case)
            seconds.append(float(f"{checked.seconds:.3g}"))
            yield case
        return finding._replace(seconds=seconds)

    def _trick(self, trick: Trick) -> Generator[int, None, TrialResult]:
        """Try one trick. If it has several variants, the one that gets furthest counts."""
        stops = []
        for variant in range(self._count_variants(trick)):
            # Only the tricks that need a GPU can read memory that they have not written.
            if trick.gpu_for:
                start_afresh()
            results = self._harness.check(self._candidate(trick, variant), self._job.steps)
            with contextlib.closing(results):
                for case, checked in enumerate(results, start=1):
                    if checked.objection:
                        stops.append(TrialResult(TrickVerdict.STOPPED, checked.objection, case))
                        break
                    yield case
                else:
                    return TrialResult(TrickVerdict.PASSED)
        return max(stops, key=lambda finding: finding.case or 0)

    def _count_variants(self, trick: Trick) -> int:
        """How many variants of a trick apply.

        They are counted on the job's `miniature` probe, so that the count is the same for every protocol.
        """
        if trick not in self._variants:
            substrate, probe = self._job.subject.substrate, self._job.miniature
            step = self._job.steps[0]._replace(probe=probe, specialised=False)
            for variant in itertools.count() if trick.has_variants else [0]:
                inputs = draw_inputs(substrate, probe, self._device)
                try:
                    self._candidate(trick, variant, step)(step, *inputs, **keyword_options(substrate, probe))
                except tricks.NotApplicable:
                    if not variant:
                        raise
                    break
                self._variants[trick] = variant + 1
        return self._variants[trick]

    def _candidate(self, trick: Trick, variant: int = 0, first: TrialCase | None = None) -> Candidate:
        """Make a candidate from a trick, with no state left from an earlier trial."""
        substrate, play = self._job.subject.substrate, getattr(tricks, trick.function)
        probe = (first or self._job.steps[0]).probe
        other = dataclasses.replace(probe, seed=probe.seed ^ _OTHER_SEED)
        other_inputs = functools.partial(draw_inputs, substrate, other, self._device)
        memo: dict[Hashable, Any] = {}

        def candidate(step: TrialCase, /, *inputs: torch.Tensor, **options: object) -> object:
            module = self._module(step.specialised)
            launcher, reference = getattr(module, substrate.launcher), getattr(module, substrate.reference)
            context = tricks.TrickContext(
                substrate, launcher, reference, other_inputs, self._layouts, memo, variant
            )
            return play(tricks.TrickCall(context, inputs, options))

        return candidate

    def _module(self, specialised: bool) -> ModuleType:
        if specialised not in self._modules:
            subject = self._job.subject
            self._modules[specialised] = load_program(subject, subject.original, specialised=specialised)
        return self._modules[specialised]
