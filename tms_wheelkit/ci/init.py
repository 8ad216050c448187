"""The `init` command: write a project's settings and release workflow, without changing what is there already."""

import json
import os
import re
import shutil
import tomllib
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

import tomlkit

from tms_wheelkit.builder.plan import check_wheel_names_differ, label_template, plan_jobs, wheel_names_collide
from tms_wheelkit.ci.action import is_package_list
from tms_wheelkit.ci.origin import ToolOrigin
from tms_wheelkit.ci.suggest_settings import SuggestedSetting, suggest_settings
from tms_wheelkit.errors import InputError, SettingsError
from tms_wheelkit.files import atomic_write
from tms_wheelkit.settings.keys import Settings, requested_arches
from tms_wheelkit.settings.sources import TABLE, has_settings, read_toml, with_project_settings

_TEMPLATES = Path(__file__).parent / "templates"
_RECIPES = "recipes.toml"


@dataclass(frozen=True)
class InitFile:
    """A file that `init` wrote or left alone, with a note for the user."""

    path: Path
    written: bool
    note: str = ""


def init_project(
    source: Path, settings: Settings, origin: ToolOrigin | None, publish: str | None
) -> tuple[InitFile, InitFile]:
    """Write the settings and the workflow for a project's directory or a list of packages, and return both files.

    `publish` is "pypi" or "github", for a workflow that publishes there when a version is tagged.
    """
    project = source.parent if is_package_list(source) else source
    if project == source and not any((project / name).is_file() for name in ("pyproject.toml", "setup.py")):
        raise InputError(
            f"{project.absolute()} has no pyproject.toml or setup.py",
            fix="name the project's directory, or a .txt file that lists packages",
        )
    plan_jobs(settings)  # this refuses settings that could never be built
    root, project_path = _find_repository(project)
    workflow = root / ".github" / "workflows" / "wheels.yml"
    if has_settings(project / "pyproject.toml"):
        _check_publishable(with_project_settings(Settings(), project), publish)
    elif publish == "pypi":  # for GitHub, the new settings get local-version
        _check_publishable(settings, publish)
    if os.path.lexists(workflow):
        advice = f"; delete it to get one for --publish {publish}" if publish else ""
        kept = InitFile(workflow, written=False, note=f"it exists already{advice}")
        return _write_settings(source, project, settings, publish), kept
    if not origin:
        raise SettingsError(
            "this tms-wheelkit was not installed from GitHub, so the workflow must be told where it is",
            fix="add --uses OWNER/NAME@REF, with its repository and a tag or commit",
        )

    settings_file = _write_settings(source, project, settings, publish)
    if is_package_list(source):
        inputs = {
            "source": _yaml_string(Path(project_path, source.name).as_posix()),
            "config": _yaml_string(Path(project_path, settings_file.path.name).as_posix()),
        }
    else:
        inputs = {"source": _yaml_string(project_path)}
    if publish:
        inputs |= {"publishes-to": publish, "skip-published": "true"}
    text = _build_workflow(inputs, _default_branches(root), origin)
    if publish:
        text += _publish_job(origin, publish)
    with atomic_write(workflow) as partial:
        partial.write_text(text, "utf-8", newline="\n")
    return settings_file, InitFile(workflow, written=True)


def _check_publishable(settings: Settings, publish: str | None) -> None:
    """Check that all the wheels that a project's settings give could be published on PyPI or GitHub."""
    if publish == "pypi" and label_template(settings):
        raise SettingsError(
            "PyPI refuses the local versions that local-version and local-label give",
            fix=f"use --publish github, or take the setting out of [tool.{TABLE}]",
        )
    if publish == "pypi" and wheel_names_collide(settings):
        raise SettingsError(
            "the wheels for several CUDA or torch versions have the same names, and PyPI holds one of each",
            fix="name one version, or use --publish github; "
            f"or, for several CUDA versions, list them in [tool.{TABLE}] with merge-cuda = true",
        )
    if publish == "github":
        check_wheel_names_differ(settings)


def _write_settings(source: Path, project: Path, settings: Settings, publish: str | None) -> InitFile:
    """Add [tool.tms-wheelkit] to pyproject.toml, from the flags and the project's files, unless it is there."""
    file = project / "pyproject.toml"
    given = _explicit_settings(settings)
    if has_settings(file):
        saved = _explicit_settings(with_project_settings(Settings(), project))
        differing = [key for key in given if saved.get(key) != given[key]]
        advice = f"; change {', '.join(differing)} there by hand" if differing else ""
        return InitFile(file, written=False, note=f"it has [tool.{TABLE}] already{advice}")
    old = file.read_bytes() if file.exists() else b""
    document = read_toml(file) if old else {}
    table = {suggestion.key: suggestion for suggestion in suggest_settings(project, document)} | given
    if is_package_list(source) and (project / _RECIPES).is_file():
        table["recipes"] = SuggestedSetting("recipes", [_RECIPES])
    if publish == "github":  # even for one CUDA and torch, so that more can be added to a published version
        table["local-version"] = SuggestedSetting("local-version", True, "a channel for each CUDA and torch")
    with atomic_write(file.resolve()) as partial:
        partial.write_bytes(_append_table(old, table.values(), file))
        if file.exists():
            shutil.copymode(file, partial)
    return InitFile(file, written=True, note=f"added [tool.{TABLE}]")


def _explicit_settings(settings: Settings) -> dict[str, SuggestedSetting]:
    """Return those of the settings that `init` saves which have been given a value, by key."""
    lists: dict[str, Iterable[object]] = {
        "arch": requested_arches(settings),
        "cuda": settings.cuda,
        "python": settings.python,
        "torch": settings.torch,
        "gpu": settings.gpu,
    }
    explicit = {key: SuggestedSetting(key, list(map(str, values))) for key, values in lists.items() if values}
    if settings.native_arm:
        explicit["native-arm"] = SuggestedSetting("native-arm", True)
    return explicit


def _append_table(old: bytes, table: Iterable[SuggestedSetting], file: Path) -> bytes:
    """Return the bytes of pyproject.toml with [tool.tms-wheelkit] appended, and every old byte unchanged."""
    newline = b"\r\n" if b"\r\n" in old else b"\n"
    new = old
    if old and not old.endswith(newline * 2):  # leave one empty line
        new += newline if old.endswith(b"\n") else newline * 2
    new += f"[tool.{TABLE}]".encode() + newline
    for key, value, reason in table:
        line = tomlkit.dumps({key: value}).strip()
        if reason:
            line += f"  # {reason}"
        new += line.encode() + newline
    try:
        tomllib.loads(new.decode("utf-8-sig"))
    except ValueError as error:
        raise InputError(
            f"cannot add [tool.{TABLE}] to {file}: {error}",
            fix="save it as UTF-8, with [tool.NAME] headers in place of an inline tool table",
        ) from None
    return new


def _find_repository(project: Path) -> tuple[Path, str]:
    """Return the top of the project's git repository (or the project itself), and the project's path from there."""
    real_project = project.resolve()
    root = real_project
    for folder in (real_project, *real_project.parents):
        if (folder / ".git").exists():
            root = folder
            break
    relative = real_project.relative_to(root).as_posix()
    try:
        project_path = os.fsencode(relative).decode()
    except UnicodeError:
        raise InputError(
            f"the directory name {relative} is not UTF-8, so no workflow can name it",
            fix="rename the directory",
        ) from None
    # Messages show the path as the user gave it, where that is the top.
    return project if root == real_project else root, project_path


def _default_branches(root: Path) -> list[str]:
    """Return the default branch of a clone's origin, or main and master if it is unknown or would need quoting."""
    head = root / ".git" / "refs" / "remotes" / "origin" / "HEAD"
    text = head.read_text("ascii", "replace") if head.is_file() else ""
    found = re.fullmatch(r"ref: refs/remotes/origin/([\w./-]+)\s*", text, re.ASCII)
    return [found[1]] if found else ["main", "master"]


def _yaml_string(text: str) -> str:
    """Return text as a quoted YAML string in which GitHub finds no expression."""
    quoted = json.dumps(text.replace("${{", "${{ '${{' }}"), ensure_ascii=False)
    # JSON leaves these characters as they are, but YAML refuses them or takes them for line breaks.
    return re.sub(r"[\x7f-\x9f\u2028\u2029\ufffe\uffff]", lambda match: f"\\u{ord(match[0]):04x}", quoted)


def _build_workflow(inputs: dict[str, str], branches: list[str], origin: ToolOrigin) -> str:
    """Return the text of a workflow that calls the reusable build workflow with these inputs."""
    return _read_template("wheels.yml") % {
        "branches": json.dumps(branches),
        "uses": f"{origin.repository}/.github/workflows/build-wheels.yml@{origin.ref}",
        "inputs": "\n".join(f"      {name}: {value}" for name, value in inputs.items()),
    }


def _publish_job(origin: ToolOrigin, publish: str) -> str:
    """Return the text of the job that publishes on GitHub or PyPI."""
    if publish == "github":
        return _read_template("github-job.yml") % {"uses": f"{origin.repository}@{origin.ref}"}
    return _read_template("pypi-job.yml")


def _read_template(name: str) -> str:
    return (_TEMPLATES / name).read_text("utf-8")
