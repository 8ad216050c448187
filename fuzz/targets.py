"""What each fuzzer runs. A target may return or meet one of our own errors; any other exception is a bug."""

import atexit
import io
import os
import shutil
import tempfile
import zipfile
from contextlib import chdir, suppress
from functools import cache
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name
from packaging.version import Version

from tests.support.binaries import module
from tests.support.projects import snapshot
from tests.support.wheels import make_wheel
from tms_wheelkit import urls
from tms_wheelkit.builder.compile.driver import arguments, headers, key, passes
from tms_wheelkit.builder.compile.driver.compiler import ProgramResult, RealCompiler
from tms_wheelkit.builder.compile.driver.gcc_flags import rewrite_for_gcc
from tms_wheelkit.builder.compile.driver.nvcc_flags import rewrite_for_nvcc
from tms_wheelkit.builder.compile.driver.paths import with_stable_paths
from tms_wheelkit.builder.compile.driver.settings import DriverSettings
from tms_wheelkit.builder.compile.objects import ObjectsDirectory
from tms_wheelkit.builder.compile.other_compilers import _compilers_of
from tms_wheelkit.builder.diagnose.log import build_error, first_error
from tms_wheelkit.builder.job import Job
from tms_wheelkit.builder.source.git_url import _GitUrl
from tms_wheelkit.builder.source.leftovers import WHEELHOUSE_RECORD
from tms_wheelkit.builder.source.nvidia_packages import packages_in_failure, packages_in_source
from tms_wheelkit.builder.source.patches import apply_patches, read_patch
from tms_wheelkit.builder.source.project import read_project
from tms_wheelkit.builder.source.recipes import find_recipe
from tms_wheelkit.builder.source.switches import force_build_switches, likely_switches, turns_cuda_off
from tms_wheelkit.builder.stack.wheelhouse import Wheelhouse
from tms_wheelkit.ci.suggest_settings import suggest_settings
from tms_wheelkit.cuda.fatbin import HeaderSpotter, containers_of, read_containers
from tms_wheelkit.cuda.prune import prune
from tms_wheelkit.cuda.versions import DEFAULT_CUDA
from tms_wheelkit.elf.image import BytesSource, MalformedFileError
from tms_wheelkit.elf.leading_exports import leading_exports
from tms_wheelkit.errors import InputError, NetworkError, SettingsError
from tms_wheelkit.files import sha256_of
from tms_wheelkit.index.config import read_sources
from tms_wheelkit.index.contents import parse_requirement
from tms_wheelkit.index.model import Platform, group_by_version
from tms_wheelkit.index.pages import parse_page
from tms_wheelkit.platforms import PythonVersion
from tms_wheelkit.publish.front_page import render_front_page
from tms_wheelkit.publish.pages import render_installer_pages
from tms_wheelkit.publish.state import STATE_FILE, encode_state, read_state, sorted_wheels
from tms_wheelkit.repair import sbom
from tms_wheelkit.repair.run import repair_wheels
from tms_wheelkit.scan import x86
from tms_wheelkit.scan.cuda_source import builds_with_torch, find_cuda_file, source_files
from tms_wheelkit.scan.run import scan_source
from tms_wheelkit.sdist import open_sdist
from tms_wheelkit.settings.keys import Settings
from tms_wheelkit.settings.machine_file import read_machine, with_machine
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
_JOB = Job("aarch64", DEFAULT_CUDA, PythonVersion(12))
_DRIVER = DriverSettings(
    source=str(_FOLDER),
    cuda_home="/cuda",
    mcpu="grace",
    x86_flags=x86.FLAG,
    gpus=("90", "103"),
    ptx=("103",),
    is_cuda_13=True,
    host_compiler="gcc",
)


def _saved(target: str, data: bytes, *names: str) -> Path:
    """A folder in which each name has its part of the data."""
    (folder := _FOLDER / target).mkdir(exist_ok=True)
    parts = data.split(SEPARATOR, len(names) - 1) + [b""] * len(names)
    for name, part in zip(names, parts, strict=False):
        (folder / name).write_bytes(part)
    return folder


def _emptied(name: str) -> Path:
    """A folder with nothing left in it from the input before."""
    shutil.rmtree(_FOLDER / name, ignore_errors=True)
    (_FOLDER / name).mkdir()
    return _FOLDER / name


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
    init, fields, entry_points, provenance = (*data.split(SEPARATOR, 3), b"", b"", b"")[:4]
    files = {
        "demo/__init__.py": init,
        "demo/_C.so": _module(),
        "demo-1.0.dist-info/entry_points.txt": entry_points,
        f"demo-1.0.dist-info/{sbom.FILE}": provenance,
    }
    wheel = make_wheel(_FOLDER, files, headers=fields.decode(errors="replace").splitlines(), standard="2.4")
    plan = Settings(offline=True, no_index=True, jobs=1, dry_run=True, link_mode="preload")
    for report in (verify_wheels(wheel, plan), repair_wheels([wheel], plan)):
        assert all(finding.fix for finding in report.findings if finding.severity == "error")


@cache
def _module() -> bytes:
    return module(needs=["libcudart.so.13", "libc10.so", "libother.so.1"]).read_bytes()


def elf(data: bytes) -> None:
    facts, _, _ = read_binary(BytesSource(data))
    assert (facts is not None) == data.startswith(b"\x7fELF")
    with (_saved("comment", data, "k.so") / "k.so").open("rb") as saved:
        assert all(_compilers_of(saved))
    assert leading_exports(data[: len(data) // 2]) in (None, leading_exports(data))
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
    names = ("setup.py", "CMakeLists.txt", "Makefile", "meson.options", "meson.build", "PKG-INFO", "k.cpp")
    folder = _saved("build", data, *names)
    # The switches of make and CMake are read only in a project that names these tools.
    (folder / "pyproject.toml").write_text("# make, cmake")
    scan_source(folder, Settings())
    switches = likely_switches(folder)
    for switch in switches + force_build_switches(folder):
        assert switch.name in str(switch).replace("'\"'\"'", "'")
        assert switch.kind == "argument" or not turns_cuda_off(switch.name, switch.value, switches)
    project = read_project(folder)
    assert all(map(parse_requirement, project.with_undeclared(["torch"]).build_requires))
    find_cuda_file(folder)
    builds_with_torch(folder)
    packages_in_source(source_files(folder), _JOB)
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


@mock.patch.dict(urls._remembered)
@mock.patch.dict(os.environ, {"PIP_CONFIG_FILE": os.devnull, "PIP_CONSTRAINT": ""})
def requirements(data: bytes) -> None:
    """The same bytes under each name that -r knows, with the extra gpu and the group dev if they are named."""
    extras = ["gpu"] if b"gpu" in data else []
    groups = ["dev"] if b"dev" in data else []
    for name in ("requirements.txt", "pylock.toml", "pyproject.toml", "uv.lock", "poetry.lock"):
        file = _saved(name, data, name) / name
        selection = () if name == "requirements.txt" else (extras, groups)
        with suppress(InputError, SettingsError):
            wanted = read_requirement_files([file], *selection)
            assert name != "poetry.lock"
            here = wanted.for_platform(_SPARK)
            assert all(line.reason for line in here.unchecked)
            # Each package is either checked or listed as unchecked.
            for lock in wanted.locks:
                everywhere = [package for package in lock.content.packages if not package.marker]
                assert len(here.lines) + len(here.unchecked) >= len(everywhere)
            if wanted.projects and not wanted.unchecked:
                project = read_toml(file).get("project", {})
                declared = {Requirement(text).name for text in project.get("dependencies", ())}
                found = {str(project.get("name")), *(line.requirement.name for line in wanted.lines)}
                assert set(map(canonicalize_name, declared)) <= set(map(canonicalize_name, found))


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
    for name, page in {"index.html": render_front_page(wheels), **render_installer_pages(wheels)}.items():
        assert name.endswith(".json") or "<injected" not in page


def compiler(data: bytes) -> None:
    """A command, a word to a line, and its options files a and b. The whole input is also a compiler's output."""
    folder = _saved("compiler", data, "command", "a", "b")
    words = os.fsdecode((folder / "command").read_bytes()).replace("\0", "\n").split("\n")
    with chdir(folder), mock.patch.object(arguments, "DRIVER_DIR", str(_emptied("driver"))):
        for syntax, rewrite in ((arguments.GCC, rewrite_for_gcc), (arguments.NVCC, rewrite_for_nvcc)):
            try:
                assert arguments.parse(words, syntax).words == words
                command = arguments.parse_with_options_files(words, syntax)
            except arguments.InvalidCommand:
                continue
            rewritten = with_stable_paths(rewrite(command, _DRIVER), _DRIVER)
            assert rewritten.values("-D", "-U", "-l", "-o") == command.values("-D", "-U", "-l", "-o")
            assert len(rewritten.values(arguments.INPUT)) == len(command.values(arguments.INPUT))
            # The compiler must get the command that the cache key was made from.
            as_run = arguments.parse_with_options_files(rewritten.to_argv(), syntax)
            assert as_run.arguments == rewritten.arguments
        output = _saved("output", data, "build.log") / "build.log"
        _compiler_answers(output)
    assert len(first_error(output)[0]) < 1100
    error = build_error(_JOB, output, copy=folder)
    assert "\n" not in str(error) and error.fix
    packages_in_failure(data.decode(errors="replace"), _JOB)


def _compiler_answers(file: Path) -> None:
    """Read a file as a dependency file, a dry run, preprocessed text and a header."""
    data = file.read_bytes()
    text = os.fsdecode(data)
    assert all(key._read_dependency_file(str(file)))
    real = RealCompiler("compiler", "compiler", first_flags=[], environment={})
    with mock.patch.object(RealCompiler, "run", return_value=ProgramResult(0, stdout=b"", stderr=data)):
        key._nvcc_plan(real, arguments.parse(["-c", "k.cu"], arguments.NVCC))
        with suppress(passes.Uncacheable):
            passes._gcc_plan(real, arguments.parse(["-c", "k.c"], arguments.GCC))
    with suppress(passes.Uncacheable):
        passes._describe_pass([], data, [], _DRIVER)
    with suppress(headers.UnknownLookup):
        passes._search_directories(text)
    with suppress(headers.UnknownLookup):
        headers.has_include_names([data.decode("latin-1")])


@mock.patch.dict(urls._remembered)
def build_inputs(data: bytes) -> None:
    """The same bytes as each of the files and URLs that `build` takes beside a project."""
    file = _saved("inputs", data, "input") / "input"
    for read in (_recipes, _machine, _patch, _wheelhouse_record, _objects, _git_url):
        with suppress(InputError, SettingsError):
            read(file)


def _recipes(file: Path) -> None:
    recipe = find_recipe("deepspeed", Version("1.0"), Settings(recipes=[file]))
    assert all(map(parse_requirement, recipe.settings.build_requires))
    recipe.as_defaults(Settings(), in_container=False)


def _machine(file: Path) -> None:
    target = with_machine(Settings(machine=file))
    assert len(target.arch) == 1  # with none, the result would be for this machine
    assert all(isinstance(name, str) for name in read_machine(file).libraries or ())


def _patch(file: Path) -> None:
    """A patch changes nothing outside the project, and nothing at all unless its hunks fit."""
    project = _emptied("patched") / "demo"
    project.mkdir()
    (project / "a.c").write_text("one\ntwo\n")
    before = snapshot(project)
    try:
        apply_patches([read_patch(file)], project, project, date=0)
    except InputError as error:
        assert snapshot(project) == before or error.message.startswith("git cannot write")
    assert list(project.parent.iterdir()) == [project]


def _wheelhouse_record(file: Path) -> None:
    """No record has a file removed that lies outside the directory, or whose hash it does not give."""
    outer = _emptied("stack")
    folder = outer / "wheelhouse"
    folder.mkdir()
    shutil.copy(file, folder / WHEELHOUSE_RECORD)
    (folder / "old.whl").touch()
    (outer / "old.whl").touch()
    (folder / "own.whl").write_text("the user's")
    index = SimpleNamespace(content_hash=lambda each: sha256_of(urls.local_path(each.url)))
    wheelhouse = Wheelhouse(folder, [], index)
    wheelhouse.find_built_wheel("key", Version("2.11"))
    assert all(map(parse_requirement, wheelhouse.undeclared_requirements("old.whl")))
    wheelhouse.write_locked_file("", wheels=())
    assert (outer / "old.whl").exists() and (folder / "own.whl").exists()


def _objects(file: Path) -> None:
    """A result of --objects reads back as it was saved. A file that the input's first line names is passed over."""
    folder, content = _emptied("objects"), file.read_bytes()
    first = ObjectsDirectory.load(folder, _emptied("first") / "storage")
    (first.storage / ("k" * 20)).write_bytes(content)
    first.save()
    name = os.fsdecode(content.partition(b"\n")[0][:200].translate(None, b"/\0"))
    (folder / f"{name}.compiled").write_bytes(b"not " + content)
    second = ObjectsDirectory.load(folder, _emptied("second") / "storage")
    assert [entry.read_bytes() for entry in second.storage.iterdir()] == [content]


def _git_url(file: Path) -> None:
    """What follows git+ gives no name that git could take for an option or a path. Nothing is fetched."""
    url = _GitUrl.parse(os.fsdecode(file.read_bytes()).partition("\n")[0])
    assert not url.ref.startswith("-") and not url.origin.startswith("-") and str(url)
    assert "/" not in url.folder_name and url.folder_name not in ("", ".", "..")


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
    "compiler": compiler,
    "build-inputs": build_inputs,
}
