"""`tms-wheelkit doctor`."""

import click

from tms_wheelkit.cli.frame import command
from tms_wheelkit.cli.output import paint, print_json, print_report
from tms_wheelkit.settings.keys import Settings


@command("doctor", examples=["tms-wheelkit doctor", "tms-wheelkit doctor --interpreter .venv --format json"])
@click.option(
    "--interpreter",
    type=click.Path(),
    help="The Python, or the environment's folder, to look at. Default: the active one, else python on PATH.",
)
def doctor(settings: Settings, output_format: str, interpreter: str | None) -> int:
    """Diagnose this machine's CUDA, compiler, driver and Python packages.

    Each problem comes with the command that cures it. Nothing is changed or downloaded.
    """
    from tms_wheelkit.doctor import render
    from tms_wheelkit.doctor.checks import judge
    from tms_wheelkit.doctor.host import Host
    from tms_wheelkit.doctor.machine import examine

    machine = examine(Host(), interpreter)
    report = judge(machine)
    if output_format == "json":
        print_json(render.to_dict(machine, report))
    elif output_format == "markdown":
        click.echo(render.render_markdown(machine, report))
    elif output_format == "github":
        print_report(report, output_format)
    else:
        click.echo(render.render_text(machine, report, paint))
    return report.exit_code
