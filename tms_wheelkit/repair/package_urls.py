"""Find the package that a library on this machine came from, as a package URL (purl) for security scanners."""

import json
from functools import cache
from pathlib import Path
from urllib.parse import quote

from whichprovides import whichprovides  # type: ignore[import-untyped]

from tms_wheelkit.files import sha256_of

# When a library is copied out of a container or the cache, its package URL is saved beside it with this suffix.
PURL_SUFFIX = ".purl"
_SYSTEM_FOLDERS = ("/usr", "/lib", "/lib64", "/opt")


def package_url(library: Path) -> str | None:
    """Return the package URL of the conda or system package that a library belongs to, or None."""
    note = Path(f"{library}{PURL_SUFFIX}")
    if note.is_file():
        return note.read_text("utf-8", "replace").strip()
    for prefix in library.parents:
        if (prefix / "conda-meta").is_dir():
            return _conda_urls_by_hash(prefix).get(sha256_of(library))
    if not any(library.is_relative_to(folder) for folder in _SYSTEM_FOLDERS):
        return None
    return next((package.purl for package in whichprovides(str(library)).values()), None)


@cache
def _conda_urls_by_hash(prefix: Path) -> dict[str, str]:
    """Map the SHA-256 of each file in a conda environment to its package URL. A hash also matches a copy."""
    found = {}
    for record in sorted(prefix.glob("conda-meta/*.json")):
        package = json.loads(record.read_bytes())
        url = f"pkg:conda/{package['name']}@{quote(package['version'])}?build={quote(package['build'])}"
        for path in package.get("paths_data", {}).get("paths", []):
            found[path.get("sha256_in_prefix") or path.get("sha256")] = url
    return found
