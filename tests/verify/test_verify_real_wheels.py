"""Published wheels: no error on those that work, and the true faults of the others."""

import functools
from typing import NamedTuple

import pytest

from tests.support.broken_torch import broken_torch, published_torch
from tests.support.downloads import download
from tests.support.verifying import CUDART, found, verify

pytestmark = pytest.mark.real


class Published(NamedTuple):
    project: str
    sha256: str
    errors: str = ""
    warnings: str = ""


WHEELS = {
    "torchvision-0.29.2-aarch64": Published(
        "torchvision",
        "a47f8f586df22d9e8e436854f9f613448e36788af8fb2e0eba91516034df2189",
    ),
    "bitsandbytes-0.50.2-aarch64": Published(
        "bitsandbytes",
        "d5772560dd94c4d9c57f50c9b017450a1707f7687bfd4b3dc86f7342aafe721e",
        warnings="search-path",
    ),
    "rmm_cu13-26.10.0-aarch64": Published(
        "rmm-cu13",
        "c15b9e3632f713e49912895ec3bc22d4cfb56fb6e9bddb21a635001dd9901322",
    ),
    "cupy_cuda12x-14.3.0-aarch64": Published(
        "cupy-cuda12x",
        "25220ea985559999d3495c411e34cf95654cdf54ec9c787c088fd4bbf80171d3",
        warnings="wheel-size",
    ),
    "onnxruntime_gpu-1.31.1-aarch64": Published(
        "onnxruntime-gpu",
        "a0f1725c5a6d1ef82d63498b5ebc25e2c90c9560e91dc76db9be4a49162d4d33",
        warnings="wheel-size load-order",
    ),
    "numpy-2.5.5-aarch64": Published(
        "numpy",
        "a0750f2156d53446caca85663d0b65d67214e1664b9050454a731ea1418d176a",
    ),
    "torch_memory_saver-0.0.10-aarch64": Published(
        "torch-memory-saver",
        "3a34cfcecfe83c55dd17927dc17cc17ef6c3fb9e31a545ea2b34b6225f1dbaca",
        errors="platform-tag library-not-found dependency-missing",
        warnings="duplicate-library",
    ),
    "ctranslate2-4.4.0-x86_64": Published(
        "ctranslate2",
        "7653f1f22da29bbb0ba5704ac27b1a3fbde1f34b2b65a703dd20f7e2331eb03c",
        errors="executable-stack search-path",
        warnings="library-shadowed dlopen-name",
    ),
    "warp_lang-1.20.1-aarch64": Published(
        "warp-lang",
        "4bd7497f08bed7325592193a65bb5b8d07c522f3750adc3abbe8afa9326d82dd",
        errors="platform-tag",
        warnings="wheel-size",
    ),
    # It preloads the libraries that a JSON file names.
    "faiss_gpu_cu12-1.14.1.post1-x86_64": Published(
        "faiss-gpu-cu12",
        "d997b9a4d9c7697e3ce39576edb91733c20ac2e81b455b4c08afea9d69e894cf",
    ),
    # Its nvrtc gets the builtins by linking, so it has to stay bundled.
    "cumm_cu120-0.6.3-x86_64": Published(
        "cumm-cu120",
        "ebfb6a8c72d81c5376212cfebd98c05cad0e9d325d956d7aca6307a09f1bddd4",
    ),
    # It imports a package that loads cudart, and a library with one of its symbols.
    "cudaq_qec_cu12-0.8.1-aarch64": Published(
        "cudaq-qec-cu12",
        "dd5814cb0cb0ecfc135c751186617231158b56cc7d96b4a763b6f6f010604f88",
        warnings="library-not-found load-order symbol-missing",
    ),
    # Its Python finds NCCL for the dlopen.
    "xgboost-3.4.1-aarch64": Published(
        "xgboost",
        "7faaf99de26719c22bfae883a02bd56b5a3c2203122616e563cc72b7191b5c96",
    ),
    "jax_cuda13_plugin-0.12.1-aarch64": Published(
        "jax-cuda13-plugin",
        "5ba8947a008e2f9504383a01577a1712df88922df2b03a89a78caeb2c2a76b5c",
    ),
    # Modules for CUDA 12 and 13, many of them equal.
    "cuda_core-1.3.1-x86_64": Published(
        "cuda-core",
        "20860d7953dcdf8c01c649f0b3f89d06b0d8ecd20937075f35df61e75af597f5",
        warnings="symbol-missing",
    ),
    "cuda_bindings-13.5.1-aarch64": Published(
        "cuda-bindings",
        "956b02834f51bbc18149f1b064ec494027bd30af164cbedcb2f836958ef36ddc",
    ),
    # It admits torch 2.11, which lacks some of the stable symbols that it uses.
    "torchaudio-2.11.1-aarch64": Published(
        "torchaudio",
        "ad1175202b5cdb7585a38c1330845430e128c4ed8ceb770639318aa40fc1994b",
        warnings="symbol-missing",
    ),
    # A plugin for each FFmpeg.
    "torchcodec-1.0.0-x86_64": Published(
        "torchcodec",
        "8c6e3b826fe8ba9250cf40887a728df15637a251edf0ee18dfee04f733b553da",
        warnings="library-not-found load-order dependency-missing",
    ),
    "nvidia_cuda_cupti_cu12-12.9.79-x86_64": Published(
        "nvidia-cuda-cupti-cu12",
        "096bcf334f13e1984ba36685ad4c1d6347db214de03dbb6eebb237b41d9d934f",
    ),
    "opencv_python_headless-5.1.0.95-aarch64": Published(
        "opencv-python-headless",
        "11d9753e15b8b3c56e6aa765139f722ca19ff26016d43bc81035f5d122731a81",
    ),
    # A plugin lacks the search path that the module has.
    "pennylane_lightning_gpu-0.45.0-aarch64": Published(
        "pennylane-lightning-gpu",
        "3fa52f6b04806064c51e085d0a2a322c66770ab1f344d3443838436b82bc177b",
        errors="library-not-found",
        warnings="library-not-found",
    ),
    # It says manylinux1.
    "torchvision-0.20.1-x86_64": Published(
        "torchvision",
        "17cd78adddf81dac57d7dccc9277a4d686425b1c55715f308769770cb26cad5c",
        errors="platform-tag",
    ),
    # Its plugins are loaded after a sibling, which has the path.
    "openmm_cuda_13-8.6.1-aarch64": Published(
        "openmm-cuda-13",
        "91105f83eb65711432e8dea55476f199ee8a59c0654d2ee9afad3c3461b38eef",
        warnings="library-not-found load-order",
    ),
    # 129 modules count on libcudf.load_library().
    "pylibcudf_cu13-26.10.2-aarch64": Published(
        "pylibcudf-cu13",
        "414cb9f6600fffc2d60814c81ab9dc7e8f9aed648847e4fdf0a49d1ae9314f21",
    ),
    # It is built for CUDA 12, and the torch that it gets for 13.
    "xformers-0.0.35-x86_64": Published(
        "xformers",
        "ccc73c7db9890224ab05f5fb60e2034f9e6c8672a10be0cf00e95cbbae3eda7c",
        errors="library-not-found dependency-missing cuda-mismatch",
    ),
    # It uses torch's C++ symbols under torch>=2.6.0, and the newest torch lacks one.
    "torch_harmonics-0.9.1-x86_64": Published(
        "torch-harmonics",
        "4bc1abc568d350316c23bea9a52108d8d4eb2af4fb2047bb1df90d9aa355252a",
        errors="symbol-missing",
        warnings="torch-abi symbol-missing",
    ),
    # Its OpenMP backend is tried on demand.
    "numba-0.68.1-aarch64": Published(
        "numba",
        "fc764aa37deab88718de20151af0f53aa72d1c5cb3b54c6eb648473323f80a5c",
        warnings="library-not-found",
    ),
    # A module for each MPI, which users bring.
    "mpi4py-4.1.2-aarch64": Published(
        "mpi4py",
        "0a58e164776acb7b52414548b1bf0e5caafce0ee90345deff147873a64b6b2cc",
        warnings="library-not-found",
    ),
    # C++ and Fortran.
    "scipy-1.18.1-aarch64": Published(
        "scipy",
        "3c085faa2cfa879c5141df483f836f4d691045a078224a670fa570fa01612d89",
    ),
    # Rust, on the stable ABI.
    "cryptography-51.0.1-aarch64": Published(
        "cryptography",
        "51cc4746ce08b4c6eb6d923e2951e020f4caf4f42a9859a9e24a6fa9ca448536",
    ),
}


@functools.cache
def report_on(name):
    return verify(download(WHEELS[name].project, WHEELS[name].sha256))


def checks(report, severity):
    return {check for each, check in found(report) if each == severity}


@pytest.mark.parametrize("name", WHEELS)
def test_verdict(name):
    report, expected = report_on(name), WHEELS[name]
    assert checks(report, "error") == set(expected.errors.split())
    assert checks(report, "warning") == set(expected.warnings.split())


def test_torch_memory_saver_has_a_false_tag_and_no_way_to_cudart():
    report = report_on("torch_memory_saver-0.0.10-aarch64")
    assert {subject for _, _, subject in found(report, "platform-tag")} == {"GLIBCXX_3.4.21"}
    assert {subject for _, _, subject in found(report, "library-not-found")} == {"libcudart.so.12", CUDART}


def test_ctranslate2_has_an_executable_stack_and_a_relative_rpath():
    report = report_on("ctranslate2-4.4.0-x86_64")
    assert found(report, "executable-stack") == {
        ("error", "ctranslate2.libs/libctranslate2-d3638643.so.4.4.0", None)
    }
    assert found(report, "search-path") == {
        ("error", "ctranslate2.libs/libcudnn-463fd6d5.so.8.9.7", "ctranslate2.libs")
    }


def test_warp_needs_a_newer_glibc_than_its_tag():
    assert found(report_on("warp_lang-1.20.1-aarch64"), "platform-tag") == {
        ("error", f"warp/bin/{name}.so", "GLIBC_2.35") for name in ("warp", "warp-clang")
    }


def test_bitsandbytes_libraries_count_as_alternatives():
    [wheel] = report_on("bitsandbytes-0.50.2-aarch64").wheels
    assert (wheel.cuda, wheel.gpus["sm_110"], wheel.gpus["sm_121"]) == (
        ("11", "12", "13"),
        "native",
        "native",
    )


def test_onnxruntimes_hopper_only_kernels_are_not_missed_elsewhere():
    gpus = report_on("onnxruntime_gpu-1.31.1-aarch64").wheels[0].gpus
    assert (gpus["sm_90"], gpus["sm_100"], gpus["sm_121"]) == ("native", "unsupported", "native")


def test_torch():
    report = verify(published_torch(), gpu="gh200, gb200, gb10")
    assert (report.ok, report.wheels[0].cuda) == (True, ("13",))
    assert checks(report, "warning") == {"wheel-size", "search-path", "library-shadowed", "bundled-cuda"}


def test_torch_without_a_way_to_nvidias_libraries():
    report = verify(broken_torch())
    assert checks(report, "error") == {"library-not-found", "dependency-missing"}
    assert ("error", "torch/lib/libtorch_global_deps.so", CUDART) in found(report, "library-not-found")
    assert "/usr/local/cuda/lib64" in {subject for _, _, subject in found(report, "search-path")}
