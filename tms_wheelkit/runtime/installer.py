"""Unpack wheels, and give a test command a `pip`, which runs uv.

The `index` package chooses and downloads wheels. Each is unpacked into the cache once, and environments are put
together from those directories.
"""

import json
import os
import warnings
import zlib
from collections.abc import Iterable, Sequence
from configparser import Error as ConfigError
from contextlib import suppress
from pathlib import Path
from urllib.parse import unquote, urlsplit
from zipfile import BadZipFile

import installer
import uv
from installer.destinations import SchemeDictionaryDestination
from installer.exceptions import InstallerError
from installer.records import InvalidRecordEntry
from installer.sources import WheelFile

from tms_wheelkit import cache, net, process, urls
from tms_wheelkit.errors import ToolError
from tms_wheelkit.index.client import Index
from tms_wheelkit.index.config import IndexSources
from tms_wheelkit.index.location import DEFAULT_INDEX
from tms_wheelkit.index.model import IndexFile
from tms_wheelkit.index.store import UNPACKING_CODE
from tms_wheelkit.runtime.host import shell_quote, write_script

SITE_PACKAGES = "site-packages"
# As in a wheel, this first line marks a script that must run with the Python of the environment it is put in.
SCRIPT_START = b"#!python\n"
# Unpacked files have the same date in every cache, so their bytecode stays valid, and any write to one shows.
FIXED_DATE = 1_000_000_000
_BROKEN_WHEEL_ERRORS = (
    InstallerError,
    InvalidRecordEntry,
    BadZipFile,
    zlib.error,
    ConfigError,
    ValueError,
    LookupError,
)
_PARALLEL_DOWNLOADS = 4


def unpacked_wheels(index: Index, files: Sequence[IndexFile]) -> list[Path]:
    """Return the directory in the cache where each wheel is unpacked by `unpack_wheel`. Do not write to them."""

    def unpack_into_cache(file: IndexFile) -> Path:
        """Return a wheel's directory in the cache, and unpack it there first if needed."""

        def fill(folder: Path) -> None:
            index.unpack(file, lambda wheel: unpack_wheel(wheel, folder))

        inputs = (file.filename, index.content_hash(file), cache.hash_of_code(*UNPACKING_CODE))
        return cache.part("packages", f"{file.name}-{file.version}", inputs, fill, movable=True)

    return process.in_parallel(unpack_into_cache, files, _PARALLEL_DOWNLOADS)


def unpack_wheel(wheel: Path, folder: Path) -> Path:
    """Install a wheel into a directory for no particular Python, and return the site-packages in it.

    Its scripts start with SCRIPT_START.
    """
    # Install at the same depth as in an environment, since RECORD names scripts by their path from site-packages.
    modules = folder / "lib" / "python" / SITE_PACKAGES
    scheme = {
        "purelib": str(modules),
        "platlib": str(modules),
        "scripts": str(folder / "bin"),
        "data": str(folder),
        "headers": str(folder / "include" / wheel.name.partition("-")[0]),
    }
    destination = SchemeDictionaryDestination(
        scheme, interpreter="python", script_kind="posix", overwrite_existing=True
    )
    try:
        with WheelFile.open(wheel) as source, warnings.catch_warnings(action="ignore"):
            installer.install(source, destination, additional_metadata={})
    except _BROKEN_WHEEL_ERRORS as error:
        raise ToolError(
            f"cannot install {wheel.name}: {error}", fix="run tms-wheelkit verify on the wheel to see why"
        ) from None
    modules.rename(folder / SITE_PACKAGES)
    with suppress(OSError):  # it is not empty if the wheel has data files there
        os.removedirs(modules.parent)
    for name in cache.listing(folder):
        os.utime(f"{folder}/{name}", (FIXED_DATE, FIXED_DATE))
    return folder / SITE_PACKAGES


def write_pip(folder: Path, python: Path, sources: IndexSources) -> None:
    """Write `pip` and `pip3` scripts that run uv, so that a test command never reaches this machine's pip.

    They must be run with the environment variables of `uv_index_variables`.
    """
    config = _write_uv_config(folder, sources)
    options = shell_quote("--config-file", config, "--python", python, *_cache_options(sources))
    install_options = shell_quote(*uv_index_options(sources))
    for name in ("pip", "pip3"):
        write_script(
            folder / name,
            f'[ "$1" = install ] && set -- "$@" {install_options} && export UV_LINK_MODE=copy',
            f'exec {shell_quote(uv.find_uv_bin())} pip "$@" {options}',
        )


def uv_index_options(sources: IndexSources) -> list[str]:
    """Return the options that make `uv pip install` search the indexes in the way that this run does."""
    if not sources.indexes:
        options = ["--no-index"]
    elif _private_indexes(sources):  # uv's rule: the first index that has a name is the only one for it
        options = ["--index-strategy", "first-index"]
    else:  # pip's rule: the best version of all indexes
        options = ["--index-strategy", "unsafe-best-match"]
    for host in sources.trusted_hosts:
        options += ["--allow-insecure-host", host]
    options.append("--system-certs")
    if sources.offline:
        options.append("--offline")
    return options


def uv_index_variables(sources: IndexSources) -> dict[str, str]:
    """Return the environment variables that give uv this run's indexes and network settings.

    They are not options because they may hold credentials, which `ps` would then show.
    """
    in_config = _indexes_in_config(sources)
    main_index = [url for url in sources.indexes[:1] if url != DEFAULT_INDEX]
    find_links = dict.fromkeys([*sources.find_links, *sorted(sources.flat)])
    variables = {
        "UV_DEFAULT_INDEX": _join_urls(main_index, " "),
        "UV_INDEX": "" if in_config else _join_urls(_extra_indexes(sources), " "),
        "UV_FIND_LINKS": _join_urls(find_links, ","),
        "UV_HTTP_TIMEOUT": str(max(round(sources.timeout), 1)),
        "UV_HTTP_RETRIES": str(sources.retries),
        "SSL_CERT_FILE": str(net.ca_bundle_file(sources) or ""),
        "SSL_CLIENT_CERT": sources.client_cert,
        "HTTP_PROXY": sources.proxy,
        "HTTPS_PROXY": sources.proxy,
    }
    for name, url in in_config.items():
        variables[f"UV_INDEX_{name}_USERNAME"] = unquote(urlsplit(url).username or "")
        variables[f"UV_INDEX_{name}_PASSWORD"] = unquote(urlsplit(url).password or "")
    return {name: value for name, value in variables.items() if value}


def _join_urls(addresses: Iterable[str], separator: str) -> str:
    """Join URLs with a separator, which is percent-encoded wherever a URL contains it."""
    encoded = f"%{ord(separator):X}"
    return separator.join(url.replace(separator, encoded) for url in addresses)


def _write_uv_config(folder: Path, sources: IndexSources) -> Path:
    """Write and return a uv.toml that replaces the user's own. It has the indexes that no variable can describe."""
    text = ""
    for name, url in _indexes_in_config(sources).items():
        quoted_url = json.dumps(urls.without_credentials(url), ensure_ascii=False)
        text += f'[[index]]\nname = "{name}"\nurl = {quoted_url}\n'
        text += f"ignore-error-codes = {list(sources.absent_codes.get(url, ()))}\n"
    path = folder / "uv.toml"
    path.touch(0o600)
    path.write_text(text, "utf-8")
    return path


def _indexes_in_config(sources: IndexSources) -> dict[str, str]:
    """Return the indexes that go in uv.toml, by the name that they get there.

    Only that file can give ignore-error-codes. If one index needs them, all go there, to keep their order.
    """
    if not any(sources.absent_codes.values()):
        return {}
    return {f"OTHER{number}": url for number, url in enumerate(_extra_indexes(sources))}


def _extra_indexes(sources: IndexSources) -> list[str]:
    """Return the indexes other than the main one, in the order in which uv must search them."""
    indexes = dict.fromkeys([*_private_indexes(sources), *sources.indexes[1:]])
    return [url for url in indexes if url not in sources.flat]


def _private_indexes(sources: IndexSources) -> list[str]:
    """Return the indexes that the user's uv settings pin a package to, and then those that they prefer."""
    pinned = [url for addresses in sources.pinned.values() for url in addresses]
    return [*pinned, *sources.preferred]


def _cache_options(sources: IndexSources) -> list[str]:
    """Return uv's cache options. There is no cache if a URL may hold a token, since uv strips only logins."""
    for url in (*sources.indexes, *sources.find_links, *_private_indexes(sources)):
        stored = urls.without_credentials(url)
        if "?" in stored or urls.redacted(stored) != stored:
            return ["--no-cache"]
    folder = cache.section("uv") / "cache"
    cache.mark_used(folder)
    return ["--cache-dir", str(folder)]
