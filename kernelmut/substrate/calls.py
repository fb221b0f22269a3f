"""Turn a substrate's `call` text into the arguments for a function that has its own signature."""

import ast
import functools
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from kernelmut.substrate.sizes import size_of

MODULE_SETTINGS = ("eval", "train", "half", "bfloat16", "float")
"""The methods that a call may apply to the module that it builds, as in `f(cols).eval()(x)`."""
_PATH = re.compile(r"([\w.]+):([\w.]+)")


class Arguments(NamedTuple):
    args: list[Any]
    kwargs: dict[str, Any]


class Construction(NamedTuple):
    """How a call such as `f(cols).eval()(x)` builds its module."""

    arguments: Arguments
    settings: Sequence[str]


class Longest(NamedTuple):
    """`longest(t)` in a call: the length of the longest segment that offsets, lengths or counts describe."""

    tensor: Any
    name: str


class Descriptor(NamedTuple):
    """`descriptor(t, [rows, cols])` in a call: a Triton `TensorDescriptor` with that block shape."""

    tensor: Any
    block_shape: Sequence[int]


@dataclass(frozen=True)
class ProbeDevice:
    """`device()` in a call: the device that the tensors are on."""


@dataclass(frozen=True)
class AsComplex:
    """`complex(t)` in a call: a complex tensor whose two parts lie along the last axis of `t`."""

    parts: Any


@dataclass(frozen=True)
class Imported:
    """`named("module:Mode.FAST")` in a call: an object that a module defines, such as an enum's member."""

    module: str
    name: str
    fields: Mapping[str, Any] | None = None
    """For a class that the call builds, as in `named("module:Batch")(x=x)`: its keyword arguments."""


Make = Callable[[ProbeDevice | AsComplex | Imported], object]
"""A function that makes an argument which is neither plain data nor one of the schema's tensors."""


def _unmade(wanted: object) -> object:
    return wanted


def arguments_of(
    call: str,
    names: Mapping[str, Any],
    dtype: Callable[[str], object],
    derive: Callable[[Longest | Descriptor], object] = _unmade,
    make: Make = _unmade,
) -> Arguments:
    """The arguments of a call such as `f(x, [rows, cols], eps=eps)`, with values taken from `names`.

    `derive` makes an argument that follows from a tensor. The text is parsed and never run.
    """
    return _evaluated(_parsed(call), names, dtype, derive, make)


def builds_a_module(call: str) -> bool:
    return isinstance(_parsed(call).func, ast.Call)


def construction_of(
    call: str, names: Mapping[str, Any], dtype: Callable[[str], object], make: Make = _unmade
) -> Construction | None:
    """How a call builds the module that it then calls. None if it calls a plain function."""
    node, settings = _parsed(call).func, list[str]()
    while isinstance(node, ast.Call) and isinstance(node.func, ast.Attribute):
        if node.func.attr not in MODULE_SETTINGS or node.args or node.keywords:
            raise ValueError(f"its call may apply only {'(), '.join(MODULE_SETTINGS)}() to a module")
        settings.insert(0, node.func.attr)
        node = node.func.value
    if not isinstance(node, ast.Call):
        return None
    return Construction(_evaluated(node, names, dtype, _unmade, make), settings)


def _evaluated(
    call: ast.Call,
    names: Mapping[str, Any],
    dtype: Callable[[str], object],
    derive: Callable[[Longest | Descriptor], object],
    make: Make,
) -> Arguments:
    def value(node: ast.expr) -> Any:
        match node:
            case ast.Name(name) if name in names:
                return names[name]
            case ast.Constant(None | bool() | int() | float() | str() as literal):
                return literal
            case ast.UnaryOp(ast.USub(), ast.Constant(int() | float() as number)):
                return -number
            case ast.BinOp() | ast.Call(ast.Name("cdiv")) if _uses_only_sizes(node, names):
                try:
                    return size_of([ast.unparse(node)], names)
                except ValueError as error:
                    raise ValueError(f"in its call, {error}") from None
            case ast.Call(ast.Name("longest"), [ast.Name(name)], []) if name in names:
                return derive(Longest(names[name], name))
            case ast.Call(ast.Name("descriptor"), [ast.Name(name), ast.List() as block], []) if name in names:
                return derive(Descriptor(names[name], value(block)))
            case ast.Call(ast.Name("device"), [], []):
                return make(ProbeDevice())
            case ast.Call(ast.Name("complex"), [ast.Name(name)], []) if name in names:
                return make(AsComplex(names[name]))
            case ast.Call() if path := _path_in(node):
                return make(Imported(*path))
            case ast.Call(cls, [], keywords) if path := _path_in(cls):
                return make(Imported(*path, {str(each.arg): value(each.value) for each in keywords}))
            case ast.Attribute(ast.Name("torch"), name):
                return dtype(name)
            case ast.List(items):
                return list(map(value, items))
            case ast.Tuple(items):
                return tuple(map(value, items))
            case ast.Dict(keys, items) if all(isinstance(key, ast.Constant) for key in keys):
                return {value(key): value(item) for key, item in zip(keys, items, strict=True) if key}
        raise ValueError(f"`{ast.unparse(node)}` in its call is no tensor, size, option or literal")

    return Arguments(list(map(value, call.args)), {str(k.arg): value(k.value) for k in call.keywords})


def _path_in(node: ast.expr) -> tuple[str, str] | None:
    """The module and the name in `named("module:name")`."""
    match node:
        case ast.Call(ast.Name("named"), [ast.Constant(str(path))], []) if found := _PATH.fullmatch(path):
            return found[1], found[2]
    return None


def _uses_only_sizes(node: ast.expr, names: Mapping[str, Any]) -> bool:
    used = {each.id for each in ast.walk(node) if isinstance(each, ast.Name)} - {"cdiv"}
    return all(type(names.get(name)) is int for name in used)


@functools.lru_cache(maxsize=64)
def _parsed(call: str) -> ast.Call:
    try:
        node = ast.parse(call, mode="eval").body
    except SyntaxError:
        node = ast.Constant(None)
    unpacks = any(isinstance(each, ast.keyword) and each.arg is None for each in ast.walk(node))
    if not isinstance(node, ast.Call) or unpacks:
        raise ValueError(f"its call must be like f(x, eps=eps), not {call!r}")
    return node
