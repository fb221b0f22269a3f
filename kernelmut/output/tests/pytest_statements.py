"""The statements of one generated test: draw the arguments, make both calls, and compare."""

import base64
import builtins
import re
import textwrap
from collections.abc import Iterable, Iterator, Mapping, Sequence

from kernelmut.errors import InputError
from kernelmut.output.tests.helper_source import helpers
from kernelmut.output.tests.pytest_arguments import by_keyword
from kernelmut.output.tests.pytest_cases import (
    Between,
    Call,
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
    SeededModule,
    StoredOutput,
)
from kernelmut.output.tests.pytest_imports import definition_of, import_lines, sources_of
from kernelmut.spec.probes.recipe import NON_FINITE_DISTRIBUTIONS, REGIMES, WEIGHT_DISTRIBUTIONS, Values
from kernelmut.support.python_text import (
    WIDTH,
    BracketGroup,
    Code,
    call,
    fresh_name,
    is_name,
    lines_of,
    literal,
    one_line,
    packed,
    plain,
    prefixed,
)

_STEPS = {name: name for name in ("positive", "upper", "lower", "symmetric", "softmax")} | {
    "sorted": "ascending"
}
_DTYPE = re.compile(r"bool|u?int[0-9]+|b?float[0-9]+(_e[0-9]m[0-9][a-z]*)?|complex[0-9]+")
_REGRESSION = "Regression values: what this code gave once. Nothing shows them to be right."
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


class _Body:
    """One test's statements."""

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
            case ImportedFunction():
                return self._names.of(value, "constant")
            case Dtype(name):
                return _dtype(name)
            case Device():
                return "torch.device(DEVICE)"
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
            "dtype": drawn.dtype != "float32" and _dtype(drawn.dtype),
            "strides": bool(drawn.strides) and _sizes(drawn.strides or ()),
            "padding": bool(drawn.padding) and f"0x{drawn.padding:02X}",
        }
        keywords = [f"{name}={code}" for name, code in optional.items() if code]
        return call("tensor", draw, _sizes(drawn.shape), *keywords)

    def _draw(self, drawn: Drawn) -> tuple[Code, float, float]:
        """The code of a tensor's draw, with its scale and offset."""
        if "sign" in drawn.then:
            return "integers(0, 2)", 2.0, -1.0
        draw: Code
        match values := drawn.values:
            case Values():
                self._names.regimes.add(values.distribution)
                return _distribution(values), values.scale, values.offset
            case Between(low, high, whole):
                bounds = [literal(int(each) if whole else each) for each in (low, high)]
                draw = call("integers" if whole else "between", *bounds)
            case Given(numbers):
                draw = call("given", *packed(map(literal, numbers), indent=12))
            case Encoded(data):
                constant = self._names.new(f"{drawn.name}_data").upper()
                self._names.data[constant] = base64.b64encode(data).decode()
                draw = call("decoded", constant, _dtype(drawn.dtype))
            case Codes():
                draw = call("codes", _dtype(drawn.dtype))
            case _:
                draw = call("full", literal(float(values))) if values else "zeros"
        return draw, 1.0, 0.0


def tensor_statements(drawn: Drawn) -> str:
    """Statements that assign the tensor to `x`, using only the helpers."""
    names = FileNames((), helpers())
    code = one_line(_Body(names).tensor(drawn))
    return "\n".join([*names.draws(), f"x = {code}"])


def statements_of(case: GeneratedTest, names: FileNames, *, compares: bool = True) -> list[str]:
    """The indented lines of a test's body. Unless it `compares`, it only calls the code under test."""
    body = _Body(names)
    body.lines += [line for note in case.notes for line in comment(note, 4)]
    if case.needs_gpu:
        body.add("require_gpu()")
    if case.function in names.with_aliased_constexpr:
        body.add("spell_out_constexpr()")
    expected = case.expected if isinstance(case.expected, ImportedFunction) else None

    def built(variable: str, cls: ImportedFunction | None, module: SeededModule | None) -> list[str]:
        if not (cls and module):
            return []
        code = call(f"{variable} = seeded", names.of(cls, ""), *body.arguments(*module.construction[:2]))
        return lines_of(code, 4 + 4 * case.asks_for_cuda, "".join(f".{each}()" for each in module.settings))

    builds = built("reference_module", expected, case.reference_module)
    builds += built("module", case.function, case.module)
    body.lines += ["    with as_if_on_gpu():"] * bool(builds and case.asks_for_cuda) + builds

    def called(
        function: ImportedFunction, module: SeededModule | None, variable: str, given: Call
    ) -> list[Code]:
        """A function, wrapped as the test needs, and then its arguments."""
        instance = case.instance if variable == "module" else None
        given = given if instance or module else by_keyword(given, definition_of(function))
        code: Code = names.of(function, "")
        arguments = body.arguments(given.args, given.kwargs)
        if instance:
            code = call("method", code, literal(instance.method), *body.arguments((), instance.init))
            arguments.append(prefixed("state=", body.value(instance.state)))
        elif module and module.weights:
            code = call("with_weights", variable, *[literal(module.method)] * (module.method != "forward"))
            arguments.append(prefixed("weights=", body.value(module.weights)))
        elif module:
            code = variable + f".{module.method}" * (module.method != "forward")
        if given.written:
            code = call("writing", code, *map(literal, given.written))
        if case.writes_to_a_leaf:
            code = call("on_copies", code)
        return [
            call("gradients", code, *map(body.value, case.upstream)) if case.upstream else code,
            *arguments,
        ]

    own = Call(case.args, case.kwargs, case.written)
    kernel = called(case.function, case.module, "module", own)
    reference = []
    if expected and compares:
        reference = called(expected, case.reference_module, "reference_module", case.reference_call or own)
    contexts = ["as_if_on_gpu()"] * case.asks_for_cuda
    contexts += [] if case.config is None else [f"autotuned_to({literal(case.config)})"]
    if contexts:
        body.add(f"with {', '.join(contexts)}:")
    indent, tolerances = 8 if contexts else 4, [f"rtol={literal(case.rtol)}", f"atol={literal(case.atol)}"]
    # The reference goes first, since the kernel may write to its arguments.
    if reference:
        body.add(call("expected = in_fp64", *reference), indent)
    if reference and case.has_near_ties:
        body.add(call("ignored = near_ties", literal(case.rtol), *reference), indent)
        tolerances.append("ignored=ignored")
    body.add(call("actual = run" if compares else "run", *kernel), indent)
    if case.dtypes:
        body.add(BracketGroup("assert [y.dtype for y in actual] == [", list(map(_dtype, case.dtypes)), "]"))
    if reference:
        body.add(call("assert_close", "actual", "expected", *tolerances))
        # This comes last, since the reference may write to an argument that holds the kernel's result.
        if case.reference_dtypes:
            body.lines += ["    with as_if_on_gpu():"] * case.asks_for_cuda
            control = call("run", *reference)
            body.add(call("assert_same_dtypes", "actual", control), 4 + 4 * case.asks_for_cuda)
    elif not isinstance(case.expected, ImportedFunction):
        body.lines += comment(_REGRESSION, 4)
        for statement in _regression(case.expected):
            body.add(statement)
    return body.lines


def _regression(outputs: Sequence[StoredOutput]) -> Iterator[Code]:
    yield f"assert len(actual) == {len(outputs)}"
    for position, stored in enumerate(outputs):
        samples = [BracketGroup("(", list(map(literal, sample)), ")") for sample in stored.samples]
        yield call("assert_unchanged", f"actual[{position}]", _sizes(stored.shape), *samples)


def _distribution(values: Values) -> str:
    if values.distribution in (*WEIGHT_DISTRIBUTIONS, *NON_FINITE_DISTRIBUTIONS):
        raise InputError(f"a test cannot draw {values.distribution} values")
    return _spelt(values.distribution)


def _spelt(distribution: str) -> str:
    return distribution.replace("-", "_")


def _regime(values: Values) -> Code:
    return BracketGroup("(", [_distribution(values), literal(values.scale), literal(values.offset)], ")")


def _sizes(sizes: Sequence[int]) -> str:
    return one_line(BracketGroup("(", [literal(int(size)) for size in sizes], ")"))


def _dtype(name: str) -> str:
    if not _DTYPE.fullmatch(name):
        raise InputError(f"{name!r} is not a dtype")
    return f"torch.{name}"


def comment(text: str, indent: int = 0) -> list[str]:
    """Untrusted text as the lines of a comment."""
    return [
        f"{' ' * indent}# {line}"
        for line in textwrap.wrap(plain(text), WIDTH - indent - 2, break_on_hyphens=False)
    ]
