"""Render a report as text for the terminal, as Markdown, or as GitHub Actions annotations."""

import re
import shlex
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import PurePath

from tms_wheelkit.report import tables
from tms_wheelkit.report.model import Report, Skipped, WheelSummary
from tms_wheelkit.report.text import (
    FindingGroup,
    counted,
    escape_control_characters,
    gpu_support_lines,
    group_findings,
    human_size,
    join_names,
    locations,
    verdict,
)

# Styles text for the terminal. The second argument is the text's role: a severity, "ok", "title" or "dim".
Paint = Callable[[str, str], str]
_MAX_SOURCE_LOCATIONS = 8
_GITHUB_LEVELS = {"error": "error", "warning": "warning", "note": "notice"}  # the worst first
_EXTRA_IN_MARKER = re.compile(r"""\bextra == ["']([^"']+)""")
_CUDA_EXTRA = re.compile(r"cu\d+")
# Markdown's syntax, and the characters that GitHub would turn into a link, a mention or an emoji.
_MARKDOWN_SPECIAL = re.compile(r"[\\`*_\[\]|~#$!@:]|(?<=www)\.")


def render_text(report: Report, paint: Paint = lambda text, role: text) -> str:
    """Return the report as text for the terminal. The report's error, if it has one, is left to the caller."""
    blocks = []
    if report.plan:
        steps = [escape_control_characters(line) for line in report.plan]
        blocks.append("\n  ".join([f"{_plan_title(report)}:", *steps]))

    packages = [_text_table(title, rows, paint) for title, rows in tables.package_tables(report)]
    details = _wheel_blocks(report, paint)
    details += [_text_table(title, rows, paint) for title, rows in tables.difference_tables(report)]
    if report.is_of_a_built_set:
        blocks += details + packages  # after a long build, people look at the end of the output
    else:
        blocks += packages + details

    environment = [escape_control_characters(line) for line in tables.environment_lines(report)]
    if environment:
        blocks.append("\n".join(environment))
    if report.error and not blocks:
        return ""
    if compiles := _compiles_line(report):
        blocks.append(compiles)
    blocks.append(paint(verdict(report), "ok" if report.ok else "error"))
    return "\n\n".join(blocks)


def _plan_title(report: Report) -> str:
    """Return the heading of the list of planned builds."""
    return "Plan" if report.is_of_a_built_set else "Would build"


def _compiles_line(report: Report) -> str:
    """Return the line that counts the compiled and reused files, or an empty string if it is of no interest."""
    compiles = report.compiles
    if not compiles:
        return ""
    if report.wheels and not compiles.run and not compiles.reused:
        return ""
    return f"Compiled {counted(compiles.run, 'file')}, and reused {compiles.reused:,}."


def _text_table(title: str, rows: tables.Rows, paint: Paint) -> str:
    """Return a title, and below it the rows in aligned columns."""
    rows = [list(map(escape_control_characters, row)) for row in rows]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = [paint(escape_control_characters(title), "title")]
    for number, row in enumerate(rows):
        line = "  ".join(cell.ljust(width) for cell, width in zip(row, widths, strict=True)).rstrip()
        lines.append(paint(line, "dim") if number == 0 else line)
    return "\n  ".join(lines)


def _wheel_blocks(report: Report, paint: Paint) -> list[str]:
    """Return a block of text for each release with several wheels, and then one for each other wheel."""
    blocks = []
    in_a_release: set[str] = set()
    for name, wheels in tables.wheels_by_release(report).items():
        blocks.append("\n".join(_release_lines(report, name, wheels, paint)))
        in_a_release.update(wheel.path for wheel in wheels)

    summaries: dict[str | None, WheelSummary | None] = {wheel.path: wheel for wheel in report.wheels}
    for finding in report.findings:
        summaries.setdefault(finding.wheel, None)
    for skipped in report.skipped:
        summaries.setdefault(skipped.wheel, None)
    for path, wheel in summaries.items():
        if path not in in_a_release:
            blocks.append("\n".join(_wheel_lines(report, path, wheel, paint)))
    return blocks


def _release_lines(report: Report, name: str, wheels: Sequence[WheelSummary], paint: Paint) -> Iterator[str]:
    """Yield the lines for a release's wheels, printing what several of them share only once."""
    yield _text_table(f"{name}: {counted(len(wheels), 'wheel')}", tables.release_rows(report, wheels), paint)

    paths = {wheel.path for wheel in wheels}
    notes_by_check: dict[str, list[FindingGroup]] = {}
    for groups in tables.group_across_wheels(
        finding for finding in report.findings if finding.wheel in paths
    ):
        shown = groups[0]
        if shown[0].severity == "note":
            notes_by_check.setdefault(shown[0].check, []).append(shown)
            continue
        lines = list(_finding_lines(shown, paint))
        lines.insert(
            -1, f"    in {escape_control_characters(tables.describe_affected_wheels(groups, wheels))}"
        )
        for line in lines:
            yield f"  {line}"
    for notes in notes_by_check.values():
        yield f"  {_note_line(notes, paint)}"

    skipped_lines = [_skipped_line(skipped, paint) for skipped in report.skipped if skipped.wheel in paths]
    for line in dict.fromkeys(skipped_lines):
        yield f"  {line}"
    yield from _release_gpu_lines(wheels, paint)


def _release_gpu_lines(wheels: Sequence[WheelSummary], paint: Paint) -> Iterator[str]:
    """Yield the lines that say which GPUs a release's wheels run on, and which GPUs loaded their code."""
    for support in dict.fromkeys(tuple(gpu_support_lines(wheel.gpus)) for wheel in wheels if wheel.gpus):
        paths = [wheel.path for wheel in wheels if tuple(gpu_support_lines(wheel.gpus)) == support]
        yield f"  {paint('runs', 'dim')}      {escape_control_characters(tables.describe_wheels(paths, wheels))}:"
        for line in support:
            yield " " * 14 + line
    for gpu in dict.fromkeys(gpu for wheel in wheels for gpu in wheel.loaded_on):
        paths = [wheel.path for wheel in wheels if gpu in wheel.loaded_on]
        text = f"the device code of {tables.describe_wheels(paths, wheels)} on this machine's {gpu}"
        yield f"  {paint('loaded', 'dim')}    {escape_control_characters(text)}"


def _wheel_lines(report: Report, path: str | None, wheel: WheelSummary | None, paint: Paint) -> Iterator[str]:
    """Yield the lines for one wheel: its findings, its skipped checks and its summary.

    With `path` as None, yield the findings and skipped checks that belong to no wheel.
    """
    indent = ""
    if path:
        indent = "  "
        size = f" ({human_size(wheel.size)})" if wheel and wheel.size is not None else ""
        yield paint(escape_control_characters(path), "title") + size

    findings = [finding for finding in report.findings if finding.wheel == path]
    notes_by_check: dict[str, list[FindingGroup]] = {}
    for group in group_findings(findings):
        if path and group[0].severity == "note":
            notes_by_check.setdefault(group[0].check, []).append(group)
        else:
            yield from (indent + line for line in _finding_lines(group, paint))
    for notes in notes_by_check.values():
        yield indent + _note_line(notes, paint)
    for skipped in report.skipped:
        if skipped.wheel == path:
            yield indent + _skipped_line(skipped, paint)

    if wheel:
        failed = any(report.fails(finding) for finding in findings)
        for label, lines in _summary_sections(report, wheel, failed=failed):
            for number, line in enumerate(lines):
                shown_label = label if number == 0 else ""
                yield f"  {paint(shown_label.ljust(9), 'dim')} {escape_control_characters(line)}"


def _finding_lines(group: FindingGroup, paint: Paint) -> Iterator[str]:
    """Yield the lines for a group of findings: the message, the locations and the fix."""
    first = group[0]
    where = locations(group)
    message, *details = first.message.split("\n")
    if len(where) == 1:
        message = f"{where[0]}: {message}"
    yield f"{paint(first.severity, first.severity)} [{first.check}] {escape_control_characters(message)}"
    for line in details:
        yield f"    {escape_control_characters(line)}"

    if len(where) > 1 and first.line:
        yield escape_control_characters(
            f"    in {counted(len(where), 'place')}: {join_names(where, most=_MAX_SOURCE_LOCATIONS)}"
        )
    elif len(where) > 1:
        yield escape_control_characters(f"    in {counted(len(where), 'file')}: {join_names(where)}")

    fix, *fix_details = first.fix.split("\n")
    yield f"    fix: {escape_control_characters(fix)}"
    for line in fix_details:
        yield f"         {escape_control_characters(line)}"


def _note_line(groups: Sequence[FindingGroup], paint: Paint) -> str:
    """Return one line for all the notes of one check. It shows the first message and counts the other messages."""
    first = groups[0][0]
    where = locations(groups[0])
    text = first.message.partition("\n")[0]
    if len(where) == 1:
        text = f"{where[0]}: {text}"
    elif where:
        text = f"{counted(len(where), 'file')}: {text}"
    if len(groups) > 1:
        text += f" (and {len(groups) - 1:,} more: see --format json)"
    return f"{paint('note', 'note')} [{first.check}] {escape_control_characters(text)}"


def _skipped_line(skipped: Skipped, paint: Paint) -> str:
    """Return the line for a skipped check."""
    return paint(escape_control_characters(f"skipped [{skipped.check}] {skipped.reason}"), "dim")


def _summary_sections(
    report: Report, wheel: WheelSummary, *, failed: bool
) -> Iterator[tuple[str, list[str]]]:
    """Yield each section of a wheel's summary, as a label and its lines."""
    if report.command == "repair":
        label = "changed" if wheel.sha256 else "plan"  # a dry run has no hash
        yield label, _change_lines(wheel) or ["nothing needed changing"]
    elif report.command == "build":
        yield "requires", _requirement_lines(wheel.requires)
    elif wheel.arch:
        cuda = f", CUDA {join_names(wheel.cuda)}" if wheel.cuda else ""
        yield "target", [wheel.arch + cuda]
    if wheel.torch:
        yield "torch", [f"built against {wheel.torch}"]
    if wheel.recipe:
        yield "recipe", [f"{wheel.recipe} (--no-recipe builds without it)"]
    if wheel.patches:
        yield "patched", [f"with {join_names(wheel.patches, len(wheel.patches))}"]
    if wheel.switches:
        yield "switch", [f"{' '.join(wheel.switches)} (added, since the project needs it)"]
    yield "runs", gpu_support_lines(wheel.gpus)
    yield "loaded", _load_lines(wheel)
    if report.command in ("build", "repair") and wheel.sha256 and not failed:
        yield "install", _install_commands(wheel)


def _change_lines(wheel: WheelSummary) -> list[str]:
    """Return one line for each distinct change that repair made, with the files that it was made to."""
    files_by_message: dict[str, list[str]] = {}
    for change in wheel.changes:
        files = files_by_message.setdefault(change.message, [])
        if change.file:
            files.append(change.file)
    return [
        f"{join_names(files)}: {message}" if files else message for message, files in files_by_message.items()
    ]


def _requirement_lines(requires: Sequence[str]) -> list[str]:
    """Return the requirements to print: those in no extra, and those in a CUDA extra such as `cu13`.

    The other extras are only counted, because a project may have a hundred requirements in them.
    """
    lines = []
    hidden_extras: set[str] = set()
    for requirement in dict.fromkeys(requires):
        extras = _EXTRA_IN_MARKER.findall(requirement)
        if not extras or any(_CUDA_EXTRA.fullmatch(extra) for extra in extras):
            lines.append(requirement)
        else:
            hidden_extras.update(extras)
    if not lines:
        lines.append("nothing")
    if hidden_extras:
        lines.append(f"and more in {counted(len(hidden_extras), 'extra')}")
    return lines


def _load_lines(wheel: WheelSummary) -> list[str]:
    """Return the lines that say which parts of a wheel were really loaded."""
    lines = []
    if wheel.loaded and wheel.arch:
        lines.append(
            f"{counted(len(wheel.loaded), 'library', 'libraries')} with the real {wheel.arch} loader"
        )
    elif wheel.loaded:
        lines.append(f"{join_names(wheel.loaded)}, with the real Python")
    lines += [f"its device code on this machine's {gpu}" for gpu in wheel.loaded_on]
    return lines


def _install_commands(wheel: WheelSummary) -> list[str]:
    """Return the pip commands that install a wheel with the extras that it needs."""
    if not wheel.extras:
        arguments = [wheel.path]
    elif len(wheel.cuda) > 1:
        # There is one extra for each CUDA major, and the user picks one.
        arguments = [f"{wheel.path}[{extra}]" for extra in wheel.extras]
    else:
        arguments = [f"{wheel.path}[{','.join(wheel.extras)}]"]
    return [f"pip install {shlex.quote(argument)}" for argument in arguments]


def escape_markdown(text: str) -> str:
    """Escape text so that Markdown shows it literally, in a paragraph or in a table cell."""
    lines = []
    for line in text.split("\n"):
        escaped = _MARKDOWN_SPECIAL.sub(r"\\\g<0>", escape_control_characters(line))
        lines.append(escaped.replace("&", "&amp;").replace("<", "&lt;").replace(">", "&gt;"))
    return "<br>".join(lines)


def markdown_table(headings: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    """Return a Markdown table of plain-text cells, or an empty string if there are no rows."""

    def format_row(cells: Sequence[str]) -> str:
        return "| " + " | ".join(escape_markdown(cell) for cell in cells) + " |"

    body = [format_row(row) for row in rows]
    if not body:
        return ""
    return "\n".join([format_row(headings), format_row(["---"] * len(headings)), *body])


def render_markdown(report: Report) -> str:
    """Return the report as Markdown."""
    parts = [f"## tms-wheelkit {report.command}: {verdict(report)}"]
    if report.error:
        parts.append(f"**Error:** {escape_markdown(str(report.error))}")
    parts.append(_compiles_line(report))
    parts.append(markdown_table([_plan_title(report)], [[line] for line in report.plan]))
    for title, rows in (*tables.package_tables(report), *tables.difference_tables(report)):
        parts.append(f"**{escape_markdown(title)}**")
        if rows:
            parts.append(markdown_table(rows[0], rows[1:]))
    parts += [escape_markdown(line) for line in tables.environment_lines(report)]
    parts += _markdown_wheel_tables(report)
    parts.append(_markdown_findings_table(report))

    changes = []
    for wheel in report.wheels:
        changes += [[_file_name(wheel.path), line] for line in _change_lines(wheel)]
    parts.append(markdown_table(["Wheel", "Change"], changes))
    recipes = [[_file_name(wheel.path), wheel.recipe] for wheel in report.wheels if wheel.recipe]
    parts.append(markdown_table(["Wheel", "Recipe"], recipes))
    skipped = [[each.check, _file_name(each.wheel), each.reason] for each in report.skipped]
    parts.append(markdown_table(["Skipped", "Wheel", "Reason"], skipped))
    return "\n\n".join(part for part in parts if part)


def _file_name(wheel_path: str | None) -> str:
    """Return a wheel's file name, or an empty string if there is no wheel."""
    return PurePath(wheel_path or "").name


def _markdown_wheel_tables(report: Report) -> Iterator[str]:
    """Yield a title and a table for each release with several wheels, and then one table of all other wheels."""
    in_a_release = set()
    for name, wheels in tables.wheels_by_release(report).items():
        headings, *rows = tables.release_rows(report, wheels)
        for row, wheel in zip(rows, wheels, strict=True):
            row.append("\n".join(gpu_support_lines(wheel.gpus)))
            in_a_release.add(wheel.path)
        yield f"**{escape_markdown(name)}**"
        yield markdown_table([*headings, "Runs"], rows)

    rows = []
    for wheel in report.wheels:
        if wheel.path not in in_a_release:
            size = human_size(wheel.size) if wheel.size else ""
            rows.append(
                [wheel.path, size, "\n".join(wheel.requires), "\n".join(gpu_support_lines(wheel.gpus))]
            )
    yield markdown_table(["Wheel", "Size", "Requires", "Runs"], rows)


def _markdown_findings_table(report: Report) -> str:
    """Return the table of findings, with the worst first. A fault that a release's wheels share has one row."""

    def make_row(group: FindingGroup, wheel_names: str) -> list[str]:
        """Return the cells for findings that share a message: severity, check, location, message and fix."""
        first = group[0]
        where = "\n".join(filter(None, [wheel_names, join_names(locations(group))]))
        return [first.severity, first.check, where, first.message, first.fix]

    releases = tables.wheels_by_release(report).values()
    in_a_release = {wheel.path for wheels in releases for wheel in wheels}
    rows = []
    for group in group_findings(finding for finding in report.findings if finding.wheel not in in_a_release):
        rows.append(make_row(group, _file_name(group[0].wheel)))
    for wheels in releases:
        paths = {wheel.path for wheel in wheels}
        findings = [finding for finding in report.findings if finding.wheel in paths]
        for groups in tables.group_across_wheels(findings):
            rows.append(make_row(groups[0], tables.describe_affected_wheels(groups, wheels)))
    severities = list(_GITHUB_LEVELS)
    rows.sort(key=lambda row: severities.index(row[0]))
    return markdown_table(["Severity", "Check", "Where", "Finding", "Fix"], rows)


def github_annotation(severity: str, message: str, **properties: object) -> str:
    """Return the GitHub Actions workflow command that makes one annotation. Properties that are None are left out."""
    pairs = []
    for name, value in properties.items():
        if value is not None:
            escaped = _escape_for_github(str(value)).replace(":", "%3A").replace(",", "%2C")
            pairs.append(f"{name}={escaped}")
    return f"::{_GITHUB_LEVELS[severity]} {','.join(pairs)}::{_escape_for_github(message)}"


def _escape_for_github(text: str) -> str:
    """Escape text so that it cannot end a workflow command or start another."""
    lines = text.replace("%", "%25").replace("\r", "%0D").split("\n")
    return "%0A".join(escape_control_characters(line) for line in lines)


def render_github(report: Report) -> str:
    """Return the report as GitHub Actions annotations, followed by the verdict."""
    lines = []
    # A wheel's members are not files of the repository, so their names go in the message.
    for group in group_findings(finding for finding in report.findings if finding.wheel):
        first = group[0]
        where = ": ".join(filter(None, [_file_name(first.wheel), join_names(locations(group))]))
        message = f"{where}: {first.message}\nFix: {first.fix}"
        lines.append(github_annotation(first.severity, message, title=first.check))
    for finding in report.findings:
        if not finding.wheel:
            message = f"{finding.message}\nFix: {finding.fix}"
            lines.append(
                github_annotation(
                    finding.severity, message, file=finding.file, line=finding.line, title=finding.check
                )
            )
    for skipped in report.skipped:
        where = f"{_file_name(skipped.wheel)}: " if skipped.wheel else ""
        lines.append(github_annotation("note", where + skipped.reason, title=f"{skipped.check} skipped"))
    if report.error:
        lines.append(github_annotation("error", str(report.error), title=f"tms-wheelkit {report.command}"))
    lines.append(verdict(report))
    return "\n".join(lines)
