"""Translate between a file's own spelling of library names and the one that rules use.

Rules say `tl.exp`, whether the file says `T.exp`, `tl.math.exp`, `libdevice.exp` or just `exp`.
"""

import ast
import re
from collections.abc import Callable, Iterable
from functools import cache

import libcst as cst

from kernelmut.support.syntax import imports_among

_LANGUAGE = "triton.language"
_LANGUAGE_PREFIX = re.compile(
    r"^triton\.language\.(?:(?:core|standard|math|(?:extra\.(?:\w+\.)?)?libdevice)\.)?"
)


class MissingImportError(Exception):
    """The file imports nothing through which generated code could reach a name."""


class Names:
    """Resolves the names in one file through its imports.

    `follow` maps a dotted name that reaches Triton indirectly, through an alias, a re-export or a wrapper, to
    Triton's own name. For any other name it returns None.
    """

    def __init__(self, nodes: Iterable[ast.AST], follow: Callable[[str], str | None]) -> None:
        self._follow = cache(follow)
        self._paths: dict[str, str] = {}
        for name, (level, parts) in imports_among(nodes):
            # If conditional imports bind one name several times, prefer Triton's, which is the one that rules
            # know.
            if not self._paths.get(name, "").startswith("triton"):
                self._paths[name] = "." * level + ".".join(parts)

    def is_imported(self, node: cst.CSTNode | ast.AST) -> bool:
        """Whether a node is an imported name, an alias of one of Triton's, or an attribute of either."""
        head = dotted(node).partition(".")[0]
        return head in self._paths or self._follow(head) is not None

    def is_wrapper(self, node: cst.CSTNode) -> bool:
        """Whether a node reaches a Triton function through a module that is not Triton's, as `utils.exp`."""
        name = dotted(node)
        return self._follow(name) is not None and self._follow(name.rpartition(".")[0]) is None

    def resolve(self, node: cst.CSTNode | ast.AST) -> str:
        """A dotted name as rules spell it, such as `tl.exp`. An empty string for any other expression."""
        name = dotted(node)
        head, dot, rest = name.partition(".")
        path = self._paths.get(head, head) + dot + rest
        return library_name(path if is_triton(path) else self._follow(name) or path)

    def spell(self, name: str) -> str:
        """The file's shortest way to write a name such as `tl.float16` or `torch.empty`."""
        path = _LANGUAGE + name.removeprefix("tl") if name.startswith("tl.") else name
        spellings = _spellings(path, self._paths)
        if not spellings and is_triton(path):
            spellings = _spellings(path, {local: self._follow(local) or "" for local in self._paths})
        if not spellings:
            raise MissingImportError(name)
        return min(spellings, key=lambda spelling: spelling.count("."))


def _spellings(path: str, imports: dict[str, str]) -> list[str]:
    return [
        local + path.removeprefix(imported)
        for local, imported in imports.items()
        if f"{path}.".startswith(f"{imported}.")
    ]


def is_triton(path: str) -> bool:
    """Whether a dotted name lies in the `triton` package."""
    return path.partition(".")[0] == "triton"


def library_name(path: str) -> str:
    """A full dotted name as rules spell it: `triton.language.math.exp` becomes `tl.exp`."""
    return _LANGUAGE_PREFIX.sub("tl.", path)


def dotted(node: cst.CSTNode | ast.AST) -> str:
    """A name or a chain of attributes as text; an empty string for any other expression."""
    if type(node) is ast.Name:
        return node.id
    if type(node) is cst.Name:
        return node.value
    if type(node) is ast.Attribute and (owner := dotted(node.value)):
        return f"{owner}.{node.attr}"
    if type(node) is cst.Attribute and (owner := dotted(node.value)):
        return f"{owner}.{node.attr.value}"
    return ""
