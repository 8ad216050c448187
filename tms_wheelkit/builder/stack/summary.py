"""Describe a set to the user: its plan, its findings, and how it differs from the requirements files."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial

from tms_wheelkit.analysis.requirements import installed_cuda_majors, requirement_name
from tms_wheelkit.builder.stack.choices import Choices
from tms_wheelkit.builder.stack.plan import SetPlan
from tms_wheelkit.builder.stack.prove import unmet_requirements
from tms_wheelkit.builder.stack.sources import SetSource, cuda_for_builds, torch_version
from tms_wheelkit.builder.stack.wheelhouse import Wheelhouse
from tms_wheelkit.cuda.torch import TORCH
from tms_wheelkit.cuda.versions import LOWEST_DRIVER
from tms_wheelkit.errors import NetworkError
from tms_wheelkit.index.client import Index
from tms_wheelkit.index.model import IndexFile
from tms_wheelkit.index.resolve import requirement_without_marker
from tms_wheelkit.report.causes import LoadFault
from tms_wheelkit.report.model import Difference, Finding, PackageSummary, Report, Skipped
from tms_wheelkit.report.remedies import BuildFromSource, describe_remedy
from tms_wheelkit.report.tables import summarize_finding
from tms_wheelkit.report.text import counted, human_size, join_names, location
from tms_wheelkit.report.triage import apply_ignore_and_strict
from tms_wheelkit.settings.keys import Settings
from tms_wheelkit.verify.environment.resolved import check_locks
from tms_wheelkit.verify.environment.run import error_at, report_unchecked_lines
from tms_wheelkit.verify.findings import CheckOutcome, error, with_fix

_UNAVAILABLE = "dependency-unavailable"
_MAX_DOWNLOADS_NAMED = 5


def set_report(
    plan: SetPlan, checked: Report, failed: Collection[str], wheelhouse: Wheelhouse, settings: Settings
) -> Report:
    """Return the report of `build -r`.

    `checked` has the findings about its packages, and `failed` the labels of the builds that gave no wheel.
    """
    outcomes = [
        *_line_findings(plan, failed),
        *_lock_findings(plan.choices, settings),
        *_package_findings(plan, checked, failed, settings),
        *checked.skipped,
    ]
    packages = tuple(_package_rows(plan, checked.packages, failed))
    cuda_majors = [int(package.cuda[0]) for package in packages if package.cuda]
    cuda_majors += installed_cuda_majors(list(plan.choices.environment.resolution.installed))
    if any(package.origin == "built" and package.uses_cuda for package in packages):
        # A wheel that links CUDA's runtime statically does not show which CUDA it is for.
        cuda_majors.append(cuda_for_builds(plan.choices.environment, settings).major)
    report = Report(
        command="build",
        packages=packages,
        system_packages=checked.system_packages,
        driver=LOWEST_DRIVER.get(max(cuda_majors, default=0)),
        differences=(
            *_differences(plan.choices, settings),
            *_recipes_used(plan.choices, wheelhouse, settings),
        ),
        findings=tuple(outcome for outcome in outcomes if isinstance(outcome, Finding)),
        skipped=tuple(outcome for outcome in outcomes if isinstance(outcome, Skipped)),
    )
    return apply_ignore_and_strict(report, settings.ignore, settings.strict)


def _line_findings(plan: SetPlan, failed: Collection[str]) -> Iterator[CheckOutcome]:
    """Yield findings on lines of the requirements files. One with no wheel is an error; `verify -r` skips it."""
    asked = plan.choices.asked
    without_wheel = [line for line in asked.unchecked if line.hides_packages and not line.is_invalid]
    others = [line for line in asked.unchecked if line not in without_wheel]
    yield from report_unchecked_lines(replace(asked, unchecked=others))
    for line in without_wheel:
        if cause := plan.source_errors.get(line.place):
            yield error_at(line.place, _UNAVAILABLE, cause.message, fix=cause.fix or "correct that line")
        elif not line.source:
            yield error_at(
                line.place, _UNAVAILABLE, line.reason, fix="name what it stands for in the file itself"
            )
    for source in plan.builds:
        if source.line and source.label in failed:
            fix = _fix_for_failed_build(source.label)
            finding = error(_UNAVAILABLE, source.line.place, "its build failed", fix=fix)
            yield replace(finding, wheel=source.label)


def _lock_findings(choices: Choices, settings: Settings) -> Iterator[CheckOutcome]:
    """Yield how the resolved packages disagree with the user's lock file, except where this command caused it."""
    # A lock cannot list a wheel that was built, nor the packages that such a wheel or a fix brings in.
    new_names = list(choices.built)
    new_names += [requirement_name(line.requirement) for line in (*choices.added, *choices.expected)]
    brought_in = choices.environment.with_requirements(new_names)
    for finding in dict.fromkeys(check_locks(choices.asked, choices.environment)):
        is_addition = finding.check == "dependency-missing" and (
            settings.relax or finding.wheel in brought_in
        )
        was_replaced = finding.wheel in choices.moved or finding.wheel in choices.built
        if not is_addition and not was_replaced:
            yield finding


def _fix_for_failed_build(name: str) -> str:
    """Return the advice to show for a package whose build failed."""
    return f"see the error below; to go on without it, pass --skip {name}"


def _package_findings(
    plan: SetPlan, checked: Report, failed: Collection[str], settings: Settings
) -> Iterator[CheckOutcome]:
    """Yield the findings about the set's packages, without those that a planned build may resolve."""
    environment = plan.choices.environment
    pending = {source.label for source in plan.builds if source.label not in failed}
    without_wheel = {problem.name for problem in environment.problems} - environment.packages.keys()
    for finding in checked.findings:
        name = finding.wheel or ""
        if name in pending and finding.check != "dependency-conflict":
            continue
        awaited: set[str] = set()
        if isinstance(finding.cause, LoadFault):
            awaited = pending & environment.with_requirements([name, TORCH])
        if awaited:
            reason = f"it is checked once {join_names(sorted(awaited))} is built"
            yield Skipped(check=finding.check, wheel=name, reason=reason)
        elif name in without_wheel or finding.severity == "error":
            yield _with_remaining_fix(replace(finding, severity="error"), plan, failed, settings)
        else:
            yield finding
    for problem in environment.problems:
        if problem.kind == "unknown":
            message = f"{problem.requirement} was not looked up: {problem.detail}"
            finding = error(_UNAVAILABLE, None, message, fix="run again with the index in reach")
            yield replace(finding, wheel=problem.name)


def _with_remaining_fix(
    finding: Finding, plan: SetPlan, failed: Collection[str], settings: Settings
) -> Finding:
    """Return an error with the fix that is left to the user, now that the automatic fixes have been tried."""
    name = finding.wheel or ""
    if name in plan.possible_moves and not settings.relax:
        return with_fix(finding, f"{describe_remedy(plan.possible_moves[name])}; --relax does that")
    if finding.check == "dependency-conflict" and not settings.relax:
        return with_fix(finding, f"{finding.fix}; --relax moves pins")
    if finding.check == "load-failed" and not name:
        return with_fix(finding, "to write locked.txt without that proof, pass --ignore load-failed")
    if not isinstance(finding.remedy, BuildFromSource):
        return finding
    if name in failed:
        return with_fix(finding, _fix_for_failed_build(name))
    if name in plan.source_errors:
        cause = plan.source_errors[name].message
    else:
        cause = "the wheel that was built has this fault"
    flags = f"--skip {name}"
    if name in plan.choices.environment.packages:
        flags += f" or --ignore {finding.check}:{name}"
    return with_fix(finding, f"{cause}\nname a source for it, as `{name} @ git+URL@TAG`, or pass {flags}")


def _package_rows(
    plan: SetPlan, checked: Sequence[PackageSummary], failed: Collection[str]
) -> Iterator[PackageSummary]:
    """Yield the report's row for each package, by name: those that were checked, and those still to be built."""
    platform = plan.choices.platform
    target = checked[0].target if checked else f"{platform.arch} and Python {platform.python}"
    rows = {package.name: package for package in checked}
    builds = {source.label: source for source in plan.builds}
    for name, source in builds.items():
        row = PackageSummary(
            name=name,
            label=name,
            version=str(source.version) if source.version else None,
            target=target,
            read=False,
            uses_cuda=bool(source.cuda_file),
        )
        if name in failed:
            rows.setdefault(name, row)
        else:
            rows[name] = replace(row, origin="built", required_by=rows.get(name, row).required_by)
    for name, row in sorted(rows.items()):
        required_by = {
            line.place for line in plan.choices.expected if requirement_name(line.requirement) == name
        }
        required_by.update(row.required_by)
        origin = "built" if name in plan.choices.built else row.origin
        yield replace(row, origin=origin, required_by=tuple(sorted(required_by)))


def _differences(choices: Choices, settings: Settings) -> Iterator[Difference]:
    """Yield how the set differs from the user's files: pins that moved, and packages added or skipped."""
    packages = choices.environment.packages
    difference = partial(Difference, baseline=join_names(map(str, settings.requirement)))

    def pin_of(name: str) -> str:
        """Return `name==version`, or only the name if the package was not resolved."""
        return f"{name}=={packages[name].distribution.version}" if name in packages else name

    for name, reason in choices.moved.items():
        lines = choices.pins(name)
        if not lines:
            lines = [line for line in choices.asked.lines if requirement_name(line.requirement) == name]
        before = join_names(
            f"{requirement_without_marker(line.requirement)} ({line.place})" for line in lines
        )
        after = pin_of(choices.renamed.get(name, name))
        yield difference(target=name, what=f"moved: {reason}", before=before, after=after)
    for line in choices.added:
        name = requirement_name(line.requirement)
        after = requirement_without_marker(line.requirement) if line.requirement.extras else pin_of(name)
        yield difference(target=name, what=f"added: {line.place} needs it", before="", after=after)
    unmet = list(unmet_requirements(choices))
    for name, places in choices.skipped.items():
        dependents = [package for package, requirement in unmet if requirement_name(requirement) == name]
        required_by = join_names(dict.fromkeys([*places, *dependents]), 10) or "nothing"
        yield difference(target=name, what="skipped", before=f"required by {required_by}", after="left out")


def _recipes_used(choices: Choices, wheelhouse: Wheelhouse, settings: Settings) -> Iterator[Difference]:
    """Yield a difference for each package that was built with a recipe, which may patch its source."""
    baseline = join_names(map(str, settings.requirement))
    for name, files in sorted(choices.built.items()):
        filename = files[0][0]
        recipe, patches = wheelhouse.recipe_and_patches(filename)
        if recipe:
            after = f"patched with {join_names(patches)}" if patches else ""
            yield Difference(
                baseline=baseline, target=name, what="built with its recipe", before="", after=after
            )


def published_wheels(plan: SetPlan, report: Report) -> list[IndexFile]:
    """Return the set's wheels that come from an index and have no errors."""
    left_out = {finding.wheel for finding in report.findings if finding.severity == "error"}
    left_out.update(plan.choices.built)
    left_out.update(source.label for source in plan.builds)
    packages = plan.choices.environment.packages
    return [package.file for name, package in packages.items() if package.file and name not in left_out]


def describe_plan(
    plan: SetPlan, report: Report, reused: Sequence[SetSource], wheelhouse: Wheelhouse, settings: Settings
) -> Iterator[str]:
    """Yield the lines of the plan: what is downloaded, what is kept, what is built, and what cannot be had."""
    index = plan.choices.environment.session.index
    wheels = published_wheels(plan, report)
    sizes = {file: 0 for file in wheels if not wheelhouse.has(file)}
    for file in sizes:
        with suppress(NetworkError):
            sizes[file] = index.size(file) or 0
    if sizes:
        yield _describe_downloads(sizes, index)

    kept = len(wheels) - len(sizes) + len(reused)
    if kept:
        builds = f", with the builds of {join_names(map(str, reused), 10)}" if reused else ""
        yield f"keep {counted(kept, 'wheel')} in {wheelhouse.folder}{builds}"

    for source in plan.build_order():
        yield f"build {source} ({plan.builds[source]}) from {_describe_source(source, plan, settings)}"

    obstacles = [
        f"cannot have {finding.wheel or location(finding)} ({summarize_finding(finding)})"
        for finding in report.findings
        if finding.severity == "error"
    ]
    yield from dict.fromkeys(obstacles)


def _describe_downloads(sizes: Mapping[IndexFile, int], index: Index) -> str:
    """Return the plan's line on downloads, with their total size and the largest wheels."""
    largest_first = sorted(sizes, key=lambda file: sizes[file], reverse=True)
    names = [f"{file.name} {file.version} ({human_size(sizes[file])})" for file in largest_first]
    total = human_size(sum(sizes.values()))
    cached = sum(size for file, size in sizes.items() if index.is_downloaded(file))
    if cached:
        total += f", {human_size(cached)} of it at hand"
    return f"download {counted(len(sizes), 'wheel')} ({total}): {join_names(names, _MAX_DOWNLOADS_NAMED)}"


def _describe_source(source: SetSource, plan: SetPlan, settings: Settings) -> str:
    """Return where a source comes from, whether it has CUDA, and the CUDA and torch that it is built against."""
    environment = plan.choices.environment
    text = str(source.source)
    if not source.is_remote:
        text += f", which has CUDA in {source.cuda_file}" if source.cuda_file else ", which has no CUDA"
    against = []
    if source.may_have_cuda:
        against.append(f"CUDA {cuda_for_builds(environment, settings)}")
    torch = torch_version(environment)
    if torch and source.builds_with_torch:
        against.append(f"torch {torch}")
    if against:
        text += f", against {join_names(against)}"
    if source.recipe:
        text += ", with its recipe"
    return text
