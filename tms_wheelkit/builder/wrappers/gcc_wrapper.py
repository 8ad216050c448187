"""The script that fixes gcc's flags."""

from pathlib import Path

from tms_wheelkit.builder.nvcc_wrapper import Words, packaged_text
from tms_wheelkit.builder.wrappers import translate_x86
from tms_wheelkit.runtime.host import words


def gcc_wrapper(
    gcc: Words,
    cuda_home: Path | None,
    *,
    foreign: bool,
    compile_flags: Words,
    link_flags: Words,
    mcpu: str = "",
    drops_x86_flags: bool = False,
) -> str:
    """The flags go last, so that the project's own folders are searched first.

    With a `cuda_home`, the machine's headers, libraries and CUDA are kept out. In a container they are the right ones.
    """
    lines = (
        "#!/bin/sh",
        f"cuda_home={words(cuda_home or '')}",
        f"foreign={'1' if foreign else ''}",
        f"mcpu={words(mcpu)}",
        f"x86_flags={words(translate_x86.flag_pattern() if drops_x86_flags else '')}",
        f'compile() {{ exec {words(*gcc)} "$@" {words(*compile_flags)}; }}',
        f'link() {{ exec {words(*gcc)} "$@" {words(*compile_flags, *link_flags)}; }}',
        packaged_text("gcc.sh"),
    )
    return "\n".join(lines)
