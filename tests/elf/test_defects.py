"""Elf.defects against glibc 2.28's loader: what it cannot load has a defect, and what it can has none."""

import subprocess

import pytest

from tests.support.binaries import compilers, library, program
from tests.support.elf_bytes import ElfBytes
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
    caller = program(source=CALLER, flags=["-ldl"], arch=arch)
    command = ["sh", "-c", 'ulimit -c 0; exec "$@"', "sh", *compilers(arch).run_prefix, caller, path]
    return subprocess.run(command, capture_output=True, cwd=path.parent, timeout=60).returncode == 0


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


def test_facts_read_before_a_defect_are_kept():
    elf = read_elf_stream([subject("aarch64").tag("DT_SYMTAB", FAR)])
    assert elf.defects
    assert (elf.kind, elf.soname, elf.symbols) == ("library", "libx.so", None)


def test_a_library_cut_anywhere_in_its_segments_has_a_defect():
    whole = subject("x86_64")
    for size in range(4, whole.section(".comment"), 97):
        assert "cut short" in read_elf_stream([whole[:size]]).defects[0], size
