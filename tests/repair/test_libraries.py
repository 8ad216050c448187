"""What repair takes out of a wheel, and what it copies in."""

import hashlib
import json
import shutil

import pytest

from tests.support.binaries import library, module
from tests.support.verifying import (
    CUDART,
    RUNTIME,
    TO_CU13,
    calling,
    cuda_wheel,
    defining,
    elf_in,
    found,
    header_values,
    opening,
    repair,
    verify,
)
from tests.support.wheels import make_wheel, members_of
from tms_wheelkit.analysis import python_hints

NVRTC = "libnvrtc.so.13"


@pytest.mark.parametrize(
    ("bundled", "soname", "package"),
    [
        ("libcublas-1a2b3c4d.so.13.1.0.3", "libcublas.so.13", "nvidia-cublas>="),
        ("libcudnn.so.9", "libcudnn.so.9", "nvidia-cudnn-cu13>="),
        ("libnccl.3eda8113.so.2", "libnccl.so.2", "nvidia-nccl-cu13>="),
        ("libnvshmem_host-0badcafe.so.3.4.5", "libnvshmem_host.so.3", "nvidia-nvshmem-cu13>="),
        ("libnvpl_blas_core-12345678.so.0", "libnvpl_blas_core.so.0", "nvpl-blas>="),
    ],
)
def test_a_fat_wheel_becomes_a_small_one(tmp_path, bundled, soname, package):
    files = {
        "demo/_C.so": module(needs=[CUDART, bundled], rpath="$ORIGIN/../demo.libs"),
        f"demo.libs/{bundled}": library(bundled),
    }
    report, repaired = repair(cuda_wheel(tmp_path, files, requires=()))
    assert not found(report)
    assert not any(name.startswith("demo.libs") for name in members_of(repaired))
    elf = elf_in(repaired, "demo/_C.so")
    assert (elf.needed[1], "$ORIGIN/../demo.libs" in elf.rpath) == (soname, False)
    assert any(line.startswith(package) for line in header_values(repaired))
    assert any(
        change.action == "summary" and "bytes" in change.message for change in report.wheels[0].changes
    )


def test_version_needs_follow_the_real_soname(tmp_path):
    (tmp_path / "versions").write_text(f"{CUDART} {{ global: *; }};")
    mangled = "libcudart-1fcab983.so.13.0.96"
    copy = library(
        mangled, source=defining("cudaFree"), flags=(f"-Wl,--version-script={tmp_path / 'versions'}",)
    )
    files = {
        "demo/_C.so": module(source=calling("cudaFree"), needs=[copy], runpath="$ORIGIN"),
        f"demo/{mangled}": copy,
    }
    report, repaired = repair(cuda_wheel(tmp_path, files, requires=()), load=True)
    assert (report.findings, report.wheels[0].loaded) == ((), ("demo/_C.so",))
    assert elf_in(repaired, "demo/_C.so").version_needs[CUDART] == (CUDART,)


def test_a_bundled_driver_goes_and_is_not_required(tmp_path):
    stub = "libcuda-1a2b3c4d.so.1"
    report, repaired = repair(
        make_wheel(tmp_path, {"demo/_C.so": module(needs=[stub]), f"demo/{stub}": library(stub)})
    )
    assert (report.findings, report.wheels[0].requires) == ((), ())
    assert elf_in(repaired, "demo/_C.so").needed[0] == "libcuda.so.1"


@pytest.mark.parametrize(
    ("python", "options", "stays"),
    [
        (f"ctypes.CDLL(here + '/{NVRTC}')", {}, True),
        (f"ctypes.CDLL(here + '/{NVRTC}')", {"needs": [NVRTC]}, True),
        (f"ctypes.CDLL(join(site, 'nvidia', 'cu13', 'lib', '{NVRTC}'))", {"needs": [NVRTC]}, False),
        ("", {"source": opening("libnvrtc.so")}, True),
        ("", {"source": opening(NVRTC)}, False),
    ],
)
def test_a_copy_that_is_opened_by_its_own_name_stays_with_its_package(tmp_path, python, options, stays):
    copies = {f"demo/{name}": library(name) for name in (NVRTC, "libnvrtc-builtins.so.13.0")}
    copies["demo/libnvrtc.so"] = library(NVRTC, source="")
    files = {"demo/__init__.py": python, "demo/_C.so": module(runpath="$ORIGIN", **options)}
    report, repaired = repair(make_wheel(tmp_path, files | copies))
    assert copies.keys() & members_of(repaired).keys() == (copies.keys() if stays else set())
    # The builtins, whose name has the minor in it, must not hold nvrtc to that minor.
    assert report.wheels[0].requires == (() if stays else (RUNTIME.replace("runtime", "nvrtc"),))


def test_a_copy_that_pip_has_only_for_the_other_architecture_stays(tmp_path):
    files = {"demo/_C.so": module(needs=["libcudnn.so.8"]), "demo/libcudnn.so.8": library("libcudnn.so.8")}
    report, repaired = repair(make_wheel(tmp_path, files), cuda="12.4")
    assert (report.ok, report.wheels[0].requires, "demo/libcudnn.so.8" in members_of(repaired)) == (
        True,
        (),
        True,
    )


def test_a_copy_that_is_linked_by_its_path_goes(tmp_path):
    files = {"demo/_C.so": module(needs=[f"$ORIGIN/{CUDART}"]), f"demo/{CUDART}": library(CUDART)}
    report, repaired = repair(make_wheel(tmp_path, files))
    assert (found(report), elf_in(repaired, "demo/_C.so").needed[0]) == (set(), CUDART)


@pytest.mark.parametrize(
    ("python", "needs", "kept"),
    [
        ("", ["libx.so.1"], {"libx.so.1"}),
        ("load('libx.so')", ["libx.so.1"], {"libx.so.1", "libx.so"}),
        ("load(f'lib{name}.so')", [], {"libx.so.1", "libx.so", "libx.so.1.2"}),
    ],
)
def test_of_copies_the_sonames_and_those_in_use_stay(tmp_path, python, needs, kept):
    files = {f"demo/{name}": library("libx.so.1") for name in ("libx.so", "libx.so.1", "libx.so.1.2")}
    _, repaired = repair(
        make_wheel(tmp_path, files | {"demo/__init__.py": python, "demo/_C.so": module(needs=needs)})
    )
    assert {name[5:] for name in members_of(repaired) if "libx" in name} == kept


def test_a_wheel_with_headers_keeps_the_name_that_others_link(tmp_path):
    files = {f"demo/{name}": library("libx.so.1") for name in ("libx.so", "libx.so.1", "libx.so.1.2")}
    _, repaired = repair(
        make_wheel(tmp_path, files | {"demo/x.h": "", "demo/_C.so": module(needs=["libx.so.1"])})
    )
    assert {name[5:] for name in members_of(repaired) if "libx" in name} == {"libx.so", "libx.so.1"}


@pytest.fixture
def lib_dir(tmp_path):
    folder = tmp_path / "my libs"
    folder.mkdir()
    shutil.copy(library("libnuma.so.1"), folder / "libnuma.so.1.0.0")
    (folder / "libnuma.so.1").symlink_to("libnuma.so.1.0.0")
    shutil.copy(
        library("libarm_compute.so", needs=["libnuma.so.1", "libgomp.so.1", CUDART], runpath="/build"),
        folder / "libarm_compute.so",
    )
    for never in ("libcuda.so.1", CUDART, "libpython3.12.so.1.0"):
        shutil.copy(library(never), folder / never)
    return folder


def test_libraries_are_copied_in_with_all_that_they_need(tmp_path, lib_dir):
    wheel = cuda_wheel(tmp_path, needs=["libarm_compute.so", "libcuda.so.1"], runpath=None, requires=())
    report, repaired = repair(wheel, lib_dir=lib_dir, load=True)
    assert (found(report), len(report.wheels[0].loaded)) == (set(), 4)
    digest = hashlib.sha256((lib_dir / "libnuma.so.1").read_bytes()).hexdigest()
    copies = sorted(name for name in members_of(repaired) if name.startswith("demo.libs/"))
    assert [name.partition("-")[0] for name in copies] == [
        f"demo.libs/lib{n}" for n in ("arm_compute", "gomp", "numa")
    ]
    assert elf_in(repaired, copies[2]).soname == f"libnuma-{digest[:8]}.so.1"
    assert set(elf_in(repaired, copies[0]).search_path) == {"$ORIGIN", TO_CU13}
    sbom = json.loads(members_of(repaired)["demo-1.0.dist-info/sboms/tms-wheelkit.cdx.json"])
    [numa] = (component for component in sbom["components"] if component["name"] == "libnuma")
    assert (len(sbom["components"]), numa["hashes"][0]["content"]) == (3, digest)
    assert "version" not in numa and numa["purl"] == f"pkg:generic/libnuma?checksum=sha256:{digest}"
    assert repair(repaired, lib_dir=lib_dir)[1].read_bytes() == repaired.read_bytes()


def test_a_library_is_found_without_its_link_and_copied_once_for_all_its_names(tmp_path, lib_dir):
    (lib_dir / "libnuma.so.1").rename(lib_dir / "libnuma.so")
    wheel = make_wheel(tmp_path, {"demo/_C.so": module(needs=["libnuma.so.1", "libnuma.so"])})
    report, repaired = repair(wheel, lib_dir=lib_dir)
    assert (found(report), sum("libnuma" in name for name in members_of(repaired))) == (set(), 1)


def test_exclude_leaves_a_library_to_the_user(tmp_path, lib_dir):
    wheel = cuda_wheel(tmp_path, needs=["libnuma.so.1", CUDART], runpath=None, requires=())
    report, repaired = repair(wheel, lib_dir=lib_dir, exclude=["libnuma.so*", "libcudart.so*"])
    assert (report.ok, report.wheels[0].changes, members_of(repaired).keys()) == (
        True,
        (),
        members_of(wheel).keys(),
    )


@pytest.mark.parametrize("name", ["libforeign.so", "libgone.so"])
def test_what_cannot_be_copied_gets_the_wheel_rejected(tmp_path, lib_dir, name):
    shutil.copy(library("libforeign.so", arch="x86_64"), lib_dir / "libforeign.so")
    report, written = repair(make_wheel(tmp_path, {"demo/_C.so": module(needs=[name])}), lib_dir=lib_dir)
    assert found(report, "library-not-found") == {("error", "demo/_C.so", name)}
    assert list((tmp_path / "out").rglob("*.whl")) == [tmp_path / "out" / "rejected" / written.name]


CUDNN = "libcudnn.so.9"


@pytest.mark.parametrize(
    ("copy", "python", "options", "settings", "stays"),
    [
        (CUDART, "", {"needs": [CUDART]}, {}, False),
        (CUDART, "", {"needs": [CUDART]}, {"exclude": CUDART}, False),
        (CUDART, f"CDLL(here + '/{CUDART}')", {"needs": [CUDART]}, {}, True),
        (CUDART, f"CDLL(here + '/{CUDART}')", {}, {"exclude": CUDART}, True),
        (CUDART, f"CDLL(join(site, 'nvidia', '{CUDART}'))", {"needs": [CUDART]}, {}, False),
        ("libcudart.so", "", {"source": opening("libcudart.so")}, {}, True),
        (CUDNN, "", {"needs": [CUDNN]}, {}, False),
        (CUDNN, f"CDLL(here + '/{CUDNN}')", {}, {}, True),
        ("libcudnn.so.8", "", {"needs": ["libcudnn.so.8"]}, {}, True),
    ],
)
def test_verify_advises_repair_for_just_the_copies_that_repair_removes(
    tmp_path, copy, python, options, settings, stays
):
    files = {
        "demo/__init__.py": python,
        "demo/_C.so": module(runpath=f"$ORIGIN:{TO_CU13}", **options),
        f"demo/{copy}": library(CUDART if copy == "libcudart.so" else copy),
    }
    wheel = cuda_wheel(tmp_path, files)
    findings = verify(wheel, max_size="1KB", **settings).findings
    fixes = [f.fix for f in findings if f.check in ("bundled-cuda", "library-shadowed", "wheel-size")]
    assert len(fixes) > 1
    assert {"run tms-wheelkit repair" in fix and ", then run" not in fix for fix in fixes} == {not stays}
    assert (f"demo/{copy}" in members_of(repair(wheel, **settings)[1])) == stays


def test_verify_promises_nothing_of_torch_whose_python_only_repair_reads(tmp_path, monkeypatch):
    files = {
        "demo/cuda.py": f"CDLL(here + '/{CUDART}')",
        "demo/libc10.so": library("libc10.so"),
        f"demo/{CUDART}": library(CUDART),
    }
    wheel = make_wheel(tmp_path, files)
    assert f"demo/{CUDART}" in members_of(repair(wheel)[1])
    monkeypatch.delattr(python_hints, "read_members")
    [finding] = verify(wheel).findings
    assert finding.fix.startswith("require nvidia-cuda-runtime in its place")
