"""Downloads from a channel on the loopback interface, and the pins that name them."""

import hashlib
import io
import json
import socket
import ssl
import subprocess
import tarfile

import pytest
import trustme

from tests.support.index_server import IndexServer, isolate
from tests.support.session import PINNED_PYTHONS
from tms_wheelkit import cache
from tms_wheelkit.errors import NetworkError, SettingsError
from tms_wheelkit.platforms import ARCHES
from tms_wheelkit.runtime import conda
from tms_wheelkit.runtime.compilers import provision_compilers
from tms_wheelkit.session import open_session
from tms_wheelkit.settings.keys import Settings

pytestmark = pytest.mark.quick
ARCHIVE = "demo-1-0.tar.bz2"
LOGIN = ("ci", "s3cret")
ESSENTIAL = conda.package_set("build-tools", "x86_64", "aarch64").essential


@pytest.fixture(autouse=True)
def empty_cache(tmp_path, monkeypatch):
    isolate(monkeypatch, tmp_path)


def publish(server):
    record = {
        "name": "demo",
        "version": "1",
        "build": "0",
        "build_number": 0,
        "depends": [],
        "subdir": "linux-64",
    }
    paths = {"paths_version": 1, "paths": [{"_path": "hello", "path_type": "hardlink"}]}
    packed = io.BytesIO()
    with tarfile.open(fileobj=packed, mode="w:bz2") as archive:
        for name, value in {"info/index.json": record, "info/paths.json": paths, "hello": 1}.items():
            entry, data = tarfile.TarInfo(name), json.dumps(value).encode()
            entry.size = len(data)
            archive.addfile(entry, io.BytesIO(data))
    body = packed.getvalue()
    record |= {"size": len(body), "sha256": hashlib.sha256(body).hexdigest()}
    server.others |= {
        f"/conda-forge/linux-64/{ARCHIVE}": body,
        "/conda-forge/linux-64/repodata.json": json.dumps({"packages": {ARCHIVE: record}}).encode(),
        "/conda-forge/noarch/repodata.json": b'{"packages": {}}',
    }


@pytest.fixture
def channel(tmp_path, monkeypatch):
    with IndexServer(tmp_path, login=LOGIN) as server:
        publish(server)
        monkeypatch.setenv(conda.MIRROR_VARIABLE, server.url_with(*LOGIN).removesuffix("simple/"))
        yield server


def install(folder, spec="demo"):
    folder.mkdir()
    with open_session(Settings()) as session:
        conda.install(conda.PackageSet("linux-64", (spec,)), folder, session)
    return (folder / "hello").read_text()


def test_a_mirrors_password_is_sent_but_not_stored(channel, tmp_path):
    assert install(tmp_path / "prefix") == "1"
    assert not any(b"s3cret" in path.read_bytes() for path in tmp_path.rglob("*") if path.is_file())


def test_a_damaged_archive_is_fetched_again(channel, tmp_path):
    install(tmp_path / "first")
    (kept,) = cache.section("downloads").glob(f"*/{ARCHIVE}")
    assert kept.parent.name == hashlib.sha256(kept.read_bytes()).hexdigest()[:32]
    kept.write_bytes(bytes(kept.stat().st_size))
    assert install(tmp_path / "second") == "1"


@pytest.mark.parametrize(
    ("path", "message"), [(ARCHIVE, "SHA-256"), ("repodata.json", "cannot read conda-forge's list")]
)
def test_a_mirror_that_sends_something_else(channel, tmp_path, path, message):
    channel.others[f"/conda-forge/linux-64/{path}"] = b"<html>Sign in</html>"
    with pytest.raises(NetworkError, match=message):
        install(tmp_path / "prefix")


def test_a_package_that_the_channel_lacks(channel, tmp_path):
    with pytest.raises(SettingsError, match="nothing that fits"):
        install(tmp_path / "prefix", "absent")


@pytest.mark.parametrize("variable", ["PIP_CERT", "SSL_CERT_FILE", "REQUESTS_CA_BUNDLE"])
def test_a_company_authority_serves_every_download(tmp_path, monkeypatch, variable):
    authority, context = trustme.CA(), ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    authority.issue_cert("127.0.0.1").configure_cert(context)
    authority.cert_pem.write_to_path(tmp_path / "ca.pem")
    with IndexServer(tmp_path / "index", tls=context) as server:
        publish(server)
        wheel = server.wheel("demo")
        monkeypatch.setenv(conda.MIRROR_VARIABLE, server.root)
        with pytest.raises(NetworkError, match="no trusted TLS connection"):
            install(tmp_path / "refused")
        monkeypatch.setenv(variable, str(tmp_path / "ca.pem"))
        assert install(tmp_path / "prefix") == "1"
        with open_session(Settings(index_url=server.url)) as session:
            assert session.index.download(session.index.files("demo")[0]).read_bytes() == wheel.read_bytes()


def test_pips_proxy_serves_the_channel_too(channel, tmp_path, monkeypatch):
    with IndexServer(tmp_path / "proxy") as proxy:
        publish(proxy)
        monkeypatch.setenv("PIP_PROXY", proxy.root)
        assert install(tmp_path / "prefix") == "1"
    assert (len(proxy.requests), channel.requests) == (3, [])


def test_no_network_is_one_line(monkeypatch):
    with socket.socket() as closed, open_session(Settings()) as session:
        closed.bind(("127.0.0.1", 0))
        monkeypatch.setenv(conda.MIRROR_VARIABLE, f"http://127.0.0.1:{closed.getsockname()[1]}")
        with pytest.raises(
            NetworkError, match=r"^cannot download \S+ from conda-forge: cannot reach .*mirror$"
        ):
            provision_compilers("aarch64", session)


def test_an_empty_cache_offline_says_what_to_do():
    with (
        open_session(Settings(offline=True)) as session,
        pytest.raises(NetworkError, match="not in the cache; run once without --offline"),
    ):
        provision_compilers("aarch64", session)


def test_a_set_that_cannot_be_had_gives_way_to_its_essential_part(channel, tmp_path):
    essential = ESSENTIAL._replace(packages=conda.PackageSet("linux-64", ("demo",)))
    packages = conda.PackageSet("linux-64", ("demo", "absent"), essential=essential)
    for settings in (Settings(), Settings(offline=True)):
        with open_session(settings) as session:
            folder = conda.cached_prefix("tools", packages, session)
        assert (folder / "hello").read_text() == "1"
    command = [
        folder / "bin" / "ccache",
        "base_dir=/a b",
        "compiler_check=string:/x",
        "/bin/echo",
        "-DA=1",
        "/b",
    ]
    assert subprocess.run(command, capture_output=True, text=True).stdout == "-DA=1 /b\n"


def test_a_channel_that_fails_is_not_taken_to_lack_a_package(channel):
    channel.faults = [(503, {})] * 50
    with open_session(Settings()) as session, pytest.raises(NetworkError, match=r"repodata\.json"):
        conda.cached_prefix(
            "build-tools", conda.PackageSet("linux-64", ("demo",), essential=ESSENTIAL), session
        )


@pytest.mark.parametrize("host", ARCHES)
def test_all_that_a_native_build_needs_is_pinned(host):
    tools = conda.package_set("build-tools", host, host)
    sets = [conda.package_set(name, host, host) for name in ("compilers", f"old-libstdcxx-{host}", "simde")]
    sets.append(tools if tools.locked_archives() else tools.essential.packages)
    assert [str(one) for one in sets if not one.locked_archives()] == []


def test_the_lock_pins_what_the_specs_name():
    sets = [conda.python_set(arch, python) for arch in ARCHES for python in PINNED_PYTHONS]
    sets += [conda.package_set("compilers", "x86_64", arch) for arch in ARCHES]
    sets += [
        conda.package_set("compilers", "aarch64", "aarch64"),
        conda.package_set("build-tools", "x86_64", "x86_64"),
    ]
    sets += [conda.emulator_set("x86_64", "aarch64", glibc) for glibc in conda.GLIBC_VERSIONS]
    assert [str(one) for one in sets if not one.locked_archives()] == []
