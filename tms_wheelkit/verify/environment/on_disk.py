"""Read the environment that is installed in a directory, from its files alone and without running its Python."""

import csv
import hashlib
import posixpath
import re
from collections.abc import Container, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cache, partial
from importlib.metadata import PathDistribution
from pathlib import Path

from packaging.requirements import Requirement
from packaging.tags import parse_tag
from packaging.utils import NormalizedName, canonicalize_name
from packaging.version import Version

from tms_wheelkit.analysis.requirements import requirement_name
from tms_wheelkit.cuda import catalogue
from tms_wheelkit.cuda.torch import TORCH
from tms_wheelkit.elf.facts import Elf
from tms_wheelkit.elf.image import MAGIC, ElfImage, FileSource, MalformedFileError
from tms_wheelkit.elf.read import read_elf
from tms_wheelkit.errors import InputError
from tms_wheelkit.index.contents import parse_requirement
from tms_wheelkit.index.model import Platform, RequirementProblem, ResolvedPackage
from tms_wheelkit.index.placeholders import FIRST_REAL_VERSION, holds_libraries
from tms_wheelkit.index.resolve import requirement_without_marker
from tms_wheelkit.index.selection import marker_applies, python_tags
from tms_wheelkit.loader.distributions import libraries_on_this_machine
from tms_wheelkit.platforms import ARCHES, Arch, PythonVersion, arch_named, host_arch
from tms_wheelkit.report.model import Finding, Skipped
from tms_wheelkit.report.remedies import Reinstall
from tms_wheelkit.report.text import counted, join_names
from tms_wheelkit.session import Session
from tms_wheelkit.verify.checks.files import conflict_finding, declares_namespace, is_used_code
from tms_wheelkit.verify.environment.model import Environment, EnvironmentPackage
from tms_wheelkit.verify.findings import CheckOutcome, error, finding, warning
from tms_wheelkit.wheel.archive import ZipArchive, ZipDirectory
from tms_wheelkit.wheel.contents import MemberContent, read_binary
from tms_wheelkit.wheel.inventory import Inventory, WheelMember, WheelMetadata
from tms_wheelkit.wheel.metadata import MetadataFields
from tms_wheelkit.wheel.names import LIBRARY_NAME, TESTS_AND_DOCS
from tms_wheelkit.wheel.read import content_defects, non_elf_module_defects

_PYTHON_FOLDER = re.compile(r"python3\.(?P<minor>\d+)(?P<free_threaded>t?)")
_NEVER_BINARY = (".py", ".pyc", ".pyi", ".h", ".hpp", ".cuh", ".txt", ".json")


class _DistInfo:
    """The .dist-info directory of an installed package. Raises ValueError or csv.Error if it cannot be read."""

    def __init__(self, folder: Path) -> None:
        """Read the package's name, version, requirements and tags, and its files' sizes and hashes from RECORD."""
        self.folder = folder
        self.site_packages = folder.parent
        self._distribution = PathDistribution(folder)
        if not (self._read("METADATA") or self._read("PKG-INFO")):
            raise ValueError("it has no metadata")
        self.metadata = self._distribution.metadata
        self.name = canonicalize_name(self.metadata.get_all("Name", [""])[0])
        self.version = Version(self.metadata.get_all("Version", [""])[0])
        requirements = map(parse_requirement, self.metadata.get_all("Requires-Dist", []))
        self.requires = tuple(filter(None, requirements))
        tag_lines = MetadataFields(self._read("WHEEL").encode()).values("Tag")
        self.tags = frozenset(tag for line in tag_lines for tag in parse_tag(line))
        # The size of each file in RECORD, by path. PathDistribution.files would leave out files that are gone.
        self.sizes: dict[str, int] = {}
        self.hashes: dict[str, str] = {}  # of the files for which RECORD has a SHA-256
        for row in csv.reader(self._read("RECORD").splitlines()):
            if row and not row[0].endswith(".pyc"):
                path, size = posixpath.normpath(row[0]), row[-1]
                self.sizes[path] = int(size) if size.isdecimal() else 0
                if len(row) == 3 and row[1].startswith("sha256="):
                    self.hashes[path] = row[1].rstrip("=")

    def _read(self, filename: str) -> str:
        """Return the text of a file in the directory, or "" if there is no such file."""
        return self._distribution.read_text(filename) or ""

    @property
    def why_unread(self) -> str | None:
        """The reason why the package's files cannot be checked, or None if they can."""
        if re.search(r'"editable": *true', self._read("direct_url.json")):
            return "it is an editable, whose files lie elsewhere"
        if not self.sizes:
            return "it has no RECORD, so its files are unknown"
        return None


_DistInfos = Mapping[NormalizedName, _DistInfo]
_RequirementsByPackage = Mapping[NormalizedName, list[Requirement]]


def read_environment(
    prefix: Path, session: Session, default_arch: Arch
) -> tuple[Environment, list[CheckOutcome]]:
    """Return the environment at `prefix`, and the warnings and skipped checks that reading it gave.

    `default_arch` is its architecture if nothing in it shows one.
    """
    site, python = _find_site_packages(prefix)
    dist_infos, unread, duplicates = _read_dist_infos(site)
    platform = Platform(_detect_arch(dist_infos, site, default_arch), python)
    requires = _active_requirements(dist_infos, platform)
    packages = _installed_packages(dist_infos, requires, unread, platform)
    problems = [*_unmet_requirements(requires, dist_infos, unread), *_placeholders(packages)]

    skip_reasons = [f"{name} was not read: {why}" for name, why in unread.items()]
    unknown: set[str] = set(unread)
    if _includes_system_packages(site):
        # A package that seems to be missing may be among the system's.
        for position, problem in enumerate(problems):
            if problem.kind == "unavailable":
                problems[position] = problem._replace(kind="unknown")
        if TORCH not in packages:
            unknown.add(TORCH)  # extensions often do not declare it
        skip_reasons.append("the system's packages, which the environment includes, were not read")
    strays = _stray_libraries(site, packages)
    if strays:
        skip_reasons.append(
            f"no RECORD lists {join_names(strays)}, which may be loaded in place of what was read"
        )
    lib = site.parent.parent
    conda_libraries = _conda_libraries(lib)
    if conda_libraries:
        skip_reasons.append(f"conda's libraries in {lib} were not read")

    environment = Environment(
        platform,
        session,
        packages,
        problems=tuple(problems),
        conda_libraries=conda_libraries,
        unread=frozenset(unknown),
        site_packages=site,
        machine_libraries=libraries_on_this_machine() if platform.arch == host_arch() else None,
    )
    skipped = [Skipped(check="library-not-found", reason=reason) for reason in skip_reasons]
    return environment, [*duplicates, *_file_conflicts(dist_infos, packages), *skipped]


def _find_site_packages(prefix: Path) -> tuple[Path, PythonVersion]:
    """Return an environment's one site-packages directory, and its Python. `prefix` may be that directory itself."""
    found = {}
    for folder in (prefix.absolute(), *prefix.glob("lib*/python3.*/*-packages")):
        if not (folder.name.endswith("-packages") and folder.is_dir()):
            continue
        site = folder.resolve()  # conda links python3.1 to python3.12, and venv links lib64 to lib
        match = _PYTHON_FOLDER.fullmatch(site.parent.name)
        if match:
            found[site] = PythonVersion(int(match["minor"]), bool(match["free_threaded"]))
    if not found:
        trouble = "has no lib/python3.*/site-packages" if prefix.exists() else "does not exist"
        raise InputError(
            f"{prefix} is no Python environment: it {trouble}",
            fix="name the directory that holds bin/ and lib/",
        )
    site, python = found.popitem()
    if found:
        raise InputError(f"{prefix} has several directories of packages", fix=f"name one, such as {site}")
    return site, python


def _read_dist_infos(site: Path) -> tuple[_DistInfos, dict[NormalizedName, str], list[Finding]]:
    """Read the metadata of every package in site-packages.

    Return three things: the metadata by package name, the reason for each package whose files cannot be checked,
    and a warning for each package that is installed twice.
    """
    dist_infos: dict[NormalizedName, _DistInfo] = {}
    unread = {}
    duplicates = []
    for folder in sorted((*site.glob("*.dist-info"), *site.glob("*.egg-info"), *site.glob("*.egg-link"))):
        try:
            info = _DistInfo(folder)
        except (ValueError, csv.Error):
            unread[canonicalize_name(folder.stem.partition("-")[0])] = f"{folder.name} cannot be read"
            continue
        other = dist_infos.get(info.name, info)
        if other.version != info.version:
            message = f"both {other.folder.name} and {folder.name} are installed, and the newer was checked"
            fix = f"pip uninstall {info.name} twice, and install it again"
            duplicates.append(replace(warning("record-mismatch", None, message, fix=fix), wheel=info.name))
        dist_infos[info.name] = max(info, other, key=lambda each: (each.version, bool(each.sizes)))
    for name, info in dist_infos.items():
        reason = info.why_unread
        if reason:
            unread[name] = reason
    return dist_infos, unread, duplicates


def _detect_arch(dist_infos: _DistInfos, site: Path, default: Arch) -> Arch:
    """Return the architecture of the environment's Python or, if that is a link or absent, of most of its packages."""
    if len(site.parents) > 2:
        python = site.parents[2] / "bin" / "python"
        elf = None if python.is_symlink() else _try_read_elf(site, str(python))
        arch = arch_named(elf.machine) if elf else None
        if arch:
            return arch
    platform_tags = [tag.platform for info in dist_infos.values() for tag in info.tags]
    counts = {each: len([tag for tag in platform_tags if tag.endswith(each)]) for each in ARCHES}
    return max(ARCHES, key=lambda each: (counts[each], each == default))


def _active_requirements(dist_infos: _DistInfos, platform: Platform) -> _RequirementsByPackage:
    """Return each package's requirements whose markers hold.

    That includes the extras that packages require of each other. Nothing records the extras that the user asked for.
    """
    requires: dict[NormalizedName, list[Requirement]] = {name: [] for name in dist_infos}
    queue = [(name, "") for name in dist_infos]
    for name, extra in queue:
        if name not in dist_infos:
            continue
        for requirement in dist_infos[name].requires:
            if marker_applies(requirement, platform, [extra]) and requirement not in requires[name]:
                requires[name].append(requirement)
                required = canonicalize_name(requirement.name)
                with_extras = [(required, its_extra) for its_extra in sorted(requirement.extras)]
                queue += [pair for pair in with_extras if pair not in queue]
    return requires


def _installed_packages(
    dist_infos: _DistInfos, requires: _RequirementsByPackage, unread: Container[str], platform: Platform
) -> dict[str, EnvironmentPackage]:
    """Return the environment's packages by name. Their binaries are read only when a check needs them."""
    dependents: dict[str, list[NormalizedName]] = {}
    for name, requirements in requires.items():
        for required in dict.fromkeys(map(requirement_name, requirements)):
            dependents.setdefault(required, []).append(name)
    packages: dict[str, EnvironmentPackage] = {}
    for name, info in dist_infos.items():
        site = info.site_packages
        libraries = [path for path in info.sizes if LIBRARY_NAME.search(path) and (site / path).is_file()]
        distribution = ResolvedPackage(
            name=name,
            version=info.version,
            filename=info.folder.name,
            requires=tuple(requires[name]),
            required_by=tuple(dependents.get(name, ())),
            libraries=frozenset(libraries),
        )
        has_binaries = bool(libraries) or any(tag.platform != "any" for tag in info.tags)
        packages[name] = EnvironmentPackage(
            distribution,
            has_binaries=None if name in unread else has_binaries,
            read=partial(_read_inventory, info),
            read_library=cache(partial(_try_read_elf, site)),
            damage=tuple(_find_damage(info, platform)),
        )
    return packages


def _unmet_requirements(
    requires: _RequirementsByPackage, dist_infos: _DistInfos, unread: Container[str]
) -> Iterator[RequirementProblem]:
    """Yield a problem for each requirement that is not installed, or is installed in a version that does not fit."""
    for dependent, requirements in requires.items():
        for requirement in requirements:
            name = canonicalize_name(requirement.name)
            problem = partial(
                RequirementProblem,
                name=name,
                requirement=requirement_without_marker(requirement),
                required_by=dependent,
            )
            if name in dist_infos:
                if not requirement.specifier.contains(dist_infos[name].version, prereleases=True):
                    yield problem(
                        kind="conflict",
                        detail=f"{dependent} requires {requirement_without_marker(requirement)}",
                    )
            elif name not in unread:
                yield problem(kind="unavailable", detail="it is not installed")


def _placeholders(packages: Mapping[str, EnvironmentPackage]) -> Iterator[RequirementProblem]:
    """Yield a problem for each installed package that only reserves the name of one of NVIDIA's packages."""
    for package in packages.values():
        name = package.distribution.name
        version = package.distribution.version
        is_empty = not package.distribution.libraries and version < FIRST_REAL_VERSION
        if catalogue.package_behind_placeholder(name) or (is_empty and holds_libraries(name)):
            detail = f"version {version} only holds the name"
            yield RequirementProblem("placeholder", name, requirement=name, required_by=None, detail=detail)


def _file_conflicts(
    dist_infos: _DistInfos, packages: Mapping[str, EnvironmentPackage]
) -> Iterator[CheckOutcome]:
    """Warn of code in a package with binaries that another package's RECORD lists with other contents."""
    for (name, other), differing in _differing_files(dist_infos).items():
        if not packages[name].is_checked:
            continue
        paths = []
        for path in filter(is_used_code, differing):
            file = dist_infos[name].site_packages / path
            has_empty_copy = 0 in (dist_infos[name].sizes[path], dist_infos[other].sizes[path])
            if not _is_namespace_init(file):
                paths.append(path)
            elif not (has_empty_copy and file.stat().st_size):  # the lost copy may have had code
                reason = f"{other} also wrote {path}, and the copy that was overwritten cannot be read"
                yield Skipped(check="file-conflict", wheel=name, reason=reason)
        if paths:
            found = conflict_finding(packages[other].distribution, paths, is_optional=True)
            # Uninstalling only one would delete the files that they share.
            yield replace(found, wheel=name, fix="uninstall both packages, and install one of them again")


def _differing_files(dist_infos: _DistInfos) -> dict[tuple[NormalizedName, NormalizedName], list[str]]:
    """Return the paths that two RECORDs list with different hashes, for each such pair of packages in either order."""
    writers: dict[str, list[NormalizedName]] = {}
    differing: dict[tuple[NormalizedName, NormalizedName], list[str]] = {}
    for name, info in dist_infos.items():
        for path, digest in info.hashes.items():
            for other in writers.setdefault(path, []):
                if dist_infos[other].hashes[path] != digest:
                    differing.setdefault((name, other), []).append(path)
                    differing.setdefault((other, name), []).append(path)
            writers[path].append(name)
    return differing


def _is_namespace_init(path: Path) -> bool:
    """Return whether a file is an __init__.py that does nothing, or only extends its package's path."""
    with suppress(OSError):
        return path.name == "__init__.py" and declares_namespace(path.read_bytes())
    return False


def _includes_system_packages(site: Path) -> bool:
    """Return whether a virtual environment was made with --system-site-packages."""
    with suppress(OSError):
        config = (site.parent.parent.parent / "pyvenv.cfg").read_bytes()
        return bool(re.search(rb"(?im)^include-system-site-packages *= *true", config))
    return False


def _stray_libraries(site: Path, packages: Mapping[str, EnvironmentPackage]) -> list[str]:
    """Return the .so files that lie beside the packages' libraries, but that no RECORD lists."""
    listed = {path for package in packages.values() for path in package.distribution.libraries}
    found: set[str] = set()
    for folder in {posixpath.dirname(path) for path in listed if not path.startswith("..")}:
        found.update(path.relative_to(site).as_posix() for path in (site / folder).glob("*.so"))
    return sorted(found - listed)


def _conda_libraries(lib: Path) -> frozenset[str]:
    """Return the names of the libraries in an environment's lib/, if it is a conda environment."""
    if not (lib.parent / "conda-meta").is_dir():
        return frozenset()
    return frozenset(path.name for path in lib.glob("*.so*"))


def _find_damage(info: _DistInfo, platform: Platform) -> Iterator[Finding]:
    """Yield the faults that reinstalling a package would fix: lost or truncated files, and the wrong wheel."""
    site = info.site_packages
    fix = Reinstall(info.name, info.version)
    gone = [path for path in info.sizes if not (site / path).is_file()]
    yield from _report_gone_files(gone, info, fix)
    for path in sorted(info.sizes.keys() - gone):
        has_shrunk = LIBRARY_NAME.search(path) and (site / path).stat().st_size < info.sizes[path]
        if has_shrunk and not _is_whole_elf(site / path):
            yield error("record-mismatch", path, "is cut short", fix=fix)

    abi_tags = {tag for tag in info.tags if tag.abi.startswith(("cp3", "abi3"))}
    if abi_tags and not any((tag.interpreter, tag.abi) in python_tags(platform.python) for tag in abi_tags):
        message = f"it is {min(map(str, abi_tags))}, and not for Python {platform.python}"
        yield error("python-abi", None, message, fix=fix)
    other_arch = next(arch for arch in ARCHES if arch != platform.arch)
    if info.tags and all(tag.platform.endswith(other_arch) for tag in info.tags):
        yield error(
            "wrong-architecture", None, f"it is for {other_arch}, and not for {platform.arch}", fix=fix
        )


def _report_gone_files(gone: Sequence[str], info: _DistInfo, fix: Reinstall) -> Iterator[Finding]:
    """Yield one finding for the files of RECORD that are gone: an error if any is code, or else a warning.

    An upgrade deletes files that moved to another package. Tests, docs and metadata do not count, since container
    images often drop them on purpose.
    """
    inside = [path for path in gone if not path.startswith(("../", f"{info.folder.name}/"))]
    needed = [path for path in inside if not TESTS_AND_DOCS.search(path) and not _has_pyc(info, path)]
    needed += [path for path in gone if path.startswith("../") and LIBRARY_NAME.search(path)]
    if not needed:
        return
    code = [path for path in needed if path.endswith(".py") or LIBRARY_NAME.search(path)]
    first, *more = dict.fromkeys(code + needed)
    message = "is in its RECORD, but not on the disk"
    if more:
        verb = "is" if len(more) == 1 else "are"
        message += f"; nor {verb} {counted(len(more), 'more file')}"
    yield finding("error" if code else "warning", "file-missing", first, message, fix=fix)


def _has_pyc(info: _DistInfo, path: str) -> bool:
    """Return whether a .py file has a .pyc beside it, which Python imports if the source is gone."""
    return path.endswith(".py") and (info.site_packages / f"{path}c").is_file()


def _is_whole_elf(path: Path) -> bool:
    """Return whether an ELF file still ends with its section headers. A stripped one does; a truncated one does not."""
    with suppress(OSError, MalformedFileError), path.open("rb") as file:
        return file.read(len(MAGIC)) == MAGIC and bool(ElfImage(FileSource(file)).sections)
    return False


def _try_read_elf(site: Path, path: str) -> Elf | None:
    """Return the ELF facts of an installed file, or None if it cannot be read or is no ELF file."""
    with suppress(OSError):
        return read_elf(site / path)
    return None


def _read_inventory(info: _DistInfo) -> Inventory:
    """Read an installed package into an Inventory, so that the checks for wheels can run on it."""
    site = info.site_packages
    members = []
    contents = {}
    try:
        for path in info.sizes:
            if (site / path).is_file():
                member, contents[path] = _read_member(site, path)
                members.append(member)
    except OSError as error:
        raise InputError(
            f"cannot read {error.filename}: {error.strerror}", fix="check its permissions"
        ) from None
    metadata = WheelMetadata(
        raw=b"",
        requires=info.requires,
        extras=tuple(info.metadata.get_all("Provides-Extra", [])),
        requires_python=info.metadata.get_all("Requires-Python", [None])[0],
    )
    no_directory = ZipDirectory(offset=0, size=0, stated_count=0, shift=0, trailing=0, ends_agree=True)
    return Inventory(
        path=info.folder,
        size=0,
        sha256="",
        name=info.name,
        version=info.version,
        tags=info.tags,
        declared_tags=info.tags,
        dist_info=info.folder.name,
        metadata=metadata,
        members=tuple(members),
        defects=(*content_defects(contents), *non_elf_module_defects(members)),
        archive=ZipArchive(info.folder, size=0, entries=(), directory=no_directory, stamp=()),
        installed_in=site,
    )


def _read_member(site: Path, path: str) -> tuple[WheelMember, MemberContent]:
    """Read an installed file as if it were a member of a wheel."""
    status = (site / path).stat()
    # The file's status stands in for its hash. RECORD's hash would miss a file that the user has replaced,
    # and hashing gigabytes is slow.
    state = repr((status.st_dev, status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns))
    content = MemberContent()
    if not path.endswith(_NEVER_BINARY):
        with (site / path).open("rb") as file:
            elf, fatbins, defect = read_binary(FileSource(file))
        content = MemberContent(elf=elf, fatbins=fatbins, fatbin_defect=defect)
    member = WheelMember(
        name=path,
        installed_path=path,
        size=status.st_size,
        compressed_size=status.st_size,
        mode=status.st_mode,
        sha256=hashlib.sha256(state.encode()).digest(),
        elf=content.elf,
        fatbins=content.fatbins,
    )
    return member, content
