"""The rule for merging the builds of several CUDA majors, and local versions."""

import pytest

from tests.support.binaries import library
from tests.support.built import marked
from tests.support.wheels import AARCH64, make_wheel, members_of
from tms_wheelkit.errors import BuildError
from tms_wheelkit.repair.merge import merge_wheels
from tms_wheelkit.wheel.read import read_wheel


@pytest.fixture
def merge(tmp_path):
    def run(twelve, thirteen):
        builds = {13: thirteen, 12: twelve}
        wheels = {
            major: marked(make_wheel(tmp_path / str(major), **({"files": {}} | builds[major])), str(major))
            for major in builds
        }
        return merge_wheels(wheels, tmp_path)

    return run


def test_members_of_one_build_and_of_all_go_in(merge):
    def build(major):
        binary = library(needs=[f"libcudart.so.{major}"])
        top_level = {"demo-1.0.dist-info/top_level.txt": f"demo\nhook_cu{major}\n"}
        return {"files": {"demo/__init__.py": "same", f"hook_cu{major}.so": binary, **top_level}}

    merged = merge(build(12), build(13))
    inventory = read_wheel(merged.inventory.path)
    modes = {
        member.name: member.mode & 0o777 for member in inventory.members if "dist-info" not in member.name
    }
    assert modes == {"demo/__init__.py": 0o644, "hook_cu12.so": 0o755, "hook_cu13.so": 0o755}
    assert (
        members_of(merged.inventory.path)["demo-1.0.dist-info/top_level.txt"]
        == b"demo\nhook_cu12\nhook_cu13\n"
    )
    assert (inventory.defects, inventory.metadata.extras, merged.picked) == ((), ("cu12", "cu13"), {})


def test_requirements_that_differ_go_into_extras(merge):
    shared = ["numpy", 'pytest; extra == "test"']
    merged = merge(
        {"requires": [*shared, "cupy-cuda12x"], "headers": ["Provides-Extra: test"]},
        {
            "requires": [*shared, 'cupy-cuda13x; os_name == "a" or os_name == "b"'],
            "headers": ["Provides-Extra: test"],
        },
    )
    metadata = read_wheel(merged.inventory.path).metadata
    assert list(map(str, metadata.requires)) == [
        *shared,
        'cupy-cuda12x; extra == "cu12"',
        'cupy-cuda13x; (os_name == "a" or os_name == "b") and extra == "cu13"',
    ]
    assert metadata.extras == ("test", "cu12", "cu13") and metadata.raw.endswith(b"\n\nA test wheel.\n")


def test_of_a_binary_without_cuda_the_oldest_copy_is_taken_and_reported(merge):
    twelve, thirteen = (library(flags=(f"-Wl,--build-id=0x{major}",)) for major in (12, 13))
    merged = merge({"files": {"libcpu.so": twelve}}, {"files": {"libcpu.so": thirteen}})
    assert merged.picked == {"libcpu.so": 12}
    assert members_of(merged.inventory.path)["libcpu.so"] == twelve.read_bytes()


@pytest.mark.parametrize(
    "content",
    [
        lambda major: f"CUDA = {major}",
        lambda major: library(needs=[f"libcudart.so.{major}"]),
        lambda major: library(needs=["libcuda.so.1"], source=f"int version = {major};"),
        lambda major: library(source=f"int cudaFree(int); int f(void) {{ return cudaFree({major}); }}"),
        lambda major: library(source=f"int only_in_{major};"),
    ],
    ids=["text", "runtime", "driver", "calls", "exports"],
)
def test_any_other_member_that_differs_is_refused(merge, content):
    with pytest.raises(BuildError, match="has its own demo/member"):
        merge(*({"files": {"demo/member": content(major)}} for major in (12, 13)))


@pytest.mark.quick
@pytest.mark.parametrize(
    ("other", "said"),
    [
        ({"version": "1.0+cu130"}, "versions or tags differ"),
        ({"headers": ["Summary: for CUDA 13"]}, "METADATA differs"),
        ({"requires": ['x; extra == "test"']}, "already in an extra"),
    ],
)
def test_metadata_that_cannot_be_merged_is_refused(merge, other, said):
    with pytest.raises(BuildError, match=said):
        merge({}, other)


@pytest.mark.quick
@pytest.mark.parametrize(
    ("version", "new"),
    [
        ("1.0", "1.0+cu130"),
        ("1!2rc1+g1a", "1!2rc1+g1a.cu130"),
        ("1+cu130torch2", "1+cu130torch2"),
        ("1+nocu130", "1+nocu130.cu130"),
    ],
)
def test_a_local_version_reaches_every_place(tmp_path, version, new):
    files = {f"my_demo-{version}.data/scripts/tool": "#!python\n", "demo/__init__.py": ""}
    wheel = make_wheel(tmp_path / "raw", files, name="my-demo", version=version)
    inventory = read_wheel(marked(wheel, local_version=True).path)
    assert inventory.path.name == f"my_demo-{new}-{AARCH64}.whl" and not inventory.defects
    assert f"\nVersion: {new}\n".encode() in inventory.metadata.raw
    tops = {member.name.split("/")[0] for member in inventory.members}
    assert tops == {"demo", f"my_demo-{new}.data", f"my_demo-{new}.dist-info"}
