"""The sizes at which a launcher changes what it does."""

import ast
import contextlib
import operator
from collections.abc import Callable, Iterator

_SMALLEST, _LARGEST, _MOST = 8, 2**17, 6
_OPERATORS: dict[type, Callable[[int, int], int]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.FloorDiv: operator.floordiv,
    ast.LShift: lambda number, by: number << min(by, 64),
    ast.Pow: lambda base, exponent: int(base ** min(exponent, 64)),
}


def thresholds(source: str) -> list[int]:
    """What the file compares with or caps at, and then its constants and tile sizes, largest first."""
    nodes = list(ast.walk(ast.parse(source)))
    found = [*_sizes(_compared(nodes)), *sorted(_sizes(_named(nodes)), reverse=True)]
    return sorted(list(dict.fromkeys(found))[:_MOST])


def _compared(nodes: list[ast.AST]) -> Iterator[ast.expr]:
    for node in nodes:
        if isinstance(node, ast.Compare):
            yield from (node.left, *node.comparators)
        elif isinstance(node, ast.Call) and ast.unparse(node.func) in ("min", "max"):
            yield from node.args


def _named(nodes: list[ast.AST]) -> Iterator[ast.expr]:
    for node in nodes:
        if isinstance(node, ast.Assign) and ast.unparse(node.targets[0]).isupper():
            yield node.value
        elif isinstance(node, ast.keyword) and (node.arg or "").isupper():
            yield node.value
        elif isinstance(node, ast.Dict):
            pairs = zip(node.keys, node.values, strict=True)
            yield from (value for key, value in pairs if key and ast.unparse(key).isupper())


def _sizes(expressions: Iterator[ast.expr]) -> Iterator[int]:
    for expression in expressions:
        with contextlib.suppress(KeyError, ArithmeticError, ValueError):
            if _SMALLEST <= (size := _folded(expression)) <= _LARGEST:
                yield size


def _folded(node: ast.expr) -> int:
    if isinstance(node, ast.Constant) and type(node.value) is int:
        return node.value
    if isinstance(node, ast.BinOp):
        return _OPERATORS[type(node.op)](_folded(node.left), _folded(node.right))
    raise ValueError("not a constant")
