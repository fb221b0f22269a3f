"""Infer roughly what each expression of a kernel holds, and its shape.

The kind puts an edit in the right family: a wrong operator in an address is an indexing fault, not an
arithmetic one. The shape keeps rules from making mutants that Triton would refuse to compile.
"""

import enum
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from itertools import zip_longest

import libcst as cst

from kernelmut.mutation.python.calls import REDUCTIONS, Call
from kernelmut.mutation.python.names import Names
from kernelmut.mutation.python.tree import (
    bindings,
    children,
    elements,
    name_of,
    names_in,
    parameters,
    statements,
)
from kernelmut.mutation.python.usage import Usage, find_usage


class ValueKind(enum.IntEnum):
    """What an expression holds. An operation on two kinds gives the kind with the higher number."""

    OTHER = 0
    MASK = 1
    INDEX = 2
    VALUE = 3
    POINTER = 4


@dataclass(frozen=True)
class ValueFact:
    """What is known of one expression: its kind, its shape, and whether it is constant or fp32."""

    kind: ValueKind = ValueKind.OTHER
    shape: tuple[bool, ...] = ()  # For each axis, whether it is longer than 1.
    fixed: bool = True  # Made of literals and scalar arguments only, so the same throughout a launch.
    fp32: bool = False  # Known to be float32, whatever the dtype of the inputs.
    items: tuple["ValueFact", ...] = ()  # The parts of a tuple.


_SCALAR_INDEX = ValueFact(ValueKind.INDEX, fixed=False)


def infer_facts(
    kernels: Sequence[cst.FunctionDef], names: Names, read: Callable[[cst.Call], Call]
) -> dict[cst.CSTNode, ValueFact]:
    """A `ValueFact` for each expression in `kernels`.

    A helper function is analysed once, with the arguments of its first call.
    """
    inference = _Inference(kernels, names, read)
    # Helpers are usually defined above their callers, which must be read first.
    for kernel in reversed(kernels):
        if inference.usage(kernel).pointers:
            inference.result(kernel, {})
    # The remaining functions access no memory, so they are helpers that are passed to a kernel or called from
    # another file. Assume that their first argument is data.
    handed = inference.indirect_arguments
    data = ValueFact(
        ValueKind.VALUE, (True,), fixed=False, fp32=bool(handed) and all(fact.fp32 for fact in handed)
    )
    for kernel in reversed(kernels):
        first = [parameter.name.value for parameter in parameters(kernel)[:1]]
        inference.result(
            kernel, {name: data for name in first if not inference.usage(kernel).is_integer(name)}
        )
    return inference.facts


class _Inference:
    """The inference state that all the functions of one file share."""

    def __init__(
        self, kernels: Sequence[cst.FunctionDef], names: Names, read: Callable[[cst.Call], Call]
    ) -> None:
        self.names = names
        self.read = read
        self.facts: dict[cst.CSTNode, ValueFact] = {}
        self.helpers = {kernel.name.value: kernel for kernel in kernels}
        self.indirect_arguments: list[ValueFact] = []  # The first argument of each call through a parameter.
        self._usages: dict[cst.FunctionDef, Usage] = {}
        self._results: dict[cst.FunctionDef, ValueFact] = {}

    def usage(self, function: cst.FunctionDef) -> Usage:
        if function not in self._usages:
            self._usages[function] = Usage()  # Ends a recursion.
            self._usages[function] = find_usage(function, self.read, self._callee)
        return self._usages[function]

    def result(self, function: cst.FunctionDef, arguments: dict[str, ValueFact]) -> ValueFact:
        if function not in self._results:
            self._results[function] = ValueFact()  # Ends a recursion.
            self._results[function] = _Reader(self, function, arguments).read_body()
        return self._results[function]

    def _callee(self, call: Call) -> tuple[Usage, dict[str, cst.BaseExpression]] | None:
        helper = self.helpers.get(call.name)
        return (self.usage(helper), _bind_arguments(call, helper)) if helper else None


class _Reader:
    """Infers the facts of one function, in a single pass over its statements."""

    def __init__(
        self, shared: _Inference, function: cst.FunctionDef, arguments: dict[str, ValueFact]
    ) -> None:
        self._shared = shared
        self._function = function
        self._usage = shared.usage(function)
        self._variables = dict(arguments)
        self._result = ValueFact()
        self._assignments = Counter(
            name
            for node in statements(function.body)
            for target, _ in bindings(node)
            for name in names_in(target)
        )

    def read_body(self) -> ValueFact:
        self._visit(self._function.body)
        return self._result

    def _visit(self, node: cst.CSTNode) -> None:
        if isinstance(node, cst.BaseExpression):
            self._fact(node)
        elif isinstance(node, cst.For):
            self._fact(node.iter)
            self._bind(node.target, _SCALAR_INDEX)
            self._visit(node.body)
        elif isinstance(node, cst.AugAssign):
            self._bind(node.target, _merge([self._fact(node.target), self._fact(node.value)]))
        elif isinstance(node, cst.Return) and node.value:
            self._result = self._fact(node.value)
        elif pairs := bindings(node):
            for target, value in pairs:
                self._bind(target, self._fact(value))
        else:
            for child in children(node):
                self._visit(child)

    def _bind(self, target: cst.BaseExpression, fact: ValueFact) -> None:
        for position, element in enumerate(elements(target)):
            self._bind(element, fact.items[position] if position < len(fact.items) else fact)
        if name := name_of(target):
            # Loads and unknown functions are assumed to give floats, unless the result is used as an index.
            if (
                fact.kind in (ValueKind.VALUE, ValueKind.OTHER)
                and name in self._usage.integers
                and not fact.fp32
            ):
                fact = replace(
                    fact, kind=ValueKind.POINTER if self._usage.is_pointer(name) else ValueKind.INDEX
                )
            if self._assignments[name] > 1:
                fact = replace(fact, fixed=False)
            self._variables[name] = self._shared.facts[target] = fact

    def _fact(self, node: cst.BaseExpression) -> ValueFact:
        facts = self._shared.facts
        if node not in facts:
            for child in children(node):
                self._visit(child)
            facts[node] = self._evaluate(node)
        return facts[node]

    def _evaluate(self, node: cst.BaseExpression) -> ValueFact:
        match node:
            case cst.Name(value=name):
                return self._variables.get(name) or ValueFact(self._guess(name))
            case cst.Integer():
                return ValueFact(ValueKind.INDEX)
            case cst.Float():
                return ValueFact(ValueKind.VALUE)
            case cst.BinaryOperation() | cst.BooleanOperation():
                merged = _merge([self._fact(node.left), self._fact(node.right)])
                return (
                    replace(merged, kind=ValueKind.VALUE) if isinstance(node.operator, cst.Divide) else merged
                )
            case cst.UnaryOperation():
                return self._fact(node.expression)
            case cst.Comparison():
                sides = [node.left, *(target.comparator for target in node.comparisons)]
                return replace(_merge(map(self._fact, sides)), kind=ValueKind.MASK, fp32=False)
            case cst.IfExp():
                return _merge([self._fact(node.body), self._fact(node.orelse)])
            case cst.Tuple() | cst.List():
                return ValueFact(items=tuple(map(self._fact, elements(node))))
            case cst.Subscript():
                return _subscript(self._fact(node.value), node)
            case cst.Call():
                return self._call(self._shared.read(node))
        return ValueFact()

    def _guess(self, name: str) -> ValueKind:
        """The kind of a parameter or a global."""
        if name in ("True", "False") or (name in self._usage.masks and name not in self._usage.integers):
            return ValueKind.MASK
        if name == "None":
            return ValueKind.OTHER
        if self._usage.is_pointer(name):
            return ValueKind.POINTER
        return ValueKind.INDEX if self._usage.is_integer(name) else ValueKind.VALUE

    def _call(self, call: Call) -> ValueFact:
        if helper := self._shared.helpers.get(call.name):
            arguments = {name: self._fact(value) for name, value in _bind_arguments(call, helper).items()}
            return self._shared.result(helper, arguments)
        first = self._fact(call.first) if call.first else ValueFact()
        if name_of(call.node.func) in (parameter.name.value for parameter in parameters(self._function)):
            self._shared.indirect_arguments.append(first)
        merged = _merge(map(self._fact, [*call.positional, *call.arguments.values()]))
        match call.name:
            case "tl.program_id" | "tl.num_programs":
                return _SCALAR_INDEX
            case "tl.arange":
                return ValueFact(ValueKind.INDEX, (True,), fixed=False)
            case "tl.zeros" | "tl.full":
                return self._cast(ValueFact(ValueKind.VALUE, (True,) * len(first.items), fixed=False), call)
            case "tl.cast":
                return self._cast(first, call)
            case "tl.make_block_ptr":
                rank = len(elements(call.get("block_shape"))) or 2
                return ValueFact(ValueKind.POINTER, (True,) * rank, fixed=False)
            case "tl.dot":
                return ValueFact(
                    ValueKind.VALUE, (True, True), fixed=False, fp32=call.get("out_dtype") is None
                )
            case "tl.where":
                arms = _merge(self._fact(arm) for arm in (call.get("x"), call.get("y")) if arm)
                return replace(merged, kind=arms.kind)
            case "tl.trans":
                return replace(first, shape=first.shape[::-1])
            case "tl.cumsum" | "tl.cumprod" | "tl.zeros_like" | "tl.abs" | "tl.multiple_of" | "tl.advance":
                return first
            case "tl.minimum" | "tl.maximum" | "min" | "max" | "tl.cdiv" | "tl.max_contiguous":
                return merged
            case "float":
                return ValueFact(ValueKind.VALUE)
            case name if name in REDUCTIONS:
                return _reduce(first, call)
            case name if name == "tl.load" or name.startswith("tl.atomic_"):
                return ValueFact(ValueKind.VALUE, merged.shape, fixed=False)
        return replace(merged, kind=ValueKind.VALUE)

    def _cast(self, fact: ValueFact, call: Call) -> ValueFact:
        node = call.get("dtype")
        dtype = self._shared.names.resolve(node) if node else ""
        if dtype == "tl.int1":
            kind = ValueKind.MASK
        elif dtype.startswith(("tl.int", "tl.uint")):
            kind = ValueKind.INDEX
        else:
            kind = ValueKind.POINTER if fact.kind is ValueKind.POINTER else ValueKind.VALUE
        return replace(fact, kind=kind, fp32=dtype == "tl.float32")


def _bind_arguments(call: Call, helper: cst.FunctionDef) -> dict[str, cst.BaseExpression]:
    names = [parameter.name.value for parameter in parameters(helper)]
    keywords = {arg.keyword.value: arg.value for arg in call.node.args if arg.keyword}
    return dict(zip(names, call.positional, strict=False)) | keywords


def _merge(operands: Iterable[ValueFact]) -> ValueFact:
    """The fact for the result of an elementwise operation on these operands."""
    facts = list(operands)
    axes = zip_longest(*(reversed(fact.shape) for fact in facts), fillvalue=False)
    return ValueFact(
        kind=max((fact.kind for fact in facts), default=ValueKind.OTHER),
        shape=tuple(any(axis) for axis in axes)[::-1],
        fixed=all(fact.fixed for fact in facts),
        fp32=any(fact.fp32 for fact in facts),
    )


def _subscript(fact: ValueFact, node: cst.Subscript) -> ValueFact:
    """The result of indexing such as `[:, None]`."""
    axes = iter(fact.shape)
    shape = []
    for element in node.slice:
        if not isinstance(element.slice, cst.Index):
            shape.append(next(axes, True))
        elif name_of(element.slice.value) == "None":
            shape.append(False)
        else:
            return replace(fact, items=())
    return replace(fact, shape=(*shape, *axes))


def _reduce(fact: ValueFact, call: Call) -> ValueFact:
    axis, rank = call.get("axis"), len(fact.shape)
    reduced = range(rank) if axis is None else [getattr(axis, "evaluated_value", rank - 1)]
    keeps = name_of(call.get("keep_dims")) == "True"
    shape = tuple(
        long and position not in reduced
        for position, long in enumerate(fact.shape)
        if keeps or position not in reduced
    )
    result, index = replace(fact, shape=shape), ValueFact(ValueKind.INDEX, shape, fixed=False)
    if name_of(call.get("return_indices")) == "True":
        return replace(result, items=(result, index))
    return index if call.name in ("tl.argmax", "tl.argmin") else result
