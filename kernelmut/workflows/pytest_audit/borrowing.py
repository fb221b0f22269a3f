"""Make calls of a function that no test calls, from the arguments that its neighbours get by the same names.

Such a call is a guess. `worker/guesses.py` checks its tensors against what the original does with them.
"""

import ast
import json
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from kernelmut.support import syntax
from kernelmut.workflows.pytest_audit.dimensions import is_real, main_tensor
from kernelmut.workflows.pytest_audit.messages import Argument, RecordedCall, key_of, title_of
from kernelmut.workflows.pytest_audit.siblings import Sibling

_PASSING = ("keyword", "positional", "default")


class _Parameter(NamedTuple):
    name: str
    default: ast.expr | None
    how: Argument


def borrowed_calls(
    sibling: Sibling, recorded: Sequence[RecordedCall], *, with_gradients: bool
) -> list[list[RecordedCall]]:
    """The sibling's calls, grouped by the function that lends the arguments. Outer functions come first.

    The `recorded` calls must be those of the sibling's own module.
    """
    by_lender: dict[tuple[int, str], list[RecordedCall]] = defaultdict(list)
    for call in recorded:
        if new := _borrowed(sibling, call, with_gradients):
            by_lender[len(call.get("within", ())), title_of(call)].append(new)
    groups = (by_lender[key] for key in sorted(by_lender))
    return [[call for call in calls if is_real(main_tensor(call))] or calls for calls in groups]


def _borrowed(sibling: Sibling, call: RecordedCall, with_gradients: bool) -> RecordedCall | None:
    """The sibling's call with this call's arguments. None if they do not cover its required parameters."""
    offered = {each["name"]: each for each in call["arguments"] if not {"role", "path"} & each.keys()}
    arguments: list[Argument] = []
    follows_a_gap = False
    for name, default, how in _parameters(sibling):
        given, is_positional = offered.get(name), how.get("positional", False)
        # A default or a None says nothing about an optional parameter of another function.
        if given and not (default and (given.get("default") or given.get("value", ...) is None)):
            argument = _lent(given, with_gradients)
        elif not default:
            return None
        elif isinstance(default, ast.Constant) and _may_be_spelt_out(default.value, is_positional):
            argument = Argument(name=name, value=default.value, default=not is_positional)
        else:
            follows_a_gap = True
            continue
        if follows_a_gap and is_positional:
            return None
        arguments.append(argument | how | {"keyword": how["keyword"] or follows_a_gap})
    kept = {each["name"] for each in arguments if each.get("borrowed")}
    roles = {key: role for key, role in call.get("roles", {}).items() if key in kept}
    dropped = set(map(key_of, call["arguments"])) - kept
    new = RecordedCall(module=call["module"], name=sibling.name, arguments=arguments, folder=call["folder"])
    if not main_tensor(new) or any(json.dumps(key) in json.dumps(roles) for key in dropped):
        return None
    return new | {"roles": roles} if roles else new


def _lent(given: Argument, with_gradients: bool) -> Argument:
    argument = given | Argument(borrowed=True)
    for key in _PASSING:
        argument.pop(key, None)  # type: ignore[misc]
    return argument | {"requires_grad": with_gradients and is_real(given)} if "shape" in given else argument


def _may_be_spelt_out(default: object, is_positional: bool) -> bool:
    """Whether to pass a default, so that it can be varied. A whole number could be mistaken for a size."""
    return type(default) in (type(None), bool, float, str) or (is_positional and type(default) is int)


def _parameters(sibling: Sibling) -> Iterator[_Parameter]:
    signature = sibling.signature
    defaults = syntax.defaults_of(signature)
    for each in [*signature.posonlyargs, *signature.args][sibling.skip :]:
        is_positional = sibling.name.endswith(".apply") or each in signature.posonlyargs
        yield _Parameter(each.arg, defaults[each.arg], Argument(keyword=False, positional=is_positional))
    for each in signature.kwonlyargs:
        yield _Parameter(each.arg, defaults[each.arg], Argument(keyword=True))
