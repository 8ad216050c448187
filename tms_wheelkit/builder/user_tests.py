"""Run the user's --test-command on a finished wheel."""

import ast
import re
import shlex
import sys
from collections.abc import Iterator, Mapping
from dataclasses import replace

from tms_wheelkit import cache, progress
from tms_wheelkit.builder.build_hints import inherited_variables
from tms_wheelkit.builder.job import Job, create_log
from tms_wheelkit.builder.source.copy import ProjectSource, make_private_copy
from tms_wheelkit.errors import WheelkitError
from tms_wheelkit.index.model import Platform
from tms_wheelkit.index.store import CacheEntry
from tms_wheelkit.report.model import Finding, Report, Skipped
from tms_wheelkit.runtime.file_trace import FileTrace, UsedFile
from tms_wheelkit.runtime.load import installed
from tms_wheelkit.session import Session
from tms_wheelkit.settings.keys import Settings
from tms_wheelkit.verify.real_load import cached_load_result
from tms_wheelkit.wheel.inventory import Inventory

_OUTPUT_LINES_SHOWN = 5
# `python -c` with one quoted argument, which has no character that the shell would expand.
_PYTHON_CODE = re.compile(r"""python3? +-c +(['"])(?P<code>[\w .,;]+)\1""")


def with_test_results(
    report: Report,
    wheel: Inventory,
    sessions: Mapping[Job, Session],
    source: ProjectSource,
    settings: Settings,
) -> Report:
    """Run --test-command for each job that the wheel serves, and return the report with the results."""
    outcomes: list[Finding | Skipped] = []
    if sys.platform != "linux":
        outcomes.append(Skipped(check="test-failed", reason="the real loader runs only on a Linux machine"))
    else:
        try:
            for job, session in sessions.items():
                outcomes += _run_test_command(wheel, job, source, settings, session)
        except WheelkitError as error:
            if report.ok:
                raise
            # The findings already reject the wheel, and say more than the installer's error does.
            outcomes.append(Skipped(check="test-failed", reason=error.message))
    findings = [outcome for outcome in outcomes if isinstance(outcome, Finding)]
    skipped = [outcome for outcome in outcomes if isinstance(outcome, Skipped)]
    return replace(report, findings=(*report.findings, *findings), skipped=(*report.skipped, *skipped))


def _run_test_command(
    wheel: Inventory, job: Job, source: ProjectSource, settings: Settings, session: Session
) -> Iterator[Finding | Skipped]:
    """Install the wheel for one job and run the test command. Yield its failure, and what was not installed."""
    command = job.fill_placeholders(settings.test_command or "")
    extras = {f"cu{job.cuda.major}"}.intersection(wheel.metadata.extras)
    platform = Platform(job.arch, job.python)
    variables = job.fill_values(settings.env)
    earlier_pass = None
    if only_imports(command):
        inputs = (command, variables, inherited_variables(), settings.cpu)
        earlier_pass = cached_load_result(wheel, platform, session, extras, inputs)
    if earlier_pass and _still_stands(earlier_pass):
        progress.step(f"The test command only imports, and passed before with the same files for {job}")
        return

    progress.step(f"Running the test command for {job}")
    with (
        installed(wheel.path, platform, session, extras=extras, cpu=settings.cpu) as installation,
        cache.scratch("test") as folder,
    ):
        for problem in installation.not_installed:
            yield Skipped(
                check="test-failed", reason=f"tested without `{problem.requirement}`: {problem.detail}"
            )
        if "{project}" in command:
            # Use a fresh copy, because the one that was built in has binaries that could pass for the wheel's.
            project = make_private_copy(source, job, settings, folder)
            command = command.replace("{project}", shlex.quote(str(project)))
        log = create_log("test", source.folder.name, job)
        trace = FileTrace(folder)
        if earlier_pass:
            variables = {**variables, **trace.variables}
        status = installation.run_shell_command(command, log, env=variables)
        if earlier_pass and not status and not installation.not_installed:
            # The entry's key covers what is installed and the target's Python.
            earlier_pass.write(
                trace.files_used(ignored=[installation.venv.root.parent, installation.target.root])
            )
    if status:
        ending = f"was killed by signal {-status}" if status < 0 else f"ended with exit {status}"
        output = [line[:300] for line in log.read_text("utf-8", "replace").splitlines() if line.strip()]
        yield Finding(
            check="test-failed",
            severity="error",
            wheel=str(wheel.path),
            message="\n".join([f"the test command {ending}", *output[-_OUTPUT_LINES_SHOWN:]]),
            fix=f"read its whole output in {log}",
        )


def _still_stands(earlier_pass: CacheEntry) -> bool:
    """Return whether a pass is stored, and none of the files that the command used has changed since."""
    used = earlier_pass.read()
    return used is not None and not any(UsedFile(*file).has_changed() for file in used)


def only_imports(command: str) -> bool:
    """Return whether a shell command is `python -c` with nothing but import statements."""
    match = _PYTHON_CODE.fullmatch(command.strip())
    if not match:
        return False
    try:
        statements = ast.parse(match["code"]).body
    except SyntaxError:
        return False
    return all(isinstance(statement, ast.Import | ast.ImportFrom) for statement in statements)
