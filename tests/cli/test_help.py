"""`-h` fits on one screen, `--help` lists every option, and both describe a flag as that command uses it."""

import re

import click
import pytest

from scripts.write_reference import all_commands
from tests.support.cli import call_cli
from tms_wheelkit.cli.main import COMMANDS
from tms_wheelkit.settings.keys import KEYS

pytestmark = pytest.mark.quick
BY_NAME = dict(all_commands())
each_command = pytest.mark.parametrize("name", BY_NAME)


@pytest.fixture(autouse=True)
def terminal_of_80_columns(monkeypatch):
    monkeypatch.setenv("COLUMNS", "80")


def help_of(name, flag):
    result = call_cli(*name.split(), flag)
    assert (result.returncode, result.stderr) == (0, "")
    return result.stdout


def listed_flags(text):
    return re.findall(r"^  (?:-\w, )?(--[\w-]+)", text, re.MULTILINE)


@each_command
def test_short_help_fits_on_one_screen(name):
    lines = help_of(name, "-h").splitlines()
    assert len(lines) <= 30
    assert max(map(len, lines)) <= 80


@each_command
def test_short_help_shows_all_or_says_how_to_see_it(name):
    short = help_of(name, "-h")
    assert short == help_of(name, "--help") or short.endswith(f"tms-wheelkit {name} --help\n")


def test_builds_short_help_has_only_the_common_flags():
    expected = ["--arch", "--gpu", "--cuda", "--python", "--torch", "--requirement", "--output-dir"]
    assert listed_flags(help_of("build", "-h")) == expected


def test_short_help_needs_no_valid_arguments():
    assert call_cli("repair", "--format", "nonsense", "-h").stdout == help_of("repair", "-h")


@each_command
def test_long_help_lists_each_option_once(name):
    options = [each for each in BY_NAME[name].params if isinstance(each, click.Option) and not each.hidden]
    flags = [flag for option in options for flag in option.opts if flag.startswith("--")]
    assert sorted(listed_flags(help_of(name, "--help"))) == sorted([*flags, "--help"])


@pytest.mark.parametrize("command", COMMANDS)
def test_help_has_an_example(command):
    assert f"tms-wheelkit {command}" in call_cli(command, "--help").stdout.partition("Examples:")[2]


def test_builds_help_starts_with_the_common_flags():
    shown = call_cli("build", "--help").stdout
    assert shown.partition("Common options:")[2].split()[0] == "--arch"
    assert shown.index("--gpu GPU") < shown.index("Containers:") < shown.index("--image")


@pytest.mark.parametrize(
    ("name", "described"),
    [
        ("build", "--gpu GPU GPU to compile for"),
        ("verify", "--gpu GPU GPU that the code must run on"),
        ("repair", "--cuda VERSION CUDA version that the wheels were built with"),
        ("show", "--arch ARCH Architecture of the published wheel"),
        ("verify", "--prioritized-text FILE Check that"),
    ],
)
def test_a_flag_is_described_as_the_command_uses_it(name, described):
    assert described in " ".join(help_of(name, "--help").split())


@pytest.mark.parametrize("name", ["repair", "verify", "show", "trace"])
def test_a_command_that_compiles_nothing_does_not_speak_of_compiling(name):
    assert not re.search(r"to build|to compile|compilers", " ".join(help_of(name, "--help").split()))


@each_command
def test_help_mentions_only_flags_that_the_command_has(name):
    shown = help_of(name, "--help")
    joined = re.sub(r"-\n +", "-", shown)  # a flag may be wrapped at a hyphen
    without_other_commands = re.sub(r"(doctor|build)\s+--[\w-]+", "", joined)
    assert set(re.findall(r"--[a-z][\w-]+", without_other_commands)) <= set(listed_flags(shown))


def test_special_help_is_only_for_commands_that_take_the_flag():
    assert [key.name for key in KEYS.values() if not set(key.help_in) <= set(key.commands.split())] == []


def test_a_command_with_no_settings_accepts_config_without_offering_it(tmp_path):
    (tmp_path / "wheels.toml").write_text("strict = true")
    assert "--config" not in help_of("index", "--help")
    assert "name a wheel" in call_cli("index", "-o", tmp_path, "--config", tmp_path / "wheels.toml").stderr
