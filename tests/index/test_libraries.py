import random
from dataclasses import replace

import pytest
from packaging.requirements import Requirement

from tests.support.binaries import library
from tests.support.session import open_index
from tests.support.verifying import calling, defining
from tms_wheelkit.cuda import catalogue
from tms_wheelkit.elf.leading_exports import leading_exports
from tms_wheelkit.elf.read import read_elf, read_elf_stream
from tms_wheelkit.index.libraries import exports_at_start, library_facts
from tms_wheelkit.index.model import Platform
from tms_wheelkit.index.resolve import resolve
from tms_wheelkit.platforms import PythonVersion
from tms_wheelkit.settings.keys import Settings

PATH = "demo/libdemo.so.1"


@pytest.fixture(scope="module")
def binary():
    """Made before a test moves the cache, in which the compiler lies."""
    source = (
        '#include <dlfcn.h>\nchar pad[3000000] = {1}; void *f(void) { return dlopen("libcuda.so.1", 1); }'
    )
    return library("libdemo.so.1", source=source, runpath="$ORIGIN/../lib", flags=("-ldl",))


def facts(server, name="demo", path=PATH, *, offline=False, **options):
    with open_index(Settings(index_url=server.url, offline=offline)) as index:
        (provider,) = resolve(index, [Requirement(name)], Platform("aarch64", PythonVersion(12))).installed
        return library_facts(index, provider, path, **options)


def test_facts_from_the_index_and_from_the_cache_are_those_of_the_file(binary, server):
    server.wheel("demo", files={PATH: binary, "demo/libscript.so": "INPUT(libdemo.so.1)"})
    assert facts(server) == replace(read_elf(binary), symbols=None)
    assert facts(server, symbols=True, offline=True) == read_elf(binary)
    assert facts(server, path="demo/libscript.so") is None


def test_what_follows_the_last_segment_is_not_inflated(binary):
    chunks = iter([binary.read_bytes(), *[bytes(1 << 20)] * 20])
    assert read_elf_stream(chunks) == read_elf(binary)
    assert len(list(chunks)) > 10


@pytest.mark.parametrize("seed", range(8))
def test_leading_exports_are_right_or_absent(seed, tmp_path):
    rng = random.Random(seed)
    names = [f"f{rng.getrandbits(rng.randrange(20, 200)):x}" for _ in range(rng.randrange(1, 300))]
    style, arch = rng.choice(["gnu", "both"]), rng.choice(["aarch64", "x86_64"])
    build_id = ["none", "sha1"][seed % 2]  # without one, a library may have no notes at all
    source = defining(*names) + calling("puts")
    path = library(
        "libx.so", source=source, flags=[f"-Wl,--build-id={build_id},--hash-style={style}"], arch=arch
    )
    data, exports = path.read_bytes(), read_elf(path).symbols.exports
    assert leading_exports(data) == exports >= set(names)
    assert leading_exports(data.replace(names[0].encode(), b"g" + names[0][1:].encode())) is None
    for _ in range(30):
        at = rng.randrange(4000)
        assert leading_exports(data[:at] + rng.randbytes(8) + data[at + 8 :]) in (None, exports)
        assert leading_exports(data[:at]) in (None, exports)


def test_only_the_start_of_a_large_library_of_nvidias_is_read(server):
    path = "nvidia/cu13/lib/libcublas.so.13"
    source = defining("cublasCreate_v2") + "char pad[3000000] = {1};"
    whole = library("libcublas.so.13", source=source, flags=["-Wl,--build-id,--hash-style=gnu"]).read_bytes()
    server.wheel(
        "nvidia-cublas", "13.0.0.19", {path: whole[:2_000_000]}, tag="py3-none-manylinux_2_28_aarch64"
    )
    for offline in (False, True):
        elf = facts(server, "nvidia-cublas", path, symbols=True, offline=offline)
        assert "cublasCreate_v2" in elf.symbols.exports and "libcublasLt.so.13" in elf.needed


def test_a_damaged_member_gives_no_facts(binary, server):
    wheel = server.wheel("demo", files={PATH: binary})
    data = wheel.read_bytes()
    wheel.write_bytes(data[:300] + bytes(200) + data[500:])
    server.add("demo", wheel)
    assert facts(server) is None


@pytest.mark.quick
def test_the_catalogue_answers_for_nvidias_large_libraries(server):
    path = "nvidia/cu13/lib/libcublas.so.13"
    assert "libcublasLt.so.13" in facts(server, "nvidia-cublas==13.0.0.19", path, offline=True).needed
    assert facts(server, "nvidia-cublas==13.0.0.19", path, offline=True, symbols=True) is None


def test_the_catalogue_has_the_exports_of_a_library_whose_start_lacks_them():
    with open_index(Settings()) as index:
        wanted = [Requirement("nvidia-cusparselt-cu13==0.8.1")]
        (provider,) = resolve(index, wanted, Platform("aarch64", PythonVersion(12))).installed
        file, path = index.file_of(provider), "nvidia/cusparselt/lib/libcusparseLt.so.0"
        recorded = catalogue.recorded_exports("libcusparseLt.so.0", file.sha256)
        assert "cusparseLtMatmul" in recorded and exports_at_start(index, file, path) == []
        assert library_facts(index, provider, path, symbols=True).symbols.exports == set(recorded)
    assert catalogue.recorded_exports("libcusparseLt.so.0", "0" * 64) == []
