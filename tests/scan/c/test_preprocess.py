"""C, C++ and CUDA. The aarch64 compiler must fail exactly where `scan` gives an error."""

import subprocess

import pytest

from tests.support.cli import call_cli
from tests.support.scanning import assert_scans_as_marked, compile_file, compilers
from tests.support.session import default_session
from tms_wheelkit.builder.diagnose.known_causes import known_cause_advice
from tms_wheelkit.cuda.versions import CudaVersion
from tms_wheelkit.runtime.toolkit import provision_cuda

# name: the text of main.cpp, or a whole project whose first file is the one to compile
CASES = {
    "header and intrinsic": """
        #include <x86intrin.h>  // !x86-header
        void spin() { _mm_pause(); }  // !x86-intrinsic
        __m128 twice(__m128 a);  // !x86-intrinsic
        bool fast() { return __builtin_cpu_supports("avx2"); }  // !x86-intrinsic
    """,
    "guards": """
        #if defined(__x86_64__) || defined(_M_X64)
        #  include <immintrin.h>
        #  ifndef __AVX2__
        #    include <emmintrin.h>
        #  endif
        #elif !defined(__aarch64__)
        #  include <xmmintrin.h>
        #endif
        #if 0
        #include <cpuid.h>
        #endif
        #if defined __linux__ && (__SSE2__ || _MSC_VER >= 1900)
        #include <emmintrin.h>
        #endif
        #if __has_include(<x86intrin.h>) || __has_include("immintrin.h")
        #include <x86intrin.h>
        #endif
    """,
    "guards that let aarch64 in": """
        #ifndef __arm__
        #include <immintrin.h>  // !x86-header
        #endif
        #ifdef _MSC_VER
        #include <intrin.h>
        #elif __GNUC__ >= 4 and defined(__cplusplus)
        #include <x86intrin.h>  // !x86-header
        #endif
    """,
    "undecided guards": """
        #ifdef USE_FAST_PATH
        #include <immintrin.h>  // ?x86-header
        #endif
        #if defined(USE_FAST_PATH) && defined(__x86_64__)
        #include <immintrin.h>
        #endif
        #if __has_include(<mkl.h>)
        void spin() { _mm_pause(); }  // ?x86-intrinsic
        #endif
    """,
    "derived macros": {
        "main.cpp": """
            #include "platform.h"
            #if CPU(X86) || defined(HAVE_SIMD) || LEVEL > 1
            #include <immintrin.h>
            #endif
            #if AT_LEAST(4, 2) && !CPU(X86)
            void spin() { _mm_pause(); }  // !x86-intrinsic
            #endif
        """,
        "platform.h": """
            #pragma once
            #define CPU(name) (defined MY_CPU_##name && MY_CPU_##name)
            #define AT_LEAST(a, b) (__GNUC__ > (a) || (__GNUC__ == (a) && __GNUC_MINOR__ >= (b)))
            #if defined(__x86_64__)
            #define MY_CPU_X86 1
            #define HAVE_SIMD
            #define LEVEL 2
            #else
            #define LEVEL 1
            #endif
        """,
    },
    "a macro defined in every branch": """
        #ifdef SOMETHING
        #define PLAIN 1
        #else
        #define PLAIN 1
        #endif
        #if !PLAIN
        #include <immintrin.h>
        #endif
        #define GONE
        #undef GONE
        #ifdef GONE
        #include <immintrin.h>
        #endif
    """,
    "a header behind a guard": {
        "main.c": """
            #ifdef __SSE2__
            #include "fast/sse.h"
            #endif
            int main(void) { return 0; }
        """,
        "fast/sse.h": '#include "deeper.h"\n#include <emmintrin.h>',
        "fast/deeper.h": "static __m128i zero;",
    },
    "a header that is reached": {
        "main.c": '#include "lock.h"\n#include "lock.h"',
        "lock.h": """
            #ifndef LOCK_H
            #define LOCK_H
            #include <emmintrin.h>  // !x86-header
            #endif
        """,
    },
    "one header, two readings": {
        "main.c": '#define MODE 0\n#include "both.h"\n#undef MODE\n#define MODE 1\n#include "both.h"',
        "both.h": "#if MODE\n#include <emmintrin.h>  // !x86-header\n#endif",
    },
    "a project's own header of that name": {"main.c": '#include "cpuid.h"', "cpuid.h": "int cores(void);"},
    "comments and strings": r"""
        // #include <immintrin.h> \
        _mm_pause();
        /*
        #include <immintrin.h>
        */
        const char *a = "_mm_pause(); \" _mm_pause();", quote = '"', *b = "_mm_pause()";
        const char *c = R"x(
        #include <immintrin.h>
        )" _mm_pause() )x";
        int big = 1'000'000; // it's _mm_pause()
        struct Lock { int _mm_count; } lock = {1};
    """,
    "after a raw string and a continued line": r"""
        const char *c = R"(")"; const char *url = "a://b"; void f() { _mm_pause(); }  // !x86-intrinsic
        #if defined(__x86_64__) || \
            defined(__aarch64__)
        #include <immintrin.h>  // !x86-header
        #endif
    """,
    "the project's own intrinsics": """
        #ifdef __aarch64__
        static inline void _mm_pause(void) { asm volatile("yield"); }
        #define _mm_prefetch(p, hint) __builtin_prefetch(p)
        typedef float __m128 __attribute__((vector_size(16)));
        static inline unsigned long
        __rdtsc() { return 0; }
        #endif
        __m128 f(__m128 a) { _mm_pause(); _mm_prefetch(&a, _MM_HINT_T0); __rdtsc(); return a; }
    """,
    "an intrinsic provided for others only": """
        #ifdef __powerpc__
        #define _mm_pause()
        #endif
        void f() {
        #ifdef __linux__
            _mm_pause();  // !x86-intrinsic
        #endif
        }
    """,
    "a macro that is never expanded": """
        #define RELAX() _mm_pause()
        #define SPIN() asm volatile("pause")
        #define ON_X86(code)
        void f() {
        #ifdef __x86_64__
            RELAX(); SPIN();
        #endif
            ON_X86(_mm_pause());
        }
    """,
    "a macro that is expanded": """
        #define RELAX() _mm_pause()  // !x86-intrinsic
        #define WAIT(n) for (int i = 0; i < n; i++) RELAX()
        void f() { WAIT(3); }
    """,
    "pause": 'void f() { __asm__ __volatile__("rep; nop" ::: "memory"); }  // !x86-assembly',
    "assembly in a macro": '#define SPIN asm("pause")  // !x86-assembly\nvoid f() { SPIN; }',
    "assembly over several lines": """
        unsigned f() {
            unsigned low, high;
            asm volatile(  // !x86-assembly
                "rdtsc\\n\\t"
                : "=a"(low), "=d"(high));
            return low;
        }
    """,
    "an x86 register": 'void f() { asm volatile("" ::: "xmm0"); }  // !x86-assembly',
    "portable and ARM assembly": """
        int counter asm("lock");
        void f(long x) {
            asm volatile("" ::: "memory");
            asm volatile("nop");
            asm volatile("1: add %0, %0, #1\\n mov x1, %0\\n yield" : "+r"(x) :: "x1", "cc");
        }
    """,
    "assembly that nothing calls": 'static inline void relax() { asm("pause"); }  // ?x86-assembly',
    "assembly that is called": """
        static inline void relax() { asm("pause"); }  // !x86-assembly
        void f() { relax(); }
    """,
    "an assembly file": {"add.S": ".text\nadd:\n    movq %rdi, %rax  // !x86-assembly\n    addq %rsi, %rax"},
    "a guarded assembly file": {"add.S": "#ifdef __x86_64__\n    movq %rdi, %rax\n#endif"},
    "target attribute": '__attribute__((target("avx2,fma"))) void f() {}  // !x86-flag',
    "target pragma": '#pragma GCC target("sse4.2")  // !x86-flag\nvoid f() {}',
    "ARM target": '__attribute__((target("+crc"))) void f() {}\nint target(const char *); int x = target("avx");',
    "no branch for other architectures": """
        #if defined(__x86_64__)
        #elif defined(__i386__)
        #else
        #error "unsupported"  // !hard-coded-platform
        #endif
    """,
    "narrowing in C++": "const char table[] = {\n1,\n-1,  // !char-signedness\n};",
    "narrowing in containers": """
        #include <array>
        #include <vector>
        std::array<char, 2> a{1, -1};  // !char-signedness
        std::vector<char> b = {int(1), -1};  // !char-signedness
        char c[2][2] = {{1, 2}, {-3, 4}};  // !char-signedness
    """,
    "negative numbers near chars": """
        #include <map>
        #include <vector>
        std::map<int, char> a = {{-1, 'a'}};
        std::pair<char, int> b{'a', -1};
        template <class T> struct Traits;
        template <> struct Traits<char> { static constexpr int steps[2] = {0, -1}; };
        char pick(int, int, int), join(std::vector<char>, int, int);
        char c[] = {pick(1, -1, 2)}, d = join(std::vector<char>{1}, -1, 2);
        auto e = []() -> char { return pick(1, -1, 2); };
    """,
    "an intrinsic after an operator that is a word": """
        bool f() { return not __builtin_cpu_supports("avx"); }  // !x86-intrinsic
        bool g(bool a) { return a and __rdtsc(); }  // !x86-intrinsic
    """,
    "narrowing in C": {"main.c": "const char table[] = {1, -1};  // ?char-signedness"},
    "an asserted sign": 'static_assert((char)-1 < 0, "");  // !char-signedness',
    "char misused": """
        typedef char int8;  // ?char-signedness
        int next();
        #define EOF (-1)
        int f(char given) {
            char none = -1;  // ?char-signedness
            char c;
            while ((c = next()) != EOF) {}  // ?char-signedness
            return given < 0;  // ?char-signedness
        }
        bool g(const char *text) { return text[0] < 0; }  // ?char-signedness
    """,
    "char used well": """
        signed char a = -1, table[] = {-1};
        unsigned char b = 255;
        const char offsets[] = {'a' - 1, 3 - 1};
        bool ascii(char c) { return !(c < 0 || c > 127); }
        void g(char c);
        bool j(char c, char *p, int n) { return n - c < 0 || (signed char)c < 0 || (c == 'a' && p - p < 0); }
        bool h(int c) { return c < 0; }
        bool i(char *p, int n) { { char n = *p; (void)n; } return n == -1; }
    """,
    "names in strings": """
        const char *a = "/usr/lib/x86_64-linux-gnu/libcuda.so.1";  // ?hard-coded-platform
        const char *b = "/usr/local/cuda/lib64/libcudart.so";  // ?hard-coded-cuda-path
        const char *c = "built for x86_64";
        #ifdef __x86_64__
        const char *d = "lib/linux-x86_64";
        #endif
    """,
}


@pytest.mark.parametrize("case", CASES)
def test_errors_are_where_the_compiler_fails(case, tmp_path):
    files = CASES[case] if isinstance(CASES[case], dict) else {"main.cpp": CASES[case]}
    errors = assert_scans_as_marked(tmp_path, files)
    compiled = compile_file(tmp_path / next(iter(files)))
    assert bool(errors) == bool(compiled.returncode), compiled.stderr


@pytest.mark.parametrize(
    ("text", "flag"),
    [
        (
            "__device__ char2 pack(const char &i) { return char2{i, i}; }  // !char-signedness",
            "-fsigned-char",
        ),
        ("__device__ char2 pack(char i) { return char2{static_cast<signed char>(i), 0}; }", "-O1"),
        ("const char table[] = {-1};  // !char-signedness", "-O1"),
    ],
)
def test_chars_under_nvcc(text, flag, tmp_path):
    setup = f'CUDAExtension("a", ["a.cu"], extra_compile_args={{"nvcc": ["-Xcompiler={flag}"]}})'
    errors = assert_scans_as_marked(tmp_path, {"a.cu": text, "setup.py": setup})
    nvcc = provision_cuda("aarch64", CudaVersion(13, 0), default_session()).nvcc
    command = [nvcc, "-ccbin", compilers().cxx, f"-Xcompiler={flag}", "-c", "a.cu"]
    compiled = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert bool(errors) == bool(compiled.returncode), compiled.stderr
    assert bool(errors) == ("signed char" in str(known_cause_advice(compiled.stderr)))


@pytest.mark.quick
def test_sse2neon_provides_sse_but_not_avx(tmp_path):
    text = """
        #ifdef __aarch64__
        #include "sse2neon.h"
        #else
        #include <immintrin.h>
        #endif
        __m128 f(__m128 a) { return _mm_add_ps(a, a); }
        void g(float *p) { _mm256_loadu_ps(p); }  // !x86-intrinsic
    """
    assert_scans_as_marked(tmp_path, {"main.cpp": text})


@pytest.mark.quick
def test_simde_provides_intrinsics_when_asked_for_their_names(tmp_path):
    use = "#include <simde/x86/avx2.h>\nvoid g(float *p) { _mm256_loadu_ps(p); }"
    files = {"asked.c": f"#define SIMDE_ENABLE_NATIVE_ALIASES\n{use}", "not.c": f"{use}  // !x86-intrinsic"}
    assert_scans_as_marked(tmp_path, files)


@pytest.mark.quick
def test_cuda_has_its_own_macros_and_assembly(tmp_path):
    text = """
        #ifndef __CUDACC__
        #include <immintrin.h>
        #endif
        __device__ void f(double d, unsigned x) {
            asm volatile("xor.b32 %0, %0, %0; mov.u32 %0, %%laneid; add.f64 %1, %1, %1;" : "+r"(x), "+d"(d));
        }
        __host__ __device__ void wait() {
        #ifdef __CUDA_ARCH__
            __nanosleep(10);
        #else
            _mm_pause();  // !x86-intrinsic
        #endif
        }
    """
    assert_scans_as_marked(tmp_path, {"kernel.cu": text})


@pytest.mark.quick
@pytest.mark.parametrize(
    "text",
    [
        "#endif\n#else\n#if\n#if (\n#if 1 /\n#if 1 / 0\n#if defined\n#define\n#include\n#ifdef\n_mm_pause",
        "#define A A A\n#define B(x) B(x) B(x)\n#if A + B(1) + B(\n_mm_pause();\n#endif",
        '#include "main.c"\n#include <emmintrin.h>\nasm(\n/* never closed',
        "#if X\n" * 3000 + "#include <emmintrin.h>",
        'R"(never closed\nchar c = {',
    ],
)
def test_malformed_source_ends_in_a_report(text, tmp_path):
    (tmp_path / "main.c").write_text(text)
    assert call_cli("scan", tmp_path, "--format", "json").json()["error"] is None
