"""setup.py, CMake, Make and Meson: flags, names, GPU lists, and which sources are compiled."""

import pytest

from tests.support.scanning import assert_scans_as_marked

pytestmark = pytest.mark.quick
X86 = "#include <immintrin.h>"
ERROR, WARNING = f"{X86}  // !x86-header", f"{X86}  // ?x86-header"

SETUP = {
    "plain": """
        '''Build with -mavx2.'''
        # -mavx2
        setup(ext_modules=[Extension("a", [], extra_compile_args=[
            "-O3",
            "-mavx2",  # !x86-flag
            "-march=native",  # ?x86-flag
        ])], description="uses -mavx2")
        os.environ["CFLAGS"] = "-O2 -msse4.2"  # !x86-flag
        print("try -mavx2")
    """,
    "guards": """
        import platform, sys
        from platform import machine as cpu
        ARCH = platform.machine().lower()
        IS_ARM = ARCH.startswith(("arm", "aarch"))
        def is_x86():
            return any(name in cpu() for name in ("x86", "AMD64"))
        flags = ["-O3"] + (["-mfma"] if not IS_ARM else [])
        if ARCH in ("x86_64", "amd64") or is_x86():
            flags.append("-mavx2")
        elif sys.platform == "win32":
            flags += ["-mavx"]
        elif os.uname().machine != "arm64":
            flags += ["-mf16c"]  # !x86-flag
        if os.environ.get("FAST"):
            flags += ["-mavx512f"]  # ?x86-flag
        match ARCH:
            case "aarch64":
                pass
            case _:
                flags.append("-mbmi")
        setup(extra_compile_args=flags)
    """,
    "values that are not used": """
        import platform
        X86_FLAGS = ["-mavx2"]
        BY_ARCH = {"x86_64": ["-mfma"], "aarch64": []}
        flags = ["-msse2"]
        if platform.machine() == "aarch64":
            flags = []
        more = ["-mbmi", "-mpopcnt"]  # !x86-flag
        other = ["-maes"]
        if platform.machine() == "x86_64":
            flags += X86_FLAGS + simd()
        else:
            other.remove("-maes")
        def simd():
            return ["-mavx"]
        def late():
            if platform.machine() != "x86_64":
                return []
            return ["-mavx"]
        setup(extra_compile_args=flags + BY_ARCH[platform.machine()] + late() + more + other)
    """,
    "probes": """
        class Build(build_ext):
            def build_extensions(self):
                if has_flag(self.compiler, "-mavx2"):
                    self.flags.append("-mavx2")
                for flag in ["-mfma"]:  # ?x86-flag
                    if works(flag):
                        self.flags.append(flag)
                if self.compiler.compiler_type == "unix":
                    self.flags.append("-msse3")  # !x86-flag
    """,
    "flags that a function takes back": """
        import platform
        def flags():
            chosen = ["-msse2"]
            if platform.machine() == "aarch64":
                chosen = []
            return chosen
        class Build:
            native = "-march=native"  # ?x86-flag
            options = {"unix": [native], "msvc": ["-mavx"]}
        Build.options["msvc"].remove("-O2")
        setup(extra_compile_args=flags() + Build.options["unix"])
    """,
    "an architecture under another name": """
        arch = {"aarch64": "arm64"}.get(platform.machine(), "other")
        if arch != "arm64":
            flags.append("-mavx")  # ?x86-flag
        if os.getenv("ARCH", "aarch64") == "x86_64" or re.match("i.86", arch):
            flags.append("-mavx2")
        if "arm" not in platform.machine():
            flags.append("-mfma")  # !x86-flag
        if not is_linux_or_mac():
            flags.append("-mbmi")  # ?x86-flag
    """,
    "lists that are tried or thinned": """
        for name, flag in [("avx", "-mavx")]:  # ?x86-flag
            if works(name):
                flags.append(flag)
        some = ["-msse2"]  # ?x86-flag
        if platform.machine() == "aarch64":
            some.pop()
        def simd():
            return "-mfma"
        if __name__ == "__main__":
            setup(args=[*some, f"-O2 {simd() if is_x86() else ''}", "-mbmi"])  # !x86-flag
    """,
    "a generator": """
        def flags():
            yield "-mavx2"  # !x86-flag
            if platform.machine() == "x86_64":
                yield from ["-mfma"]
        setup(extra_compile_args=list(flags()))
    """,
    "nvcc has -m64": """
        CUDAExtension("a", [], extra_compile_args={"nvcc": ["-m64"], "cxx": []})
        CUDAExtension("b", [], extra_compile_args={"cxx": ["-m64"]})  # !x86-flag
        CUDAExtension("c", [], extra_compile_args={"nvcc": ["-Xcompiler=-O3,-mavx"]})  # !x86-flag
    """,
    "CUDA directories": """
        include = "/usr/local/cuda/include"  # ?hard-coded-cuda-path
        setup(include_dirs=[include + "/crt"])
        home = os.environ.get("CUDA_HOME", "/usr/local/cuda")
        other = CUDA_HOME or "/usr/local/cuda-12.8"
        library = os.path.join(home, "targets", "x86_64-linux", "lib")  # ?hard-coded-platform
        def find():
            if nvcc := shutil.which("nvcc"):
                return nvcc
            return "/usr/local/cuda"
    """,
    "old GPUs": """
        nvcc = [
            "-gencode", "arch=compute_80,code=sm_80",  # ?gpu-list
            "-gencode=arch=compute_86,code=sm_86",
        ]
    """,
    "old GPUs in a loop": """
        for number in ["70", "75"]:
            nvcc += [f"-gencode=arch=compute_{number},code=sm_{number}"]  # ?gpu-list
        nvcc += [f"-gencode=arch=compute_{number},code=sm_{number}" for number in ("80", "86")]
    """,
    "old GPUs for torch": 'os.environ["TORCH_CUDA_ARCH_LIST"] = "7.5;8.0"  # ?gpu-list',
    "PTX for torch": 'os.environ["TORCH_CUDA_ARCH_LIST"] = "7.5 8.0+PTX"',
    "PTX": 'nvcc = ["-gencode=arch=compute_80,code=sm_80", "-gencode=arch=compute_80,code=compute_80"]',
    "PTX in a list": 'nvcc = ["-gencode=arch=compute_80,code=[sm_80,compute_80]"]',
    "-arch adds PTX": 'nvcc = ["-arch=sm_80"]',
    "Hopper": 'nvcc = ["-gencode=arch=compute_80,code=sm_80", "-gencode=arch=compute_90,code=sm_90"]',
    "detected GPUs": 'nvcc = ["-gencode=arch=compute_80,code=sm_80", f"-gencode=arch=compute_{n},code=sm_{n}"]',
}
CMAKE = {
    "plain": """
        # add_compile_options(-mavx2)
        #[[ add_compile_options(-mavx2)
        ]]
        message(STATUS "not using -mavx2")
        set(CMAKE_CXX_FLAGS "${CMAKE_CXX_FLAGS} -O3 -mavx2")  # !x86-flag
        set(FLAGS -O2
            -mfma)  # !x86-flag
        TARGET_COMPILE_OPTIONS(a PRIVATE ${FLAGS})
        string(APPEND CMAKE_C_FLAGS " -msse4.1")  # !x86-flag
    """,
    "guards": """
        string(TOLOWER ${CMAKE_SYSTEM_PROCESSOR} cpu)
        set(X86_FLAGS -mavx2)
        if(cpu MATCHES "^(x86_64|amd64)$")
          set(IS_X86 TRUE)
        endif()
        if(IS_X86)
          add_compile_options(${X86_FLAGS} -mfma)
        elseif(MSVC OR (APPLE AND NOT cpu STREQUAL "arm64"))
          add_compile_options(-mavx)
        else()
          add_compile_options(-mbmi)  # !x86-flag
        endif()
        if(WANT_SPEED)
          add_compile_options(-mavx512f)  # ?x86-flag
        endif()
        if(NOT CMAKE_SYSTEM_PROCESSOR STREQUAL x86_64)
          return()
        endif()
        add_compile_options(-mf16c)
    """,
    "options and probes": """
        option(USE_AVX "Pass -mavx" OFF)
        option(USE_SSE "" ON)
        if(USE_AVX)
          add_compile_options(-mavx)
        endif()
        if(USE_SSE)
          add_compile_options(-msse2)  # !x86-flag
        endif()
        check_cxx_compiler_flag("-mavx2" HAS_AVX2)
        if(HAS_AVX2)
          add_compile_options(-mavx2)
        endif()
        function(add_if_supported flag)
          check_c_compiler_flag(${flag} WORKS)
          if(WORKS)
            set(CMAKE_C_FLAGS "${CMAKE_C_FLAGS} ${flag}" PARENT_SCOPE)
          endif()
        endfunction()
        add_if_supported(-mfma)
        macro(always flag)
          list(APPEND CMAKE_CXX_FLAGS ${flag})
        endmacro()
        foreach(flag -O2 -mbmi2)  # ?x86-flag
          always(${flag})
        endforeach()
    """,
    "values that change": """
        set(SAVED ${CMAKE_C_FLAGS})
        set(CMAKE_C_FLAGS "${CMAKE_C_FLAGS} -mavx2")
        check_c_source_compiles("int main() {}" WORKS)
        set(CMAKE_C_FLAGS ${SAVED})
        set(CMAKE_REQUIRED_FLAGS -mfma)
        macro(detect)
          set(FAST OFF)
        endmacro()
        set(FAST ON)
        detect()
        if(FAST)
          add_compile_options(-mbmi)  # ?x86-flag
        endif()
        set(FLAGS -mavx -msse2)  # !x86-flag
        list(REMOVE_ITEM FLAGS -mavx)
        function(never_called)
          add_compile_options(-mf16c)
        endfunction()
        add_compile_options(${FLAGS})
    """,
    "what functions and filters may change": """
        function(speed_up)
          if(NOT PORTABLE)
            add_compile_options(-mavx)  # ?x86-flag
          endif()
        endfunction()
        set(PORTABLE ON)
        speed_up()
        set(FLAGS -mfma)
        list(FILTER FLAGS EXCLUDE REGEX fma)
        set(MORE -mbmi)  # ?x86-flag
        string(REGEX REPLACE "-m.*" "" MORE ${MORE})
        add_compile_options(${FLAGS} ${MORE})
    """,
    "generator expressions": """
        target_compile_options(a PRIVATE $<$<COMPILE_LANGUAGE:CXX>:-mavx2>)  # !x86-flag
        target_compile_options(a PRIVATE "$<$<STREQUAL:${CMAKE_SYSTEM_PROCESSOR},x86_64>:-mfma;-mavx>")
        target_compile_options(a PRIVATE $<$<BOOL:${FAST}>: -O3 -mbmi>)  # ?x86-flag
    """,
    "names": """
        include_directories(/usr/local/cuda/include)  # ?hard-coded-cuda-path
        link_directories(${CUDA_HOME}/targets/x86_64-linux/lib)  # ?hard-coded-platform
        set(CUDA_DIR /opt/cuda)  # ?hard-coded-cuda-path
        include_directories(${CUDA_DIR}/include)
        find_library(CUDART cudart HINTS ${CUDA_HOME} /usr/local/cuda/lib64)
    """,
    "old GPUs": 'set(CMAKE_CUDA_ARCHITECTURES "75-real;80-real")  # ?gpu-list',
    "old GPUs of a target": 'set_target_properties(a PROPERTIES CUDA_ARCHITECTURES "80-real")  # ?gpu-list',
    "a variable that nothing reads": "set(EXTRA -mavx2)  # ?x86-flag",
    "a bare number adds PTX": "set(CMAKE_CUDA_ARCHITECTURES 75-real 80)",
    "malformed": "endif()\nset()\nif(NOT)\nelse()\nlist(FILTER)\n"
    'function()\nendfunction()\ninclude(CMakeLists.txt)\nset(a "',
}
PROJECTS = {
    "sources that setup.py picks": {
        "setup.py": """
            import platform
            sources = [os.path.join(HERE, "src", "main.c"), *glob.glob("src/ops/*.c")]
            if platform.machine() == "x86_64":
                sources += ["src/fast.c"]
            if os.getenv("EXTRA"):
                sources.append("src/extra.c")
            setup(ext_modules=[Extension("a", sources)])
        """,
        "src/main.c": ERROR,
        "src/ops/add.c": ERROR,
        "src/fast.c": f'{X86}\n#include "fast.h"',
        "src/fast.h": X86,
        "src/extra.c": WARNING,
        "src/unused.h": WARNING,
        "third_party/lib/other.c": WARNING,
    },
    "sources that CMake picks": {
        "CMakeLists.txt": """
            project(a)
            include(cmake/cpu.cmake)
            file(GLOB_RECURSE SOURCES ${PROJECT_SOURCE_DIR}/src/*.cc)
            if(X86)
              add_subdirectory(simd)
            else()
              list(FILTER SOURCES EXCLUDE REGEX "_avx")
            endif()
            add_subdirectory(lib)
            pybind11_add_module(a ${SOURCES})
        """,
        "cmake/cpu.cmake": 'if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86")\nset(X86 ON)\nendif()',
        "src/deep/main.cc": ERROR,
        "src/kernel_avx.cc": X86,
        "simd/CMakeLists.txt": "add_library(simd util.c)\ntarget_compile_options(simd PRIVATE -mavx2)",
        "simd/util.c": X86,
        "lib/CMakeLists.txt": "add_library(lib util.c)",
        "lib/util.c": ERROR,
    },
    "a toolchain file, and a project that sets the system's name itself": {
        "CMakeLists.txt": """
            if(IOS)
              set(CMAKE_SYSTEM_NAME iOS)
            endif()
            add_compile_options(-mavx2)  # !x86-flag
        """,
        "cmake/cross.cmake": "set(CMAKE_SYSTEM_NAME Linux)\nadd_compile_options(-m32)",
    },
    "flags of one source": {
        "CMakeLists.txt": """
            set_source_files_properties(fast.c PROPERTIES COMPILE_FLAGS "-mavx2")
            set_property(SOURCE main.c PROPERTY COMPILE_OPTIONS -msse2)  # !x86-flag
            add_library(a main.c)
            if(CMAKE_SYSTEM_PROCESSOR STREQUAL "x86_64")
              target_sources(a PRIVATE fast.c)
            endif()
        """,
        "pyproject.toml": '[tool.scikit-build]\nsdist.include = [\n"*.c",\n]',
        "main.c": "",
        "fast.c": X86,
    },
    "macros that the build defines": {
        "setup.py": """
            import platform
            macros = [("USE_SSE", "1"), ("LEVEL", "0")]
            if platform.machine() == "x86_64":
                macros.append(("USE_AVX", None))
            Extension("a", ["a.c"], define_macros=macros, extra_compile_args=["-DNO_MMX"])
        """,
        "a.c": f"#if USE_SSE\n{ERROR}\n#endif\n#if defined(USE_AVX) || LEVEL || !defined(NO_MMX)\n{X86}\n#endif",
    },
    "a default that the build may change": {
        "config.h.in": "#cmakedefine01 USE_SSE",
        "a.c": f"#ifndef USE_SSE\n#define USE_SSE 1\n#endif\n#if USE_SSE\n{WARNING}\n#endif",
    },
    "an option that Python may set": {
        "setup.py": 'setup(cmake_args=[f"-DUSE_SSE={choice}"])',
        "CMakeLists.txt": 'option(USE_SSE "" ON)\nif(USE_SSE)\nadd_compile_options(-msse2)  # ?x86-flag\nendif()',
    },
    "headers that include only each other": {
        "a.hpp": '#pragma once\n#include "b.hpp"',
        "b.hpp": '#pragma once\n#include "a.hpp"\nchar a[] = {-1};  // !char-signedness',
    },
    "more sources than are followed in full": {
        **{f"a{number}.c": '#include "mode.h"' for number in range(250)},
        "mode.h": f"#if FAST\n{ERROR}\n#endif",
        "choice.h": "#define FAST 1",
        "z.c": '#include "choice.h"\n#include "mode.h"',
    },
    "-fsigned-char": {
        "CMakeLists.txt": "add_compile_options(-fsigned-char)\nadd_library(a a.cpp)",
        "a.cpp": "char a[] = {-1};",
    },
    "a macro whose value depends on the architecture": {
        "setup.py": """
            def settings():
                macros = [("USE_AVX", "1" if is_x86() else "0")]
                return [], macros
            flags, macros = settings()
            Extension("a", ["a.c"], define_macros=macros)
        """,
        "a.c": f"#if USE_AVX\n{X86}\n#endif",
    },
    "PTX with a space before its type": {"a.cu": 'void f() { asm volatile("{\\n xor  .b32 %0, %0, 1;}"); }'},
    "Python that names binaries": {
        "pkg/load.py": """
            import platform
            ctypes.CDLL(HERE / "_C.cpython-312-x86_64-linux-gnu.so")  # ?hard-coded-platform
            path = f"{HERE}/lib/linux_x86_64/{name}.so"  # ?hard-coded-platform
            NAMES = ["libfoo-x86_64.so", "libfoo-aarch64.so", "foo-win_amd64.pyd"]
            if platform.machine() == "x86_64":
                ctypes.CDLL("libbar-x86_64.so")
            elif tag.endswith("linux_x86_64"):
                raise OSError("only linux_x86_64 is supported")
            usage = "-mavx2"
        """,
        "tests/test_tags.py": 'TAG = "manylinux_2_28_x86_64"',
    },
    "Make": {
        "Makefile": """
            CUDA ?= /usr/local/cuda
            NVCCFLAGS=-gencode arch=compute_80,code=sm_80 -m64  # ?gpu-list
            CFLAGS += -O2 -mavx2  # !x86-flag
            ifneq (,$(filter x86_64 i686,$(ARCH)))
            CFLAGS += -msse3
            endif
            ifneq ($(ARCH),aarch64)
            CFLAGS += -msse2
            endif
            ifeq ($(shell uname -m),x86_64)
            CFLAGS += -mfma
            else ifdef FAST
            CFLAGS += -mbmi  # ?x86-flag
            endif
        """
    },
    "Make's statements": {
        "Makefile": """
            X86_FLAGS = -O2 \\
                -mavx2  # ?x86-flag
            CFLAGS += $(if $(FAST),-mfma)  # ?x86-flag
            CFLAGS += $(if $(DEBUG),-g) -mbmi  # !x86-flag
            a.o:
            \tif [ -d out ]; then rm -r out; fi
            \t@if [ `uname -m` = x86_64 ]; then \\
            \t  cc -c a.c \\
            \t  -mavx; fi  # ?x86-flag
            \techo compiling; \\
            \tcc -msse3 -c a.c  # !x86-flag
        """
    },
    "Meson's statements": {
        "meson.build": """
            flags = cc.get_supported_arguments([
              '-mavx2', '-DA=(',
            ])
            works = cc.compiles('''int main() {
              }''', args: ['-mavx2'], name: 'a (test')
            flags += '-mf16c'  # !x86-flag
            avx_flags = [
              '-mavx',  # ?x86-flag
            ]
            flags += host_machine.cpu_family() == 'x86_64' ? ['-mfma'] : []  # ?x86-flag
            add_project_arguments(cc.get_supported_arguments('-mbmi'),
              '-msse3', language: 'c')  # !x86-flag
        """
    },
    "Meson": {
        "meson.build": """
            add_project_arguments('-msse4.2', language: 'c')  # !x86-flag
            flags = cc.get_supported_arguments('-mavx2')
            if host_machine.cpu_family() == 'x86_64'
              library('fast', 'fast.c', c_args: ['-mfma'])
            endif
        """,
        "fast.c": X86,
    },
    "pyproject.toml": {
        "pyproject.toml": """
            [project]
            description = "Uses -mavx2"
            [[tool.setuptools.ext-modules]]
            extra-compile-args = ["-mavx2"]  # !x86-flag
        """
    },
}


@pytest.mark.parametrize("case", SETUP)
def test_setup_py(case, tmp_path):
    assert_scans_as_marked(tmp_path, {"setup.py": SETUP[case]})


@pytest.mark.parametrize("case", CMAKE)
def test_cmake(case, tmp_path):
    assert_scans_as_marked(tmp_path, {"CMakeLists.txt": CMAKE[case]})


@pytest.mark.parametrize("case", PROJECTS)
def test_project(case, tmp_path):
    assert_scans_as_marked(tmp_path, PROJECTS[case])
