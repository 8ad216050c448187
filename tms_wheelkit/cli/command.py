"""The decorator that declares a command. It adds flags from the table of settings, and prints the result."""

import os
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cache, partial
from pathlib import Path
from typing import Any

import click

from tms_wheelkit.cli.help import CommandWithHelp
from tms_wheelkit.cli.output import FORMATS, print_report
from tms_wheelkit.errors import WheelkitError
from tms_wheelkit.report.model import Report
from tms_wheelkit.report.remedies import BuildFromSource, describe_remedy
from tms_wheelkit.settings import sources
from tms_wheelkit.settings.keys import KEYS, SettingKey, Settings, key_named, merge_settings
from tms_wheelkit.settings.machine_file import with_machine
from tms_wheelkit.urls import redacted

CommandFunction = Callable[..., Report | int | None]


def command(
    name: str, *, examples: Sequence[str], common: str = "", formats: Sequence[str] = FORMATS
) -> Callable[[CommandFunction], Callable[[], click.Command]]:
    """Return a decorator that declares a command.

    The decorated function takes `settings`, its own click parameters, and `output_format` if it has `formats`.
    It either returns a Report, which is then printed, or prints its own result and returns the exit code.
    A command with many options lists those that `-h` shows in `common`, separated by spaces.

    The function is replaced by one that creates the click command, so a run creates only the flags that it needs.
    """

    def create(function: CommandFunction) -> click.Command:
        """Return the click command for the function, with a flag for each setting that the command takes."""
        keys = [key for key in KEYS.values() if name in key.commands.split()]

        def run(config: Path | None, **parameters: Any) -> Report | int:
            """Call the function with the merged settings, print any report, and return that or the exit code."""
            flags = {}
            for key in keys:
                raw = parameters.pop(key.attribute)
                if raw not in (None, (), False):
                    flags[key.attribute] = raw
            result = function(settings=_read_settings(flags, config, parameters), **parameters)
            if isinstance(result, Report):
                _add_flags_to_fix(result.error, flags, config)
                print_report(result, parameters["output_format"])
            return result or 0

        created = click.command(name, cls=CommandWithHelp, examples=examples, common=common.split())(function)
        created.callback = run
        created.params += [_setting_option(key, name) for key in keys]
        if formats:
            created.params.append(_format_option(formats))
        # A command with no settings accepts --config like the others, but its help does not offer it.
        created.params.append(_config_option(hidden=not keys))
        return created

    return lambda function: cache(partial(create, function))


def _add_flags_to_fix(error: WheelkitError | None, flags: dict[str, Any], config: Path | None) -> None:
    """If the error's fix is a `build` command for another source, add this run's flags to that command."""
    if not error or not error.fix or not isinstance(error.remedy, BuildFromSource):
        return
    words = [f"--config={config}"] if config else []
    for attribute, raw in flags.items():
        flag = f"--{key_named(attribute).name}"
        values = raw if isinstance(raw, tuple) else [raw]
        for value in values:
            words.append(flag)
            if value is not True:
                words.append(value)
    with_flags = replace(error.remedy, flags=tuple(words))
    error.fix = redacted(error.fix.replace(describe_remedy(error.remedy), describe_remedy(with_flags)))
    error.remedy = with_flags


def _read_settings(flags: dict[str, object], config: Path | None, parameters: dict[str, Any]) -> Settings:
    """Combine the flags, the variables and the settings file.

    The file is --config, or the pyproject.toml of the `source` parameter, or that of the working directory.
    """
    settings = merge_settings(sources.from_environment(os.environ), with_machine(sources.from_flags(flags)))
    if config:
        return sources.with_settings_file(settings, config)
    if "sources" in parameters:  # build reads the file of each source itself
        return settings
    return sources.with_project_settings(settings, Path(parameters.get("source") or "."))


def _setting_option(key: SettingKey[Any], command_name: str) -> click.Option:
    """Return the click option for a setting. It leaves the value as text, which the setting's reader parses."""
    flags = key.flags or [f"--{key.name}"]
    names = [*flags, key.attribute]
    if key.reader.default is False:
        return click.Option(names, is_flag=True, help=key.help_for(command_name))
    choices = key.reader.choices

    def complete(context: click.Context, parameter: click.Parameter, typed: str) -> list[str]:
        """Return the choices that start with the typed text, for shell completion."""
        return [choice for choice in choices if choice.startswith(typed)]

    return click.Option(
        names,
        type=click.Path() if key.metavar in ("DIR", "FILE") else str,  # for shell completion
        multiple=key.reader.repeatable,
        metavar="|".join(choices) or key.metavar,
        help=key.help_for(command_name),
        shell_complete=complete if choices else None,
    )


def _format_option(formats: Sequence[str]) -> click.Option:
    """Return the --format option. The first of `formats` is its default."""
    return click.Option(
        ["--format", "output_format"],
        type=click.Choice(formats, case_sensitive=False),
        default=formats[0],
        help="How to print the result.",
    )


def _config_option(*, hidden: bool) -> click.Option:
    """Return the --config option."""
    return click.Option(
        ["--config"],
        type=click.Path(path_type=Path),
        metavar="FILE",
        hidden=hidden,
        help="Read settings from FILE instead of pyproject.toml.",
    )
