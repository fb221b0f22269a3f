"""SARIF 2.1.0: one result for each surviving fault, however many checks miss it."""

import json
from collections import Counter
from collections.abc import Mapping, Sequence
from importlib import resources
from pathlib import Path
from typing import Any
from urllib.parse import quote

from kernelmut import __version__
from kernelmut.mutation.catalogue import fault_rules
from kernelmut.output.reports.markdown import fault_in_markdown, inline_code
from kernelmut.output.reports.record import SIGNATURE, Report, ReportedMutant, Survivor
from kernelmut.output.reports.sarif_places import change_of, line_hashes, region_of
from kernelmut.output.reports.wording import UNSEARCHED, details, legible, score_in_words
from kernelmut.spec.targets.target import BUNDLED_PREFIX

_SCHEMA = "https://docs.oasis-open.org/sarif/sarif/v2.1.0/errata01/os/schemas/sarif-schema-2.1.0.json"
_REPOSITORY, _PACKAGE = "%SRCROOT%", "KERNELMUT"
_LONGEST_QUOTE = 60


def to_sarif(report: Report, sources: Mapping[str, str]) -> str:
    """Render a report as SARIF. `sources` are the texts of the survivors' files."""
    faults = report.survivors_by_fault()
    edits: list[tuple[ReportedMutant, dict[str, Any]]] = [
        *((next(iter(missed.values())), _result(missed)) for missed in faults),
        *((each, _unsearched(each)) for tally in report.protocols for each in tally.unsearched_survivors),
    ]
    families = {each.rule: each.family for each, _ in edits}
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
        "originalUriBaseIds": {
            _REPOSITORY: _base(root, "The top of the Git checkout"),
            _PACKAGE: _base(Path(str(resources.files("kernelmut"))), "The installed kernelmut"),
        },
        "columnKind": "unicodeCodePoints",
        "results": _located(edits, sources, root),
    }
    log = {"$schema": _SCHEMA, "version": "2.1.0", "properties": {"generator": SIGNATURE}, "runs": [run]}
    return json.dumps(log, indent=1) + "\n"


def _rules(families: Mapping[str, str]) -> list[dict[str, Any]]:
    """The SARIF descriptors of the rules in `families`, which maps each rule's id to its family."""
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


def _located(
    edits: Sequence[tuple[ReportedMutant, dict[str, Any]]], sources: Mapping[str, str], root: Path
) -> list[dict[str, Any]]:
    """Add the source location and the fingerprints to each edit's SARIF result."""
    firsts = [edit for edit, _ in edits]
    texts = {fault.file: sources.get(fault.file, "") for fault in firsts}
    lines = {file: text.split("\n") for file, text in texts.items()}
    hashes = {file: line_hashes(text) for file, text in texts.items() if text}
    regions = [region_of(fault, lines[fault.file]) for fault in firsts]
    alike = Counter(
        (fault.rule, fault.file, each["startLine"]) for fault, each in zip(firsts, regions, strict=True)
    )
    results = []
    for (fault, result), region in zip(edits, regions, strict=True):
        line = region["startLine"]
        # GitHub identifies a result by its rule, file and line hash. Where several faults share all three,
        # each fault's id is appended to the hash.
        identity = hashes.get(fault.file, [])[line - 1 : line]
        identity += [fault.id] * (not identity or alike[fault.rule, fault.file, line] > 1)
        place = {"artifactLocation": _artifact(fault.file, root), "region": region}
        fingerprints = {"primaryLocationLineHash": ":".join(identity), "kernelmut/v1": fault.id}
        results.append(
            result | {"locations": [{"physicalLocation": place}], "partialFingerprints": fingerprints}
        )
    return results


def _result(missed: Mapping[str, Survivor]) -> dict[str, Any]:
    fault = next(iter(missed.values()))
    is_known = all(each.new is False for each in missed.values())
    title = _title(fault)
    return {
        "ruleId": fault.rule,
        "level": "note" if is_known else "warning",
        "message": _message(f"{title}\n\n{details(missed)}", f"{title}\n\n{fault_in_markdown(missed)}"),
    } | ({} if fault.new is None else {"baselineState": "unchanged" if is_known else "new"})


def _unsearched(edit: ReportedMutant) -> dict[str, Any]:
    return {"ruleId": edit.rule, "level": "note", "message": _message(f"{_title(edit)}\n\n{UNSEARCHED}")}


def _title(edit: ReportedMutant) -> str:
    """A result's first sentence, which viewers show as its title. It says which edit this is."""
    change = change_of(edit)
    quoted = map(inline_code, (edit.id, _shortened(change.old), _shortened(change.new)))
    return "The check misses {}, in which {} becomes {}.".format(*quoted)


def _shortened(code: str) -> str:
    line = " ".join(code.split())
    return line if len(line) <= _LONGEST_QUOTE else f"{line[:_LONGEST_QUOTE]}\N{HORIZONTAL ELLIPSIS}"


def _message(plain: str, markdown: str | None = None) -> dict[str, str]:
    """A SARIF message, with braces and link syntax escaped, since SARIF interprets both."""
    forms = {"text": plain.replace("](", "] (")} | ({"markdown": markdown} if markdown else {})
    return {form: legible(content).replace("{", "{{").replace("}", "}}") for form, content in forms.items()}


def _base(folder: Path, description: str) -> dict[str, Any]:
    return {"uri": folder.as_uri().removesuffix("/") + "/", "description": _message(description)}


def _artifact(file: str, root: Path) -> dict[str, str]:
    if file.startswith(BUNDLED_PREFIX):
        return {"uri": quote(f"substrates/{file.removeprefix(BUNDLED_PREFIX)}"), "uriBaseId": _PACKAGE}
    path = Path(file).absolute()
    if path.is_relative_to(root):
        return {
            "uri": quote(path.relative_to(root).as_posix(), errors="surrogateescape"),
            "uriBaseId": _REPOSITORY,
        }
    return {"uri": path.as_uri()}


def _repository(folder: Path) -> Path:
    """The root of the Git checkout that contains `folder`, or else `folder`.

    SARIF paths are relative to it.
    """
    return next((each for each in (folder, *folder.parents) if (each / ".git").exists()), folder)
