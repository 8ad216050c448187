"""The CMake commands that work out a variable's value."""

import posixpath
import re
from collections.abc import Callable, Sequence

from tms_wheelkit.scan import x86
from tms_wheelkit.scan.c import predefined
from tms_wheelkit.scan.cmake import conditions
from tms_wheelkit.scan.cmake.variables import ROOT, UNKNOWN, UNSET, Value, Variables, shortened
from tms_wheelkit.scan.globs import Globber
from tms_wheelkit.scan.words import GAP

Results = dict[str, Value]


def joined(values: Sequence[Value], separator: str = ";") -> Value:
    text = separator.join(value.text for value in values if value.text)
    words = dict.fromkeys(word for value in values for word in value.words)
    return Value(shortened(text), tuple(words))


def outputs(names: Sequence[str]) -> Results:
    """For a command that is not followed: any bare name among its arguments may be a variable that it sets."""
    return {name: UNKNOWN for name in names if name.isidentifier()}


def run_list(names: Sequence[str], values: Sequence[Value], variables: Variables) -> Results:
    action, name = names[0], names[1]
    old = variables.get(name)
    if action in ("APPEND", "PREPEND", "INSERT"):
        return {name: joined([old, *values[2 + (action == "INSERT") :]])}
    if action == "REMOVE_ITEM":
        gone = {posixpath.normpath(word.text) for value in values[2:] for word in value.words}
        return {name: _keeping(old, lambda text: posixpath.normpath(text) not in gone)}
    if action == "FILTER":
        return {
            name: _keeping(old, lambda text: conditions.matches(names[4], text) is (names[2] == "INCLUDE"))
        }
    if action == "TRANSFORM" and names[2] == "PREPEND":
        words = tuple(word._replace(text=names[3] + word.text) for word in old.words)
        return {names[-1] if "OUTPUT_VARIABLE" in names else name: Value(GAP, words)}
    if action == "JOIN":
        return {names[3]: Value(GAP, old.words)}
    return outputs(names[2:])


def _keeping(old: Value, keep: Callable[[str], bool]) -> Value:
    return Value(GAP, tuple(word for word in old.words if keep(word.text)))


def run_string(names: Sequence[str], values: Sequence[Value], variables: Variables) -> Results:
    action = names[0]
    if action in ("APPEND", "PREPEND"):
        return {names[1]: joined([variables.get(names[1]), *values[2:]], "")}
    if action in ("CONCAT", "JOIN"):
        first = 1 + (action == "JOIN")
        return {names[first]: joined(values[first + 1 :], names[1] * (action == "JOIN"))}
    if action in ("TOLOWER", "TOUPPER", "STRIP"):
        changed = {"TOLOWER": names[1].lower(), "TOUPPER": names[1].upper(), "STRIP": names[1].strip()}
        return {names[2]: Value(changed[action], values[1].words if action == "STRIP" else ())}
    if action == "REPLACE":
        old = joined(values[4:])
        return {
            names[3]: _keeping(old, lambda text: not names[1].strip("; ") or names[1].strip() not in text)
        }
    if names[:2] == ["REGEX", "MATCH"] and GAP not in (text := "".join(names[4:])):
        return {names[3]: Value("") if conditions.matches(names[2], text) is False else UNKNOWN}
    return outputs(names[1:])


def run_glob(names: Sequence[str], values: Sequence[Value], folder: str, globber: Globber) -> Results:
    found = []
    for word in joined(values[2:]).words:
        pattern = word.text if word.text.startswith("/") else f"{folder}/{word.text}"
        pattern = posixpath.normpath(pattern).removeprefix(f"{ROOT}/")
        if names[0] == "GLOB_RECURSE":
            pattern = posixpath.join(posixpath.dirname(pattern), "**", posixpath.basename(pattern))
        if GAP in pattern:
            found.append(word)
        else:
            found += [word._replace(text=f"{ROOT}/{path}") for path in globber.matching(pattern)]
    return {names[1]: Value(GAP, tuple(found))}


def run_probe(command: str, names: Sequence[str], variables: Variables) -> Results:
    """`check_cxx_compiler_flag` and its kin, which fail on aarch64 when given anything of x86's."""
    flags = [word.text for word in variables.get("CMAKE_REQUIRED_FLAGS").words]
    fails = x86.is_in_probe(" ".join([*names, *flags]))
    fails = fails or (command.endswith("symbol_exists") and predefined.is_foreign(names[0]))
    results = names[:1] if command.startswith("try_") else [name for name in names[1:] if name.isidentifier()]
    return {name: Value("") if fails else UNKNOWN for name in results if name not in ("C", "CXX")}


def run_process(names: Sequence[str]) -> Results:
    results = outputs(names[1:])
    if re.search(r"\buname -[mp]\b", " ".join(names)) and "OUTPUT_VARIABLE" in names[:-1]:
        results[names[names.index("OUTPUT_VARIABLE") + 1]] = Value("aarch64")
    return results


def run_option(names: Sequence[str], variables: Variables) -> Results:
    """An option keeps its default unless something has set it, or might."""
    if variables.get(names[0]) != UNSET:
        return {}
    return {names[0]: Value(names[2] if len(names) > 2 else "OFF")}
