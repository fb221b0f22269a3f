"""The sizes and names at which a launcher or a kernel changes what it does."""

import ast
import contextlib
import operator
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple

_SMALLEST, _LARGEST, _MOST = 8, 2**17, 4
_SPLITTING, _MOST_SEPARATORS = ("split", "rsplit", "partition", "rpartition"), 2
_OPERATORS: dict[type, Callable[[int, int], int]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.FloorDiv: operator.floordiv,
    ast.LShift: lambda number, by: number << min(by, 64),
    ast.Pow: lambda base, exponent: int(base ** min(exponent, 64)),
}


class Thresholds(NamedTuple):
    """The constants that a file compares values with, and those that may be tile sizes."""

    compared: list[int]
    tiles: list[int]
    """Caps, named constants and tile sizes. At a larger size, a loop may need a second iteration."""


def thresholds(*sources: str) -> Thresholds:
    """Read from source the sizes at which a launcher may take another path."""
    nodes = [node for source in sources for node in ast.walk(ast.parse(source))]
    compared, tiles = (largest_sizes(_constants(each)) for each in (_compared(nodes), _named(nodes)))
    return Thresholds(compared, tiles)


def largest_sizes(constants: Iterable[object]) -> list[int]:
    """The largest few of these constants that may be sizes, in rising order."""
    sizes = {each for each in constants if type(each) is int and _SMALLEST <= each <= _LARGEST}
    return sorted(sizes)[-_MOST:]


def compared_strings(*sources: str) -> dict[str, list[str]]:
    """For each variable that is compared with strings, such as the name of an activation, those strings."""
    found: dict[str, dict[str, None]] = defaultdict(dict)
    for node in (node for source in sources for node in ast.walk(ast.parse(source))):
        match node:
            case ast.Compare(subject, [ast.Eq() | ast.NotEq()], [ast.Constant() as other]):
                others: Sequence[ast.AST] = [other]
            case ast.Compare(
                subject, [ast.In() | ast.NotIn()], [ast.Tuple(all_) | ast.List(all_) | ast.Set(all_)]
            ):
                others = all_
            case ast.Call(ast.Attribute(subject, "startswith"), [ast.Constant() as other]):
                others = [other]
            case ast.Match(subject, cases):
                others = [part for each in cases for part in ast.walk(each.pattern)]
            case _:
                continue
        if (name := ast.unparse(subject).removeprefix("self.")).isidentifier():
            strings = (e.value for e in others if isinstance(e, ast.Constant) and isinstance(e.value, str))
            found[name] |= dict.fromkeys(strings)
    return {name: list(strings) for name, strings in found.items() if strings}


def separators(*sources: str) -> list[str]:
    """The first few strings at which the code splits others, as when an option holds a name and a number."""
    found = {}
    for node in (node for source in sources for node in ast.walk(ast.parse(source))):
        match node:
            case ast.Call(ast.Attribute(_, method), [ast.Constant(str(mark)), *_]) if method in _SPLITTING:
                found[mark] = True
    return [mark for mark in found if mark not in ("", ".")][:_MOST_SEPARATORS]


def compared_with_none(*sources: str) -> set[str]:
    """The variables that are tested for being None, such as an optional bias."""
    found = set()
    for node in (node for source in sources for node in ast.walk(ast.parse(source))):
        match node:
            case ast.Compare(ast.Name(name), [ast.Is() | ast.IsNot()], [ast.Constant(None)]):
                found.add(name)
    return found


def _compared(nodes: list[ast.AST]) -> Iterator[ast.expr]:
    for node in nodes:
        if isinstance(node, ast.Compare):
            yield from (node.left, *node.comparators)


def _named(nodes: list[ast.AST]) -> Iterator[ast.expr]:
    for node in nodes:
        if isinstance(node, ast.Assign) and ast.unparse(node.targets[0]).isupper():
            yield node.value
        elif isinstance(node, ast.Call) and ast.unparse(node.func) in ("min", "max"):
            yield from node.args
        elif isinstance(node, ast.keyword) and (node.arg or "").isupper():
            yield node.value
        elif isinstance(node, ast.Dict):
            pairs = zip(node.keys, node.values, strict=True)
            yield from (value for key, value in pairs if key and ast.unparse(key).isupper())


def _constants(expressions: Iterator[ast.expr]) -> Iterator[int]:
    for expression in expressions:
        with contextlib.suppress(KeyError, ArithmeticError, ValueError):
            yield _folded(expression)


def _folded(node: ast.expr) -> int:
    if isinstance(node, ast.Constant) and type(node.value) is int:
        return node.value
    if isinstance(node, ast.BinOp):
        return _OPERATORS[type(node.op)](_folded(node.left), _folded(node.right))
    raise ValueError("not a constant")
