"""Several CUDA versions and Pythons in one call."""

from pathlib import Path

import pytest

from tests.support.projects import CSRC, build, tiny_project, wheels_in, write_files
from tests.support.session import PINNED_PYTHONS

BOTH = ("--cuda", "12.8", "--cuda", "13.0")


def requirements(wheel):
    return [requirement.split(">")[0].split("<")[0] for requirement in wheel["requires"]]


def test_each_cuda_version_gets_a_subfolder(tmp_path):
    report = build(tiny_project(tmp_path / "tiny"), *BOTH, output=tmp_path / "out").report
    assert wheels_in(tmp_path / "out") == ["cu128/tiny-1.0", "cu130/tiny-1.0"] and report["findings"] == []
    assert list(map(requirements, report["wheels"])) == [
        ["nvidia-cuda-runtime-cu12"],
        ["nvidia-cuda-runtime"],
    ]


def test_local_versions_share_a_folder(tmp_path):
    test = "python -c \"import importlib.metadata as m; assert '+cu{cuda_major}' in m.version('tiny')\""
    arguments = (*BOTH, "--local-version", "--test-command", test)
    report = build(tiny_project(tmp_path / "tiny"), *arguments, output=tmp_path / "out").report
    assert wheels_in(tmp_path / "out") == ["tiny-1.0+cu128", "tiny-1.0+cu130"]
    assert list(map(requirements, report["wheels"])) == [
        ["nvidia-cuda-runtime-cu12"],
        ["nvidia-cuda-runtime"],
    ]


def test_a_merged_wheel_has_an_extra_for_each_major_and_is_tested_with_each(tmp_path):
    project = tiny_project(tmp_path / "tiny", module="f'tiny.cu{os.environ[\"MAJOR\"]}._C'")
    test = f"python -c 'import tiny.cu{{cuda_major}}._C' && echo {{cuda}} >> '{tmp_path}/tested'"
    arguments = (*BOTH, "--merge-cuda", "--env", "MAJOR={cuda_major}", "--test-command", test)
    report = build(project, *arguments, output=tmp_path / "out").report
    (wheel,) = report["wheels"]
    assert wheels_in(tmp_path / "out") == ["tiny-1.0"] and report["findings"] == []
    extras = {
        name: line.rpartition("extra == ")[2]
        for name, line in zip(requirements(wheel), wheel["requires"], strict=True)
    }
    assert extras == {"nvidia-cuda-runtime-cu12": '"cu12"', "nvidia-cuda-runtime": '"cu13"'}
    assert len(wheel["loaded"]) == 2
    assert sorted((tmp_path / "tested").read_text().split()) == ["12.8", "13.0"]


def test_builds_that_cannot_be_merged_are_kept_apart(tmp_path):
    report = build(
        tiny_project(tmp_path / "tiny"), *BOTH, "--merge-cuda", output=tmp_path / "out", exit_code=3
    ).report
    assert "each CUDA version has its own tiny/_C." in report["error"]["message"]
    assert wheels_in(tmp_path / "out") == ["cu128/tiny-1.0", "cu130/tiny-1.0"]


def test_a_wheel_with_no_binaries_is_built_once(tmp_path):
    setup = "from setuptools import setup\nsetup(name='plain', version='1', py_modules=['plain'])"
    project = write_files(tmp_path / "plain", {"setup.py": setup, "plain.py": ""})
    result = build(project, "--arch", "x86_64,aarch64", output=tmp_path / "out")
    assert [Path(wheel["path"]).name for wheel in result.report["wheels"]] == ["plain-1-py3-none-any.whl"]
    assert result.stderr.count("Building for") == 1


@pytest.mark.real
def test_the_oldest_and_newest_pythons_on_both_processors(tmp_path):
    oldest, newest = PINNED_PYTHONS[0], PINNED_PYTHONS[-1]
    pythons = f"{oldest},{newest}"
    arguments = (
        "--arch",
        "aarch64,x86_64",
        "--python",
        pythons,
        "--test-command",
        "python -c 'import tiny._C'",
    )
    report = build(tiny_project(tmp_path / "tiny"), *arguments, output=tmp_path / "out").report
    tags = sorted(wheel["path"].rsplit("-", 2)[1] for wheel in report["wheels"])
    assert tags == sorted(python.abi_tag for python in (oldest, newest) * 2) and report["findings"] == []


@pytest.mark.real
def test_two_pythons_that_give_one_file_name_are_each_tagged_for_their_module(tmp_path):
    project = tiny_project(
        tmp_path / "tiny", setup_options="options={'bdist_wheel': {'py_limited_api': 'cp310'}}"
    )
    report = build(project, "--python", "3.11,3.12", output=tmp_path / "out").report
    assert [wheel["path"].rsplit("-", 2)[1] for wheel in report["wheels"]] == ["cp311", "cp312"]


@pytest.mark.real
@pytest.mark.parametrize("cuda", ["12.9", "13.1"])
def test_the_demo_with_other_cuda_versions(tmp_path, cuda):
    report = build(CSRC, "--cuda", cuda, output=tmp_path).report
    assert [(wheel["arch"], len(wheel["loaded"])) for wheel in report["wheels"]] == [
        ("aarch64", 2),
        ("x86_64", 2),
    ]
    assert report["findings"] == []
