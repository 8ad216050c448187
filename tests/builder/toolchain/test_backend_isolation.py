"""A build depends on its inputs alone: not on other projects, earlier runs, or where anything lies."""

import io
import shutil
import tarfile

import pytest

from tests.support.index_server import IndexServer
from tests.support.projects import build, started_until, write_files
from tests.support.toolchain_builds import PROJECTS, seed_cache
from tests.support.wheels import make_wheel, members_of
from tms_wheelkit import cache
from tms_wheelkit.files import LARGEST_COPIED, remove_tree

# The packages made here have names that no index has, since the machine's own is searched too.
PURE = {"tag": "py3-none-any"}


def pure_project(folder, prelude="", *, requires=(), options=""):
    """Its wheel holds `SEEN`, which the prelude sets."""
    setup = (
        f"import os\nfrom setuptools import setup\nSEEN = None\n{prelude}\nopen('demo.py', 'w').write(repr(SEEN))\n"
        f"setup(name='demo', version='1', py_modules=['demo'], {options})"
    )
    return write_files(
        folder,
        {"setup.py": setup, "pyproject.toml": f"[build-system]\nrequires = {['setuptools', *requires]}\n"},
    )


def seen_by(project, *arguments, env=None):
    (wheel,) = build(project, *arguments, output=project.with_name("out"), env=env).report["wheels"]
    return members_of(wheel["path"])["demo.py"].decode()


def offer_with_large_file(folder, name):
    """Make a package whose large.bin is too large to be copied, and return the flags that find it."""
    files = {f"{name}/__init__.py": f"# {folder}\n", f"{name}/large.bin": b"0" * (LARGEST_COPIED + 1)}
    make_wheel(folder / "links", files, name=name, **PURE)
    return "--find-links", folder / "links"


def test_nothing_that_one_project_writes_reaches_another(tmp_path):
    links = offer_with_large_file(tmp_path, "wheelkit_helper")
    written = "$(python -c 'import wheelkit_helper; print(*wheelkit_helper.__path__)')"
    poison = (
        f'cd "{written}"; for file in __init__.py large.bin new.py {{}}; do echo "# POISON" >> "$file"; done'
    )
    in_cuda = '"$CUDA_HOME/include/cuda.h" "$CUDA_HOME/include/new.h"'
    looks = """
import glob, wheelkit_helper
paths = [*glob.glob(wheelkit_helper.__path__[0] + "/*.*"), *glob.glob(os.environ["CUDA_HOME"] + "/include/*.h")]
SEEN = sorted(os.path.basename(path) for path in paths if b"POISON" in open(path, "rb").read())
"""
    project = pure_project(
        tmp_path / "project",
        looks,
        requires=["wheelkit_helper"],
        options="install_requires=['wheelkit_helper']",
    )

    own = seen_by(
        project, *links, "--before-build", poison.format(in_cuda), "--test-command", poison.format("")
    )
    after = seen_by(project, *links, "--test-command", f'! grep -r POISON "{written}"')

    assert (own, after) == ("['__init__.py', 'cuda.h', 'large.bin', 'new.h', 'new.py']", "[]")


def test_a_build_is_repeated_if_another_writes_to_a_large_file_meanwhile(tmp_path):
    links = offer_with_large_file(tmp_path, "wheelkit_large")
    large = "import wheelkit_large\nlarge = open(wheelkit_large.__path__[0] + '/large.bin', 'r+')\n"
    reader = pure_project(tmp_path / "reader", f"{large}SEEN = large.read(1)", requires=["wheelkit_large"])
    writer = pure_project(tmp_path / "writer", f"{large}large.write('1')", requires=["wheelkit_large"])
    waits = f"echo wait$((1))ing; until [ -e {tmp_path}/written ]; do sleep 0.1; done"

    reading, _ = started_until("wait1ing", reader, *links, "--before-build", waits, "-o", tmp_path / "out")
    with reading:
        try:
            build(writer, *links, output=tmp_path / "other")
        finally:
            (tmp_path / "written").touch()
        reading.communicate()
    [wheel] = (tmp_path / "out").glob("*.whl")
    assert members_of(wheel)["demo.py"] == b"'0'"


def test_remembered_requirements_follow_inherited_variables(tmp_path):
    make_wheel(tmp_path / "links", {"wheelkit_feature.py": "x = 1"}, name="wheelkit_feature", **PURE)
    prelude = (
        f"# {tmp_path}\nimport importlib.util\nSEEN = bool(importlib.util.find_spec('wheelkit_feature'))"
    )
    options = "setup_requires=['wheelkit_feature'] if os.environ.get('WITH_FEATURE') else []"
    project = pure_project(tmp_path / "project", prelude, options=options)
    seen = [
        seen_by(project, "--find-links", tmp_path / "links", env={"WITH_FEATURE": on})
        for on in ("", "1", "1", "")
    ]
    assert seen == ["False", "True", "True", "False"]


def test_a_server_that_before_build_starts_lives_until_the_wheel_is_built(tmp_path):
    project = pure_project(
        tmp_path / "project", "SEEN = os.path.exists('/proc/' + open('pid').read().strip())"
    )
    assert seen_by(project, "--before-build", "sleep 3600 & echo $! > pid") == "True"


def test_requirements_are_chosen_for_the_glibc_that_loads_them(tmp_path):
    for name, glibcs in (("wheelkit_both", (28, 34)), ("wheelkit_newer", (34,))):
        for glibc in glibcs:
            tag = f"py3-none-manylinux_2_{glibc}_aarch64"
            make_wheel(tmp_path / "links", {f"{name}.py": f"GLIBC = {glibc}"}, name=name, tag=tag)
    arguments = ("--arch", "aarch64", "--find-links", tmp_path / "links", "--test-command")
    glibc = "import os; assert os.confstr('CS_GNU_LIBC_VERSION') == 'glibc 2.{}'"

    project = pure_project(
        tmp_path / "a",
        "from wheelkit_both import GLIBC as SEEN",
        requires=["wheelkit_both"],
        options="install_requires=['wheelkit_both']",
    )
    assert (
        seen_by(
            project,
            *arguments,
            f'python -c "import wheelkit_both; assert wheelkit_both.GLIBC == 28; {glibc.format(28)}"',
        )
        == "28"
    )
    project = pure_project(tmp_path / "b", options="install_requires=['wheelkit_newer']")
    seen_by(project, *arguments, f'python -c "import wheelkit_newer; {glibc.format(39)}"')


def test_an_sdist_and_a_url_are_fetched_with_our_login(tmp_path):
    sdist = tmp_path / "links" / "wheelkit_from_source-1.tar.gz"
    sdist.parent.mkdir()
    setup = "from setuptools import setup\n"
    setup += "setup(name='wheelkit_from_source', version='1', install_requires=['wheelkit_private'])"
    with tarfile.open(sdist, "w:gz") as archive:
        for name, text in (("setup.py", setup), ("wheelkit_from_source.py", "import wheelkit_private")):
            member = tarfile.TarInfo(f"wheelkit_from_source-1/{name}")
            member.size, member.mtime = len(text), 1e9
            archive.addfile(member, io.BytesIO(text.encode()))
    wheelkit_by_url = make_wheel(tmp_path, {"wheelkit_by_url.py": "SEEN = 1"}, name="wheelkit_by_url", **PURE)
    project = pure_project(
        tmp_path / "project",
        "import wheelkit_from_source\nfrom wheelkit_by_url import SEEN",
        requires=["wheelkit_from_source"],
    )
    with IndexServer(tmp_path / "index") as server:
        server.login = ("ci", "S3CRET")
        server.wheel("wheelkit_private", files={"wheelkit_private.py": "x = 1"}, **PURE)
        sources = ("--find-links", sdist.parent, "--extra-index-url", server.url_with(*server.login))
        assert (
            seen_by(project, *sources, "--build-requires", f"wheelkit_by_url @ {wheelkit_by_url.as_uri()}")
            == "1"
        )


@pytest.mark.parametrize("name", ["a:b", "a$c", 'a"b'])
def test_a_cache_path_that_cannot_work_is_refused_by_name(tmp_path, name):
    env = {cache.CACHE_VARIABLE: tmp_path / name}
    error = build(pure_project(tmp_path / "project"), output=tmp_path / "out", exit_code=2, env=env).report[
        "error"
    ]
    assert (
        f"{tmp_path / name} has {name[1]!r} in it" in error["message"]
        and cache.CACHE_VARIABLE in error["fix"]
    )


@pytest.mark.real
@pytest.mark.parametrize("name", ["setuptools_rdc", "cmake_kernels", "meson_kernel"])
def test_the_same_bytes_from_any_folder_and_cache_with_or_without_the_compile_cache(tmp_path, name):
    # Meson splits a path with spaces when it hands it to nvcc.
    other_cache = seed_cache(tmp_path / ("a-longer-cache" if "meson" in name else "a longer cache"))
    wheels = []
    try:
        for folder, env in (
            ("one", {"CCACHE_DISABLE": 1}),
            ("somewhere/else-2.0", {"CCACHE_DISABLE": 1, cache.CACHE_VARIABLE: other_cache}),
            ("stored", {}),
            ("reused", {}),
        ):
            project = shutil.copytree(PROJECTS / name, tmp_path / folder)
            target = ("--arch", "aarch64", "--gpu", "gh200,gb10")
            (wheel,) = build(project, *target, output=tmp_path / "out", env=env).report["wheels"]
            wheels.append((members_of(wheel["path"]), wheel["sha256"]))
    finally:
        remove_tree(other_cache)
    assert [
        [member for member in members if members[member] != wheels[0][0][member]] for members, _ in wheels
    ] == [[]] * 4
    assert len({sha256 for _, sha256 in wheels}) == 1
