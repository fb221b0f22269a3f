"""The variables that CUDA code declares, and which of them a name refers to."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from kernelmut.mutation.cuda.tree import NOTHING, Node

_PARAMETERS = ("parameter_declaration", "optional_parameter_declaration")
_DECLARATIONS = ("declaration", "field_declaration", *_PARAMETERS)
_SCOPES = (
    "compound_statement",
    "for_statement",
    "function_definition",
    "lambda_expression",
    "template_declaration",
    "field_declaration_list",
    "translation_unit",
)


@dataclass(frozen=True, eq=False)
class Variable:
    """One declared name."""

    identifier: Node
    declaration: Node
    depth: int  # The number of its `*` and `[]`.
    value: Node  # Its initialiser.
    scope: Node

    @property
    def name(self) -> str:
        return self.identifier.text

    @property
    def is_parameter(self) -> bool:
        return self.declaration.parent.type == "parameter_list"

    @property
    def is_alone(self) -> bool:
        """Whether its declaration declares nothing else, so that its type can change on its own."""
        return sum(child.role == "declarator" for child in self.declaration.children) == 1

    def is_declared(self, word: str) -> bool:
        """Whether a qualifier such as `const` or `__shared__` comes with its type."""
        return word in self.declaration.keywords or any(
            child.text == word for child in self.declaration.children
        )


class Variables:
    """The variables that some nodes declare. Other names are looked up in `outer`."""

    def __init__(self, nodes: Iterable[Node], outer: Variables | None = None) -> None:
        self.all = [each for node in nodes if node.type in _DECLARATIONS for each in declared_by(node)]
        self._outer = outer
        self._by_name: dict[str, list[Variable]] = defaultdict(list)
        for variable in self.all:
            self._by_name[variable.name].append(variable)

    def find(self, name: str, place: Node) -> Variable | None:
        """The variable that a name means at some place."""
        for variable in reversed(self._by_name.get(name, ())):
            is_member = variable.declaration.type == "field_declaration"
            if variable.scope.holds(place) and (is_member or variable.identifier.start <= place.start):
                return variable
        return self._outer.find(name, place) if self._outer else None

    def member(self, name: str) -> Variable | None:
        """A data member of this name, in any class."""
        members = (each for each in self._by_name.get(name, ()) if each.identifier.type == "field_identifier")
        return next(members, None)


def declared_by(declaration: Node) -> Iterator[Variable]:
    # The parameters of a prototype end with it.
    limit = ("declaration", "field_declaration") if declaration.type in _PARAMETERS else ()
    scope = declaration.enclosing(*_SCOPES, *limit)
    for node in declaration.children:
        if node.role != "declarator":
            continue
        depth, value = 0, NOTHING
        while node.type.endswith("_declarator") and node.type != "function_declarator":
            depth += node.type in ("pointer_declarator", "array_declarator")
            value = value or node["value"]
            node = node["declarator"] or node.first
        if node.type in ("identifier", "field_identifier"):
            yield Variable(node, declaration, depth, value, scope)
