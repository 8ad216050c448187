"""Read requirements files, locks and projects into one list of requirements, as pip would read them."""

import optparse
import os
import re
import shlex
import tomllib
from collections.abc import Sequence
from pathlib import Path
from typing import NoReturn

import pip_requirements_parser  # type: ignore[import-untyped]

from tms_wheelkit import urls
from tms_wheelkit.errors import InputError, SettingsError
from tms_wheelkit.index.config_pip import PIP_TRUE_VALUES, pip_options
from tms_wheelkit.index.model import EVERY_PROJECT
from tms_wheelkit.settings.sources import read_toml
from tms_wheelkit.settings.text_files import read_text_file
from tms_wheelkit.verify.environment.locks import read_lock
from tms_wheelkit.verify.environment.project_files import Pyproject, export_uv_lock, refuse_other_tools_file
from tms_wheelkit.verify.environment.requirement_lines import (
    HASH_ALGORITHMS,
    RequirementLine,
    UncheckedLine,
    parse_line,
)
from tms_wheelkit.verify.environment.requirement_set import RequirementSet

_MAX_LINES = 50_000

# The options that pip takes in a requirements file. Of an option's spellings, this module uses the first.
_SWITCHES = ("--no-index", "--prefer-binary", "--pre", "--require-hashes", "--no-require-hashes")
_PER_PACKAGE_OPTIONS = ("--only-binary", "--no-binary", "--all-releases", "--only-final")
_OPTIONS_WITH_VALUE = (
    *_PER_PACKAGE_OPTIONS,
    "--index-url --pypi-url -i",
    "--extra-index-url",
    "--find-links -f",
    "--trusted-host",
    "--requirement -r",
    "--constraint -c",
    "--editable -e",
    "--hash",
    "--config-settings -C",
    "--use-feature",
)
# pip's settings that change what it installs, but that this module does not follow.
_NOT_FOLLOWED = ("uploaded-prior-to", "no-deps", "ignore-requires-python", "requirement", "use-deprecated")

_Options = list[tuple[str, str]]  # each option's name and value, in the order given


def read_requirement_files(
    files: Sequence[Path], extras: Sequence[str] = (), groups: Sequence[str] = ()
) -> RequirementSet:
    """Read the files of -r, after pip's own settings. Each is a requirements file, a lock or a pyproject.toml."""
    wanted = RequirementSet(files=list(files))
    reader = _RequirementsReader(wanted)
    reader.read_pip_settings()
    for file in files:
        refuse_other_tools_file(file)
        if file.name == "uv.lock":
            wanted.locks.append(read_lock(file, tomllib.loads(export_uv_lock(file, extras, groups))))
        elif file.suffix != ".toml":
            reader.read_file(file, is_constraint=False)
        elif file.name.startswith("pylock.") or "lock-version" in read_toml(file):
            wanted.locks.append(read_lock(file, read_toml(file), extras, groups))
        else:
            reader.read_project(file, extras, groups)
    if (extras or groups) and not (wanted.locks or wanted.projects):
        raise SettingsError("--extra and --group are for a pyproject.toml or a lock", fix="leave them out")
    for position, line in enumerate(wanted.unchecked):
        if line.lacks_hash and wanted.requires_hashes:
            reason = f"{line.reason}; in a file with hashes, pip refuses what has none"
            wanted.unchecked[position] = line._replace(reason=reason, is_invalid=True)
    return wanted


class _OptionParser(optparse.OptionParser):
    """Parses the options on a line. It uses optparse as pip does, so that the same abbreviations work."""

    def __init__(self) -> None:
        """Declare the options that a requirements file may have, so that each is recorded in the order given."""
        super().__init__(add_help_option=False)
        self._given: _Options = []
        for switch in _SWITCHES:
            self.add_option(switch, action="callback", callback=self._record_option)
        for spellings in _OPTIONS_WITH_VALUE:
            self.add_option(
                *spellings.split(), action="callback", callback=self._record_option, type="string"
            )

    def parse(self, text: str) -> tuple[_Options, list[str]]:
        """Return each option with its value, in order, and the words that belong to none. Raises ValueError."""
        self._given = []
        _, stray_words = self.parse_args(shlex.split(text))
        return self._given, stray_words

    def error(self, msg: str) -> NoReturn:
        """Raise ValueError, where optparse would print the message and exit."""
        raise ValueError(msg)

    def _record_option(self, option: optparse.Option, _spelling: str, value: str, _parser: object) -> None:
        """Check an option's value as pip does, and add the option to the result."""
        name = option.get_opt_string()
        if name == "--hash" and not any(value.startswith(f"{algorithm}:") for algorithm in HASH_ALGORITHMS):
            self.error(f"a hash must start with one of {', '.join(HASH_ALGORITHMS)}, and a colon")
        if name == "--config-settings" and "=" not in value:
            self.error(f"{name} takes KEY=VALUE")
        if name in _PER_PACKAGE_OPTIONS and value.startswith("-"):
            self.error(f"{name} takes names, :all: or :none:")
        self._given.append((name, value))


class _RequirementsReader:
    """Reads pip's settings, requirements files and projects into a `RequirementSet`."""

    def __init__(self, wanted: RequirementSet) -> None:
        self._wanted = wanted
        self._parser = _OptionParser()
        self._include_stack: list[Path] = []  # the files that are being read, the outermost first
        self._lines_read = 0

    def read_pip_settings(self) -> None:
        """Apply pip's environment variables and configuration files, which pip reads before any requirements."""
        values, origins = pip_options()
        for name, value in values.items():
            if f"--{name}" in _PER_PACKAGE_OPTIONS:
                self._apply_per_package_option(f"--{name}", value)
            elif f"--{name}" in _SWITCHES and value.lower() in PIP_TRUE_VALUES:
                self._apply_switch(f"--{name}")
            elif name in _NOT_FOLLOWED and value.lower() not in ("", "0", "false", "no", "off"):
                self._skip(f"{name} in {origins[name]}", "it changes what pip installs, and is not followed")
        for location in values.get("constraint", "").split():
            if urls.is_http(location):
                self._skip_remote_file(origins["constraint"], location)
            else:
                self.read_file(urls.local_path(location) or Path(location), is_constraint=True)

    def read_file(self, file: Path, *, is_constraint: bool) -> None:
        """Read a requirements or constraints file, and the files that it includes."""
        text = read_text_file(file, "the constraints file" if is_constraint else "the requirements file")
        self._lines_read += text.count("\n") + 1
        if self._lines_read > _MAX_LINES + 1:
            raise InputError(
                f"{file} has over {_MAX_LINES:,} lines, with the files before it",
                fix="check that it is the right file",
            )
        self._include_stack.append(file)
        self._wanted.files.append(file)
        for numbered in pip_requirements_parser.preprocess(text):
            if isinstance(numbered, pip_requirements_parser.CommentLine):
                continue
            place = f"{file}:{numbered.line_number}"
            line = urls.expand_variables(numbered.line)
            try:
                self._read_line(place, line, is_constraint=is_constraint)
            except (ValueError, OSError) as error:  # such as a path that is too long
                self._add_invalid(place, line, str(error))
        self._include_stack.pop()

    def read_project(self, file: Path, extras: Sequence[str], groups: Sequence[str]) -> None:
        """Read a pyproject.toml's dependencies, and its constraints and overrides for uv."""
        wanted = self._wanted
        try:
            project = wanted.projects[file] = Pyproject(file)
            if file.parent == wanted.project_dir:
                wanted.indexes.sections = project.sections_in_use(extras, groups)
            lists = [
                (wanted.lines, list(project.requirements(extras, groups))),
                (wanted.constraints, project.uv_requirements("constraint-dependencies")),
                (wanted.overrides, project.uv_requirements("override-dependencies")),
            ]
        except (TypeError, AttributeError, KeyError, ValueError, RecursionError) as error:
            raise InputError(
                f"{file} does not list its dependencies in the standard form: {error}",
                fix='give each list as texts in quotes, such as dependencies = ["torch>=2.11"]',
            ) from None
        for destination, declared in lists:
            for place, text, _ in declared:
                try:
                    line = parse_line(place, text)
                except (ValueError, OSError) as error:
                    self._add_invalid(place, text, str(error))
                    continue
                if isinstance(line, RequirementLine):
                    destination.append(line)
                else:
                    self._add_requirement(line, frozenset(), is_constraint=destination is not wanted.lines)

    def _read_line(self, place: str, text: str, *, is_constraint: bool) -> None:
        """Read one line of a requirements file. Raises ValueError if pip would refuse it."""
        requirement_text, options_text = pip_requirements_parser.break_args_options(text)
        options, stray_words = self._parser.parse(options_text)
        if stray_words:
            self._skip(place, f"pip ignores `{' '.join(stray_words)}`, which follows an option")
        # These options apply on any line. The others apply only on a line that has no requirement.
        for name, value in options:
            if name in _PER_PACKAGE_OPTIONS:
                self._apply_per_package_option(name, value)
        first_values = dict(reversed(options))
        if requirement_text:
            hashes = frozenset(value.lower() for name, value in options if name == "--hash")
            self._add_requirement(parse_line(place, requirement_text), hashes, is_constraint=is_constraint)
        elif first_values.get("--editable"):
            if is_constraint:
                raise ValueError("a constraint cannot be an editable")
            self._add_editable(place, first_values["--editable"])
        elif "--requirement" in first_values:
            self._include(place, first_values["--requirement"], is_constraint=False)
        elif "--constraint" in first_values:
            self._include(place, first_values["--constraint"], is_constraint=True)
        else:
            self._apply_options(place, options)

    def _add_requirement(
        self, line: RequirementLine | UncheckedLine, hashes: frozenset[str], *, is_constraint: bool
    ) -> None:
        """Add a parsed line, with its --hash values, to the requirements, the constraints or the unchecked lines."""
        wanted = self._wanted
        if hashes:
            wanted.has_hashes = True
        if isinstance(line, UncheckedLine):
            if is_constraint:  # a constraint installs nothing, so it does not stand for its package
                line = line._replace(name=None, source=None, lacks_hash=False)
            if hashes:
                line = line._replace(lacks_hash=False, hashes=hashes)
            wanted.unchecked.append(line)
        elif not is_constraint:
            wanted.lines.append(line._replace(hashes=hashes))
        elif line.requirement.extras:
            raise ValueError("a constraint cannot have extras")
        else:
            wanted.constraints.append(line._replace(hashes=hashes))

    def _add_editable(self, place: str, location: str) -> None:
        """Add the directory or repository of `-e` to the unchecked lines."""
        is_path_or_url = re.search(r"^\.|[:/]", location)
        line = parse_line(place, location if is_path_or_url else f"./{location}")
        if isinstance(line, RequirementLine):
            raise ValueError("an editable must be a directory or a repository")
        self._wanted.unchecked.append(line._replace(reason=f"{location} is an editable", lacks_hash=True))

    def _add_invalid(self, place: str, text: str, why: str) -> None:
        """Record a line that pip would refuse. A non-ASCII character is pointed out, since it is often invisible."""
        text = urls.redacted(text)
        reason = f"pip refuses `{text[:100]}`: {why.strip().splitlines()[0]}"
        non_ascii = [character for character in text if not character.isascii()]
        if non_ascii:
            reason += f"; it has the character {non_ascii[0]!a}"
        self._wanted.unchecked.append(UncheckedLine(place, reason, is_invalid=True))

    def _skip(self, place: str, reason: str) -> None:
        """Record something that is not checked."""
        self._wanted.unchecked.append(UncheckedLine(place, reason))

    def _skip_remote_file(self, place: str, location: str) -> None:
        """Record an included file that is not read, because it is on a server."""
        reason = f"{location} is not on this disk: download it"
        self._wanted.unchecked.append(UncheckedLine(place, reason, hides_packages=True))

    def _include(self, place: str, location: str, *, is_constraint: bool) -> None:
        """Read the file that a `-r` or `-c` line names. A relative path counts from the file that has the line."""
        file = urls.local_path(location)
        if not file:
            if "://" in location:
                self._skip_remote_file(place, location)
                return
            file = Path(os.path.normpath(self._include_stack[-1].parent / location))
        if not file.exists():
            raise ValueError(f"there is no {file}")
        if any(map(file.samefile, self._include_stack)):
            raise ValueError(f"{file} includes itself")
        self.read_file(file, is_constraint=is_constraint)

    def _apply_per_package_option(self, name: str, value: str) -> None:
        """Apply --only-binary, --no-binary, --all-releases or --only-final."""
        pair = self._wanted.wheels if name.endswith("-binary") else self._wanted.prereleases
        pair.add(value, is_on=name in ("--only-binary", "--all-releases"))

    def _apply_switch(self, name: str) -> None:
        """Apply an option that takes no value."""
        wanted = self._wanted
        wanted.switches.add(name)
        if name == "--no-index":
            wanted.indexes.no_index = True
        elif name == "--pre":
            wanted.prereleases.on.add(EVERY_PROJECT)

    def _apply_options(self, place: str, options: _Options) -> None:
        """Apply a line that has only options. As in pip, its last --index-url and its first --find-links count."""
        indexes = self._wanted.indexes
        last_values = dict(options)
        first_values = dict(reversed(options))
        if last_values.get("--index-url"):
            indexes.main = [(last_values["--index-url"], place)]
            indexes.extra = []
        links = first_values.get("--find-links")
        if links:
            beside_file = self._include_stack[-1].parent / links
            if "://" not in links and os.path.exists(beside_file):  # noqa: PTH110 (it never raises)
                links = str(beside_file)
            indexes.find_links.append((links, place))
        for name, value in options:
            if name == "--extra-index-url":
                indexes.extra.append((value, place))
            elif name == "--trusted-host":
                indexes.trusted_hosts.append(value)
            elif name in _SWITCHES:
                self._apply_switch(name)
        opposites = {"--require-hashes", "--no-require-hashes"}
        if opposites <= self._wanted.switches and opposites & last_values.keys():
            raise ValueError("--require-hashes and --no-require-hashes exclude each other")
