"""A file reduced to what decides the findings: conditionals, definitions, includes and suspect places."""

import re
from bisect import bisect_left
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

from tms_wheelkit.scan import advice, x86
from tms_wheelkit.scan.c.faults import intrinsic_fault, intrinsic_role, is_called
from tms_wheelkit.scan.c.macros import DEFINED, UNDEFINED, Macro, Meanings, Site
from tms_wheelkit.scan.c.survey import DEFINITION, Survey
from tms_wheelkit.scan.c.text import CText, Directive, Included
from tms_wheelkit.scan.reach import Fault


class Assign(NamedTuple):
    name: str
    meanings: Meanings


class Include(NamedTuple):
    included: Included
    fault: Fault | None


@dataclass
class Branch:
    condition: str
    guard: str  # as written
    nodes: "list[Node]" = field(default_factory=list)


Node = Site | Assign | Include | list[Branch]


class Outline(NamedTuple):
    nodes: list[Node]
    once: str | None  # the macro that keeps the file from being read twice


def declared(name: str) -> str:
    """The entry among the macros that stands for a function or type which the project declares."""
    return f"declared {name}"


def outline(source: CText, survey: Survey) -> Outline:
    return _Builder(source, survey).build()


class _Builder:
    def __init__(self, source: CText, survey: Survey) -> None:
        self._source = source
        self._survey = survey
        self._faults = survey.faults[source.path]
        names = source.words & survey.suspect_names
        self._names = dict(source.find(names))
        self._offsets = sorted({*self._faults, *self._names})
        self._discarding = sorted(self._discarding_calls()) if self._offsets else []
        self._top: list[Node] = []
        self._open: list[list[Branch]] = []

    @property
    def _nodes(self) -> list[Node]:
        return self._open[-1][-1].nodes if self._open else self._top

    def build(self) -> Outline:
        position = 0
        for directive in self._source.directives:
            if self._offsets:
                self._nodes.extend(self._places(position, directive.start))
            self._add(directive)
            position = directive.end
        self._nodes.extend(self._places(position, len(self._source.code)))
        while self._open:
            self._close()
        return self._unwrapped()

    def _add(self, directive: Directive) -> None:
        name = directive.name
        if name in ("if", "ifdef", "ifndef"):
            self._open.append([self._branch(directive)])
        elif name in ("elif", "elifdef", "elifndef", "else") and self._open:
            self._open[-1].append(self._branch(directive))
        elif name == "endif" and self._open:
            self._close()
        elif name in ("define", "undef"):
            self._nodes.extend(self._assignment(directive))
        elif name == "error":
            self._nodes.extend(self._refusal(directive))
        elif name == "pragma":
            self._nodes.extend(self._places(directive.start, directive.end, in_macro=True))
        elif included := self._survey.includes.of(self._source, directive):
            fault = self._header_fault(directive, included)
            self._nodes.append(Include(included, fault))
            self._nodes.extend(self._places(directive.start, directive.end, faults_only=True))

    def _branch(self, directive: Directive) -> Branch:
        rest = directive.rest
        guard = f"#{directive.name} {rest.strip()}"
        if directive.name == "else":
            return Branch("1", guard)
        if directive.name.endswith("def"):
            return Branch(
                f"{'!' if directive.name.endswith('ndef') else ''}defined({''.join(rest.split()[:1])})", guard
            )
        return Branch(self._with_strings(directive.start, directive.end).strip(), guard)

    def _with_strings(self, start: int, end: int) -> str:
        code = self._source.code[start:end]
        if "__has_include" not in code:
            return code
        return re.sub(
            r'" *"', lambda match: self._source.text[start + match.start() : start + match.end()], code
        )

    def _close(self) -> None:
        branches = self._open.pop()
        if any(branch.nodes for branch in branches):
            self._nodes.append(branches)

    def _assignment(self, directive: Directive) -> Iterator[Assign]:
        match = DEFINITION.match(directive.rest)
        if not match or match[1] not in self._survey.relevant_names:
            return
        if directive.name == "undef":
            yield Assign(match[1], UNDEFINED)
            return
        start = directive.start + match.end()
        parameters = None if match[2] is None else tuple(name.strip() for name in match[2].split(","))
        places = self._places(start, directive.end, in_macro=True)
        sites = tuple(
            place for place in places if isinstance(place, Site) and place.name not in (parameters or ())
        )
        yield Assign(
            match[1], frozenset({Macro(self._with_strings(start, directive.end).strip(), parameters, sites)})
        )

    def _header_fault(self, directive: Directive, included: Included) -> Fault | None:
        name = included.name
        if included.beside or not x86.is_header(name):
            return None
        message = f"includes {name}, which only x86 compilers have"
        if included.files:
            message += f", unless {included.files[0]} is meant"
        line = self._source.line(directive.start)
        return Fault(
            "x86-header", self._source.path, line, name, message, advice.for_header(name), not included.files
        )

    def _refusal(self, directive: Directive) -> Iterator[Site]:
        """An `#error` for architectures other than x86, or for an unsigned char."""
        guards = " ".join(branch.guard for branch in self._open[-1]) if self._open else ""
        line = self._source.line(directive.start)
        if re.search(r"CHAR_(?:MIN|MAX|UNSIGNED)", guards):
            message = "stops with #error where plain char is unsigned, as on aarch64"
            yield Site(
                Fault("char-signedness", self._source.path, line, "#error", message, advice.FOR_CHAR),
                certain_only=True,
            )
        elif x86.is_mentioned(guards):
            message = "stops with #error on architectures other than x86"
            fix = "add a branch under `#if defined(__aarch64__)`, or plain C for every other architecture"
            yield Site(
                Fault("hard-coded-platform", self._source.path, line, "#error", message, fix),
                certain_only=True,
            )

    def _places(
        self, start: int, end: int, *, in_macro: bool = False, faults_only: bool = False
    ) -> Iterator[Site | Assign]:
        source, offsets = self._source, self._offsets
        for offset in offsets[bisect_left(offsets, start) : bisect_left(offsets, end)]:
            wrapper = self._wrapper(offset)
            if offset in self._faults:
                yield Site(self._faults[offset], argument_of=wrapper)
            if faults_only or not (name := self._names.get(offset)):
                continue
            called = in_macro or is_called(source, offset + len(name))
            role = (
                intrinsic_role(source, offset, name, in_macro=in_macro)
                if name in self._survey.intrinsics
                else None
            )
            if role == "definition":
                yield Assign(declared(name), DEFINED)
            else:
                yield Site(intrinsic_fault(source, offset, name) if role else None, name, called, wrapper)

    def _discarding_calls(self) -> Iterator[tuple[int, int, str]]:
        for offset, name in self._source.find(self._source.words & self._survey.discarding_names):
            if is_called(self._source, offset + len(name)):
                opening = self._source.code.index("(", offset)
                yield opening, self._source.closing(opening), name

    def _wrapper(self, offset: int) -> tuple[str, int] | None:
        index = bisect_left(self._discarding, (offset,))
        for opening, end, name in self._discarding[max(0, index - 8) : index]:
            if offset < end:
                depth = commas = 0
                for mark in re.findall("[(),]", self._source.code[opening:offset]):
                    depth += (mark == "(") - (mark == ")")
                    commas += mark == "," and depth == 1
                return name, commas
        return None

    def _unwrapped(self) -> Outline:
        """Take the include guard off."""
        directives = self._source.directives
        once = any(
            directive.name == "pragma" and directive.rest.strip() == "once" for directive in directives
        )
        if len(self._top) == 1 and isinstance(chain := self._top[0], list) and len(chain) == 1:
            guard = re.fullmatch(r"!\s*defined\s*\(?\s*(\w+)\s*\)?", chain[0].condition)
            first = chain[0].nodes[0]
            if (
                guard
                and isinstance(first, Assign)
                and first.name == guard[1]
                and None not in first.meanings
                and self._source.kind == "header"
            ):
                return Outline(chain[0].nodes, guard[1])
        return Outline(self._top, declared(self._source.path) if once else None)
