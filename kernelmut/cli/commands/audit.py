"""The `audit` command, which scores either protocols or a pytest suite."""

from pathlib import Path
from typing import Annotated

import typer

from kernelmut.cli import options
from kernelmut.cli.commands.audit_protocols import ProtocolOptions, audit_protocols
from kernelmut.cli.commands.audit_pytest import SuiteOptions, audit_suite
from kernelmut.cli.gates import Gates
from kernelmut.cli.option_groups import CensusOptions, RunOptions, names_in
from kernelmut.cli.options import WORKING_MATRIX, typed_among
from kernelmut.cli.own_kernel import OwnKernel
from kernelmut.errors import InputError

_Matrix = Annotated[
    Path | None,
    typer.Option(
        "--matrix",
        "--out",
        metavar="DIR",
        help=f"The folder of results. By default the shipped census, or {WORKING_MATRIX} if given targets.",
    ),
]


def audit(
    context: typer.Context,
    *,
    targets: options.TargetsToRun = None,
    matrix: _Matrix = None,
    protocols: ProtocolOptions,
    suite: SuiteOptions,
    own_kernel: OwnKernel,
    gates: Gates,
    running: RunOptions,
    census: CensusOptions,
    json: options.Json = False,
) -> None:
    """Score a check or a pytest suite: the faults that it misses, and the correct kernels that it rejects."""
    if suite.pytest is None:
        if typed := typed_among(context, names_in(SuiteOptions)):
            raise InputError(f"{typed[0]} goes with --pytest")
        audit_protocols(targets or (), matrix, protocols, own_kernel, gates, running, census, as_json=json)
    elif typed := typed_among(context, [*names_in(ProtocolOptions), *names_in(CensusOptions), "example"]):
        raise InputError(f"{typed[0]} does not go with --pytest")
    else:
        audit_suite(targets or (), matrix, suite, own_kernel.reference, gates, running, as_json=json)
