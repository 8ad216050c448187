"""One quick look at every C file, which tells the preprocessor what it may pass over."""

import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping

from tms_wheelkit.scan import names
from tms_wheelkit.scan.c import assembly, chars, intrinsics
from tms_wheelkit.scan.c.includes import Includes
from tms_wheelkit.scan.c.text import CText, Directive, words_of
from tms_wheelkit.scan.reach import ALWAYS, Fault
from tms_wheelkit.scan.words import Word
from tms_wheelkit.scan.x86 import arm_is_mentioned, is_header, is_mentioned

DEFINITION = re.compile(r"\s*(\w+)(?:\(([^)]*)\))?")
SIMDE_ALIASES = "SIMDE_ENABLE_NATIVE_ALIASES"


class Survey:
    def __init__(self, sources: Mapping[str, CText]) -> None:
        self.sources = sources
        self.includes = Includes(sources)
        self.includers: dict[str, set[str]] = defaultdict(set)
        self.faults = {path: dict(self._faults(source)) for path, source in sources.items()}
        self.intrinsics = intrinsics.among(set[str]().union(*(source.words for source in sources.values())))
        self.discarding_names: set[str] = set()  # macros that leave out an argument
        self._bodies: dict[str, set[str]] = defaultdict(set)  # the words in every definition of each macro
        self._tested_in: dict[str, set[str]] = defaultdict(set)
        self._set_in: dict[str, set[str]] = defaultdict(set)
        self._faulty_macros: set[str] = set()
        self._suspect_files = {path for path, faults in self.faults.items() if faults}
        for source in sources.values():
            self._read_directives(source)
        users: dict[str, set[str]] = defaultdict(set)
        for name, body in self._bodies.items():
            for word in body:
                users[word].add(name)
        # Intrinsics, and the macros that lead to one or to another fault.
        self.suspect_names = closure(self.intrinsics | self._faulty_macros, users)
        tested = closure({SIMDE_ALIASES}.union(*self._tested_in.values()), self._bodies)
        if "##" in tested:  # a condition may paste a name together from these
            starts = tuple(word for word in tested if word.endswith("_") and word.strip("_"))
            ends = tuple(word for word in tested if word.startswith("_") and word.strip("_"))
            pasted = (name for name in self._bodies if name.startswith(starts) or name.endswith(ends))
            tested = closure([*tested, *pasted], self._bodies)
        self.relevant_names = self.suspect_names | self.discarding_names | tested
        self._suspect_files.update(
            path for path, source in sources.items() if not source.words.isdisjoint(self.suspect_names)
        )

    def is_followed(self, name: str) -> bool:
        """Whether the project defines this macro, and every definition of it is kept track of."""
        return name in self._bodies and name in self.relevant_names

    def starts(self, is_compiled: Callable[[str], bool]) -> list[str]:
        """The files from which everything suspect can be reached: sources, and headers that none includes."""
        worth = closure(self._suspect_files, self.includers)
        starts = {path for path in worth if is_compiled(path) or not self.includers[path] - {path}}
        included: dict[str, set[str]] = defaultdict(set)
        for path in worth:
            for includer in self.includers[path]:
                included[includer].add(path)
        return sorted(starts | (worth - closure(starts, included)))  # the last only include each other

    def active_files(self) -> set[str]:
        """Those that hold something suspect, or set a macro that another file tests."""
        testers: dict[str, set[str]] = defaultdict(set)
        for path, tested in self._tested_in.items():
            for name in tested:
                testers[name].add(path)
        return self._suspect_files | {
            path for path, macros in self._set_in.items() if any(testers[name] - {path} for name in macros)
        }

    def _is_used(self, name: str) -> bool:
        uses = (
            use for source in self.sources.values() if name in source.words for use in source.find([name])
        )
        return next(uses, None) is not None and next(uses, None) is not None

    def _faults(self, source: CText) -> Iterator[tuple[int, Fault]]:
        yield from assembly.faults(source, self._is_used)
        yield from chars.faults(source)
        yield from _name_faults(source)

    def _read_directives(self, source: CText) -> None:
        for directive in source.directives:
            if directive.name.startswith(("if", "elif")):
                self._tested_in[source.path] |= words_of(directive.rest)
            elif directive.name == "define":
                self._read_definition(source.path, directive)
            elif directive.name == "error":
                tested = " ".join(self._tested_in[source.path])
                if "CHAR_" in tested or is_mentioned(tested):
                    self._suspect_files.add(source.path)
            elif included := self.includes.of(source, directive):
                if is_header(included.name):
                    self._suspect_files.add(source.path)
                for path in included.files:
                    self.includers[path].add(source.path)

    def _read_definition(self, path: str, directive: Directive) -> None:
        if not (match := DEFINITION.match(directive.rest)):
            return
        name, body = match[1], directive.rest[match.end() :]
        self._set_in[path].add(name)
        self._bodies[name] |= words_of(body) | ({"##"} if "##" in body else set())
        if match[2] and unused_parameters(match[2].split(","), body):
            self.discarding_names.add(name)
        if any(directive.start <= offset < directive.end for offset in self.faults[path]):
            self._faulty_macros.add(name)


def unused_parameters(parameters: Iterable[str], body: str) -> list[str]:
    """The parameters of a macro that its body leaves out, or only turns into text."""
    used = words_of(
        re.sub(r"##\s*(?!__VA_ARGS__)\w+|\w+\s*##|(?<!#)#\s*\w+", " ", body) if "#" in body else body
    )
    return [name for name in parameters if (name.strip().removesuffix("...") or "__VA_ARGS__") not in used]


def closure(start: Iterable[str], edges: Mapping[str, set[str]]) -> set[str]:
    found = set(start)
    waiting = list(found)
    while waiting:
        new = edges.get(waiting.pop(), set()) - found
        found |= new
        waiting += new
    return found


def _name_faults(source: CText) -> Iterator[tuple[int, Fault]]:
    """File names and folders in strings and includes."""
    if not names.may_be_in(source.text):
        return
    literals = list(source.strings(0, len(source.code)))
    literals += [
        (d.start, d.rest.strip(" <>")) for d in source.directives if d.name == "include" and "<" in d.rest
    ]
    texts = [text for _, text in literals if arm_is_mentioned(text)]
    guesses = "getenv" in source.words
    for offset, text in literals:
        if names.may_be_in(text):
            word = Word(text, source.path, source.line(offset), ALWAYS, fallback=guesses)
            for fault in names.faults(word, texts):
                yield offset, fault
