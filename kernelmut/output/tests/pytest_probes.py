"""Convert a probe to a `GeneratedTest` with the same tensors and allowed error as when it was measured."""

import ast
import dataclasses
import functools
import re
from collections.abc import Iterator, Mapping, Sequence
from decimal import ROUND_UP, Context
from typing import Any

from kernelmut.errors import InputError
from kernelmut.matrix.rows import GateRow
from kernelmut.output.tests.pytest_arguments import by_keyword
from kernelmut.output.tests.pytest_cases import (
    Between,
    Built,
    Call,
    Codes,
    Described,
    Device,
    Drawn,
    Dtype,
    GeneratedTest,
    Given,
    ImportedFunction,
    SeededModule,
)
from kernelmut.output.tests.pytest_imports import constructor_of, is_built, uses_cuda_on_import
from kernelmut.output.tests.pytest_names import name_for, segment_lengths, segments_in_words
from kernelmut.spec.probes.layouts import VARIED_SPREAD, layout_of, strides_of
from kernelmut.spec.probes.recipe import SENTINEL, WEIGHT_DISTRIBUTIONS, Probe, Values
from kernelmut.spec.targets.project_code import EntryPoint
from kernelmut.spec.targets.target import BUNDLED_PREFIX, Target, extents_of
from kernelmut.substrate import Tensor
from kernelmut.substrate.calls import (
    AsComplex,
    Descriptor,
    Imported,
    Longest,
    ProbeDevice,
    arguments_of,
    construction_of,
)
from kernelmut.substrate.sizes import size_of
from kernelmut.support import syntax

_CALLS_CUDNN = re.compile(r"\.(conv(_?transpose)?\dd|lstm|gru|rnn)\(", re.IGNORECASE)
_NEEDS_GPU = re.compile(r"tl\.float8|\.to\([^)]*(float8|fp8)|(empty|zeros).*(float8|fp8)", re.IGNORECASE)
"""Matches the code of a launcher that may round to fp8."""


def case_of(
    target: Target, probe: Probe, gate: GateRow, listed: Mapping[str, Sequence[float]]
) -> GeneratedTest:
    """Build the test that reproduces a probe. `listed` holds the elements of its related tensors.

    If the substrate has no reference, the caller must set the test's `expected` to regression values.
    """
    substrate, drawn = target.substrate, drawn_tensors(target, probe, listed)
    title = target.id if substrate.name in target.id else f"{target.id} {substrate.name}"
    special = [f"config {probe.config}"] * bool(probe.config)
    for name, tensor in substrate.tensors.items():
        special += segments_in_words(tensor.domain, listed.get(name, ()))
    tiling = ["a partial tile"] * any(probe.sizes[name] % dim.tile for name, dim in substrate.dims.items())
    return dataclasses.replace(
        calls_of(target, probe, drawn),
        name=name_for(
            title, list(drawn.values()), of_gradient=probe.backward, special=special, otherwise=tiling
        ),
        rtol=rounded_up(gate.rtol or 0.0),
        atol=rounded_up(gate.atol or 0.0),
    )


def calls_of(
    target: Target, probe: Probe, drawn: Mapping[str, Drawn], launcher: ImportedFunction | None = None
) -> GeneratedTest:
    """A test, with no name or tolerances yet, that calls a launcher and the reference on these tensors."""
    substrate, project = target.substrate, target.project
    names = {**substrate.constants, **probe.options, **probe.sizes, **drawn}

    def side(
        function: ImportedFunction, weights: Mapping[str, str], *, is_reference: bool
    ) -> tuple[ImportedFunction, Call, SeededModule | None]:
        def derive(wanted: Longest | Descriptor) -> object:
            if isinstance(wanted, Longest):
                return max(
                    segment_lengths(substrate.tensors[wanted.name].domain, wanted.tensor.values.values)
                )
            return wanted.tensor if is_reference else Described(*wanted)

        make = functools.partial(_argument, target, function)
        args, kwargs = arguments_of(substrate.call_text, names, Dtype, derive, make)
        places: list[tuple[Any, object]] = [*enumerate(args), *kwargs.items()]
        written = [at for name in substrate.writes for at in _places_of(drawn[name], places)]
        construction = construction_of(substrate.call_text, names, Dtype, make)
        if not construction or not (any(construction.arguments) or is_built(function)):
            return function, Call(args, kwargs, written), None
        owner, _, method = function.name.partition(".")
        # Both sides list their weights in the schema's order, which is then the order of their gradients.
        state = {
            own + given.removeprefix(name): drawn[name]
            for name in substrate.tensors
            for own, given in weights.items()
            if given.removesuffix(".T") == name
        }
        cls = dataclasses.replace(function, name=owner)
        arguments = by_keyword(Call(*construction.arguments), constructor_of(cls))
        module = SeededModule(arguments, construction.settings, state, method or "forward")
        return cls, Call(args, kwargs, written), module

    launcher = launcher or _function(target, substrate.launcher, project.launcher if project else None)
    function, call, module = side(launcher, substrate.launcher_weights, is_reference=False)
    code = "\n".join(map(ast.unparse, project.launcher_statements)) if project else target.source
    case = GeneratedTest(
        name="",
        function=function,
        module=module,
        args=call.args,
        kwargs=call.kwargs,
        written=call.written,
        expected=(),
        upstream=[each for own, each in drawn.items() if own not in substrate.tensors],
        reference_dtypes=not probe.backward,
        config=probe.config if substrate.tuner_configs or "autotune" in code else None,
        asks_for_cuda=bool(project and project.asks_for_cuda),
        imports_ask_for_cuda=bool(project and uses_cuda_on_import(project.sources.values())),
        writes_to_a_leaf=any(drawn[own].requires_grad for own in substrate.overwrites if own in drawn),
        turns_tf32_off=bool(project and not substrate.precision and _CALLS_CUDNN.search(code)),
        needs_gpu=_needs_gpu(code, [each.dtype for each in drawn.values()]),
    )
    if not substrate.reference:
        return case
    reference = _function(target, substrate.reference, project.reference if project else None)
    reference, call, module = side(reference, substrate.reference_weights, is_reference=True)
    return dataclasses.replace(case, expected=reference, reference_call=call, reference_module=module)


def _argument(target: Target, callee: ImportedFunction, wanted: ProbeDevice | AsComplex | Imported) -> object:
    """A test's form of an argument that is neither plain data nor one of the schema's tensors."""
    if isinstance(wanted, ProbeDevice):
        return Device()
    if isinstance(wanted, AsComplex):
        raise InputError(f"a test cannot be written for {target.id}, which takes a complex tensor")
    project = target.project
    assert project is not None
    entry = project.launcher if callee.module == project.launcher.module else project.reference
    # As in a probe, each side gets its own file's class of that name.
    classes = (
        each.name
        for each in project.modules[(entry or project.launcher).file].body
        if isinstance(each, ast.ClassDef)
    )
    top = wanted.module.partition(".")[0]
    root = next(
        (each for each in project.roots if (each / top).is_dir() or (each / f"{top}.py").is_file()), None
    )
    found = ImportedFunction(wanted.module, wanted.name, root)
    if wanted.name.partition(".")[0] in classes:
        found = dataclasses.replace(callee, name=wanted.name)
    return found if wanted.fields is None else Built(found, wanted.fields)


def _places_of(tensor: Drawn, arguments: Sequence[tuple[Any, object]]) -> Iterator[Any]:
    """The position or keyword of each argument that holds a tensor. In a record, its fields' names follow."""
    for at, each in arguments:
        if isinstance(each, Built):
            path = at if isinstance(at, tuple) else (at,)
            yield from _places_of(tensor, [((*path, name), item) for name, item in each.fields.items()])
        elif _holds(each, tensor):
            yield at


def _holds(argument: object, tensor: Drawn) -> bool:
    """Whether an argument is this tensor, its descriptor, or a collection with either."""
    match argument:
        case Described():
            return argument.tensor is tensor
        case Mapping():
            return _holds([*argument.values()], tensor)
        case list() | tuple():
            return any(_holds(each, tensor) for each in argument)
    return argument is tensor


def _needs_gpu(code: str, dtypes: Sequence[str]) -> bool:
    """Whether code that gets tensors of these dtypes may do what Triton's own interpreter rounds wrongly."""
    return "bfloat16" in dtypes or bool(_NEEDS_GPU.search(code))


def reference_code(target: Target) -> str:
    """The source of the reference, and of what it uses in the user's files."""
    if project := target.project:
        used = [(project.modules[path], names) for path, names in project.reference_names.items()]
    else:
        used = [(syntax.parse(target.source, str(target.path)), {target.substrate.reference})]
    return "\n".join(ast.unparse(each) for pair in used for each in syntax.statements_in_play(*pair))


def drawn_tensors(target: Target, probe: Probe, listed: Mapping[str, Sequence[float]]) -> dict[str, Drawn]:
    """The recipe of each of a probe's tensors. A related tensor that is not `listed` is left out."""
    substrate, extents = target.substrate, extents_of(probe.sizes, probe.options)
    wanted = substrate.backward.of if probe.backward and substrate.backward else ()
    found = {}
    for position, (name, tensor) in enumerate(substrate.tensors_for(backward=probe.backward).items()):
        shape, layout = [size_of([size], extents) for size in tensor.shape], layout_of(substrate, probe, name)
        if tensor.is_related:
            if name in listed:
                strides = None if layout == "dense" else strides_of(shape, layout, position)
                found[name] = Drawn(
                    shape, Given(listed[name]), 0, tensor.dtype_in(probe.dtype), strides, name=name
                )
            continue
        values, then = _values(tensor, probe.values[name], extents)
        if isinstance(values, Between) and probe.draws_in_int64(tensor, extents):
            values = dataclasses.replace(values, in_int64=True)
        found[name] = Drawn(
            shape,
            values,
            seed=probe.seed_at(position, is_weight=bool(tensor.initialiser)),
            dtype=tensor.dtype_in(probe.dtype),
            strides=None if layout == "dense" else strides_of(shape, layout, position),
            then=[*then, *([tensor.structure] if tensor.structure else [])],
            requires_grad=name in wanted,
            name=name,
        )
    return found


def _values(
    tensor: Tensor, values: Values, extents: Mapping[str, int]
) -> tuple[Values | Between | Codes | float, Sequence[str]]:
    if tensor.domain == "code":
        return Codes(), ()
    if tensor.below or tensor.domain == "mask":
        sentinel = int(values.offset) if values.distribution == SENTINEL else None
        return Between(0, size_of([tensor.below or "2"], extents), whole=True, sentinel=sentinel), ()
    if tensor.domain in ("zero", "sign"):
        return 0.0, ["sign"] * (tensor.domain == "sign")
    if values.distribution in WEIGHT_DISTRIBUTIONS and tensor.initialiser == "fan-in":
        bound = size_of(tensor.fan_in, extents) ** -0.5
        return Between(-bound, bound), ()
    start = float(tensor.initialiser == "ones")
    if values.distribution == "initial":
        return start, ()
    if values.distribution == "varied":
        values = Values("normal", VARIED_SPREAD, start)
    return values, ["positive"] * (tensor.domain == "positive")


def rounded_up(tolerance: float) -> float:
    """A tolerance rounded up to three digits."""
    return float(Context(prec=3, rounding=ROUND_UP).create_decimal(repr(float(tolerance))))


def _function(target: Target, name: str, entry: EntryPoint | None) -> ImportedFunction:
    if entry:
        return ImportedFunction(entry.module, entry.name, entry.root)
    if target.location != str(target.path):
        module = target.location.removeprefix(BUNDLED_PREFIX).removesuffix(".py").replace("/", ".")
        return ImportedFunction(f"kernelmut.substrates.{module}", name)
    return ImportedFunction(target.path.stem, name, target.path.parent)
