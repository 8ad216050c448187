"""The changes that the driver makes to a command."""

from types import SimpleNamespace

import pytest

from tests.support.driver import for_gcc, for_nvcc
from tms_wheelkit.builder.inputs import CompileCapacity, cmake_architectures
from tms_wheelkit.cuda.gpus import parse_gpu
from tms_wheelkit.cuda.torch import arch_list

pytestmark = pytest.mark.quick
SM_90, SM_100 = "-gencode=arch=compute_90,code=sm_90", "-gencode=arch=compute_100,code=sm_100"
SM_90A, PTX_100 = "-gencode=arch=compute_90a,code=sm_90a", "-gencode=arch=compute_100,code=compute_100"
TWO_GPUS = {"gpus": ["90", "100"], "ptx": ["100"]}


def nvcc(*words, gpus=("90",), **settings):
    return [word for word in for_nvcc(*words, gpus=gpus, **settings) if word != "--objdir-as-tempdir"]


@pytest.mark.parametrize(
    "flags",
    [
        [],
        ["-gencode", "arch=compute_70,code=sm_70", "-gencode=arch=compute_80,code=compute_80"],
        ["--generate-code=arch=compute_52,code=[compute_52,sm_52]"],
        ["--generate-code", 'arch=compute_80,code="sm_80,compute_80"'],
        ["-gencode arch=compute_70,code=sm_70"],
        ["-arch", "compute_80", "-code", "sm_80"],
        ["-arch=native"],
        ["--gpu-architecture=all-major"],
    ],
)
def test_the_chosen_gpus_replace_the_projects(flags):
    assert nvcc("-c", *flags, "a.cu", **TWO_GPUS) == [
        "-c",
        "a.cu",
        SM_90,
        SM_100,
        PTX_100,
    ]


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        (["-arch=sm_80", SM_90A], [SM_90A, SM_100, PTX_100]),
        (["-arch=sm_90a"], [SM_90A]),
        (["-gencode", "arch=compute_120a,code=sm_120a"], ["-gencode", "arch=compute_120a,code=sm_120a"]),
        (["-ptx", "-arch=sm_80"], ["-ptx", "-arch=sm_80"]),
    ],
)
def test_code_for_one_gpu_alone_stays_so(flags, expected):
    assert nvcc(*flags, **TWO_GPUS) == expected


def test_a_family_serves_each_of_its_gpus_once():
    family = "-gencode=arch=compute_100f,code=sm_100f"
    assert nvcc(SM_90A, family, gpus=["90", "100", "103", "110"]) == [SM_90A, family]


@pytest.mark.parametrize(("gpu", "family"), [("101", "100f"), ("103", "101f")])
def test_thor_under_its_old_number_is_a_family_of_its_own(gpu, family):
    flags = nvcc("-arch=sm_80", f"-arch=sm_{family}", gpus=[gpu])
    assert flags == [f"-gencode=arch=compute_{gpu},code=sm_{gpu}"]


def test_link_time_optimization_is_kept():
    assert nvcc("-dc", "-dlto", "-arch=sm_80") == ["-dc", "-gencode=arch=compute_90,code=lto_90"]
    assert nvcc("-dlink", "-dlto", "-arch=sm_80") == ["-dlink", "-dlto", SM_90]
    assert nvcc("-dlto", "a.cu") == ["a.cu", "-rdc=true", SM_90]
    assert nvcc("-dc", "-dlto", has_device_runtime=False) == ["-dc", SM_90, "--cudadevrt=none"]


@pytest.mark.parametrize(
    ("cuda", "own", "added"),
    [
        ("13.0", [], ["--compress-mode=size"]),
        ("13.0", ["-Xfatbin", "-compress-all"], ["--compress-mode=size"]),
        ("13.0", ["--compress-mode", "speed"], []),
        ("13.0", ["-Xfatbin=-compress-mode=balance"], []),
        ("13.0", ["--no-compress"], []),
        ("12.9", [], []),
    ],
)
def test_cuda_13_compresses_for_size_unless_the_project_chooses(cuda, own, added):
    assert nvcc(*own, is_cuda_13=cuda == "13.0") == [*own, SM_90, *added]


def test_other_arguments_reach_nvcc_unchanged():
    arguments = ["-Xptxas", "-arch=sm_80", "-DTEXT=\"a 'b' $c *\"", "", "-o", "-t1", "my file.cu"]
    assert nvcc(*arguments) == [*arguments, SM_90]


def test_the_host_compiler_and_the_threads_are_ours():
    result = nvcc("-ccbin", "/usr/bin/gcc", "--threads", "4", "-t8", "a.cu", host_compiler="ours")
    assert result == ["a.cu", "-ccbin", "ours", SM_90]


def gcc(*arguments):
    return for_gcc(*arguments, cuda_home="/my cuda", gcc_flags=["-C"])


@pytest.mark.parametrize(
    "flags",
    [
        "-L/usr/lib/", "-L//usr/./lib64", "-I/usr/include/x86_64-linux-gnu/", "-idirafter /usr/local/include",
        "--include-directory=/usr/include", "--library-dir /lib", "-Wl,-L/usr/lib/x86_64-linux-gnu",
        "-Wl,-L,/usr/lib", "-Wl,-L -Wl,/usr/lib", "-Xlinker --library-path=/usr/lib", "-Wp,-I/usr/include",
        "-Wl,-rpath-link,/usr/lib",
    ],
)  # fmt: skip
def test_the_hosts_folders_are_dropped_in_any_spelling(flags):
    assert gcc("-Wl,-z,now", *flags.split(), "a.o") == ["-Wl,-z,now", "a.o", "-C"]


def test_the_hosts_folders_are_dropped_and_its_cuda_is_ours():
    assert gcc(
        *(
            "-I/usr/include",
            "-I",
            "/usr/local/cuda-12.4/include",
            "-isystem",
            "/usr/local/include",
            "-I",
            "my dir",
        ),
        *("-L/usr/lib/x86_64-linux-gnu", "-L", "/usr/local/cuda/lib64", "/usr/local/cuda/lib64/libcudart.so"),
        *("-isystem", "/opt/own", "-c"),
    ) == [
        *("-I", "/my cuda/include", "-I", "my dir", "-L", "/my cuda/lib64", "/my cuda/lib64/libcudart.so"),
        *("-isystem", "/opt/own", "-c", "-C"),
    ]


def test_a_search_path_into_our_cuda_is_dropped_unless_cmake_will_edit_it():
    ours = ["-Wl,-rpath,/my cuda/lib64", "-Wl,-R/my cuda/lib", "-Wl,-rpath=/my cuda/lib,-z,now"]
    others = ["-Wl,-rpath,/my cuda/lib64:", "-Wl,-rpath,$ORIGIN", "-Wl,-rpath,$ORIGIN:/usr/local/cuda/lib64"]
    assert gcc(*ours, *others) == ["-Wl,-z,now", *others, "-C"]


def test_a_word_for_another_tool_stays_or_goes_with_its_option():
    dropped = [
        "-Xlinker",
        "-rpath=/my cuda/lib64",
        "-Xlinker",
        "-L/usr/lib",
        "-Xpreprocessor",
        "-I/usr/include",
    ]
    kept = ["-Xlinker", "-E", "-Xlinker", "-L", "-Xlinker", "own", "-Xassembler", "-march=native"]
    moved = ["-Xlinker", "-L/usr/local/cuda/lib64"]
    expected = [*kept, "-Xlinker", "-L/my cuda/lib64", "-o", "a", "-C"]
    assert gcc(*dropped, *kept, *moved, "-o", "a") == expected


@pytest.mark.parametrize(
    "flags",
    ["-march=native", "-mcpu=native+sve", "-mtune=native", "--machine-arch=native", "--machine arch=native"],
)
def test_this_machines_cpu_is_never_the_target(flags):
    assert for_gcc("-O2", *flags.split()) == ["-O2"]


def test_gpus_as_torch_and_cmake_spell_them():
    gpus = tuple(parse_gpu(text) for text in ("90a", "100f", "12.1+PTX"))
    assert (arch_list(gpus), cmake_architectures(gpus)) == ("9.0a;10.0;12.1+PTX", "90a-real;100-real;121")


@pytest.mark.parametrize(
    ("asked", "cores", "gib", "expected"),
    [(None, 72, 16, (16, 1)), (None, 4, 64, (4, 4)), (None, 8, 1, (1, 1)), (3, 72, 480, (3, 1))],
)
def test_compilers_at_once_fit_the_memory(asked, cores, gib, expected):
    inputs = SimpleNamespace(compilers_at_once=asked, project=SimpleNamespace(memory_per_compiler=None))
    capacity = CompileCapacity.for_machine(inputs, cores, gib << 30, gib << 30, with_torch=True)
    assert (capacity.jobs, capacity.nvcc_threads) == expected
