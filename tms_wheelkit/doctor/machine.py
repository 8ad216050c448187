"""All the facts that the checks judge."""

import platform
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from tms_wheelkit.build.container_backend.engine import ENGINES, engine_trouble
from tms_wheelkit.doctor.compiler import Compiler, cpp_compiler, nvcc_host_compiler
from tms_wheelkit.doctor.driver import Driver, find_driver
from tms_wheelkit.doctor.host import Host, real
from tms_wheelkit.doctor.python_environment import PythonEnvironment, find_environment
from tms_wheelkit.doctor.toolkits import Toolkit, find_toolkits, picked_home


@dataclass(frozen=True)
class Machine:
    host: Host
    system: str
    toolkits: tuple[Toolkit, ...]
    picked_home: Path
    picked_by: str
    compiler: Compiler | None
    nvcc_compiler: Compiler | None
    driver: Driver
    engines: Mapping[str, str | None]  # those that are installed, each with why it cannot be used
    python: PythonEnvironment

    @property
    def picked(self) -> Toolkit | None:
        return next((one for one in self.toolkits if real(one.home) == real(self.picked_home)), None)


def examine(host: Host, interpreter: str | None = None) -> Machine:
    python = find_environment(host, interpreter)
    home, picked_by = picked_home(host)
    return Machine(
        host=host,
        system=" ".join(filter(None, (platform.system(), *platform.libc_ver()))),
        toolkits=tuple(find_toolkits(host, python.folders)),
        picked_home=home,
        picked_by=picked_by,
        compiler=cpp_compiler(host),
        nvcc_compiler=nvcc_host_compiler(host),
        driver=find_driver(host),
        engines={name: engine_trouble(name) for name in ENGINES if host.which(name)},
        python=python,
    )
