"""Build the tables and summaries that a report's text and Markdown forms share."""

import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from pathlib import PurePath

from tms_wheelkit.report.model import Finding, PackageSummary, Report, WheelSummary
from tms_wheelkit.report.remedies import InstallSystemPackages, describe_remedy
from tms_wheelkit.report.text import (
    FindingGroup,
    counted,
    gpu_support_lines,
    group_findings,
    human_size,
    join_names,
)

Rows = list[list[str]]  # the first row holds the headings
_CHECK_SUMMARIES = {
    "dependency-unavailable": "no wheel",
    "dependency-conflict": "version conflict",
    "no-gpu-code": "CPU only",
    "cuda-mismatch": "wrong CUDA",
    "gpu-unsupported": "does not support the GPU",
    "ptx-too-new": "needs a newer driver",
    "torch-abi": "built for another torch",
    "library-not-found": "library missing",
    "symbol-missing": "symbol missing",
    "system-library": "needs a system library",
    "import-failed": "does not import",
    "load-failed": "does not load",
    "file-conflict": "shares files",
    "metadata-invalid": "not valid",
}
# The parts of a message that differ between the wheels of a release: architectures, versions and sizes.
_WHEEL_SPECIFIC_TEXT = re.compile(r"aarch64|x86.64|[\d.,]+t?( [KMG]i)?")
_NAME_AND_VERSION = re.compile(r"^[^-]*-[^-+]*[-+]")


def summarize_finding(finding: Finding) -> str:
    """Return a few words that sum up a finding, for a table's Result column."""
    return _CHECK_SUMMARIES.get(finding.check, finding.check)


def package_tables(report: Report) -> Iterator[tuple[str, Rows]]:
    """Yield a title and a table for each target, listing the packages that are built, have a fault or use CUDA."""
    faults: dict[str | None, list[Finding]] = {}
    for finding in report.findings:
        if finding.severity != "note":
            faults.setdefault(finding.wheel, []).append(finding)

    for target in dict.fromkeys(package.target for package in report.packages):
        packages = [package for package in report.packages if package.target == target]
        rows = []
        for package in packages:
            if package.uses_cuda or package.label in faults or package.origin == "built":
                rows.append(_package_row(report, package, faults.get(package.label, [])))
        # Failures come first, and packages that are OK come last.
        rows.sort(key=lambda row: (not row[-1].startswith("FAILED"), row[-1].startswith("OK")))

        title = f"{counted(len(packages), 'package')} for {target}"
        if not rows:
            none = "none" if all(package.read for package in packages) else "none that was read"
            yield f"{title}; {none} has a fault or uses CUDA", []
        elif report.is_of_a_built_set:
            headings = ["Package", "Version", "From", "CUDA", "Runs", "Result"]
            yield f"{title}; these are built, have a fault or use CUDA", [headings, *rows]
        else:
            headings = ["Package", "Version", "CUDA", "Runs", "Result"]
            yield f"{title}; these have a fault or use CUDA", [headings, *rows]


def _package_row(report: Report, package: PackageSummary, faults: Sequence[Finding]) -> list[str]:
    """Return a package's row in the table of packages."""
    cuda = ", ".join(package.cuda)
    if package.uses_cuda and not cuda:
        cuda = "yes"
    runs = "; ".join(gpu_support_lines(package.gpus))
    row = [package.name, package.version or "", cuda, runs, _package_result(report, package, faults)]
    if report.is_of_a_built_set:
        row.insert(2, package.origin or "")
    return row


def _package_result(report: Report, package: PackageSummary, faults: Sequence[Finding]) -> str:
    """Return the text of a package's Result cell."""
    if faults:
        failing = [finding for finding in faults if report.fails(finding)]
        summaries = dict.fromkeys(summarize_finding(finding) for finding in failing or faults)
        label = "FAILED" if failing else "warning"
        return f"{label}: {', '.join(summaries)}"
    if package.origin == "built" and not package.read:
        return "to build"
    ignored = [each for each in report.ignored if each.wheel == package.label and each.severity == "error"]
    if ignored:
        return f"ignored: {', '.join(dict.fromkeys(map(summarize_finding, ignored)))}"
    return "OK, loaded" if package.loaded else "OK"


def environment_lines(report: Report) -> Iterator[str]:
    """Yield the lines that say what was loaded, and what the target needs besides its Python packages."""
    loaded = [package for package in report.packages if package.loaded]
    if loaded:
        yield f"Loaded {counted(len(loaded), 'package')} with the target's real Python and loader."
    for gpu in dict.fromkeys(gpu for package in report.packages for gpu in package.loaded_on):
        names = dict.fromkeys(package.name for package in report.packages if gpu in package.loaded_on)
        yield f"This machine's {gpu} loaded the device code of {join_names(names)}."
    if report.driver:
        yield f"The target needs NVIDIA's driver {report.driver} or later."
    compiling = [finding.wheel or "" for finding in report.findings if finding.check == "needs-compiler"]
    if compiling:
        who = join_names(dict.fromkeys(compiling), most=10)
        yield f"The target needs nvcc and a C++ compiler, for the CUDA that is compiled at run time by {who}."
    if report.system_packages:
        yield f"On the target, run: {describe_remedy(InstallSystemPackages(report.system_packages))}"
    if report.install:
        yield f"To install there: {report.install}"


def difference_tables(report: Report) -> Iterator[tuple[str, Rows]]:
    """Yield a title and a table of differences for each baseline. Targets with the same difference share a row."""
    for baseline in dict.fromkeys(difference.baseline for difference in report.differences):
        targets_by_change: dict[tuple[str, str, str], list[str]] = {}
        for difference in report.differences:
            if difference.baseline == baseline:
                change = (difference.what, difference.before, difference.after)
                targets_by_change.setdefault(change, []).append(difference.target)
        rows = [[join_names(targets), *change] for change, targets in targets_by_change.items()]
        yield f"Compared with {baseline}", [["For", "What", "Before", "Now"], *rows]


def wheels_by_release(report: Report) -> dict[str, list[WheelSummary]]:
    """Return the wheels of each release of which `verify` checked more than one, keyed by `name version`."""
    if report.command != "verify":
        return {}
    releases: dict[str, list[WheelSummary]] = {}
    for wheel in report.wheels:
        name_and_version = " ".join(PurePath(wheel.path).name.split("-")[:2])
        without_local_version = name_and_version.partition("+")[0]
        releases.setdefault(without_local_version, []).append(wheel)
    return {release: wheels for release, wheels in releases.items() if len(wheels) > 1}


def _short_names(wheels: Sequence[WheelSummary]) -> dict[str, str]:
    """Map each wheel's path to a short name, without the project, the version or a directory that all share."""
    folders = {PurePath(wheel.path).parent for wheel in wheels}
    names = {}
    for wheel in wheels:
        path = PurePath(wheel.path)
        name = _NAME_AND_VERSION.sub("", path.stem)
        names[wheel.path] = f"{path.parent}/{name}" if len(folders) > 1 else name
    return names


def release_rows(report: Report, wheels: Sequence[WheelSummary]) -> Rows:
    """Return the table of a release's wheels."""
    names = _short_names(wheels)
    rows = [["Wheel", "Size", "CUDA", "Result"]]
    for wheel in wheels:
        if any(report.fails(finding) for finding in report.findings if finding.wheel == wheel.path):
            result = "FAILED"
        elif wheel.loaded:
            result = "OK, loaded"
        else:
            result = "OK"
        rows.append([names[wheel.path], human_size(wheel.size or 0), ", ".join(wheel.cuda), result])
    return rows


def group_across_wheels(findings: Iterable[Finding]) -> list[list[FindingGroup]]:
    """Match up the same fault in the wheels of a release. Return, for each fault, one group for each wheel."""
    faults: dict[tuple[object, ...], list[FindingGroup]] = {}
    occurrences: Counter[tuple[object, ...]] = Counter()
    for group in group_findings(findings):
        first = group[0]
        subject = first.subject if first.severity == "error" else None
        wording = _WHEEL_SPECIFIC_TEXT.sub("", first.message.partition("\n")[0])
        key = (first.check, first.severity, subject, wording)
        # Number the groups within each wheel, so that two similar faults of one wheel stay apart.
        occurrences[first.wheel, key] += 1
        number = occurrences[first.wheel, key]
        faults.setdefault((key, number), []).append(group)
    return list(faults.values())


def describe_wheels(paths: Iterable[str | None], wheels: Sequence[WheelSummary]) -> str:
    """Name some of a release's wheels briefly, as in `all 4 wheels` or `the 2 aarch64 wheels`."""
    chosen = set(paths)
    if len(chosen) == len(wheels):
        return "both wheels" if len(wheels) == 2 else f"all {len(wheels)} wheels"
    for arch in {wheel.arch for wheel in wheels if wheel.arch}:
        of_this_arch = {wheel.path for wheel in wheels if wheel.arch == arch}
        if len(chosen) > 1 and chosen == of_this_arch:
            return f"the {len(chosen)} {arch} wheels"
    return join_names(name for path, name in _short_names(wheels).items() if path in chosen)


def describe_affected_wheels(groups: Sequence[FindingGroup], wheels: Sequence[WheelSummary]) -> str:
    """Name the wheels that share a fault. If their messages differ, also name the one whose message is shown."""
    text = describe_wheels([group[0].wheel for group in groups], wheels)
    if len({group[0].message for group in groups}) > 1:
        shown = groups[0][0]
        text += f" (details from {describe_wheels([shown.wheel], wheels)})"
    return text
