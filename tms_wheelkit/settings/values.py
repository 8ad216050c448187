"""Readers that turn a value as typed (in a flag, a variable, TOML or Python) into its parsed form."""

import re
import shlex
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from types import MappingProxyType
from typing import Any, Generic, TypeVar

from tms_wheelkit.cuda.gpus import GpuTarget, parse_gpu
from tms_wheelkit.errors import SettingsError

T = TypeVar("T")
WORDS = r"[,;\s]+"
BASELINE_CPU = "baseline"
_LINES = r"[\r\n]+"
_LONGEST_LIMIT = 365 * 86400
_SIZE_UNITS = {"": 1, "k": 10**3, "m": 10**6, "g": 10**9, "ki": 2**10, "mi": 2**20, "gi": 2**30}


class Number(str):
    """A TOML float, kept as it was typed."""


@dataclass(frozen=True)
class Reader(Generic[T]):
    """How one kind of setting is read, and its value when it is not set."""

    read: Callable[[object], Any]
    default: T
    repeatable: bool = False
    choices: tuple[str, ...] = ()
    finish: Callable[[Any], T] | None = None  # work put off until a command asks for the value


def _text(raw: object) -> str:
    if isinstance(raw, bool) or not isinstance(raw, str | int | float | Path):
        kind = {bool: "true or false", dict: "a table", list: "a list"}.get(type(raw), type(raw).__name__)
        raise SettingsError(f"expected text, not {kind}", fix='write one value in quotes, as "..."')
    if "\0" in str(raw):
        raise SettingsError(f"{str(raw)!r} holds a null character", fix="remove it")
    return raw.strip() if type(raw) is str else raw if isinstance(raw, Number) else str(raw)


def _items(raw: object, separator: str) -> list[str]:
    items = raw if isinstance(raw, list | tuple | set | frozenset) else [raw]
    texts = [_text(item) for item in items]
    parts = ([text] if isinstance(text, Number) else re.split(separator, text) for text in texts)
    return [
        part if isinstance(part, Number) else part.strip() for some in parts for part in some if part.strip()
    ]


def one(parse: Callable[[str], T]) -> Reader[T | None]:
    return Reader(lambda raw: parse(text) if (text := _text(raw)) else None, None)


def one_or(parse: Callable[[str], T], default: T) -> Reader[T]:
    return Reader(lambda raw: parse(text) if (text := _text(raw)) else default, default)


def many(parse: Callable[[str], T], separator: str = _LINES) -> Reader[tuple[T, ...]]:
    """A list, for which one value may stand."""
    return Reader(lambda raw: tuple(dict.fromkeys(map(parse, _items(raw, separator)))), (), repeatable=True)


def command() -> Reader[str | None]:
    """A shell command, or a list of them to run in turn."""

    def read(raw: object) -> str | None:
        lines = [line for line in map(_text, raw if isinstance(raw, list) else [raw]) if line]
        if len(lines) > 1:  # in `a && b; c` and `a && b || c`, c would hide that a failed
            lines = [f"{{ :\n{line}\n}}" if re.search(r"[;&|#\n]", line) else line for line in lines]
        return " && ".join(lines) or None

    return Reader(read, None)


def switch() -> Reader[bool]:
    def read(raw: object) -> bool:
        word = str(raw).strip().lower()
        if word not in ("1", "true", "yes", "on", "0", "false", "no", "off"):
            raise SettingsError(f"{raw!r} is neither on nor off", fix="write true or false")
        return word in ("1", "true", "yes", "on")

    return Reader(read, False)


def choice(*choices: str) -> Reader[str]:
    """One of `choices`; the first is the default."""

    def read(raw: object) -> str:
        if (word := _text(raw).lower()) not in choices:
            raise SettingsError(f"unknown value {raw!r}", fix=f"use {', '.join(choices)}")
        return word

    return Reader(read, choices[0], choices=choices)


def _pairs(raw: object) -> list[tuple[str, str]]:
    if isinstance(raw, Mapping):
        return [
            (
                str(name),
                str(item).lower()
                if isinstance(item, bool)
                else item
                if type(item) is str
                else str(_text(item)),
            )
            for name, value in raw.items()
            for item in (value if isinstance(value, list | tuple) else [value])
        ]
    try:
        items = raw if isinstance(raw, list | tuple) else shlex.split(_text(raw))
    except ValueError as error:
        raise SettingsError(str(error).lower(), fix="quote values as a shell would") from None
    pairs = [str(item).partition("=") for item in items]
    if bad := [name + equals + value for name, equals, value in pairs if not (name and equals)]:
        raise SettingsError(f"{bad[0]!r} is not NAME=VALUE", fix="write the name, = and the value")
    return [(name, value) for name, _, value in pairs]


def variables() -> Reader[Mapping[str, str]]:
    def read(raw: object) -> Mapping[str, str]:
        if isinstance(raw, Mapping) and (lists := [n for n, v in raw.items() if isinstance(v, list | tuple)]):
            raise SettingsError(f"{lists[0]} is a list", fix="give each variable one value in quotes")
        pairs = _pairs(raw)
        for name, value in pairs:
            if not re.fullmatch(r"[A-Za-z_]\w*", name, re.ASCII) or "\0" in value:
                raise SettingsError(
                    f"{name!r} cannot be an environment variable", fix="use letters, digits and _"
                )
        return dict(pairs)

    return Reader(read, MappingProxyType({}), repeatable=True)


def multi_table() -> Reader[Mapping[str, tuple[str, ...]]]:
    """A table whose keys may repeat, as PEP 517 settings do."""

    def flatten(table: Mapping[str, object], prefix: str) -> Iterable[tuple[str, object]]:
        # TOML reads the unquoted key cmake.define.X as nested tables.
        for name, value in table.items():
            yield from (
                flatten(value, f"{prefix}{name}.") if isinstance(value, Mapping) else [(prefix + name, value)]
            )

    def read(raw: object) -> Mapping[str, tuple[str, ...]]:
        table: dict[str, tuple[str, ...]] = {}
        for name, value in _pairs(dict(flatten(raw, "")) if isinstance(raw, Mapping) else raw):
            table[name] = (*table.get(name, ()), value)
        return table

    return Reader(read, MappingProxyType({}), repeatable=True)


def versions(parse: Callable[[str], T]) -> Reader[tuple[T, ...]]:
    """Versions may be written as numbers, unless the number is another version: 3.10 is 3.1."""

    def unambiguous(text: str) -> T:
        if text == "3.1" or (isinstance(text, Number) and re.fullmatch(r"\d+\.[1-9]\d*0", text)):
            meant = "3.10" if text == "3.1" else text
            raise SettingsError(
                f"without quotes, {meant} is the number {float(text)}", fix=f'write "{meant}" in quotes'
            )
        return parse(str(text))

    return many(unambiguous, WORDS)


def torch_release(text: str) -> str:
    if not (found := re.fullmatch(r"(?:torch|v)?=*([1-9]\d?(?:\.(?:0|[1-9]\d?)){1,2})", text.lower())):
        raise SettingsError(
            f"{text!r} is not a torch version",
            fix="write one such as 2.11 or 2.11.0; --cuda chooses among its builds",
        )
    return found[1]


def gpus() -> Reader[tuple[GpuTarget, ...]]:
    def read(raw: object) -> tuple[GpuTarget | None, ...]:
        joined = [re.sub(r"(?i)(rtx|dgx|pro)\s+", r"\1", item) for item in _items(raw, _LINES)]
        return tuple(None if word.lower() == "native" else parse_gpu(word) for word in _items(joined, WORDS))

    def finish(targets: tuple[GpuTarget | None, ...]) -> tuple[GpuTarget, ...]:
        from tms_wheelkit.cuda.gpus import native_gpus

        return tuple(dict.fromkeys(t for target in targets for t in ([target] if target else native_gpus())))

    return Reader(read, (), repeatable=True, finish=finish)


def path(text: str) -> Path:
    return Path(text).expanduser() if text.startswith("~/") else Path(text)


def requirement(text: str) -> str:
    from packaging.requirements import InvalidRequirement, Requirement

    try:
        Requirement(text)
    except InvalidRequirement:
        raise SettingsError(f"{text!r} is not a requirement", fix="write one such as torch==2.11.0") from None
    return str(text)


def manylinux_tag(text: str) -> str:
    word = text.lower()
    if not re.fullmatch(r"manylinux(_2_\d+|1|2010|2014)(_aarch64|_x86_64)?", word):
        raise SettingsError(f"unknown platform tag {text!r}", fix="write one such as manylinux_2_28")
    return word


def size(text: str) -> int:
    match = re.fullmatch(r"(\d{1,15}(?:\.\d+)?)\s*((?:[kmg]i?)?)b?", text.lower())
    if not match or not (count := round(float(match[1]) * _SIZE_UNITS[match[2]])):
        raise SettingsError(f"{text!r} is not a size", fix="write one such as 100MiB or 1.5GB")
    return count


def duration(text: str, examples: str = "30d, 2w or 12h") -> float:
    """In seconds."""
    units = {"s": 1, "m": 60, "h": 3600, "d": 86400, "w": 7 * 86400}
    part = r"(\d{1,9}(?:\.\d+)?) ?([smhdw])(?:ec(?:ond)?|in(?:ute)?|our|ay|eek)?s? ?"
    if not re.fullmatch(f"(?:{part})+", text.strip().lower()):
        raise SettingsError(f"{text!r} is not a length of time", fix=f"write one such as {examples}")
    return sum(float(number) * units[unit] for number, unit in re.findall(part, text.lower()))


def positive(text: str) -> int:
    if not re.fullmatch(r"0*[1-9][0-9]{0,5}", text):
        raise SettingsError(f"{text!r} is not a count", fix="write a whole number from 1 up")
    return int(text)


def time_limit(text: str) -> float:
    if not 1 <= (seconds := duration(text, "5h30m or 45m")) <= _LONGEST_LIMIT:
        raise SettingsError(f"{text!r} is not between a second and a year", fix="write one such as 5h30m")
    return seconds


class Shard(tuple[int, int]):
    """Its number, from 1, and how many there are."""

    def __str__(self) -> str:
        return f"{self[0]}/{self[1]}"


def shard(text: str) -> Shard:
    if not (found := re.fullmatch(r"([0-9]{1,4}) ?/ ?([0-9]{1,4})", text)):
        raise SettingsError(f"{text!r} is not a shard", fix="write its number and their count, as in 2/4")
    number, count = map(int, found.groups())
    if not 1 <= number <= count:
        raise SettingsError(
            f"there is no shard {number} of {count}",
            fix=f"count from 1/{count or 1} to {count or 1}/{count or 1}",
        )
    return Shard((number, count))


def suggest(name: str, known: Iterable[str]) -> str:
    import difflib

    return f"did you mean {difflib.get_close_matches(name, list(known), n=1, cutoff=0)[0]}?"


def cpu_name(text: str) -> str:
    """Whether gcc knows it is asked later, where there is a gcc."""
    name = text.lower()
    if not re.fullmatch(r"[a-z][a-z0-9.+-]*", name) or name.partition("+")[0] == "native":
        raise SettingsError(
            f"{text!r} is not the name of a CPU", fix="write one such as grace, gb10 or neoverse-v2"
        )
    return name


def special_cpu(name: str | None, arch: str | None) -> str | None:
    """The `cpu` setting, where it asks more of `arch` than every CPU has."""
    return name if arch == "aarch64" and name != BASELINE_CPU else None


def conda_name(spec: str) -> str:
    """The package of a spec such as conda-forge::zstd>=1.5."""
    return re.split(r"[^\w.-]", spec.rpartition("::")[2].lower())[0]
