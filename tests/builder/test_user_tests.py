"""When --test-command runs again, and when an earlier pass stands."""

import os

import pytest

from tests.support.cli import call_cli
from tests.support.projects import write_files
from tests.support.stacks import project
from tms_wheelkit.builder.user_tests import only_imports


@pytest.mark.quick
@pytest.mark.parametrize(
    ("command", "expected"),
    [
        ("python -c 'import a, b.c'", True),
        ('python3 -c "from a import b as c; import d"', True),
        ("python -c 'import a; a.test()'", False),
        ("python -c 'import a; assert a.works'", False),
        ("python -c 'import a' && pytest", False),
        ("python -c 'import a' -c 'import b'", False),
        ('python -c "import $MODULE"', False),
        ("cd {project} && python -c 'import a'", False),
        ("python -c 'import'", False),
        ("pytest", False),
    ],
)
def test_only_a_command_of_plain_imports_may_be_cached(command, expected):
    assert only_imports(command) == expected


@pytest.fixture
def build(tmp_path):
    """A function that builds a module with some code. It returns whether the test command ran, and the exit code."""
    unique = f"import os  # {os.urandom(8).hex()}\n"

    def run(code, *flags, command="python -c 'import demo'"):
        source = write_files(tmp_path / "demo", project("demo", code=unique + code))
        target = ("--arch", "aarch64", "--python", "3.12", "-o", tmp_path / "out")
        result = call_cli("build", source, *target, "--test-command", command, *flags)
        return "Running the test command" in result.stderr, result.returncode

    return run


def test_an_import_test_runs_again_after_any_change_and_other_tests_always(build, monkeypatch):
    code = "assert 'BREAK' not in os.environ\n"
    assert [build(code), build(code)] == [(True, 0), (False, 0)]
    assert [build(code, command="python -c 'import demo; print()'") for _ in range(2)] == [(True, 0)] * 2
    assert build(code, "--env", "BREAK=1") == (True, 1)
    with monkeypatch.context() as changed:
        changed.setenv("BREAK", "1")
        assert [build(code), build(code)] == [(True, 1)] * 2
    assert build(code + "x = 1\n") == (True, 0)


@pytest.mark.parametrize(
    ("check", "change", "is_kept"),
    [
        ("open(outside + '/é, b').read() == 'good'", {"é, b": "evil"}, True),
        ("not os.path.exists(outside + '/new')", {"new": ""}, True),
        ("len(os.listdir(outside)) == 1", {"new": ""}, True),
        ("not os.system('test ! -e $OUTSIDE/new')", {"new": ""}, False),
        ("not os.chdir(outside) and not os.path.exists('new')", {"new": ""}, False),
    ],
)
def test_an_import_test_runs_again_if_a_file_that_it_uses_changes(
    build, tmp_path, monkeypatch, check, change, is_kept
):
    outside = write_files(tmp_path / "outside", {"é, b": "good"})
    monkeypatch.setenv("OUTSIDE", str(outside))
    # The real load has none of the user's variables, so only the test command makes the check.
    code = f"outside = os.environ.get('OUTSIDE')\nassert not outside or {check}\n"
    assert [build(code), build(code)] == [(True, 0), (not is_kept, 0)]
    write_files(outside, change)
    assert build(code) == (True, 1)


def test_an_import_test_runs_again_if_it_changed_a_file_itself(build, tmp_path):
    code = "assert 'MARK' not in os.environ or open(os.environ['MARK'], 'x')\n"
    assert [build(code, "--env", f"MARK={tmp_path / 'mark'}") for _ in range(2)] == [(True, 0), (True, 1)]


def test_an_import_test_runs_again_if_a_module_from_outside_changes(build, tmp_path):
    for code, exit_code in (("x = 1", 0), ("assert False", 1)):
        outside = write_files(tmp_path / "outside", {"checks.py": code})
        result = build("", "--env", f"PYTHONPATH={outside}", command="python -c 'import checks'")
        assert result == (True, exit_code)
