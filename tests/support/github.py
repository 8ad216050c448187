"""Enough of a GitHub runner to run our action and workflow here, and actionlint to judge them.

`run` steps go to bash with GitHub's files and variables. GitHub's own actions are played by local folders.
"""

import json
import os
import re
import shutil
import subprocess
import sys
import tempfile
from dataclasses import dataclass, field
from pathlib import Path

import yaml

from tests.support.session import default_session
from tms_wheelkit.platforms import host_arch
from tms_wheelkit.runtime import conda
from tms_wheelkit.runtime.conda import CONDA_PLATFORMS, PackageSet

ROOT = Path(__file__).parents[2]
TOOL = "some-owner/the-tool"
_TOKEN = re.compile(r"'(?:[^']|'')*'|[A-Za-z_][\w.-]*|\)\.\w+|&&|\|\||!=|!")
_OPERATORS = {"&&": " and ", "||": " or ", "!=": "!=", "!": " not "}


def actionlint(*files, cwd):
    """What it finds, with shellcheck's help."""
    packages = PackageSet(CONDA_PLATFORMS[host_arch()], ("actionlint 1.7.*", "shellcheck"))
    programs = conda.prefix("actionlint", packages, default_session()) / "bin"
    command = [programs / "actionlint", f"-shellcheck={programs / 'shellcheck'}", "-pyflakes=", *files]
    done = subprocess.run(command, cwd=cwd, capture_output=True, text=True)
    assert bool(done.returncode) == bool(done.stdout + done.stderr)
    return done.stdout + done.stderr


def evaluate(expression, context):
    def look_up(path):
        value = context
        for name in path.split("."):
            value = value.get(name, "") if isinstance(value, dict) else ""
        return value

    functions = {
        "toJSON": json.dumps,
        "fromJSON": json.loads,
        "cancelled": lambda: False,
        "format": str.format,
    }

    def translate(match):
        word = match[0]
        if word.startswith("'"):
            return repr(word[1:-1].replace("''", "'"))
        if word.startswith(")."):
            return f").get({word[2:]!r}, '')"
        return _OPERATORS.get(word) or (word if word in functions else f"look_up({word!r})")

    return eval(f"({_TOKEN.sub(translate, expression)})", {"look_up": look_up, **functions})


def holds(condition, context):
    return evaluate(condition.removeprefix("${{").removesuffix("}}"), context)


def expand(text, context):
    def as_text(value):
        return value if isinstance(value, str) else json.dumps(value)

    return re.sub(r"\$\{\{(.*?)\}\}", lambda match: as_text(evaluate(match[1], context)), as_text(text))


def _read_outputs(file):
    pairs = re.findall(r"(?ms)^([\w-]+)(?:=([^\n]*)|<<(\w+)\n(.*?)\n\3)$", file.read_text())
    return {name: line or block for name, line, _, block in pairs}


@dataclass
class Runner:
    folder: Path
    workspace: Path
    repositories: dict = field(default_factory=dict)  # by name; "" is the caller's
    variables: dict = field(default_factory=dict)
    saved_caches: list = field(default_factory=list)
    log: str = ""
    summary: str = ""
    failed: bool = False

    @property
    def temp(self):
        (self.folder / "runner temp").mkdir(parents=True, exist_ok=True)
        return self.folder / "runner temp"

    def action(self, inputs, path=ROOT):
        """Run the composite action, and return its outputs."""
        action = yaml.safe_load((path / "action.yml").read_text())
        assert inputs.keys() <= action["inputs"].keys()
        defaults = {name: declared.get("default", "") for name, declared in action["inputs"].items()}
        context = self.steps(action["runs"]["steps"], {"inputs": defaults | inputs}, path)
        return {name: expand(output["value"], context) for name, output in action["outputs"].items()}

    def workflow(self, file, inputs):
        """Run a reusable workflow's jobs in turn, each in a fresh workspace."""
        workflow = yaml.safe_load(file.read_text())
        declared = workflow[True]["workflow_call"]["inputs"]  # YAML 1.1 reads the key `on` as true
        context = {
            "inputs": {name: each.get("default", "") for name, each in declared.items()} | inputs,
            "job": {"workflow_repository": TOOL, "workflow_sha": "abc123"},
            "needs": {},
        }
        for name, job in workflow["jobs"].items():
            if not holds(job.get("if", "'always'"), context):
                continue
            matrix = json.loads(expand(job.get("strategy", {}).get("matrix", '{"include": [{}]}'), context))
            for entry in matrix["include"]:
                for used in (self.workspace, *(self.temp / each for each in ("built", "release", "objects"))):
                    shutil.rmtree(used, ignore_errors=True)
                self.workspace.mkdir()
                ended = self.steps(job["steps"], context | {"matrix": entry})
                self.failed = self.failed and not job.get("continue-on-error")
                if self.failed:
                    return
            outputs = {key: expand(value, ended) for key, value in job.get("outputs", {}).items()}
            context["needs"][name] = {"outputs": outputs, "result": "success"}

    def steps(self, steps, context, action_path=None):
        context = context | {"steps": {}, "runner": {"temp": str(self.temp)}}
        for step in steps:
            condition = step.get("if", "'always'")
            if (self.failed and "cancelled()" not in condition) or not holds(condition, context):
                continue
            given = {name: expand(value, context) for name, value in step.get("with", {}).items()}
            outputs = (
                self._use(step["uses"], given) if "uses" in step else self._run(step, context, action_path)
            )
            context["steps"][step.get("id")] = {"outputs": outputs or {}}
        return context

    def _run(self, step, context, action_path):
        assert "${{" not in step["run"], "values must reach the shell through variables only"
        with tempfile.TemporaryDirectory() as folder:
            files = {name: Path(folder, name) for name in ("GITHUB_OUTPUT", "GITHUB_STEP_SUMMARY")}
            for file in files.values():
                file.touch()
            own = {name: expand(value, context) for name, value in step.get("env", {}).items()}
            github = {
                "CI": "true", "GITHUB_ACTIONS": "true", "GITHUB_ACTION_PATH": action_path or "",
                "GITHUB_WORKSPACE": self.workspace, "RUNNER_TEMP": self.temp, "RUNNER_OS": "Linux",
            }  # fmt: skip
            done = subprocess.run(
                ["bash", "--noprofile", "--norc", "-eo", "pipefail", "-c", step["run"]],
                cwd=self.workspace,
                env={**os.environ, **self.variables, **github, **files, **own},
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                text=True,
            )
            self.log += done.stdout
            self.summary += files["GITHUB_STEP_SUMMARY"].read_text()
            self.failed = self.failed or bool(done.returncode)
            return _read_outputs(files["GITHUB_OUTPUT"])

    def _use(self, name, given):
        if name.startswith("./"):
            return self.action(given, (self.workspace / name).resolve())
        return getattr(self, re.sub(r"\W", "_", name.partition("@")[0]))(given)

    def actions_setup_python(self, given):
        return {"python-path": sys.executable}

    def actions_cache_restore(self, given):
        keys = [key for key, _ in self.saved_caches if key.startswith(given["restore-keys"])]
        return {"cache-matched-key": keys[-1] if keys else ""}

    def actions_cache_save(self, given):
        self.saved_caches.append((given["key"], given["path"].splitlines()))

    def actions_checkout(self, given):
        repository = self.repositories[given.get("repository", "")]
        if "path" in given:  # a link, so that the tool is installed once for all jobs
            (self.workspace / given["path"]).symlink_to(repository)
        else:
            shutil.copytree(repository, self.workspace, dirs_exist_ok=True)
        return {"commit": "abc123"}

    def actions_upload_artifact(self, given):
        shutil.copytree(self.workspace / given["path"], self.folder / "artifacts" / given["name"])

    def actions_download_artifact(self, given):
        for artifact in (self.folder / "artifacts").glob(given["pattern"]):
            shutil.copytree(artifact, self.workspace / given["path"], dirs_exist_ok=True)
