"""Write `docs/options.md`, the reference of commands and options, from their declarations."""

from collections import Counter
from collections.abc import Iterator
from typing import Any

import typer

from kernelmut.cli.main import COMMANDS, app

_LEAST_SHARING = 3
"""An option that at least this many commands declare identically is listed once, as shared."""


def options_page() -> str:
    """The page, as Markdown."""
    group: Any = typer.main.get_command(app)
    entries = {name: entry for own in COMMANDS.values() for name, entry in own.items()}
    lines = {name: list(map(_line, group.commands[name].params)) for name in entries}
    uses = Counter(line for own in lines.values() for line in own)
    shared = [line for line, commands in uses.items() if commands >= _LEAST_SHARING]

    def blocks() -> Iterator[str]:
        yield "<!-- Written by `scripts/reference`, from the commands' declarations. -->"
        yield "# Commands and options"
        yield "## Shared options"
        yield _list(shared)
        for name, entry in entries.items():
            yield f"## {name}"
            yield str(entry.function.__doc__)
            yield f"```text\nkernelmut {name} {entry.example}\n```"
            yield _list([line for line in lines[name] if line not in shared])
            also = [f"`{usage.split()[0]}`" for usage, _ in filter(shared.__contains__, lines[name])]
            yield f"Shared: {', '.join(also)}." * bool(also)

    return "\n\n".join(filter(None, blocks())) + "\n"


def _line(parameter: Any) -> tuple[str, str]:
    """How an option or an argument is typed, and what it means."""
    if parameter.param_type_name == "argument":
        return parameter.metavar or parameter.name.upper(), parameter.help or ""
    usage = " ".join(filter(None, [" / ".join(parameter.opts), parameter.metavar]))
    has_default = parameter.default not in (None, False) and not parameter.required
    return usage, (parameter.help or "") + f" By default {parameter.default}." * has_default


def _list(lines: list[tuple[str, str]]) -> str:
    return "\n".join(f"- `{usage}`" + f": {meaning}" * bool(meaning) for usage, meaning in lines)


if __name__ == "__main__":
    print(options_page(), end="")
