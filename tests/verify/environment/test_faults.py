"""Each cause that stops a package on its target, with its fix."""

import pytest

from tests.support.binaries import library, module, program
from tests.support.cli import call_cli
from tests.support.downloads import STACK
from tests.support.environments import (
    NEW_TORCH,
    OLD_TORCH,
    PURE,
    SPARK,
    binary,
    extension,
    judge,
    judged,
    torch,
    versions,
)
from tests.support.verifying import opening
from tms_wheelkit.index.client import Index
from tms_wheelkit.net import UnusableFile


def cuda_13(index):
    files = {"nvidia/cu13/lib/libcudart.so.13": library("libcudart.so.13")}
    index.wheel("nvidia-cuda-runtime", "13.0.96", files)


def test_all_faults_come_at_once_and_healthy_packages_get_none(index):
    for name, gpus in (("cpu", ()), ("hopper", [90]), ("good", [120]), ("plain", ())):
        binary(index, name, gpus=gpus)
        binary(index, name, arch="x86_64", gpus=() if name == "plain" else [90])
    binary(index, "intel", arch="x86_64")
    index.sdist("hopper", files={"kernel.cu": ""})
    index.wheel("pure", tag=PURE)
    index.wheel("nvidia-cublas-cu13", "0.0.1", {}, tag=PURE)

    report = judge(index, "cpu\nhopper\ngood\nplain\nintel\npure\nnvidia-cublas-cu13\nabsent")

    build = "tms-wheelkit build {} --arch aarch64 --python 3.12 --gpu sm_121"
    from_git = "it has no sdist, so build it from its repository: " + build.format("git+URL@TAG")
    assert report["errors"] == {
        "cpu": ("no-gpu-code", from_git),
        "hopper": ("gpu-unsupported", "build it (its sdist has CUDA): " + build.format("hopper==1.0")),
        "intel": ("dependency-unavailable", from_git),
        "nvidia-cublas-cu13": ("dependency-unavailable", "use nvidia-cublas"),
        "absent": (
            "dependency-unavailable",
            "check its name, or add the index that has it with --extra-index-url",
        ),
    }
    text = call_cli("verify", "-r", "requirements.txt", "--index-url", index.url, *SPARK).stdout
    rows = [line.split()[0] for line in text.partition("\n\n")[0].splitlines()[2:]]
    assert rows == ["absent", "cpu", "hopper", "intel", "nvidia-cublas-cu13", "good"]


@pytest.mark.parametrize(("working", "fix"), [({1, 4, 9}, 4), ({2, 9}, 2), ({9}, 9)])
def test_the_fix_is_the_nearest_version_that_was_seen_to_work(index, working, fix):
    for number in range(1, 10):
        binary(index, "demo", f"{number}.0", gpus=[120 if number in working else 90])
    assert judge(index, "demo==3.0")["errors"] == {"demo": ("gpu-unsupported", f"use demo=={fix}.0")}


def test_a_fix_names_what_holds_the_old_version(index):
    binary(index, "demo", "1.0", gpus=[90])
    binary(index, "demo", "2.0", gpus=[120])
    index.wheel("holder", tag=PURE, requires=["demo<2"])
    assert "tms-wheelkit build" in judge(index, "holder")["errors"]["demo"][1]
    index.wheel("holder", "0.9", tag=PURE, requires=["demo"])
    fix = judge(index, "holder==1.0", *SPARK, "--find-links", index.folder)["errors"]["demo"][1]
    assert fix == "use demo==2.0, and let holder change with it"


def test_a_fix_brings_no_new_fault_and_is_no_early_stub(index):
    binary(index, "dep", gpus=[90])
    index.wheel("demo", "0.1", tag=PURE)
    binary(index, "demo", "1.0", arch="x86_64")
    binary(index, "demo", "2.0", gpus=[120], requires=["dep"])
    assert judge(index, "demo==1.0")["errors"]["demo"][1].startswith("2.0 fails too; it has no sdist")


def test_the_package_for_the_environments_cuda_is_the_fix(index):
    cuda_13(index)
    loader = {"loader.py": "from cuda import pathfinder\npathfinder.load_nvidia_dynamic_lib('cudart')"}
    for major in (12, 13):
        files = loader | {"demo/_C.so": module(needs=[f"libcudart.so.{major}"])}
        index.wheel(f"demo-cuda{major}x", files=files)
    index.wheel("demo-cuda13x", "2.0", files)
    errors = judge(index, "demo-cuda12x\nnvidia-cuda-runtime")["errors"]
    assert errors == {"demo-cuda12x": ("cuda-mismatch", "use demo-cuda13x==1.0 in place of demo-cuda12x")}


def test_a_damaged_module_is_an_error(index):
    binary(index, "demo", files={"demo/_D.abi3.so": b""})
    assert judge(index, "demo")["errors"]["demo"][0] == "elf-malformed"


def test_with_no_gpu_named_device_code_gets_a_note(index):
    binary(index, "demo", gpus=[80])
    [noted] = judge(index, "demo", *SPARK[:4])["findings"]
    assert noted["severity"] == "note" and "name your GPU" in noted["fix"]


def test_a_cpu_build_is_only_a_warning_with_no_gpu_named(index):
    binary(index, "demo")
    binary(index, "demo", arch="x86_64", gpus=[90])
    report = judge(index, "demo", *SPARK[:4])
    assert [(f["severity"], f["check"]) for f in report["findings"]] == [("warning", "no-gpu-code")]


def test_a_cpu_label_is_enough(index):
    binary(index, "demo", "1.0+cpu")
    assert judge(index, "demo")["errors"]["demo"][0] == "no-gpu-code"


def test_an_extension_for_another_torch_though_it_does_not_require_one(index):
    torch(index, "2.1.0", NEW_TORCH)
    extension(index, "1.0", OLD_TORCH)
    extension(index, "2.0", NEW_TORCH)
    extension(index, "1.0+cu130torch2.0", NEW_TORCH, name="labelled")
    report = judge(index, "torch\next==1.0\nlabelled")
    assert report["errors"]["ext"] == ("torch-abi", "use ext==2.0")
    assert report["errors"]["labelled"][0] == "torch-abi"
    assert judge(index, "torch\next")["findings"] == []


def test_an_extension_needs_the_torch_that_is_there_to_have_its_libraries(index):
    torch(index, "2.1.0", NEW_TORCH)
    files = {"ext/__init__.py": "import torch\nfrom . import _C"}
    binary(index, "ext", gpus=[120], needs=["libc10.so", "libc10_cuda.so"], files=files)
    assert judge(index, "torch\next")["errors"] == {"ext": ("library-not-found", "use a torch with CUDA")}
    assert judge(index, "ext")["errors"] == {"ext": ("library-not-found", "add torch")}


def test_an_sdist_among_the_requirements_excuses_only_what_it_could_bring(index):
    torch(index, "2.1.0", NEW_TORCH)
    index.sdist("helper")
    files = {"ext/__init__.py": "import torch\nfrom . import _C"}
    binary(index, "ext", gpus=[120], needs=["libc10.so", "libc10_cuda.so"], files=files, requires=["helper"])
    assert judge(index, "torch\next")["errors"] == {"ext": ("library-not-found", "use a torch with CUDA")}


def test_what_a_torch_that_was_not_read_may_bring_is_listed(index):
    index.sdist("torch")
    extension(index, "1.0", NEW_TORCH)
    report = judge(index, "torch\next")
    assert report["ok"]
    assert "libc10.so may come from torch, whose files are unknown" in str(report["skipped"])


def test_a_file_list_that_cannot_be_read_is_listed(index, monkeypatch):
    def unusable(*_):
        raise UnusableFile("one.whl", "is cut short")

    binary(index, "one", gpus=[120])
    binary(index, "two", gpus=[120], files={"one/__init__.py": "other = 1"})
    monkeypatch.setattr(Index, "checksums", unusable)
    assert "the list of one's files could not be read" in str(judge(index, "one\ntwo")["skipped"])


def test_the_wrong_cuda_whether_it_is_linked_or_opened(index):
    cuda_13(index)
    binary(index, "linked", gpus=[120], needs=["libcudart.so.12"])
    binary(index, "opened", gpus=[120], source=opening("libcublas.so.12"))
    report = judge(index, "linked\nopened\nnvidia-cuda-runtime")
    assert [(f["wheel"], f["check"]) for f in report["findings"]] == [
        ("linked", "cuda-mismatch"),
        ("opened", "cuda-mismatch"),
    ]
    assert "libcudart.so.12" in report["findings"][0]["message"] and not report["skipped"]
    assert [package["read"] for package in report["packages"]] == [True, False, True]


def ptxas(release):
    banner = f"Cuda compilation tools, release {release}, V{release}.93"
    return program(source=f'const char *banner = "{banner}"; int main(void) {{ return 0; }}')


def test_a_bundled_ptxas_must_know_the_gpu(index):
    old = {"jit/bin/ptxas": ptxas("12.8")}
    binary(index, "jit", "1.0", files=old)
    binary(index, "jit", "2.0", files=old | {"jit/bin/ptxas-blackwell": ptxas("12.9")})
    assert judge(index, "jit==1.0")["errors"] == {"jit": ("gpu-unsupported", "use jit==2.0")}
    assert judge(index, "jit==1.0", *SPARK[:4], "--gpu", "rtx5090")["ok"]
    assert not judge(index, "jit==2.0", *SPARK[:4], "--gpu", "thor")["ok"]


def test_a_required_nvrtc_must_know_the_gpu(index):
    files = {"nvidia/cuda_nvrtc/lib/libnvrtc.so.12": library("libnvrtc.so.12")}
    index.wheel("nvidia-cuda-nvrtc-cu12", "12.8.93", files)
    binary(index, "demo", needs=["libnvrtc.so.12"], requires=["nvidia-cuda-nvrtc-cu12"])
    messages = [finding["message"] for finding in judge(index, "demo")["findings"]]
    assert any("nvrtc of CUDA 12.8, which cannot compile for sm_121" in message for message in messages)


def test_a_required_ptxas_must_know_the_gpu(index):
    index.wheel("nvidia-cuda-nvcc-cu12", "12.4.131", {"nvidia/cuda_nvcc/bin/ptxas": ptxas("12.4")})
    binary(index, "demo", requires=['nvidia-cuda-nvcc-cu12; extra == "cuda"'])
    assert judge(index, "demo[cuda]")["errors"]["demo"][0] == "gpu-unsupported"


def test_a_conflict_names_the_line(index):
    for version in ("1.0", "2.0"):
        index.wheel("base", version, tag=PURE)
    index.wheel("top", tag=PURE, requires=["base>=2"])
    report = judge(index, "top\nbase==1.0")
    assert report["errors"] == {"base": ("dependency-conflict", "use base==2.0, which the others take")}
    assert "requirements.txt:2 asks for base==1.0" in report["findings"][0]["message"]


def test_an_sdist_is_an_error_only_where_other_machines_get_a_wheel(index):
    for name in ("compiled", "source"):
        index.sdist(name)
    binary(index, "compiled", arch="x86_64")
    report = judge(index, "compiled\nsource")
    assert [(f["wheel"], f["severity"]) for f in report["findings"]] == [
        ("compiled", "error"),
        ("source", "warning"),
    ]
    assert not any(package["read"] for package in report["packages"])


@pytest.mark.parametrize(
    ("files", "fix"),
    [
        ({"setup.py": ""}, "build it (its sdist has no CUDA): {}"),
        ({"setup.py": "", "a.cu": ""}, "build it (its sdist has CUDA): {} --gpu sm_121"),
        (
            {"setup.py": "import torch", "a.cu": ""},
            "build it (its sdist has CUDA): {} --gpu sm_121 --torch 2.1",
        ),
    ],
)
def test_a_suggested_build_has_only_the_flags_that_its_sdist_can_use(index, files, fix):
    torch(index, "2.1.0", NEW_TORCH)
    index.sdist("demo", files=files)
    command = "tms-wheelkit build demo==1.0 --arch aarch64 --python 3.12"
    assert judge(index, "torch\ndemo")["findings"][0]["fix"] == fix.format(command)


def test_a_fault_deep_in_the_tree_names_the_line_that_leads_to_it(index):
    index.wheel("top", tag=PURE, requires=["middle"])
    index.wheel("middle", tag=PURE, requires=["absent"])
    assert judge(index, "# first\ntop")["findings"][0]["file"].endswith("requirements.txt:2")


def test_a_second_run_reads_no_wheel_again_and_other_bytes_are_read_anew(index, monkeypatch):
    binary(index, "demo", gpus=[120])
    first = judge(index, "demo")
    index.requests.clear()
    with monkeypatch.context() as patch:
        patch.setattr("tms_wheelkit.wheel.contents.read_binary", None)
        assert judge(index, "demo") == first and first["ok"] and index.requests == []
    monkeypatch.setattr("tms_wheelkit.net.FRESH_SECONDS", 0)
    binary(index, "demo", gpus=[90])
    assert not judge(index, "demo")["ok"]


def test_offline_what_was_not_read_is_listed(index):
    binary(index, "demo", gpus=[90])
    assert "without --offline" in judge(index, "demo", *SPARK, "--offline")["errors"]["demo"][1]
    report = judge(index, "demo", *SPARK[:4], "--offline")
    assert report["packages"][0]["read"] is False and report["skipped"][0]["wheel"] == "demo"


def test_a_large_download_is_announced_first(index, monkeypatch):
    monkeypatch.setattr("tms_wheelkit.verify.published._LARGE_DOWNLOAD", 1)
    binary(index, "demo", gpus=[120])
    (index.folder.parent / "r.txt").write_text("demo")
    said = call_cli("verify", "-r", "r.txt", "--index-url", index.url, *SPARK).stderr
    assert said.startswith("==> Downloading ") and "KiB in 1 wheel" in said


def test_each_target_is_checked_and_a_package_can_be_ignored_by_name(index):
    binary(index, "demo", arch="x86_64")
    both = ("--arch", "aarch64,x86_64", "--python", "3.12")
    assert list(judge(index, "demo", *both)["errors"]) == ["aarch64-3.12/demo"]
    assert judge(index, "demo", *both, "--ignore", "dependency-unavailable:demo")["ok"]


def test_a_wheel_beside_the_file_hides_the_indexs(index, tmp_path):
    binary(index, "demo", "2.0", gpus=[90])
    own = binary(index, "demo", "1.0", gpus=[120])
    del index.files[own.name]
    report = judge(index, "demo", *SPARK, own)
    assert report["ok"] and versions(report) == {"demo": "1.0"}


@pytest.mark.real
def test_four_published_causes_on_a_spark(tmp_path):
    (tmp_path / "r.txt").write_text("decord==0.6.0\ntorchcodec==0.10.0\ntorch==2.9.1\nctranslate2\n")
    errors = judged("-r", tmp_path / "r.txt", *SPARK)["errors"]
    assert errors.pop("torch") == ("no-gpu-code", "use torch==2.11.0")
    assert errors.pop("torchcodec") == (
        "dependency-unavailable",
        "use torchcodec==0.11.0, beside torch==2.11.0",
    )
    assert {name: check for name, (check, _) in errors.items()} == {
        "decord": "dependency-unavailable",
        "ctranslate2": "no-gpu-code",
    }


@pytest.mark.real
def test_a_working_stack_gets_no_error(tmp_path):
    (tmp_path / "r.txt").write_text(STACK.replace(" ", "\n"))
    report = judged("-r", tmp_path / "r.txt", *SPARK)
    assert report["ok"] and set(STACK.split()) <= {
        each["name"] for each in report["packages"] if each["read"]
    }


def test_a_wheel_beside_the_file_that_is_not_for_the_target_is_not_dropped(index):
    index.wheel("pure", tag=PURE)
    intel = binary(index, "demo", arch="x86_64")
    arm = binary(index, "demo")
    assert judge(index, "pure", *SPARK, intel)["errors"]["demo"][0] == "dependency-unavailable"
    assert versions(judge(index, "pure", *SPARK, intel, arm)) == {"demo": "1.0", "pure": "1.0"}


def test_the_marker_of_a_requirement_beside_the_file_counts(index):
    index.wheel("pure", tag=PURE)
    assert versions(judge(index, "pure", *SPARK, 'absent; sys_platform == "win32"')) == {"pure": "1.0"}
    assert list(judge(index, "pure", *SPARK, 'absent; sys_platform == "linux"')["errors"]) == ["absent"]
    refused = judge(index, "pure", *SPARK, 'absent; os_name ~= "a"', exit_code=2)
    assert "cannot be evaluated" in refused["error"]["message"]


def test_a_torch_from_source_is_not_called_absent(index):
    extension(index, "1.0", NEW_TORCH)
    binary(index, "plain", needs=["libabsent.so.1"], gpus=[120])
    report = judge(index, "torch @ git+https://example.invalid/torch.git\next\nplain")
    assert list(report["errors"]) == ["plain"]
    assert "libc10.so may come from torch" in str(report["skipped"])


def test_the_table_says_nothing_of_what_was_not_read(index):
    binary(index, "demo", gpus=[90])
    (index.folder.parent / "r.txt").write_text("demo")
    text = call_cli("verify", "-r", "r.txt", "--index-url", index.url, *SPARK[:4], "--offline").stdout
    assert "none that was read has a fault" in text
