"""What a rule may ask about the function that it edits."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from functools import cached_property

from kernelmut.mutation.cuda.expressions import number
from kernelmut.mutation.cuda.functions import Function
from kernelmut.mutation.cuda.loops import LOOPS, in_header
from kernelmut.mutation.cuda.tree import Node, names_in
from kernelmut.mutation.cuda.value_types import CASTS, COMPARISONS, Definitions, Type, Types
from kernelmut.mutation.cuda.variables import Variable, Variables

WARP_SIZE = 32
_ARITHMETIC = ("binary_expression", "unary_expression", "parenthesized_expression", "cast_expression")


class Context:
    """One function, with the types and uses of its variables."""

    def __init__(
        self, function: Function, definitions: Definitions, device_code: Sequence["Context"]
    ) -> None:
        self.function = function
        self.definitions = definitions
        self.device_code = device_code
        """Every device function of the source."""
        self.nodes = list(function.node.walk())
        self.variables = Variables(self.nodes, definitions.variables)
        self.types = Types(definitions, self.variables)

    def type_of(self, node: Node) -> Type:
        return self.types.of(node)

    def is_float(self, node: Node) -> bool:
        return self.types.of(node).is_float

    def is_integer(self, node: Node) -> bool:
        return self.types.of(node).is_integer

    def variable(self, node: Node) -> Variable | None:
        """The variable that an expression is."""
        return self.variables.find(node.name, node) if node.name else None

    def uses(self, variable: Variable) -> list[Node]:
        """Each mention of a variable in this function, other than its declaration."""
        return self._uses[variable]

    def is_reassigned(self, variable: Variable) -> bool:
        return any(is_written(use) for use in self.uses(variable))

    def origin(self, node: Node) -> Node:
        """An expression, or for a variable that never changes, the expression that initialises it."""
        variable = self.variable(node)
        if (
            variable
            and variable.value
            and variable.value.end <= node.start
            and not self.is_reassigned(variable)
        ):
            return self.origin(variable.value)
        return node.bare

    def constant(self, node: Node) -> float | None:
        """The value of a literal, or of a name that stands for one."""
        node = self.origin(node)
        if node.name == "warpSize":
            return WARP_SIZE
        body = self.definitions.macros.get(node.name, "").strip(" ()")
        return int(body) if body.isdecimal() else number(node)

    def depends_on(self, node: Node, name: str) -> bool:
        """Whether an expression mentions a name, itself or through the initialisers of its variables."""
        seen, pending = set(), [node]
        while pending:
            for each in pending.pop().walk():
                if each.name == name:
                    return True
                if (variable := self.variable(each)) and variable not in seen:
                    seen.add(variable)
                    pending.append(variable.value)
        return False

    def buffer(self, access: Node) -> Variable | None:
        """The parameter or array that an element or a pointer lies in, followed through local pointers."""
        for node in access.walk():
            if (variable := self.variable(node)) and self.types.declared(variable).depth:
                is_alias = variable.value and variable.value.end <= node.start
                return (self.buffer(variable.value) if is_alias else None) or variable
        return None

    def is_shared(self, access: Node) -> bool:
        """Whether an expression is, or lies in, shared memory."""
        variable = self.variable(access) if not self.type_of(access).depth else None
        variable = variable or self.buffer(access)
        return variable is not None and variable.is_declared("__shared__")

    def is_global(self, access: Node) -> bool:
        """Whether an element lies in memory that the function was given."""
        buffer = self.buffer(access)
        return buffer is not None and buffer.is_parameter

    def is_offset(self, node: Node) -> bool:
        """Whether an expression is part of an address, and decides no loop's step."""
        own = self.type_of(node)
        if not (own.is_integer or own.depth) or in_header(node):
            return False
        place = self._whole(node)
        if self._takes_offsets(place.parent) or self.type_of(place).depth:
            return True
        return assigned_name(place) in self._offsets - self._steps

    def is_step(self, node: Node) -> bool:
        """Whether an expression decides how a loop advances. A careless edit there makes the loop endless."""
        in_update = node.enclosing("for_statement")["update"].holds(node)
        return in_update or assigned_name(self._whole(node)) in self._steps

    @cached_property
    def parameters(self) -> list[Variable]:
        return [each for each in self.variables.all if self.function.signature.holds(each.identifier)]

    @cached_property
    def names(self) -> set[str]:
        """Every name that the function mentions."""
        return names_in(self.function.node.text)

    def _takes_offsets(self, node: Node) -> bool:
        """Whether a node is a subscript, or passes values to or from one of the source's own functions."""
        is_own_call = node.type == "argument_list" and node.parent.callee in self.definitions.results
        return is_own_call or node.type in ("subscript_argument_list", "return_statement")

    def _whole(self, node: Node) -> Node:
        """The largest arithmetic expression that a node is part of."""
        while True:
            parent = node.parent
            is_arm = parent.type == "conditional_expression" and node.role != "condition"
            is_operand = parent.type in _ARITHMETIC and parent.op not in COMPARISONS
            if is_arm or (is_operand and not self.is_float(parent)):
                node = parent
            elif parent.parent.callee in ("min", "max", *CASTS):
                node = parent.parent
            else:
                return node

    @cached_property
    def _uses(self) -> dict[Variable, list[Node]]:
        uses = defaultdict(list)
        for node in self.nodes:
            # In template arguments, the grammar takes a variable for a type.
            if node.type in ("identifier", "type_identifier"):
                variable = self.variables.find(node.text, node)
                if variable and variable.identifier is not node:
                    uses[variable].append(node)
        return uses

    @cached_property
    def _offsets(self) -> set[str]:
        """The names that addresses are computed from."""
        return self._sources_of(
            node
            for node in self.nodes
            if self._takes_offsets(node) or (node.op in ("+", "+=") and self.type_of(node).depth)
        )

    @cached_property
    def _steps(self) -> set[str]:
        """The names that loops advance by, and the counters of loops that advance in their bodies."""
        loops = [node for node in self.nodes if node.type in LOOPS]
        steps = self._sources_of(loop["update"]["right"] for loop in loops)
        tested = {name for loop in loops if not loop["update"] for name in names_in(loop["condition"].text)}
        return steps | {node.name for node in self.nodes if node.name in tested and is_written(node)}

    def _sources_of(self, nodes: Iterator[Node]) -> set[str]:
        """The names in these nodes, and in the integer expressions that are assigned to those names."""
        found = set[str]().union(*(names_in(node.text) for node in nodes))
        pending = list(found)
        while pending:
            new = self._assigned_from[pending.pop()] - found
            found |= new
            pending += new
        return found

    @cached_property
    def _assigned_from(self) -> dict[str, set[str]]:
        sources: dict[str, set[str]] = defaultdict(set)
        for node in self.nodes:
            if (name := assigned_name(node)) and not self.is_float(node):
                sources[name] |= names_in(node.text)
        return sources


def assigned_name(value: Node) -> str:
    """The variable that an expression initialises, or is assigned or added to."""
    user, role = value.user, value.outer.role
    if user.type == "init_declarator" and role == "value":
        return user["declarator"].name
    return user["left"].name if user.type == "assignment_expression" and role == "right" else ""


def is_written(node: Node) -> bool:
    """Whether an expression or one of its members is assigned, incremented, or has its address taken."""
    while node.user.type == "field_expression":
        node = node.user
    user = node.user
    is_target = user.type == "assignment_expression" and node.outer.role == "left"
    return is_target or user.type == "update_expression" or user.op == "unary&"
