"""The program: its commands, and the exit code of each error."""

import gc
import sys
from collections.abc import Callable
from typing import Annotated

import typer

from kernelmut import __version__
from kernelmut.cli import options
from kernelmut.cli.commands.audit import audit
from kernelmut.cli.commands.catalogue import list_catalogue
from kernelmut.cli.commands.cheats import cheats
from kernelmut.cli.commands.check import check
from kernelmut.cli.commands.doctor import doctor
from kernelmut.cli.commands.init import init
from kernelmut.cli.commands.ladder import ladder
from kernelmut.cli.commands.league import compare, league
from kernelmut.cli.commands.mend import mend
from kernelmut.cli.commands.mutant import replay, show_mutant
from kernelmut.cli.commands.mutate import mutate
from kernelmut.cli.commands.referee import referee
from kernelmut.cli.commands.report import report
from kernelmut.cli.commands.run import merge, run
from kernelmut.cli.commands.synth import synth
from kernelmut.cli.commands.tolerance import calibrate, tolerance
from kernelmut.cli.group import Commands
from kernelmut.cli.output import complain
from kernelmut.errors import InputError, KernelmutError
from kernelmut.support.files import DISK_FULL
from kernelmut.support.interrupts import interrupted_by_termination

# In the order of `--help`.
_COMMANDS: dict[str, Callable[..., None]] = {
    "list": list_catalogue,
    "mutate": mutate,
    "run": run,
    "merge": merge,
    "audit": audit,
    "league": league,
    "compare": compare,
    "check": check,
    "cheats": cheats,
    "init": init,
    "synth": synth,
    "ladder": ladder,
    "tolerance": tolerance,
    "calibrate": calibrate,
    "referee": referee,
    "mend": mend,
    "report": report,
    "show": show_mutant,
    "replay": replay,
    "doctor": doctor,
}

app = typer.Typer(
    cls=Commands, no_args_is_help=True, pretty_exceptions_enable=False, rich_markup_mode="markdown"
)
for name, command in _COMMANDS.items():
    app.command(name)(command)


def main() -> None:
    # Syntax trees and matrices are many objects in few cycles, which the default scans again and again.
    gc.set_threshold(1_000_000)
    try:
        with interrupted_by_termination():
            app(prog_name="kernelmut")
    except KernelmutError as error:
        complain(str(error))
        sys.exit(error.exit_code)
    except OSError as error:
        if error.errno not in DISK_FULL:
            raise
        complain(f"cannot write {error.filename or 'a file or the output'}: {error.strerror}")
        sys.exit(InputError.exit_code)
    finally:
        # Nor is there any need to scan them on the way out.
        gc.freeze()


def _print_version(asked: bool) -> None:
    if asked:
        print(__version__)
        raise typer.Exit


@app.callback()
def _root(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, help="Print the version.")
    ] = False,
    no_settings: options.NoSettings = False,
) -> None:
    """Measure how good a correctness check for GPU kernels is."""
