"""Map LibCST nodes to spans of the source text, and replacement nodes back to text."""

import ast
import re
from typing import cast

import libcst as cst

from kernelmut.mutation.lines import line_starts
from kernelmut.mutation.python.expressions import fit, parenthesise
from kernelmut.mutation.python.spans import Position, Spans, code_of

_INDENT = re.compile(r"[ \t]*")


class SourceMap:
    """Converts between one file's LibCST nodes and its text."""

    def __init__(self, source: str, module: cst.Module) -> None:
        self._source = source
        self._module = module
        self._spans = Spans(module)
        self._line_starts = line_starts(source)
        self._offsets: dict[cst.CSTNode, tuple[int, int]] = {}

    def start(self, node: cst.CSTNode) -> Position:
        """Where a node starts, with its own parentheses. A function starts at its `def`."""
        if isinstance(node, cst.BaseExpression) and node.lpar:
            node = node.lpar[0]
        return self._spans.start(node)

    def span(self, node: cst.CSTNode) -> tuple[int, int]:
        """A node's character offsets, with its own parentheses."""
        if node not in self._offsets:
            last = node.rpar[-1] if isinstance(node, cst.BaseExpression) and node.rpar else node
            self._offsets[node] = self._offset(self.start(node)), self._offset(self._spans.end(last))
        return self._offsets[node]

    def render(self, new: cst.CSTNode, old: cst.CSTNode, parent: cst.CSTNode, statement: cst.CSTNode) -> str:
        """The text that puts `new` in the place of `old`, which is part of `statement`."""
        if not isinstance(new, cst.BaseExpression):
            return self._code(new.with_changes(semicolon=cst.MaybeSentinel.DEFAULT), statement)
        text = self._code(fit(new, parent, old), statement)
        start, end = self.span(old)
        neighbours = self._source[start - 1 : start] + self._source[end : end + 1]
        # Parentheses are also needed next to a keyword, as in `if(x)`, and to join the lines of an
        # expression.
        if any(map(str.isalpha, neighbours)) or not _stands_alone(text):
            return self._code(parenthesise(new), statement)
        return text

    def _offset(self, position: Position) -> int:
        return self._line_starts[position.line - 1] + position.column

    def _code(self, node: cst.CSTNode, statement: cst.CSTNode) -> str:
        code = code_of(node, self._module)
        if "\n" not in code:
            return code
        # LibCST stores continuation lines relative to their block, so they must be printed inside one.
        margin = _INDENT.match(self._source, self._line_starts[self.start(statement).line - 1])
        if not margin or not margin[0]:
            return code
        small = cst.Expr(node) if isinstance(node, cst.BaseExpression) else node
        line = cst.SimpleStatementLine([cast(cst.BaseSmallStatement, small)])
        return code_of(cst.IndentedBlock([line], indent=margin[0]), self._module).strip()


def _stands_alone(expression: str) -> bool:
    if "\n" in expression:
        try:
            ast.parse(expression, mode="eval")
        except SyntaxError:
            return False
    return True
