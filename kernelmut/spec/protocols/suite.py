"""A suite: chosen probes for each problem, judged by the fp64 oracle. It is stored as JSON."""

import math
import reprlib
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from importlib import resources
from pathlib import Path
from typing import Any

from kernelmut.errors import InputError, folded
from kernelmut.spec.allowance import ORACLE_VERSION
from kernelmut.spec.probes.pool import NamedProbe
from kernelmut.spec.probes.recipe import Probe
from kernelmut.support import user_files
from kernelmut.support.toml_document import whole

SUITE_FORMAT_VERSION = 1
_COMPARISON = {"kind": "oracle", "version": ORACLE_VERSION}
_NUMBERS = ("seed", "weight_seed", "generator", "config", "repeats", "sampled_rows")
_WHOLE = whole(0)


@dataclass(frozen=True)
class Suite:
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
    """Probes by a problem's id, as someone may have typed it."""

    def __init__(self, problems: Mapping[str, Sequence[NamedProbe]]) -> None:
        self._problems = problems
        self._folded = {name.casefold(): probes for name, probes in problems.items()}

    def __getitem__(self, name: str) -> Sequence[NamedProbe]:
        return self._problems[name] if name in self._problems else self._folded[name.casefold()]

    def __iter__(self) -> Iterator[str]:
        return iter(self._problems)

    def __len__(self) -> int:
        return len(self._problems)


def read_suite(path: Path) -> Suite:
    data = user_files.read_json(path)
    try:
        data = _as_meant(data, numbers=["format_version"])
        if data["format_version"] > SUITE_FORMAT_VERSION:
            raise InputError(f"it has format {data['format_version']}, newer than this kernelmut reads")
        if _as_meant(data["comparison"], numbers=["version"], names=["kind"]) != _COMPARISON:
            raise InputError(f"its comparison is {data['comparison']}, and only {_COMPARISON} is known")
        problems = {
            problem: list(map(_named_probe, entries)) for problem, entries in data["problems"].items()
        }
        return Suite(path.stem, str(data.get("description", "")), _InAnyCase(problems))
    except KeyError as error:
        raise InputError(f"{path} is not a suite: it lacks {error}") from error
    except (InputError, ValueError, TypeError, AttributeError, OverflowError) as error:
        raise InputError(f"{path} is not a usable suite: {error}") from error


def _named_probe(entry: Any) -> NamedProbe:
    recipe = _as_meant(entry["probe"], numbers=_NUMBERS, names=["dtype", "layout", "upstream_layout"])
    recipe["sizes"] = _as_meant(recipe["sizes"], numbers=recipe["sizes"])
    recipe["values"] = {
        tensor: _as_meant(values, names=["distribution"]) for tensor, values in recipe["values"].items()
    }
    name, probe = str(entry["name"]), Probe.from_json(recipe)
    for tensor, values in probe.values.items():
        # Such an input is never valid, so the suite would seem to catch nothing with it.
        if not (math.isfinite(values.scale) and math.isfinite(values.offset)):
            raise InputError(f"'{name}' draws {tensor} as {values}, and a scale and an offset must be finite")
    return NamedProbe(name, probe)


def _as_meant(table: Any, *, numbers: Collection[str] = (), names: Collection[str] = ()) -> dict[str, Any]:
    """Under these keys, a whole number may be in quotes, and a name in any letter case."""
    if not isinstance(table, dict):
        raise ValueError(f"it has {reprlib.repr(table)} in place of an object")
    meant = dict(table)
    for key, value in table.items():
        if key in names and isinstance(value, str):
            meant[key] = folded(value)
        elif key in numbers:
            try:
                meant[key] = _WHOLE(value)
            except ValueError as error:
                raise ValueError(f"{key} must be {error}, not {reprlib.repr(value)}") from error
    return meant


def shipped_suites() -> dict[str, Path]:
    folder = Path(str(resources.files("kernelmut.suites")))
    return {path.stem: path for path in sorted(folder.glob("*.json"))}
