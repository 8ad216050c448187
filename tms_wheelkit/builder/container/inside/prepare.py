"""Prepare the container for the build, in two stages with the project's own before-build between them.

`prepare.py tools` puts the compilers behind the compiler driver. `prepare.py requirements` installs the build
requirements. This runs in the container, so it may use only the standard library of Python 3.10.
"""

import json
import os
import re
import shlex
import shutil
import subprocess
import sys
import sysconfig
from collections.abc import Iterable
from pathlib import Path
from typing import Any

PAYLOAD_DIR = Path(__file__).parent
ATTEMPT_DIR = PAYLOAD_DIR / "attempt"
DEFAULT_CUDA_HOME = Path("/usr/local/cuda")
LOADER_CONFIG_DIR = Path("/etc/ld.so.conf.d")
# With these, pip installs exactly the wheels that the host chose, whatever the image configures. The last is
# needed because the host knows only the minor version of the container's Python.
EXACT_WHEELS_OPTIONS = ["--isolated", "--no-index", "--no-deps", "--ignore-requires-python"]
COMPILER_WRAPPERS = ("ccache", "sccache", "distcc", "icecc")
GCC_NAME = re.compile(r"(.+-)?(gcc|g\+\+|cc|c\+\+)(-[\d.]+)?")
# The contents of plan.json, which `container/payload.py` writes.
PayloadPlan = dict[str, Any]


class SetupError(Exception):
    """Raised when the container cannot be prepared. The host finds the message in the log."""


def find_programs(names: Iterable[str]) -> list[Path]:
    """Return the real file behind each of these names or paths, in every directory of PATH that has it.

    A name that is only a link to a wrapper such as ccache is left out.
    """
    programs = []
    for name in filter(None, names):
        for folder in os.get_exec_path():
            found = shutil.which(name, path=folder)
            if found:
                programs.append(Path(found).resolve())
    return [program for program in dict.fromkeys(programs) if program.name not in COMPILER_WRAPPERS]


def output_of(*command: str | Path) -> str:
    """Run a command, and return its stdout and stderr together, even if it fails."""
    result = subprocess.run(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, check=False)
    return os.fsdecode(result.stdout).strip()


def replace_with_script(program: Path, before: str, after: str) -> Path:
    """Rename a program to NAME-real, and put the shell line `before NAME-real after` in its place.

    No build system can then bypass the script. The real program stays in its directory, from which it finds
    its own tools. Return its new path.
    """
    real_program = program.rename(program.with_name(f"{program.name}-real"))
    program.write_text(f"#!/bin/sh\n{before} {shlex.quote(str(real_program))} {after}\n", "utf-8")
    program.chmod(0o755)
    return real_program


def put_behind_driver(compiler: Path, role: str, plan: PayloadPlan) -> Path:
    """Replace a compiler with a launcher for the compiler driver, and return the real compiler's new path."""
    return replace_with_script(compiler, f"exec {plan['driver_command']} {role}", '"$0" "$@"')


def prepare_nvcc(plan: PayloadPlan) -> None:
    """Put each nvcc that the build may use behind the driver, and make CUDA available at its usual paths."""
    home = Path(os.environ["CUDA_HOME"]).resolve()
    for nvcc in find_programs(
        [f"{home}/bin/nvcc", os.environ.get("CUDACXX", ""), shutil.which("nvcc") or ""]
    ):
        # The project's environment or before-all may have put another toolkit in front.
        release = re.search(r"release (\d+\.\d+)", output_of(nvcc, "--version"))
        if release and release[1] != plan["cuda"]:
            raise SetupError(f"the build's environment selects {nvcc}: CUDA {release[1]}, not {plan['cuda']}")
        put_behind_driver(nvcc, "nvcc", plan)
        cicc = nvcc.parents[1] / "nvvm/bin/cicc"
        if cicc.is_file():
            put_behind_driver(cicc, "nvcc-part", plan)
    # Many builds look only here, and in an image with several toolkits this link may lead to any of them.
    if home.is_dir() and (DEFAULT_CUDA_HOME.is_symlink() or not DEFAULT_CUDA_HOME.exists()):
        DEFAULT_CUDA_HOME.unlink(missing_ok=True)
        DEFAULT_CUDA_HOME.symlink_to(home)
    # PyTorch's images leave CUDA off the loader's path, and cibuildwheel's tests run before the wheel is repaired.
    if LOADER_CONFIG_DIR.is_dir():
        (LOADER_CONFIG_DIR / "wheelkit-cuda.conf").write_text(f"{home}/lib64\n", "utf-8")
        output_of("/sbin/ldconfig")


def find_gcc_programs() -> list[Path]:
    """Return every gcc and g++ binary that the build may use.

    Wrapper scripts, such as manylinux_2_34's, are left out: they call a binary anyway, and may depend on
    their own file name.
    """
    names = ["gcc", "g++", "cc", "c++"]
    for variable in ("CC", "CXX", "CUDAHOSTCXX", "NVCC_CCBIN"):
        command = os.environ.get(variable) or sysconfig.get_config_var(variable) or ""
        names += [word for word in command.split() if not word.startswith("-")]
    programs = [program for program in find_programs(names) if GCC_NAME.fullmatch(program.name)]
    return [program for program in programs if program.read_bytes()[:4] == b"\x7fELF"]


def prepare_gcc(plan: PayloadPlan) -> None:
    """Put each gcc behind the driver, and link the first real one as the compiler for a shard's stubs."""
    stub_compiler = PAYLOAD_DIR / "gcc"
    for gcc in find_gcc_programs():
        real_gcc = put_behind_driver(gcc, "gcc", plan)
        if not stub_compiler.exists():
            stub_compiler.symlink_to(real_gcc)


def disable_cache_if_ccache_fails(plan: PayloadPlan) -> None:
    """Turn the compile cache off if ccache cannot run, as on a glibc before 2.28. With --objects, fail instead."""
    ccache = PAYLOAD_DIR / "ccache" / "bin" / "ccache"
    if ccache.exists() and output_of(ccache, "--version").startswith("ccache version"):
        return
    if plan["needs_cache"]:
        raise SetupError(
            "--objects needs ccache, which does not run in this image: use one with glibc 2.28 or later"
        )
    settings_file = ATTEMPT_DIR / "driver" / "settings.json"
    settings = json.loads(settings_file.read_bytes())
    settings["ccache"] = ""
    settings_file.write_text(json.dumps(settings))


def bypass_sccache(plan: PayloadPlan) -> None:
    """Replace a project's sccache with a script that just runs the compiler.

    sccache's key lacks the flags that the driver adds, and it would store stubs. A project's ccache is turned
    off by CCACHE_DISABLE.
    """
    sccache = shutil.which("sccache")
    if sccache and not os.path.lexists(f"{sccache}-real"):
        replace_with_script(Path(sccache), f"{plan['cache_bypass_script']} #", "is not used")


def write_enter_script(plan: PayloadPlan) -> None:
    """Write the script that restores the build's environment, for --keep-build. It stays in the container."""
    variables = shlex.join(f"{name}={value}" for name, value in os.environ.items())
    package_dir = shlex.quote(str(Path(plan["package_dir"]).absolute()))
    script = PAYLOAD_DIR / "enter"
    script.write_text(
        f'#!/bin/sh\ncd {package_dir} && exec env {variables} "$@"\n', "utf-8", "surrogateescape"
    )
    script.chmod(0o700)


def prepare_tools(plan: PayloadPlan) -> None:
    """Run the first stage: set up the compilers and the compile cache."""
    disable_cache_if_ccache_fails(plan)
    (ATTEMPT_DIR / "packages").symlink_to(sysconfig.get_path("purelib"))
    prepare_nvcc(plan)
    prepare_gcc(plan)
    bypass_sccache(plan)
    # The driver takes any newer file for one that the build wrote.
    (ATTEMPT_DIR / "records" / "began").touch()
    write_enter_script(plan)


def pip_install(requirements: list[str], extra_options: Iterable[str] = ()) -> None:
    """Install requirements with pip. Raise SetupError with pip's first error if that fails."""
    if not requirements:
        return
    # In a file, since a URL may hold a password, and every user of the machine can read a command's arguments.
    requirements_file = PAYLOAD_DIR / "requirements.txt"
    requirements_file.write_text("\n".join(requirements), "utf-8")
    command = [sys.executable, "-m", "pip", "install", "--no-compile", "--root-user-action=ignore"]
    command += [*extra_options, "-r", str(requirements_file)]
    result = subprocess.run(command, stderr=subprocess.PIPE, text=True, check=False)
    sys.stderr.write(result.stderr)
    if result.returncode:
        first_error = re.search(r"^ERROR: (.*)", result.stderr, re.MULTILINE)
        reason = first_error[1] if first_error else "see pip's output"
        raise SetupError(f"pip cannot install the build requirements in the container: {reason}")


def missing_backend_requirements(plan: PayloadPlan) -> list[str]:
    """Ask the build backend what else it requires, such as cmake and ninja, and return what is not installed."""
    import build  # here, since it is not in the standard library: manylinux's Pythons come with it

    # cibuildwheel fills in these placeholders for the build itself, so they are filled in here too.
    text = json.dumps(plan["config_settings"]).replace("{project}", "/project")
    config_settings = json.loads(text.replace("{package}", json.dumps(str(Path.cwd()))[1:-1]))
    try:
        requirements = build.ProjectBuilder(".").get_requires_for_build("wheel", config_settings)
    except build.BuildException as error:
        raise SetupError(str(error)) from None
    except build.BuildBackendException as error:
        sys.exit(f"{getattr(error.exception, 'traceback', '')}{error}")  # the backend has printed the cause

    missing = []
    for requirement in requirements:
        # --build-requires and --torch override the backend's requirements too.
        if package_name(requirement) in plan["overridden_packages"]:
            continue
        if any(build.check_dependency(requirement)):
            missing.append(requirement)
    return sorted(missing)


def package_name(requirement: str) -> str:
    """Return the normalized name of the package that a requirement asks for."""
    name = re.split(r"[^\w.-]", requirement.strip())[0]
    return re.sub(r"[-_.]+", "-", name).lower()


def set_dates_of_installed_files(site_packages: Path, date: int) -> None:
    """Give one fixed date to the files that were installed for this build.

    For `#pragma once`, gcc takes two equal headers for the same only if their dates agree, and pip dates each
    file by the clock. The image's own files are left alone, since the engine would copy each one. So are
    modules, whose bytecode records their date.
    """
    build_start = (ATTEMPT_DIR / "packages").lstat().st_mtime
    for file in site_packages.rglob("*"):
        if file.suffix != ".py" and file.lstat().st_mtime >= build_start:
            os.utime(file, (date, date), follow_symlinks=False)


def prepare_requirements(plan: PayloadPlan) -> None:
    """Run the second stage: install the build requirements and the hooks, and run --before-build."""
    wheels = [str(wheel) for wheel in sorted(PAYLOAD_DIR.glob("wheels/*.whl"))]
    pip_install(wheels, EXACT_WHEELS_OPTIONS)
    shutil.rmtree(PAYLOAD_DIR / "wheels")  # with torch, these take gigabytes
    pip_install(plan["unresolved_requirements"])
    site_packages = Path(sysconfig.get_path("purelib"))
    shutil.copytree(PAYLOAD_DIR / "site", site_packages, dirs_exist_ok=True)

    def after_installing() -> None:
        """Make newly installed packages safe to compile with, since each later step may compile."""
        set_dates_of_installed_files(site_packages, plan["date"])
        bypass_sccache(plan)

    after_installing()
    os.chdir(plan["package_dir"])
    if plan["before_build"]:
        status = subprocess.run(["sh", "-c", plan["before_build"]], check=False).returncode
        if status:
            raise SetupError(f"--before-build ended with exit status {status}")
        after_installing()
    missing = missing_backend_requirements(plan) if plan["ask_backend"] else []
    if missing and plan["host_chooses"]:  # it reads this record, and starts again with their wheels
        with (ATTEMPT_DIR / "records" / "outcomes").open("a", encoding="utf-8") as record:
            record.writelines(f"requested {requirement}\n" for requirement in missing)
        raise SetupError(f"the build backend also requires {', '.join(missing)}")
    if missing:
        pip_install(missing)
        after_installing()
    for ninja in find_programs(["ninja"]):  # Meson calls it with no -j
        replace_with_script(ninja, "exec", '${MAX_JOBS:+-j "$MAX_JOBS"} "$@"')


def main(stage: str) -> None:
    """Run the stage "tools" or "requirements"."""
    plan = json.loads((PAYLOAD_DIR / "plan.json").read_text("utf-8"))
    stages = {"tools": prepare_tools, "requirements": prepare_requirements}
    try:
        stages[stage](plan)
    except SetupError as error:
        sys.exit(f"SetupError: {error}")


if __name__ == "__main__":
    main(*sys.argv[1:])
