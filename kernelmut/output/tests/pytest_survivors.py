"""Write a test file that catches the survivors of `audit --pytest`, from the witnesses that it saved."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from kernelmut.errors import InputError
from kernelmut.output.tests.pytest_cases import (
    Between,
    Drawn,
    Dtype,
    GeneratedTest,
    ImportedFunction,
    Sample,
    StoredOutput,
)
from kernelmut.output.tests.pytest_file import require_writable, write_tests
from kernelmut.spec.probes.recipe import Values
from kernelmut.support.python_text import fresh_name
from kernelmut.workflows.pytest_audit.messages import Argument, SearchRecord
from kernelmut.workflows.pytest_audit.results import EditResult
from kernelmut.workflows.pytest_audit.saved import (
    RESULT_FILE,
    WITNESS_FILE,
    WITNESS_FORMAT,
    StoredWitnesses,
    read_audit,
)

_NOTED_MUTANTS = 3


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


def write_witnesses(folder: Path, out: Path) -> AddedTests:
    """Write to `out` a test for each call that the audit in `folder` found to expose a survivor."""
    if out.suffix != ".py":
        raise InputError(f"a test file is Python, so {out} must end in .py")
    require_writable(out)
    audit, stored = read_audit(folder / RESULT_FILE), WITNESS_FORMAT.read(folder / WITNESS_FILE)
    try:
        edits = {edit.id: edit for edit in audit.edits}
        groups: dict[tuple[str, str, int], dict[str, SearchRecord]] = defaultdict(dict)
        for name, witness in stored.witnesses.items():
            groups[_test_for(witness)][name] = witness
        ordered = sorted(groups.items(), key=lambda item: (-len(item[1]), item[0]))
        cases = [
            _case(number, part, list(witnesses.values()), [edits[name] for name in witnesses], stored)
            for number, ((_, part, _), witnesses) in enumerate(ordered, 1)
        ]
        header = [
            f"Calls on which mutants of {Path(audit.file).name} that its tests let through go wrong."
            f" Measured on {audit.device}, with torch {audit.versions.get('torch')}"
            f" and Triton {audit.versions.get('triton')}."
        ]
        if cases:
            write_tests(out, cases, header)
    except (LookupError, TypeError, ValueError) as error:
        # The file's format does not check the keys that only some kinds of witness need, so errors show here.
        raise InputError(
            f"{folder} does not hold an audit that this version can read: run it again"
        ) from error
    kinds = {
        "reference" if isinstance(case.expected, ImportedFunction) else "regression values" for case in cases
    }
    tests = {f"test_{case.name}": sorted(names) for case, (_, names) in zip(cases, ordered, strict=True)}
    return AddedTests(audit.file, str(out) if cases else None, tests, len(stored.witnesses), sorted(kinds))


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
    number: int,
    part: str,
    witnesses: Sequence[SearchRecord],
    edits: Sequence[EditResult],
    stored: StoredWitnesses,
) -> GeneratedTest:
    call, gate = witnesses[0]["call"], witnesses[0]["gate"]
    outputs, arguments = gate["parts"][part], call["arguments"]
    written = gate["written"]
    if overwrites := witnesses[0]["finding"].get("overwrites"):
        written, outputs = [*written, overwrites[0]], [*outputs, overwrites[1]]
    expected: ImportedFunction | list[StoredOutput]
    # A check for an overwritten argument needs stored values, since the reference may overwrite it too.
    if gate["by_reference"] and not overwrites and (reference := stored.reference):
        expected = ImportedFunction(reference["module"], reference["name"], Path(reference["folder"]))
    else:
        samples = [{each[0]: Sample(*each) for each in output["samples"]} for output in outputs]
        for finding in (witness["finding"] for witness in witnesses):
            if "sample" in finding:
                samples[finding["output"]][finding["sample"][0]] = Sample(*finding["sample"])
        expected = [
            StoredOutput(o["shape"], sorted(s.values())) for o, s in zip(outputs, samples, strict=True)
        ]
    edits = sorted(edits, key=lambda edit: edit.line)
    notes = [f"Catches {edit.rule} at {Path(edit.file).name}:{edit.line}." for edit in edits]
    more = [f"And {len(notes) - _NOTED_MUTANTS} more."] * (len(notes) > _NOTED_MUTANTS)
    return GeneratedTest(
        name=f"{fresh_name(call['name'].removesuffix('.apply'), ())}_{part}_{number}",
        function=ImportedFunction(call["module"], call["name"], _root(Path(stored.file), call["module"])),
        args=[_value(each) for each in arguments if not each["keyword"]],
        kwargs={each["name"]: _value(each) for each in arguments if each["keyword"]},
        expected=expected,
        rtol=outputs[0]["rtol"],
        atol=outputs[0]["atol"],
        upstream=[_value(each) if each else None for each in gate["upstream"]] if part == "gradient" else (),
        written=[arguments[at]["name"] if arguments[at]["keyword"] else at for at in written],
        dtypes=[output["dtype"] for output in outputs],
        config=0 if gate["tuned"] else None,
        notes=[*notes[:_NOTED_MUTANTS], *more],
    )


def _root(file: Path, module: str) -> Path:
    return file.parents[module.count(".") + (file.name == "__init__.py")]


def _value(argument: Argument) -> Any:
    if "shape" not in argument:
        if "items" in argument:
            return tuple(argument["items"])
        return Dtype(argument["type"]) if "type" in argument else argument["value"]
    kind, *bounds = argument["draw"]
    return Drawn(
        argument["shape"],
        Between(bounds[0], bounds[1], whole=kind == "integers")
        if bounds
        else Values(kind, scale=argument["scale"], offset=argument["offset"]),
        argument["seed"],
        argument["dtype"],
        argument["strides"] or None,
        argument["then"],
        argument["requires_grad"],
        argument["name"].strip("_").lower() or "x",
    )
