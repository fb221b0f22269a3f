"""From the journal's records to classes and scores."""

import itertools
from collections.abc import Container, Iterable, Sequence
from typing import Any

from kernelmut.mutation.rule import FAMILIES
from kernelmut.workflows.pytest_audit.messages import Argument, SearchRecord, TrialRecord, VariedCall, key_of
from kernelmut.workflows.pytest_audit.results import (
    CLASSES,
    CallWitness,
    EditResult,
    FairSample,
    FamilyRate,
    HarmlessResults,
    RejectedRewrite,
    bounds_of,
)
from kernelmut.workflows.pytest_audit.sites import MutantSite

_SHOWN_VALUES = 12


def verdict(
    site: MutantSite, trial: TrialRecord | None, search: SearchRecord | None, *, reached: bool
) -> EditResult:
    """A mutant's result, from the records of its tests and its search."""
    names = ("id", "rule", "family", "file", "function", "line", "before", "after")
    witness = None
    if search and search["outcome"] == "witnessed":
        evidence = "reference" if search["gate"]["by_reference"] else "original"
        finding = search["finding"]
        witness = CallWitness(
            described(search["call"]),
            finding["part"],
            f"differs from the {evidence}",
            finding["detail"] or "",
            finding.get("error", 1.0),
            finding.get("wrong_share", 1.0),
        )
    status = _status(trial and trial["outcome"], search and search["outcome"])
    return EditResult(
        **{name: getattr(site.edit, name) for name in names},
        status=status,
        reached=reached,
        killed_by=trial["tests"][0] if trial and trial["tests"] else None,
        detail=trial["detail"] if trial else None,
        probes=search["tried"] if search else 0,
        witness=witness if status == "witnessed" or site.is_harmless else None,
    )


def _status(in_tests: object, in_search: object) -> str:
    if in_tests in ("killed", "unviable"):
        return str(in_tests)
    if in_tests in ("passed", "same") and in_search is None:
        return "unwitnessed"  # The audit stopped before its search, so it is listed as unsearched.
    if {in_tests, in_search} & {None, "no-memory"}:
        return "not-run"
    if in_search == "witnessed":
        return "witnessed"
    outcomes = {"passed": "unwitnessed", "unviable": "unviable", "same": "equivalent"}
    return next((status for each, status in outcomes.items() if each in (in_tests, in_search)), "unreached")


def scores(verdicts: Sequence[EditResult], controls: Sequence[EditResult]) -> dict[str, Any]:
    """The fields of `PytestAudit` that are computed from the mutants' results."""
    total = _rate(verdicts)
    edits = sorted(verdicts, key=lambda each: (each.file, each.line, each.id))
    families = {family: _rate([each for each in verdicts if each.family == family]) for family in FAMILIES}
    files = {file: _rate(list(some)) for file, some in itertools.groupby(edits, key=lambda each: each.file)}
    tried = [each for each in controls if each.status not in ("not-run", "unreached", "unviable")]
    return {
        "mutants": len(verdicts),
        "funnel": {name: sum(each.status == name for each in verdicts) for name in CLASSES},
        "scored": total.scored,
        "detected": total.detected,
        "detection": total.detected / total.scored if total.scored else None,
        "not_run": sum(each.is_unjudged for each in verdicts),
        "unsearched": [each.id for each in edits if each.is_unsearched],
        "bounds": bounds_of(verdicts),
        "families": {family: each for family, each in families.items() if each.scored},
        "harmless": HarmlessResults(
            len(tried), sum(each.witness is not None for each in tried), list(controls)
        ),
        "false_rejections": [
            RejectedRewrite(e.id, e.killed_by) for e in tried if e.killed_by and not e.witness
        ],
        "edits": edits,
        "files": files,
    }


def fair_sample(pieces: Iterable[Sequence[EditResult]], started: Container[str]) -> FairSample:
    """Score each piece's mutants up to the last whose id is in `started`.

    Whether a mutant is started depends only on those before it. Whether it is finished depends on its class.
    """
    sample: list[EditResult] = []
    for piece in pieces:
        sample += piece[: max((at + 1 for at, each in enumerate(piece) if each.id in started), default=0)]
    total, unjudged = _rate(sample), sum(each.is_unjudged for each in sample)
    return FairSample(len(sample), total.scored, total.detected, unjudged, bounds_of(sample))


def _rate(edits: Sequence[EditResult]) -> FamilyRate:
    killed = sum(each.status == "killed" for each in edits)
    return FamilyRate(killed + sum(each.status == "witnessed" for each in edits), killed)


def described(call: VariedCall) -> str:
    """A varied call as text, such as `rms_norm(x=float32[3, 17])`."""
    return f"{call['name']}({', '.join(map(_argument, call['arguments']))})"


def _argument(argument: Argument) -> str:
    name = key_of(argument)
    if "type" in argument:
        return f"{name}=torch.{argument['type']}"
    if "constant" in argument:
        return f"{name}={argument['constant'][1]}"
    if "device" in argument:
        return f"{name}=device"
    if "shape" not in argument:
        return f"{name}={argument.get('items', argument.get('value'))!r}"
    kind, *bounds = argument["draw"]
    if kind == "given":
        values = ", ".join(map(str, bounds[:_SHOWN_VALUES])) + ", ..." * (len(bounds) > _SHOWN_VALUES)
        return f"{name}={argument['dtype']}{argument['shape']} {{{values}}}"
    if kind == "full":
        kind, bounds = f"all {bounds[0]:g}", []
    words = [
        f"{argument['dtype']}[{', '.join(map(str, argument['shape']))}]",
        f"in [{bounds[0]:g}, {bounds[1]:g})" if bounds else kind * (kind != "normal"),
        f"* {argument['scale']:.3g}" * (argument["scale"] != 1),
        f"{argument['offset']:+g}" * (argument["offset"] != 0),
        *argument["then"],
        "strided" * bool(argument["strides"]),
    ]
    return f"{name}={' '.join(filter(None, words))}"
