"""Read a file's `Substrate(...)` declarations without importing it, and so without torch."""

import ast
import operator
from collections.abc import Callable
from typing import Any

from kernelmut.errors import InputError
from kernelmut.spec.probes.generators import with_generator_code
from kernelmut.substrate import Backward, Dim, Official, Problem, Substrate, Tensor
from kernelmut.support import syntax

_RECORDS: dict[str, Callable[..., object]] = {
    record.__name__: record for record in (Backward, Dim, Official, Problem, Substrate, Tensor)
}
_OPERATORS: dict[type[ast.operator], Callable[[Any, Any], Any]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.truediv,
    ast.FloorDiv: operator.floordiv,
    ast.Pow: operator.pow,
}
_LARGEST_OPERAND, _LARGEST_EXPONENT = 2**64, 64
_UNKNOWN = object()
_NOT_DATA = (ValueError, TypeError, AttributeError, ArithmeticError, RecursionError)


def declared_substrates(source: str, file: str) -> list[Substrate]:
    """Every substrate that `source` assigns to a name at its top level."""
    module = syntax.parse(source, file)
    _spell_out_records(module)
    # Each name's value so far, or the error from evaluating it, which is raised only if a declaration uses
    # it.
    constants: dict[str, Any] = {}
    declared: list[tuple[int, Substrate]] = []
    for statement in module.body:
        value: Any = _UNKNOWN
        if expression := _assigned_to_names(statement):
            try:
                value = _evaluate(expression, constants)
            except _NOT_DATA as error:
                value = error
            if _callee(expression) == "Substrate":
                if isinstance(value, Exception):
                    raise InputError(f"{file}:{expression.lineno}: bad substrate declaration: {value}")
                declared.append((expression.lineno, value))
        constants |= dict.fromkeys(syntax.bound_names(statement), value)
    for line, substrate in declared:
        for name in (substrate.launcher, substrate.reference):
            if not isinstance(name, str) or not (substrate.is_elsewhere or name in constants):
                raise InputError(f"{file}:{line}: the file does not define {name!r}")
    return [with_generator_code(substrate, module, f"{file}:{line}") for line, substrate in declared]


def declaring_statements(module: ast.Module) -> list[ast.stmt]:
    """The statements that declare a `Substrate(...)`, and those that define the constants that they use."""
    aliases = syntax.imported_as(module)

    def callee(call: ast.expr) -> str:
        return aliases.get(name := _callee(call), name).rpartition(".")[2]

    declarations: list[ast.stmt] = []
    data: list[ast.stmt] = []
    for statement in module.body:
        calls = (node for node in ast.walk(statement) if isinstance(node, ast.Call))
        if (expression := _assigned_to_names(statement)) and all(callee(each) in _RECORDS for each in calls):
            (declarations if callee(expression) == "Substrate" else data).append(statement)
    return [*declarations, *syntax.statements_in_play(ast.Module(data, []), syntax.names_in(declarations))]


def _spell_out_records(module: ast.Module) -> None:
    """Undo aliases such as `from kernelmut.substrate import Tensor as T`."""
    imports = {name: path.split(".") for name, path in syntax.imported_as(module).items()}
    aliases = {name: path[-1] for name, path in imports.items() if path[0] == "kernelmut"}
    for node in ast.walk(module) if aliases else ():
        if isinstance(node, ast.Call) and isinstance(node.func, ast.Name):
            node.func.id = aliases.get(node.func.id, node.func.id)


def _assigned_to_names(statement: ast.stmt) -> ast.expr | None:
    match statement:
        case ast.Assign(targets=targets) if all(isinstance(target, ast.Name) for target in targets):
            return statement.value
        case ast.AnnAssign(target=ast.Name()):
            return statement.value
    return None


def _callee(node: ast.expr) -> str:
    return ast.unparse(node.func).rpartition(".")[2] if isinstance(node, ast.Call) else ""


def _evaluate(node: ast.expr, constants: dict[str, Any]) -> Any:
    """Evaluate literals, schema records such as `Dim(...)`, arithmetic, and constants made of those."""

    def evaluate(child: ast.expr) -> Any:
        return _evaluate(child, constants)

    match node:
        case ast.Name(id=name) if constants.get(name, _UNKNOWN) is not _UNKNOWN:
            if isinstance(constants[name], Exception):
                raise constants[name]
            return constants[name]
        case ast.Tuple(elts=items) | ast.List(elts=items):
            return tuple(map(evaluate, items))
        case ast.Dict(keys=keys, values=values):
            entries: dict[object, object] = {}
            for name_node, value in zip(keys, values, strict=True):
                entries |= evaluate(value) if name_node is None else {evaluate(name_node): evaluate(value)}
            return entries
        case ast.BinOp(left=left, op=op, right=right) if type(op) in _OPERATORS:
            first, second = evaluate(left), evaluate(right)
            limit = _LARGEST_EXPONENT if isinstance(op, ast.Pow) else _LARGEST_OPERAND
            if _is_number(first, _LARGEST_OPERAND) and _is_number(second, limit):
                return _OPERATORS[type(op)](first, second)
        case ast.UnaryOp(op=ast.USub(), operand=operand):
            return -evaluate(operand)
        case ast.Call(args=args, keywords=keywords) if _callee(node) in _RECORDS:
            named: dict[str, object] = {}
            for keyword in keywords:
                named |= {keyword.arg: evaluate(keyword.value)} if keyword.arg else evaluate(keyword.value)
            return _RECORDS[_callee(node)](*map(evaluate, args), **named)
        case ast.Constant(value=literal):
            return literal
    raise ValueError(f"`{ast.unparse(node)}` is not plain data, and a declaration is read without running it")


def _is_number(value: object, limit: int) -> bool:
    return isinstance(value, int | float) and abs(value) <= limit
