import json
import subprocess
import sys
import tarfile

import pytest

from tests.support.cli import call_cli
from tests.support.index_server import IndexServer, isolate
from tests.support.projects import git, write_files
from tests.support.sites import publish, served, wheel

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


ARM = "manylinux_2_28_aarch64"
ALL = ("--arch", "aarch64,x86_64", "--cuda", "12.8,13.0", "--python", "3.11,3.12")


@pytest.fixture
def demo(tmp_path, monkeypatch):
    isolate(monkeypatch, tmp_path)
    settings = "[tool.tms-wheelkit]\nlocal-version = true\n"
    setup = 'VERSION = "1.0"\nsetup(name="My.Demo", version=VERSION)'
    return write_files(tmp_path / "demo", {"setup.py": setup, "pyproject.toml": settings})


def left_out(demo, index, *arguments):
    kept = entries(demo, *ALL, *arguments, "--skip-published", index)
    return [entry["name"] for entry in entries(demo, *ALL, *arguments) if entry not in kept]


@pytest.mark.parametrize(
    ("version", "tag", "expected"),
    [
        ("1.0.0+CU130", f"cp311-cp311-{ARM}", ["aarch64-cu130-cp311"]),
        ("1.0+cu128", f"cp311-abi3-{ARM}", ["aarch64-cu128-cp311", "aarch64-cu128-cp312"]),
        ("1.0+cu128", f"cp312-abi3-{ARM}", ["aarch64-cu128-cp312"]),
        ("1.0+cu130", "cp312-none-any", ["aarch64-cu130-cp312", "x86_64-cu130-cp312"]),
        ("1.0+cu130", "cp311-cp311-musllinux_1_2_aarch64", []),
        ("1.0+cu130torch2.11", f"cp311-cp311-{ARM}", []),
        ("1.0.post1+cu130", f"cp311-cp311-{ARM}", []),
        ("1.0", f"cp311-cp311-{ARM}", []),
    ],
)
def test_a_build_is_left_out_only_for_its_own_wheel(demo, tmp_path, version, tag, expected):
    publish(tmp_path / "site", wheel(tmp_path, version, name="my_demo", tag=tag))
    assert left_out(demo, tmp_path / "site") == expected


def test_a_site_an_index_and_a_directory_of_wheels_say_the_same(demo, tmp_path):
    built = wheel(tmp_path / "wheels", "1.0+cu130", name="my_demo", tag=f"cp311-cp311-{ARM}")
    publish(site := tmp_path / "site", built)
    publish(site, "--yank", "my-demo==1.0")  # its name stays taken
    with served(site, absent_status=403) as server, IndexServer(tmp_path, login=("me", "s3cret")) as index:
        assert left_out(demo, index.url_with("me", "s3cret").replace("127.0.0.1", "localhost")) == []
        index.add("my-demo", built)
        places = [server.url, f"{server.url}/cu130", index.url_with("me", "s3cret")]
        for place in (*places, site / "cu130", site.as_uri(), built.parent):
            assert left_out(demo, place) == ["aarch64-cu130-cp311"], place


def test_with_nothing_to_build_it_succeeds_and_says_so(demo, tmp_path):
    publish(tmp_path / "site", wheel(tmp_path, "1.0+cu130", name="my_demo"))
    for shards in ([], ["--shards", "2"]):
        result = call_cli("matrix", demo, "--skip-published", tmp_path / "site", *shards)
        assert (result.returncode, result.stdout) == (0, '{"include": []}\n')
        assert "Nothing to build" in result.stderr


@pytest.mark.parametrize(
    "setup",
    ['setup(name="my-demo", version=find())', 'v = "1.0"\nv += ".dev1"\nsetup(name="my-demo", version=v)'],
)
def test_a_version_that_only_the_build_can_tell_is_built(demo, tmp_path, setup):
    publish(tmp_path / "site", wheel(tmp_path, "1.0+cu130", name="my_demo"))
    (demo / "setup.py").write_text(setup)
    assert left_out(demo, tmp_path / "site") == []


def test_an_index_that_cannot_be_read_is_never_taken_for_an_empty_one(demo, tmp_path):
    def said(index):
        result = call_cli("matrix", demo, "--skip-published", index)
        assert result.returncode in (2, 3) and not result.stdout and "s3cret" not in result.stderr
        return result.stderr

    publish(site := tmp_path / "site", wheel(tmp_path))
    assert "no directory" in said(tmp_path / "absent") and "no directory" in said("me:s3cret@example.invalid")
    for status in (403, 404):
        with served(site, absent_status=status) as server:
            assert f"HTTP {status}" in said(f"{server.url}/mistyped")
            assert "/****/simple" in said(f"{server.url}/s3cretQx7Lm2Vb9Zk4T/simple")
    assert "cannot reach" in said(server.url)
    with IndexServer(tmp_path, login=("me", "right")) as index:
        assert "HTTP 401" in said(index.url_with("me", "s3cret"))
        index.faults = [(503, {})] * 9
        assert "HTTP 503" in said(index.url)
    with served(site) as server:
        (site / "tms-wheelkit-index.json").write_text("<html>Sign in</html>")
        assert "is damaged" in said(site) and "is damaged" in said(server.url)
        (site / "tms-wheelkit-index.json").unlink()
        assert "has lost" in said(site) and "has lost" in said(server.url)


def test_a_list_gives_each_package_the_builds_that_it_admits(tmp_path, monkeypatch):
    isolate(monkeypatch, tmp_path)
    listed = tmp_path / "packages.txt"
    listed.write_bytes(b"\xef\xbb\xbf# Ours\r\nnew  # the newest\r\n\r\nold==1.0\r\n")
    with IndexServer(tmp_path / "index") as index:
        for name, version, pythons in (("new", "1.0", ""), ("new", "2.0", ""), ("old", "1.0", "<3.12")):
            stated = f"Name: {name}\nVersion: {version}\nRequires-Python: {pythons}\n"
            index.sdist(name, version, {"setup.py": "", "PKG-INFO": stated})
        arguments = (listed, "--arch", "aarch64", "--python", "3.11,3.12", "--index-url", index.url)
        assert [(entry["name"], entry["source"]) for entry in entries(*arguments)] == [
            ("new-2.0-aarch64-cu130-cp311", "new==2.0"),
            ("new-2.0-aarch64-cu130-cp312", "new==2.0"),
            ("old-1.0-aarch64-cu130-cp311", "old==1.0"),
        ]
        listed.write_text("new\nabsent\n")
        assert "packages.txt:2: absent does not exist" in call_cli("matrix", *arguments).stderr


def test_a_listed_package_whose_recipe_names_a_repository_has_the_version_that_was_asked_for(
    tmp_path, monkeypatch
):
    isolate(monkeypatch, tmp_path)
    repository = write_files(tmp_path / "upstream", {"setup.py": "setup(name=NAME, version=find())"})
    for command in (["init"], ["add", "."], ["commit", "-mx"], ["tag", "v2.0"]):
        git(repository, *command)
    recipe = f'[[No_Sdist]]\nsource = "git+{repository.as_uri()}@v{{version}}"\n'
    write_files(tmp_path, {"packages.txt": "no.sdist==2.0", "recipes.toml": recipe})
    given = (
        tmp_path / "packages.txt",
        "--recipes",
        tmp_path / "recipes.toml",
        "--no-index",
        "--arch",
        "aarch64",
    )
    assert [entry["package"] for entry in entries(*given)] == ["no-sdist-2.0"]
    built = wheel(tmp_path / "wheels", "2.0", name="no_sdist", tag=f"py3-none-{ARM}")
    assert entries(*given, "--skip-published", built.parent) == []


def test_the_module_imports_without_fcntl():
    """Windows has no fcntl, which the compiler driver imports."""
    # Only this package's modules are told that they are on Windows: the others could not work here if they were.
    program = """
import builtins, sys, types
sys.modules["fcntl"] = None
on_windows = types.SimpleNamespace(**{**vars(sys), "platform": "win32"})
real_import = builtins.__import__
def import_as_on_windows(name, importer=None, *rest, **options):
    if name == "sys" and (importer or {}).get("__name__", "").startswith("tms_wheelkit"):
        return on_windows
    return real_import(name, importer, *rest, **options)
builtins.__import__ = import_as_on_windows
import tms_wheelkit.ci.matrix
"""
    subprocess.run([sys.executable, "-c", program], check=True)
