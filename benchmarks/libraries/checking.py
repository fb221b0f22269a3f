"""Check that a mutant parses and differs only at its site, with Python's own parser and none of the engine.

The site is cut out, and a name put in its place. That tree, with the old code or the new code for the name,
must be the tree of the original or of the mutant. So a replacement that regroups its neighbours fails.
"""

import ast
import bisect
import io
import itertools
import tokenize
from collections.abc import Iterator, Sequence
from functools import lru_cache

from kernelmut.mutation.edit import Edit
from kernelmut.support.syntax import first_line

Span = tuple[int, int]

_HOLE = "_kernelmut_site_"
_LAYOUT = (tokenize.COMMENT, tokenize.NL, tokenize.NEWLINE, tokenize.INDENT, tokenize.DEDENT)
# What makes a whole program of a statement, of each kind of header, and of a decorator.
_FRAMES = [
    *itertools.product(("", "if 0: pass\n", "try: pass\n", "match 0:\n "), ("", " pass")),
    ("", "\ndef f(): pass"),
    ("", "\n case _: pass"),
    ("", "\nfinally: pass"),
]


def logical_lines(source: str) -> list[Span]:
    """Python parses each on its own, given the indentation, which no edit within one can change."""
    starts = _line_starts(source)
    spans: list[Span] = []
    first = last = None
    for token in tokenize.generate_tokens(io.StringIO(source).readline):
        if token.type == tokenize.NEWLINE and first and last:
            spans.append((starts[first[0] - 1] + first[1], starts[last[0] - 1] + last[1]))
            first = None
        elif token.type not in _LAYOUT:
            first, last = first or token.start, token.end
    return spans


def top_level_statements(source: str) -> list[Span]:
    starts = _line_starts(source)
    return [
        (starts[first_line(node) - 1], starts[node.end_lineno or node.lineno])
        for node in ast.parse(source).body
    ]


def flaws(source: str, edits: Sequence[Edit], units: Sequence[Span]) -> Iterator[tuple[Edit, str]]:
    """The edits that fail, each checked within the unit of `source` that holds it."""
    for edit in edits:
        start, end = units[bisect.bisect(units, edit.start, key=lambda unit: unit[0]) - 1]
        head, old, tail = source[start : edit.start], source[edit.start : edit.end], source[edit.end : end]
        if not start <= edit.start < edit.end <= end:
            yield edit, "leaves its statement"
        elif flaw := _flaw(head, old, edit.replacement, tail):
            yield edit, flaw


def _flaw(head: str, old: str, new: str, tail: str) -> str | None:
    try:
        before, after = _frame(head + old + tail)
        head, tail = before + head, tail + after
        original, mutant = _tree(head + old + tail), _tree(head + new + tail)
        holed = _tree(f"{head}{' ' * head[-1:].isalpha()}{_HOLE} {tail}")
        if _filled(holed, old) != original or _filled(holed, new) != mutant:
            return "differs outside its site"
    except SyntaxError:
        return "does not parse"
    return "changes nothing" if mutant == original else None


def _filled(holed: str, code: str) -> str:
    try:
        return holed.replace(f"Name({_HOLE!r})", _text(ast.parse(f"({code})", mode="eval").body))
    except SyntaxError:
        return holed.replace(f"Expr(Name({_HOLE!r}))", ",".join(map(_text, ast.parse(code).body)))


@lru_cache(maxsize=64)
def _frame(unit: str) -> tuple[str, str]:
    for before, after in _FRAMES:
        try:
            _tree(before + unit + after)
        except SyntaxError:
            continue
        return before, after
    raise SyntaxError(unit)


@lru_cache(maxsize=64)
def _tree(code: str) -> str:
    return _text(ast.parse(code))


def _text(node: object) -> str:
    """A tree as text, in which `a and b and c` is `(a and b) and c`, and a name is read or written alike."""
    if type(node) is ast.Name:
        return f"Name({node.id!r})"
    if type(node) is list:
        return f"[{','.join(map(_text, node))}]"
    if type(node) is ast.BoolOp and len(node.values) > 2:
        return _text(ast.BoolOp(node.op, [ast.BoolOp(node.op, node.values[:-1]), node.values[-1]]))
    if isinstance(node, ast.AST):
        fields = ",".join([_text(getattr(node, name)) for name in node._fields if name != "ctx"])
        return f"{type(node).__name__}({fields})"
    return repr(node)


def _line_starts(source: str) -> list[int]:
    return [0, *itertools.accumulate(map(len, io.StringIO(source)))]
