"""Follows each compilation through its conditionals and headers, and records the faults that it comes to."""

import posixpath
import re
from collections import defaultdict
from collections.abc import Callable, Iterable
from functools import cache

from tms_wheelkit.scan.c import predefined
from tms_wheelkit.scan.c.macros import (
    DEFINED,
    UNDEFINED,
    UNKNOWN,
    Macro,
    Macros,
    Meanings,
    Site,
    Snapshot,
    defined_as,
    evaluate,
    is_defined,
)
from tms_wheelkit.scan.c.outline import Assign, Branch, Include, Node, Outline, declared, outline
from tms_wheelkit.scan.c.survey import SIMDE_ALIASES, Survey, unused_parameters
from tms_wheelkit.scan.c.text import Included
from tms_wheelkit.scan.paths import Kind, is_aside
from tms_wheelkit.scan.reach import ALWAYS, NEVER, Fault, Reach, Truth, any_of, negated, undecided

# Libraries that give x86's intrinsics to other architectures.
_SSE_SHIM, _FULL_SHIM = declared("SSE"), declared("every intrinsic")
_SSE_NAME = re.compile(r"_mm_|_m_|_MM_|__m64|__m128|_rdtsc")
_SIMPLE_TEST = re.compile(r"(!?)\s*defined\s*(?:\(\s*(\w+)\s*\)|\s(\w+))")
_REMEMBERED_READINGS = 12


class Preprocessor:
    def __init__(self, survey: Survey, from_build: Callable[[str], Meanings | None]) -> None:
        self.reached: dict[Fault, Reach] = {}
        self._survey = survey
        self._from_build = from_build
        self._initial = cache(self._initial_meanings)
        self._outline_of_included = cache(self._outline)
        # What reading a header did, by the macros that it touched. Most includes repeat an earlier one.
        self._readings: dict[tuple[str, int, Kind], list[tuple[Snapshot, Snapshot]]] = defaultdict(list)
        self._macros = Macros(self._initial, {})
        self._read_before: set[str] = set()
        self._stack: list[str] = []
        self._language: Kind = "header"
        self._ceiling = ALWAYS  # whether the file in hand is compiled at all

    def compile(self, path: str, language: Kind, reach: Reach) -> None:
        """Give the files that are surely compiled first. `language` is "header" for one that nothing includes."""
        start = dict.fromkeys(predefined.LANGUAGE_MACROS, UNKNOWN if language == "header" else UNDEFINED)
        start |= {name: defined_as(body) for name, body in predefined.predefined(language).items()}
        self._macros = Macros(self._initial, start)
        self._stack = []
        self._language = language
        self._ceiling = reach
        self._read(path, ALWAYS)

    def _initial_meanings(self, name: str) -> Meanings:
        if name.startswith(declared("")):
            return UNDEFINED
        if name in predefined.FROM_LIBC:
            return defined_as(predefined.FROM_LIBC[name])
        given = self._from_build(name)
        if predefined.is_foreign(name) and not (given and is_defined(given)):
            return UNDEFINED
        if given:
            return given
        # A macro that the project defines for itself is not expected to come from anywhere else.
        own = name in self._survey.intrinsics or (
            self._survey.is_followed(name) and not predefined.is_system(name)
        )
        return UNDEFINED if own else UNKNOWN

    def _outline(self, path: str) -> Outline:
        return outline(self._survey.sources[path], self._survey)

    def _read(self, path: str, reach: Reach) -> None:
        """`path` may stand for a group of files, of which any one is meant."""
        group = self._survey.includes.groups.get(path)
        # A file that nothing includes is read once. Keeping its outline would only slow the garbage collector.
        outlined = self._outline_of_included if self._survey.includers.get(path) else self._outline
        nodes, once = ([], None) if group else outlined(path)
        macros = self._macros
        # A header that may have been read already is read again: either way it has been, afterwards.
        if path in self._stack or (once and is_defined(macros.get(once))):
            return
        readings = self._readings[path, reach.level, self._language]
        for before, after in readings:
            if macros.matches(before):
                macros.replay(before, after)
                return
        mark = macros.mark()
        if once:
            macros.set(once, DEFINED)
        self._stack.append(path)
        if group:
            self._read_any(group, reach)
        self._run(nodes, reach)
        self._stack.pop()
        if path in self._read_before:
            readings[:] = [macros.since(mark), *readings[: _REMEMBERED_READINGS - 1]]
        self._read_before.add(path)

    def _run(self, nodes: Iterable[Node], reach: Reach) -> None:
        for node in nodes:
            if isinstance(node, Site):
                self._visit(node, reach, set())
            elif isinstance(node, Assign):
                self._macros.set(*node)
            elif isinstance(node, Include):
                self._include(node, reach)
            else:
                self._choose(node, reach)

    def _choose(self, branches: list[Branch], reach: Reach) -> None:
        macros = self._macros
        outcomes: list[Snapshot] = []
        start = macros.mark()
        for branch in branches:
            truth = evaluate(branch.condition, macros.get, self._has_header)
            if truth is None:
                reach = reach.given(None, undecided(branch.guard))
                mark = macros.mark()
                self._assume(branch.condition, True)
                self._run(branch.nodes, reach)
                outcomes.append(macros.undo(mark))
                self._assume(branch.condition, False)
            elif truth:
                self._run(branch.nodes, reach)
                break
        if outcomes:
            macros.join([*outcomes, macros.undo(start)])

    def _assume(self, condition: str, holds: bool) -> None:
        if test := _SIMPLE_TEST.fullmatch(condition):
            name = test[2] or test[3]
            self._macros.set(
                name, self._macros.get(name) - UNDEFINED if holds != bool(test[1]) else UNDEFINED
            )

    def _has_header(self, name: str) -> Truth:
        found = self._survey.includes.find(name, posixpath.dirname(self._stack[-1]), quoted=True)
        known = predefined.has_header(name)
        return True if found.beside else known

    def _include(self, node: Include, reach: Reach) -> None:
        name, files, _, group = node.included
        if node.fault:
            self._record(node.fault, reach)
        if re.search(r"sse2neon|neon2sse|sse_to_neon", name, re.IGNORECASE):
            self._macros.set(_SSE_SHIM, DEFINED)
        elif re.search(r"avx2neon|avx2ki", name, re.IGNORECASE):
            self._macros.set(_FULL_SHIM, DEFINED)
        elif re.search(r"simde/x86/|simde[\w-]*\.h", name) and not files:
            self._macros.set(_FULL_SHIM, self._macros.get(SIMDE_ALIASES))
        elif files:
            self._read(group or files[0], reach)

    def _read_any(self, group: Included, reach: Reach) -> None:
        outcomes = []
        for path in group.files:
            mark = self._macros.mark()
            self._read(path, reach.given(None, f"several files are called {group.name}"))
            outcomes.append(self._macros.undo(mark))
        self._macros.join(outcomes)

    def _visit(self, site: Site, reach: Reach, expanded: set[str]) -> None:
        if site.argument_of:
            wrapper, position = site.argument_of
            kept = {_keeps_argument(macro, position) for macro in self._macros.get(wrapper)}
            reach = reach.given(kept.pop() if len(kept) == 1 else None, f"{wrapper} may leave it out")
        if not reach.possible or (site.certain_only and not min(reach, self._ceiling).certain):
            return
        if not site.name:
            self._record(site.fault, reach)
            return
        meanings = UNDEFINED if site.name in expanded else self._macros.get(site.name)
        if len(meanings) > 1:
            reach = reach.given(None, f"it depends on how {site.name} is defined")
        for macro in meanings:
            if macro and (site.called or macro.parameters is None):
                expanded.add(site.name)
                for inner in macro.sites:
                    if inner.name == site.name or inner.name not in expanded:
                        self._visit(inner, reach, expanded)
            elif site.fault:
                doubt = f"the project may provide {site.name} itself"
                self._record(site.fault, reach.given(negated(self._is_provided(site.name)), doubt))

    def _is_provided(self, name: str) -> Truth:
        providers = [declared(name), _FULL_SHIM]
        if _SSE_NAME.match(name):
            providers.append(_SSE_SHIM)
        return any_of(is_defined(self._macros.get(provider)) for provider in providers)

    def _record(self, fault: Fault | None, reach: Reach) -> None:
        # A doubtful line of a bundled library that may not even be compiled is too remote to report.
        if not fault or (not reach.certain and not self._ceiling.certain and is_aside(fault.file)):
            return
        if fault.fatal_in:
            fault = fault._replace(fatal=self._language in fault.fatal_in)
        reach = reach if reach.level <= self._ceiling.level else self._ceiling
        if reach.level > self.reached.get(fault, NEVER).level:
            self.reached[fault] = reach


def _keeps_argument(macro: Macro | None, position: int) -> bool:
    if macro is None or macro.body is None or not macro.parameters:
        return True
    return not unused_parameters([macro.parameters[min(position, len(macro.parameters) - 1)]], macro.body)
