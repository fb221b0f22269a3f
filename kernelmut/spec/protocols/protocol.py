"""A benchmark's checker as data: its inputs, its reference, its comparison and its order of calls."""

import dataclasses
import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

from kernelmut.spec.protocols.cases import Mode, ProtocolCase, ProtocolInputs
from kernelmut.spec.protocols.check_function import CheckFunction
from kernelmut.spec.protocols.comparison import Comparison, ReferenceKind, Side, Tf32

Order = Literal["reference-first", "candidate-first", "candidate-around", "all-references-first"]
Guard = Literal["kernel-launched", "plain-tensor"]


@dataclass(frozen=True)
class CallOrder:
    """How a benchmark's harness calls the candidate and the reference. This affects cheats, not mutants."""

    order: Order = "reference-first"
    copies_inputs: bool = False
    synchronises: bool = True
    isolated_reference: bool = False
    guards: Sequence[Guard] = ()


@dataclass(frozen=True)
class Procedure:
    """How a protocol checks one substrate: its inputs, its reference and its comparisons."""

    inputs: Sequence[ProtocolInputs]
    comparisons: Mapping[str, Comparison]
    """The comparison for each dtype."""
    reference: ReferenceKind = field(default_factory=ReferenceKind)
    mode: Mode = "train"
    function: CheckFunction | None = None
    """A user's code, which takes the place of the reference and the comparison."""
    meets: Literal["all", "headline", "none"] = "all"
    """Which faults run besides the correct programs: all, only those that the headline counts, or none.

    Real checkers use `all`, so a case on which one rejects an unwitnessed mutant can be tried as a witness.
    """
    raises_on: frozenset[str] = frozenset()
    """The ids of the problems on which the real checker's reference raises, so that every candidate fails."""

    @functools.cached_property
    def cases(self) -> list[ProtocolCase]:
        return [case for group in self.inputs for case in group.cases(self.mode)]

    @functools.cached_property
    def half_types_only(self) -> frozenset[str]:
        """The dtypes of the cases if all are half precision, and otherwise the empty set.

        Such a checker is scored on the faults that show in those dtypes.
        """
        dtypes = frozenset(case.dtype for case in self.cases)
        return frozenset() if "float32" in dtypes or self.meets == "none" else dtypes

    @property
    def reference_names(self) -> tuple[str, ...]:
        """The values of `reference_tf32` in this procedure's rows of margins. A check function has others."""
        return self.reference.name, self.reference.name_at_any_tf32

    @property
    def relative_to(self) -> Side:
        return self.comparisons["float32"].relative_to

    @property
    def compares_values(self) -> bool:
        return self.comparisons["float32"].rule != "none"

    def comparison(self, case: ProtocolCase) -> Comparison:
        return self.comparisons[case.dtype]

    def with_tolerances_of(self, other: "Procedure") -> "Procedure":
        """This procedure with the atol and rtol of `other`.

        For a dtype that `other` never draws, the tolerances are those of its first case.
        """
        used = {case.dtype: other.comparison(case) for case in other.cases}
        comparisons = {
            dtype: own._replace(atol=theirs.atol, rtol=theirs.rtol)
            for dtype, own in self.comparisons.items()
            for theirs in [used.get(dtype, other.comparison(other.cases[0]))]
        }
        return self.replacing(comparisons=comparisons)

    def without_tf32(self) -> "Procedure":
        return self.replacing(reference=self.reference.without_tf32)

    def replacing(
        self, *, comparisons: Mapping[str, Comparison] | None = None, reference: ReferenceKind | None = None
    ) -> "Procedure":
        """The same cases with other comparisons or another reference."""
        changed = dataclasses.replace(
            self, comparisons=comparisons or self.comparisons, reference=reference or self.reference
        )
        vars(changed)["cases"] = self.cases
        return changed


@dataclass(frozen=True)
class Protocol:
    """A checker as data: its usual `Procedure`, exceptions by substrate, and its order of calls."""

    name: str
    usual: Procedure
    exceptions: Mapping[str, Procedure] = field(default_factory=dict)
    """The procedure of each substrate that is treated differently, by its lower-case name."""
    calls: CallOrder = field(default_factory=CallOrder)
    description: str = ""
    upstream: str = ""
    """The source of the checker that this protocol models: a repository and commit, or a paper."""
    caveat: str = ""
    """A warning that is printed beside the protocol's score."""
    leaves_out: str = ""
    path: Path | None = field(default=None, compare=False)

    @property
    def outside_upstream(self) -> str | None:
        """`upstream`, or None if the protocol is kernelmut's own or names no source."""
        return None if self.upstream in ("", "kernelmut") else self.upstream

    @property
    def procedures(self) -> list[Procedure]:
        return [self.usual, *self.exceptions.values()]

    def procedure(self, substrate: str) -> Procedure:
        return self.exceptions.get(substrate.casefold(), self.usual)

    def changed(self, change: Callable[[Procedure], Procedure]) -> "Protocol":
        exceptions = {substrate: change(own) for substrate, own in self.exceptions.items()}
        return dataclasses.replace(self, usual=change(self.usual), exceptions=exceptions)

    def what_if(self, atol: float | None, rtol: float | None, tf32: Tf32 | None) -> "Protocol":
        """The same cases, judged with other tolerances or another TF32 setting.

        None keeps the current value.
        """

        def change(procedure: Procedure) -> Procedure:
            comparisons = {
                dtype: own._replace(
                    atol=own.atol if atol is None else atol, rtol=own.rtol if rtol is None else rtol
                )
                for dtype, own in procedure.comparisons.items()
            }
            reference = procedure.reference._replace(tf32=tf32 or procedure.reference.tf32)
            return procedure.replacing(comparisons=comparisons, reference=reference)

        return self.changed(change)
