import subprocess
from pathlib import Path

import pytest

from tests.support.cli import call_cli
from tms_wheelkit import Settings, SettingsError
from tms_wheelkit.settings import sources
from tms_wheelkit.settings.keys import merge_settings
from tms_wheelkit.settings.text_files import read_symbol_list

pytestmark = pytest.mark.quick


def from_file(folder, text, over=None, encoding="utf-8"):
    (folder / "pyproject.toml").write_bytes(text.encode(encoding))
    return sources.with_project_settings(over or Settings(), folder)


def strings(values):
    return [str(value) for value in values]


@pytest.mark.parametrize(
    ("key", "typed", "meant"),
    [
        ("arch", "ARM64, amd64 sbsa", ["aarch64", "x86_64"]),
        (
            "cuda",
            ["13", "cu130", "13.0.2", "cu128", 12, 12.9, "cu1310"],
            ["13.0", "13.0.2", "12.8", "12.9", "13.10"],
        ),
        ("python", "cp312;3.14t 3.10.4", ["3.12", "3.14t", "3.10"]),
        ("gpu", "sm_90;9.0 90a,12.0+PTX", ["sm_90", "sm_90a", "sm_120+PTX"]),
        (
            "gpu",
            ["GH200", "RTX 5080", "DGX Spark", "thor", 10.0, 103],
            ["sm_90", "sm_120", "sm_121", "sm_110", "sm_100", "sm_103"],
        ),
        ("build_requires", "torch>=2, <3", ["torch>=2, <3"]),
        ("lib_dir", "my libs, old", ["my libs, old"]),
    ],
)
def test_values_as_people_type_them(key, typed, meant):
    assert strings(getattr(Settings(**{key: typed}), key)) == meant


@pytest.mark.parametrize(
    ("typed", "size"), [("100MiB", 100 * 2**20), ("1.5 gb", 1_500_000_000), (4096, 4096)]
)
def test_sizes(typed, size):
    assert Settings(max_size=typed).max_size == size


@pytest.mark.parametrize(
    ("commands", "status", "said"),
    [
        (["false", "echo a; echo b"], 1, ""),
        (["false", "echo a || true"], 1, ""),
        (["false", "echo a\necho b"], 1, ""),
        (["echo a # a comment", "false"], 1, "a\n"),
        (["# a comment", "false"], 1, ""),
        (["cd /; word=a", "", "true &", "echo $word $PWD"], 0, "a /\n"),
    ],
)
def test_a_list_of_commands_stops_at_the_first_that_fails(commands, status, said):
    done = subprocess.run(
        Settings(test_command=commands).test_command, shell=True, capture_output=True, text=True
    )
    assert (done.returncode, done.stdout) == (status, said)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_file_as_editors_save_it(tmp_path, encoding):
    text = '[Tool.TMS_Wheelkit]\nArch = "ARM64"\ncuda = 13.0\n'
    text += 'python = [3.12, "3.10"]\nLink_Mode = "RPATH"\nstrict = "yes"\n'
    settings = from_file(tmp_path, text.replace("\n", "\r\n"), encoding=encoding)
    assert (settings.arch, strings(settings.cuda), strings(settings.python)) == (
        ("aarch64",),
        ["13.0"],
        ["3.12", "3.10"],
    )
    assert (settings.link_mode, settings.strict) == ("rpath", True)


def test_tables_keep_their_values_as_typed(tmp_path):
    text = '[tool.tms-wheelkit]\nenv = { A = 1.10, B = " x ", C = 4 }\n'
    text += 'config-settings = { cmake.define.X = true, args = ["a", "b"] }'
    settings = from_file(tmp_path, text)
    assert settings.env == {"A": "1.10", "B": " x ", "C": "4"}
    assert settings.config_settings == {"cmake.define.X": ("true",), "args": ("a", "b")}


@pytest.mark.parametrize(
    ("line", "said"),
    [
        ("python = 3.10", "without quotes, 3.10 is the number 3.1"),
        ("python = [3.11, 3.1]", 'write "3.10" in quotes'),
        ("cuda = 13.10", "is the number 13.1"),
        ('python = "3.9"', "use one of 3.10, 3.11"),
        ('arch = "riscv"', "use aarch64"),
        ('cuda = "latest"', "12.8, 12.9"),
        ('gpu = "h1000"', "gh200"),
        ('prioritised-text = "f"', "did you mean prioritized-text?"),
        ("arch = aarch64", "line 2"),
        ("arch = \u201caarch64\u201d", "left double quotation mark"),
        ('arch =\u00a0"aarch64"', "no-break space"),
        ("```", "Markdown fence"),
        ("image = true", "expected text"),
        ('output-dir = "a\\u0000b"', "null character"),
        pytest.param(f'max-size = "{"9" * 400}"', "is not a size", id="a size beyond any float"),
        ("max-size = 0.1", "is not a size"),
        ("jobs = 0", "from 1 up"),
        ("env = { 'A B' = 'x' }", "cannot be an environment variable"),
        ("load = true", "pass --load"),
        ("link-mode = 'rpath'\nlink_mode = 'auto'", "set twice"),
        ("[tool.tms-wheelkt]", None),
    ],
)
def test_bad_settings_name_their_cause(tmp_path, line, said):
    text = f"[tool.tms-wheelkit]\n{line}" if said else line
    with pytest.raises(SettingsError, match=r"pyproject\.toml") as raised:
        from_file(tmp_path, text)
    assert (said or "write [tool.tms-wheelkit]") in str(raised.value)


def test_a_flag_beats_a_variable_which_beats_the_file(tmp_path):
    variables = {
        "TMS_WHEELKIT_JOBS": "2",
        "TMS_WHEELKIT_ARCH": "amd64",
        "TMS_WHEELKIT_ENV": "A=v B='v v'",
        "TMS_WHEELKIT_CUDA": "",
    }
    given = merge_settings(
        sources.from_environment(variables), sources.from_flags({"jobs": "3", "env": ("A=f=1",)})
    )
    settings = from_file(
        tmp_path,
        '[tool.tms-wheelkit]\njobs = 1\narch = "arm64"\ncuda = 12.9\nenv = { B = "t", C = "t" }',
        given,
    )
    assert (settings.jobs, settings.arch, strings(settings.cuda)) == (3, ("x86_64",), ["12.9"])
    assert settings.env == {"A": "f=1", "B": "v v", "C": "t"}


def test_a_misspelt_variable_is_an_error(monkeypatch):
    monkeypatch.setenv("TMS_WHEELKIT_PRIORITISED_TEXT", "list.txt")
    result = call_cli("matrix")
    assert (result.returncode, "did you mean TMS_WHEELKIT_PRIORITIZED_TEXT?" in result.stderr) == (2, True)


def test_a_config_file_replaces_the_projects_and_anchors_its_paths(tmp_path):
    (tmp_path / "ci").mkdir()
    (tmp_path / "ci" / "wheels.toml").write_text('lib-dir = ["libs", "/opt/libs"]')
    settings = from_file(
        tmp_path,
        "[tool.tms-wheelkit]\njobs = 1",
        sources.with_settings_file(Settings(), tmp_path / "ci" / "wheels.toml"),
    )
    assert (settings.lib_dir, settings.jobs) == ((tmp_path / "ci" / "libs", Path("/opt/libs")), None)


def test_native_asks_the_driver_only_when_it_is_used(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", str(tmp_path))
    settings = Settings(gpu="native, thor")
    with pytest.raises(SettingsError, match="no GPU"):
        _ = settings.gpu
    (tmp_path / "nvidia-smi").write_text("#!/bin/sh\necho 9.0; echo 9.0")
    (tmp_path / "nvidia-smi").chmod(0o755)
    assert strings(settings.gpu) == ["sm_90", "sm_110"]


def test_passwords_stay_out_of_the_repr():
    assert "secret" not in repr(Settings(index_url="https://user:secret@example.invalid/simple"))


def test_a_symbol_list_as_editors_save_it(tmp_path):
    (tmp_path / "list").write_bytes(
        b"\xef\xbb\xbf# hot\r\n\r\n  _ZN1a1bEv  # why\r\nloop.part.0\r\n_ZN1a1bEv"
    )
    assert read_symbol_list(tmp_path / "list") == ("_ZN1a1bEv", "loop.part.0")


@pytest.mark.parametrize(("text", "said"), [("ok\nat::add(int)", "list:2"), ("# nothing", "is empty")])
def test_a_bad_symbol_list(tmp_path, text, said):
    (tmp_path / "list").write_text(text)
    with pytest.raises(SettingsError, match=said):
        read_symbol_list(tmp_path / "list")


def test_an_empty_config_file_is_no_reason_to_build_with_defaults(tmp_path):
    (tmp_path / "wheels.toml").touch()
    with pytest.raises(SettingsError, match="has no"):
        sources.with_settings_file(Settings(), tmp_path / "wheels.toml")
