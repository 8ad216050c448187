"""Parse a command line of gcc, nvcc or ld into arguments that remember how they were written."""

import hashlib
import os
import re
from collections.abc import Iterator, Sequence
from itertools import groupby
from typing import NamedTuple

from .settings import FOLDER

INPUT = ""  # the `option` of an input file
_MOST_NESTED_FILES = 20
_SOURCE_SUFFIXES = (".c", ".cc", ".cp", ".cpp", ".CPP", ".cxx", ".c++", ".C", ".cu")
OBJECT_PHASES = ("-c", "-dc", "-dw")
_QUESTIONS = ("-E", "-M", "-MM", "-v", "-###", "-dryrun")


class Unreadable(Exception):
    """The command is faulty, and the compiler itself will say how."""


class Syntax(NamedTuple):
    with_value: list[str]  # the options that take the next word
    joined: tuple[str, ...]  # those whose value may follow with nothing between, as in -Ipath
    aliases: dict[str, str]  # other names of options, and the names that the driver knows them by
    quotes: str = "'\""  # in an options file


def _pairs(text: str) -> dict[str, str]:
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
GCC = Syntax(_GCC_WITH_VALUE.split(), (*_GCC_JOINED.split(), "-m", "-Wl,", "-Wp,"), _pairs(_GCC_ALIASES))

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
    list(_pairs(_NVCC_WITH_VALUE).values()),
    ("-D", "-U", "-I", "-L", "-l"),
    _pairs(_NVCC_WITH_VALUE + _NVCC_SWITCHES),
    quotes='"',
)
LINKER = Syntax(
    ["-L", "-rpath", "-rpath-link"],
    ("-L", "-R"),
    _pairs("--library-path -L  --rpath -rpath  -R -rpath  --rpath-link -rpath-link"),
)


class ListedWord(str):
    """A word from an options file. nvcc reads quotes differently there, so it must go back into such a file."""

    as_written: str


class Argument(NamedTuple):
    option: str  # as the driver knows it: "-I" for --include-directory too
    value: str
    words: tuple[str, ...]

    def with_value(self, value: str) -> "Argument":
        """Return the argument with another value, and in the same spelling."""
        if value == self.value:
            return self
        *first, last = map(str, self.words)
        return Argument(self.option, value, (*first, last.removesuffix(self.value) + value))


class Command(NamedTuple):
    syntax: Syntax
    arguments: Sequence[Argument]

    def has(self, *options: str) -> bool:
        return any(argument.option in options for argument in self.arguments)

    def values(self, *options: str) -> list[str]:
        return [argument.value for argument in self.arguments if argument.option in options]

    def value(self, option: str) -> str:
        """Return the option's last value, which is the one that counts, or "" if it has none."""
        return ["", *self.values(option)][-1]

    def with_arguments(self, arguments: Sequence[Argument]) -> "Command":
        return Command(self.syntax, arguments)

    def without(self, *options: str) -> "Command":
        return self.with_arguments([each for each in self.arguments if each.option not in options])

    def plus(self, *words: str) -> "Command":
        return self.with_arguments([*self.arguments, *parse(words, self.syntax).arguments])

    @property
    def is_question(self) -> bool:
        """Whether the caller wants text from the compiler, such as the list of its include folders."""
        return self.has(*_QUESTIONS)

    @property
    def makes_object(self) -> bool:
        return self.has(*OBJECT_PHASES) and not self.has("-S", *_QUESTIONS)

    @property
    def source(self) -> str:
        """The last C, C++ or CUDA file among the inputs, or ""."""
        return ["", *(name for name in self.values(INPUT) if name.endswith(_SOURCE_SUFFIXES))][-1]

    @property
    def output(self) -> str:
        if self.has("-o") or not self.makes_object:
            return self.value("-o")
        return os.path.splitext(os.path.basename(self.source))[0] + ".o"

    @property
    def words(self) -> list[str]:
        return [word for argument in self.arguments for word in argument.words]

    def to_run(self) -> list[str]:
        """Return the words for the compiler. Those that came in an options file go in one again."""
        words: list[str] = []
        for is_listed, group in groupby(self.words, key=lambda word: isinstance(word, ListedWord)):
            if is_listed:
                file = _write_options_file(
                    [word.as_written for word in group if isinstance(word, ListedWord)]
                )
                words.append(f"--options-file={file}" if self.syntax is NVCC else f"@{file}")
            else:
                words += group
        return words


def parse(words: Sequence[str], syntax: Syntax) -> Command:
    return Command(syntax, list(_arguments(words, syntax)))


def parse_with_options_files(words: Sequence[str], syntax: Syntax, depth: int = 0) -> Command:
    """Parse a command, with the contents of its options files in their place."""
    if depth > _MOST_NESTED_FILES:
        raise Unreadable
    if syntax is GCC:
        expanded = [each for word in words for each in _expand_for_gcc(word)]
        return (
            parse(words, GCC)
            if expanded == list(words)
            else parse_with_options_files(expanded, GCC, depth + 1)
        )
    arguments: list[Argument] = []
    for argument in _arguments(words, syntax):
        if argument.option == "-optf":
            listed = [word for name in argument.value.split(",") for word in _read_options_file(name, syntax)]
            arguments += parse_with_options_files(listed, syntax, depth + 1).arguments
        else:
            arguments.append(argument)
    return Command(syntax, arguments)


def _arguments(words: Sequence[str], syntax: Syntax) -> Iterator[Argument]:
    remaining = iter(words)
    for word in remaining:
        name, equals, value = word.partition("=")
        option = _usual_name(name, syntax)
        if not word.startswith("-") or word == "-":
            yield Argument(INPUT, word, (word,))
        elif option in syntax.with_value and not equals:
            if (following := next(remaining, None)) is None:
                raise Unreadable
            yield Argument(option, following, (word, following))
        elif syntax is NVCC and word.startswith(
            ("-gencode ", "-arch ")
        ):  # nvcc refuses these, but we replace them
            yield Argument(word.split()[0], word.partition(" ")[2], (word,))
        elif syntax is GCC and word.startswith("--machine-"):
            yield Argument("-m", word.removeprefix("--machine-"), (word,))
        # To gcc, the = of -I=path belongs to the path. To nvcc, -lto is not -l with a value.
        elif word.startswith(syntax.joined) and (syntax is GCC or option not in syntax.aliases.values()):
            prefix = next(filter(word.startswith, syntax.joined))
            yield Argument(syntax.aliases.get(prefix, prefix), word.removeprefix(prefix), (word,))
        else:
            yield Argument(option, value, (word,))


def _usual_name(name: str, syntax: Syntax) -> str:
    if syntax is GCC and name.startswith("--") and name not in (*syntax.aliases, *syntax.with_value):
        # gcc takes any start of a long option that is the start of no other.
        longer = [each for each in (*syntax.aliases, *syntax.with_value) if each.startswith(name)]
        if len(longer) == 1:
            name = longer[0]
    return syntax.aliases.get(name, name)


def _expand_for_gcc(word: str) -> Sequence[str]:
    if word.startswith("@") and os.path.isfile(word[1:]):
        return _read_options_file(word[1:], GCC)
    return [word]


def _read_options_file(path: str, syntax: Syntax) -> list[ListedWord]:
    try:
        with open(path, "rb") as file:
            return split_words(os.fsdecode(file.read()), syntax.quotes)
    except OSError:
        raise Unreadable from None


def split_words(text: str, quotes: str) -> list[ListedWord]:
    """Split text at white space. Quotes hold a word together, and a backslash escapes any character."""
    escaped = r"\\(.)"
    quoted = [rf"{quote}((?:\\.|[^\\{quote}])*){quote}?" for quote in quotes]
    special = re.compile("|".join([escaped, *quoted]), re.DOTALL)

    def plain(found: re.Match[str]) -> str:
        return found[1] or re.sub(escaped, r"\1", "".join(found.groups("")), flags=re.DOTALL)

    words = []
    for found in re.finditer(rf"(?:{special.pattern}|\S)+", text, re.DOTALL | re.ASCII):
        word = ListedWord(special.sub(plain, found[0]))
        word.as_written = found[0]
        words.append(word)
    return words


def _write_options_file(words: Sequence[str]) -> str:
    content = os.fsencode(" ".join(words))
    path = f"{FOLDER}/options-{hashlib.sha256(content).hexdigest()[:32]}"
    with open(f"{path}.{os.getpid()}", "wb") as file:
        file.write(content)
    os.replace(file.name, path)  # another compiler may be reading the same
    return path
