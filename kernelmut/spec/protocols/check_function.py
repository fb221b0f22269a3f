"""A checker that a user wrote in Python. This module only parses it, and only a worker ever runs it."""

import ast
import inspect
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path

from kernelmut.errors import InputError, match_name
from kernelmut.spec.targets.dependencies import UNRECORDED, Dependencies
from kernelmut.spec.targets.reads import ReadHasher
from kernelmut.support import hashing, syntax

PARAMETERS = ("candidate", "reference", "inputs")
_SETTINGS = {"os", "sys", "torch"}
"""Modules with global settings. Top-level code that changes those can affect any check in the file."""


@dataclass(frozen=True)
class CheckFunction:
    """A user's check function: its file, its name, and the file's source."""

    path: Path
    function: str
    source: str
    fingerprint: str
    """A hash of the syntax that the function uses. Comments and formatting do not change it."""

    @property
    def name(self) -> str:
        return f"function={self.fingerprint}"

    @property
    def code(self) -> int:
        """The function's key in a matrix's `Dependencies`."""
        return hashing.key(self.name)

    def name_at(self, version: int) -> str:
        """The function's name in rows of margins, for one version of the data that it reads."""
        return self.name if version == UNRECORDED else f"{self.name}.{version}"

    def name_in(self, dependencies: Dependencies) -> str:
        """The function's name in the rows that are valid for the current state of what it reads."""
        return self.name_at(dependencies.current_version(self.code, self.reader))

    def reader(self) -> ReadHasher:
        return ReadHasher.of_check(self.path, self.statements)

    @property
    def statements(self) -> list[ast.stmt]:
        """The statements of the file that a worker runs: only those that the function needs.

        The rest of the file may be the script that started this run, and must not run again.
        """
        return _in_play(syntax.parse(self.source, str(self.path)), self.function)


def read_function(path: Path, function: str) -> CheckFunction:
    """Find a check function in a file without running it, and validate its signature."""
    source = syntax.read_source(path)
    module = syntax.parse(source, str(path))
    definitions = {each.name: each for each in module.body if isinstance(each, ast.FunctionDef)}
    function = (
        function if function in definitions else match_name(f"function of {path}", function, definitions)
    )
    arguments = definitions[function].args
    positional = len(arguments.posonlyargs) + len(arguments.args)
    too_few = positional < len(PARAMETERS) and not arguments.vararg
    if too_few or positional - len(arguments.defaults) > len(PARAMETERS):
        raise InputError(
            f"{path}:{definitions[function].lineno}: a check takes three arguments: {', '.join(PARAMETERS)}"
        )
    code = _in_play(module, function)
    for file in syntax.local_imports(code, path):
        code += syntax.parse(syntax.read_source(file), str(file)).body
    fingerprint = hashing.digest(syntax.normal_form(code), function)[:16]
    return CheckFunction(path.resolve(), function, source, fingerprint)


def locate_function(function: Callable[..., object]) -> CheckFunction:
    """The `CheckFunction` for a function object, which must be defined at the top level of a file."""
    file = inspect.getsourcefile(inspect.unwrap(function)) if inspect.isfunction(function) else None
    if file is None or not Path(file).is_file() or not function.__qualname__.isidentifier():
        raise InputError(
            f"a check must be a function at the top level of a file, where workers can find it: {function!r}"
        )
    return read_function(Path(file), function.__name__)


def _in_play(module: ast.Module, function: str) -> list[ast.stmt]:
    """The statements that define the function and all that it uses, or that modify any of those in place."""
    roots = {function}
    aliases = syntax.imported_as(module)
    settings = _SETTINGS | {name for name, path in aliases.items() if path.partition(".")[0] in _SETTINGS}
    altering: set[ast.stmt] = set()
    while True:
        used = {*syntax.statements_in_play(module, roots), *altering}
        names = {node.id for each in used for node in ast.walk(each) if isinstance(node, ast.Name)}
        more = {
            each for each in module.body if (names | settings).intersection(_altered_names(each, aliases))
        }
        if more <= used and names <= roots:
            return [statement for statement in module.body if statement in used]
        roots, altering = roots | names, more


def _altered_names(node: ast.AST, aliases: Mapping[str, str]) -> Iterator[str]:
    """The names that a statement changes in place, such as `x` in `x.y = 1` or `x.append(1)`."""
    match node:
        case ast.FunctionDef() | ast.AsyncFunctionDef() | ast.ClassDef():
            return
        case ast.If(test=ast.Compare(left=ast.Name(id="__name__"))):
            return
        case ast.Expr(value=ast.Call(func=ast.Attribute() as target)) | (
            ast.Attribute(ctx=ast.Store()) | ast.Subscript(ctx=ast.Store()) as target
        ):
            root: ast.AST = target
            while isinstance(root, ast.Attribute | ast.Subscript):
                root = root.value
            if isinstance(root, ast.Name):
                spelled_out = aliases.get(root.id, root.id) + ast.unparse(target).removeprefix(root.id)
                yield from [root.id] if spelled_out != "sys.exit" else []
    for child in ast.iter_child_nodes(node):
        yield from _altered_names(child, aliases)
