"""The largest input that is read. docs/limits.md states these figures."""

from pathlib import Path

from tms_wheelkit.errors import InputError

MAX_ENTRIES = 250_000
MAX_DIRECTORY_SIZE = 128 << 20
MAX_UNPACKED_SIZE = 64 << 30
MAX_RATIO = 100
RATIO_APPLIES_ABOVE = 6 << 30
MAX_METADATA_SIZE = 16 << 20  # METADATA and WHEEL
MAX_FIELDS_SIZE = 2 << 20  # the part of either before the description
MAX_RECORD_SIZE = 128 << 20


def past_limit(path: Path, what: str, limit: str) -> InputError:
    return InputError(
        f"{path} {what}, over the limit of {limit}",
        fix="check that it is the file you meant; if so, split it into several wheels",
    )


def check_unpacked_size(path: Path, size: int, unpacked: int) -> None:
    """Stated sizes can be trusted here, since no member is ever inflated past its own."""
    if unpacked > MAX_UNPACKED_SIZE:
        raise past_limit(
            path, f"unpacks to {unpacked / (1 << 30):,.1f} GiB", f"{MAX_UNPACKED_SIZE >> 30} GiB"
        )
    if unpacked > max(RATIO_APPLIES_ABOVE, MAX_RATIO * size):
        what = f"unpacks to {unpacked / (1 << 30):,.1f} GiB, a compression ratio of {unpacked // size:,}"
        raise past_limit(path, what, str(MAX_RATIO))
