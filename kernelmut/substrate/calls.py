"""Turn a substrate's `call` text into the arguments for a function that has its own signature."""

import ast
import functools
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple


class Arguments(NamedTuple):
    args: list[Any]
    kwargs: dict[str, Any]


def arguments_of(call: str, names: Mapping[str, Any], dtype: Callable[[str], object]) -> Arguments:
    """The arguments of a call such as `f(x, [rows, cols], eps=eps)`, with values taken from `names`.

    The text is parsed and never run.
    """

    def value(node: ast.expr) -> Any:
        match node:
            case ast.Name(name) if name in names:
                return names[name]
            case ast.Constant(None | bool() | int() | float() | str() as literal):
                return literal
            case ast.UnaryOp(ast.USub(), ast.Constant(int() | float() as number)):
                return -number
            case ast.BinOp(left, ast.Mult(), right) if type(value(left)) is type(value(right)) is int:
                return value(left) * value(right)
            case ast.Attribute(ast.Name("torch"), name):
                return dtype(name)
            case ast.List(items):
                return list(map(value, items))
            case ast.Tuple(items):
                return tuple(map(value, items))
        raise ValueError(f"`{ast.unparse(node)}` in its call is no tensor, size, option or literal")

    parsed = _parsed(call)
    return Arguments(list(map(value, parsed.args)), {str(k.arg): value(k.value) for k in parsed.keywords})


@functools.lru_cache(maxsize=64)
def _parsed(call: str) -> ast.Call:
    try:
        node = ast.parse(call, mode="eval").body
    except SyntaxError:
        node = ast.Constant(None)
    if not isinstance(node, ast.Call) or any(keyword.arg is None for keyword in node.keywords):
        raise ValueError(f"its call must be like f(x, eps=eps), not {call!r}")
    return node
