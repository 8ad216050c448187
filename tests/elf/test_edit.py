"""Edited files, checked by the real loader and by binutils."""

import shutil
import subprocess
from contextlib import nullcontext
from dataclasses import replace

import pytest
from elftools.elf.elffile import ELFFile

from tests.support.binaries import compilers, library, program
from tms_wheelkit.elf import edit as editing
from tms_wheelkit.elf.edit import apply_edit
from tms_wheelkit.elf.facts import ElfEdit
from tms_wheelkit.elf.read import read_elf
from tms_wheelkit.errors import InputError, ToolError
from tms_wheelkit.platforms import host_arch

both_arches = pytest.mark.parametrize("arch", ["aarch64", "x86_64"])
LONG_PATH = (*(f"$ORIGIN/../nvidia/package_{number}/lib" for number in range(150)), "$ORIGIN/my libs")
EVERYTHING = ElfEdit(
    search_path=LONG_PATH,
    replace_needed={"libanswer.so.1": "libanswer-1234abcd.so.1"},
    add_needed=("libm.so.6",),
    clear_execstack=True,
)
# Read-only, writable and unmapped sections large enough to be hollowed, and zeros that must stay so.
BULK = r"""
#define FILL(section, name, words) __asm__(".pushsection " section "\n.balign 4\n.globl " #name "\n" #name \
    ":\n.set n, 0\n.rept " #words " / 64\n.fill 64, 4, n\n.set n, n + 1\n.endr\n.popsection");
FILL(".rodata", constants, 300032) FILL(".data", variables, 100032) FILL(".debug_bulk", unmapped, 100032)
extern __attribute__((visibility("hidden"))) int constants[], variables[];
static volatile char zeros[5000];
static __attribute__((used)) int LONG_NAME;
static int intact(void) {
    for (int i = 0; i < 300032; i++)
        if (constants[i] != i / 64 || variables[i % 100032] != i % 100032 / 64 || zeros[i % 5000]) return 0;
    return 1;
}
int answer(void);
""".replace("LONG_NAME", "n" * 200_000)  # for a large .strtab
KINDS = {
    "library": lambda **options: library(
        "libuser.so", source=BULK + "int use(void) { return intact() * answer(); }", **options
    ),
    "pie": lambda flags, **options: program(
        source=BULK + "int main(void) { return intact() * answer(); }", flags=("-pie", *flags), **options
    ),
    "fixed": lambda flags, **options: program(
        source=BULK + "int main(void) { return intact() * answer(); }", flags=("-no-pie", *flags), **options
    ),
}


@pytest.mark.parametrize("new", [("$ORIGIN",), ("$ORIGIN/lib",), ()])
def test_a_symbol_whose_name_is_the_end_of_the_search_path_is_never_lost(tmp_path, new):
    flags = ("-Xlinker", "-rpath=/opt/answer")
    file = placed(
        library("libtail.so", source="int answer(void) { return 1; }", flags=flags), tmp_path / "a.so"
    )
    assert file.read_bytes()[: read_elf(file).segments[0].file_size].count(b"answer\0") == 1
    assert apply_edit(file, ElfEdit(search_path=new)).symbols.exports == {"answer"}


def placed(source, path):
    path.parent.mkdir(exist_ok=True)
    shutil.copy(source, path)
    return path


def run(arch, path):
    return subprocess.run([*compilers(arch).run_prefix, path], capture_output=True, text=True)


def readelf(arch, *arguments):
    done = subprocess.run([compilers(arch).readelf, "-W", *arguments], capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (0, "")
    return done.stdout


def sections(path):
    with path.open("rb") as file:
        return [section.data() for section in ELFFile(file).iter_sections()]


def answer(arch):
    """A library whose one function has a symbol version."""
    return library("libanswer.so.1", arch=arch, flags=("-Wl,--default-symver",))


def user(arch, kind, flags=()):
    return KINDS[kind](arch=arch, needs=[answer(arch)], flags=("-Wl,-z,execstack", *flags))


@both_arches
@pytest.mark.parametrize("kind", KINDS)
def test_the_real_loader_runs_what_was_edited(tmp_path, arch, kind):
    renamed = placed(answer(arch), tmp_path / "my libs" / "libanswer-1234abcd.so.1")
    apply_edit(renamed, ElfEdit(soname=renamed.name))
    main = edited = placed(user(arch, kind), tmp_path / "libuser.so")
    if kind == "library":
        source = "int use(void); int main(void) { return use(); }"
        flags = ("-Wl,--allow-shlib-undefined",)
        main = program(source=source, needs=[user(arch, kind)], runpath="$ORIGIN", flags=flags, arch=arch)
        main = placed(main, tmp_path / "main")
    assert "libanswer.so.1: cannot open" in run(arch, main).stderr

    facts = apply_edit(edited, EVERYTHING)

    done = run(arch, main)
    assert (done.returncode, done.stderr) == (42, "")
    assert facts == read_elf(edited)
    assert "File: libanswer-1234abcd.so.1" in readelf(
        arch, "--headers", "--dynamic", "--symbols", "--version-info", edited
    )
    assert not facts.stack_is_executable
    assert arch != "aarch64" or all(
        s.align == 65536 and (s.address - s.offset) % 65536 == 0 for s in facts.segments
    )

    apply_edit(edited, ElfEdit(search_path=(*LONG_PATH, "$ORIGIN/again"), search_tag="rpath"))
    assert run(arch, main).returncode == 42
    if arch == host_arch():  # started this way, it is the kernel that maps the program
        assert subprocess.run([main]).returncode == 42


@pytest.mark.parametrize(
    "edit",
    [
        EVERYTHING,
        ElfEdit(search_path=()),
        ElfEdit(search_path=("$ORIGIN",), search_tag="rpath", soname="libnew.so"),
        ElfEdit(add_needed=("libz.so.1", "liba.so", "libanswer.so.1")),
        ElfEdit(replace_needed={"libanswer.so.1": "libone.so", "libother.so.1": "libone.so"}),
    ],
)
def test_the_facts_that_a_plan_foretells_are_those_that_patchelf_leaves(tmp_path, edit):
    other = library("libother.so.1", source="int other(void) { return 1; }", flags=("-Wl,--default-symver",))
    source = "int answer(void), other(void); int use(void) { return answer() + other(); }"
    needs = [answer("aarch64"), other]
    built = library("libuser.so", source=source, needs=needs, runpath="/old", flags=("-Wl,-z,execstack",))
    foretold = edit.applied_to(read_elf(built))
    after = apply_edit(placed(built, tmp_path / "libuser.so"), edit)
    assert replace(foretold, segments=after.segments) == after


@both_arches
@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("edit", [EVERYTHING, ElfEdit(clear_execstack=True)], ids=["growing", "in-place"])
def test_hollowing_changes_nothing_but_what_patchelf_holds(tmp_path, monkeypatch, arch, kind, edit):
    hollow, whole = (placed(user(arch, kind), tmp_path / name) for name in ("hollow", "whole"))
    with editing.hollowed(hollow) as shell:
        assert shell.stat().st_size < whole.stat().st_size / 4
    assert hollow.read_bytes() == whole.read_bytes()

    apply_edit(hollow, edit)
    monkeypatch.setattr(editing, "hollowed", nullcontext)
    apply_edit(whole, edit)

    assert readelf(arch, "--headers", hollow) == readelf(arch, "--headers", whole)
    assert sections(hollow) == sections(whole)
    assert hollow.stat().st_size == whole.stat().st_size
    assert sorted(path.name for path in tmp_path.iterdir()) == ["hollow", "whole"]


@pytest.mark.parametrize("kind", ["pie", "fixed"])
def test_an_aarch64_file_linked_for_small_pages_still_runs(tmp_path, kind):
    placed(answer("aarch64"), tmp_path / "my libs" / "libanswer.so.1")
    main = placed(user("aarch64", kind, ["-Wl,-z,max-page-size=4096"]), tmp_path / "main")
    apply_edit(main, ElfEdit(search_path=LONG_PATH))
    assert run("aarch64", main).returncode == 42


def with_both_tags(path):
    """As older linkers wrote. The DT_SONAME entry is turned into a DT_RPATH."""
    data = bytearray(library("$ORIGIN/old", runpath="$ORIGIN/old").read_bytes())
    dynamic = next(
        line
        for line in readelf("aarch64", "-l", library("$ORIGIN/old", runpath="$ORIGIN/old")).splitlines()
        if "DYNAMIC" in line
    )
    entry = next(
        at
        for at in range(int(dynamic.split()[1], 16), len(data), 16)
        if data[at : at + 8] == (14).to_bytes(8, "little")
    )
    data[entry] = 15
    path.write_bytes(data)
    assert read_elf(path).rpath == read_elf(path).runpath == ("$ORIGIN/old",)
    return path


@pytest.mark.parametrize("old", ["none", "rpath", "runpath", "both"])
@pytest.mark.parametrize("tag", ["rpath", "runpath"])
@pytest.mark.parametrize("entries", [(), ("$ORIGIN",), ("$ORIGIN/old",), ("$ORIGIN/old", "$ORIGIN/../new")])
def test_exactly_the_tag_asked_for_is_left(tmp_path, old, tag, entries):
    path = tmp_path / "lib.so"
    if old == "both":
        with_both_tags(path)
    else:
        placed(library() if old == "none" else library(**{old: "$ORIGIN/old"}), path)
    apply_edit(path, ElfEdit(search_path=entries, search_tag=tag))
    found = [
        line.split("Library ")[1] for line in readelf("aarch64", "-d", path).splitlines() if "PATH)" in line
    ]
    assert found == ([f"{tag}: [{':'.join(entries)}]"] if entries else [])


def test_an_edit_that_is_already_true_keeps_the_bytes(tmp_path):
    original = library("liba.so", needs=["libb.so"], runpath="$ORIGIN")
    path = placed(original, tmp_path / "liba.so")
    edit = ElfEdit(
        search_path=("$ORIGIN",),
        soname="liba.so",
        add_needed=("libb.so",),
        replace_needed={"libabsent.so": "libother.so"},
        clear_execstack=True,
    )
    apply_edit(path, edit)
    assert path.read_bytes() == original.read_bytes()


def test_a_patchelf_on_path_is_not_used(tmp_path, monkeypatch):
    path = placed(library(), tmp_path / "lib.so")
    placed("/bin/false", tmp_path / "patchelf")
    monkeypatch.setenv("PATH", str(tmp_path))
    editing.find_patchelf.cache_clear()
    assert apply_edit(path, ElfEdit(soname="libnew.so")).soname == "libnew.so"


def test_what_is_not_dynamic_is_refused(tmp_path):
    (tmp_path / "text").write_text("not an ELF")
    for path in (tmp_path / "text", placed(program(flags=("-static",)), tmp_path / "static")):
        with pytest.raises(InputError, match=f"cannot edit {path.name}: it is not a shared library"):
            apply_edit(path, ElfEdit(search_path=("$ORIGIN",)))


def test_a_name_that_patchelf_would_take_for_a_file_is_refused(tmp_path):
    with pytest.raises(InputError, match="'@loader_path' starts with @"):
        apply_edit(placed(library(), tmp_path / "lib.so"), ElfEdit(search_path=("@loader_path",)))


def test_a_stack_that_is_executable_for_want_of_a_header_is_cleared(tmp_path):
    data = library(arch="x86_64").read_bytes()
    (tmp_path / "lib.so").write_bytes(data.replace(b"\x51\xe5\x74\x64", bytes(4), 1))  # PT_GNU_STACK
    assert read_elf(tmp_path / "lib.so").stack_is_executable
    apply_edit(tmp_path / "lib.so", ElfEdit(clear_execstack=True))
    (stack,) = (line for line in readelf("x86_64", "-l", tmp_path / "lib.so").splitlines() if "STACK" in line)
    assert stack.split()[6] == "RW"


def test_a_file_that_patchelf_refuses_is_named(tmp_path):
    data = bytearray(library().read_bytes())
    data[40:48], data[60:64] = bytes(8), bytes(4)  # no section headers, as after sstrip
    (tmp_path / "copy").write_bytes(data)
    with pytest.raises(ToolError, match=r"cannot edit demo/lib\.so: .*no section headers"):
        apply_edit(tmp_path / "copy", ElfEdit(search_path=("$ORIGIN",)), name="demo/lib.so")


def test_an_edit_that_did_not_take_is_an_error(tmp_path, monkeypatch):
    path = placed(library("libold.so"), tmp_path / "lib.so")
    monkeypatch.setattr(editing, "find_patchelf", lambda: "/bin/true")
    with pytest.raises(ToolError, match=r"its soname is libold\.so, not libnew\.so"):
        apply_edit(path, ElfEdit(soname="libnew.so"))


def test_losing_the_fit_for_64_kib_pages_is_an_error(tmp_path, monkeypatch):
    path = placed(library("libnew.so", flags=("-Wl,-z,max-page-size=4096",)), tmp_path / "lib.so")
    monkeypatch.setattr(editing, "find_patchelf", lambda: "/bin/true")
    with pytest.raises(ToolError, match="no longer fit 64 KiB pages"):
        apply_edit(path, ElfEdit(soname="libnew.so"), facts=read_elf(library("libold.so")))
