"""A schema as a file that its user can read and edit."""

import dataclasses
import textwrap
from collections.abc import Mapping, Sequence
from typing import Any

from kernelmut.substrate import Dim, Official, Problem, Substrate, Tensor
from kernelmut.support.python_text import WIDTH, BracketGroup, Code, call, lines_of, plain, prefixed
from kernelmut.workflows.infer.draft import plain_data

_ADVICE = (
    "It is read as plain data, and only its generators are run. The functions are named from this file's"
    " folder. While `inferred` is set, a probe that the unmutated code fails is left out and reported. Remove"
    " it to have such a probe count as a bug."
)
_ON_WRONG = (
    "The schema leaves out the inputs in `wrong_on`, on which the code raises nothing and is wrong. Remove an"
    " entry if the code is not meant to take its input."
)
_BY_POSITION = {Tensor: "shape", Official: "sizes", Problem: "id"}
_ORDER = ("name", "launcher", "reference", "call")


def schema_text(substrate: Substrate, example: str, notes: Sequence[str]) -> str:
    """The source of a schema's file, with the example and the notes as comments."""
    records = {type(each).__name__ for each in (substrate, substrate.backward) if each}
    records |= {each.__name__ for each in (Official, Problem, Tensor, *[Dim] * bool(substrate.dims))}
    paragraphs = [plain(example), *map(plain, notes), _ADVICE, *[_ON_WRONG] * bool(substrate.wrong_on)]
    comments = [line for each in paragraphs for line in ["", *textwrap.wrap(each, WIDTH - 2)]]
    return "\n".join(
        [
            "# A schema that kernelmut inferred from this example:",
            *(f"# {line}".rstrip() for line in comments),
            "",
            f"from kernelmut.substrate import {', '.join(sorted(records))}",
            "",
            *(f"\n{each.generator_code}\n" for each in substrate.tensors.values() if each.generator_code),
            *lines_of(prefixed("SUBSTRATE = ", _code(substrate))),
            "",
        ]
    )


def _code(value: Any) -> Code:
    if dataclasses.is_dataclass(value):
        fields = sorted(dataclasses.fields(value), key=lambda field: field.name not in _ORDER)
        arguments = [
            prefixed("" if _BY_POSITION.get(type(value)) == field.name else f"{field.name}=", _code(own))
            for field in fields
            if not _is_default(field, own := getattr(value, field.name)) and field.name != "generator_code"
        ]
        return call(type(value).__name__, *arguments)
    if isinstance(value, Mapping):
        return BracketGroup(
            "{", [prefixed(f"{plain_data(key)}: ", _code(each)) for key, each in value.items()], "}"
        )
    if isinstance(value, list | tuple):
        return BracketGroup("[", list(map(_code, value)), "]")
    return plain_data(value)


def _is_default(field: "dataclasses.Field[Any]", value: object) -> bool:
    if field.default_factory is not dataclasses.MISSING or field.default == ():
        return not value
    return bool(value == field.default)
