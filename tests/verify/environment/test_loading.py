"""--load for requirements files and environments. The judges are the target's real Python and loader."""

import pytest

from tests.support.binaries import library, module
from tests.support.cli import call_cli
from tests.support.environments import PURE, SPARK, binary, install, judge, judged
from tests.support.verifying import calling
from tms_wheelkit.files import sha256_of

pytestmark = pytest.mark.usefixtures("usual_cache")
LOAD = (*SPARK, "--load")


def pure(index, name, init, **options):
    return index.wheel(name, files={f"{name}/__init__.py": init}, tag=PURE, **options)


def loaded(report):
    return {package["name"] for package in report["packages"] if package["loaded"]}


def test_a_healthy_set_is_imported_and_ends_in_a_plain_ok(index, monkeypatch):
    monkeypatch.setattr("tms_wheelkit.verify.real_load.host_has_sve", lambda: False)
    binary(index, "kernels", gpus=[120])
    pure(index, "inner", "raise SystemExit('only top may import this, and it does not')")
    pure(index, "top", "import kernels", requires=["kernels", "inner"])
    report = judge(index, "top", *LOAD)
    assert (report["findings"], report["skipped"], loaded(report)) == ([], [], {"kernels", "top"})
    text = call_cli("verify", "-r", "requirements.txt", "--index-url", index.url, *LOAD).stdout
    assert "Loaded 2 packages" in text and text.endswith("\nOK\n")


@pytest.mark.parametrize(
    ("init", "words"),
    [
        ("open(__path__[0] + '/kernel.cu')", "kernel.cu"),
        ("import undeclared", "undeclared"),
        ("1 / 0", "Zero"),
    ],
)
def test_an_import_that_fails_is_an_error_that_only_the_load_sees(index, init, words):
    pure(index, "demo", init)
    assert judge(index, "demo")["ok"]
    report = judge(index, "demo", *LOAD)
    assert report["errors"]["demo"][0] == "import-failed" and words in report["findings"][0]["message"]


def test_a_package_may_import_what_another_line_brings(index):
    pure(index, "demo", "import undeclared")
    pure(index, "undeclared", "")
    assert loaded(judge(index, "demo\nundeclared", *LOAD)) == {"demo", "undeclared"}


def test_one_broken_package_is_one_error_however_many_import_it(index):
    binary(index, "base", source=calling("nowhere"))
    pure(index, "top", "import base", requires=["base"])
    assert list(judge(index, "top", *LOAD)["errors"]) == ["base"]


def test_two_packages_that_blame_each_other_do_not_pass(index):
    pure(index, "one", "import two\n1 / 0")
    pure(index, "two", "import one\n1 / 0")
    assert not judge(index, "one\ntwo", *LOAD)["ok"]


def test_what_the_load_disproves_is_dropped(index):
    init = "import ctypes as c\ngetattr(c, 'CD' + 'LL')(__path__[0] + '/lib/libdep.so.1')\nfrom . import _C"
    files = {"demo/__init__.py": init, "demo/lib/libdep.so.1": library("libdep.so.1")}
    binary(index, "demo", needs=["libdep.so.1"], files=files)
    assert judge(index, "demo")["errors"]["demo"][0] == "library-not-found"
    assert judge(index, "demo", *LOAD)["findings"] == []


def test_a_library_that_the_target_is_to_get_from_apt_fails_no_import(index):
    binary(index, "viewer", needs=["libxcb.so.1"])
    pure(index, "top", "import viewer", requires=["viewer"])
    report = judge(index, "top", *LOAD)
    assert [each["check"] for each in report["findings"]] == ["system-library"]
    assert "libxcb.so.1" in report["skipped"][0]["reason"]


def test_an_installed_environment_is_loaded_from_a_copy(index):
    writing = "open(__path__[0] + '/table.txt', 'w').write('changed'); from . import _C"
    good = {"good/__init__.py": writing, "good/table.txt": "kept", "good/_C.so": module()}
    site = install(index.wheel("good", files=good), pure(index, "bad", "import os; os.abort()"))
    before = {path: sha256_of(path) for path in site.rglob("*") if path.is_file()}
    report = judged("--venv", "env", "--index-url", index.url, "--load")
    assert (list(report["errors"]), loaded(report)) == (["bad"], {"good"})
    assert {path: sha256_of(path) for path in site.rglob("*") if path.is_file()} == before


def test_a_system_library_is_named_though_a_package_imported_elsewhere_has_a_copy(index):
    binary(
        index, "other", files={"other/_D.abi3.so": module(), "other/libgomp.so.1": library("libgomp.so.1")}
    )
    init = "import os\nif os.sep:\n    from . import _C"
    files = {"demo/__init__.py": init, "demo/optional.py": "import other"}
    binary(index, "demo", needs=["libgomp.so.1"], files=files)
    assert judge(index, "demo\nother")["system_packages"] == ["libgomp1"]


def test_a_package_that_wants_a_gpu_is_counted_as_not_checked(index):
    pure(index, "demo", "raise ImportError('no GPU')")
    report = judge(index, "demo", *LOAD)
    assert report["ok"] and "does not show that demo imports" in str(report["skipped"])
