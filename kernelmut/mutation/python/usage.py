"""Guess whether a kernel's untyped names are pointers, integers or masks, from how they are used."""

import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field

import libcst as cst

from kernelmut.mutation.python.calls import ACCESSES, EXTREMES, RANGES, Call
from kernelmut.mutation.python.tree import bindings, children, elements, name_of, names_in, walk

_POINTER_NAME = re.compile(r"(?i)(^|_)(ptrs?|pointer)($|_)")
_INTEGER_NAME = re.compile(r"(?i)stride|^(n|num|block|group)($|_)|(^|_)(size|len|numel)$")
_TAKE_INTEGERS = (*RANGES, "tl.arange", "tl.cdiv")


@dataclass
class Usage:
    """The names that a kernel uses as pointers, as integers and as masks."""

    pointers: set[str] = field(default_factory=set)
    integers: set[str] = field(default_factory=set)  # Pointers are among them.
    masks: set[str] = field(default_factory=set)

    def is_pointer(self, name: str) -> bool:
        return name in self.pointers or bool(_POINTER_NAME.search(name))

    def is_integer(self, name: str) -> bool:
        return name in self.integers or bool(_INTEGER_NAME.search(name))


# For a call to another Triton function of the file: its usage, and the argument for each parameter.
Callee = Callable[[Call], tuple[Usage, dict[str, cst.BaseExpression]] | None]


def find_usage(function: cst.FunctionDef, read: Callable[[cst.Call], Call], callee: Callee) -> Usage:
    """Classify a kernel's names by the addresses, bounds and masks that they reach."""
    usage = Usage()
    # If a key turns out to be an integer (or a pointer), then so is every name listed under it.
    integer_links: dict[str, list[str]] = defaultdict(list)
    pointer_links: dict[str, list[str]] = defaultdict(list)

    def operands(node: cst.CSTNode | None) -> list[str]:
        return list(_operands(node, read)) if node else []

    def note_call(call: Call) -> None:
        if call.name in ACCESSES:
            usage.pointers.update(address_base(call.first))
            usage.integers.update(operands(call.first))
        elif call.name in _TAKE_INTEGERS:
            usage.integers.update(name for value in call.positional for name in operands(value))
        elif found := callee(call):
            inner, arguments = found
            for parameter, value in arguments.items():
                if inner.is_pointer(parameter):
                    usage.pointers.update(address_base(value))
                if inner.is_integer(parameter):
                    usage.integers.update(operands(value))
        usage.integers.update(operands(call.get("shape")))
        usage.masks.add(name_of(call.get("mask") or call.get("condition")))

    for node in walk(function.body):
        match node:
            case cst.Call():
                note_call(read(node))
            case cst.BinaryOperation(operator=cst.FloorDivide() | cst.Modulo()):
                usage.integers.update(operands(node))
            case cst.Comparison(left=left, comparisons=[cst.ComparisonTarget(comparator=right)]):
                sides = operands(left) + operands(right)
                for name in sides:
                    integer_links[name] += sides
            case cst.If(test=test) | cst.IfExp(test=test):
                usage.masks.add(name_of(test))
            case cst.For(target=counter):
                usage.integers.update(names_in(counter))
        for target, value in bindings(node):
            pairs = list(zip(elements(target), elements(value), strict=False)) or [(target, value)]
            for name_node, source in pairs:
                integer_links[name_of(name_node)] += operands(source)
                if not isinstance(node, cst.AugAssign):
                    pointer_links[name_of(name_node)] += address_base(source)
    usage.integers = _closure(usage.integers, integer_links)
    usage.pointers = _closure(usage.pointers, pointer_links)
    return usage


def _operands(node: cst.CSTNode, read: Callable[[cst.Call], Call]) -> Iterator[str]:
    """The names that must be integers or pointers if the whole expression is an integer or a pointer."""
    inner: Iterable[cst.CSTNode | None] = ()
    match node:
        case cst.Name(value=name):
            yield name
        case cst.BinaryOperation(operator=cst.Divide()):
            pass
        case cst.BinaryOperation() | cst.UnaryOperation() | cst.Tuple() | cst.List() | cst.Element():
            inner = children(node)
        case cst.Subscript():
            inner = [node.value]
        case cst.Call():
            call = read(node)
            if call.name in (*EXTREMES, "tl.where", "tl.multiple_of", "tl.max_contiguous"):
                inner = [call.get("x"), call.get("y")]
            elif isinstance(dtype := call.get("dtype"), cst.Attribute) and dtype.attr.value == "int64":
                inner = [call.get("input")]
    for child in inner:
        if child is not None:
            yield from _operands(child, read)


def address_base(address: cst.CSTNode | None) -> list[str]:
    """The base pointer's name in an address, as a list of at most one. By convention it is written first."""
    match address:
        case cst.Name(value=name):
            return [name]
        case cst.BinaryOperation(operator=cst.Add() | cst.Subtract(), left=left, right=right):
            return address_base(right if _POINTER_NAME.search(name_of(right)) else left)
        case cst.Subscript(value=value):
            return address_base(value)
    return []


def _closure(seeds: set[str], links: dict[str, list[str]]) -> set[str]:
    found: set[str] = set()
    pending = list(seeds)
    while pending:
        name = pending.pop()
        if name not in found:
            found.add(name)
            pending += links.get(name, [])
    return found
