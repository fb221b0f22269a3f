"""Read a protocol from its TOML file, which runs no code. docs/protocols.md describes the keys."""

import dataclasses
import functools
from collections.abc import Mapping, Sequence
from importlib import resources
from pathlib import Path
from typing import Any, get_args

from kernelmut.errors import InputError, match_name
from kernelmut.spec.probes.recipe import DISTRIBUTIONS, DTYPES, WEIGHT_DISTRIBUTIONS, Values
from kernelmut.spec.protocols.cases import Mode, Pick, ProtocolInputs, Revision, SchemaSizes, Stop
from kernelmut.spec.protocols.comparison import Comparison, NonFinite, ReferenceKind, Rule, Side, Source, Tf32
from kernelmut.spec.protocols.operator_kinds import KINDS
from kernelmut.spec.protocols.protocol import CallOrder, Guard, Order, Procedure, Protocol
from kernelmut.support import hashing, limits
from kernelmut.support.toml_document import (
    Each,
    Place,
    Reader,
    Shape,
    TomlDocument,
    choice,
    either,
    flag,
    list_of,
    number,
    of_type,
    whole,
)

_Table = dict[str, Any]
_FORMAT_VERSION = 1
_MOST_DRAWS = 10_000
_TEXTS = ("description", "upstream", "caveat", "leaves_out")
CANDIDATES = "kernelbench-candidates"
"""The bundled protocol whose cases are the candidates for hidden tests.

It models no benchmark's checker, so it is used only when it is named.
"""


def _one_of(words: Any) -> Reader:
    return choice(*get_args(words))


def _values(*distributions: str) -> Reader:
    def read(value: Any) -> Values:
        if not isinstance(value, dict):
            return Values(choice(*distributions)(value))
        written, value = value, {key.casefold(): item for key, item in value.items()}
        if len(written) > len(value) or not {"distribution"} <= set(value) <= {
            "distribution",
            "scale",
            "offset",
        }:
            raise ValueError("a table of a distribution, and perhaps a scale and an offset")
        try:
            numbers = {key: number()(item) for key, item in value.items() if key != "distribution"}
        except ValueError:
            raise ValueError("a table whose scale and offset are numbers") from None
        return Values(choice(*distributions)(value["distribution"]), **numbers)

    return read


_TEXT = of_type(str, "text")
_TOLERANCES: dict[str, Shape] = {"atol": number(0), "rtol": number(0)}
_INPUTS: dict[str, Shape] = {
    "revision": _one_of(Revision),
    "seeds": list_of(whole(0)),
    "draws": whole(1, _MOST_DRAWS),
    "seed": whole(0),
    "weight_seed": either(whole(0), choice("per-draw")),
    "values": either(
        choice("official"), _values(*(name for name in DISTRIBUTIONS if name not in WEIGHT_DISTRIBUTIONS))
    ),
    "weights": either(choice("as-values"), _values(*DISTRIBUTIONS)),
    "scales": list_of(number()),
    "dtypes": list_of(choice(*DTYPES)),
    "sizes": Each(either(list_of(whole(1, 2**40)), _one_of(SchemaSizes))),
    "pick": _one_of(Pick),
    "most_elements": whole(1),
    "stop": _one_of(Stop),
    **dict.fromkeys(("resized", "scale_tensors", "alternating_signs"), flag),
}
_PROCEDURE: dict[str, Shape] = {
    "inputs": _INPUTS,
    "more_inputs": Each(_INPUTS),
    "model": {"mode": _one_of(Mode), "weights": choice("seeded", "copied", "separate")},
    "reference": {
        "source": _one_of(Source),
        "tf32": _one_of(Tf32),
        "raises_on": list_of(_TEXT, may_be_empty=True),
    },
    "comparison": {
        **_TOLERANCES,
        "relative_to": _one_of(Side),
        "rule": _one_of(Rule),
        "non_finite": _one_of(NonFinite),
        "matched_ratio": number(0, 1),
        "zeros_fail": flag,
        "sampled_elements": whole(0),
        **dict.fromkeys(DTYPES, _TOLERANCES),
    },
}
FILE_SHAPE: dict[str, Shape] = {
    "format_version": whole(1),
    **dict.fromkeys(("extends", *_TEXTS), _TEXT),
    **_PROCEDURE,
    "calls": {
        "order": _one_of(Order),
        **dict.fromkeys(("copies_inputs", "synchronises", "isolated_reference"), flag),
        "guards": list_of(_one_of(Guard), may_be_empty=True),
    },
    "exceptions": Each({"substrates": list_of(_TEXT), "kinds": list_of(choice(*KINDS)), **_PROCEDURE}),
}


@functools.cache
def named_files() -> dict[str, Path]:
    """The file of each bundled protocol, by name."""
    folder = Path(str(resources.files("kernelmut.spec.protocols") / "builtin"))
    # KernelBench's protocols come first, as the baseline for the others.
    paths = sorted(
        folder.glob("*.toml"), key=lambda path: (not path.stem.startswith("kernelbench"), path.name)
    )
    return {path.stem: path for path in paths}


def built_in_files() -> dict[str, Path]:
    """The files of the bundled protocols that a command uses by default, by name."""
    return {name: path for name, path in named_files().items() if name != CANDIDATES}


@functools.cache
def built_in(name: str) -> Protocol:
    """The bundled protocol of this name."""
    protocol = read_protocol(named_files()[name])
    if name == CANDIDATES:
        return protocol.changed(lambda procedure: dataclasses.replace(procedure, meets="headline"))
    return protocol


def built_in_protocols() -> dict[str, Protocol]:
    """Every protocol of `built_in_files`, by name."""
    return {name: built_in(name) for name in built_in_files()}


def read_protocol(path: Path) -> Protocol:
    """Read a protocol's file, with all that it extends."""
    document = TomlDocument(path)
    table: _Table = {}
    by_substrate: dict[str, _Table] = {}
    # Later settings win: a file overrides all that it extends, and its exceptions override the file.
    for own in _lineage(document, []):
        table = _merged(table, own)
        by_substrate = {name: _merged(earlier, own) for name, earlier in by_substrate.items()}
        for exception in own.get("exceptions", []):
            for name in _substrates_of(exception):
                by_substrate[name] = _merged(by_substrate.get(name, table), exception)
    if table.get("comparison", {}).get("rule") == "none" and own.get("comparison", {}).keys() & _TOLERANCES:
        document.refuse(("comparison",), 'a tolerance has no effect under rule = "none"')
    return Protocol(
        name=path.stem,
        usual=_procedure(table, document, ()),
        exceptions=_procedures(by_substrate, document),
        calls=CallOrder(**table.get("calls", {})),
        path=path,
        **{key: table.get(key, "") for key in _TEXTS},
    )


def _lineage(document: TomlDocument, extending: Sequence[Path]) -> list[_Table]:
    """The parsed table of each protocol that the file extends, the base first and the file's own last."""
    document.require_format(_FORMAT_VERSION)
    own: _Table = document.read(FILE_SHAPE)
    for at, exception in enumerate(own.get("exceptions", [])):
        if not _substrates_of(exception):
            document.refuse(("exceptions", at), "each of [[exceptions]] must name its substrates or kinds")
    if "extends" not in own:
        return [own]
    try:
        if own["extends"].casefold().endswith(".toml"):
            base = TomlDocument(document.path.parent / own["extends"])
        else:
            base = TomlDocument(named_files()[match_name("protocol", own["extends"], named_files())])
    except InputError as error:
        document.refuse(("extends",), str(error))
    limits.DATA_NESTING.require(len(extending) + 1, f"the chain of protocols that extend {base.path}")
    if base.path.resolve() in extending:
        document.refuse(("extends",), f"it extends {base.path.name}, which in the end extends this file")
    return [
        *_lineage(base, [*extending, document.path.resolve()]),
        # A file that changes a checker does not inherit its description, upstream or caveat.
        {"description": f"Extends {base.path.stem}", "upstream": "", "caveat": ""} | own,
    ]


def _substrates_of(exception: _Table) -> list[str]:
    """The substrates that an exception names, each once, so that none gets its `more_inputs` twice."""
    of_kinds = [name for kind in exception.get("kinds", ()) for name in KINDS[kind]]
    return list(dict.fromkeys([*map(str.casefold, exception.get("substrates", ())), *of_kinds]))


def _merged(base: Mapping[str, Any], own: Mapping[str, Any]) -> _Table:
    merged = dict(base)
    # `seeds` is an alternative to `draws` with `seed`, so setting one form drops the inherited other.
    for key, other in (("seeds", "draws"), ("seeds", "seed"), ("draws", "seeds")):
        if key in own:
            merged.pop(other, None)
    for key, value in own.items():
        if key == "more_inputs" and value:
            merged[key] = [*merged.get(key, []), *value]
        elif isinstance(value, dict) and key != "sizes":
            merged[key] = _merged(merged.get(key, {}), value)
        else:
            merged[key] = value
    return merged


def _procedures(by_substrate: Mapping[str, _Table], document: TomlDocument) -> dict[str, Procedure]:
    """Each substrate's procedure. Equal procedures share one object, so that their cases are built once."""
    texts = {name: repr([table.get(key) for key in _PROCEDURE]) for name, table in by_substrate.items()}
    tables = {texts[name]: table for name, table in by_substrate.items()}
    shared = {text: _procedure(table, document, ("exceptions",)) for text, table in tables.items()}
    return {name: shared[text] for name, text in texts.items()}


def _procedure(table: _Table, document: TomlDocument, place: Place) -> Procedure:
    first, model = table.get("inputs", {}), table.get("model", {})
    groups = [_inputs(first, document, (*place, "inputs"))]
    cases = groups[0].case_count
    for at, more in enumerate(table.get("more_inputs", [])):
        limits.CASES.require(cases, document.path)
        # Further draws must not repeat the earlier ones.
        fresh = {"seed": hashing.key(first.get("seed", 0), at)} if "draws" in _merged(first, more) else {}
        groups.append(_inputs(_merged(first, fresh | more), document, (*place, "more_inputs", at)))
        cases += groups[-1].case_count
    limits.CASES.require(cases, document.path)
    comparison = table.get("comparison", {})
    if comparison.get("rule") == "none":
        comparison = {"atol": 0.0, "rtol": 0.0, "rule": "none"}
    if lacking := [key for key in _TOLERANCES if key not in comparison]:
        document.refuse((*place, "comparison"), f"[comparison] needs {' and '.join(lacking)}")
    shared = {"relative_to": "candidate"} | {k: v for k, v in comparison.items() if k not in DTYPES}
    reference = dict(table.get("reference", {}))
    raises_on = frozenset(reference.pop("raises_on", ()))
    return Procedure(
        inputs=groups,
        comparisons={dtype: Comparison(**shared | comparison.get(dtype, {})) for dtype in DTYPES},
        reference=ReferenceKind(**reference, own_weights=model.get("weights") == "separate"),
        mode=model.get("mode", "train"),
        raises_on=raises_on,
    )


def _inputs(table: _Table, document: TomlDocument, place: Place) -> ProtocolInputs:
    if ("seeds" in table) == ("draws" in table):
        document.refuse(place, "inputs need either seeds or a number of draws")
    if "seeds" in table and "seed" in table:
        document.refuse(
            (*place, "seed"), "seed needs a number of draws, and has no effect on a list of seeds"
        )
    derived = tuple(hashing.key(table.get("seed", 0), draw) % 2**32 for draw in range(table.get("draws", 0)))
    fields = {key: value for key, value in table.items() if key not in ("draws", "seed", "seeds")}
    inputs = ProtocolInputs(table.get("seeds", derived), **fields)
    if len(inputs.scales) > len(inputs.seeds):
        document.refuse((*place, "scales"), f"{len(inputs.scales)} scales need at least as many draws")
    if inputs.pick == "in-step":
        if any(isinstance(sizes, str) for sizes in inputs.sizes.values()):
            document.refuse((*place, "sizes"), 'sizes from the schema need pick = "random"')
        if len({len(sizes) for sizes in inputs.sizes.values()} - {1}) > 1:
            document.refuse((*place, "sizes"), "sizes that go in step must be lists of one length, or of one")
    return inputs
