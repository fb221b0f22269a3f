"""The `audit` command, given protocols."""

import dataclasses
import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

import typer
from rich.console import RenderableType

from kernelmut import api
from kernelmut.api.arguments import require_current
from kernelmut.api.audit import AuditResult
from kernelmut.cli import options
from kernelmut.cli.endings import hint, require_finished, unless_stopped
from kernelmut.cli.gates import Gates, baseline_for, require_gates
from kernelmut.cli.option_groups import CensusOptions, RunOptions
from kernelmut.cli.options import WORKING_MATRIX
from kernelmut.cli.output import note, show
from kernelmut.cli.own_kernel import OwnKernel, require_no_certain_bug
from kernelmut.cli.views.audit import audit_view
from kernelmut.cli.views.layout import next_step
from kernelmut.errors import IncompleteError, InputError, folded, match_name
from kernelmut.spec.protocols.protocol_file import built_in_files
from kernelmut.support.languages import language_named
from kernelmut.support.words import wide_bounds

_USUAL_TOLERANCES = (1e-5, 1e-4, 1e-3, 1e-2, 1e-1)


@dataclass(frozen=True)
class ProtocolOptions:
    """Which protocols to score, and how."""

    protocol: options.Protocols = None
    problem: options.Problems = None
    language: options.Language = None
    against: Annotated[
        str | None,
        typer.Option(
            metavar="NAME", help="The protocol to compare the others with. By default the first --protocol."
        ),
    ] = None
    witness: Annotated[
        str,
        typer.Option(
            metavar="oracle|paper",
            help="What proves a fault real: the fp64 oracle, or the paper's allclose at 1e-2.",
        ),
    ] = "oracle"
    atol: options.Atol = None
    rtol: options.Rtol = None
    reference_tf32: options.ReferenceTf32 = None

    def rescoring(self) -> dict[str, Any]:
        """The settings that replace the protocols' own."""
        return {"atol": self.atol, "rtol": self.rtol, "reference_tf32": self.reference_tf32}


def audit_protocols(
    targets: Sequence[str],
    matrix: Path | None,
    scoring: ProtocolOptions,
    own_kernel: OwnKernel,
    gates: Gates,
    running: RunOptions,
    census: CensusOptions,
    *,
    as_json: bool,
) -> None:
    """Measure the targets' missing results, print each protocol's score, and apply the CI gates."""
    own_kernel.require_a_target(targets)
    usual = own_kernel.usual_protocol(targets)
    protocols = scoring.protocol or ([usual] if usual else None)
    if not protocols:
        raise InputError("name a protocol to audit, as in --protocol kernelbench-official")
    match_name("witness definition", scoring.witness, ("oracle", "paper"))
    language_named(scoring.language)
    baseline = baseline_for(gates.baseline, protocols)
    ran = None
    if targets:
        matrix = matrix or WORKING_MATRIX
        settings = running.keywords() | census.keywords() | scoring.rescoring()
        to_run = [*protocols, *([scoring.against] if scoring.against else [])]
        ran = own_kernel.run(targets, matrix, protocols=to_run, alone=True, **settings)
    elif running.selects_mutants or census.selects_mutants:
        raise InputError(
            "--rule, --family, --sample, --per-problem and --shard choose what to run, so they need a target"
        )
    score = functools.partial(
        api.audit,
        protocols,
        matrix=matrix,
        problems=scoring.problem or (ran.run.problems if ran else ()),
        language=scoring.language,
        witness=scoring.witness,
        against=scoring.against,
    )
    result = score(**scoring.rescoring())
    if (
        own_kernel.example
        and not (scoring.protocol or result.what_if)
        and (looser := _usable_tolerance(result))
    ):
        note(f"{usual} rejects your correct kernel, so it is scored with atol and rtol of {looser:g}")
        result = score(atol=looser, rtol=looser)
    result = dataclasses.replace(result, run=ran.run if ran else None)
    view = [*audit_view(result), _next_step(result, protocols[0], matrix, scoring.language)]
    show(result, as_json, unless_stopped(view, result.run))
    if ran:
        require_finished(ran)
        require_no_certain_bug(ran)
    require_current(result.matrix.failures, result.matrix.outdated)
    require_gates(result.protocols, result.matrix, baseline, gates.fail_under)
    if not any(rate.scored for each in result.protocols for rate in (each, *each.other_faults.values())):
        raise IncompleteError("no fault was scored")


def _usable_tolerance(result: AuditResult) -> float | None:
    """The tolerance that an author would give a test which rejects the original, if a usual one would do.

    TF32 products and quantised codes need one. It is a power of ten, so that it stays the same between runs.
    """
    rejected = result.protocols[0].falsely_rejected
    needed = [each.tolerance_needed or math.inf for each in rejected if each.kind == "original"]
    return next((each for each in _USUAL_TOLERANCES if needed and max(needed) <= each), None)


def _next_step(
    result: AuditResult, protocol: str, matrix: Path | None, language: str | None
) -> RenderableType:
    first = result.protocols[0]
    # `show` cannot rescore a protocol.
    if first.misses and not result.what_if:
        own = [] if folded(protocol) in built_in_files() else ["--protocol", protocol]
        return hint("show", first.misses[0].id, *own, matrix=matrix)
    if not result.run and first.unmeasured and (not first.scored or wide_bounds(first.bounds)):
        return next_step("name a target, to run this protocol's cells")
    return hint("league", matrix=matrix, language=language)
