"""Copy in the libraries that neither manylinux nor pip provides."""

import glob
import hashlib
import json
import re
import sys
from collections.abc import Iterator
from pathlib import Path

from tms_wheelkit.cuda import catalogue
from tms_wheelkit.elf.facts import Elf, ElfEdit
from tms_wheelkit.elf.read import read_elf
from tms_wheelkit.errors import SettingsError
from tms_wheelkit.repair.draft import Draft, Library
from tms_wheelkit.report.words import human_size
from tms_wheelkit.verify.checks.bundling import packages_with
from tms_wheelkit.verify.subject import Subject, is_torch_library
from tms_wheelkit.verify.supply import Supply
from tms_wheelkit.wheel.read import read_members

# Only these make it worth fetching the toolchain.
_COMPILER_RUNTIME = re.compile(r"lib(gomp|itm|quadmath|ssp)\.so\.\d+")
_SBOM = "sboms/tms-wheelkit.cdx.json"


def copy_in(draft: Draft, supply: Supply) -> None:
    """Copies get hashed sonames, so that another wheel's copy of another version cannot stand in for them."""
    subject = draft.subject
    tried: set[str] = set()
    copied: dict[str, str] = {}
    by_source: dict[Path, str] = {}  # several names may lead to one file, which must load once
    while names := sorted(draft.outside_needs.keys() - tried):
        for name in names:
            tried.add(name)
            if _is_ours_to_copy(subject, name, supply) and (found := _find(subject, name)):
                source, elf = found
                if source not in by_source:
                    by_source[source] = _add(draft, name, source, elf)
                copied[name] = by_source[source]
        for name, hashed in copied.items():
            draft.relink(name, hashed)


def _add(draft: Draft, name: str, source: Path, elf: Elf) -> str:
    """Returns the copy's name."""
    stem, _, version = name.partition(".so")
    hashed = f"{stem}-{_sha256(source)[:8]}.so{version}"
    member = f"{draft.subject.inventory.name.replace('-', '_')}.libs/{hashed}"
    # Its search path speaks of the place that it came from.
    edit = ElfEdit(soname=hashed, search_path=() if elf.search_path else None)
    draft.libraries[member] = Library(member, member, elf, source, edit)
    draft.note("add", member, f"copied in for {name} ({human_size(source.stat().st_size)})")
    return hashed


def _is_ours_to_copy(subject: Subject, name: str, supply: Supply) -> bool:
    never = name.startswith("libpython") or is_torch_library(name) or catalogue.is_driver(name)
    return not (never or packages_with(subject, name) or supply.shipping(name))


def _find(subject: Subject, name: str) -> tuple[Path, Elf] | None:
    for folder in _folders(subject, name):
        # A folder that came through a ZIP or a CI artifact has libx.so.1.2.3, but no longer the link libx.so.1.
        for path in (folder / name, *sorted(folder.glob(f"{glob.escape(name)}.*"))):
            elf = read_elf(path) if path.is_file() else None
            is_sound = (
                elf and elf.machine == subject.platform.arch and elf.kind == "library" and not elf.defects
            )
            if elf and is_sound and name in (path.name, elf.soname):
                return path.resolve(), elf
    return None


def _folders(subject: Subject, name: str) -> Iterator[Path]:
    yield from subject.settings.lib_dir
    if _COMPILER_RUNTIME.fullmatch(name) and sys.platform == "linux":
        from tms_wheelkit.toolchain.compilers import provision_compilers

        yield from provision_compilers(subject.platform.arch, subject.settings).library_dirs


def check_lib_dirs(folders: tuple[Path, ...]) -> None:
    for folder in folders:
        if not folder.is_dir():
            raise SettingsError(
                f"--lib-dir {folder} is not a folder", fix="name the folder that holds the libraries"
            )


def _sha256(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def sbom(draft: Draft) -> dict[str, bytes]:
    """A CycloneDX list of the copies (PEP 770), with those of an earlier repair. It has no date or path."""
    inventory = draft.subject.inventory
    member = f"{inventory.dist_info}/{_SBOM}"
    components = [
        _component(library, library.source) for library in draft.libraries.values() if library.source
    ]
    if not components:
        return {}
    for _, earlier in read_members(inventory, [each for each in inventory.members if each.name == member]):
        components += _components_in(earlier)
    wheel = f"pkg:pypi/{inventory.name}@{inventory.version}".replace("+", "%2B")
    document = {
        "bomFormat": "CycloneDX",
        "specVersion": "1.6",
        "version": 1,
        "metadata": {
            "component": {
                "type": "library",
                "bom-ref": wheel,
                "name": inventory.name,
                "version": str(inventory.version),
                "purl": wheel,
            },
            "tools": {"components": [{"type": "application", "name": "tms-wheelkit"}]},
        },
        "components": components,
        "dependencies": [{"ref": wheel, "dependsOn": [component["bom-ref"] for component in components]}],
    }
    return {member: json.dumps(document, indent=2).encode() + b"\n"}


def _component(library: Library, source: Path) -> dict[str, object]:
    name, _, version = source.name.partition(".so")
    return {
        "type": "library",
        "bom-ref": library.member,
        "name": name,
        **({"version": version.lstrip(".")} if version else {}),
        "hashes": [{"alg": "SHA-256", "content": _sha256(source)}],
        "evidence": {"occurrences": [{"location": library.member}]},
    }


def _components_in(document: bytes) -> list[dict[str, object]]:
    try:
        return [component for component in json.loads(document)["components"] if "bom-ref" in component]
    except (ValueError, KeyError, TypeError):
        return []
