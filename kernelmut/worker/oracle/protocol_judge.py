"""Judge a run as protocols do, against their own references."""

import contextlib
import dataclasses
import functools
import math
from collections.abc import Iterator, Sequence

import torch

from kernelmut.runtime import readings
from kernelmut.runtime.probe_jobs import ProtocolJob
from kernelmut.spec.probes.recipe import Probe
from kernelmut.spec.protocols.comparison import Comparison, ReferenceKind
from kernelmut.worker.execution.batches import BatchExecutor, ProgramRun
from kernelmut.worker.inputs import draw_inputs
from kernelmut.worker.launcher_calls import Launcher
from kernelmut.worker.low_bit import computable, is_code
from kernelmut.worker.oracle.comparers import OutputComparer
from kernelmut.worker.oracle.exact import Reference

_LARGEST_PIECE = 2**28
_LARGEST_COPY = 2**24
_Outputs = list[torch.Tensor]


class ProtocolJudge:
    """Compares programs with one case's references, which are computed once.

    References with identical outputs are compared only once, and share the result.
    """

    def __init__(
        self,
        executor: BatchExecutor,
        job: ProtocolJob,
        reference: Reference,
        original: Launcher,
        *,
        ignores_tf32: bool,
    ) -> None:
        """Evaluate the references.

        `ignores_tf32` says that the PyTorch reference is known to give the same bits at every TF32 setting,
        so it need not be evaluated at each.
        """
        self._executor, self._job, self._reference, self._original = executor, job, reference, original
        self._distinct: list[_Outputs] = []
        places: dict[ReferenceKind, int] = {}
        for kind in job.references:
            places[kind] = places.get(kind.without_tf32, -1) if ignores_tf32 else -1
            if places[kind] < 0:
                places[kind] = self._add(kind)
        self._places = list(places.values())
        by_tf32 = [places.get(kind) for kind in ReferenceKind().at_each_tf32]
        self.ignores_tf32 = len(set(by_tf32)) == 1 and None not in by_tf32
        # All `allclose` comparisons share one pass over the data. Every other comparison needs its own pass.
        self._fused = [check for check in job.comparisons if check.is_allclose]
        self._counted = [check for check in job.comparisons if not check.is_allclose]
        self._count = readings.margin_readings(len(job.comparisons))
        self._samples = {
            check: sampled_positions(check, self._like, job.probe.seed)
            for check in self._counted
            if check.sampled_elements
        }

    def judge_of(self, program: int) -> OutputComparer:
        measure = functools.partial(self._measure, program in self._job.detailed)
        return OutputComparer(self._like, self._count * len(self._distinct), measure)

    def arranged(self, runs: Sequence[ProgramRun]) -> list[ProgramRun]:
        """The runs with their readings reordered: margins and then verdicts, for each reference in turn."""
        return [run._replace(readings=self._arranged(run.readings)) if run.readings else run for run in runs]

    def _add(self, kind: ReferenceKind) -> int:
        self._like = outputs = self._evaluate_making_room(kind)
        equal = (
            at
            for at, known in enumerate(self._distinct)
            if all(torch.equal(*map(computable, pair)) for pair in pieces(outputs, known))
        )
        place = next(equal, len(self._distinct))
        # An equal answer replaces the earlier one, which may have been moved off the device.
        self._distinct[place : place + 1] = [outputs]
        return place

    def _evaluate_making_room(self, kind: ReferenceKind) -> _Outputs:
        """Evaluate a reference.

        If memory runs out, move the earlier references' outputs to the host and try again.
        """
        with contextlib.suppress(torch.OutOfMemoryError):
            return self._evaluate(kind)
        for outputs in self._distinct:
            outputs[:] = [output.cpu() for output in outputs]
        return self._evaluate(kind)

    def _evaluate(self, kind: ReferenceKind) -> _Outputs:
        return evaluate_reference(kind, self._reference, self._job.probe, self._original)

    def _measure(self, detailed: bool, out: torch.Tensor, candidates: Sequence[torch.Tensor]) -> None:
        measures, side = self._executor.measures, self._job.comparisons[0].relative_to
        tolerances = [(check.atol, check.rtol) for check in self._fused]
        first_count = readings.margin_readings(len(self._fused))
        for at, references in enumerate(self._distinct):
            own = out[at * self._count :]
            for candidate, expected in pieces(candidates, references):
                measures.against_reference(
                    own[:first_count], candidate, expected, side, tolerances, detailed=detailed
                )
            for slot, check in enumerate(self._counted, start=first_count):
                for candidate, expected in pieces(
                    *(self._seen(check, each) for each in (candidates, references))
                ):
                    measures.count_failures(own[slot : slot + 1], candidate, expected, check)

    def _seen(self, check: Comparison, outputs: Sequence[torch.Tensor]) -> Sequence[torch.Tensor]:
        if check not in self._samples:
            return outputs
        pairs = zip(outputs, self._samples[check], strict=True)
        return [computable(each).take(at.to(each.device)) for each, at in pairs]

    def _arranged(self, found: Sequence[float]) -> list[float]:
        sets = []
        for at in range(len(self._distinct)):
            own = found[at * self._count :][: self._count]
            failures = dict(zip((*self._fused, *self._counted), own[readings.FIRST_VERDICT :], strict=True))
            verdicts = (self._fails(check, failures[check], own) for check in self._job.comparisons)
            sets.append([*own[: readings.FIRST_VERDICT], *map(float, verdicts)])
        return [reading for at in self._places for reading in sets[at]]

    def _fails(self, check: Comparison, failures: float, margins: Sequence[float]) -> bool:
        compared = sum(each.numel() for each in self._samples.get(check, self._like))
        return fails(check, failures, compared, margins)


def evaluate_reference(
    kind: ReferenceKind, reference: Reference, probe: Probe, original: Launcher
) -> _Outputs:
    """The outputs of one kind of reference on a probe."""
    if kind.own_weights and reference.substrate.weights:
        apart = dataclasses.replace(probe, weight_seed=probe.weight_seed + 1)
        inputs = draw_inputs(reference.substrate, apart, reference.inputs[0].device)
        reference = dataclasses.replace(reference, inputs=inputs)
    if kind.source == "fp64":
        working = getattr(torch, probe.dtype)
        return [output if is_code(output.dtype) else output.to(working) for output in reference.exact()]
    if kind.source == "original":
        reference = dataclasses.replace(reference, function=original)
    return reference.in_working_dtype(kind.tf32)


def sampled_positions(check: Comparison, outputs: Sequence[torch.Tensor], seed: int) -> _Outputs:
    """For each output, the positions that are compared. They are the same for every program."""
    generator = torch.Generator().manual_seed(seed)
    return [
        torch.randint(output.numel(), (check.sampled_elements,), generator=generator).to(output.device)
        if output.numel() > check.sampled_elements
        else torch.arange(output.numel(), device=output.device)
        for output in outputs
    ]


def fails(check: Comparison, failures: float, compared: int, margins: Sequence[float]) -> bool:
    """Whether a comparison rejects a run, given how many of the compared elements fail."""
    scale = margins[readings.CANDIDATE_SCALE]
    if check.forbids_non_finite and scale == math.inf:
        return True
    if check.zeros_fail and scale == 0 and margins[readings.REFERENCE_SCALE] > 0:
        return True
    if not failures or check.matched_ratio == 1:
        return failures > 0
    return 1 - failures / compared < check.matched_ratio


def pieces(
    on_device: Sequence[torch.Tensor], anywhere: Sequence[torch.Tensor]
) -> Iterator[tuple[torch.Tensor, torch.Tensor]]:
    """Yield matching pieces of two lists of outputs, both on the device of the first list.

    Large outputs are flattened and split, to limit the memory that a comparison takes.
    """
    for ours, theirs in zip(on_device, anywhere, strict=True):
        size = _LARGEST_PIECE if ours.device == theirs.device else _LARGEST_COPY
        if ours.numel() <= size:
            yield ours, theirs.to(ours.device)
            continue
        for piece, other in zip(ours.reshape(-1).split(size), theirs.reshape(-1).split(size), strict=True):
            yield piece, other.to(piece.device)
