"""Check that the wheel's tags are valid, and that its files work wherever the tags say."""

import re
from collections.abc import Iterator

from packaging.tags import Tag

from tms_wheelkit.analysis.options import WheelOptions
from tms_wheelkit.analysis.target import (
    admitted_pythons,
    arch_of,
    arches_of,
    host_binaries,
    module_suffixes,
    platform_tags,
)
from tms_wheelkit.analysis.wheel import WheelAnalysis
from tms_wheelkit.elf.facts import is_extension_module
from tms_wheelkit.index.selection import allows_python, python_tags
from tms_wheelkit.loader import manylinux
from tms_wheelkit.loader.manylinux import newest_system_need
from tms_wheelkit.platforms import ARCHES, Glibc, parse_manylinux_tag, promised_glibc
from tms_wheelkit.report.model import Finding
from tms_wheelkit.report.text import join_names
from tms_wheelkit.settings.values import non_baseline_cpu
from tms_wheelkit.verify.findings import RUN_REPAIR, dotted, error, finding, note, warning
from tms_wheelkit.wheel.inventory import Inventory

_MACHINES = "x86_64|i686|aarch64|armv6l|armv7l|ppc64|ppc64le|s390x|riscv64|loongarch64"
# The tags that some installer knows.
_KNOWN_TAG = re.compile(
    rf"any|win\w*|(macosx|ios|android|pyodide|pyemscripten|freebsd)_\w+"
    rf"|(linux|manylinux(1|2010|2014|_2_\d+)|musllinux_1_\d+)_({_MACHINES})"
)
# The tags that PyPI accepts, from Warehouse. Any macOS release is accepted here, since that list keeps growing.
_PYPI_TAG = re.compile(
    r"any|win(32|_amd64|_arm64|_ia64)|macosx_(10_\d+|\d+_0)_\w+|(ios|android|pyemscripten)_\w+|linux_armv[67]l"
    r"|manylinux(1|2010)_(x86_64|i686)|manylinux(2014|_\d+_\d+)_ppc64|(many|musl)linux_\d+_\d+_riscv64"
    r"|(manylinux2014|(many|musl)linux_\d+_\d+)_(x86_64|i686|aarch64|armv7l|ppc64le|s390x)"
)
_OLDEST_GLIBC_BEYOND_X86 = (2, 17)
# The ways in which a path can name an architecture.
_MACHINE_WORDS = re.compile(r"x86[-_]64|amd64|x64|x86|i[36]86|aarch64|arm64|sbsa|armv?7\w*|arm|ppc64le|s390x")
_RETAG = f"{RUN_REPAIR}, which writes the true tag"


def check_tag_names(inventory: Inventory, options: WheelOptions) -> Iterator[Finding]:
    """Check that installers and PyPI accept each platform tag, and that a wheel tagged `any` has no binaries."""
    fix = _retag_fix(inventory)
    is_installable = not all(map(_predates_its_architecture, platform_tags(inventory)))
    for tag in platform_tags(inventory):
        if not _KNOWN_TAG.fullmatch(tag) or not is_installable:
            yield error("platform-tag", None, f"no installer knows the tag {tag}", subject=tag, fix=fix)
        elif not _PYPI_TAG.fullmatch(tag):
            yield warning("platform-tag", None, f"PyPI refuses the tag {tag}", subject=tag, fix=fix)
        elif tag == "any" and any(host_binaries(inventory)):
            member, elf = next(host_binaries(inventory))
            message = f"is for {elf.machine} Linux, but the tag is any"
            yield warning("platform-tag", member.name, message, subject=tag, fix=fix)


def _retag_fix(inventory: Inventory) -> str:
    """Return the fix for a wrong tag. `repair` can write the tag only if it knows the wheel's architecture."""
    return _RETAG if arch_of(inventory) else "name the platform with wheel tags --platform-tag"


def _predates_its_architecture(tag: str) -> bool:
    """Return whether a tag is older than manylinux2014 and not for x86, so that no installer knows it."""
    parts = parse_manylinux_tag(tag)
    if not parts:
        return False
    glibc, arch = parts
    return glibc < _OLDEST_GLIBC_BEYOND_X86 and arch not in ("x86_64", "i686")


def check_declared_tags(inventory: Inventory, options: WheelOptions) -> Iterator[Finding]:
    """Check that the tags in the WHEEL file are those of the wheel's file name."""
    if inventory.declared_tags == inventory.tags:
        return
    declared = join_names(sorted(map(str, inventory.declared_tags)))
    named = join_names(sorted(map(str, inventory.tags)))
    file = f"{inventory.dist_info}/WHEEL"
    message = f"says {declared or 'no tag'}, but the file name says {named}"
    # Installers go by the file name, but `pip check` and uv later compare WHEEL's tags with the machine.
    if all(_is_covered_by_declared_tags(inventory, tag) for tag in inventory.tags):
        yield note("platform-tag", file, message, fix=_retag_fix(inventory))
    else:
        message += ", so pip check can call the installed wheel unsupported"
        yield warning("platform-tag", file, message, fix=_retag_fix(inventory))


def _is_covered_by_declared_tags(inventory: Inventory, named: Tag) -> bool:
    """Return whether every machine that accepts a tag of the file name also accepts one of WHEEL's tags."""
    named_pair = (named.interpreter, named.abi)
    accepted_by_python = [python_tags(python) for python in admitted_pythons(inventory)]
    accepted_by_python = [accepted for accepted in accepted_by_python if named_pair in accepted]
    for declared in inventory.declared_tags:
        pair = (declared.interpreter, declared.abi)
        all_pythons_accept = accepted_by_python and all(pair in accepted for accepted in accepted_by_python)
        if (pair == named_pair or all_pythons_accept) and _platform_covers(declared.platform, named.platform):
            return True
    return False


def _platform_covers(declared: str, named: str) -> bool:
    """Return whether every machine that accepts the platform tag `named` also accepts `declared`."""
    if declared in ("any", named):
        return True
    named_parts = parse_manylinux_tag(named)
    if not named_parts:
        return False
    named_glibc, named_arch = named_parts
    declared_parts = parse_manylinux_tag(declared)
    if not declared_parts:
        return declared == f"linux_{named_arch}"
    glibc, arch = declared_parts
    return arch == named_arch and glibc <= named_glibc and not _predates_its_architecture(declared)


def check_tagged_architectures(inventory: Inventory, options: WheelOptions) -> Iterator[Finding]:
    """Check that no tag names an architecture that no binary is for. The main one is checked file by file."""
    machines = {elf.machine for _, elf in host_binaries(inventory)}
    if not machines or not machines <= set(ARCHES):
        return
    for tag in platform_tags(inventory):
        match = re.fullmatch(rf"\w*linux\w*?_({_MACHINES})", tag)
        if not match:
            continue
        arch = match[1]
        if arch not in machines and arch != arch_of(inventory):
            message = f"the tag {tag} admits {arch}, but the binaries are for {join_names(sorted(machines))}"
            fix = "tag it for their architecture, with wheel tags --platform-tag"
            yield error("wrong-architecture", None, message, subject=arch, fix=fix)


def check_python_tags(inventory: Inventory, options: WheelOptions) -> Iterator[Finding]:
    """Check that a wheel which is tagged for particular CPython versions can be installed by one of them."""
    pairs = {(tag.interpreter, tag.abi) for tag in inventory.tags}
    if not all(re.fullmatch(r"cp3\d+[mt]?", abi) for _, abi in pairs):
        return
    required = inventory.metadata.requires_python
    if not any(abi.rstrip("mt") == interpreter for interpreter, abi in pairs):
        tags = sorted(f"{interpreter}-{abi}" for interpreter, abi in pairs)
        message = f"no Python takes the tag {join_names(tags)}"
        yield error("python-abi", None, message, fix="give the Python tag and the ABI tag the same version")
    elif not any(allows_python(required, python) for python in admitted_pythons(inventory)):
        message = f"Requires-Python is {required}, which leaves out the Python of the wheel's tag"
        yield error("python-abi", None, message, fix="build for a Python that it admits, or widen it")


def oldest_promised_glibc(wheel: WheelAnalysis) -> Glibc | None:
    """Return the oldest glibc that the wheel has to work with, going by its tags and --plat."""
    tags = platform_tags(wheel.inventory)
    if wheel.options.plat:
        tags.append(wheel.options.plat)
    return promised_glibc(tags)


def check_symbol_versions(wheel: WheelAnalysis) -> Iterator[Finding]:
    """Check that no file needs a newer version of glibc or libstdc++ than the manylinux tag promises."""
    promised = oldest_promised_glibc(wheel)
    if not promised:
        return
    # For a user, the default glibc is always enough, since every system that CUDA supports has it.
    allowed = promised if wheel.is_for_author else max(promised, manylinux.DEFAULT_GLIBC)
    arch = wheel.platform.arch
    bundled = {file.name for file in wheel.own}
    needs = {}
    for file, elf in wheel.own.items():
        need = newest_system_need(elf, arch, bundled)
        if need:
            needs[file] = need

    needed_glibcs = [glibc for glibc, _ in needs.values()]
    true_tag = manylinux.tag_for(max([manylinux.DEFAULT_GLIBC, *needed_glibcs]), arch)
    repair = f"{RUN_REPAIR} without --plat" if wheel.options.plat else RUN_REPAIR
    for file, (glibc, version) in needs.items():
        if glibc > allowed:
            yield error(
                "platform-tag",
                file,
                f"needs {version}, which {manylinux.tag_for(promised, arch)} does not promise",
                subject=version,
                fix=f"build on an older system, or {repair} to tag it {true_tag}",
            )


def check_bundled_system_libraries(wheel: WheelAnalysis) -> Iterator[Finding]:
    """Warn of a file that needs the newer symbols of a bundled system library, but finds the machine's copy."""
    bundled = {file.name for file in wheel.own} & manylinux.system_libraries()
    promised = promised_glibc(platform_tags(wheel.inventory))
    if not bundled or not promised:
        return
    for load in wheel.loads:
        for step in load.steps:
            if step.outcome != "system" or step.name not in bundled or step.requester not in wheel.own:
                continue
            other_libraries = manylinux.system_libraries() - {step.name}
            need = newest_system_need(wheel.own[step.requester], wheel.platform.arch, other_libraries)
            if not need:
                continue
            glibc, version = need
            if glibc > promised and not wheel.hints.file_naming(step.name, loosely=True):
                yield warning(
                    "platform-tag",
                    step.requester,
                    f"needs {version}, which the tag does not promise, and does not find the bundled {step.name}",
                    subject=version,
                    fix="add that copy's directory to its RUNPATH, or build on an older system",
                )


def check_file_architectures(wheel: WheelAnalysis) -> Iterator[Finding]:
    """Check that each binary is for the wheel's architecture.

    A foreign file with a native counterpart gets at most a warning, since the package chooses between them.
    """
    arch = wheel.platform.arch
    binaries = list(host_binaries(wheel.inventory))
    tagged = arches_of(wheel.inventory)
    native = {_MACHINE_WORDS.sub("*", member.name) for member, elf in binaries if elf.machine == arch}
    for member, elf in binaries:
        if elf.machine == arch or elf.defects:
            continue
        has_counterpart = _MACHINE_WORDS.sub("*", member.name) in native
        if has_counterpart and elf.machine in tagged:
            continue
        yield finding(
            "warning" if has_counterpart else "error",
            "wrong-architecture",
            member.name,
            f"is built for {elf.machine}, but the wheel is for {arch}",
            subject=elf.machine,
            fix=f"rebuild it for {arch} from a clean tree, or leave it out",
        )


def check_module_suffixes(wheel: WheelAnalysis) -> Iterator[Finding]:
    """Check that each admitted Python finds every extension module under one of its own file name suffixes."""
    files_by_module: dict[str, dict[str, str]] = {}  # each module's files, by suffix
    for file, elf in wheel.own.items():
        if is_extension_module(file.path, elf):
            stem, _, suffix = file.name.partition(".")
            if suffix.startswith(("cpython-", "abi3")) or suffix == "so":
                files_by_module.setdefault(f"{file.folder}/{stem}", {})[suffix] = file.label

    pythons = wheel.pythons
    # Without an ABI tag a wheel cannot say that it leaves out free-threaded builds, so that is not held against it.
    if all(tag.abi != "abi3t" for tag in wheel.inventory.tags):
        pythons = [python for python in pythons if not python.free_threaded] or pythons
    arch = wheel.platform.arch
    for files in files_by_module.values():
        left_out = [python for python in pythons if module_suffixes(python, arch).isdisjoint(files)]
        if not left_out:
            continue
        has_one_per_python = len(files) > 1 and len(left_out) < len(pythons)
        suffix, label = next(iter(files.items()))
        yield finding(
            "warning" if has_one_per_python else "error",
            "python-abi",
            label,
            f"cannot be imported by Python {join_names(map(str, left_out), 5)} on {arch}, which the wheel's tags admit",
            subject=suffix,
            fix="build it for the wheel's Python and architecture (for abi3, with the limited API), "
            "or tag the wheel for the one Python that it works with",
        )


def check_special_cpu(wheel: WheelAnalysis) -> Iterator[Finding]:
    """Note that a wheel for a particular --cpu has a tag which lets pip install it on any aarch64 machine."""
    cpu = non_baseline_cpu(wheel.options.cpu, wheel.platform.arch)
    if cpu and wheel.own:
        needs = "it needs" if wheel.options.is_build else "it is taken to need"
        yield note(
            "platform-tag",
            None,
            f"{needs} a CPU with the instructions of {cpu} (--cpu); its tag lets pip install it on any aarch64",
            subject=cpu,
            fix="give it only to such machines, or leave --cpu out",
        )


def check_machine_glibc(wheel: WheelAnalysis) -> Iterator[Finding]:
    """Check that the glibc of the --machine is new enough for the wheel's tag."""
    available = wheel.options.machine.glibc if wheel.options.machine else None
    needed = promised_glibc(platform_tags(wheel.inventory))
    if available and needed and needed > available:
        message = (
            f"pip installs it only from glibc {dotted(needed)} on, and the target has {dotted(available)}"
        )
        yield error("platform-tag", None, message, fix="build it for an older glibc, as the toolchain does")


ARCHIVE_CHECKS = (check_tag_names, check_declared_tags, check_tagged_architectures, check_python_tags)
BINARY_CHECKS = (
    check_symbol_versions,
    check_bundled_system_libraries,
    check_file_architectures,
    check_module_suffixes,
    check_special_cpu,
    check_machine_glibc,
)
