import json
import tarfile

import pytest

from tests.support.cli import call_cli

pytestmark = pytest.mark.quick


def entries(*arguments):
    result = call_cli("matrix", *arguments)
    assert result.returncode == 0, result.stderr
    assert result.stdout.count("\n") == 1  # so that it can go straight into GITHUB_OUTPUT
    return json.loads(result.stdout)["include"]


@pytest.fixture(autouse=True)
def project(tmp_path, monkeypatch):
    folder = tmp_path / "my project"
    folder.mkdir()
    (folder / "pyproject.toml").write_text(
        '[tool.tms-wheelkit]\narch = ["arm64", "amd64"]\ncuda = [12.8, "cu130"]\npython = ["3.14t", "3.10"]\n'
    )
    monkeypatch.chdir(folder)
    return folder


def test_each_shard_job_has_all_pythons():
    jobs = entries("--shards", "3")
    assert len({job["name"] for job in jobs}) == len(jobs) == 12
    assert [(job["name"], job["python"], job["shard"]) for job in jobs[:3]] == [
        (f"aarch64-cu128-shard{number}", "3.10,3.14t", f"{number}/3") for number in (1, 2, 3)
    ]


@pytest.mark.parametrize(("count", "said"), [("0", "not a count"), ("65", "260 jobs")])
def test_a_bad_number_of_shards(count, said):
    result = call_cli("matrix", "--shards", count)
    assert result.returncode == 2 and said in result.stderr


def test_one_job_for_each_configured_build():
    jobs = entries()
    assert len({job["name"] for job in jobs}) == len(jobs) == 8
    assert jobs[0] == {
        "name": "aarch64-cu128-cp310",
        "runner": "ubuntu-24.04",
        "arch": "aarch64",
        "cuda": "12.8",
        "python": "3.10",
        "folder": "cu128",
        "qemu": False,
    }
    assert jobs[-1]["name"] == "x86_64-cu130-cp314t"


def test_flags_beat_the_file():
    (job,) = entries("--arch", "sbsa", "--cuda", "13", "--python", "cp312")
    assert (job["name"], job["folder"]) == ("aarch64-cu130-cp312", ".")


def test_arm_runners_where_asked():
    runners = {(job["arch"], job["runner"]) for job in entries("--native-arm")}
    assert runners == {("aarch64", "ubuntu-24.04-arm"), ("x86_64", "ubuntu-24.04")}


def test_builds_that_merge_share_a_job():
    jobs = entries("--merge-cuda")
    assert [(job["cuda"], job["folder"]) for job in jobs] == [("12.8,13.0", ".")] * 4


def test_containers_have_shards_too(monkeypatch):
    monkeypatch.setenv("TMS_WHEELKIT_BACKEND", "container")
    assert {job["arch"] for job in entries("--shards", "2") if job["qemu"]} == {"aarch64"}


def test_only_a_foreign_container_needs_qemu(monkeypatch):
    monkeypatch.setenv("TMS_WHEELKIT_BACKEND", "container")
    assert {job["arch"] for job in entries() if job["qemu"]} == {"aarch64"}
    assert not any(job["qemu"] for job in entries("--native-arm"))


def test_the_matrix_describes_linux_runners_from_any_host(monkeypatch):
    here = entries()
    monkeypatch.setattr("sys.platform", "darwin")
    assert entries() == here


def test_an_sdist_gives_its_own_settings(project, tmp_path, monkeypatch):
    with tarfile.open(tmp_path / "demo-1.0.tar.gz", "w:gz") as sdist:
        sdist.add(project, "demo-1.0")
    monkeypatch.chdir(tmp_path)
    assert entries("demo-1.0.tar.gz") == entries(project)


@pytest.mark.parametrize(
    ("arguments", "said"),
    [
        (["--cuda", "11.8"], "12.8"),
        (["--arch", "riscv"], "aarch64"),
        (["no such directory"], "does not exist"),
        (["--cuda", ",".join(f"13.{minor}" for minor in range(70))], "GitHub allows 256"),
    ],
)
def test_bad_input_prints_no_matrix(arguments, said):
    result = call_cli("matrix", *arguments)
    assert (result.returncode, result.stdout) == (2, "")
    assert said in result.stderr
