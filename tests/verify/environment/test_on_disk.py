"""Environments that uv really installs, for an architecture that need not be this one."""

import os
from pathlib import Path

import pytest

from tests.support.binaries import library
from tests.support.environments import NEW_TORCH, OLD_TORCH, PURE, binary, extension, install, judged, torch
from tests.support.verifying import calling

pytestmark = pytest.mark.usefixtures("index")


def check(index, *arguments, **options):
    return judged("--venv", "env", "--index-url", index.url, "--gpu", "spark", *arguments, **options)


def test_the_package_and_the_symbol_or_library_behind_an_import_error(index, tmp_path):
    extension(index, "2.0", NEW_TORCH)
    trap = {"trap.pth": f"import os; os.mkdir({str(tmp_path / 'ran')!r})"}
    install(
        torch(index, "2.1.0", NEW_TORCH),
        extension(index, "1.0", OLD_TORCH),
        binary(index, "linker", needs=["libabsent.so.1"], source=calling("absent")),
        index.wheel("trap", files=trap, tag=PURE),
    )
    report = check(index)
    assert [(f["wheel"], f["check"], f["subject"], f["fix"]) for f in report["findings"]] == [
        ("ext", "torch-abi", OLD_TORCH, "use ext==2.0"),
        (
            "linker",
            "library-not-found",
            "libabsent.so.1",
            "install it on the machine, and pass --exclude libabsent.so.1",
        ),
    ]
    assert not (tmp_path / "ran").exists()


def test_what_is_on_the_disk_counts_and_not_what_was_installed(index):
    site = install(torch(index, "2.1.0", NEW_TORCH), extension(index, "2.0", NEW_TORCH))
    assert check(index)["findings"] == []
    (site / "torch/lib/libc10.so").unlink()
    assert {name: each[0] for name, each in check(index)["errors"].items()} == {
        "torch": "file-missing",
        "ext": "library-not-found",
    }


def test_requirements_that_are_not_met_and_cpu_builds(index):
    binary(index, "cpu", arch="x86_64", gpus=[90])
    install(
        binary(index, "cpu"), index.wheel("top", tag=PURE, requires=["absent", "cpu>=2", 'no; extra == "x"'])
    )
    assert {(f["wheel"], f["check"]) for f in check(index)["findings"]} == {
        ("absent", "dependency-missing"),
        ("cpu", "dependency-conflict"),
        ("cpu", "no-gpu-code"),
    }


@pytest.mark.parametrize("size", [0, 3000])
def test_a_library_that_is_cut_short_is_to_be_installed_again(index, size):
    files = {"nvidia/cu13/lib/libcudart.so.13": library("libcudart.so.13")}
    site = install(binary(index, "demo"), index.wheel("nvidia-cuda-runtime", "13.0.96", files))
    for path in site.rglob("*.so*"):
        os.truncate(path, size)
    assert check(index)["errors"] == {
        name: ("record-mismatch", f"pip install --force-reinstall --no-deps {name}=={version}")
        for name, version in (("demo", "1.0"), ("nvidia-cuda-runtime", "13.0.96"))
    }


@pytest.mark.parametrize(
    ("path", "first", "second", "outcome"),
    [
        ("shared/a.py", "x = 1", "x = 2", "warning"),
        ("shared/a.py", "x = 1", "x = 1", None),
        ("tests/a.py", "x = 1", "x = 2", None),
        ("shared/a.txt", "1", "2", None),
        ("shared/__init__.py", "", "x = 1", "warning"),
        ("shared/__init__.py", "", "import pkgutil", None),
        ("shared/__init__.py", "x = 1", "", "skipped"),
    ],
)
def test_a_file_that_two_packages_wrote(index, path, first, second, outcome):
    install(binary(index, "demo", files={path: first}))
    install(index.wheel("other", files={path: second}, tag=PURE))
    report = check(index)
    seen = [(f["severity"], f["check"], f["wheel"]) for f in report["findings"]]
    seen += [("skipped", each["check"], each["wheel"]) for each in report["skipped"]]
    assert seen == ([(outcome, "file-conflict", "demo")] if outcome else [])


def test_packages_of_another_python(index):
    site = install(binary(index, "demo"))
    site.parent.rename(site.parent.with_name("python3.13"))
    assert check(index)["errors"]["demo"][0] == "python-abi"


def test_an_extra_that_a_package_asks_for_must_be_there(index):
    middle = index.wheel("middle", tag=PURE, requires=['absent; extra == "x"'])
    install(middle, index.wheel("top", tag=PURE, requires=["middle[x]"]))
    assert list(check(index)["errors"]) == ["absent"]


def test_condas_libraries_and_stray_ones_are_listed_as_not_read(index):
    site = install(binary(index, "demo", needs=["libyaml.so.2"]))
    Path("env/conda-meta").mkdir()
    for path in (Path("env/lib/libyaml.so.2"), site / "demo/_C.abi3.so"):
        path.touch()
    report = check(index)
    assert report["ok"] and all(word in str(report["skipped"]) for word in ("conda's", "demo/_C.abi3.so"))


def test_what_cannot_be_read_is_listed(index):
    site = install(binary(index, "editable", gpus=[90]))
    (site / "editable-1.0.dist-info/direct_url.json").write_text('{"dir_info": {"editable": true}}')
    (site / "old-1.0.egg-info").mkdir()
    report = check(index)
    assert [each["reason"].split()[0] for each in report["skipped"]] == ["old", "editable"]
    assert report["packages"][0]["read"] is False


@pytest.mark.parametrize("folder", ["index", "absent"])
def test_a_folder_that_is_no_environment_is_refused_by_name(index, folder):
    index.wheel("demo")
    assert f"{folder} is no Python environment" in judged("--venv", folder, exit_code=2)["error"]["message"]


def test_another_target_than_its_own_is_refused(index):
    install(binary(index, "demo"))
    assert (
        "is for aarch64 and Python 3.12" in check(index, "--arch", "x86_64", exit_code=2)["error"]["message"]
    )


def test_an_editable_torch_is_not_said_to_lack_its_libraries(index):
    site = install(index.wheel("torch", "2.1.0", tag=PURE), extension(index, "1.0", NEW_TORCH))
    assert list(check(index)["errors"]) == ["ext"]
    (site / "torch-2.1.0.dist-info/direct_url.json").write_text('{"dir_info": {"editable": true}}')
    report = check(index)
    assert report["ok"] and "libc10.so may come from torch" in str(report["skipped"])


@pytest.mark.parametrize("named", ["env", "env/lib/python3.12/site-packages"])
@pytest.mark.parametrize(("includes", "failing"), [("true", set()), ("false", {"ext", "absent"})])
def test_what_seems_to_be_missing_may_be_among_the_systems_packages(index, named, includes, failing):
    install(extension(index, "1.0", NEW_TORCH), index.wheel("top", tag=PURE, requires=["absent"]))
    Path("env/pyvenv.cfg").write_text(f"include-system-site-packages = {includes}\n")
    assert set(judged("--venv", named, "--index-url", index.url)["errors"]) == failing


def test_a_file_that_cannot_be_opened_is_not_blamed_on_the_version(index, monkeypatch):
    def refuse(site, path):
        raise PermissionError(13, "Permission denied", path)

    install(binary(index, "demo"))
    monkeypatch.setattr("tms_wheelkit.verify.environment.on_disk._read_member", refuse)
    assert check(index)["errors"]["demo"][1] == "check its permissions"
