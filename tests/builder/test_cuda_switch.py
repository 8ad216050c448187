"""Finding the switch for a project's CUDA, and confirming it by what the build sets out to compile."""

from types import SimpleNamespace

import pytest

from tests.support.long_compiles import salt
from tests.support.projects import build, wheels_in, write_files
from tests.support.wheels import make_wheel
from tms_wheelkit.builder.cuda_switch import turn_cuda_on
from tms_wheelkit.builder.inputs import BuildInputs
from tms_wheelkit.builder.plan import plan_jobs
from tms_wheelkit.builder.source.project import read_project
from tms_wheelkit.builder.source.switches import force_build_switches, likely_switches
from tms_wheelkit.scan.cuda_source import find_cuda_file
from tms_wheelkit.settings.keys import Settings

KERNEL = 'extern "C" __global__ void twice(float *x) { *x *= 2; }'
SCIKIT_BUILD = '[build-system]\nrequires = ["scikit-build-core"]\nbuild-backend = "scikit_build_core.build"\n'
SETUP = """
import os, subprocess
from setuptools import setup
{code}
setup(name="wheelkit_demo", version="1", py_modules=[], data_files=[("lib", [n for n in os.listdir() if ".so" in n])])
"""
COMPILE = 'subprocess.check_call("nvcc -Xcompiler -fPIC -c k.cu && nvcc -shared k.o -o libk.so", shell=True)'


def project(folder, code, **more):
    return write_files(folder / "project", {"setup.py": SETUP.format(code=code), "k.cu": KERNEL, **more})


def built(source, *flags, exit_code=0, env=None):
    return build(source, "--gpu", "sm_90", *flags, output=source.parent / "out", exit_code=exit_code, env=env)


@pytest.mark.quick
@pytest.mark.parametrize(
    ("files", "expected"),
    [
        (
            {
                "pyproject.toml": SCIKIT_BUILD,
                "CMakeLists.txt": 'option(USE_GPU "" OFF)\noption(WITH_CUDA "x")\noption(CUDA_GRAPHS "" ON)\n'
                'option(USE_MPI "" OFF)\nset(DEMO_CUBLAS_CUDA OFF CACHE BOOL "")\n# option(OLD_CUDA "" OFF)',
            },
            [f"-C cmake.define.{name}=ON" for name in ("WITH_CUDA", "DEMO_CUBLAS_CUDA", "USE_GPU")],
        ),
        (
            {
                "setup.py": "run('cmake', os.environ['CMAKE_ARGS'])",
                "a/CMakeLists.txt": 'option(OUTER_CUDA "" OFF)',
                "a/b/CMakeLists.txt": 'option(CUDA "" OFF)',
            },
            ["--env CMAKE_ARGS=-DOUTER_CUDA=ON", "--env CMAKE_ARGS=-DCUDA=ON"],
        ),
        (
            {
                "pyproject.toml": SCIKIT_BUILD,
                "CMakeLists.txt": 'option(NO_CUDA "" ON)\nif(USE_GPU)\nendif()\n'
                "set(INNER_USE_CUDA ON)\nif(INNER_USE_CUDA)\nendif()",
            },
            ["-C cmake.define.NO_CUDA=OFF", "-C cmake.define.USE_GPU=ON"],
        ),
        ({"setup.py": "", "CMakeLists.txt": 'option(CUDA "" OFF)'}, []),
        (
            {
                "setup.py": "os.getenv('CUDA_HOME'), os.environ['DEMO_BUILD_OPS'], 'WITH_CUDA' in os.environ\n"
                "os.environ.get('DEMO_BACKEND'), os.getenv('NO_CUDA'), os.getenv('USER'), os.getenv('GPU', '1')"
            },
            ["--env WITH_CUDA=1", "--env DEMO_BACKEND=cuda", "--env DEMO_BUILD_OPS=1"],
        ),
        (
            {
                "setup.py": "os.getenv('A_CUDA').lower() in ('yes', 'y'), os.getenv('SKIP_CUDA', 'TRUE') == 'TRUE'"
            },
            ["--env A_CUDA=yes", "--env SKIP_CUDA=FALSE"],
        ),
        ({"setup.py": "ext = os.getenv('DEMO_EXT')\nif ext == 'True':\n    pass"}, ["--env DEMO_EXT=True"]),
        ({"setup.py": "'--cuda' in sys.argv, '--no-cuda' in sys.argv"}, ["-C --build-option=--cuda"]),
        (
            {"setup.py": "call('make')", "Makefile": "GPU ?= no\nCUDA_LIB ?= /a\nifdef USE_CUDA\nendif"},
            ["--env USE_CUDA=1", "--env GPU=yes"],
        ),
        (
            {"meson.options": "option('cuda', type: 'feature', value: 'disabled')"},
            ["-C setup-args=-Dcuda=enabled"],
        ),
    ],
)
def test_the_likely_switches(tmp_path, files, expected):
    assert [*map(str, likely_switches(write_files(tmp_path, files)))] == expected


@pytest.mark.quick
def test_only_a_setup_py_that_downloads_is_forced_to_build(tmp_path):
    code = "FORCE = os.getenv('DEMO_FORCE_BUILD', 'FALSE') == 'TRUE'\n"
    assert force_build_switches(write_files(tmp_path, {"setup.py": code})) == []
    [switch] = force_build_switches(write_files(tmp_path, {"setup.py": f"{code}urlretrieve(url)"}))
    assert str(switch) == "--env DEMO_FORCE_BUILD=TRUE"


@pytest.mark.quick
@pytest.mark.parametrize(
    ("name", "text", "counts"),
    [
        ("src/c.cu", "", True),
        ("src/a.cpp", "#include <cuda_runtime.h>", True),
        ("setup.py", "modules = [CUDAExtension('a', glob('*.cu'))]", True),
        ("CMakeLists.txt", "project(a\n  LANGUAGES CXX CUDA)", True),
        ("CMakeLists.txt", "project(a CXX)\n# enable_language(CUDA)", False),
        ("tests/a.cu", "", False),
        ("meson/test cases/a.cu", "", False),
        ("Eigen/Macros.h", "#include <cuda.h>", False),
        ("third_party/a/a.cpp", "#include <cuda.h>", False),
    ],
)
def test_what_shows_that_a_source_has_cuda(tmp_path, name, text, counts):
    assert find_cuda_file(write_files(tmp_path, {name: text})) == (name if counts else None)


def test_the_switch_is_the_one_that_leads_to_nvcc_and_the_user_overrules_it(tmp_path):
    code = f"# {salt()}\nos.getenv('CUDA_X')\nif os.getenv('USE_CUDA') == 'yes':\n    {COMPILE}"
    source = project(tmp_path, code)
    first, again = built(source), built(source)
    assert (
        first.report["wheels"][0]["switches"]
        == again.report["wheels"][0]["switches"]
        == ["--env USE_CUDA=yes"]
    )
    assert first.report["wheels"][0]["gpus"]["sm_90"] == "native"
    assert built(source, "--env", "USE_CUDA=yes").report["wheels"][0]["switches"] == []
    [found] = built(source, exit_code=1, env={"USE_CUDA": "0"}).report["findings"]
    assert found["check"] == "no-gpu-code" and "leave out your setting of USE_CUDA" in found["fix"]


@pytest.mark.quick
@pytest.mark.parametrize(
    ("given", "is_off"),
    [
        ({"env": ["CMAKE_ARGS=-DA=1 -DOUTER_CUDA:BOOL=OFF"]}, True),
        ({"config_settings": ["cmake.define.OUTER_CUDA=OFF"]}, True),
        ({"config_settings": ["cmake.args=-DA=1;-DOUTER_CUDA=0"]}, True),
        ({"config_settings": ["setup-args=-Dcuda=disabled"]}, True),
        ({"config_settings": ["--build-option=--no-cuda"]}, True),
        ({"env": ["FORCE_ONLY_CPU=1"]}, True),
        ({"env": ["NO_CUDA=0", "CUDA_LAUNCH_BLOCKING=0", "CMAKE_ARGS=-DOUTER_CUDA=ON"]}, False),
    ],
)
def test_no_switch_is_tried_against_a_users_no(tmp_path, given, is_off):
    settings = Settings(**given)
    inputs = BuildInputs.for_job(*plan_jobs(settings), read_project(tmp_path), settings)
    plain = turn_cuda_on(SimpleNamespace(inputs=inputs), inherits_env=False)
    assert plain.fix_for_no_cuda.startswith("leave out your setting") == is_off


def test_device_code_survives_the_hosts_link_time_optimization(tmp_path):
    steps = (
        "nvcc -Xcompiler -fPIC -dc k.cu",
        "nvcc -Xcompiler -fPIC,-flto -dlink k.o -o linked.o",
        "g++ -shared -flto -flto-partition=max k.o linked.o -lcudart -o libk.so",
    )
    [wheel] = built(project(tmp_path, f"assert not os.system({' && '.join(steps)!r})")).report["wheels"]
    assert wheel["loaded"] and wheel["gpus"]["sm_90"] == "native"


def test_cmakes_trial_of_nvcc_is_not_taken_for_a_kernel(tmp_path):
    lists = """cmake_minimum_required(VERSION 3.21)
project(demo C CUDA)
option(DEMO_CUDA "" OFF)
add_library(k SHARED cpu.c)
if(DEMO_CUDA)
  target_sources(k PRIVATE k.cu)
endif()
install(TARGETS k LIBRARY DESTINATION demo)"""
    pyproject = f'{SCIKIT_BUILD}[project]\nname = "wheelkit_demo"\nversion = "1"'
    files = {"pyproject.toml": pyproject, "CMakeLists.txt": lists, "cpu.c": "int one;", "k.cu": KERNEL}
    [wheel] = built(write_files(tmp_path / "project", files)).report["wheels"]
    assert (wheel["switches"], wheel["gpus"]["sm_90"]) == (["-C cmake.define.DEMO_CUDA=ON"], "native")


def test_a_torch_that_is_only_tried_is_added_beside_the_switch(tmp_path):
    files = {"torch/__init__.py": "", "torch/version.py": "__version__ = '9.0+cu130'\ncuda = '13.0'"}
    make_wheel(tmp_path / "links", files, name="torch", version="9.0+cu130", tag="py3-none-any")
    code = f"try:\n    import torch\n    os.environ['A_CUDA']\n    {COMPILE}\nexcept Exception:\n    pass"
    flags = ("--find-links", tmp_path / "links", "--env", "WHEELKIT_GPUS=")
    [wheel] = built(project(tmp_path, code), *flags).report["wheels"]
    assert wheel["switches"] == ["--build-requires torch", "--env A_CUDA=1"]


def test_a_wheel_without_its_sources_cuda_is_rejected_with_a_fix_that_works(tmp_path):
    source = project(tmp_path, "os.getenv('DEMO_BUILD_OPS')")
    [found] = build(source, output=tmp_path / "out", exit_code=1).report["findings"]
    assert found["check"] == "no-gpu-code" and "k.cu" in found["message"]
    assert "no CUDA with DEMO_BUILD_OPS either" in found["fix"] and "--env" not in found["fix"]
    assert wheels_in(tmp_path / "out") == ["rejected/wheelkit_demo-1"]
    assert "Looking whether" not in built(source, *found["fix"].partition(", add ")[2].split()).stderr
