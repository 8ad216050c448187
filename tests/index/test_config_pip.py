import os
import ssl
from contextlib import nullcontext

import pytest
import trustme

from tests.support.index_server import IndexServer
from tests.support.session import open_index
from tests.support.wheels import make_wheel
from tms_wheelkit.errors import SettingsError, WheelkitError
from tms_wheelkit.index.config import read_sources
from tms_wheelkit.index.location import DEFAULT_INDEX
from tms_wheelkit.settings.keys import Settings

pytestmark = pytest.mark.quick


def versions(**settings):
    with open_index(Settings(**settings)) as index:
        return [str(file.version) for file in index.files("demo")]


def test_a_flag_beats_a_variable_which_beats_the_files(server, tmp_path, monkeypatch):
    def main(**settings):
        return read_sources(Settings(**settings)).indexes[0]

    assert main() == DEFAULT_INDEX
    monkeypatch.delenv("PIP_CONFIG_FILE")
    monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path))
    (tmp_path / "pip").mkdir()
    (tmp_path / "pip/pip.conf").write_text(f"\ufeff[global]\nindex_url = {server.root}/100%25\n")
    assert main() == f"{server.root}/100%25"
    (tmp_path / "chosen").write_text(
        f"[install]\nindex-url={server.root}/a\n[global]\nindex-url={server.root}/b\n"
    )
    monkeypatch.setenv("PIP_CONFIG_FILE", str(tmp_path / "chosen"))
    assert main() == f"{server.root}/a"
    monkeypatch.setenv("PIP_INDEX_URL", f"{server.root}/variable")
    assert main() == f"{server.root}/variable"
    assert main(index_url=server.url) == server.url


def test_all_sources_are_merged(server, other_server, tmp_path, monkeypatch):
    server.wheel("demo", "1")
    other_server.wheel("demo", "2")
    other_server.wheel("demo", "1")
    make_wheel(tmp_path / "with space", {}, version="3")
    make_wheel(tmp_path / "with space", {}, name="demo-more", version="9")
    local = make_wheel(tmp_path / "simple/demo", {}, version="4")
    (local.parent / "index.html").write_text(f'<a href="{local.name}">x</a><a href="http://[">y</a>')
    monkeypatch.setenv(
        "PIP_EXTRA_INDEX_URL", f"{(tmp_path / 'simple').as_uri()} {(tmp_path / 'gone').as_uri()}"
    )
    monkeypatch.setenv("PIP_FIND_LINKS", str(tmp_path / "gone"))
    settings = {
        "index_url": server.url,
        "extra_index_url": other_server.url,
        "find_links": str(tmp_path / "with space"),
    }
    assert versions(**settings) == ["1", "2", "3", "4"]
    assert versions(**settings, no_index=True) == ["3"]
    monkeypatch.setenv("PIP_NO_INDEX", "yes")
    assert versions(**settings) == ["3"]


def test_a_find_links_page(server):
    server.wheel("demo")
    server.wheel("other", "2")
    assert versions(no_index=True, find_links=f"{server.root}/links/") == ["1.0"]


def test_a_rebuilt_local_wheel_is_read_again(server, tmp_path):
    for requirement in ("old", "newer"):
        make_wheel(tmp_path / "dist", {}, requires=[requirement])
        with open_index(Settings(no_index=True, find_links=str(tmp_path / "dist"), offline=True)) as index:
            assert [each.name for each in index.requires(index.files("demo")[0])] == [requirement]


def test_pips_proxy(server, other_server, monkeypatch):
    other_server.wheel("demo")
    monkeypatch.setenv("PIP_PROXY", other_server.root)
    assert versions(index_url=server.url) == ["1.0"]
    assert [request.path for request in other_server.requests] == [f"{server.url}demo/"]


@pytest.mark.parametrize(
    ("certified", "variables", "error"),
    [
        ("127.0.0.1", {"PIP_CERT": "ca.pem"}, None),
        ("127.0.0.1", {"SSL_CERT_FILE": "ca.pem"}, None),
        ("127.0.0.1", {"PIP_CERT": "ca.pem", "SSL_CERT_FILE": "absent.pem"}, None),
        ("127.0.0.1", {"SSL_CERT_FILE": "absent.pem"}, "no trusted TLS connection"),
        ("127.0.0.1", {"PIP_TRUSTED_HOST": "127.0.0.1"}, None),
        ("127.0.0.1", {}, "no trusted TLS connection"),
        ("elsewhere.invalid", {"PIP_CERT": "ca.pem"}, "no trusted TLS connection"),
        ("127.0.0.1", {"PIP_CERT": "absent.pem"}, r"absent\.pem holds no certificates"),
    ],
)
def test_certificates(server, tmp_path, monkeypatch, certified, variables, error):
    authority, context = trustme.CA(), ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    authority.issue_cert(certified).configure_cert(context)
    authority.cert_pem.write_to_path(tmp_path / "ca.pem")
    monkeypatch.chdir(tmp_path)
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    with IndexServer(tmp_path / "private", tls=context) as private:
        private.wheel("demo")
        with pytest.raises(WheelkitError, match=error) if error else nullcontext():
            assert versions(index_url=private.url) == ["1.0"]


@pytest.mark.parametrize(
    "url",
    ["ftp://me:s3cret@127.0.0.1/", "http://me:s3cret/x@127.0.0.1/", "me:s3cret@127.0.0.1", "no/such/folder"],
)
def test_a_bad_location_is_refused_without_its_password(server, url):
    with pytest.raises(SettingsError) as caught:
        read_sources(Settings(index_url=url))
    assert "s3cret" not in str(caught.value)


def test_a_broken_configuration_is_named_but_not_quoted(server, tmp_path, monkeypatch):
    (tmp_path / "pip.conf").write_text("index-url = http://me:s3cret@127.0.0.1/")
    monkeypatch.setenv("PIP_CONFIG_FILE", str(tmp_path / "pip.conf"))
    with pytest.raises(SettingsError, match=r"pip\.conf cannot be parsed; correct it$"):
        read_sources(Settings())
    (tmp_path / "pip.conf").write_text("[global]\ncert = ~\0\0")
    with pytest.raises(SettingsError, match=r"pip\.conf holds a null character"):
        read_sources(Settings())


@pytest.mark.parametrize(
    ("location", "message"),
    [
        ("~no-such-user/links", "does not exist"),
        ("a" * 300, "cannot look for packages in .*: File name too long"),
        ("https://me:se[cret@packages.example.org/{torch}", "is malformed"),
    ],
    ids=["home", "long", "password"],
)
def test_an_impossible_location_is_a_settings_error(server, location, message):
    with pytest.raises(SettingsError, match=message):
        versions(no_index=True, find_links=location)


@pytest.mark.parametrize("variable", ["PIP_FIND_LINKS", "PIP_CERT", "TMS_WHEELKIT_CACHE_DIR"])
def test_an_unknown_users_home_is_a_plain_path(server, tmp_path, monkeypatch, variable):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv(variable, "~no-such-user/x")
    assert versions(no_index=True) == []


def test_a_directorys_name_need_not_be_utf_8(server, tmp_path):
    links = tmp_path / os.fsdecode(b"caf\xe9")
    make_wheel(links, {})
    assert versions(no_index=True, find_links=str(links)) == ["1.0"]
