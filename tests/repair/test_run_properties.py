"""Repair's promises on generated graphs of libraries, with the real loader as the reference."""

import os
import posixpath
import re
import subprocess
import tempfile
import zipfile
from dataclasses import dataclass
from pathlib import Path

from hypothesis import example, given, settings
from hypothesis import strategies as st

from tests.support.binaries import compilers, library
from tests.support.verifying import repair
from tests.support.wheels import make_wheel
from tms_wheelkit.platforms import host_arch

ARCH = host_arch()
TAG = f"cp312-cp312-manylinux_2_28_{ARCH}"
FOLDERS = ("demo", "demo/lib", "demo.libs", "")
# The requirement's first library needs its second, and has no search path of its own.
PROVIDED = {"libdep.so": ("libdeeper.so",), "libdeeper.so": ()}
COPIED_IN = "libextra.so"
UNHELPFUL_ENTRIES = ("/opt/build", "lib", "", "$ORIGIN/nowhere")


@dataclass(frozen=True)
class Node:
    path: str
    needs: tuple[str, ...] = ()
    tag: str = "runpath"
    entries: tuple[str, ...] = ()


def built(node):
    search_path = {node.tag: ":".join(node.entries)} if any(node.entries) else {}
    needs = [library(name, source="", flags=("-nostdlib",), arch=ARCH) for name in node.needs]
    name = posixpath.basename(node.path)
    return library(name, source="", needs=needs, flags=("-nostdlib",), arch=ARCH, **search_path)


@st.composite
def graphs(draw):
    """Cycles occur, and so does a second library of one name."""
    names = [f"lib{letter}.so" for letter in "abde"[: draw(st.integers(2, 4))]]
    doubled = draw(st.lists(st.sampled_from([*names, "libdeeper.so"]), max_size=1))
    nodes = {}
    for name in names + doubled:
        folder = draw(st.sampled_from(FOLDERS))
        others = [other for other in (*names, "libdep.so", COPIED_IN) if other != name]
        needs = draw(st.lists(st.sampled_from(others), max_size=3, unique=True)) if name in names else []
        ways = [f"$ORIGIN/{posixpath.relpath(f'/{to}', f'/{folder}')}" for to in (*FOLDERS, "dep/lib")]
        entries = draw(st.lists(st.sampled_from([*ways, *UNHELPFUL_ENTRIES]), max_size=3, unique=True))
        path = posixpath.join(folder, name)
        nodes[path] = Node(path, tuple(needs), draw(st.sampled_from(["rpath", "runpath"])), tuple(entries))
    return list(nodes.values())


def installed(site, *wheels):
    for wheel in wheels:
        with zipfile.ZipFile(wheel) as archive:
            archive.extractall(site)
    return site.resolve()


def loaded_alone(site, path):
    """The file that each name leads to, or None if the load fails."""
    command = [compilers(ARCH).loader, "--inhibit-cache", "--list", site / path]
    done = subprocess.run(command, capture_output=True, text=True, env={}, cwd=site.parent)
    if done.returncode:
        return None
    return {name: os.path.relpath(file, site) for name, file in re.findall(r"(\S+) => (.+) \(", done.stdout)}


LENDS_ITS_RPATH = [
    Node("demo/liba.so", ("libb.so",), "rpath", ("$ORIGIN",)),
    Node("demo/libb.so", ("libe.so",)),
    Node("demo/libe.so"),
]


@settings(max_examples=20)
@given(graphs(), st.sampled_from(["auto", "runpath", "rpath", "preload"]))
@example(LENDS_ITS_RPATH, "runpath")
def test_the_promises_hold_for_any_graph(nodes, link_mode):
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        provided = {f"dep/lib/{name}": built(Node(name, needs)) for name, needs in PROVIDED.items()}
        dep = make_wheel(folder / "index", provided, name="dep", tag=TAG)
        (folder / COPIED_IN).write_bytes(built(Node(COPIED_IN, ("libdep.so",))).read_bytes())
        files = {"demo/__init__.py": ""} | {node.path: built(node) for node in nodes}
        wheel = make_wheel(folder, files, tag=TAG, requires=["dep==1.0"])
        options = {"link_mode": link_mode, "lib_dir": folder, "no_index": True, "find_links": str(dep.parent)}

        planned, _ = repair(wheel, dry_run=True, **options)
        report, once = repair(wheel, **options)
        again, twice = repair(once, **options)
        assert report.ok, report.findings
        assert (planned.wheels[0].path, planned.wheels[0].changes) == (str(once), report.wheels[0].changes)
        assert (again.wheels[0].changes, twice.read_bytes()) == ((), once.read_bytes())

        old, new = installed(folder / "old", wheel, dep), installed(folder / "new", once, dep)
        for node in nodes:
            before, after = loaded_alone(old, node.path), loaded_alone(new, node.path)
            assert after is not None, node
            assert all(after[name] == before[name] for name in node.needs if name in (before or ())), node
