"""Talking to conda-forge: choosing packages, and downloading them against their hashes."""

import hashlib
import os
import ssl
from concurrent.futures import CancelledError
from pathlib import Path
from threading import Event

from tms_wheelkit import cache, progress
from tms_wheelkit.errors import NetworkError, SettingsError
from tms_wheelkit.toolchain.pins import Archive, PackageSet

_CHANNEL = "conda-forge"
# conda's own name for the address that stands before a channel's name.
MIRROR_VARIABLE = "CONDA_CHANNEL_ALIAS"
_FIX_NETWORK = f"check the network and any proxy, or set {MIRROR_VARIABLE} to a mirror"
_ATTEMPTS = 4
_TIMEOUT_SECONDS = (15, 180)
_PASSING_STATUSES = (408, 429, 500, 502, 503, 504)


class _PassingFailure(Exception):
    """A download failed in a way that another try may not."""


def _address() -> str:
    if mirror := os.environ.get(MIRROR_VARIABLE):
        return f"{mirror.rstrip('/')}/{_CHANNEL}/"
    from rattler import Channel

    return Channel(_CHANNEL).base_url


def solve(packages: PackageSet) -> list[Archive]:
    """The newest packages that satisfy the specs on a glibc 2.28 system."""
    import asyncio

    import rattler
    from rattler import exceptions

    gateway = rattler.Gateway(cache_dir=cache.section("downloads") / "repodata")
    system = [
        rattler.GenericVirtualPackage(
            rattler.PackageName(name), rattler.Version(version), rattler.BuildString("0")
        )
        for name, version in (("__unix", "0"), ("__linux", "4.18"), ("__glibc", "2.28"))
    ]
    platforms = [rattler.Subdir(packages.platform), rattler.Subdir("noarch")]
    try:
        specs = [rattler.MatchSpec(spec) for spec in packages.specs]
        records = asyncio.run(rattler.solve([_address()], specs, gateway, platforms, virtual_packages=system))
    except (exceptions.InvalidMatchSpecError, exceptions.SolverError) as error:
        raise SettingsError(
            f"{_CHANNEL} has nothing that fits {packages} ({' '.join(str(error).split())[:300]})",
            fix=f"check the names and versions on {_CHANNEL}",
        ) from None
    except exceptions.GatewayError:
        raise NetworkError(f"cannot read {_CHANNEL}'s list of packages", fix=_FIX_NETWORK) from None
    named = {spec.split()[0] for spec in packages.specs}
    return sorted(
        Archive(f"{record.subdir}/{record.file_name}", record.size or 0, (record.sha256 or b"").hex())
        for record in records
        if not packages.alone or record.name.normalized in named
    )


def download(archive: Archive, cancelled: Event, *, offline: bool) -> Path:
    path = cache.section("downloads") / archive.sha256[:16] / archive.name
    if path.exists():
        return path
    if offline:
        raise NetworkError(f"{archive.name} is not in the cache", fix="run once without --offline")
    path.parent.mkdir(exist_ok=True)
    with cache.locked(path):
        for leftover in path.parent.glob(".*.part"):
            leftover.unlink()
        if not path.exists():
            _download_with_retries(archive, path, cancelled)
    return path


def _download_with_retries(archive: Archive, path: Path, cancelled: Event) -> None:
    for attempt in range(1, _ATTEMPTS + 1):
        if cancelled.wait(0.1 * (3 ** (attempt - 1) - 1)):
            raise CancelledError
        try:
            with cache.whole_file(path) as partial:
                _fetch(archive, partial, cancelled)
            return
        except _PassingFailure as failure:
            if attempt == _ATTEMPTS:
                raise NetworkError(
                    f"cannot download {archive.name} from {_CHANNEL}: {failure}", fix=_FIX_NETWORK
                ) from None


def _fetch(archive: Archive, destination: Path, cancelled: Event) -> None:
    import requests

    digest = hashlib.sha256()
    url = _address() + archive.path
    # The messages leave out the library's own text, which can hold a mirror's password.
    try:
        with requests.get(url, stream=True, timeout=_TIMEOUT_SECONDS, verify=_authorities()) as response:
            _check_status(archive, response.status_code)
            with destination.open("wb") as file, progress.transfer(archive.name, archive.size) as advance:
                for piece in response.iter_content(1 << 20):
                    if cancelled.is_set():
                        raise CancelledError
                    file.write(piece)
                    digest.update(piece)
                    advance(len(piece))
    except requests.exceptions.SSLError:
        raise NetworkError(
            f"cannot download {archive.name}: {_CHANNEL}'s TLS certificate is not trusted",
            fix="set SSL_CERT_FILE to your network's CA bundle",
        ) from None
    except requests.RequestException as error:
        raise _PassingFailure(
            "no answer" if isinstance(error, requests.Timeout) else "no connection"
        ) from None
    if digest.hexdigest() != archive.sha256:
        raise _PassingFailure("it does not have the expected SHA-256 hash")


def _check_status(archive: Archive, status: int) -> None:
    if status in _PASSING_STATUSES:
        raise _PassingFailure(f"HTTP {status}")
    if status != 200:
        raise NetworkError(f"cannot download {archive.name} from {_CHANNEL}: HTTP {status}", fix=_FIX_NETWORK)


def _authorities() -> str | bool:
    """The system's CA bundle, where requests would otherwise use only its own."""
    if os.environ.get("REQUESTS_CA_BUNDLE") or os.environ.get("CURL_CA_BUNDLE"):
        return True
    return ssl.get_default_verify_paths().cafile or True
