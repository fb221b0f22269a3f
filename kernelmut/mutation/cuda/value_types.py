"""Infer the types of expressions from declarations, so that an edit compiles and is in the right family."""

import re
from typing import NamedTuple

from kernelmut.mutation.cuda.functions import outside_functions
from kernelmut.mutation.cuda.tree import NOTHING, Node, parse
from kernelmut.mutation.cuda.variables import Variable, Variables

BUILT_INS = ("threadIdx", "blockIdx", "blockDim", "gridDim")
CASTS = ("static_cast", "reinterpret_cast", "const_cast")
COMPARISONS = ("<", "<=", ">", ">=", "==", "!=")

# Each is ordered so that an operation on two types has the later one.
# "integer" and "real" stand for a type of which only that much is known, such as `scalar_t`.
_INTEGERS = ("bool", "int", "unsigned", "long", "size_t", "integer")
_FLOATS = ("float", "double", "real")
_SPELLINGS = (
    (r"float|double|bool|dim3|(float|double|u?int)[234]", ""),
    (r"(signed )?int|int32_t", "int"),
    (r"unsigned( int)?|uint|uint32_t", "unsigned"),
    (r"(long )?long( int)?|int64_t|ptrdiff_t", "long"),
    (r"unsigned (long )?long( int)?|uint64_t|size_t|uintptr_t", "size_t"),
    (r"(unsigned )?(short|char)( int)?|u?int(8|16)_t|\w*(index|idx|offset)_?t?(ype)?|int_?t", "integer"),
    (r"\w*(scalar|acc|opmath)\w*_t", "real"),
)
_CONSTANTS = (
    (r"(FLT|CUDART)_\w+|INFINITY|NAN|HUGE_VALF", "float"),
    (r"(M|DBL)_\w+|HUGE_VAL", "double"),
    (r"warpSize|INT_M(AX|IN)", "int"),
)
_MATH = (
    "exp|exp2|exp10|expm1|log|log2|log10|log1p|sqrt|rsqrt|cbrt|pow|sin|cos|tan|sinh|cosh|tanh|atan|atan2|erf"
    "|erfc|normcdf|fabs|fmax|fmin|fma|fmod|floor|ceil|round|rint|trunc|nearbyint|copysign|hypot"
)
_RESULTS = (
    (rf"(__)?({_MATH}|fdivide|saturate)f|__f(add|sub|mul|div|maf|rcp|r?sqrt)_r[nzud]", "float"),
    (r"__(half|bfloat16|u?int)2float\w*|__u?int_as_float", "float"),
    (r"__(float_as_u?int|float2u?int\w*|ballot_sync|activemask|popc|ffs|clz)|\.size|\.numel", "integer"),
    (r"\.stride|\.dim|\.thread_rank", "integer"),
)
_LIKE_ARGUMENTS = re.compile(rf"{_MATH}|min|max|abs")
_LOADS = re.compile(r"__ld(g|c[agsv])|atomic[A-Z]\w+")


class Type(NamedTuple):
    """A type: the name of its elements, empty if unknown, and its number of `*` and `[]`."""

    base: str = ""
    depth: int = 0

    @property
    def is_float(self) -> bool:
        return not self.depth and self.base in _FLOATS

    @property
    def is_integer(self) -> bool:
        return not self.depth and self.base in _INTEGERS[1:]

    @property
    def is_vector(self) -> bool:
        return not self.depth and self.base[-1:] in ("2", "3", "4")


class Definitions:
    """What a source defines outside its functions' bodies."""

    def __init__(self, root: Node, macros: dict[str, str]) -> None:
        nodes = list(outside_functions(root))
        self.macros = macros
        self.variables = Variables(nodes)
        self.results = {
            node["declarator"]["declarator"].text: node["type"]
            for node in nodes
            if node.type == "function_definition"
        }
        # A type parameter has no one definition, and neither has a name that is defined twice.
        self.aliases: dict[str, Node] = {}
        for node in root.walk():
            if node.type in ("type_parameter_declaration", "optional_type_parameter_declaration"):
                self.aliases[node.first.text] = NOTHING
            elif node.type in ("alias_declaration", "type_definition"):
                name = (node["name"] or node["declarator"]).text
                self.aliases[name] = NOTHING if name in self.aliases else node["type"]


class Types:
    """The types of the expressions in one function."""

    def __init__(self, definitions: Definitions, variables: Variables) -> None:
        self._definitions = definitions
        self._variables = variables
        self._known: dict[object, Type] = {}

    def of(self, node: Node) -> Type:
        if node not in self._known:
            self._known[node] = Type()  # Ends a cycle, as in `auto a = a`.
            self._known[node] = self._infer(node.bare)
        return self._known[node]

    def declared(self, variable: Variable) -> Type:
        if variable.declaration["type"].type == "placeholder_type_specifier":
            return self.of(variable.value)
        base, depth = self.named(variable.declaration["type"])
        return Type(base, depth + variable.depth)

    def named(self, node: Node) -> Type:
        """The type that a node spells."""
        if node.type == "type_descriptor":
            base, depth = self.named(node["type"])
            return Type(base, depth + node["declarator"].text.count("*"))
        if node.type == "qualified_identifier":
            return self.named(node["name"])
        if "Accessor" in node["name"].text and len(node.arguments) > 1 and node.arguments[1].text.isdigit():
            return Type(self.named(node.arguments[0]).base, int(node.arguments[1].text))
        spelling = " ".join(node.text.split())
        if (alias := self._definitions.aliases.get(spelling)) and alias.end <= node.start:
            return self.named(alias)
        unknown = "real" if alias is not None else ""
        return Type(_look_up(spelling, _SPELLINGS) or unknown)

    def _infer(self, node: Node) -> Type:
        match node.type:
            case "number_literal":
                return Type(_literal_type(node.text.lower()))
            case "true" | "false":
                return Type("bool")
            case "sizeof_expression":
                return Type("size_t")
            case "identifier":
                return self._of_name(node)
            case "field_expression":
                return self._of_field(node)
            case "cast_expression":
                return self.named(node["type"])
            case "call_expression":
                return self._of_call(node)
            case "conditional_expression":
                return _common(self.of(node["consequence"]), self.of(node["alternative"]))
            case "assignment_expression":
                return self.of(node["left"])
        if node.op in (*COMPARISONS, "&&", "||", "unary!"):
            return Type("bool")
        if node.type == "binary_expression":
            return _common(self.of(node["left"]), self.of(node["right"]))
        base, depth = self.of(node["argument"]) if node["argument"] else Type()
        if node.type == "subscript_expression" or node.op == "unary*":
            return Type(base, depth - 1) if depth else Type()
        return Type(base, depth + (node.op == "unary&"))

    def _of_name(self, node: Node) -> Type:
        name = node.text
        if variable := self._variables.find(name, node):
            return self.declared(variable)
        if name not in self._definitions.macros:
            return Type("dim3" if name in BUILT_INS else _look_up(name, _CONSTANTS))
        if name not in self._known:
            self._known[name] = Type()
            # The padding puts the body after all that the source declares, so it sees no local variable.
            declaration = parse(
                f"{' ' * len(node.source)}int v = ({self._definitions.macros[name]}\n);"
            ).first
            self._known[name] = (
                Type() if declaration.is_broken else self.of(declaration["declarator"]["value"])
            )
        return self._known[name]

    def _of_field(self, node: Node) -> Type:
        owner = self.of(node["argument"])
        if owner.is_vector:
            return Type({"dim": "unsigned", "uint": "unsigned"}.get(owner.base[:-1], owner.base[:-1]))
        # Two classes may have members of one name, so only the kind of number is taken.
        member = self._definitions.variables.member(node["field"].text)
        return _inexact(self.declared(member)) if member else Type()

    def _of_call(self, node: Node) -> Type:
        name, function, arguments = node.callee, node["function"], [self.of(each) for each in node.arguments]
        if name in CASTS:
            return self.named(function["arguments"].first)
        if name in self._definitions.results:
            return _inexact(self.named(self._definitions.results[name]))
        if "numeric_limits" in function.text:
            return self.named(next(each for each in function.walk() if each.arguments).arguments[0])
        if result := _look_up(name, _RESULTS):
            return Type(result)
        if not arguments:
            return Type()
        if _LIKE_ARGUMENTS.fullmatch(name):
            common = _common(arguments[0], arguments[-1])
            return common if common.is_float or name in ("min", "max", "abs") else Type("real")
        if _LOADS.fullmatch(name):
            return Type(arguments[0].base)
        if name.startswith("__shfl"):
            return arguments[min(1, len(arguments) - 1)]
        return self.named(function.bare)


def _look_up(name: str, table: tuple[tuple[str, str], ...]) -> str:
    return next((base or name for pattern, base in table if re.fullmatch(pattern, name, re.I)), "")


def _literal_type(text: str) -> str:
    if "x" not in text and ("." in text or "e" in text):
        return "float" if text.endswith("f") else "double"
    is_unsigned = "u" in text or ("x" in text and len(text) > len("0xfffffff"))
    return ("size_t" if is_unsigned else "long") if "l" in text else "unsigned" if is_unsigned else "int"


def _inexact(known: Type) -> Type:
    base = "real" if known.base in _FLOATS else "integer" if known.base in _INTEGERS[1:] else known.base
    return Type(base, known.depth)


def _common(left: Type, right: Type) -> Type:
    """The type of an operation on two values. With one unknown, it is taken to be of the other's kind."""
    if left.depth or right.depth:
        return left if left.depth else right
    order = (*_INTEGERS, *_FLOATS)
    if left.base in order and right.base in order:
        return max(left, right, key=lambda each: order.index(each.base))
    return _inexact(left if left.base else right)
