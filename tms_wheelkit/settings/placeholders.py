"""The placeholders in settings, such as {cuda}, which stand for the target of each build."""

import re
from collections.abc import Mapping

from tms_wheelkit.cuda.versions import CudaVersion
from tms_wheelkit.platforms import Arch, PythonVersion

# After a $, it is the shell's own variable.
PLACEHOLDER = re.compile(r"(?<!\$)\{(arch|cuda|cuda_major|cuda_minor|cuda_home|python|torch)\}")


def target_values(arch: Arch, cuda: CudaVersion, python: PythonVersion, torch: str | None) -> dict[str, str]:
    values = {
        "arch": arch,
        "cuda": cuda,
        "cuda_major": cuda.major,
        "cuda_minor": cuda.minor,
        "python": python,
    }
    return {name: str(value) for name, value in values.items()} | ({"torch": torch} if torch else {})


def filled(text: str, values: Mapping[str, str]) -> str:
    """Other braces are the user's own, and stay, as do placeholders that have no value."""
    return PLACEHOLDER.sub(lambda found: values.get(found[1], found[0]), text)
