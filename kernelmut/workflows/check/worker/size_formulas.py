"""Learn how a problem file spells the sizes of its inputs, such as `heads * head_dim` or `width - 1`.

A reference often runs on sizes that break such a relation, by broadcasting or slicing. A kernel need not.
"""

import ast
import contextlib
import functools
import operator
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from types import CodeType
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from kernelmut.spec.targets.lowered_model import Draw
from kernelmut.substrate.sizes import names_in, size_of, substituted
from kernelmut.workflows.check.worker.model_calls import ResizedProblem

Axis = tuple[int, int]
"""An axis of a random tensor: the index of its `Draw` in `get_inputs`, and the index of the axis."""
_NAMING = "_kernelmut_named"
_LITERAL = (ast.Constant, ast.BinOp, ast.operator)
_WITHOUT_EFFECTS = (
    *(*_LITERAL, ast.Name, ast.UnaryOp, ast.unaryop, ast.expr_context),
    *(ast.Tuple, ast.List, ast.Dict, ast.Subscript, ast.Slice, ast.Starred),
)


@dataclass(frozen=True)
class SizeFormulas:
    """Each axis's size as a formula of *symbols*, which are the integers that the file assigns to names."""

    formulas: Mapping[Axis, str] = field(default_factory=dict)
    values: Mapping[str, int] = field(default_factory=dict)
    """The official value of each symbol."""

    @property
    def named(self) -> dict[Axis, str]:
        """The symbol of each axis whose size is just that symbol."""
        return {axis: formula for axis, formula in self.formulas.items() if formula in self.values}

    @property
    def computed(self) -> dict[Axis, str]:
        """The formula of each axis that is computed from the size of some other axis."""
        symbols = set(self.named.values())
        return {
            axis: formula
            for axis, formula in self.formulas.items()
            if formula not in symbols and symbols.intersection(names_in(formula))
        }

    @property
    def divisors(self) -> set[str]:
        """The symbols that some size is divided by."""
        nodes = (node for formula in self.formulas.values() for node in _divisions(formula))
        return {name for node in nodes for name in names_in(ast.unparse(node.right))}

    def without(self, axes: Collection[Axis]) -> "SizeFormulas":
        return replace(self, formulas={a: each for a, each in self.formulas.items() if a not in axes})

    def naming(self, axes: Collection[Axis], symbol: str, size: int) -> "SizeFormulas":
        """The formulas with one symbol, of this official size, for all of these axes."""
        return replace(self.defining(axes, symbol), values={**self.values, symbol: size})

    def defining(self, axes: Collection[Axis], formula: str) -> "SizeFormulas":
        """The formulas with this one for these axes, and in place of the symbols that they had."""
        old = {symbol: formula for axis, symbol in self.named.items() if axis in axes}
        others = {axis: substituted(each, old) for axis, each in self.formulas.items()}
        return replace(self, formulas=others | dict.fromkeys(axes, formula))

    def keeping_alike(self, draws: Sequence[Draw]) -> "SizeFormulas":
        """The formulas with a symbol for each bare number in a shape that several float tensors share."""
        shapes = {at: tuple(draw.shape) for at, draw in enumerate(draws) if not draw.choices}
        found, spelt = self, self.named | self.computed
        for shape in dict.fromkeys(shapes.values()):
            for axis, size in enumerate(shape):
                axes = [(at, axis) for at, own in shapes.items() if own == shape and (at, axis) not in spelt]
                if len(axes) > 1 and int(size) > 1:
                    found = found.naming(axes, f"like_{axes[0][0]}_{axis}", int(size))
        return found

    def in_terms_of(self, sizes: Mapping[Axis, object]) -> dict[Axis, str]:
        """The computed axes that depend on these axes, with what `sizes` gives in place of their symbols."""
        given = {symbol: sizes[axis] for axis, symbol in self.named.items() if axis in sizes}
        return {
            axis: substituted(formula, {**self.values, **given})
            for axis, formula in self.computed.items()
            if given.keys() & set(names_in(formula))
        }

    def following(self, changes: Mapping[Axis, int]) -> dict[Axis, int]:
        """The sizes of the computed axes that depend on the changed ones.

        A size is 0 if it is impossible, or if a division that is exact at the official sizes is not.
        """
        sizes = {}
        for axis, formula in self.in_terms_of(changes).items():
            sizes[axis] = 0
            with contextlib.suppress(ValueError):
                official = _remainders(substituted(self.formulas[axis], self.values))
                if all(was or not now for was, now in zip(official, _remainders(formula), strict=True)):
                    sizes[axis] = max(0, size_of([formula], {}))
        return sizes


def _divisions(formula: str) -> list[ast.BinOp]:
    nodes = (node for node in ast.walk(ast.parse(formula)) if isinstance(node, ast.BinOp))
    return [each for each in nodes if isinstance(each.op, ast.FloorDiv)]


def _remainders(formula: str) -> list[int]:
    """The remainder of each division in a formula of numbers."""
    divisions = ((each.left, each.right) for each in _divisions(formula))
    pairs = ([size_of([ast.unparse(side)], {}) for side in sides] for sides in divisions)
    return [dividend % divisor if divisor else dividend for dividend, divisor in pairs]


def formulas_of(
    problem: ResizedProblem, supply: Callable[[Draw], torch.Tensor], device: torch.device
) -> SizeFormulas:
    """Run a copy of `get_inputs` on integers that remember how they were computed."""
    values: dict[str, int] = {}
    formulas: dict[Axis, str] = {}
    shapes, draws = _SpeltShapes(), list[Draw]()

    def named(value: object, symbol: str) -> object:
        if type(value) is not int:
            return value
        values[symbol] = problem.resized_size(value)
        return _Size(value, symbol)

    def noting(draw: Draw) -> torch.Tensor:
        sizes = zip(shapes.spelt.get(tuple(draw.shape), ()), problem.resized(draw).shape, strict=False)
        for axis, (spelt, size) in enumerate(sizes):
            if isinstance(spelt, _Size) and size_of([spelt.formula], values) == size:
                formulas[len(draws), axis] = spelt.formula
        draws.append(draw)
        return supply(draw)

    get_inputs = _copy_of(problem, named)["get_inputs"]
    with shapes, device, problem.supplying(noting):
        get_inputs()
    return SizeFormulas(formulas, values)


def names_with(problem: ResizedProblem, values: Mapping[str, int]) -> dict[str, Any]:
    """The file's functions and constants, as they would be if it gave these values to these symbols."""
    return _copy_of(problem, lambda value, symbol: values.get(symbol, value))


def _copy_of(problem: ResizedProblem, named: Callable[[Any, str], object]) -> dict[str, Any]:
    """A copy of the file's names, with `named(value, symbol)` in place of each constant that has a name."""
    namespace = {**problem.namespace, _NAMING: named}
    exec(_compiled(problem.source, str(problem.path)), namespace)
    return namespace


@functools.lru_cache(maxsize=1)
def _compiled(source: bytes, path: str) -> CodeType:
    return compile(_with_symbols(source), path, "exec")


def _with_symbols(source: bytes) -> ast.Module:
    """A file's plain functions and constants, with each integer that is assigned to a name made a symbol."""
    body: list[ast.stmt] = [
        each
        for each in ast.parse(source).body
        if (isinstance(each, ast.FunctionDef) and not each.decorator_list)
        or (isinstance(each, ast.Assign | ast.AnnAssign) and _consists_of(each.value, _WITHOUT_EFFECTS))
    ]

    def wrapped(value: ast.expr) -> ast.expr:
        if isinstance(value, ast.Tuple | ast.List):
            value.elts = list(map(wrapped, value.elts))
        elif _consists_of(value, _LITERAL):
            symbol = ast.Constant(f"at_{value.lineno}_{value.col_offset}")
            return ast.Call(ast.Name(_NAMING, ast.Load()), [value, symbol], [])
        return value

    for node in list(ast.walk(module := ast.Module(body, []))):
        if isinstance(node, ast.Assign | ast.AnnAssign) and node.value:
            node.value = wrapped(node.value)
    return ast.fix_missing_locations(module)


def _consists_of(value: ast.expr | None, kinds: tuple[type, ...]) -> bool:
    return value is not None and all(isinstance(node, kinds) for node in ast.walk(value))


def _operation(sign: str, apply: Callable[[int, int], int], *, is_reflected: bool = False) -> Any:
    def method(self: "_Size", other: object) -> Any:
        if not isinstance(other, int):
            return NotImplemented
        a, b = (other, self) if is_reflected else (self, other)
        return _Size(apply(int(a), int(b)), f"({_formula(a)} {sign} {_formula(b)})")

    return method


def _formula(size: int) -> str:
    return size.formula if isinstance(size, _Size) else f"{size:d}" if size >= 0 else f"(0 - {-size})"


class _Size(int):
    """An integer with the formula that gave it."""

    formula: str

    def __new__(cls, value: int, formula: str = "") -> "_Size":
        size = super().__new__(cls, value)
        size.formula = formula or _formula(int(value))
        return size

    def __neg__(self) -> "_Size":
        return _Size(-int(self), f"(0 - {self.formula})")

    __add__ = __radd__ = _operation("+", operator.add)
    __mul__ = __rmul__ = _operation("*", operator.mul)
    __sub__, __rsub__ = _operation("-", operator.sub), _operation("-", operator.sub, is_reflected=True)
    __floordiv__ = _operation("//", operator.floordiv)
    __rfloordiv__ = _operation("//", operator.floordiv, is_reflected=True)


class _SpeltShapes(TorchFunctionMode):
    """Keeps the latest spelling of each shape that PyTorch is given, since operators see plain integers."""

    def __init__(self) -> None:
        super().__init__()
        self.spelt: dict[tuple[object, ...], Sequence[int]] = {}

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        for each in (args, args[1:], *args, *(kwargs or {}).values()):
            if isinstance(each, tuple | list) and all(isinstance(size, int) for size in each):
                self.spelt[tuple(each)] = each
        return func(*args, **kwargs or {})
