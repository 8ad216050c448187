"""uv's settings, compared with uv itself, and the way out of a source that fails."""

import re
import socket
import subprocess
import sys

import pytest
from uv import find_uv_bin

from tests.support.environments import judged, versions
from tests.support.session import open_index
from tests.support.wheels import make_wheel
from tms_wheelkit.errors import NetworkError, SettingsError
from tms_wheelkit.settings.keys import Settings

pytestmark = pytest.mark.quick
PURE = {"tag": "py3-none-any"}
PROJECT = '[project]\nname = "app"\nversion = "1"\ndependencies = ["demo", "both"]\n'
PRIVATE = '[[tool.uv.index]]\nname = "my-own"\nurl = "{private}"\n'


@pytest.fixture
def configure(server, other_server, tmp_path, monkeypatch):
    """A stranger has published a newer `demo` and `both` than the private index has."""
    for name in ("demo", "both"):
        server.wheel(name, "9", **PURE)
        other_server.wheel(name, "1", **PURE)
    make_wheel(tmp_path / "project/links", {}, version="10", **PURE)
    monkeypatch.delenv("UV_NO_CONFIG")
    monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path / "user"))
    monkeypatch.setenv("XDG_CONFIG_DIRS", str(tmp_path / "system"))
    monkeypatch.chdir(tmp_path / "project")

    def write(settings, **places):
        places = {"public": server.url, "private": other_server.url, "top": tmp_path} | places
        base = {"system/uv/uv.toml": 'index-url = "{public}"', "project/pyproject.toml": PROJECT}
        for name, text in (base | settings).items():
            if name.isupper():
                monkeypatch.setenv(name, text.format(**places))
            else:
                (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
                (tmp_path / name).write_text(text.format(**places))

    return write


def newest(project=None, **settings):
    with open_index(Settings(**settings), project) as index:
        return [str(index.files(name)[-1].version) for name in ("demo", "both")]


def uv_compiles(*options):
    command = [find_uv_bin(), "pip", "compile", "pyproject.toml", "--no-cache", "-p", sys.executable]
    result = subprocess.run([*command, *options], capture_output=True, text=True)
    assert not result.returncode, result.stderr
    return result.stdout


def uv_chooses(*options):
    pins = uv_compiles(*options)
    return [re.search(rf"(?m)^{name}==(\d+)", pins)[1] for name in ("demo", "both")]


def in_project(text):
    return {"project/pyproject.toml": PROJECT + text}


def pinned(source):
    return in_project(f"{PRIVATE}explicit = true\n[tool.uv.sources]\nDemo = {source}")


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({}, "9 9"),
        ({"UV_DEFAULT_INDEX": "{private}", "UV_INDEX_URL": "{public}"}, "1 1"),
        ({"UV_INDEX_URL": "{private}"}, "1 1"),
        ({"UV_INDEX": "own={private}"}, "1 1"),
        ({"UV_INDEX": "{public} {private}"}, "9 9"),
        ({"UV_EXTRA_INDEX_URL": "{private}"}, "1 1"),
        ({"UV_INDEX": "{private}", "UV_INDEX_STRATEGY": "unsafe-best-match"}, "9 9"),
        ({"UV_FIND_LINKS": "links"}, "10 9"),
        ({"user/uv/uv.toml": '[[index]]\nurl = "{private}"\ndefault = true'}, "1 1"),
        ({"user/uv/uv.toml": '[pip]\nindex-url = "{private}"'}, "1 1"),
        ({"uv.toml": 'extra-index-url = ["{private}"]\nfind-links = ["project/links"]'}, "10 1"),
        ({"chosen.toml": 'index-url = "{private}"', "UV_CONFIG_FILE": "{top}/chosen.toml"}, "1 1"),
        (in_project(PRIVATE), "1 1"),
        (in_project('[tool.uv]\nindex-url = "{private}"'), "1 1"),
        (in_project('[[tool.uv.index]]\nurl = "links"\nformat = "flat"'), "10 9"),
        (in_project(PRIVATE) | {"project/uv.toml": ""}, "9 9"),
        (in_project(PRIVATE) | {"UV_NO_CONFIG": "1", "UV_DEFAULT_INDEX": "{public}"}, "9 9"),
        (in_project(PRIVATE + "explicit = true"), "9 9"),
        (pinned('{{index = "my-own"}}'), "1 9"),
        (pinned('{{index = "my-own"}}') | {"UV_FIND_LINKS": "links"}, "1 9"),
        (pinned("""[{{index = "my-own", marker = "sys_platform == 'linux'"}}]"""), "1 9"),
        (pinned("""[{{index = "my-own", marker = "sys_platform == 'win32'"}}]"""), "9 9"),
    ],
)
def test_uvs_settings_choose_what_uv_chooses(configure, settings, expected):
    configure(settings)
    assert newest() == expected.split() == uv_chooses()


SECTIONS = """
[project]
name = "app"
version = "1"
dependencies = ["demo", "both"]
optional-dependencies = {{Own_GPU = ["demo"], other = ["demo"], all = ["app[own-gpu]"]}}
[dependency-groups]
own = ["demo"]
outer = [{{include-group = "own"}}]
gpu = ["app[all]"]
all-gpu = [{{include-group = "gpu"}}]
[tool.uv.sources]
"""


def checked(*options):
    return judged("-r", "pyproject.toml", "--python", "3.12", *options)


@pytest.mark.parametrize(
    ("condition", "options"),
    [
        ('extra = "own-gpu"', []),
        ('extra = "own-gpu"', ["--extra", "own_gpu"]),
        ('extra = "own-gpu"', ["--extra", "other"]),
        ('extra = "own-gpu"', ["--extra", "all"]),
        ('group = "own"', []),
        ('group = "own"', ["--group", "own"]),
        ('group = "own"', ["--group", "outer"]),
    ],
)
def test_a_source_counts_only_for_its_extra_or_group(configure, condition, options):
    source = f'demo = {{{{index = "my-own", {condition}}}}}\n'
    configure({"project/pyproject.toml": f"{SECTIONS}{source}{PRIVATE}explicit = true"})
    report = checked(*options)
    assert [versions(report)[name] for name in ("demo", "both")] == uv_chooses(*options)
    assert not report["skipped"]


@pytest.mark.parametrize("group", ["gpu", "all-gpu"])
def test_a_group_that_requires_an_extra_gets_that_extras_source(configure, group):
    source = 'demo = {{index = "my-own", extra = "own-gpu"}}\n'
    configure({"project/pyproject.toml": f"{SECTIONS}{source}{PRIVATE}explicit = true"})
    assert versions(checked("--group", group))["demo"] == uv_chooses("--extra", "all")[0] == "1"


@pytest.mark.parametrize(("arch", "version"), [("aarch64", "1"), ("x86_64", "9"), ("aarch64,x86_64", None)])
def test_a_source_counts_only_for_its_architecture(configure, arch, version):
    configure(pinned("""{{index = "my-own", marker = "platform_machine == 'aarch64'"}}"""))
    report = checked("--arch", arch)
    assert bool(report["skipped"]) is not bool(version)
    if version:
        assert (
            versions(report)["demo"] == version == uv_chooses(f"--python-platform={arch}-manylinux_2_28")[0]
        )


@pytest.mark.parametrize("condition", ["", ', extra = "gpu"'])
def test_a_wheel_selects_no_extra_of_the_project(configure, tmp_path, condition):
    configure(pinned(f'{{{{index = "my-own"{condition}}}}}'))
    report = judged(make_wheel(tmp_path, {}, name="app", requires=["demo"], **PURE))
    assert [each["check"] for each in report["skipped"]] == ["dependency-unavailable"] * bool(condition)


@pytest.mark.parametrize(
    ("condition", "options", "is_used"),
    [
        ('extra = "own-gpu"', [], False),
        ('extra = "own-gpu"', ["--extra", "other"], False),
        ('extra = "own-gpu"', ["--extra", "all"], True),
        ('group = "own"', [], False),
        ('group = "own"', ["--group", "own"], True),
        ('group = "own"', ["--group", "outer"], False),
    ],
)
def test_a_path_counts_only_for_its_extra_or_group(configure, condition, options, is_used):
    source = f'demo = {{{{path = "links/demo-10-py3-none-any.whl", {condition}}}}}'
    configure({"project/pyproject.toml": SECTIONS + source})
    report = checked(*options)
    assert (versions(report)["demo"] == "10") is is_used
    assert ("demo-10-py3-none-any.whl" in uv_compiles(*options)) is is_used
    assert not report["skipped"]


def test_a_private_name_never_reaches_the_public_index(
    configure, server, other_server, tmp_path, monkeypatch
):
    other_server.login = ("me", "s3c/ret")
    server.wheel("public-only")
    configure(in_project(PRIVATE))
    monkeypatch.chdir(tmp_path)
    with pytest.raises(NetworkError, match=r"HTTP 401.*pyproject\.toml names"):
        newest(tmp_path / "project")
    configure(in_project(PRIVATE) | {"UV_INDEX_MY_OWN_USERNAME": "me", "UV_INDEX_MY_OWN_PASSWORD": "s3c/ret"})
    assert newest(tmp_path / "project") == ["1", "1"]
    assert not server.requests
    with open_index(Settings(), tmp_path / "project") as index:
        assert index.files("public-only")


@pytest.mark.parametrize(
    ("settings", "goes_on"),
    [
        (in_project(PRIVATE), False),
        (in_project(PRIVATE + "ignore-error-codes = [403]"), True),
        (in_project(PRIVATE) | {"UV_INDEX_STRATEGY": "unsafe-best-match"}, True),
    ],
)
def test_a_403_ends_the_search_where_it_ends_uvs(configure, other_server, settings, goes_on):
    other_server.absent_status = 403
    del other_server.files["demo-1-py3-none-any.whl"]
    configure(settings)
    if goes_on:
        assert newest() == uv_chooses()
        return
    with pytest.raises(AssertionError, match="403"):
        uv_chooses()
    with pytest.raises(NetworkError, match=r"uv stops searching.*ignore-error-codes"):
        newest()


def test_pips_index_comes_before_uvs(configure, server, other_server):
    configure({"UV_INDEX": "{private}"})
    assert newest(index_url=server.url) == ["9", "9"]
    configure({"PIP_INDEX_URL": "{public}"})
    assert newest() == ["9", "9"]
    assert not other_server.requests


@pytest.mark.parametrize(
    "text",
    ["[[tool.uv.index]]\nname = 'x'", "[tool.uv]\nindex = 1", "[tool.uv.sources]\ndemo.index = 'absent'"],
)
def test_malformed_settings_name_their_file(configure, text):
    configure(in_project(text))
    with pytest.raises(SettingsError, match=r"pyproject\.toml"):
        newest()


@pytest.mark.parametrize(
    ("settings", "setter", "advice", "way_out"),
    [
        (
            {"pip.conf": "[global]\nextra-index-url = {dead}", "PIP_CONFIG_FILE": "{top}/pip.conf"},
            "pip.conf",
            'set PIP_EXTRA_INDEX_URL to the ones that you want, or to " "',
            {"PIP_EXTRA_INDEX_URL": " "},
        ),
        ({"PIP_EXTRA_INDEX_URL": "{dead}"}, "PIP_EXTRA_INDEX_URL", 'or to " "', {"PIP_EXTRA_INDEX_URL": " "}),
        ({"UV_INDEX": "{dead}"}, "UV_INDEX", "take it out of UV_INDEX", {"UV_INDEX": ""}),
        (
            {"user/uv/uv.toml": 'extra-index-url = ["{dead}"]', "UV_DEFAULT_INDEX": "{public}"},
            "uv/uv.toml",
            "set UV_NO_CONFIG=1",
            {"UV_NO_CONFIG": "1"},
        ),
    ],
)
def test_a_dead_extra_index_names_its_setter_and_a_way_out(configure, settings, setter, advice, way_out):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        configure(settings, dead=f"http://me:s3cret@127.0.0.1:{closed.getsockname()[1]}/simple")
        with pytest.raises(NetworkError, match=f"cannot reach .*{setter} names http://127.*{advice}"):
            newest()
        configure(way_out)
        assert newest() == ["9", "9"]
