"""Work out, without running a Python file, the text of a string expression in it."""

import ast
import itertools
import re
from collections import defaultdict
from collections.abc import Callable, Iterator
from functools import cached_property

from kernelmut.mutation.cuda.literals import Piece, Text, hole_name, is_hole, read_literals
from kernelmut.mutation.lines import line_starts
from kernelmut.mutation.python.names import dotted
from kernelmut.mutation.python.project import SourceFile
from kernelmut.support import limits

_FIELD = re.compile(r"\{\{|\}\}|\{(?:[^{}]|\{[^{}]*\})*\}")
_CONVERSION = re.compile(r"%%|%(?:\([^)]*\))?[-+ #\d.*]*[a-zA-Z]")
_SCOPES = (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef, ast.Module)
_LAYOUT_ONLY = ("strip", "lstrip", "rstrip")
_NEWLINE = Piece("\n", 0, 0, None)


class Strings:
    """Evaluates the string expressions of one file. What cannot be known becomes a hole."""

    def __init__(self, file: SourceFile) -> None:
        self.unknown: list[ast.expr] = []
        """The whole strings, met so far, that are known only at run time."""
        self._file = file
        self._line_starts = line_starts(file.source)
        self._open: set[ast.AST] = set()

    def text(self, node: ast.expr) -> Text:
        """The text of a string, or of a list of strings on lines of their own."""
        if node in self._open:
            return self._hole(node)
        self._open.add(node)
        text = self._evaluate(node)
        self._open.remove(node)
        limits.TEXT_BYTES.require(len(text), f"{self._file.name}:{node.lineno}")
        return text

    def values(self, node: ast.expr) -> list[ast.expr]:
        """What a name or an attribute was last assigned, and then what `+=` added. Empty if unknown."""
        owner = self.scope_of(node)
        if isinstance(node, ast.Attribute):
            is_own = dotted(node.value) in ("self", "cls") or dotted(node.value) in self._classes
            stores = self._attributes.get(node.attr, []) if is_own else []
        else:
            stores = next(
                (found for scope in self._scopes(node) if (found := self._names[scope, dotted(node)])), []
            )
        if all(self.scope_of(store) is owner for store in stores):
            stores = [store for store in stores if self._end(self.parents[store]) <= self._start(node)]
        values: list[ast.expr] = []
        for statement in (self.parents[store] for store in stores):
            match statement:
                case ast.AugAssign(op=ast.Add(), value=value) if values:
                    values.append(value)
                case ast.Assign(value=value) | ast.AnnAssign(value=ast.expr() as value):
                    values = [value]
                case _:
                    values = []
        return values

    def scope_of(self, node: ast.AST) -> ast.AST:
        return next(self._scopes(node))

    @cached_property
    def parents(self) -> dict[ast.AST, ast.AST]:
        return {child: node for node in self._file.nodes for child in ast.iter_child_nodes(node)}

    def _evaluate(self, node: ast.expr) -> Text:
        match node:
            case ast.Constant(None):
                return []
            case ast.Constant(str()):
                return list(read_literals(self._file.source, self._start(node), self._end(node)))
            case ast.JoinedStr():
                return self._f_string(node)
            case ast.List(parts) | ast.Tuple(parts):
                return [piece for part in parts for piece in (*self.text(part), _NEWLINE)]
            case ast.BinOp(left, ast.Add(), right):
                return [*self.text(left), *self.text(right)]
            case ast.BinOp(left, ast.Mod()):
                return _with_holes(self.text(left), _CONVERSION, "%", lambda field: "(" in field)
            case ast.Name() | ast.Attribute() if values := self.values(node):
                return [piece for value in values for piece in self.text(value)]
            case ast.Call(function, [inner]) if dotted(function).endswith(("dedent", "cleandoc")):
                return self.text(inner)
            case ast.Call(ast.Attribute(inner, method), []) if method in _LAYOUT_ONLY:
                return self.text(inner)
            case ast.Call(ast.Attribute(inner, "format" | "format_map")):
                return _with_holes(self.text(inner), _FIELD, "{}", lambda field: field[1] not in "}:!")
            case ast.Call(ast.Attribute(inner, "replace"), [ast.Constant(str(old)), _]) if old:
                return _with_holes(self.text(inner), re.compile(re.escape(old)), "", lambda _: True)
            case ast.Call(ast.Attribute(ast.Constant(str(gap)), "join"), [inner]) if not gap.strip():
                return self.text(inner)
        self.unknown.append(node)
        return self._hole(node)

    def _f_string(self, node: ast.JoinedStr) -> Text:
        """An f-string's text. A field that names a string of several lines is replaced by that string."""
        text: list[Piece] = []
        fields = (part.value for part in node.values if isinstance(part, ast.FormattedValue))
        for piece in read_literals(self._file.source, self._start(node), self._end(node)):
            field = next(fields, None) if is_hole(piece.text) else None
            known = len(self.unknown)
            inner = self.text(field) if isinstance(field, ast.Name) else []
            del self.unknown[known:]
            text += inner if any(each.text == "\n" for each in inner) else [piece]
        return text

    def _hole(self, node: ast.expr) -> Text:
        return [Piece(hole_name(ast.unparse(node)), self._start(node), self._end(node), None, False)]

    def _scopes(self, node: ast.AST) -> Iterator[ast.AST]:
        while node in self.parents:
            if isinstance(node := self.parents[node], _SCOPES):
                yield node

    @cached_property
    def _stores(self) -> list[ast.Name | ast.Attribute | ast.arg]:
        found = (
            node
            for node in self._file.nodes
            if isinstance(node, ast.Name | ast.Attribute | ast.arg)
            if isinstance(node, ast.arg) or isinstance(node.ctx, ast.Store)
        )
        return sorted(found, key=lambda node: (node.lineno, node.col_offset))

    @cached_property
    def _names(self) -> dict[tuple[ast.AST, str], list[ast.AST]]:
        names: dict[tuple[ast.AST, str], list[ast.AST]] = defaultdict(list)
        for store in self._stores:
            names[self.scope_of(store), store.arg if isinstance(store, ast.arg) else dotted(store)].append(
                store
            )
        return names

    @cached_property
    def _attributes(self) -> dict[str, list[ast.AST]]:
        """The assignments to attributes, and in the bodies of classes, by name."""
        attributes: dict[str, list[ast.AST]] = defaultdict(list)
        for store in self._stores:
            if isinstance(store, ast.Attribute) or isinstance(self.scope_of(store), ast.ClassDef):
                attributes[dotted(store).rpartition(".")[2]].append(store)
        return attributes

    @cached_property
    def _classes(self) -> set[str]:
        return {node.name for node in self._file.nodes if isinstance(node, ast.ClassDef)}

    def _start(self, node: ast.expr) -> int:
        return self._offset(node.lineno, node.col_offset)

    def _end(self, node: ast.AST) -> int:
        return self._offset(getattr(node, "end_lineno", 1), getattr(node, "end_col_offset", 0))

    def _offset(self, line: int, column: int) -> int:
        """The character offset of a position, whose column counts bytes."""
        start = self._line_starts[line - 1]
        return start + len(self._file.source[start : start + column].encode()[:column].decode())


def _with_holes(text: Text, fields: re.Pattern[str], doubled: str, is_named: Callable[[str], bool]) -> Text:
    """A template's text after formatting: each field is a hole, and each doubled character is single."""
    pieces = [
        piece._replace(quoting=piece.quoting._replace(doubled=piece.quoting.doubled + doubled))
        if piece.quoting
        else piece
        for piece in text
    ]
    result: list[Piece] = []
    at, position = 0, itertools.count()
    for found in fields.finditer("".join(piece.text if len(piece.text) == 1 else "\0" for piece in pieces)):
        field, first = found[0], pieces[found.start()]._replace(end=pieces[found.end() - 1].end)
        if field[0] not in doubled or field != field[0] * 2:
            is_movable = is_named(field)
            name = hole_name(field) if is_movable else hole_name(field, next(position))
            first = first._replace(text=name, is_movable=is_movable)
        result += [*pieces[at : found.start()], first]
        at = found.end()
    return result + pieces[at:]
