"""Write the payload: the directory with everything that this tool puts into the container.

It holds the scripts of `inside/` and their plan, the compiler driver and its cache, the start-up hooks, and
the wheels of the build requirements. It travels inside the project, which cibuildwheel copies into the
container. Unlike a mount, that also works with a remote engine.
"""

import json
import os
import re
import shutil
from collections.abc import Sequence
from pathlib import Path, PurePosixPath

import whichprovides  # type: ignore[import-untyped]
from packaging.requirements import Requirement

from tms_wheelkit import progress, urls
from tms_wheelkit.analysis.requirements import requirement_name
from tms_wheelkit.builder.compile import install, translate_x86
from tms_wheelkit.builder.compile.link_order import write_link_order
from tms_wheelkit.builder.container.compile_results import CACHE_DIR_NAME, OBJECTS_DIR_NAME, CompileResults
from tms_wheelkit.builder.container.image import INSIDE
from tms_wheelkit.builder.container.setup import ContainerSetup
from tms_wheelkit.builder.hooks import write_startup_hook
from tms_wheelkit.builder.inputs import BuildAttempt, pep517_config_settings
from tms_wheelkit.builder.requirement_wheels import RequirementWheels
from tms_wheelkit.builder.requirements import merged_requirements
from tms_wheelkit.builder.source.copy import copy_root
from tms_wheelkit.cuda import catalogue
from tms_wheelkit.errors import NetworkError
from tms_wheelkit.files import clone_tree, link_or_copy, remove_tree
from tms_wheelkit.index.config import IndexSources, index_address
from tms_wheelkit.loader import manylinux
from tms_wheelkit.net import ca_bundle_file, netrc_login
from tms_wheelkit.runtime.installer import FIXED_DATE
from tms_wheelkit.session import Session

PAYLOAD_IN_PROJECT = ".tms-wheelkit-payload"
# Paths in the container.
PROJECT_DIR = PurePosixPath("/project")
PAYLOAD_DIR = PurePosixPath("/opt/tms-wheelkit-payload")  # the payload is moved here before the build
ATTEMPT_DIR = PAYLOAD_DIR / "attempt"  # the counterpart of the attempt's directory on the host
CCACHE_DIR = ATTEMPT_DIR / CACHE_DIR_NAME

_PROXY_VARIABLE = re.compile(r"(?i)(https?|all|no)_proxy")
_LOOPBACK_ADDRESS = re.compile(r"(^|[/@])(localhost|127(\.\d+){3}|\[::1\])([:/]|$)")


def write_payload(
    setup: ContainerSetup,
    attempt: BuildAttempt,
    results: CompileResults,
    session: Session,
    excluded: Sequence[str],
) -> None:
    """Write all that the container needs from this tool into the project's copy. `excluded` is from --exclude."""
    payload = copy_root(attempt.project_copy) / PAYLOAD_IN_PROJECT
    remove_tree(payload)
    (payload / "wheels").mkdir(parents=True)

    _write_driver(setup, attempt, payload, session)
    results.pack(payload / ATTEMPT_DIR.name)
    for script in ("prepare.py", "collect.py"):
        shutil.copyfile(INSIDE / script, payload / script)
    shutil.copyfile(whichprovides.__file__, payload / "whichprovides.py")
    write_startup_hook(payload / "site", in_container=True)
    # pip takes the newest version from any index, so a stranger's package could win over a private one.
    sources = session.index.sources
    host_chooses = bool(sources.preferred or sources.pinned) and not setup.project.configures_installer
    wheels = setup.requirements.wheels
    if host_chooses:
        wanted = [*setup.requirements.wanted, *map(Requirement, attempt.hints.requested)]
        wheels = RequirementWheels(attempt, setup.facts.glibc, session).resolve(wanted)
    for wheel in wheels:
        link_or_copy(session.index.download(wheel), payload / "wheels" / wheel.filename)
    for name, content in _network_files(sources).items():
        (payload / name).touch(0o600)
        (payload / name).write_bytes(content)
    plan = _make_plan(setup, attempt, excluded, host_chooses=host_chooses)
    (payload / "plan.json").write_text(json.dumps(plan), "utf-8")


def _make_plan(
    setup: ContainerSetup, attempt: BuildAttempt, excluded: Sequence[str], *, host_chooses: bool
) -> dict[str, object]:
    """Return the contents of plan.json, which tells `inside/prepare.py` and `inside/collect.py` what to do."""
    job, inputs = attempt.job, attempt.inputs
    project_root = copy_root(attempt.project_copy)
    python = f"/opt/python/{job.python.interpreter_tag}-{job.python.abi_tag}/bin/python"
    for_pip = setup.requirements.wanted if setup.requirements.needs_installer and not host_chooses else ()
    from_user = merged_requirements((), inputs.build_requires, job)
    return {
        "package_dir": attempt.project_copy.relative_to(project_root).as_posix(),
        "cuda": f"{job.cuda.major}.{job.cuda.minor}",
        "driver_command": install.driver_command(python, ATTEMPT_DIR),
        "needs_cache": bool(attempt.objects),
        "cache_bypass_script": install.CACHE_BYPASS_SCRIPT,
        "unresolved_requirements": [str(requirement) for requirement in for_pip],
        "overridden_packages": [requirement_name(requirement) for requirement in from_user],
        "before_build": inputs.before_build,
        "date": FIXED_DATE,
        "ask_backend": setup.project.isolated,
        "host_chooses": host_chooses,
        "config_settings": pep517_config_settings(merged_config_settings(setup, attempt)),
        "lib_dirs": [str(PROJECT_DIR / folder.relative_to(project_root)) for folder in attempt.lib_dirs],
        "never_collect": sorted({*_provided_library_patterns(), *excluded}),
    }


def merged_config_settings(setup: ContainerSetup, attempt: BuildAttempt) -> dict[str, list[str]]:
    """Return the config settings of the project's cibuildwheel options, overridden by the user's."""
    return setup.project.config_settings | attempt.inputs.config_settings


def _provided_library_patterns() -> list[str]:
    """Return patterns for the libraries that every system, the GPU driver, Python or NVIDIA's packages provide."""
    patterns = [*manylinux.system_libraries(), "libcuda.so*", "libnvidia-*", "libpython3*"]
    for package in catalogue.packages().values():
        patterns += [f"{soname.partition('.so')[0]}.so*" for soname in package.sonames]
    return patterns


def _write_driver(setup: ContainerSetup, attempt: BuildAttempt, payload: Path, session: Session) -> None:
    """Install the compiler driver with the container's paths, and add the files that it needs to the payload.

    `inside/prepare.py` writes the launchers, since the compilers are known only after the project's before-all.
    """
    gcc_flags: list[str] = []
    if attempt.inputs.translate_x86:
        clone_tree(translate_x86.provision_headers(session), payload / "x86-headers", private=False)
        gcc_flags.append(f"-idirafter{PAYLOAD_DIR}/x86-headers")
    if attempt.inputs.prioritized_symbols:
        gcc_flags += write_link_order(
            attempt.inputs.prioritized_symbols,
            setup.facts.linker_output,
            payload / "link-order",
            seen_as=PAYLOAD_DIR / "link-order",
        )
    _add_ccache(attempt, payload / "ccache", session)
    settings = install.shared_settings(attempt, setup.gpus, setup.capacity, session)._replace(
        source=str(PROJECT_DIR),
        temporary="/tmp",
        gcc_flags=gcc_flags,
        ccache=f"{PAYLOAD_DIR}/ccache/bin/ccache",
        objects=install.storage_url(ATTEMPT_DIR / OBJECTS_DIR_NAME) if attempt.objects else "",
        stub_compiler=f"{PAYLOAD_DIR}/gcc",
    )
    install.write_driver(attempt, settings, seen_as=ATTEMPT_DIR)


def _add_ccache(attempt: BuildAttempt, folder: Path, session: Session) -> None:
    """Copy ccache and its libraries into `folder`. If it cannot be downloaded, build without a compile cache.

    So a network that reaches only an index and a registry is enough, unless --objects needs the cache.
    """
    try:
        prefix = install.provision_build_tools(attempt.job.arch, session)
    except NetworkError as error:
        if attempt.objects:
            raise
        progress.step(f"Building with no compile cache: {error.message}")
        return
    for file in (prefix / "bin" / "ccache", *prefix.glob("lib/*.so.[0-9]")):
        copy = folder / file.relative_to(prefix)
        copy.parent.mkdir(parents=True, exist_ok=True)
        link_or_copy(file, copy)


def network_variables(sources: IndexSources) -> dict[str, str]:
    """Return the variables that give pip in the container the host's proxies, certificates and logins."""
    variables = {}
    for name, value in os.environ.items():
        if not _PROXY_VARIABLE.fullmatch(name):
            continue
        # A container cannot reach a proxy on this machine's loopback address.
        if name.lower() == "no_proxy" or not _LOOPBACK_ADDRESS.search(value):
            variables[name] = value
    for name in _network_files(sources):
        variables[name] = str(PAYLOAD_DIR / name)
    return variables


def _network_files(sources: IndexSources) -> dict[str, bytes]:
    """Return the contents of the files that pip needs for the host's indexes, by the variable that names each."""
    paths = {"PIP_CERT": ca_bundle_file(sources), "PIP_CLIENT_CERT": sources.client_cert}
    files = {name: Path(path).read_bytes() for name, path in paths.items() if path}
    netrc = _netrc_for_indexes(sources)
    if netrc:
        files["NETRC"] = netrc.encode()
    return files


def _netrc_for_indexes(sources: IndexSources) -> str:
    """Return a netrc file with the logins for the indexes, and none of the user's other logins."""
    entries = set()
    for url in map(index_address, (*sources.indexes, *sources.find_links)):
        login = netrc_login(url) if urls.is_http(url) else None
        if login:
            host = _netrc_quote(urls.origin(url)[1])
            entries.add(f"machine {host} login {_netrc_quote(login[0])} password {_netrc_quote(login[1])}\n")
    return "".join(sorted(entries))


def _netrc_quote(word: str) -> str:
    """Quote a word for a netrc file, but only if it needs that, since Python 3.10 does not read escapes."""
    if not re.search(r'[\s"\\]|^$', word):
        return word
    return '"' + re.sub(r'(["\\])', r"\\\1", word) + '"'
