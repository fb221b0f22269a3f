"""The functions and macros of a CUDA source, and which of them the host reaches."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

from kernelmut.mutation.cuda.tree import NOTHING, Node, names_in
from kernelmut.support.cuda_syntax import MACROS

_CLASSES = ("struct_specifier", "class_specifier")


@dataclass(frozen=True)
class Function:
    """The definition of a C++ function."""

    node: Node
    qualifiers: frozenset[str]
    """The words before its body, with the macros among them expanded."""

    @cached_property
    def signature(self) -> Node:
        inside = self.node["declarator"].walk()
        return next((node for node in inside if node.type == "function_declarator"), NOTHING)

    @cached_property
    def name(self) -> str:
        """Its name, which for a member is `Class::name`."""
        own = self.signature["declarator"]
        name = "".join((own["name"] if own.type == "template_function" else own).text.split())
        return f"{self.owner}::{name}" if self.owner else name

    @property
    def owner(self) -> str:
        return self.node.enclosing(*_CLASSES)["name"].text

    @property
    def body(self) -> Node:
        return self.node["body"]

    @property
    def is_kernel(self) -> bool:
        return "__global__" in self.qualifiers

    @property
    def on_device(self) -> bool:
        return self.is_kernel or "__device__" in self.qualifiers

    @property
    def on_host(self) -> bool:
        return not self.on_device or "__host__" in self.qualifiers


def outside_functions(root: Node) -> Iterator[Node]:
    """The nodes that lie in no function, which include the functions' own definitions."""
    pending = [root]
    while pending:
        yield (node := pending.pop())
        if node.type != "function_definition":
            pending += reversed(node.children)


def macros_of(root: Node) -> dict[str, str]:
    """The body of each macro. The bodies of a macro with several definitions are joined."""
    bodies: dict[str, str] = defaultdict(str)
    for node in root.walk():
        if node.type in MACROS:
            bodies[node["name"].text] += f" {node['value'].text}"
    return dict(bodies)


def functions_of(root: Node, macros: dict[str, str]) -> list[Function]:
    found = []
    for node in outside_functions(root):
        if node.type == "function_definition" and node["body"]:
            words = names_in(node.source[node.start : node["body"].start])
            words = words.union(*(names_in(macros[word]) for word in words & macros.keys()))
            found.append(Function(node, frozenset(words)))
    return found


def reached_from_host(
    root: Node, functions: Sequence[Function], macros: dict[str, str], exported: Mapping[str, bool]
) -> set[Function]:
    """The host's entry points, and all that they name, directly or through other functions and macros.

    `exported` says of each function that Python can call whether it does. Any other host function is an entry
    point unless only functions that Python never calls lead to it, since C++ in another file may call it.
    """
    mentions = defaultdict(set, {name: names_in(body) for name, body in macros.items()})
    for function in functions:
        mentions[_known_as(function)] |= names_in(function.node.text)

    def reached_from(names: Iterable[str]) -> set[str]:
        reached = set(names)
        pending = list(reached)
        while pending:
            new = mentions[pending.pop()] - reached
            reached |= new
            pending += new
        return reached

    idle = reached_from(name for name, is_called in exported.items() if not is_called)
    hosts = (_known_as(function) for function in functions if not function.on_device)
    starts = {name for name in hosts if exported.get(name, name not in idle)}
    # Code outside any function can name a kernel too, as a table of kernels or a macro's call does.
    kinds = ("init_declarator", "expression_statement", "alias_declaration", "type_definition", "ERROR")
    starts = starts.union(*(names_in(node.text) for node in outside_functions(root) if node.type in kinds))
    reached = reached_from(starts)
    return {each for each in functions if _known_as(each) in reached or each.name.startswith("operator")}


def _known_as(function: Function) -> str:
    """The name by which other code reaches a function. A member is reached with its class."""
    return function.name.partition("::")[0].partition("<")[0]
