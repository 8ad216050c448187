"""Writing a project's settings and release workflow. What is there already stays as it is."""

import json
import os
import re
import shutil
import tomllib
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from pathlib import Path

import tomlkit

from tms_wheelkit.builder.plan import label_template, output_folder, plan_jobs
from tms_wheelkit.ci.origin import Origin
from tms_wheelkit.ci.survey import Suggestion, survey
from tms_wheelkit.errors import InputError, SettingsError
from tms_wheelkit.files import whole_file
from tms_wheelkit.settings.keys import Settings, changed
from tms_wheelkit.settings.sources import TABLE, has_settings, read_toml, with_project_settings

REPOSITORY_VARIABLE = "WHEELKIT_REPOSITORY"
REF_VARIABLE = "WHEELKIT_REF"
_TEMPLATES = Path(__file__).parent / "templates"
_REUSABLE = "build-wheels.yml"
_COPY = "tms-wheelkit.yml"
# zizmor suggests `$/`, which cannot name another repository's checkout, and which actionlint does not know.
_BY_PATH = "# zizmor: ignore[self-repository]"
_TOOL = {"repository": "${{ vars." + REPOSITORY_VARIABLE + " }}", "ref": "${{ vars." + REF_VARIABLE + " }}"}


@dataclass(frozen=True)
class Outcome:
    path: Path
    written: bool
    note: str = ""


def init_project(
    project: Path, settings: Settings, origin: Origin | None, publish: str | None
) -> list[Outcome]:
    """`publish` is pypi or github, for a workflow that publishes there when a version is tagged."""
    if not any((project / name).is_file() for name in ("pyproject.toml", "setup.py")):
        raise InputError(
            f"{project.absolute()} has no pyproject.toml or setup.py", fix="name the project's directory"
        )
    plan_jobs(settings)  # refuses what could never be built
    place = _place_in_repository(project)
    if has_settings(project / "pyproject.toml"):
        _check_publishable(with_project_settings(Settings(), project), publish)
    outcome = _write_settings(project, settings, publish)
    saved = with_project_settings(Settings(), project)
    return [outcome, *_write_workflows(*place, saved, origin, publish)]


def _check_publishable(saved: Settings, publish: str | None) -> None:
    if publish == "pypi" and label_template(saved):
        raise SettingsError(
            "PyPI refuses the local versions that local-version and local-label give",
            fix=f"use --publish github, or take the setting out of [tool.{TABLE}]",
        )
    if publish == "github" and _shares_names(saved):
        raise SettingsError(
            "the wheels for several CUDA or torch versions have the same names, and a release holds one of each",
            fix=f"add local-version = true to [tool.{TABLE}]",
        )


def _shares_names(settings: Settings) -> bool:
    several = len(settings.torch) > 1 or (len(settings.cuda) > 1 and not settings.merge_cuda)
    return several and not label_template(settings)


def _write_settings(project: Path, settings: Settings, publish: str | None) -> Outcome:
    file = project / "pyproject.toml"
    if has_settings(file):
        saved = _chosen(with_project_settings(Settings(), project))
        unused = [key for key, chosen in _chosen(settings).items() if saved.get(key) != chosen]
        advice = f"; change {', '.join(unused)} there by hand" if unused else ""
        return Outcome(file, False, f"it has [tool.{TABLE}] already{advice}")
    old = file.read_bytes() if file.exists() else b""
    document = read_toml(file) if old else {}
    entries = {each.key: each for each in survey(project, document)} | _chosen(settings)
    if publish == "github" and max(len(settings.cuda), len(settings.torch)) > 1:
        entries["local-version"] = Suggestion("local-version", True, "a channel for each CUDA and torch")
    with whole_file(file.resolve()) as partial:
        partial.write_bytes(_with_table(old, entries, file))
        if file.exists():
            shutil.copymode(file, partial)
    return Outcome(file, True, f"added [tool.{TABLE}]")


def _chosen(settings: Settings) -> dict[str, Suggestion]:
    lists = {"arch": settings.arch, "cuda": settings.cuda, "python": settings.python, "torch": settings.torch}
    chosen = {key: Suggestion(key, [*map(str, values)]) for key, values in lists.items() if values}
    return chosen | ({"native-arm": Suggestion("native-arm", True)} if settings.native_arm else {})


def _with_table(old: bytes, entries: Mapping[str, Suggestion], file: Path) -> bytes:
    """Appended, so that every byte that was there stays."""
    lines = [f"[tool.{TABLE}]"]
    for key, value, reason in entries.values():
        lines.append(tomlkit.dumps({key: value}).strip() + (f"  # {reason}" if reason else ""))
    newline = b"\r\n" if b"\r\n" in old else b"\n"
    gap = b"" if not old or old.endswith(newline * 2) else newline * (1 if old.endswith(b"\n") else 2)
    new = old + gap + b"".join(line.encode() + newline for line in lines)
    try:
        tomllib.loads(new.decode("utf-8-sig"))
    except ValueError as error:
        raise InputError(
            f"cannot add [tool.{TABLE}] to {file}: {error}",
            fix="save it as UTF-8, with [tool.NAME] headers in place of an inline tool table",
        ) from None
    return new


def _place_in_repository(project: Path) -> tuple[Path, str]:
    """The directory of the repository's workflows, and the project's path as a workflow names it."""
    inside = project.resolve()
    root = next((folder for folder in (inside, *inside.parents) if (folder / ".git").exists()), inside)
    folder = (project if root == inside else root) / ".github" / "workflows"
    source = inside.relative_to(root).as_posix()
    try:
        return folder, os.fsencode(source).decode()
    except UnicodeError:
        raise InputError(
            f"the directory name {source} is not UTF-8, so no workflow can name it",
            fix="rename the directory",
        ) from None


def _write_workflows(
    folder: Path, source: str, settings: Settings, origin: Origin | None, publish: str | None
) -> Iterator[Outcome]:
    text = _build_job(source, _default_branches(folder.parent.parent), origin, publish)
    workflow = _create(folder / "wheels.yml", text + _publish_job(settings, origin, publish))
    if publish and not workflow.written:
        workflow = replace(workflow, note=f"{workflow.note}; delete it to get one for --publish {publish}")
    yield workflow
    if workflow.written and not origin:
        yield _create(folder / _COPY, _template(_REUSABLE))


def _default_branches(root: Path) -> list[str]:
    """A clone knows its origin's. A name that would need quoting in a pattern is left to the user."""
    head = root / ".git" / "refs" / "remotes" / "origin" / "HEAD"
    text = head.read_text("ascii", "replace") if head.is_file() else ""
    found = re.fullmatch(r"ref: refs/remotes/origin/([\w./-]+)\s*", text, re.ASCII)
    return [found[1]] if found else ["main", "master"]


def _quoted(text: str) -> str:
    """As a YAML string in which GitHub finds no expression."""
    quoted = json.dumps(text.replace("${{", "${{ '${{' }}"), ensure_ascii=False)
    # JSON leaves these as they are, but YAML refuses them or takes them for line breaks.
    return re.sub(r"[\x7f-\x9f\u2028\u2029\ufffe\uffff]", lambda match: f"\\u{ord(match[0]):04x}", quoted)


def _build_job(source: str, branches: list[str], origin: Origin | None, publish: str | None) -> str:
    inputs = {"source": _quoted(source)}
    if publish:
        inputs["publishes-to"] = publish
    if origin:
        uses = f"{origin.repository}/.github/workflows/{_REUSABLE}@{origin.ref}"
    else:
        uses = f"./.github/workflows/{_COPY} {_BY_PATH}"
        inputs |= {f"tool-{name}": value for name, value in _TOOL.items()}
    return _template("wheels.yml") % {
        "branches": json.dumps(branches),
        "uses": uses,
        "inputs": "\n".join(f"      {name}: {value}" for name, value in inputs.items()),
    }


def _publish_job(settings: Settings, origin: Origin | None, publish: str | None) -> str:
    if not publish:
        return ""
    if publish == "github":
        return _template("github-job.yml") % {
            "checkout": "" if origin else _template("tool-checkout.yml") % _TOOL,
            "uses": f"{origin.repository}@{origin.ref}" if origin else f"./.tms-wheelkit {_BY_PATH}",
        }
    # Of several CUDA or torch versions' wheels with the same names, an index can hold one: the first.
    first, *_ = plan_jobs(changed(settings, torch=settings.torch[:1]))
    published = output_folder(first, changed(settings, output_dir=Path("dist")))
    return _template("pypi-job.yml") % {"folder": published.as_posix()}


def _template(name: str) -> str:
    return (_TEMPLATES / name).read_text("utf-8")


def _create(path: Path, text: str) -> Outcome:
    if path.exists() or path.is_symlink():
        return Outcome(path, False, "it exists already")
    with whole_file(path) as partial:
        partial.write_text(text, "utf-8", newline="\n")
    return Outcome(path, True)
