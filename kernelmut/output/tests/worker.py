"""The handlers of the jobs that record, in a worker, what a generated test cannot draw or compute."""

from collections.abc import Iterator

import torch

from kernelmut.output.tests.pytest_cases import Sample, StoredOutput
from kernelmut.output.tests.pytest_regression import ListingJob, SamplingJob
from kernelmut.runtime.jobs import WorkerConfig
from kernelmut.runtime.probe_jobs import Program
from kernelmut.worker.dtypes import dtype_name
from kernelmut.worker.inputs import distinct_elements, draw_inputs
from kernelmut.worker.launcher_calls import as_probed
from kernelmut.worker.programs.loading import load
from kernelmut.worker.programs.user_functions import run_apart
from kernelmut.worker.standalone import allowed_error, wrong_elements

_SPREAD = 4
"""How many evenly spaced elements of each output are also recorded, to catch faults that were not seeded."""


def list_related(job: ListingJob, _: WorkerConfig) -> Iterator[object]:
    """Draw a probe, and list the elements of its related tensors."""
    tensors = job.substrate.tensors_for(backward=job.probe.backward)
    drawn = zip(tensors.items(), draw_inputs(job.substrate, job.probe, "cpu"), strict=True)
    yield {name: elements_of(x) for (name, tensor), x in drawn if tensor.is_related}


def elements_of(x: torch.Tensor) -> list[float]:
    """A tensor's distinct elements in row-major order. Floats have the fewest digits that give them back."""
    x = distinct_elements(x).detach().cpu().flatten()
    if x.is_floating_point() and x.dtype != torch.float64:
        return [float(str(each)) for each in x.float().numpy()]
    return list((x if x.is_floating_point() else x.long()).tolist())


def sample_outputs(job: SamplingJob, config: WorkerConfig) -> Iterator[object]:
    """Pick a few elements of the original's outputs, such that each mutant changes at least one of them."""
    substrate = job.subject.substrate
    inputs = draw_inputs(substrate, job.probe, torch.device(config.device or "cpu"))

    def outputs_of(program: Program) -> list[torch.Tensor]:
        launcher = getattr(load(job.subject.folder, program.path, specialised=False), substrate.launcher)
        return run_apart(as_probed(launcher, substrate, job.probe), inputs)

    original = outputs_of(job.subject.original)
    allowed = [allowed_error(y, y.dtype, job.gate.rtol or 0, job.gate.atol or 0) for y in original]
    chosen = [set(torch.linspace(0, y.numel() - 1, _SPREAD).long().tolist()) for y in original]
    for program in job.mutants:
        # Prefer elements that are off by 4 times the allowed error, so that another device's rounding does
        # not hide the fault.
        for room in (4, 1):
            triples = zip(outputs_of(program), original, allowed, strict=True)
            wrong = [
                wrong_elements(y, was, room * most).flatten().nonzero()[:, 0] for y, was, most in triples
            ]
            places = [set(each.tolist()) for each in wrong]
            if any(places):
                break
        if any(places) and all(map(set.isdisjoint, places, chosen)):
            output = next(at for at, own in enumerate(places) if own)
            chosen[output].add(max(places[output]))
    yield [dtype_name(y.dtype) for y in original]
    yield [
        StoredOutput(
            tuple(y.shape),
            [Sample(at, y.flatten()[at].item(), float(most.flatten()[at])) for at in sorted(own)],
        )
        for y, most, own in zip(original, allowed, chosen, strict=True)
    ]
