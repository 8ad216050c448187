"""Prove that a filled directory works by installing and importing its wheels, and make its locked.txt."""

from collections.abc import Iterator, Mapping
from dataclasses import replace

import msgspec
from packaging.requirements import Requirement

from tms_wheelkit import cache, progress
from tms_wheelkit.analysis.requirements import requirement_name
from tms_wheelkit.builder.stack.choices import Choices
from tms_wheelkit.builder.stack.wheelhouse import LOCKED_FILE, Wheelhouse
from tms_wheelkit.index.selection import marker_applies
from tms_wheelkit.index.store import CacheEntry
from tms_wheelkit.loader.distributions import libraries_on_this_machine
from tms_wheelkit.platforms import host_arch
from tms_wheelkit.report.model import Finding, PackageSummary, Report, Skipped
from tms_wheelkit.report.triage import apply_ignore_and_strict
from tms_wheelkit.settings.keys import Settings
from tms_wheelkit.verify.environment.report import EnvironmentChecker


def verify_wheelhouse(
    choices: Choices, wheelhouse: Wheelhouse, hashes: Mapping[str, str], settings: Settings
) -> Report:
    """Run all checks and the real load on the output directory's own files. A pass is cached.

    `hashes` has the SHA-256 of each wheel, by its file name.
    """
    environment = choices.environment
    options = replace(choices.options, load=True)
    host_libraries = libraries_on_this_machine() if environment.platform.arch == host_arch() else None
    cache_entry = CacheEntry(
        cache.section("hints"),
        ["."],  # any change to this package's code can change the result
        (sorted(hashes.items()), environment.platform, replace(options, jobs=None)),
        (sorted(environment.places.items()), environment.problems, sorted(host_libraries or ())),
        sorted(choices.asked.replaced),
        sorted(settings.ignore),
    )
    if cached := cache_entry.read():
        progress.step(f"The same wheels passed on {environment.platform.arch} before")
        return Report(
            command="build",
            packages=msgspec.convert(cached.get("packages", ()), tuple[PackageSummary, ...]),
            system_packages=tuple(cached.get("system_packages", ())),
            findings=tuple(Finding(**fields) for fields in cached["findings"]),
            skipped=tuple(Skipped(**fields) for fields in cached["skipped"]),
        )

    files = {}
    for name, package in environment.packages.items():
        wheel = wheelhouse.folder.absolute() / package.distribution.filename
        files[name] = [(wheel.name, wheel.as_uri(), hashes[wheel.name])]
    from_wheelhouse = replace(environment, installed_from=choices.session.with_files(files))
    report = EnvironmentChecker(from_wheelhouse, options, choices.within_pins).report(())
    if apply_ignore_and_strict(report, settings.ignore, strict=False).ok:
        cache_entry.write(report.to_dict())
    return report


def _requested_extras(choices: Choices) -> dict[str, set[str]]:
    """Return, for each package of the set, the extras that a line or another package asks for."""
    packages = choices.environment.packages
    requirements = [line.requirement for line in choices.wanted.lines]
    for package in packages.values():
        requirements += package.distribution.requires
    extras: dict[str, set[str]] = {name: set() for name in packages}
    for requirement in requirements:
        name = requirement_name(requirement)
        if name in extras:
            extras[name].update(requirement.extras)
    return extras


def unmet_requirements(choices: Choices) -> Iterator[tuple[str, Requirement]]:
    """Yield each requirement that pip would insist on and the set does not meet, after its package's name."""
    environment = choices.environment
    extras = _requested_extras(choices)
    for name, package in environment.packages.items():
        if not package.file:
            continue
        for requirement in environment.session.index.requires(package.file):
            if not marker_applies(requirement, environment.platform, extras[name]):
                continue
            if requirement.url or not is_met(requirement, choices):
                yield name, requirement


def is_met(requirement: Requirement, choices: Choices) -> bool:
    """Return whether the set has a version of the package that a requirement allows."""
    chosen = choices.environment.packages.get(requirement_name(requirement))
    return bool(chosen and requirement.specifier.contains(chosen.distribution.version, prereleases=True))


def install_command(choices: Choices, folder: str) -> list[str]:
    """Return the pip command that installs the set from `folder`, with no network."""
    command = ["pip", "install", "--no-index"]
    if any(unmet_requirements(choices)):
        command.append("--no-deps")
    return [*command, "--find-links", folder, "-r", f"{folder}/{LOCKED_FILE}"]


def locked_text(choices: Choices, hashes: Mapping[str, str]) -> str:
    """Return the text of locked.txt: a pin and a hash for each package. It has no URL, and so no credential."""
    platform = choices.platform
    extras = _requested_extras(choices)
    lines = [
        f"# Written by tms-wheelkit for {platform.arch} and Python {platform.python}. In this directory:",
        f"#   {' '.join(install_command(choices, '.'))}",
    ]
    for name, package in sorted(choices.environment.packages.items()):
        # Older releases of pip treat a package with other extras as one that has no hash.
        brackets = f"[{','.join(sorted(extras[name]))}]" if extras[name] else ""
        wheel = package.distribution
        lines.append(f"{name}{brackets}=={wheel.version} --hash=sha256:{hashes[wheel.filename]}")
    return "\n".join(lines) + "\n"
