"""Decide from its listing and metadata whether the other architecture's wheel is worth downloading.

That wheel is wanted only to tell whether the target's wheel is a CPU build. Most large ones, such as scipy's,
plainly have no CUDA, and a few ranges of the archive show that.
"""

import re
from pathlib import PurePosixPath
from zipfile import ZipFile, ZipInfo

from tms_wheelkit import progress
from tms_wheelkit.analysis.cuda_use import DEVICE_CODE, calls_cuda, is_cuda_library
from tms_wheelkit.index.contents import MAX_METADATA_SIZE
from tms_wheelkit.index.libraries import read_elf_member
from tms_wheelkit.index.store import SMALL_FILE_SIZE
from tms_wheelkit.wheel.inventory import Inventory
from tms_wheelkit.wheel.names import LIBRARY_NAME, installed_path

_CUDA_WORDS = re.compile(rb"cuda|nvidia|\bgpus?\b", re.IGNORECASE)
# What differs between two builds in a file's name: the architecture, auditwheel's hash and a library's version.
_BUILD_SPECIFIC = re.compile(r"aarch64|x86_64|-[0-9a-f]{8}(?=[.-])|(?<=\.so)[.\d]+$")
_TEXT_SUFFIXES = (".py", ".pyi", ".h", ".hpp", ".txt", ".md", ".json")
# x86_64 code is often somewhat larger than aarch64 code. A file has grown if it passes either limit.
_USUAL_GROWTH_SHARE = 0.25
_USUAL_GROWTH_BYTES = 2 << 20
_BYTES_PER_REQUEST = 1 << 17


def may_have_cuda(sibling: ZipFile, own: Inventory) -> bool:
    """Return whether `sibling`, the other architecture's wheel, may use CUDA. `own` is the target's wheel.

    Return False only if nothing in the sibling's metadata, file names or larger files points to CUDA.
    """
    if _metadata_mentions_cuda(sibling) or any(map(_is_named_like_cuda, sibling.infolist())):
        return True
    suspects = _suspect_files(sibling, own)
    cost_of_suspects = sum(entry.compress_size + _BYTES_PER_REQUEST for entry in suspects)
    cost_of_wheel = sum(entry.compress_size for entry in sibling.infolist())
    if cost_of_suspects > cost_of_wheel:
        return True
    with progress.listening(progress.Listener()):  # no line of progress for each file
        for entry in suspects:
            elf = read_elf_member(sibling, installed_path(entry.filename))
            if elf and (elf.machine == "cuda" or calls_cuda(elf)):
                return True
    return False


def _metadata_mentions_cuda(wheel: ZipFile) -> bool:
    """Return whether METADATA speaks of CUDA or GPUs anywhere, the project's description included."""
    for entry in wheel.infolist():
        if entry.filename.endswith(".dist-info/METADATA"):
            with wheel.open(entry) as metadata:
                if _CUDA_WORDS.search(metadata.read(MAX_METADATA_SIZE)):
                    return True
    return False


def _is_named_like_cuda(entry: ZipInfo) -> bool:
    """Return whether a member is device code or one of CUDA's libraries, by its name."""
    return entry.filename.endswith(DEVICE_CODE) or is_cuda_library(PurePosixPath(entry.filename).name)


def _suspect_files(sibling: ZipFile, own: Inventory) -> list[ZipInfo]:
    """Return the files of the other architecture's wheel that may hold CUDA code which the wheel `own` lacks.

    They are those that `own` lacks or has much smaller, and all the libraries if they are cheap to read.
    """
    own_sizes: dict[str, int] = {}
    for member in own.members:
        name = _BUILD_SPECIFIC.sub("", member.installed_path)
        own_sizes[name] = max(member.size, own_sizes.get(name, 0))
    libraries = {entry for entry in sibling.infolist() if LIBRARY_NAME.search(entry.filename)}
    are_libraries_cheap = sum(entry.compress_size for entry in libraries) <= SMALL_FILE_SIZE

    suspects = []
    for entry in sibling.infolist():
        if entry.filename.endswith(_TEXT_SUFFIXES) or ".dist-info/" in entry.filename:
            continue
        own_size = own_sizes.get(_BUILD_SPECIFIC.sub("", installed_path(entry.filename)), 0)
        has_grown = entry.file_size > own_size + min(own_size * _USUAL_GROWTH_SHARE, _USUAL_GROWTH_BYTES)
        if has_grown or (are_libraries_cheap and entry in libraries):
            suspects.append(entry)
    return suspects
