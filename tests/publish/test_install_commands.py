"""Real pip and uv run the front page's commands, while the default index offers rivals of the same name."""

import os
import subprocess
import sys
import time
import venv
from types import SimpleNamespace

import pytest
import uv

from tests.support.index_server import IndexServer, isolate
from tests.support.sites import elements, publish, served, wheel
from tms_wheelkit.platforms import PythonVersion, host_arch
from tms_wheelkit.runtime.host import shell_quote, write_script

pytestmark = pytest.mark.quick
each_installer = pytest.mark.parametrize("installer", ["pip", "uv"])
# Installers prefer this to the site's py3-none-any.
BEST_TAG = f"{PythonVersion.running().interpreter_tag}-abi3-manylinux_2_17_{host_arch()}"


@pytest.fixture
def shell(tmp_path, monkeypatch):
    """Runs a command in an empty environment, whose default index has demo and dep."""
    isolate(monkeypatch, tmp_path)
    venv.create(root := tmp_path / "venv", symlinks=True)
    pip = shell_quote(sys.executable, "-m", "pip", "--python", root / "bin" / "python")
    write_script(root / "bin" / "pip", f'exec {pip} "$@"')
    (root / "bin" / "uv").symlink_to(uv.find_uv_bin())
    with IndexServer(tmp_path / "default") as default:
        for name, version in (("demo", "1.0"), ("demo", "9.0"), ("dep", "1.0")):
            default.add(name, wheel(default.folder, version, name=name, tag=BEST_TAG, origin="default"))
        variables = {
            "PATH": f"{root}/bin:{os.environ['PATH']}",
            "VIRTUAL_ENV": str(root),
            **dict.fromkeys(["PIP_INDEX_URL", "UV_DEFAULT_INDEX"], default.url),
            **dict.fromkeys(["PIP_NO_CACHE_DIR", "UV_NO_CACHE", "PIP_DISABLE_PIP_VERSION_CHECK"], "1"),
        }

        def run(command, *, succeeds=True):
            done = subprocess.run(
                ["bash", "-c", command], env=os.environ | variables, cwd=root, capture_output=True, text=True
            )
            assert (done.returncode == 0) == succeeds, f"{command}\n{done.stdout}{done.stderr}"
            return done.stdout if succeeds else done.stderr

        yield run


def command_for(site, url, installer, pin):
    texts = (each["text"] for each in elements(site / "index.html", "pre"))
    [command] = (text for text in texts if text.startswith(installer) and f" {pin} " in text)
    return command.replace("SITE_URL", url)


def origins(shell, *modules):
    return shell(
        shell_quote("python", "-c", f"for name in {modules}: print(__import__(name).origin)")
    ).split()


@each_installer
def test_a_local_version_comes_from_its_channel_with_its_metadata(tmp_path, shell, installer):
    for label in ("cu128torch2.11", "cu130torch2.11", "cu130torch2.12"):
        wheel(tmp_path / "in", f"1.0+{label}", origin=label, requires=["dep", "helper"])
    wheel(tmp_path / "in", name="helper")
    publish(site := tmp_path / "www" / "whl", tmp_path / "in")
    with served(site.parent, absent_status=403) as server:
        shell(command_for(site, f"{server.url}/whl", installer, "demo==1.0+cu130torch2.11"))
    assert origins(shell, "demo", "dep", "helper") == ["cu130torch2.11", "default", "site"]
    metadata = "/whl/cu130torch2.11/demo/demo-1.0%2Bcu130torch2.11-py3-none-any.whl.metadata"
    assert (metadata, 200) in server.requests


@each_installer
def test_a_plain_version_replaces_the_default_indexs_copy(tmp_path, shell, installer):
    publish(site := tmp_path / "site", wheel(tmp_path, requires=["dep"]))
    shell("uv pip install demo==1.0")
    assert origins(shell, "demo") == ["default"]
    with served(site, absent_status=403) as server:
        shell(command_for(site, server.url, installer, "demo==1.0"))
    assert origins(shell, "demo", "dep") == ["site", "default"]


@each_installer
def test_a_hosted_wheel_installs_and_is_held_to_its_hash(tmp_path, shell, installer):
    site, assets = tmp_path / "site", tmp_path / "assets"
    site.mkdir()
    with served(site) as server, served(assets) as host:
        for version in ("1.0", "1.1"):
            built = wheel(assets / f"v{version}", f"{version}+cu130", origin=version)
            publish(site, built, "--base-url", f"{host.url}/v{version}")
        shell(command_for(site, server.url, installer, "demo==1.0+cu130"))
        assert origins(shell, "demo") == ["1.0"]
        assert {status for _, status in host.requests} == {200}
        wheel(assets / "v1.1", "1.1+cu130", origin="swapped")
        said = shell(command_for(site, server.url, installer, "demo==1.1+cu130"), succeeds=False)
        assert "hash" in said.lower()


@each_installer
def test_a_cooldown_passes_over_a_new_wheel_and_a_yanked_one_needs_a_pin(
    tmp_path, shell, monkeypatch, installer
):
    site = tmp_path / "site"
    with monkeypatch.context() as past:
        past.setattr("tms_wheelkit.publish.site.time", SimpleNamespace(time=lambda: time.time() - 30 * 86400))
        publish(site, *(wheel(tmp_path, version, origin=version) for version in ("1.0", "1.1")))
    publish(site, wheel(tmp_path, "1.2", origin="1.2"), "--yank", "demo==1.1")
    install = {"pip": "pip install --uploaded-prior-to P7D", "uv": "uv pip install --exclude-newer '7 days'"}
    with served(site, absent_status=403, has_json=installer == "pip") as server:
        for wanted, got in (("demo", "1.0"), ("demo==1.1", "1.1")):
            shell(f"unset UV_DEFAULT_INDEX; {install[installer]} --index-url {server.url}/simple/ {wanted}")
            assert origins(shell, "demo") == [got]
