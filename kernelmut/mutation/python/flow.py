"""Which variables a stretch of code reads and assigns. Each `nodes` argument comes from `tree.statements`."""

import bisect
import math
from collections import defaultdict
from collections.abc import Iterable

import libcst as cst

from kernelmut.mutation.python.tree import bindings, names_in


def assigned(nodes: Iterable[cst.CSTNode]) -> frozenset[str]:
    """The variables that these statements assign."""
    return frozenset(name for node in nodes for name in _targets(node))


def read_first(nodes: Iterable[cst.CSTNode]) -> frozenset[str]:
    """The variables that these statements read before they assign them, assuming that every branch runs."""
    read: set[str] = set()
    written: set[str] = set()
    for node in nodes:
        read.update(name for name in _sources(node) if name not in written)
        written.update(_targets(node))
    return frozenset(read)


class Flow:
    """An index of where one function assigns and reads each variable."""

    def __init__(self, nodes: Iterable[cst.CSTNode]) -> None:
        self._positions: dict[cst.CSTNode, int] = {}
        self._reads: dict[str, list[int]] = defaultdict(list)
        self._writes: dict[str, list[int]] = defaultdict(list)
        for position, node in enumerate(nodes):
            self._positions[node] = position
            for name in _sources(node):
                self._reads[name].append(position)
            for name in _targets(node):
                self._writes[name].append(position)

    def is_assigned_before(self, name: str, node: cst.CSTNode) -> bool:
        return _first_after(self._writes[name], -1) < self._positions[node]

    def is_read_after(self, name: str, node: cst.CSTNode) -> bool:
        """Whether a variable is read after this node, before it is next assigned."""
        read, written = (_first_after(at[name], self._positions[node]) for at in (self._reads, self._writes))
        return read <= written and read < math.inf


def _first_after(positions: list[int], position: int) -> float:
    at = bisect.bisect(positions, position)
    return positions[at] if at < len(positions) else math.inf


def _targets(node: cst.CSTNode) -> list[str]:
    if isinstance(node, cst.For):
        return names_in(node.target)
    return [name for target, _ in bindings(node) for name in names_in(target)]


def _sources(node: cst.CSTNode) -> list[str]:
    match node:
        case cst.For(iter=source) | cst.If(test=source) | cst.While(test=source) | cst.Assign(value=source):
            return names_in(source)
        case cst.AnnAssign(value=value):
            return names_in(value) if value else []
    return names_in(node) if isinstance(node, cst.BaseSmallStatement) else []
