"""Write a test file that catches the survivors of `audit --pytest`, from the witnesses that it saved."""

import dataclasses
import statistics
import sys
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from kernelmut.errors import InputError
from kernelmut.mutation.catalogue import fault_rules
from kernelmut.output.tests.pytest_cases import (
    Between,
    Built,
    Codes,
    Device,
    Drawn,
    Dtype,
    GeneratedTest,
    Given,
    ImportedFunction,
    Instance,
    Named,
    Sample,
    StoredOutput,
)
from kernelmut.output.tests.pytest_confirmation import confirm
from kernelmut.output.tests.pytest_file import require_writable, titles_of, write_tests
from kernelmut.output.tests.pytest_names import name_for, segments_in_words
from kernelmut.spec.probes.recipe import Values
from kernelmut.support.words import count, some_of
from kernelmut.workflows.pytest_audit import nesting
from kernelmut.workflows.pytest_audit.messages import Argument, ReferenceImport, SearchRecord
from kernelmut.workflows.pytest_audit.results import EditResult
from kernelmut.workflows.pytest_audit.saved import (
    RESULT_FILE,
    WITNESS_FILE,
    WITNESS_FORMAT,
    StoredWitnesses,
    read_audit,
)

_NOTED_MUTANTS = 3
_BORROWED = "No audited test calls this function, so its arguments are those of another in its file."


@dataclass(frozen=True)
class AddedTests:
    """The tests that `synth` wrote for the survivors of `audit --pytest`."""

    file: str
    """The file of kernels that the tests cover."""
    out: str | None
    """The file written. None if no survivor has a witness."""
    tests: dict[str, list[str]]
    """Maps each test's name to the ids of the survivors that the test catches."""
    witnessed: int
    expected: list[str]
    """What the tests compare with: `reference`, `regression values`, or both."""
    helpers: str | None = None
    """The helper file beside `out`, which the tests import."""
    needing_gpu: int = 0
    """How many of the tests are skipped without a GPU, since they round to bfloat16 or fp8."""
    left_out: list[str] = field(default_factory=list)
    """The tests that failed on the original when they were run, and so were removed from the file."""
    not_killed: list[str] = field(default_factory=list)
    """The ids of the witnessed survivors that the written tests did not kill when they were run."""
    why_not_run: str | None = None
    """Why the written tests could not be run, if they were not."""


def write_witnesses(folder: Path, out: Path) -> AddedTests:
    """Write to `out` a test for each call that the audit in `folder` found to expose a survivor.

    The tests are then run on the original code and on those survivors.
    """
    require_writable(out)
    audit, stored = read_audit(folder / RESULT_FILE), WITNESS_FORMAT.read(folder / WITNESS_FILE)
    if stored.witnesses and out.exists() and str(out.resolve()) in stored.test_files:
        raise InputError(
            f"the audit ran the tests in {out}, and new ones would replace them without catching what they"
            " catch. Name another file, or delete it and audit again"
        )
    try:
        edits = {edit.id: edit for edit in audit.edits}
        groups: dict[tuple[str, str, int], dict[str, SearchRecord]] = defaultdict(dict)
        for name, witness in stored.witnesses.items():
            groups[_test_for(witness)][name] = witness
        ordered = sorted(groups.items(), key=lambda item: (-len(item[1]), item[0]))
        cases = [
            _case(part, list(witnesses.values()), [edits[name] for name in witnesses], stored)
            for (_, part, _), witnesses in ordered
        ]
        header = [
            f"Each test fails on a fault that the other tests of {Path(audit.file).name} let through."
            f" Measured on {audit.device}, with torch {audit.versions.get('torch')}"
            f" and Triton {audit.versions.get('triton')}."
        ]
        shared = str(write_tests(out, cases, header)) if cases else None
    except (LookupError, TypeError, ValueError) as error:
        # The file's format does not check the keys that only some kinds of witness need, so errors show here.
        raise InputError(
            f"{folder} does not hold an audit that this version can read: run it again"
        ) from error
    tests = {title: sorted(names) for title, (_, names) in zip(titles_of(cases), ordered, strict=True)}
    if not cases:
        return AddedTests(audit.file, None, {}, 0, [])
    killers = {name: title for title, names in tests.items() for name in names}
    ran = confirm(out, killers, stored.rerun, audit.device)
    if ran.failing:
        named = (
            dataclasses.replace(c, name=t.removeprefix("test_")) for c, t in zip(cases, tests, strict=True)
        )
        cases = [case for case in named if f"test_{case.name}" not in ran.failing]
        write_tests(out, cases, header)
    kinds = {
        "reference" if isinstance(case.expected, ImportedFunction) else "regression values" for case in cases
    }
    return AddedTests(
        audit.file,
        str(out),
        {title: ids for title, ids in tests.items() if title not in ran.failing},
        len(stored.witnesses),
        sorted(kinds),
        shared,
        needing_gpu=sum(case.needs_gpu for case in cases),
        left_out=list(ran.failing),
        not_killed=[] if ran.obstacle else sorted(stored.witnesses.keys() - ran.killed),
        why_not_run=ran.obstacle,
    )


def _test_for(witness: SearchRecord) -> tuple[str, str, int]:
    """The key by which witnesses share a test.

    It holds the call, the part of the result that is compared, and the position of the argument that the
    mutant wrongly overwrites, or -1.
    """
    finding = witness["finding"]
    # For a crash, use the last part. A gradient test runs both passes, so it sees a crash in either.
    part = list(witness["gate"]["parts"])[-1] if finding["part"] == "crash" else finding["part"]
    return witness["call"]["key"], part, finding.get("overwrites", [-1])[0]


def _case(
    part: str,
    witnesses: Sequence[SearchRecord],
    edits: Sequence[EditResult],
    stored: StoredWitnesses,
) -> GeneratedTest:
    call: Any = witnesses[0]["call"]
    gate = witnesses[0]["gate"]
    outputs, arguments = gate["parts"][part], call["arguments"]
    written = gate["written"]
    if overwrites := witnesses[0]["finding"].get("overwrites"):
        written, outputs = [*written, overwrites[0]], [*outputs, overwrites[1]]
    expected: ImportedFunction | list[StoredOutput]
    # A check for an overwritten argument needs stored values, since the reference may overwrite it too.
    # So do outputs with unwritten elements, which the samples avoid.
    is_whole = not any("unwritten" in output for output in outputs)
    if gate["by_reference"] and is_whole and not overwrites and (reference := stored.reference):
        expected = _imported(reference)
    else:
        samples = [{each[0]: Sample(*each) for each in output["samples"]} for output in outputs]
        for finding in (witness["finding"] for witness in witnesses):
            if "sample" in finding:
                samples[finding["output"]][finding["sample"][0]] = Sample(*finding["sample"])
        expected = [
            StoredOutput(o["shape"], sorted(s.values())) for o, s in zip(outputs, samples, strict=True)
        ]
    values = list(map(_value, arguments))
    passed = nesting.assembled(arguments, values, _built)
    is_autograd = call["name"].endswith(".apply")
    for at, each in enumerate(passed):
        if not isinstance(each.value, Drawn) and (each.how.get("positional") or is_autograd):
            passed[at] = each._replace(value=Named(each.name, each.value))
    args, kwargs = nesting.split(passed)

    def named(role: str) -> Mapping[str, Any]:
        return nesting.by_name(nesting.assembled(arguments, values, _built, role))

    method, function = call.get("method"), call["name"]
    root = Path(call["folder"]) if call.get("folder") else _root(Path(stored.file), call["module"])
    emulates_cuda = stored.emulates_cuda
    changed: Any = witnesses[0].get("changed")
    return GeneratedTest(
        name=name_for(
            function.removesuffix(".apply").removesuffix(".forward"),
            [
                # Unless the call is strided, any strides are the suite's own.
                each if call["strided"] else dataclasses.replace(each, strides=None)
                for each in values
                if isinstance(each, Drawn)
            ],
            of_gradient=part == "gradient",
            guards="keeps its inputs" if overwrites else statistics.mode(edit.family for edit in edits),
            changed=changed,
            special=[
                w for e in arguments for w in segments_in_words(e.get("related", ""), e.get("draw", ())[1:])
            ],
        ),
        function=ImportedFunction(call["module"], function.rpartition(".")[0] if method else function, root),
        instance=Instance(method, named("init"), named("state")) if method else None,
        args=args,
        kwargs=kwargs,
        expected=expected,
        rtol=outputs[0]["rtol"],
        atol=outputs[0]["atol"],
        upstream=[_value(each) if each else None for each in gate["upstream"]] if part == "gradient" else (),
        written=[nesting.place_of(arguments, at) for at in written],
        dtypes=[output["dtype"] for output in outputs],
        has_near_ties=part == "values" and gate.get("near_ties", False),
        config=0 if gate["tuned"] else None,
        needs_gpu=any("float8" in output["dtype"] for output in outputs)
        or any(each.get("dtype") == "bfloat16" for each in arguments),
        asks_for_cuda=emulates_cuda,
        imports_ask_for_cuda=emulates_cuda,
        notes=[*_notes(edits), *[_BORROWED] * any(each.get("borrowed") for each in arguments)],
    )


def _notes(edits: Sequence[EditResult]) -> list[str]:
    """A comment for each kind of mistake that a test catches, with the lines where it was seeded."""
    mistakes = {rule.id: rule.mistake for rule in fault_rules()}
    places: dict[str, dict[str, None]] = defaultdict(dict)
    for edit in sorted(edits, key=lambda edit: (edit.file, edit.line)):
        places[edit.rule][f"{Path(edit.file).name}:{edit.line}"] = None
    notes = [f"Catches at {some_of(list(own))}: {mistakes.get(rule, rule)}" for rule, own in places.items()]
    more = [f"And {count(len(notes) - _NOTED_MUTANTS, 'other mistake')}."] * (len(notes) > _NOTED_MUTANTS)
    return [*notes[:_NOTED_MUTANTS], *more]


def _root(file: Path, module: str) -> Path:
    return file.parents[module.count(".") + (file.name == "__init__.py")]


def _imported(found: ReferenceImport) -> ImportedFunction:
    is_standard = found["module"] in sys.stdlib_module_names
    return ImportedFunction(found["module"], found["name"], None if is_standard else Path(found["folder"]))


def _built(cls: ReferenceImport, fields: dict[str, Any]) -> Built:
    return Built(_imported(cls), fields)


def _value(argument: Argument) -> Any:
    if "shape" not in argument:
        if "constant" in argument:
            module, name = argument["constant"]
            return ImportedFunction(module, name)
        if "items" in argument:
            return list(argument["items"]) if argument.get("is_list") else tuple(argument["items"])
        if argument.get("device"):
            return Device()
        return Dtype(argument["type"]) if "type" in argument else argument["value"]
    values: Values | Between | Given | Codes | float
    match argument["draw"]:
        case ["given", *numbers]:
            values = Given(numbers)
        case ["bits"]:
            values = Codes()
        case ["zeros"]:
            values = 0.0
        case ["full", value]:
            values = float(value)
        case [kind, low, high]:
            values = Between(low, high, whole=kind != "between", in_int64=kind == "wide integers")
        case draw:
            [kind] = draw
            values = Values(kind, scale=argument["scale"], offset=argument["offset"])
    return Drawn(
        argument["shape"],
        values,
        argument["seed"],
        argument["dtype"],
        argument["strides"] or None,
        argument["then"],
        argument["requires_grad"],
        argument["name"].strip("_").lower() or "x",
    )
