"""Parse the value of a setting, whether it was written in a flag, a variable, TOML or Python."""

import re
import shlex
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from types import MappingProxyType
from typing import Any, Generic, TypeVar

from packaging.requirements import InvalidRequirement, Requirement

from tms_wheelkit.cuda.gpus import GpuTarget, native_gpus, parse_gpu
from tms_wheelkit.errors import SettingsError

T = TypeVar("T")
WORD_SEPARATOR = r"[,;\s]+"
BASELINE_CPU = "baseline"
_LINE_SEPARATOR = r"[\r\n]+"
_TRUE_WORDS = ("1", "true", "yes", "on")
_FALSE_WORDS = ("0", "false", "no", "off")
_TYPE_NAMES = {bool: "true or false", dict: "a table", list: "a list"}
_SECONDS_IN_A_YEAR = 365 * 86400
_SIZE_UNITS = {"": 1, "k": 10**3, "m": 10**6, "g": 10**9, "ki": 2**10, "mi": 2**20, "gi": 2**30}
_TIME_UNITS = {"s": 1, "m": 60, "h": 3600, "d": 86400, "w": 7 * 86400}
_NUMBER_AND_TIME_UNIT = r"(\d{1,9}(?:\.\d+)?) ?([smhdw])(?:ec(?:ond)?|in(?:ute)?|our|ay|eek)?s? ?"


class TomlFloat(str):
    """The text of an unquoted TOML float, so that 3.10 can be told from 3.1."""


@dataclass(frozen=True)
class ValueReader(Generic[T]):
    """How to parse one kind of setting, and the value that it has when it is not set."""

    read: Callable[[object], Any]
    default: T
    repeatable: bool = False
    choices: tuple[str, ...] = ()
    resolve: Callable[[Any], T] | None = None  # a last step, which runs only when the value is used


def _as_text(raw: object) -> str:
    """Return a single value as stripped text. A `TomlFloat` keeps its type."""
    if isinstance(raw, bool) or not isinstance(raw, str | int | float | Path):
        kind = _TYPE_NAMES.get(type(raw), type(raw).__name__)
        raise SettingsError(f"expected text, not {kind}", fix='write one value in quotes, as "..."')
    if "\0" in str(raw):
        raise SettingsError(f"{str(raw)!r} holds a null character", fix="remove it")
    if isinstance(raw, TomlFloat):
        return raw
    if type(raw) is str:
        return raw.strip()
    return str(raw)


def _split_items(raw: object, separator: str) -> list[str]:
    """Return the non-empty items of a value or a list of values, after splitting each at `separator`."""
    entries = raw if isinstance(raw, list | tuple | set | frozenset) else [raw]
    items: list[str] = []
    for text in map(_as_text, entries):
        if isinstance(text, TomlFloat):
            items.append(text)
        else:
            items += [part.strip() for part in re.split(separator, text) if part.strip()]
    return items


def optional(parse: Callable[[str], T]) -> ValueReader[T | None]:
    """Return a reader for a single value, which is None if it is empty or not set."""
    return with_default(parse, None)


def with_default(parse: Callable[[str], T], default: T) -> ValueReader[T]:
    """Return a reader for a single value, which is `default` if it is empty or not set."""

    def read(raw: object) -> T:
        text = _as_text(raw)
        return parse(text) if text else default

    return ValueReader(read, default)


def list_of(parse: Callable[[str], T], separator: str = _LINE_SEPARATOR) -> ValueReader[tuple[T, ...]]:
    """Return a reader for a list, which drops repeats. A single value counts as a list of one."""

    def read(raw: object) -> tuple[T, ...]:
        parsed = map(parse, _split_items(raw, separator))
        return tuple(dict.fromkeys(parsed))

    return ValueReader(read, (), repeatable=True)


def shell_command() -> ValueReader[str | None]:
    """Return a reader for a shell command. A list becomes one command that stops at the first failure."""

    def read(raw: object) -> str | None:
        """Return the command, or a list's commands joined with `&&`, or None if there is none."""
        entries = raw if isinstance(raw, list) else [raw]
        commands = [text for text in map(_as_text, entries) if text]
        if len(commands) > 1:
            commands = [_as_one_command(command) for command in commands]
        return " && ".join(commands) or None

    return ValueReader(read, None)


def _as_one_command(command: str) -> str:
    """Put a compound shell command in braces. Without them, the `c` in `a && b; c` would hide that `a` failed."""
    if re.search(r"[;&|#\n]", command):
        return f"{{ :\n{command}\n}}"
    return command


def switch() -> ValueReader[bool]:
    """Return a reader for a setting that is on or off, and off by default."""

    def read(raw: object) -> bool:
        """Parse a word such as true or false."""
        word = str(raw).strip().lower()
        if word not in _TRUE_WORDS + _FALSE_WORDS:
            raise SettingsError(f"{raw!r} is neither on nor off", fix="write true or false")
        return word in _TRUE_WORDS

    return ValueReader(read, False)


def choice(*choices: str) -> ValueReader[str]:
    """Return a reader that accepts one of `choices`. The first is the default."""

    def read(raw: object) -> str:
        """Return the value in lower case. Raise SettingsError if it is not one of the choices."""
        word = _as_text(raw).lower()
        if word not in choices:
            raise SettingsError(f"unknown value {raw!r}", fix=f"use {', '.join(choices)}")
        return word

    return ValueReader(read, choices[0], choices=choices)


def _name_value_pairs(raw: object) -> list[tuple[str, str]]:
    """Return the pairs in a table, a list of NAME=VALUE items, or one string of them quoted as in a shell."""
    if isinstance(raw, Mapping):
        return list(_table_pairs(raw))
    try:
        items = raw if isinstance(raw, list | tuple) else shlex.split(_as_text(raw))
    except ValueError as error:
        raise SettingsError(str(error).lower(), fix="quote values as a shell would") from None
    pairs = []
    for item in map(str, items):
        name, equals, value = item.partition("=")
        if not name or not equals:
            raise SettingsError(f"{item!r} is not NAME=VALUE", fix="write the name, = and the value")
        pairs.append((name, value))
    return pairs


def _table_pairs(table: Mapping[object, object]) -> Iterator[tuple[str, str]]:
    """Yield a table's names and values as text. A list gives one pair for each of its items."""
    for name, value in table.items():
        items = value if isinstance(value, list | tuple) else [value]
        for item in items:
            if isinstance(item, bool):
                yield str(name), str(item).lower()
            elif type(item) is str:
                yield str(name), item  # not stripped, since spaces can matter in a variable
            else:
                yield str(name), str(_as_text(item))


def variables() -> ValueReader[Mapping[str, str]]:
    """Return a reader for a table of environment variables."""

    def read(raw: object) -> Mapping[str, str]:
        """Parse the names and values. Refuse a list as a value, and anything that cannot be in the environment."""
        if isinstance(raw, Mapping):
            for name, value in raw.items():
                if isinstance(value, list | tuple):
                    raise SettingsError(f"{name} is a list", fix="give each variable one value in quotes")
        pairs = _name_value_pairs(raw)
        for name, value in pairs:
            if not re.fullmatch(r"[A-Za-z_]\w*", name, re.ASCII) or "\0" in value:
                raise SettingsError(
                    f"{name!r} cannot be an environment variable", fix="use letters, digits and _"
                )
        return dict(pairs)

    return ValueReader(read, MappingProxyType({}), repeatable=True)


def config_settings() -> ValueReader[Mapping[str, tuple[str, ...]]]:
    """Return a reader for PEP 517 config settings, where a key may have several values."""

    def read(raw: object) -> Mapping[str, tuple[str, ...]]:
        """Return all the values of each key. Nested tables become dotted keys."""
        if isinstance(raw, Mapping):
            raw = dict(_dotted_keys(raw))
        table: dict[str, tuple[str, ...]] = {}
        for name, value in _name_value_pairs(raw):
            table[name] = (*table.get(name, ()), value)
        return table

    return ValueReader(read, MappingProxyType({}), repeatable=True)


def _dotted_keys(table: Mapping[str, object], prefix: str = "") -> Iterator[tuple[str, object]]:
    """Flatten nested tables into dotted keys. TOML reads the unquoted key cmake.define.X as nested tables."""
    for name, value in table.items():
        if isinstance(value, Mapping):
            yield from _dotted_keys(value, f"{prefix}{name}.")
        else:
            yield prefix + name, value


def versions(parse: Callable[[str], T]) -> ValueReader[tuple[T, ...]]:
    """Return a reader for a list of versions. It refuses an unquoted one such as 3.10, which is the number 3.1."""

    def parse_unambiguous(text: str) -> T:
        """Parse one version, but refuse 3.1 and an unquoted number that ends in a zero, such as 2.10."""
        has_trailing_zero = isinstance(text, TomlFloat) and re.fullmatch(r"\d+\.[1-9]\d*0", text)
        if text == "3.1" or has_trailing_zero:
            meant = "3.10" if text == "3.1" else text
            raise SettingsError(
                f"without quotes, {meant} is the number {float(text)}", fix=f'write "{meant}" in quotes'
            )
        return parse(str(text))

    return list_of(parse_unambiguous, WORD_SEPARATOR)


def gpus() -> ValueReader[tuple[GpuTarget, ...]]:
    """Return a reader for a list of GPUs. `native` is stored as None, and looked up when the list is used."""

    def read(raw: object) -> tuple[GpuTarget | None, ...]:
        """Parse the GPUs' names, with None for `native`."""
        # Join names such as "RTX 5080" and "DGX Spark" first, because a space also separates GPUs.
        lines = [re.sub(r"(?i)(rtx|dgx|pro)\s+", r"\1", line) for line in _split_items(raw, _LINE_SEPARATOR)]
        words = _split_items(lines, WORD_SEPARATOR)
        return tuple(None if word.lower() == "native" else parse_gpu(word) for word in words)

    def resolve(stored: tuple[GpuTarget | None, ...]) -> tuple[GpuTarget, ...]:
        """Return the GPUs without repeats, with this machine's GPUs in place of None."""
        targets: list[GpuTarget] = []
        for target in stored:
            if target:
                targets.append(target)
            else:
                targets += native_gpus()
        return tuple(dict.fromkeys(targets))

    return ValueReader(read, (), repeatable=True, resolve=resolve)


def torch_release(text: str) -> str:
    """Parse a torch version such as 2.11, 2.11.0 or torch==2.11, and return only its numbers."""
    match = re.fullmatch(r"(?:torch|v)?=*([1-9]\d?(?:\.(?:0|[1-9]\d?)){1,2})", text.lower())
    if not match:
        raise SettingsError(
            f"{text!r} is not a torch version",
            fix="write one such as 2.11 or 2.11.0; --cuda chooses among its builds",
        )
    return match[1]


def path(text: str) -> Path:
    """Parse a path, and expand a leading `~/`."""
    return Path(text).expanduser() if text.startswith("~/") else Path(text)


def requirement(text: str) -> str:
    """Check that the text is a PEP 508 requirement, and return it unchanged."""
    try:
        Requirement(text)
    except InvalidRequirement:
        raise SettingsError(f"{text!r} is not a requirement", fix="write one such as torch==2.11.0") from None
    return str(text)


def manylinux_tag(text: str) -> str:
    """Parse a manylinux tag, with or without its architecture."""
    tag = text.lower()
    if not re.fullmatch(r"manylinux(_2_\d+|1|2010|2014)(_aarch64|_x86_64)?", tag):
        raise SettingsError(f"unknown platform tag {text!r}", fix="write one such as manylinux_2_28")
    return tag


def size(text: str) -> int:
    """Parse a size such as 100MiB or 1.5GB into a positive number of bytes."""
    match = re.fullmatch(r"(\d{1,15}(?:\.\d+)?)\s*((?:[kmg]i?)?)b?", text.lower())
    count = round(float(match[1]) * _SIZE_UNITS[match[2]]) if match else 0
    if count == 0:
        raise SettingsError(f"{text!r} is not a size", fix="write one such as 100MiB or 1.5GB")
    return count


def duration(text: str, examples: str = "30d, 2w or 12h") -> float:
    """Parse a length of time such as 5h30m into seconds. `examples` is for the error message."""
    if not re.fullmatch(f"(?:{_NUMBER_AND_TIME_UNIT})+", text.strip().lower()):
        raise SettingsError(f"{text!r} is not a length of time", fix=f"write one such as {examples}")
    parts = re.findall(_NUMBER_AND_TIME_UNIT, text.lower())
    return sum(float(number) * _TIME_UNITS[unit] for number, unit in parts)


def positive_integer(text: str) -> int:
    """Parse a whole number from 1 to 999,999."""
    if not re.fullmatch(r"0*[1-9][0-9]{0,5}", text):
        raise SettingsError(f"{text!r} is not a count", fix="write a whole number from 1 up")
    return int(text)


def time_limit(text: str) -> float:
    """Parse a length of time between a second and a year into seconds."""
    seconds = duration(text, "5h30m or 45m")
    if not 1 <= seconds <= _SECONDS_IN_A_YEAR:
        raise SettingsError(f"{text!r} is not between a second and a year", fix="write one such as 5h30m")
    return seconds


class Shard(tuple[int, int]):
    """A shard's number, counted from 1, and the total number of shards."""

    def __str__(self) -> str:
        return f"{self[0]}/{self[1]}"


def shard(text: str) -> Shard:
    """Parse a shard that is written as 2/4."""
    match = re.fullmatch(r"([0-9]{1,4}) ?/ ?([0-9]{1,4})", text)
    if not match:
        raise SettingsError(f"{text!r} is not a shard", fix="write its number and their count, as in 2/4")
    number, count = map(int, match.groups())
    if not 1 <= number <= count:
        last = max(count, 1)
        raise SettingsError(
            f"there is no shard {number} of {count}", fix=f"count from 1/{last} to {last}/{last}"
        )
    return Shard((number, count))


def cpu_name(text: str) -> str:
    """Check that the text looks like a CPU's name. The build asks gcc later whether it knows the CPU."""
    name = text.lower()
    if not re.fullmatch(r"[a-z][a-z0-9.+-]*", name) or name.partition("+")[0] == "native":
        raise SettingsError(
            f"{text!r} is not the name of a CPU", fix="write one such as grace, gb10 or neoverse-v2"
        )
    return name


def did_you_mean(name: str, known: Iterable[str]) -> str:
    """Return "did you mean X?", with the known name that is closest to a misspelt one."""
    import difflib  # imported here, because only a mistyped name needs it

    [closest] = difflib.get_close_matches(name, list(known), n=1, cutoff=0)
    return f"did you mean {closest}?"


def non_baseline_cpu(name: str | None, arch: str | None) -> str | None:
    """Return the `cpu` setting if it applies to this architecture and is not the baseline, or else None."""
    return name if arch == "aarch64" and name != BASELINE_CPU else None


def conda_name(spec: str) -> str:
    """Return the package's name in a conda spec: `zstd` for `conda-forge::zstd>=1.5`."""
    without_channel = spec.rpartition("::")[2]
    return re.split(r"[^\w.-]", without_channel.lower())[0]
