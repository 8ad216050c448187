"""The real load: a true install, and the target's own ld.so and Python."""

import threading
from pathlib import Path

import pytest

from tests.support.binaries import library, program
from tests.support.installing import load, run_python
from tests.support.wheels import make_wheel
from tms_wheelkit.index.model import Platform
from tms_wheelkit.platforms import ARCHES, PythonVersion
from tms_wheelkit.runtime.load import installed
from tms_wheelkit.session import open_session
from tms_wheelkit.settings.keys import Settings

CALLS_DRIVER = """
int cuInit(int);
int start(void) { return cuInit(0); }
"""
CALLS_ANSWER = "int answer(void); int main(void) { return answer(); }"
ON_LOAD = (
    "#include <stdlib.h>\n#include <unistd.h>\n__attribute__((constructor)) static void init(void) { %s }"
)


@pytest.fixture(scope="module", params=ARCHES)
def installation(request, tmp_path_factory):
    arch, folder = request.param, tmp_path_factory.mktemp("a directory [1]")

    def lib(soname=None, **options):
        return library(soname, arch=arch, **options)

    def versioned(version):
        (script := folder / version).write_text(f"{version} {{ global: *; }};")
        return lib("libversioned.so", flags=(f"-Wl,--version-script={script}",))

    tag = f"py3-none-manylinux_2_28_{arch}"
    provided, sibling = lib("libprovided.so.1"), lib("libsibling.so")
    caller = program(source=CALLS_ANSWER, needs=[versioned("V2")], runpath="$ORIGIN", arch=arch)
    index = folder / "index"
    make_wheel(index, {"provider/lib/libprovided.so.1": provided}, name="provider", tag=tag)
    make_wheel(index, {"optional.py": ""}, name="optional", tag="py3-none-any")
    files = {
        "demo/__init__.py": "def main():\n    import platform\n    print('script on', platform.machine())\n",
        "demo/libgood.so": lib(needs=[provided, sibling], runpath="$ORIGIN:$ORIGIN/../provider/lib"),
        "demo/libsibling.so": sibling,
        "demo/liblost.so": lib(needs=[sibling]),
        "demo/libdriver.so": lib(source=CALLS_DRIVER, needs=["libcuda.so.1"]),
        "demo/libunbound.so": lib(source="int cudaFree(void *); int f(void) { return cudaFree(0); }",
                                  needs=["libcuda.so.1"], flags=("-Wl,-z,lazy",)),
        "demo/libcrash.so": lib(source=ON_LOAD % "abort();"),
        "demo/libexit.so": lib(source=ON_LOAD % "_exit(0);"),
        "demo/libhang.so": lib(source=ON_LOAD % "sleep(600);"),
        "demo/tool": program(needs=[sibling], runpath="$ORIGIN", arch=arch),
        "demo/lost-tool": program(needs=[sibling], arch=arch),
        "demo/right/tool": caller,
        "demo/right/libversioned.so": versioned("V2"),
        "demo/wrong/tool": caller,
        "demo/wrong/libversioned.so": versioned("V1"),
        "demo-1.0.dist-info/entry_points.txt": "[console_scripts]\ndemo-script = demo:main\n",
    }  # fmt: skip
    requires = ["provider", "absent", 'optional; extra == "more"', 'windows; sys_platform == "win32"']
    wheel = make_wheel(folder, files, tag=tag, requires=requires, headers=["Provides-Extra: more"])
    settings = Settings(no_index=True, find_links=str(index))
    with (
        open_session(settings) as session,
        installed(wheel, Platform(arch, PythonVersion.running()), session) as made,
    ):
        yield made
    for thread in threading.enumerate():
        if not thread.daemon and thread is not threading.current_thread():
            thread.join(60)
    assert not made.site_packages.exists()


def test_says_which_file_each_soname_came_from(installation):
    result = load(installation, "demo/libgood.so")
    assert result.ok, result.error
    assert result.loaded["libprovided.so.1"] == installation.site_packages / "provider/lib/libprovided.so.1"
    assert result.loaded["libsibling.so"] == installation.site_packages / "demo/libsibling.so"
    assert not result.loaded_from_host


def test_each_library_loads_first_and_alone(installation):
    good, lost = load(installation, "demo/libgood.so"), load(installation, "demo/liblost.so")
    assert good.ok and not lost.ok
    assert lost.error.startswith("libsibling.so: cannot open shared object file")
    assert load(installation, "demo/libgood.so", "demo/liblost.so").ok


def test_a_library_from_the_machine_is_told_apart(installation, tmp_path):
    copy = tmp_path / "libsibling.so"
    copy.write_bytes((installation.site_packages / "demo/libsibling.so").read_bytes())
    result = load(installation, copy, "demo/liblost.so")
    assert result.ok and load(installation, copy).loaded_from_host == {"libsibling.so": copy}


def test_the_callers_library_path_masks_nothing(installation, monkeypatch):
    monkeypatch.setenv("LD_LIBRARY_PATH", str(installation.site_packages / "demo"))
    assert not load(installation, "demo/liblost.so").ok


def test_a_stub_replaces_the_driver_and_nothing_else(installation):
    result = load(installation, "demo/libdriver.so")
    assert result.ok and result.loaded["libcuda.so.1"].parent == installation.stubs
    assert not result.loaded_from_host
    assert load(installation, "demo/libunbound.so").error == "demo/libunbound.so: undefined symbol: cudaFree"


@pytest.mark.parametrize(
    ("name", "timeout", "said"),
    [("crash", 120, "Aborted"), ("exit", 120, "exit 0"), ("hang", 1, "did not end")],
)
def test_a_crash_or_a_hang_is_a_failed_load(installation, monkeypatch, name, timeout, said):
    monkeypatch.setattr("tms_wheelkit.runtime.load.LOAD_TIMEOUT_SECONDS", timeout)
    result = load(installation, f"demo/lib{name}.so")
    assert not result.ok and said in result.error


def test_a_program_is_resolved(installation):
    result = installation.load_program("demo/tool")
    assert result.ok and result.loaded["libsibling.so"] == installation.site_packages / "demo/libsibling.so"
    assert "libsibling.so" in installation.load_program("demo/lost-tool").error


def test_a_program_needs_its_symbol_versions(installation):
    assert installation.load_program("demo/right/tool").ok
    assert installation.load_program("demo/wrong/tool").error == (
        "demo/wrong/libversioned.so: version `V2' not found (required by demo/wrong/tool)"
    )


def test_only_requirements_in_force_are_installed(installation):
    assert [problem.name for problem in installation.not_installed] == ["absent"]
    assert run_python(installation, "import provider, demo").returncode == 0


def test_a_command_gets_the_targets_python_scripts_and_pip(installation, tmp_path):
    log = tmp_path / "log"
    command = 'ls -A; pwd; demo-script && ! python -c "import optional" 2>&- && pip install -q optional && python -m optional && exit $CODE'  # noqa: E501
    assert installation.run_shell_command(command, log, env={"CODE": "7"}) == 7, log.read_text()
    folder, said = log.read_text().splitlines()
    assert Path(folder) != Path.cwd()
    assert said == f"script on {installation.target.arch}"
