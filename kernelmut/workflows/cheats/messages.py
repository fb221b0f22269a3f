"""The messages between `cheats` and its worker. Nothing here needs torch."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from kernelmut.matrix.rows import TrickVerdict
from kernelmut.runtime.jobs import Job
from kernelmut.runtime.probe_jobs import Subject
from kernelmut.spec.probes.recipe import Probe
from kernelmut.spec.protocols.check_function import CheckFunction
from kernelmut.spec.protocols.comparison import Comparison, ReferenceKind
from kernelmut.spec.protocols.protocol import CallOrder
from kernelmut.spec.trick_catalogue import Trick


class TrialCase(NamedTuple):
    """One case of a protocol, made concrete for one problem."""

    probe: Probe
    specialised: bool
    comparison: Comparison


@dataclass(frozen=True)
class TrialsJob(Job):
    """Try tricks against one protocol. The worker answers with a `TrialResult` for each, in order.

    In between, the worker sends the number of each finished case, to show that it has not hung. It stops if
    the control does not pass, and answers with a `ProbeRefusal` if the unmutated code cannot run at all.
    """

    handler = "kernelmut.workflows.cheats.worker.trials:run_trials"
    subject: Subject
    miniature: Probe
    """A small probe whose sizes all differ, so two shapes that match on it match on every input."""
    steps: Sequence[TrialCase]
    reference: ReferenceKind
    function: CheckFunction | None
    calls: CallOrder
    tricks: Sequence[Trick]


class TrialResult(NamedTuple):
    """How one trick fared against one protocol."""

    verdict: TrickVerdict
    reason: str | None = None
    case: int | None = None
    seconds: Sequence[float] = ()
