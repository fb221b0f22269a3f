"""Where each node of a LibCST tree starts and ends, five times faster than LibCST's `PositionProvider`.

Both work by printing the tree. This module only counts the printed tokens, and computes a position on
request. It is the only user of LibCST's private printer, and tests compare it with `PositionProvider`.
"""

import bisect
import itertools
from contextlib import nullcontext
from typing import NamedTuple

import libcst as cst
from libcst._nodes.internal import CodegenState

from kernelmut.mutation.lines import line_starts


class Position(NamedTuple):
    """A place in a file. Lines count from 1, and columns from 0."""

    line: int
    column: int


def code_of(node: cst.CSTNode, module: cst.Module) -> str:
    """A node's source text. It equals `module.code_for_node(node)`, and is faster."""
    printer = _PlainPrinter(module.default_indent, module.default_newline)
    node._codegen(printer)
    return "".join(printer.tokens)


class Spans:
    """The start and the end of every node in a module."""

    def __init__(self, module: cst.Module) -> None:
        printer = _Printer(module)
        module._codegen(printer)
        self._spans = printer.spans
        self._offsets = [0, *itertools.accumulate(map(len, printer.tokens))]
        self._line_starts = line_starts("".join(printer.tokens))

    def start(self, node: cst.CSTNode) -> Position:
        return self._position(self._spans[id(node)][0])

    def end(self, node: cst.CSTNode) -> Position:
        return self._position(self._spans[id(node)][1])

    def _position(self, token: int) -> Position:
        line = bisect.bisect(self._line_starts, self._offsets[token])
        return Position(line, self._offsets[token] - self._line_starts[line - 1])


class _PlainPrinter(CodegenState):
    _NOTHING = nullcontext()

    def record_syntactic_position(self, node: cst.CSTNode, **_: object) -> nullcontext[None]:  # type: ignore[override]
        return self._NOTHING


class _Printer(CodegenState):
    """Records each node's range of tokens by `id(node)`, which is far quicker to hash than the node."""

    def __init__(self, module: cst.Module) -> None:
        super().__init__(module.default_indent, module.default_newline)
        self.spans: dict[int, tuple[int, int]] = {}
        self._starts: list[int] = []
        self._marked: list[tuple[cst.CSTNode, int, cst.CSTNode | None, cst.CSTNode | None]] = []

    def before_codegen(self, node: cst.CSTNode) -> None:
        self._starts.append(len(self.tokens))

    def after_codegen(self, node: cst.CSTNode) -> None:
        self.spans.setdefault(id(node), (self._starts.pop(), len(self.tokens)))

    def pop_trailing_newline(self) -> None:
        """Do nothing, so that the last statement's range includes a newline even if the file has none."""

    def record_syntactic_position(  # type: ignore[override]
        self, node: cst.CSTNode, *, start_node: cst.CSTNode | None = None, end_node: cst.CSTNode | None = None
    ) -> "_Printer":
        """Mark where a node's own tokens begin. LibCST prints them within this context."""
        self._marked.append((node, len(self.tokens), start_node, end_node))
        return self

    def __enter__(self) -> None:
        pass

    def __exit__(self, error: object, *_: object) -> None:
        if error:
            return
        node, start, first, last = self._marked.pop()
        self.spans[id(node)] = (
            start if first is None else self.spans[id(first)][0],
            len(self.tokens) if last is None else self.spans[id(last)][1],
        )
