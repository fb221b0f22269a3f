"""What a rule may ask about the code around its site."""

import re
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property

import libcst as cst

from kernelmut.mutation.python.calls import Call
from kernelmut.mutation.python.expressions import fill
from kernelmut.mutation.python.flow import Flow, assigned, read_first
from kernelmut.mutation.python.kernels import Kernels
from kernelmut.mutation.python.names import Names
from kernelmut.mutation.python.tree import bindings, elements, name_of, parameters, statements, walk
from kernelmut.mutation.python.value_kinds import ValueFact, ValueKind

_LIBRARY_NAME = re.compile(r"\b(?:tl|torch|triton)\.\w+")
_UNKNOWN = ValueFact()


@dataclass(frozen=True)
class Context:
    """The code around a rule's site: one function, or a file's top level. `facts` exist only in kernels."""

    function: cst.FunctionDef | None
    names: Names
    kernels: Kernels
    parents: Mapping[cst.CSTNode, cst.CSTNode]
    facts: Mapping[cst.CSTNode, ValueFact]
    read: Callable[[cst.Call], Call]

    def fact(self, node: cst.CSTNode | None) -> ValueFact:
        return self.facts.get(node, _UNKNOWN) if node else _UNKNOWN

    def kind(self, node: cst.CSTNode | None) -> ValueKind:
        return self.fact(node).kind

    def can_replace(self, part: cst.CSTNode, whole: cst.CSTNode) -> bool:
        """Whether `part` has the same kind and shape as `whole`, and either both or neither are `fixed`."""
        inner, outer = self.fact(part), self.fact(whole)
        return (inner.kind, inner.shape, inner.fixed) == (outer.kind, outer.shape, outer.fixed)

    def call(self, node: cst.CSTNode | None, *names: str) -> Call | None:
        """The node as a call, if it calls one of the functions in `names`."""
        if type(node) is cst.Call and (call := self.read(node)).name in names:
            return call
        return None

    def calls(self, *names: str) -> list[Call]:
        """Every call that the function makes to one of `names`."""
        if names not in self._calls_to:
            self._calls_to[names] = [call for call in self.every_call if call.name in names]
        return list(self._calls_to[names])

    def ancestors(self, node: cst.CSTNode) -> Iterator[cst.CSTNode]:
        while node is not self.function and node in self.parents:
            node = self.parents[node]
            yield node

    def is_carried(self, name: str, node: cst.CSTNode) -> bool:
        """Whether a loop around `node` carries the variable from one iteration to the next."""
        return any(name in self.carried.get(outer, ()) for outer in self.ancestors(node))

    def values_of(self, name: str) -> list[cst.BaseExpression]:
        """The expressions assigned to a variable, including by unpacking, as in `low, high = 0, n`."""
        return self.assignments.get(name, []) + self._paired.get(name, [])

    def outputs_of(self, block: cst.CSTNode) -> frozenset[str]:
        """The variables that a compound statement assigns and the code after it reads."""
        inside = list(statements(block))
        return frozenset(name for name in assigned(inside) if self._flow.is_read_after(name, inside[-1]))

    def defines_for_later(self, block: cst.CSTNode) -> bool:
        """Whether the compound statement `block` is the first to assign a variable that later code reads."""
        outputs = self.outputs_of(block) - self.parameters.keys()
        return not all(self._flow.is_assigned_before(name, block) for name in outputs)

    def build(self, template: str, **parts: cst.BaseExpression) -> cst.BaseExpression:
        """An expression from a template such as "tl.sqrt(a) + b", using the file's own import names."""
        return fill(_LIBRARY_NAME.sub(lambda name: self.names.spell(name[0]), template), parts)

    def renamed(self, call: Call, name: str) -> cst.Call:
        """The same call to the function `name`. A method stays a method, and `tl.math.f` keeps its prefix."""
        function = call.node.func
        if isinstance(function, cst.Attribute) and not self.names.is_wrapper(function):
            sibling = function.with_changes(attr=cst.Name(name.rpartition(".")[2]))
            return call.node.with_changes(func=sibling)
        return call.node.with_changes(func=self.build(name))

    @cached_property
    def module(self) -> cst.CSTNode:
        node = next(iter(self.parents))
        while node in self.parents:
            node = self.parents[node]
        return node

    @cached_property
    def nodes(self) -> list[cst.CSTNode]:
        return list(walk(self.function.body)) if self.function else []

    @cached_property
    def _statements(self) -> list[cst.CSTNode]:
        return list(statements(self.function.body)) if self.function else []

    @cached_property
    def _flow(self) -> Flow:
        return Flow(self._statements)

    @cached_property
    def _calls_to(self) -> dict[tuple[str, ...], list[Call]]:
        return {}

    @cached_property
    def every_call(self) -> list[Call]:
        return [self.read(node) for node in self.nodes if type(node) is cst.Call]

    @cached_property
    def names_used(self) -> list[cst.Name]:
        """The first mention of each name."""
        return list({node.value: node for node in reversed(self.nodes) if type(node) is cst.Name}.values())

    @cached_property
    def assignments(self) -> dict[str, list[cst.BaseExpression]]:
        """The values that the function assigns to each plain name."""
        values: dict[str, list[cst.BaseExpression]] = {}
        for node in self._statements:
            for target, value in bindings(node):
                if isinstance(target, cst.Name):
                    values.setdefault(target.value, []).append(value)
        return values

    @cached_property
    def _paired(self) -> dict[str, list[cst.BaseExpression]]:
        paired: dict[str, list[cst.BaseExpression]] = {}
        for targets, values in (pair for node in self._statements for pair in bindings(node)):
            for target, value in zip(elements(targets), elements(values), strict=False):
                paired.setdefault(name_of(target), []).append(value)
        return paired

    @cached_property
    def parameters(self) -> dict[str, cst.Param]:
        return {item.name.value: item for item in parameters(self.function)} if self.function else {}

    @cached_property
    def constexprs(self) -> frozenset[str]:
        return frozenset(
            name
            for name, parameter in self.parameters.items()
            if parameter.annotation and self.names.resolve(parameter.annotation.annotation) == "tl.constexpr"
        )

    @cached_property
    def carried(self) -> dict[cst.CSTNode, frozenset[str]]:
        """For each loop, its loop-carried variables: those that its body reads before it assigns them."""
        loops = [node for node in self._statements if isinstance(node, cst.For | cst.While)]
        return {loop: read_first(statements(loop.body)) & assigned(statements(loop.body)) for loop in loops}
