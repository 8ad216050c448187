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
USUAL_HOME = Path("/usr/local/cuda")
Plan = dict[str, Any]
# Nothing that the image configures may add to those wheels. The host knows only the Python's minor version.
_AS_THE_HOST_CHOSE = ["--isolated", "--no-index", "--no-deps", "--ignore-requires-python"]
# cibuildwheel refuses a pure wheel by its name, so it has another until collect.py gets it.
_HIDE_PURE_WHEEL = """
import atexit, os

@atexit.register
def rename(folder="/tmp/cibuildwheel/built_wheel"):
    for name in os.listdir(folder) if os.path.isdir(folder) else []:
        if name.endswith("-none-any.whl"):
            os.rename(f"{folder}/{name}", f"{folder}/{name[:-len('any.whl')]}pure.whl")
"""
_LAUNCHERS = ("ccache", "sccache", "distcc", "icecc")


class SetupError(Exception):
    pass


def programs(names: Iterable[str]) -> list[Path]:
    """The real files behind these names or paths, wherever they are on PATH."""
    found = (shutil.which(name, path=folder) for name in names if name for folder in os.get_exec_path())
    files = dict.fromkeys(Path(path).resolve() for path in found if path)
    return [file for file in files if file.name not in _LAUNCHERS]


def wrap(program: Path, before: str, after: str) -> None:
    """Put a script in the program's own place, so that no build system can get round it.

    The real program's path goes between the script's two parts. It stays in its folder, to find its parts.
    """
    real = program.rename(program.with_name(f"{program.name}-real"))
    program.write_text(before + shlex.quote(str(real)) + after, "utf-8")
    program.chmod(0o755)


def prepare_nvcc(plan: Plan) -> None:
    home = Path(os.environ["CUDA_HOME"]).resolve()
    for nvcc in programs([f"{home}/bin/nvcc", os.environ.get("CUDACXX", ""), shutil.which("nvcc") or ""]):
        # The project's environment or before-all may have put another toolkit in front.
        said = subprocess.run([nvcc, "--version"], capture_output=True, text=True, check=False).stdout
        release = re.search(r"release (\d+\.\d+)", said)
        if release and release[1] != plan["cuda"]:
            raise SetupError(f"the build's environment selects {nvcc}: CUDA {release[1]}, not {plan['cuda']}")
        wrap(nvcc, *plan["nvcc_wrapper"])
    # Many a build looks only here, and an image with several toolkits has it at any one of them.
    if home.is_dir() and (USUAL_HOME.is_symlink() or not USUAL_HOME.exists()):
        USUAL_HOME.unlink(missing_ok=True)
        USUAL_HOME.symlink_to(home)


def prepare_tools(plan: Plan) -> None:
    prepare_nvcc(plan)
    if plan["compiler_flags"]:
        chosen = (os.environ.get(name) or sysconfig.get_config_var(name) or "" for name in ("CC", "CXX"))
        words = (word for command in chosen for word in command.split() if not word.startswith("-"))
        flags = shlex.join(plan["compiler_flags"])
        for compiler in programs(["gcc", "g++", "cc", "c++", *words]):
            # Linker flags would turn a question such as `gcc -v` into a link.
            adding = f'case " $* " in *" -o"* | *" -c "*) set -- "$@" {flags};; esac'
            wrap(compiler, f"#!/bin/sh\n{adding}\nexec ", ' "$@"\n')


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
    return sorted(line for line in wanted if any(build.check_dependency(line)))


def prepare_requirements(plan: Plan) -> None:
    install(map(str, sorted(HERE.glob("wheels/*.whl"))), from_host=True)
    install(plan["requirements"])
    site_packages = Path(sysconfig.get_path("purelib"))
    shutil.copytree(HERE / "site", site_packages, dirs_exist_ok=True)
    (site_packages / "_wheelkit_pure.py").write_text(_HIDE_PURE_WHEEL)
    (site_packages / "_wheelkit_pure.pth").write_text("import _wheelkit_pure\n")
    os.chdir(plan["package"])
    if plan["before_build"]:
        status = subprocess.run(["sh", "-c", plan["before_build"]], check=False).returncode
        if status:
            raise SetupError(f"--before-build ended with exit status {status}")
    if plan["ask_backend"]:
        install(backend_requirements(plan))
    for ninja in programs(["ninja"]):  # meson calls it with no -j
        wrap(ninja, "#!/bin/sh\nexec ", ' ${MAX_JOBS:+-j "$MAX_JOBS"} "$@"\n')


def main(stage: str) -> None:
    plan = json.loads((HERE / "plan.json").read_text("utf-8"))
    try:
        {"tools": prepare_tools, "requirements": prepare_requirements}[stage](plan)
    except SetupError as error:
        sys.exit(f"SetupError: {error}")


if __name__ == "__main__":
    main(*sys.argv[1:])
