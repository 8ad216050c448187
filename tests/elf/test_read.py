"""ELF facts, with pyelftools as the reference."""

import subprocess
import sys
from pathlib import Path

import pytest
from elftools.elf.elffile import ELFFile

from tests.support.binaries import compilers, library, program
from tests.support.elf_bytes import ElfBytes
from tms_wheelkit.elf.facts import ImportedSymbol, Segment
from tms_wheelkit.elf.image import PIECE_SIZE
from tms_wheelkit.elf.read import read_elf, read_elf_stream

both_architectures = pytest.mark.parametrize("arch", ["aarch64", "x86_64"])
RICH = """
#include <math.h>
#include <stdio.h>
extern void optional(void) __attribute__((weak));
__attribute__((visibility("hidden"))) int inner(void) { return 1; }
double café(double x) { if (optional) optional(); puts("hi"); return exp(x) + inner(); }
"""


def system_library(arch, name):
    return compilers(arch).sysroot / "lib64" / name


def expected_facts(path):
    """The same facts by way of the section headers, which the reader does not use for them."""
    with path.open("rb") as file:
        elf = ELFFile(file)
        tags = list(elf.get_section_by_name(".dynamic").iter_tags())
        needs, table = elf.get_section_by_name(".gnu.version_r"), elf.get_section_by_name(".gnu.version")
        numbered = {
            version["vna_other"]: (version.name, need.name)
            for need, versions in (needs.iter_versions() if needs else ())
            for version in versions
        }
        imports, exports = [], set()
        strings = elf.get_section_by_name(".dynstr").data()
        for index, symbol in enumerate(elf.get_section_by_name(".dynsym").iter_symbols()):
            name = strings[symbol["st_name"] : strings.index(0, symbol["st_name"])].decode()
            binding = symbol["st_info"]["bind"]
            if binding != "STB_LOCAL" and symbol["st_shndx"] == "SHN_UNDEF":
                version = numbered.get(table and table.get_symbol(index)["ndx"], (None, None))
                imports.append(ImportedSymbol(name, *version, binding == "STB_WEAK"))
            elif binding != "STB_LOCAL":
                exports.add(name)
        definitions = elf.get_section_by_name(".gnu.version_d")
        defined = [next(names).name for _, names in (definitions.iter_versions() if definitions else ())]
        return {
            "needed": tuple(tag.needed for tag in tags if tag["d_tag"] == "DT_NEEDED"),
            "soname": next((tag.soname for tag in tags if tag["d_tag"] == "DT_SONAME"), None),
            "segments": tuple(
                Segment(*(load[f"p_{field}"] for field in ("offset", "vaddr", "filesz", "memsz", "align")))
                for load in elf.iter_segments("PT_LOAD")
            ),
            "imports": tuple(imports),
            "exports": exports,
            "versions": set(defined[1:]),
            "version_needs": set(numbered.values()),
        }


def assert_agrees(path):
    elf = read_elf(path)
    assert elf.defects == ()
    assert {
        "needed": elf.needed,
        "soname": elf.soname,
        "segments": elf.segments,
        "imports": elf.symbols.imports,
        "exports": elf.symbols.exports,
        "versions": elf.versions,
        "version_needs": {(name, file) for file, names in elf.version_needs.items() for name in names},
    } == expected_facts(path)
    return elf


@both_architectures
@pytest.mark.parametrize("hash_style", ["gnu", "sysv"])
def test_facts_agree_with_pyelftools_and_survive_stripping(arch, hash_style, tmp_path):
    path = library("libx.so.1", source=RICH, flags=["-lm", f"-Wl,--hash-style={hash_style}"], arch=arch)
    elf = assert_agrees(path)
    assert (elf.machine, elf.kind) == (arch, "library")
    assert "café" in elf.symbols.exports
    assert ImportedSymbol("optional", weak=True) in elf.symbols.imports
    assert read_elf(ElfBytes(path).without_sections().saved(tmp_path / "bare")) == elf


@both_architectures
def test_a_system_library_agrees_with_pyelftools(arch):
    assert "GLIBC_2.27" in assert_agrees(system_library(arch, "libm.so.6")).versions


def test_imports_are_found_where_nothing_is_exported(tmp_path):
    script = tmp_path / "hide.map"
    script.write_text("{ local: *; };")
    path = library(source=RICH, flags=["-lm", "-Wl,--hash-style=gnu", f"-Wl,--version-script={script}"])
    symbols = assert_agrees(path).symbols
    assert not symbols.exports
    assert read_elf(ElfBytes(path).without_sections().saved(tmp_path / "bare")).symbols == symbols


def test_tables_that_patchelf_moved_to_the_end(tmp_path):
    path = ElfBytes(library("libx.so.1", source=RICH, flags=["-lm"])).saved(tmp_path / "libx.so.1")
    long_path = "$ORIGIN/" + "folder/" * 40
    subprocess.run([Path(sys.executable).with_name("patchelf"), "--set-rpath", long_path, path], check=True)
    assert assert_agrees(path).runpath == (long_path,)


@pytest.mark.parametrize(
    ("options", "rpath", "runpath"),
    [
        ({}, None, None),
        ({"runpath": "$ORIGIN::/opt/a b:"}, None, ("$ORIGIN", "", "/opt/a b", "")),
        ({"rpath": "${ORIGIN}/../x"}, ("${ORIGIN}/../x",), None),
    ],
)
def test_search_paths_are_kept_as_written(options, rpath, runpath):
    elf = read_elf(library(**options))
    assert (elf.rpath, elf.runpath) == (rpath, runpath)


def test_an_empty_runpath_string_has_no_entries(tmp_path):
    path = ElfBytes(library(runpath="/x")).tag("DT_RUNPATH", 0).saved(tmp_path / "empty")
    assert read_elf(path).runpath == ()


@both_architectures
def test_kinds(arch, tmp_path):
    pie = program(flags=["-pie"], arch=arch)
    with_interpreter = 'const char i[] __attribute__((section(".interp"))) = "/lib/ld.so";'
    bare = {"source": "void _start(void) {}", "arch": arch}
    expected = {
        pie: "executable",
        ElfBytes(pie).tag("DT_FLAGS_1").saved(tmp_path / "old-pie"): "executable",
        program(flags=["-no-pie"], arch=arch): "executable",
        program(flags=["-nostdlib", "-static"], **bare): "static",
        program(flags=["-nostdlib", "-static-pie"], **bare): "static",
        compilers(arch).loader: "static",
        system_library(arch, "libc.so.6"): "library",
        library(source=with_interpreter, arch=arch): "library",
        library(flags=["-nostdlib"], arch=arch): "library",
        program(flags=["-c"], arch=arch): "object",
    }
    for number, binary in enumerate([pie, library(flags=["-g"], arch=arch)]):
        debug = tmp_path / f"{number}.debug"
        subprocess.run([compilers(arch).tools / "objcopy", "--only-keep-debug", binary, debug], check=True)
        expected[debug] = "object"
    found = {path: read_elf(path) for path in expected}
    assert {path: elf.kind for path, elf in found.items()} == expected
    assert not any(elf.defects for elf in found.values())


def test_a_32_bit_library():
    source = "extern int other; int *answer = &other;"
    elf = read_elf(library("lib32.so", source=source, flags=["-m32", "-nostdlib"], arch="x86_64"))
    assert (elf.machine, elf.kind, elf.soname, elf.defects) == ("i686", "library", "lib32.so", ())
    assert elf.symbols.imports == (ImportedSymbol("other"),)


def test_a_big_endian_library():
    elf = read_elf(library("libbe.so", flags=["-mbig-endian", "-nostdlib"]))
    assert (elf.machine, elf.soname, elf.defects) == ("aarch64_be", "libbe.so", ())
    assert "answer" in elf.symbols.exports


@both_architectures
def test_executable_stack(arch, tmp_path):
    assert read_elf(library(flags=["-Wl,-z,execstack"], arch=arch)).stack_is_executable
    assert not read_elf(library(arch=arch)).stack_is_executable
    unmarked = ElfBytes(library(arch=arch)).segment("PT_GNU_STACK", type=0).saved(tmp_path / "unmarked")
    assert read_elf(unmarked).stack_is_executable == (arch == "x86_64")


@both_architectures
@pytest.mark.parametrize(
    ("declarations", "size"),
    [
        ("__thread char slot[4096] FAST;", 4096),
        ("static __thread char slot[4096] FAST;", 4096),
        ("__thread char slot[4096];", 0),
        ("extern __thread char slot[] FAST; __thread char own[64];", 0),
    ],
)
def test_static_tls(arch, declarations, size):
    fast = '#define FAST __attribute__((tls_model("initial-exec")))\n'
    source = f"{fast}{declarations} char *get(void) {{ return slot; }}"
    assert read_elf(library(source=source, arch=arch)).static_tls_size == size


NAMES = """
const char *names[] = {"libcuda.so.1", "libcublasLt.so", "libnvrtc-builtins.so.13.0", "libcurl.so.4",
    "libnvme.so.1", "install libcufft.so", "libcurand.so.%d", "cannot open libnccl.so.2", "libcudnn.so.9"};
"""


def test_dlopen_names(tmp_path):
    source = f"{NAMES} void *dlopen(const char *, int); void *f(int i) {{ return dlopen(names[i], 1); }}"
    path = library("libcudnn.so.9", source=source, needs=["libcudart.so.13"])
    expected = {"libcuda.so.1", "libcublasLt.so", "libnvrtc-builtins.so.13.0", "libnccl.so.2"}
    assert read_elf(path).dlopen_names == expected
    assert read_elf(ElfBytes(path).without_sections().saved(tmp_path / "bare")).dlopen_names == expected
    assert not read_elf(library(source=NAMES)).dlopen_names


def test_a_dlopen_name_that_straddles_two_pieces():
    source = f"""const struct {{ char gap[{PIECE_SIZE - 5}], name[16]; }} s = {{"", "libcuda.so.1"}};
    void *dlopen(const char *, int); void *f(void) {{ return dlopen(s.name, 1); }}"""
    assert read_elf(library(source=source)).dlopen_names == {"libcuda.so.1"}


def test_a_stream_gives_the_same_facts():
    path = library("libx.so.1", source=RICH, flags=["-lm"])
    data = path.read_bytes()
    assert read_elf_stream(data[at : at + 999] for at in range(0, len(data), 999)) == read_elf(path)


def test_damaged_section_headers_change_nothing(tmp_path):
    path = library("libx.so.1")
    damaged = ElfBytes(path).put(40, "Q", 2**63 + 5).saved(tmp_path / "damaged")
    assert read_elf(damaged) == read_elf(path)


@pytest.mark.quick
@pytest.mark.parametrize("data", [b"", b"\x7fEL", b"INPUT(libx.so.1)\n", b"!<arch>\n"])
def test_other_files_are_not_elf(data):
    assert read_elf_stream([data]) is None
