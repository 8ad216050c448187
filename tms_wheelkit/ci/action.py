"""The GitHub action's inputs, outputs, job summary and cache key."""

import glob
import hashlib
import json
import os
import shlex
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from pathlib import Path

import msgspec

from tms_wheelkit import cache
from tms_wheelkit.errors import SettingsError, WheelkitError
from tms_wheelkit.report.model import Report
from tms_wheelkit.runtime.conda import LOCK_FILE
from tms_wheelkit.settings.keys import KEYS
from tms_wheelkit.settings.sources import has_settings, variable_of
from tms_wheelkit.version import __version__

INPUTS_VARIABLE = "WHEELKIT_INPUTS"
_COMMANDS = ("build", "verify", "matrix")
_SETTINGS = ("arch", "cuda", "python", "torch", "gpu", "output-dir", "objects", "shard", "time-limit")
# Compile results change with every edit, so they are cached apart from the gigabytes that do not.
_COMPILED = "compiled"
# Logs can hold secrets, and other branches can read a cache.
_NOT_CACHED = ("logs", "scratch", _COMPILED)
# GitHub ends a job on its own runners after six hours, and nothing is then saved.
_HOSTED_TIME_LIMIT = "5h30m"
# GitHub drops a step's summary whole if it is over 1 MiB.
_SUMMARY_BYTES = 1_000_000


@dataclass(frozen=True)
class Inputs:
    values: Mapping[str, str]

    @classmethod
    def from_environment(cls) -> "Inputs":
        given = json.loads(os.environ[INPUTS_VARIABLE])
        return cls({name: str(value).strip() for name, value in given.items() if value is not None})

    def __getitem__(self, name: str) -> str:
        return self.values.get(name, "")

    def arguments(self) -> list[str]:
        """The command line. Each input stays one word, and none can pass for a flag."""
        command, source = self["command"], self["source"] or "."
        if command not in _COMMANDS:
            raise SettingsError(f"unknown command {command!r}", fix=f"use one of {', '.join(_COMMANDS)}")
        flags = [f"--{name}={self[name]}" for name in _SETTINGS if self[name] and self._has_flag(name)]
        flags += [*self._config(), *self._args()]
        return [
            command,
            *flags,
            "--format=json",
            "--",
            *(self._wheels() if command == "verify" else [source]),
        ]

    def variables(self) -> dict[str, str]:
        """Settings for which the command has no flag, such as the architectures that verify expects."""
        variables = {variable_of(KEYS[n]): self[n] for n in _SETTINGS if self[n] and not self._has_flag(n)}
        limit = variable_of(KEYS["time-limit"])  # a variable, so that the input and `args` beat it
        if os.environ.get("RUNNER_ENVIRONMENT") == "github-hosted" and not os.environ.get(limit):
            variables.setdefault(limit, _HOSTED_TIME_LIMIT)
        return variables

    def show_arguments(self, wheel: str) -> list[str]:
        """`show` must look requirements up where the command did."""
        shared = {f"--{key.name}": key for key in KEYS.values() if "show" in key.commands.split()}
        flags, words = self._config(), iter(self._args())
        for word in words:
            if key := shared.get(word.partition("=")[0]):
                has_value = "=" in word or key.reader.default is False
                flags += [word] if has_value else [word, next(words, "")]
        return ["show", *flags, "--format=markdown", "--", wheel]

    def _config(self) -> list[str]:
        """verify and show would otherwise read the working folder's settings, and not the source's."""
        pyproject = Path(self["source"], "pyproject.toml")
        config = self["config"] or (pyproject if has_settings(pyproject) else None)
        return [f"--config={config}"] if config else []

    def _args(self) -> list[str]:
        try:
            return shlex.split(self["args"].replace("\\\n", " "))
        except ValueError as error:
            raise SettingsError(f"args: {error}", fix="quote its words as in a shell") from None

    def _has_flag(self, name: str) -> bool:
        if self["command"] == "verify" and name in ("arch", "python"):
            return False  # as flags, they would leave the other wheels out
        return self["command"] in KEYS[name].commands.split()

    def _wheels(self) -> list[str]:
        lines = filter(None, map(str.strip, self["wheels"].splitlines()))
        return [wheel for line in lines for wheel in _expanded(line)]


def _expanded(pattern: str) -> list[str]:
    matches = [] if Path(pattern).exists() else glob.glob(pattern, recursive=True)  # noqa: PTH207
    return sorted(matches) or [pattern]


def parse_report(text: str) -> Report:
    document = json.loads(text)
    failure = document.pop("error")
    report = msgspec.convert(document, Report)
    if not failure:
        return replace(report, strict=not document["ok"])
    error = WheelkitError(failure["message"], fix=failure["fix"])
    error.exit_code = failure["exit_code"]
    return replace(report, error=error)


def passed_wheels(report: Report) -> list[str]:
    failed = {finding.wheel for finding in report.findings if report.fails(finding)}
    return [wheel.path for wheel in report.wheels if not failed & {wheel.path, None} and wheel.sha256]


def set_outputs(outputs: Mapping[str, str]) -> None:
    with Path(os.environ["GITHUB_OUTPUT"]).open("a", encoding="utf-8", errors="surrogateescape") as file:
        for name, value in outputs.items():
            end = os.urandom(16).hex()  # so that no value can end itself and start another
            file.write(f"{name}<<{end}\n{value}\n{end}\n")


def write_summary(parts: Iterable[str]) -> None:
    """As many whole parts as fit."""
    room = _SUMMARY_BYTES
    with Path(os.environ["GITHUB_STEP_SUMMARY"]).open("ab") as file:
        for part in parts:
            data = f"{part.strip()}\n\n".encode("utf-8", "backslashreplace")
            room -= len(data)
            if room < 0:
                file.write(b"The rest is too long for a job summary: see the log and the JSON report.\n")
                return
            file.write(data)


def cache_paths() -> str:
    """Patterns for actions/cache."""
    left_out = [cache.section(name) for name in _NOT_CACHED]
    return "\n".join([str(left_out[0].parent / "*"), *(f"!{folder}" for folder in left_out)])


def cache_prefix(inputs: Inputs) -> str:
    """The same for all runs that need the same toolchain."""
    chosen = [inputs[name] for name in ("command", "source", "config", "arch", "cuda", "python", "torch")]
    runner = [os.environ.get(name, "") for name in ("RUNNER_OS", "RUNNER_ARCH")]
    return f"tms-wheelkit-{_digest([__version__, LOCK_FILE.read_text('utf-8'), *runner, *chosen])}-"


def cache_key(inputs: Inputs) -> str:
    """Changes when a toolchain part or a download is added, and not when a page is fetched again."""
    top = cache.section(_NOT_CACHED[0]).parent
    # A part that a cancelled run left unfinished has no manifest, and must not pass for the finished one.
    found = (*top.glob("[!.]*/[!.]*"), *top.glob(f"*/*/{cache.MANIFEST}"))
    entries = [path.relative_to(top) for path in found if path.suffix != ".lock"]
    kept = sorted(path.as_posix() for path in entries if path.parts[0] not in _NOT_CACHED)
    return cache_prefix(inputs) + _digest(kept) if kept else ""


def compiled_path() -> str:
    return str(cache.section(_COMPILED))


def compiled_prefix(inputs: Inputs) -> str:
    """The same for all runs that compile the same files."""
    return f"tms-wheelkit-compiled-{_digest([cache_prefix(inputs), inputs['gpu'], inputs['shard']])}-"


def compiled_key(inputs: Inputs) -> str:
    """Changes when a file is compiled. ccache names its results by their keys, and its own files by words."""
    results = sorted(path.name for path in cache.section(_COMPILED).rglob("?" * 20 + "*"))
    return compiled_prefix(inputs) + _digest(results) if results else ""


def _digest(words: list[str]) -> str:
    return hashlib.sha256(json.dumps(words).encode()).hexdigest()[:16]
