"""Work out which GPUs a wheel's device code runs on."""

import re
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from functools import lru_cache
from itertools import chain
from typing import Literal, NamedTuple

from tms_wheelkit.cuda.gpus import DeviceCode, Fatbin, current_sm_number
from tms_wheelkit.cuda.versions import CudaVersion

Support = Literal["native", "jit", "partial", "unsupported"]
_BEST_FIRST: tuple[Support, ...] = ("native", "jit", "partial", "unsupported")
# CUDA X.Y has PTX ISA (X - 4).Y, except that these releases have another minor. 12.7 exists only as a driver.
_ISA_MINOR = {(12, 6): 5, (12, 7): 6, (12, 8): 7, (12, 9): 8}

# Machine code for a Tegra GPU runs on no other GPU.
_TEGRA = (53, 62, 72, 87, 110)
# Before this CUDA release, a Tegra GPU also runs no other GPU's machine code.
_TEGRA_UNIFIED = (13, 2)
# Libraries such as libx_sm90.so and libx_sm100.so are alternatives: one is picked at run time.
_GPU_IN_NAME = re.compile(r"(?i)(?<![a-z])(?:sm|compute)[_-]?\d{2,3}[af]?(?!\d)")
# A fatbin's entries without their sizes. A library's hundreds of fatbins have only a few different sets.
_CodeSet = frozenset[DeviceCode]


class Coverage(NamedTuple):
    """How well some device code supports one GPU."""

    support: Support
    lacking: tuple[str, ...] = ()  # the files with kernels that cannot run
    ptx_isa: tuple[int, int] | None = None  # the newest PTX that the driver must compile
    in_doubt: tuple[str, ...] = ()  # the files with loose code that cannot run, but may not be needed


def runs_on(code: DeviceCode, sm: int, toolkit: tuple[int, int]) -> bool:
    """Return whether a fatbin entry, built with this CUDA release, runs on the GPU with this number."""
    if code.kind == "lto":
        return False
    built_for, gpu = current_sm_number(code.sm), current_sm_number(sm)
    is_tegra_apart = built_for in _TEGRA or (gpu in _TEGRA and toolkit < _TEGRA_UNIFIED)
    if code.suffix == "a" or (code.kind == "cubin" and is_tegra_apart):
        return built_for == gpu
    if code.kind == "ptx" and not code.suffix:
        return built_for <= gpu
    is_same_family = built_for // 10 == gpu // 10
    return is_same_family and built_for <= gpu


def newest_isa(driver: CudaVersion) -> tuple[int, int]:
    """Return the newest PTX ISA version that a driver for this CUDA version can compile."""
    return driver.major - 4, _ISA_MINOR.get(driver.release, driver.minor)


def toolkit_of_isa(isa: tuple[int, int]) -> CudaVersion:
    """Return the first CUDA toolkit that has this PTX ISA version."""
    major, minor = isa[0] + 4, isa[1]
    for later_minor in (minor, minor + 1, minor + 2):
        toolkit = CudaVersion(major, later_minor)
        if newest_isa(toolkit) >= isa and toolkit.release != (12, 7):
            return toolkit
    return CudaVersion(major, minor)


class DeviceLibraries:
    """A wheel's fatbins by file, and the GPUs that they support.

    Each fatbin needs code for the GPU, since a kernel without any fails its launch. Loose fatbins, which the
    program loads itself, are judged together, since the program may choose among them.
    """

    def __init__(self, fatbins: Mapping[str, Sequence[Fatbin]], toolkit: tuple[int, int] = (0, 0)) -> None:
        """`toolkit` is the oldest CUDA release that they can have been built with."""
        self._toolkit = toolkit
        self._files: dict[str, set[_CodeSet]] = {}  # the registered fatbins of each file
        self._loose: dict[_CodeSet, list[str]] = {}  # a file's name for each loose fatbin with this code
        for name, listed in fatbins.items():
            for fatbin in listed:
                code_set = _code_set_of(tuple(fatbin))
                if not code_set:
                    continue
                if fatbin[0].is_loose:
                    self._loose.setdefault(code_set, []).append(name)
                else:
                    self._files.setdefault(name, set()).add(code_set)

    def __bool__(self) -> bool:
        return bool(self._files or self._loose)

    @property
    def is_all_loose(self) -> bool:
        """Whether CUDA's runtime registers none of the fatbins."""
        return not self._files

    @property
    def has_ptx(self) -> bool:
        """Whether any fatbin has PTX."""
        code_sets = set(self._loose).union(*self._files.values())
        return any(code.kind == "ptx" for code in chain.from_iterable(code_sets))

    def unsupported_targets(self, name: str, sm: int) -> list[str]:
        """Return the targets, such as "sm_80" or "PTX 90", of a file's fatbins that cannot run on a GPU."""
        code_sets = list(self._files.get(name, ()))
        if not code_sets:
            code_sets = [code_set for code_set, names in self._loose.items() if name in names]
        unsupported = [code_set for code_set in code_sets if not self._runnable(code_set, sm)]
        general = [code_set for code_set in unsupported if not is_gpu_specific(code_set)]
        targets = {(code.kind, code.sm, code.suffix) for code in chain.from_iterable(general or unsupported)}
        labels = []
        for kind, number, suffix in sorted(targets):
            prefix = "PTX " if kind == "ptx" else "sm_"
            labels.append(f"{prefix}{number}{suffix}")
        return labels

    def coverage(self, sm: int) -> Coverage:
        """Return how well the wheel as a whole supports the GPU with this number."""
        alternatives: dict[str, list[Coverage]] = {}
        for name in self._files:
            of_file = self._file_coverage(name, sm)
            if of_file:
                alternatives.setdefault(_name_of_alternatives(name), []).append(of_file)
        parts = [_best(group) for group in alternatives.values()]

        runnable = [self._runnable(code_set, sm) for code_set in self._loose]
        loose = [_fatbin_coverage("", codes) for codes in runnable if codes]
        if loose:
            parts.append(_best(loose))
        if not parts:
            all_files = chain(self._files, *self._loose.values())
            return Coverage("unsupported", lacking=tuple(dict.fromkeys(all_files)))
        return _combined(parts)._replace(in_doubt=self._files_in_doubt(sm))

    def files_specific_to_others(self, sm: int) -> list[str]:
        """Return the files with code specific to other GPUs (as sm_90a or sm_100f is), and no such code for this one.

        A file is left out if its build for another GPU or CUDA version runs here. No file shows whether the program
        then uses its general kernels, or fails.
        """
        files = [name for name, code_sets in self._files.items() if self._is_left_out(code_sets, sm)]
        for name in self._files.keys() - files:
            coverage = self._file_coverage(name, sm)
            if coverage and not coverage.lacking:
                files = [file for file in files if _name_of_alternatives(file) != _name_of_alternatives(name)]
        if self._is_left_out(self._loose, sm):
            for code_set in filter(is_gpu_specific, self._loose):
                files += self._loose[code_set]
        return files

    def _is_left_out(self, code_sets: Iterable[_CodeSet], sm: int) -> bool:
        """Return whether some of these fatbins are for certain GPUs only, and none of those runs on this one."""
        specific = list(filter(is_gpu_specific, code_sets))
        return bool(specific) and not self._runnable(chain.from_iterable(specific), sm)

    def _files_in_doubt(self, sm: int) -> tuple[str, ...]:
        """Return the files with loose fatbins that cannot run on this GPU, if another GPU has more loose fatbins.

        A fatbin is loose if the program loads it itself. A program that holds each kernel once for each GPU gives
        all GPUs the same number of fatbins.
        """
        runnable_count = 0
        count_by_target: Counter[tuple[str, int]] = Counter()
        doubtful: list[str] = []
        for code_set, names in self._loose.items():
            runs = bool(self._runnable(code_set, sm))
            if runs:
                runnable_count += len(names)
            if is_gpu_specific(code_set):
                continue
            for target in {(code.kind, code.sm) for code in code_set}:
                count_by_target[target] += len(names)
            if not runs:
                doubtful += names
        if runnable_count >= max(count_by_target.values(), default=0):
            return ()
        return tuple(dict.fromkeys(doubtful))

    def _runnable(self, fatbin: Iterable[DeviceCode], sm: int) -> list[DeviceCode]:
        """Return the entries of a fatbin that run on a GPU."""
        return [code for code in fatbin if runs_on(code, sm, self._toolkit)]

    def _file_coverage(self, name: str, sm: int) -> Coverage | None:
        """Return how well the fatbins that a file registers with CUDA support a GPU. None if all are for other GPUs."""
        parts = []
        for code_set in self._files[name]:
            coverage = _fatbin_coverage(name, self._runnable(code_set, sm))
            # A fatbin for certain GPUs only is chosen at run time beside others, so no other GPU misses it.
            if coverage.support != "unsupported" or not is_gpu_specific(code_set):
                parts.append(coverage)
        return _combined(parts) if parts else None


@lru_cache(maxsize=4096)
def _code_set_of(fatbin: Fatbin) -> _CodeSet:
    """Return a fatbin's cubin and PTX entries, with their sizes set to zero."""
    return frozenset(code._replace(size=0) for code in fatbin if code.kind != "lto")


def is_gpu_specific(fatbin: Iterable[DeviceCode]) -> bool:
    """Return whether all of a fatbin's code is for one GPU or one family, as sm_90a and sm_100f are."""
    return all(code.suffix for code in fatbin)


def _fatbin_coverage(name: str, runnable: Sequence[DeviceCode]) -> Coverage:
    """Return how well one fatbin in the file `name` supports a GPU, given its entries that run on that GPU."""
    if not runnable:
        return Coverage("unsupported", lacking=(name,))
    if any(code.kind == "cubin" for code in runnable):
        return Coverage("native")
    return Coverage("jit", ptx_isa=min(code.isa for code in runnable))


def _best(alternatives: Iterable[Coverage]) -> Coverage:
    """Return the best of these coverages, for code of which only one alternative has to run."""
    return min(alternatives, key=lambda each: (_BEST_FIRST.index(each.support), each.ptx_isa or ()))


def _combined(parts: Sequence[Coverage]) -> Coverage:
    """Return how well a GPU is supported by code that needs all of these parts to run."""
    levels = {part.support for part in parts}
    support = max(levels, key=_BEST_FIRST.index)
    if support == "unsupported" and len(levels) > 1:
        support = "partial"
    lacking = chain.from_iterable(part.lacking for part in parts)
    ptx_isa = max((part.ptx_isa for part in parts if part.ptx_isa), default=None)
    return Coverage(support, lacking=tuple(dict.fromkeys(lacking)), ptx_isa=ptx_isa)


def _name_of_alternatives(name: str) -> str:
    """Return a name that a file shares with its builds for other GPUs and CUDA versions."""
    return _GPU_IN_NAME.sub("sm", without_cuda_version(name))


def without_cuda_version(name: str) -> str:
    """Return a file name without the CUDA version in it.

    Libraries such as libx_cuda126.so and libx_cuda130.so then have one name. They are alternatives, of which
    one is picked at run time.
    """
    return re.sub(r"(?i)cu(?:da)?[_-]?1\d(?:[._]?\d)?(?!\d)", "cu", name)
