"""What `build -r --dry-run` decides: versions, moves, additions and builds."""

from pathlib import Path

import pytest

from tests.support.binaries import library
from tests.support.cli import call_cli
from tests.support.environments import NEW_TORCH, OLD_TORCH, PURE, binary, extension, torch
from tests.support.projects import git, write_files
from tests.support.stacks import SPARK, fill, project

KERNEL = {"kernel.cu": "__global__ void k() {}"}


@pytest.fixture
def plan(index, monkeypatch):
    monkeypatch.setenv("GIT_ALLOW_PROTOCOL", "file")

    def run(text, *arguments, **options):
        report = fill(text, *SPARK, "--index-url", index.url, "--dry-run", *arguments, **options)
        assert not Path("wheelhouse").exists()
        return report

    return run


def builds(report):
    return [line for line in report["plan"] if line.startswith("build ")]


def changes(report):
    return {each["target"]: each["after"] for each in report["differences"]}


def test_an_unpinned_package_gets_a_version_that_works_within_its_bounds(index, plan):
    for number, gpu in ((1, 120), (2, 90), (3, 120), (4, 90)):
        binary(index, "demo", f"{number}.0", gpus=[gpu])
    assert plan("demo")["versions"] == {"demo": "3.0"}
    report = plan("demo<3", "--relax")
    assert (report["versions"], changes(report)) == ({"demo": "1.0"}, {})
    assert report["plan"][0].startswith("download 1 wheel (")


@pytest.mark.parametrize("text", ["demo==1.0", "demo<2", "demo\n-c limits.txt"])
def test_a_pin_moves_only_with_relax_and_is_then_listed(index, plan, text):
    Path("limits.txt").write_text("demo==1.0")
    for number, gpu in ((1, 90), (2, 120), (3, 120)):
        binary(index, "demo", f"{number}.0", gpus=[gpu])
    held = plan(text, exit_code=1)
    assert held["versions"] == {"demo": "1.0"} and "cannot have demo" in held["plan"][-1]
    assert held["findings"][0]["fix"] == "use demo==2.0; --relax does that"
    moved = plan(text, "--relax")
    assert changes(moved) == {"demo": "demo==2.0"} and ".txt:1)" in moved["differences"][0]["before"]


def test_the_pins_around_torch_move_with_it_and_no_others(index, plan):
    binary(index, "torch", "2.0.0", gpus=[90])
    torch(index, "2.1.0", NEW_TORCH)
    for version, needed in (("1.0", "2.0.0"), ("2.0", "2.1.0"), ("3.0", "2.1.0")):
        index.wheel("vision", version, tag=PURE, requires=[f"torch=={needed}"])
        index.wheel("other", version, tag=PURE, requires=["torch"])
    report = plan("torch==2.0.0\nvision==1.0\nother==1.0", "--relax")
    assert changes(report) == {"torch": "torch==2.1.0", "vision": "vision==2.0"}


def test_a_conflict_names_its_lines_and_relax_moves_the_contested_pin_the_least(index, plan):
    for version in ("1.0", "1.5", "2.0", "3.0"):
        index.wheel("base", version, tag=PURE)
    index.wheel("middle", tag=PURE, requires=["base>=2"])
    index.wheel("top", tag=PURE, requires=["middle"])
    index.wheel("content", tag=PURE, requires=["base>=1"])
    text = "content\ntop==1.0\nbase==1.0"
    [conflict] = plan(text, exit_code=1)["findings"]
    assert conflict["message"] == (
        "requirements.txt:3 asks for base==1.0, but middle 1.0 (from requirements.txt:2) requires base>=2"
    )
    assert changes(plan(text, "--relax")) == {"base": "base==2.0"}


def test_a_build_is_planned_with_its_reason_and_what_its_sdist_holds(index, plan):
    torch(index, "2.1.0", NEW_TORCH)
    binary(index, "cpu")
    binary(index, "cpu", arch="x86_64", gpus=[90])
    extension(index, "1.0", OLD_TORCH)
    binary(index, "hopper", gpus=[90])
    for name in ("cpu", "hopper"):
        index.sdist(name, files=project(name) | KERNEL)
    index.sdist("ext", files=project("ext", build_requires=["torch", "plain"]) | KERNEL)
    index.sdist("plain", files=project("plain", requires=["deep"]))
    index.wheel("deep", tag=PURE)
    report = plan("torch\ncpu==1.0\next\nhopper\nplain", "--relax")
    with_cuda = "tar.gz, which has CUDA in kernel.cu, against CUDA 13.0"
    assert builds(report) == [
        f"build cpu 1.0 (CPU only) from cpu-1.0.{with_cuda}",
        "build plain 1.0 (no wheel) from plain-1.0.tar.gz, which has no CUDA",
        f"build ext 1.0 (built for another torch) from ext-1.0.{with_cuda} and torch 2.1.0",
        f"build hopper 1.0 (does not support the GPU) from hopper-1.0.{with_cuda}",
    ]
    packages = {each["name"]: (each["origin"], each["required_by"]) for each in report["packages"]}
    assert (packages["deep"], packages["plain"]) == (("index", ["plain"]), ("built", []))


def test_a_cpu_build_whose_sdist_has_no_cuda_cannot_be_had(index, plan):
    binary(index, "cpu")
    binary(index, "cpu", arch="x86_64", gpus=[90])
    index.sdist("cpu", files=project("cpu"))
    report = plan("cpu", exit_code=1)
    assert not builds(report) and report["findings"][0]["fix"].startswith("its sdist has no CUDA")
    assert plan("cpu", "--ignore", "no-gpu-code:cpu")["versions"] == {"cpu": "1.0"}


def test_a_release_without_an_sdist_is_built_from_its_repository_if_that_answers(index, plan, monkeypatch):
    binary(index, "demo", arch="x86_64", headers=["Project-URL: Source, https://example.invalid/demo"])
    assert "git cannot fetch" in plan("demo", exit_code=1)["findings"][0]["fix"]
    git(write_files(Path("demo").absolute(), project("demo")), "init")
    config = {
        "COUNT": "1",
        "KEY_0": f"url.{Path.cwd().as_uri()}/.insteadOf",
        "VALUE_0": "https://example.invalid/",
    }
    for name, value in config.items():
        monkeypatch.setenv(f"GIT_CONFIG_{name}", value)
    assert "from git+https://example.invalid/demo@v1.0" in builds(plan("demo"))[0]
    assert not builds(plan("--only-binary demo\ndemo", exit_code=1))


def test_an_sdist_without_the_listed_hash_is_not_built(index, plan):
    index.sdist("demo", files=project("demo"))
    for line in ("demo==1.0", f"demo @ {index.root}/files/demo-1.0.tar.gz"):
        assert not builds(plan(f"{line} --hash=sha256:{'0' * 64}", exit_code=1))


def test_a_package_of_nvidias_that_a_wheel_forgot_is_added(index, plan):
    files = {"nvidia/cu13/lib/libcudart.so.13": library("libcudart.so.13")}
    index.wheel("nvidia-cuda-runtime", "13.0.96", files)
    loader = {"loader.py": "from cuda import pathfinder\npathfinder.load_nvidia_dynamic_lib('cudart')"}
    binary(index, "demo", gpus=[120], needs=["libcudart.so.13"], files=loader)
    report = plan("demo")
    assert changes(report) == {"nvidia-cuda-runtime": "nvidia-cuda-runtime==13.0.96"}
    assert report["driver"] == 580


def test_a_line_that_cannot_be_used_is_named_and_the_rest_go_on(index, plan):
    index.wheel("good", tag=PURE)
    text = "good\nbad=1\n./absent\nhg+https://example.invalid/a\n-r https://example.invalid/more.txt\nunknown"
    report = plan(text, exit_code=1)
    assert set(report["errors"]) == {2, 3, 4, 5, "unknown"} and "good 1.0" in report["plan"][0]


def test_a_placeholder_is_never_built(index, plan):
    index.wheel("hollow", "0.0.0", {}, tag=PURE)
    index.sdist("hollow", "0.0.0")
    report = plan("hollow", exit_code=1)
    assert not builds(report) and "--extra-index-url" in report["findings"][0]["fix"]


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["-r", "r.txt", "--python", "3.11,3.12"], "for one architecture"),
        (["-r", "r.txt", "--patch", "a.patch"], "not for -r"),
        (["-r", "r.txt", "--shard", "1/2"], "--objects"),
        (["-r", "r.txt", "--extra", "gpu"], "pyproject.toml or a lock"),
        (["-r", "r.txt", "not a source"], "is no path"),
        (["-r", "absent.txt"], "absent.txt"),
        (["--relax"], "is for -r"),
    ],
)
def test_what_makes_no_sense_is_refused(index, arguments, words):
    Path("r.txt").write_text("demo")
    result = call_cli("build", *arguments, "--index-url", index.url)
    assert result.returncode == 2 and words in result.stderr
