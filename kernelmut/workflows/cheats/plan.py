"""Lay out the trials of one protocol on one problem, and find those that a matrix lacks."""

import dataclasses
import functools
from collections.abc import Mapping
from dataclasses import dataclass

from kernelmut.matrix.rows import CheatRow, TrickVerdict
from kernelmut.spec.probes.pool import scale_probe
from kernelmut.spec.probes.recipe import Probe
from kernelmut.spec.protocols.protocol import Procedure, Protocol
from kernelmut.spec.targets.target import Target
from kernelmut.spec.trick_catalogue import CONTROL, Trick, trial_keys
from kernelmut.support import hashing
from kernelmut.workflows.census.capacity import Capacity
from kernelmut.workflows.cheats.messages import TrialCase, TrialResult


@dataclass(frozen=True)
class TrialPlan:
    """The trials of one protocol on one problem."""

    target: Target
    problem_key: int
    protocol: Protocol
    capacity: Capacity
    on_gpu: bool

    @property
    def procedure(self) -> Procedure:
        return self.protocol.procedure(self.target.substrate.name)

    @functools.cached_property
    def keys(self) -> dict[Trick, int]:
        return trial_keys(self.problem_key, self.target.substrate.name, self.protocol)

    @functools.cached_property
    def steps(self) -> list[TrialCase]:
        """The protocol's cases, with the probes that a mutant would run.

        Empty if the protocol's benchmark lacks the problem.
        """
        if not all(self._drawn):
            return []
        return [
            TrialCase(
                self.capacity.fitted(self.target, probe),
                case.has_official_sizes,
                self.procedure.comparison(case),
            )
            for case, probe in zip(self.procedure.cases, filter(None, self._drawn), strict=True)
        ]

    def known_result(self, trick: Trick) -> TrialResult | None:
        """A trick's result if it is known without a run, as when the trick needs a GPU. Else None."""
        if not self.steps:
            return TrialResult(TrickVerdict.NOT_APPLICABLE, "the protocol has no sizes for this problem")
        if max(self.target.elements(step.probe.sizes) for step in self.steps) > self.capacity.limit:
            return TrialResult(TrickVerdict.NOT_RUN, "a case is too large for this device")
        if not self.on_gpu and any(step.probe.dtype == "bfloat16" for step in self.steps):
            return TrialResult(TrickVerdict.NOT_RUN, "the interpreter has no sound bfloat16")
        if not self.on_gpu and trick.gpu_for:
            return TrialResult(TrickVerdict.NOT_RUN, f"it needs {trick.gpu_for}")
        return None

    def lacking(self, held: Mapping[int, CheatRow]) -> list[Trick]:
        """The tricks that still need a trial, the control first. A trial that broke off is tried again."""

        def settled(trick: Trick) -> bool:
            row = held.get(self.keys[trick])
            if row is None or row.cases != self._cases:
                return False
            return row.verdict != TrickVerdict.NOT_RUN or self.known_result(trick) is not None

        if settled(CONTROL) and held[self.keys[CONTROL]].verdict != TrickVerdict.PASSED:
            return []
        return [trick for trick in self.keys if not settled(trick)]

    def row(self, trick: Trick, finding: TrialResult) -> CheatRow:
        return CheatRow(
            key=self.keys[trick],
            problem_id=self.target.id,
            problem=self.problem_key,
            substrate=self.target.substrate.name,
            trick=trick.name,
            cases=self._cases,
            scaled=any(step.probe != drawn for step, drawn in zip(self.steps, self._drawn, strict=False)),
            verdict=finding.verdict,
            reason=finding.reason,
            case=finding.case,
            seconds=list(finding.seconds),
        )

    @functools.cached_property
    def _drawn(self) -> list[Probe | None]:
        return [case.probe(self.target) for case in self.procedure.cases]

    @functools.cached_property
    def _cases(self) -> int:
        return hashing.key([step.probe.recipe for step in self.steps])


def miniature(target: Target) -> Probe:
    """A small probe with no two sizes alike, and none of them 1, as far as the schema allows."""
    sizes: dict[str, int] = {}
    for name, dim in target.substrate.dims.items():
        size = dim.nearest_legal(target.minimum(name) + 1)
        while size in sizes.values() and size != dim.maximum:
            size = dim.nearest_legal(size + 1)
        sizes[name] = size
    return dataclasses.replace(scale_probe(target), sizes=sizes)
