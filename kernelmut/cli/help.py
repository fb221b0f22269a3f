"""Changes to Typer's `--help`: an example for each command, and no Python types."""

from typing import Any

from typer.core import TyperCommand


def without_types(parameters: list[Any]) -> list[Any]:
    """The same parameters, with no type such as `<bool>` to show beside a flag or an argument."""
    for each in parameters:
        if each.param_type_name == "argument" or each.is_flag:
            vars(each)["display_type_rich"] = lambda ctx: None
    return parameters


def with_example(example: str) -> type[TyperCommand]:
    """A class of command whose help ends with this command line, unwrapped so that it can be copied."""

    class Command(TyperCommand):
        def get_params(self, ctx: Any) -> list[Any]:
            return without_types(super().get_params(ctx))

        def format_help(self, ctx: Any, formatter: Any) -> None:
            super().format_help(ctx, formatter)
            formatter.write(f"Example: {example}")

    return Command
