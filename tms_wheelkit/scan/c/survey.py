"""One quick look at every C file, which tells the preprocessor what it may pass over."""

import re
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from functools import cache

from tms_wheelkit.scan.c.faults import assembly_faults, char_faults, intrinsics_among
from tms_wheelkit.scan.c.text import CText, Directive, Includes, words_of
from tms_wheelkit.scan.paths import kind_of
from tms_wheelkit.scan.reach import ALWAYS, Fault, Reach, Word
from tms_wheelkit.scan.word_faults import may_name_platform, name_faults
from tms_wheelkit.scan.x86 import arm_is_mentioned, is_header, is_mentioned

DEFINITION = re.compile(r"\s*(\w+)(?:\(([^)]*)\))?")
SIMDE_ALIASES = "SIMDE_ENABLE_NATIVE_ALIASES"


class Survey:
    def __init__(self, sources: Mapping[str, CText]) -> None:
        self.sources = sources
        self.includes = Includes(sources)
        self.includers: dict[str, set[str]] = defaultdict(set)
        self._is_used = cache(self._is_named_twice)
        self.faults = {path: dict(self._faults(source)) for path, source in sources.items()}
        self._fault_offsets = {path: sorted(faults) for path, faults in self.faults.items()}
        self.intrinsics = intrinsics_among(set[str]().union(*(source.words for source in sources.values())))
        self.discarding_names: set[str] = set()  # macros that leave out an argument
        self._bodies: dict[str, set[str]] = defaultdict(set)  # the words in every definition of each macro
        self._tested_in: dict[str, set[str]] = defaultdict(set)
        self._set_in: dict[str, set[str]] = defaultdict(set)
        self._faulty_macros: set[str] = set()
        self._suspect_files = {path for path, faults in self.faults.items() if faults}
        for source in sources.values():
            self._read_directives(source)
        for group, included in self.includes.groups.items():
            for path in included.files:
                self.includers[path].add(group)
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
        starts |= worth - closure(starts, included)  # these only include each other
        return sorted(starts & self.sources.keys())

    def active_files(self) -> set[str]:
        """Those that hold something suspect, or set a macro that another file tests."""
        testers: dict[str, set[str]] = defaultdict(set)
        for path, tested in self._tested_in.items():
            for name in tested:
                testers[name].add(path)
        return self._suspect_files | {
            path
            for path, macros in self._set_in.items()
            if any(not testers[name] <= {path} for name in macros)
        }

    def _is_named_twice(self, name: str) -> bool:
        uses = (
            use for source in self.sources.values() if name in source.words for use in source.find([name])
        )
        return next(uses, None) is not None and next(uses, None) is not None

    def _faults(self, source: CText) -> Iterator[tuple[int, Fault]]:
        yield from assembly_faults(source, self._is_used)
        yield from char_faults(source)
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
                for path in [included.group] if included.group else included.files:
                    self.includers[path].add(source.path)

    def _read_definition(self, path: str, directive: Directive) -> None:
        if not (match := DEFINITION.match(directive.rest)):
            return
        name, body = match[1], directive.rest[match.end() :]
        self._set_in[path].add(name)
        self._bodies[name] |= words_of(body) | ({"##"} if "##" in body else set())
        if match[2] and unused_parameters(match[2].split(","), body):
            self.discarding_names.add(name)
        first = bisect_left(self._fault_offsets[path], directive.start)
        following = self._fault_offsets[path][first : first + 1]
        if following and following[0] < directive.end:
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
    """File names and directories in strings and includes."""
    if not may_name_platform(source.text):
        return
    literals = list(source.strings(0, len(source.code)))
    literals += [
        (d.start, d.rest.strip(" <>")) for d in source.directives if d.name == "include" and "<" in d.rest
    ]
    texts = [text for _, text in literals if arm_is_mentioned(text)]
    guesses = "getenv" in source.words
    for offset, text in literals:
        if may_name_platform(text):
            word = Word(text, source.path, source.line(offset), ALWAYS, fallback=guesses)
            for fault in name_faults(word, texts):
                yield offset, fault


# Up to this many sources, every one is followed. Past it, one is followed if it brings something new.
FOLLOWED_IN_FULL = 200


def worth_following(
    starts: Mapping[str, Reach], active: Collection[str], includers: Mapping[str, set[str]]
) -> Iterator[tuple[str, Reach]]:
    """Those surely compiled first. `active` files hold something suspect, or define a macro that is tested."""
    includes = _included_sets(active, includers) if len(starts) > FOLLOWED_IN_FULL else {}
    covered: dict[object, int] = {}
    for number, (path, reach) in enumerate(sorted(starts.items(), key=lambda start: -start[1].level)):
        language, brings = kind_of(path), includes.get(path, 0)
        if number < FOLLOWED_IN_FULL or brings & ~covered.get(language, 0):
            covered[language] = covered.get(language, 0) | brings
            yield path, reach


def _included_sets(active: Iterable[str], includers: Mapping[str, set[str]]) -> dict[str, int]:
    """For each file, the active files that it is or includes, as the bits of a number."""
    sets = {path: 1 << bit for bit, path in enumerate(active)}
    changed = set(sets)
    while changed:
        grown = set()
        for path in changed:
            for includer in includers.get(path, ()):
                if sets[path] & ~(old := sets.get(includer, 0)):
                    sets[includer] = old | sets[path]
                    grown.add(includer)
        changed = grown
    return sets
