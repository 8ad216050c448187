"""A report for people."""

import shlex
from collections.abc import Callable, Iterator, Sequence

from tms_wheelkit.report.model import Finding, Report, WheelSummary
from tms_wheelkit.report.words import (
    by_cause,
    counted,
    gpu_lines,
    human_size,
    one_line,
    places,
    some,
    verdict,
)

# Given text and its role (a severity, "ok", "title" or "dim"), returns it as the terminal should show it.
Paint = Callable[[str, str], str]
_MOST_SOURCE_PLACES = 8


def render_text(report: Report, paint: Paint = lambda text, role: text) -> str:
    wheels = {wheel.path: wheel for wheel in report.wheels}
    named = [item.wheel for item in report.findings] + [item.wheel for item in report.skipped]
    blocks = [
        "\n".join(_block(report, path, wheels.get(path or ""), paint))
        for path in dict.fromkeys([*wheels, *named])
    ]
    if report.plan:
        blocks.insert(0, "\n".join(["Would build:", *(f"  {one_line(line)}" for line in report.plan)]))
    if blocks or not report.error:
        blocks.append(paint(verdict(report), "ok" if report.ok else "error"))
    return "\n\n".join(blocks)


def _block(report: Report, path: str | None, wheel: WheelSummary | None, paint: Paint) -> Iterator[str]:
    indent = "  " if path else ""
    findings = [finding for finding in report.findings if finding.wheel == path]
    if path:
        size = f" ({human_size(wheel.size)})" if wheel and wheel.size is not None else ""
        yield paint(one_line(path), "title") + size
    for group in by_cause(findings):
        yield from (indent + line for line in _finding_lines(group, paint))
    for skipped in report.skipped:
        if skipped.wheel == path:
            yield indent + paint(one_line(f"skipped [{skipped.check}] {skipped.reason}"), "dim")
    if wheel:
        for label, lines in _summary(report, wheel, any(map(report.fails, findings))):
            for index, line in enumerate(lines):
                yield f"  {paint(f'{label if index == 0 else str():9}', 'dim')} {one_line(line)}"


def _finding_lines(group: Sequence[Finding], paint: Paint) -> Iterator[str]:
    first, where = group[0], places(group)
    heading = f"{paint(first.severity, first.severity)} [{first.check}] "
    message, *details = first.message.split("\n")
    yield heading + one_line(f"{where[0]}: {message}" if len(where) == 1 else message)
    yield from (f"    {one_line(line)}" for line in details)
    if len(where) > 1:
        noun, most = ("place", _MOST_SOURCE_PLACES) if first.line else ("file", 3)
        yield one_line(f"    in {counted(len(where), noun)}: {some(where, most)}")
    for index, line in enumerate(first.fix.split("\n")):
        yield f"    {'fix:' if index == 0 else '    '} {one_line(line)}"


def change_lines(wheel: WheelSummary) -> list[str]:
    files: dict[str, list[str]] = {}
    for change in wheel.changes:
        files.setdefault(change.message, []).extend([change.file] if change.file else [])
    return [f"{some(names)}: {message}" if names else message for message, names in files.items()]


def _summary(report: Report, wheel: WheelSummary, failed: bool) -> Iterator[tuple[str, list[str]]]:
    written = report.command in ("build", "repair")
    if report.command == "repair":
        yield "changed" if wheel.sha256 else "plan", change_lines(wheel) or ["nothing needed changing"]
    elif written:
        yield "requires", list(wheel.requires) or ["nothing"]
    elif wheel.arch:
        yield "target", [wheel.arch + (f", CUDA {some(wheel.cuda)}" if wheel.cuda else "")]
    yield "runs", gpu_lines(wheel.gpus.items())
    if wheel.loaded:
        yield (
            "loaded",
            [f"{counted(len(wheel.loaded), 'library', 'libraries')} with the real {wheel.arch} loader"],
        )
    if written and wheel.sha256 and not failed:
        extras = [f"[cu{major}]" for major in wheel.cuda if any(f'"cu{major}"' in r for r in wheel.requires)]
        yield "install", [f"pip install {shlex.quote(wheel.path + extra)}" for extra in extras or [""]]
