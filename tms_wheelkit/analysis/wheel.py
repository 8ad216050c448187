"""The full analysis of one wheel. `verify`, `show`, `trace` and `repair` all start here."""

from collections.abc import Iterator
from functools import cached_property
from typing import ClassVar

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from tms_wheelkit.analysis.alternatives import Alternatives, FileGroups
from tms_wheelkit.analysis.device_code import device_libraries
from tms_wheelkit.analysis.missing_libraries import MissingLibrary, find_missing_libraries
from tms_wheelkit.analysis.options import WheelOptions
from tms_wheelkit.analysis.requirements import NO_EXTRA, requirement_name
from tms_wheelkit.analysis.target import platform_of
from tms_wheelkit.analysis.wheel_files import WheelFiles
from tms_wheelkit.cuda.coverage import DeviceLibraries
from tms_wheelkit.cuda.torch import TORCH
from tms_wheelkit.index.resolve import resolve
from tms_wheelkit.index.selection import marker_applies
from tms_wheelkit.loader.tree import InstalledFile
from tms_wheelkit.session import Session
from tms_wheelkit.wheel.inventory import Inventory

# Users who install torch themselves usually install these with it.
_TORCH_STACK = (TORCH, "torchvision", "torchaudio", "triton", "numpy")


class WheelAnalysis(WheelFiles):
    """A wheel's files, with the conclusions drawn from them: missing libraries, alternatives and GPU support."""

    # Whether the findings are for the wheel's author. False for a package of a user's environment.
    is_for_author: ClassVar[bool] = True

    @cached_property
    def missing_libraries(self) -> list[MissingLibrary]:
        """The libraries that the loader's search does not find, each with a verdict."""
        return find_missing_libraries(self, self.loads)

    @cached_property
    def device_libraries(self) -> DeviceLibraries:
        """The wheel's device code, by file."""
        return device_libraries(self.inventory)

    @cached_property
    def groups(self) -> FileGroups:
        """The groups of files among which the package chooses at run time."""
        return FileGroups(self)

    def alternatives(self, file: InstalledFile) -> Alternatives | None:
        """Return the group, including `file`, of which the package loads only one, or None if the file is in none."""
        return self.groups.of(file)

    @property
    def may_have_large_pages(self) -> bool:
        """Whether the target machine may run a kernel with 64 KiB pages."""
        if self.options.machine:
            return self.options.machine.has_large_pages
        return self.platform.arch == "aarch64"

    def is_supplied_by_target(self, name: str) -> bool:
        """Return whether users' machines supply this library, even if the machine that runs `--load` lacks it."""
        return self.is_system(name)

    def extra_for(self, file: InstalledFile) -> str:
        """Return the first extra that installs every library that a file needs, or NO_EXTRA."""
        load = self.load(file)
        needed_packages = {each.distribution.name for each in load.files if each.distribution}
        # The wheel's Python may preload, from an extra's packages, a library that the search misses.
        preloadable = {step.name for step in load.missing if self.resolved.providers_of(step.name)}
        for extra, resolution in self.resolved.by_extra.items():
            installed = {each.name for each in resolution.installed}
            if needed_packages <= installed and all(
                self.resolved.providers_of(name, extra) for name in preloadable
            ):
                return extra
        return NO_EXTRA

    @property
    def needed_extras(self) -> tuple[str, ...]:
        """The extras that install libraries which the wheel links."""
        if len(self.resolved.by_extra) == 1:
            return ()
        extras = {self.extra_for(file) for file in self.own}
        return tuple(sorted(extras - {NO_EXTRA}))

    def should_report(self, missing: MissingLibrary) -> bool:
        """Return whether a missing library gets a finding. A wheel's author is told about all of them."""
        return True

    def is_installed_by_user(self, module: str) -> bool:
        """Return whether users are meant to install a module themselves, through an extra or with their torch."""
        metadata = self.inventory.metadata
        optional = []
        for requirement in metadata.requires:
            applies_with_extras = marker_applies(requirement, self.platform, metadata.extras)
            if applies_with_extras and not marker_applies(requirement, self.platform):
                optional.append(requirement)
        if self.hints.imports(TORCH) and not self.resolved.always_installs(TORCH):
            if module in _TORCH_STACK:
                return True
            optional.append(Requirement(TORCH))
        others = [each for each in optional if requirement_name(each) != self.inventory.name]
        return any(canonicalize_name(module) in self._modules_installed_by(each) for each in others)

    def _modules_installed_by(self, requirement: Requirement) -> Iterator[str]:
        """Yield the top-level modules that a requirement installs. For an unreadable package, yield its name."""
        resolution = resolve(self.index, [requirement], self.platform, extras=self.inventory.metadata.extras)
        for problem in resolution.problems:
            yield problem.name
        for distribution in resolution.installed:
            layout = self.index.layout(self.index.file_of(distribution))
            for top in layout.top_level_names or [distribution.name]:
                yield canonicalize_name(top.partition(".")[0])


def analyse(inventory: Inventory, options: WheelOptions, session: Session) -> WheelAnalysis | None:
    """Return the analysis of a wheel, or None if the wheel is not for glibc on a supported architecture."""
    platform = platform_of(inventory, options.python)
    if not platform:
        return None
    return WheelAnalysis(inventory, platform, options, session)
