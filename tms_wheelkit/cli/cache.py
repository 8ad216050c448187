"""`tms-wheelkit cache`."""

import click

from tms_wheelkit import cache as store
from tms_wheelkit.cli.frame import command
from tms_wheelkit.cli.output import print_json
from tms_wheelkit.report.words import human_size
from tms_wheelkit.settings.keys import Settings


@click.group(epilog="\b\nExamples:\n  tms-wheelkit cache info\n  tms-wheelkit cache clean")
def cache() -> None:
    """Show or free the cache. TMS_WHEELKIT_CACHE_DIR moves it."""


@command("info", examples=["tms-wheelkit cache info"], formats=("text", "json"))
def info(settings: Settings, output_format: str) -> None:
    """Show where the cache is and what fills it."""
    sizes = store.sizes()
    if output_format == "json":
        print_json(
            {"format": 1, "path": str(store.location()), "size": sum(sizes.values()), "sections": sizes}
        )
        return
    click.echo(store.location())
    for name, size in [*sizes.items(), ("total", sum(sizes.values()))]:
        click.echo(f"  {name:20} {human_size(size):>10}")


@command("clean", examples=["tms-wheelkit cache clean"], formats=())
def clean(settings: Settings) -> None:
    """Delete everything in the cache. Later runs download what they need again."""
    click.echo(f"Freed {human_size(store.clean())} in {store.location()}")


cache.add_command(info)
cache.add_command(clean)
