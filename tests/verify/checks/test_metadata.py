"""Metadata that PyPI or an installer refuses, with pip and uv as the judges."""

import subprocess
import venv

import pytest

from tests.support.installing import INSTALLERS, installs
from tests.support.verifying import verify
from tests.support.wheels import make_wheel
from tms_wheelkit.platforms import host_arch

PURE = "py3-none-any"
NATIVE = f"py3-none-manylinux_2_28_{host_arch()}"


def severities(report, check):
    return sorted(each.severity for each in report.findings if each.check == check)


def with_metadata(folder, standard, headers, **options):
    wheel = make_wheel(folder, {"demo.py": ""}, tag=PURE, headers=headers, standard=standard, **options)
    return severities(verify(wheel), "metadata-invalid")


@pytest.mark.quick
@pytest.mark.parametrize(
    ("standard", "refused", "taken"),
    [
        ("2.1", "Classifier: Topic :: Nonsense", "Classifier: Topic :: Utilities"),
        ("2.1", "Classifier: Natural Language :: Ukranian", "Classifier: Natural Language :: Ukrainian"),
        ("2.1", "Summary: " + "x" * 513, "Summary: " + "x" * 512),
        ("2.1", "License-Expression: MIT", "License-File: LICENSE"),
        ("2.4", "License-Expression: Mine", "License-Expression: MIT"),
        ("2.4", "License-Expression: MIT\nLicense: MIT", "License: MIT"),
        ("2.1", "Description-Content-Type: text/html", "Description-Content-Type: UNKNOWN"),
        ("2.1", "Author-email: me at home", "Author-email: A <a@python.org>, B <b@python.org>"),
        ("2.1", "Home-page: python.org", "Home-page: UNKNOWN"),
        ("2.1", f"Project-URL: {'x' * 33}, https://python.org", "Project-URL: Home, https://python.org"),
        ("2.1", "Provides-Dist: a @ https://python.org/a.zip", "Provides-Dist: a==1"),
        ("2.1", "Summary: a\nSummary: b", "Platform: a\nPlatform: b"),
    ],
    ids=lambda text: text[:30],
)
def test_what_only_pypi_refuses_is_a_warning(tmp_path, standard, refused, taken):
    assert with_metadata(tmp_path, standard, [refused]) == ["warning"]
    assert with_metadata(tmp_path, standard, [taken]) == []


@pytest.mark.quick
def test_a_wheel_that_is_not_meant_for_pypi_gets_notes(tmp_path):
    assert with_metadata(tmp_path, "2.0", []) == ["warning"]
    assert with_metadata(tmp_path, "2.0", [], version="1.0+cu130") == ["note"]
    assert with_metadata(tmp_path, "2.0", ["Classifier: Private :: Do Not Upload"]) == ["note", "note"]


@pytest.mark.quick
@pytest.mark.parametrize(
    ("lines", "expected"),
    [
        ("Tool = demo:main\ntool = demo.cli:App.run [extra]\n[other]\nany name = 100%", []),
        ("my tool = demo:main", ["warning"]),
        ("bin/tool = demo:main", ["error"]),
        ("tool = demo", ["error"]),
        ("tool", ["error"]),
        ("tool = demo:a\ntool = demo:b", ["error"]),
    ],
)
def test_entry_points_are_an_error_where_an_installer_refuses_them(tmp_path, lines, expected):
    files = {"demo.py": "", "demo-1.0.dist-info/entry_points.txt": f"[console_scripts]\n{lines}\n"}
    wheel = make_wheel(tmp_path, files, tag=PURE)
    assert severities(verify(wheel), "metadata-invalid") == expected
    assert all(installs(name, tmp_path / name, wheel) for name in ("uv", "pip")) is (expected != ["error"])


@pytest.mark.quick
@pytest.mark.parametrize(
    ("platform", "expected"),
    [
        ("manylinux2010_aarch64", ["error"]),
        ("manylinux_2_12_aarch64", ["error"]),
        ("manylinux2010_aarch64.manylinux2014_aarch64", ["warning"]),
        ("manylinux_2_12_aarch64.manylinux2014_aarch64", []),
        ("manylinux2010_x86_64", []),
        ("linux_armv7l", []),
        ("musllinux_1_2_ppc64", ["warning"]),
        ("macosx_11_1_arm64", ["warning"]),
        ("macosx_10_9_x86_64", []),
    ],
)
def test_the_tags_that_pypi_takes(tmp_path, platform, expected):
    wheel = make_wheel(tmp_path, {"demo.py": ""}, tag=f"py3-none-{platform}")
    assert severities(verify(wheel), "platform-tag") == expected


@pytest.mark.quick
@pytest.mark.parametrize(
    "declared", [f"py3-none-linux_{host_arch()}", "py3-none-linux_s390x", "py2-none-any"]
)
def test_other_tags_in_the_wheel_file_matter_where_pip_check_says_so(tmp_path, declared):
    wheel = make_wheel(tmp_path, {"demo.py": ""}, name="wheelkit_tags", tag=NATIVE, wheel_tag=declared)
    venv.create(tmp_path / "env")
    python = ["--python", tmp_path / "env/bin/python"]
    subprocess.run([*INSTALLERS["uv"], "install", "--no-index", *python, wheel], check=True)
    said = subprocess.run([*INSTALLERS["pip"], *python, "check"], capture_output=True, text=True).stdout
    assert severities(verify(wheel), "platform-tag") == ["warning" if "wheelkit" in said else "note"]
