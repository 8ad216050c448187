"""Secrets that are hidden by their value, and logins in the cache's keys."""

from urllib.parse import quote

import pytest
from hypothesis import given
from hypothesis import strategies as st
from requests.utils import get_netrc_auth, requote_uri

from tests.support.index_server import IndexServer, isolate
from tests.support.session import open_index
from tms_wheelkit import cache, net, urls
from tms_wheelkit.errors import NetworkError
from tms_wheelkit.index.config import read_sources
from tms_wheelkit.scan.reach import doubt_about
from tms_wheelkit.settings.keys import Settings

pytestmark = pytest.mark.quick
SECRET = "S3cretS3cretS3cret"


@pytest.fixture(autouse=True)
def nothing_remembered(tmp_path, monkeypatch):
    isolate(monkeypatch, tmp_path)
    monkeypatch.setattr(urls, "_remembered", {})


@pytest.fixture
def server(tmp_path):
    with IndexServer(tmp_path / "index") as running:
        running.wheel("demo")
        yield running


def versions(url, **settings):
    with open_index(Settings(index_url=url, **settings)) as index:
        return [str(file.version) for file in index.files("demo")]


def test_variables_are_filled_in_as_by_pip(monkeypatch):
    from pip._internal.req.req_file import expand_env_variables

    for name, value in {"A_1": r"a\1", "EMPTY": "", "lower": "x"}.items():
        monkeypatch.setenv(name, value)
    line = "${A_1}${A_1} $A_1 ${EMPTY} ${NOT_SET_HERE} ${lower} ${} $${A_1}}"
    assert [(1, urls.expand_variables(line))] == list(expand_env_variables([(1, line)]))


@pytest.mark.parametrize(
    ("name", "value", "line", "shown"),
    [
        ("TOKEN", SECRET, "https://host.test/${TOKEN}/simple", None),
        ("TOKEN", "abc", "https://host.test/${TOKEN}/simple", None),
        ("TOKEN", "abc", "https://me:pw@host.test/${TOKEN}/x", "https://host.test/${TOKEN}/x"),
        ("TOKEN", "a#b?c/d@e.f/g", "https://host.test/${TOKEN}/simple", None),
        ("DEPLOY", "correct-horse", "https://host.test/t-${DEPLOY}/simple", None),
        ("DEPLOY", SECRET, "demo==${DEPLOY}", None),
        ("PASSWORD", "a@b.cd/efgh", "https://me:${PASSWORD}@host.test/x", "https://host.test/x"),
        ("INDEX", f"https://host.test/{SECRET}/simple", "${INDEX}", "https://host.test/****/simple"),
    ],
)
def test_a_filled_in_secret_is_hidden(monkeypatch, name, value, line, shown):
    monkeypatch.setenv(name, value)
    filled = urls.expand_variables(line)
    assert value in filled
    assert (
        urls.redacted(filled) == urls.for_display(filled) == (shown or line) == urls.redacted(shown or line)
    )


@pytest.mark.parametrize(
    ("name", "value", "line"),
    [
        ("CUDA", "cu130", "https://host.test/whl/${CUDA}"),
        ("TIKTOKEN_VERSION", "0.12.0.post1", "tiktoken==${TIKTOKEN_VERSION}"),
        ("HOST", "packages.host.test", "https://${HOST}/simple"),
        ("INDEX", "https://host.test/whl/cu130", "-i ${INDEX}"),
        ("PWD", f"/home/me/{SECRET}", "-f ${PWD}/wheels"),
        ("NAME", "sentencetransformers", "${NAME}>=2"),
    ],
)
def test_a_harmless_value_stays(monkeypatch, name, value, line):
    monkeypatch.setenv(name, value)
    filled = urls.expand_variables(line)
    assert urls.redacted(f"{filled} {value}") == f"{filled} {value}"


@pytest.mark.parametrize("word", ["1", "torch", "password", "x86_64"])
def test_a_common_word_as_a_secret_garbles_no_other_text(monkeypatch, word):
    monkeypatch.setenv("TOKEN", word)
    urls.expand_variables("https://me:${TOKEN}@host.test/a/${TOKEN}/simple")
    text = f"{word} is at https://host.test/{word}/"
    assert urls.redacted(text) == text


@given(st.text(st.characters(categories=["L", "N", "P", "S"], exclude_characters="*%"), max_size=20))
def test_every_encoding_of_a_secret_is_hidden(ending):
    urls._remembered.clear()
    urls.remember(SECRET)
    urls.remember(secret := SECRET + ending)
    for form in (secret, quote(secret), quote(secret, safe=""), requote_uri(secret)):
        assert urls.redacted(f"a {form} b") == "a **** b"


@pytest.mark.parametrize("place", ["password", "user", "query", "path", "netrc", "uv", "proxy"])
def test_a_configured_secret_is_hidden_outside_urls_too(server, tmp_path, monkeypatch, place):
    given_urls = {
        "password": server.url_with("me", SECRET),
        "user": server.url_with(SECRET, ""),
        "query": f"{server.url}?token={SECRET}",
        "path": f"{server.root}/{SECRET}/simple",
        "uv": None,
    }
    variables = {
        "path": {"MY_TOKEN": SECRET},
        "uv": {"UV_DEFAULT_INDEX": f"own={server.url}", "UV_INDEX_OWN_PASSWORD": SECRET},
        "proxy": {"HTTPS_PROXY": server.url_with("me", SECRET)},
    }
    for name, value in variables.get(place, {}).items():
        monkeypatch.setenv(name, value)
    if place == "netrc":
        (tmp_path / "netrc").write_text(f"machine 127.0.0.1 login me password {SECRET}\n")
    server.faults = [(401, {})]
    with pytest.raises(NetworkError) as caught:
        versions(given_urls.get(place, server.url))
    assert SECRET not in str(caught.value) + urls.redacted(f"the server said {SECRET}")


@pytest.mark.parametrize(
    "token",
    [SECRET, "xKfqZrTbWmnPvLds", "1aB2cd-Ef3gH4iJ5kL6mN7oP8", "ab-3f2b8c1e-7d4a-4e9b-a1c6-5f0e2d7b9a34"],
)
def test_a_token_written_into_an_indexs_path_is_hidden(server, token):
    server.faults = [(401, {})]
    with pytest.raises(NetworkError, match=r"/\*{4}/simple"):
        versions(f"{server.root}/{token}/simple")
    assert urls.redacted(f"https://files.test/a/{token}/b.whl") == "https://files.test/a/****/b.whl"
    # The same text may be a commit, which an index of nightly builds is named for.
    assert urls.redacted(f"demo.git@{token}").endswith(token)


@pytest.mark.parametrize(
    "path",
    [
        "SentenceTransformers2/_packaging/internalpackages",
        "whl/cu130-torch2110-manylinux_2_28_aarch64",
        "demo-1.0+g0123456789abcdef0123-py3-none-any.whl",
    ],
)
def test_a_long_name_in_an_indexs_path_stays(path):
    url = f"https://a1b2c3d4e5f6g7h8i9.host.test/{path}"
    read_sources(Settings(find_links=url))
    assert urls.redacted(url) == url


def test_a_token_in_a_links_path_is_not_cached(server, monkeypatch):
    monkeypatch.setenv("TOKEN", SECRET)
    server.link_prefix = urls.expand_variables(server.root + "/${TOKEN}/files")
    for _ in range(2):
        with open_index(Settings(index_url=server.url)) as index:
            assert SECRET in index.files("demo")[0].url
    assert not any(SECRET.encode() in p.read_bytes() for p in cache.location().rglob("*") if p.is_file())


def test_a_quoted_condition_is_redacted_before_it_is_cut():
    assert "S3c" not in doubt_about(f'url == "https://me:{SECRET * 20}@host.test/"')


@pytest.mark.parametrize("place", ["url", "query", "netrc", "netrc after a redirect"])
def test_a_page_is_reused_only_for_the_login_that_fetched_it(server, tmp_path, place):
    def as_user(password, **settings):
        url = server.url
        if place == "url" and password:
            url = server.url_with("me", password)
        elif place == "query" and password:
            url += f"?token={password}"
        elif password:
            host = "127.0.0.1" if place == "netrc" else "localhost"
            (tmp_path / "netrc").write_text(f"machine {host} login me password {password}\n")
        if "redirect" in place:
            server.faults = [(302, {"Location": server.url.replace("127.0.0.1", "localhost") + "demo/"})]
        return versions(url, **settings)

    assert as_user(None) == ["1.0"]
    server.wheel("demo", "2.0")
    assert as_user(None) == ["1.0"]
    assert as_user("one") == ["1.0", "2.0"]
    server.wheel("demo", "3.0")
    assert as_user("one") == as_user("one", offline=True) == ["1.0", "2.0"]
    assert as_user("two") == ["1.0", "2.0", "3.0"]


@pytest.mark.parametrize(
    "text",
    [
        "",
        "machine host.test login me password pw",
        "machine other.test login me password pw",
        "machine host.test account me password pw",
        "machine host.test password pw",
        "default login me password pw",
        "not a netrc",
    ],
)
def test_netrc_is_read_as_by_requests(tmp_path, text):
    (tmp_path / "netrc").write_text(text)
    assert net.netrc_login("https://host.test:8/a") == get_netrc_auth("https://host.test:8/a")
