"""The short way for plain files must agree with the whole walk."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tms_wheelkit.elf.facts import Elf
from tms_wheelkit.loader.model import load
from tms_wheelkit.loader.plain import PlainFiles
from tms_wheelkit.loader.tree import File, Tree
from tms_wheelkit.platforms import PythonVersion

pytestmark = pytest.mark.quick
NAMES = ["libp.so", "libq.so", "libr.so", "libs.so"]
paths = st.sampled_from(
    [None, ("$ORIGIN",), ("$ORIGIN/../a", "$ORIGIN/../b"), ("$ORIGIN/../b", "$ORIGIN/../a")]
)
facts = st.builds(
    Elf,
    machine=st.just("aarch64"),
    kind=st.just("library"),
    needed=st.lists(st.sampled_from([*NAMES, "libc.so.6"]), max_size=2).map(tuple),
    soname=st.sampled_from([None, None, None, *NAMES]),
    rpath=paths,
    runpath=paths,
)


def modelled(graph):
    files = [File.own(path, path, elf) for path, elf in graph.items()]
    tree, by_soname = Tree(files, (), "aarch64", PythonVersion(12)), {}
    for file in files:
        by_soname.setdefault(file.elf.soname, []).append(file)
    return files, tree, PlainFiles(tree, "libc.so.6".__eq__, by_soname, lambda file: False)


@given(
    st.dictionaries(
        st.sampled_from([f"{folder}/{name}" for folder in "ab" for name in NAMES]), facts, max_size=5
    )
)
@settings(max_examples=400)
def test_a_plain_file_loads_just_what_the_walk_loads(graph):
    files, tree, plain = modelled(graph)
    for file in files:
        if reach := plain.reach(file):
            walked = load(file, tree, "libc.so.6".__eq__)
            assert not walked.missing and set(walked.files) == reach


def test_a_folder_of_the_machine_on_the_search_path_is_not_plain():
    files, _, plain = modelled(
        {"a/x.so": Elf(machine="aarch64", kind="library", runpath=("/usr/local/lib",))}
    )
    assert plain.reach(files[0]) is None


def test_a_long_chain_is_plain():
    def link(number):
        return Elf(
            machine="aarch64",
            kind="library",
            needed=(f"{number - 1}.so",) * bool(number),
            runpath=("$ORIGIN",),
        )

    files, _, plain = modelled({f"a/{number}.so": link(number) for number in range(1500)})
    assert plain.reach(files[-1]) == set(files)
