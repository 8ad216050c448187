"""The commands. A command's docstring is its help text.

Each imports the code that does its work only when it runs, so that the other commands start quickly.
"""

import json
import os
import shlex
from collections import Counter
from dataclasses import replace
from pathlib import Path

import click

from tms_wheelkit import cache as store
from tms_wheelkit import progress
from tms_wheelkit.cli.command import command
from tms_wheelkit.cli.output import paint, print_json, print_report, print_result
from tms_wheelkit.errors import Interrupted, SettingsError
from tms_wheelkit.report.model import Report
from tms_wheelkit.report.render import github_annotation
from tms_wheelkit.report.text import counted, escape_control_characters, human_size
from tms_wheelkit.settings.keys import Settings
from tms_wheelkit.settings.values import duration


@command(
    "build",
    common="arch gpu cuda python torch requirement output-dir",
    examples=[
        "tms-wheelkit build --arch aarch64 --cuda 13.0",
        "tms-wheelkit build gsplat==1.5.3 --arch aarch64 --gpu spark",
        "tms-wheelkit build -r requirements.txt --gpu spark --python 3.12",
        "tms-wheelkit build git+https://example.com/demo.git@v1.0 --patch arm.patch",
        "tms-wheelkit build demo-1.0.tar.gz --arch aarch64,x86_64 --python 3.12,3.13 --gpu gh200",
        "tms-wheelkit build --cuda 12.8,13.0 --merge-cuda --env 'DEMO_CUDA_MAJOR={cuda_major}'",
    ],
)
@click.argument("sources", metavar="[SOURCE]...", nargs=-1, type=click.Path())
@click.option("-v", "--verbose", is_flag=True, help="On a terminal, show the build's whole log.")
@click.option("-q", "--quiet", is_flag=True, help="Print only the result.")
def build(
    sources: tuple[str, ...], verbose: bool, quiet: bool, settings: Settings, output_format: str
) -> Report:
    """Build, repair and verify wheels.

    SOURCE is a project directory (default: this one), an sdist, a published package such as gsplat==1.5.3, or
    git+URL@REF. It is never changed.
    """
    from tms_wheelkit.builder.run import run_build_command

    listener = click.get_current_context().obj
    if verbose and quiet:
        raise SettingsError("--verbose and --quiet contradict each other", fix="leave one out")
    if verbose:
        listener.shows_log = True
    with progress.listening(progress.Listener() if quiet else listener):
        report = run_build_command(sources, settings)
    if isinstance(report.error, Interrupted) and listener.count.is_under_way:
        message = f"interrupted after compiling {listener.count}"
        return replace(report, error=Interrupted(message, fix=report.error.fix))
    return report


@command(
    "repair",
    common="output-dir cuda lib-dir exclude keep-gpu strip dry-run",
    examples=[
        "tms-wheelkit repair dist/*.whl -o wheelhouse",
        "tms-wheelkit repair dist --lib-dir /opt/acl/lib --dry-run",
        "tms-wheelkit repair dist --keep-gpu gh200,gb200 --strip",
    ],
)
@click.argument("wheels", metavar="WHEEL...", nargs=-1, required=True, type=click.Path())
def repair(wheels: tuple[str, ...], settings: Settings, output_format: str) -> Report:
    """Make wheels load NVIDIA's libraries from pip's packages, and verify them.

    WHEEL is a wheel, a directory of wheels, or a published release such as demo==1.0. It is never changed.
    """
    from tms_wheelkit.repair.run import repair_wheels

    return repair_wheels(wheels, settings)


@command(
    "verify",
    common="gpu arch python requirement venv load baseline",
    examples=[
        "tms-wheelkit verify wheelhouse --gpu gh200,gb10",
        "tms-wheelkit verify -r requirements.txt --arch aarch64 --gpu spark",
        "tms-wheelkit verify --venv .venv --gpu native",
        "tms-wheelkit verify torch-memory-saver==0.0.10 --format json",
        "tms-wheelkit verify wheelhouse --baseline demo --format markdown",
    ],
)
@click.argument("wheels", metavar="[WHEEL]...", nargs=-1, type=click.Path())
def verify(wheels: tuple[str, ...], settings: Settings, output_format: str) -> Report:
    """Check that wheels will install, load and run on their target.

    WHEEL is a wheel, a directory of wheels, or a published release such as torch or 'torch<2.12'.
    """
    from tms_wheelkit.verify.run import verify_wheels

    return verify_wheels(wheels, settings)


@command(
    "show",
    common="arch python format",
    examples=[
        "tms-wheelkit show wheelhouse/demo-*.whl",
        "tms-wheelkit show wheelhouse/demo-*.whl --format markdown",
        "tms-wheelkit show torchvision --arch aarch64",
    ],
)
@click.argument("wheel", type=click.Path())
def show(wheel: str, settings: Settings, output_format: str) -> None:
    """Show what a wheel holds and needs: load graph, GPUs and sizes.

    WHEEL is a wheel, or a published release such as torchvision.
    """
    from tms_wheelkit.report import overview
    from tms_wheelkit.verify.views import overview_of

    found = overview_of(wheel, settings)
    if output_format == "json":
        print_json(found.to_dict())
    elif output_format == "markdown":
        print_result(overview.render_markdown(found))
    elif output_format == "github":
        plain_text = overview.render_text(found, lambda text, role: text)
        print_result(github_annotation("note", plain_text, title=Path(wheel).name))
    else:
        print_result(overview.render_text(found, paint))


@command(
    "trace",
    common="arch python format",
    examples=[
        "tms-wheelkit trace wheelhouse/demo-*.whl",
        "tms-wheelkit trace wheelhouse/demo-*.whl demo/_C.so",
    ],
)
@click.argument("wheel", type=click.Path())
@click.argument("file", required=False)
def trace(wheel: str, file: str | None, settings: Settings, output_format: str) -> int:
    """Print the library search step by step, as LD_DEBUG=libs would.

    It starts from FILE, or from each file that nothing else in the wheel needs. Paths are relative to site-packages.
    """
    from tms_wheelkit.verify.views import trace_of

    found = trace_of(wheel, file, settings)
    lines = list(found.lines())
    if output_format == "json":
        print_json(found.to_dict())
    elif output_format == "markdown":
        # An indented code block, because a file's name could close a fenced one.
        print_result("\n".join(f"    {line}" for line in lines))
    elif output_format == "github":
        print_result(
            github_annotation("note" if found.ok else "error", "\n".join(lines), title=Path(wheel).name)
        )
    else:
        print_result("\n".join(lines).rstrip())
    return 0 if found.ok else 1


@command(
    "index",
    examples=[
        "tms-wheelkit index wheelhouse -o site",
        "tms-wheelkit index wheelhouse -o site --base-url https://example.com/v1.0",
        "tms-wheelkit index --yank demo==1.0 -o site",
    ],
)
@click.argument("wheels", metavar="[WHEEL]...", nargs=-1, type=click.Path(path_type=Path))
@click.option(
    "-o",
    "--output-dir",
    "site",
    metavar="SITE",
    required=True,
    type=click.Path(path_type=Path),
    help="Directory of the index. Its contents are kept.",
)
@click.option("--base-url", metavar="URL", help="Link to the wheels below URL instead of copying them.")
@click.option(
    "--yank",
    metavar="NAME==VERSION",
    multiple=True,
    help="Mark a release as yanked, so that only an exact pin installs it. Repeatable.",
)
def index(
    wheels: tuple[Path, ...],
    site: Path,
    base_url: str | None,
    yank: tuple[str, ...],
    settings: Settings,
    output_format: str,
) -> Report | None:
    """Write or extend a static package index, for pip and uv.

    WHEEL is a wheel or a directory of wheels. A published wheel is never replaced.
    """
    from tms_wheelkit.publish.run import index_report, index_wheels

    if not wheels and not yank:
        raise click.UsageError("name a wheel, a directory of wheels, or a release to --yank")
    outcomes = index_wheels(wheels, site, base_url, yank)
    if output_format != "text":
        return index_report(outcomes)
    for outcome in outcomes:
        print_result(escape_control_characters(str(outcome)))
    count = Counter(outcome.action for outcome in outcomes)
    if wheels:
        total = f"Added {counted(count['add'], 'wheel')} and skipped {count['skip']:,}"
        print_result(escape_control_characters(f"{total}. The front page is {site / 'index.html'}"))
    return None


@command(
    "scan",
    examples=[
        "tms-wheelkit scan",
        "tms-wheelkit scan moolib-0.0.9b0.tar.gz",
        "tms-wheelkit scan --strict --ignore 'x86-intrinsic:third_party/*'",
    ],
)
@click.argument("source", type=click.Path(path_type=Path), default=".")
def scan(settings: Settings, output_format: str, source: Path) -> Report:
    """Find what will break on aarch64, before compiling.

    SOURCE is a project directory, an sdist or one file. Nothing in it is run.
    """
    from tms_wheelkit.scan.run import scan_source

    report = scan_source(source, settings)
    if output_format == "github" and source.is_dir():
        # GitHub needs an annotation's path to be relative to the working directory.
        return _with_path_prefix(report, Path(os.path.relpath(source)))
    return report


def _with_path_prefix(report: Report, directory: Path) -> Report:
    """Return the report with `directory` put in front of each finding's file."""
    findings = []
    for finding in report.findings:
        if finding.file:
            finding = replace(finding, file=(directory / finding.file).as_posix())
        findings.append(finding)
    return replace(report, findings=tuple(findings))


@command("doctor", examples=["tms-wheelkit doctor", "tms-wheelkit doctor --interpreter .venv --format json"])
@click.option(
    "--interpreter",
    type=click.Path(),
    help="Python or environment to examine (default: the active one, or python on PATH).",
)
def doctor(settings: Settings, output_format: str, interpreter: str | None) -> int:
    """Diagnose this machine's CUDA, compiler, driver and Python packages.

    Each problem comes with the command that fixes it. Nothing is changed or downloaded.
    """
    from tms_wheelkit.doctor import render
    from tms_wheelkit.doctor.checks import diagnose
    from tms_wheelkit.doctor.host import Host
    from tms_wheelkit.doctor.machine import examine_machine

    machine = examine_machine(Host(), interpreter)
    report = diagnose(machine)
    if output_format == "json":
        print_json(render.to_dict(machine, report))
    elif output_format == "markdown":
        print_result(render.render_markdown(machine, report))
    elif output_format == "github":
        print_report(report, output_format)
    else:
        print_result(render.render_text(machine, report, paint))
    return report.exit_code


@command(
    "env",
    common="cuda arch env",
    examples=['eval "$(tms-wheelkit env --cuda 13.0)" && pip install .'],
    formats=(),
)
def env(settings: Settings) -> None:
    """Print export lines for a working CUDA build environment.

    The toolkit is assembled in the cache, with the libraries that the project in this directory uses. The lines
    work in bash, zsh and fish.
    """
    from tms_wheelkit.doctor.build_environment import export_lines

    # Print bytes, so that a path reaches the shell unchanged whatever the locale.
    print_result(os.fsencode("\n".join(export_lines(settings, Path()))))


@command(
    "matrix",
    common="arch cuda python torch native-arm shards skip-published",
    examples=[
        "tms-wheelkit matrix --arch aarch64,x86_64 --cuda 12.8,13.0 --native-arm",
        "tms-wheelkit matrix packages.txt --skip-published https://example.com/whl/",
        'echo "matrix=$(tms-wheelkit matrix)" >> "$GITHUB_OUTPUT"',
    ],
    formats=("json",),
)
@click.argument("source", default=".", type=click.Path(exists=True, path_type=Path))
# These two are for the action's inputs publishes-to and skip-published.
@click.option("--publishes-to", hidden=True)
@click.option("--only-missing", type=bool, default=False, hidden=True)
def matrix(
    source: Path, publishes_to: str | None, only_missing: bool, settings: Settings, output_format: str
) -> None:
    """Print the configured builds as a GitHub Actions matrix, on one line.

    SOURCE is a project directory, an sdist, or a .txt file with a package to build on each line.
    """
    from tms_wheelkit.ci.matrix import github_matrix, planned_builds, unpublished_builds
    from tms_wheelkit.ci.preflight import builds_to_publish
    from tms_wheelkit.publish.published import lookup_at
    from tms_wheelkit.session import open_session

    builds = planned_builds(source, settings, reads_project=bool(publishes_to or settings.skip_published))
    if publishes_to:
        builds = builds_to_publish(builds, publishes_to, skip_published=only_missing)
    if settings.skip_published:
        with open_session(settings) as session:
            builds = unpublished_builds(builds, lookup_at(settings.skip_published, session))
    print_result(json.dumps(github_matrix(builds, settings.shards)))


@command(
    "init",
    common="uses publish arch gpu cuda python torch native-arm",
    examples=[
        "tms-wheelkit init",
        "tms-wheelkit init --cuda 12.8 --native-arm --uses OWNER/NAME@TAG",
        "tms-wheelkit init --torch 2.10,2.11 --publish github",
        "tms-wheelkit init packages.txt --gpu spark --python 3.12 --publish github",
    ],
    formats=(),
)
@click.argument("source", default=".", type=click.Path(exists=True, path_type=Path))
@click.option(
    "--uses",
    metavar="OWNER/NAME@REF",
    help="GitHub repository to take tms-wheelkit from. The default is the one it was installed from.",
)
@click.option(
    "--publish",
    type=click.Choice(["pypi", "github"], case_sensitive=False),
    help="Where to publish each tagged version. github makes a release, with an index on Pages.",
)
def init(source: Path, uses: str | None, publish: str | None, settings: Settings) -> None:
    """Write settings and a release workflow into a project.

    SOURCE is a project directory, or a .txt file with a package to build on each line. Nothing is overwritten.
    """
    from tms_wheelkit.ci.github import PAGES_SETUP_FIX
    from tms_wheelkit.ci.init import init_project
    from tms_wheelkit.ci.origin import ToolOrigin, installed_origin

    origin = ToolOrigin.parse(uses) if uses else installed_origin()
    settings_file, workflow = init_project(source, settings, origin, publish)
    for outcome in (settings_file, workflow):
        verb = "Wrote" if outcome.written else "Kept"
        note = f": {outcome.note}" if outcome.note else ""
        print_result(escape_control_characters(f"{verb} {outcome.path}{note}"))
    if workflow.written and not publish:
        print_result(
            "The workflow builds, and publishes nothing. For one that does, delete it and add --publish."
        )
    if workflow.written and origin:
        print_result(f"The workflow takes tms-wheelkit from {origin.repository} at {origin.ref}.")
    if workflow.written and publish == "github":
        print_result(f"Before the first tag, {PAGES_SETUP_FIX}")
    if source == Path():
        next_step = "build --dry-run"
    elif source.is_dir():
        next_step = f"build --dry-run in {source}"
    else:
        next_step = shlex.join(["matrix", str(source), "--config", str(settings_file.path)])
    print_result(escape_control_characters(f"Next: tms-wheelkit {next_step}"))


def cache() -> click.Group:
    """Return the group of `cache` subcommands."""
    return click.Group(
        "cache",
        [info(), clean()],
        help="Show or free the cache. TMS_WHEELKIT_CACHE_DIR moves it.",
        epilog="\b\nExamples:\n  tms-wheelkit cache info\n  tms-wheelkit cache clean",
    )


@command("info", examples=["tms-wheelkit cache info"], formats=("text", "json"))
def info(settings: Settings, output_format: str) -> None:
    """Show where the cache is and what fills it."""
    sizes = store.sizes()
    total = sum(sizes.values())
    if output_format == "json":
        print_json({"format": 1, "path": str(store.location()), "size": total, "sections": sizes})
        return
    print_result(str(store.location()))
    for name, size in [*sizes.items(), ("total", total)]:
        print_result(f"  {name:20} {human_size(size):>10}")


@command(
    "clean", examples=["tms-wheelkit cache clean", "tms-wheelkit cache clean --older-than 30d"], formats=()
)
@click.option(
    "--older-than",
    metavar="AGE",
    help="Delete only what has been unused for this long, such as 30d, 2w or 12h.",
)
def clean(settings: Settings, older_than: str | None) -> None:
    """Delete what is in the cache. Later runs download what they need again."""
    freed = store.clean(None if older_than is None else duration(older_than))
    print_result(f"Freed {human_size(freed)} in {store.location()}")
    for wheel in store.undelivered_wheels():
        print_result(
            f"Kept {wheel}, which a build could not deliver. Delete its directory when you no longer need it."
        )
