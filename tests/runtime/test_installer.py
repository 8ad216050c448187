"""A large wheel is kept once, and what is left to uv reaches the network as the rest does."""

import os
import ssl
import subprocess
import venv

import pytest
import trustme

from tests.support.index_server import IndexServer, isolate
from tests.support.session import open_index
from tms_wheelkit import cache
from tms_wheelkit.errors import NetworkError
from tms_wheelkit.index.config import read_sources
from tms_wheelkit.runtime.installer import unpacked_wheels, uv_index_variables, write_pip
from tms_wheelkit.settings.keys import Settings

pytestmark = pytest.mark.quick
PURE = {"tag": "py3-none-any"}


@pytest.mark.parametrize("named_in", ["PIP_CERT", "SSL_CERT_FILE", "REQUESTS_CA_BUNDLE"])
def test_uv_trusts_the_companys_authority(tmp_path, monkeypatch, named_in):
    isolate(monkeypatch, tmp_path)
    authority, context = trustme.CA(), ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    authority.issue_cert("127.0.0.1").configure_cert(context)
    authority.cert_pem.write_to_path(tmp_path / "company.pem")
    monkeypatch.setenv("PIP_RETRIES", "0")
    venv.create(tmp_path / "env")

    def install():
        sources = read_sources(Settings(index_url=server.url))
        write_pip(tmp_path, tmp_path / "env/bin/python", sources)
        variables = os.environ | uv_index_variables(sources)
        return subprocess.run([tmp_path / "pip", "install", "demo"], env=variables).returncode

    with IndexServer(tmp_path / "index", tls=context) as server:
        server.wheel("demo", files={"demo.py": ""}, **PURE)
        assert install() != 0
        monkeypatch.setenv(named_in, str(tmp_path / "company.pem"))
        assert install() == 0
    assert list((tmp_path / "env").rglob("demo.py"))


@pytest.mark.parametrize("is_forgiven", [True, False])
def test_uv_goes_past_the_codes_that_its_settings_ignore(tmp_path, monkeypatch, is_forgiven):
    isolate(monkeypatch, tmp_path)
    monkeypatch.delenv("UV_NO_CONFIG")
    venv.create(tmp_path / "env")
    python = tmp_path / "env/bin/python"
    with IndexServer(tmp_path / "own", login=("me", "s3cret")) as own, IndexServer(tmp_path / "main") as main:
        own.absent_status = 403
        own.wheel("private", files={"private.py": ""}, requires=["demo"], **PURE)
        main.wheel("private", "2.0", files={"impostor.py": ""}, **PURE)
        main.wheel("demo", files={"demo.py": ""}, **PURE)
        (tmp_path / "uv.toml").write_text(
            f'[[index]]\nurl = "{own.url_with("me", "s3cret")}"\nignore-error-codes = {[403] * is_forgiven}\n'
            f'[[index]]\nurl = "{main.url}"\ndefault = true\n'
        )
        monkeypatch.setenv("UV_CONFIG_FILE", str(tmp_path / "uv.toml"))
        sources = read_sources(Settings())
        monkeypatch.delenv("UV_CONFIG_FILE")
        monkeypatch.setenv("UV_NO_CONFIG", "1")
        write_pip(python.parent, python, sources)
        command = [python.parent / "pip", "install", "private"]
        subprocess.run(command, env=os.environ | uv_index_variables(sources), capture_output=True)
    installed = {path.name for path in tmp_path.glob("env/lib/*/site-packages/*.py")}
    assert installed == ({"private.py", "demo.py"} if is_forgiven else set())
    assert not any(
        b"s3cret" in path.read_bytes() for path in python.parent.iterdir() if not path.is_symlink()
    )


@pytest.fixture
def server(tmp_path, monkeypatch):
    isolate(monkeypatch, tmp_path)
    monkeypatch.setattr("tms_wheelkit.index.store.LARGEST_KEPT_TWICE", 10_000)
    with IndexServer(tmp_path / "index") as server:
        server.wheel("small", **PURE)
        server.data = os.urandom(20_000)
        server.wheel("large", files={"large/data": server.data}, requires=["small"], **PURE)
        yield server


def unpacked(index, name):
    return unpacked_wheels(index, index.files(name))[0]


def downloads():
    return [file.name.partition("-")[0] for file in cache.section("downloads").glob("*/*.whl")]


@pytest.mark.parametrize("html_only", [False, True])
def test_a_large_wheel_is_kept_only_unpacked_and_is_read_from_there(server, html_only):
    server.html_only = html_only
    with open_index(Settings(index_url=server.url)) as index:
        unpacked(index, "small")
        folder = unpacked(index, "large")
    assert downloads() == ["small"]

    def data(**settings):
        with open_index(Settings(index_url=server.url, **settings)) as index:
            (file,) = index.files("large")
            assert index.metadata(file).requires == ["small"]
            return index.read_archive(file, lambda archive: archive.read("large/data"))

    assert data(offline=True) == server.data
    (folder / "site-packages/large/data").write_bytes(bytes(20_000))
    assert data() == server.data
    with pytest.raises(NetworkError, match="not in the cache"):
        data(offline=True)


def test_a_large_wheel_that_was_downloaded_for_another_use_stays(server):
    with open_index(Settings(index_url=server.url)) as index:
        wheel = index.download(*index.files("large"))
        server.requests.clear()
        unpacked(index, "large")
    assert wheel.is_file() and not server.requests
