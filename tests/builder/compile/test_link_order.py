"""Prioritized text with the real linker, and what text_order reads from the result."""

import subprocess

import pytest

from tests.support.binaries import compilers, library, program
from tests.support.wheels import make_wheel
from tms_wheelkit.builder.compile.link_order import DEFAULT_SCRIPT_ARGUMENTS, linker_script, write_link_order
from tms_wheelkit.errors import ToolError
from tms_wheelkit.platforms import ARCHES
from tms_wheelkit.wheel.read import read_wheel
from tms_wheelkit.wheel.text_order import text_order

SOURCE = """
struct Shape { Shape(); int sides; };
Shape::Shape() { sides = 3; }
extern "C" {
void report(int) __attribute__((cold));
int alpha(int n) { return n + 1; }
int unlisted(int n) { return n + 2; }
__attribute__((visibility("hidden"), noinline, used)) int inner(int n) { return n * 3; }
__attribute__((hot)) int hot(int n) { return inner(n) + 4; }
int split(int n) { if (n == 7) { report(n); report(n + 1); throw n; } return n; }
}
"""
LISTED = ("split", "_ZN5ShapeC1Ev", "inner", "misspelt", "hot", "alpha")
DEFINED = tuple(symbol for symbol in LISTED if symbol != "misspelt")


@pytest.fixture(scope="module", params=ARCHES)
def arch(request):
    return request.param


@pytest.fixture(scope="module")
def flags(arch, tmp_path_factory):
    default = subprocess.check_output([compilers(arch).ld, *DEFAULT_SCRIPT_ARGUMENTS], text=True)
    flags = write_link_order(LISTED, default, tmp_path_factory.mktemp("a directory, 100% #1"))
    return (*flags, *flags)


@pytest.fixture
def order_of(arch, tmp_path):
    def read(*flags, symbols=LISTED):
        binary = library(source=SOURCE, language="c++", arch=arch, flags=("-O2", *flags))
        wheel = make_wheel(tmp_path, {"demo/libhot.so": binary, "demo/libother.so": library(arch=arch)})
        return text_order(read_wheel(wheel), symbols)

    return read


@pytest.mark.parametrize("more", [(), ("-flto",)])
def test_nm_shows_the_listed_functions_first(arch, flags, more):
    binary = library(source=SOURCE, language="c++", arch=arch, flags=("-O2", *more, *flags))
    table = subprocess.check_output([compilers(arch).tools / "nm", "-n", binary], text=True).splitlines()
    functions = [line.split()[-1] for line in table if line.split()[-2] in "tT"]
    assert [name for name in functions if name in (*LISTED, "unlisted")] == [*DEFINED, "unlisted"]
    assert functions.index("alpha") < functions.index("frame_dummy")


def test_programs_still_link_and_run(arch, flags):
    assert subprocess.run([*compilers(arch).run_prefix, program(arch=arch, flags=flags)]).returncode == 0


def test_an_ordered_library_passes_and_a_misspelt_name_is_told(order_of, flags):
    order = order_of(*flags)
    assert [(file.file, file.found, file.fault) for file in order.files] == [
        ("demo/libhot.so", DEFINED, None)
    ]
    assert (order.not_found, order.stripped) == (("misspelt",), ())


def test_a_stripped_library_is_judged_by_its_exports(order_of, flags):
    order = order_of(*flags, "-s")
    assert order.files[0].fault is None
    assert (order.not_found, order.stripped) == (("inner", "misspelt"), ("demo/libhot.so",))


@pytest.mark.parametrize("strip", [(), ("-s",)])
@pytest.mark.parametrize("symbols", [LISTED, ("alpha",)])
def test_a_library_linked_without_the_script_fails(order_of, strip, symbols):
    assert order_of("-ffunction-sections", *strip, symbols=symbols).files[0].fault


def test_the_script_without_function_sections_fails(order_of, flags):
    assert order_of(*flags, "-fno-function-sections").files[0].fault


def test_another_order_fails(order_of, flags):
    assert "split lies before alpha" in order_of(*flags, symbols=("alpha", "split")).files[0].fault


@pytest.mark.quick
def test_a_linker_with_no_script_is_explained():
    with pytest.raises(ToolError, match="no default script"):
        linker_script(["f"], "LLD 18.1.0")
