"""Read settings from flags, variables and files. A flag overrides a variable, which overrides the file."""

import functools
import re
import tomllib
import unicodedata
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from tms_wheelkit.cache import CACHE_VARIABLE
from tms_wheelkit.errors import SettingsError
from tms_wheelkit.settings.keys import (
    KEYS,
    SettingKey,
    Settings,
    as_flags,
    file_was_read,
    key_named,
    merge_settings,
    normalized_name,
    read_value,
    with_values,
)
from tms_wheelkit.settings.text_files import read_text_file
from tms_wheelkit.settings.values import TomlFloat, did_you_mean

TABLE = "tms-wheelkit"
_VARIABLE_PREFIX = "TMS_WHEELKIT_"
_PYPROJECT_TABLES = {"tool", "project", "build-system"}


def variable_name(key: SettingKey[Any]) -> str:
    """Return the name of a setting's environment variable, such as TMS_WHEELKIT_LINK_MODE."""
    return _VARIABLE_PREFIX + key.attribute.upper()


def from_flags(flags: Mapping[str, object]) -> Settings:
    """Parse the raw values of command-line flags into settings."""
    parsed = {}
    for name, raw in flags.items():
        key = key_named(name)
        parsed[name] = read_value(key, raw, f"--{key.name}")
    return as_flags(**parsed)


def from_environment(environ: Mapping[str, str]) -> Settings:
    """Parse the TMS_WHEELKIT_* variables into settings. An unknown one is an error."""
    known = {variable_name(key): key for key in KEYS.values()}
    parsed: dict[str, object] = {}
    for name, raw in environ.items():
        if not name.upper().startswith(_VARIABLE_PREFIX) or name == CACHE_VARIABLE:
            continue
        if name not in known:
            raise SettingsError(
                f"unknown variable {name}", fix=did_you_mean(name.upper(), [*known, CACHE_VARIABLE])
            )
        if raw.strip():  # CI systems pass an unset input as an empty variable
            key = known[name]
            parsed[key.attribute] = read_value(key, raw, name)
    return with_values(Settings(), **parsed)


def with_settings_file(settings: Settings, file: Path) -> Settings:
    """Return the settings, with defaults from a --config file. Its keys may also be at its top level."""
    document = read_toml(file)
    table = _settings_table(document, file)
    if table is None:
        if not document or document.keys() & _PYPROJECT_TABLES:
            raise SettingsError(f"{file} has no [tool.{TABLE}] table", fix="add one, or leave --config out")
        table = document
    return merge_settings(parse_table(table, file), settings, with_file=True)


def with_project_settings(
    settings: Settings, project: Path, *, temporary: bool = False, patched: Path | None = None
) -> Settings:
    """Return the settings, with defaults from the project's pyproject.toml, unless a file was read already.

    A `temporary` project, such as an unpacked sdist, may not choose the output directory. If there is a
    `patched` copy of the project, the file is read from there, but its paths stay relative to `project`.
    """
    file = (patched or project) / "pyproject.toml"
    if file_was_read(settings) or not file.is_file():
        return settings
    table = _settings_table(read_toml(file), file) or {}
    if temporary:
        table = {name: raw for name, raw in table.items() if normalized_name(name) != "output-dir"}
    return merge_settings(parse_table(table, project / file.name), settings, with_file=True)


def has_settings(pyproject: Path) -> bool:
    """Return whether the file exists and has a [tool.tms-wheelkit] table."""
    return pyproject.is_file() and _settings_table(read_toml(pyproject), pyproject) is not None


def read_toml(file: Path) -> dict[str, Any]:
    """Parse a TOML file that a user wrote. The result is cached and shared, so callers must not change it."""
    text = read_text_file(file, "the TOML file")
    try:
        return _parse_toml(text)
    except (ValueError, RecursionError) as error:
        raise SettingsError(f"{file} is not valid TOML: {error}", fix=_toml_fix(text, str(error))) from None


@functools.lru_cache(maxsize=16)
def _parse_toml(text: str) -> dict[str, Any]:
    return tomllib.loads(text, parse_float=TomlFloat)


def _toml_fix(text: str, parser_message: str) -> str:
    """Return advice for a TOML syntax error. Text pasted from a web page often has curly quotes or a fence."""
    position = re.search(r"line (\d+), column (\d+)", parser_message)
    if position:
        line_number, column = map(int, position.groups())
        line = text.split("\n")[line_number - 1]
        character = line[column - 1 : column]
        if not character.isascii():
            return f"replace the {unicodedata.name(character, 'character').lower()} there with a plain one"
        if line.lstrip().startswith("```"):
            return "remove the Markdown fence"
    return 'correct that line; text needs quotes, as in arch = "aarch64"'


def _settings_table(document: Mapping[str, Any], file: Path) -> dict[str, Any] | None:
    """Return a document's [tool.tms-wheelkit] table, or None. A table with a similar name is an error."""
    for section, tools in document.items():
        if normalized_name(section) != "tool" or not isinstance(tools, dict):
            continue
        import difflib  # imported here, because a run that reads no project never needs it

        for name, table in tools.items():
            tool = normalized_name(name)
            if tool == TABLE and isinstance(table, dict):
                return table
            if tool == "wheelkit" or difflib.get_close_matches(tool, [TABLE], cutoff=0.85):
                raise SettingsError(f"{file}: tool.{name} is not our table", fix=f"write [tool.{TABLE}]")
    return None


def parse_table(table: Mapping[str, object], file: Path) -> Settings:
    """Parse a TOML table into settings. Its paths are relative to the directory of `file`."""
    parsed: dict[str, object] = {}
    for name, raw in table.items():
        key = key_named(name, f"key in {file}:")
        if not key.in_file:
            raise SettingsError(f"{file}: {name} describes one run, not a project", fix=f"pass --{key.name}")
        if key.attribute in parsed:
            raise SettingsError(f"{file}: {key.name} is set twice", fix="keep one spelling")
        value = read_value(key, raw, f"{file}: {name}")
        parsed[key.attribute] = _resolve_paths(key, value, file.parent)
    return with_values(Settings(), **parsed)


def _resolve_paths(key: SettingKey[Any], value: object, directory: Path) -> object:
    """Return a setting's value with each relative path in it joined to `directory`."""
    if isinstance(value, tuple):
        return tuple(_resolve_paths(key, item, directory) for item in value)
    if key is Settings.find_links and isinstance(value, str) and "://" not in value:
        return str(directory / value)
    if isinstance(value, Path):
        return directory / value
    return value
