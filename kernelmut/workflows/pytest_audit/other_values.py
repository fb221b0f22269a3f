"""Give an argument a value that the code knows and no test passes: another string, or None."""

import re
from collections.abc import Collection, Iterator, Sequence

from kernelmut.workflows.pytest_audit.messages import Argument, RecordedCall, is_public, title_of
from kernelmut.workflows.pytest_audit.options import with_argument
from kernelmut.workflows.pytest_audit.signatures import parameters_of, source_of
from kernelmut.workflows.pytest_audit.thresholds import compared_strings, compared_with_none, separators

Attempts = Sequence[RecordedCall]
"""Calls that are tried in turn, until the original accepts one."""
_NUMBER = 0.3


def with_other_names(calls: Sequence[RecordedCall], sources: Collection[str]) -> Iterator[Attempts]:
    """The first call that has a string option, with each value that the code knows and no test passes.

    If the code splits strings, a name that is refused is tried again with a number, as in `elu_0.3`.
    """
    sources = _with_launchers(sources, calls)
    marks = separators(*sources)
    number = re.compile(f"({'|'.join(map(re.escape, marks)) or '$'})-?[0-9.]+(e-?[0-9]+)?$")

    def names_in(argument: Argument) -> set[str]:
        value = argument.get("value")
        return {value, number.sub("", value)} if isinstance(value, str) else set()

    given = [(call, at, each) for call in calls for at, each in enumerate(call["arguments"])]
    passed = {name for _, _, each in given for name in names_in(each)}
    for variable, names in compared_strings(*sources).items():
        places = [(call, at, e) for call, at, e in given if names_in(e).intersection(names)]
        # An option that the tests leave None, or at a value that needs no branch, is found by its name.
        places += [
            (call, at, each | {"guessed": True})
            for call, at, each in given
            if each["name"].lower() == variable.lower() and isinstance(each.get("value", 0), str | None)
        ]
        for call, at, each in places[:1]:
            for name in (name for name in names if name not in passed):
                passed.add(name)
                numbered = (Argument(value=f"{name}{mark}{_NUMBER}", guessed=True) for mark in marks)
                values = [Argument(value=name), *numbered]
                yield [with_argument(call, at, each | value | {"default": False}) for value in values]


def with_none(calls: Sequence[RecordedCall], sources: Collection[str]) -> Iterator[Attempts]:
    """A public function's first call, with None for each optional argument that every test passes.

    An argument is optional if the code tests it for None, or if None is its default.
    """
    tested = compared_with_none(*_with_launchers(sources, calls))
    public = [call for call in calls if is_public(call)]
    signatures = {title: parameters_of(call) for title, call in {title_of(e): e for e in public}.items()}
    given = [(call, at, each) for call in public for at, each in enumerate(call["arguments"])]
    tried = {(title_of(call), each["name"]) for call, _, each in given if each.get("value", ...) is None}
    for call, at, each in given:
        title, name = key = title_of(call), each["name"]
        is_replaceable = not (call.get("within") or {"related", "role", "path"} & each.keys())
        is_optional = name in tested or (
            name in signatures[title] and signatures[title][name].defaults_to_none
        )
        if is_replaceable and is_optional and key not in tried:
            tried.add(key)
            yield [with_argument(call, at, in_place_of(each) | {"value": None})]


def in_place_of(argument: Argument) -> Argument:
    """An argument with no value yet, which is passed as this one is."""
    positional = argument.get("positional", False)
    return Argument(name=argument["name"], keyword=argument["keyword"], positional=positional)


def _with_launchers(sources: Collection[str], calls: Sequence[RecordedCall]) -> list[str]:
    """These sources, and those of the calls' functions, which may lie in files that have no mutants."""
    launchers = map(source_of, {call["module"]: call for call in calls}.values())
    return list(dict.fromkeys([*sources, *launchers]))
