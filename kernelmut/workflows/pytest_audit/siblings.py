"""Find the public functions of a file that nothing calls, and that launch kernels with unreached survivors.

The file is read and never imported.
"""

import ast
import re
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import NamedTuple

from kernelmut.support import syntax
from kernelmut.workflows.pytest_audit.effects import Effects
from kernelmut.workflows.pytest_audit.entries import entries_of, is_kernel
from kernelmut.workflows.pytest_audit.messages import EntryDefinition
from kernelmut.workflows.pytest_audit.sites import MutantSite, top_level

_NO_OPERATOR = re.compile(
    r"(^|_)(ref|reference|naive|main|tests?|check|verify|bench\w*|profile|demo|example)(_|$)", re.IGNORECASE
)


class Sibling(NamedTuple):
    """A function that nothing calls."""

    file: str
    name: str
    """The name that callers use, such as `Norm.apply`."""
    signature: ast.arguments
    skip: int
    """How many leading parameters, such as `ctx`, the caller does not pass."""
    reach: frozenset[tuple[str, int]]
    """The lines of all that it may run in its file."""
    source: str
    """The text of those lines."""
    has_backward: bool


def uncalled(
    file: str, source: str, entered: frozenset[tuple[str, int]], missed: Sequence[MutantSite]
) -> list[Sibling]:
    """The functions that run none of the `entered` lines, and may reach a kernel with `missed` survivors.

    Those that may reach most come first, and a function comes before those that it calls.
    """
    module = ast.parse(source)
    definitions: dict[str, list[ast.stmt]] = defaultdict(list)
    for statement in top_level(module.body):
        if isinstance(statement, ast.FunctionDef | ast.ClassDef | ast.Assign | ast.AnnAssign):
            for name in syntax.bound_names(statement):
                definitions[name].append(statement)

    def lines(statements: Sequence[ast.stmt]) -> frozenset[tuple[str, int]]:
        return frozenset((file, line) for line in syntax.lines_of(statements))

    every = [node for node in ast.walk(module) if isinstance(node, ast.FunctionDef)]
    effects = Effects(module, [each for each in every if not entered.isdisjoint(lines(each.body))])
    found = []
    for owner, function, entry in _operators(module, source, definitions):
        used = _used_by(owner, definitions)
        functions = [node for each in used for node in ast.walk(each) if isinstance(node, ast.FunctionDef)]
        kernels = lines([each for each in functions if is_kernel(each)])
        untried = [each for each in functions if entered.isdisjoint(lines(each.body))]
        is_wanted = function in untried and any(site.lines and site.is_in(kernels) for site in missed)
        if is_wanted and all(effects.is_safe_to_call(each) for each in untried if not is_kernel(each)):
            name, text = entry["name"] or "", "\n".join(map(ast.unparse, used))
            backward = any(each.name == "backward" for each in functions)
            found.append(Sibling(file, name, function.args, entry["skip"], lines(used), text, backward))
    return sorted(found, key=lambda each: (-sum(s.is_in(each.reach) for s in missed), -len(each.reach)))


def _operators(
    module: ast.Module, source: str, definitions: Mapping[str, Sequence[ast.stmt]]
) -> Iterator[tuple[str, ast.FunctionDef, EntryDefinition]]:
    """The public functions and autograd functions, each with the name that the module gives it."""
    entries = entries_of(source)
    in_script = syntax.lines_of(filter(syntax.is_main_block, module.body))
    exported = _strings_in(definitions.get("__all__", ()))
    for function in (node for node in ast.walk(module) if isinstance(node, ast.FunctionDef)):
        entry = entries.get(str(syntax.first_line(function)))
        owner = (entry["name"] or "").removesuffix(".apply") if entry else ""
        # A name that is bound twice may not stand for this definition.
        is_plain = len(definitions.get(owner, ())) == 1 and function.lineno not in in_script
        is_public = owner in exported if "__all__" in definitions else not owner.startswith("_")
        if entry and is_plain and is_public and not (entry["is_method"] or _NO_OPERATOR.search(owner)):
            yield owner, function, entry


def _strings_in(statements: Collection[ast.stmt]) -> set[str]:
    constants = (node for each in statements for node in ast.walk(each) if isinstance(node, ast.Constant))
    return {each.value for each in constants if isinstance(each.value, str)}


def _used_by(name: str, definitions: Mapping[str, Sequence[ast.stmt]]) -> list[ast.stmt]:
    """The definitions of a name and of all that it uses, in source order. A local variable hides a name."""
    found: list[ast.stmt] = []
    waiting = {name}
    while waiting:
        for statement in (each for each in definitions.get(waiting.pop(), ()) if each not in found):
            found.append(statement)
            waiting |= syntax.names_in([statement]) - syntax.local_names(list(ast.walk(statement)))
    return sorted(found, key=lambda each: each.lineno)
