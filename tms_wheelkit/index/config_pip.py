"""Read pip's configuration files and variables."""

import configparser
import os
import sys
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

from tms_wheelkit.errors import SettingsError
from tms_wheelkit.files import expand_home

_PIP_ALIASES = {"default-timeout": "timeout", "pypi-url": "index-url"}
# The values that pip reads as true.
PIP_TRUE_VALUES = ("1", "y", "yes", "t", "true", "on")


def pip_options() -> tuple[dict[str, str], dict[str, str]]:
    """Read pip's configuration. Return each option's value, and the file or variable that sets each option."""
    sections: dict[str, list[tuple[str, str, str]]] = {"global": [], "install": []}
    for path in _pip_config_files():
        parser = configparser.RawConfigParser()
        try:
            parser.read(path, encoding="utf-8-sig")
        except (configparser.Error, UnicodeDecodeError):
            # The parser's own message quotes the line, which may hold a password.
            raise SettingsError(f"pip's configuration {path} cannot be parsed", fix="correct it") from None
        for section in sections:
            if parser.has_section(section):
                sections[section] += [(name, value, str(path)) for name, value in parser.items(section)]
    variables = [
        (name.removeprefix("PIP_"), value, name)
        for name, value in os.environ.items()
        if name.startswith("PIP_")
    ]

    values = {}
    origins = {}
    for name, value, origin in sections["global"] + sections["install"] + variables:
        if "\0" in value:
            raise SettingsError(
                f"pip's configuration {origin} holds a null character", fix="save it as UTF-8"
            )
        # As in pip, an empty value is ignored, but a value of only spaces empties a list.
        if value:
            values[option_name(name)] = value.strip()
            origins[option_name(name)] = origin
    return values, origins


def pip_path(pip: Mapping[str, str], option: str) -> str | None:
    """Return the path that a pip option holds, with `~` expanded, or None if the option is not set."""
    path = pip.get(option)
    return str(expand_home(path)) if path else None


def pip_number(pip: Mapping[str, str], option: str, default: float) -> float:
    """Return the number that a pip option holds. Raise SettingsError if it is not a reasonable number."""
    with suppress(ValueError):
        value = float(pip.get(option) or default)
        if 0 <= value < 1e6:
            return value
    raise SettingsError(f"pip's {option} setting is {pip[option]!r}", fix="set it to a number")


def option_name(name: str) -> str:
    """Normalize an option's name, so that `INDEX_URL` and `--index-url` both become `index-url`."""
    normalized = name.lower().replace("_", "-").removeprefix("--")
    return _PIP_ALIASES.get(normalized, normalized)


def _pip_config_files() -> list[Path]:
    """Return the paths of pip's configuration files. Later files override earlier ones."""
    chosen = os.environ.get("PIP_CONFIG_FILE")
    if chosen == os.devnull:
        return []
    system_folders, user_folders = _pip_config_folders()
    if chosen and Path(chosen).exists():
        user_folders = []
    file_name = "pip.ini" if os.name == "nt" else "pip.conf"
    files = [folder / file_name for folder in (*system_folders, *user_folders, Path(sys.prefix))]
    if chosen:
        files.append(Path(chosen))
    return files


def _pip_config_folders() -> tuple[list[Path], list[Path]]:
    """Return the system's and the user's directories for pip's configuration."""
    home = expand_home("~")
    if os.name == "nt":
        shared = Path(os.environ.get("PROGRAMDATA", "C:/ProgramData"))
        return [shared / "pip"], [home / "pip", Path(os.environ.get("APPDATA", home)) / "pip"]
    user = Path(os.environ.get("XDG_CONFIG_HOME") or home / ".config") / "pip"
    if sys.platform == "darwin":
        support = Path("Library/Application Support/pip")
        if (home / support).is_dir():
            user = home / support
        return [Path("/") / support], [home / ".pip", user]
    xdg_folders = (os.environ.get("XDG_CONFIG_DIRS") or "/etc/xdg").split(os.pathsep)
    system = [Path(folder) / "pip" for folder in xdg_folders]
    return [*system, Path("/etc")], [home / ".pip", user]
