"""The network as every command meets it, on the loopback interface."""

import hashlib
import json
import os
import random
import threading

import pytest

import tms_wheelkit
from tests.support.cli import run_cli
from tests.support.index_server import IndexServer, isolate
from tests.support.session import open_index
from tests.support.wheels import make_wheel
from tms_wheelkit import cache, net, progress, urls
from tms_wheelkit.cli.main import as_wheelkit_error
from tms_wheelkit.errors import NetworkError
from tms_wheelkit.session import open_session
from tms_wheelkit.settings.keys import Settings

pytestmark = pytest.mark.quick
NOISE = random.Random(0).randbytes(1_200_000)
PURE = {"tag": "py3-none-any"}


@pytest.fixture
def server(tmp_path, monkeypatch):
    isolate(monkeypatch, tmp_path)
    with IndexServer(tmp_path / "index") as running:
        yield running


def app(folder, *requires):
    return make_wheel(folder / "dist", {"app.py": ""}, name="app", requires=requires, **PURE)


def cached_bytes():
    return b"".join(bytes(p) + p.read_bytes() for p in cache.location().rglob("*") if p.is_file())


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("see https://me:s3cret@host.test/a.whl.", "see https://host.test/a.whl."),
        ("https://s3cret@host.test", "https://host.test"),
        ("x @ git+https://me:s3cret@host.test/x.git@v1#egg=x", "x @ git+https://host.test/x.git@v1#egg=x"),
        ("""'http://me:s3/c?r#e'"t@host.test/a'""", "'http://host.test/a'"),
        ("http://me@home.test:s3@cr/et@127.0.0.1:80/a", "http://127.0.0.1:80/a"),
        ("http://me:1234@mirror/a", "http://mirror/a"),
        ("http://me:s3cret@mirror/x.git@v1", "http://mirror/x.git@v1"),
        ("/tmp/http:/me:s3cret@host.test/a.whl", "/tmp/http:/host.test/a.whl"),
        ("(http://host.test/a?token=s3cret)", "(http://host.test/a)"),
        ("http://host.test/a?raw=1&X-Amz-Signature=s3cret#sha256=ab", "http://host.test/a?raw=1#sha256=ab"),
        ("http://host.test/a?x=0123456789abcdef0123", "http://host.test/a"),
        ("http://host.test/a?token=s3@cret", "http://host.test/a"),
        ("http://a:s3cret@one.test/,http://b:s3cret@two.test/", "http://one.test/,http://two.test/"),
    ],
)
def test_secrets_are_taken_out(text, expected):
    assert urls.redacted(text) == expected == urls.redacted(expected)


@pytest.mark.parametrize(
    "text",
    [
        "why? mail me@host.test, or see a ? b://c : d",
        "x @ https://host.test/x-1%2Bcu130-py3-none-any.whl?raw=true#sha256=" + "ab" * 32,
        "git+https://host.test:8443/x.git@v1#subdirectory=a",
        "git+ssh://git@host.test/x.git@main",
        "http://[::1]:80/a@b file:///a@b",
        '{"url":"https://host.test","mail":"me@host.test"}',
        "is it https://host.test/show_bug.cgi?id=123? Or https://host.test/?",
    ],
)
def test_other_text_is_unharmed(text):
    assert urls.redacted(text) == text


@pytest.mark.parametrize("piece", ["://", "a", "a:", "@", "a.", "a@", "?", "&", "1", "/t/", "http:/"])
def test_a_huge_line_is_redacted_too(piece):
    """At this size, anything worse than linear would never end."""
    line = f"http://a:{piece * 200_000}!@{piece * 200_000} http://me:s3cret@host.test/"
    assert urls.redacted(line).endswith(" http://host.test/")


@pytest.mark.parametrize("output_format", ["text", "json", "github", "markdown"])
def test_a_requirements_password_reaches_no_output(server, tmp_path, output_format):
    wheel = app(tmp_path, f"dep @ {server.url_with('me', 's3cret')}dep.whl?token=s3cret")
    for command in ("verify", "show"):
        result = run_cli(command, wheel, "--no-index", "--format", output_format)
        assert "dep" in result.stdout
        assert "s3cret" not in result.stdout + result.stderr


def test_no_secret_reaches_the_api_a_progress_line_or_a_crash_log(server, tmp_path):
    url = server.url_with("me", "s3cret") + "dep-1-py3-none-any.whl"
    report = tms_wheelkit.verify_wheels([app(tmp_path, f"dep @ {url}"), url], Settings(no_index=True))
    heard = []
    listener = progress.Listener()
    listener.step = listener.output = heard.append
    with progress.listening(listener):
        progress.step(url)
        progress.output(url)
    crash = as_wheelkit_error(ValueError(url))
    assert report.error
    assert "s3cret" not in repr([report, json.dumps(report.to_dict()), heard, str(crash), cached_bytes()])
    assert server.root.encode() in cached_bytes()


@pytest.mark.parametrize(("retries", "is_enough"), [("6", True), ("5", False)])
def test_pips_retries_count_for_dropped_connections(server, monkeypatch, retries, is_enough):
    monkeypatch.setenv("PIP_RETRIES", retries)
    server.wheel("demo")
    server.faults = ["drop"] * 6
    with open_index(Settings(index_url=server.url)) as index:
        if is_enough:
            assert index.files("demo")
        else:
            with pytest.raises(NetworkError, match="cannot reach"):
                index.files("demo")


def test_a_dropped_look_ahead_does_not_fail_the_host(server, monkeypatch):
    monkeypatch.setenv("PIP_RETRIES", "0")
    server.wheel("demo")
    server.faults = ["drop"]
    ended = threading.Event()

    def guess():
        try:
            index.files("demo")
        finally:
            ended.set()

    with open_index(Settings(index_url=server.url)) as index:
        index.prefetch(guess)
        ended.wait()
        assert not server.faults
        assert index.files("demo")


def test_a_download_goes_on_where_an_earlier_run_stopped(server, monkeypatch):
    monkeypatch.setenv("PIP_RETRIES", "0")
    wheel = server.wheel("demo", files={"noise": NOISE})
    server.faults = [None, "cut"]
    with open_index(Settings(index_url=server.url)) as index, pytest.raises(NetworkError, match="broke off"):
        index.download(index.files("demo")[0])
    with open_index(Settings(index_url=server.url)) as index:
        path = index.download(index.files("demo")[0])
    assert path.read_bytes() == wheel.read_bytes()
    assert server.requests[-1].sent < len(NOISE) * 0.7
    assert path.parent == cache.section("downloads") / hashlib.sha256(wheel.read_bytes()).hexdigest()[:32]


def test_a_download_in_use_is_not_cleaned_away(server):
    server.wheel("demo")
    for _ in range(2):
        with open_index(Settings(index_url=server.url)) as index:
            path = index.download(index.files("demo")[0])
        cache.clean(older_than=3600)
        assert path.exists()
        os.utime(path.parent, (0, 0))


@pytest.mark.parametrize("habits", [{}, {"ranges": False}, {"html_only": True}], ids=str)
def test_a_small_wheel_with_the_wrong_hash_is_never_ok(server, tmp_path, habits):
    vars(server).update(habits)
    server.files[server.wheel("dep", **PURE).name].sha256 = "0" * 64
    for _ in range(2):
        report = tms_wheelkit.verify_wheels(app(tmp_path, "dep"), Settings(index_url=server.url))
        assert (report.exit_code, "SHA-256" in str(report.error)) == (3, True)


def test_a_local_index_with_the_wrong_hash_is_never_ok(server, tmp_path):
    wheel = make_wheel(tmp_path / "simple/dep", {"dep.py": "x"}, name="dep", **PURE)
    (wheel.parent / "index.html").write_text(f'<a href="{wheel.name}#sha256={"0" * 64}">x</a>')
    report = tms_wheelkit.verify_wheels(app(tmp_path, "dep"), Settings(index_url=str(tmp_path / "simple")))
    assert "SHA-256" in str(report.error)


@pytest.mark.parametrize("form", ["json", "html"])
@pytest.mark.parametrize("is_right", [True, False])
def test_separate_metadata_is_checked_against_its_hash(server, form, is_right):
    name, body = "demo-1-py3-none-any.whl", b"Metadata-Version: 2.1\nRequires-Dist: other\n"
    digest = hashlib.sha256(body if is_right else b"").hexdigest()
    entry = {
        "filename": name,
        "url": name,
        "hashes": {"sha256": "0" * 64},
        "core-metadata": {"sha256": digest},
    }
    anchor = f'<a href="{name}#sha256={"0" * 64}" data-core-metadata="sha256={digest}">'
    page = json.dumps({"files": [entry]}) if form == "json" else anchor
    server.faults = [(200, {"Content-Type": f"text/{form}"}, page.encode()), (200, {}, body)]
    with open_index(Settings(index_url=server.url)) as index:
        (file,) = index.files("demo")
        if is_right:
            assert index.metadata(file).requires == ["other"]
        else:
            with pytest.raises(NetworkError, match=r"\.metadata does not have the SHA-256"):
                index.metadata(file)


@pytest.mark.parametrize("answered", [0, 1, 2], ids=["page", "metadata", "wheel"])
def test_a_401_is_never_passed_over(server, answered):
    server.metadata = True
    server.wheel("demo")
    server.faults = [*[None] * answered, (401, {})]
    with open_index(Settings(index_url=server.url)) as index, pytest.raises(NetworkError, match="HTTP 401"):
        (file,) = index.files("demo")
        index.metadata(file)
        index.layout(file)


def test_a_failed_index_is_not_blamed_on_offline(server, tmp_path):
    server.login = ("me", "s3cret")
    report = tms_wheelkit.verify_wheels(app(tmp_path, "dep"), Settings(index_url=server.url))
    assert report.exit_code == 3
    assert "an index has failed" in str(report.skipped)
    assert "offline" not in json.dumps(report.to_dict())


def test_an_empty_reason_is_no_yank(server):
    entry = {"filename": "demo-1.tar.gz", "url": "demo-1.tar.gz", "hashes": {}, "yanked": ""}
    server.faults = [(200, {"Content-Type": "application/json"}, json.dumps({"files": [entry]}).encode())]
    with open_index(Settings(index_url=server.url)) as index:
        assert not index.files("demo")[0].yanked


@pytest.mark.parametrize("hashes", [True, False])
def test_a_new_token_finds_the_files_that_the_old_one_fetched_and_neither_is_kept(server, hashes):
    server.hashes = hashes
    server.wheel("demo")

    def run(token, **settings):
        server.login, server.link_query = ("ci", token), f"?X-Amz-Signature={token}"
        with open_index(
            Settings(index_url=f"{server.url_with('ci', token)}?token={token}", **settings)
        ) as index:
            (file,) = index.files("demo")
            return index.content_hash(file), index.download(file)

    first = run("s3cret1")
    assert server.requests[-1].path.endswith(".whl?X-Amz-Signature=s3cret1")
    assert run("s3cret2") == run("s3cret2", offline=True) == first
    assert b"s3cret" not in cached_bytes()


def test_the_rest_of_a_query_is_part_of_the_key(server):
    for channel in ("stable", "nightly"):
        with open_index(Settings(index_url=f"{server.url}?channel={channel}")) as index:
            index.files("demo")
    assert len(server.requests) == 2


@pytest.mark.parametrize("size", [1, len(NOISE)])
def test_a_local_files_identity_follows_its_content(server, tmp_path, size):
    def seen(requirement):
        wheel = make_wheel(tmp_path / "links", {"noise": NOISE[:size]}, requires=[requirement])
        wheel.write_bytes(wheel.read_bytes().ljust(size + 4096, b"\0"))
        os.utime(wheel, (1, 1))
        with open_index(Settings(no_index=True, find_links=str(wheel.parent))) as index:
            (file,) = index.files("demo")
            assert index.content_hash(file) == hashlib.sha256(wheel.read_bytes()).hexdigest()
            return index.metadata(file).requires

    assert (seen("aaa"), seen("bbb")) == (["aaa"], ["bbb"])


def test_a_sessions_views_share_what_is_known(server, tmp_path, monkeypatch):
    monkeypatch.setattr(net, "FRESH_SECONDS", -1)
    server.wheel("demo", "1")
    server.wheel("late")
    local = make_wheel(tmp_path / "dist", {}, version="2")
    with open_session(Settings(index_url=server.url)) as session:
        session.index.layout(session.index.files("demo")[0])
        server.requests.clear()
        linked = session.with_links([local.parent]).cached_only().index
        assert [linked.layout(file).is_empty for file in linked.files("demo")] == [False, True]
        assert len(session.with_links([local.parent]).index.files("demo")) == 2
        assert not linked.listing("late").complete
        assert not server.requests
        assert session.index.files("late")
