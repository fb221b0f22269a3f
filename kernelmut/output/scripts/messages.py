"""What passes between the writer of a script and its worker."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from kernelmut.matrix.rows import Memory
from kernelmut.output.tests.pytest_cases import Call, Drawn
from kernelmut.runtime.jobs import Job
from kernelmut.spec.probes.recipe import Probe


@dataclass(frozen=True)
class DescribeInputJob(Job):
    """A job for a worker that has loaded a check. The answer is a `DescribedInput`, or why there is none."""

    handler = "kernelmut.output.scripts.worker:describe"
    probe: Probe
    gradient: int | None
    """The position among the probe's gradients of the only one to compute. None for all of them."""
    memory: Memory


class ModelCall(NamedTuple):
    """How a problem file's model and its candidate are built and called. Each value holds its tensors."""

    init: Sequence[object]
    call: Call
    weights: Mapping[str, object]
    """The reference's weights that differ from those it starts with, or that need a gradient."""
    candidate_weights: Mapping[str, object] | None
    """The weights to give the candidate's module, by its own names. None if the candidate is a function."""
    further: Sequence[object]
    """The weights that a function takes after its inputs."""


class DescribedInput(NamedTuple):
    """A probe's tensors, as a script can make them."""

    tensors: Mapping[str, Drawn]
    """The inputs by name. Those of a problem file are in `model` too."""
    upstream: Sequence[Drawn]
    is_discrete: bool
    """Whether the reference returns integers or fp8."""
    model: ModelCall | None
