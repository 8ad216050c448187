"""The table of all settings. The flags, variables, file keys, help and reference are all made from it."""

from collections.abc import Mapping
from dataclasses import KW_ONLY, dataclass, field
from pathlib import Path
from typing import Any, Generic, Self, TypeVar, overload

from tms_wheelkit.cuda.versions import CudaVersion
from tms_wheelkit.errors import SettingsError
from tms_wheelkit.platforms import Arch, PythonVersion, parse_arch
from tms_wheelkit.settings import values
from tms_wheelkit.settings.values import WORD_SEPARATOR, ValueReader, choice, list_of, optional, switch

T = TypeVar("T")
_WRITING_WHEELS = "build repair"
_CHECKING_WHEELS = "build repair verify"
_USING_INDEXES = "build repair verify show trace env matrix"
_ARCH_OF_RELEASE = "Architecture of the published wheel to take (default: this machine's)."
_PYTHON_OF_RELEASE = "Python version of the published wheel to take (default: the running one)."
_THREADS = "Number of threads that work on a wheel (default: by the number of cores)."


@dataclass
class SettingKey(Generic[T]):
    """The definition of one setting. As an attribute of a `Settings` object, it gives the setting's value."""

    reader: ValueReader[T]
    _: KW_ONLY
    commands: str  # the commands that take it as a flag, separated by spaces
    help: str  # `-h` shows only the first sentence, so that must make sense by itself
    metavar: str = ""
    help_in: Mapping[str, str] = field(default_factory=dict)  # the whole help, for commands that differ
    flags: tuple[str, ...] = ()  # needed only for a flag that also has a short form
    in_file: bool = True  # False for a setting that describes one run, not a project
    attribute: str = field(init=False)

    def __set_name__(self, owner: type, attribute: str) -> None:
        self.attribute = attribute

    @property
    def name(self) -> str:
        """The name as it is written in a file or after `--`, such as `link-mode`."""
        return self.attribute.replace("_", "-")

    def help_for(self, command: str) -> str:
        """Return the help text of this setting's flag in one command."""
        if command in self.help_in:
            return self.help_in[command]
        if self.reader.repeatable:
            return f"{self.help} Repeatable."
        return self.help

    @overload
    def __get__(self, settings: None, owner: type) -> Self: ...
    @overload
    def __get__(self, settings: "Settings", owner: type) -> T: ...
    def __get__(self, settings: "Settings | None", owner: type) -> "Self | T":
        """Return the setting's value in `settings`, or its default. On the class, return this definition."""
        if settings is None:
            return self
        value: T = settings._values.get(self.attribute, self.reader.default)
        if self.reader.resolve:
            return self.reader.resolve(value)
        return value

    def __set__(self, settings: "Settings", value: T) -> None:
        raise AttributeError("settings are read-only")


class Settings:
    """Settings for one call: the keys of `[tool.tms-wheelkit]` as keyword arguments, with `_` for `-`."""

    arch = SettingKey(
        list_of(parse_arch, WORD_SEPARATOR),
        commands="build env matrix init repair verify show trace",
        metavar="ARCH",
        help="Architecture to build for: aarch64 or x86_64. The default is this machine's, or aarch64 for the "
        "GPU of an ARM machine, such as spark.",
        help_in={
            "env": "Architecture to compile for: aarch64 or x86_64 (default: this machine's).",
            "init": "Architecture to put in the settings: aarch64 or x86_64. The default is both, or aarch64 "
            "if --gpu names an ARM machine. Repeatable.",
            "repair": "Repair only the wheels for this architecture. It chooses among those of a directory "
            "or a published release. Repeatable.",
            "verify": "Architecture to check: aarch64 or x86_64. It chooses among the wheels of a directory or "
            "a release, and is the target of -r. It is an error if no wheel is for it. Repeatable.",
            "show": _ARCH_OF_RELEASE,
            "trace": _ARCH_OF_RELEASE,
        },
    )
    cuda = SettingKey(
        values.versions(CudaVersion.parse),
        commands="build env matrix repair init",
        metavar="VERSION",
        help="CUDA version to build with (default: 13.0).",
        help_in={
            "env": "CUDA version of the toolkit (default: 13.0).",
            "init": "CUDA version to put in the settings. The default is the one that the project names, or "
            "13.0. Repeatable.",
            "repair": "CUDA version that the wheels were built with. It sets the lower bounds of their NVIDIA "
            "requirements. The default is the first release of the major that they link. Repeatable.",
        },
    )
    python = SettingKey(
        values.versions(PythonVersion.parse),
        commands="build matrix init repair verify show trace",
        metavar="VERSION",
        help="Python version to build for (default: the running one).",
        help_in={
            "init": "Python version to put in the settings. The default is each one that requires-python "
            "allows. Repeatable.",
            "repair": "Repair only the wheels for this Python version. It chooses among those of a directory "
            "or a published release. Repeatable.",
            "verify": "Python version to check, such as 3.12. It chooses among the wheels of a directory or a "
            "release, and is the target of -r, where the default is the running one. Repeatable.",
            "show": _PYTHON_OF_RELEASE,
            "trace": _PYTHON_OF_RELEASE,
        },
    )
    torch = SettingKey(
        values.versions(values.torch_release),
        commands="build matrix init",
        metavar="VERSION",
        help="torch version to build against, such as 2.11. The default is what the project requires.",
        help_in={"init": "torch version to put in the settings, such as 2.11. Repeatable."},
    )
    gpu = SettingKey(
        values.gpus(),
        commands="build verify init",
        metavar="GPU",
        help="GPU to compile for, such as spark, gh200, sm_90, 12.0+PTX or native. The default is the usual "
        "GPUs of the architecture.",
        help_in={
            "init": "GPU to put in the settings, such as spark, gh200 or sm_90. Repeatable.",
            "verify": "GPU that the code must run on, such as spark, gh200, sm_90 or native. Without it, "
            "an unsupported GPU is not an error. Repeatable.",
        },
    )
    machine = SettingKey(
        optional(values.path),
        commands="build verify",
        metavar="FILE",
        help="Take the target from the output of doctor --format json on that machine. Flags override it.",
        in_file=False,
    )
    backend = SettingKey(
        choice("auto", "toolchain", "container"),
        commands="build",
        help="Where to compile. auto uses a container if an image is named or the host is not Linux.",
    )
    image = SettingKey(optional(str), commands="build", metavar="IMAGE", help="Container image to build in.")
    engine = SettingKey(
        choice("auto", "docker", "podman"),
        commands="build",
        help="Container engine. auto uses whichever responds.",
    )
    env = SettingKey(
        values.variables(),
        commands="build env",
        metavar="NAME=VALUE",
        help="Environment variable for the build. Placeholders such as {cuda_major} are filled in.",
        help_in={
            "env": "Another variable to export. Placeholders such as {cuda_major} are filled in. Repeatable."
        },
    )
    config_settings = SettingKey(
        values.config_settings(),
        commands="build",
        metavar="KEY=VALUE",
        help="Setting for the project's build backend, such as cmake.define.USE_CUDA=ON.",
        flags=("-C", "--config-settings"),
    )
    build_requires = SettingKey(
        list_of(values.requirement),
        commands="build",
        metavar="REQUIREMENT",
        help="Add or pin a build requirement, such as torch==2.11.0.",
    )
    conda_packages = SettingKey(
        list_of(str),
        commands="build",
        metavar="SPEC",
        help="conda-forge library to build against, such as libnuma.",
    )
    patch = SettingKey(
        list_of(values.path), commands="build", metavar="FILE", help="Patch to apply to a copy of the source."
    )
    recipes = SettingKey(
        list_of(values.path),
        commands="build matrix",
        metavar="FILE",
        help="Your own recipes, which override the built-in ones.",
    )
    no_recipe = SettingKey(switch(), commands="build", help="Use no recipes.")
    translate_x86 = SettingKey(
        switch(), commands="build", help="Translate x86 intrinsics for aarch64, and drop x86 compiler flags."
    )
    cpu = SettingKey(
        optional(values.cpu_name),
        commands="build verify",
        metavar="NAME",
        help="aarch64 CPU to compile for: baseline (the default), grace, gb10, thor, orin or a -mcpu name.",
        help_in={"verify": "aarch64 CPU that the wheel was built for, such as grace. --load emulates it."},
    )
    before_build = SettingKey(
        values.shell_command(),
        commands="build",
        metavar="COMMAND",
        help="Shell command to run in the build environment first.",
    )
    test_command = SettingKey(
        values.shell_command(),
        commands="build",
        metavar="COMMAND",
        help="Shell command that tests the installed wheel.",
    )
    merge_cuda = SettingKey(
        switch(),
        commands="build matrix",
        help="Make one wheel for all CUDA versions, with cu12 and cu13 extras.",
        help_in={"matrix": "Put all CUDA versions in one job, for build --merge-cuda."},
    )
    local_version = SettingKey(
        switch(), commands="build", help="Put CUDA and any --torch in the version: 1.0+cu130torch2.11."
    )
    local_label = SettingKey(
        optional(str),
        commands="build",
        metavar="TEMPLATE",
        help="Your own local version, such as cu{cuda_major}torch{torch}.",
    )
    prioritized_text = SettingKey(
        optional(values.path),
        commands="build verify",
        metavar="FILE",
        help="Place the symbols in FILE first in .text.",
        help_in={"verify": "Check that the symbols in FILE come first in .text."},
    )
    native_arm = SettingKey(
        switch(), commands="matrix init", help="Build aarch64 on ARM runners instead of cross-compiling."
    )
    link_mode = SettingKey(
        choice("auto", "runpath", "rpath", "preload"),
        commands=_WRITING_WHEELS,
        help="How the wheel's libraries find their dependencies.",
    )
    lib_dir = SettingKey(
        list_of(values.path),
        commands=_WRITING_WHEELS,
        metavar="DIR",
        help="Directory of libraries to copy into the wheel.",
    )
    exclude = SettingKey(
        list_of(str, WORD_SEPARATOR),
        commands=_CHECKING_WHEELS,
        metavar="SONAME",
        help="Library that users install themselves, so it is neither bundled nor required. Globs work.",
        help_in={
            "verify": "Library that users install themselves, so it is not reported as missing. Globs work. "
            "Repeatable."
        },
    )
    clear_execstack = SettingKey(
        switch(), commands=_WRITING_WHEELS, help="Clear the executable-stack flag of libraries."
    )
    keep_gpu = SettingKey(
        values.gpus(), commands="repair", metavar="GPU", help="Keep only the device code that this GPU uses."
    )
    strip = SettingKey(
        switch(), commands=_WRITING_WHEELS, help="Move debug information to debug/ in the output directory."
    )
    plat = SettingKey(
        optional(values.manylinux_tag),
        commands=_CHECKING_WHEELS,
        metavar="TAG",
        help="manylinux tag to give the wheel, such as manylinux_2_28.",
        help_in={"verify": "manylinux policy that the wheel must meet, such as manylinux_2_28."},
    )
    max_size = SettingKey(
        optional(values.size),
        commands=_CHECKING_WHEELS,
        metavar="SIZE",
        help="Fail above this size, such as 500MiB. The default is a warning above 100 MiB.",
    )
    output_dir = SettingKey(
        values.with_default(values.path, Path("wheelhouse")),
        commands=_WRITING_WHEELS,
        metavar="DIR",
        help="Where wheels go (default: wheelhouse). Those with errors go to its rejected/ directory.",
        flags=("-o", "--output-dir"),
    )
    dry_run = SettingKey(
        switch(),
        commands=_WRITING_WHEELS,
        help="Print the plan, and build nothing.",
        help_in={"repair": "Report the changes and findings, but write no wheel."},
        in_file=False,
    )
    keep_build = SettingKey(
        switch(),
        commands="build",
        help="Keep the build directory, and print how to enter it.",
        in_file=False,
    )
    objects = SettingKey(
        optional(values.path),
        commands="build",
        metavar="DIR",
        help="Directory of compile results to reuse and add to.",
        in_file=False,
    )
    shard = SettingKey(
        optional(values.shard),
        commands="build",
        metavar="I/N",
        help="Compile only this share of the files into --objects, and make no wheel.",
        in_file=False,
    )
    shards = SettingKey(
        optional(values.positive_integer),
        commands="matrix",
        metavar="N",
        help="Print the jobs for N shards instead of the builds.",
        in_file=False,
    )
    skip_published = SettingKey(
        optional(str),
        commands="matrix",
        metavar="INDEX",
        help="Leave out builds whose wheel is on this index.",
        in_file=False,
    )
    time_limit = SettingKey(
        optional(values.time_limit),
        commands="build",
        metavar="TIME",
        help="Stop within this time, such as 5h30m. The next run continues.",
        in_file=False,
    )
    load = SettingKey(
        switch(),
        commands="verify",
        help="Also import with the target's real Python, which runs the code. Device code is loaded on this "
        "machine's GPU, if it has one.",
        in_file=False,
    )
    requirement = SettingKey(
        list_of(values.path),
        commands="build verify",
        metavar="FILE",
        help="Download or build all that a requirements file needs. FILE may also be pylock.toml, uv.lock or "
        "pyproject.toml.",
        help_in={
            "verify": "Check all that a requirements file installs. FILE may also be pylock.toml, uv.lock or "
            "pyproject.toml. Repeatable."
        },
        flags=("-r", "--requirement"),
        in_file=False,
    )
    extra = SettingKey(
        list_of(str, WORD_SEPARATOR),
        commands="build verify",
        metavar="NAME",
        help="With -r, include this extra.",
    )
    group = SettingKey(
        list_of(str, WORD_SEPARATOR),
        commands="build verify",
        metavar="NAME",
        help="With -r, include this dependency group.",
    )
    relax = SettingKey(
        switch(), commands="build", help="With -r, move a pin that cannot work to the nearest one that does."
    )
    skip = SettingKey(
        list_of(str, WORD_SEPARATOR),
        commands="build",
        metavar="NAME",
        help="With -r, leave this package out.",
    )
    venv = SettingKey(
        optional(values.path),
        commands="verify",
        metavar="DIR",
        help="Check what is installed in this environment.",
        in_file=False,
    )
    baseline = SettingKey(
        list_of(str),
        commands="verify",
        metavar="WHEELS",
        help="Previous release to compare with: a wheel, a directory or a requirement.",
        in_file=False,
    )
    deep = SettingKey(
        switch(), commands=_CHECKING_WHEELS, help="Read other torch releases, to find those that fit."
    )
    driver_cuda = SettingKey(
        optional(CudaVersion.parse),
        commands="verify",
        metavar="VERSION",
        help="Newest CUDA version that the users' driver supports.",
    )
    ignore = SettingKey(
        list_of(str, r"[,\r\n]+"),
        commands="build repair verify scan",
        metavar="CHECK[:GLOB]",
        help="Ignore a check's findings, or only those that match GLOB.",
    )
    strict = SettingKey(switch(), commands="build repair verify scan", help="Fail on warnings too.")
    jobs = SettingKey(
        optional(values.positive_integer),
        commands=_CHECKING_WHEELS,
        metavar="N",
        help="Number of compilers to run at once (default: as cores and memory allow).",
        help_in={"repair": _THREADS, "verify": _THREADS},
        flags=("-j", "--jobs"),
    )
    index_url = SettingKey(
        optional(str),
        commands=_USING_INDEXES,
        metavar="URL",
        help="Main package index (default: pip's or uv's).",
    )
    extra_index_url = SettingKey(
        list_of(str, r"\s+"), commands=_USING_INDEXES, metavar="URL", help="Another package index to search."
    )
    find_links = SettingKey(
        list_of(str),
        commands=_USING_INDEXES,
        metavar="DIR|URL",
        help="Directory or page of wheels to search.",
    )
    no_index = SettingKey(switch(), commands=_USING_INDEXES, help="Search only --find-links.")
    offline = SettingKey(switch(), commands=_USING_INDEXES, help="Use the cache instead of the network.")

    def __init__(self, **given: object) -> None:
        """Parse each keyword argument as a setting. None leaves a setting unset."""
        self._values: dict[str, Any] = {}  # only those that are set, by attribute name
        self._file_was_read = False
        self._flags: frozenset[str] = frozenset()  # the attributes that were set on the command line
        for name, raw in given.items():
            key = key_named(name)
            if raw is not None:
                self._values[key.attribute] = read_value(key, raw, key.name)

    def __repr__(self) -> str:
        # Show no values, because index URLs and build variables can hold passwords.
        return f"<Settings: {', '.join(self._values) or 'defaults'}>"


KEYS: dict[str, SettingKey[Any]] = {
    key.name: key for key in vars(Settings).values() if isinstance(key, SettingKey)
}


def with_values(settings: Settings, **parsed: object) -> Settings:
    """Return a copy of the settings with some values replaced. The new values must be parsed already."""
    copy = Settings()
    copy._values = settings._values | {key_named(name).attribute: value for name, value in parsed.items()}
    copy._file_was_read = settings._file_was_read
    copy._flags = settings._flags
    return copy


def as_flags(**parsed: object) -> Settings:
    """Return settings that have these parsed values, and count them as given on the command line."""
    settings = with_values(Settings(), **parsed)
    settings._flags = frozenset(settings._values)
    return settings


def only_flags(settings: Settings) -> Settings:
    """Return the settings that were given on the command line, without those from files and variables."""
    return as_flags(**{attribute: settings._values[attribute] for attribute in settings._flags})


def requested_arches(settings: Settings) -> tuple[Arch, ...]:
    """Return the architectures that were set, or aarch64 if each GPU was named by an ARM machine's name."""
    if settings.arch:
        return settings.arch
    # Use the GPUs as they were written. `settings.gpu` merges gh200 with h100, which is not an ARM machine.
    gpus = settings._values.get("gpu", ())
    if gpus and all(gpu and gpu.names_arm_machine for gpu in gpus):
        return ("aarch64",)
    return ()


def is_set(settings: Settings, name: str) -> bool:
    """Return whether a setting was given a value, as opposed to having its default."""
    return KEYS[name].attribute in settings._values


def refuse_flags(settings: Settings, names: str, why: str) -> None:
    """Raise an error if one of these settings, which the run would ignore, was given on the command line.

    `names` is separated by spaces. A value from a file or a variable is allowed, as it may be meant for other runs.
    """
    for name in names.split():
        if KEYS[name].attribute in settings._flags:
            raise SettingsError(f"--{name} {why}", fix="leave it out")


def merge_settings(*layers: Settings, with_file: bool = False) -> Settings:
    """Combine settings so that later layers override earlier ones. Tables are merged name by name.

    `with_file` records that one of the layers came from a settings file.
    """
    result = Settings()
    result._file_was_read = with_file or any(layer._file_was_read for layer in layers)
    for layer in layers:
        result._flags |= layer._flags
        for attribute, value in layer._values.items():
            earlier = result._values.get(attribute)
            if isinstance(earlier, dict):
                value = earlier | value
            result._values[attribute] = value
    return result


def file_was_read(settings: Settings) -> bool:
    """Return whether these settings already include those of a settings file."""
    return settings._file_was_read


def normalized_name(name: str) -> str:
    """Return a key's name in lower case and with dashes, so that `Link_Mode` gives `link-mode`."""
    return name.strip().lower().replace("_", "-")


def key_named(name: str, where: str = "setting") -> SettingKey[Any]:
    """Return the setting with this name in any spelling, or raise an error that suggests the nearest name."""
    normalized = normalized_name(name)
    if normalized not in KEYS:
        raise SettingsError(f"unknown {where} {name!r}", fix=values.did_you_mean(normalized, KEYS))
    return KEYS[normalized]


def read_value(key: SettingKey[T], raw: object, where: str) -> T:
    """Parse a setting's raw value. An error starts with `where`, which names the flag, variable or file."""
    try:
        value: T = key.reader.read(raw)
    except SettingsError as error:
        raise SettingsError(f"{where}: {error.message}", fix=error.fix) from None
    return value
