"""Walk a LibCST tree, skipping whitespace and punctuation.

LibCST's own visitors rebuild each node, and are far slower. LibCST's nodes also have an abstract base class,
which makes a failing `isinstance` or `case` several times slower than usual. So code that runs on every node
tests `type(node) is ...` instead.
"""

import dataclasses
from collections.abc import Iterator
from functools import cache

import libcst as cst

# The fields that hold code. Annotations, decorators, parameters and the names of attributes and keywords
# are left out, so that no walk visits them and no rule can edit them.
_CODE_FIELDS = frozenset(
    {
        *("args", "body", "cases", "comparator", "comparisons", "elements", "elt", "expression"),
        *("finalbody", "for_in", "func", "handlers", "ifs", "inner_for_in", "item", "items", "iter"),
        *("key", "left", "lower", "orelse", "right", "slice", "step", "subject", "target", "targets"),
        *("test", "upper", "value"),
    }
)
_BLOCK_FIELDS = frozenset({"body", "cases", "finalbody", "handlers", "orelse"})


@cache
def fields_of(node_type: type[cst.CSTNode], among: frozenset[str] = _CODE_FIELDS) -> tuple[str, ...]:
    """The names of a node type's fields that are also in `among`."""
    return tuple(field.name for field in dataclasses.fields(node_type) if field.name in among)


def children(node: cst.CSTNode, among: frozenset[str] = _CODE_FIELDS) -> list[cst.CSTNode]:
    """A node's direct children, in the fields named by `among`."""
    found: list[cst.CSTNode] = []
    for field in fields_of(type(node), among):
        value = getattr(node, field)
        if type(value) is tuple or type(value) is list:
            found += value
        elif value is not None and type(value) is not str:
            found.append(value)
    return found


def walk(node: cst.CSTNode, among: frozenset[str] = _CODE_FIELDS) -> Iterator[cst.CSTNode]:
    """A node and all the code under it, parents first."""
    pending = [node]
    while pending:
        current = pending.pop()
        yield current
        pending += reversed(children(current, among))


def statements(block: cst.CSTNode) -> Iterator[cst.CSTNode]:
    """Walk a block or a statement as `walk` does, but without entering expressions."""
    return walk(block, _BLOCK_FIELDS)


def names_in(node: cst.CSTNode) -> list[str]:
    """Every identifier under a node, in order."""
    return [inner.value for inner in walk(node) if type(inner) is cst.Name]


def name_of(node: cst.CSTNode | None) -> str:
    """A node's identifier if it is a `Name`, and otherwise an empty string."""
    return node.value if type(node) is cst.Name else ""


def elements(node: cst.CSTNode | None) -> list[cst.BaseExpression]:
    """The items of a tuple or list literal. An empty list for any other node."""
    return [element.value for element in node.elements] if isinstance(node, cst.Tuple | cst.List) else []


def bindings(node: cst.CSTNode) -> list[tuple[cst.BaseExpression, cst.BaseExpression]]:
    """The targets that an assignment binds, each with its value."""
    if type(node) is cst.Assign:
        return [(target.target, node.value) for target in node.targets]
    if (type(node) is cst.AugAssign or type(node) is cst.AnnAssign) and node.value is not None:
        return [(node.target, node.value)]
    return []


def parameters(function: cst.FunctionDef) -> list[cst.Param]:
    """A function's named parameters, without `*args` and `**kwargs`."""
    return [*function.params.posonly_params, *function.params.params, *function.params.kwonly_params]
