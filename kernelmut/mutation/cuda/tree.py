"""A syntax tree of CUDA C++, with character offsets and links to parents."""

from __future__ import annotations

import re
from collections.abc import Iterator
from dataclasses import dataclass, field

from kernelmut.support import cuda_syntax

_STRING = r""""(?:\\.|[^"\\\n])*"|'(?:\\.|[^'\\\n])'"""
_COMMENT = r"//[^\r\n]*|/\*.*?\*/"
_TOKEN = re.compile(rf"({_COMMENT})|{_STRING}|\w+|\+\+|--|\S", re.DOTALL)
_TEXT = re.compile(rf"({_COMMENT})|{_STRING}", re.DOTALL)
_NAME = re.compile(r"\b[^\W\d]\w*")
# The grammar fails on these in some of the places where the compiler takes them.
_IGNORED = re.compile(
    r"^[ \t]*#[ \t]*pragma\b.*|\b(?:__align__|alignas|_Pragma)\s*\([^()]*(?:\([^()]*\))?\)"
    r"|\b(?:__grid_constant__|__inline__)\b",
    re.MULTILINE,
)
_DIM3 = re.compile(r"\bdim3\s+\w+\s*\([^;{}]*\)(?=\s*;)")
_WRAPPERS = ("parenthesized_expression", "condition_clause")
_UNARY = ("unary_expression", "pointer_expression")


@dataclass(eq=False, slots=True)
class Node:
    """One node. A missing child or parent is `NOTHING`, which is false and has no children itself."""

    type: str
    source: str = field(repr=False)
    start: int
    end: int
    role: str = ""  # The grammar's name for this node's place in its parent, such as "left".
    op: str = ""  # The operator. Prefix signs are spelt as in "unary-".
    keywords: tuple[str, ...] = ()  # The node's own keywords and punctuation.
    is_broken: bool = False  # Some of it did not parse.
    children: list[Node] = field(default_factory=list, repr=False)
    above: Node | None = field(default=None, repr=False)

    def __bool__(self) -> bool:
        return bool(self.type)

    def __getitem__(self, role: str) -> Node:
        return next((child for child in self.children if child.role == role), NOTHING)

    @property
    def parent(self) -> Node:
        return self.above or NOTHING

    @property
    def text(self) -> str:
        return self.source[self.start : self.end]

    @property
    def first(self) -> Node:
        return self.children[0] if self.children else NOTHING

    @property
    def bare(self) -> Node:
        """The expression without its parentheses."""
        node = self
        while node.type in _WRAPPERS and node.children:
            node = node.children[-1]
        return node

    @property
    def outer(self) -> Node:
        """The expression with all its parentheses."""
        node = self
        while node.parent.type in _WRAPPERS:
            node = node.parent
        return node

    @property
    def user(self) -> Node:
        """The expression or statement that uses this expression's value."""
        return self.outer.parent

    @property
    def name(self) -> str:
        """The identifier that this expression is, or an empty string."""
        return self.bare.text if self.bare.type == "identifier" else ""

    @property
    def callee(self) -> str:
        """The name that a call calls, without its namespace or template arguments. A method is `.name`."""
        if self.type != "call_expression":
            return ""
        function, dot = self["function"].bare, ""
        while inner := function["name"] or function["field"]:
            function, dot = inner, "." if function["field"] else dot
        return dot + function.text

    @property
    def arguments(self) -> list[Node]:
        return self["arguments"].children

    @property
    def index(self) -> Node:
        """What stands between a subscript's brackets."""
        return self["indices"].first

    def sibling(self, distance: int) -> Node:
        """The node that comes `distance` places later in the same parent."""
        siblings = self.parent.children
        at = siblings.index(self) + distance if self in siblings else -1
        return siblings[at] if 0 <= at < len(siblings) else NOTHING

    def walk(self) -> Iterator[Node]:
        """This node and all under it, in source order."""
        pending = [self]
        while pending:
            yield (node := pending.pop())
            pending += reversed(node.children)

    def ancestors(self) -> Iterator[Node]:
        node = self
        while node := node.parent:
            yield node

    def enclosing(self, *types: str) -> Node:
        """The nearest ancestor of one of these types."""
        return next((node for node in self.ancestors() if node.type in types), NOTHING)

    def holds(self, other: Node) -> bool:
        return bool(self) and self.start <= other.start and other.end <= self.end

    def part(self, start: int, end: int) -> Node:
        """A stretch of this node's text, for a change that replaces no whole node."""
        return Node("part", self.source, start, end, above=self)


NOTHING = Node("", "", 0, 0)


def parse(text: str) -> Node:
    """The root of a text's tree. It has no comments or pragmas."""
    cursor = cuda_syntax.parse(_for_parser(text)).walk()
    root = parent = Node("root", text, 0, len(text))
    while (raw := cursor.node) is not None:
        role = cursor.field_name or ""
        if (raw.is_named or raw.is_missing) and raw.type != "comment":
            kind = "ERROR" if raw.is_missing else raw.type
            node = Node(kind, text, raw.start_byte, raw.end_byte, role, is_broken=raw.has_error, above=parent)
            parent.children.append(node)
            if cursor.goto_first_child():
                parent = node
                continue
        elif role == "operator":
            parent.op = f"unary{raw.type}" if parent.type in _UNARY else raw.type
        elif not raw.is_named:
            parent.keywords += (raw.type,)
        while not cursor.goto_next_sibling():
            if not cursor.goto_parent():
                return root.first
            parent = parent.parent
    return root.first


def _for_parser(text: str) -> bytes:
    """A copy of the text with one byte for each character, adjusted where the grammar would misread it."""
    plain = _IGNORED.sub(lambda found: blank(found[0]), without_comments(text))
    # `dim3 grid(a, b);` would be read as the declaration of a function.
    plain = _DIM3.sub(lambda found: found[0][:-1].replace("(", "{", 1) + "}", plain)
    return re.sub(r"[^\x01-\x7f]", "_", plain).encode()


def blank(text: str) -> str:
    """Spaces in place of all but the line breaks."""
    return re.sub(r"[^\r\n]", " ", text)


def without_comments(text: str) -> str:
    """The text with spaces in place of its comments."""
    return _TEXT.sub(lambda found: blank(found[0]) if found[1] else found[0], text)


def comments_in(text: str) -> Iterator[re.Match[str]]:
    return (found for found in _TEXT.finditer(text) if found[1])


def tokens_of(text: str) -> list[str]:
    """A text's tokens, which depend on neither its layout nor its comments."""
    return [found[0] for found in _TOKEN.finditer(text) if not found[1]]


def names_in(text: str) -> set[str]:
    """The identifiers and keywords of a text, outside its comments and strings."""
    return set(_NAME.findall(_TEXT.sub(" ", text)))
