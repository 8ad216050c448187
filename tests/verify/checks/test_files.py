"""File modes, debug information and shared paths, with pip and uv as the judges."""

import pytest

from tests.support.binaries import library, program
from tests.support.installing import installs
from tests.support.verifying import found, local_index, verify
from tests.support.wheels import make_wheel, with_modes
from tms_wheelkit.platforms import host_arch

PURE = "py3-none-any"
NATIVE = f"py3-none-manylinux_2_28_{host_arch()}"


def severities(report, check):
    return sorted(each.severity for each in report.findings if each.check == check)


@pytest.mark.parametrize("mode", [0o100755, 0o100644, 0o755])
def test_programs_that_pip_leaves_without_their_bit(tmp_path, mode):
    programs = {"demo/tool": program(arch=host_arch()), "demo-1.0.data/scripts/run": "#!/bin/sh\n"}
    others = {
        "demo/libx.so": library(arch=host_arch()),
        "demo/__init__.py": "#!/bin/python\nrun(HERE / 'tool')",
    }
    wheel = with_modes(make_wheel(tmp_path, programs | others, tag=NATIVE), {}, mode)
    assert installs("pip", tmp_path / "site", wheel)
    installed = zip(programs, ("demo/tool", "bin/run"), strict=True)
    lacking = {name for name, path in installed if not (tmp_path / "site" / path).stat().st_mode & 0o111}
    assert found(verify(wheel), "not-executable") == {("error", name, None) for name in lacking}
    assert bool(lacking) is (mode != 0o100755)


@pytest.mark.parametrize(
    ("path", "source", "severity"),
    [
        ("demo/tool", "", "warning"),
        ("demo/tool", "os.chmod('tool', 0o755)", "note"),
        ("demo/tests/tool", "", "note"),
    ],
)
def test_a_program_that_may_not_need_its_bit(tmp_path, path, source, severity):
    wheel = with_modes(make_wheel(tmp_path, {path: program(), "demo/__init__.py": source}), {})
    assert severities(verify(wheel), "not-executable") == [severity]


@pytest.mark.parametrize(("flags", "expected"), [(["-g"], ["note"]), (["-g", "-Wl,--strip-debug"], [])])
def test_debug_information(tmp_path, flags, expected):
    source = "".join(f"struct type_{n} {{ int field_{n}; }};" for n in range(12_000))
    built = library(source=source, flags=["-fno-eliminate-unused-debug-types", *flags])
    assert severities(verify(make_wheel(tmp_path, {"demo/libx.so": built})), "debug-info") == expected


@pytest.mark.quick
@pytest.mark.parametrize(
    ("path", "ours", "theirs", "expected"),
    [
        ("space/core.py", "a = 1", "a = 2", ["error"]),
        ("space/core.py", "a = 1", "a = 1", []),
        ("space/__init__.py", "", "# A licence", []),
        ("space/__init__.py", "__path__ = __import__('pkgutil').extend_path(__path__, __name__)", "", []),
        ("space/__init__.py", "", "from .core import a", ["error"]),
        ("space/table.json", "1", "2", ["warning"]),
        ("tests/conftest.py", "a = 1", "a = 2", ["note"]),
        ("README.md", "a", "b", ["note"]),
    ],
)
def test_a_path_that_a_requirement_writes_too(tmp_path, path, ours, theirs, expected):
    make_wheel(
        tmp_path / "index", {f"dep-1.0.data/purelib/{path}": theirs, "dep.py": "1"}, name="dep", tag=PURE
    )
    for tag in (PURE, NATIVE):
        wheel = make_wheel(tmp_path, {path: ours, "space/own.py": ""}, tag=tag, requires=["dep"])
        assert severities(verify(wheel, **local_index(tmp_path)), "file-conflict") == expected


@pytest.mark.quick
def test_an_installer_lets_the_last_copy_win(tmp_path):
    dep = make_wheel(tmp_path / "index", {"space/core.py": "theirs"}, name="dep", tag=PURE)
    wheel = make_wheel(tmp_path, {"space/core.py": "ours"}, tag=PURE, requires=["dep"])
    assert installs("uv", tmp_path / "site", wheel) and installs("uv", tmp_path / "site", dep)
    assert (tmp_path / "site/space/core.py").read_text() == "theirs"
    assert found(verify(wheel, **local_index(tmp_path)), "file-conflict") == {
        ("error", "space/core.py", "dep")
    }
