"""Parse CUDA C++ with tree-sitter. Offsets in a tree count the bytes of the source in UTF-8."""

import functools
import re
from collections.abc import Iterator

import tree_sitter_cuda
from tree_sitter import Language, Node, Parser

MACROS = ("preproc_def", "preproc_function_def")
"""The types of the nodes of a `#define`."""
_ALLOCATOR = re.compile(r"\b(cudaMalloc(?!Host)\w*|cuMemAlloc\w*|raw_alloc\w*|device_vector)\s*[(<]")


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


def own_allocator(text: str) -> str | None:
    """The name of anything in a source that takes GPU memory without making a tensor, if there is one."""
    found = _ALLOCATOR.search(text)
    return found[1] if found else None


def unguarded_in_words(allocator: str) -> str:
    """What a result says of an extension that uses this allocator."""
    return f"what it allocates with {allocator} has no guards, and is not filled with hostile values"


def text_of(node: Node) -> str:
    return (node.text or b"").decode()
