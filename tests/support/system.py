"""The system packages that the tests need. `make test` runs this first."""

import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import filelock

_IS_ROOT = os.geteuid() == 0
_NEEDED = {
    "git": "/usr/bin/git",
    "strace": "/usr/bin/strace",
    "podman": "/usr/bin/podman",
    "runc": "/usr/sbin/runc",
    "mmdebstrap": "/usr/bin/mmdebstrap",
    "debian-archive-keyring": "/usr/share/keyrings/debian-archive-keyring.gpg",
    **({} if _IS_ROOT else {"uidmap": "/usr/bin/newuidmap"}),
}


def missing_packages(needed=_NEEDED):
    return [
        name for name, file in needed.items() if not (Path(file).exists() or shutil.which(Path(file).name))
    ]


def install_missing(needed=_NEEDED):
    with filelock.FileLock(Path(tempfile.gettempdir(), f"wheelkit-install-{os.geteuid()}.lock")):
        if not (missing := missing_packages(needed)):
            return
        if not shutil.which("apt-get") or not (_IS_ROOT or shutil.which("sudo")):
            raise RuntimeError(
                f"some tests need these packages, which cannot be installed from here: {', '.join(missing)}"
            )
        print(f"Installing {', '.join(missing)} with apt-get, for the tests", file=sys.stderr, flush=True)
        apt = [*([] if _IS_ROOT else ["sudo"]), "env", "DEBIAN_FRONTEND=noninteractive", "apt-get", "-qq"]
        subprocess.run([*apt, "update"], capture_output=True)  # it fails for any one source that is down
        options = ["--yes", "--no-install-recommends", "-o", "DPkg::Lock::Timeout=300"]
        subprocess.run([*apt, "install", *options, *missing], stdout=subprocess.DEVNULL, check=True)


if __name__ == "__main__":
    try:
        install_missing()
    except (RuntimeError, subprocess.CalledProcessError) as error:
        sys.exit(str(error))
