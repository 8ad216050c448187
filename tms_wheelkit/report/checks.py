"""The name of every check, by family. docs/checks.md and docs/source-checks.md describe each."""

FAMILIES = {
    "archive": ("archive-format", "record-mismatch", "wheel-size", "duplicate-library"),
    "tags": ("wrong-architecture", "platform-tag", "python-abi"),
    "loading": (
        "library-not-found",
        "load-order",
        "search-path",
        "library-shadowed",
        "symbol-missing",
        "dlopen-name",
        "bundled-driver",
        "bundled-cuda",
    ),
    "elf": ("elf-malformed", "page-size", "executable-stack", "static-tls", "leaked-symbols", "text-order"),
    "dependencies": (
        "dependency-missing",
        "dependency-marker",
        "dependency-unavailable",
        "cuda-mismatch",
        "dependency-conflict",
        "release-inconsistent",
        "release-incomplete",
    ),
    "gpu": ("gpu-unsupported", "ptx-too-new"),
    "run": ("load-failed", "test-failed", "merged-member", "unknown-check"),
    "source": (
        "x86-header",
        "x86-intrinsic",
        "x86-assembly",
        "x86-flag",
        "char-signedness",
        "hard-coded-platform",
        "hard-coded-cuda-path",
        "gpu-list",
    ),
}
CHECKS = tuple(check for family in FAMILIES.values() for check in family)
