"""SARIF 2.1.0: one result for each surviving fault, however many checks miss it."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any
from urllib.parse import quote

from kernelmut import __version__
from kernelmut.mutation.catalogue import fault_rules
from kernelmut.publishing.as_markdown import fault_in_markdown
from kernelmut.publishing.record import SIGNATURE, Report, Survivor
from kernelmut.publishing.wording import details, legible, score_in_words
from kernelmut.substrate.targets import BUNDLED_PREFIX

_SCHEMA = "https://docs.oasis-open.org/sarif/sarif/v2.1.0/errata01/os/schemas/sarif-schema-2.1.0.json"


def to_sarif(report: Report) -> str:
    faults = report.survivors_by_fault()
    families = {each.rule: each.family for missed in faults for each in missed.values()}
    notes = [*report.notes, *(f"{each.name}: {note}" for each in report.protocols for note in each.notes)]
    root = _repository(Path.cwd())
    run = {
        "tool": {"driver": {"name": "kernelmut", "version": __version__, "rules": _rules(families)}},
        "invocations": [
            {
                "executionSuccessful": any(tally.scored or not tally.not_run for tally in report.protocols),
                "toolExecutionNotifications": [
                    {"level": "note", "message": _message(note)} for note in notes
                ],
            }
        ],
        "properties": {"device": report.device, "scores": list(map(score_in_words, report.protocols))},
        "results": [_result(missed, root) for missed in faults],
    }
    log = {"$schema": _SCHEMA, "version": "2.1.0", "properties": {"generator": SIGNATURE}, "runs": [run]}
    return json.dumps(log, indent=1) + "\n"


def _rules(families: Mapping[str, str]) -> list[dict[str, Any]]:
    """Given each rule's family."""
    mistakes = {rule.id: rule.mistake for rule in fault_rules()}
    return [
        {
            "id": rule,
            "shortDescription": _message(f"A seeded fault survives: {rule}"),
            "fullDescription": _message(mistakes.get(rule, rule)),
            "help": _message(
                "The kernel is not at fault: its tests would pass with this edit. Add the witness."
            ),
            "properties": {"tags": [family]},
        }
        for rule, family in sorted(families.items())
    ]


def _result(missed: Mapping[str, Survivor], root: Path) -> dict[str, Any]:
    fault = next(iter(missed.values()))
    is_known = all(each.new is False for each in missed.values())
    opening = "This edit changes what the kernel computes, and the check still passes."
    place = {"artifactLocation": _artifact(fault.file, root), "region": {"startLine": fault.line}}
    return {
        "ruleId": fault.rule,
        "level": "note" if is_known else "warning",
        "message": _message(f"{opening}\n\n{details(missed)}", f"{opening}\n\n{fault_in_markdown(missed)}"),
        "locations": [{"physicalLocation": place}],
        "partialFingerprints": {"kernelmut/v1": fault.id},
    } | ({} if fault.new is None else {"baselineState": "unchanged" if is_known else "new"})


def _message(plain: str, markdown: str | None = None) -> dict[str, str]:
    """SARIF reads braces as placeholders, and `[text](target)` as a link even in plain text."""
    forms = {"text": plain.replace("](", "] (")} | ({"markdown": markdown} if markdown else {})
    return {form: legible(content).replace("{", "{{").replace("}", "}}") for form, content in forms.items()}


def _artifact(file: str, root: Path) -> dict[str, str]:
    if file.startswith(BUNDLED_PREFIX):
        return {"uri": quote(f"substrates/{file.removeprefix(BUNDLED_PREFIX)}"), "uriBaseId": "KERNELMUT"}
    path = Path(file).absolute()
    if path.is_relative_to(root):
        return {
            "uri": quote(path.relative_to(root).as_posix(), errors="surrogateescape"),
            "uriBaseId": "%SRCROOT%",
        }
    return {"uri": path.as_uri()}


def _repository(folder: Path) -> Path:
    """A code host wants paths from the top of the checkout, wherever in it the command ran."""
    return next((each for each in (folder, *folder.parents) if (each / ".git").exists()), folder)
