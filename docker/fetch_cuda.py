"""Lay out a CUDA toolkit for this architecture. Usage: fetch_cuda.py FOLDER VERSION all|none|"PACKAGE ..." """

import sys
from pathlib import Path

from tms_wheelkit.builder.container.image import write_toolkit
from tms_wheelkit.cuda import catalogue
from tms_wheelkit.cuda.versions import CudaVersion
from tms_wheelkit.errors import WheelkitError
from tms_wheelkit.index.toolkit import toolkit_release
from tms_wheelkit.platforms import host_arch
from tms_wheelkit.session import open_session
from tms_wheelkit.settings.keys import Settings


def every_library(cuda: CudaVersion) -> list[str]:
    with open_session(Settings()) as session:
        index = session.index
        release = toolkit_release(index, cuda, host_arch())
    packages = filter(None, map(catalogue.package_named, release.pins))
    return [package.name for package in packages if package.link_names]


def main(folder: str, version: str, libraries: str) -> None:
    cuda = CudaVersion.parse(version)
    names = every_library(cuda) if libraries == "all" else [] if libraries == "none" else libraries.split()
    with open_session(Settings()) as session:
        write_toolkit(Path(folder), host_arch(), cuda, session, names)


if __name__ == "__main__":
    try:
        main(*sys.argv[1:])
    except WheelkitError as error:
        sys.exit(f"error: {error}")
