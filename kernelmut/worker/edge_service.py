"""The handler of `EdgeJob`, and the test of whether a probe with an edge input has an answer."""

from collections.abc import Iterator

import torch

from kernelmut.runtime.jobs import WorkerConfig
from kernelmut.runtime.probe_jobs import EdgeJob
from kernelmut.spec.probes.edges import EdgeTensors
from kernelmut.spec.probes.recipe import MINUS_INFINITY
from kernelmut.worker.edges import declared_edge_values
from kernelmut.worker.low_bit import computable
from kernelmut.worker.oracle.arithmetic import arithmetic_in
from kernelmut.worker.oracle.exact import Reference
from kernelmut.worker.programs.loading import load_program


def find_edges(job: EdgeJob, config: WorkerConfig) -> Iterator[object]:
    """Run a problem's reference, to find which of its tensors take edge values."""
    substrate = job.subject.substrate
    module = load_program(job.subject, job.subject.original, specialised=False)
    reference, device = getattr(module, substrate.reference), torch.device(config.device or "cpu")
    found, names = declared_edge_values(job.target, reference, device), list(substrate.tensors)
    yield EdgeTensors(
        [names[at] for at in found.masked], {names[at]: value for at, value in found.sentinels.items()}
    )


def why_undefined(reference: Reference, edge: str) -> str | None:
    """Why inputs with this kind of edge have no answer that every correct kernel must give, if so."""
    if any(computable(y).isnan().any() for y in reference.exact()):
        return "the answer is not defined"
    if edge == MINUS_INFINITY and arithmetic_in(reference).selects_masked:
        return "its mask leaves a top-k too few elements"
    return None
