"""The build command, from a project to a wheel that loads."""

import errno
import re
import shutil
import socket
import subprocess
import tarfile
from pathlib import Path

import pytest

from tests.support.cli import COMMAND, call_cli, run_cli
from tests.support.projects import CSRC, MODULE, build, snapshot, tiny_project, wheels_in, write_files
from tests.support.wheels import members_of
from tms_wheelkit import cache
from tms_wheelkit.platforms import PythonVersion
from tms_wheelkit.wheel.read import read_wheel
from tms_wheelkit.wheel.text_order import text_order

PYTHON = PythonVersion.running()
HOT_CODE = MODULE + "".join(
    f"int {name}(int n) {{ return n + {len(name)}; }}\n" for name in ("a", "bb", "ccc")
)


def test_the_demo_builds_for_aarch64_and_again_offline(tmp_path):
    project = Path(
        shutil.copytree(CSRC, tmp_path / "my demo", ignore=shutil.ignore_patterns("build", "wheelhouse"))
    )
    stale = f"build/lib.linux-aarch64-cpython-3{PYTHON.minor}/wheelkit_demo/stale.py"
    write_files(project, {stale: "", "src/wheelkit_demo/_native.abi3.so": "stale"})
    before, output = snapshot(project), tmp_path / "my wheels"
    arguments = ["--arch", "arm64", "--python", f"{PYTHON},3.14"]
    test = (
        "python -m wheelkit_demo 2>&1 | grep 'on aarch64: no usable NVIDIA GPU' && test -f {project}/setup.py"
    )

    result = build(project, *arguments, "--test-command", test, output=output)

    (wheel,) = result.report["wheels"]
    assert Path(wheel["path"]) == output / "wheelkit_demo-1.0-cp310-abi3-manylinux_2_28_aarch64.whl"
    assert result.report["findings"] == [] and result.stderr.count("Building for") == 1
    assert sorted(wheel["loaded"]) == ["wheelkit_demo/_native.abi3.so", "wheelkit_demo/libdemo_kernels.so"]
    assert {wheel["gpus"][gpu] for gpu in ("sm_90", "sm_100", "sm_110", "sm_121")} == {"native"}
    assert "wheelkit_demo/stale.py" not in members_of(wheel["path"])
    assert snapshot(project) == before

    again = run_cli("build", *arguments, "--offline", "-o", "../again", cwd=project)
    assert again.returncode == 0, again.stderr
    for said in ("KiB)", "nvidia-cuda-runtime", "sm_90", "pip install ../again/wheelkit_demo-1.0"):
        assert said in again.stdout


def test_an_sdist_brings_its_settings_and_gets_prioritized_text(tmp_path):
    settings = 'arch = "aarch64"\nprioritized-text = "hot.txt"\noutput-dir = "lost"'
    project = tiny_project(tmp_path / "tiny-1.0", code=HOT_CODE, libraries=(), settings=settings)
    (project / "hot.txt").write_bytes("\ufeff# hottest first\r\nccc\r\n\r\nmisspelt\r\na\r\n".encode())
    with tarfile.open(tmp_path / "tiny-1.0.tar.gz", "w:gz") as archive:
        archive.add(project, project.name)

    result = run_cli("build", "tiny-1.0.tar.gz", "--format", "json", cwd=tmp_path)

    assert result.returncode == 0, result.stderr + result.stdout
    (wheel,) = tmp_path.glob("wheelhouse/*_aarch64.whl")
    (file,) = text_order(read_wheel(wheel), ["ccc", "a"]).files
    assert (file.found, file.fault) == (("ccc", "a"), None)
    (finding,) = result.json()["findings"]
    assert finding["check"] == "text-order" and "misspelt" in f"{finding['message']} {finding['subject']}"


def test_a_lib_dir_may_be_filled_by_the_build(tmp_path):
    compile_it = (
        "mkdir made && echo 'int f;' | $CC -shared -fPIC -x c - -Wl,-soname,libmade.so.1 -o made/libmade.so"
    )
    settings = f'lib-dir = "made"\nbefore-build = "{compile_it} && cp made/libmade.so made/libmade.so.1"'
    options = "extra_link_args=['-Wl,--no-as-needed', 'made/libmade.so']"
    project = tiny_project(tmp_path / "tiny", settings=settings, extension_options=options)
    (wheel,) = build(project, output=tmp_path / "out").report["wheels"]
    assert any("libmade" in file for file in wheel["loaded"]) and not (project / "made").exists()


def test_a_wheel_that_fails_its_test_is_rejected(tmp_path):
    project, output = tiny_project(tmp_path / "tiny"), tmp_path / "out"
    test = "python -c 'import tiny._C as c; assert \"site-packages\" in c.__file__' && echo $WORD {cuda} && exit 5"
    report = build(project, "--test-command", test, "--env", "WORD=said", output=output, exit_code=1).report
    (finding,) = report["findings"]
    assert (finding["check"], finding["message"]) == (
        "test-failed",
        "the test command ended with exit 5\nsaid 13.0",
    )
    assert wheels_in(output) == ["rejected/tiny-1.0"]


def test_a_wheel_that_does_not_load_is_rejected(tmp_path):
    code = MODULE + "__attribute__((constructor)) static void start(void) { abort(); }"
    report = build(tiny_project(tmp_path / "tiny", code=code), output=tmp_path / "out", exit_code=1).report
    assert [finding["check"] for finding in report["findings"]] == ["load-failed"]
    assert wheels_in(tmp_path / "out") == ["rejected/tiny-1.0"]


def test_a_failed_compile_is_explained_and_earlier_wheels_are_kept(tmp_path):
    project, output = (
        tiny_project(tmp_path / "tiny", code="#include <x86intrin.h>\n" + MODULE),
        tmp_path / "out",
    )
    report = build(project, "--arch", "x86_64,aarch64", output=output, exit_code=3).report
    assert "module.c:1:10: fatal error: x86intrin.h" in report["error"]["message"]
    cause, _, log = report["error"]["fix"].partition("; the full log is ")
    assert "x86" in cause and "x86intrin.h" in Path(log).read_text()
    assert [wheel["arch"] for wheel in report["wheels"]] == ["x86_64"] and wheels_in(output) == ["tiny-1.0"]


def test_a_dry_run_prints_the_plan_and_changes_nothing(tmp_path):
    project = tiny_project(tmp_path / "tiny")
    before = snapshot(tmp_path)
    plan = build(project, "--dry-run", "--arch", "sbsa", "--cuda", "12.8,13", output=project / "out").report[
        "plan"
    ]
    assert plan == [
        f"aarch64, CUDA {cuda}, Python {PYTHON}: toolchain backend, into {project}/out/{tag}"
        for cuda, tag in (("12.8", "cu128"), ("13.0", "cu130"))
    ]
    assert snapshot(tmp_path) == before


@pytest.mark.parametrize(
    ("arguments", "said"),
    [
        (["--arch", "riscv"], "aarch64 (also arm64, sbsa) or x86_64"),
        (["--cuda", "latest"], "12.8, 12.9"),
        (["--cuda", "13.0,13.99"], "12.9, 13.0"),
        (["--cuda", "13.0", "--gpu", "sm_70"], "cannot compile for sm_70"),
        (["--prioritized-text", "missing.txt"], "missing.txt"),
        (["--lib-dir", "no-such-folder"], "is not a directory"),
        (["-o", f"{__file__}/out"], "not a writable directory"),
    ],
)
def test_bad_settings_are_refused_before_any_build(tmp_path, arguments, said):
    result = call_cli("build", tiny_project(tmp_path), *arguments)
    assert result.returncode == 2 and said in result.stderr.splitlines()[-1]
    assert "Building for" not in result.stderr


def test_no_network_is_one_line(tmp_path):
    project, env = tiny_project(tmp_path / "tiny"), {"TMS_WHEELKIT_CACHE_DIR": tmp_path / "cache"}
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        for arguments in (["--offline"], ["--index-url", f"http://127.0.0.1:{deaf.getsockname()[1]}/simple"]):
            result = run_cli("build", project, *arguments, cwd=tmp_path, env=env | {"PIP_RETRIES": 0})
            assert result.returncode == 3 and result.stderr.splitlines()[-1].startswith("error: "), (
                result.stderr
            )
            assert ("offline" if len(arguments) == 1 else "127.0.0.1") in result.stderr.splitlines()[-1]


def test_a_full_output_disk_is_not_blamed_on_the_cache(tmp_path):
    (output := tmp_path / "small").mkdir()
    script = 'mount -t tmpfs -o size=4k none "$0" && echo > "$0/full" && exec "$@" -o "$0"'
    command = ["unshare", "--map-root-user", "--mount", "sh", "-c", script, output, *COMMAND]
    done = subprocess.run(
        [*command, "build", tiny_project(tmp_path / "tiny")], capture_output=True, text=True
    )
    kept = re.search(r"is kept in (\S+);", done.stderr)[1]
    shutil.rmtree(Path(kept).parent)
    assert done.returncode == 3 and f"which is on {output}; free some space there, or write" in done.stderr
    assert "cache clean" not in done.stderr


def test_a_full_disk_is_named(tmp_path, monkeypatch):
    writes = "with open('/dev/full', 'w') as file: file.write('x')"
    result = call_cli("build", tiny_project(tmp_path, prelude=writes), "-o", tmp_path / "out")
    assert result.returncode == 3 and f"the disk is full at {cache.location()}" in result.stderr

    def full(*arguments, **options):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(shutil, "copyfile", full)
    result = call_cli("build", tmp_path, "-o", tmp_path / "out")
    assert result.returncode == 3 and "the disk is full" in result.stderr.splitlines()[-1]
