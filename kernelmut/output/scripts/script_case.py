"""Turn a saved failure and its described input into the calls that its script makes."""

import ast
import dataclasses
from collections.abc import Sequence
from pathlib import Path

from kernelmut.errors import InputError
from kernelmut.output.scripts.messages import DescribedInput, ModelCall
from kernelmut.output.tests.helper_source import helpers
from kernelmut.output.tests.pytest_cases import Call, GeneratedTest, ImportedFunction, SeededModule
from kernelmut.output.tests.pytest_imports import sources_of, uses_cuda_on_import
from kernelmut.output.tests.pytest_probes import calls_of
from kernelmut.spec.targets.model_files import ModelFile
from kernelmut.spec.targets.target import Target
from kernelmut.support import syntax
from kernelmut.workflows.check.messages import TRAINING, CheckRequest, CheckStep
from kernelmut.workflows.check.source import place_in_package

_SETTINGS = {"float16": ["half"], "bfloat16": ["bfloat16"]}
_SCRIPT_NAMES = ("main", "module", "reference_module", "actual", "expected", "ignored")


def script_case(
    request: CheckRequest, step: CheckStep, given: DescribedInput
) -> tuple[GeneratedTest, list[ast.stmt]]:
    """The script's calls, without tolerances, and the reference's statements if it holds them."""
    path, name = request.candidate.path, request.candidate.function or "ModelNew"
    root, module = place_in_package(path) or (path.parent, path.stem)
    candidate, reference = ImportedFunction(module, name, root), request.reference
    if isinstance(reference, ModelFile):
        assert given.model
        settings = _SETTINGS.get(request.precision or step.probe.dtype, [])
        case = _of_model(candidate, given.model, settings + ["eval"] * (not step.probe.options[TRAINING]))
        expected, inlined = _from_file(reference.path, "Model")
    else:
        case = calls_of(reference, step.probe, given.tensors, candidate)
        assert isinstance(case.expected, ImportedFunction)
        expected, inlined = case.expected, list[ast.stmt]()
        if not reference.project:
            expected, inlined = _from_file(reference.path, reference.substrate.reference)
            case = case if request.candidate.function else _with_model_new(case, reference, path)
    sources = sources_of(candidate)
    case = dataclasses.replace(
        case,
        expected=expected,
        upstream=given.upstream,
        reference_dtypes=not step.probe.backward,
        has_near_ties=given.is_discrete
        and not (isinstance(reference, Target) and reference.substrate.defines_ties),
        asks_for_cuda=case.asks_for_cuda or any("cuda" in source for source in sources),
        imports_ask_for_cuda=case.imports_ask_for_cuda or uses_cuda_on_import(sources),
        config=step.probe.config if any("autotune" in source for source in sources) else None,
        needs_gpu=False,
    )
    return case, inlined


def _of_model(candidate: ImportedFunction, model: ModelCall, settings: Sequence[str]) -> GeneratedTest:
    reference, own = SeededModule(Call(model.init, {}), settings, model.weights), model.candidate_weights
    return GeneratedTest(
        "",
        candidate,
        [*model.call.args, *model.further],
        (),
        written=model.call.written,
        module=None if own is None else reference._replace(weights=own),
        reference_module=reference,
        reference_call=model.call,
    )


def _with_model_new(case: GeneratedTest, target: Target, path: Path) -> GeneratedTest:
    """The case with a `ModelNew` as its candidate, whose constructor takes some of a substrate's options."""
    parameters = {
        method.name: [each.arg for each in method.args.args[1:]]
        for node in _parsed(path).body
        if isinstance(node, ast.ClassDef) and node.name == "ModelNew"
        for method in node.body
        if isinstance(method, ast.FunctionDef)
    }
    init = {name: target.options[name] for name in parameters.get("__init__", ()) if name in target.options}
    rest = [value for name, value in target.substrate.options.items() if name not in init]
    takes_rest = len(parameters.get("forward", ())) == len(case.args) + len(rest)
    args = [*case.args, *rest * takes_rest]
    return dataclasses.replace(case, module=SeededModule(Call((), init)), args=args, kwargs={})


def _from_file(path: Path, name: str) -> tuple[ImportedFunction, list[ast.stmt]]:
    """A reference, with its statements if the script can hold them, so that it needs no further file."""
    statements = syntax.statements_in_play(_parsed(path), [name])
    own = [each for each in statements if not isinstance(each, ast.Import | ast.ImportFrom)]
    clashes = {bound for each in own for bound in syntax.bound_names(each)} & {*helpers(), *_SCRIPT_NAMES}
    if not (clashes or syntax.local_imports(statements, path) or "kernelmut" in _imported_by(statements)):
        return ImportedFunction(path.stem, name, path.parent, is_inlined=True), statements
    if "kernelmut" in _imported_by(_parsed(path).body):
        raise InputError(f"its reference cannot be copied out of {path}, which imports kernelmut")
    return ImportedFunction(path.stem, name, path.parent), []


def _imported_by(statements: Sequence[ast.stmt]) -> set[str]:
    return {parts[0] for _, (_, parts) in syntax.imports_among(statements) if parts}


def _parsed(path: Path) -> ast.Module:
    return syntax.parse(syntax.read_source(path), str(path))
