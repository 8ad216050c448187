"""Installing conda-forge packages into the cache."""

import errno
import hashlib
import shutil
import threading
from collections.abc import Callable
from pathlib import Path

from tms_wheelkit import cache, progress
from tms_wheelkit.errors import NetworkError, ToolError
from tms_wheelkit.settings.keys import Settings
from tms_wheelkit.toolchain.pins import PackageSet

_PARALLEL_DOWNLOADS = 4
_NEARLY_FULL = 16 << 20


def cached_part(
    name: str, inputs: object, fill: Callable[[Path], None], *, section: str = "toolchain"
) -> Path:
    """A folder made once from `inputs`. Its scripts hold absolute paths, so a moved cache makes it anew."""
    digest = hashlib.sha256(repr((inputs, str(cache.location()))).encode()).hexdigest()
    return cache.folder(section, f"{name}-{digest[:10]}", fill)


def identity(packages: PackageSet) -> object:
    return packages.pinned() or str(packages)


def prefix(name: str, packages: PackageSet, settings: Settings) -> Path:
    """A folder that holds the packages as they come."""

    def fill(folder: Path) -> None:
        progress.step(f"Setting up {name}")
        install(packages, folder, settings)

    return cached_part(name, identity(packages), fill)


def install(packages: PackageSet, folder: Path, settings: Settings) -> None:
    from concurrent.futures import ThreadPoolExecutor

    from tms_wheelkit.toolchain import channel

    archives = packages.pinned()
    if archives is None:
        if settings.offline:
            raise NetworkError(f"the cache does not have {packages}", fix="run once without --offline")
        archives = channel.solve(packages)
    cancelled = threading.Event()
    with ThreadPoolExecutor(_PARALLEL_DOWNLOADS) as pool:
        try:
            files = list(
                pool.map(lambda one: channel.download(one, cancelled, offline=settings.offline), archives)
            )
        finally:
            cancelled.set()
    _link(files, packages.platform, folder)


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
