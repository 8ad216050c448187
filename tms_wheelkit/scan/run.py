"""The `scan` command: read a project's source, and report what will break on aarch64."""

import tempfile
from collections import Counter
from collections.abc import Iterable, Iterator
from pathlib import Path

from tms_wheelkit.report.model import Finding, Report, Skipped
from tms_wheelkit.report.text import join_names
from tms_wheelkit.report.triage import apply_ignore_and_strict
from tms_wheelkit.scan import advice, x86
from tms_wheelkit.scan.build_files import BuildFiles
from tms_wheelkit.scan.build_needs import check_build_needs
from tms_wheelkit.scan.c.preprocess import Preprocessor
from tms_wheelkit.scan.c.survey import CSurvey, files_to_preprocess
from tms_wheelkit.scan.c.text import CText
from tms_wheelkit.scan.paths import PREPROCESSED, is_auxiliary, language_of
from tms_wheelkit.scan.reach import Fault, Reach
from tms_wheelkit.scan.tree import read_tree
from tms_wheelkit.scan.word_faults import word_faults
from tms_wheelkit.settings.keys import Settings
from tms_wheelkit.settings.sources import with_project_settings

# All the code behind one undecided guard raises the same question, so a few warnings are enough.
_MOST_WARNINGS_PER_GUARD = 5


def scan_source(source: Path, settings: Settings) -> Report:
    """Scan a project directory, an sdist or one file for code that will not build or run on aarch64."""
    tree = read_tree(source)
    if source.is_file() and "pyproject.toml" in tree.texts:
        settings = _with_sdist_settings(settings, tree.texts["pyproject.toml"])
    build = BuildFiles(tree)
    unread = tree.unread | build.unread
    sources = {path: CText(path, tree.texts[path]) for path in tree.of_kind(*PREPROCESSED)}
    faults = [*word_faults(build.words), *_c_faults(sources, build, unread)]
    findings = (*_to_findings(faults), *check_build_needs(tree, build, sources, settings.conda_packages))
    skipped = [
        Skipped(check="source", reason=f"{path} was not scanned: {why}") for path, why in unread.items()
    ]
    if not tree.texts:
        skipped.append(Skipped(check="source", reason=f"{source} holds no source or build file"))
    report = Report(command="scan", findings=findings, skipped=tuple(skipped))
    return apply_ignore_and_strict(report, settings.ignore, strict=settings.strict)


def _with_sdist_settings(settings: Settings, pyproject: str) -> Settings:
    """Return `settings` with those in the text of an sdist's pyproject.toml, as if the sdist were unpacked."""
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "pyproject.toml").write_text(pyproject, "utf-8")
        return with_project_settings(settings, Path(folder), temporary=True)


def _c_faults(
    sources: dict[str, CText], build: BuildFiles, unread: dict[str, str]
) -> Iterator[tuple[Fault, Reach]]:
    """Yield the faults in C, C++ and CUDA that the build may reach. Add to `unread` whatever is not followed."""
    survey = CSurvey(sources)
    preprocessor = Preprocessor(survey, build.macro_definitions)
    entry_files = {path: build.source_reach(path) for path in survey.entry_files(build.names_source)}
    followed = dict(files_to_preprocess(entry_files, survey.relevant_files(), survey.includers))
    left_out = [path for path, reach in entry_files.items() if reach.possible and path not in followed]
    if left_out:
        why = "in a large project, headers are not followed again for each source"
        unread[f"the use of headers by {join_names(left_out)}"] = why
    if survey.macro_includes:
        unread[f"what is included at {join_names(survey.macro_includes)}"] = "a macro names it"
    for path, reach in followed.items():
        try:
            if reach.possible:
                preprocessor.preprocess(path, language_of(path), reach)
        except RecursionError:
            unread[path] = "its conditionals or includes are nested too deeply"

    signed_char = build.flag_reach("-fsigned-char")
    for fault, reach in preprocessor.reached.items():
        # The flag does not reach nvcc's own front end, so it cannot fix what only nvcc refuses.
        if fault.check == "char-signedness" and signed_char.possible and fault.fatal_in != ("cuda",):
            if signed_char.certain:
                continue
            reach = reach.only_if(None, "the build may pass -fsigned-char")
        if reach.possible:
            yield fault, reach


def _to_findings(faults: Iterable[tuple[Fault, Reach]]) -> Iterator[Finding]:
    """Yield findings by file and line: one for each x86 flag on a line, and the line's worst of each other check.

    Of a file's faults that are in doubt for the same reason, only the first few of each check are reported.
    """
    seen: set[tuple[str, int, str, str]] = set()
    count_by_guard: Counter[tuple[str, str, str]] = Counter()
    for fault, reach in sorted(faults, key=_report_order):
        flag = fault.subject if fault.check == "x86-flag" else ""
        key = (fault.file, fault.line, fault.check, flag)
        if key in seen:
            continue
        seen.add(key)
        guard = (fault.file, fault.check, reach.doubt)
        count_by_guard[guard] += 1
        is_likely_unused = is_auxiliary(fault.file) or x86.is_mentioned(fault.file)
        most_warnings = 1 if is_likely_unused else _MOST_WARNINGS_PER_GUARD
        if reach.certain or count_by_guard[guard] <= most_warnings:
            fix = advice.with_translate_offer(fault.fix, fault.subject)
            yield fault._replace(fix=fix).to_finding(reach)


def _report_order(found: tuple[Fault, Reach]) -> tuple[str, int, int, bool, bool]:
    """Return a sort key: by file and line, then sure faults first, then fatal ones, then _mm_ functions."""
    fault, reach = found
    return fault.file, fault.line, -reach.level, not fault.fatal, not fault.subject.startswith("_m")
