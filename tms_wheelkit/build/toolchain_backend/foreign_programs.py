"""Letting a build's shells, make and ninja run a program that was just compiled for the target."""

import json
from pathlib import Path

from tms_wheelkit import process
from tms_wheelkit.build.toolchain_backend.wrappers import packaged_text
from tms_wheelkit.platforms import ARCHES
from tms_wheelkit.settings.keys import Settings
from tms_wheelkit.toolchain import conda
from tms_wheelkit.toolchain.compilers import Compilers, provision_compilers
from tms_wheelkit.toolchain.host import clean_environment

_LIBRARY = "libwheelkit-run-foreign.so"


def preload_variables(target: Compilers, settings: Settings) -> dict[str, str]:
    """The library is named without a path, so that the host's loader and the target's each find their own."""
    source = packaged_text("run_foreign.c")

    def fill(folder: Path) -> None:
        (folder / "run_foreign.c").write_text(source)
        definitions = (
            f"-DMACHINE=EM_{target.arch.upper()}",
            f"-DRUNNER={json.dumps(target.run_prefix[0], ensure_ascii=False)}",
        )
        for arch in ARCHES:
            (folder / arch).mkdir()
            command = (provision_compilers(arch, settings).cc, "-O2", "-shared", "-fPIC", *definitions)
            process.run(
                [*command, "run_foreign.c", "-ldl", "-o", f"{arch}/{_LIBRARY}"],
                cwd=folder,
                env=clean_environment(),
                fix="run tms-wheelkit cache clean, and try again",
            )

    folder = conda.cached_part("run-foreign", (source, target), fill)
    return {"LD_PRELOAD": _LIBRARY, "LD_LIBRARY_PATH": ":".join(str(folder / arch) for arch in ARCHES)}
