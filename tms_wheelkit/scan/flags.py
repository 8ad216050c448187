"""Faults in the words of build files: x86 flags, fixed names, and GPU lists that leave ARM machines out."""

import re
from collections import defaultdict
from collections.abc import Iterator, Sequence

from tms_wheelkit.scan import advice, names, x86
from tms_wheelkit.scan.kinds import kind_of
from tms_wheelkit.scan.reach import Fault, Reach
from tms_wheelkit.scan.words import GAP, Word

_FLAG = re.compile(rf"(?:^|(?<=[=,:]))({x86.FLAG}|-march=native)(?=$|[,;\\])")
_GPU_CONTEXT = re.compile(r"(?i)cuda_?arch|compute_?capabilit")
_LISTED_GPU = re.compile(r"([5-9]|1\d)\.?(\d)[af]?(\+PTX|-real|-virtual)?")
_GENCODE = re.compile(
    rf"(?:code|arch|architecture)=\\?[\"\[]*((?:(?:sm|compute)_[\w{GAP}]+,?)+|{GAP}|native|all)"
)
_FIRST_ARM_SERVER_GPU = 90  # GH200
_GPU_FIX = (
    "add 9.0 (GH200), 10.0 (GB200) and 12.0+PTX, or leave the list to TORCH_CUDA_ARCH_LIST or CUDAARCHS"
)


def faults(words: Sequence[Word]) -> Iterator[tuple[Fault, Reach]]:
    by_file: dict[str, list[Word]] = defaultdict(list)
    for word in words:
        by_file[word.file].append(word)
    for file_words in by_file.values():
        texts = [word.shown for word in file_words if x86.arm_is_mentioned(word.text)]
        live = [word for word in file_words if word.reach.possible]
        for word in live:
            if "-m" in word.text or "-fcf" in word.text:
                yield from ((fault, word.reach) for fault in _flag_faults(word))
            if names.may_be_in(word.text):
                yield from ((fault, word.reach) for fault in names.faults(word, texts))
        yield from _gpu_list_faults(live)


def _flag_faults(word: Word) -> Iterator[Fault]:
    for flag in _FLAG.findall(word.text):
        if flag == "-march=native":
            message = "passes -march=native, which cross compilers refuse and which ties a wheel to one CPU"
            yield Fault("x86-flag", word.file, word.line, flag, message, "drop the flag", fatal=False)
        elif flag != "-m64" or not re.search(
            r"(?i)nvcc|cuda(?!extension)", word.context
        ):  # nvcc has its own -m64
            fixes = {"python": advice.FOR_FLAG_IN_PYTHON, "cmake": advice.FOR_FLAG_IN_CMAKE}
            fix = fixes.get(kind_of(word.file) or "", advice.FOR_FLAG_ANYWHERE)
            yield Fault(
                "x86-flag", word.file, word.line, flag, f"passes {flag}, which only x86 compilers accept", fix
            )


def _gpu_list_faults(words: Sequence[Word]) -> Iterator[tuple[Fault, Reach]]:
    """One file's GPUs count as one list."""
    listed = [(word, gpu) for word in words for gpu in _gpus(word)]
    numbers = {gpu for _, gpu in listed if gpu}
    if listed and all(gpu and gpu < _FIRST_ARM_SERVER_GPU for _, gpu in listed):
        first = min((word for word, _ in listed), key=lambda word: word.line)
        subject = ", ".join(f"sm_{number}" for number in sorted(numbers))
        message = f"builds only for {subject} and has no PTX, so it cannot run on GH200, GB200, Thor or GB10"
        reach = max(word.reach for word, _ in listed)
        yield Fault("gpu-list", first.file, first.line, subject, message, _GPU_FIX, fatal=False), reach


def _gpus(word: Word) -> Iterator[int | None]:
    """The GPUs that a word asks code for. None stands for PTX, or for a GPU chosen while building."""
    if matches := list(_GENCODE.finditer(word.text)):
        last = matches[-1]
        # A bare -arch=sm_80 adds PTX too. So does a -gencode whose code we cannot see.
        for code in last[1].strip(",").split(",") if last[0].startswith("code") else [""]:
            real = re.fullmatch(r"sm_(\d+)[af]?", code)
            yield int(real[1]) if real else None
    elif _GPU_CONTEXT.search(word.context):
        is_torch = "TORCH" in word.context.upper() or "ARCH_LIST" in word.context.upper()
        for entry in re.split(r"[;,\s]+", word.text):
            gpu = _LISTED_GPU.fullmatch(entry)
            if gpu:
                # To CMake a bare number means code and PTX; to torch, code alone.
                is_real = gpu[3] == "-real" or (not gpu[3] and (is_torch or "." in entry))
                yield int(gpu[1] + gpu[2]) if is_real else None
            elif GAP in entry or entry.lower() in (
                "native",
                "all",
                "all-major",
                "hopper",
                "blackwell",
                "auto",
            ):
                yield None
