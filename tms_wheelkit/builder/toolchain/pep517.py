"""Calling the project's build backend under the target's Python."""

import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path

import build

from tms_wheelkit import process, urls
from tms_wheelkit.builder.inputs import StepFailed
from tms_wheelkit.errors import InputError, WheelkitError


@dataclass(frozen=True)
class Hooks:
    source: Path
    python: Path
    variables: Mapping[str, str]
    config_settings: Mapping[str, str | list[str]]
    log: Path
    background: ExitStack  # what a shell command leaves running ends when this closes

    def requirements(self) -> list[str]:
        with self._builder() as builder:
            return sorted(builder.get_requires_for_build("wheel", self.config_settings))

    def build_wheel(self, folder: Path) -> Path:
        with self._builder() as builder:
            return Path(builder.build("wheel", folder, self.config_settings))

    def shell(self, command: str, more_variables: Mapping[str, str]) -> None:
        shell, variables = ["/bin/sh", "-c", command], {**self.variables, **more_variables}
        if status := process.stream(
            shell, self.log, env=variables, cwd=self.source, lifetime=self.background
        ):
            self._note(f"error: --before-build ended with exit status {status}")
            raise StepFailed

    def _run(
        self, cmd: Sequence[str], cwd: str | None = None, extra_environ: Mapping[str, str] | None = None
    ) -> None:
        variables = {**self.variables, **(extra_environ or {})}
        if status := process.stream(cmd, self.log, env=variables, cwd=self.source):
            if status < 0:  # a killed program says nothing itself
                self._note(f"error: the build was terminated with signal {-status}")
            raise StepFailed

    def _note(self, text: str) -> None:
        with self.log.open("a", encoding="utf-8") as file:
            file.write(f"{urls.redacted(text)}\n")

    @contextmanager
    def _builder(self) -> Iterator[build.ProjectBuilder]:
        try:
            # The backend's warnings are raised again in this process.
            with warnings.catch_warnings(record=True) as caught:
                yield build.ProjectBuilder(self.source, str(self.python), self._run)
            for warning in caught:
                self._note(f"warning: {warning.message}")
        except build.BuildException as error:
            raise InputError(f"cannot build the project: {error}", fix="correct its pyproject.toml") from None
        except build.BuildBackendException as error:
            if isinstance(error.exception, StepFailed | OSError | WheelkitError):
                raise error.exception from None
            self._note(f"{getattr(error.exception, 'traceback', '')}error: {error}")
            raise StepFailed from None
