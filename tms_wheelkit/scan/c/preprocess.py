"""Follow each compilation through its conditionals and headers, and record the faults that it reaches."""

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
    Definitions,
    Macro,
    MacroTable,
    Snapshot,
    Suspect,
    defined_as,
    evaluate,
    is_defined,
)
from tms_wheelkit.scan.c.outline import Branch, Define, Include, Node, Outline, declaration_key, make_outline
from tms_wheelkit.scan.c.survey import SIMDE_ALIASES, CSurvey, unused_parameters
from tms_wheelkit.scan.c.text import IncludeTarget
from tms_wheelkit.scan.paths import FileKind, is_auxiliary
from tms_wheelkit.scan.reach import ALWAYS, NEVER, Fault, Reach, Truth, any_of, doubt_about, negated

# These made-up macros are defined by including a library, such as sse2neon, that provides x86's intrinsics on ARM.
_SSE_PROVIDED = declaration_key("SSE")
_ALL_PROVIDED = declaration_key("every intrinsic")
_SSE_NAME = re.compile(r"_mm_|_m_|_MM_|__m64|__m128|_rdtsc")
_DEFINED_TEST = re.compile(r"(!?)\s*defined\s*(?:\(\s*(\w+)\s*\)|\s(\w+))")
_MOST_EFFECTS_KEPT = 12


class Preprocessor:
    """Follows the directives of source files as the compiler would, and gathers the faults it meets in `reached`."""

    def __init__(self, survey: CSurvey, from_build: Callable[[str], Definitions | None]) -> None:
        self.reached: dict[Fault, Reach] = {}
        self._survey = survey
        self._from_build = from_build  # gives what the build files define a macro as
        self._initial = cache(self._initial_definitions)
        self._cached_outline = cache(self._outline)
        # For each header, the macros that it touched, before and after. Most includes repeat an earlier one.
        self._effects: dict[tuple[str, int, FileKind], list[tuple[Snapshot, Snapshot]]] = defaultdict(list)
        self._read_before: set[str] = set()
        # The rest is the state of the current compilation.
        self._macros = MacroTable(self._initial, {})
        self._include_stack: list[str] = []
        self._language: FileKind = "header"
        self._source_reach = ALWAYS  # how surely its source is compiled at all

    def preprocess(self, path: str, language: FileKind, reach: Reach) -> None:
        """Follow one file's directives and record its faults. `reach` is how surely the build compiles the file.

        Call this for the surely compiled files first. `language` is "header" for a header that nothing includes.
        """
        start = dict.fromkeys(predefined.LANGUAGE_MACROS, UNKNOWN if language == "header" else UNDEFINED)
        start |= {name: defined_as(body) for name, body in predefined.predefined_macros(language).items()}
        self._macros = MacroTable(self._initial, start)
        self._include_stack = []
        self._language = language
        self._source_reach = reach
        self._read_file(path, ALWAYS)

    def _initial_definitions(self, name: str) -> Definitions:
        """Return what a name may be defined as before the project's code defines it."""
        if name.startswith(declaration_key("")):
            return UNDEFINED
        if name in predefined.FROM_LIBC:
            return defined_as(predefined.FROM_LIBC[name])
        from_build = self._from_build(name)
        if predefined.is_foreign(name) and not (from_build and is_defined(from_build)):
            return UNDEFINED
        if from_build:
            return from_build
        # A macro that the project defines for itself is not expected to come from anywhere else.
        is_project_macro = self._survey.tracks_macro(name) and not predefined.is_system_macro(name)
        return UNDEFINED if is_project_macro or name in self._survey.intrinsics else UNKNOWN

    def _outline(self, path: str) -> Outline:
        return make_outline(self._survey.sources[path], self._survey)

    def _read_file(self, path: str, reach: Reach) -> None:
        """Follow a file, or replay an earlier reading of it. `path` may stand for a group of files."""
        group = self._survey.includes.groups.get(path)
        if group:
            nodes, include_guard = Outline([], None)
        elif self._survey.includers.get(path):
            nodes, include_guard = self._cached_outline(path)
        else:  # it is read only once, and keeping its outline would slow the garbage collector
            nodes, include_guard = self._outline(path)
        macros = self._macros
        # A header that only may have been read is read again, so that afterwards it surely has been.
        if path in self._include_stack or (include_guard and is_defined(macros.get(include_guard))):
            return
        effects = self._effects[path, reach.level, self._language]
        for before, after in effects:
            if macros.matches(before):
                macros.replay(before, after)
                return
        mark = macros.mark()
        if include_guard:
            macros.set(include_guard, DEFINED)
        self._include_stack.append(path)
        if group:
            self._read_any_of(group, reach)
        self._follow(nodes, reach)
        self._include_stack.pop()
        if path in self._read_before:
            effects.insert(0, macros.touched_since(mark))
            del effects[_MOST_EFFECTS_KEPT:]
        self._read_before.add(path)

    def _follow(self, nodes: Iterable[Node], reach: Reach) -> None:
        """Follow a file's definitions, includes and `#if` chains in order, and record the faults among them."""
        for node in nodes:
            if isinstance(node, Suspect):
                self._check_suspect(node, reach, expanded=set())
            elif isinstance(node, Define):
                self._macros.set(node.name, node.definitions)
            elif isinstance(node, Include):
                self._follow_include(node, reach)
            else:
                self._follow_branches(node, reach)

    def _follow_branches(self, branches: list[Branch], reach: Reach) -> None:
        """Follow each branch of an `#if` chain that may be taken, and merge the macros that they define."""
        macros = self._macros
        changes: list[Snapshot] = []
        start = macros.mark()
        for branch in branches:
            truth = evaluate(branch.condition, macros.get, self._has_header)
            if truth is None:
                reach = reach.only_if(None, doubt_about(branch.guard))
                mark = macros.mark()
                self._assume(branch.condition, holds=True)
                self._follow(branch.nodes, reach)
                changes.append(macros.undo(mark))
                self._assume(branch.condition, holds=False)
            elif truth:
                self._follow(branch.nodes, reach)
                break
        if changes:
            macros.merge([*changes, macros.undo(start)])

    def _assume(self, condition: str, *, holds: bool) -> None:
        """If a condition is just `defined(X)` or `!defined(X)`, narrow X's definitions to fit its outcome."""
        test = _DEFINED_TEST.fullmatch(condition)
        if not test:
            return
        name = test[2] or test[3]
        is_set = not holds if test[1] == "!" else holds
        self._macros.set(name, self._macros.get(name) - UNDEFINED if is_set else UNDEFINED)

    def _has_header(self, name: str) -> Truth:
        """Evaluate `__has_include` in the current file."""
        target = self._survey.includes.find(name, posixpath.dirname(self._include_stack[-1]), quoted=True)
        return True if target.is_beside else predefined.has_header(name)

    def _follow_include(self, node: Include, reach: Reach) -> None:
        """Follow an `#include` into the project's header, or note the intrinsics that a known library provides."""
        name, files, _, group = node.target
        if node.fault:
            self._record(node.fault, reach)
        if re.search(r"sse2neon|neon2sse|sse_to_neon", name, re.IGNORECASE):
            self._macros.set(_SSE_PROVIDED, DEFINED)
        elif re.search(r"avx2neon|avx2ki", name, re.IGNORECASE):
            self._macros.set(_ALL_PROVIDED, DEFINED)
        elif re.search(r"simde/x86/|simde[\w-]*\.h", name) and not files:
            self._macros.set(_ALL_PROVIDED, self._macros.get(SIMDE_ALIASES))
        elif files:
            self._read_file(group or files[0], reach)

    def _read_any_of(self, group: IncludeTarget, reach: Reach) -> None:
        """Follow each file that an ambiguous `#include` may mean, and merge the macros that they define."""
        changes = []
        for path in group.files:
            mark = self._macros.mark()
            self._read_file(path, reach.only_if(None, f"several files are called {group.name}"))
            changes.append(self._macros.undo(mark))
        self._macros.merge(changes)

    def _check_suspect(self, suspect: Suspect, reach: Reach, expanded: set[str]) -> None:
        """Record the fault at a place in the code, or those in the macro there. `expanded` has the macros seen."""
        if suspect.argument_of:
            caller, index = suspect.argument_of
            answers = {_keeps_argument(macro, index) for macro in self._macros.get(caller)}
            is_kept = answers.pop() if len(answers) == 1 else None
            reach = reach.only_if(is_kept, f"{caller} may leave it out")
        if not reach.possible:
            return
        if suspect.certain_only and not (reach.certain and self._source_reach.certain):
            return
        name = suspect.name
        if not name:
            self._record(suspect.fault, reach)
            return
        definitions = UNDEFINED if name in expanded else self._macros.get(name)
        if len(definitions) > 1:
            reach = reach.only_if(None, f"it depends on how {name} is defined")
        for macro in definitions:
            if macro and (suspect.is_called or macro.parameters is None):
                expanded.add(name)
                for inner in macro.suspects:
                    if inner.name == name or inner.name not in expanded:
                        self._check_suspect(inner, reach, expanded)
            elif suspect.fault:
                is_missing = negated(self._is_provided(name))
                self._record(
                    suspect.fault, reach.only_if(is_missing, f"the project may provide {name} itself")
                )

    def _is_provided(self, intrinsic: str) -> Truth:
        """Return whether the project has declared an intrinsic itself, or included a library that provides it."""
        providers = [declaration_key(intrinsic), _ALL_PROVIDED]
        if _SSE_NAME.match(intrinsic):
            providers.append(_SSE_PROVIDED)
        return any_of(is_defined(self._macros.get(provider)) for provider in providers)

    def _record(self, fault: Fault | None, reach: Reach) -> None:
        """Store in `reached` how surely a fault is compiled, unless it is already there as at least that sure."""
        # A doubtful line of a vendored library that may not even be compiled is too remote to report.
        if not fault or (not reach.certain and not self._source_reach.certain and is_auxiliary(fault.file)):
            return
        if fault.fatal_in:
            fault = fault._replace(fatal=self._language in fault.fatal_in)
        reach = self._source_reach.limited_by(reach)
        if reach.level > self.reached.get(fault, NEVER).level:
            self.reached[fault] = reach


def _keeps_argument(macro: Macro | None, index: int) -> bool:
    """Return whether the argument at `index` ends up as code when the macro is expanded."""
    if macro is None or macro.body is None or not macro.parameters:
        return True
    parameter = macro.parameters[min(index, len(macro.parameters) - 1)]  # the last may be `...`
    return not unused_parameters([parameter], macro.body)
