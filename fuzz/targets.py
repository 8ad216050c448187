"""What each fuzzer runs. A target may return or meet an InputError; any other exception is a bug."""

import atexit
import io
import shutil
import tempfile
import zipfile
from contextlib import suppress
from pathlib import Path

from tms_wheelkit.cuda.fatbin import HeaderSpotter, read_containers
from tms_wheelkit.elf.image import BytesSource, MalformedError
from tms_wheelkit.errors import InputError
from tms_wheelkit.wheel.contents import read_binary
from tms_wheelkit.wheel.read import read_members, read_wheel

SEPARATOR = b"\n--\n"
_FOLDER = Path(tempfile.mkdtemp(prefix="wheelkit-fuzz-"))
atexit.register(shutil.rmtree, _FOLDER, ignore_errors=True)


def zip_file(data: bytes) -> None:
    path = _FOLDER / "demo-1.0-py3-none-any.whl"
    path.write_bytes(data)
    with suppress(InputError):
        inventory = read_wheel(path, jobs=1)
        ours = {member.name: content for member, content in read_members(inventory, inventory.members)}
        if not any(defect.fatal for defect in inventory.defects):
            # What we pass, pip's ZIP reader must read the same way.
            with zipfile.ZipFile(path) as archive:
                assert ours == {name: archive.read(name) for name in archive.namelist() if name[-1] != "/"}


def dist_info(data: bytes) -> None:
    """METADATA, WHEEL and RECORD in a sound ZIP: in `zip_file`, the CRC shields their parsers."""
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as archive:
        archive.writestr("demo/__init__.py", "")
        for name, content in zip(("METADATA", "WHEEL", "RECORD"), data.split(SEPARATOR), strict=False):
            archive.writestr(f"demo-1.0.dist-info/{name}", content)
    zip_file(buffer.getvalue())


def elf(data: bytes) -> None:
    facts, _, _ = read_binary(BytesSource(data))
    assert (facts is not None) == data.startswith(b"\x7fELF")
    if facts and facts.is_dynamic and not facts.defects:
        assert facts.segments


def fatbin(data: bytes) -> None:
    with suppress(MalformedError):
        found = list(read_containers(BytesSource(data), 0, len(data)))
        assert sum(code.size for container in found for code in container.fatbin) <= len(data)
    spotter, step = HeaderSpotter(), 64 + len(data) // 3
    excerpts = [e for at in range(0, len(data), step) for e in spotter.excerpts(at, data[at : at + step])]
    assert excerpts == sorted(excerpts)
    assert all(data.startswith(excerpt, offset) for offset, excerpt in excerpts)


TARGETS = {"zip": zip_file, "dist-info": dist_info, "elf": elf, "fatbin": fatbin}
