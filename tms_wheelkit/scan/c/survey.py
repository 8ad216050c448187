"""Look once at every C file, to learn which files and macros the preprocessor must follow and which it may skip."""

import re
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from functools import cache

from tms_wheelkit.scan import x86
from tms_wheelkit.scan.c.faults import assembly_faults, char_faults, intrinsics_among, string_faults
from tms_wheelkit.scan.c.text import CText, Directive, IncludeResolver, words_of
from tms_wheelkit.scan.paths import FileKind, is_auxiliary, kind_of
from tms_wheelkit.scan.reach import Fault, Reach

# What follows `#define`: the macro's name, and its parameters if it has any.
MACRO_HEAD = re.compile(r"\s*(\w+)(?:\(([^)]*)\))?")
SIMDE_ALIASES = "SIMDE_ENABLE_NATIVE_ALIASES"
# Up to this many sources are all preprocessed. After that, one is preprocessed only if it includes something new.
_MOST_FOLLOWED_IN_FULL = 200


class CSurvey:
    """The faults of all C files, whatever guards them, and the names and includes that can lead to one."""

    def __init__(self, sources: Mapping[str, CText]) -> None:
        """Search every file for faults and directives, and work out which names and files can lead to a fault."""
        self.sources = sources
        self.includes = IncludeResolver(sources)
        self.includers: dict[str, set[str]] = defaultdict(set)  # for each file, the files that include it
        self._is_used = cache(self._is_named_twice)
        self.faults = {path: self._faults_by_offset(source) for path, source in sources.items()}
        self._fault_offsets = {path: sorted(faults) for path, faults in self.faults.items()}
        all_words: set[str] = set()
        for source in sources.values():
            all_words |= source.words
        self.intrinsics = intrinsics_among(all_words)

        self.discarding_macros: set[str] = set()  # those that drop an argument
        # The file:line of each `#include MACRO` in the project's own code.
        self.macro_includes: list[str] = []
        self._body_words: dict[str, set[str]] = defaultdict(set)  # for each macro, from all its definitions
        self._tested_in: dict[str, set[str]] = defaultdict(set)  # for each file, the words in its conditions
        self._defined_in: dict[str, set[str]] = defaultdict(set)  # for each file, the macros that it defines
        self._faulty_macros: set[str] = set()
        self._suspect_files = {path for path, faults in self.faults.items() if faults}
        for source in sources.values():
            self._read_directives(source)
        for group, target in self.includes.groups.items():
            for path in target.files:
                self.includers[path].add(group)

        # The intrinsics, and the macros that expand to an intrinsic or to another fault.
        self.suspect_names = _closure(self.intrinsics | self._faulty_macros, _inverted(self._body_words))
        self.relevant_names = self.suspect_names | self.discarding_macros | self._tested_names()
        for path, source in sources.items():
            if not source.words.isdisjoint(self.suspect_names):
                self._suspect_files.add(path)

    def tracks_macro(self, name: str) -> bool:
        """Return whether the project defines this macro and it can affect a finding, so every definition is kept."""
        return name in self._body_words and name in self.relevant_names

    def entry_files(self, is_compiled: Callable[[str], bool]) -> list[str]:
        """Return the files to preprocess to reach every possible fault: sources, and headers that none includes."""
        leading = _closure(self._suspect_files, self.includers)  # these lead to suspect code
        entries = {path for path in leading if is_compiled(path) or self.includers[path] <= {path}}
        includes = _inverted({path: self.includers[path] for path in leading})
        entries |= leading - _closure(entries, includes)  # these only include each other
        return sorted(entries & self.sources.keys())

    def relevant_files(self) -> set[str]:
        """Return the files that hold a possible fault, or define a macro that another file tests."""
        files_testing = _inverted(self._tested_in)
        relevant = set(self._suspect_files)
        for path, macros in self._defined_in.items():
            if any(not files_testing[name] <= {path} for name in macros):
                relevant.add(path)
        return relevant

    def _tested_names(self) -> set[str]:
        """Return every name that a condition tests, directly or through macros."""
        tested = _closure({SIMDE_ALIASES}.union(*self._tested_in.values()), self._body_words)
        if "##" not in tested:
            return tested
        # A condition may paste a name together from a prefix such as HAS_ or a suffix such as _VERSION.
        prefixes = tuple(word for word in tested if word.endswith("_") and word.strip("_"))
        suffixes = tuple(word for word in tested if word.startswith("_") and word.strip("_"))
        pasted = {name for name in self._body_words if name.startswith(prefixes) or name.endswith(suffixes)}
        return _closure(tested | pasted, self._body_words)

    def _is_named_twice(self, name: str) -> bool:
        """Return whether a name occurs more than once in the project, as a function that is called does."""
        count = 0
        for source in self.sources.values():
            if name in source.words:
                for _ in source.find_words([name]):
                    count += 1
                    if count == 2:
                        return True
        return False

    def _faults_by_offset(self, source: CText) -> dict[int, Fault]:
        """Return the faults in a file's assembly, chars and strings."""
        return dict([*assembly_faults(source, self._is_used), *char_faults(source), *string_faults(source)])

    def _read_directives(self, source: CText) -> None:
        """Note what a file tests, defines and includes."""
        for directive in source.directives:
            if directive.name.startswith(("if", "elif")):
                self._tested_in[source.path] |= words_of(directive.rest)
            elif directive.name == "define":
                self._read_definition(source.path, directive)
            elif directive.name == "error":
                tested = " ".join(self._tested_in[source.path])
                if "CHAR_" in tested or x86.is_mentioned(tested):
                    self._suspect_files.add(source.path)
            elif target := self.includes.resolve(source, directive):
                if x86.is_header(target.name):
                    self._suspect_files.add(source.path)
                included = (target.group,) if target.group else target.files
                for path in included:
                    self.includers[path].add(source.path)
            elif directive.name == "include" and not is_auxiliary(source.path):
                self.macro_includes.append(f"{source.path}:{source.line_at(directive.start)}")

    def _read_definition(self, path: str, directive: Directive) -> None:
        """Note the words in a `#define`, and whether it drops an argument or holds a fault."""
        head = MACRO_HEAD.match(directive.rest)
        if not head:
            return
        name, parameters = head.groups()
        body = directive.rest[head.end() :]
        self._defined_in[path].add(name)
        self._body_words[name] |= words_of(body)
        if "##" in body:
            self._body_words[name].add("##")
        if parameters and unused_parameters(parameters.split(","), body):
            self.discarding_macros.add(name)
        offsets = self._fault_offsets[path]
        first = bisect_left(offsets, directive.start)
        if first < len(offsets) and offsets[first] < directive.end:
            self._faulty_macros.add(name)


def unused_parameters(parameters: Iterable[str], body: str) -> list[str]:
    """Return the parameters that a macro's body leaves out, or only pastes or turns into a string."""
    if "#" in body:
        body = re.sub(r"##\s*(?!__VA_ARGS__)\w+|\w+\s*##|(?<!#)#\s*\w+", " ", body)
    used = words_of(body)
    return [name for name in parameters if (name.strip().removesuffix("...") or "__VA_ARGS__") not in used]


def _closure(start: Iterable[str], edges: Mapping[str, set[str]]) -> set[str]:
    """Return `start` and everything that can be reached from it along `edges`."""
    found = set(start)
    waiting = list(found)
    while waiting:
        new = edges.get(waiting.pop(), set()) - found
        found |= new
        waiting += new
    return found


def _inverted(edges: Mapping[str, set[str]]) -> dict[str, set[str]]:
    """Return a graph with every edge turned around. A node that is not in it has no edges."""
    inverted: dict[str, set[str]] = defaultdict(set)
    for start, ends in edges.items():
        for end in ends:
            inverted[end].add(start)
    return inverted


def files_to_preprocess(
    entry_files: Mapping[str, Reach], relevant: Collection[str], includers: Mapping[str, set[str]]
) -> Iterator[tuple[str, Reach]]:
    """Yield the entry files, the surely compiled ones first.

    In a large project, skip one whose `relevant` files were all included by earlier ones of the same language.
    """
    included = _included_bits(relevant, includers) if len(entry_files) > _MOST_FOLLOWED_IN_FULL else {}
    covered: dict[FileKind | None, int] = defaultdict(int)
    surest_first = sorted(entry_files.items(), key=lambda entry: -entry[1].level)
    for number, (path, reach) in enumerate(surest_first):
        language = kind_of(path)
        new_bits = included.get(path, 0) & ~covered[language]
        if number < _MOST_FOLLOWED_IN_FULL or new_bits:
            covered[language] |= new_bits
            yield path, reach


def _included_bits(relevant: Iterable[str], includers: Mapping[str, set[str]]) -> dict[str, int]:
    """Return for each file the set of relevant files that it is or includes, as a number with one bit for each."""
    bits = {path: 1 << index for index, path in enumerate(relevant)}
    changed = set(bits)
    while changed:
        grown = set()
        for path in changed:
            for includer in includers.get(path, ()):
                old = bits.get(includer, 0)
                if bits[path] & ~old:
                    bits[includer] = old | bits[path]
                    grown.add(includer)
        changed = grown
    return bits
