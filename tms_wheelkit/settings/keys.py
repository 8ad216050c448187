"""Every setting, once: this table makes the flags, the variables, the file's keys and the reference."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Generic, Self, TypeVar, overload

from tms_wheelkit.cuda.versions import CudaVersion
from tms_wheelkit.errors import SettingsError
from tms_wheelkit.platforms import parse_arch
from tms_wheelkit.settings import values
from tms_wheelkit.settings.values import Reader, choice, many, one, switch, table

T = TypeVar("T")
_WRITERS = "build repair"
_JUDGES = "build repair verify"
_INDEX_USERS = "build repair verify show trace env"


@dataclass
class Key(Generic[T]):
    reader: Reader[T]
    commands: str
    metavar: str
    help: str
    flags: tuple[str, ...] = ()  # only where they are not `--` and the key
    in_file: bool = True  # False for what describes one run, not a project
    attribute: str = field(init=False)

    def __set_name__(self, owner: type, attribute: str) -> None:
        self.attribute = attribute

    @property
    def name(self) -> str:
        return self.attribute.replace("_", "-")

    @overload
    def __get__(self, settings: None, owner: type) -> Self: ...
    @overload
    def __get__(self, settings: "Settings", owner: type) -> T: ...
    def __get__(self, settings: "Settings | None", owner: type) -> "Self | T":
        if settings is None:
            return self
        value: T = settings._values.get(self.attribute, self.reader.default)
        return value

    def __set__(self, settings: "Settings", value: T) -> None:
        raise AttributeError("settings are read-only")


class Settings:
    """Settings for one call: the keys of `[tool.tms-wheelkit]` as keyword arguments, with `_` for `-`."""

    arch = Key(many(parse_arch, split=True), "build env matrix init", "ARCH",
        "aarch64 (also arm64, sbsa) or x86_64 (also amd64). Default: this machine's.")  # fmt: skip
    cuda = Key(many(CudaVersion.parse, split=True), "build env matrix repair init", "VERSION",
        "CUDA version: 13.0 (also 13, 13.0.2, cu130). Default: 13.0; repair reads it from the wheel.")  # fmt: skip
    python = Key(values.pythons(), "build matrix init", "VERSION",
        "Python version: 3.12 (also cp312, 3.14t). Default: the running one.")  # fmt: skip
    gpu = Key(values.gpus(), "build verify", "GPU",
        "sm_90, 9.0, 90a, 12.0+PTX, native, or a name such as gh200, gb10 or thor. Build's default: every "
        "GPU sold with the processor, and PTX for the newest.")  # fmt: skip
    backend = Key(choice("auto", "toolchain", "container"), "build", "",
        "auto is a container when an image is named or the host is not Linux.")  # fmt: skip
    image = Key(one(str), "build", "IMAGE",
        "Container image. {arch}, {cuda} and {cuda_major} are filled in.")  # fmt: skip
    engine = Key(choice("auto", "docker", "podman"), "build", "",
        "Container engine. auto is whichever answers.")  # fmt: skip
    env = Key(table(variables=True), "build", "NAME=VALUE",
        "Variable for the build. {arch}, {cuda} and {cuda_major} are filled in.")  # fmt: skip
    config_settings = Key(values.multi_table(), "build", "KEY=VALUE",
        "PEP 517 setting, filled in likewise.", flags=("-C", "--config-settings"))  # fmt: skip
    build_requires = Key(many(values.requirement), "build", "REQUIREMENT",
        "Add or pin a build requirement, such as torch==2.11.0.")  # fmt: skip
    conda_packages = Key(many(str), "build", "SPEC",
        "A conda-forge library for the target, such as libnuma, to build against.")  # fmt: skip
    before_build = Key(one(str), "build", "COMMAND",
        "Shell command to run in the build environment before the build.")  # fmt: skip
    test_command = Key(one(str), "build", "COMMAND",
        "Shell command to run against the installed wheel, under the target's Python.")  # fmt: skip
    merge_cuda = Key(switch(), "build matrix", "",
        "For several CUDA versions: one wheel, with cu12 and cu13 extras.")  # fmt: skip
    local_version = Key(switch(), "build", "", "Mark each wheel's version with its CUDA: 1.0+cu130.")
    prioritized_text = Key(one(Path), "build verify", "FILE",
        "Symbols to place first in .text, one per line.")  # fmt: skip
    native_arm = Key(switch(), "matrix init", "", "Build aarch64 on ARM runners, not by cross-compiling.")
    link_mode = Key(choice("auto", "runpath", "rpath", "preload"), _WRITERS, "",
        "How libraries find their dependencies.")  # fmt: skip
    lib_dir = Key(many(Path), _WRITERS, "DIR", "Where to find libraries to copy into the wheel.")
    exclude = Key(many(str, split=True), _JUDGES, "SONAME",
        "A library that users bring themselves; globs work.")  # fmt: skip
    clear_execstack = Key(switch(), _WRITERS, "", "Clear the executable-stack flag of libraries that set it.")
    plat = Key(one(values.manylinux_tag), _JUDGES, "TAG",
        "The manylinux policy to hold, such as manylinux_2_28.")  # fmt: skip
    max_size = Key(one(values.size), _JUDGES, "SIZE",
        "The index's file limit, such as 500MiB. Default: warn above PyPI's 100 MiB.")  # fmt: skip
    output_dir = Key(values.one_or(Path, Path("wheelhouse")), _WRITERS, "DIR",
        "Where wheels go; one with errors goes to rejected/ below it. Default: wheelhouse.",
        flags=("-o", "--output-dir"))  # fmt: skip
    dry_run = Key(switch(), _WRITERS, "", "Print the plan and change nothing.", in_file=False)
    load = Key(switch(), "verify", "",
        "Also install the wheel and load it with the target's real ld.so and Python. This runs its code.",
        in_file=False)  # fmt: skip
    deep = Key(switch(), "verify", "", "Read the symbols of dependency libraries of any size.")
    driver_cuda = Key(one(CudaVersion.parse), "verify", "VERSION",
        "The newest CUDA version that the users' driver supports.")  # fmt: skip
    ignore = Key(many(str, split=True), "build repair verify scan", "CHECK[:GLOB]",
        "Set a check's findings aside, for all files or those that match.")  # fmt: skip
    strict = Key(switch(), "build repair verify scan", "", "Make warnings fail.")
    jobs = Key(one(values.positive), _JUDGES, "N",
        "Parallel jobs. Default: as many as the cores and memory allow.")  # fmt: skip
    index_url = Key(one(str), _INDEX_USERS, "URL", "As in pip, whose settings are the default.")
    extra_index_url = Key(many(str), _INDEX_USERS, "URL", "As in pip.")
    find_links = Key(many(str), _INDEX_USERS, "DIR|URL", "As in pip.")
    no_index = Key(switch(), _INDEX_USERS, "", "As in pip.")
    offline = Key(switch(), _INDEX_USERS, "", "Use only the cache and the built-in catalogue.")

    def __init__(self, **given: object) -> None:
        self._values: dict[str, Any] = {}
        for name, raw in given.items():
            key = key_named(name)
            if raw is not None:
                self._values[key.attribute] = read_value(key, raw, key.name)

    def _with(self, **parsed: object) -> "Settings":
        """A copy with some values replaced by ones that are already parsed."""
        copy = Settings()
        copy._values = self._values | {key_named(name).attribute: value for name, value in parsed.items()}
        return copy

    def __repr__(self) -> str:
        # Names only: index URLs and build variables can hold passwords.
        return f"<Settings: {', '.join(self._values) or 'defaults'}>"


KEYS: dict[str, Key[Any]] = {key.name: key for key in vars(Settings).values() if isinstance(key, Key)}


def changed(settings: Settings, **parsed: object) -> Settings:
    """`settings` with some values replaced; each must have the type that its attribute gives."""
    return settings._with(**parsed)


def key_named(name: str, where: str = "setting") -> Key[Any]:
    plain = name.strip().lower().replace("_", "-")
    if plain in KEYS:
        return KEYS[plain]
    raise SettingsError(f"unknown {where} {name!r}", fix=values.suggest(plain, KEYS))


def read_value(key: Key[T], raw: object, where: str) -> T:
    try:
        return key.reader.read(raw)
    except SettingsError as error:
        raise SettingsError(f"{where}: {error.message}", fix=error.fix) from None
