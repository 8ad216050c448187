"""Several torch versions in one call. The torches are small stand-ins, with versions that no index has."""

import json
import subprocess
import sys

import pytest
from packaging.requirements import Requirement

from tests.support.binaries import library
from tests.support.cli import call_cli
from tests.support.index_server import IndexServer, isolate
from tests.support.projects import MODULE, build, tiny_project, wheels_in, write_files
from tests.support.toolchain_builds import PROJECTS
from tests.support.wheels import make_wheel
from tms_wheelkit.builder.hooks import write_startup_hook
from tms_wheelkit.cuda.torch import allows_torch_version
from tms_wheelkit.platforms import host_arch
from tms_wheelkit.settings.placeholders import fill_placeholders

ARCH = host_arch()
CXX_FUNCTION, STABLE_FUNCTION = "_ZN3c107versionEv", "aoti_torch_version"
INIT = """import ctypes, types
ctypes.CDLL(__path__[0] + "/lib/libc10.so", ctypes.RTLD_GLOBAL)
cuda = types.SimpleNamespace()
"""
PER_CUDA = "cu{cuda_major}{cuda_minor}"


def torch_wheel(folder, version, init=INIT):
    source = "".join(f"int {name}(void) {{ return 1; }}" for name in (CXX_FUNCTION, STABLE_FUNCTION))
    files = {
        "torch/__init__.py": f"{init}__version__ = {version!r}",
        "torch/version.py": f"__version__ = {version!r}\ncuda = '{version[-3:-1]}.{version[-1]}'",
        "torch/lib/libc10.so": library("libc10.so", source=source, arch=ARCH),
    }
    return make_wheel(folder, files, name="torch", version=version, tag=f"py3-none-manylinux_2_28_{ARCH}")


@pytest.fixture
def links(tmp_path):
    for version in ("9.1.0+cu130", "9.2.0+cu130", "9.2.1+cu130"):
        torch_wheel(tmp_path / "cu130", version)
    # These meet the wheels' requirements too, and an installer would take them first.
    for version in ("9.1.5+cu128", "9.2.5+cu128"):
        torch_wheel(tmp_path / "cu130", version, "raise ImportError('another torch')\n")
    return ("--find-links", tmp_path / PER_CUDA)


def extension(folder, function):
    project = tiny_project(
        folder,
        code=f"{MODULE}int {function}(void); int use(void) {{ return {function}(); }}",
        libraries=(),
        prelude="import torch",
        extension_options='extra_objects=[torch.__path__[0] + "/lib/libc10.so"]',
        setup_options='install_requires=["torch"]',
    )
    return write_files(project, {"tiny/__init__.py": "import torch"})


def admitted(wheel):
    (requirement,) = map(Requirement, wheel["requires"])
    return list(requirement.specifier.filter(["9.1.0", "9.2.1"]))


def test_each_torch_gets_its_own_wheel_which_is_loaded_and_tested_beside_that_very_file(tmp_path, links):
    check = f"python -c 'import tiny._C, torch; print(\"{{torch}}\", torch.__version__)' >> {tmp_path}/seen"
    arguments = (
        *links,
        "--torch",
        "9.2,9.1.0,9.3",
        "--build-requires",
        "torch==1.0",
        "--test-command",
        check,
    )
    report = build(extension(tmp_path / "tiny", CXX_FUNCTION), *arguments, output=tmp_path / "out").report

    assert wheels_in(tmp_path / "out") == ["torch9.1.0/tiny-1.0", "torch9.2/tiny-1.0"]
    assert [(each["torch"], admitted(each)) for each in report["wheels"]] == [
        ("9.1.0+cu130", ["9.1.0"]),
        ("9.2.1+cu130", ["9.2.1"]),
    ]
    assert (tmp_path / "seen").read_text() == "9.1.0 9.1.0+cu130\n9.2 9.2.1+cu130\n"
    (left_out,) = [each for each in report["skipped"] if "this CPU has SVE" not in each["reason"]]
    assert "torch 9.3 is left out: the index has no wheel of torch==9.3.*" in left_out["reason"]
    assert not report["findings"]


@pytest.mark.real
def test_each_cuda_gets_the_published_torch_that_was_built_for_it(tmp_path):
    target = ("--arch", "x86_64", "--gpu", "9.0", "--cuda", "12.8,13.0", "--torch", "2.10,2.11")
    report = build(PROJECTS / "torch_extension", *target, "--local-version", output=tmp_path).report
    assert wheels_in(tmp_path) == [
        f"wheelkit_torch_demo-1.0+{x}" for x in ("cu128torch2.10", "cu130torch2.11")
    ]
    assert [wheel["torch"] for wheel in report["wheels"]] == ["2.10.0", "2.11.0"]
    reasons = " ".join(each["reason"] for each in report["skipped"])
    assert "2.10.0 for x86_64 needs CUDA 12.8" in reasons and "2.11.0 for x86_64 needs CUDA 13.0" in reasons


def test_a_stable_abi_extension_is_built_once_and_named_for_its_torch(tmp_path, links):
    project = extension(tmp_path / "tiny", STABLE_FUNCTION)
    result = build(project, *links, "--torch", "9.2,9.1", "--local-version", output=tmp_path / "out")
    assert wheels_in(tmp_path / "out") == ["tiny-1.0+cu130torch9.1"]
    assert admitted(*result.report["wheels"]) == ["9.1.0", "9.2.1"]
    assert result.stderr.count("Building for") == 1 and not result.report["findings"]


def test_a_stable_abi_extension_that_fails_beside_the_later_torch_is_rejected(tmp_path, links):
    project = extension(tmp_path / "tiny", STABLE_FUNCTION)
    write_files(
        project, {"tiny/__init__.py": "import torch\nassert torch.__version__ < '9.2', torch.__version__"}
    )
    report = build(project, *links, "--torch", "9.1,9.2", output=tmp_path / "out", exit_code=1).report
    [finding] = report["findings"]
    assert "torch 9.2: " in finding["message"] and "AssertionError: 9.2.1+cu130" in finding["message"]


@pytest.mark.quick
@pytest.mark.parametrize(
    ("line", "named", "expected"),
    [
        ("torch>=9.2.1,<9.3", "9.2", True),
        ("torch>=9.2.1,<9.3", "9.2.0", False),
        ("torch>9.2.0", "9.2.0", False),
        ("torch>=9.1,!=9.2.0", "9.2", True),
        ("torch<9.2", "9.2", False),
        ("numpy<1", "9.2", True),
    ],
)
def test_a_minor_release_stands_for_its_late_patches_too(line, named, expected):
    assert allows_torch_version([Requirement(line)], named) == expected


@pytest.mark.quick
def test_a_gpu_that_torch_does_not_know_is_left_to_our_nvcc(tmp_path):
    refuses = "def _get_cuda_arch_flags(flags=None): raise ValueError(f'Unknown CUDA arch ({flags})')"
    write_files(tmp_path, {"torch/utils/cpp_extension.py": refuses})
    write_startup_hook(tmp_path)
    script = "import site; site.addsitedir('.'); from torch.utils import cpp_extension as e; "
    script += "print(e._get_cuda_arch_flags('10.1'))"
    assert subprocess.check_output([sys.executable, "-c", script], cwd=tmp_path, text=True) == "[]\n"


@pytest.mark.quick
def test_a_shard_starts_with_its_costliest_files(tmp_path):
    shows = "def _write_ninja_file_and_compile_objects(sources, objects): print(*sources, *objects)\n"
    write_files(tmp_path, {"torch/utils/cpp_extension.py": shows})
    write_startup_hook(tmp_path)
    script = f"import site; site.addsitedir({str(tmp_path)!r}); import torch.utils.cpp_extension as e\n"
    script += "e._write_ninja_file_and_compile_objects(sources=['s/a', 's/b', 's/c'], objects=[1, 2, 3])"
    said = subprocess.check_output([sys.executable, "-c", script], env={"WHEELKIT_FIRST": "c/a"}, text=True)
    assert said == "s/c s/a s/b 3 1 2\n"


@pytest.mark.quick
def test_setup_may_name_a_gpu_in_any_of_torchs_ways(tmp_path):
    torch = "import types; cuda = types.SimpleNamespace()\nclass device:\n  __str__ = lambda self: 'cuda:1'"
    write_startup_hook(write_files(tmp_path, {"torch/__init__.py": torch}))
    script = (
        "import site; site.addsitedir('.'); import torch; devices = None, 'cuda', 1, 'cuda:1', torch.device()"
    )
    script += "; print(*(torch.cuda.get_device_properties(each).major for each in devices))"
    command, env = [sys.executable, "-Sc", script], {"WHEELKIT_GPUS": "90 100"}
    assert subprocess.check_output(command, cwd=tmp_path, env=env, text=True) == "9 9 10 10 10\n"


def test_a_label_of_ones_own_and_the_toolkits_folder(tmp_path):
    arguments = ("--local-label", "CU{cuda_major}-py{python}", "--env", "HEADER={cuda_home}/include/cuda.h")
    command = 'python=shell; test -f "$HEADER" && test -x {cuda_home}/bin/nvcc && test ${python} = shell'
    project = tiny_project(tmp_path / "tiny")
    report = build(project, *arguments, "--before-build", command, output=tmp_path / "out").report
    (name,) = wheels_in(tmp_path / "out")
    assert name.startswith("tiny-1.0+cu13.py3.") and not report["findings"]


@pytest.fixture
def index(tmp_path, monkeypatch):
    """As PyTorch's: one for each CUDA, and not every torch on each."""
    isolate(monkeypatch, tmp_path)
    monkeypatch.chdir(write_files(tmp_path, {"setup.py": ""}))
    with IndexServer(tmp_path / "index") as server:
        for tag, versions in (("cu128", ["9.1.0"]), ("cu130", ["9.1.0", "9.2.0"])):
            names = [f"torch-{version}+{tag}-cp312-cp312-manylinux_2_28_aarch64.whl" for version in versions]
            for version in versions:
                server.wheel("torch", f"{version}+{tag}")
            links = "".join(f'<a href="/files/{name}">{name}</a>' for name in names)
            server.others[f"/{tag}/torch/"] = links.encode()
        yield server


def matrix(server, *arguments):
    target = ("--arch", "aarch64", "--cuda", "12.8,13.0", "--python", "3.12")
    return call_cli("matrix", *target, "--index-url", f"{server.root}/{PER_CUDA}", *arguments)


@pytest.mark.quick
def test_the_matrix_leaves_out_what_the_indexes_lack(index):
    result = matrix(index, "--torch", "9.1,9.2", "--python", "3.13")
    assert [(job["name"], job["torch"], job["folder"]) for job in json.loads(result.stdout)["include"]] == [
        ("aarch64-cu128-torch9.1-cp312", "9.1", "cu128/torch9.1"),
        ("aarch64-cu130-torch9.1-cp312", "9.1", "cu130/torch9.1"),
        ("aarch64-cu130-torch9.2-cp312", "9.2", "cu130/torch9.2"),
    ]
    assert result.stderr.count("is left out") == 5
    assert "CUDA 12.8, Python 3.12, torch 9.2 is left out: the index has no wheel" in result.stderr


@pytest.mark.quick
def test_a_merged_wheel_needs_its_torch_for_every_cuda(index):
    result = matrix(index, "--torch", "9.1,9.2", "--merge-cuda")
    assert [job["name"] for job in json.loads(result.stdout)["include"]] == [
        "aarch64-cu128-cu130-torch9.1-cp312"
    ]
    assert "to be merged with the build for CUDA 12.8" in result.stderr


@pytest.mark.quick
def test_with_no_torch_left_the_error_says_where_to_get_one(index):
    result = matrix(index, "--torch", "9.4")
    assert (result.returncode, result.stdout) == (2, "")
    assert "no build is left" in result.stderr and f"/whl/{PER_CUDA}" in result.stderr


@pytest.mark.quick
def test_a_torch_that_the_project_does_not_admit_is_refused_before_any_compile(index, tmp_path):
    write_files(tmp_path, {"PKG-INFO": "Name: wheelkit_demo\nRequires-Dist: torch<9.2\n"})
    target = ("--arch", "aarch64", "--python", "3.12", "--torch", "9.2")
    result = call_cli("build", *target, "--index-url", f"{index.root}/{PER_CUDA}")
    assert result.returncode == 2 and "the project requires torch<9.2" in result.stderr


@pytest.mark.quick
def test_verify_looks_each_wheel_up_on_its_own_index(index, tmp_path):
    for tag, version in (("cu128", "9.1"), ("cu130", "9.2")):
        requires = [f"torch=={version}.0+{tag}"]
        make_wheel(tmp_path / f"out/{tag}/torch{version}", {"demo.py": ""}, requires=requires)
    settings = f'cuda = ["12.8", "13.0"]\nindex-url = "{index.root}/{PER_CUDA}"'
    write_files(tmp_path, {"pyproject.toml": f"[tool.tms-wheelkit]\n{settings}"})
    report = call_cli("verify", "out", "--format", "json").json()
    assert len(report["wheels"]) == 2 and report["ok"], report


@pytest.mark.quick
def test_an_index_that_needs_a_torch_says_so(index):
    result = call_cli("verify", "any.whl", "--index-url", f"{index.url_with('ci', 'S3CRET')}{{torch}}")
    assert result.returncode == 2 and "has no value here; write it out, or set torch" in result.stderr
    assert "S3CRET" not in result.stderr


@pytest.mark.quick
def test_only_our_placeholders_are_filled_in():
    values = {"cuda": "13.0", "python": "{cuda}"}
    text = "{cuda} {python} {torch} {other} ${python} ${cuda} {{cuda}}"
    assert fill_placeholders(text, values) == "13.0 {cuda} {torch} {other} ${python} ${cuda} {13.0}"
