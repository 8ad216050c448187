"""The promises of a build, whichever backend makes it."""

import json
import os
import re
import shlex
import shutil
import signal
import subprocess
from pathlib import Path

import pytest

from tests.support import engine, images
from tests.support.cli import COMMAND, on_a_terminal, run_cli
from tests.support.index_server import IndexServer
from tests.support.long_compiles import many_files, only_wheel, salt
from tests.support.processes import is_running
from tests.support.projects import MODULE, snapshot, started_until, wheels_in, write_files
from tests.support.wheels import make_wheel, members_of
from tms_wheelkit.files import remove_tree, sha256_of
from tms_wheelkit.runtime.installer import FIXED_DATE

SETUP = """
import os, subprocess
from setuptools import Extension, setup
{prelude}
module = Extension("_C", ["module.c"], [os.environ["CUDA_HOME"] + "/include"], extra_objects={objects})
setup(name="tiny", version="1.0", ext_modules=[module])
"""
# In a container, setup.py also runs to be asked for its requirements.
COMPILE_KERNEL = """
import subprocess, sys
if "bdist_wheel" in sys.argv:
    subprocess.run("nvcc -c -Xcompiler -fPIC k.cu -o k.o", shell=True, check=True)
"""
KERNEL = """
namespace { __global__ void kernel(const char **out) { *out = __FILE__; } }
extern "C" void launch(const char **out) { kernel<<<1, 1>>>(out); }
"""


class Backend:
    def __init__(self, arguments, variables):
        self.arguments = [*arguments, "--python", images.PYTHON, "--gpu", "h100", "--format", "json"]
        self.variables = variables | {"TMS_WHEELKIT_IGNORE": "no-gpu-code"}  # most projects here are plain C

    def build(self, project, *arguments, exit_code=0, env=None):
        output = project.with_name(f"{project.name} wheels")
        result = run_cli(
            "build", project, "-o", output, *self.arguments, *arguments, env=self.variables | (env or {})
        )
        assert result.returncode == exit_code, result.stderr[-3000:] + result.stdout
        result.output, result.report = output, result.json()
        result.wheel = next((Path(wheel["path"]) for wheel in result.report["wheels"]), None)
        return result


@pytest.fixture(scope="module", params=["toolchain", "container"])
def backend(request):
    if request.param == "toolchain":
        return Backend([], {})
    return Backend(
        ["--image", request.getfixturevalue("plain_image")], request.getfixturevalue("podman").variables
    )


slow_in_a_container = pytest.mark.parametrize(
    "backend", ["toolchain", pytest.param("container", marks=pytest.mark.real)], indirect=True
)


def with_no_cache(tmp_path):
    """As on a machine that has compiled nothing."""
    return "--env", f"CCACHE_DIR={tmp_path / salt()}"


def project_in(folder, code="", *, prelude="", objects=(), requires=()):
    pyproject = f"[build-system]\nrequires = {['setuptools', *requires]}\n"
    setup = SETUP.format(prelude=prelude, objects=list(objects))
    return write_files(folder, {"setup.py": setup, "pyproject.toml": pyproject, "module.c": MODULE + code})


def test_a_retry_starts_from_a_fresh_copy_and_each_attempt_keeps_its_log(backend, tmp_path):
    # The path in it makes this a project that no earlier run has learnt from.
    project = project_in(
        tmp_path / "tiny", "#define HEADER <nvFatbin.h>\n#include HEADER\n", prelude=f"# {tmp_path}"
    )
    before = snapshot(project)
    # Run twice on one copy, this would define the function twice.
    patch = (
        "test -x {cuda_home}/bin/nvcc && echo 'int patched(void) { return NVFATBIN_SUCCESS; }' >> module.c"
    )

    first = backend.build(project, "--before-build", patch)
    second = backend.build(project, "--before-build", patch)

    (failed_log,) = re.findall(
        r"Building again, with nvidia-nvfatbin; the last attempt's log is (.*)", first.stderr
    )
    assert "nvFatbin.h: No such file" in Path(failed_log).read_text()
    assert "Building again" not in second.stderr
    assert first.wheel.read_bytes() == second.wheel.read_bytes() and snapshot(project) == before


def test_the_same_inputs_give_the_same_bytes_and_the_sbom_names_them(backend, tmp_path):
    compile_it = (
        "subprocess.run('nvcc -c -g -lineinfo -Xcompiler -fPIC \"$PWD/k.cu\" -o k.o', shell=True, check=True)"
    )
    one = project_in(tmp_path / "one", prelude=compile_it, objects=["k.o", "-lcudart", "-lstdc++"])
    (one / "k.cu").write_text(KERNEL)
    other = Path(shutil.copytree(one, tmp_path / "elsewhere" / "another name"))
    (other / "module.c").chmod(0o600)
    for project, date in ((one, 1_100_000_000), (other, 1_200_000_000)):  # as in two clones
        os.utime(project / "k.cu", (date, date))
    flags = ("--env", "LDFLAGS=-L/usr/local/cuda/lib64")

    first = backend.build(one, *flags, env={"CCACHE_DISABLE": 1, "TZ": "UTC"})
    usual = os.umask(0o077)
    try:
        second = backend.build(other, *flags, env={"CCACHE_DISABLE": 1, "TZ": "XYZ-9"})
    finally:
        os.umask(usual)

    members = members_of(first.wheel)
    assert members == members_of(second.wheel)
    assert first.wheel.read_bytes() == second.wheel.read_bytes()
    sbom = json.dumps(json.loads(members["tiny-1.0.dist-info/sboms/tms-wheelkit.cdx.json"]))
    for said in ("gcc", "nvcc", "13.0.88", "sm_90", "setuptools"):
        assert said in sbom


@slow_in_a_container
def test_a_patch_is_built_and_recorded_and_the_hints_follow_it(backend, tmp_path):
    project = project_in(
        tmp_path / "tiny", "// here\n", prelude=f"# {tmp_path}", requires=["wheelkit_absent @ file:///absent"]
    )
    old = (project / "pyproject.toml").read_text().splitlines()[1]
    patch = tmp_path / "arm.patch"
    patch.write_text(
        f"--- a/pyproject.toml\n+++ b/pyproject.toml\n@@ -1,2 +1,2 @@\n [build-system]\n-{old}\n"
        "+requires = ['setuptools']\n"
        f"--- a/module.c\n+++ b/module.c\n@@ -4,2 +4,5 @@\n {MODULE.splitlines()[-1]}\n // here\n"
        '+#define HEADER <nvFatbin.h>\n+#include HEADER\n+const char *said = "PATCHED_ONE";\n'
    )
    flags = ("--patch", patch, "--test-command", "grep PATCHED {project}/module.c")

    first = backend.build(project, *flags).wheel.read_bytes()
    again = backend.build(project, *flags)
    assert again.wheel.read_bytes() == first and "Building again" not in again.stderr

    patch.write_text(patch.read_text().replace("ONE", "TWO"))
    other = backend.build(project, *flags)
    members = members_of(other.wheel)
    assert "Building again" in other.stderr and any(b"PATCHED_TWO" in each for each in members.values())
    assert (
        f"{sha256_of(patch)}  arm.patch".encode() in members["tiny-1.0.dist-info/sboms/tms-wheelkit.cdx.json"]
    )


def test_a_rebuilt_requirement_in_find_links_is_the_one_that_is_used_and_has_a_fixed_date(backend, tmp_path):
    prelude = (
        "import wheelkit_helper; open('said.h', 'w').write(f'const char *said = \"{wheelkit_helper.SAYS}\";')\n"
        # Which of two equal headers `#pragma once` skips goes by their dates, and so would the compile cache's key.
        f"assert os.stat(wheelkit_helper.__file__[:-2] + 'h').st_mtime == {FIXED_DATE}"
    )
    project = project_in(
        tmp_path / "tiny", '#include "said.h"', prelude=prelude, requires=["wheelkit_helper"]
    )
    for word in ("WAS_OLD", "NOW_NEW"):
        wheelkit_helper = make_wheel(
            tmp_path / "links",
            {"wheelkit_helper.py": f"SAYS = {word!r}", "wheelkit_helper.h": ""},
            name="wheelkit_helper",
            tag="py3-none-any",
        )
        os.utime(wheelkit_helper, (1e9, 1e9))
        wheel = backend.build(project, "--find-links", tmp_path / "links").wheel
        assert any(word.encode() in content for content in members_of(wheel).values())


def test_a_projects_own_sccache_is_bypassed(backend, tmp_path):
    project = project_in(tmp_path / "tiny", prelude="subprocess.run(['sccache', 'gcc', '-v'], check=True)")
    install = 'cd "$(dirname "$(command -v python)")" && echo "exit 9" > sccache && chmod +x sccache'
    backend.build(project, "--before-build", install)


def test_the_users_pin_beats_what_the_backend_asks_for(backend, tmp_path):
    own_backend = (
        "from setuptools.build_meta import build_wheel\n"
        "def get_requires_for_build_wheel(config_settings=None): return ['Wheelkit.Helper >=2']"
    )
    prelude = "import wheelkit_helper; assert wheelkit_helper.VERSION == 1"
    project = project_in(tmp_path / "tiny", prelude=prelude)
    pyproject = (project / "pyproject.toml").read_text() + 'build-backend = "own"\nbackend-path = ["."]\n'
    write_files(project, {"own.py": own_backend, "pyproject.toml": pyproject})
    files = {"wheelkit_helper.py": "VERSION = 1"}
    make_wheel(tmp_path / "links", files, name="wheelkit_helper", tag="py3-none-any")
    backend.build(project, "--find-links", tmp_path / "links", "--build-requires", "wheelkit_helper<2")


def test_the_wheel_gets_the_libraries_that_the_build_made_in_a_lib_dir(backend, tmp_path):
    def library(name, word):
        code = f'const char *{name} = "{word}";'
        return f"echo '{code}' | gcc -shared -fPIC -x c - -Wl,-soname,lib{name}.so -o made/lib{name}.so"

    objects = ["-Wl,--no-as-needed", "made/libagain.so", "made/libfirst.so"]
    project = project_in(tmp_path / "tiny", objects=objects)
    subprocess.run(f"mkdir made && {library('again', 'WAS_OLD')}", shell=True, cwd=project, check=True)
    command = f"{library('again', 'NOW_NEW')} && {library('first', 'FIRST_TIME')}"
    wheel = backend.build(project, "--lib-dir", project / "made", "--before-build", command).wheel
    found = re.findall(rb"WAS_OLD|NOW_NEW|FIRST_TIME", b"".join(members_of(wheel).values()))
    assert set(found) == {b"NOW_NEW", b"FIRST_TIME"}


@pytest.mark.parametrize("flag", ["--index-url", "--extra-index-url"])
def test_a_refused_login_is_never_passed_over_or_shown(backend, tmp_path, flag):
    with IndexServer(tmp_path / "index") as server:
        server.login = ("ci", "right")
        result = backend.build(
            project_in(tmp_path / "tiny"), flag, server.url_with("ci", "S3CRET"), exit_code=3
        )
    assert "HTTP 401" in result.report["error"]["message"]
    assert "S3CRET" not in result.stdout + result.stderr


def test_a_failed_before_build_is_named_and_its_secrets_are_not_logged(backend, tmp_path):
    command = 'echo "fetching $ADDRESS"; exit 7'
    address = "ADDRESS=https://ci:S3CRET@host.invalid/x?token=S3CRET"
    result = backend.build(
        project_in(tmp_path / "tiny"), "--before-build", command, "--env", address, exit_code=3
    )
    error = result.report["error"]
    log = Path(error["fix"].rpartition("log is ")[2]).read_text()
    assert "--before-build ended with exit status 7" in error["message"]
    assert "host.invalid/x" in log and "S3CRET" not in log + result.stdout + result.stderr


def test_the_test_command_runs_on_a_pure_wheel_and_its_children_do_not_hold_the_build(backend, tmp_path):
    setup = "from setuptools import setup; setup(name='tiny', version='1.0', py_modules=['tiny'])"
    project = write_files(tmp_path / "tiny", {"setup.py": setup, "tiny.py": ""})
    command = f"sleep 3600 & echo $! > {tmp_path}/pid; python -c 'import tiny._C'"
    result = backend.build(project, "--test-command", command, exit_code=1)
    assert [finding["check"] for finding in result.report["findings"]] == ["test-failed"]
    assert wheels_in(result.output) == ["rejected/tiny-1.0"]
    assert not is_running(int((tmp_path / "pid").read_text()))


def test_a_date_that_is_no_date_is_refused(backend, tmp_path):
    result = backend.build(project_in(tmp_path / "tiny"), env={"SOURCE_DATE_EPOCH": "today"}, exit_code=2)
    assert "SOURCE_DATE_EPOCH is 'today'" in result.report["error"]["message"]


BOTH_PASSES = """
#ifdef __CUDA_ARCH__
#include "device.h"
#else
#include "host.h"
#endif
__global__ void kernel(int *out) { *out = VALUE; }
extern "C" int value(void) { return VALUE; }
"""


def test_a_rebuild_compiles_only_what_changed(backend, tmp_path):
    objects = ["k.o", "-L/usr/local/cuda/lib64", "-lcudart"]
    project = project_in(tmp_path / "tiny", f"int {salt()};", prelude=COMPILE_KERNEL, objects=objects)
    kernel = f"{BOTH_PASSES}int {salt()};"
    write_files(project, {"k.cu": kernel, "device.h": "#define VALUE 1", "host.h": "#define VALUE 1"})

    first, again = backend.build(project), backend.build(project)
    (project / "host.h").write_text("#define VALUE 2")  # which `nvcc -E` does not show
    edited = backend.build(project)

    counts = [tuple(each.report["compiles"].values()) for each in (first, again, edited)]
    assert counts == [(2, 0), (0, 2), (1, 1)]
    assert only_wheel(first) == only_wheel(again) != only_wheel(edited)


@pytest.mark.real
def test_shards_give_the_wheel_of_one_build(backend, tmp_path):
    project = write_files(many_files(tmp_path / "project", 3, COMPILE_KERNEL), {"k.cu": KERNEL})
    compiled = []
    for number in (1, 2):
        shard = ("--shard", f"{number}/2", "--objects", tmp_path / f"objects/{number}")
        compiled.append(backend.build(project, *shard, *with_no_cache(tmp_path)).report["compiles"]["run"])
    last = backend.build(project, "--objects", tmp_path / "objects", *with_no_cache(tmp_path))
    whole = backend.build(project, *with_no_cache(tmp_path))
    assert compiled == [1, 4] and last.report["compiles"] == {"run": 0, "reused": 5}
    assert whole.report["compiles"]["run"] == 5 and only_wheel(last) == only_wheel(whole)


@slow_in_a_container
def test_the_next_run_goes_on_after_the_time_limit(backend, tmp_path):
    project = many_files(tmp_path / "project", 1)
    with (project / "setup.py").open("a") as setup:
        setup.write("import time\nif os.environ.get('WAIT') and glob.glob('build/lib*/*.so'):\n")
        setup.write("    print('is' 'Waiting', flush=True); time.sleep(600)")
    limited = (project, *backend.arguments, "--time-limit", "1h", "--env", "WAIT=1", "-o", tmp_path / "out")
    run, _ = started_until("isWaiting", *limited, env=backend.variables)
    run.send_signal(signal.SIGALRM)  # as the limit does, so that no machine is too slow for the test
    run.communicate()
    assert run.returncode == 4
    assert backend.build(project).report["compiles"] == {"run": 0, "reused": 2}


@pytest.mark.real
def test_a_recipe_is_used_and_named(backend, tmp_path):
    project = project_in(tmp_path / "tiny", prelude="assert os.environ['VKFFT_BACKEND'] == 'cuda'")
    (project / "PKG-INFO").write_text("Name: pyvkfft\nVersion: 2025.1\n")
    assert backend.build(project).report["wheels"][0]["recipe"] == "pyvkfft"


@pytest.mark.real
def test_a_terminal_shows_the_count_of_files(backend, tmp_path, monkeypatch):
    for name, value in backend.variables.items():
        monkeypatch.setenv(name, value)
    project = many_files(tmp_path / "project", 3, "os.environ['MAX_JOBS'] = '2'")
    shown = on_a_terminal("build", project, *backend.arguments, "-o", tmp_path / "out", "--jobs", "2")
    assert re.search(rb"[123] of 4 files", shown)


@pytest.mark.real
def test_a_failed_build_can_be_entered(backend, tmp_path):
    project = project_in(tmp_path / "tiny", "#error broken")
    result = backend.build(project, "--keep-build", exit_code=3)
    [script] = map(Path, shlex.split(re.search(r"compilers and Python, run (.*)", result.stderr)[1]))
    env = os.environ | backend.variables
    try:
        log = Path(result.report["error"]["fix"].rpartition("log is ")[2]).read_text()
        assert "module.c" in log.partition("as the compilers got them")[2]
        inside = "sed -i /error/d module.c && python setup.py -q build_ext -i && python -c 'import _C'"
        subprocess.run([script, "sh", "-c", inside], env=env, check=True)
    finally:
        remove_tree(script.parents[1])
        for command in re.findall(r"kept until you run (.*)", result.stderr):
            subprocess.run(command.split(), env=env, check=True)


X86_MODULE = """
#include <emmintrin.h>
int twice(int x) { return _mm_cvtsi128_si32(_mm_add_epi32(_mm_set1_epi32(x), _mm_set1_epi32(x))); }
#ifndef __ARM_FEATURE_DOTPROD
#error not for that CPU
#endif
"""


@pytest.mark.real
@pytest.mark.parametrize("in_container", [False, True])
def test_x86_code_is_translated_for_the_cpu_that_is_named(request, tmp_path, in_container):
    project = project_in(tmp_path / "tiny", X86_MODULE, prelude="os.environ['CFLAGS'] = '-msse2'")
    test = "python -c 'import _C, ctypes; assert ctypes.CDLL(_C.__file__).twice(21) == 42'"
    command = [
        *COMMAND,
        "build",
        project,
        "--arch",
        "aarch64",
        "--python",
        images.PYTHON,
        "-o",
        tmp_path / "out",
    ]
    command += ["--translate-x86", "--cpu", "cortex-a76", "--test-command", test, "--format", "json"]
    if in_container:
        podman = request.getfixturevalue("podman")
        with engine.emulation("aarch64") as prefix:
            image = images.plain_image(podman, "aarch64", prefix)
            report = engine.run(*prefix, *command, "--image", image, env=os.environ | podman.variables)
    else:
        report = engine.run(*command)
    assert json.loads(report)["wheels"][0]["loaded"]
