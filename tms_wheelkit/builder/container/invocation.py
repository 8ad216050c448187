"""Running cibuildwheel for one build, with our steps around the project's own."""

import os
import shlex
import sys
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from tms_wheelkit import process
from tms_wheelkit.builder.container.compilers import CACHE, PAYLOAD
from tms_wheelkit.builder.container.options import identifier
from tms_wheelkit.builder.container.payload import (
    PAYLOAD_IN_PROJECT,
    config_settings,
    network_variables,
)
from tms_wheelkit.builder.container.setup import Setup
from tms_wheelkit.builder.inputs import (
    Attempt,
    default_variables,
    gpu_variables,
    pip_variables,
)
from tms_wheelkit.builder.source.copy import copy_root
from tms_wheelkit.index.config import Sources

_CARRIER = "WHEELKIT_VALUE_"
# With these, cibuildwheel would write log groups and a job summary of its own.
_HIDDEN = ("GITHUB_ACTIONS", "GITHUB_STEP_SUMMARY")
# Set with --env, these add to the image's: without those, no compiler would be found.
_SEARCH_PATHS = ("PATH", "LD_LIBRARY_PATH")
_CACHE_VARIABLES = ("CCACHE_RECACHE", "CCACHE_MAXSIZE", "CCACHE_REMOTE_STORAGE")
_GPU_LISTS = ("TORCH_CUDA_ARCH_LIST", "CUDAARCHS", "WHEELKIT_GPUS")


@dataclass(frozen=True)
class Invocation:
    setup: Setup
    attempt: Attempt
    sources: Sources

    def run(self, output: Path, label: str) -> int:
        """The container gets the option `label`, and is left for the caller to remove."""
        source = self.attempt.source
        # -P: a folder of the project, such as build/, must not hide one of cibuildwheel's modules.
        command: list[str | Path] = [sys.executable, "-P", "-m", "cibuildwheel", source]
        command += ["--only", identifier(self.attempt.job), "--output-dir", output]
        environment = {name: value for name, value in os.environ.items() if name not in _HIDDEN}
        environment |= self._options(label) | self._carriers
        environment["CIBW_CACHE_PATH"] = str(output.with_name("cibuildwheel-cache"))
        environment["CIBW_DEBUG_KEEP_CONTAINER"] = "1"
        return process.stream(
            command, self.attempt.log, env=environment, cwd=copy_root(source), spare_daemons=True
        )

    def _options(self, label: str) -> dict[str, str]:
        setup, project = self.setup, self.setup.project
        create = [*project.create_arguments, label, *(f"--env={name}" for name in self._carriers)]
        if self.sources.offline and not any(word.startswith("--net") for word in create):
            create.append("--network=none")
        engine = f"{setup.engine.name}; disable_host_mount: true; create_args: {shlex.join(create)}"
        prepare = f"python {PAYLOAD}/prepare.py"
        options = {
            f"MANYLINUX_{self.attempt.job.arch.upper()}_IMAGE": setup.facts.image.name,
            "CONTAINER_ENGINE": engine,
            "ENVIRONMENT": self._assignments(),
            "BEFORE_ALL": _in_turn(f"mv {{project}}/{PAYLOAD_IN_PROJECT} {PAYLOAD}", project.before_all),
            "BEFORE_BUILD": _in_turn(f"{prepare} tools", project.before_build, f"{prepare} requirements"),
            "CONFIG_SETTINGS": shlex.join(
                f"{key}={value}"
                for key, values in config_settings(setup, self.attempt).items()
                for value in values
            ),
            "REPAIR_WHEEL_COMMAND": f"python {PAYLOAD}/collect.py {{wheel}} {{dest_dir}}",
            "AUDIT_COMMAND": "",  # it would check a wheel that is not repaired yet
        }
        if self.attempt.division:  # a shard's wheel is made of stubs
            options["TEST_COMMAND"] = ""
        # The _LINUX form of a variable beats every other source of the option. The frontend has none.
        variables = {f"CIBW_{name}_LINUX": value for name, value in options.items()}
        return variables | {"CIBW_BUILD_FRONTEND": self._frontend()}

    def _frontend(self) -> str:
        """The project's frontend, told to use the environment that prepare.py filled."""
        project = self.setup.project
        frontend, arguments = project.frontend, list(project.frontend_arguments)
        # PyTorch's x86_64 image has none. A before-all may install it.
        lacks_uv = not self.setup.facts.has_uv and not project.before_all
        if lacks_uv and (frontend == "build[uv]" or (frontend == "uv" and not arguments)):
            frontend = "build"
        if project.isolated and frontend.startswith("build"):
            arguments += ["--no-isolation", "--skip-dependency-check"]  # --build-requires may break a pin
        elif project.isolated:
            arguments.append("--no-build-isolation")
        return f"{frontend}; args: {shlex.join(arguments)}"

    @cached_property
    def _defaults(self) -> dict[str, str]:
        """Variables that the project's own environment may change."""
        gpus = gpu_variables(self.attempt.job, self.setup.gpus)
        ours = default_variables(self.attempt, str(self.setup.toolkit.home)) | gpus
        network = pip_variables(self.sources, local=False) | network_variables(self.sources)
        # A project that mounts a volume for its own ccache keeps our results there.
        return ours | self.setup.capacity.variables | network | {"CCACHE_DIR": str(CACHE)}

    @cached_property
    def _overrides(self) -> dict[str, str]:
        """Variables that beat the project's."""
        inputs = self.attempt.inputs
        lists = {name: self._defaults[name] for name in _GPU_LISTS}
        jobs = self.setup.capacity.variables if inputs.compilers_at_once else {}
        for_cache = {name: os.environ[name] for name in _CACHE_VARIABLES if name in os.environ}
        # The last is for a ccache of the project's own.
        return lists | jobs | for_cache | inputs.variables | {"CCACHE_DISABLE": "1"}

    @cached_property
    def _carriers(self) -> dict[str, str]:
        """Values reach the container by name: no shell reads them, and no log or process list shows them."""
        values = [*self._defaults.values(), *self._overrides.values()]
        return {f"{_CARRIER}{number}": value for number, value in enumerate(values)}

    def _assignments(self) -> str:
        ours = [
            f'{name}="${name}:${carrier}"' if name in _SEARCH_PATHS else f'{name}="${carrier}"'
            for name, carrier in zip([*self._defaults, *self._overrides], self._carriers, strict=True)
        ]
        # Last where that will do: the folder may hold a python, and cibuildwheel's must come first.
        programs = shlex.quote(f"{self.setup.toolkit.home}/bin")
        path = (
            f'PATH="$PATH":{programs}' if len(self.setup.facts.toolkits) == 1 else f'PATH={programs}:"$PATH"'
        )
        first = len(self._defaults)
        return "\n".join(filter(None, [*ours[:first], path, self.setup.project.environment, *ours[first:]]))


def _in_turn(*commands: str) -> str:
    """Each in a subshell of its own, so that its comments, `cd` and `exit` end with it."""
    return " && ".join(f"(\n{command}\n)" for command in commands if command.strip())
