"""CMake's text as nested commands."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

_TOKEN = re.compile(
    r"""\#\[(=*)\[.*?\]\1\] | \#[^\n]*
      | \[(=*)\[(?P<bracket>.*?)\]\2\]
      | "(?P<quoted>(?:[^"\\]++|\\.)*+)"
      | (?P<plain>[()] | (?:[^\s()\#"\\]++|\\.|"[^"\n]*+")++)""",
    re.DOTALL | re.VERBOSE,
)
_BLOCKS = ("if", "foreach", "while", "function", "macro")


class Argument(NamedTuple):
    text: str
    line: int
    quoted: bool


@dataclass
class Command:
    name: str
    arguments: list[Argument]
    file: str
    body: "list[Command]" = field(default_factory=list)
    alternatives: "list[Command]" = field(default_factory=list)  # of an `if`: each `elseif` and `else`

    def __str__(self) -> str:
        return f"{self.name}({' '.join(argument.text for argument in self.arguments)})"


def parse(file: str, text: str) -> list[Command]:
    top: list[Command] = []
    blocks: list[Command] = []
    for command in _commands(file, text):
        inner = blocks[-1] if blocks else None
        if inner and command.name == f"end{inner.name}":
            blocks.pop()
        elif inner and inner.name == "if" and command.name in ("elseif", "else"):
            inner.alternatives.append(command)
        else:
            ([inner, *inner.alternatives][-1].body if inner else top).append(command)
            if command.name in _BLOCKS:
                blocks.append(command)
    return top


def _commands(file: str, text: str) -> Iterator[Command]:
    name, depth, line, position = "", 0, 1, 0
    arguments: list[Argument] = []
    for match in _TOKEN.finditer(text):
        if match[0].startswith("#"):
            continue
        line += text.count("\n", position, match.start())
        position = match.start()
        plain = match["plain"]
        depth += (plain == "(") - (plain == ")")
        if depth <= 0:
            if plain == ")" and not depth:
                yield Command(name.lower(), arguments[1:], file)
            name, depth, arguments = plain or "", 0, []
        elif arguments and _is_unfinished(arguments[-1]) and plain not in ("(", ")"):
            last = arguments[-1]
            gap = "\n" * (line - last.line - last.text.count("\n")) or " "
            arguments[-1] = last._replace(text=f"{last.text}{gap}{plain or match['quoted'] or ''}")
        else:
            arguments.append(Argument(plain or match["quoted"] or match["bracket"] or "", line, not plain))


def _is_unfinished(argument: Argument) -> bool:
    """A generator expression may run on over several arguments."""
    return argument.text.count("$<") > argument.text.count(">")
