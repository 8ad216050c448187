"""The catalogue's data files, from what was read. Lists of names are written as words, to keep them short."""

from collections.abc import Iterable
from typing import Any

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name
from packaging.version import Version

from scripts.catalogue.survey import Project, Wheel, toolkit_wheels
from tms_wheelkit.index.client import Index
from tms_wheelkit.index.model import Platform
from tms_wheelkit.index.selection import marker_applies
from tms_wheelkit.platforms import ARCHES, PythonVersion

Table = dict[str, Any]


def words(names: Iterable[object]) -> str:
    return " ".join(dict.fromkeys(map(str, names)))


def package_entry(project: Project) -> Table:
    newest_first = project.wheels[::-1]
    sonames = sorted({soname for wheel in project.wheels for soname in wheel.own_libraries})
    return {
        "cuda": project.cuda_major,
        "in_toolkit": project.in_toolkit,
        "arches": words(sorted(wheel.arch for wheel in project.wheels)),
        "folders": words(
            path.rpartition("/")[0] for wheel in newest_first for path in sorted(wheel.own_libraries.values())
        ),
        "link_names": words(sorted(name for wheel in project.wheels for name in wheel.link_names)),
        "sonames": {soname: _range(project.wheels, soname) for soname in sonames},
    }


def _range(wheels: list[Wheel], soname: str) -> str:
    shipping = [wheel.file.version for wheel in wheels if soname in wheel.own_libraries]
    shipping = [version for version in shipping if not version.is_prerelease] or shipping
    first, last = shipping[0], shipping[-1]
    cap = str(last.major + 1)
    later = [wheel.file.version for wheel in wheels if wheel.file.version > last]
    dropped = next((Version(version.base_version) for version in later if not version.is_prerelease), None)
    if soname.startswith("libnvrtc-builtins") and soname.endswith(f".{last.major}.{last.minor}"):
        cap = f"{last.major}.{last.minor + 1}"
    elif dropped and dropped.major == last.major:
        cap = f"{dropped.major}.{dropped.minor}" if dropped.minor > last.minor else str(dropped)
    return f">={first},<{cap}"


def release_entries(project: Project) -> list[Table]:
    """Wheels with the same libraries and requirements, as one entry."""
    groups: dict[object, Table] = {}
    for wheel in project.wheels:
        folders: dict[str, str] = {}
        for folder, _, name in (path.rpartition("/") for path in sorted(wheel.libraries)):
            folders[folder] = f"{folders.get(folder, '')} {name}".strip()
        key = (tuple(folders.items()), wheel.requires)
        group = groups.setdefault(key, {"libraries": folders, "requires": list(wheel.requires), "wheels": {}})
        tags = "-".join(wheel.file.filename[:-4].split("-")[-3:])
        version = f"{wheel.file.version}{'(yanked)' * wheel.file.yanked}"
        group["wheels"][tags] = f"{group['wheels'].get(tags, '')} {version}".strip()
    return list(groups.values())


def header_entries(projects: list[Project]) -> Table:
    """Each package's headers. A folder stands for all below it, unless packages share it."""
    held = {
        project.name: {
            name for wheel in project.wheels for header in wheel.headers for name in _include_names(header)
        }
        for project in projects
    }
    owners: dict[tuple[int | None, str], set[str]] = {}
    for project in projects:
        for header in held[project.name]:
            owners.setdefault((project.cuda_major, header.partition("/")[0]), set()).add(project.name)

    def entry(project: Project, header: str) -> str:
        top, slash, _ = header.partition("/")
        return top + slash if len(owners[project.cuda_major, top]) == 1 else header

    entries = {p.name: words(sorted(entry(p, header) for header in held[p.name])) for p in projects}
    return {name: headers for name, headers in entries.items() if headers}


def _include_names(header: str) -> list[str]:
    if not header or header.endswith(("/", ".py", ".pyc", ".txt", ".md")):
        return []
    if "/" in header and not header.startswith(("cu", "nv", "nccl", "cccl", "crt", "thrust", "coop", "CL/")):
        return []  # any project may have a folder named device or host
    # nvcc 13 puts include/cccl itself on the search path.
    return [header, header.removeprefix("cccl/")]


def library_entries(readings: Iterable[tuple[Wheel, dict[str, Table]]]) -> Table:
    """For each soname, its distinct facts, each with the versions in which they were seen."""
    variants: dict[str, dict[str, Table]] = {}
    for wheel, libraries in readings:
        for soname, facts in libraries.items():
            variant = variants.setdefault(soname, {}).setdefault(repr(facts), dict(facts))
            variant[wheel.arch] = f"{variant.get(wheel.arch, '')} {wheel.file.version}".strip()
    return {soname: list(variants[soname].values()) for soname in sorted(variants)}


def toolkit_entries(index: Index) -> Table:
    """For each release, its requirements on Linux, each with the extras that ask for it."""
    releases: Table = {}
    for file in toolkit_wheels(index):
        asked: dict[str, list[str]] = {}
        for requirement in index.requires(file):
            extra = canonicalize_name(str(requirement.marker).rpartition("extra == ")[2].strip('"'))
            if line := _on_linux(requirement, extra):
                asked.setdefault(line, []).append(extra)
        if not file.yanked:
            releases[str(file.version)] = {line: words(extras) for line, extras in sorted(asked.items())}
    return releases


def _on_linux(requirement: Requirement, extra: str) -> str | None:
    arches = [
        arch
        for arch in ARCHES
        if marker_applies(requirement, Platform(arch, PythonVersion.running()), [extra])
    ]
    only = f"; platform_machine == '{arches[0]}'" if len(arches) == 1 else ""
    return f"{requirement.name}{requirement.specifier}{only}" if arches else None
