"""Sources that are named by a requirement or a git URL, and several in one call."""

import json
from pathlib import Path

import pytest

from tests.support.cli import call_cli
from tests.support.index_server import IndexServer, isolate
from tests.support.projects import build, git, wheels_in, write_files
from tests.support.wheels import members_of
from tms_wheelkit import build_wheels
from tms_wheelkit.builder import attempts
from tms_wheelkit.builder.source.fetch import fetch_source
from tms_wheelkit.errors import InputError, NetworkError
from tms_wheelkit.settings.keys import Settings

NAME = "wheelkit_demo"


@pytest.fixture
def server(tmp_path, monkeypatch):
    isolate(monkeypatch, tmp_path)
    monkeypatch.chdir(tmp_path)
    with IndexServer(tmp_path / "index") as server:
        yield server


def fetched(named, server, **settings):
    with fetch_source(named, Settings(index_url=server.url, **{"python": "3.12"} | settings)) as source:
        return str(source)


@pytest.mark.quick
@pytest.mark.parametrize(
    ("asked", "version"),
    [("", "2.0"), ("<2", "1.0"), ("[extra] == 1.0", "1.0"), ("==3.0", "3.0"), (">=5.0rc1", "5.0rc1")],
)
def test_the_release_is_the_one_that_pip_would_take(server, asked, version):
    for each in ("1.0", "2.0", "5.0rc1"):
        server.sdist(NAME, each)
    server.wheel(NAME, "2.0")
    server.wheel(NAME, "2.0+cu130")
    server.sdist(NAME, "3.0", yanked=True)
    server.sdist(NAME, "4.0", requires_python=">=3.13")
    assert fetched(f"Wheelkit-Demo{asked}", server) == f"{NAME}-{version}.tar.gz"


@pytest.mark.quick
@pytest.mark.parametrize(
    ("named", "said"),
    [
        (NAME, f"4.0 has only wheels on the index .{NAME}==2.0 is the newest.*names no repository"),
        (f"{NAME}==9", "has sdists of 2.0"),
        (f"{NAME}==2.0", "requires Python >=3.13"),
        (f"{NAME}>2,<4", f"is yanked; to build one, name {NAME}==3.0"),
        ("wheelkit_absent", "does not exist, as a path or as a project"),
        (f"{NAME}; os_name == 'nt'", "has a marker"),
    ],
)
def test_what_cannot_be_fetched_says_why(server, named, said):
    server.sdist(NAME, "2.0", requires_python=">=3.13")
    server.sdist(NAME, "3.0", yanked=True)
    server.wheel(NAME, "4.0", tag="py3-none-win_amd64")
    with pytest.raises(InputError, match=said):
        fetched(named, server)


@pytest.mark.quick
def test_an_sdist_is_held_to_its_hash_and_then_serves_offline(server):
    path = server.sdist(NAME)
    sound = path.read_bytes()
    with pytest.raises(NetworkError, match="not in the cache"):
        fetched(NAME, server, offline=True)
    path.write_bytes(sound + b"\0")
    with pytest.raises(NetworkError, match="SHA-256"):
        fetched(NAME, server)
    path.write_bytes(sound)
    fetched(NAME, server)
    server.requests.clear()
    assert fetched(NAME, server, offline=True) == path.name and not server.requests


@pytest.mark.quick
def test_a_path_is_never_looked_up(server, tmp_path):
    server.sdist(NAME)
    for typed in (f"./{NAME}", f"{NAME}/", f"src/{NAME}", f"{NAME}.tar.gz", f"{NAME}.zip", f"{NAME}-1.0"):
        result = call_cli("build", typed, "--index-url", server.url)
        assert result.returncode == 2 and "does not exist; name a project directory" in result.stderr
    assert "does not exist" in build_wheels(Path(NAME), Settings(index_url=server.url)).error.message
    folder = write_files(tmp_path / NAME, {"setup.py": ""})
    assert fetched(NAME, server) == str(folder)
    assert not server.requests


def commit(folder, files):
    git(write_files(folder, files), "init", "--initial-branch=main")
    git(folder, "add", ".")
    git(folder, "commit", "-m", "Change")
    return git(folder, "rev-parse", "HEAD")


def pure(name, requires=()):
    setup = (
        f"from setuptools import setup; setup(name={name!r}, version='1.0', install_requires={[*requires]})"
    )
    return {"setup.py": setup, f"{name}.py": "SAYS = 1\n"}


@pytest.fixture(scope="module")
def origin(tmp_path_factory):
    """main has a submodule with one of its own. Each ref's file `which` holds its name."""
    top = tmp_path_factory.mktemp("git")
    commit(top / "inner", {"inner.h": ""})
    commit(top / "outer", {"outer.h": ""})
    folder = top / "demo.git"
    commit(folder, {"which": "v1", "python/which": "subfolder"})
    git(folder, "tag", "-a", "v1", "-m", "v1")
    for ref in ("refs/heads/fix/arm", "refs/pull/1/head"):
        git(folder, "checkout", "--detach", "v1")
        git(folder, "update-ref", ref, commit(folder, {"which": ref}))
    git(folder, "checkout", "main")
    git(top / "outer", "submodule", "add", "../inner", "inner")
    commit(top / "outer", {})
    git(folder, "submodule", "add", "../outer", "outer")
    commit(folder, {"which": "main"})
    return folder


@pytest.mark.quick
@pytest.mark.parametrize(
    ("ref", "which"),
    [
        ("", "main"),
        ("@v1", "v1"),
        ("@{short}", "v1"),
        ("@fix/arm", "refs/heads/fix/arm"),
        ("@refs/pull/1/head", "refs/pull/1/head"),
        ("@v1#egg=demo&subdirectory=python", "subfolder"),
    ],
)
def test_a_git_url_gives_its_ref_with_tags_and_submodules(origin, ref, which):
    ref = ref.format(short=git(origin, "rev-parse", "--short", "v1^{commit}"))
    with fetch_source(f"git+{origin.as_uri()}{ref}", Settings(offline=True)) as source:
        assert (source.folder / "which").read_text() == which
        assert (source.folder / "outer/inner/inner.h").exists() == (which == "main")
        assert git(source.folder, "describe").startswith("v1")
        assert source.commit == git(source.folder, "rev-parse", "HEAD")


@pytest.mark.quick
@pytest.mark.parametrize(
    ("named", "said"),
    [
        ("git+{url}@v2", "has no branch, tag or commit v2"),
        ("git+{url}@--help", "not a branch, tag or commit"),
        ("git+--help", "not a URL"),
        ("git+file:a[b/demo", "not a URL"),
        ("git+{url}-absent", "git cannot fetch"),
        ("git+{url}#subdirectory=..", "has no directory"),
        ("{url}", "not a git+ one"),
        ("git+{root}/demo.git", "--offline forbids"),
        ("git+http://ci:S3CRET/S3CRET@127.0.0.1/demo", "percent-encode"),
    ],
)
def test_a_bad_git_source_says_why(origin, server, named, said):
    result = call_cli("build", named.format(url=origin.as_uri(), root=server.root), "--offline")
    assert result.returncode > 1 and said in result.stderr and "S3CRET" not in result.stderr
    assert not server.requests


@pytest.mark.quick
def test_a_login_reaches_the_submodules_and_is_kept_nowhere(origin, server):
    for name in ("demo.git", "outer", "inner"):
        folder = origin.parent / name / ".git"
        git(folder, "update-server-info")
        files = filter(Path.is_file, folder.rglob("*"))
        server.others |= {f"/{name}/{file.relative_to(folder)}": file.read_bytes() for file in files}
    server.login = ("ci", "S3CRET")
    url = server.root.replace("://", "://ci:S3CRET@") + "/demo.git"
    with fetch_source(f"git+{url}@main", Settings()) as source:
        assert (source.folder / "outer/inner/inner.h").exists() and "S3CRET" not in repr(source)
        assert not any(
            b"S3CRET" in file.read_bytes() for file in filter(Path.is_file, source.folder.rglob("*"))
        )
    server.login = ("ci", "another")
    result = call_cli("build", f"git+{url}@main")
    assert result.returncode == 3 and "S3CRET" not in result.stdout + result.stderr


def test_each_source_has_its_own_settings_and_a_fetched_one_picks_no_output_folder(tmp_path, monkeypatch):
    table = '[tool.tms-wheelkit]\narch = "{}"\noutput-dir = "lost"\n'
    monkeypatch.chdir(write_files(tmp_path, {"pyproject.toml": '[tool.tms-wheelkit]\ngpu = "h100"'}))
    commit(tmp_path / "repo", {"pyproject.toml": table.format("x86_64")})
    with IndexServer(tmp_path / "links") as server:
        server.sdist(NAME, files={"pyproject.toml": table.format("aarch64")})
    named = (NAME, f"git+{(tmp_path / 'repo').as_uri()}")
    one, other = call_cli("build", *named, "--find-links", "links", "--dry-run", "--format", "json").json()[
        "plan"
    ]
    assert one.startswith(f"{NAME}-1.0.tar.gz for aarch64") and " for x86_64" in other
    assert all(line.endswith("into wheelhouse") and "sm_90" not in line for line in (one, other))


def test_sources_that_fail_lose_no_others_wheel(tmp_path):
    sha = commit(tmp_path / "first", pure("wheelkit_first"))
    broken = write_files(tmp_path / "broken", {"setup.py": "raise SystemExit('no way')"})
    second = write_files(tmp_path / "second", pure("wheelkit_second", ["wheelkit_first"]))
    twin = write_files(tmp_path / "twin", pure("wheelkit_first"))
    named = ("./absent", f"git+{(tmp_path / 'first').as_uri()}", broken, second, twin)

    report = build(*named, output=tmp_path / "out", exit_code=3).report

    assert wheels_in(tmp_path / "out") == [
        "rejected/wheelkit_first-1.0",
        "wheelkit_first-1.0",
        "wheelkit_second-1.0",
    ]
    for said in ("./absent: absent does not exist", f"{broken}: ", f"{twin}: the result would overwrite"):
        assert said in report["error"]["message"]
    sbom = members_of(report["wheels"][0]["path"])["wheelkit_first-1.0.dist-info/sboms/tms-wheelkit.cdx.json"]
    assert {"name": "tms-wheelkit:commit", "value": sha} in json.loads(sbom)["formulation"][0]["properties"]


def test_two_clones_give_the_same_bytes(tmp_path):
    commit(tmp_path / "repo", pure(NAME))
    (tmp_path / "a.patch").write_text(
        f"--- a/{NAME}.py\n+++ b/{NAME}.py\n@@ -1 +1 @@\n-SAYS = 1\n+SAYS = 2\n"
    )
    arguments = (f"git+{(tmp_path / 'repo').as_uri()}@main", "--patch", tmp_path / "a.patch")
    (one,), (other,) = (build(*arguments, output=tmp_path / name).report["wheels"] for name in "ab")
    assert one["sha256"] == other["sha256"] and members_of(one["path"])[f"{NAME}.py"] == b"SAYS = 2\n"


def test_an_interrupt_still_lists_the_finished_wheels(tmp_path, monkeypatch):
    first, second = (
        write_files(tmp_path / name, pure(name)) for name in ("wheelkit_first", "wheelkit_second")
    )
    copy = attempts.make_private_copy

    def interrupted(source, *arguments):
        if source.folder == second:
            raise KeyboardInterrupt
        return copy(source, *arguments)

    monkeypatch.setattr(attempts, "make_private_copy", interrupted)
    result = call_cli("build", first, second, "-o", tmp_path / "out", "--format", "json")
    (wheel,) = result.json()["wheels"]
    assert result.returncode == 130 and Path(wheel["path"]).is_file()


@pytest.mark.quick
def test_errors_of_every_class_can_be_told_together(server):
    for name in ("wheelkit_one", "wheelkit_two"):
        server.sdist(name).unlink()
    result = call_cli("build", "wheelkit_one", "wheelkit_two", "--index-url", server.url, "--format", "json")
    lines = result.json()["error"]["message"].splitlines()
    assert [line.partition(":")[0] for line in lines] == ["wheelkit_one", "wheelkit_two"]
