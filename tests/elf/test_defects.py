"""Elf.defects against glibc 2.28's loader: what it cannot load has a defect, and what it can has none."""

import random
import subprocess

import pytest

from tests.support.binaries import compilers, library, program
from tests.support.elf_bytes import ElfBytes
from tests.support.verifying import found, verify
from tests.support.wheels import make_wheel
from tms_wheelkit.elf.read import read_elf, read_elf_stream

FAR = 0x7000_0000_0000
SUBJECT = """
#include <stdio.h>
int filled[4096] = {[4095] = 42};
int answer(void) { return fflush(stdout) + filled[4095]; }
"""
CALLER = """
#include <dlfcn.h>
int main(int count, char **words) {
    void *handle = dlopen(words[1], RTLD_NOW);
    return !handle || ((int (*)(void))dlsym(handle, "answer"))() != 42;
}
"""
REJECTED = {
    "short header": (lambda e: e.cut(40), "cut short"),
    "word size": (lambda e: e.put(4, "B", 7), "word size"),
    "ident version": (lambda e: e.put(6, "B", 2), "ELF version"),
    "header version": (lambda e: e.put(20, "I", 2), "ELF version"),
    "file type": (lambda e: e.put(16, "H", 9), "ELF type"),
    "FreeBSD": (lambda e: e.put(7, "B", 9), "another operating system"),
    "ABI version": (lambda e: e.put(8, "B", 9), "ABI version"),
    "padding": (lambda e: e.put(12, "B", 1), "padding"),
    "header entry size": (lambda e: e.put(54, "H", 64), "program headers of 64 bytes"),
    "headers past the end": (lambda e: e.put(32, "Q", len(e) - 8), "program headers lie past"),
    "no program headers": (lambda e: e.put(56, "H", 0), "no dynamic section"),
    "cut": (lambda e: e.cut(e.section(".data")), "cut short"),
    "not congruent": (lambda e: e.segment("PT_LOAD", offset=lambda old: old - 8), "fraction of a page"),
    "own alignment": (lambda e: e.segment("PT_LOAD", align=1 << 30), "its own alignment"),
    "alignment below a page": (lambda e: e.segment("PT_LOAD", align=16), "not to pages"),
    "huge": (lambda e: e.segment("PT_LOAD", memsz=1 << 60), "address space"),
    "unordered": (lambda e: e.swap_loads(0, -1), "not in order"),
    "no dynamic section": (lambda e: e.segment("PT_DYNAMIC", type=0), "no dynamic section"),
    "far dynamic section": (lambda e: e.segment("PT_DYNAMIC", vaddr=FAR), "dynamic section outside"),
    "no strings": (lambda e: e.tag("DT_STRTAB"), "no string table"),
    "no symbols": (lambda e: e.tag("DT_SYMTAB"), "no symbol table"),
    "far strings": (lambda e: e.tag("DT_STRTAB", FAR), "string table outside"),
    "far symbols": (lambda e: e.tag("DT_SYMTAB", FAR), "symbol table outside"),
    "far hash table": (lambda e: e.tag("DT_GNU_HASH", FAR), "hash table outside"),
    "far name": (lambda e: e.tag("DT_NEEDED", FAR), "name outside"),
    "far relocations": (lambda e: e.tag("DT_RELA", FAR), "relocations outside"),
    "far constructors": (lambda e: e.tag("DT_INIT_ARRAY", FAR), "constructors outside"),
    "far start-up code": (lambda e: e.tag("DT_INIT", FAR), "start-up code outside"),
    "far versions": (lambda e: e.tag("DT_VERNEED", FAR), "version needs outside"),
    "relocation size": (lambda e: e.tag("DT_RELAENT", 16), "size of 24"),
    "PLT form": (lambda e: e.tag("DT_PLTREL", 99), "unknown form"),
    "version revision": (lambda e: e.put(e.section(".gnu.version_r"), "H", 2), "revision 2"),
    "hash filter": (lambda e: e.put(e.section(".gnu.hash") + 8, "I", 3), "power of two"),
}
ACCEPTED = {
    "untouched": lambda e: e,
    "GNU ABI": lambda e: e.put(7, "B", 3),
    "no section headers": lambda e: e.without_sections(),
    "cut after the segments": lambda e: e.cut(e.section(".comment")),
    "wrong dynamic offset": lambda e: e.segment("PT_DYNAMIC", offset=0),
    "understated strings": lambda e: e.tag("DT_STRSZ", 1),
    "overstated strings": lambda e: e.tag("DT_STRSZ", 1 << 40),
    "wrong version count": lambda e: e.tag("DT_VERNEEDNUM", 99),
    "wrong physical address": lambda e: e.segment("PT_LOAD", paddr=1),
    "inner segments swapped": lambda e: e.swap_loads(1, 2),
}


def subject(arch):
    flags = ["-Wl,-z,separate-code,-z,relro,--hash-style=gnu"]
    return ElfBytes(library("libx.so", source=SUBJECT, flags=flags, arch=arch))


def loads(path, arch):
    return runs(arch, program(source=CALLER, flags=["-ldl"], arch=arch), path)


def runs(arch, *words):
    command = ["sh", "-c", 'ulimit -c 0; exec "$@"', "sh", *compilers(arch).run_prefix, *words]
    return subprocess.run(command, capture_output=True, cwd=words[-1].parent, timeout=60).returncode == 0


@pytest.mark.parametrize("arch", ["aarch64", "x86_64"])
@pytest.mark.parametrize("case", REJECTED)
def test_what_the_loader_rejects_has_a_defect(case, arch, tmp_path):
    damage, words = REJECTED[case]
    path = damage(subject(arch)).saved(tmp_path / "libx.so")
    assert not loads(path, arch)
    assert words in read_elf(path).defects[0]


@pytest.mark.parametrize("arch", ["aarch64", "x86_64"])
@pytest.mark.parametrize("case", ACCEPTED)
def test_what_the_loader_bears_with_has_none(case, arch, tmp_path):
    path = ACCEPTED[case](subject(arch)).saved(tmp_path / "libx.so")
    assert loads(path, arch)
    elf = read_elf(path)
    assert (elf.defects, elf.soname, elf.needed[0]) == ((), "libx.so", "libc.so.6")


def split_data(elf, cut, flags, *, first_is_later=False):
    """Cut the writable segment in two, and give `flags` to the part that is mapped last."""
    data = list(elf.parsed.iter_segments("PT_LOAD"))[-1]
    size, start = data["p_filesz"], data["p_vaddr"]
    parts = [
        {"offset": data["p_offset"], "vaddr": start, "filesz": cut, "memsz": cut},
        {"offset": data["p_offset"] + cut, "vaddr": start + cut, "filesz": size - cut, "memsz": size - cut},
    ]
    early, late = parts[::-1] if first_is_later else parts
    elf.segment("PT_LOAD", **early)
    return elf.segment("PT_GNU_EH_FRAME", type=1, flags=flags, align=data["p_align"], **late)


def without_bss(arch, kind):
    """A file that writes nothing when it runs, so that only the loader can crash."""
    source = "#include <stdlib.h>\nchar filled[9000] = {1}; void *pointers[] = {filled, exit};"
    flags = ["-nostartfiles", "-Wl,-z,now,-z,norelro,--eh-frame-hdr"]
    if kind == "library":
        return ElfBytes(library(source=source + "int answer(void) { return 42; }", flags=flags, arch=arch))
    source += "void _start(void) { _Exit(0); }"
    return ElfBytes(program(source=source, flags=[*flags, kind], arch=arch))


@pytest.mark.parametrize("arch", ["aarch64", "x86_64"])
@pytest.mark.parametrize("kind", ["library", "-pie", "-no-pie"])
@pytest.mark.parametrize("count", [16, pytest.param(300, marks=pytest.mark.real)])
def test_segments_are_mapped_by_page_and_in_order(arch, kind, count, tmp_path):
    rng, verdicts = random.Random(f"{arch} {kind}"), set()
    for _ in range(count):
        elf = without_bss(arch, kind)
        size = list(elf.parsed.iter_segments("PT_LOAD"))[-1]["p_filesz"]
        cut, flags = 8 * rng.randrange(1, rng.choice([80, size // 8])), rng.choice([4, 6])
        first_is_later = kind == "-no-pie" and rng.random() < 0.3
        path = split_data(elf, cut, flags, first_is_later=first_is_later).saved(tmp_path / "libx.so")
        works = loads(path, arch) if kind == "library" else runs(arch, path)
        assert bool(read_elf(path).defects) is not works, (cut, flags, first_is_later)
        verdicts.add(works)
    assert verdicts == {True, False}


@pytest.mark.parametrize("arch", ["aarch64", "x86_64"])
@pytest.mark.parametrize("is_cleared", [False, True])
def test_the_tail_of_a_page_is_mapped_unless_it_is_cleared(arch, is_cleared, tmp_path):
    elf = ElfBytes(program(source="int main(void) { return 0; }", flags=["-no-pie"], arch=arch))
    data = list(elf.parsed.iter_segments("PT_LOAD"))[-1]
    # The dynamic section ends up past the first part, in a page that only this part maps.
    cut, page = elf.section(".dynamic") - data["p_offset"], -data["p_vaddr"] % 4096
    rest = {name: data[f"p_{name}"] + page for name in ("offset", "vaddr")}
    rest |= {name: data[f"p_{name}"] - page for name in ("filesz", "memsz")}
    elf.segment("PT_LOAD", filesz=cut, memsz=cut + 8 * is_cleared)
    path = elf.segment("PT_GNU_EH_FRAME", type=1, flags=6, align=4096, **rest).saved(tmp_path / "x")
    assert runs(arch, path) is not is_cleared
    assert bool(read_elf(path).defects) is is_cleared


@pytest.mark.parametrize(("flags", "expected"), [(6, set()), (4, {("error", "page-size")})])
def test_segments_that_share_only_a_large_page(flags, expected, tmp_path):
    source = "char filled[9000] = {1}; int answer(void) { return 42; }"
    elf = ElfBytes(library(source=source, flags=["-nostartfiles", "-Wl,-z,norelro,--eh-frame-hdr"]))
    path = split_data(elf, 8192, flags).saved(tmp_path / "libx.so")
    assert loads(path, "aarch64")
    assert found(verify(make_wheel(tmp_path, {"demo/libx.so": path}))) == expected


def test_facts_read_before_a_defect_are_kept():
    elf = read_elf_stream([subject("aarch64").tag("DT_SYMTAB", FAR)])
    assert elf.defects
    assert (elf.kind, elf.soname, elf.symbols) == ("library", "libx.so", None)


def test_a_library_cut_anywhere_in_its_segments_has_a_defect():
    whole = subject("x86_64")
    for size in range(4, whole.section(".comment"), 97):
        assert "cut short" in read_elf_stream([whole[:size]]).defects[0], size
