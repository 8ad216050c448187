"""Read a project's own cibuildwheel options for one job, with cibuildwheel's own reader."""

import os
import re
from dataclasses import dataclass, replace
from pathlib import Path

from tms_wheelkit.builder.job import Job
from tms_wheelkit.errors import SettingsError

# The frontend arguments and environment variables that turn build isolation off.
_NO_ISOLATION = {
    "--no-isolation",
    "-n",
    "--no-build-isolation",
    "PIP_NO_BUILD_ISOLATION",
    "UV_NO_BUILD_ISOLATION",
}
# The environment variables that change which packages pip or uv chooses.
_INSTALLER_VARIABLE = re.compile(r"(PIP|UV)_(\w*(INDEX|LINKS|CONSTRAINT|CONFIG_FILE)\w*|PRE)")
_UNSET = "unset"


@dataclass(frozen=True, kw_only=True)
class ProjectOptions:
    """The options in a project's [tool.cibuildwheel] and in the CIBW_ variables, as they apply to one job."""

    image: str | None  # None unless the project names one
    engine: str | None  # None unless the project names another than the default
    create_arguments: tuple[str, ...]  # for the engine's `create` command
    environment: str  # as shell assignments
    variables: frozenset[str]  # the names of the variables that the project sets or passes through
    before_all: str
    before_build: str
    config_settings: dict[str, list[str]]
    frontend: str
    frontend_arguments: tuple[str, ...]
    has_repair_command: bool

    @property
    def isolated(self) -> bool:
        """Whether build isolation is on. If it is off, the project installs its build requirements itself."""
        return _NO_ISOLATION.isdisjoint([*self.frontend_arguments, *self.variables])

    @property
    def configures_installer(self) -> bool:
        """Whether the project gives pip or uv its own indexes or constraints."""
        return any(_INSTALLER_VARIABLE.fullmatch(name) for name in self.variables)


def build_identifier(job: Job) -> str:
    """Return cibuildwheel's name for a job, such as cp312-manylinux_aarch64."""
    return f"{job.python.abi_tag}-manylinux_{job.arch}"


def read_project_options(source: Path, job: Job) -> ProjectOptions:
    """Return the cibuildwheel options of the project in `source`. Raise an error if cibuildwheel refuses them."""
    # Imported here because cibuildwheel takes about 0.2 s to import, and a toolchain build loads this module too.
    from cibuildwheel.errors import FatalError
    from cibuildwheel.options import CommandLineArguments, EnvironmentFormat, Options
    from cibuildwheel.platforms.linux import all_python_configurations

    identifier = build_identifier(job)
    if all(known.identifier != identifier for known in all_python_configurations()):
        raise SettingsError(
            f"cibuildwheel does not build for Python {job.python}",
            fix="use --backend toolchain, or name another --python",
        )
    arguments = replace(CommandLineArguments.defaults(), package_dir=source, only=identifier)
    image_option = f"manylinux-{job.arch}-image"
    try:
        options = Options("linux", arguments, os.environ)
        project = options.build_options(identifier)
        with options.reader.identifier(identifier):
            environment = options.reader.get("environment", option_format=EnvironmentFormat())
            # Hide cibuildwheel's default image, since a project may name that very image.
            options.reader.default_options[image_option] = _UNSET
            image = options.reader.get(image_option, ignore_empty=True)
    except (FatalError, ValueError) as error:
        reason = " ".join(str(error).split()).rstrip(".")
        raise SettingsError(
            f"cibuildwheel refuses the project's options: {reason}",
            fix="correct [tool.cibuildwheel], or the CIBW_ variable",
        ) from None

    default = Options("linux", arguments, {}, defaults=True).build_options(identifier)
    engine = project.container_engine
    config_settings = {}
    for key, value in project.config_settings.items():
        config_settings[key] = [value] if isinstance(value, str) else list(value)
    return ProjectOptions(
        image=None if image == _UNSET else image,
        engine=None if engine.name == default.container_engine.name else engine.name,
        create_arguments=engine.create_args,
        environment=environment,
        variables=frozenset(assignment.name for assignment in project.environment.assignments),
        before_all=project.before_all,
        before_build=project.before_build or "",
        config_settings=config_settings,
        frontend=project.build_frontend.name,
        frontend_arguments=tuple(project.build_frontend.args),
        has_repair_command=project.repair_command not in ("", default.repair_command),
    )
