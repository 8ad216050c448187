"""Published releases: which of an index's wheels a requirement means, and reading them."""

from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass, field, replace

from packaging.requirements import Requirement
from packaging.utils import parse_wheel_filename

from tms_wheelkit import cache, progress
from tms_wheelkit.errors import InputError, NetworkError
from tms_wheelkit.index.client import Index
from tms_wheelkit.index.model import IndexFile
from tms_wheelkit.index.selection import is_pinned, python_tags
from tms_wheelkit.index.store import Entry
from tms_wheelkit.platforms import ARCHES
from tms_wheelkit.report.words import counted, human_size, some
from tms_wheelkit.settings.keys import Settings, as_flags, layered, named_arches, only_flags
from tms_wheelkit.wheel.inventory import Defect, Inventory, Member
from tms_wheelkit.wheel.read import read_wheel

_WORTH_A_WORD = 20 << 20


@dataclass
class Published:
    """A release on the index: the wheels that we can check, and those for other systems."""

    ours: list[IndexFile] = field(default_factory=list)
    others: list[IndexFile] = field(default_factory=list)
    passed_over: str | None = None  # a newer version that fits, but has no such wheel


def with_arch_of_machine(settings: Settings) -> Settings:
    """Where an ARM machine is named and no architecture is set, choose among published wheels as --arch would."""
    return settings if settings.arch else layered(settings, as_flags(arch=named_arches(settings)))


def asked_for(settings: Settings) -> str:
    """The --arch and --python that choose among wheels. Empty if there are none."""
    flags = only_flags(settings)
    return " and ".join(filter(None, [some(flags.arch), some(f"Python {each}" for each in flags.python)]))


def is_asked_for(filename: str, settings: Settings) -> bool:
    flags = only_flags(settings)
    try:
        tags = parse_wheel_filename(filename)[3]
    except ValueError:
        return True  # reading it will say what is wrong
    return any(
        (not flags.arch or tag.platform.endswith(("any", *flags.arch)))
        and (not flags.python or any((tag.interpreter, tag.abi) in python_tags(p) for p in flags.python))
        for tag in tags
    )


def published(requirement: Requirement, settings: Settings, index: Index) -> Published:
    """A pin means all its local versions too. A range means the newest release that has a wheel."""
    listed, is_exact = index.files(requirement.name), is_pinned(requirement.specifier)
    files = [file for file in listed if is_exact or not file.yanked]
    versions = set(requirement.specifier.filter({file.version for file in files}, is_exact or None))
    wheels = [f for f in files if f.is_wheel and f.version in versions and is_asked_for(f.filename, settings)]
    if not wheels:
        usable = {file.version for file in listed if file.is_wheel and is_asked_for(file.filename, settings)}
        wanted = f"{requirement.name} {str(requirement.specifier).removeprefix('==')}".strip()
        if usable:
            fix = f"it has wheels of {some(map(str, sorted(usable, reverse=True)), 5)}"
        elif listed:
            fix = f"make one with tms-wheelkit build {requirement.name}"
        else:
            fix = "check the name and --index-url"
        message = " for ".join(filter(None, [f"the index has no wheel of {wanted}", asked_for(settings)]))
        raise InputError(message, fix=fix)
    newest = max(file.version for file in wheels)
    release = Published(passed_over=None if is_exact or newest == max(versions) else str(max(versions)))
    for file in wheels:
        if is_exact or file.version == newest:
            (release.ours if is_for_glibc(file) else release.others).append(file)
    return release


def has_platform_tag(file: IndexFile) -> bool:
    return any(tag.platform != "any" for tag in file.tags)


def is_for_glibc(file: IndexFile) -> bool:
    return any(
        system == "any" or (system.startswith(("manylinux", "linux")) and system.endswith((*ARCHES, "sbsa")))
        for system in (tag.platform for tag in file.tags)
    )


def announce_download(files: Iterable[IndexFile], index: Index, purpose: str = "") -> None:
    """Before a large download, say what it costs."""
    sizes = {}
    for file in files:
        with suppress(NetworkError):  # the download itself will say so
            if not index.offline and not index.is_downloaded(file):
                sizes[file] = index.size(file) or 0
    if (total := sum(sizes.values())) >= _WORTH_A_WORD:
        largest = max(sizes, key=sizes.__getitem__)
        text = f"Downloading {human_size(total)} in {counted(len(sizes), 'wheel')} {purpose}".strip()
        if len(sizes) > 1:
            text += f"; the largest is {largest.name} ({human_size(sizes[largest])})"
        progress.step(text)


def read_published(file: IndexFile, index: Index, jobs: int | None) -> Inventory:
    """Its members are inflated once. Their facts are kept by the wheel's hash."""
    import msgspec

    path = index.download(file)
    entry = Entry(cache.section("index") / "facts", ["."], "members", index.identity(file), path.name)
    if (kept := entry.read()) is None:
        inventory = read_wheel(path, jobs=jobs, hash_file=False)
        entry.write(msgspec.to_builtins((inventory.members, inventory.defects)))
        return inventory
    members, defects = msgspec.convert(kept, tuple[tuple[Member, ...], tuple[Defect, ...]])
    known = {member.name: member for member in members}
    return replace(read_wheel(path, hash_file=False, known=known, trusted=known), defects=defects)
