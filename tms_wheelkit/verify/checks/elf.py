"""Check how each ELF file is laid out and linked."""

from collections.abc import Iterator
from pathlib import PurePosixPath

from tms_wheelkit.analysis.target import host_binaries
from tms_wheelkit.analysis.wheel import WheelAnalysis
from tms_wheelkit.elf.facts import is_extension_module
from tms_wheelkit.elf.image import LARGE_PAGE
from tms_wheelkit.report.model import Finding
from tms_wheelkit.report.text import counted, join_names
from tms_wheelkit.settings.text_files import read_symbol_list
from tms_wheelkit.verify.findings import error, finding, warning

# The bytes that glibc reserves for the initial-exec TLS of all libraries that are loaded after start-up.
_STATIC_TLS_ROOM = 1664
# The part of that which one wheel can take before other packages in the same process run short.
_STATIC_TLS_SHARE = 512
# A library that exports any of these has a C++ runtime linked in.
_CXX_RUNTIME_SYMBOLS = frozenset(
    {"__cxa_allocate_exception", "__gxx_personality_v0", "_ZNSt6localeC1Ev", "_ZNSt8ios_base4InitC1Ev"}
)


def check_malformed_files(wheel: WheelAnalysis) -> Iterator[Finding]:
    """Report damaged ELF files. One that is neither host code nor named like a library is taken to be test data."""
    host_code = {member.name for member, _ in host_binaries(wheel.inventory)}
    for member in wheel.inventory.members:
        if not member.elf or not member.elf.defects:
            continue
        if member.name in host_code or ".so" in PurePosixPath(member.name).suffixes:
            for defect in member.elf.defects:
                fix = "build it again, and check what edits it after linking"
                yield error("elf-malformed", member.name, defect, fix=fix)


def check_page_size(wheel: WheelAnalysis) -> Iterator[Finding]:
    """Check that aarch64 binaries can load on a kernel with 64 KiB pages, which Grace machines usually run."""
    if wheel.platform.arch != "aarch64":
        return
    for member, elf in host_binaries(wheel.inventory):
        if elf.machine != "aarch64" or elf.defects:
            continue
        is_aligned = all(
            segment.align % LARGE_PAGE == 0 and (segment.address - segment.offset) % LARGE_PAGE == 0
            for segment in elf.segments
        )
        fault = elf.large_page_defect if is_aligned else "has segments that are not aligned to 64 KiB"
        if fault:
            yield error(
                "page-size",
                member.name,
                f"{fault}, so it cannot load on the kernels with 64 KiB pages that are usual on Grace",
                fix="link with -Wl,-z,max-page-size=0x10000, and give patchelf --page-size 65536",
            )


def check_executable_stack(wheel: WheelAnalysis) -> Iterator[Finding]:
    """Check that no library asks for an executable stack. glibc 2.41 and later refuse to dlopen one that does."""
    for file, elf in wheel.own.items():
        if elf.stack_is_executable and elf.kind == "library" and not elf.defects:
            yield error(
                "executable-stack",
                file,
                "asks for an executable stack, which glibc 2.41 and later refuse",
                fix="link with -Wl,-z,noexecstack, or run tms-wheelkit repair --clear-execstack",
            )


def check_static_tls(wheel: WheelAnalysis) -> Iterator[Finding]:
    """Check that each library, with all that it loads from the wheel, takes little of glibc's static TLS."""
    for load in wheel.loads:
        root = wheel.own[load.root]
        sizes = {file: elf.static_tls_size for file, elf in wheel.own_files(load)}
        if root.kind != "library" or sum(sizes.values()) <= _STATIC_TLS_SHARE:
            continue
        largest = max(sizes, key=lambda file: sizes[file])
        # A library that is not a module may be meant for LD_PRELOAD, where there is no limit.
        cannot_load = sizes[largest] > _STATIC_TLS_ROOM and is_extension_module(load.root.path, root)
        yield finding(
            "error" if cannot_load else "warning",
            "static-tls",
            largest,
            f"takes {sizes[largest]:,} bytes of static TLS, of about {_STATIC_TLS_ROOM:,} for the whole process",
            fix="compile without -ftls-model=initial-exec, or make the thread-local data smaller",
        )


def check_leaked_symbols(wheel: WheelAnalysis) -> Iterator[Finding]:
    """Warn of a library that exports a static libstdc++. Other libraries would mix it with the system's."""
    for file, elf in wheel.own.items():
        if elf.kind != "library" or file.name.startswith(("libstdc++", "libc++")):
            continue
        if elf.symbols and elf.symbols.exports & _CXX_RUNTIME_SYMBOLS:
            yield warning(
                "leaked-symbols",
                file,
                "exports a statically linked libstdc++, which can clash with the system's",
                fix="link with -Wl,--exclude-libs,ALL",
            )


def check_prioritized_text(wheel: WheelAnalysis) -> Iterator[Finding]:
    """Check that the functions which --prioritized-text lists exist, and are laid out in that order."""
    if not wheel.options.prioritized_text:
        return
    # Imported here, because pyelftools is slow to import and only --prioritized-text needs it.
    from tms_wheelkit.wheel.text_order import text_order

    order = text_order(wheel.inventory, read_symbol_list(wheel.options.prioritized_text))
    for file in order.files:
        if file.fault:
            fix = "build with --prioritized-text, which needs -ffunction-sections and GNU ld"
            yield error("text-order", file.file, f"is not in the prioritized order: {file.fault}", fix=fix)
    if order.not_found:
        names = join_names(order.not_found, 10)
        message = f"no library defines {counted(len(order.not_found), 'listed symbol')}: {names}"
        if order.stripped:
            message += "; stripped files show only their exports"
        yield finding(
            "warning" if order.files or order.stripped else "error",
            "text-order",
            None,
            message,
            subject=order.not_found[0],
            fix="check the mangled names with nm, and take functions that were inlined off the list",
        )


BINARY_CHECKS = (
    check_malformed_files,
    check_page_size,
    check_executable_stack,
    check_static_tls,
    check_leaked_symbols,
    check_prioritized_text,
)
