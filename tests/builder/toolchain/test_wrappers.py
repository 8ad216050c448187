"""What the wrappers hand on to the compiler, which here prints its arguments."""

import subprocess
from pathlib import Path

import pytest
from tms_wheelkit.builder.nvcc_wrapper import nvcc_wrapper
from tms_wheelkit.builder.wrappers.gcc_wrapper import gcc_wrapper

from tms_wheelkit.builder.inputs import cmake_architectures, parallelism
from tms_wheelkit.cuda.gpus import parse_gpu
from tms_wheelkit.cuda.torch import arch_list
from tms_wheelkit.cuda.versions import CudaVersion

pytestmark = pytest.mark.quick
PRINT = ("printf", "%s\\n")
SM_90, SM_100 = "-gencode=arch=compute_90,code=sm_90", "-gencode=arch=compute_100,code=sm_100"
SM_90A, PTX_100 = "-gencode=arch=compute_90a,code=sm_90a", "-gencode=arch=compute_100,code=compute_100"
GPUS = [parse_gpu("90"), parse_gpu("100+PTX")]


def passed_on(script, *arguments, env=None):
    done = subprocess.run(
        ["/bin/sh", "-c", script, "wrapper", *arguments], capture_output=True, text=True, env=env
    )
    assert (done.returncode, done.stderr) == (0, "")
    return [word for word in done.stdout.splitlines() if word != "--objdir-as-tempdir"]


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
    assert passed_on(nvcc_wrapper(PRINT, GPUS), "-c", *flags, "a.cu") == [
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
    assert passed_on(nvcc_wrapper(PRINT, GPUS), *flags) == expected


def test_a_family_serves_each_of_its_gpus_once():
    script = nvcc_wrapper(PRINT, [parse_gpu(gpu) for gpu in ("90", "100", "103", "110")])
    family = "-gencode=arch=compute_100f,code=sm_100f"
    assert passed_on(script, SM_90A, family) == [SM_90A, family]


@pytest.mark.parametrize(("gpu", "family"), [("101", "100f"), ("103", "101f")])
def test_thor_under_its_old_number_is_a_family_of_its_own(gpu, family):
    flags = passed_on(nvcc_wrapper(PRINT, [parse_gpu(gpu)]), "-arch=sm_80", f"-arch=sm_{family}")
    assert flags == [f"-gencode=arch=compute_{gpu},code=sm_{gpu}"]


def test_link_time_optimization_is_kept():
    script = nvcc_wrapper(PRINT, GPUS[:1])
    assert passed_on(script, "-dc", "-dlto", "-arch=sm_80") == ["-dc", "-gencode=arch=compute_90,code=lto_90"]
    assert passed_on(script, "-dlink", "-dlto", "-arch=sm_80") == ["-dlink", "-dlto", SM_90]
    assert passed_on(script, "-dlto", "a.cu") == ["a.cu", "-rdc=true", SM_90]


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
    script = nvcc_wrapper(PRINT, GPUS[:1], cuda=CudaVersion.parse(cuda))
    assert passed_on(script, *own) == [*added, *own, SM_90]


def test_other_arguments_reach_nvcc_unchanged():
    arguments = ["-Xptxas", "-arch=sm_80", "-DTEXT=\"a 'b' $c *\"", "", "-o", "-t1", "my file.cu"]
    assert passed_on(nvcc_wrapper(PRINT, GPUS[:1]), *arguments) == [*arguments, SM_90]


def test_the_host_compiler_threads_and_variables_are_ours():
    script = nvcc_wrapper(PRINT, GPUS[:1], has_host_compiler=True)
    env = {"WHEELKIT_NVCC_THREADS": "1", "NVCC_APPEND_FLAGS": "-lineinfo -arch=sm_75"}
    result = passed_on(script, "-ccbin", "/usr/bin/gcc", "--threads", "4", "-t8", "a.cu", env=env)
    assert result == ["a.cu", "-lineinfo", SM_90]


def gcc(*arguments, foreign=True):
    script = gcc_wrapper(PRINT, Path("/my cuda"), foreign=foreign, compile_flags=["-C"], link_flags=["-Wl,x"])
    return passed_on(script, *arguments)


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
        *("-I/my cuda/include", "-Imy dir", "-L/my cuda/lib64", "/my cuda/lib64/libcudart.so"),
        *("-isystem", "/opt/own", "-c", "-C"),
    ]


def test_only_a_link_gets_linker_flags():
    assert gcc("a.o", "-o", "a")[-1] == "-Wl,x"
    assert gcc("-c", "a.c", "-o", "a.o")[-1] == gcc("-v")[-1] == "-C"


def test_a_search_path_into_our_cuda_is_dropped_unless_cmake_will_edit_it():
    ours = ["-Wl,-rpath,/my cuda/lib64", "-Wl,--enable-new-dtags,-rpath,/my cuda/lib", "-Wl,-R/my cuda/lib"]
    others = ["-Wl,-rpath,/my cuda/lib64:", "-Wl,-rpath,$ORIGIN", "-Wl,-rpath,/my cuda/lib,-z,now"]
    assert gcc(*ours, *others) == [*others, "-C"]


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
    expected = [*kept, "-Xlinker", "-L/my cuda/lib64", "-o", "a", "-C", "-Wl,x"]
    assert gcc(*dropped, *kept, *moved, "-o", "a") == expected


def test_native_tuning_is_dropped_only_for_another_processor():
    assert gcc("-march=native") == ["-C"]
    assert gcc("-march=native", foreign=False) == ["-march=native", "-C"]


def test_gpus_as_torch_and_cmake_spell_them():
    gpus = tuple(parse_gpu(text) for text in ("90a", "100f", "12.1+PTX"))
    assert (arch_list(gpus), cmake_architectures(gpus)) == ("9.0a;10.0;12.1+PTX", "90a-real;100-real;121")


@pytest.mark.parametrize(
    ("asked", "cores", "gib", "expected"),
    [(None, 72, 16, (4, 1)), (None, 4, 64, (4, 4)), (None, 8, 1, (1, 1)), (3, 72, 480, (3, 1))],
)
def test_compilers_at_once_fit_the_memory(asked, cores, gib, expected):
    assert parallelism(asked, cores, gib << 30, with_torch=True) == expected
