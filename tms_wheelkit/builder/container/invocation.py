"""Run cibuildwheel for one attempt, with the payload's scripts around the project's own commands."""

import os
import shlex
import sys
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from tms_wheelkit import process
from tms_wheelkit.builder.container.options import build_identifier
from tms_wheelkit.builder.container.payload import (
    CCACHE_DIR,
    PAYLOAD_DIR,
    PAYLOAD_IN_PROJECT,
    merged_config_settings,
    network_variables,
)
from tms_wheelkit.builder.container.setup import ContainerSetup
from tms_wheelkit.builder.inputs import BuildAttempt, default_variables, gpu_variables, pip_variables
from tms_wheelkit.builder.source.copy import copy_root
from tms_wheelkit.index.config import IndexSources

_CARRIER_PREFIX = "WHEELKIT_VALUE_"
# With these, cibuildwheel would write log groups and a job summary of its own.
_HIDDEN_VARIABLES = ("GITHUB_ACTIONS", "GITHUB_STEP_SUMMARY")
# A value that --env gives to one of these is appended to the image's value. Otherwise no compiler would be found.
_SEARCH_PATH_VARIABLES = ("PATH", "LD_LIBRARY_PATH")
_CCACHE_VARIABLES = ("CCACHE_RECACHE", "CCACHE_MAXSIZE", "CCACHE_REMOTE_STORAGE")
_GPU_LIST_VARIABLES = ("TORCH_CUDA_ARCH_LIST", "CUDAARCHS", "WHEELKIT_GPUS")


@dataclass(frozen=True)
class CibuildwheelCommand:
    """The command line and the CIBW_ options with which cibuildwheel builds one attempt."""

    setup: ContainerSetup
    attempt: BuildAttempt
    sources: IndexSources

    def run(self, output_dir: Path, label_option: str) -> int:
        """Run cibuildwheel, and return its exit status.

        The container is created with `label_option`, and is left for the caller to remove.
        """
        source = self.attempt.project_copy
        # With -P, a directory of the project, such as build/, cannot hide a module that cibuildwheel imports.
        command: list[str | Path] = [sys.executable, "-P", "-m", "cibuildwheel", source]
        command += ["--only", build_identifier(self.attempt.job), "--output-dir", output_dir]
        environment = {name: value for name, value in os.environ.items() if name not in _HIDDEN_VARIABLES}
        environment |= self._option_variables(label_option)
        environment |= self._carriers
        environment["CIBW_CACHE_PATH"] = str(output_dir.with_name("cibuildwheel-cache"))
        environment["CIBW_DEBUG_KEEP_CONTAINER"] = "1"
        return process.stream(
            command, self.attempt.log, env=environment, cwd=copy_root(source), spare_daemons=True
        )

    def _option_variables(self, label_option: str) -> dict[str, str]:
        """Return the CIBW_ variables that override the project's options."""
        project = self.setup.project
        move_payload = f"mv {{project}}/{PAYLOAD_IN_PROJECT} {PAYLOAD_DIR}"
        prepare = f"python {PAYLOAD_DIR}/prepare.py"
        config_settings = []
        for key, values in merged_config_settings(self.setup, self.attempt).items():
            config_settings += [f"{key}={value}" for value in values]
        options = {
            f"MANYLINUX_{self.attempt.job.arch.upper()}_IMAGE": self.setup.facts.image.name,
            "CONTAINER_ENGINE": self._engine_option(label_option),
            "ENVIRONMENT": self._environment_option(),
            "BEFORE_ALL": _chain_commands(move_payload, project.before_all),
            "BEFORE_BUILD": _chain_commands(
                f"{prepare} tools", project.before_build, f"{prepare} requirements"
            ),
            "CONFIG_SETTINGS": shlex.join(config_settings),
            "REPAIR_WHEEL_COMMAND": f"python {PAYLOAD_DIR}/collect.py {{wheel}} {{dest_dir}}",
            "AUDIT_COMMAND": "",  # it would check a wheel that is not repaired yet
        }
        if self.attempt.stub_plan:  # a shard's wheel is made of stubs
            options["TEST_COMMAND"] = ""
        # The _LINUX form of a variable overrides every other source of the option. The frontend has no such form.
        variables = {f"CIBW_{name}_LINUX": value for name, value in options.items()}
        variables["CIBW_BUILD_FRONTEND"] = self._frontend_option()
        return variables

    def _engine_option(self, label_option: str) -> str:
        """Return cibuildwheel's container-engine option, with the arguments for creating the container."""
        arguments = [*self.setup.project.create_arguments, label_option]
        arguments += [f"--env={name}" for name in self._carriers]
        if self.sources.offline and not any(word.startswith("--net") for word in arguments):
            arguments.append("--network=none")
        return f"{self.setup.engine.name}; disable_host_mount: true; create_args: {shlex.join(arguments)}"

    def _frontend_option(self) -> str:
        """Return the project's build-frontend option, changed to use the environment that prepare.py filled."""
        project = self.setup.project
        frontend = project.frontend
        arguments = list(project.frontend_arguments)
        # PyTorch's x86_64 image has no uv, though a before-all may install it.
        lacks_uv = not self.setup.facts.has_uv and not project.before_all
        can_do_without_uv = frontend == "build[uv]" or (frontend == "uv" and not arguments)
        if lacks_uv and can_do_without_uv:
            frontend = "build"
        if project.isolated and frontend.startswith("build"):
            arguments += ["--no-isolation", "--skip-dependency-check"]  # --build-requires may break a pin
        elif project.isolated:
            arguments.append("--no-build-isolation")
        return f"{frontend}; args: {shlex.join(arguments)}"

    def _environment_option(self) -> str:
        """Return cibuildwheel's environment option: the defaults, the project's assignments, then the overrides."""
        assignments = []
        for name, carrier in zip([*self._defaults, *self._overrides], self._carriers, strict=True):
            if name in _SEARCH_PATH_VARIABLES:
                assignments.append(f'{name}="${name}:${carrier}"')
            else:
                assignments.append(f'{name}="${carrier}"')
        defaults = assignments[: len(self._defaults)]
        overrides = assignments[len(self._defaults) :]

        # The toolkit's directory may hold a python, and cibuildwheel's must be found first. So it goes last on
        # PATH, unless it has to come before another toolkit.
        cuda_bin = shlex.quote(f"{self.setup.toolkit.home}/bin")
        if len(self.setup.facts.toolkits) == 1:
            defaults.append(f'PATH="$PATH":{cuda_bin}')
        else:
            defaults.append(f'PATH={cuda_bin}:"$PATH"')
        lines = [*defaults, self.setup.project.environment, *overrides]
        return "\n".join(line for line in lines if line)

    @cached_property
    def _defaults(self) -> dict[str, str]:
        """The build's variables that the project's own environment option may change."""
        return {
            **default_variables(self.attempt, str(self.setup.toolkit.home)),
            **gpu_variables(self.attempt.job, self.setup.gpus),
            **self.setup.capacity.variables,
            **pip_variables(self.sources, local=False),
            **network_variables(self.sources),
            # A project that sets this to a mounted volume, for its own ccache, gets the driver's results there.
            "CCACHE_DIR": str(CCACHE_DIR),
        }

    @cached_property
    def _overrides(self) -> dict[str, str]:
        """The build's variables that override the project's own environment option."""
        inputs = self.attempt.inputs
        variables = {name: self._defaults[name] for name in _GPU_LIST_VARIABLES}
        if inputs.compilers_at_once:
            variables |= self.setup.capacity.variables
        variables |= {name: os.environ[name] for name in _CCACHE_VARIABLES if name in os.environ}
        variables |= inputs.variables
        variables["CCACHE_DISABLE"] = "1"  # for a project's own ccache
        return variables

    @cached_property
    def _carriers(self) -> dict[str, str]:
        """Numbered variables that carry the values of the defaults and the overrides into the container.

        The options mention only these names, so no shell parses a value, and no log or process list shows one.
        """
        values = [*self._defaults.values(), *self._overrides.values()]
        return {f"{_CARRIER_PREFIX}{number}": value for number, value in enumerate(values)}


def _chain_commands(*commands: str) -> str:
    """Join shell commands with &&. Each runs in a subshell, so that its comments, `cd` and `exit` end with it."""
    return " && ".join(f"(\n{command}\n)" for command in commands if command.strip())
