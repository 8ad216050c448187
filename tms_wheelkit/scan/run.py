"""`scan`: from a directory or an sdist to a report."""

import tempfile
from collections import Counter
from collections.abc import Iterable, Iterator
from pathlib import Path

from tms_wheelkit.report.model import Finding, Report, Skipped
from tms_wheelkit.report.triage import triage
from tms_wheelkit.scan import advice, x86
from tms_wheelkit.scan.build_files import BuildFiles
from tms_wheelkit.scan.build_needs import build_needs
from tms_wheelkit.scan.c.preprocess import Preprocessor
from tms_wheelkit.scan.c.survey import Survey, worth_following
from tms_wheelkit.scan.c.text import CText
from tms_wheelkit.scan.paths import PREPROCESSED, is_aside, language_of
from tms_wheelkit.scan.reach import Fault, Reach
from tms_wheelkit.scan.tree import read_tree
from tms_wheelkit.scan.word_faults import word_faults
from tms_wheelkit.settings.keys import Settings
from tms_wheelkit.settings.sources import with_project_settings

# Code behind one undecided guard is one question, however long it is.
MOST_WARNINGS_PER_GUARD = 5


def scan_source(source: Path, settings: Settings) -> Report:
    tree = read_tree(source)
    if source.is_file() and "pyproject.toml" in tree.texts:
        settings = _with_own_settings(settings, tree.texts["pyproject.toml"])
    build = BuildFiles(tree)
    unread = tree.unread | build.unread
    sources = {path: CText(path, tree.texts[path]) for path in tree.of_kind(*PREPROCESSED)}
    faults = [*word_faults(build.words), *_source_faults(sources, build, unread)]
    findings = (*_findings(faults), *build_needs(tree, build, sources, settings.conda_packages))
    skipped = [
        Skipped(check="source", reason=f"{path} was not scanned: {why}") for path, why in unread.items()
    ]
    if not tree.texts:
        skipped.append(Skipped(check="source", reason=f"{source} holds no source or build file"))
    report = Report(command="scan", findings=findings, skipped=tuple(skipped))
    return triage(report, settings.ignore, strict=settings.strict)


def _with_own_settings(settings: Settings, pyproject: str) -> Settings:
    """An sdist's settings hold, as a directory's do."""
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "pyproject.toml").write_text(pyproject, "utf-8")
        return with_project_settings(settings, Path(folder), temporary=True)


def _source_faults(
    sources: dict[str, CText], build: BuildFiles, unread: dict[str, str]
) -> Iterator[tuple[Fault, Reach]]:
    survey = Survey(sources)
    preprocessor = Preprocessor(survey, build.macro)
    starts = {path: build.source_reach(path) for path in survey.starts(build.names_source)}
    for path, reach in worth_following(starts, survey.active_files(), survey.includers):
        try:
            if reach.possible:
                preprocessor.compile(path, language_of(path), reach)
        except RecursionError:
            unread[path] = "its conditionals or includes are nested too deeply"
    signed = build.has_flag("-fsigned-char")
    for fault, reach in preprocessor.reached.items():
        # The flag does not reach nvcc's own front end.
        if fault.check == "char-signedness" and signed.possible and fault.fatal_in != ("cuda",):
            reach = reach.given(False if signed.certain else None, "the build may pass -fsigned-char")
        if reach.possible:
            yield fault, reach


def _findings(faults: Iterable[tuple[Fault, Reach]]) -> Iterator[Finding]:
    """In the order of the files; for each line, the gravest of each check, and every flag."""
    seen: set[tuple[str, int, str, str]] = set()
    per_guard: Counter[tuple[str, str, str]] = Counter()
    ranked = sorted(
        faults,
        key=lambda pair: (
            pair[0].file,
            pair[0].line,
            -pair[1].level,
            not pair[0].fatal,
            "_m" not in pair[0].subject[:2],
        ),
    )
    for fault, reach in ranked:
        key = (fault.file, fault.line, fault.check, fault.subject if fault.check == "x86-flag" else "")
        if key in seen:
            continue
        seen.add(key)
        per_guard[guard := (fault.file, fault.check, reach.doubt)] += 1
        is_set_apart = is_aside(fault.file) or x86.is_mentioned(fault.file)
        if reach.certain or per_guard[guard] <= (1 if is_set_apart else MOST_WARNINGS_PER_GUARD):
            yield fault._replace(fix=advice.or_translate(fault.fix, fault.subject)).finding(reach)
