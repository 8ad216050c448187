"""The `show` and `trace` commands, which display the same analysis that `verify` checks."""

from collections.abc import Iterator
from contextlib import contextmanager

from tms_wheelkit.analysis.missing_libraries import find_missing_libraries, find_preloader
from tms_wheelkit.analysis.options import WheelOptions
from tms_wheelkit.analysis.savings import savings
from tms_wheelkit.analysis.wheel import WheelAnalysis, analyse
from tms_wheelkit.cuda import catalogue
from tms_wheelkit.cuda.gpus import known_gpus
from tms_wheelkit.errors import InputError
from tms_wheelkit.loader.model import LoadStep
from tms_wheelkit.loader.tree import InstalledFile
from tms_wheelkit.report.overview import FileSize, GpuRow, LoadEdge, Overview
from tms_wheelkit.report.text import join_names
from tms_wheelkit.report.trace import LibrarySearch, RootTrace, SearchAttempt, Trace
from tms_wheelkit.session import open_session
from tms_wheelkit.settings.keys import Settings
from tms_wheelkit.settings.values import did_you_mean
from tms_wheelkit.verify.checks.archive import device_code_sizes, largest_members
from tms_wheelkit.verify.inputs import one_wheel, session_for
from tms_wheelkit.verify.report import summarize
from tms_wheelkit.wheel.inventory import Inventory
from tms_wheelkit.wheel.read import read_wheel


@contextmanager
def _open_wheel(argument: str, settings: Settings) -> Iterator[tuple[str, Inventory, WheelAnalysis | None]]:
    """Open a session and read the wheel that an argument names. Yield its label, inventory and analysis."""
    with open_session(settings) as session:
        label, path = one_wheel(argument, settings, session.index)
        inventory = read_wheel(path, jobs=settings.jobs)
        wheel = analyse(inventory, WheelOptions.of(settings), session_for(inventory, settings, session))
        yield label, inventory, wheel


def overview_of(argument: str, settings: Settings) -> Overview:
    """Return what `show` prints about a wheel: its library graph, GPU support and sizes."""
    with _open_wheel(argument, settings) as (label, inventory, wheel):
        roots = tuple(root.path for root in wheel.roots) if wheel else ()
        needs = _library_graph(wheel) if wheel else {}
        summary = summarize(inventory, WheelOptions.of(settings), wheel=wheel)
    gpu_labels = {f"sm_{sm}": gpu.label for sm, gpu in known_gpus().items()}
    return Overview(
        path=label,
        sha256=inventory.sha256,
        size=inventory.size,
        arch=summary.arch,
        cuda=summary.cuda,
        requires=summary.requires,
        roots=roots,
        needs=needs,
        gpus=tuple(GpuRow(gpu, gpu_labels.get(gpu, ""), support) for gpu, support in summary.gpus.items()),
        files=tuple(
            FileSize(each.name, each.compressed_size, each.size) for each in largest_members(inventory)
        ),
        device_code=dict(device_code_sizes(inventory)),
        savings={each.flags: each.size for each in savings(inventory)},
    )


def _library_graph(wheel: WheelAnalysis) -> dict[str, tuple[LoadEdge, ...]]:
    """Map each loaded file's path to the libraries that it needs. One shows as missing if any load fails to find it."""
    edges_by_file: dict[str, dict[str, LoadEdge]] = {}
    for load in wheel.loads:
        for step in load.steps:
            edges = edges_by_file.setdefault(step.requester.path, {})
            if step.name not in edges or step.outcome == "missing":
                edges[step.name] = _describe_edge(wheel, step)
    return {path: tuple(edges.values()) for path, edges in edges_by_file.items()}


def _describe_edge(wheel: WheelAnalysis, step: LoadStep) -> LoadEdge:
    """Describe, for `show`, where one needed library comes from."""
    if step.file and step.file.distribution:
        return LoadEdge(step.name, "requirement", step.file.path, _provider_of(step.file))
    if step.file:
        return LoadEdge(step.name, "wheel", step.file.path)
    if step.outcome == "missing":
        return LoadEdge(step.name, "missing", preloader=find_preloader(wheel, step.name))
    if catalogue.is_driver_library(step.name):
        return LoadEdge(step.name, "driver")
    return LoadEdge(step.name, "user" if wheel.is_excluded(step.name) else "system")


def _provider_of(file: InstalledFile | None) -> str | None:
    """Return the name and version of the required package that installs a file, if there is one."""
    if not file or not file.distribution:
        return None
    return f"{file.distribution.name} {file.distribution.version}"


def trace_of(argument: str, file: str | None, settings: Settings) -> Trace:
    """Return what `trace` prints: ld.so's searches for one file of a wheel, or for each binary that no other loads."""
    with _open_wheel(argument, settings) as (label, _, wheel):
        if not wheel:
            raise InputError(f"{label} is not for aarch64 or x86_64 with glibc", fix="name a manylinux wheel")
        loads = [wheel.load(_find_binary(wheel, file))] if file else wheel.loads
        ok = all(missing.verdict != "fatal" for missing in find_missing_libraries(wheel, loads))
        traces = []
        for load in loads:
            searches = tuple(_describe_search(wheel, step) for step in load.steps)
            traces.append(RootTrace(load.root.path, searches))
        return Trace(label, ok, tuple(traces))


def _find_binary(wheel: WheelAnalysis, name: str) -> InstalledFile:
    """Return the wheel's binary with this path or file name. Raise InputError unless there is exactly one."""
    files = [file for file in wheel.own if name.removeprefix("./") in (file.member, file.path)]
    if not files:
        files = [file for file in wheel.own if file.name == name]
    if len(files) == 1:
        return files[0]
    if files:
        paths = join_names(file.label for file in files)
        raise InputError(f"several files are named {name}", fix=f"give the whole path: {paths}")
    fix = did_you_mean(name, (file.label for file in wheel.own)) if wheel.own else "it has none at all"
    raise InputError(f"the wheel has no {wheel.platform.arch} library or program {name}", fix=fix)


def _describe_search(wheel: WheelAnalysis, step: LoadStep) -> LibrarySearch:
    """Describe, for `trace`, where the loader looked for one library and what it found."""
    tried = step.places
    if step.hit:
        tried = tried[: tried.index(step.hit) + 1]
    remarks = []
    if step.outcome == "missing":
        copies = wheel.tree.named(step.name)
        if copies:
            remarks.append(f"the file is {copies[0].label}")
        preloader = find_preloader(wheel, step.name)
        if preloader:
            remarks.append(f"{preloader} may load it first")
    elif step.file and step.file.elf is None:
        remarks.append("its own needs were not read")
    return LibrarySearch(
        library=step.name,
        needed_by=step.requester.path,
        outcome=step.outcome,
        file=step.file.path if step.file else None,
        provider=_provider_of(step.file),
        tried=tuple(SearchAttempt(place.tag, place.owner.path, place.entry, place.path) for place in tried),
        remark="; ".join(remarks) or None,
    )
