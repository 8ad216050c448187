"""Tags, the output folder, and what repair refuses."""

import zipfile

import pytest

from tests.support.binaries import library, module
from tests.support.cli import call_cli, run_cli
from tests.support.verifying import CUDART, calling, cuda_wheel, defining, found, header_values, repair
from tests.support.wheels import make_wheel, members_of
from tms_wheelkit import Settings, repair_wheel
from tms_wheelkit.wheel.contents import ContentPass
from tms_wheelkit.wheel.read import read_wheel


def needing_glibc(tmp_path, version):
    (tmp_path / "versions").write_text(f"GLIBC_{version} {{ global: newer; }};")
    flags = (f"-Wl,--version-script={tmp_path / 'versions'}", "-nostdlib")
    return module(
        source=calling("newer"), needs=[library("libm.so.6", source=defining("newer"), flags=flags)]
    )


@pytest.mark.parametrize(
    ("before", "glibc", "plat", "after"),
    [
        ("linux_aarch64", "2.17", None, "manylinux_2_28_aarch64"),
        ("manylinux2014_sbsa", "2.17", None, "manylinux_2_28_aarch64"),
        ("manylinux2014_aarch64", "2.17", None, "manylinux2014_aarch64"),
        ("manylinux_2_28_aarch64", "2.35", None, "manylinux_2_35_aarch64"),
        ("linux_aarch64", "2.17", "manylinux2014", "manylinux_2_17_aarch64"),
    ],
)
def test_the_true_tag(tmp_path, before, glibc, plat, after):
    wheel = make_wheel(
        tmp_path,
        {"demo/_C.so": needing_glibc(tmp_path, glibc)},
        tag=f"cp39-abi3-{before}",
        wheel_tag="cp39-abi3-linux_aarch64",
    )
    report, repaired = repair(wheel, plat=plat)
    assert (repaired.name, report.findings) == (f"demo-1.0-cp39-abi3-{after}.whl", ())
    assert header_values(repaired, "Tag", "WHEEL") == [f"cp39-abi3-{after}"]


def test_a_policy_that_the_symbols_break_is_rejected(tmp_path):
    report, written = repair(
        make_wheel(tmp_path, {"demo/_C.so": needing_glibc(tmp_path, "2.35")}), plat="manylinux_2_28"
    )
    assert (found(report), written.parent.name) == ({("error", "platform-tag")}, "rejected")


def test_the_same_bytes_twice_and_elsewhere(tmp_path):
    wheel = cuda_wheel(
        tmp_path, runpath="/usr/local/cuda/lib64", requires=(), tag="cp312-cp312-linux_aarch64"
    )
    _, once = repair(wheel)
    again, twice = repair(once)
    assert (again.wheels[0].changes, twice.read_bytes()) == ((), once.read_bytes())
    elsewhere = {"TMS_WHEELKIT_CACHE_DIR": tmp_path / "cache", "TZ": "Asia/Tokyo", "PYTHONHASHSEED": "7"}
    run_cli("repair", wheel, "-o", tmp_path / "other", "--jobs", "1", env=elsewhere)
    assert (tmp_path / "other" / once.name).read_bytes() == once.read_bytes()


def test_a_dry_run_prints_the_plan_and_writes_nothing(tmp_path):
    wheel = cuda_wheel(tmp_path, runpath=None, requires=())
    planned = call_cli("repair", wheel, "--dry-run", "-o", tmp_path / "out", "--format", "json").json()[
        "wheels"
    ][0]
    assert "RUNPATH is now $ORIGIN/../nvidia/cu13/lib" in call_cli("repair", wheel, "--dry-run").stdout
    assert list(tmp_path.iterdir()) == [wheel]
    done = call_cli("repair", wheel, "-o", tmp_path / "out", "--format", "json").json()["wheels"][0]
    assert (planned["path"], planned["changes"]) == (done["path"], done["changes"])
    assert [change["action"] for change in done["changes"]] == ["search-path", "requirement"]


@pytest.mark.parametrize(
    ("needs", "flags", "code"), [([], [], 0), (["libgone.so"], [], 1), ([], ["--max-size", "1KB"], 1)]
)
def test_a_dry_run_ends_as_the_real_run(tmp_path, needs, flags, code):
    wheel = cuda_wheel(tmp_path, needs=[CUDART, *needs], runpath=None)
    command = ["repair", wheel, "-o", tmp_path / "out", "--format", "json", *flags]
    dry = call_cli(*command, "--dry-run")
    assert list(tmp_path.iterdir()) == [wheel]
    real = call_cli(*command)
    assert (dry.returncode, real.returncode) == (code, code)
    assert dry.json()["findings"] == real.json()["findings"]
    assert dry.json()["wheels"][0]["path"] == real.json()["wheels"][0]["path"]


@pytest.mark.quick
@pytest.mark.parametrize(
    ("files", "is_refused"),
    [
        ({"demo/zeros": 70 << 20}, True),
        ({"demo/zeros": 1 << 20, "../x": 1}, True),
        ({"demo/zeros": 1 << 20}, False),
    ],
)
def test_what_the_directory_shows_is_refused_before_anything_is_inflated(
    tmp_path, monkeypatch, files, is_refused
):
    wheel = make_wheel(tmp_path, {name: bytes(size) for name, size in files.items()}, tag="py3-none-any")
    inflated, start = [], ContentPass.start

    def counting(self, entries, *arguments):
        inflated.extend(entry.size for entry in entries)
        start(self, entries, *arguments)

    monkeypatch.setattr(ContentPass, "start", counting)
    report = repair_wheel(wheel, Settings(output_dir=tmp_path / "out"))
    assert (report.error is not None, sum(inflated) == 0) == (is_refused, is_refused)


@pytest.mark.parametrize("folder", [".", "rejected"])
def test_the_input_is_never_overwritten(tmp_path, folder):
    wheel = cuda_wheel(tmp_path / folder, needs=[CUDART, "libgone.so"], runpath=None)
    before = wheel.read_bytes()
    result = call_cli("repair", wheel, "-o", tmp_path)
    assert (result.returncode, "overwrite the input" in result.stderr, wheel.read_bytes()) == (
        2,
        True,
        before,
    )


@pytest.mark.quick
@pytest.mark.parametrize("flags", [[], ["--dry-run"]])
@pytest.mark.parametrize("folder", ["file", "file/below", "taken"])
def test_an_output_folder_that_cannot_take_the_wheel(tmp_path, folder, flags):
    wheel = make_wheel(tmp_path, {"demo/a.py": ""}, tag="py3-none-any")
    (tmp_path / "file").touch()
    (tmp_path / "taken" / wheel.name).mkdir(parents=True)
    result = call_cli("repair", wheel, "-o", tmp_path / folder, *flags)
    assert (result.returncode, "--output-dir" in result.stderr) == (2, True)


def test_two_inputs_cannot_become_one_output(tmp_path):
    wheels = [cuda_wheel(tmp_path / folder) for folder in "ab"]
    result = call_cli("repair", *wheels, "-o", tmp_path / "out")
    assert (result.returncode, "would both become" in result.stderr) == (2, True)


@pytest.mark.quick
@pytest.mark.parametrize(("member", "cause"), [("demo/a.py", "RECORD"), ("../escape.py", "escape")])
def test_tampered_and_escaping_members_are_refused_and_other_wheels_go_on(tmp_path, member, cause):
    good, bad = (
        make_wheel(tmp_path, {"demo/a.py": "1"}, name=name, tag="py3-none-any") for name in ("good", "bad")
    )
    members = members_of(bad) | {member: b"2"}
    with zipfile.ZipFile(bad, "w") as archive:
        for name, data in members.items():
            archive.writestr(name, data)
    result = call_cli("repair", bad, good, "-o", tmp_path / "out")
    assert (result.returncode, cause in result.stderr) == (2, True)
    assert [path.name for path in (tmp_path / "out").iterdir()] == [good.name]


def test_a_damaged_library_is_refused(tmp_path):
    wheel = cuda_wheel(tmp_path, {"demo/_C.so": module(source="char table[400000] = {1};", needs=[CUDART])})
    data = bytearray(wheel.read_bytes())
    data[data.index(b"demo/_C.so") + 300] ^= 0xFF
    wheel.write_bytes(data)
    result = call_cli("repair", wheel, "-o", tmp_path / "damaged")
    assert (result.returncode, "demo/_C.so" in result.stderr) == (2, True)


def test_an_older_wheel_of_the_same_name_is_mentioned_and_stays(tmp_path):
    output = tmp_path / "out"
    _, passing = repair(good := cuda_wheel(tmp_path / "good"), output_dir=output)
    result = call_cli("repair", cuda_wheel(tmp_path / "bad", needs=["libgone.so"]), "-o", output)
    assert result.returncode == 1 and f"is still at {passing}" in result.stdout and passing.exists()
    report, _ = repair(good, output_dir=output, strict=True)
    assert report.ok and [each.subject for each in report.findings] == [str(output / "rejected" / good.name)]


def test_several_wheels_are_each_read_once(tmp_path, monkeypatch):
    wheels = [cuda_wheel(tmp_path, name=name, runpath=None) for name in "abc"]
    reads = []

    def counted(path, **options):
        reads.append(path)
        return read_wheel(path, **options)

    monkeypatch.setattr("tms_wheelkit.repair.run.read_wheel", counted)
    assert call_cli("repair", *wheels, "-o", tmp_path / "out").returncode == 0
    assert reads == wheels
