"""A project's own cibuildwheel options, as cibuildwheel itself reads them for one build."""

import os
import re
from dataclasses import dataclass, replace
from pathlib import Path

from tms_wheelkit.builder.job import Job
from tms_wheelkit.errors import SettingsError

_NO_ISOLATION = {"--no-isolation", "-n", "--no-build-isolation"}
_NO_ISOLATION |= {"PIP_NO_BUILD_ISOLATION", "UV_NO_BUILD_ISOLATION"}
_INSTALLER_SOURCE = re.compile(r"(PIP|UV)_(\w*(INDEX|LINKS|CONSTRAINT|CONFIG_FILE)\w*|PRE)")
_UNSET = "unset"


@dataclass(frozen=True, kw_only=True)
class ProjectOptions:
    image: str | None  # None unless the project names one
    engine: str | None
    create_arguments: tuple[str, ...]
    environment: str  # shell assignments
    variables: frozenset[str]  # the names that it sets or passes through
    before_all: str
    before_build: str
    config_settings: dict[str, tuple[str, ...]]
    frontend: str
    frontend_arguments: tuple[str, ...]
    has_repair_command: bool

    @property
    def isolated(self) -> bool:
        """False where the project installs its build requirements itself."""
        return _NO_ISOLATION.isdisjoint([*self.frontend_arguments, *self.variables])

    @property
    def configures_installer(self) -> bool:
        return any(map(_INSTALLER_SOURCE.fullmatch, self.variables))


def identifier(job: Job) -> str:
    return f"{job.python.abi_tag}-manylinux_{job.arch}"


def read_project_options(source: Path, job: Job) -> ProjectOptions:
    from cibuildwheel import errors, options
    from cibuildwheel.platforms import linux

    if all(known.identifier != identifier(job) for known in linux.all_python_configurations()):
        raise SettingsError(
            f"cibuildwheel does not build for Python {job.python}",
            fix="use --backend toolchain, or name another --python",
        )
    arguments = replace(options.CommandLineArguments.defaults(), package_dir=source, only=identifier(job))
    image_option = f"manylinux-{job.arch}-image"
    try:
        reader = options.Options("linux", arguments, os.environ)
        own = reader.build_options(identifier(job))
        with reader.reader.identifier(identifier(job)):
            environment = reader.reader.get("environment", option_format=options.EnvironmentFormat())
            # A project may name the very image that is cibuildwheel's default.
            reader.reader.default_options[image_option] = _UNSET
            image = reader.reader.get(image_option, ignore_empty=True)
    except (errors.FatalError, ValueError) as error:
        raise SettingsError(
            f"cibuildwheel refuses the project's options: {' '.join(str(error).split()).rstrip('.')}",
            fix="correct [tool.cibuildwheel], or the CIBW_ variable",
        ) from None
    default = options.Options("linux", arguments, {}, defaults=True).build_options(identifier(job))
    engine = own.container_engine
    return ProjectOptions(
        image=None if image == _UNSET else image,
        engine=None if engine.name == default.container_engine.name else engine.name,
        create_arguments=engine.create_args,
        environment=environment,
        variables=frozenset(assignment.name for assignment in own.environment.assignments),
        before_all=own.before_all,
        before_build=own.before_build or "",
        config_settings={
            key: (value,) if isinstance(value, str) else tuple(value)
            for key, value in own.config_settings.items()
        },
        frontend=own.build_frontend.name,
        frontend_arguments=tuple(own.build_frontend.args),
        has_repair_command=own.repair_command not in ("", default.repair_command),
    )
