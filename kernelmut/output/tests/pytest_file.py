"""Write `GeneratedTest` records as a test file that needs only torch, pytest and the code under test."""

import ast
import builtins
import functools
import os
import re
import textwrap
from collections.abc import Iterator, Mapping, Sequence
from importlib import resources
from pathlib import Path

from kernelmut.errors import InputError
from kernelmut.output.tests.generated_files import may_overwrite
from kernelmut.output.tests.pytest_cases import (
    Between,
    Drawn,
    Dtype,
    GeneratedTest,
    ImportedFunction,
    StoredOutput,
)
from kernelmut.spec.probes.recipe import NON_FINITE_DISTRIBUTIONS, REGIMES, WEIGHT_DISTRIBUTIONS, Values
from kernelmut.support.files import write_atomically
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
    plain,
    prefixed,
)

MARK = "# Written by kernelmut, which may overwrite it. Remove this line to keep your edits.\n"
_STEPS = ("positive", "upper", "lower", "symmetric", "softmax")
_DTYPE = re.compile(r"bool|u?int[0-9]+|b?float[0-9]+(_e[0-9]m[0-9][a-z]*)?|complex[0-9]+")
_REGRESSION = "Regression values: what this code gave once. Nothing shows them to be right."


def write_tests(path: Path, cases: Sequence[GeneratedTest], header: Sequence[str] = ()) -> None:
    """Write these tests to a file, unless that would overwrite a file of the user's."""
    require_writable(path)
    write_atomically(path, file_text(cases, path.parent, header).encode())


def require_writable(path: Path) -> None:
    """Raise if the path holds a file that kernelmut did not write.

    Call this before long work to fail early.
    """
    if not may_overwrite(path, MARK):
        raise InputError(f"{path} exists and kernelmut did not write it, so it is left as it is")


def file_text(cases: Sequence[GeneratedTest], folder: Path, header: Sequence[str] = ()) -> str:
    """The source of a test file to be saved in `folder`. `header` holds the paragraphs of its top comment."""
    names = _Names()
    tests = [_test(case, names) for case in cases]
    # Imports need the fake GPU too, since a module may choose its device when it is imported.
    guard = ["with as_if_on_gpu():"] * any(case.asks_for_cuda for case in cases)
    loads = guard + [
        line
        for function, name in names.functions.items()
        for line in lines_of(prefixed(f"{name} = ", _loaded(function, folder)), 4 * len(guard))
    ]
    draws = [
        line
        for name, kinds in REGIMES.items()
        if name in names.regimes
        for line in lines_of(prefixed(f"{_spelt(name)} = ", call("in_turn", *map(_regime, kinds))))
    ]
    body = "\n\n\n".join(["\n".join([*draws, *loads]), *tests])
    imports, helpers = _helpers_of(body)
    # Leave the second line's comment empty, since Python could read it as an encoding declaration.
    top = MARK + "".join(f"{line}\n" for paragraph in header for line in ["#", *_comment(paragraph)])
    return f"{top}\n{imports}\n\n" + "\n\n\n".join([*helpers, body]) + "\n"


class _Names:
    """The names in use at a file's top level."""

    def __init__(self) -> None:
        self.taken = {*vars(builtins), *_definitions(), *map(_spelt, REGIMES)}
        self.taken |= {alias.name for statement in _imports() for alias in statement.names}
        self.taken |= {"actual", "expected", "upstream"}
        self.functions: dict[ImportedFunction, str] = {}
        self.regimes: set[str] = set()

    def new(self, wanted: str) -> str:
        self.taken.add(name := fresh_name(wanted, self.taken))
        return name

    def of(self, function: ImportedFunction, role: str) -> str:
        if function not in self.functions:
            self.functions[function] = self.new(role)
        return self.functions[function]


class _Body:
    """One test's statements."""

    def __init__(self, names: _Names) -> None:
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
                    name = fresh_name(value.name, {*self._names.taken, *self._variables.values()})
                    self._variables[id(value)] = name
                    self.add(prefixed(f"{name} = ", self._tensor(value)))
                    if value.requires_grad:
                        self.add(f"{name}.requires_grad_()")
                return self._variables[id(value)]
            case Dtype(name):
                return _dtype(name)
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

    def _tensor(self, drawn: Drawn) -> Code:
        values, scale, offset = drawn.values, 1.0, 0.0
        if isinstance(values, Values):
            draw, scale, offset = _distribution(values), values.scale, values.offset
            self._names.regimes.add(values.distribution)
        elif isinstance(values, Between):
            bounds = [literal(int(each) if values.whole else each) for each in (values.low, values.high)]
            draw = one_line(call("integers" if values.whole else "between", *bounds))
        else:
            draw, offset = "zeros", float(values)
        if "sign" in drawn.then:
            draw, scale, offset = "integers(0, 2)", 2.0, -1.0
        if unknown := set(drawn.then) - {*_STEPS, "sign"}:
            raise InputError(f"a test cannot make a tensor {min(unknown)!r}")
        steps = [step for step in drawn.then if step in _STEPS]
        optional = {
            "scale": scale != 1 and literal(scale),
            "offset": offset != 0 and literal(offset),
            "then": bool(steps) and f"[{', '.join(steps)}]",
            "dtype": drawn.dtype != "float32" and _dtype(drawn.dtype),
            "strides": bool(drawn.strides) and _sizes(drawn.strides or ()),
        }
        keywords = [f"{name}={code}" for name, code in optional.items() if code]
        return call("tensor", draw, _sizes(drawn.shape), f"seed={literal(drawn.seed)}", *keywords)


def _test(case: GeneratedTest, names: _Names) -> str:
    title, body = names.new(f"test_{fresh_name(case.name, ())}"), _Body(names)
    kernel = names.of(case.function, "kernel")
    reference = names.of(case.expected, "reference") if isinstance(case.expected, ImportedFunction) else None
    body.lines += [line for note in case.notes for line in _comment(note, 4)]
    arguments = body.arguments(case.args, case.kwargs)
    upstream = list(map(body.value, case.upstream))

    def wrapped(function: Code) -> Code:
        if case.written:
            function = call("writing", function, *map(literal, case.written))
        if case.writes_to_a_leaf:
            function = call("on_copies", function)
        return call("gradients", function, *upstream) if upstream else function

    if any("dtype=torch.bfloat16" in line for line in body.lines):
        body.add("require_gpu()")
    contexts = ["as_if_on_gpu()"] * case.asks_for_cuda
    contexts += [] if case.config is None else [f"autotuned_to({literal(case.config)})"]
    if contexts:
        body.add(f"with {', '.join(contexts)}:")
    indent = 8 if contexts else 4
    # The reference goes first, since the kernel may write to its arguments.
    if reference:
        body.add(call("expected = in_fp64", wrapped(reference), *arguments), indent)
    body.add(call("actual = run", wrapped(kernel), *arguments), indent)
    if reference and case.reference_dtypes:
        body.add(call("assert_same_dtypes", "actual", call("run", wrapped(reference), *arguments)), indent)
    if case.dtypes:
        body.add(BracketGroup("assert [y.dtype for y in actual] == [", list(map(_dtype, case.dtypes)), "]"))
    if isinstance(case.expected, ImportedFunction):
        tolerances = f"rtol={literal(case.rtol)}", f"atol={literal(case.atol)}"
        body.add(call("assert_close", "actual", "expected", *tolerances))
    else:
        body.lines += _comment(_REGRESSION, 4)
        for statement in _regression(case.expected):
            body.add(statement)
    return "\n".join([f"def {title}() -> None:", *body.lines])


def _regression(outputs: Sequence[StoredOutput]) -> Iterator[Code]:
    yield f"assert len(actual) == {len(outputs)}"
    for position, stored in enumerate(outputs):
        samples = [BracketGroup("(", list(map(literal, sample)), ")") for sample in stored.samples]
        yield call("assert_unchanged", f"actual[{position}]", _sizes(stored.shape), *samples)


def _loaded(function: ImportedFunction, folder: Path) -> Code:
    arguments = [function.module, function.name]
    if function.root and not function.root.name.endswith("-packages"):
        arguments.append(Path(os.path.relpath(function.root.resolve(), folder.resolve())).as_posix())
    return call("load", *map(literal, arguments))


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


def _comment(text: str, indent: int = 0) -> list[str]:
    return [f"{' ' * indent}# {line}" for line in textwrap.wrap(plain(text), WIDTH - indent - 2)]


def _helpers_of(code: str) -> tuple[str, list[str]]:
    """The imports and the helper definitions that `code` needs, in their order in `worker/standalone.py`."""
    definitions, needed = _definitions(), _names_in(code)
    for name in reversed(definitions):
        if name in needed:
            needed |= _names_in(definitions[name])
    imports = []
    for statement in _imports():
        if aliases := ", ".join(alias.name for alias in statement.names if alias.name in needed):
            origin = f"from {statement.module} " if isinstance(statement, ast.ImportFrom) else ""
            imports.append("\n" * (aliases == "torch") + f"{origin}import {aliases}")
    return "\n".join(imports), [text for name, text in definitions.items() if name in needed]


def _names_in(code: str) -> set[str]:
    return {node.id for node in ast.walk(ast.parse(code)) if isinstance(node, ast.Name)}


@functools.cache
def _helpers() -> tuple[list[str], ast.Module]:
    source = resources.files("kernelmut.worker").joinpath("standalone.py").read_text(encoding="utf-8")
    return source.splitlines(), ast.parse(source)


@functools.cache
def _definitions() -> dict[str, str]:
    """The source of each helper in `worker/standalone.py`, by name. A helper may use only earlier ones."""
    lines, module = _helpers()
    found = {}
    for statement in module.body:
        if isinstance(statement, ast.FunctionDef | ast.ClassDef):
            name, first = statement.name, min(each.lineno for each in [statement, *statement.decorator_list])
        elif isinstance(statement, ast.Assign):
            name, first = ast.unparse(statement.targets[0]), statement.lineno
        else:
            continue
        found[name] = "\n".join(lines[first - 1 : statement.end_lineno])
    return found


def _imports() -> list[ast.Import | ast.ImportFrom]:
    return [each for each in _helpers()[1].body if isinstance(each, ast.Import | ast.ImportFrom)]
