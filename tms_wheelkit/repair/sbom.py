"""Read and write a wheel's SBOM (PEP 770, CycloneDX), which lists its copied libraries and the builds that made it.

Each copied library is listed with the package that it came from, as a package URL for security scanners.
The SBOM holds no dates and no local paths, so that the same inputs give the same bytes.
"""

import json
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any
from urllib.parse import quote, unquote

from packaging.requirements import Requirement
from packaging.version import Version
from whichprovides import whichprovides  # type: ignore[import-untyped]

from tms_wheelkit.files import sha256_of
from tms_wheelkit.repair.draft import Draft, Library
from tms_wheelkit.wheel.inventory import Inventory
from tms_wheelkit.wheel.read import read_dist_info_file

FILE = "sboms/tms-wheelkit.cdx.json"
# When a library is copied out of a container or the cache, its package URL is saved beside it with this suffix.
PURL_SUFFIX = ".purl"
_SYSTEM_FOLDERS = ("/usr", "/lib", "/lib64", "/opt")
JsonObject = dict[str, Any]


@dataclass(frozen=True, kw_only=True)
class Provenance:
    """The inputs and the tools of one build."""

    target: Mapping[str, str]  # the values of arch, cuda and python
    source_sha256: str
    commit: str = ""
    patches: Sequence[tuple[str, str]] = ()  # each patch's name and hash, in order
    gpus: Sequence[str]
    tools: Sequence[tuple[str, str]]  # each tool's name and version
    built_against: Sequence[str]  # pins such as "torch==2.11.0"

    def formula(self) -> JsonObject:
        """Return the build as an entry for CycloneDX's `formulation` section."""
        facts = [("source-sha256", self.source_sha256), *self.target.items(), ("gpus", " ".join(self.gpus))]
        if self.commit:
            facts.append(("commit", self.commit))
        facts += [("patch", f"{sha256}  {name}") for name, sha256 in self.patches]

        components = []
        for name, version in sorted(set(self.tools)):
            kind = "container" if name == "image" else "application"
            components.append({"type": kind, "name": name, "version": version})
        for pin in sorted(set(self.built_against)):
            name, _, version = pin.partition("==")
            components.append(
                {"type": "library", "name": name, "version": version, "purl": _pypi_url(name, version)}
            )
        return {
            "bom-ref": "-".join(["build", *self.target.values()]),
            "components": components,
            "properties": [{"name": f"tms-wheelkit:{name}", "value": value} for name, value in facts],
        }


def recorded_builds(inventory: Inventory) -> list[JsonObject]:
    """Return the builds in a wheel's SBOM. There are none unless the `build` command made the wheel."""
    return _read_section(inventory, "formulation")


def built_against(inventory: Inventory) -> list[Requirement]:
    """Return pins for the packages that a wheel was built against. A malformed SBOM gives none."""
    pins = []
    try:
        for build in recorded_builds(inventory):
            for component in build["components"]:
                if component["type"] == "library":
                    pins.append(Requirement(f"{component['name']}=={Version(component['version'])}"))
    except (ValueError, KeyError, TypeError):
        return []
    return pins


def with_builds(inventory: Inventory, version: Version, builds: Iterable[JsonObject]) -> dict[str, bytes]:
    """Return the wheel's SBOM with this version and these records of builds, as `{member name: contents}`."""
    return _sbom_member(inventory, version, _read_section(inventory, "components"), list(builds))


def with_copied_libraries(draft: Draft) -> dict[str, bytes]:
    """Return the wheel's SBOM with the copied libraries added, as `{member name: contents}`. Empty if none is."""
    inventory = draft.wheel.inventory
    copies = [
        _library_component(library, library.source) for library in draft.libraries.values() if library.source
    ]
    if not copies:
        return {}
    components = copies + _read_section(inventory, "components")
    return _sbom_member(inventory, inventory.version, components, recorded_builds(inventory))


def _sbom_member(
    inventory: Inventory, version: Version, components: list[JsonObject], builds: list[JsonObject]
) -> dict[str, bytes]:
    """Return an SBOM with these components and builds, as `{member name: contents}`."""
    wheel_url = _pypi_url(inventory.name, str(version))
    document = {
        "bomFormat": "CycloneDX",
        "specVersion": "1.6",
        "version": 1,
        "metadata": {
            "component": {
                "type": "library",
                "bom-ref": wheel_url,
                "name": inventory.name,
                "version": str(version),
                "purl": wheel_url,
            },
            "tools": {"components": [{"type": "application", "name": "tms-wheelkit"}]},
        },
        "components": components,
        "dependencies": [{"ref": wheel_url, "dependsOn": [component["bom-ref"] for component in components]}],
    }
    if builds:
        document["formulation"] = builds
    return {f"{inventory.dist_info}/{FILE}": json.dumps(document, indent=2).encode() + b"\n"}


def _pypi_url(name: str, version: str) -> str:
    """Return the package URL (purl) of a Python package."""
    return f"pkg:pypi/{name}@{version}".replace("+", "%2B")


def _library_component(library: Library, source: Path) -> JsonObject:
    """Return the SBOM component for a library that is copied in from `source`."""
    name = source.name.partition(".so")[0]
    sha256 = sha256_of(source)
    url = package_url(source) or f"pkg:generic/{quote(name)}?checksum=sha256:{sha256}"
    component: JsonObject = {"type": "library", "bom-ref": library.member, "name": name}
    # Only the package gives a version. The numbers in the file name are those of the library's ABI.
    if version := unquote(url.partition("?")[0].partition("@")[2]):
        component["version"] = version
    component["purl"] = url
    component["hashes"] = [{"alg": "SHA-256", "content": sha256}]
    component["evidence"] = {"occurrences": [{"location": library.member}]}
    return component


def _read_section(inventory: Inventory, section: str) -> list[JsonObject]:
    """Return the entries in one section of a wheel's SBOM. A missing or malformed SBOM has none."""
    with suppress(ValueError, KeyError, TypeError, RecursionError):
        entries = json.loads(read_dist_info_file(inventory, FILE))[section]
        return [entry for entry in entries if isinstance(entry, dict) and "bom-ref" in entry]
    return []


def package_url(library: Path) -> str | None:
    """Return the package URL (purl) of the conda or system package that a library belongs to, or None."""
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
