"""The CMake commands and variables through which a word gets to the compiler."""

import posixpath
import re
from collections.abc import Collection, Iterable, Mapping, Sequence

from tms_wheelkit.scan.cmake.commands import joined
from tms_wheelkit.scan.cmake.variables import ROOT, Value
from tms_wheelkit.scan.kinds import COMPILED, kind_of
from tms_wheelkit.scan.reach import Reach
from tms_wheelkit.scan.words import GAP, Word

# Variables that CMake, FindCUDA or torch read by themselves.
_READ_BY_CMAKE = re.compile(
    r"CMAKE_(?!REQUIRED)\w+_(?:FLAGS(?:_RELEASE)?|ARCHITECTURES|COMPILER|PATH)|CUDA_(?:NVCC_FLAGS|TOOLKIT_ROOT_DIR)"
    r"|CUDAToolkit_ROOT|(?:ENV\{)?TORCH_CUDA_ARCH_LIST\}?"
)
_RULE = re.compile(
    r"add_(?:library|executable|compile_\w+|definitions|link_options)|target_\w+|(?:include|link)_directories"
    r"|link_libraries|set_(?:\w+_)?propert(?:y|ies)|\w+_add_(?:module|library|executable)"
)


def is_rule(command: str) -> bool:
    return bool(_RULE.fullmatch(command))


class Rules:
    def __init__(self, read: Collection[str]) -> None:
        """`read` has the variables that some CMake file refers to."""
        self._read = read
        self.words: dict[Word, None] = {}

    def emit(self, words: Iterable[Word], reach: Reach, context: str) -> None:
        for word in words:
            text, here = word.text.removeprefix(ROOT), word.reach.within(reach)
            fallback = word.fallback or not word.reach.certain
            self.words[Word(text, word.file, word.line, here, context, fallback, word.for_sources)] = None

    def use_variables(self, variables: Mapping[str, Value], reach: Reach) -> None:
        """At the end of a folder, so that flags which were set for a probe and then restored do not count."""
        for name, value in variables.items():
            if _READ_BY_CMAKE.fullmatch(name):
                self.emit(value.words, reach, name)
            elif value.words and name not in self._read:
                self.emit(value.words, reach.given(None, f"no CMake file here reads {name}"), name)

    def use(self, command: str, values: Sequence[Value], reach: Reach, folder: str) -> None:
        if not is_rule(command):
            reach = reach.given(None, f"it depends on what {command}() does with it")
        sources = _sources_given_properties(command, values, folder)
        key = ""
        for value in values:
            text, words = value.text or "", value.words
            if sources:  # giving a file properties does not compile it
                words = tuple(
                    one._replace(for_sources=sources) for one in words if kind_of(one.text) not in COMPILED
                )
            if command.startswith("find_"):
                words = tuple(word._replace(fallback=True) for word in words)
            if "definitions" in command or key == "COMPILE_DEFINITIONS":
                scope = reach.given(None if sources else True, "it is defined for some sources only")
                self.emit(
                    (word._replace(text=f"-D{word.text}") for word in words if word.text[:1] != "-"),
                    scope,
                    "",
                )
            self.emit(
                (_placed(word, folder) for word in words),
                reach,
                f"{command} {key}{' CUDA' * (':CUDA>' in text)}",
            )
            key = text if text.isupper() and text.isidentifier() else key


def _sources_given_properties(command: str, values: Sequence[Value], folder: str) -> tuple[str, ...]:
    if command != "set_source_files_properties" and not (values and values[0].text == "SOURCE"):
        return ()
    placed = (_placed(word, folder).text for word in joined(values).words if kind_of(word.text) in COMPILED)
    return tuple(posixpath.normpath(text).removeprefix(f"{ROOT}/") for text in placed)


def _placed(word: Word, folder: str) -> Word:
    """A source's name is taken from the folder of the rule, wherever the name was written."""
    if kind_of(word.text) in COMPILED and not word.text.startswith(("/", GAP, "-")):
        return word._replace(text=f"{folder}/{word.text}")
    return word
