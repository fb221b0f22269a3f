"""Rewrite a call as a person would write it: tensors first, options by keyword, and defaults left out."""

import ast
import contextlib

from kernelmut.output.tests.pytest_cases import Call, Described, Drawn
from kernelmut.support import syntax

_UNKNOWN = object()


def by_keyword(call: Call, definition: ast.FunctionDef | None) -> Call:
    """The same call, in the names of a function's parameters. It is unchanged if those are not known."""
    if not definition:
        return call
    signature = definition.args
    names = [each.arg for each in (*signature.posonlyargs, *signature.args)]
    if len(call.args) > len(names):
        return call
    defaults = syntax.defaults_of(signature)
    kept = min(len(signature.posonlyargs), len(call.args))
    while (
        kept < len(call.args)
        and isinstance(call.args[kept], Drawn | Described)
        and defaults[names[kept]] is None
    ):
        kept += 1
    kwargs = {**dict(zip(names[kept:], call.args[kept:], strict=False)), **call.kwargs}
    # A decorator may read arguments that it is given, and not see their defaults.
    if not definition.decorator_list:
        kwargs = {name: value for name, value in kwargs.items() if not _equals(value, defaults.get(name))}

    def moved(at: int | str) -> int | str:
        return names[at] if isinstance(at, int) and at >= kept else at

    written = [(moved(at[0]), *at[1:]) if isinstance(at, tuple) else moved(at) for at in call.written]
    return Call(call.args[:kept], kwargs, written)


def _equals(value: object, default: ast.expr | None) -> bool:
    known = _UNKNOWN
    with contextlib.suppress(ValueError, TypeError):
        known = ast.literal_eval(default) if default else _UNKNOWN
    return type(known) is type(value) and known == value
