"""Parse a command line of gcc, nvcc or ld into arguments that remember how they were written."""

import hashlib
import os
import re
from collections.abc import Iterator, Sequence
from itertools import groupby
from typing import NamedTuple

from .settings import DRIVER_DIR

INPUT = ""  # the `option` of an argument that is an input file
OBJECT_OPTIONS = ("-c", "-dc", "-dw")  # these ask for an object file
SEARCH_OPTIONS = ("-I", "-isystem", "-idirafter", "-iquote")
DEPENDENCY_OPTIONS = ("-MD", "-MMD", "-MP", "-MF", "-MT", "-MQ")
_QUESTION_OPTIONS = ("-E", "-M", "-MM", "-v", "-###", "-dryrun")
_SOURCE_SUFFIXES = (".c", ".cc", ".cp", ".cpp", ".CPP", ".cxx", ".c++", ".C", ".cu")
_MAX_OPTIONS_FILE_DEPTH = 20


class InvalidCommand(Exception):
    """Raised for a command that cannot be parsed. It is run unchanged, so the compiler reports the error."""


class Syntax(NamedTuple):
    """How one tool reads its command line."""

    with_value: list[str]  # the options that take the next word as their value
    joined: tuple[str, ...]  # the options whose value may follow directly, as in -Ipath
    aliases: dict[str, str]  # other spellings of options, each with the canonical name that the driver uses
    quotes: str = "'\""  # the quote characters of an options file


def _pairs(text: str) -> dict[str, str]:
    """Turn a text of the form "key value key value ..." into a dictionary."""
    words = text.split()
    return dict(zip(words[::2], words[1::2], strict=True))


_GCC_JOINED = "-o -x -l -D -U -I -L -MF -MT -MQ -include -imacros -isystem -idirafter -iquote"
_GCC_WITH_VALUE = f"""
    {_GCC_JOINED} -A -B -F -J -R -T -e -h -m -u -z -Hd -Hf -Xf -Tbss -Tdata -Ttext -Xassembler -Xlinker -Xpreprocessor
    -aux-info -dumpbase -dumpbase-ext -dumpdir -fintrinsic-modules-path -gnatO -imultiarch -imultilib -iprefix
    -isysroot -iwithprefix -iwithprefixbefore -specs -wrapper --dump --output-pch --param --print-file-name
    --print-prog-name --std --sysroot"""
_GCC_ALIASES = """
    --assemble -S  --assert -A  --compile -c  --define-macro -D  --dependencies -M  --dumpbase -dumpbase
    --dumpbase-ext -dumpbase-ext  --dumpdir -dumpdir  --entry -e  --for-assembler -Xassembler  --for-linker -Xlinker
    --force-link -u  --imacros -imacros  --include -include  --include-directory -I  --language -x  --machine -m
    --include-directory-after -idirafter  --include-prefix -iprefix  --include-with-prefix -iwithprefix  --output -o
    --include-with-prefix-after -iwithprefix  --include-with-prefix-before -iwithprefixbefore  --library-directory -L
    --prefix -B  --preprocess -E  --shared -shared  --specs -specs  --undefine-macro -U  --user-dependencies -MM
    --verbose -v  --write-dependencies -MD  --write-user-dependencies -MMD"""
GCC = Syntax(
    with_value=_GCC_WITH_VALUE.split(),
    joined=(*_GCC_JOINED.split(), "-m", "-Wl,", "-Wp,"),
    aliases=_pairs(_GCC_ALIASES),
)

# Each of nvcc's options has a long name and a short name, and the driver uses the short one.
_NVCC_WITH_VALUE = """
    --output-file -o  --pre-include -include  --library -l  --define-macro -D  --undefine-macro -U  --include-path -I
    --system-include -isystem  --library-path -L  --output-directory -odir  --compiler-bindir -ccbin  --x -x
    --archiver-binary -arbin  --cudart -cudart  --cudadevrt -cudadevrt  --libdevice-directory -ldir  --optimize -O
    --target-directory -target-dir  --optimization-info -opt-info  --Ofast-compile -Ofc  --dopt -dopt  --std -std
    --ftemplate-backtrace-limit -ftemplate-backtrace-limit  --ftemplate-depth -ftemplate-depth  --machine -m
    --compiler-options -Xcompiler  --linker-options -Xlinker  --archive-options -Xarchive  --ptxas-options -Xptxas
    --nvlink-options -Xnvlink  --fatbin-options -Xfatbin  --cudafe-options -Xcudafe  --cicc-options -Xcicc
    --static-global-template-stub -static-global-template-stub  --threads -t  --split-compile -split-compile
    --device-entity-has-hidden-visibility -device-entity-has-hidden-visibility  --keep-dir -keep-dir  --time -time
    --split-compile-extended -split-compile-extended  --fdevice-time-trace -fdevice-time-trace  --run-args -run-args
    --input-drive-prefix -idp  --dependency-drive-prefix -ddp  --drive-prefix -dp  --dependency-output -MF
    --dependency-file -MF  --dependency-target-name -MT  --gpu-architecture -arch  --gpu-code -code  --entries -e
    --generate-code -gencode  --relocatable-device-code -rdc  --maxrregcount -maxrregcount  --ftz -ftz  --fmad -fmad
    --prec-div -prec-div  --prec-sqrt -prec-sqrt  --default-stream -default-stream  --Werror -Werror
    --qpp-config -qpp-config  --diag-error -diag-error  --diag-suppress -diag-suppress  --diag-warn -diag-warn
    --host-linker-script -hls  --brief-diagnostics -brief-diag  --jump-table-density -jtd  --sanitize -sanitize
    --device-stack-protector -device-stack-protector  --compress-mode -compress-mode  --frandom-seed -frandom-seed
    --options-file -optf"""
_NVCC_SWITCHES = """
    --cuda -cuda  --cubin -cubin  --fatbin -fatbin  --ptx -ptx  --optix-ir -optix-ir  --ltoir -ltoir  --preprocess -E
    --generate-dependencies -M  --generate-nonsystem-dependencies -MM  --generate-dependencies-with-compile -MD
    --generate-nonsystem-dependencies-with-compile -MMD  --generate-dependency-targets -MP  --compile -c
    --device-c -dc  --device-w -dw  --device-link -dlink  --lib -lib  --shared -shared  --relocatable-link -r
    --objdir-as-tempdir -objtemp  --dlink-time-opt -dlto  --lto -dlto  -lto -dlto  --dryrun -dryrun  --verbose -v
    --keep -keep  --save-temps -keep  -save-temps -keep  --clean-targets -clean  --dont-use-profile -noprof
    --no-compress -no-compress  --generate-line-info -lineinfo  --link -link"""
NVCC = Syntax(
    with_value=list(_pairs(_NVCC_WITH_VALUE).values()),
    joined=("-D", "-U", "-I", "-L", "-l"),
    aliases=_pairs(_NVCC_WITH_VALUE + _NVCC_SWITCHES),
    quotes='"',
)

# Only the linker's options that name a directory.
LINKER = Syntax(
    with_value=["-L", "-rpath", "-rpath-link"],
    joined=("-L", "-R"),
    aliases=_pairs("--library-path -L  --rpath -rpath  -R -rpath  --rpath-link -rpath-link"),
)


class OptionsFileWord(str):
    """A command-line word that was read from a file of options, such as gcc's @FILE.

    nvcc reads quotes differently there than on its command line, so the word must be passed on in such a file.
    """

    as_written: str  # with its quotes and backslashes
    origin: object  # the same for the words of one file. Files are never joined, since one may end inside a quote.


class Argument(NamedTuple):
    """One option with its value, or one input file."""

    option: str  # the canonical name: "-I" also for --include-directory
    value: str
    words: tuple[str, ...]  # as they were written

    def with_value(self, value: str) -> "Argument":
        """Return this argument with another value, in the same spelling."""
        if value == self.value:
            return self
        # Plain strings, because a changed word no longer matches its `as_written`.
        *first, last = map(str, self.words)
        return Argument(self.option, value, (*first, last.removesuffix(self.value) + value))


class Command(NamedTuple):
    """The parsed arguments of one compiler call. Methods take options by their canonical names."""

    syntax: Syntax
    arguments: Sequence[Argument]

    def has(self, *options: str) -> bool:
        """Return whether the command has any of these options."""
        return any(argument.option in options for argument in self.arguments)

    def values(self, *options: str) -> list[str]:
        """Return all the values of these options, in order."""
        return [argument.value for argument in self.arguments if argument.option in options]

    def value(self, option: str) -> str:
        """Return the option's last value, which is the one that the compiler uses, or "" if it is absent."""
        values = self.values(option)
        return values[-1] if values else ""

    def with_arguments(self, arguments: Sequence[Argument]) -> "Command":
        """Return a command for the same tool with other arguments."""
        return Command(self.syntax, arguments)

    def without(self, *options: str) -> "Command":
        """Return the command without these options and their values."""
        kept = [argument for argument in self.arguments if argument.option not in options]
        return self.with_arguments(kept)

    def plus(self, *words: str) -> "Command":
        """Return the command with these words added at the end."""
        return self.with_arguments([*self.arguments, *parse(words, self.syntax).arguments])

    @property
    def is_question(self) -> bool:
        """Whether the command asks the compiler for text, as -E and -v do, instead of compiling."""
        return self.has(*_QUESTION_OPTIONS)

    @property
    def makes_object(self) -> bool:
        """Whether the command compiles to an object file, without linking."""
        return self.has(*OBJECT_OPTIONS) and not self.has("-S", *_QUESTION_OPTIONS)

    @property
    def source(self) -> str:
        """The last C, C++ or CUDA file among the inputs, or ""."""
        for name in reversed(self.values(INPUT)):
            if name.endswith(_SOURCE_SUFFIXES):
                return name
        return ""

    @property
    def output(self) -> str:
        """The value of -o. Without -o, the default name of the object file, or "" if none is made."""
        if self.has("-o") or not self.makes_object:
            return self.value("-o")
        return os.path.splitext(os.path.basename(self.source))[0] + ".o"

    @property
    def words(self) -> list[str]:
        """All words of the command, with the contents of options files in place."""
        words: list[str] = []
        for argument in self.arguments:
            words += argument.words
        return words

    def to_argv(self) -> list[str]:
        """Return the words to run the compiler with. Words from an options file are written to one again."""
        argv: list[str] = []
        for origin, group in groupby(self.words, key=lambda word: getattr(word, "origin", None)):
            if not origin:
                argv += group
                continue
            written = [word.as_written for word in group if isinstance(word, OptionsFileWord)]
            prefix = "--options-file=" if self.syntax is NVCC else "@"
            argv.append(prefix + _write_options_file(written))
        return argv


def parse(words: Sequence[str], syntax: Syntax) -> Command:
    """Parse a command without reading its options files."""
    return Command(syntax, list(_parse_arguments(words, syntax)))


def parse_with_options_files(words: Sequence[str], syntax: Syntax, depth: int = 0) -> Command:
    """Parse a command, replacing each options file with the arguments that it holds."""
    if syntax is GCC:
        # gcc expands @FILE before it parses anything, so a file can hold the value of an option outside it.
        return parse(_expand_at_files(words, depth), GCC)

    arguments: list[Argument] = []
    for argument in _parse_arguments(words, syntax):
        if argument.option != "-optf":
            arguments.append(argument)
            continue
        for path in argument.value.split(","):  # nvcc parses each file by itself
            from_file = _read_options_file(path, syntax, depth)
            arguments += parse_with_options_files(from_file, syntax, depth + 1).arguments
    return Command(syntax, arguments)


def _parse_arguments(words: Sequence[str], syntax: Syntax) -> Iterator[Argument]:
    """Yield the arguments that the words form. An unknown option is taken to be one word long."""
    remaining = iter(words)
    for word in remaining:
        name, equals, value = word.partition("=")
        option = _canonical_name(name, syntax)
        if not word.startswith("-") or word == "-":
            yield Argument(INPUT, word, (word,))
        elif option in syntax.with_value and not equals:
            next_word = next(remaining, None)
            if next_word is None:
                raise InvalidCommand
            yield Argument(option, next_word, (word, next_word))
        elif syntax is NVCC and word.startswith(("-gencode ", "-arch ")):
            # nvcc refuses an option and its value in one word, but the driver replaces these two anyway.
            option, _, value = word.partition(" ")
            yield Argument(option, value, (word,))
        elif syntax is GCC and word.startswith("--machine-"):
            yield Argument("-m", word.removeprefix("--machine-"), (word,))
        # For gcc, the = of -I=path belongs to the path. For nvcc, -lto is an option and not -l with a value.
        elif word.startswith(syntax.joined) and (syntax is GCC or option not in syntax.aliases.values()):
            prefix = next(filter(word.startswith, syntax.joined))
            yield Argument(syntax.aliases.get(prefix, prefix), word.removeprefix(prefix), (word,))
        else:
            yield Argument(option, value, (word,))


def _canonical_name(name: str, syntax: Syntax) -> str:
    """Return the name that the driver uses for an option, such as -o for --output."""
    if syntax is GCC and name.startswith("--"):
        # gcc accepts any unambiguous abbreviation of a long option.
        known = (*syntax.aliases, *syntax.with_value)
        completions = [option for option in known if option.startswith(name)]
        if len(completions) == 1:
            name = completions[0]
    return syntax.aliases.get(name, name)


def _expand_at_files(words: Sequence[str], depth: int) -> list[str]:
    """Replace each @FILE with the words of that file. As in gcc, it stays if there is no such file."""
    expanded: list[str] = []
    for word in words:
        if word.startswith("@") and os.path.isfile(word[1:]):
            expanded += _expand_at_files(_read_options_file(word[1:], GCC, depth), depth + 1)
        else:
            expanded.append(word)
    return expanded


def _read_options_file(path: str, syntax: Syntax, depth: int) -> list[OptionsFileWord]:
    """Return the words of an options file. As in gcc, a null byte ends it."""
    if depth >= _MAX_OPTIONS_FILE_DEPTH:
        raise InvalidCommand
    try:
        with open(path, "rb") as file:
            return split_words(os.fsdecode(file.read()).partition("\0")[0], syntax.quotes)
    except OSError:
        raise InvalidCommand from None


def split_words(text: str, quotes: str) -> list[OptionsFileWord]:
    """Split text at white space. Quotes hold a word together, and a backslash escapes any character."""
    escaped = r"\\(.)"
    quoted = [rf"{quote}((?:\\.|[^\\{quote}])*){quote}?" for quote in quotes]
    escaped_or_quoted = re.compile("|".join([escaped, *quoted]), re.DOTALL)

    def unquote(match: re.Match[str]) -> str:
        """Return an escaped character or a quoted string without its backslashes and quotes."""
        if match[1]:  # an escaped character outside quotes
            return match[1]
        inside_quotes = "".join(match.groups(""))
        return re.sub(escaped, r"\1", inside_quotes, flags=re.DOTALL)

    words = []
    origin = object()
    for match in re.finditer(rf"(?:{escaped_or_quoted.pattern}|\S)+", text, re.DOTALL | re.ASCII):
        word = OptionsFileWord(escaped_or_quoted.sub(unquote, match[0]))
        word.as_written = match[0]
        word.origin = origin
        words.append(word)
    return words


def _write_options_file(words: Sequence[str]) -> str:
    """Write the words to an options file that is named after its contents, and return its path."""
    content = os.fsencode(" ".join(words))
    path = f"{DRIVER_DIR}/options-{hashlib.sha256(content).hexdigest()[:32]}"
    with open(f"{path}.{os.getpid()}", "wb") as file:
        file.write(content)
    os.replace(file.name, path)  # atomically, since another compiler may be reading the same file
    return path
