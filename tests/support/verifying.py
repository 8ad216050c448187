"""Verify and repair small wheels through the Python API."""

import zipfile
from pathlib import Path

from tests.support.binaries import library, module
from tests.support.wheels import AARCH64, make_wheel
from tms_wheelkit import Settings, repair_wheel, verify_wheels
from tms_wheelkit.elf.read import read_elf

CUDART = "libcudart.so.13"
RUNTIME = 'nvidia-cuda-runtime>=13.0,<14; platform_system == "Linux"'
TO_CU13 = "$ORIGIN/../nvidia/cu13/lib"


def calling(*functions):
    """C source that needs these symbols."""
    declarations = "".join(f'extern char s{n}[] __asm__("{name}");' for n, name in enumerate(functions))
    return f"{declarations} void *used[] = {{{', '.join(f's{n}' for n in range(len(functions)))}}};"


def defining(*functions):
    return "".join(
        f'int f{n}(void) __asm__("{name}"); int f{n}(void) {{ return 0; }}'
        for n, name in enumerate(functions)
    )


def opening(*names):
    calls = "".join(f'dlopen("{name}", 2);' for name in names)
    return f"void *dlopen(const char *, int); void open_them(void) {{ {calls} }}"


def cuda_wheel(folder, files=(), *, needs=(CUDART,), runpath=TO_CU13, requires=(RUNTIME,), **options):
    """A healthy wheel with one module that links cudart, unless the arguments break it."""
    main = {"demo/__init__.py": "", "demo/_C.so": module(needs=needs, runpath=runpath)}
    return make_wheel(folder, main | dict(files), requires=requires, **options)


def provider(folder, version="1.0", *, source=None, files=(), name="dep", **options):
    """A wheel of the package `dep`, which installs dep/lib/libdep.so.1."""
    held = {"dep/lib/libdep.so.1": library("libdep.so.1", source=source or defining("dep_old"))}
    return make_wheel(folder / "index", held | dict(files), name=name, version=version, **options)


def local_index(folder):
    """Settings under which only the wheels that `provider` made exist."""
    return {"no_index": True, "find_links": str(folder / "index")}


def verify(*wheels, **settings):
    report = verify_wheels(wheels, Settings(**settings))
    assert report.error is None, report.error
    return report


def findings_for(tmp_path, content, name="demo/_C.so", tag=AARCH64):
    """Verify a wheel that holds this one file, and return what `found` does."""
    return found(verify(make_wheel(tmp_path, {name: content}, tag=tag)))


def found(report, check=None):
    """Errors and warnings, as a set of (severity, check), or of (severity, file, subject) for one check."""
    if check:
        return {(f.severity, f.file, f.subject) for f in report.findings if f.check == check}
    return {(f.severity, f.check) for f in report.findings if f.severity != "note"}


def noted(report):
    """The same pairs, with the notes."""
    return {(f.severity, f.check) for f in report.findings}


def repair(wheel, **settings):
    """The report, and the wheel that was written."""
    settings.setdefault("output_dir", wheel.parent / "out")
    report = repair_wheel(wheel, Settings(**settings))
    assert report.error is None, report.error
    return report, Path(report.wheels[0].path)


def repaired_twice(wheel, **settings):
    """As `repair`, once a second one is seen to change nothing."""
    report, once = repair(wheel, **settings)
    again, twice = repair(once, **settings | {"output_dir": once.parent / "again"})
    assert (again.wheels[0].changes, twice.read_bytes()) == ((), once.read_bytes())
    return report, once


def elf_in(wheel, member):
    with zipfile.ZipFile(wheel) as archive:
        return read_elf(Path(archive.extract(member, wheel.parent / "unpacked")))


def header_values(wheel, name="Requires-Dist", file="METADATA"):
    with zipfile.ZipFile(wheel) as archive:
        [text] = (
            archive.read(member).decode() for member in archive.namelist() if member.endswith(f"/{file}")
        )
    return [line.removeprefix(f"{name}: ") for line in text.splitlines() if line.startswith(f"{name}: ")]
