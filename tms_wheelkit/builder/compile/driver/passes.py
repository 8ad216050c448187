"""Find out what one pass of gcc's preprocessor reads and produces, for the cache key.

A gcc compile has one pass. An nvcc compile has one for the host, and one for each GPU.

The description of a pass is stored, and reused for as long as `headers.py` shows that the preprocessor would
read the same files. Where that cannot be shown, the preprocessor runs every time.
"""

import hashlib
import json
import os
import re
from contextlib import suppress
from typing import Any, NamedTuple

from .arguments import DEPENDENCY_OPTIONS, GCC, INPUT, SEARCH_OPTIONS, Command, parse
from .compiler import ProgramResult, RealCompiler
from .headers import UnknownLookup, has_include_names, hash_headers
from .paths import LINE_MARKER, apply_prefix_maps, is_below
from .settings import ATTEMPT_DIR, DriverSettings
from .store import CompileCacheEntry, store_for_pass

# With an option that starts like one of these, gcc or nvcc uses files that nothing names. The tests find such
# options by trying each one that the compilers list.
_OPTIONS_WITH_UNNAMED_FILES = """
    -fauto-profile -fbranch-probabilities -fprofile -fplugin -fmodule -fdirectives-only -fdump -fdeps -save-temps
    --save-temps -time --time -wrapper --wrapper"""
_DESCRIPTOR_PATHS = ("/dev/stdin", "/dev/fd/", "/proc/self/fd/")
# With one of these in its plan, the preprocessor reads or writes files that it does not print.
_HIDES_FILES = ("@", "-M", "-imacros", "--imacros", "-remap", "-traditional", "-trigraphs", "-fpreprocessed")
# Prefixes of the environment variables that the preprocessor reads. The tests find them by watching getenv.
_VARIABLES = ("CPATH", "C_INCLUDE_PATH", "CPLUS_INCLUDE_PATH", "GCC_", "LANG", "LC_", "LOCPATH", "GCONV_PATH")
_INCLUDE_LINE = rb'\n#(?:include|include_next|import) [<"](.*)[>"]'
# Text that may have come from __TIME__, __TIMESTAMP__ or __DATE__.
_TIME_PATTERNS = (rb":\d\d:\d\d", rb' [12]\d{3}\\*"')


class Uncacheable(Exception):
    """Raised when no cache key can be shown to cover a compile. It is then compiled and not stored."""


class PreprocessorPass(NamedTuple):
    """What one run of the preprocessor read and produced."""

    plan: list[str]  # the programs that gcc runs to compile the file, and their arguments
    content_hash: str  # of the preprocessed text, and of each file that went into it
    files: list[str]
    markers: str  # a line marker for each file, which is all that `nvcc -M` reads of the text


class _HeaderLookups(NamedTuple):
    """The header names that a pass tried, the directories that it may have tried them in, and the result."""

    names: list[str]
    folders: list[str]
    headers_hash: str


def preprocess(
    gcc: RealCompiler, command: Command, settings: DriverSettings, notes_dir: str, stdin: bytes = b""
) -> PreprocessorPass:
    """Describe the command's preprocessor pass, from the store or by running it.

    This also writes the dependency file, if the command names one.
    """
    plan = _gcc_plan(gcc, command)
    question = command.without("-c", "-o", "-E").plus("-E", "-fpch-preprocess")
    start_time = os.stat(notes_dir).st_mtime_ns  # from the same clock as the dates of files
    stored_pass = None
    if not any(word.startswith(_HIDES_FILES) for word in plan):
        stored_pass = _StoredPass(gcc, question, plan, settings, notes_dir)
        earlier = stored_pass.load()
        if earlier:
            return earlier._replace(plan=plan)

    # With -v gcc lists the directories that it searches, and with -dI the names that it includes.
    output = ask(gcc.with_variables({"LANGUAGE": "en"}), question.plus("-v", "-dI"), stdin=stdin)
    text = b"\n" + output.stdout
    sources = [] if stdin else command.values(INPUT)
    result = _describe_pass(plan, re.sub(_INCLUDE_LINE, b"\n", text), sources, settings)
    if stored_pass and not any(re.search(pattern, text) for pattern in _TIME_PATTERNS):
        with suppress(UnknownLookup, OSError):
            lookups = _header_lookups(result, text, os.fsdecode(output.stderr), start_time)
            stored_pass.save(result, lookups)
    return result


def _gcc_plan(gcc: RealCompiler, command: Command) -> list[str]:
    """Ask gcc which programs it will run, and return their paths and arguments as one list of words."""
    question = without_directories(command).without("-E").plus("-c", "-pipe", "-###")
    plan: list[str] = []
    for line in ask(gcc._replace(first_flags=[]), question).stderr.splitlines():
        words = _split_plan_line(os.fsdecode(line)) if line.startswith(b" ") else []
        if words:  # a program to run
            program, *arguments = words
            plan += [_find_on_path(program, gcc.environment), *arguments]
    if not plan:  # an option such as -print-libgcc-file-name makes gcc stop before it compiles
        raise Uncacheable

    unsafe_prefixes = tuple(_OPTIONS_WITH_UNNAMED_FILES.split())
    for word in plan + command.words:
        is_coverage = word.startswith("-f") and "-coverage" in word
        if word.startswith(unsafe_prefixes) or is_coverage or any(path in word for path in _DESCRIPTOR_PATHS):
            raise Uncacheable
    return plan


def _split_plan_line(line: str) -> list[str]:
    """Split a line of `gcc -###` into words. Each word is either plain or wholly in double quotes."""
    words = []
    for quoted, plain in re.findall(r'"((?:\\.|[^\\"])*)"|(\S+)', line):
        if "\\" in quoted:
            quoted = re.sub(r"\\(.)", r"\1", quoted)
        words.append(plain or quoted)
    return words


def _describe_pass(
    plan: list[str], text: bytes, sources: list[str], settings: DriverSettings
) -> PreprocessorPass:
    """Describe one run of the preprocessor by its output: the files that it read, and a hash of them and the text."""
    included: dict[bytes, None] = {}  # used as an ordered set
    stable_names: dict[bytes, bytes] = {}
    markers: dict[tuple[bytes, bytes], bytes] = {}

    def note_and_rewrite(marker: re.Match[bytes]) -> bytes:
        """Note the file in a line marker, and return the marker without this run's directory names."""
        _, name, flags = marker.groups()
        if name not in stable_names:
            stable_names[name] = apply_prefix_maps(name, settings)
        if flags.startswith(b'" 1'):
            included[name] = None
        markers.setdefault((name, flags), marker[0])
        return marker[0].replace(name, stable_names[name])

    text = re.sub(LINE_MARKER, note_and_rewrite, text)
    # With -P the text names no files. With a precompiled header, that header's text is missing.
    if not stable_names or b"#pragma GCC pch_preprocess" in text:
        raise Uncacheable

    files = sources + [os.fsdecode(re.sub(rb"\\(.)", rb"\1", name)) for name in included]
    digest = hashlib.sha256(text)
    # The files count too, since the text has lost details that debug information shows, such as columns.
    for path in files:
        content = read_bytes(path) if os.path.isfile(path) else b""
        digest.update(hashlib.sha256(apply_prefix_maps(content, settings)).digest())
    marker_lines = os.fsdecode(b"".join(markers.values())[1:] + b"\n")
    return PreprocessorPass(plan=plan, content_hash=digest.hexdigest(), files=files, markers=marker_lines)


def _header_lookups(result: PreprocessorPass, text: bytes, stderr: str, start_time: int) -> _HeaderLookups:
    """Work out which headers a pass looked for, and where, from the output of `gcc -E -v -dI`."""
    folders = [".", *_search_directories(stderr)]
    folders += [os.path.dirname(path) or "." for path in result.files]  # for #include "name"
    folders = list(dict.fromkeys(folders))
    names = sorted(_header_names(result, text))
    headers_hash, latest_change = hash_headers(result.files, names, folders)
    if latest_change >= start_time:  # the preprocessor may have read that file before the change
        raise UnknownLookup
    return _HeaderLookups(names, folders, headers_hash)


def _header_names(result: PreprocessorPass, text: bytes) -> set[str]:
    """Return every header name that a run of the preprocessor may have looked for."""
    # Any word of the plan may be the value of a -D, so each is read as a definition.
    texts = [f"#define {word.removeprefix('-D').replace('=', ' ', 1)}" for word in result.plan]
    texts += [read_bytes(path).decode("latin-1") for path in result.files]
    names = {os.fsdecode(name.encode("latin-1", "replace")) for name in has_include_names(texts)}
    names.update(map(os.fsdecode, re.findall(_INCLUDE_LINE, text)))
    # These have no #include line: gcc's own header, and the value of any -include, however it was passed.
    names.add("stdc-predef.h")
    names.update(parse([*result.plan, ""], GCC).values("-include"))
    return names


def _search_directories(stderr: str) -> list[str]:
    """Return the include directories that `gcc -v` lists, with those it ignores as missing or duplicate."""
    report, found_end, _ = stderr.partition("\nEnd of search list.")
    if not found_end:
        raise UnknownLookup
    preamble, _, search_list = report.partition(" search starts here:")
    folders = [line[1:] for line in search_list.splitlines() if line.startswith(" ")]
    for line in preamble.splitlines():
        if line.startswith("ignoring "):  # as in: ignoring nonexistent directory "/a/b"
            folders.append(line.partition('"')[2][:-1])
    return folders


class _StoredPass:
    """The store's entry for one command's preprocessor pass."""

    def __init__(
        self, gcc: RealCompiler, question: Command, plan: list[str], settings: DriverSettings, notes_dir: str
    ) -> None:
        """Find the cache entry by a hash of the command, its source, its variables and the preprocessor."""
        self._settings = settings
        self._dependency_file = question.value("-MF")

        variables = sorted(item for item in gcc.environment.items() if item[0].startswith(_VARIABLES))
        preprocessor = plan[0]
        status = os.stat(preprocessor)
        size_and_date = None
        if not is_below(preprocessor, settings.pinned_compilers):
            size_and_date = (status.st_size, int(status.st_mtime))
        # The source is in the key so that an edit, and undoing that edit, do not replace each other's entry.
        source_hash, _ = hash_headers(filter(os.path.isfile, question.values(INPUT)), names=(), folders=())
        key = self._encode([settings.identity, question.words, plan, variables, size_and_date, source_hash])
        self._store = store_for_pass(hashlib.sha256(key).hexdigest(), settings, notes_dir, gcc.environment)

    def load(self) -> PreprocessorPass | None:
        """Return the stored pass and write its dependency file, or return None if a header has changed."""
        entry = self._store.get()
        if not entry:
            return None
        pass_fields, lookup_fields, dependencies = self._decode(entry.content)
        result = PreprocessorPass(*pass_fields)
        lookups = _HeaderLookups(*lookup_fields)
        try:
            headers_hash, _ = hash_headers(result.files, lookups.names, lookups.folders)
        except (UnknownLookup, OSError):
            return None
        if headers_hash != lookups.headers_hash:
            return None
        if self._dependency_file:
            with open(self._dependency_file, "wb") as file:
                file.write(os.fsencode(dependencies))
        return result

    def save(self, result: PreprocessorPass, lookups: _HeaderLookups) -> None:
        """Store a pass with its header lookups and the text of its dependency file."""
        dependencies = ""
        if self._dependency_file:
            dependencies = os.fsdecode(read_bytes(self._dependency_file))
        content = self._encode([result._replace(plan=[]), lookups, dependencies])
        # This run's directory may be left in a spelling that was not replaced, as with make's escapes.
        if self._settings.prefix_maps and os.fsencode(os.path.basename(ATTEMPT_DIR)) in content:
            return
        self._store.put(CompileCacheEntry(content))

    def _encode(self, value: object) -> bytes:
        """Return a value as JSON, with placeholders for this run's directories."""
        text = json.dumps(value)
        for folder, name in reversed([*self._settings.prefix_maps.items()]):
            text = text.replace(json.dumps(folder)[1:-1], f"\0{name}\0")
        return text.encode()

    def _decode(self, content: bytes) -> Any:
        """Parse what `_encode` returned in any run, and put this run's directories for the placeholders."""
        text = content.decode()
        for folder, name in self._settings.prefix_maps.items():
            text = text.replace(f"\0{name}\0", json.dumps(folder)[1:-1])
        return json.loads(text)


def without_directories(command: Command) -> Command:
    """Return the command without its search directories, output directory and dependency options.

    These are often named after one Python, so they stay out of the key. The preprocessed text covers what
    was read from them.
    """
    output = "k.ii" if command.has("-E") else os.path.basename(command.output)
    return command.without("-o", "-L", *SEARCH_OPTIONS, *DEPENDENCY_OPTIONS).plus("-o", output)


def ask(compiler: RealCompiler, question: Command, stdin: bytes = b"") -> ProgramResult:
    """Run a command that the cache key needs, and return its output. Raise Uncacheable if it fails."""
    result = compiler.run(question, stdin=stdin)
    if result.status:
        raise Uncacheable
    return result


def read_bytes(path: str) -> bytes:
    with open(path, "rb", buffering=0) as file:
        return file.read()


def _find_on_path(program: str, environment: dict[str, str]) -> str:
    """Return a program's path on the environment's PATH, or the name as it is if it is not found."""
    paths = (os.path.join(folder, program) for folder in os.get_exec_path(environment))
    return next(filter(os.path.isfile, paths), program)
