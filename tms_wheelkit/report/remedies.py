"""Remedies, which are fixes that a program can carry out, and the text that describes each to the user."""

import shlex
from dataclasses import dataclass
from typing import assert_never

from packaging.version import Version

from tms_wheelkit.report.text import join_names


@dataclass(frozen=True)
class UseVersion:
    """Install this version of a package. It has been checked against the rest of the environment."""

    name: str
    version: Version
    in_place_of: str | None = None  # the package that it replaces, if that has another name
    also_changing: tuple[str, ...] = ()  # listed packages whose versions must change with it
    beside_torch: Version | None = None


@dataclass(frozen=True)
class AddRequirements:
    """Add these requirements to the environment."""

    requirements: tuple[str, ...]


@dataclass(frozen=True)
class RemovePackage:
    """Remove this package from the environment."""

    name: str


@dataclass(frozen=True)
class BuildFromSource:
    """Build the package from its source."""

    name: str
    version: Version | None
    flags: tuple[str, ...]
    has_sdist: bool
    failing: tuple[Version, ...] = ()  # the other versions that were tried
    repository: str | None = None  # the URL to build from, if there is no usable sdist
    has_cuda: bool | None = None  # whether the sdist has CUDA code; None if it was not read
    needs_cuda: bool = False  # a wheel without CUDA would not fix the fault


@dataclass(frozen=True)
class AddFlags:
    """Run the build again with these flags added."""

    flags: tuple[str, ...]


@dataclass(frozen=True)
class InstallSystemPackages:
    """Install these packages with the system's package manager."""

    names: tuple[str, ...]  # the names that Debian and Ubuntu use


@dataclass(frozen=True)
class Reinstall:
    """Install the same version of this package again, to restore its files."""

    name: str
    version: Version


Remedy = (
    UseVersion
    | AddRequirements
    | RemovePackage
    | BuildFromSource
    | AddFlags
    | InstallSystemPackages
    | Reinstall
)


def describe_remedy(remedy: Remedy) -> str:
    """Return the text that tells the user how to apply a remedy."""
    match remedy:
        case UseVersion():
            return _describe_use_version(remedy)
        case AddRequirements(requirements):
            return f"add {join_names(requirements, most=len(requirements))}"
        case RemovePackage(name):
            return f"remove {name}, or install the version of it that this package was built for"
        case BuildFromSource():
            return _describe_build(remedy)
        case AddFlags(flags):
            return f"add {shlex.join(flags)}"
        case InstallSystemPackages(names):
            return shlex.join(["sudo", "apt", "install", *names])
        case Reinstall(name, version):
            return shlex.join(["pip", "install", "--force-reinstall", "--no-deps", f"{name}=={version}"])
        case _:
            assert_never(remedy)


def _describe_use_version(use: UseVersion) -> str:
    """Return the advice to use another version, with what else must change."""
    text = f"use {use.name}=={use.version}"
    if use.in_place_of:
        text += f" in place of {use.in_place_of}"
    if use.also_changing:
        text += f", and let {join_names(use.also_changing)} change with it"
    elif use.beside_torch:
        text += f", beside torch=={use.beside_torch}"
    return text


def git_source(repository: str | None, version: Version | None) -> str:
    """Return the `git+` argument with which `build` fetches a release from its repository.

    The tag is always written as `v1.2.3`, because `build` finds it however the project spells it.
    """
    if not repository:
        return "git+URL@TAG"
    if not version:
        return f"git+{repository}"
    return f"git+{repository}@v{version.public}"


def _describe_build(build: BuildFromSource) -> str:
    """Return the advice to build a package, ending with the command to run."""
    text = ""
    if build.failing:
        verb = "fails" if len(build.failing) == 1 else "fail"
        text = f"{join_names(map(str, build.failing))} {verb} too; "

    sdist_problem = _why_sdist_is_unusable(build)
    if sdist_problem:
        text += f"{sdist_problem}, so build it from its repository"
        source = git_source(build.repository, build.version)
    else:
        notes = {True: " (its sdist has CUDA)", False: " (its sdist has no CUDA)", None: ""}
        text += f"build it{notes[build.has_cuda]}"
        source = f"{build.name}=={build.version}"
    command = shlex.join(["tms-wheelkit", "build", source, *build.flags])
    return f"{text}: {command}"


def _why_sdist_is_unusable(build: BuildFromSource) -> str | None:
    """Return why the package cannot be built from its sdist, or None if it can."""
    if not build.has_sdist:
        return "it has no sdist"
    if build.needs_cuda and build.has_cuda is False:
        return "its sdist has no CUDA"
    if build.repository:
        return "its sdist lacks files"
    return None
