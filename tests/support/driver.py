"""Run commands with a build's compilers or with the bare ones, and draw flags from the compilers' own lists."""

import functools
import os
import re
import shlex
import subprocess
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

from tests.support.cli import run_cli
from tests.support.projects import write_files
from tests.support.scanning import compilers
from tests.support.session import default_session
from tms_wheelkit import cache
from tms_wheelkit.builder.compile.driver.arguments import GCC, NVCC, parse
from tms_wheelkit.builder.compile.driver.gcc_flags import rewrite_for_gcc
from tms_wheelkit.builder.compile.driver.nvcc_flags import rewrite_for_nvcc
from tms_wheelkit.builder.compile.driver.settings import DriverSettings
from tms_wheelkit.cuda.versions import DEFAULT_CUDA
from tms_wheelkit.files import remove_tree
from tms_wheelkit.runtime.toolkit import provision_cuda


def for_gcc(*words, **settings):
    return rewrite_for_gcc(parse(words, GCC), DriverSettings(**settings)).words


def for_nvcc(*words, **settings):
    return rewrite_for_nvcc(parse(words, NVCC), DriverSettings(**settings)).words


class Outcome(NamedTuple):
    status: int
    stdout: bytes
    stderr: bytes
    files: dict  # all that the folder holds afterwards


def run_in(folder, files, command, variables):
    """Run a command in a folder that holds these files and no others."""
    remove_tree(folder)
    folder.mkdir()
    write_files(folder, files)
    done = subprocess.run(command, cwd=folder, env=variables, input=b"", capture_output=True, timeout=300)
    found = {str(path.relative_to(folder)): path.read_bytes() for path in folder.rglob("*") if path.is_file()}
    return Outcome(done.returncode, done.stdout, done.stderr, found)


class Build:
    """The environment of a build that was stopped and kept."""

    def __init__(self, enter):
        self.attempt = enter.parent
        entries = os.fsdecode(subprocess.check_output([enter, "env", "-0"])).split("\0")
        self.variables = dict(entry.split("=", 1) for entry in entries if entry)
        self.project = Path(self.variables["PWD"])

    def run(self, files, command, variables=None, folder=None):
        return run_in(folder or self.project / "work", files, command, self.variables | (variables or {}))

    def take_outcomes(self):
        """Return what became of the compiles since the last call, such as ["compiled", "stored"]."""
        record = self.attempt / "records" / "outcomes"
        lines = record.read_text().splitlines()
        record.write_text("")
        return [line.split()[0] for line in lines]


@contextmanager
def kept_build(folder, *arguments):
    project = write_files(folder / "project", {"pyproject.toml": "[build-system]\nrequires = []\n"})
    stopped = ("--keep-build", "--before-build", "exit 1", "--env", "SOURCE_DATE_EPOCH=1700000000")
    own_cache = ("--env", f"CCACHE_DIR={folder / 'compiled'}")
    said = run_cli("build", project, "--arch", "aarch64", *stopped, *own_cache, *arguments).stderr
    [enter] = map(Path, shlex.split(re.search(r"compilers and Python, run (.*)", said)[1]))
    try:
        yield Build(enter)
    finally:
        remove_tree(enter.parents[1])


def bare_gcc(name="gcc"):
    """With the one flag of the driver's that shows in an object."""
    return [str(compilers().tools / name), f"-ffile-prefix-map={cache.location()}=/cache"]


@functools.cache
def bare_nvcc():
    return [
        str(provision_cuda("aarch64", DEFAULT_CUDA, default_session()).nvcc),
        "-ccbin",
        str(compilers().cxx),
    ]


@functools.cache
def gcc_options():
    """Every spelling of every option. One that takes a value ends in =, or is listed with each of its values."""
    return subprocess.check_output([compilers().cc, "--completion=-"], text=True).splitlines()


@functools.cache
def nvcc_options():
    """The long name, the short name, and the values to try, of which a switch has none."""
    text = subprocess.check_output([bare_nvcc()[0], "--help"], text=True)
    options = []
    for long, value, short, about in re.findall(r"(?m)^(--\S+) *(.*?) *\((-\S+)\) *\n((?: {8}.*\n)*)", text):
        allowed = re.findall(r"'([^']+)'", about.partition("Allowed values")[2].partition("Default")[0])
        if value.startswith(("{", "[")):
            allowed = re.findall(r"[\w+-]+", value)
        takes_value = value or short in ("-MF", "-MT", "-qpp-config")  # for which the help names none
        options.append((long, short, allowed or ["1", "2", "given.txt"] if takes_value else []))
    return options


def draw_gcc_flag(random, option):
    if option.endswith("="):
        return [option + random.choice(["1", "4", "given.txt"])]
    return option.split()  # as in "--param name=1"


def draw_nvcc_flag(random, option):
    long, short, values = option
    name = random.choice([long, short])
    if not values:
        return [name]
    value = random.choice(values)
    return random.choice([[name, value], [f"{name}={value}"]])


def through_nvcc(random, option, flag):
    """One of the ways to hand a flag to one of nvcc's tools, with the files that it needs."""
    long = {"-Xcompiler": "--compiler-options", "-Xptxas": "--ptxas-options"}[option]
    name, in_file = random.choice([option, long]), "@tool.rsp" if option == "-Xcompiler" else "-optf,tool.rsp"
    return random.choice(
        [
            ([name, flag], {}),
            ([f"{name}={flag}"], {}),
            ([name, in_file], {"tool.rsp": flag}),
            (["--options-file=outer.rsp"], {"outer.rsp": "-optf inner.rsp", "inner.rsp": f"{name} {flag}"}),
        ]
    )
