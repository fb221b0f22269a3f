"""The `doctor` command."""

from kernelmut import api
from kernelmut.cli import options
from kernelmut.cli.endings import DEFAULT_PROTOCOL, hint
from kernelmut.cli.output import show
from kernelmut.cli.views.doctor import diagnosis_view


def doctor(json: options.Json = False) -> None:
    """Show versions, the device, and what will not work here."""
    diagnosis = api.doctor()
    show(diagnosis, json, [*diagnosis_view(diagnosis), hint("audit", "-p", DEFAULT_PROTOCOL)])
