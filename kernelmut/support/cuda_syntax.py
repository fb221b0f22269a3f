"""Parse CUDA C++ with tree-sitter. Offsets in a tree count the bytes of the source in UTF-8."""

import functools
from collections.abc import Iterator

import tree_sitter_cuda
from tree_sitter import Language, Node, Parser


@functools.cache
def _grammar() -> Language:
    return Language(tree_sitter_cuda.language())


def parse(source: bytes) -> Node:
    """The root of the source's syntax tree. What cannot be parsed becomes `ERROR` nodes."""
    return Parser(_grammar()).parse(source).root_node


def walk(root: Node) -> Iterator[Node]:
    """A node and all that lies under it, in source order."""
    pending = [root]
    while pending:
        yield (node := pending.pop())
        pending += reversed(node.children)


def text_of(node: Node) -> str:
    return (node.text or b"").decode()
