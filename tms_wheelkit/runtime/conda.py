"""conda-forge: which packages make up each part of the toolchain, and installing them into the cache."""

import errno
import functools
import json
import os
import shutil
import threading
import tomllib
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from tms_wheelkit import cache, progress, urls
from tms_wheelkit.errors import NetworkError, SettingsError, ToolError
from tms_wheelkit.net import NotCached
from tms_wheelkit.platforms import Arch, PythonVersion
from tms_wheelkit.runtime.host import write_script
from tms_wheelkit.session import Session

_DATA = Path(__file__).parent.parent / "data"
LOCK_FILE = _DATA / "toolchain-lock.json"
CONDA_PLATFORMS: dict[Arch, str] = {"aarch64": "linux-aarch64", "x86_64": "linux-64"}
GLIBC_VERSIONS = ((2, 28), (2, 39))  # what wheels are built for, and what loads any other
# qemu's major version and its program, by target. These are what the channel is known to have for the other host.
QEMU: dict[Arch, tuple[str, str]] = {
    "aarch64": ("10", "qemu-execve-aarch64"),
    "x86_64": ("11", "qemu-x86_64"),
}
_CHANNEL = "conda-forge"
# conda's own name for the address that stands before a channel's name.
MIRROR_VARIABLE = "CONDA_CHANNEL_ALIAS"
_PARALLEL_DOWNLOADS = 4
_NEARLY_FULL = 16 << 20


class NotOnChannel(SettingsError):
    pass


class Archive(NamedTuple):
    path: str  # below the channel
    size: int
    sha256: str

    @property
    def name(self) -> str:
        return self.path.rpartition("/")[2]


class Essential(NamedTuple):
    """The part of a set that a build cannot do without."""

    packages: "PackageSet"
    scripts: Mapping[str, str]  # by the name of the program that each replaces
    note: str


@dataclass(frozen=True)
class PackageSet:
    """Packages that are installed together."""

    platform: str
    specs: tuple[str, ...]
    alone: bool = False  # without their dependencies
    essential: Essential | None = field(default=None, compare=False, repr=False)

    def __str__(self) -> str:
        return f"{self.platform}: {', '.join(self.specs)}"

    def pinned(self) -> list[Archive] | None:
        lines = _lock().get(str(self))
        if lines is None:
            return None
        return [Archive(path, int(size), sha256) for path, size, sha256 in map(str.split, lines)]


def package_set(name: str, host: Arch, target: Arch, **fields: str) -> PackageSet:
    entry = tomllib.loads((_DATA / "toolchain.toml").read_text("utf-8"))[name]
    roles = {"host": CONDA_PLATFORMS[host], "target": CONDA_PLATFORMS[target]}
    specs = (spec.format(arch=target, conda=CONDA_PLATFORMS[target], **fields) for spec in entry["specs"])
    platform, essential = roles.get(entry["platform"], entry["platform"]), None
    if part := entry.get("essential"):
        essential = Essential(PackageSet(platform, tuple(part["specs"])), part["scripts"], part["note"])
    return PackageSet(platform, tuple(specs), entry.get("alone", False), essential)


def python_set(arch: Arch, python: PythonVersion) -> PackageSet:
    build = python.abi_tag if python.minor >= 13 else "cpython"
    return package_set("python", arch, arch, python=python.release, build=build)


def emulator_set(host: Arch, target: Arch, glibc: tuple[int, int]) -> PackageSet:
    return package_set("emulator", host, target, qemu=QEMU[target][0], glibc=f"{glibc[0]}.{glibc[1]}")


@functools.cache
def _lock() -> dict[str, list[str]]:
    lock: dict[str, list[str]] = json.loads(LOCK_FILE.read_text("utf-8"))
    return lock


def _download(
    session: Session, path: str, sha256: str | None = None, cancelled: threading.Event | None = None
) -> Path:
    """A file of the channel."""
    if mirror := os.environ.get(MIRROR_VARIABLE):
        address = f"{mirror.rstrip('/')}/{_CHANNEL}/"
    else:
        from rattler import Channel

        address = Channel(_CHANNEL).base_url
    if not urls.is_http(address):
        raise SettingsError(f"{MIRROR_VARIABLE} is not an HTTP URL", fix="start it with https://")
    name = path.rpartition("/")[2]
    try:
        return session.http.download(address + path, name, sha256, cancelled=cancelled)
    except NotCached:
        raise
    except NetworkError as error:
        raise NetworkError(
            f"cannot download {name} from {_CHANNEL}: {error.message}",
            fix=f"{error.fix}; {MIRROR_VARIABLE} names a mirror",
        ) from None


def solve(packages: PackageSet, session: Session) -> list[Archive]:
    """The newest packages that satisfy the specs on a glibc 2.28 system."""
    import asyncio

    import rattler
    from rattler import exceptions

    # rattler's own client has other authorities and proxies than ours, and stores a mirror's password.
    lists = {
        subdir: _download(session, f"{subdir}/repodata.json") for subdir in (packages.platform, "noarch")
    }
    try:
        repodata = [rattler.SparseRepoData(rattler.Channel(_CHANNEL), *each) for each in lists.items()]
    except OSError:
        raise NetworkError(
            f"cannot read {_CHANNEL}'s list of packages", fix=f"check any proxy, and {MIRROR_VARIABLE}"
        ) from None
    system = [
        rattler.GenericVirtualPackage(
            rattler.PackageName(name), rattler.Version(version), rattler.BuildString("0")
        )
        for name, version in (("__unix", "0"), ("__linux", "4.18"), ("__glibc", "2.28"))
    ]
    try:
        specs = [rattler.MatchSpec(spec) for spec in packages.specs]
        records = asyncio.run(rattler.solve_with_sparse_repodata(specs, repodata, virtual_packages=system))
    except (exceptions.InvalidMatchSpecError, exceptions.SolverError) as error:
        raise NotOnChannel(
            f"{_CHANNEL} has nothing that fits {packages} ({' '.join(urls.redacted(str(error)).split())[:300]})",
            fix=f"check the names and versions on {_CHANNEL}",
        ) from None
    named = {spec.split()[0] for spec in packages.specs}
    return sorted(
        Archive(f"{record.subdir}/{record.file_name}", record.size or 0, (record.sha256 or b"").hex())
        for record in records
        if not packages.alone or record.name.normalized in named
    )


def identity(packages: PackageSet) -> object:
    return packages.pinned() or str(packages)


def prefix(name: str, packages: PackageSet, session: Session) -> Path:
    """A folder that holds the packages as they come, or only the essential ones if the rest cannot be had."""

    def fill(folder: Path) -> None:
        progress.step(f"Setting up {name}")
        install(packages, folder, session)

    try:
        return cache.part("toolchain", name, identity(packages), fill)
    except (NotOnChannel, NetworkError) as error:
        is_absent = isinstance(error, NotOnChannel) or session.index.offline
        if not packages.essential or packages.pinned() or not is_absent:
            raise
    root = _essential_prefix(name, packages.essential, session)
    progress.step(f"Cannot get all of {', '.join(packages.specs)}, so {packages.essential.note}")
    return root


def _essential_prefix(name: str, essential: Essential, session: Session) -> Path:
    def fill(folder: Path) -> None:
        install(essential.packages, folder, session)
        for program, script in essential.scripts.items():
            write_script(folder / "bin" / program, script)

    return cache.part("toolchain", name, (identity(essential.packages), essential.scripts), fill)


def install(packages: PackageSet, folder: Path, session: Session) -> None:
    archives = packages.pinned()
    if archives is None:
        if session.index.offline:
            raise NetworkError(f"the cache does not have {packages}", fix="run once without --offline")
        archives = solve(packages, session)
    install_archives(archives, packages.platform, folder, session)


def install_archives(archives: list[Archive], platform: str, folder: Path, session: Session) -> None:
    from concurrent.futures import ThreadPoolExecutor

    cancelled = threading.Event()
    with ThreadPoolExecutor(_PARALLEL_DOWNLOADS) as pool:
        try:
            files = list(pool.map(lambda one: _download(session, one.path, one.sha256, cancelled), archives))
        finally:
            cancelled.set()
    _link(files, platform, folder)


def _link(files: list[Path], platform: str, folder: Path) -> None:
    import asyncio

    import rattler
    from rattler import exceptions

    async def link(unpacked: Path) -> None:
        records = [await rattler.RepoDataRecord.from_package_archive(file) for file in files]
        await rattler.install(
            records,
            folder,
            cache_dir=unpacked,
            platform=rattler.Subdir(platform),
            execute_link_scripts=False,
            show_progress=False,
        )

    with cache.scratch("unpack") as unpacked:
        try:
            asyncio.run(link(unpacked))
        except (exceptions.InstallerError, exceptions.IoError, exceptions.ExtractError) as error:
            if "os error 28" in str(error) or shutil.disk_usage(folder).free < _NEARLY_FULL:
                raise OSError(errno.ENOSPC, "No space left on device", str(folder)) from None
            raise ToolError(
                f"cannot unpack the toolchain into {folder}: {' '.join(str(error).split())}",
                fix="run tms-wheelkit cache clean, and try again",
            ) from None
