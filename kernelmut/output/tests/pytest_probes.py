"""Convert a probe to a `GeneratedTest` with the same tensors and allowed error as when it was measured."""

import ast
from collections.abc import Mapping, Sequence
from decimal import ROUND_UP, Context

from kernelmut.matrix.rows import GateRow
from kernelmut.output.tests.pytest_cases import (
    Between,
    Codes,
    Drawn,
    Dtype,
    GeneratedTest,
    ImportedFunction,
    Related,
)
from kernelmut.output.tests.pytest_imports import uses_cuda_on_import
from kernelmut.output.tests.pytest_names import name_for
from kernelmut.spec.probes.layouts import VARIED_SPREAD, layout_of, strides_of
from kernelmut.spec.probes.recipe import WEIGHT_DISTRIBUTIONS, Probe, Values
from kernelmut.spec.targets.project_code import EntryPoint
from kernelmut.spec.targets.target import Target, extents_of
from kernelmut.substrate import Tensor
from kernelmut.substrate.calls import arguments_of
from kernelmut.substrate.sizes import size_of


def case_of(target: Target, probe: Probe, gate: GateRow) -> GeneratedTest:
    """Build the test that reproduces a probe.

    If the substrate has no reference, the caller must set the test's `expected` to regression values.
    """
    substrate, project = target.substrate, target.project
    drawn = drawn_tensors(target, probe)
    names = {**probe.options, **probe.sizes, **drawn}
    args, kwargs = arguments_of(substrate.call_text, names, Dtype)
    places: dict[str, int | str] = {each.name: at for at, each in enumerate(args) if isinstance(each, Drawn)}
    places |= {each.name: keyword for keyword, each in kwargs.items() if isinstance(each, Drawn)}
    launcher, reference = (project.launcher, project.reference) if project else (None, None)
    code = "\n".join(map(ast.unparse, project.launcher_statements)) if project else target.source
    is_tuned = substrate.tuner_configs or "autotune" in code
    title = target.id if substrate.name in target.id else f"{target.id} {substrate.name}"
    special = [f"config {probe.config}"] * bool(probe.config)
    special += ["a partial tile"] * any(probe.sizes[name] % dim.tile for name, dim in substrate.dims.items())
    return GeneratedTest(
        name=name_for(title, list(drawn.values()), of_gradient=probe.backward, special=special),
        function=_function(target, substrate.launcher, launcher),
        args=args,
        kwargs=kwargs,
        expected=_function(target, substrate.reference, reference) if substrate.reference else (),
        rtol=_short(gate.rtol or 0.0),
        atol=_short(gate.atol or 0.0),
        upstream=[each for own, each in drawn.items() if own not in substrate.tensors],
        written=[places[each] for each in substrate.writes if each in places],
        reference_dtypes=not probe.backward,
        config=probe.config if is_tuned else None,
        asks_for_cuda=bool(project and project.asks_for_cuda),
        imports_ask_for_cuda=bool(project and uses_cuda_on_import(project.sources.values())),
        writes_to_a_leaf=any(drawn[own].requires_grad for own in substrate.overwrites if own in drawn),
    )


def drawn_tensors(target: Target, probe: Probe) -> dict[str, Drawn]:
    substrate, extents = target.substrate, extents_of(probe.sizes, probe.options)
    wanted = substrate.backward.of if probe.backward and substrate.backward else ()
    found = {}
    for position, (name, tensor) in enumerate(substrate.tensors_for(backward=probe.backward).items()):
        shape, layout = [size_of([size], extents) for size in tensor.shape], layout_of(substrate, probe, name)
        values, then = _values(tensor, probe.values[name], extents)
        found[name] = Drawn(
            shape,
            values,
            seed=probe.seed_at(position, is_weight=bool(tensor.initialiser)),
            dtype=tensor.dtype_in(probe.dtype),
            strides=None if layout == "dense" else strides_of(shape, layout, position),
            then=[*then, *([tensor.structure] if tensor.structure and not tensor.is_related else [])],
            requires_grad=name in wanted,
            name=name,
        )
    return found


def _values(
    tensor: Tensor, values: Values, extents: Mapping[str, int]
) -> tuple[Values | Between | Related | Codes | float, Sequence[str]]:
    if tensor.is_related:
        rules: dict[str, object] = {"least": tensor.least or None, "distinct": tensor.distinct}
        rules |= {"sentinel": tensor.sentinel, "is_sorted": tensor.structure == "sorted" or None}
        rules = {name: rule for name, rule in rules.items() if rule is not None}
        return Related(tensor.domain, size_of([tensor.bound or ""], extents), values.pattern, rules), ()
    if tensor.domain == "code":
        return Codes(), ()
    if tensor.below or tensor.domain == "mask":
        return Between(0, size_of([tensor.below or "2"], extents), whole=True), ()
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


def _short(tolerance: float) -> float:
    """A tolerance rounded up to three digits."""
    return float(Context(prec=3, rounding=ROUND_UP).create_decimal(repr(float(tolerance))))


def _function(target: Target, name: str, entry: EntryPoint | None) -> ImportedFunction:
    if entry:
        return ImportedFunction(entry.module, entry.name, entry.root)
    if target.location != str(target.path):
        return ImportedFunction(f"kernelmut.substrates.{target.path.stem}", name)
    return ImportedFunction(target.path.stem, name, target.path.parent)
