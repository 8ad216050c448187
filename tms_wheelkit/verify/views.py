"""`show` and `trace`: two more views of the resolution that `verify` checks."""

from collections.abc import Iterator
from contextlib import contextmanager

from tms_wheelkit.analysis.missing_libraries import find_missing_libraries, find_preloader
from tms_wheelkit.analysis.options import WheelOptions
from tms_wheelkit.analysis.savings import savings
from tms_wheelkit.analysis.wheel import WheelAnalysis, analyse
from tms_wheelkit.cuda import catalogue
from tms_wheelkit.cuda.gpus import known_gpus
from tms_wheelkit.errors import InputError
from tms_wheelkit.loader.model import Load, Step
from tms_wheelkit.loader.tree import File
from tms_wheelkit.report.overview import Edge, FileSize, GpuRow, Overview
from tms_wheelkit.report.trace import Attempt, RootTrace, Search, Trace
from tms_wheelkit.report.words import some
from tms_wheelkit.session import open_session
from tms_wheelkit.settings.keys import Settings
from tms_wheelkit.settings.values import suggest
from tms_wheelkit.verify.checks.archive import device_code_sizes, largest_members
from tms_wheelkit.verify.inputs import one_wheel, session_for
from tms_wheelkit.verify.report import summarize
from tms_wheelkit.wheel.inventory import Inventory
from tms_wheelkit.wheel.read import read_wheel


@contextmanager
def _opened(named: str, settings: Settings) -> Iterator[tuple[str, Inventory, WheelAnalysis | None]]:
    """With what to call the wheel."""
    with open_session(settings) as session:
        label, path = one_wheel(named, settings, session.index)
        inventory = read_wheel(path, jobs=settings.jobs)
        yield (
            label,
            inventory,
            analyse(inventory, WheelOptions.of(settings), session_for(inventory, settings, session)),
        )


def overview_of(named: str, settings: Settings) -> Overview:
    with _opened(named, settings) as (label, inventory, wheel):
        roots, needs = _graph(wheel) if wheel else ((), {})
        summary = summarize(inventory, WheelOptions.of(settings), wheel=wheel)
    labels = {f"sm_{sm}": gpu.label for sm, gpu in known_gpus().items()}
    return Overview(
        path=label,
        sha256=inventory.sha256,
        size=inventory.size,
        arch=summary.arch,
        cuda=summary.cuda,
        requires=summary.requires,
        roots=roots,
        needs=needs,
        gpus=tuple(GpuRow(gpu, labels.get(gpu, ""), support) for gpu, support in summary.gpus.items()),
        files=tuple(FileSize(m.name, m.compressed_size, m.size) for m in largest_members(inventory)),
        device_code=dict(device_code_sizes(inventory)),
        savings={each.flags: each.size for each in savings(inventory)},
    )


def _graph(wheel: WheelAnalysis) -> tuple[tuple[str, ...], dict[str, tuple[Edge, ...]]]:
    """Where roots differ on a file's need, a miss is what is shown."""
    edges: dict[str, dict[str, Edge]] = {}
    for load in wheel.loads:
        for step in load.steps:
            known = edges.setdefault(step.requester.path, {})
            if step.name not in known or step.outcome == "missing":
                known[step.name] = _edge(wheel, step)
    return tuple(load.root.path for load in wheel.loads), {f: tuple(e.values()) for f, e in edges.items()}


def _edge(wheel: WheelAnalysis, step: Step) -> Edge:
    if step.file:
        return Edge(
            step.name,
            "requirement" if step.file.distribution else "wheel",
            step.file.path,
            _provider(step.file),
        )
    if step.outcome == "missing":
        return Edge(step.name, "missing", preloader=find_preloader(wheel, step.name))
    if catalogue.is_driver(step.name):
        return Edge(step.name, "driver")
    return Edge(step.name, "user" if wheel.is_excluded(step.name) else "system")


def _provider(file: File | None) -> str | None:
    return f"{file.distribution.name} {file.distribution.version}" if file and file.distribution else None


def trace_of(named: str, file: str | None, settings: Settings) -> Trace:
    with _opened(named, settings) as (path, _, wheel):
        if not wheel:
            raise InputError(f"{path} is not for aarch64 or x86_64 with glibc", fix="name a manylinux wheel")
        loads = [wheel.load(_named(wheel, file))] if file else wheel.loads
        ok = all(missing.verdict != "fatal" for missing in find_missing_libraries(wheel, loads))
        return Trace(path, ok, tuple(_traced(wheel, load) for load in loads))


def _named(wheel: WheelAnalysis, name: str) -> File:
    files = [file for file in wheel.own if name.removeprefix("./") in (file.member, file.path)]
    files = files or [file for file in wheel.own if file.name == name]
    if len(files) == 1:
        return files[0]
    if files:
        raise InputError(
            f"several files are named {name}", fix=f"give the whole path: {some(f.label for f in files)}"
        )
    fix = suggest(name, (file.label for file in wheel.own)) if wheel.own else "it has none at all"
    raise InputError(f"the wheel has no {wheel.platform.arch} library or program {name}", fix=fix)


def _traced(wheel: WheelAnalysis, load: Load) -> RootTrace:
    return RootTrace(load.root.path, tuple(_search(wheel, step) for step in load.steps))


def _search(wheel: WheelAnalysis, step: Step) -> Search:
    tried = step.places[: step.places.index(step.hit) + 1] if step.hit else step.places
    remark = "its own needs were not read" if step.file and step.file.elf is None else None
    if step.outcome == "missing":
        preloader, copies = find_preloader(wheel, step.name), wheel.tree.named(step.name)
        remarks = [
            copies and f"the file is {copies[0].label}",
            preloader and f"{preloader} may load it first",
        ]
        remark = "; ".join(each for each in remarks if each) or None
    return Search(
        library=step.name,
        needed_by=step.requester.path,
        outcome=step.outcome,
        file=step.file.path if step.file else None,
        provider=_provider(step.file),
        tried=tuple(Attempt(place.tag, place.owner.path, place.entry, place.path) for place in tried),
        remark=remark,
    )
