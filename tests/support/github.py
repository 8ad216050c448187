"""Enough of a GitHub runner to run our action and workflow here, and actionlint and zizmor to judge them.

`run` steps go to bash with GitHub's files and variables. GitHub's own actions are played by local folders.
"""

import hashlib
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

from tests.support.github_server import READS, WRITES
from tests.support.session import default_session
from tms_wheelkit.platforms import host_arch
from tms_wheelkit.runtime import conda
from tms_wheelkit.runtime.conda import CONDA_PLATFORMS, PackageSet

ROOT = Path(__file__).parents[2]
TOOL = "some-owner/the-tool"
_TOKEN = re.compile(r"'(?:[^']|'')*'|[A-Za-z_][\w.-]*|\)\.\w+|&&|\|\||!=|!")
_OPERATORS = {"&&": " and ", "||": " or ", "!=": "!=", "!": " not "}


def linters():
    packages = PackageSet(CONDA_PLATFORMS[host_arch()], ("actionlint 1.7.*", "shellcheck"))
    return conda.cached_prefix("actionlint", packages, default_session()) / "bin"


def actionlint(*files, cwd):
    """What it finds, with shellcheck's help."""
    programs = linters()
    command = [programs / "actionlint", f"-shellcheck={programs / 'shellcheck'}", "-pyflakes=", *files]
    done = subprocess.run(command, cwd=cwd, capture_output=True, text=True)
    assert bool(done.returncode) == bool(done.stdout + done.stderr)
    return done.stdout + done.stderr


def zizmor(*files):
    done = subprocess.run(
        [
            Path(sys.executable).with_name("zizmor"),
            "--offline",
            "--no-config",
            "--strict-collection",
            "-q",
            *files,
        ],
        capture_output=True,
        text=True,
    )
    return done.stdout + done.stderr if done.returncode else ""


def evaluate(expression, context):
    def look_up(path):
        value = context
        for name in path.split("."):
            value = value.get(name, "") if isinstance(value, dict) else ""
        return value

    functions = {
        "toJSON": json.dumps,
        "fromJSON": json.loads,
        "cancelled": lambda: context.get("cancelled", False),
        "always": lambda: True,
        "endsWith": str.endswith,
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
    event: str = "pull_request"
    tag: str = ""
    python: Path = Path(sys.executable)  # what setup-python gives
    installs: bool = True  # False saves the time, and takes the tool from these tests' environment
    in_container: bool = False
    cancel_after: str = ""  # a step's id
    pypi: object = None  # an IndexServer
    skips_spread: bool = True  # a job that a called workflow skips may skip the caller's later jobs too
    permissions: dict = field(default_factory=dict)  # of the job that runs
    attested: set = field(default_factory=set)  # SHA-256 hashes
    time_limits: dict = field(default_factory=dict)  # by job, in minutes
    saved_caches: list = field(default_factory=list)
    started: list = field(default_factory=list)  # each job's name, runner label and container
    log: str = ""
    summary: str = ""
    failed: bool = False

    @property
    def temp(self):
        (self.folder / "runner temp").mkdir(parents=True, exist_ok=True)
        return self.folder / "runner temp"

    @property
    def host_temp(self):
        """What runner.temp says, which a container's steps cannot see."""
        return str(self.folder / "host temp" if self.in_container else self.temp)

    def action(self, inputs, path=ROOT, env=None):
        """Run the composite action, and return its outputs."""
        action = yaml.safe_load((path / "action.yml").read_text())
        assert inputs.keys() <= action["inputs"].keys()
        defaults = {name: declared.get("default", "") for name, declared in action["inputs"].items()}
        context = self.steps(action["runs"]["steps"], {"inputs": defaults | inputs, "env": env or {}}, path)
        return {name: expand(output["value"], context) for name, output in action["outputs"].items()}

    def workflow(self, file, inputs=None, *, only=None):
        """Run a workflow's jobs in turn, each in a fresh workspace. Return its outputs, and the skipped jobs.

        With `only`, the jobs before that one count as having built wheels.
        """
        workflow = yaml.safe_load(file.read_text())
        call = workflow[True].get("workflow_call", {})  # YAML 1.1 reads `on` as true
        declared = call.get("inputs", {})
        assert (inputs or {}).keys() <= declared.keys()
        context = {
            "inputs": {name: each.get("default", "") for name, each in declared.items()} | (inputs or {}),
            "job": {"workflow_repository": TOOL, "workflow_sha": "abc123"},
            "vars": {"WHEELKIT_REPOSITORY": TOOL, "WHEELKIT_REF": "v1"},
            "github": self._github(),
            "needs": {},
        }
        skipped, after_a_skip = [], set()
        for name, job in workflow["jobs"].items():
            condition, needs = job.get("if", "'always'"), job.get("needs", [])
            if after_a_skip.intersection([needs] if isinstance(needs, str) else needs):
                after_a_skip.add(name)
            if only not in (None, name):
                context["needs"][name] = {"outputs": {"has-wheels": "true"}, "result": "success"}
                continue
            is_held_back = (self.failed or name in after_a_skip) and "cancelled()" not in condition
            if is_held_back or not holds(condition, context):
                skipped.append(name)
                after_a_skip.add(name)
                context["needs"][name] = {"result": "skipped"}
                continue
            if "uses" in job:
                outputs, inside = self._call(job, context)
                after_a_skip.update([name] if inside and self.skips_spread else [])
            else:
                self.permissions = job.get("permissions", workflow.get("permissions", {}))
                outputs = self._job(name, job, context)
            context["needs"][name] = {"outputs": outputs, "result": "failure" if self.failed else "success"}
        jobs = {"jobs": context["needs"]}
        return {name: expand(each["value"], jobs) for name, each in call.get("outputs", {}).items()}, skipped

    def _call(self, job, context):
        owner, _, path = job["uses"].partition("@")[0].partition("/.github/")
        file = self.repositories["" if owner == "." else owner] / ".github" / path
        return self.workflow(file, {name: expand(value, context) for name, value in job["with"].items()})

    def _job(self, name, job, context):
        self.time_limits[name] = int(expand(job.get("timeout-minutes", 360), context))
        matrix = json.loads(expand(job.get("strategy", {}).get("matrix", '{"include": [{}]}'), context))
        assert matrix["include"], "GitHub fails a job whose matrix is empty"
        for entry in matrix["include"]:
            for used in (self.workspace, *(self.temp / each for each in ("built", "release", "objects"))):
                shutil.rmtree(used, ignore_errors=True)
            self.workspace.mkdir()
            own = context | {"matrix": entry}
            self.started.append((name, expand(job["runs-on"], own), expand(job.get("container", ""), own)))
            ended = self.steps(job["steps"], own)
            self.failed = self.failed and not job.get("continue-on-error")
            if self.failed:
                break
        return {key: expand(value, ended) for key, value in job.get("outputs", {}).items()}

    def _github(self):
        return {
            "event_name": self.event,
            "ref_type": "tag" if self.tag else "branch",
            "token": WRITES if self.permissions.get("contents") == "write" else READS,
            "workspace": str(self.workspace),
        }

    def steps(self, steps, context, action_path=None):
        runner = {"temp": self.host_temp, "environment": "github-hosted"}
        context = context | {"steps": {}, "runner": runner, "github": self._github()}
        for step in steps:
            condition = step.get("if", "'always'")
            has_stopped = self.failed or context.get("cancelled")
            if (has_stopped and not re.search(r"(cancelled|always)\(\)", condition)) or not holds(
                condition, context
            ):
                continue
            given = {name: expand(value, context) for name, value in step.get("with", {}).items()}
            env = context.get("env", {}) | {
                name: expand(value, context) for name, value in step.get("env", {}).items()
            }
            if step.get("id") == "install" and not self.installs:
                outputs = {"python": sys.executable}
            elif "uses" in step:
                outputs = self._use(step["uses"], given, env)
            else:
                outputs = self._run(step, env, action_path)
            context["steps"][step.get("id")] = {"outputs": outputs or {}, "outcome": "success"}
            if step.get("id") == self.cancel_after:  # and killed before it could give outputs
                context["cancelled"], context["steps"][step["id"]] = True, {"outcome": "cancelled"}
        return context

    def _run(self, step, own, action_path):
        assert "${{" not in step["run"], "values must reach the shell through variables only"
        with tempfile.TemporaryDirectory() as folder:
            files = {name: Path(folder, name) for name in ("GITHUB_OUTPUT", "GITHUB_STEP_SUMMARY")}
            for file in files.values():
                file.touch()
            github = {
                "CI": "true", "GITHUB_ACTIONS": "true", "GITHUB_ACTION_PATH": action_path or "",
                "GITHUB_WORKSPACE": self.workspace, "RUNNER_TEMP": self.temp, "RUNNER_OS": "Linux",
                "GITHUB_REF_TYPE": self._github()["ref_type"], "GITHUB_REF_NAME": self.tag or "main",
                "GITHUB_RUN_ID": str(id(self)), "RUNNER_TRACKING_ID": os.urandom(8).hex(),
                # On a hosted runner, the action would clear other tests' compile results away.
                "RUNNER_ENVIRONMENT": "self-hosted",
            }  # fmt: skip
            done = subprocess.run(
                ["bash", "--noprofile", "--norc", "-eo", "pipefail", "-c", step["run"]],
                cwd=self.workspace,
                env={**os.environ, **github, **self.variables, **files, **own},
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                text=True,
            )
            self.log += done.stdout
            self.summary += files["GITHUB_STEP_SUMMARY"].read_text()
            self.failed = self.failed or bool(done.returncode)
            return _read_outputs(files["GITHUB_OUTPUT"])

    def _use(self, name, given, env):
        if name.startswith("./"):
            return self.action(given, (self.workspace / name).resolve(), env)
        if (name := name.partition("@")[0]) in self.repositories:
            return self.action(given, self.repositories[name], env)
        # The runner does translate the inputs of an action that is written in JavaScript.
        given = {
            key: re.sub(f"^{re.escape(self.host_temp)}", str(self.temp), text) for key, text in given.items()
        }
        return getattr(self, re.sub(r"\W", "_", name))(given)

    def actions_setup_python(self, given):
        return {"python-path": str(self.python)}

    def actions_cache_restore(self, given):
        keys = [
            key for key, _ in self.saved_caches if key.startswith(given.get("restore-keys", given["key"]))
        ]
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
        shutil.rmtree(artifact := self.folder / "artifacts" / given["name"], ignore_errors=True)
        shutil.copytree(self.workspace / given["path"], artifact)

    def actions_download_artifact(self, given):
        artifacts = list((self.folder / "artifacts").glob(given.get("pattern") or given["name"]))
        self.failed = self.failed or ("name" in given and not artifacts)
        for artifact in artifacts:
            shutil.copytree(artifact, self.workspace / given["path"], dirs_exist_ok=True)

    def actions_attest(self, given):
        files = list(self.workspace.glob(given["subject-path"]))
        is_allowed = all(self.permissions.get(name) == "write" for name in ("id-token", "attestations"))
        self.failed = self.failed or not files or not is_allowed
        self.attested.update(hashlib.sha256(file.read_bytes()).hexdigest() for file in files)

    def pypa_gh_action_pypi_publish(self, given):
        """It hands twine all that is in the folder."""
        for file in (self.workspace / given["packages-dir"]).iterdir():
            if file.name in self.pypi.files:
                self.failed = self.failed or given.get("skip-existing") != "true"
            elif file.suffix != ".whl":
                self.failed = True
            else:
                self.pypi.folder.mkdir(exist_ok=True)
                self.pypi.add(file.name.partition("-")[0], Path(shutil.copy(file, self.pypi.folder)))
