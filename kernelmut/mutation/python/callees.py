"""Find the Triton functions in other files that a file calls from its kernels or launches."""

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
    """The Triton functions that some code refers to by name.

    Looking only at calls would miss a launch, or a function that is passed to a reduction.
    """
    for root in code:
        nodes = file.walk(root)
        hidden = local_names(nodes)
        for name in {dotted(node) for node in nodes if type(node) in (ast.Name, ast.Attribute)}:
            if name.partition(".")[0] not in hidden:
                yield from (each for each in file.definitions(name) if each.is_jit)
