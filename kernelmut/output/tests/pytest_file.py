"""Write `GeneratedTest` records as a test file that needs only torch, pytest and the code under test."""

import builtins
import re
import textwrap
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

from kernelmut.errors import InputError
from kernelmut.output.tests.generated_files import may_overwrite
from kernelmut.output.tests.helper_file import helper_path, helper_text
from kernelmut.output.tests.helper_source import helpers, names_in
from kernelmut.output.tests.pytest_arguments import Call, by_keyword
from kernelmut.output.tests.pytest_cases import (
    Between,
    Codes,
    Device,
    Drawn,
    Dtype,
    GeneratedTest,
    Given,
    ImportedFunction,
    Named,
    Related,
    StoredOutput,
)
from kernelmut.output.tests.pytest_imports import (
    from_import,
    import_lines,
    path_lines,
    roots_to_add,
    searched_by_pytest,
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
    packed,
    plain,
    prefixed,
)

MARK = "# Written by kernelmut, which may overwrite it. Remove this line to keep your edits.\n"
_STEPS = {name: name for name in ("positive", "upper", "lower", "symmetric", "softmax")} | {
    "sorted": "ascending"
}
_DTYPE = re.compile(r"bool|u?int[0-9]+|b?float[0-9]+(_e[0-9]m[0-9][a-z]*)?|complex[0-9]+")
_REGRESSION = "Regression values: what this code gave once. Nothing shows them to be right."


def write_tests(path: Path, cases: Sequence[GeneratedTest], header: Sequence[str] = ()) -> Path:
    """Write these tests to a file, and return the path of the helper file beside it.

    Nothing is written if either would overwrite the user's work.
    """
    require_writable(path)
    text = file_text(cases, path.parent, header)
    if shared := helper_text(path, names_in(text) & helpers().keys()):
        write_atomically(helper_path(path.parent), shared.encode())
    write_atomically(path, text.encode())
    return helper_path(path.parent)


def require_writable(path: Path) -> None:
    """Raise if the path holds a file that kernelmut did not write.

    Call this before long work to fail early.
    """
    if path == helper_path(path.parent):
        raise InputError(f"{path} is the name of the tests' helper file, so choose another")
    if not may_overwrite(path, MARK):
        raise InputError(f"{path} exists and kernelmut did not write it, so it is left as it is")


def file_text(cases: Sequence[GeneratedTest], folder: Path, header: Sequence[str] = ()) -> str:
    """The source of a test file to be saved in `folder`. `header` holds the paragraphs of its top comment."""
    names = _Names()
    # Every import gets its name first, so that no test's variable hides one.
    for case in cases:
        names.of(case.function, "kernel")
        if isinstance(case.expected, ImportedFunction):
            names.of(case.expected, "reference")
    tests = [_test(title, case, names) for title, case in zip(titles_of(cases), cases, strict=True)]
    draws = [
        line
        for name, kinds in REGIMES.items()
        if name in names.regimes
        for line in lines_of(prefixed(f"{_spelt(name)} = ", call("in_turn", *map(_regime, kinds))))
    ]
    # Imports may need the fake GPU too, since a module may choose its device when it is imported.
    guard = ["with as_if_on_gpu():"] * any(case.imports_ask_for_cuda for case in cases)
    imports = "\n".join([*guard, *import_lines(names.members, 4 * len(guard))])
    body = "\n\n\n".join([imports + "\n\n" * bool(draws) + "\n".join(draws), *tests])
    # Leave the second line's comment empty, since Python could read it as an encoding declaration.
    top = MARK + "".join(f"{line}\n" for paragraph in header for line in ["#", *comment(paragraph)])
    return f"{top}\n{_preamble(names_in(body), names.functions, folder)}{body}\n"


def titles_of(cases: Sequence[GeneratedTest]) -> list[str]:
    """The name of each test's function."""
    names: list[str] = []
    for case in cases:
        names.append(fresh_name(case.name, names))
    return [f"test_{name}" for name in names]


def _preamble(used: set[str], functions: Sequence[ImportedFunction], folder: Path) -> str:
    """What precedes the imports of the code under test: the other imports, and any change to `sys.path`."""
    searched, is_package = searched_by_pytest(folder), (folder / "__init__.py").is_file()
    paths = path_lines(roots_to_add(functions, searched), folder)
    own_path = [] if searched or is_package else path_lines([folder.resolve()], folder)
    shared = from_import("." * is_package + helper_path(folder).stem, used & helpers().keys())
    sections = [
        ["import sys", "from pathlib import Path"] * bool(paths or own_path),
        ["import torch"] * ("torch" in used),
        own_path,
        shared,
        paths,
    ]
    note = "# The helpers come first, since with no GPU they select Triton's interpreter.\n# isort: split\n"
    text = "\n\n".join("\n".join(section) for section in sections if section) + "\n\n" + note * (not paths)
    return text if is_package else text.replace("import torch\n\nfrom ", "import torch\nfrom ", 1)


class _Names:
    """The names in use at a file's top level."""

    def __init__(self) -> None:
        self.taken = {*vars(builtins), *helpers(), *map(_spelt, REGIMES)}
        self.taken |= {"actual", "expected", "sys", "torch", "Path"}
        self.functions: list[ImportedFunction] = []
        self.members: dict[tuple[str, str], str] = {}
        """The local name of each module's member that the file imports."""
        self.regimes: set[str] = set()

    def new(self, wanted: str) -> str:
        self.taken.add(name := fresh_name(wanted, self.taken))
        return name

    def of(self, function: ImportedFunction, role: str) -> str:
        """The expression for a function. It keeps its own name, unless that is taken."""
        member, *attributes = function.name.split(".")
        if not all(map(is_name, attributes)):
            member, attributes = function.name, []
        if (key := (function.module, member)) not in self.members:
            # Pytest would collect an imported function whose name starts with `test`.
            is_free = is_name(member) and member not in self.taken and not member.lower().startswith("test")
            self.members[key] = member if is_free else self.new(f"{role}_{member}")
            self.taken.add(self.members[key])
            self.functions.append(function)
        return ".".join([self.members[key], *attributes])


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
                    name = self._variable(value, value.name)
                    self.add(prefixed(f"{name} = ", self._tensor(value)))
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

    def _tensor(self, drawn: Drawn) -> Code:
        draw, scale, offset = self._draw(drawn)
        if unknown := set(drawn.then) - {*_STEPS, "sign"}:
            raise InputError(f"a test cannot make a tensor {min(unknown)!r}")
        steps = [_STEPS[step] for step in drawn.then if step in _STEPS]
        is_random = "sign" in drawn.then or not isinstance(drawn.values, Given | float | int)
        optional = {
            "seed": is_random and literal(drawn.seed),
            "scale": scale != 1 and literal(scale),
            "offset": offset != 0 and literal(offset),
            "then": bool(steps) and f"[{', '.join(steps)}]",
            "dtype": drawn.dtype != "float32" and _dtype(drawn.dtype),
            "strides": bool(drawn.strides) and _sizes(drawn.strides or ()),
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
            case Related(domain, bound, pattern, rules):
                draw = call("related", *self.arguments([domain, bound, pattern], rules))
            case Codes():
                draw = call("codes", _dtype(drawn.dtype))
            case _:
                draw = call("full", literal(float(values))) if values else "zeros"
        return draw, 1.0, 0.0


def _test(title: str, case: GeneratedTest, names: _Names) -> str:
    body = _Body(names)
    kernel: Code = names.of(case.function, "kernel")
    body.lines += [line for note in case.notes for line in comment(note, 4)]
    given = Call(case.args, case.kwargs, case.written)
    own = given if case.instance else by_keyword(given, case.function)
    arguments = body.arguments(own.args, own.kwargs)
    if case.instance:
        kernel = call(
            "method", kernel, literal(case.instance.method), *body.arguments((), case.instance.init)
        )
        arguments.append(prefixed("state=", body.value(case.instance.state)))
    upstream = list(map(body.value, case.upstream))

    def wrapped(function: Code, written: Sequence[int | str]) -> Code:
        if written:
            function = call("writing", function, *map(literal, written))
        if case.writes_to_a_leaf:
            function = call("on_copies", function)
        return call("gradients", function, *upstream) if upstream else function

    reference: list[Code] = []
    if isinstance(case.expected, ImportedFunction):
        its = by_keyword(given, case.expected)
        function = wrapped(names.of(case.expected, "reference"), its.written)
        reference = [function, *body.arguments(its.args, its.kwargs)]
    if any("dtype=torch.bfloat16" in line for line in body.lines):
        body.add("require_gpu()")
    contexts = ["as_if_on_gpu()"] * case.asks_for_cuda
    contexts += [] if case.config is None else [f"autotuned_to({literal(case.config)})"]
    if contexts:
        body.add(f"with {', '.join(contexts)}:")
    indent = 8 if contexts else 4
    # The reference goes first, since the kernel may write to its arguments.
    if reference:
        body.add(call("expected = in_fp64", *reference), indent)
    body.add(call("actual = run", wrapped(kernel, own.written), *arguments), indent)
    if reference and case.reference_dtypes:
        body.add(call("assert_same_dtypes", "actual", call("run", *reference)), indent)
    if case.dtypes:
        body.add(BracketGroup("assert [y.dtype for y in actual] == [", list(map(_dtype, case.dtypes)), "]"))
    if isinstance(case.expected, ImportedFunction):
        tolerances = f"rtol={literal(case.rtol)}", f"atol={literal(case.atol)}"
        body.add(call("assert_close", "actual", "expected", *tolerances))
    else:
        body.lines += comment(_REGRESSION, 4)
        for statement in _regression(case.expected):
            body.add(statement)
    return "\n".join([f"def {title}() -> None:", *body.lines])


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
    return [f"{' ' * indent}# {line}" for line in textwrap.wrap(plain(text), WIDTH - indent - 2)]
