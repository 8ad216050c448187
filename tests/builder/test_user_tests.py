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


def test_an_import_test_runs_again_after_any_change_and_other_tests_always(tmp_path, monkeypatch):
    runs = tmp_path / "runs"
    # The real load has none of the user's variables, so only the test command leaves a mark.
    code = (
        f"import os  # {os.urandom(8).hex()}\n"
        "if 'RUNS' in os.environ:\n"
        "    open(os.environ['RUNS'], 'a').write('.')\n"
        "    assert 'BREAK' not in os.environ\n"
    )
    source = write_files(tmp_path / "demo", project("demo", code=code))
    monkeypatch.setenv("RUNS", str(runs))

    def build(command="python -c 'import demo'", *flags):
        """Return whether the test command ran, and the exit code."""
        runs.write_text("")
        target = ("--arch", "aarch64", "--python", "3.12", "-o", tmp_path / "out")
        result = call_cli("build", source, *target, "--test-command", command, *flags)
        return runs.read_text() == ".", result.returncode

    assert [build(), build()] == [(True, 0), (False, 0)]
    assert [build("python -c 'import demo; print()'") for _ in range(2)] == [(True, 0)] * 2
    assert build("python -c 'import demo'", "--env", "BREAK=1") == (True, 1)
    with monkeypatch.context() as changed:
        changed.setenv("BREAK", "1")
        assert [build(), build()] == [(True, 1)] * 2
    (source / "code.py").write_text(code + "x = 1\n")
    assert build() == (True, 0)


def test_an_import_test_runs_again_if_it_can_import_from_outside(tmp_path):
    source = write_files(tmp_path / "demo", project("demo", code="x = 1\n"))
    target = ("--arch", "aarch64", "--python", "3.12", "-o", tmp_path / "out")
    test = ("--test-command", "python -c 'import checks'", "--env", f"PYTHONPATH={tmp_path / 'outside'}")
    for code, exit_code in (("x = 1", 0), ("assert False", 1)):
        write_files(tmp_path / "outside", {"checks.py": code})
        assert call_cli("build", source, *target, *test).returncode == exit_code
