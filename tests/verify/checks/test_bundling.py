import pytest

from tests.support.binaries import library, module
from tests.support.verifying import (
    CUDART,
    RUNTIME,
    TO_CU13,
    cuda_wheel,
    defining,
    found,
    noted,
    opening,
    verify,
)
from tests.support.wheels import AARCH64, X86_64, make_wheel

NVRTC = "nvidia-cuda-nvrtc==13.0.88"


@pytest.mark.parametrize("name", ["libcuda.so.1", "libcuda-1a2b3c4d.so.580.65.06", "libnvidia-ml.so.1"])
def test_a_bundled_driver(tmp_path, name):
    assert found(verify(make_wheel(tmp_path, {f"demo.libs/{name}": library(name)}))) == {
        ("error", "bundled-driver")
    }


@pytest.mark.parametrize("name", [CUDART, "libcudart.3eda8113.so.13", "libnvjpeg-1fcab983.so.13.1.0.59"])
def test_a_bundled_library_that_pip_provides(tmp_path, name):
    assert noted(verify(make_wheel(tmp_path, {f"demo.libs/{name}": library(name)}))) == {
        ("warning" if name == CUDART else "note", "bundled-cuda")
    }


def test_look_alikes_are_not_nvidias(tmp_path):
    files = {f"demo/{name}": library(name) for name in ("libcuda_utils.so", "libcublas_wrapper.so.13")}
    assert not found(verify(make_wheel(tmp_path, files)))


@pytest.mark.parametrize(
    ("names", "runpath", "warns"),
    [
        (["libcudart.so"], TO_CU13, True),
        ([CUDART], None, True),
        (["libcublas.so.13"], TO_CU13, True),
        ([CUDART], TO_CU13, False),
        (["libcudart.so", "libcudart.so.12", CUDART], TO_CU13, False),
        (["libcuda.so.1", "libcuda.so"], None, False),
    ],
)
def test_names_given_to_dlopen(tmp_path, names, runpath, warns):
    wheel = cuda_wheel(tmp_path, {"demo/_C.so": module(source=opening(*names), runpath=runpath)})
    assert found(verify(wheel)) == ({("warning", "dlopen-name")} if warns else set())


@pytest.mark.parametrize("with_builtins", [False, True])
def test_bundled_nvrtc_needs_its_builtins(tmp_path, with_builtins):
    builtins = "libnvrtc-builtins.so.13.0"
    files = {"demo/libnvrtc.so.13": library("libnvrtc.so.13", source=opening(builtins), runpath="$ORIGIN")}
    files |= {f"demo/{builtins}": library(builtins)} if with_builtins else {}
    expected = set() if with_builtins else {("error", "demo/libnvrtc.so.13", builtins)}
    assert found(verify(make_wheel(tmp_path, files)), "dlopen-name") == expected


@pytest.mark.parametrize(("tag", "expected"), [("runpath", {("error", "dlopen-name")}), ("rpath", set())])
def test_pips_nvrtc_finds_its_builtins_only_through_an_rpath(tmp_path, tag, expected):
    files = {"demo/_C.so": module(needs=["libnvrtc.so.13"], **{tag: TO_CU13})}
    assert found(verify(cuda_wheel(tmp_path, files, requires=[RUNTIME, NVRTC]))) == expected


@pytest.mark.parametrize("is_linked", [False, True])
def test_nvrtc_takes_builtins_that_are_linked_beside_it(tmp_path, is_linked):
    weak = "extern char get[] __attribute__((weak)); void *getter = get;"
    nvrtc = library("libnvrtc-1a2b3c4d.so.12", source=weak + opening("libnvrtc-builtins.so.12.0"))
    builtins = library("libnvrtc-builtins-1a2b3c4d.so.12.0", source=defining("get"))
    files = {
        "demo/_C.so": module(needs=[nvrtc, *[builtins] * is_linked], runpath="$ORIGIN"),
        "demo/libnvrtc-1a2b3c4d.so.12": nvrtc,
        "demo/libnvrtc-builtins-1a2b3c4d.so.12.0": builtins,
    }
    assert verify(make_wheel(tmp_path, files)).ok == is_linked


def test_a_static_nvrtc_has_its_builtins_inside(tmp_path):
    assert not found(
        verify(make_wheel(tmp_path, {"demo/_C.so": module(source=opening("libnvrtc-builtins.so.13.0"))}))
    )


@pytest.mark.parametrize(
    ("parts", "is_whole"), [([""], False), (["_ops", "_cnn"], False), (["", "_ops", "_cnn"], True)]
)
def test_a_part_of_cudnn(tmp_path, parts, is_whole):
    files = {f"demo/libcudnn{part}.so.9": library(f"libcudnn{part}.so.9") for part in parts}
    assert bool(found(verify(make_wheel(tmp_path, files)), "library-shadowed")) != is_whole


def test_python_that_looks_into_nvidias_folder_may_hand_dlopen_the_path(tmp_path):
    files = {"demo/_C.so": module(source=opening(CUDART)), "demo/find.py": "from nvidia.cu13 import lib"}
    assert not found(verify(cuda_wheel(tmp_path, files)))


def test_an_unversioned_name_in_nvidias_own_library_is_not_the_authors_to_change(tmp_path):
    cupti = library("libcupti.so.13", source=opening("libcudart.so"))
    assert found(verify(make_wheel(tmp_path, {"demo/libcupti.so.13": cupti}))) == {
        ("warning", "bundled-cuda")
    }


@pytest.mark.parametrize(
    ("python", "opened", "opener"),
    [
        (f"CDLL(here + '/{CUDART}')", CUDART, "demo/__init__.py"),
        ("", "libcudart.so", "demo/_C.so"),
        ("", CUDART, None),
    ],
)
def test_the_fix_names_code_that_repair_cannot_redirect(tmp_path, python, opened, opener):
    files = {
        "demo/__init__.py": python,
        "demo/_C.so": module(source=opening(opened), runpath="$ORIGIN"),
        f"demo/{opened}": library(CUDART),
    }
    [finding] = verify(make_wheel(tmp_path, files)).findings
    assert finding.fix.startswith(f"have {opener} open" if opener else "run tms-wheelkit repair")


@pytest.mark.parametrize(("arch", "tag", "warns"), [("aarch64", AARCH64, False), ("x86_64", X86_64, True)])
def test_a_library_that_pip_has_for_one_architecture_only(tmp_path, arch, tag, warns):
    wheel = make_wheel(tmp_path, {"demo/libcudnn.so.8": library("libcudnn.so.8", arch=arch)}, tag=tag)
    assert bool(found(verify(wheel), "bundled-cuda")) == warns
