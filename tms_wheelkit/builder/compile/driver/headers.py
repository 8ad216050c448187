"""Find out, without running the preprocessor again, whether it would read the same headers.

The preprocessor finds a header by trying its name in one directory after another. So it reads the same
headers as long as each name that it tried, in each directory that it may have tried, still gives what it
gave before: the same contents, or no file.
"""

import hashlib
import os
import re
import stat
from collections.abc import Iterable, Iterator

# The preprocessor can print each #include, but not the names that these look for. Those are read from the files.
_HAS_INCLUDE = ("__has_include", "__has_include_next", "__has_include__", "__has_include_next__")
_COMMENT_OR_STRING = r'(?s)("(?:\\.|[^"\\\n])*")|//[^\n]*|/\*.*?\*/'
# The groups are the macro's name and its parameters.
_MACRO_DEFINITION = r"[ \t]*#[ \t]*define[ \t]+(\w+)(?:\(([^)]*)\))?"
# What comes before a macro's name where it is defined, undefined or tested for, instead of called.
_NOT_A_CALL = r"(?:\bdefined\s*\(?|#\s*(?:(?:el)?ifn?def|undef|define))\s*$"
# ("name") or (<name>).
_LITERAL_ARGUMENT = r'\s*\(\s*(?:"([^"]*)"|<([^>]*)>)\s*\)'


class UnknownLookup(Exception):
    """Raised when only the preprocessor itself can tell which headers it would read."""


def hash_headers(files: Iterable[str], names: Iterable[str], folders: Iterable[str]) -> tuple[str, int]:
    """Hash `files`, and every file that exists under one of the `names` in one of the `folders`.

    Return the hash, and the latest change time (ctime) among all those files.
    """
    labelled_paths = [("", path) for path in files]
    labelled_paths += _find_headers(names, folders)
    digest = hashlib.sha256()
    latest_change = 0
    hashes: dict[str, bytes] = {}
    for label, path in labelled_paths:
        if path not in hashes:
            # A file that includes torch reads five thousand headers, so this uses the quickest calls.
            file = os.open(path, os.O_RDONLY | os.O_NONBLOCK)
            status = os.fstat(file)
            if stat.S_ISREG(status.st_mode):
                hashes[path] = hashlib.sha256(os.read(file, status.st_size)).digest()
                latest_change = max(latest_change, status.st_ctime_ns)
            else:
                hashes[path] = b""
            os.close(file)
        digest.update(label.encode(errors="surrogateescape") + hashes[path])
    return digest.hexdigest(), latest_change


def _find_headers(names: Iterable[str], folders: Iterable[str]) -> Iterator[tuple[str, str]]:
    """Yield a label and a path for each name that exists in each directory.

    The label holds the directory's position in the list and the name, so it is the same in every run.
    """
    # Group the names by their directory part, such as "sys/", so that each directory is listed only once.
    basenames_by_prefix: dict[str, set[str]] = {}
    for name in names:
        head, slash, basename = name.rpartition("/")
        basenames_by_prefix.setdefault(head + slash, set()).add(basename)

    for position, folder in enumerate(folders):
        top_entries = {"", ".", "..", *_list_directory(folder)}
        for prefix, basenames in basenames_by_prefix.items():
            if prefix.partition("/")[0] not in top_entries:
                continue
            parent = os.path.join(folder, prefix)
            entries = _list_directory(parent) if prefix else top_entries
            if any(entry.removesuffix(".gch") in basenames for entry in entries if entry.endswith(".gch")):
                raise UnknownLookup  # gcc would read the precompiled header instead of the text
            for basename in sorted(basenames.intersection(entries)):
                yield f"{position} {prefix}{basename}", parent + basename


def _list_directory(folder: str) -> list[str]:
    """Return the names in a directory, or none if there is no such directory."""
    try:
        return os.listdir(folder)
    except (FileNotFoundError, NotADirectoryError):
        return []


def has_include_names(texts: list[str]) -> set[str]:
    """Return each header name that these source texts may pass to __has_include, directly or through a macro.

    Raise UnknownLookup if a name may be made by a macro, or if a text uses #embed.
    """
    if any("embed" in text and re.search(r"#\s*embed\b|__has_embed", text) for text in texts):
        raise UnknownLookup

    names: set[str] = set()
    expandable_words: set[str] = set()  # words of a <name> that would be replaced if they were macros
    lookup_macros = list(_HAS_INCLUDE)  # grows during the loop, by each macro that wraps one of these
    for lookup_macro in lookup_macros:
        for before, after in _find_calls(lookup_macro, texts):
            definition = re.match(_MACRO_DEFINITION, before)
            enclosing_macro, parameters = definition.groups("") if definition else ("", "")
            literal = re.match(_LITERAL_ARGUMENT, after)
            if literal:
                quoted_name, bracketed_name = literal.groups("")
                names.add(quoted_name or bracketed_name)
                words = set(re.findall(r"\w+", bracketed_name))
                if words & set(re.findall(r"\w+", parameters)):
                    raise UnknownLookup
                if enclosing_macro or lookup_macro not in _HAS_INCLUDE:
                    expandable_words |= words
            elif parameters and re.match(rf"\s*\(\s*{re.escape(parameters.strip())}\s*\)", after):
                # As in `#define HAS(name) __has_include(name)`.
                if enclosing_macro not in lookup_macros:
                    lookup_macros.append(enclosing_macro)
            else:
                raise UnknownLookup

    defines_a_word = rf"define[ \t]+(?:{'|'.join(sorted(expandable_words))})\b"
    if expandable_words and any(re.search(defines_a_word, text) for text in texts):
        raise UnknownLookup
    return names


def _find_calls(macro: str, texts: list[str]) -> Iterator[tuple[str, str]]:
    """Yield, for each call of a macro, the text of its line before and after the macro's name."""
    for text in texts:
        if macro not in text:
            continue
        without_continuations = re.sub(r"\\\r?\n", "", text)
        without_comments = re.sub(_COMMENT_OR_STRING, lambda match: match[1] or " ", without_continuations)
        for line in without_comments.splitlines():
            if macro not in line:
                continue
            for match in re.finditer(rf"\b{macro}\b", line):
                before, after = line[: match.start()], line[match.end() :]
                if not re.search(_NOT_A_CALL, before):
                    yield before, after
