"""Decide from source whether functions that no test runs are safe to call.

A function is safe only if all that it uses from other modules is known to compute and do nothing else, or
is also used by code of its file that the tests do run.
"""

import ast
import builtins
import re
from collections.abc import Iterator, Sequence

from kernelmut.support import syntax
from kernelmut.workflows.pytest_audit.sites import top_level

_COMPUTING = re.compile(r"(torch|triton|einops|math|functools|itertools|operator|typing|warnings)(\..*)?")
_READING = re.compile(r"os\.(environ\.get|getenv)")
_ACTING = re.compile(
    r"open|input|exec|eval|exit|quit|breakpoint|setattr|delattr|globals|__import__"
    r"|(os|sys|subprocess|shutil|socket|pathlib|tempfile|requests|urllib|importlib)(\..*)?"
    r"|torch\.(distributed|hub|utils|serialization|load|from_file|use_\w+|(.*\.)?set_(?!grad_enabled)).*"
    r"|triton\.(testing|set_).*"
    r"|.*\.(save(?!d_|_for_)\w*|dump\w*|write\w*|export\w*|tofile|to_csv|unlink|mkdir|rm\w*dir)"
)
"""Matches the names that may act outside a call: on files, other processes or PyTorch's settings."""


class Effects:
    """What the functions of one module may do, given those that its tests run."""

    def __init__(self, module: ast.Module, tested: Sequence[ast.FunctionDef]) -> None:
        self._imports = dict(_imports(module))
        bound = {name for statement in module.body for name in syntax.bound_names(statement)}
        self._own = (bound | set(vars(builtins))) - self._imports.keys()
        assignments = (
            each for each in top_level(module.body) if isinstance(each, ast.Assign | ast.AnnAssign)
        )
        self._variables = {name for each in assignments for name in syntax.bound_names(each)}
        self._tested = {name for function in tested for name, _ in self._used(function)}

    def is_safe_to_call(self, function: ast.FunctionDef) -> bool:
        """Whether a function changes nothing but its arguments, as far as its own source shows."""
        local = self._local(function)
        for node in ast.walk(function):
            is_member = isinstance(node, ast.Attribute | ast.Subscript)
            is_store = is_member and not isinstance(getattr(node, "ctx", None), ast.Load)
            if isinstance(node, ast.Global) or (is_store and _root(node) not in local):
                return False
        return all(self._is_safe(name, is_unknown) for name, is_unknown in self._used(function))

    def _is_safe(self, name: str, is_unknown: bool) -> bool:
        if _READING.fullmatch(name):
            return True
        is_trusted = not is_unknown or name in self._tested or _COMPUTING.fullmatch(name)
        return bool(is_trusted) and not _ACTING.fullmatch(name)

    def _local(self, function: ast.FunctionDef) -> set[str]:
        nodes = list(ast.walk(function))
        inner = {node.name for node in nodes if isinstance(node, ast.FunctionDef | ast.ExceptHandler)}
        return syntax.local_names(nodes) | set(filter(None, inner))

    def _used(self, function: ast.FunctionDef) -> Iterator[tuple[str, bool]]:
        """Each dotted name in a function's body, with imports spelt out, and whether it needs to be trusted.

        That is so unless it is local, a builtin, defined in this module, or a variable that is only read.
        """
        local = self._local(function)
        nodes = [node for statement in function.body for node in ast.walk(statement)]
        owners = {node.value for node in nodes if isinstance(node, ast.Attribute)}
        callees = {node.func for node in nodes if isinstance(node, ast.Call)}
        for node in (each for each in nodes if isinstance(each, ast.Name | ast.Attribute)):
            if node in owners:
                continue
            root, dot, rest = ast.unparse(node).partition(".")
            if root in local or not root.isidentifier():
                # Only the attribute counts, so that a parameter named `input` is not taken for the builtin.
                yield f"value{dot}{rest}", False
            elif root in self._variables:
                # A variable of the module is safe to read, but may stand for any function.
                yield root + dot + rest, node in callees
            else:
                yield self._imports.get(root, root) + dot + rest, root not in self._own


def _imports(module: ast.Module) -> Iterator[tuple[str, str]]:
    """Each name that an import anywhere in a module binds, with the dotted name that it stands for."""
    for node in ast.walk(module):
        if isinstance(node, ast.ImportFrom):
            origin = "." * node.level + (node.module or "")
            yield from ((each.asname or each.name, f"{origin}.{each.name}") for each in node.names)
        elif isinstance(node, ast.Import):
            for each in node.names:
                top = each.name.partition(".")[0]
                yield (each.asname, each.name) if each.asname else (top, top)


def _root(node: ast.AST) -> str | None:
    while isinstance(node, ast.Attribute | ast.Subscript):
        node = node.value
    return node.id if isinstance(node, ast.Name) else None
