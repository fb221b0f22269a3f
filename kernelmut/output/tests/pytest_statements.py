"""The statements of one generated test: draw the arguments, make both calls, and compare."""

import textwrap
from collections.abc import Iterator, Sequence

from kernelmut.output.tests.pytest_arguments import by_keyword
from kernelmut.output.tests.pytest_cases import (
    Call,
    GeneratedTest,
    ImportedFunction,
    Leeway,
    SeededModule,
    StoredOutput,
)
from kernelmut.output.tests.pytest_imports import definition_of
from kernelmut.output.tests.pytest_values import Body, FileNames, dtype_code, sizes_code
from kernelmut.support.python_text import (
    WIDTH,
    BracketGroup,
    Code,
    call,
    lines_of,
    literal,
    plain,
    prefixed,
)

_REGRESSION = "Regression values: what this code gave once. Nothing shows them to be right."
_LEEWAY = "Allow what rounding, ties, order or uninitialised memory may change."


def statements_of(case: GeneratedTest, names: FileNames, *, compares: bool = True) -> list[str]:
    """The indented lines of a test's body. Unless it `compares`, it only calls the code under test."""
    body = Body(names)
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
            code = call("writing", code, *map(body.value, given.written))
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
    contexts += ["without_tf32()"] * case.turns_tf32_off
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
        body.add(
            BracketGroup("assert [y.dtype for y in actual] == [", list(map(dtype_code, case.dtypes)), "]")
        )
    if reference and case.leeway:
        body.lines += comment(_LEEWAY, 4)
        for statement in _excuses(case.leeway):
            body.add(statement)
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


def _excuses(leeway: Sequence[Leeway]) -> Iterator[Code]:
    for each in leeway:
        if each.unordered_axis is not None:
            place = f"indices={each.output}", f"axis={each.unordered_axis}"
            yield call("actual = in_expected_order", "actual", "expected", *place)
    for each in leeway:
        kinds = {"anything": each.anything, "between": each.between, "in_bits": each.in_bits}
        lists = [
            BracketGroup(f"{name}=[", [BracketGroup("(", list(map(literal, row)), ")") for row in rows], "]")
            for name, rows in kinds.items()
            if rows
        ]
        if lists:
            at = each.output
            yield call(f"actual[{at}] = excused", f"actual[{at}]", f"expected[{at}]", *lists)


def _regression(outputs: Sequence[StoredOutput]) -> Iterator[Code]:
    yield f"assert len(actual) == {len(outputs)}"
    for position, stored in enumerate(outputs):
        samples = [BracketGroup("(", list(map(literal, sample)), ")") for sample in stored.samples]
        yield call("assert_unchanged", f"actual[{position}]", sizes_code(stored.shape), *samples)


def comment(text: str, indent: int = 0) -> list[str]:
    """Untrusted text as the lines of a comment."""
    return [
        f"{' ' * indent}# {line}"
        for line in textwrap.wrap(plain(text), WIDTH - indent - 2, break_on_hyphens=False)
    ]
