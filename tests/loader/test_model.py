"""The model against glibc's own loader: both must pick the same files, in the same order."""

import functools
import posixpath
import shutil
import subprocess
import tempfile
from pathlib import Path

from hypothesis import example, given, settings
from hypothesis import strategies as st

from tests.support.binaries import compilers, library, program
from tms_wheelkit.elf.read import read_elf
from tms_wheelkit.loader.model import simulate_load
from tms_wheelkit.loader.tree import InstalledFile, InstalledTree
from tms_wheelkit.platforms import ARCHES, PythonVersion, host_arch

ARCH = host_arch()
FOREIGN = next(arch for arch in ARCHES if arch != ARCH)
ROOT = "a/root.so"
LISTER = """
#define _GNU_SOURCE
#include <dlfcn.h>
#include <link.h>
#include <stdio.h>
int main(int count, char **arguments) {
    struct link_map *map = dlopen(arguments[1], RTLD_LAZY);
    if (!map) return puts(dlerror()), 1;
    for (; map; map = map->l_next) puts(map->l_name);
}
"""
NAMES = ["libp.so", "libq.so", "libr.so"]
FOLDERS = ["a", "b", "a/c", "a.libs"]
ENTRIES = [
    "$ORIGIN", "${ORIGIN}", "$ORIGIN/", "$ORIGIN/../a", "$ORIGIN/../b", "${ORIGIN}/../b/", "$ORIGIN/c", "$ORIGIN/..",
    "$ORIGIN/../../b", "$ORIGIN/./../a/c", "$ORIGIN/none/..", "$ORIGIN/c/../../b", "$ORIGIN.libs", "${ORIGIN}.libs",
    "$ORIGINAL", "$ORIGIN/../a.libs", "/nowhere", "",
]  # fmt: skip
# Most graphs should get past their first library.
paths = st.lists(st.sampled_from(ENTRIES), max_size=4).flatmap(
    lambda some: st.permutations([*some, "$ORIGIN/../b", "$ORIGIN"]) | st.just(some)
)
specs = st.tuples(
    st.lists(st.sampled_from([*NAMES, "$ORIGIN/libq.so"]), max_size=3, unique=True),
    st.sampled_from([None, "rpath", "rpath", "runpath"]),
    paths,
    st.sampled_from(["own", "own", "own", None, *NAMES, "foreign"]),
)
graphs = st.dictionaries(st.sampled_from([f"{f}/{n}" for f in FOLDERS for n in NAMES]), specs, min_size=6)
roots = st.tuples(
    st.lists(st.sampled_from(NAMES), min_size=1, unique=True),
    st.sampled_from(["rpath", "runpath"]),
    paths,
    st.none(),
)


@functools.cache
def empty_object():
    return library(source="", flags=("-c",), program=True, arch=ARCH)


def link(path, needs, tag, entries, soname):
    """With ld alone, which is several times quicker than through the compiler."""
    path.parent.mkdir(parents=True, exist_ok=True)
    if soname == "foreign":
        shutil.copy(library(path.name, arch=FOREIGN), path)
        return
    command = [compilers(ARCH).ld, "-shared", "-o", path, empty_object()]
    command += ["-soname", path.name if soname == "own" else soname] if soname else []
    if tag and entries:
        command += [
            "--enable-new-dtags" if tag == "runpath" else "--disable-new-dtags",
            "-rpath",
            ":".join(entries),
        ]
    subprocess.run([*command, *(library(need, source="", arch=ARCH) for need in needs)], check=True)


def leaf(*needs, tag=None, entries=(), soname="own"):
    return (list(needs), tag, list(entries), soname)


INHERITS = {"b/libp.so": leaf("libq.so"), "b/libq.so": leaf("libp.so")}


@given(roots, graphs)
@example(leaf("libp.so", tag="rpath", entries=["$ORIGIN/../b"]), INHERITS)
@example(leaf("libp.so", tag="runpath", entries=["$ORIGIN/../b"]), INHERITS)
@example(
    leaf("libp.so", tag="rpath", entries=["$ORIGIN", "$ORIGIN/../b"]),
    {
        "a/libp.so": leaf("libq.so", tag="runpath", entries=["$ORIGIN"]),
        "a/libq.so": leaf("libr.so"),
        "b/libr.so": leaf(),
    },
)
@example(
    leaf("libp.so", "libq.so", tag="runpath", entries=["$ORIGIN"]), {"a/libp.so": leaf(soname="libq.so")}
)
@settings(max_examples=150)
def test_the_model_loads_what_glibc_loads(root, graph):
    with tempfile.TemporaryDirectory() as temporary:
        site = Path(temporary, "lib", "python3.12", "site-packages").resolve()
        for name, spec in {ROOT: root, **graph}.items():
            link(site / name, *spec)
        files = [InstalledFile.from_wheel(name, name, read_elf(site / name)) for name in (ROOT, *graph)]
        lister = program(source=LISTER, flags=("-ldl",), arch=ARCH)
        real = subprocess.run(
            [*compilers(ARCH).run_prefix, lister, site / ROOT], capture_output=True, text=True, cwd=temporary
        )

    modelled = simulate_load(files[0], InstalledTree(files, (), ARCH, PythonVersion(12)), lambda name: False)

    if real.returncode:
        assert "cannot open shared object file" in real.stdout, real.stdout + real.stderr
        assert modelled.missing, real.stdout
        assert posixpath.basename(modelled.missing[0].name) == posixpath.basename(
            real.stdout.partition(":")[0]
        )
    else:
        assert not modelled.missing
        assert [file.path for file in modelled.files] == [
            posixpath.relpath(p, site) for p in real.stdout.splitlines()
        ]
