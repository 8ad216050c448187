"""Fill in placeholders such as {cuda} in settings, with the values of one build's target."""

import re
from collections.abc import Mapping

from tms_wheelkit.cuda.versions import CudaVersion
from tms_wheelkit.platforms import Arch, PythonVersion

# ${arch} is not a placeholder: it is a shell variable.
PLACEHOLDER = re.compile(r"(?<!\$)\{(arch|cuda|cuda_major|cuda_minor|cuda_home|python|torch)\}")


def placeholder_values(
    arch: Arch, cuda: CudaVersion, python: PythonVersion, torch: str | None
) -> dict[str, str]:
    """Return the value of each placeholder for one target. {torch} has one only if a torch is named."""
    values = {
        "arch": str(arch),
        "cuda": str(cuda),
        "cuda_major": str(cuda.major),
        "cuda_minor": str(cuda.minor),
        "python": str(python),
    }
    if torch:
        values["torch"] = torch
    return values


def fill_placeholders(text: str, values: Mapping[str, str]) -> str:
    """Return the text with its placeholders filled in. Other braces, and placeholders with no value, stay."""
    return PLACEHOLDER.sub(lambda match: values.get(match[1], match[0]), text)
