"""Faults in words and strings: x86 flags, GPU lists without ARM's GPUs, and hard-coded names and paths."""

import posixpath
import re
from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence

from tms_wheelkit.scan import advice, x86
from tms_wheelkit.scan.paths import PREPROCESSED, kind_of, names_other_system
from tms_wheelkit.scan.reach import GAP, Fault, Reach, Word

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


def word_faults(words: Sequence[Word]) -> Iterator[tuple[Fault, Reach]]:
    by_file: dict[str, list[Word]] = defaultdict(list)
    for word in words:
        by_file[word.file].append(word)
    for file_words in by_file.values():
        texts = [word.shown for word in file_words if x86.arm_is_mentioned(word.text)]
        live = [word for word in file_words if word.reach.possible]
        for word in live:
            if "-m" in word.text or "-fcf" in word.text:
                yield from ((fault, word.reach) for fault in _flag_faults(word))
            if may_name_platform(word.text):
                yield from ((fault, word.reach) for fault in name_faults(word, texts))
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


_X86_NAME = re.compile(r"x86_64|amd64|x86-64(?=\.so|-linux)|(?<=linux[-_])x64")
_FILE_LIKE = re.compile(r"/|linux|\.(?:so|a|o|whl|tar|tgz|zip|deb|rpm|bin)\b", re.IGNORECASE)
_CUDA_FOLDER = re.compile(r"(?:/usr/local|/opt)/cuda(?:-[\d.]+)?(?![\w-])")
_HINTS = ("x86_64", "x86-64", "amd64", "-x64", "_x64", "/local/cuda", "/opt/cuda")
_ARM_NAMES = ("aarch64", "arm64", "sbsa")


def may_name_platform(text: str) -> bool:
    return any(map(text.__contains__, _HINTS))


def name_faults(word: Word, neighbours: Collection[str]) -> Iterator[Fault]:
    """`neighbours` are the other strings of the same file."""
    for name in word.shown.split():
        if _is_for_x86_only(name, neighbours):
            yield Fault(
                "hard-coded-platform",
                word.file,
                word.line,
                name,
                f"has the architecture written into {name}",
                _platform_fix(name, word.file),
                fatal=False,
            )
        if (folder := _CUDA_FOLDER.search(name)) and not word.fallback:
            yield Fault(
                "hard-coded-cuda-path",
                word.file,
                word.line,
                folder[0],
                f"takes CUDA to be in {folder[0]}",
                _cuda_fix(word.file),
                fatal=False,
            )


def _is_for_x86_only(name: str, neighbours: Collection[str]) -> bool:
    if not (_X86_NAME.search(name) and _FILE_LIKE.search(name)) or _is_source(name):
        return False
    if x86.arm_is_mentioned(name) or names_other_system(name) or re.search(r"apple|macosx|android", name):
        return False
    equivalents = [_X86_NAME.sub(arm, name).split("...")[-1] or arm for arm in _ARM_NAMES]
    return not any(
        arm in text
        for text in neighbours
        if x86.arm_is_mentioned(text)
        for arm in equivalents
        if x86.arm_is_mentioned(arm)
    )


def _is_source(name: str) -> bool:
    """A source may well be named for the architecture that it is written for."""
    return bool(posixpath.splitext(name)[1]) and kind_of(name) in PREPROCESSED


def _platform_fix(name: str, file: str) -> str:
    if "targets/" in name:
        return "use CUDA's include and lib64, which are links to the right target (sbsa-linux on ARM servers)"
    if file.endswith(".py"):
        if "cpython-" in name or re.search(r"linux-gnu\.so", name):
            return 'take a module\'s suffix from `sysconfig.get_config_var("EXT_SUFFIX")`'
        return "take the architecture from `platform.machine()`"
    if kind_of(file) == "cmake":
        return "use `${CMAKE_SYSTEM_PROCESSOR}`, or `${CMAKE_LIBRARY_ARCHITECTURE}` for x86_64-linux-gnu"
    return "have the build supply the architecture's name, or add the aarch64 name beside it"


def _cuda_fix(file: str) -> str:
    if file.endswith(".py"):
        return 'use `os.environ.get("CUDA_HOME", "/usr/local/cuda")`'
    if kind_of(file) == "cmake":
        return "use `find_package(CUDAToolkit REQUIRED)` and its targets, such as CUDA::cudart"
    return "take the directory from CUDA_HOME, and name headers and libraries without it"
