"""Turn the GitHub action's inputs into a command line, and write its outputs and job summary."""

import glob
import json
import os
import re
import shlex
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path

from tms_wheelkit.ci.github import pushed_tag
from tms_wheelkit.errors import SettingsError
from tms_wheelkit.report.model import Report
from tms_wheelkit.settings.keys import KEYS, Settings
from tms_wheelkit.settings.sources import from_environment, has_settings, variable_name, with_settings_file

INPUTS_VARIABLE = "WHEELKIT_INPUTS"
_HOST_PATHS_VARIABLE = "WHEELKIT_HOST_PATHS"
_COMMANDS = ("build", "verify", "matrix", "release", "load", "publish")
# The inputs that are settings of the same name.
_SETTINGS = ("arch", "cuda", "python", "torch", "gpu", "output-dir", "objects", "shard", "time-limit")
# GitHub ends a job on its own runners after six hours, and then nothing is saved.
_HOSTED_TIME_LIMIT = "5h30m"
# GitHub drops a step's whole summary if it is over 1 MiB.
_SUMMARY_BYTES = 1_000_000


@dataclass(frozen=True)
class ActionInputs:
    """The action's inputs by name. One that was not given reads as an empty string."""

    values: Mapping[str, str]

    @classmethod
    def from_environment(cls) -> "ActionInputs":
        """Read the inputs that action.yml passes as JSON, and check the command's name."""
        given = json.loads(os.environ[INPUTS_VARIABLE])
        values = {
            name: _map_host_paths(str(text).strip()) for name, text in given.items() if text is not None
        }
        inputs = cls(values)
        if inputs["command"] not in _COMMANDS:
            raise SettingsError(
                f"unknown command {inputs['command']!r}", fix=f"use one of {', '.join(_COMMANDS)}"
            )
        return inputs

    def __getitem__(self, name: str) -> str:
        return self.values.get(name, "")

    @property
    def source_is_package_list(self) -> bool:
        """Whether `source` is a list of packages, and not a project."""
        return is_package_list(Path(self["source"]))

    @property
    def skips_published(self) -> bool:
        """Whether to skip published wheels. Never for a project's branch, whose code may change under one version."""
        return self["skip-published"] == "true" and bool(pushed_tag() or self.source_is_package_list)

    def command_line(self) -> list[str]:
        """Return the command line for the tool. Each input stays one word, and none can be mistaken for a flag."""
        command = self["command"]
        flags = [f"--{name}={self[name]}" for name in _SETTINGS if self[name] and self._has_flag(name)]
        flags += self._config_flags() + self._extra_arguments()
        if command == "matrix" and self["publishes-to"]:
            flags += [f"--publishes-to={self['publishes-to']}", f"--only-missing={self.skips_published}"]
        operands = self.wheels() if command == "verify" else [self["source"] or "."]
        return [command, *flags, "--format=json", "--", *operands]

    def variables(self) -> dict[str, str]:
        """Return the variables for settings that the command has no flag for, such as verify's expected `arch`."""
        variables = {}
        for name in _SETTINGS:
            if self[name] and not self._has_flag(name):
                variables[variable_name(KEYS[name])] = self[name]
        # The default time limit is a variable, so that the input and `args` override it.
        time_limit = variable_name(KEYS["time-limit"])
        if is_github_hosted_runner() and not os.environ.get(time_limit):
            variables.setdefault(time_limit, _HOSTED_TIME_LIMIT)
        return variables

    def show_command_line(self, wheel: str) -> list[str]:
        """Return the command line of `show` for a wheel, with the flags in `args` that `show` also has.

        That way `show` looks requirements up where the main command did.
        """
        keys_by_flag = {f"--{key.name}": key for key in KEYS.values() if "show" in key.commands.split()}
        flags = self._config_flags()
        words = iter(self._extra_arguments())
        for word in words:
            key = keys_by_flag.get(word.partition("=")[0])
            if not key:
                continue
            flags.append(word)
            is_switch = key.reader.default is False
            if "=" not in word and not is_switch:
                flags.append(next(words, ""))
        return ["show", *flags, "--format=markdown", "--", wheel]

    def settings(self) -> Settings:
        """Return the settings from the environment and the settings file, for steps that run before a command."""
        settings = from_environment(os.environ)
        file = self._settings_file()
        return with_settings_file(settings, file) if file else settings

    def wheels(self) -> list[str]:
        """Return the paths that the lines of `wheels` name. A pattern that matches nothing is kept as it is."""
        paths = []
        for line in self["wheels"].splitlines():
            pattern = line.strip()
            if not pattern:
                continue
            matches = [] if Path(pattern).exists() else glob.glob(pattern, recursive=True)  # noqa: PTH207
            paths += sorted(matches) or [pattern]
        return paths

    def _config_flags(self) -> list[str]:
        """Return `--config`, if there is a settings file. Without it, verify would read the working directory's."""
        file = self._settings_file()
        return [f"--config={file}"] if file else []

    def _settings_file(self) -> Path | None:
        """Return the file that `config` names, or else the source's pyproject.toml if that has settings."""
        if self["config"]:
            return Path(self["config"])
        pyproject = Path(self["source"], "pyproject.toml")
        return pyproject if has_settings(pyproject) else None

    def _extra_arguments(self) -> list[str]:
        """Return the input `args`, split as a shell would split it."""
        try:
            return shlex.split(self["args"].replace("\\\n", " "))
        except ValueError as error:
            raise SettingsError(f"args: {error}", fix="quote its words as in a shell") from None

    def _has_flag(self, name: str) -> bool:
        """Return whether a setting is passed to the command as a flag, and not as a variable."""
        if self["command"] == "verify" and name in ("arch", "python"):
            return False  # as flags, they would make verify skip the other wheels
        return self["command"] in KEYS[name].commands.split()


def is_package_list(source: Path) -> bool:
    """Return whether a source is a .txt file with a package to build on each line."""
    return source.suffix == ".txt" and not source.is_dir()


def is_github_hosted_runner() -> bool:
    """Return whether the job runs on one of GitHub's own runners."""
    return os.environ.get("RUNNER_ENVIRONMENT") == "github-hosted"


def _map_host_paths(text: str) -> str:
    """Replace the host's paths in an input with the container's.

    In a `container:` job, the expressions runner.temp and github.workspace give the host's paths, but the
    variables RUNNER_TEMP and GITHUB_WORKSPACE give the container's.
    """
    for variable, host_path in json.loads(os.environ.get(_HOST_PATHS_VARIABLE, "{}")).items():
        if host_path:
            parts = re.split(rf"(?<![\w./-]){re.escape(host_path)}(?![\w.-])", text)
            text = os.environ[variable].join(parts)
    return text


def passed_wheels(report: Report) -> list[str]:
    """Return the paths of the wheels that passed. A failure that belongs to no one wheel fails them all."""
    failed = {finding.wheel for finding in report.findings if report.fails(finding)}
    if None in failed:
        return []
    return [wheel.path for wheel in report.wheels if wheel.path not in failed and wheel.sha256]


def set_outputs(outputs: Mapping[str, str]) -> None:
    """Set outputs of the current step."""
    with Path(os.environ["GITHUB_OUTPUT"]).open("a", encoding="utf-8", errors="surrogateescape") as file:
        for name, value in outputs.items():
            delimiter = os.urandom(16).hex()  # random, so that no value can end itself and start another
            file.write(f"{name}<<{delimiter}\n{value}\n{delimiter}\n")


def write_summary(parts: Iterable[str]) -> None:
    """Add parts of Markdown to the job's summary, as many whole ones as GitHub has room for."""
    room = _SUMMARY_BYTES
    with Path(os.environ["GITHUB_STEP_SUMMARY"]).open("ab") as file:
        for part in parts:
            data = f"{part.strip()}\n\n".encode("utf-8", "backslashreplace")
            room -= len(data)
            if room < 0:
                file.write(b"The rest is too long for a job summary: see the log and the JSON report.\n")
                return
            file.write(data)
