"""A suite: chosen probes for each problem, judged by the fp64 oracle. It is stored as JSON."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from importlib import resources
from pathlib import Path
from typing import Annotated, Any, Self

from pydantic import Field, model_validator

from kernelmut.spec.allowance import ORACLE_VERSION
from kernelmut.spec.probes.pool import NamedProbe
from kernelmut.spec.probes.stored import StoredProbe
from kernelmut.support.stored import AnyCase, FileFormat, Stored, WholeNumber

SUITE_FORMAT_VERSION = 1
_COMPARISON = {"kind": "oracle", "version": ORACLE_VERSION}


@dataclass(frozen=True)
class Suite:
    """Chosen probes for each problem, judged against fp64."""

    name: str
    description: str
    problems: Mapping[str, Sequence[NamedProbe]]

    def to_json(self) -> dict[str, Any]:
        return {
            "format_version": SUITE_FORMAT_VERSION,
            "description": self.description,
            "comparison": _COMPARISON,
            "problems": {
                problem: [{"name": name, "probe": probe.to_json()} for name, probe in probes]
                for problem, probes in self.problems.items()
            },
        }


class _InAnyCase(Mapping[str, Sequence[NamedProbe]]):
    """A suite's probes by problem id. Lookups ignore letter case."""

    def __init__(self, problems: Mapping[str, Sequence[NamedProbe]]) -> None:
        self._problems = problems
        self._folded = {name.casefold(): probes for name, probes in problems.items()}

    def __getitem__(self, name: str) -> Sequence[NamedProbe]:
        return self._problems[name] if name in self._problems else self._folded[name.casefold()]

    def __iter__(self) -> Iterator[str]:
        return iter(self._problems)

    def __len__(self) -> int:
        return len(self._problems)


class _Comparison(Stored):
    kind: Annotated[str, AnyCase]
    version: WholeNumber

    @model_validator(mode="after")
    def _is_known(self) -> Self:
        if self.model_dump() != _COMPARISON:
            raise ValueError(f"it is {self.model_dump()}, and only {_COMPARISON} is known")
        return self


class _Entry(Stored):
    name: str = Field(coerce_numbers_to_str=True)
    probe: StoredProbe

    @model_validator(mode="after")
    def _is_finite(self) -> Self:
        for tensor, values in self.probe.values.items():
            # A non-finite input is never a valid probe, so it would silently catch nothing.
            if not (math.isfinite(values.scale) and math.isfinite(values.offset)):
                raise ValueError(f"the scale and the offset with which it draws {tensor} must be finite")
        return self


class _StoredSuite(Stored):
    format_version: WholeNumber
    description: str = ""
    comparison: _Comparison
    problems: dict[str, list[_Entry]]


_FORMAT = FileFormat("a usable suite", _StoredSuite, SUITE_FORMAT_VERSION)


def read_suite(path: Path) -> Suite:
    """Read a suite's file. The suite's name is the file's stem."""
    stored = _FORMAT.read(path)
    problems = {
        problem: [NamedProbe(entry.name, entry.probe.probe()) for entry in entries]
        for problem, entries in stored.problems.items()
    }
    return Suite(path.stem, stored.description, _InAnyCase(problems))


def shipped_suites() -> dict[str, Path]:
    """The file of each bundled suite, by name."""
    folder = Path(str(resources.files("kernelmut.suites")))
    return {path.stem: path for path in sorted(folder.glob("*.json"))}
