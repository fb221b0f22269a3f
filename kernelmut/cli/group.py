"""Behaviour that all commands share: settings, completion, safe output streams and handling of Ctrl-C."""

import functools
from typing import Any

from typer.core import TyperGroup

from kernelmut.cli.clashes import clashing
from kernelmut.cli.endings import this_command
from kernelmut.cli.help import without_types
from kernelmut.cli.output import note, prepare_streams
from kernelmut.cli.parameters import Parameter, parameters_of
from kernelmut.cli.settings import Settings, as_typed, find_settings
from kernelmut.cli.views.layout import printable
from kernelmut.errors import IncompleteError, folded


class Commands(TyperGroup):
    """The group of all commands. Typer's classes differ between its versions, so they are typed as `Any`."""

    def main(self, *arguments: Any, **options: Any) -> Any:
        prepare_streams()
        return super().main(*arguments, **options)

    def get_params(self, ctx: Any) -> list[Any]:
        return without_types(super().get_params(ctx))

    def get_command(self, ctx: Any, cmd_name: str) -> Any:
        return super().get_command(ctx, folded(cmd_name))

    def resolve_command(self, ctx: Any, args: list[str]) -> Any:
        name, command, rest = super().resolve_command(ctx, args)
        if name is None:
            return name, command, rest
        name = folded(name)
        # Typer sets `resilient_parsing` during shell completion.
        if ctx.resilient_parsing:
            for parameter in parameters_of(name, command):
                parameter.declared._custom_shell_complete = functools.partial(_completions, parameter)
        elif "--help" not in rest and not ctx.params.get("no_settings"):
            defaults = self._defaults(ctx, name, rest)
            ctx.default_map = {name: {parameter.name: value for parameter, value in defaults.items()}}
            # Older versions of Typer ignore `default_map` for an argument that takes many values.
            many = [value for each, value in defaults.items() if each.is_list and not each.is_option]
            rest = [*(word for value in many for word in value), *rest]
        return name, command, rest

    def invoke(self, ctx: Any) -> Any:
        try:
            return super().invoke(ctx)
        except KeyboardInterrupt:
            raise IncompleteError(f"it was interrupted. To go on, run: {this_command()}") from None
        except IncompleteError as error:
            # The API says what it has saved, and only the command line knows the command.
            if isinstance(error.__context__, KeyboardInterrupt):
                raise IncompleteError(f"{error}. Run: {this_command()}") from None
            raise
        except Exception as error:
            # A usage error quotes the command line, which may hold a file name with control characters.
            if isinstance(message := vars(error).get("message"), str):
                vars(error)["message"] = printable(message)
            raise

    def _defaults(self, context: Any, name: str, arguments: list[str]) -> dict[Parameter, Any]:
        if not (path := find_settings()):
            return {}
        commands = {each: parameters_of(each, command) for each, command in self.commands.items()}
        parsed = self.commands[name].make_context(name, list(arguments), context, resilient_parsing=True)
        typed = {each.key: parsed.params.get(each.name) for each in commands[name] if _is_given(each, parsed)}
        settings = Settings(path, commands)
        defaults = settings.defaults(name, typed, parsed)
        settled = {each.key: value for each, value in defaults.items()}
        left_out = clashing(name, typed, settled, targets_have_a_suite=settings.targets_have_a_suite(name))
        defaults = {each: value for each, value in defaults.items() if each.key not in left_out}
        if words := as_typed(defaults):
            note(f"from {path}: {words}")
        return defaults


def _is_given(parameter: Parameter, context: Any) -> bool:
    if not parameter.is_option:
        return bool(context.params.get(parameter.name))
    return getattr(context.get_parameter_source(parameter.name), "name", "") == "COMMANDLINE"


def _completions(parameter: Parameter, _context: Any, _declared: Any, start: str) -> list[str]:
    """The known values that begin with `start`. If there are none, the shell offers file names."""
    return [name for name in parameter.known_values() if folded(name).startswith(folded(start))]
