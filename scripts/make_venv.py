"""Make the development environment: python scripts/make_venv.py FOLDER. It needs nothing but Python."""

import importlib.util
import subprocess
import sys
import venv
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent


def main(folder: Path) -> None:
    if sys.version_info < (3, 11):  # noqa: UP036
        sys.exit("tms-wheelkit needs Python 3.11 or later: name one, as in `make PYTHON=python3.12 demo`")
    # Debian and Ubuntu ship venv without pip unless python3-venv is installed.
    has_ensurepip = importlib.util.find_spec("ensurepip") is not None
    if not has_ensurepip and importlib.util.find_spec("pip") is None:
        sys.exit(
            "this Python has no pip: install it (python3-venv on Debian and Ubuntu), then run make again"
        )
    print(f"Installing tms-wheelkit and its locked dependencies into {folder}", flush=True)
    venv.create(folder, with_pip=has_ensurepip, symlinks=True)
    python = folder / "bin" / "python"
    pip = [python, "-m", "pip"] if has_ensurepip else [sys.executable, "-m", "pip", "--python", python]
    install = [*pip, "--disable-pip-version-check", "install", "--quiet", "--no-deps"]
    for arguments in (
        ["--require-hashes", "-r", ROOT / "requirements-dev.txt"],
        ["--no-build-isolation", "--editable", ROOT],
    ):
        if subprocess.run([*install, *arguments]).returncode:
            sys.exit("pip failed, as it says above: fix that, then run make again")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
