"""The program: its commands, and the exit code of each error."""

import gc
import sys
from collections.abc import Callable
from typing import Annotated, NamedTuple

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
from kernelmut.cli.help import with_example
from kernelmut.cli.option_groups import with_option_groups
from kernelmut.cli.output import complain
from kernelmut.errors import InputError, KernelmutError
from kernelmut.support.files import DISK_FULL
from kernelmut.support.interrupts import interrupted_by_termination


class Entry(NamedTuple):
    """A command's function, and the arguments of its example in `--help`."""

    function: Callable[..., None]
    example: str


COMMANDS = {
    "If you write kernels": {
        "check": Entry(check, "candidate.py --reference problem.py"),
        "audit": Entry(audit, 'norm.py --pytest "test_norm.py"'),
        "synth": Entry(synth, "--budget 2 --out suite.json"),
        "init": Entry(init, 'ops.py:act --example "f(torch.rand(1024))"'),
        "mutate": Entry(mutate, "norm.py --family boundary"),
    },
    "If you maintain a benchmark (with audit and synth)": {
        "league": Entry(league, "-p kernelbench-official -p kernelbench-verified"),
        "compare": Entry(compare, "kernelbench-v0.1 kernelbench-verified"),
        "tolerance": Entry(tolerance, "-p kernelbench-official --problem L1/23"),
        "calibrate": Entry(calibrate, "-p kernelbench-official --out calibrated.toml"),
        "cheats": Entry(cheats, "-p kernelbench-official"),
        "referee": Entry(referee, "L3/24"),
        "ladder": Entry(ladder, "--problem L1/23 --prompts prompts.json"),
    },
    "To read results": {
        "show": Entry(show_mutant, "L1/23:c61be2de85"),
        "replay": Entry(replay, "L1/23:c61be2de85"),
        "report": Entry(report, "--out census.html"),
    },
    "To build kill matrices": {
        "run": Entry(run, "softmax --out matrix -p kernelbench-official"),
        "merge": Entry(merge, "shard-1 shard-2 --out matrix"),
        "mend": Entry(mend, "matrix"),
    },
    "About this installation": {
        "list": Entry(list_catalogue, "protocols"),
        "doctor": Entry(doctor, "--json"),
    },
}
"""The commands under the headings of `--help`."""

app = typer.Typer(
    cls=Commands, no_args_is_help=True, pretty_exceptions_enable=False, rich_markup_mode="markdown"
)
for heading, entries in COMMANDS.items():
    for name, (function, example) in entries.items():
        declare = app.command(name, cls=with_example(f"kernelmut {name} {example}"), rich_help_panel=heading)
        declare(with_option_groups(function))


def main() -> None:
    """Run the command line, and turn an expected error into one line and its exit code."""
    # Collect garbage rarely: syntax trees and matrices are many objects with few cycles, and slow to scan.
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
        # Skip the garbage collection at exit too.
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
