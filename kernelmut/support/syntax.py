"""Read Python source without running it: its definitions, what each one uses, and its normal form."""

import ast
import io
import tokenize
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from kernelmut.errors import InputError
from kernelmut.support import limits
from kernelmut.support.user_files import read_bytes

DEFINITIONS = (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef)
_LEAVES = frozenset({ast.Name, ast.Constant, ast.Load, str, type(None)})


class Import(NamedTuple):
    """The target of an import: its number of leading dots (`level`), and the parts of its dotted name."""

    level: int
    parts: tuple[str, ...]


def read_source(path: Path) -> str:
    """A file's text as Python decodes it, with plain newlines."""
    raw = read_bytes(path)
    try:
        encoding, _ = tokenize.detect_encoding(io.BytesIO(raw).readline)
        return io.TextIOWrapper(io.BytesIO(raw), encoding).read()
    except (SyntaxError, UnicodeError, LookupError) as error:
        raise InputError(
            f"{path} is not Python text ({error}): save it as UTF-8, or declare its encoding"
        ) from error


def encode_source(source: str) -> bytes:
    """The bytes from which Python reads this text, in the encoding that it declares."""
    encoding, _ = tokenize.detect_encoding(io.BytesIO(source.encode()).readline)
    return source.encode(encoding)


def parse(source: str, file: str) -> ast.Module:
    """Parse Python source, or raise an `InputError` that names the line."""
    try:
        module = ast.parse(source, file)
    except SyntaxError as error:
        raise InputError(f"{file}:{error.lineno or 1}: syntax error: {error.msg}") from error
    except ValueError as error:
        raise InputError(f"{file} cannot be parsed: {error}") from error
    except (RecursionError, MemoryError):
        # Python's parser raises either of these when code is nested too deeply.
        raise limits.CODE_NESTING.refusal(file) from None
    for statement in module.body:
        _require_shallow(statement, file)
    return module


def _require_shallow(statement: ast.stmt, file: str) -> None:
    """Raise if a statement is nested too deeply for the recursive code that reads it."""
    pending: list[tuple[ast.AST, int]] = [(statement, 1)]
    while pending:
        node, depth = pending.pop()
        if depth > limits.CODE_NESTING.most:
            raise limits.CODE_NESTING.refusal(f"{file}:{getattr(node, 'lineno', statement.lineno)}")
        depth += len(node.values) if type(node) is ast.BoolOp else 1
        for field in node._fields:
            value = getattr(node, field)
            for child in value if type(value) is list else (value,):
                if type(child) not in _LEAVES and isinstance(child, ast.AST):
                    pending.append((child, depth))


def imports_among(nodes: Iterable[ast.AST]) -> Iterator[tuple[str, Import]]:
    """Each name that the imports among these nodes bind, with the `Import` that it refers to."""
    for node in nodes:
        if isinstance(node, ast.Import):
            for alias in node.names:
                parts = tuple(alias.name.split("."))
                yield alias.asname or parts[0], Import(0, parts if alias.asname else parts[:1])
        elif isinstance(node, ast.ImportFrom):
            module = node.module.split(".") if node.module else []
            for alias in node.names:
                yield alias.asname or alias.name, Import(node.level, (*module, alias.name))


def imported_as(module: ast.Module) -> dict[str, str]:
    """Map each alias that a module-level `import ... as` binds to the full dotted name."""
    aliases: dict[str, str] = {}
    for statement in module.body:
        for node in () if isinstance(statement, DEFINITIONS) else ast.walk(statement):
            if isinstance(node, ast.Import | ast.ImportFrom):
                origin = f"{node.module}." if isinstance(node, ast.ImportFrom) and node.module else ""
                aliases |= {each.asname: origin + each.name for each in node.names if each.asname}
    return aliases


def bound_names(statement: ast.AST) -> Iterator[str]:
    """The module-level names that a statement binds, also from inside `if` and `try`."""
    if isinstance(statement, DEFINITIONS):
        yield statement.name
    elif isinstance(statement, ast.alias):
        yield statement.asname or statement.name.partition(".")[0]
    elif isinstance(statement, ast.Name) and isinstance(statement.ctx, ast.Store):
        yield statement.id
    else:
        for child in ast.iter_child_nodes(statement):
            yield from bound_names(child)


def local_names(nodes: Sequence[ast.AST]) -> set[str]:
    """The parameters and variables among a function's nodes, which hide the module's names."""
    variables = {node.id for node in nodes if type(node) is ast.Name and type(node.ctx) is ast.Store}
    return variables | {node.arg for node in nodes if type(node) is ast.arg}


def defaults_of(signature: ast.arguments) -> dict[str, ast.expr | None]:
    """Each named parameter in order, with its default, or None if it has none."""
    ordered = [*signature.posonlyargs, *signature.args]
    required = len(ordered) - len(signature.defaults)
    defaults = [*[None] * required, *signature.defaults, *signature.kw_defaults]
    return {each.arg: its for each, its in zip([*ordered, *signature.kwonlyargs], defaults, strict=True)}


def names_in(statements: Iterable[ast.stmt]) -> set[str]:
    """Every variable name that these statements mention."""
    return {node.id for each in statements for node in ast.walk(each) if isinstance(node, ast.Name)}


def statements_in_play(module: ast.Module, roots: Iterable[str]) -> list[ast.stmt]:
    """The top-level statements that define `roots` and all that they use, in source order."""
    found = Definitions(module).in_play(roots)
    return [statement for statement in module.body if statement in found]


class Definitions:
    """A module's top-level statements, by the names that they bind."""

    def __init__(self, module: ast.Module) -> None:
        self._by_name: dict[str, list[ast.stmt]] = {}
        for statement in module.body:
            for name in bound_names(statement):
                self._by_name.setdefault(name, []).append(statement)

    def in_play(self, roots: Iterable[str]) -> set[ast.stmt]:
        found: set[ast.stmt] = set()
        names = set(roots)
        pending = list(names)
        while pending:
            for statement in set(self._by_name.get(pending.pop(), ())) - found:
                found.add(statement)
                new = {node.id for node in ast.walk(statement) if isinstance(node, ast.Name)} - names
                names |= new
                pending += new
        return found


def lines_of(statements: Iterable[ast.stmt]) -> frozenset[int]:
    """Every line of these statements, with their decorators."""
    return frozenset(
        line
        for statement in statements
        for line in range(first_line(statement), (statement.end_lineno or statement.lineno) + 1)
    )


def first_line(statement: ast.stmt) -> int:
    """A statement's first line, which is that of its first decorator if it has any."""
    first: ast.AST = [*getattr(statement, "decorator_list", ()), statement][0]
    return getattr(first, "lineno", statement.lineno)


def side_effects(module: ast.Module) -> list[ast.stmt]:
    """The top-level statements that bind no name, and so run only for their side effects.

    An `if __name__ == ...` block is left out.
    """
    return [
        statement
        for statement in module.body
        if not any(bound_names(statement)) and not ast.unparse(statement).startswith("if __name__ ==")
    ]


def is_main_block(statement: ast.stmt) -> bool:
    """Whether a statement is an `if __name__ == "__main__":` with no `else`, so that an import skips it."""
    if not isinstance(statement, ast.If) or statement.orelse:
        return False
    return ast.unparse(statement.test) == "__name__ == '__main__'"


def local_imports(statements: Iterable[ast.stmt], path: Path) -> list[Path]:
    """The files beside `path` that these statements import, directly or through one another."""
    found: set[Path] = set()
    pending = list(statements)
    while pending:
        for name in _imported_names(pending.pop()):
            files = {*path.parent.glob(f"{name}.py"), *path.parent.glob(f"{name}/**/*.py")} - found - {path}
            pending += [statement for file in files for statement in parse(read_source(file), str(file)).body]
            found |= files
    return sorted(found)


def _imported_names(statement: ast.stmt) -> Iterator[str]:
    for node in ast.walk(statement):
        if isinstance(node, ast.Import):
            yield from (alias.name.partition(".")[0] for alias in node.names)
        elif isinstance(node, ast.ImportFrom) and node.module and not node.level:
            yield node.module.partition(".")[0]


def normal_form(node: object) -> object:
    """Syntax as JSON-like values, free of layout, comments and docstrings.

    Unlike `ast.dump`, it leaves out empty fields, so it is the same on every version of Python.
    """
    if not isinstance(node, ast.AST):
        return [normal_form(item) for item in node if not _is_docstring(item)] if type(node) is list else node
    if type(node) is ast.Constant:
        return repr(node.value)
    fields = {}
    for name in node._fields:
        if name != "ctx" and (value := getattr(node, name, None)) is not None and value != []:
            fields[name] = normal_form(value)
    return [type(node).__name__, fields]


def _is_docstring(node: object) -> bool:
    return (
        isinstance(node, ast.Expr)
        and isinstance(node.value, ast.Constant)
        and isinstance(node.value.value, str)
    )
