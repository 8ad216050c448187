"""Three times the project costs about three times the work, counted in lines of Python that run."""

import sys

import pytest

from tests.support.scanning import found, write

pytestmark = pytest.mark.quick
SOURCE = "#include <config.h>\n#include <immintrin.h>"


def each(count, template):
    return [template.replace("@", str(number)) for number in range(count)]


def files(count, name, text):
    return dict(zip(each(count, name), each(count, text), strict=True))


def lines(count, template):
    return "\n".join(each(count, template))


SHAPES = {
    "a header of one name beside each source": lambda n: (
        files(n, "d@/a.c", SOURCE) | files(n, "d@/inc/config.h", "#define A 1")
    ),
    "headers of one name, of which any may be meant": lambda n: (
        files(n, "src/a@.c", SOURCE) | files(n, "d@/config.h", "#define A 1")
    ),
    "sources of one name": lambda n: (
        files(n, "d@/a.c", SOURCE)
        | files(n, "d@/CMakeLists.txt", "file(GLOB S@ *.c)\nadd_library(a@ a.c ${S@})")
        | {"CMakeLists.txt": lines(n, "add_subdirectory(d@)")}
    ),
    "CMake conditions": lambda n: {
        "a.c": SOURCE,
        "CMakeLists.txt": lines(n, 'if(O@)\nlist(APPEND S s@.c)\nset(F "${F} -DO@")\nset(V@ 1)\nendif()')
        + "\nadd_library(a a.c ${S})\ntarget_compile_options(a PRIVATE ${F})",
    },
    "Python conditions": lambda n: {
        "a.c": SOURCE,
        "setup.py": lines(n, 'v@ = 1\nif o@:\n    f = f + ["-DO@"]\n    f.remove("-DP@")')
        + '\nExtension("a", ["a.c"], f)',
    },
    "macros with faults": lambda n: {"a.c": lines(n, '#define WAIT@ asm("pause")') + "\nvoid f() { WAIT0; }"},
}


def work(folder):
    count = 0

    def trace(*event):
        nonlocal count
        count += 1
        return trace

    outer = sys.gettrace()
    sys.settrace(trace)
    try:
        assert found(folder)
    finally:
        sys.settrace(outer)
    return count


@pytest.mark.parametrize("shape", SHAPES)
def test_work_grows_with_the_project(shape, tmp_path):
    small, large = (write(tmp_path / str(count), SHAPES[shape](count)) for count in (100, 300))
    found(small)  # imports, and patterns that are compiled once
    found(large)
    assert work(large) < 3.3 * work(small)
