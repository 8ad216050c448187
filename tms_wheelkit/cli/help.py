"""Lay out a command's help: `-h` shows the common options on one screen, and `--help` shows all, in groups."""

from collections.abc import Iterable, Sequence
from typing import Any

import click

_EXAMPLES_IN_SHORT_HELP = 3
# The groups that follow a command's common options. Each option of such a command needs a place here.
_GROUPS = {
    "Target": "arch cuda gpu python torch machine cpu",
    "Requirements files": "requirement extra group relax skip",
    "The project's build": "env config-settings build-requires conda-packages before-build patch recipes "
    "no-recipe translate-x86",
    "Containers": "backend image engine",
    "Long compiles": "shard objects time-limit",
    "Wheel contents": "merge-cuda local-version local-label keep-gpu strip link-mode lib-dir exclude "
    "clear-execstack plat prioritized-text",
    "Checks": "test-command ignore strict deep driver-cuda max-size",
    "Package indexes": "index-url extra-index-url find-links no-index offline",
    "Other options": "jobs dry-run verbose quiet keep-build format config h help",
}
# verify writes no wheel, so for that command these options say what to check.
_CHECKS_OF_VERIFY = ("exclude", "plat", "prioritized-text")


def option_name(option: click.Option) -> str:
    """Return an option's longest name without its dashes, such as `output-dir`."""
    return max(option.opts, key=len).lstrip("-")


class CommandWithHelp(click.Command):
    """A command whose help ends with examples. If it names `common` options, `-h` shows only those."""

    def __init__(self, *args: Any, examples: Sequence[str], common: Sequence[str], **kwargs: Any) -> None:
        """`common` names the options that `-h` shows. If it is empty, `-h` is the same as `--help`."""
        super().__init__(*args, **kwargs)
        self.examples = examples
        self.common = common
        # Set explicitly, because click would cut the line short in the list of commands.
        self.short_help = (self.help or "").partition("\n")[0]
        if common:
            self.params.append(self._short_help_option())

    def get_help_option_names(self, ctx: click.Context) -> list[str]:
        """Return the names of click's own help option. click keeps the first answer, so no context may change it."""
        return ["--help"] if self.common else ["-h", "--help"]

    def _short_help_option(self) -> click.Option:
        """Return the `-h` option."""

        def show(context: click.Context, _: click.Parameter, is_given: bool) -> None:
            """Print the short help and exit, if `-h` was given."""
            if is_given and not context.resilient_parsing:
                click.echo(self._format_short_help(context))
                context.exit()

        return click.Option(
            ["-h"],
            is_flag=True,
            is_eager=True,
            expose_value=False,
            callback=show,
            help="Show only the common options and exit.",
        )

    def option_groups(self, context: click.Context) -> dict[str, list[click.Option]]:
        """Return the visible options by the heading under which `--help` lists them."""
        options = {}
        for parameter in self.get_params(context):
            if isinstance(parameter, click.Option) and not parameter.hidden:
                options[option_name(parameter)] = parameter
        if not self.common:
            return {"Options": list(options.values())}

        groups = {"Common options": [options.pop(name) for name in self.common]}
        for heading, names in _GROUPS.items():
            groups[heading] = [options[name] for name in names.split() if name in options]
        if self.name == "verify":
            groups["Checks"] += [options[name] for name in _CHECKS_OF_VERIFY]
            del groups["Wheel contents"]
        return {heading: members for heading, members in groups.items() if members}

    def format_options(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        """Write the options of `--help`, in groups under their headings."""
        for heading, options in self.option_groups(ctx).items():
            with formatter.section(heading):
                formatter.write_dl(_help_rows(options, ctx))

    def format_epilog(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        _write_examples(self.examples, formatter)

    def _format_short_help(self, context: click.Context) -> str:
        """Return the text of `-h`: the first sentence on each common option, and the first examples."""
        formatter = context.make_formatter()
        self.format_usage(context, formatter)
        self.format_help_text(context, formatter)
        rows = _help_rows(self.option_groups(context)["Common options"], context)
        with formatter.section("Common options"):
            formatter.write_dl([(flag, _first_sentence(text)) for flag, text in rows])
        _write_examples(self.examples[:_EXAMPLES_IN_SHORT_HELP], formatter)
        formatter.write_paragraph()
        formatter.write_text(f"To see all options, run: {context.command_path} --help")
        return formatter.getvalue().rstrip("\n")


def _help_rows(options: Iterable[click.Option], context: click.Context) -> list[tuple[str, str]]:
    """Return each option's flags and help text, as the two columns of the help."""
    rows = (option.get_help_record(context) for option in options)
    return [row for row in rows if row]


def _first_sentence(text: str) -> str:
    return text.partition(". ")[0].removesuffix(".") + "."


def _write_examples(examples: Iterable[str], formatter: click.HelpFormatter) -> None:
    """Write each example on one line, however long, so that it can be copied."""
    with formatter.section("Examples"):
        for example in examples:
            formatter.write(f"  {example}\n")
