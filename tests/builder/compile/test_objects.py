"""Compile results that come from elsewhere: in --objects, and in a team's Redis."""

import resource
import socket
import subprocess

import pytest

from tests.support.cli import COMMAND, call_cli
from tests.support.long_compiles import build_elsewhere, many_files, only_wheel
from tests.support.projects import build
from tests.support.session import default_session
from tms_wheelkit.builder.compile.objects import check_objects_folder
from tms_wheelkit.platforms import host_arch
from tms_wheelkit.runtime import conda


def test_a_lost_cut_empty_or_swapped_file_only_costs_its_compile(tmp_path):
    project = many_files(tmp_path / "project", 5)
    for source in project.rglob("*.c"):  # so that no list of headers is stored, and each file is an object
        source.write_text(f"{source.read_text()}\nstatic const char *when = __TIME__;")
    objects = project / "my objects|100%"
    first = build(project, output=tmp_path / "out")
    # What the local cache has goes there too, and the folder is no part of the source.
    again = build(project, "--objects", objects, output=tmp_path / "out")
    assert again.report["compiles"] == {"run": 0, "reused": 6}
    lost, cut, empty, overwritten, renamed, sound = sorted(objects.iterdir())
    cut.write_bytes(cut.read_bytes()[:-9])
    empty.write_bytes(b"")
    overwritten.write_bytes(sound.read_bytes())
    renamed.rename(objects / f"{lost.name.partition('-')[0]}-{renamed.name.partition('-')[2]}")
    lost.unlink()
    (objects / "notes.txt").write_text("not ours")

    mended = build_elsewhere(project, "--objects", objects, output=tmp_path / "out")

    assert mended.report["compiles"] == {"run": 5, "reused": 1} and "4 damaged files" in mended.stderr
    last = build_elsewhere(project, "--objects", objects, output=tmp_path / "out")
    assert last.report["compiles"] == {"run": 0, "reused": 6}
    assert only_wheel(first) == only_wheel(mended) == only_wheel(last)


def test_objects_for_other_flags_are_not_used(tmp_path):
    project, objects = many_files(tmp_path / "project", 1), ("--objects", tmp_path / "objects")
    build(project, *objects, "--env", "CFLAGS=-O0", output=tmp_path / "out")
    assert build(project, *objects, output=tmp_path / "out").report["compiles"] == {"run": 2, "reused": 0}


def test_a_folder_that_fails_later_costs_a_shard_but_no_wheel(tmp_path):
    objects = tmp_path / "objects"
    spoils = f"import shutil; shutil.rmtree({str(objects)!r}, True); open({str(objects)!r}, 'w')"
    project = many_files(tmp_path / "project", 1, prelude=spoils)
    assert "Not all objects are saved" in build(project, "--objects", objects, output=tmp_path / "out").stderr
    objects.unlink()
    shard = build(project, "--objects", objects, "--shard", "1/1", output=tmp_path / "out", exit_code=3)
    assert shard.report["error"]["message"].startswith("cannot write to --objects")


@pytest.mark.quick
@pytest.mark.parametrize(
    ("arguments", "said"),
    [
        ("--objects setup.py", "cannot write to --objects setup.py: it is not a directory"),
        ("--objects /proc/objects", "cannot write to --objects /proc/objects"),
        ("--objects loop", "cannot write to --objects loop"),
        ("--objects .", "holds the project"),
        ("--objects o --env CCACHE_DISABLE=1", "unset CCACHE_DISABLE"),
    ],
)
def test_what_is_refused(tmp_path, monkeypatch, arguments, said):
    monkeypatch.chdir(many_files(tmp_path))
    (tmp_path / "loop").symlink_to("loop")
    result = call_cli("build", *arguments.split())
    assert result.returncode == 2 and said in result.stderr and "Building for" not in result.stderr


@pytest.mark.quick
def test_a_folder_with_no_room_is_refused(tmp_path):
    result = subprocess.run(
        [*COMMAND, "build", many_files(tmp_path / "project"), "--objects", tmp_path / "objects"],
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (1 << 20, 1 << 20)),
        capture_output=True,
        text=True,
    )
    assert result.returncode == 2 and "free some space there" in result.stderr
    assert not any((tmp_path / "objects").iterdir())


@pytest.mark.quick
def test_the_folder_is_checked_where_there_is_no_fallocate(tmp_path, monkeypatch):
    monkeypatch.delattr("os.posix_fallocate")  # as on macOS
    check_objects_folder(tmp_path / "objects", tmp_path / "project", dry_run=False)
    assert not any((tmp_path / "objects").iterdir())


@pytest.fixture
def redis(tmp_path):
    packages = conda.PackageSet(conda.CONDA_PLATFORMS[host_arch()], ("redis-server",))
    server = conda.cached_prefix("redis", packages, default_session()) / "bin" / "redis-server"
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    command = [server, "--bind", "127.0.0.1", "--port", str(port), "--save", "", "--requirepass", "hunter2"]
    with subprocess.Popen(command, cwd=tmp_path, stdout=subprocess.PIPE, text=True) as running:
        try:
            assert any("Ready to accept connections" in line for line in running.stdout)
            yield running, {"CCACHE_REMOTE_STORAGE": f"redis://default:hunter2@127.0.0.1:{port}"}
        finally:
            running.kill()


def test_a_team_shares_one_cache_and_does_without_it(tmp_path, redis):
    server, env = redis
    project, output = many_files(tmp_path / "project", 1), tmp_path / "out"
    first = build_elsewhere(project, "--objects", tmp_path / "objects", output=output, env=env)
    second = build_elsewhere(project, output=output, env=env)
    server.kill()
    third = build_elsewhere(project, output=output, env=env)
    assert [each.report["compiles"]["run"] for each in (first, second, third)] == [2, 0, 2]
    assert only_wheel(first) == only_wheel(second) == only_wheel(third)
    assert len([*(tmp_path / "objects").iterdir()]) == 4 and "hunter2" not in third.stderr
