"""Reduce a C file to what decides the findings: its conditionals, definitions, includes and suspect places."""

import re
from bisect import bisect_left
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

from tms_wheelkit.scan import advice, x86
from tms_wheelkit.scan.c.faults import fault_at, intrinsic_fault, intrinsic_role, is_called
from tms_wheelkit.scan.c.macros import DEFINED, UNDEFINED, Definitions, Macro, Suspect
from tms_wheelkit.scan.c.survey import MACRO_HEAD, CSurvey
from tms_wheelkit.scan.c.text import CText, Directive, IncludeTarget
from tms_wheelkit.scan.reach import Fault

_INCLUDE_GUARD = re.compile(r"!\s*defined\s*\(?\s*(\w+)\s*\)?")
_MOST_ENCLOSING_CALLS = 8  # how many earlier calls are searched for one that encloses a suspect place


class Define(NamedTuple):
    """A `#define`, an `#undef`, or the declaration of a function or type with an intrinsic's name."""

    name: str
    definitions: Definitions


class Include(NamedTuple):
    """An `#include`, with its fault if the header is x86-only."""

    target: IncludeTarget
    fault: Fault | None


@dataclass
class Branch:
    """One branch of an `#if` chain, with its contents."""

    condition: str  # as an expression for `#if`
    guard: str  # the directive as it is written
    nodes: "list[Node]" = field(default_factory=list)


Node = Suspect | Define | Include | list[Branch]


class Outline(NamedTuple):
    """The parts of a file that the preprocessor must follow, in order."""

    nodes: list[Node]
    include_guard: str | None  # the macro that keeps the file from being read twice


def declaration_key(name: str) -> str:
    """Return the made-up macro that records that a function, a type or a `#pragma once` file has been seen."""
    return f"declared {name}"


def make_outline(source: CText, survey: CSurvey) -> Outline:
    """Reduce a C file to its `#if` chains, definitions, includes and places that may have a fault."""
    return _OutlineBuilder(source, survey).build()


class _OutlineBuilder:
    """Goes through a file's directives once, and nests what it finds under the open `#if` chains."""

    def __init__(self, source: CText, survey: CSurvey) -> None:
        """Find the file's faults, the names that may expand to one, and the macro calls that may drop them."""
        self._source = source
        self._survey = survey
        self._faults = survey.faults[source.path]  # by offset
        self._suspect_names = dict(source.find_words(source.words & survey.suspect_names))  # by offset
        self._offsets = sorted({*self._faults, *self._suspect_names})
        self._discarding_calls = sorted(self._find_discarding_calls()) if self._offsets else []
        self._top_nodes: list[Node] = []
        self._open_chains: list[list[Branch]] = []

    @property
    def _nodes(self) -> list[Node]:
        """The list that new nodes go into: that of the innermost open branch, or the file's own."""
        return self._open_chains[-1][-1].nodes if self._open_chains else self._top_nodes

    def build(self) -> Outline:
        """Return the file's definitions, includes and possible faults, nested under their `#if` branches."""
        offset = 0
        for directive in self._source.directives:
            if self._offsets:
                self._nodes.extend(self._suspects_between(offset, directive.start))
            self._add_directive(directive)
            offset = directive.end
        self._nodes.extend(self._suspects_between(offset, len(self._source.code)))
        while self._open_chains:
            self._close_chain()
        return self._without_include_guard()

    def _add_directive(self, directive: Directive) -> None:
        """Add the nodes for one directive, or open or close a branch for it."""
        name = directive.name
        if name in ("if", "ifdef", "ifndef"):
            self._open_chains.append([self._new_branch(directive)])
        elif name in ("elif", "elifdef", "elifndef", "else") and self._open_chains:
            self._open_chains[-1].append(self._new_branch(directive))
        elif name == "endif" and self._open_chains:
            self._close_chain()
        elif name in ("define", "undef"):
            self._add_define(directive)
        elif name == "error":
            self._add_error(directive)
        elif name == "pragma":
            self._nodes.extend(self._suspects_between(directive.start, directive.end, in_macro=True))
        elif target := self._survey.includes.resolve(self._source, directive):
            self._nodes.append(Include(target, self._header_fault(directive, target)))
            self._nodes.extend(self._suspects_between(directive.start, directive.end, faults_only=True))

    def _new_branch(self, directive: Directive) -> Branch:
        """Return an empty branch for an `#if`, `#ifdef`, `#elif`, `#else` or the like."""
        if directive.name == "else":
            condition = "1"
        elif directive.name.endswith("def"):
            macro = "".join(directive.rest.split()[:1])
            condition = f"!defined({macro})" if directive.name.endswith("ndef") else f"defined({macro})"
        else:
            condition = self._expression_text(directive.start, directive.end)
        return Branch(condition, guard=f"#{directive.name} {directive.rest.strip()}")

    def _expression_text(self, start: int, end: int) -> str:
        """Return the code between two offsets. Its strings are restored if `__has_include` needs them."""
        code = self._source.code[start:end]
        if "__has_include" in code:
            text = self._source.text[start:end]
            code = re.sub(r'" *"', lambda blank: text[blank.start() : blank.end()], code)
        return code.strip()

    def _close_chain(self) -> None:
        """End the innermost `#if` chain, and keep it if any branch holds something."""
        branches = self._open_chains.pop()
        if any(branch.nodes for branch in branches):
            self._nodes.append(branches)

    def _add_define(self, directive: Directive) -> None:
        """Add a `#define` or `#undef`, if its macro can affect a finding."""
        head = MACRO_HEAD.match(directive.rest)
        if not head or head[1] not in self._survey.relevant_names:
            return
        name, parameter_list = head.groups()
        if directive.name == "undef":
            self._nodes.append(Define(name, UNDEFINED))
            return
        parameters = None
        if parameter_list is not None:
            parameters = tuple(parameter.strip() for parameter in parameter_list.split(","))
        start = directive.start + head.end()
        suspects = tuple(
            node
            for node in self._suspects_between(start, directive.end, in_macro=True)
            if isinstance(node, Suspect) and node.name not in (parameters or ())
        )
        macro = Macro(self._expression_text(start, directive.end), parameters, suspects)
        self._nodes.append(Define(name, frozenset({macro})))

    def _header_fault(self, directive: Directive, target: IncludeTarget) -> Fault | None:
        """Return the fault of including an x86-only header. It is not fatal if the project has one of that name."""
        name = target.name
        if target.is_beside or not x86.is_header(name):
            return None
        message = f"includes {name}, which only x86 compilers have"
        if target.files:
            message += f", unless {target.files[0]} is meant"
        fix = advice.fix_for_header(name)
        fault = fault_at(self._source, directive.start, "x86-header", name, message=message, fix=fix)
        return fault._replace(fatal=not target.files)

    def _add_error(self, directive: Directive) -> None:
        """Add an `#error` as a possible fault, if its `#if` chain tests for x86 or for the sign of char."""
        chain = self._open_chains[-1] if self._open_chains else []
        guards = " ".join(branch.guard for branch in chain)
        if re.search(r"CHAR_(?:MIN|MAX|UNSIGNED)", guards):
            check = "char-signedness"
            message = "stops with #error where plain char is unsigned, as on aarch64"
            fix = advice.FOR_CHAR
        elif x86.is_mentioned(guards):
            check = "hard-coded-platform"
            message = "stops with #error on architectures other than x86"
            fix = "add a branch under `#if defined(__aarch64__)`, or plain C for every other architecture"
        else:
            return
        fault = fault_at(self._source, directive.start, check, "#error", message=message, fix=fix)
        self._nodes.append(Suspect(fault, certain_only=True))

    def _suspects_between(
        self, start: int, end: int, *, in_macro: bool = False, faults_only: bool = False
    ) -> Iterator[Suspect | Define]:
        """Yield a node for each fault, and each intrinsic or macro that may lead to one, between two offsets.

        `in_macro` says that the range is a macro's body. With `faults_only`, intrinsics and macros are left out.
        """
        source, offsets = self._source, self._offsets
        for offset in offsets[bisect_left(offsets, start) : bisect_left(offsets, end)]:
            argument_of = self._enclosing_call(offset)
            if offset in self._faults:
                yield Suspect(self._faults[offset], argument_of=argument_of)
            name = self._suspect_names.get(offset)
            if faults_only or not name:
                continue
            role = None
            if name in self._survey.intrinsics:
                role = intrinsic_role(source, offset, name, in_macro=in_macro)
            if role == "definition":
                yield Define(declaration_key(name), DEFINED)
            else:
                fault = intrinsic_fault(source, offset, name) if role == "use" else None
                has_arguments = in_macro or is_called(source, offset + len(name))
                yield Suspect(fault, name, is_called=has_arguments, argument_of=argument_of)

    def _find_discarding_calls(self) -> Iterator[tuple[int, int, str]]:
        """Yield the offsets of both parentheses, and the name, of each call to a macro that may drop an argument."""
        source = self._source
        for offset, name in source.find_words(source.words & self._survey.discarding_macros):
            if is_called(source, offset + len(name)):
                opening = source.code.index("(", offset)
                yield opening, source.closing_parenthesis(opening), name

    def _enclosing_call(self, offset: int) -> tuple[str, int] | None:
        """If `offset` is inside a call to a macro that may drop an argument, return the macro and which argument."""
        index = bisect_left(self._discarding_calls, (offset,))
        for opening, closing, name in self._discarding_calls[max(0, index - _MOST_ENCLOSING_CALLS) : index]:
            if offset < closing:
                return name, _count_outer_commas(self._source.code[opening:offset])
        return None

    def _without_include_guard(self) -> Outline:
        """Return the finished outline, with a header's `#ifndef X`, `#define X` taken off and recorded."""
        match self._top_nodes:
            case [[Branch(condition, nodes=[Define(name, definitions), *_] as nodes)]]:
                guard = _INCLUDE_GUARD.fullmatch(condition)
                if guard and guard[1] == name and None not in definitions and self._source.kind == "header":
                    return Outline(nodes, include_guard=name)
        for directive in self._source.directives:
            if directive.name == "pragma" and directive.rest.strip() == "once":
                return Outline(self._top_nodes, include_guard=declaration_key(self._source.path))
        return Outline(self._top_nodes, include_guard=None)


def _count_outer_commas(call: str) -> int:
    """Count the commas that separate a call's own arguments, in text that starts at its opening parenthesis."""
    depth = commas = 0
    for mark in re.findall("[(),]", call):
        if mark == "(":
            depth += 1
        elif mark == ")":
            depth -= 1
        elif depth == 1:
            commas += 1
    return commas
