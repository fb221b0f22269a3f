"""Find the CUDA that a Python file gives to PyTorch's `load_inline` and `load`."""

import ast
import re
from collections.abc import Iterator
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

from kernelmut.mutation.cuda.placed import PlacedSource
from kernelmut.mutation.cuda.strings import Strings
from kernelmut.mutation.python.names import dotted
from kernelmut.mutation.python.project import SourceFile
from kernelmut.support import limits
from kernelmut.support.languages import CUDA_SUFFIXES

_MENTION = re.compile(r"load_inline|cpp_extension")


class _Parameter(NamedTuple):
    position: int | None
    name: str

    def given_in(self, call: ast.Call) -> ast.expr | None:
        if self.position is not None and self.position < len(call.args):
            return call.args[self.position]
        return next((keyword.value for keyword in call.keywords if keyword.arg == self.name), None)


_CUDA_SOURCES = _Parameter(2, "cuda_sources")
_SOURCES = _Parameter(1, "sources")


class InlineSource(NamedTuple):
    """The CUDA of one call of `load_inline`."""

    call: ast.Call
    placed: PlacedSource
    unknown: list[ast.expr]  # The parts that are known only at run time.


class Extensions:
    """The extensions that one Python file builds."""

    def __init__(self, file: SourceFile) -> None:
        self.file = file
        self._strings = Strings(file)
        nodes = file.nodes if _MENTION.search(file.source) else []
        calls = (node for node in nodes if isinstance(node, ast.Call))
        self._calls = sorted(calls, key=lambda call: (call.lineno, call.col_offset))

    @cached_property
    def inline(self) -> list[InlineSource]:
        found = []
        try:
            for call in self._calls:
                if self._called(call).endswith("load_inline"):
                    for site, value in self._arguments(call, _CUDA_SOURCES, frozenset()):
                        self._strings.unknown = []
                        placed = PlacedSource.in_python(self._strings.text(value), self.file.source)
                        found.append(InlineSource(site, placed, self._strings.unknown))
        except RecursionError as error:
            raise limits.CODE_NESTING.refusal(self.file.name) from error
        return found

    @property
    def has_kernels(self) -> bool:
        return any(each.placed.source.has_kernels for each in self.inline)

    @cached_property
    def files(self) -> list[tuple[int, Path]]:
        """Each CUDA file that is given to `load`, relative to the Python file, with the call's line."""
        return [
            (call.lineno, Path(self.file.name).parent / name)
            for call in self._calls
            if self._called(call).endswith("cpp_extension.load") and (value := _SOURCES.given_in(call))
            for name in self._paths(value, frozenset())
            if name.endswith(CUDA_SUFFIXES)
        ]

    def _called(self, call: ast.Call) -> str:
        """The full name of what a call calls, through imports and plain aliases."""
        aliases = self._strings.values(call.func) if isinstance(call.func, ast.Name) else []
        return self.file.names.resolve(aliases[0] if aliases else call.func)

    def _arguments(
        self, call: ast.Call, parameter: _Parameter, trail: frozenset[ast.AST]
    ) -> Iterator[tuple[ast.Call, ast.expr]]:
        """What a call is given. If it hands on its own function's parameter, what that function is given."""
        value = parameter.given_in(call) or self._in_mapping(call, parameter.name)
        if value is None:
            return
        inner = value.elts[0] if isinstance(value, ast.List) and len(value.elts) == 1 else value
        owner = self._strings.scope_of(call)
        if isinstance(owner, ast.FunctionDef) and owner not in trail and not self._strings.values(inner):
            ordered = [each.arg for each in (*owner.args.posonlyargs, *owner.args.args) if each.arg != "self"]
            name = dotted(inner)
            callers = [each for each in self._calls if dotted(each.func).rpartition(".")[2] == owner.name]
            if callers and name in (*ordered, *(each.arg for each in owner.args.kwonlyargs)):
                own = _Parameter(ordered.index(name) if name in ordered else None, name)
                for caller in callers:
                    yield from self._arguments(caller, own, trail | {owner})
                return
        yield call, value

    def _in_mapping(self, call: ast.Call, name: str) -> ast.expr | None:
        """A keyword argument that is given through `**`. If the mapping is unknown, the mapping itself."""
        for mapping in (keyword.value for keyword in call.keywords if keyword.arg is None):
            match [*self._strings.values(mapping), mapping][0]:
                case ast.Dict(keys, values):
                    pairs = zip(keys, values, strict=True)
                    return next(
                        (v for k, v in pairs if isinstance(k, ast.Constant) and k.value == name), None
                    )
                case ast.Call(ast.Name("dict")) as given:
                    return _Parameter(None, name).given_in(given)
            return mapping
        return None

    def _paths(self, node: ast.expr, trail: frozenset[ast.expr]) -> list[str]:
        """The paths in an expression, each made of its literal parts alone."""
        if node in trail:
            return []
        trail |= {node}
        if isinstance(node, ast.Constant):
            return [node.value.strip("/") or "."] if isinstance(node.value, str) else []
        if isinstance(node, ast.Name | ast.Attribute):
            return [path for value in self._strings.values(node) for path in self._paths(value, trail)]
        children = (child for child in ast.iter_child_nodes(node) if isinstance(child, ast.expr))
        parts = [path for child in children for path in self._paths(child, trail)]
        is_list = (
            isinstance(node, ast.List | ast.Tuple)
            or sum(p.endswith((*CUDA_SUFFIXES, ".cpp")) for p in parts) > 1
        )
        return parts if is_list or not parts else ["/".join(parts)]
