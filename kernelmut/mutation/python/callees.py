"""The Triton functions of other files that a file's kernels call, or that it launches."""

import ast
from collections.abc import Iterable, Iterator

from kernelmut.mutation.python.names import dotted
from kernelmut.mutation.python.project import Definition, SourceFile
from kernelmut.support.syntax import local_names


def reached_from(file: SourceFile) -> list[Definition]:
    """The Triton functions of other files that this file reaches through any chain of calls."""
    found: dict[tuple[str, int], Definition] = {}
    pending = list(_mentioned(file, [*file.jitted, *file.kernels.launches]))
    while pending:
        each = pending.pop()
        key = str(each.file.path), each.function.lineno
        if each.file.path != file.path and key not in found:
            found[key] = each
            pending += _mentioned(each.file, [each.function])
    return [found[key] for key in sorted(found)]


def _mentioned(file: SourceFile, code: Iterable[ast.AST]) -> Iterator[Definition]:
    """The Triton functions that some code names. A reduction or a launch takes one without calling it."""
    for root in code:
        nodes = file.walk(root)
        hidden = local_names(nodes)
        for name in {dotted(node) for node in nodes if type(node) in (ast.Name, ast.Attribute)}:
            if name.partition(".")[0] not in hidden:
                yield from (each for each in file.definitions(name) if each.is_jit)
