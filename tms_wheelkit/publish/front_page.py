"""Render a site's page for people. Every fact is in the HTML; its script only filters rows and fills in the address."""

from collections import defaultdict
from collections.abc import Container, Iterable, Iterator, Sequence
from html import escape
from itertools import groupby
from pathlib import Path
from string import Template
from typing import NamedTuple

from tms_wheelkit.cuda.gpus import known_gpus
from tms_wheelkit.platforms import PythonVersion, known_pythons
from tms_wheelkit.publish import fit
from tms_wheelkit.publish.fit import ANY_SYSTEM, SITE_URL, GpuFit, SystemFit, TorchMinor
from tms_wheelkit.publish.pages import GENERATOR
from tms_wheelkit.publish.state import PLAIN_CHANNEL, PublishedWheel
from tms_wheelkit.report.text import counted, human_size, join_names

_COLUMNS = ("Architecture", "Python", "CUDA", "torch", "GPUs", "Size")


class _RowKey(NamedTuple):
    """What the wheels in one table row of the index's front page have in common. They differ only in Python."""

    system: SystemFit
    cuda: tuple[str, ...]
    torch: str | None
    torch_abi: str | None
    gpus: tuple[GpuFit, ...] | None


def render_front_page(wheels: Sequence[PublishedWheel]) -> str:
    """Return the front page's HTML. The wheels must be sorted by project and version; yanked ones are left out."""
    title = f"Wheels of {escape(join_names(dict.fromkeys(wheel.name for wheel in wheels), 2))}"
    wheels = [wheel for wheel in wheels if not wheel.yanked]
    torches = fit.torch_choices(wheels)
    plain_projects = {wheel.name for wheel in wheels if wheel.channel == PLAIN_CHANNEL}
    sections: list[str] = []
    for _, project_wheels in groupby(wheels, lambda wheel: wheel.name):
        sections += _project_section(list(project_wheels), torches, plain_projects)
    template = Template(Path(__file__).with_name("front_page.html").read_text("utf-8"))
    return template.substitute(
        generator=GENERATOR,
        title=title,
        count=counted(len(wheels), "wheel"),
        site_url=SITE_URL,
        filters="\n".join(_filter_menus(wheels, torches)),
        projects="\n".join(sections),
    )


def _filter_menus(wheels: Sequence[PublishedWheel], torches: Sequence[TorchMinor]) -> Iterator[str]:
    """Yield the HTML menus that filter the front page's wheels by GPU, architecture, CUDA, torch and Python.

    The menus also offer choices that no published wheel has, so a reader learns if nothing fits.
    """
    systems: set[str] = set()
    pythons = set(known_pythons())
    cuda_majors: set[int] = set()
    for wheel in wheels:
        systems.update(system.name for system in fit.fitting_systems(wheel.tags))
        pythons.update(fit.fitting_pythons(wheel.tags, wheel.requires_python))
        cuda_majors.update(int(cuda.partition(".")[0]) for cuda in wheel.cuda)
    systems.discard(ANY_SYSTEM)
    if systems:
        systems |= {"aarch64", "x86_64"}
    if cuda_majors:
        cuda_majors |= {12, 13}
    gpus = known_gpus().values() if any(wheel.gpus for wheel in wheels) else ()
    menus = {
        "GPU": {str(gpu.sm): f"{gpu.label} (sm_{gpu.sm})" for gpu in gpus},
        "Architecture": {name: name for name in sorted(systems)},
        "CUDA": {str(major): f"{major}.x" for major in sorted(cuda_majors)},
        "torch": {f"{major}.{minor}": f"{major}.{minor}" for major, minor in torches},
        "Python": {str(python): str(python) for python in sorted(pythons)},
    }
    for label, choices in menus.items():
        if choices:
            options = "".join(
                f'<option value="{escape(key)}">{escape(text)}' for key, text in choices.items()
            )
            yield f'<label>{label}<select name="{label.lower()}"><option value="">any{options}</select></label>'


def _project_section(
    wheels: Sequence[PublishedWheel], torches: Sequence[TorchMinor], plain_projects: Container[str]
) -> Iterator[str]:
    """Yield the lines of one project's section: a table and install commands for each version, the newest first."""
    yield f'<section id="{wheels[0].name}">\n<h2>{wheels[0].name}</h2>'
    for version, group in groupby(reversed(wheels), lambda wheel: wheel.version):
        version_wheels = _latest_builds(group)
        first = version_wheels[0]
        prerelease = " data-pre" if version.is_prerelease else ""
        yield f'<article data-version="{version.public}"{prerelease}>'
        yield f'<h3>{first.version} <a href="{first.folder}/">files</a></h3>'
        yield from _table(version_wheels, torches)
        requires = {name for wheel in version_wheels for name in wheel.requires}
        for installer, command in fit.install_commands(first, requires, plain_projects).items():
            yield f'<div class="command" data-installer="{installer}"><pre>{escape(command)}</pre></div>'
        yield "</article>"
    yield "</section>"


def _latest_builds(wheels: Iterable[PublishedWheel]) -> list[PublishedWheel]:
    """Return the wheels by file name. Of those that differ only in build number, keep the highest, as pip does."""
    by_tags = {wheel.tags: wheel for wheel in sorted(wheels, key=lambda wheel: wheel.build_tag)}
    return sorted(by_tags.values(), key=lambda wheel: wheel.file)


def _table(wheels: Sequence[PublishedWheel], torches: Sequence[TorchMinor]) -> Iterator[str]:
    """Yield the lines of the table for one version's wheels."""
    rows: dict[_RowKey, list[PublishedWheel]] = defaultdict(list)
    for wheel in wheels:
        for system in fit.fitting_systems(wheel.tags):
            gpus = fit.fitting_gpus(wheel, system)
            rows[_RowKey(system, wheel.cuda, wheel.torch, wheel.torch_abi, gpus)].append(wheel)
    headings = "".join(f"<th>{column}" for column in _COLUMNS)
    yield f"<table><thead><tr>{headings}<tbody>"
    for key in sorted(rows, key=lambda key: key.system):
        yield _row(key, rows[key], torches)
    yield "</table>"


def _row(key: _RowKey, wheels: Sequence[PublishedWheel], torches: Sequence[TorchMinor]) -> str:
    """Return the HTML of one row of a table."""
    pythons: set[PythonVersion] = set()
    python_tags: set[str] = set()  # shown for wheels that fit no CPython
    for wheel in wheels:
        pythons.update(fit.fitting_pythons(wheel.tags, wheel.requires_python))
        python_tags.update(f"{tag.interpreter}-{tag.abi}" for tag in wheel.tags)
    cells = (
        _with_remark(key.system.name, key.system.remark),
        escape(_python_ranges(pythons) or ", ".join(sorted(python_tags))),
        escape(", ".join(key.cuda) or "not named"),
        _with_remark(*fit.describe_torch(key.torch, key.torch_abi)),
        _gpu_cell(key.gpus),
        human_size(max(wheel.size for wheel in wheels)),
    )
    attributes = _filter_attributes(key, sorted(pythons), torches)
    return f"<tr{attributes}>" + "".join(f"<td><div>{cell}</div>" for cell in cells)


def _filter_attributes(key: _RowKey, pythons: Sequence[PythonVersion], torches: Sequence[TorchMinor]) -> str:
    """Return the HTML data- attributes that say which choices in the front page's filter menus a table row fits.

    A menu gets no attribute if every choice fits.
    """
    choices = {}
    if key.gpus is not None:
        choices["gpu"] = [str(gpu.sm) for gpu, _ in key.gpus]
    if key.system.name != ANY_SYSTEM:
        choices["architecture"] = [key.system.name]
    if key.cuda:
        choices["cuda"] = [cuda.partition(".")[0] for cuda in key.cuda]
    if key.torch:
        admitted = [torch for torch in torches if fit.admits_torch(key.torch, torch)]
        choices["torch"] = [f"{major}.{minor}" for major, minor in admitted]
    choices["python"] = [str(python) for python in pythons]
    return "".join(f' data-{name}="{escape(" ".join(values))}"' for name, values in choices.items())


def _with_remark(text: str, remark: str) -> str:
    """Return text as HTML, followed by a remark in small type if there is one."""
    if remark:
        return f"{escape(text)} <small>{escape(remark)}</small>"
    return escape(text)


def _gpu_cell(gpus: Sequence[GpuFit] | None) -> str:
    """Return the HTML that lists a row's GPUs."""
    if gpus is None:
        return "has no compiled GPU code"
    if not gpus:
        return "none of those listed"
    return " ".join(f"<span>{_with_remark(gpu.label, remark)}</span>" for gpu, remark in gpus)


def _python_ranges(pythons: Iterable[PythonVersion]) -> str:
    """Return Python versions as text, with three or more in a row as a range: "3.10 to 3.13, 3.14t"."""
    runs: list[list[PythonVersion]] = []
    for python in sorted(pythons, key=lambda python: (python.free_threaded, python.minor)):
        if runs and runs[-1][-1] == PythonVersion(python.minor - 1, python.free_threaded):
            runs[-1].append(python)
        else:
            runs.append([python])
    texts = [f"{run[0]} to {run[-1]}" if len(run) > 2 else ", ".join(map(str, run)) for run in runs]
    return ", ".join(texts)
