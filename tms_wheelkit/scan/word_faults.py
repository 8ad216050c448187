"""Find faults in words and strings: x86 flags, GPU lists without ARM's GPUs, and hard-coded names and paths."""

import posixpath
import re
from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence

from tms_wheelkit.scan import advice, x86
from tms_wheelkit.scan.paths import PREPROCESSED, kind_of, names_other_system
from tms_wheelkit.scan.reach import GAP, Fault, Reach, Word

_FLAG = re.compile(rf"(?:^|(?<=[=,:]))({x86.FLAG}|-march=native)(?=$|[,;\\])")
_NVCC_CONTEXT = re.compile(r"(?i)nvcc|cuda(?!extension)")
_FLAG_FIXES = {"python": advice.FOR_FLAG_IN_PYTHON, "cmake": advice.FOR_FLAG_IN_CMAKE}

_GPU_LIST_CONTEXT = re.compile(r"(?i)cuda_?arch|compute_?capabilit")
_LISTED_GPU = re.compile(r"([5-9]|1\d)\.?(\d)[af]?(\+PTX|-real|-virtual)?")
_OPEN_GPU_CHOICES = ("native", "all", "all-major", "hopper", "blackwell", "auto")
_GENCODE = re.compile(
    rf"(?:code|arch|architecture)=\\?[\"\[]*((?:(?:sm|compute)_[\w{GAP}]+,?)+|{GAP}|native|all)"
)
_FIRST_ARM_SERVER_GPU = 90  # GH200
_GPU_FIX = (
    "add 9.0 (GH200), 10.0 (GB200) and 12.0+PTX, or leave the list to TORCH_CUDA_ARCH_LIST or CUDAARCHS"
)

_X86_NAME = re.compile(r"x86_64|amd64|x86-64(?=\.so|-linux)|(?<=linux[-_])x64")
_FILE_LIKE = re.compile(r"/|linux|\.(?:so|a|o|whl|tar|tgz|zip|deb|rpm|bin)\b", re.IGNORECASE)
_CUDA_FOLDER = re.compile(r"(?:/usr/local|/opt)/cuda(?:-[\d.]+)?(?![\w-])")
_PLATFORM_HINTS = ("x86_64", "x86-64", "amd64", "-x64", "_x64", "/local/cuda", "/opt/cuda")
_ARM_NAMES = ("aarch64", "arm64", "sbsa")


def word_faults(words: Sequence[Word]) -> Iterator[tuple[Fault, Reach]]:
    """Yield the faults in build files' flags, paths and other strings, each with how surely the build uses it."""
    by_file: dict[str, list[Word]] = defaultdict(list)
    for word in words:
        by_file[word.file].append(word)
    for file_words in by_file.values():
        arm_texts = [word.shown for word in file_words if x86.arm_is_mentioned(word.text)]
        reachable = [word for word in file_words if word.reach.possible]
        for word in reachable:
            if "-m" in word.text or "-fcf" in word.text:
                for fault in _flag_faults(word):
                    yield fault, word.reach
            if may_name_platform(word.text):
                for fault in hard_coded_faults(word, arm_texts):
                    yield fault, word.reach
        yield from _gpu_list_faults(reachable)


def _warning(check: str, word: Word, subject: str, *, message: str, fix: str) -> Fault:
    """Return a fault that does not stop the compiler, at the file and line of the string `word`."""
    return Fault(check, word.file, word.line, subject, message=message, fix=fix, fatal=False)


def _flag_faults(word: Word) -> Iterator[Fault]:
    """Yield a fault for each x86-only flag in a build file's string, and for -march=native."""
    for flag in _FLAG.findall(word.text):
        if flag == "-m64" and _NVCC_CONTEXT.search(word.context):
            continue  # nvcc has its own -m64
        if flag == "-march=native":
            message = "passes -march=native, which cross compilers refuse and which ties a wheel to one CPU"
            yield _warning("x86-flag", word, flag, message=message, fix="drop the flag")
        else:
            message = f"passes {flag}, which only x86 compilers accept"
            fix = _FLAG_FIXES.get(kind_of(word.file) or "", advice.FOR_FLAG_ANYWHERE)
            yield Fault("x86-flag", word.file, word.line, flag, message=message, fix=fix)


def _gpu_list_faults(words: Sequence[Word]) -> Iterator[tuple[Fault, Reach]]:
    """Yield a fault if a build file's GPU flags and lists ask for no PTX and for no GPU that ARM machines have."""
    numbers = set()
    listing_words = []
    for word in words:
        for number in _gpus_named_by(word):
            if not number or number >= _FIRST_ARM_SERVER_GPU:
                return
            numbers.add(number)
            listing_words.append(word)
    if numbers:
        first = min(listing_words, key=lambda word: word.line)
        subject = ", ".join(f"sm_{number}" for number in sorted(numbers))
        message = f"builds only for {subject} and has no PTX, so it cannot run on GH200, GB200, Thor or GB10"
        reach = max(word.reach for word in listing_words)
        yield _warning("gpu-list", first, subject, message=message, fix=_GPU_FIX), reach


def _gpus_named_by(word: Word) -> Iterator[int | None]:
    """Yield the sm number of each GPU in an nvcc flag or a GPU list, and None for PTX or a GPU that the build picks."""
    if options := list(_GENCODE.finditer(word.text)):
        last = options[-1]
        if not last[0].startswith("code"):
            yield None  # a bare -arch=sm_80 adds PTX too, and so may a -gencode whose code is not seen
            return
        for code in last[1].strip(",").split(","):
            real = re.fullmatch(r"sm_(\d+)[af]?", code)
            yield int(real[1]) if real else None
    elif _GPU_LIST_CONTEXT.search(word.context):
        is_torch = "TORCH" in word.context.upper() or "ARCH_LIST" in word.context.upper()
        for entry in re.split(r"[;,\s]+", word.text):
            if gpu := _LISTED_GPU.fullmatch(entry):
                major, minor, suffix = gpu.groups()
                # To CMake a bare number means machine code and PTX. To torch it means machine code alone.
                lacks_ptx = suffix == "-real" or (not suffix and (is_torch or "." in entry))
                yield int(major + minor) if lacks_ptx else None
            elif GAP in entry or entry.lower() in _OPEN_GPU_CHOICES:
                yield None


def may_name_platform(text: str) -> bool:
    """Return whether the text may name x86_64 or CUDA's usual directory. This is a fast first test."""
    return any(hint in text for hint in _PLATFORM_HINTS)


def hard_coded_faults(word: Word, arm_texts: Collection[str]) -> Iterator[Fault]:
    """Yield a fault for each x86-only file name and each fixed CUDA directory in a string.

    `arm_texts` are the strings of the same file that mention ARM.
    """
    for name in word.shown.split():
        if _is_for_x86_only(name, arm_texts):
            message = f"has the architecture written into {name}"
            fix = _platform_fix(name, word.file)
            yield _warning("hard-coded-platform", word, name, message=message, fix=fix)
        folder = _CUDA_FOLDER.search(name)
        if folder and not word.fallback:
            message = f"takes CUDA to be in {folder[0]}"
            yield _warning("hard-coded-cuda-path", word, folder[0], message=message, fix=_cuda_fix(word.file))


def _is_for_x86_only(name: str, arm_texts: Collection[str]) -> bool:
    """Return whether `name` is a file or directory for x86_64 Linux, with no ARM equivalent in `arm_texts`."""
    if not (_X86_NAME.search(name) and _FILE_LIKE.search(name)):
        return False
    if posixpath.splitext(name)[1] and kind_of(name) in PREPROCESSED:
        return False  # a source may well be named for the architecture that it is written for
    if x86.arm_is_mentioned(name) or names_other_system(name) or re.search(r"apple|macosx|android", name):
        return False
    for arm in _ARM_NAMES:
        # Only the part after the last unknown piece can be compared.
        equivalent = _X86_NAME.sub(arm, name).split("...")[-1] or arm
        if x86.arm_is_mentioned(equivalent) and any(equivalent in text for text in arm_texts):
            return False
    return True


def _platform_fix(name: str, file: str) -> str:
    """Return the fix for a name with x86_64 written into it, in the language of `file`."""
    if "targets/" in name:
        return "use CUDA's include and lib64, which are links to the right target (sbsa-linux on ARM servers)"
    if file.endswith(".py"):
        if "cpython-" in name or "linux-gnu.so" in name:
            return 'take a module\'s suffix from `sysconfig.get_config_var("EXT_SUFFIX")`'
        return "take the architecture from `platform.machine()`"
    if kind_of(file) == "cmake":
        return "use `${CMAKE_SYSTEM_PROCESSOR}`, or `${CMAKE_LIBRARY_ARCHITECTURE}` for x86_64-linux-gnu"
    return "have the build supply the architecture's name, or add the aarch64 name beside it"


def _cuda_fix(file: str) -> str:
    """Return the fix for a hard-coded CUDA directory, in the language of `file`."""
    if file.endswith(".py"):
        return 'use `os.environ.get("CUDA_HOME", "/usr/local/cuda")`'
    if kind_of(file) == "cmake":
        return "use `find_package(CUDAToolkit REQUIRED)` and its targets, such as CUDA::cudart"
    return "take the directory from CUDA_HOME, and name headers and libraries without it"
