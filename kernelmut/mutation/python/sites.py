"""List the nodes of a file that rules may look at, each with the region of code that it is in."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cache, partial

import libcst as cst

from kernelmut.mutation.python.calls import read_call
from kernelmut.mutation.python.context import Context
from kernelmut.mutation.python.kernels import Kernels
from kernelmut.mutation.python.names import Names
from kernelmut.mutation.python.positions import SourceMap
from kernelmut.mutation.python.tree import children, statements, walk
from kernelmut.mutation.python.value_kinds import infer_facts
from kernelmut.mutation.rule import Scope

# Assertions, prints and compiler hints compute nothing, so editing one would not be a fault.
_NOT_COMPUTATION = frozenset(
    {"tl.static_assert", "tl.device_assert", "tl.static_print", "tl.device_print", "tl.assume", "print"}
)


@dataclass(frozen=True)
class Region:
    """A stretch of code that rules visit: a function's body, a decorator, or a file's top level."""

    scope: Scope
    context: Context
    function: str = ""
    function_line: int = 0
    def_lines: tuple[int, ...] = ()  # The first line of each enclosing definition, for skip comments.


class Sites:
    """The nodes of a file that rules may edit, each with its `Region`."""

    def __init__(self, module: cst.Module, source_map: SourceMap, names: Names, kernels: Kernels) -> None:
        self._module = module
        self._map = source_map
        self._names = names
        self._kernels = kernels
        self.parents: dict[cst.CSTNode, cst.CSTNode] = {}
        self.checks: set[cst.CSTNode] = set()  # The nodes of assertions and hints, which are never edited.
        self._read_host = cache(partial(read_call, names=names, in_kernel=False))
        self._read_kernel = cache(partial(read_call, names=names, in_kernel=True))
        definitions = (node for node in statements(module) if type(node) is cst.FunctionDef)
        self._functions = {node: self._map.start(node).line for node in definitions}
        self._jitted = {line: node for node, line in self._functions.items() if line in kernels.lines}
        self._facts = infer_facts(list(self._jitted.values()), names, self._read_kernel)

    def __iter__(self) -> Iterator[tuple[cst.CSTNode, Region]]:
        """Each node of code, parents first. `self.parents` is complete before the first node is returned."""
        context = Context(None, self._names, self._kernels, self.parents, self._facts, self._read_host)
        found: list[tuple[cst.CSTNode, Region]] = []
        for statement in self._module.body:
            self.parents[statement] = self._module
            decorates = self._map.start(statement).line in self._kernels.decorator_lines
            scope = Scope.MODULE | Scope.DECORATOR if decorates else Scope.MODULE
            self._collect(statement, Region(scope, context), "", found)
        return iter(found)

    def _collect(
        self, node: cst.CSTNode, region: Region, owner: str, found: list[tuple[cst.CSTNode, Region]]
    ) -> None:
        if type(node) is cst.FunctionDef:
            region = self._enter(node, region, owner)
            if region.scope is Scope.KERNEL:
                outside = replace(region, scope=Scope.DECORATOR, context=self._around(node, region))
                for decorator in node.decorators:
                    self.parents[decorator] = node
                    self.parents[decorator.decorator] = decorator
                    self._collect(decorator.decorator, outside, owner, found)
        elif type(node) is cst.Call and type(node.func) is cst.Call:
            if line := self._kernels.wrappers.get(self._map.start(node.func).line):
                context = self._around(self._jitted[line], region)
                scope, def_lines = region.scope | Scope.DECORATOR, (*region.def_lines, line)
                region = replace(region, scope=scope, context=context, def_lines=def_lines)
        elif type(node) is cst.ClassDef:
            owner += f"{node.name.value}."
            region = replace(region, def_lines=(*region.def_lines, self._map.start(node).line))
        elif type(node) is cst.Assert or region.context.call(node, *_NOT_COMPUTATION):
            # Record these nodes as off limits, since a rule that scans its whole function can still reach
            # them.
            inside = {child: parent for parent in walk(node) for child in children(parent)}
            self.parents |= inside
            self.checks |= {node, *inside}
            return
        found.append((node, region))
        for child in children(node):
            self.parents[child] = node
            self._collect(child, region, owner, found)

    def _around(self, kernel: cst.FunctionDef, region: Region) -> Context:
        """The context of a kernel's decorator: host code, whose rules may ask about that kernel."""
        return replace(region.context, function=kernel, read=self._read_host)

    def _enter(self, function: cst.FunctionDef, outer: Region, owner: str) -> Region:
        line = self._functions[function]
        in_kernel = line in self._kernels.lines
        read = self._read_kernel if in_kernel else self._read_host
        return Region(
            scope=Scope.KERNEL if in_kernel else Scope.HOST | outer.scope & Scope.DECORATOR,
            context=replace(outer.context, function=function, read=read),
            function=outer.function or owner + function.name.value,
            function_line=outer.function_line or line,
            def_lines=(*outer.def_lines, line),
        )
