"""Projects with several files that no earlier run has compiled, and machines that share no compile results."""

import os
import shutil

from tests.support.projects import MODULE, build, write_files
from tests.support.toolchain_builds import PROJECTS
from tms_wheelkit import cache

_SETUP = """
import glob, os
from setuptools import Extension, setup
{prelude}
setup(name={name!r}, version="1", ext_modules=[Extension("_C", sorted(glob.glob("*.c")))])
"""


def salt():
    return f"salt_{os.urandom(8).hex()}"


def many_files(folder, count=4, prelude=""):
    """A setuptools project of `count` C files and a module. Its name is new too, so nothing is known of it."""
    files = {f"part{number}.c": f"int {salt()} = {number};" for number in range(count)}
    setup = _SETUP.format(prelude=prelude, name=salt())
    return write_files(folder, files | {"module.c": f"int {salt()};{MODULE}", "setup.py": setup})


def copy_of(name, folder):
    return shutil.copytree(PROJECTS / name, folder)


def build_elsewhere(project, *arguments, output, exit_code=0, env=None):
    """As on a machine that has the toolchain, and has compiled nothing."""
    with cache.scratch("compiled") as empty:
        own = ("--env", f"CCACHE_DIR={empty}")
        return build(project, *own, *arguments, output=output, exit_code=exit_code, env=env)


def only_wheel(result):
    (wheel,) = result.report["wheels"]
    return wheel["sha256"]
