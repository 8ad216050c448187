"""Create an attempt's virtual environment, and install the build requirements into it."""

from collections.abc import Sequence
from pathlib import Path

from packaging.requirements import Requirement

from tms_wheelkit import progress, urls
from tms_wheelkit.analysis.requirements import requirement_name
from tms_wheelkit.builder.hooks import write_startup_hook
from tms_wheelkit.builder.inputs import BuildAttempt
from tms_wheelkit.builder.requirement_wheels import RequirementWheels
from tms_wheelkit.builder.requirements import (
    FIX_PIN_ANOTHER_VERSION,
    check_installed_torch,
    resolve_build_requirements,
)
from tms_wheelkit.errors import SettingsError
from tms_wheelkit.index.model import IndexFile, Platform
from tms_wheelkit.platforms import host_arch
from tms_wheelkit.runtime.host import host_glibc
from tms_wheelkit.runtime.python import provision_python
from tms_wheelkit.runtime.venv import create_venv
from tms_wheelkit.session import Session

# These packages only carry a program. A cross build gets this machine's wheel of each, which runs natively.
_HOST_PROGRAMS = ("cmake", "ninja", "patchelf", "swig")


class BuildEnvironment:
    """The virtual environment of one attempt. Nothing else uses it, so the project may change it."""

    def __init__(self, attempt: BuildAttempt, session: Session) -> None:
        """Install the target's Python if needed, and create a virtual environment with the start-up hook."""
        self._job = attempt.job
        self._session = session
        self._target = provision_python(self._job.arch, self._job.python, session)
        self._requirements: set[Requirement] = set()  # all that `install` has had to install
        self._installed: dict[IndexFile, Path] = {}  # each wheel, with its unpacked copy in the cache
        self._wheels = RequirementWheels(attempt, self._target.glibc, session)
        self.venv = create_venv(attempt.folder / "environment", self._target, session)
        write_startup_hook(self.venv.site_packages)

    @property
    def unpacked_wheels(self) -> list[Path]:
        """The directories in the cache that hold an unchanged copy of each installed wheel."""
        return list(self._installed.values())

    def install(self, requirements: Sequence[Requirement]) -> bool:
        """Install the requirements that are not yet met, and return whether there were any.

        A package that a before-build command installed is kept if it meets the requirement.
        """
        missing = [requirement for requirement in requirements if not self._is_met(requirement)]
        if not missing:
            return False
        progress.step(f"Installing the build requirements: {urls.redacted(', '.join(map(str, missing)))}")
        self._requirements.update(missing)

        is_cross = bool(self._target.system)
        for_host, for_target = [], []
        for requirement in sorted(self._requirements, key=str):
            if is_cross and requirement_name(requirement) in _HOST_PROGRAMS:
                for_host.append(requirement)
            else:
                for_target.append(requirement)
        self._install_wheels(self._wheels.resolve(for_target))
        if is_cross:
            self._install_for_host(for_host)
        check_installed_torch(self.venv.site_packages, self._job)
        return True

    def _is_met(self, requirement: Requirement) -> bool:
        """Return whether a requirement was installed earlier, or an installed version satisfies it."""
        if requirement in self._requirements:
            return True
        version = self.venv.versions().get(requirement_name(requirement))
        if version is None or requirement.extras or requirement.url:
            return False
        return requirement.specifier.contains(version, prereleases=True)

    def _install_for_host(self, programs: Sequence[Requirement]) -> None:
        """Install this machine's wheels of programs such as cmake and ninja.

        Where another requirement has brought in the target's wheel of one, the same version replaces it.
        """
        requirements = list(programs)
        named = set(map(requirement_name, programs))
        versions = self.venv.versions()
        for name in _HOST_PROGRAMS:
            if name in versions and name not in named:
                requirements.append(Requirement(f"{name}=={versions[name]}"))

        platform = Platform(host_arch(), self._job.python, host_glibc())
        chosen = resolve_build_requirements(requirements, self._job, platform, self._session.index)
        wheels = [file for file in chosen.wheels if file.name in _HOST_PROGRAMS]
        without_wheel = chosen.names - {file.name for file in wheels}
        if without_wheel:
            raise SettingsError(
                f"the build needs a wheel of {min(without_wheel)} for this machine",
                fix=FIX_PIN_ANOTHER_VERSION,
            )
        self._install_wheels(wheels)

    def _install_wheels(self, wheels: Sequence[IndexFile]) -> None:
        """Install the wheels that are not yet installed, each in place of any other wheel of its package."""
        new = [file for file in wheels if file not in self._installed]
        new_names = {file.name for file in new}
        self._installed = {file: copy for file, copy in self._installed.items() if file.name not in new_names}
        self._installed.update(zip(new, self.venv.add(new), strict=True))
