"""CMake's variables, each word remembering the line that it came from."""

import itertools
import re
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

from tms_wheelkit.scan import names
from tms_wheelkit.scan.cmake.syntax import Argument
from tms_wheelkit.scan.reach import ALWAYS, maybe
from tms_wheelkit.scan.words import GAP, Word

ROOT = "/<project>"
_REFERENCE = re.compile(r"\$(ENV|CACHE)?\{([^${}]*)\}")
_PIECE = re.compile(r'(?:\$\w*\{(?:[^{}]|\{[^{}]*\})*\}|[^\s;"\\]|\\(?!["\n]))+')
_EXPRESSION_PIECE = re.compile(r'(?:\$\w*\{[^{}]*\}|[^\s;"\\<>:$])+')
_EXPRESSION = re.compile(r"\$<([^<>:]*)(?::([^<>]*))?>")
_MOST_SPELLINGS = 2000
_LONGEST_TEXT = 2000


class Value(NamedTuple):
    text: str | None  # with GAP where it is not known; None: not defined
    words: tuple[Word, ...] = ()


UNSET = Value(None)
UNKNOWN = Value(GAP)


def _is_false_everywhere(name: str) -> bool:
    return bool(
        re.fullmatch(
            r"WIN32|WIN64|APPLE|IOS|ANDROID|CYGWIN|MINGW|MSYS|EMSCRIPTEN|BORLAND|XCODE|MSVC\w*|BSD", name
        )
    )


_TARGET = {
    **dict.fromkeys(("CMAKE_SYSTEM_PROCESSOR", "CMAKE_HOST_SYSTEM_PROCESSOR"), "aarch64"),
    **dict.fromkeys(("CMAKE_SYSTEM_NAME", "CMAKE_HOST_SYSTEM_NAME"), "Linux"),
    **dict.fromkeys(("CMAKE_C_COMPILER_ID", "CMAKE_CXX_COMPILER_ID"), "GNU"),
    **dict.fromkeys(
        ("UNIX", "LINUX", "CMAKE_HOST_UNIX", "CMAKE_COMPILER_IS_GNUCC", "CMAKE_COMPILER_IS_GNUCXX"), "1"
    ),
    **dict.fromkeys(("CMAKE_OSX_ARCHITECTURES", "CMAKE_GENERATOR_PLATFORM", "CMAKE_VS_PLATFORM_NAME"), ""),
    "CMAKE_CUDA_COMPILER_ID": "NVIDIA",
    "CMAKE_LIBRARY_ARCHITECTURE": "aarch64-linux-gnu",
    "CMAKE_SIZEOF_VOID_P": "8",
    "CMAKE_BUILD_TYPE": "Release",
}


class Variables:
    def __init__(self, is_own: Callable[[str], bool], values: dict[str, Value] | None = None) -> None:
        """`is_own` tells the variables that only the project sets, which are undefined until it does."""
        self._is_own = is_own
        self.values = values or {}

    def copy(self) -> "Variables":
        return Variables(self._is_own, dict(self.values))

    def get(self, name: str) -> Value:
        if name in self.values:
            return self.values[name]
        if name in _TARGET:
            return Value(_TARGET[name])
        return UNSET if _is_false_everywhere(name) or self._is_own(name) else UNKNOWN

    def join(self, outcomes: Sequence["Variables"], doubt: str) -> None:
        """Go on from the end of any one of several branches."""
        old = self.values
        changed = {
            name for one in outcomes for name, value in one.values.items() if old.get(name) is not value
        }
        for name in changed:
            values = [one.get(name) for one in outcomes]
            common = set(values[0].words).intersection(*(value.words for value in values[1:]))
            words = dict.fromkeys(
                word if word in common else word._replace(reach=word.reach.given(None, doubt))
                for value in values
                for word in value.words
            )
            texts = {value.text for value in values}
            old[name] = Value(texts.pop() if len(texts) == 1 else GAP, tuple(words))

    def text(self, template: str) -> str:
        def value(match: re.Match[str]) -> str:
            return GAP if match[1] == "ENV" or GAP in match[2] else shortened(self.get(match[2]).text or "")

        for _ in range(4):  # a name may itself hold references
            template, count = _REFERENCE.subn(value, template)
            if not count:
                break
        return template

    def expand(self, arguments: Iterable[Argument], file: str) -> Value:
        texts, words = [], list[Word]()
        for argument in arguments:
            texts.append(text := self.text(argument.text))
            has_expression = "$<" in argument.text
            found: list[Word] = []
            for piece in (_EXPRESSION_PIECE if has_expression else _PIECE).finditer(argument.text):
                line = argument.line + argument.text.count("\n", 0, piece.start())
                found += self._spellings(Word(piece[0], file, line, ALWAYS))
            words += _generated(found, text) if has_expression else found
        return Value(";".join(filter(None, texts)), tuple(dict.fromkeys(words)))

    def _spellings(self, word: Word) -> Sequence[Word]:
        """The words that a piece of an argument stands for."""
        if "$" not in word.text:
            return [word]
        # Names that are made of other variables are worked out first.
        text = re.sub(
            r"(?<=\$\{)[^{}]*(?:\$\{[^{}]*\}[^{}]*)+(?=\})", lambda name: self.text(name[0]), word.text
        )
        if (whole := _REFERENCE.fullmatch(text)) and (value := self.get(whole[2])).words and not whole[1]:
            return value.words
        choices: list[Sequence[Word]] = []
        for index, part in enumerate(re.split(r"(\$\w*\{[^{}]*\})", text)):
            words = self.get(part[2:-1]).words if index % 2 else ()
            choices.append(words or [word._replace(text=self.text(part))])
        spellings = itertools.islice(itertools.product(*choices), _MOST_SPELLINGS)
        return [glued for parts in spellings if (glued := _glued(word, parts)).text]


def _glued(written: Word, parts: Sequence[Word]) -> Word:
    """A fixed folder or processor is blamed on the line that spells it out."""
    origin = next((part for part in parts if names.may_be_in(part.text)), written)
    return origin._replace(text="".join(part.text for part in parts), reach=min(part.reach for part in parts))


def shortened(text: str) -> str:
    """No condition looks at the end of a long list."""
    return text if len(text) <= _LONGEST_TEXT else text[:_LONGEST_TEXT] + GAP


def is_true(text: str) -> bool:
    false = ("", "0", "OFF", "NO", "FALSE", "N", "IGNORE", "NOTFOUND")
    return text.upper() not in false and not text.endswith("-NOTFOUND")


def _generated(words: Iterable[Word], text: str) -> list[Word]:
    """The words that are left once generator expressions have been worked out."""
    sure, possible = _generate(text, unknown="0"), _generate(text, unknown="1")
    doubt = maybe("it depends on a generator expression")
    return [
        word if word.text in sure else word._replace(reach=word.reach.within(doubt))
        for word in words
        if word.text in possible or GAP in word.text or GAP in possible
    ]


def _generate(text: str, unknown: str) -> str:
    def value(match: re.Match[str]) -> str:
        name, content = match[1], match[2] or ""
        if name in ("0", "1", "?"):
            return content if name.replace("?", unknown) == "1" else ""
        if name == "IF" and content.count(",") >= 2:
            test, first, second = content.split(",", 2)
            return {"1": first, "0": second}.get(test, f"{first} {second}" * int(unknown))
        return _test(name, content)

    count = 1
    while count:
        text, count = _EXPRESSION.subn(value, text)
    return text


def _test(name: str, content: str) -> str:
    parts = content.split(",")
    if name in ("BUILD_INTERFACE", "LOWER_CASE", "UPPER_CASE"):
        return content
    if name in ("AND", "OR"):
        decisive, other = ("0", "1") if name == "AND" else ("1", "0")
        return decisive if decisive in parts else other if set(parts) == {other} else "?"
    if name == "NOT":
        return {"0": "1", "1": "0"}.get(content, "?")
    if GAP in content:
        return "?"
    known = {
        "BOOL": is_true(content),
        "STREQUAL": len(set(parts)) == 1,
        "CONFIG": "release" in content.lower().split(","),
        "PLATFORM_ID": "Linux" in parts,
        "COMPILE_LANGUAGE": True,
        **dict.fromkeys(
            ("C_COMPILER_ID", "CXX_COMPILER_ID", "COMPILE_LANG_AND_ID"), bool({"GNU", "NVIDIA"} & {*parts})
        ),
    }
    return str(int(known[name])) if name in known and content else "?"
