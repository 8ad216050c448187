"""Choose the conda-forge packages for each part of the toolchain, and install them into the cache.

rattler and asyncio take over 150 ms to import, and a run with a warm cache needs neither. So the functions that
download or install import them.
"""

import errno
import functools
import json
import os
import shutil
import threading
import tomllib
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from tms_wheelkit import cache, progress, urls
from tms_wheelkit.errors import NetworkError, SettingsError, ToolError
from tms_wheelkit.files import DATA
from tms_wheelkit.net import NotCached
from tms_wheelkit.platforms import Arch, PythonVersion
from tms_wheelkit.runtime.host import write_script
from tms_wheelkit.session import Session

LOCK_FILE = DATA / "toolchain-lock.json"
CONDA_PLATFORMS: dict[Arch, str] = {"aarch64": "linux-aarch64", "x86_64": "linux-64"}
# Wheels are built for the first. The second is for loading wheels that need a newer glibc.
GLIBC_VERSIONS = ((2, 28), (2, 39))
# qemu's major version and its program, by target. These are what the channel is known to have for the other host.
QEMU: dict[Arch, tuple[str, str]] = {
    "aarch64": ("10", "qemu-execve-aarch64"),
    "x86_64": ("11", "qemu-x86_64"),
}
# conda's own variable for the base URL that comes before a channel's name.
MIRROR_VARIABLE = "CONDA_CHANNEL_ALIAS"
_CHANNEL = "conda-forge"
# The system that packages must run on, as conda's virtual packages.
_OLDEST_SYSTEM = {"__unix": "0", "__linux": "4.18", "__glibc": "2.28"}
_PARALLEL_DOWNLOADS = 4
_NEARLY_FULL_BYTES = 16 << 20


class NotOnChannel(SettingsError):
    """Raised when the channel has no packages that fit the specs."""


class CondaArchive(NamedTuple):
    """The file of one package on the channel."""

    path: str  # relative to the channel
    size: int
    sha256: str

    @property
    def name(self) -> str:
        return self.path.rpartition("/")[2]


class EssentialPackages(NamedTuple):
    """The part of a package set that a build cannot do without. It is the fallback if the rest is unavailable."""

    packages: "PackageSet"
    scripts: Mapping[str, str]  # shell scripts that stand in for the missing programs, by name
    note: str  # tells the user what is then missing


@dataclass(frozen=True)
class PackageSet:
    """Conda packages that are installed together."""

    platform: str
    specs: tuple[str, ...]
    alone: bool = False  # install them without their dependencies
    essential: EssentialPackages | None = field(default=None, compare=False, repr=False)

    def __str__(self) -> str:
        """Return the set's key in the lock file. Messages show it too."""
        return f"{self.platform}: {', '.join(self.specs)}"

    def locked_archives(self) -> list[CondaArchive] | None:
        """Return the archives that the lock file lists for this set, or None if the set is not locked."""
        lines = _read_lock().get(str(self))
        if lines is None:
            return None
        return [CondaArchive(path, int(size), sha256) for path, size, sha256 in map(str.split, lines)]


def package_set(name: str, host: Arch, target: Arch, **fields: str) -> PackageSet:
    """Return a package set of data/toolchain.toml. `fields` fill the placeholders in its specs."""
    entry = tomllib.loads((DATA / "toolchain.toml").read_text("utf-8"))[name]
    roles = {"host": CONDA_PLATFORMS[host], "target": CONDA_PLATFORMS[target]}
    platform = roles.get(entry["platform"], entry["platform"])
    specs = [spec.format(arch=target, conda=CONDA_PLATFORMS[target], **fields) for spec in entry["specs"]]
    essential = None
    fallback = entry.get("essential")
    if fallback:
        packages = PackageSet(platform, tuple(fallback["specs"]))
        essential = EssentialPackages(packages, scripts=fallback["scripts"], note=fallback["note"])
    return PackageSet(platform, tuple(specs), alone=entry.get("alone", False), essential=essential)


def python_set(arch: Arch, python: PythonVersion) -> PackageSet:
    """Return the package set of one Python for an architecture."""
    build = python.abi_tag if python.minor >= 13 else "cpython"
    return package_set("python", arch, arch, python=python.release, build=build)


def emulator_set(host: Arch, target: Arch, glibc: tuple[int, int]) -> PackageSet:
    """Return the package set of qemu for the host, with a glibc for the target."""
    qemu_version, _program = QEMU[target]
    return package_set("emulator", host, target, qemu=qemu_version, glibc=f"{glibc[0]}.{glibc[1]}")


@functools.cache
def _read_lock() -> dict[str, list[str]]:
    """Return the lock file: for each package set, a line of "path size sha256" for each archive."""
    lock: dict[str, list[str]] = json.loads(LOCK_FILE.read_text("utf-8"))
    return lock


def identity(packages: PackageSet) -> object:
    """Return what stands for a package set in a cache key: its locked archives, or else its specs."""
    return packages.locked_archives() or str(packages)


def cached_prefix(name: str, packages: PackageSet, session: Session) -> Path:
    """Return a directory in the cache where the packages are installed, unchanged.

    If an unlocked set is not on the channel, or not in the cache offline, only its essential packages are installed.
    """

    def fill(folder: Path) -> None:
        progress.step(f"Setting up {name}")
        install(packages, folder, session)

    try:
        return cache.part("toolchain", name, identity(packages), fill)
    except (NotOnChannel, NetworkError) as error:
        is_unavailable = isinstance(error, NotOnChannel) or session.index.offline
        if not packages.essential or packages.locked_archives() or not is_unavailable:
            raise
    root = _essential_prefix(name, packages.essential, session)
    progress.step(f"Cannot get all of {', '.join(packages.specs)}, so {packages.essential.note}")
    return root


def _essential_prefix(name: str, essential: EssentialPackages, session: Session) -> Path:
    """Return a directory in the cache with only the essential conda packages, and scripts in place of the rest."""

    def fill(folder: Path) -> None:
        """Install the essential packages, and write the scripts into bin/."""
        install(essential.packages, folder, session)
        for program, script in essential.scripts.items():
            write_script(folder / "bin" / program, script)

    return cache.part("toolchain", name, (identity(essential.packages), essential.scripts), fill)


def install(packages: PackageSet, folder: Path, session: Session) -> None:
    """Install a package set into a directory: its locked archives, or else the newest that fit."""
    archives = packages.locked_archives()
    if archives is None:
        if session.index.offline:
            raise NetworkError(f"the cache does not have {packages}", fix="run once without --offline")
        archives = solve(packages, session)
    install_archives(archives, packages.platform, folder, session)


def solve(packages: PackageSet, session: Session) -> list[CondaArchive]:
    """Return the archives of the newest packages that satisfy the specs on a glibc 2.28 system."""
    import asyncio

    import rattler
    from rattler import exceptions

    # rattler does not download these: its client trusts other authorities, uses other proxies,
    # and stores a mirror's password.
    repodata_files = {
        subdir: _download(session, f"{subdir}/repodata.json") for subdir in (packages.platform, "noarch")
    }
    try:
        channel = rattler.Channel(_CHANNEL)
        repodata = [rattler.SparseRepoData(channel, subdir, file) for subdir, file in repodata_files.items()]
    except OSError:
        raise NetworkError(
            f"cannot read {_CHANNEL}'s list of packages", fix=f"check any proxy, and {MIRROR_VARIABLE}"
        ) from None
    system = [
        rattler.GenericVirtualPackage(
            rattler.PackageName(name), rattler.Version(version), rattler.BuildString("0")
        )
        for name, version in _OLDEST_SYSTEM.items()
    ]
    try:
        specs = [rattler.MatchSpec(spec) for spec in packages.specs]
        records = asyncio.run(rattler.solve_with_sparse_repodata(specs, repodata, virtual_packages=system))
    except (exceptions.InvalidMatchSpecError, exceptions.SolverError) as error:
        reason = " ".join(urls.redacted(str(error)).split())
        raise NotOnChannel(
            f"{_CHANNEL} has nothing that fits {packages} ({reason[:300]})",
            fix=f"check the names and versions on {_CHANNEL}",
        ) from None
    if packages.alone:
        names = {spec.split()[0] for spec in packages.specs}
        records = [record for record in records if record.name.normalized in names]
    return sorted(
        CondaArchive(f"{record.subdir}/{record.file_name}", record.size or 0, (record.sha256 or b"").hex())
        for record in records
    )


def install_archives(archives: list[CondaArchive], platform: str, folder: Path, session: Session) -> None:
    """Download archives in parallel, and install them into a directory."""
    cancelled = threading.Event()

    def download(archive: CondaArchive) -> Path:
        return _download(session, archive.path, archive.sha256, cancelled)

    with ThreadPoolExecutor(_PARALLEL_DOWNLOADS) as pool:
        try:
            files = list(pool.map(download, archives))
        finally:
            cancelled.set()  # after a failure or Ctrl-C, this stops the other downloads
    _unpack(files, platform, folder)


def _download(
    session: Session, path: str, sha256: str | None = None, cancelled: threading.Event | None = None
) -> Path:
    """Download a file of the channel or its mirror, and return its path in the cache."""
    mirror = os.environ.get(MIRROR_VARIABLE)
    if mirror:
        channel_url = f"{mirror.rstrip('/')}/{_CHANNEL}/"
    else:
        import rattler

        channel_url = rattler.Channel(_CHANNEL).base_url
    if not urls.is_http(channel_url):
        raise SettingsError(f"{MIRROR_VARIABLE} is not an HTTP URL", fix="start it with https://")
    name = path.rpartition("/")[2]
    try:
        return session.http.download(channel_url + path, name, sha256, cancelled=cancelled)
    except NotCached:
        raise
    except NetworkError as error:
        raise NetworkError(
            f"cannot download {name} from {_CHANNEL}: {error.message}",
            fix=f"{error.fix}; {MIRROR_VARIABLE} names a mirror",
        ) from None


def _unpack(files: list[Path], platform: str, folder: Path) -> None:
    """Install downloaded archives into a directory, without running their scripts."""
    import asyncio

    import rattler
    from rattler import exceptions

    async def install_with_rattler(scratch: Path) -> None:
        records = [await rattler.RepoDataRecord.from_package_archive(file) for file in files]
        await rattler.install(
            records,
            folder,
            cache_dir=scratch,
            platform=rattler.Subdir(platform),
            execute_link_scripts=False,
            show_progress=False,
        )

    with cache.scratch("unpack") as scratch:
        try:
            asyncio.run(install_with_rattler(scratch))
        except (exceptions.InstallerError, exceptions.IoError, exceptions.ExtractError) as error:
            if (
                f"os error {errno.ENOSPC}" in str(error)
                or shutil.disk_usage(folder).free < _NEARLY_FULL_BYTES
            ):
                raise OSError(errno.ENOSPC, "No space left on device", str(folder)) from None
            raise ToolError(
                f"cannot unpack the toolchain into {folder}: {' '.join(str(error).split())}",
                fix="run tms-wheelkit cache clean, and try again",
            ) from None
