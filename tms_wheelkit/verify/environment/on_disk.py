"""The environment that is installed in a directory, read from its files alone."""

import csv
import hashlib
import posixpath
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cache, partial
from importlib.metadata import PathDistribution
from pathlib import Path

from packaging.requirements import Requirement
from packaging.tags import parse_tag
from packaging.utils import NormalizedName, canonicalize_name
from packaging.version import Version

from tms_wheelkit.analysis.requirements import name_of
from tms_wheelkit.cuda import catalogue
from tms_wheelkit.cuda.torch import TORCH
from tms_wheelkit.elf.facts import Elf
from tms_wheelkit.elf.image import MAGIC, FileSource, Image, MalformedError
from tms_wheelkit.elf.read import read_elf
from tms_wheelkit.errors import InputError
from tms_wheelkit.index.contents import parse_requirement
from tms_wheelkit.index.model import Distribution, Platform, Problem
from tms_wheelkit.index.placeholders import FIRST_REAL_VERSION, holds_libraries
from tms_wheelkit.index.resolve import plain
from tms_wheelkit.index.selection import applies, python_tags
from tms_wheelkit.loader.distributions import libraries_on_this_machine
from tms_wheelkit.platforms import ARCHES, Arch, PythonVersion, arch_named, host_arch
from tms_wheelkit.report.model import Finding, Skipped
from tms_wheelkit.report.remedies import Reinstall
from tms_wheelkit.report.words import counted, some
from tms_wheelkit.session import Session
from tms_wheelkit.verify.environment.model import Environment, Installed
from tms_wheelkit.verify.findings import Outcome, error, finding, warning
from tms_wheelkit.wheel.archive import Archive, Directory
from tms_wheelkit.wheel.contents import Content, read_binary
from tms_wheelkit.wheel.inventory import Inventory, Member, Metadata
from tms_wheelkit.wheel.metadata import Fields
from tms_wheelkit.wheel.names import LIBRARY_NAME, TESTS_AND_DOCS
from tms_wheelkit.wheel.read import content_defects, false_modules

_PYTHON_FOLDER = re.compile(r"python3\.(\d+)(t?)")
_NEVER_BINARY = (".py", ".pyc", ".pyi", ".h", ".hpp", ".cuh", ".txt", ".json")


class _Record:
    """A .dist-info directory. Raises ValueError or csv.Error if it cannot be read."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._found = found = PathDistribution(folder)
        if not (found.read_text("METADATA") or found.read_text("PKG-INFO")):
            raise ValueError("it has no metadata")
        self.fields = found.metadata
        self.name = canonicalize_name(self.fields.get_all("Name", [""])[0])
        self.version = Version(self.fields.get_all("Version", [""])[0])
        self.requires = tuple(filter(None, map(parse_requirement, self.fields.get_all("Requires-Dist", []))))
        tags = Fields(self._text("WHEEL").encode()).values("Tag")
        self.tags = frozenset(tag for text in tags for tag in parse_tag(text))
        # Each with the size that it had. PathDistribution.files would leave out those that are gone.
        self.paths = {
            posixpath.normpath(row[0]): int(row[-1]) if row[-1].isdecimal() else 0
            for row in csv.reader(self._text("RECORD").splitlines())
            if row and not row[0].endswith(".pyc")
        }

    def _text(self, name: str) -> str:
        return self._found.read_text(name) or ""

    @property
    def why_unread(self) -> str | None:
        if re.search(r'"editable": *true', self._text("direct_url.json")):
            return "it is an editable, whose files lie elsewhere"
        return None if self.paths else "it has no RECORD, so its files are unknown"


def read_environment(prefix: Path, session: Session, likely: Arch) -> tuple[Environment, list[Outcome]]:
    """With what could not be read. `likely` is its architecture if nothing in it tells."""
    site, python = _site_packages(prefix)
    records, unread, notes = _records(site)
    platform = Platform(_arch(records, site, likely), python)
    requires = _in_force(records, platform)
    askers: dict[str, list[NormalizedName]] = {}
    for name, requirements in requires.items():
        for required in dict.fromkeys(map(name_of, requirements)):
            askers.setdefault(required, []).append(name)
    packages = {}
    for name, record in records.items():
        there = frozenset(
            path for path in record.paths if LIBRARY_NAME.search(path) and (site / path).is_file()
        )
        distribution = Distribution(
            name,
            record.version,
            record.folder.name,
            tuple(requires[name]),
            tuple(askers.get(name, ())),
            there,
        )
        is_native = bool(there) or any(tag.platform != "any" for tag in record.tags)
        packages[str(name)] = Installed(
            distribution,
            None if name in unread else is_native,
            partial(_inventory, record),
            read_library=cache(partial(_elf, site)),
            damage=tuple(_damage(record, platform)),
        )
    problems = [*_unmet(requires, records, unread), *_placeholders(packages)]
    reasons = [f"{name} was not read: {why}" for name, why in unread.items()]
    unknown = set[str](unread)
    if _sees_other_packages(site):
        # What seems to be missing may lie there.
        problems = [p._replace(kind="unknown") if p.kind == "unavailable" else p for p in problems]
        unknown |= {TORCH} - packages.keys()  # extensions often leave it unsaid
        reasons.append("the system's packages, which the environment includes, were not read")
    if strays := _stray_libraries(site, packages):
        reasons.append(f"no RECORD lists {some(strays)}, which may be loaded in place of what was read")
    lib = site.parent.parent
    conda = (
        frozenset(path.name for path in lib.glob("*.so*"))
        if (lib.parent / "conda-meta").is_dir()
        else frozenset()
    )
    if conda:
        reasons.append(f"conda's libraries in {lib} were not read")
    environment = Environment(
        platform,
        session,
        packages,
        tuple(problems),
        conda_libraries=conda,
        unread=frozenset(unknown),
        site_packages=site,
        machine_libraries=libraries_on_this_machine() if platform.arch == host_arch() else None,
    )
    return environment, [*notes, *(Skipped(check="library-not-found", reason=reason) for reason in reasons)]


def _records(site: Path) -> tuple[dict[NormalizedName, _Record], dict[NormalizedName, str], list[Finding]]:
    """By name; why each that cannot be checked cannot; and a warning for each that is installed twice."""
    records: dict[NormalizedName, _Record] = {}
    unread, twice = {}, []
    for folder in sorted((*site.glob("*.dist-info"), *site.glob("*.egg-info"), *site.glob("*.egg-link"))):
        try:
            record = _Record(folder)
        except (ValueError, csv.Error):
            unread[canonicalize_name(folder.stem.partition("-")[0])] = f"{folder.name} cannot be read"
            continue
        if (other := records.get(record.name)) and other.version != record.version:
            message = f"both {other.folder.name} and {folder.name} are installed, and the newer was checked"
            fix = f"pip uninstall {record.name} twice, and install it again"
            twice.append(replace(warning("record-mismatch", None, message, fix=fix), wheel=record.name))
        records[record.name] = max(record, other or record, key=lambda each: (each.version, bool(each.paths)))
    return records, unread | {name: why for name, each in records.items() if (why := each.why_unread)}, twice


def _in_force(
    records: Mapping[NormalizedName, _Record], platform: Platform
) -> dict[NormalizedName, list[Requirement]]:
    """With the extras that packages ask of each other. Nothing records those that the user asked for."""
    requires: dict[NormalizedName, list[Requirement]] = {name: [] for name in records}
    queue = [(name, "") for name in records]
    for name, extra in queue:
        for each in records[name].requires if name in records else ():
            if applies(each, platform, [extra]) and each not in requires[name]:
                requires[name].append(each)
                wanted = ((canonicalize_name(each.name), other) for other in sorted(each.extras))
                queue += [pair for pair in wanted if pair not in queue]
    return requires


def _damage(record: _Record, platform: Platform) -> Iterator[Finding]:
    site, fix = record.folder.parent, Reinstall(record.name, record.version)
    gone = [path for path in record.paths if not (site / path).is_file()]
    yield from _gone_files(gone, record, fix)
    for path in sorted(record.paths.keys() - gone):
        size = record.paths[path]
        if LIBRARY_NAME.search(path) and (site / path).stat().st_size < size and not _is_whole(site / path):
            yield error("record-mismatch", path, "is cut short", fix=fix)
    compiled = {tag for tag in record.tags if tag.abi.startswith(("cp3", "abi3"))}
    if compiled and not any((tag.interpreter, tag.abi) in python_tags(platform.python) for tag in compiled):
        yield error(
            "python-abi",
            None,
            f"it is {min(map(str, compiled))}, and not for Python {platform.python}",
            fix=fix,
        )
    other = next(arch for arch in ARCHES if arch != platform.arch)
    if record.tags and all(tag.platform.endswith(other) for tag in record.tags):
        yield error("wrong-architecture", None, f"it is for {other}, and not for {platform.arch}", fix=fix)


def _gone_files(gone: Sequence[str], record: _Record, fix: Reinstall) -> Iterator[Finding]:
    """An upgrade deletes the files that moved to another package. Images are often slimmed of others on purpose."""
    inside = [path for path in gone if not path.startswith(("../", f"{record.folder.name}/"))]
    used = [path for path in inside if not TESTS_AND_DOCS.search(path) and not _is_compiled(record, path)]
    used += [path for path in gone if path.startswith("../") and LIBRARY_NAME.search(path)]
    if used:
        code = [path for path in used if path.endswith(".py") or LIBRARY_NAME.search(path)]
        first, *more = dict.fromkeys([*code, *used])
        message = "is in its RECORD, but not on the disk"
        if more:
            message += f"; nor {'is' if len(more) == 1 else 'are'} {counted(len(more), 'more file')}"
        yield finding("error" if code else "warning", "file-missing", first, message, fix=fix)


def _is_compiled(record: _Record, path: str) -> bool:
    """Python imports x.pyc in place of an x.py that is gone."""
    return path.endswith(".py") and (record.folder.parent / f"{path}c").is_file()


def _is_whole(path: Path) -> bool:
    """A library that the user has stripped is smaller than it was, and still ends with its section headers."""
    with suppress(OSError, MalformedError), path.open("rb") as file:
        return file.read(len(MAGIC)) == MAGIC and bool(Image(FileSource(file)).sections)
    return False


def _stray_libraries(site: Path, packages: Mapping[str, Installed]) -> list[str]:
    listed = {path for package in packages.values() for path in package.distribution.libraries}
    folders = {posixpath.dirname(path) for path in listed if not path.startswith("..")}
    found = (path.relative_to(site).as_posix() for folder in folders for path in (site / folder).glob("*.so"))
    return sorted(set(found) - listed)


def _site_packages(prefix: Path) -> tuple[Path, PythonVersion]:
    folders = [prefix.absolute(), *prefix.glob("lib*/python3.*/*-packages")]
    # conda links python3.1 to python3.12, and venv links lib64 to lib.
    real = dict.fromkeys(
        each.resolve() for each in folders if each.name.endswith("-packages") and each.is_dir()
    )
    found = [(site, name) for site in real if (name := _PYTHON_FOLDER.fullmatch(site.parent.name))]
    if len(found) == 1:
        return found[0][0], PythonVersion(int(found[0][1][1]), bool(found[0][1][2]))
    if found:
        raise InputError(
            f"{prefix} has several directories of packages", fix=f"name one, such as {found[-1][0]}"
        )
    trouble = "has no lib/python3.*/site-packages" if prefix.exists() else "does not exist"
    raise InputError(
        f"{prefix} is no Python environment: it {trouble}", fix="name the directory that holds bin/ and lib/"
    )


def _sees_other_packages(site: Path) -> bool:
    with suppress(OSError):
        config = (site.parent.parent.parent / "pyvenv.cfg").read_bytes()
        return bool(re.search(rb"(?im)^include-system-site-packages *= *true", config))
    return False


def _arch(records: Mapping[NormalizedName, _Record], site: Path, likely: Arch) -> Arch:
    """That of its Python or, where that cannot be seen from here, of most of its packages."""
    python = site.parents[2] / "bin" / "python" if len(site.parents) > 2 else site
    if not python.is_symlink() and (elf := _elf(site, str(python))) and (arch := arch_named(elf.machine)):
        return arch
    platforms = [tag.platform for record in records.values() for tag in record.tags]
    return max(ARCHES, key=lambda arch: (sum(name.endswith(arch) for name in platforms), arch == likely))


def _elf(site: Path, path: str) -> Elf | None:
    with suppress(OSError):
        return read_elf(site / path)
    return None


def _unmet(
    requires: Mapping[NormalizedName, list[Requirement]],
    records: Mapping[NormalizedName, _Record],
    unread: Mapping[NormalizedName, str],
) -> Iterator[Problem]:
    for asker, requirements in requires.items():
        for each in requirements:
            name = canonicalize_name(each.name)
            problem = partial(Problem, name=name, requirement=plain(each), required_by=asker)
            if name in records and not each.specifier.contains(records[name].version, prereleases=True):
                yield problem(kind="conflict", detail=f"{asker} requires {plain(each)}")
            elif name not in records and name not in unread:
                yield problem(kind="unavailable", detail="it is not installed")


def _placeholders(packages: Mapping[str, Installed]) -> Iterator[Problem]:
    for each in (package.distribution for package in packages.values()):
        is_hollow = not each.libraries and each.version < FIRST_REAL_VERSION
        if catalogue.real_name(each.name) or (is_hollow and holds_libraries(each.name)):
            yield Problem(
                "placeholder", each.name, each.name, None, f"version {each.version} only holds the name"
            )


def _inventory(record: _Record) -> Inventory:
    site = record.folder.parent
    try:
        read = {path: _member(site, path) for path in record.paths if (site / path).is_file()}
    except OSError as error:
        raise InputError(
            f"cannot read {error.filename}: {error.strerror}", fix="check its permissions"
        ) from None
    members = tuple(member for member, _ in read.values())
    extras = tuple(record.fields.get_all("Provides-Extra", []))
    return Inventory(
        path=record.folder,
        size=0,
        sha256="",
        name=record.name,
        version=record.version,
        tags=record.tags,
        declared_tags=record.tags,
        dist_info=record.folder.name,
        metadata=Metadata(
            b"", record.requires, extras, next(iter(record.fields.get_all("Requires-Python", [])), None)
        ),
        members=members,
        defects=(*content_defects({path: each[1] for path, each in read.items()}), *false_modules(members)),
        archive=Archive(record.folder, 0, (), Directory(0, 0, 0, 0, 0, ends_agree=True), ()),
        installed_in=site,
    )


def _member(site: Path, path: str) -> tuple[Member, Content]:
    status = (site / path).stat()
    # RECORD's hash would miss a file that the user has replaced, and hashing gigabytes is slow.
    state = repr((status.st_dev, status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns))
    content = Content()
    if not path.endswith(_NEVER_BINARY):
        with (site / path).open("rb") as file:
            elf, fatbins, defect = read_binary(FileSource(file))
        content = Content(elf=elf, fatbins=fatbins, fatbin_defect=defect)
    member = Member(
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
