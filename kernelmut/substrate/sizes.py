"""The entries of a shape: a name, a number, or arithmetic on those, such as `cdiv(cols, group)`."""

import ast
import functools
import math
import operator
import re
from collections.abc import Callable, Mapping, Sequence

_NAME = re.compile(r"\b(?!cdiv\()[^\W\d]\w*")
_OPERATORS: dict[type[ast.operator], Callable[[int, int], int]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.FloorDiv: operator.floordiv,
}


def names_in(size: str) -> list[str]:
    """The dimensions, options and constants that one entry of a shape uses."""
    return _NAME.findall(str(size))


def substituted(size: str, values: Mapping[str, object]) -> str:
    """An entry of a shape, with each name that `values` has replaced by its value."""
    return _NAME.sub(lambda name: str(values.get(name[0], name[0])), str(size))


def size_of(sizes: Sequence[str], extents: Mapping[str, int]) -> int:
    """The product of these entries of a shape, given each name's value in `extents`."""
    return math.prod(extents[size] if size in extents else _value(size, extents) for size in sizes)


def _value(size: str, extents: Mapping[str, int]) -> int:
    try:
        return _arithmetic(_NAME.sub(lambda name: str(int(extents[name[0]])), str(size)))
    except (SyntaxError, ValueError):
        raise ValueError(
            f"the size {size!r} may use only names, numbers, +, -, *, // and cdiv(a, b)"
        ) from None
    except ZeroDivisionError:
        raise ValueError(f"the size {size!r} divides by zero") from None


@functools.lru_cache(maxsize=4096)
def _arithmetic(text: str) -> int:
    def value(node: ast.expr) -> int:
        match node:
            case ast.Constant(int() as number):
                return number
            case ast.BinOp(left, op, right) if type(op) in _OPERATORS:
                return _OPERATORS[type(op)](value(left), value(right))
            case ast.Call(ast.Name("cdiv"), [dividend, divisor], []):
                return -(-value(dividend) // value(divisor))
        raise ValueError(text)

    return value(ast.parse(text.strip(), mode="eval").body)
