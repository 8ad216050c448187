"""`tms-wheelkit env`."""

import os
from pathlib import Path

import click

from tms_wheelkit.cli.frame import command
from tms_wheelkit.settings.keys import Settings


@command("env", examples=['eval "$(tms-wheelkit env --cuda 13.0)" && pip install .'], formats=())
def env(settings: Settings) -> None:
    """Print export lines for a working CUDA build environment.

    The toolkit is put together in the cache, with the libraries that the project in this folder uses. The same
    lines serve bash, zsh and fish.
    """
    from tms_wheelkit.doctor.build_environment import export_lines

    # As bytes, so that a path reaches the shell unchanged whatever the locale.
    click.echo(os.fsencode("\n".join(export_lines(settings, Path()))))
