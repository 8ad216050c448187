"""Which builds are made, where their wheels go, and what is refused before compiling."""

import sys
from pathlib import Path

import pytest
from packaging.utils import parse_wheel_filename

from tms_wheelkit.builder import plan
from tms_wheelkit.builder.source.project import read_project
from tms_wheelkit.errors import SettingsError
from tms_wheelkit.platforms import PythonVersion, host_arch
from tms_wheelkit.settings.keys import Settings

pytestmark = pytest.mark.quick


def test_the_default_is_this_machine_and_python():
    (job,) = plan.plan_jobs(Settings())
    assert (job.arch, str(job.cuda), job.python) == (host_arch(), "13.0", PythonVersion.running())


def test_every_combination_is_built_oldest_python_first():
    jobs = plan.plan_jobs(Settings(arch="arm64,sbsa,amd64", cuda="12.8,cu130,13", python="3.13,3.10"))
    assert len(jobs) == len(set(jobs)) == 8
    assert [str(job.python) for job in jobs] == ["3.10", "3.13"] * 4


@pytest.mark.parametrize(
    ("given", "folders"),
    [
        ({"cuda": "13.0"}, [""]),
        ({"cuda": "12.8,13.0"}, ["cu128", "cu130"]),
        ({"cuda": "12.8,13.0", "merge_cuda": True}, ["", ""]),
        ({"cuda": "12.8,12.9", "local_version": True}, ["", ""]),
        ({"torch": "2.11"}, [""]),
        ({"torch": "2.11,2.9.1"}, ["torch2.9.1", "torch2.11"]),
        ({"torch": "2.9,2.11", "local_label": "pt{torch}"}, ["", ""]),
        ({"torch": "2.9,2.11", "cuda": "12.8,13.0", "merge_cuda": True}, ["torch2.9", "torch2.11"] * 2),
        (
            {"torch": "2.9,2.11", "cuda": "12.8,13.0"},
            ["cu128/torch2.9", "cu128/torch2.11", "cu130/torch2.9", "cu130/torch2.11"],
        ),
    ],
)
def test_output_folders(given, folders):
    settings = Settings(**given)
    assert [plan.output_folder(job, settings) for job in plan.plan_jobs(settings)] == [
        Path("wheelhouse", f) for f in folders
    ]


@pytest.mark.parametrize(
    ("given", "said"),
    [
        ({"cuda": "13.0,13.0.2"}, "same file names"),
        ({"cuda": "13.0.1,13.0.2", "local_version": True}, "same file names"),
        ({"cuda": "12.8,12.9,13.0", "merge_cuda": True}, "one cu12 extra"),
        ({"merge_cuda": True, "local_version": True}, "choose one"),
        ({"merge_cuda": True, "local_label": "a"}, "choose one"),
        ({"local_label": "cuda {cuda}"}, "'cuda 13.0', which is no valid local version"),
        ({"local_label": "torch{torch}"}, "name a --torch"),
        ({"local_label": "cu{cuda_major}", "torch": "2.9,2.11"}, "add {torch} to it"),
        ({"local_label": "cu{cuda_major}", "cuda": "12.8,12.9"}, "add {cuda_major}{cuda_minor} to it"),
        ({"torch": "2"}, "not a torch version"),
        ({"torch": "2.11.0+cu130"}, "--cuda chooses among its builds"),
        ({"cuda": "11.8"}, "12.8, 12.9"),
        ({"arch": "aarch64,x86_64", "plat": "manylinux_2_28_x86_64"}, "not a tag for aarch64"),
    ],
)
def test_refusals(given, said):
    with pytest.raises(SettingsError, match=said):
        plan.plan_jobs(Settings(**given))


@pytest.mark.parametrize(
    ("system", "given", "backend"),
    [
        ("linux", {}, "toolchain"),
        ("linux", {"image": "mine"}, "container"),
        ("linux", {"image": "mine", "backend": "toolchain"}, "toolchain"),
        ("linux", {"backend": "container"}, "container"),
        ("darwin", {}, "container"),
    ],
)
def test_backend_choice(monkeypatch, system, given, backend):
    monkeypatch.setattr(sys, "platform", system)
    assert plan.choose_backend(Settings(**given)) == backend


@pytest.mark.parametrize(
    ("tag", "served"),
    [
        ("cp311-cp311", ["3.11"]),
        ("cp311-abi3", ["3.11", "3.13"]),
        ("py3-none", ["3.10", "3.11", "3.13", "3.13t"]),
        ("cp313-cp313t", ["3.13t"]),
    ],
)
def test_which_pythons_a_wheel_covers(tag, served):
    name, pythons = f"a-1-{tag}-linux_aarch64.whl", ["3.10", "3.11", "3.13", "3.13t"]
    tags = parse_wheel_filename(name)[3]
    assert [
        python for python in pythons if plan.tags_cover_python(tags, PythonVersion.parse(python))
    ] == served


@pytest.mark.parametrize(
    ("file", "text"),
    [
        ("pyproject.toml", '[project]\nrequires-python = ">=3.11.4"'),
        ("PKG-INFO", "Requires-Python: >=3.11.4\n"),
    ],
)
def test_a_python_that_the_project_excludes_is_refused(tmp_path, file, text):
    (tmp_path / file).write_text(text)
    plan.check_requires_python(
        read_project(tmp_path).requires_python, plan.plan_jobs(Settings(python="3.11"))
    )
    with pytest.raises(SettingsError, match=r"3\.10 is not"):
        plan.check_requires_python(
            read_project(tmp_path).requires_python, plan.plan_jobs(Settings(python="3.10,3.11"))
        )
