"""Fatbins from nvcc, with cuobjdump as the reference; and damaged ones."""

import functools
import random
import re
import subprocess
import zipfile
from collections import Counter

import pytest

from tests.support.binaries import compilers, library
from tests.support.downloads import download
from tests.support.elf_bytes import ElfBytes, fatbin_bytes, with_fatbins
from tests.support.session import default_session
from tests.support.wheels import make_wheel
from tms_wheelkit.cuda import fatbin
from tms_wheelkit.cuda.versions import CudaVersion
from tms_wheelkit.elf.image import BytesSource
from tms_wheelkit.elf.read import read_elf
from tms_wheelkit.platforms import host_arch
from tms_wheelkit.runtime.toolkit import provision_cuda
from tms_wheelkit.wheel.contents import read_binary
from tms_wheelkit.wheel.read import read_wheel

CUOBJDUMP = {
    "x86_64": "192bc5e073d6cf5cb9d56a93802b00824bae5900cebcc43060a1416c3da7647a",
    "aarch64": "3cd681273e036060cfc7198f744647481d8a4a72d1e7014535886ef04f4469af",
}
WITH_PTX = "-gencode=arch=compute_80,code=[sm_80,compute_80]"
CUBIN, PTX = 2, 1


@pytest.fixture(scope="module")
def cuobjdump(tmp_path_factory):
    program = tmp_path_factory.mktemp("cuobjdump") / "cuobjdump"
    with zipfile.ZipFile(download("nvidia-cuda-cuobjdump", CUOBJDUMP[host_arch()])) as wheel:
        program.write_bytes(wheel.read("nvidia/cu13/bin/cuobjdump"))
    program.chmod(0o755)
    return program


@pytest.fixture(scope="module")
def nvcc(tmp_path_factory):
    folder = tmp_path_factory.mktemp("nvcc")
    for name in "ab":
        (folder / f"{name}.cu").write_text(f"__global__ void {name}(int *p) {{ *p = 1; }}")
    cuda = provision_cuda(host_arch(), CudaVersion(13, 0), default_session())

    @functools.cache
    def run(output, *arguments):
        command = [cuda.nvcc, "-ccbin", compilers(host_arch()).cxx, "-Xcompiler=-fPIC", "-o", output]
        subprocess.run([*command, *arguments], cwd=folder, check=True)
        return folder / output

    return run


def host_link(*objects):
    return library(source="", flags=tuple(map(str, objects)), arch=host_arch())


def fatbins(path):
    _, found, defect = read_binary(BytesSource(path.read_bytes()))
    assert defect is None
    return found


def targets(path):
    return [{f"{code.kind} {code.sm}{code.suffix}" for code in codes} for codes in fatbins(path)]


def listed(cuobjdump, path):
    listing = subprocess.run([cuobjdump, "-all", "-lelf", "-lptx", path], capture_output=True, text=True)
    return Counter(re.findall(r"sm_(\d+a?)f?\.(cubin|ptx)", listing.stdout))


def counted(path):
    codes = (code for codes in fatbins(path) for code in codes)
    return Counter((f"{code.sm}{code.suffix}".rstrip("f"), code.kind) for code in codes)


def test_each_source_file_is_a_fatbin(nvcc, cuobjdump):
    specific = [f"-gencode=arch=compute_{code},code=sm_{code}" for code in ("90a", "100f")]
    path = host_link(
        nvcc("a.o", "-c", "a.cu", WITH_PTX), nvcc("b.o", "-c", "b.cu", *specific, "-Xfatbin=-compress-all")
    )
    assert targets(path) == [{"cubin 80", "ptx 80"}, {"cubin 90a", "cubin 100f"}]
    assert counted(path) == listed(cuobjdump, path)
    assert [code.isa for code in fatbins(path)[0] if code.kind == "ptx"] == [(9, 0)]


def test_the_empty_device_link_is_left_out(nvcc, cuobjdump):
    path = nvcc("plain.so", "-shared", nvcc("a.o", "-c", "a.cu", WITH_PTX))
    assert ("75", "cubin") in listed(cuobjdump, path)
    assert targets(path) == [{"cubin 80", "ptx 80"}]


def test_relocatable_ptx_counts_for_the_linked_code(nvcc, cuobjdump):
    path = nvcc("rdc.so", "-shared", "-rdc=true", "a.cu", "b.cu", WITH_PTX)
    assert targets(path) == [{"cubin 80", "ptx 80"}] * 2
    assert counted(path) == listed(cuobjdump, path)


def test_a_fatbin_with_only_relocatable_ptx_is_kept(nvcc):
    path = nvcc("ptx.so", "-shared", "-rdc=true", "a.cu", "-gencode=arch=compute_80,code=compute_80")
    assert {"ptx 80"} in targets(path)


def test_a_cubin_is_an_object(nvcc):
    elf = read_elf(nvcc("a.cubin", "-cubin", "-arch=sm_90", "a.cu"))
    assert (elf.machine, elf.kind, elf.defects) == ("cuda", "object", ())


def test_a_device_link_is_found_through_a_relocation(tmp_path):
    source = with_fatbins(fatbin_bytes((CUBIN, 80, 0)), fatbin_bytes((PTX, 80, 0)), linked=True)
    elf = ElfBytes(library(source=source))
    elf.put(elf.section(".nvFatBinSegment") + 8, "Q", 0)
    assert targets(elf.saved(tmp_path / "lld.so")) == [{"cubin 80", "ptx 80"}]


def test_padding_and_unknown_kinds_are_ordinary():
    first, second = fatbin_bytes((CUBIN, 90, 0), (64, 90, 0)), fatbin_bytes((PTX, 120, 0))
    source = with_fatbins(first + bytes(5001) + second + bytes(3))
    assert targets(library(source=source)) == [{"cubin 90"}, {"ptx 120"}]


@pytest.mark.parametrize(
    ("name", "flags"),
    [
        ("two.so", ["a.cu", "b.cu", WITH_PTX]),
        ("rdc.so", ["-rdc=true", "a.cu", "b.cu", WITH_PTX]),
    ],
)
def test_section_headers_change_nothing(nvcc, name, flags, tmp_path):
    path = nvcc(name, "-shared", *flags)
    stripped = ElfBytes(path).without_sections().saved(tmp_path / name)
    assert fatbins(stripped) == fatbins(path)
    roles = [{c.offset: c.role for c in fatbin.containers_in_file(each)} for each in (path, stripped)]
    assert roles[0] == roles[1]


@pytest.mark.parametrize("cuda", ["12.8", "13.0"])
@pytest.mark.parametrize("target", ["90", "90a", "120", "120a"])
def test_a_cubin_or_ptx_file_is_read_as_cuobjdump_reads_it(cuobjdump, cuda, target, tmp_path):
    (tmp_path / "a.ptx").write_text(
        f"//\n// A comment\n\n.version 8.7\n.target sm_{target}\n.address_size 64\n.visible .entry k() {{ ret; }}"
    )
    ptxas = provision_cuda(host_arch(), CudaVersion.parse(cuda), default_session()).nvcc.with_name("ptxas")
    subprocess.run([ptxas, f"-arch=sm_{target}", "a.ptx", "-o", "a.cubin"], cwd=tmp_path, check=True)
    assert targets(tmp_path / "a.ptx") == [{f"ptx {target}"}]
    assert targets(tmp_path / "a.cubin") == [{f"cubin {target}"}]
    assert counted(tmp_path / "a.cubin") == listed(cuobjdump, tmp_path / "a.cubin")


@pytest.mark.parametrize("seed", range(9))
def test_fatbins_are_found_among_look_alikes_in_any_file(nvcc, cuobjdump, seed, tmp_path, monkeypatch):
    real = [
        nvcc("a.fatbin", "-fatbin", "a.cu", WITH_PTX),
        nvcc("b.fatbin", "-fatbin", "b.cu", "-arch=sm_90a", "-Xfatbin=-compress-all"),
    ]
    rng = random.Random(seed)
    chosen, data = rng.choices(real, k=rng.randrange(5)), b""
    for path in (*chosen, None):
        start = rng.choice(real).read_bytes()[: rng.choice([4, 8, 16, 20])]
        data += rng.randbytes(rng.randrange(3000)) + start + rng.randbytes(rng.randrange(64, 3000))
        data += path.read_bytes() if path else b""
    file = tmp_path / "data"
    file.write_bytes(data)
    if seed % 3:
        elf = ElfBytes(library(source=f'asm(".pushsection .rodata; .incbin \\"{file}\\"; .popsection");'))
        (elf if seed % 3 == 1 else elf.without_sections()).saved(file)
    found = list(fatbin.containers_in_file(file))
    assert [file.read_bytes()[c.offset :][: c.size] for c in found] == [path.read_bytes() for path in chosen]
    assert {container.role for container in found} <= {"loose"}
    assert counted(file) == sum((listed(cuobjdump, path) for path in chosen), Counter())
    # Chunks of a few bytes cut through the headers.
    monkeypatch.setattr("tms_wheelkit.wheel.contents._HELD_WHOLE", 0)
    monkeypatch.setattr("tms_wheelkit.wheel.unpack._INPUT_SIZE", rng.choice([5, 13, 4096]))
    assert read_wheel(make_wheel(tmp_path, {"demo/data": file})).members[0].fatbins == fatbins(file)


SOUND = fatbin_bytes((CUBIN, 90, 0))


@pytest.mark.parametrize(
    ("data", "words"),
    [
        (b"junk" + SOUND, "no header at offset"),
        (SOUND + SOUND[:9], "no header at offset"),
        (SOUND[:-8], "does not fit its section"),
        (SOUND[:6] + bytes(10), "does not fit its section"),
        (SOUND[:20] + bytes(12) + SOUND[32:], "entry at offset"),
        (SOUND[:24] + b"\xff" * 8 + SOUND[32:], "entry at offset"),
    ],
    ids=["junk", "cut header", "cut entries", "no header size", "no entry size", "huge entry"],
)
def test_a_damaged_fatbin_is_a_defect_of_the_wheel(data, words, tmp_path):
    inventory = read_wheel(make_wheel(tmp_path, {"demo/k.so": library(source=with_fatbins(data))}))
    (defect,) = inventory.defects
    assert (defect.check, defect.file, defect.fatal) == ("elf-malformed", "demo/k.so", True)
    assert words in defect.message
    assert inventory.members[0].elf.kind == "library"


@pytest.mark.quick
def test_entries_past_the_limit_are_refused(monkeypatch):
    monkeypatch.setattr(fatbin, "MAX_ENTRIES", 10)
    assert len(list(fatbin.read_containers(BytesSource(SOUND * 10), 0, len(SOUND) * 10))) == 10
    for data in (SOUND * 11, fatbin_bytes() * 11, fatbin_bytes(*[(CUBIN, 90, 0)] * 11)):
        with pytest.raises(fatbin.MalformedFileError, match="limit of 10"):
            list(fatbin.read_containers(BytesSource(data), 0, len(data)))
