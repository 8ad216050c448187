"""What each fuzzer runs. A target may return or meet one of our own errors; any other exception is a bug."""

import atexit
import io
import os
import shutil
import tempfile
import zipfile
from contextlib import suppress
from functools import cache
from pathlib import Path
from unittest import mock

from packaging.utils import canonicalize_name

from tests.support.binaries import module
from tests.support.wheels import make_wheel
from tms_wheelkit.builder.diagnose.log import first_error
from tms_wheelkit.builder.source.project import read_project
from tms_wheelkit.builder.source.switches import likely_switches
from tms_wheelkit.ci.suggest_settings import suggest_settings
from tms_wheelkit.cuda.fatbin import HeaderSpotter, containers_of, read_containers
from tms_wheelkit.cuda.prune import prune
from tms_wheelkit.elf.image import BytesSource, MalformedFileError
from tms_wheelkit.errors import InputError, NetworkError, SettingsError
from tms_wheelkit.index.config import read_sources
from tms_wheelkit.index.model import Platform, group_by_version
from tms_wheelkit.index.pages import parse_page
from tms_wheelkit.platforms import PythonVersion
from tms_wheelkit.publish.front_page import render_front_page
from tms_wheelkit.publish.pages import render_installer_pages
from tms_wheelkit.publish.state import STATE_FILE, encode_state, read_state, sorted_wheels
from tms_wheelkit.repair import sbom
from tms_wheelkit.repair.run import repair_wheels
from tms_wheelkit.scan.run import scan_source
from tms_wheelkit.sdist import open_sdist
from tms_wheelkit.settings.keys import Settings
from tms_wheelkit.settings.sources import read_toml, with_project_settings
from tms_wheelkit.verify.environment.requirement_files import read_requirement_files
from tms_wheelkit.verify.run import verify_wheels
from tms_wheelkit.wheel.contents import read_binary
from tms_wheelkit.wheel.read import read_members, read_wheel

SEPARATOR = b"\n--\n"
_FOLDER = Path(tempfile.mkdtemp(prefix="wheelkit-fuzz-"))
atexit.register(shutil.rmtree, _FOLDER, ignore_errors=True)
_SPARK = Platform("aarch64", PythonVersion(12))
_H100 = Settings(keep_gpu="h100").keep_gpu


def _saved(target: str, data: bytes, *names: str) -> Path:
    """A folder in which each name has its part of the data."""
    (folder := _FOLDER / target).mkdir(exist_ok=True)
    parts = data.split(SEPARATOR, len(names) - 1) + [b""] * len(names)
    for name, part in zip(names, parts, strict=False):
        (folder / name).write_bytes(part)
    return folder


def zip_file(data: bytes) -> None:
    path = _FOLDER / "demo-1.0-py3-none-any.whl"
    path.write_bytes(data)
    with suppress(InputError):
        inventory = read_wheel(path, jobs=1)
        ours = {member.name: content for member, content in read_members(inventory, inventory.members)}
        if not any(defect.fatal for defect in inventory.defects):
            # What we pass, pip's ZIP reader must read the same way.
            with zipfile.ZipFile(path) as archive:
                assert ours == {name: archive.read(name) for name in archive.namelist() if name[-1] != "/"}


def dist_info(data: bytes) -> None:
    """METADATA, WHEEL and RECORD in a sound ZIP: in `zip_file`, the CRC shields their parsers."""
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as archive:
        archive.writestr("demo/__init__.py", "")
        for name, content in zip(("METADATA", "WHEEL", "RECORD"), data.split(SEPARATOR), strict=False):
            archive.writestr(f"demo-1.0.dist-info/{name}", content)
    zip_file(buffer.getvalue())


def package(data: bytes) -> None:
    """What the checks and repair's plan read in a sound wheel, beyond what `read_wheel` does."""
    init, headers, entry_points, provenance = (*data.split(SEPARATOR, 3), b"", b"", b"")[:4]
    files = {
        "demo/__init__.py": init,
        "demo/_C.so": _module(),
        "demo-1.0.dist-info/entry_points.txt": entry_points,
        f"demo-1.0.dist-info/{sbom.FILE}": provenance,
    }
    wheel = make_wheel(_FOLDER, files, headers=headers.decode(errors="replace").splitlines(), standard="2.4")
    plan = Settings(offline=True, no_index=True, jobs=1, dry_run=True, link_mode="preload")
    for report in (verify_wheels(wheel, plan), repair_wheels([wheel], plan)):
        assert all(finding.fix for finding in report.findings if finding.severity == "error")


@cache
def _module() -> bytes:
    return module(needs=["libcudart.so.13", "libc10.so", "libother.so.1"]).read_bytes()


def elf(data: bytes) -> None:
    facts, _, _ = read_binary(BytesSource(data))
    assert (facts is not None) == data.startswith(b"\x7fELF")
    if facts and facts.is_dynamic and not facts.defects:
        assert facts.segments
        file = _saved("elf", data, "k.so") / "k.so"
        with suppress(MalformedFileError):
            prune(file, _H100)
        assert file.stat().st_size == len(data)


def fatbin(data: bytes) -> None:
    with suppress(MalformedFileError):
        found = list(read_containers(BytesSource(data), 0, len(data)))
        assert sum(code.size for container in found for code in container.fatbin) <= len(data)
    spotter, step = HeaderSpotter(), 64 + len(data) // 3
    excerpts = [e for at in range(0, len(data), step) for e in spotter.excerpts(data[at : at + step])]
    assert excerpts == sorted(excerpts)
    with suppress(MalformedFileError):
        assert containers_of(BytesSource(data), spotter.starts) == containers_of(BytesSource(data))
    assert all(data.startswith(excerpt, offset) for offset, excerpt in excerpts)


def sdist(data: bytes) -> None:
    with suppress(InputError), open_sdist(_saved("sdist", data, "demo.tar") / "demo.tar") as members:
        for member in members:
            assert not member.name.startswith("/") and ".." not in member.name.split("/")
            if member.kind == "file":
                with member.open() as content:
                    content.read(1 << 20)


def c_source(data: bytes) -> None:
    report = scan_source(_saved("c", data, "kernel.cu", "simd.h"), Settings())
    assert all(finding.fix for finding in report.findings)


def build_files(data: bytes) -> None:
    folder = _saved("build", data, "setup.py", "CMakeLists.txt", "Makefile", "meson.options", "meson.build")
    scan_source(folder, Settings())
    likely_switches(folder)
    read_project(folder)
    with suppress(SettingsError):
        list(suggest_settings(folder, {}))


def settings(data: bytes) -> None:
    folder = _saved("settings", data, "pyproject.toml")
    for read in (
        lambda: with_project_settings(Settings(), folder),
        lambda: read_project(folder),
        lambda: list(suggest_settings(folder, read_toml(folder / "pyproject.toml"))),
    ):
        with suppress(InputError, SettingsError):
            read()


def requirements(data: bytes) -> None:
    for name in ("requirements.txt", "pylock.toml"):
        with suppress(InputError, SettingsError):
            read_requirement_files([_saved("requirements", data, name) / name]).for_platform(_SPARK)


def installer_config(data: bytes) -> None:
    folder = _saved("config", data, "pip.conf", "uv.toml", "pyproject.toml")
    variables = {"PIP_CONFIG_FILE": str(folder / "pip.conf")}
    with mock.patch.dict(os.environ, variables, clear=True), suppress(SettingsError):
        read_sources(Settings(), folder)


def index_page(data: bytes) -> None:
    for content_type in ("text/html", "application/json"):
        with suppress(NetworkError):
            rows = parse_page(data, "https://example.invalid/simple/demo/", content_type)
            assert all(row[1].startswith(("https://", "http://")) for row in rows)
            group_by_version(canonicalize_name("demo"), rows)


def site(data: bytes) -> None:
    try:
        wheels = sorted_wheels(read_state(_saved("site", data, STATE_FILE)))
    except (InputError, SettingsError):
        return
    assert read_state(_saved("site", encode_state(wheels), STATE_FILE)) == wheels
    for page in (render_front_page(wheels), *render_installer_pages(wheels).values()):
        assert "<injected" not in page


def build_log(data: bytes) -> None:
    line, _ = first_error(_saved("log", data, "build.log") / "build.log")
    assert len(line) < 1000


TARGETS = {
    "zip": zip_file,
    "dist-info": dist_info,
    "package": package,
    "elf": elf,
    "fatbin": fatbin,
    "sdist": sdist,
    "c": c_source,
    "build-files": build_files,
    "settings": settings,
    "requirements": requirements,
    "installer-config": installer_config,
    "index-page": index_page,
    "site": site,
    "build-log": build_log,
}
