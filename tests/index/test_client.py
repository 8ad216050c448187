import random
import socket
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest
from packaging.requirements import Requirement

from tests.support.session import open_index
from tms_wheelkit import cache
from tms_wheelkit.errors import NetworkError
from tms_wheelkit.net import NotCached, UnusableFile
from tms_wheelkit.session import open_session
from tms_wheelkit.settings.keys import Settings

pytestmark = pytest.mark.quick
NOISE = random.Random(0).randbytes(1_200_000)


def opened(server, **settings):
    return open_index(Settings(**{"index_url": server.url} | settings))


def big_wheel(server):
    return server.wheel("demo", files={"demo/libbig.so.1": NOISE}, requires=["other>=2"])


def read_demo(server, **settings):
    with opened(server, **settings) as index:
        (file,) = index.files("demo")
        return index.requires(file), set(index.layout(file).libraries)


DEMO = ((Requirement("other>=2"),), {"demo/libbig.so.1"})


def cached_bytes():
    return b"".join(bytes(p) + p.read_bytes() for p in cache.location().rglob("*") if p.is_file())


@pytest.mark.parametrize("html_only", [False, True])
def test_both_page_forms_give_the_same_files(server, html_only):
    server.html_only = html_only
    server.wheel("my-demo", "1.10+cu130", requires_python=">=3.10,<4")
    server.wheel("my-demo", "1.9", yanked=True)
    server.sdist("my-demo", "1.2")
    server.add("my-demo", server.wheel("stranger"))
    with opened(server) as index:
        files = index.files("My_Demo")
        assert index.files("absent") == []
    assert [(str(f.version), f.is_wheel, f.yanked, f.requires_python) for f in files] == [
        ("1.2", False, False, None),
        ("1.9", True, True, None),
        ("1.10+cu130", True, False, ">=3.10,<4"),
    ]
    assert [f.sha256 for f in files] == [server.files[f.filename].sha256 for f in files]
    assert {str(tag) for tag in files[-1].tags} == {"cp312-cp312-manylinux_2_28_aarch64"}


@pytest.mark.parametrize("html_only", [False, True])
def test_one_range_gives_metadata_and_file_list(server, html_only):
    server.html_only = html_only
    big_wheel(server)
    assert read_demo(server) == DEMO
    assert [request.status for request in server.requests] == [200, 206]
    assert server.requests[1].sent < len(NOISE) / 5


@pytest.mark.parametrize(
    "habits",
    [
        {"ranges": False},
        {"ranges": "from-start", "html_only": True},
        {"metadata": "promised"},
        {"hashes": False},
        {"hashes": False, "ranges": False, "html_only": True},
    ],
    ids=str,
)
def test_plain_servers_give_the_same_answer_online_and_then_offline(server, habits):
    vars(server).update(habits)
    big_wheel(server)
    assert read_demo(server) == DEMO
    server.requests.clear()
    assert read_demo(server, offline=True) == DEMO
    assert not server.requests


def test_separate_metadata_spares_the_wheel(server):
    server.metadata, server.ranges = True, False
    big_wheel(server)
    with opened(server) as index:
        assert index.requires(index.files("demo")[0]) == DEMO[0]
    assert not any(request.path.endswith(".whl") for request in server.requests)


def test_a_directory_longer_than_the_tail(server):
    names = {f"demo/{'x' * 100}/lib{number}.so" for number in range(2000)}
    server.wheel("demo", files=dict.fromkeys(names, b"") | {"demo-1.0.data/platlib/moved/libm.so.1": b""})
    assert read_demo(server)[1] == names | {"moved/libm.so.1"}


def test_a_fresh_cache_needs_no_request(server):
    big_wheel(server)
    read_demo(server)
    server.requests.clear()
    assert read_demo(server) == DEMO
    assert not server.requests


def test_an_old_page_is_revalidated_and_a_new_release_is_seen(server, stale):
    big_wheel(server)
    read_demo(server)
    server.requests.clear()
    assert read_demo(server) == DEMO
    assert [request.status for request in server.requests] == [304]
    server.wheel("demo", "2.0")
    with opened(server) as index:
        assert len(index.files("demo")) == 2


def test_a_file_without_a_hash_is_read_again_when_it_changes(server, stale):
    server.hashes = False
    big_wheel(server)
    read_demo(server)
    server.wheel("demo", files={"libnew.so": b"x"})
    assert read_demo(server) == ((), {"libnew.so"})


def test_files_without_a_hash_are_told_apart_by_their_query(server, other_server):
    """As where a repository's address names a commit."""
    server.hashes = False
    for commit in ("a" * 40, "b" * 40):
        server.link_query = f"?ref={commit}"
        server.wheel("demo", files={f"lib{commit[0]}.so": b"x"})
        options = {"index_url": other_server.url, "find_links": f"{server.root}/links/?ref={commit}"}
        assert read_demo(server, **options) == ((), {f"lib{commit[0]}.so"})
        assert read_demo(server, offline=True, **options) == ((), {f"lib{commit[0]}.so"})


def test_a_local_file_that_cannot_be_read_is_named(server, tmp_path):
    (tmp_path / "links/demo-1.0-py3-none-any.whl").mkdir(parents=True)
    with pytest.raises(UnusableFile, match=r"demo-1\.0-py3-none-any\.whl is listed, but cannot be read"):
        read_demo(server, find_links=str(tmp_path / "links"))


@pytest.mark.parametrize(
    "damage", [lambda data: b"", lambda data: data[:-3], lambda data: data.replace(b"er", b"re")]
)
def test_damaged_cache_entries_are_fetched_again(server, damage):
    big_wheel(server)
    read_demo(server)
    for path in filter(lambda path: path.is_file(), cache.location().rglob("*")):
        path.write_bytes(damage(path.read_bytes()))
    assert read_demo(server) == DEMO


def download_demo(server, **settings):
    with opened(server, **settings) as index:
        return index.download(index.files("demo")[0])


def test_a_download_keeps_its_name_and_works_offline(server):
    wheel = big_wheel(server)
    path = download_demo(server)
    assert (path.name, path.read_bytes()) == (wheel.name, wheel.read_bytes())
    assert download_demo(server, offline=True) == path


def test_a_download_that_was_changed_is_fetched_again(server):
    wheel = big_wheel(server)
    download_demo(server).write_bytes(b"spoilt")
    assert download_demo(server).read_bytes() == wheel.read_bytes()


def test_runs_at_once_download_once(server):
    big_wheel(server)
    with ThreadPoolExecutor(4) as pool:
        assert len(set(pool.map(download_demo, [server] * 4))) == 1
    assert sum(request.path.endswith(".whl") for request in server.requests) == 1


def test_a_wrong_hash_is_refused_and_nothing_is_kept(server):
    big_wheel(server).write_bytes(b"something else")
    with pytest.raises(NetworkError, match="SHA-256"):
        download_demo(server)
    assert b"something else" not in cached_bytes()


@pytest.mark.parametrize("ranges", [True, False])
def test_a_broken_download_goes_on(server, ranges):
    wheel = big_wheel(server)
    server.ranges, server.faults = ranges, [None, "cut"]
    assert download_demo(server).read_bytes() == wheel.read_bytes()
    assert server.requests[-1].status == (206 if ranges else 200)


def test_offline_names_what_is_missing(server):
    big_wheel(server)
    with pytest.raises(NotCached, match=r"demo.*without --offline"):
        download_demo(server, offline=True)
    read_demo(server)
    with pytest.raises(NotCached, match=r"demo-1\.0.*\.whl"):
        download_demo(server, offline=True)


@pytest.mark.parametrize(
    "fault", [(429, {"Retry-After": "0"}), (503, {}), (500, {"Retry-After": "?"}), "drop", "cut"]
)
def test_passing_faults_are_ridden_out(server, fault):
    big_wheel(server)
    server.faults = [fault, fault, None, fault]
    assert read_demo(server) == DEMO


def test_retry_after_sets_the_pause(server):
    server.faults = [(429, {"Retry-After": "7"})]
    pauses = []
    with open_session(Settings(index_url=server.url)) as session:
        session.http.thread_state.cancelled = SimpleNamespace(wait=pauses.append, is_set=bool)
        session.index.files("demo")
    assert pauses == [7]


@pytest.mark.parametrize(
    ("faults", "message"),
    [
        ([(502, {})] * 9, "HTTP 502; try again later"),
        ([(429, {"Retry-After": "3600"})], "HTTP 429; try again in 3600 s"),
        ([(302, {"Location": "/simple/demo/"})] * 20, "redirects without end"),
        ([(200, {"Content-Type": "application/json"}, b"[]")], "not an index page"),
        (["drop"] * 9, "cannot reach 127.0.0.1"),
    ],
)
def test_lasting_faults_end_in_one_line(server, faults, message):
    server.faults = list(faults)
    with pytest.raises(NetworkError, match=message) as caught:
        read_demo(server)
    assert "\n" not in str(caught.value)


def test_a_dead_index_is_an_error_even_if_an_old_page_is_cached(server, stale):
    big_wheel(server)
    read_demo(server)
    server.__exit__()
    with pytest.raises(NetworkError, match=r"cannot reach 127\.0\.0\.1: connection refused.*--offline"):
        read_demo(server)


def test_a_silent_server_times_out(server, monkeypatch):
    monkeypatch.setenv("PIP_TIMEOUT", "0.05")
    with socket.create_server(("127.0.0.1", 0)) as silent, pytest.raises(NetworkError, match="in time"):
        read_demo(server, index_url=f"http://127.0.0.1:{silent.getsockname()[1]}/simple")


def test_403_means_absent_only_where_the_index_itself_is_open(server):
    server.absent_status = 403
    with opened(server) as index:
        assert index.files("absent") == []
    server.faults = [(403, {})] * 2
    with pytest.raises(NetworkError, match="HTTP 403"):
        read_demo(server)


@pytest.mark.parametrize("content", [None, b"", b"<html>Sign in</html>"])
def test_a_listed_file_that_is_no_wheel(server, content):
    wheel = big_wheel(server)
    if content is None:
        wheel.unlink()
    else:
        wheel.write_bytes(content)
        server.add("demo", wheel)
    with pytest.raises(UnusableFile, match=wheel.name):
        read_demo(server)


LOGIN = ("me@home", "s3crét/:@")


def test_credentials_are_sent_but_never_kept_or_shown(server):
    server.login = LOGIN
    big_wheel(server)
    with opened(server, index_url=server.url_with(*LOGIN)) as index:
        (file,) = index.files("demo")
        index.requires(file)
        index.download(file)
        shown = repr([file, file.url, index.sources])
    assert "s3cr" not in shown
    assert b"s3cr" not in cached_bytes()


@pytest.mark.parametrize(("login", "advice"), [(None, "give credentials"), (("me", "s3cret"), "refused")])
def test_missing_or_wrong_credentials(server, login, advice):
    server.login = LOGIN
    with pytest.raises(NetworkError, match=f"HTTP 401.*{advice}") as caught:
        read_demo(server, index_url=(server.url_with(*login) if login else server.url) + "?token=s3cret")
    assert "s3cret" not in str(caught.value)


def test_netrc(server, tmp_path):
    server.login = ("me", "s3cret")
    (tmp_path / "netrc").write_text("machine 127.0.0.1 login me password s3cret\n")
    big_wheel(server)
    assert read_demo(server) == DEMO


@pytest.mark.parametrize("by", ["redirect", "link"])
def test_credentials_stay_with_their_origin(server, other_server, by):
    server.login = LOGIN
    other_server.add("demo", big_wheel(server))
    if by == "redirect":
        server.files_at = other_server.root
    else:
        server.link_prefix = f"{other_server.root}/files"
    assert read_demo(server, index_url=server.url_with(*LOGIN)) == DEMO
    assert [(r.status, "Authorization" in r.headers) for r in other_server.requests] == [(206, False)]


def test_links_that_carry_their_own_credentials(server, other_server):
    other_server.login = ("me", "s3cret")
    other_server.add("demo", big_wheel(server))
    server.link_prefix = other_server.url_with("me", "s3cret").replace("/simple/", "/files")
    assert read_demo(server) == DEMO
    assert download_demo(server).exists()
    assert b"s3cret" not in cached_bytes()


def test_a_remote_page_cannot_name_a_local_file(server):
    server.link_prefix = big_wheel(server).parent.as_uri()
    with opened(server) as index:
        assert index.files("demo") == []


@pytest.mark.parametrize("setting", [{}, {"baseline": "demo"}, {"skip_published": "site"}])
def test_a_run_that_compares_with_what_is_published_sees_a_new_release(server, setting):
    for version in ("1.0", "2.0"):
        server.wheel("demo", version)
        with open_index(Settings(index_url=server.url, **setting)) as index:
            newest = str(index.files("demo")[-1].version)
    assert newest == ("2.0" if setting else "1.0")
