"""Read a file's `Substrate(...)` declarations without importing it, and so without torch."""

import ast
import operator
from collections.abc import Callable
from typing import Any

from kernelmut import syntax
from kernelmut.errors import InputError
from kernelmut.substrate.schema import Dim, Official, Problem, Substrate, Tensor

_RECORDS: dict[str, Callable[..., object]] = {
    record.__name__: record for record in (Dim, Official, Problem, Substrate, Tensor)
}
_OPERATORS = {ast.Add: operator.add, ast.Sub: operator.sub, ast.Mult: operator.mul}


def declared_substrates(source: str, file: str) -> list[Substrate]:
    """Every substrate that `source` assigns to a name at its top level."""
    module = syntax.parse(source, file)
    assignments = {
        target.id: statement.value
        for statement in module.body
        if isinstance(statement, ast.Assign)
        for target in statement.targets
        if isinstance(target, ast.Name)
    }
    defined = {name for statement in module.body for name in syntax.bound_names(statement)}
    substrates = []
    for value in assignments.values():
        if _callee(value) != "Substrate":
            continue
        try:
            substrate: Substrate = _evaluate(value, assignments)
        except (ValueError, TypeError, AttributeError, RecursionError) as error:
            raise InputError(f"{file}:{value.lineno}: bad substrate declaration: {error}") from error
        for name in (substrate.launcher, substrate.reference):
            if name not in defined:
                raise InputError(f"{file}:{value.lineno}: the file does not define {name!r}")
        substrates.append(substrate)
    return substrates


def _callee(node: ast.expr) -> str:
    return ast.unparse(node.func).rpartition(".")[2] if isinstance(node, ast.Call) else ""


def _evaluate(node: ast.expr, assignments: dict[str, ast.expr]) -> Any:
    """Evaluate literals, our records, arithmetic on numbers, and the file's constants made of those."""

    def evaluate(child: ast.expr) -> Any:
        return _evaluate(child, assignments)

    match node:
        case ast.Name(id=name) if name in assignments:
            return evaluate(assignments[name])
        case ast.Tuple(elts=items) | ast.List(elts=items):
            return tuple(map(evaluate, items))
        case ast.Dict(keys=keys, values=values):
            entries: dict[object, object] = {}
            for name_node, value in zip(keys, values, strict=True):
                entries |= evaluate(value) if name_node is None else {evaluate(name_node): evaluate(value)}
            return entries
        case ast.BinOp(left=left, op=op, right=right) if type(op) in _OPERATORS:
            operands = evaluate(left), evaluate(right)
            if all(isinstance(operand, int | float) for operand in operands):
                return _OPERATORS[type(op)](*operands)
        case ast.Call(args=args, keywords=keywords) if _callee(node) in _RECORDS:
            named = {str(keyword.arg): evaluate(keyword.value) for keyword in keywords}
            return _RECORDS[_callee(node)](*map(evaluate, args), **named)
        case ast.Constant() | ast.UnaryOp():
            return ast.literal_eval(node)
    raise ValueError(f"`{ast.unparse(node)}` is not plain data, and a declaration is read without running it")
