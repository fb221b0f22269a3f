"""The code for a generated test's values: its tensors, its other arguments, and the names that it imports."""

import base64
import builtins
import re
from collections.abc import Iterable, Mapping, Sequence

from kernelmut.errors import InputError
from kernelmut.output.tests.helper_source import helpers
from kernelmut.output.tests.pytest_cases import (
    Between,
    Built,
    Codes,
    Described,
    Device,
    Drawn,
    Dtype,
    Encoded,
    GeneratedTest,
    Given,
    ImportedFunction,
    Named,
    OwnWeight,
)
from kernelmut.output.tests.pytest_imports import import_lines, sources_of
from kernelmut.spec.probes.recipe import NON_FINITE_DISTRIBUTIONS, REGIMES, WEIGHT_DISTRIBUTIONS, Values
from kernelmut.support.python_text import (
    BracketGroup,
    Code,
    call,
    fresh_name,
    is_name,
    lines_of,
    literal,
    one_line,
    packed,
    prefixed,
)

_STEPS = {name: name for name in ("positive", "upper", "lower", "symmetric", "softmax")} | {
    "sorted": "ascending"
}
_DTYPE = re.compile(r"bool|u?int[0-9]+|b?float[0-9]+(_e[0-9]m[0-9][a-z]*)?|complex[0-9]+")
_ALIASED_CONSTEXPR = re.compile(r"(?<!\btl)\.constexpr\b")
_DESCRIPTOR = ImportedFunction("triton.tools.tensor_descriptor", "TensorDescriptor.from_tensor")


class FileNames:
    """The names at the top level of a file with these tests, and the statements that bind them."""

    def __init__(self, cases: Sequence[GeneratedTest], taken: Iterable[str]) -> None:
        self.taken = {*vars(builtins), *map(_spelt, REGIMES), *taken}
        self.taken |= {"actual", "expected", "ignored", "module", "reference_module", "sys", "torch", "Path"}
        self.functions: list[ImportedFunction] = []
        self.regimes: set[str] = set()
        self.data: dict[str, str] = {}
        """The Base64 text of each constant that holds a tensor's elements."""
        self._members: dict[tuple[str, str], str] = {}
        # Imports may need the fake GPU too, since a module may choose its device when it is imported.
        self._guard = ["with as_if_on_gpu():"] * any(case.imports_ask_for_cuda for case in cases)
        self.with_aliased_constexpr = {
            function
            for function in {case.function for case in cases}
            if any(map(_ALIASED_CONSTEXPR.search, sources_of(function)))
        }
        # Every import gets its name first, so that no test's variable hides one.
        for case in cases:
            self.of(case.function, "kernel")
            if isinstance(case.expected, ImportedFunction):
                self.of(case.expected, "reference")

    def imports(self, indent: int = 0) -> list[str]:
        """The lines that import the code under test and its references."""
        guard = [" " * indent + line for line in self._guard if self._members]
        return [*guard, *import_lines(self._members, indent + 4 * len(guard))]

    def draws(self, indent: int = 0) -> list[str]:
        """The lines that define the mixed distributions in use."""
        return [
            line
            for name, kinds in REGIMES.items()
            if name in self.regimes
            for line in lines_of(
                prefixed(f"{_spelt(name)} = ", call("in_turn", *map(_regime, kinds))), indent
            )
        ]

    def new(self, wanted: str) -> str:
        self.taken.add(name := fresh_name(wanted, self.taken))
        return name

    def of(self, function: ImportedFunction, role: str) -> str:
        """The expression for a function. It keeps its own name, unless that is taken."""
        if function.is_inlined:
            return function.name
        member, *attributes = function.name.split(".")
        if not all(map(is_name, attributes)):
            member, attributes = function.name, []
        if (key := (function.module, member)) not in self._members:
            # Pytest would collect an imported function whose name starts with `test`.
            is_free = is_name(member) and member not in self.taken and not member.lower().startswith("test")
            other = f"{role.title()}{member}"
            is_class = member[:1].isupper() and is_name(other) and other not in self.taken
            self._members[key] = member if is_free else other if is_class else self.new(f"{role}_{member}")
            self.taken.add(self._members[key])
            self.functions.append(function)
        return ".".join([self._members[key], *attributes])


class Body:
    """The lines of one test so far, and the variable that holds each of its values."""

    def __init__(self, names: FileNames) -> None:
        self.lines: list[str] = []
        self._names = names
        self._variables: dict[int, str] = {}

    def add(self, code: Code, indent: int = 4) -> None:
        self.lines += lines_of(code, indent)

    def value(self, value: object) -> Code:
        """The code for an argument. A tensor is assigned to a variable once, and then referred to by name."""
        match value:
            case Drawn():
                if id(value) not in self._variables:
                    name = self._variable(value, value.name)
                    self.add(prefixed(f"{name} = ", self.tensor(value)))
                    if isinstance(value.values, Given) and self.lines[-1].strip() == ")":
                        # A formatter would give each number a line of its own.
                        self.lines[-1] += "  # fmt: skip"
                    if value.requires_grad:
                        self.add(f"{name}.requires_grad_()")
                return self._variables[id(value)]
            case Named(wanted, inner):
                if id(value) not in self._variables:
                    self.add(prefixed(f"{self._variable(value, wanted)} = ", self.value(inner)))
                return self._variables[id(value)]
            case OwnWeight(weight, requires_grad):
                if id(value) not in self._variables:
                    own = f"reference_module.state_dict()[{literal(weight)}].clone()"
                    self.add(f"{self._variable(value, weight)} = {own}" + ".requires_grad_()" * requires_grad)
                return self._variables[id(value)]
            case Described(inner, block_shape):
                return call(
                    self._names.of(_DESCRIPTOR, "triton"), *self.arguments([inner, [*block_shape]], {})
                )
            case Built(cls, fields):
                return call(self._names.of(cls, "argument"), *self.arguments((), fields))
            case ImportedFunction():
                return self._names.of(value, "constant")
            case Dtype(name):
                return dtype_code(name)
            case Device():
                # Code may compare it with a tensor's device, which has an index.
                return "torch.empty(0, device=DEVICE).device"
            case list():
                return BracketGroup("[", list(map(self.value, value)), "]")
            case tuple():
                return BracketGroup("(", list(map(self.value, value)), ")")
            case Mapping():
                entries = [prefixed(f"{literal(key)}: ", self.value(each)) for key, each in value.items()]
                return BracketGroup("{", entries, "}")
        return literal(value)

    def arguments(self, args: Sequence[object], kwargs: Mapping[str, object]) -> list[Code]:
        found = list(map(self.value, args))
        if all(map(is_name, kwargs)):
            return found + [prefixed(f"{name}=", self.value(value)) for name, value in kwargs.items()]
        return [*found, prefixed("**", self.value(kwargs))]

    def _variable(self, value: object, wanted: str) -> str:
        name = fresh_name(wanted, {*self._names.taken, *self._variables.values()})
        self._variables[id(value)] = name
        return name

    def tensor(self, drawn: Drawn) -> Code:
        draw, scale, offset = self._draw(drawn)
        if unknown := set(drawn.then) - {*_STEPS, "sign"}:
            raise InputError(f"a test cannot make a tensor {min(unknown)!r}")
        steps = [_STEPS[step] for step in drawn.then if step in _STEPS]
        is_random = "sign" in drawn.then or not isinstance(drawn.values, Given | Encoded | float | int)
        optional = {
            "seed": is_random and literal(drawn.seed),
            "scale": scale != 1 and literal(scale),
            "offset": offset != 0 and literal(offset),
            "then": bool(steps) and f"[{', '.join(steps)}]",
            "dtype": drawn.dtype != "float32" and dtype_code(drawn.dtype),
            "strides": bool(drawn.strides) and sizes_code(drawn.strides or ()),
            "padding": bool(drawn.padding) and f"0x{drawn.padding:02X}",
        }
        keywords = [f"{name}={code}" for name, code in optional.items() if code]
        return call("tensor", draw, sizes_code(drawn.shape), *keywords)

    def _draw(self, drawn: Drawn) -> tuple[Code, float, float]:
        """The code of a tensor's draw, with its scale and offset."""
        if "sign" in drawn.then:
            return "integers(0, 2)", 2.0, -1.0
        draw: Code
        match values := drawn.values:
            case Values():
                self._names.regimes.add(values.distribution)
                return _distribution(values), values.scale, values.offset
            case Between(high=high, sentinel=int(sentinel)):
                draw = call("indices", literal(int(high)), f"sentinel={literal(sentinel)}")
            case Between(low, high, whole):
                bounds = [literal(int(each) if whole else each) for each in (low, high)]
                draw = call("integers" if whole else "between", *bounds)
            case Given(numbers):
                draw = call("given", *packed(map(literal, numbers), indent=12))
            case Encoded(data):
                constant = self._names.new(f"{drawn.name}_data").upper()
                self._names.data[constant] = base64.b64encode(data).decode()
                draw = call("decoded", constant, dtype_code(drawn.dtype))
            case Codes():
                draw = call("codes", dtype_code(drawn.dtype))
            case _:
                draw = call("full", literal(float(values))) if values else "zeros"
        is_wide = isinstance(values, Between) and values.in_int64
        return call("in_int64", draw) if is_wide else draw, 1.0, 0.0


def tensor_statements(drawn: Drawn) -> str:
    """Statements that assign the tensor to `x`, using only the helpers."""
    names = FileNames((), helpers())
    code = one_line(Body(names).tensor(drawn))
    return "\n".join([*names.draws(), f"x = {code}"])


def _distribution(values: Values) -> str:
    if values.distribution in (*WEIGHT_DISTRIBUTIONS, *NON_FINITE_DISTRIBUTIONS):
        raise InputError(f"a test cannot draw {values.distribution} values")
    return _spelt(values.distribution)


def _spelt(distribution: str) -> str:
    return distribution.replace("-", "_")


def _regime(values: Values) -> Code:
    return BracketGroup("(", [_distribution(values), literal(values.scale), literal(values.offset)], ")")


def sizes_code(sizes: Sequence[int]) -> str:
    return one_line(BracketGroup("(", [literal(int(size)) for size in sizes], ")"))


def dtype_code(name: str) -> str:
    if not _DTYPE.fullmatch(name):
        raise InputError(f"{name!r} is not a dtype")
    return f"torch.{name}"
