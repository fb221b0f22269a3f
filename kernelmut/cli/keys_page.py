"""Write `docs/json.md`, the reference of JSON keys, table columns and declarations, from their records."""

import ast
import dataclasses
import enum
import inspect
import itertools
import sys
import textwrap
import typing
from collections.abc import Iterator, Sequence
from pkgutil import resolve_name
from typing import Any

from kernelmut import api
from kernelmut.api import results
from kernelmut.matrix.rows import TABLES
from kernelmut.matrix.rulings import Ruling
from kernelmut.spec.probes.recipe import Probe
from kernelmut.substrate import Substrate

RESULTS: dict[str, Sequence[type]] = {
    "audit": [results.AuditResult, results.PytestAudit],
    "calibrate": [results.CalibrationResult],
    "cheats": [results.CheatsResult],
    "check": [results.CheckResult],
    "compare": [results.Difference],
    "doctor": [results.Diagnosis],
    "init": [results.InferredSchema],
    "ladder": [results.LadderResult],
    "league": [results.League],
    "mend": [results.Repair],
    "merge": [results.MatrixSummary],
    "mutate": [results.Edit],
    "referee": [Ruling],
    "replay": [results.Replay, results.FailureReplay],
    "report": [results.Report],
    "run": [results.RunResult],
    "show": [results.MutantDetails, results.EditResult],
    "synth": [results.Synthesis, results.HiddenTests, results.PytestSuite, results.AddedTests],
    "tolerance": [results.ToleranceResult],
}
"""The records that each command prints with `--json`."""
_CATALOGUES = ("rules", "substrates", "problems", "protocols", "suites")
_INTRODUCTION = """\
<!-- Written by `scripts/reference`, from the records' fields and docstrings. -->

# JSON keys

`--json` prints one value. Rates run from 0 to 1, infinity is the largest double, and None is null. `mutate`,
`referee` and `list` print lists. `run` and `merge` give the summary's keys both at the top and under
`matrix`. `mutate` gives an edit's id, rule, language, family, file, function, line and diff, and `synth`
its suite as [the file has it](formats.md). Keys that need no explanation are only named."""


def keys_page() -> str:
    """The page, as Markdown."""
    commands = [f"- `{name}`: {' or '.join(map(_link, records))}" for name, records in RESULTS.items()]
    commands += [f"- `list {kind}`: {_names(api.catalogue(kind)[0])}" for kind in _CATALOGUES]
    printed = _reachable([*itertools.chain(*RESULTS.values()), Probe])
    blocks = [_INTRODUCTION, "\n".join(commands), "## Results"]
    blocks += (_section(record.__name__, record) for record in sorted(printed, key=lambda r: r.__name__))
    blocks += ["## A substrate's declaration", "These records are in `kernelmut.substrate`."]
    blocks += (_section(record.__name__, record) for record in _reachable([Substrate]))
    blocks.append("## The tables of a kill matrix")
    for record, (name, keys) in TABLES.items():
        blocks += [_section(f"`{name}`", record), f"Key columns: {_names(list(_hints(record))[:keys])}."]
    return "\n\n".join(blocks) + "\n"


def _section(title: str, record: type) -> str:
    """A record's summary, its plain keys in one line, and a line for each key that has a docstring."""
    notes, plain, explained = _field_docstrings(record), [], []
    for name, hint in _hints(record).items():
        kinds = [_link(each) for each in _records_in(hint)] + [_names(each) for each in _enums_in(hint)]
        key = f"`{name}`" + f" ({', '.join(kinds)})" * bool(kinds)
        if name in notes:
            explained.append(f"- {key}: {notes[name]}")
        else:
            plain.append(key)
    summary = _first_paragraph(ast.get_docstring(_definition(record)) or "")
    inherited = [f"those of {_link(base)}" for base in _bases(record)]
    keys = f"Keys: {', '.join([*inherited, *plain])}." * bool(plain or inherited)
    parts = f"### {title}", textwrap.fill(f"{summary} {keys}".strip(), 120), "\n".join(explained)
    return "\n\n".join(filter(None, parts))


def _hints(record: type) -> dict[str, Any]:
    """The types of a record's own fields. Its module may import some only under `TYPE_CHECKING`."""
    imported = {
        alias.asname or alias.name: resolve_name(f"{node.module}:{alias.name}")
        for node in ast.walk(ast.parse(inspect.getsource(sys.modules[record.__module__])))
        if isinstance(node, ast.ImportFrom)
        for alias in node.names
    }
    hints = typing.get_type_hints(record, localns=imported)
    return {name: hints[name] for name in inspect.get_annotations(record)}


def _bases(record: type) -> list[type]:
    return list(filter(dataclasses.is_dataclass, record.__bases__))


def _reachable(roots: Sequence[type]) -> list[type]:
    found = list(dict.fromkeys(roots))
    for record in found:
        for hint in (*_bases(record), *_hints(record).values()):
            found += [each for each in _records_in(hint) if each not in found]
    return found


def _types_in(hint: Any) -> Iterator[type]:
    if isinstance(hint, type):
        yield hint
    for argument in typing.get_args(hint):
        yield from _types_in(argument)


def _records_in(hint: Any) -> list[type]:
    return list(dict.fromkeys(filter(dataclasses.is_dataclass, _types_in(hint))))


def _enums_in(hint: Any) -> list[type[enum.StrEnum]]:
    return [each for each in _types_in(hint) if issubclass(each, enum.StrEnum)]


def _definition(record: type) -> ast.ClassDef:
    return typing.cast(ast.ClassDef, ast.parse(inspect.getsource(record)).body[0])


def _field_docstrings(record: type) -> dict[str, str]:
    notes = {}
    for pair in itertools.pairwise(_definition(record).body):
        match pair:
            case ast.AnnAssign(target=ast.Name(name)), ast.Expr(ast.Constant(str() as text)):
                notes[name] = " ".join(text.split())
    return notes


def _first_paragraph(text: str) -> str:
    return " ".join(text.partition("\n\n")[0].split())


def _names(names: Any) -> str:
    return ", ".join(f"`{name}`" for name in names)


def _link(record: type) -> str:
    return f"[{record.__name__}](#{record.__name__.lower()})"


if __name__ == "__main__":
    print(keys_page(), end="")
