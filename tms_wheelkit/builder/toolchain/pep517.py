"""Run the project's build backend, and its --before-build command, in the build's environment."""

import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path

import build

from tms_wheelkit import process, urls
from tms_wheelkit.builder.inputs import ProjectBuildFailed
from tms_wheelkit.errors import InputError, WheelkitError


@dataclass(frozen=True, kw_only=True)
class Pep517Frontend:
    """Runs the steps of a project's build. Their output goes to the log, and a failure raises ProjectBuildFailed."""

    source: Path
    python: Path
    variables: Mapping[str, str]
    config_settings: Mapping[str, str | list[str]]
    log: Path

    def backend_requirements(self) -> list[str]:
        """Ask the build backend which further requirements it needs to build a wheel."""
        with self._project_builder() as builder:
            return sorted(builder.get_requires_for_build("wheel", self.config_settings))

    def build_wheel(self, output_dir: Path) -> Path:
        """Build the project's wheel, and return its path."""
        with self._project_builder() as builder:
            return Path(builder.build("wheel", output_dir, self.config_settings))

    def run_before_build(self, command: str, extra_variables: Mapping[str, str], lifetime: ExitStack) -> None:
        """Run the --before-build command in a shell. What it leaves running ends when `lifetime` closes."""
        variables = {**self.variables, **extra_variables}
        status = process.stream(
            ["/bin/sh", "-c", command], self.log, env=variables, cwd=self.source, lifetime=lifetime
        )
        if status:
            self._append_to_log(f"error: --before-build ended with exit status {status}")
            raise ProjectBuildFailed

    def _run_hook(
        self, cmd: Sequence[str], cwd: str | None = None, extra_environ: Mapping[str, str] | None = None
    ) -> None:
        """Run the process for one hook of the build backend. `build` calls this with these parameter names."""
        variables = {**self.variables, **(extra_environ or {})}
        status = process.stream(cmd, self.log, env=variables, cwd=self.source)
        if status < 0:  # a killed program says nothing itself
            self._append_to_log(f"error: the build was terminated with signal {-status}")
        if status:
            raise ProjectBuildFailed

    def _append_to_log(self, line: str) -> None:
        with self.log.open("a", encoding="utf-8") as file:
            file.write(f"{urls.redacted(line)}\n")

    @contextmanager
    def _project_builder(self) -> Iterator[build.ProjectBuilder]:
        """Yield a `build.ProjectBuilder`. Log its warnings, and turn its exceptions into this tool's errors."""
        try:
            # `build` raises the backend's warnings again in this process.
            with warnings.catch_warnings(record=True) as caught:
                yield build.ProjectBuilder(self.source, str(self.python), self._run_hook)
            for warning in caught:
                self._append_to_log(f"warning: {warning.message}")
        except build.BuildException as error:
            raise InputError(f"cannot build the project: {error}", fix="correct its pyproject.toml") from None
        except build.BuildBackendException as error:
            if isinstance(error.exception, ProjectBuildFailed | OSError | WheelkitError):
                raise error.exception from None
            self._append_to_log(f"{getattr(error.exception, 'traceback', '')}error: {error}")
            raise ProjectBuildFailed from None
