"""The steps of action.yml, which runs `python -m tms_wheelkit.cli.action STEP`. It is not a command for users."""

import io
import json
import os
import shlex
import signal
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, redirect_stdout
from dataclasses import replace
from functools import partial
from pathlib import Path

import click

from tms_wheelkit import cache, progress
from tms_wheelkit.ci import action, job_cache
from tms_wheelkit.cli import main
from tms_wheelkit.cli.output import TerminalListener
from tms_wheelkit.report.model import Finding, Report
from tms_wheelkit.report.render import escape_markdown, render_github, render_markdown, render_text


def set_restore_outputs(inputs: action.ActionInputs) -> int:
    """Set the outputs that give the paths and keys of the caches to restore."""
    action.set_outputs({"paths": job_cache.toolchain_paths(), "key": job_cache.toolchain_key(inputs)})
    if inputs["command"] == "build":
        action.set_outputs(
            {
                "compiled-paths": job_cache.compiled_paths(),
                "compiled-prefix": job_cache.compiled_prefix(inputs),
            }
        )
    return 0


def set_save_outputs(inputs: action.ActionInputs) -> int:
    """Set the outputs that say whether, and under which key, the caches are saved.

    This is a separate step so that it still runs after a cancelled job has killed the build.
    """
    has_toolchain = "true" if job_cache.has_toolchain() else ""
    action.set_outputs({"has-toolchain": has_toolchain, "compiled-key": job_cache.compiled_key(inputs)})
    return 0


def run(inputs: action.ActionInputs) -> int:
    """Run the command that the action's inputs name, and return its exit code."""
    if inputs["command"] == "release":
        return _release(inputs)
    if inputs["command"] == "load":
        return _verify(inputs, inputs["wheels"], ["--load"], amend=_require_gpu_load)
    if inputs["command"] == "publish":
        return _publish(inputs)
    start = time.time()
    exit_code = _run_command(inputs)
    is_cached_build = inputs["command"] == "build" and inputs["cache"] == "true"
    # Only on a hosted runner: a self-hosted one may hold results that other jobs need.
    if exit_code == 0 and is_cached_build and action.is_github_hosted_runner():
        job_cache.drop_unused_results(since=start)
    return exit_code


def _release(inputs: action.ActionInputs) -> int:
    """Gather the build jobs' wheels into one directory, and verify them against the previous release."""
    from tms_wheelkit.ci.release import download_earlier_wheels, gather_release

    folder = Path(inputs["output-dir"] or "dist")
    with cache.in_use(), cache.scratch("baseline") as downloads:
        with _workflow_commands_off(), progress.listening(TerminalListener()):
            wheels = gather_release([*map(Path, inputs.wheels())], folder)
            earlier = download_earlier_wheels(
                wheels,
                inputs["publishes-to"],
                inputs.settings(),
                downloads,
                is_list=inputs.source_is_package_list,
                skip_published=inputs.skips_published,
            )
        published = [str(wheel) for wheel in earlier.same_version]
        baseline = [f"--baseline={wheel}" for wheel in earlier.baseline]
        release = "\n".join([*published, str(folder.absolute())])
        return _verify(inputs, release, baseline, amend=partial(_without_published, published))


def _verify(
    inputs: action.ActionInputs, wheels: str, flags: list[str], amend: Callable[[Report], Report]
) -> int:
    """Run `verify` with extra flags on `wheels`, which has one on each line, and return the exit code."""
    args = f"{shlex.join(flags)} {inputs['args']}"
    verify = {"command": "verify", "wheels": wheels, "output-dir": "", "args": args}
    return _run_command(action.ActionInputs({**inputs.values, **verify}), amend)


def _without_published(published: list[str], report: Report) -> Report:
    """Return the report without the published wheels. They complete the release, but cannot be changed."""
    return replace(
        report,
        wheels=tuple(wheel for wheel in report.wheels if wheel.path not in published),
        findings=tuple(found for found in report.findings if found.wheel not in published),
        skipped=tuple(each for each in report.skipped if each.wheel not in published),
    )


def _require_gpu_load(report: Report) -> Report:
    """Add an error for each wheel whose device code no GPU loaded. verify alone passes on a machine with no GPU."""
    failures = (
        Finding(
            check="load-failed",
            severity="error",
            wheel=wheel.path,
            message="no GPU of this runner loaded the wheel's device code",
            fix="check that nvidia-smi works there, and that the wheel is built for its GPU",
        )
        for wheel in report.wheels
        if wheel.gpus and not wheel.loaded_on
    )
    return replace(report, findings=(*report.findings, *failures))


def _publish(inputs: action.ActionInputs) -> int:
    """Publish the wheels as a GitHub release with an index, and print the index's address."""
    from tms_wheelkit.ci.publish import publish_on_github

    with _workflow_commands_off(), progress.listening(TerminalListener()):
        address = publish_on_github([*map(Path, inputs.wheels())])
        click.echo(f"The index is at {address}")
    action.write_summary([f"The index is at <{address}>."])
    return 0


def _run_command(
    inputs: action.ActionInputs, amend: Callable[[Report], Report] = lambda report: report
) -> int:
    """Run one command, and write its annotations, job summary and outputs. `amend` may change its report first."""
    os.environ.update(inputs.variables())
    with _workflow_commands_off():
        report, printed = _run_captured(inputs.command_line())
        if not isinstance(report, Report):
            click.echo(printed)
            if inputs["command"] == "matrix":
                _set_matrix_outputs(printed)
            return report
        report = amend(report)
        click.echo(render_text(report, lambda text, role: text))
        action.write_summary(_job_summary(report, inputs))
    click.echo(render_github(report))
    saved = Path(tempfile.mkdtemp(prefix="tms-wheelkit-", dir=os.environ["RUNNER_TEMP"]), "report.json")
    saved.write_text(json.dumps(report.to_dict(), indent=2), "utf-8")
    action.set_outputs({"wheels": "\n".join(action.passed_wheels(report)), "report": str(saved)})
    return report.exit_code


def _set_matrix_outputs(matrix: str) -> None:
    """Set the step's outputs from the JSON that `matrix` printed."""
    has_builds = bool(json.loads(matrix)["include"])
    action.set_outputs({"matrix": matrix.strip(), "has-builds": json.dumps(has_builds)})
    action.write_summary([] if has_builds else ["Nothing to build: every wheel is published."])


def _run_captured(arguments: Sequence[str]) -> tuple[Report | int, str]:
    """Run a command line, and return its result and what it printed to stdout."""
    with redirect_stdout(io.StringIO()) as printed:
        return main.result_of(arguments), printed.getvalue()


@contextmanager
def _workflow_commands_off() -> Iterator[None]:
    """Turn GitHub's workflow commands off, so that a line of a log or a file's name cannot act as one."""
    token = os.urandom(16).hex()
    click.echo(f"::stop-commands::{token}")
    try:
        yield
    finally:
        click.echo(f"::{token}::")


def _job_summary(report: Report, inputs: action.ActionInputs) -> Iterator[str]:
    """Yield the Markdown of the job summary: the report, and then `show` for each wheel."""
    yield render_markdown(report)
    wheels = [Path(wheel.path) for wheel in report.wheels if Path(wheel.path).is_file()]
    for wheel in wheels:
        failure, details = _run_captured(inputs.show_command_line(str(wheel)))
        yield f"{escape_markdown(wheel.name)} could not be shown." if failure else details


def _run_step(name: str) -> int:
    """Run the step of this name, and return its exit code. A failure becomes an annotation and a summary."""
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        steps = {"name-caches": set_restore_outputs, "run": run, "name-contents": set_save_outputs}
        return steps[name](action.ActionInputs.from_environment())
    except (Exception, KeyboardInterrupt) as raised:
        report = Report(command="action", error=main.as_wheelkit_error(raised))
    click.echo(render_github(report))
    action.write_summary([render_markdown(report)])
    return report.exit_code


if __name__ == "__main__":
    sys.exit(_run_step(sys.argv[1]))
