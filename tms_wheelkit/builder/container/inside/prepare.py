"""Runs in the container before the build, in two stages with the project's own before-build between them.

Usage: prepare.py tools|requirements. Only the standard library of Python 3.10 is at hand.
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

HERE = Path(__file__).parent
ATTEMPT = HERE / "attempt"
USUAL_HOME = Path("/usr/local/cuda")
LOADER_PATHS = Path("/etc/ld.so.conf.d")
Plan = dict[str, Any]
# Nothing that the image configures may add to those wheels. The host knows only the Python's minor version.
_AS_THE_HOST_CHOSE = ["--isolated", "--no-index", "--no-deps", "--ignore-requires-python"]
_LAUNCHERS = ("ccache", "sccache", "distcc", "icecc")
_GCC = re.compile(r"(.+-)?(gcc|g\+\+|cc|c\+\+)(-[\d.]+)?")


class SetupError(Exception):
    pass


def programs(names: Iterable[str]) -> list[Path]:
    """The real files behind these names or paths, wherever they are on PATH."""
    found = (shutil.which(name, path=folder) for name in names if name for folder in os.get_exec_path())
    files = dict.fromkeys(Path(path).resolve() for path in found if path)
    return [file for file in files if file.name not in _LAUNCHERS]


def wrap(program: Path, before: str, after: str) -> Path:
    """Put a one-line script in the program's own place, so that no build system can get round it.

    The real program's path goes between the line's two parts. It stays in its folder, to find its own parts.
    """
    real = program.rename(program.with_name(f"{program.name}-real"))
    program.write_text(f"#!/bin/sh\n{before} {shlex.quote(str(real))} {after}\n", "utf-8")
    program.chmod(0o755)
    return real


def put_behind_driver(program: Path, role: str, plan: Plan) -> Path:
    return wrap(program, f"exec {plan['driver']} {role}", '"$0" "$@"')


def prepare_nvcc(plan: Plan) -> None:
    home = Path(os.environ["CUDA_HOME"]).resolve()
    for nvcc in programs([f"{home}/bin/nvcc", os.environ.get("CUDACXX", ""), shutil.which("nvcc") or ""]):
        # The project's environment or before-all may have put another toolkit in front.
        release = re.search(r"release (\d+\.\d+)", output_of(nvcc, "--version"))
        if release and release[1] != plan["cuda"]:
            raise SetupError(f"the build's environment selects {nvcc}: CUDA {release[1]}, not {plan['cuda']}")
        put_behind_driver(nvcc, "nvcc", plan)
    # Many a build looks only here, and an image with several toolkits has it at any one of them.
    if home.is_dir() and (USUAL_HOME.is_symlink() or not USUAL_HOME.exists()):
        USUAL_HOME.unlink(missing_ok=True)
        USUAL_HOME.symlink_to(home)
    # PyTorch's images leave CUDA off the loader's path, and cibuildwheel's tests run before our repair.
    if LOADER_PATHS.is_dir():
        (LOADER_PATHS / "wheelkit-cuda.conf").write_text(f"{home}/lib64\n", "utf-8")
        output_of("/sbin/ldconfig")


def output_of(*command: str | Path) -> str:
    done = subprocess.run(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, check=False)
    return os.fsdecode(done.stdout).strip()


def gcc_drivers() -> list[Path]:
    """The real ones. What stands before them, such as manylinux_2_34's wrapper, may go by its own name."""
    variables = ("CC", "CXX", "CUDAHOSTCXX", "NVCC_CCBIN")
    chosen = (os.environ.get(name) or sysconfig.get_config_var(name) or "" for name in variables)
    words = (word for command in chosen for word in command.split() if not word.startswith("-"))
    found = programs(["gcc", "g++", "cc", "c++", *words])
    return [file for file in found if _GCC.fullmatch(file.name) and file.read_bytes()[:4] == b"\x7fELF"]


def prepare_gcc(plan: Plan) -> None:
    for gcc in gcc_drivers():
        real = put_behind_driver(gcc, "gcc", plan)
        if not (HERE / "gcc").exists():  # for a shard's stubs
            (HERE / "gcc").symlink_to(real)


def check_ccache(plan: Plan) -> None:
    """Turn the compile cache off where ccache cannot run, as on a glibc before 2.28."""
    ccache = HERE / "ccache" / "bin" / "ccache"
    if ccache.exists() and output_of(ccache, "--version").startswith("ccache version"):
        return
    if plan["needs_cache"]:
        raise SetupError(
            "--objects needs ccache, which does not run in this image: use one with glibc 2.28 or later"
        )
    settings = ATTEMPT / "driver" / "settings.json"
    settings.write_text(json.dumps(json.loads(settings.read_bytes()) | {"ccache": ""}))


def bypass_sccache(plan: Plan) -> None:
    """Its key lacks the flags that the driver adds, and it would store stubs. CCACHE_DISABLE sees to ccache."""
    if (sccache := shutil.which("sccache")) and not os.path.lexists(f"{sccache}-real"):
        wrap(Path(sccache), f"{plan['no_cache']} #", "is not used")


def prepare_tools(plan: Plan) -> None:
    check_ccache(plan)
    (ATTEMPT / "packages").symlink_to(sysconfig.get_path("purelib"))
    prepare_nvcc(plan)
    prepare_gcc(plan)
    bypass_sccache(plan)
    (ATTEMPT / "records" / "began").touch()  # what is newer, the build has written
    # For --keep-build. This file stays in the container.
    variables = shlex.join(f"{name}={value}" for name, value in os.environ.items())
    folder = shlex.quote(str(Path(plan["package"]).absolute()))
    script = f'#!/bin/sh\ncd {folder} && exec env {variables} "$@"\n'
    (HERE / "enter").write_text(script, "utf-8", "surrogateescape")
    (HERE / "enter").chmod(0o700)


def install(requirements: Iterable[str], *, from_host: bool = False) -> None:
    wanted = list(requirements)
    if not wanted:
        return
    pip = [sys.executable, "-m", "pip", "install", "--no-compile", "--root-user-action=ignore"]
    source = _AS_THE_HOST_CHOSE if from_host else []
    # Not among the arguments, which every user of the machine can read.
    (HERE / "requirements.txt").write_text("\n".join(wanted), "utf-8")
    done = subprocess.run(
        [*pip, *source, "-r", HERE / "requirements.txt"], stderr=subprocess.PIPE, text=True, check=False
    )
    sys.stderr.write(done.stderr)
    if done.returncode:
        reason = (re.findall(r"^ERROR: (.*)", done.stderr, re.MULTILINE) or ["see pip's output"])[0]
        raise SetupError(f"pip cannot install the build requirements in the container: {reason}")


def backend_requirements(plan: Plan) -> list[str]:
    """What the build backend asks for once it runs, such as cmake and ninja."""
    import build

    # cibuildwheel fills these in for the build itself.
    text = json.dumps(plan["config_settings"]).replace("{project}", "/project")
    settings = json.loads(text.replace("{package}", json.dumps(str(Path.cwd()))[1:-1]))
    try:
        wanted = build.ProjectBuilder(".").get_requires_for_build("wheel", settings)
    except build.BuildException as error:
        raise SetupError(str(error)) from None
    except build.BuildBackendException as error:
        sys.exit(f"{getattr(error.exception, 'traceback', '')}{error}")  # the backend has said why
    # --build-requires and --torch replace these too.
    others = (line for line in wanted if project_named(line) not in plan["users_choice"])
    return sorted(line for line in others if any(build.check_dependency(line)))


def project_named(requirement: str) -> str:
    return re.sub(r"[-_.]+", "-", re.split(r"[^\w.-]", requirement.strip())[0]).lower()


def fix_dates(site_packages: Path, date: int) -> None:
    """For `#pragma once`, gcc takes equal headers for one only if their dates agree, and pip's are the clock's.

    The image's own files stay, since the engine would copy each; and so do modules, whose bytecode names their date.
    """
    began = (ATTEMPT / "packages").lstat().st_mtime
    for file in site_packages.rglob("*"):
        if file.suffix != ".py" and file.lstat().st_mtime >= began:
            os.utime(file, (date, date), follow_symlinks=False)


def prepare_requirements(plan: Plan) -> None:
    install(map(str, sorted(HERE.glob("wheels/*.whl"))), from_host=True)
    shutil.rmtree(HERE / "wheels")  # with torch, gigabytes
    install(plan["requirements"])
    site_packages = Path(sysconfig.get_path("purelib"))
    shutil.copytree(HERE / "site", site_packages, dirs_exist_ok=True)

    def after_installing() -> None:
        """Each step from here on may compile."""
        fix_dates(site_packages, plan["date"])
        bypass_sccache(plan)

    after_installing()
    os.chdir(plan["package"])
    if plan["before_build"]:
        status = subprocess.run(["sh", "-c", plan["before_build"]], check=False).returncode
        if status:
            raise SetupError(f"--before-build ended with exit status {status}")
        after_installing()
    if plan["ask_backend"] and (asked := backend_requirements(plan)):
        install(asked)
        after_installing()
    for ninja in programs(["ninja"]):  # meson calls it with no -j
        wrap(ninja, "exec", '${MAX_JOBS:+-j "$MAX_JOBS"} "$@"')


def main(stage: str) -> None:
    plan = json.loads((HERE / "plan.json").read_text("utf-8"))
    try:
        {"tools": prepare_tools, "requirements": prepare_requirements}[stage](plan)
    except SetupError as error:
        sys.exit(f"SetupError: {error}")


if __name__ == "__main__":
    main(*sys.argv[1:])
