"""`verify -r` beside pip's dry run, on generated requirements files and indexes."""

import pytest

from tests.support.cli import call_cli
from tests.support.generated_requirements import Case, pip_installs
from tests.support.index_server import IndexServer, isolate
from tms_wheelkit.verify.environment import run

# Beyond the first thirty: pip refuses the hash of a version that it only tries, or backtracks over extras.
QUICK = (*range(30), 85, 520, 1040, 1092)
SEEDS = [
    pytest.param(seed, marks=pytest.mark.quick if seed in QUICK else pytest.mark.real) for seed in range(1500)
]


@pytest.fixture
def environments(monkeypatch):
    """The environments that verify resolves, since its report does not say where each file comes from."""
    seen, real = [], run.resolved_environment

    def recording(*arguments):
        seen.append(real(*arguments))
        return seen[-1]

    monkeypatch.setattr(run, "resolved_environment", recording)
    return seen


@pytest.mark.parametrize("seed", SEEDS)
def test_the_same_files_and_refusals(seed, tmp_path, monkeypatch, environments):
    isolate(monkeypatch, tmp_path)
    monkeypatch.chdir(tmp_path)
    with IndexServer(tmp_path / "first") as first, IndexServer(tmp_path / "second") as second:
        case = Case(seed, tmp_path, [first, second])
        for name, value in case.variables.items():
            monkeypatch.setenv(name, value)
        expected = pip_installs(tmp_path / "pip.log")
        result = call_cli("verify", "-r", "requirements.txt", "--format", "json")
    report = result.json()
    errors = {each["wheel"]: each["message"] for each in report["findings"] if each["severity"] == "error"}
    story = f"{case.variables}\n{case.texts}\n{case.requires}\n{errors}\n{(tmp_path / 'pip.log').read_text()}"
    if expected is None:
        assert result.returncode in (1, 2), story
        return
    (environment,) = environments
    files = [each.file for each in (*environment.packages.values(), *environment.problems)]
    assert {file.name: file.url for file in files if file} == expected and all(files), story
    # It is an error that pip would build a project which has compiled wheels for other targets.
    assert all("pip would build" in message for message in errors.values()), story
