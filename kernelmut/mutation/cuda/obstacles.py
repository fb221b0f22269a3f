"""Find the CUDA in a file that no rule can reach."""

import ast
import bisect
from collections.abc import Iterator

from kernelmut.mutation.cuda.extensions import Extensions
from kernelmut.mutation.cuda.placed import PlacedSource
from kernelmut.mutation.cuda.tree import Node, names_in
from kernelmut.mutation.lines import line_starts
from kernelmut.mutation.omission import Finding, Obstacle, Omission, omissions_from
from kernelmut.mutation.python.project import SourceFile
from kernelmut.support.cuda_syntax import MACROS

_LONGEST_QUOTE = 40


def omissions_in_cuda(placed: PlacedSource, name: str) -> list[Omission]:
    """The code in a `.cu` or `.cuh` file that cannot be mutated."""
    return omissions_from(_in_source(placed), name)


def omissions_in_python(extensions: Extensions, name: str) -> list[Omission]:
    """The CUDA that a Python file holds or names, and that cannot be mutated."""
    found = [finding for each in extensions.inline for finding in _in_source(each.placed)]
    for node in (node for each in extensions.inline for node in each.unknown):
        reason = f"CUDA source that is known only at run time: {ast.unparse(node)[:_LONGEST_QUOTE]}"
        found.append((node.lineno, Obstacle.GENERATED, reason))
    for line, path in extensions.files:
        if not path.is_file():
            found.append((line, Obstacle.UNREADABLE, f"{path} is given to load, and was not found"))
    if not extensions.inline:
        found += _unused_strings(extensions.file)
    return omissions_from(found, name)


def _unused_strings(file: SourceFile) -> Iterator[Finding]:
    if "__global__" in file.source:
        docstrings = {node.value for node in file.nodes if type(node) is ast.Expr}
        for node in file.nodes:
            if type(node) is ast.Constant and node not in docstrings and "__global__ void" in str(node.value):
                reason = "CUDA source in a string that this file does not give to load_inline"
                yield node.lineno, Obstacle.GENERATED, reason


def _in_source(placed: PlacedSource) -> Iterator[Finding]:
    starts = line_starts(placed.file_text)
    for node in placed.source.root.walk():
        if obstacle := _obstacle(node):
            yield bisect.bisect_right(starts, placed.offset(node.start)), *obstacle


def _obstacle(node: Node) -> tuple[Obstacle, str] | None:
    if node.type == "ERROR" and not node.enclosing("ERROR"):
        return Obstacle.UNPARSED, "CUDA that does not parse"
    if node.type == "gnu_asm_expression":
        return Obstacle.ASSEMBLY, "inline PTX"
    if node.type in MACROS:
        words = names_in(node["value"].text)
        defines_function = "{" in node["value"].text and not words.isdisjoint(("__global__", "__device__"))
        if defines_function or not words.isdisjoint(("threadIdx", "__syncthreads")) or "<<<" in node.text:
            return Obstacle.MACRO, f"{node['name'].text} is a macro that holds kernel code or a launch"
    return None
