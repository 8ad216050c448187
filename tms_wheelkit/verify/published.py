"""Find the wheels of a published release on the index, and read them."""

from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import NamedTuple

from packaging.requirements import Requirement
from packaging.tags import Tag
from packaging.utils import parse_wheel_filename

from tms_wheelkit import cache, progress
from tms_wheelkit.errors import InputError, NetworkError
from tms_wheelkit.index.client import Index
from tms_wheelkit.index.model import IndexFile
from tms_wheelkit.index.selection import is_pinned, python_tags
from tms_wheelkit.index.store import CacheEntry
from tms_wheelkit.platforms import ARCHES
from tms_wheelkit.report.text import counted, human_size, join_names
from tms_wheelkit.settings.keys import Settings, as_flags, merge_settings, only_flags, requested_arches
from tms_wheelkit.wheel.inventory import Defect, Inventory, WheelMember
from tms_wheelkit.wheel.read import read_wheel

_LARGE_DOWNLOAD = 20 << 20  # smaller downloads are not announced


class PublishedRelease(NamedTuple):
    """The wheels of one release on the index."""

    glibc_wheels: list[IndexFile]  # those that can be checked
    other_wheels: list[IndexFile]  # those for other systems
    newer_version: str | None  # a newer version that the requirement admits, but that has no matching wheel


def with_arch_of_machine(settings: Settings) -> Settings:
    """Return the settings with --arch set to the architecture of the named target machine, unless it is set already."""
    if settings.arch:
        return settings
    return merge_settings(settings, as_flags(arch=requested_arches(settings)))


def describe_filter(settings: Settings) -> str:
    """Describe the --arch and --python flags, as in "aarch64 and Python 3.12". Return "" if neither was given."""
    flags = only_flags(settings)
    parts = [join_names(flags.arch), join_names(f"Python {python}" for python in flags.python)]
    return " and ".join(part for part in parts if part)


def passes_filter(filename: str, settings: Settings) -> bool:
    """Return whether a wheel's file name matches the --arch and --python flags."""
    flags = only_flags(settings)
    try:
        tags = parse_wheel_filename(filename)[3]
    except ValueError:
        return True  # reading the wheel will report what is wrong

    def matches(tag: Tag) -> bool:
        """Return whether one wheel tag fits both --arch and --python."""
        if flags.arch and not tag.platform.endswith(("any", *flags.arch)):
            return False
        return not flags.python or any(
            (tag.interpreter, tag.abi) in python_tags(each) for each in flags.python
        )

    return any(map(matches, tags))


def find_release(requirement: Requirement, settings: Settings, index: Index) -> PublishedRelease:
    """Find the release that a requirement names, and return its wheels that match --arch and --python.

    A pin includes all its local versions. A range means the newest release that has a matching wheel.
    """
    listed = index.files(requirement.name)
    is_exact = is_pinned(requirement.specifier)
    files = [file for file in listed if is_exact or not file.yanked]
    prereleases = True if is_exact else None
    versions = set(requirement.specifier.filter({file.version for file in files}, prereleases))
    wheels = [
        file
        for file in files
        if file.is_wheel and file.version in versions and passes_filter(file.filename, settings)
    ]
    if not wheels:
        raise _no_wheel_error(requirement, listed, settings)

    newer_version = None
    if not is_exact:
        newest = max(file.version for file in wheels)
        wheels = [file for file in wheels if file.version == newest]
        if newest != max(versions):
            newer_version = str(max(versions))
    return PublishedRelease(
        glibc_wheels=[file for file in wheels if is_for_glibc(file)],
        other_wheels=[file for file in wheels if not is_for_glibc(file)],
        newer_version=newer_version,
    )


def _no_wheel_error(requirement: Requirement, listed: Sequence[IndexFile], settings: Settings) -> InputError:
    """Return the error for a requirement that matches no wheel, with a fix based on what the index does list."""
    wanted = f"{requirement.name} {str(requirement.specifier).removeprefix('==')}".strip()
    message = f"the index has no wheel of {wanted}"
    target = describe_filter(settings)
    if target:
        message += f" for {target}"
    usable = {file.version for file in listed if file.is_wheel and passes_filter(file.filename, settings)}
    if usable:
        fix = f"it has wheels of {join_names(map(str, sorted(usable, reverse=True)), 5)}"
    elif listed:
        fix = f"make one with tms-wheelkit build {requirement.name}"
    else:
        fix = "check the name and --index-url"
    return InputError(message, fix=fix)


def has_platform_tag(file: IndexFile) -> bool:
    """Return whether a wheel is tagged for a particular platform, and so may contain binaries."""
    return any(tag.platform != "any" for tag in file.tags)


def is_for_glibc(file: IndexFile) -> bool:
    """Return whether a wheel is pure, or is for Linux with glibc on a supported architecture."""
    for tag in file.tags:
        is_linux = tag.platform.startswith(("manylinux", "linux"))
        if tag.platform == "any" or (is_linux and tag.platform.endswith((*ARCHES, "sbsa"))):
            return True
    return False


def announce_download(files: Iterable[IndexFile], index: Index, purpose: str = "") -> None:
    """Tell the user how much is about to be downloaded, if it is a lot."""
    sizes = {}
    for file in files:
        with suppress(NetworkError):  # the download itself will report it
            if not index.offline and not index.is_downloaded(file):
                sizes[file] = index.size(file) or 0
    total = sum(sizes.values())
    if total < _LARGE_DOWNLOAD:
        return
    text = f"Downloading {human_size(total)} in {counted(len(sizes), 'wheel')} {purpose}".strip()
    if len(sizes) > 1:
        largest = max(sizes, key=lambda file: sizes[file])
        text += f"; the largest is {largest.name} ({human_size(sizes[largest])})"
    progress.step(text)


def read_published(file: IndexFile, index: Index, jobs: int | None) -> Inventory:
    """Download and read a published wheel. Its members' facts are cached by its hash, so it is unpacked only once."""
    import msgspec  # imported here, because verifying a local wheel never needs it

    path = index.download(file)
    entry = CacheEntry(
        cache.section("index") / "facts", ["."], "members", index.content_hash(file), path.name
    )
    cached = entry.read()
    if cached is None:
        inventory = read_wheel(path, jobs=jobs, hash_file=False)
        entry.write(msgspec.to_builtins((inventory.members, inventory.defects)))
        return inventory
    members, defects = msgspec.convert(cached, tuple[tuple[WheelMember, ...], tuple[Defect, ...]])
    known = {member.name: member for member in members}
    return replace(read_wheel(path, hash_file=False, known=known, trusted=known), defects=defects)
