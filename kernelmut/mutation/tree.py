"""Walk a LibCST tree without its layout. LibCST's visitors rebuild each node, and are far slower."""

import dataclasses
from collections.abc import Iterator

import libcst as cst

# The fields that hold code. Annotations, decorators, parameters and the names of attributes and keywords
# are left out, so that no walk meets them and no rule can edit them.
_CODE_FIELDS = frozenset(
    {
        *("args", "body", "cases", "comparator", "comparisons", "elements", "elt", "expression"),
        *("finalbody", "for_in", "func", "handlers", "ifs", "inner_for_in", "item", "items", "iter"),
        *("key", "left", "lower", "orelse", "right", "slice", "step", "subject", "target", "targets"),
        *("test", "upper", "value"),
    }
)


_fields_by_type: dict[type[cst.CSTNode], tuple[str, ...]] = {}


def code_fields(node: cst.CSTNode) -> tuple[str, ...]:
    if type(node) not in _fields_by_type:
        names = (field.name for field in dataclasses.fields(node))
        _fields_by_type[type(node)] = tuple(name for name in names if name in _CODE_FIELDS)
    return _fields_by_type[type(node)]


def children(node: cst.CSTNode) -> list[cst.CSTNode]:
    found: list[cst.CSTNode] = []
    for field in code_fields(node):
        value = getattr(node, field)
        if isinstance(value, tuple | list):
            found += value
        elif value is not None and not isinstance(value, str):
            found.append(value)
    return found


def walk(node: cst.CSTNode) -> Iterator[cst.CSTNode]:
    """A node and all the code under it, parents first."""
    pending = [node]
    while pending:
        current = pending.pop()
        yield current
        pending += reversed(children(current))


def names_in(node: cst.CSTNode) -> list[str]:
    return [inner.value for inner in walk(node) if isinstance(inner, cst.Name)]


def name_of(node: cst.CSTNode | None) -> str:
    """The identifier that a node is, or an empty string."""
    return node.value if isinstance(node, cst.Name) else ""


def elements(node: cst.CSTNode | None) -> list[cst.BaseExpression]:
    """The items of a tuple or list display; none for anything else."""
    return [element.value for element in node.elements] if isinstance(node, cst.Tuple | cst.List) else []


def bindings(node: cst.CSTNode) -> list[tuple[cst.BaseExpression, cst.BaseExpression]]:
    """The targets that an assignment binds, each with its value."""
    if isinstance(node, cst.Assign):
        return [(target.target, node.value) for target in node.targets]
    if isinstance(node, cst.AugAssign | cst.AnnAssign) and node.value is not None:
        return [(node.target, node.value)]
    return []


def parameters(function: cst.FunctionDef) -> list[cst.Param]:
    return [*function.params.posonly_params, *function.params.params, *function.params.kwonly_params]
