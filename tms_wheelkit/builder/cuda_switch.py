"""Turn a project's CUDA on before the long compile: try its switches, and keep the first that leads to nvcc."""

import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import replace

from tms_wheelkit import progress
from tms_wheelkit.builder.attempts import JobAttempts
from tms_wheelkit.builder.compile.shards import run_with_stubs
from tms_wheelkit.builder.inputs import BuildInputs, StubPlan
from tms_wheelkit.builder.source.switches import Switch, force_build_switches, likely_switches, turns_cuda_off
from tms_wheelkit.builder.source.undeclared_imports import may_import
from tms_wheelkit.cuda.torch import TORCH
from tms_wheelkit.errors import BuildError, SettingsError
from tms_wheelkit.report.text import join_names

_MAX_SWITCHES_TRIED = 4
_ARGUMENT = re.compile(r"--[\w-]+")
_DEFINITION = re.compile(r"""(?:-D)?(\w[\w-]*)(?::\w+)?=['"]?(\w*)""")
_CMAKE_VARIABLES = ("CMAKE_ARGS", "SKBUILD_CMAKE_ARGS", "SKBUILD_CMAKE_DEFINE")
_FIX_FOR_CPU_WHEEL = "for a wheel without CUDA, add --ignore no-gpu-code"


def force_build_from_source(inputs: BuildInputs, *, inherits_env: bool) -> BuildInputs:
    """Return the inputs, with any variable that keeps the project from downloading a built wheel.

    `inherits_env` is whether the build sees this process's environment variables.
    """
    given = _given_options(inputs, inherits_env=inherits_env)
    for switch in force_build_switches(inputs.project.folder):
        if switch.name not in given:
            inputs = _with_switch(inputs, switch, given)
    return inputs


def turn_cuda_on(default: JobAttempts, *, inherits_env: bool) -> JobAttempts:
    """Return the `JobAttempts` that compiles the project's CUDA: `default`, or one with a build option added.

    If the user turned CUDA off, or no option turns it on, return `default` with a `fix_for_no_cuda`.
    `inherits_env` is whether the build sees this process's environment variables.
    """
    inputs = default.inputs
    given = _given_options(inputs, inherits_env=inherits_env)
    likely = likely_switches(inputs.project.folder)
    for name, value in given.items():
        if turns_cuda_off(name, value, likely):
            default.fix_for_no_cuda = f"leave out your setting of {name}; or, {_FIX_FOR_CPU_WHEEL}"
            return default

    switches = [switch for switch in likely if switch.name not in given][:_MAX_SWITCHES_TRIED]
    candidates = _candidate_inputs(inputs, switches, given)
    default.fix_for_no_cuda = f"its build files show no further switch for CUDA; {_FIX_FOR_CPU_WHEEL}"
    if not candidates:
        return default

    # An earlier build of the same inputs may have found the answer.
    remembered = default.hints.switches
    if remembered == list(inputs.switches):
        return default
    for candidate in candidates:
        if remembered == list(candidate.switches):
            return _switch_to(default.with_inputs(candidate), default)
    return _survey_candidates(default, candidates, switches)


def _survey_candidates(
    default: JobAttempts, candidates: Sequence[BuildInputs], switches: Sequence[Switch]
) -> JobAttempts:
    """Try the default build and then each candidate, with stubs. Return the first that uses CUDA, or the default."""
    progress.step("Looking whether the build compiles its CUDA")
    default_failure = _survey(default)
    if default.reached_cuda:
        default.remember_switches(default.inputs.switches)
        return default

    failures = []
    for candidate in candidates:
        attempts = default.with_inputs(candidate)
        failure = _survey(attempts)
        if attempts.reached_cuda:
            return _switch_to(attempts, default)
        attempts.remove_folder()
        if failure:
            failures.append(f"with {candidate.switches[-1]}, {failure}")

    if failures:
        outcome = failures[0]
    else:
        names = [switch.name for switch in switches] or [TORCH]
        outcome = f"its build compiles no CUDA with {join_names(names, _MAX_SWITCHES_TRIED)} either"
    if not default_failure:
        progress.step(f"Found no switch that turns CUDA on: {outcome}")
    default.fix_for_no_cuda = f"{outcome}; {_FIX_FOR_CPU_WHEEL}"
    return default


def _switch_to(chosen: JobAttempts, default: JobAttempts) -> JobAttempts:
    """Return `chosen`, after saving its CUDA options for later builds and removing the directory of `default`."""
    progress.step(f"CUDA is off by default, so building with {' '.join(chosen.inputs.switches)}")
    default.remember_switches(chosen.inputs.switches)
    default.remove_folder()
    chosen.fix_for_no_cuda = f"the build compiles CUDA, but leaves it out of the wheel; {_FIX_FOR_CPU_WHEEL}"
    return chosen


def _candidate_inputs(
    inputs: BuildInputs, switches: Sequence[Switch], given: Mapping[str, str]
) -> list[BuildInputs]:
    """Return the inputs to try: one for each switch, and then the same with torch if setup.py may import that."""
    candidates = [_with_switch(inputs, switch, given) for switch in switches]
    project = inputs.project.with_undeclared([TORCH])
    users = inputs.build_requires
    lacks_torch = project.undeclared_except(users) != inputs.project.undeclared_except(users)
    if lacks_torch and may_import(project.folder, TORCH):
        with_torch = replace(inputs, project=project, switches=(*inputs.switches, "--build-requires torch"))
        candidates.append(with_torch)
        candidates += [_with_switch(with_torch, switch, given) for switch in switches]
    return candidates


def _survey(attempts: JobAttempts) -> str | None:
    """Run the build with stubs for objects, as far as its first call of nvcc. Return why it failed, if it did."""
    try:
        with progress.only_transfers():
            run_with_stubs(attempts, StubPlan(is_survey=True, stops_at_nvcc=True))
    except (BuildError, SettingsError) as error:
        return str(error)
    return None


def _given_options(inputs: BuildInputs, *, inherits_env: bool) -> dict[str, str]:
    """Return all that the user has set for the build: its variables, and the options in them and in -C."""
    variables = dict(os.environ) if inherits_env else {}
    variables.update(inputs.variables)
    words = [variables.get(name, "") for name in _CMAKE_VARIABLES]
    for key, values in inputs.config_settings.items():
        # The option may be the key, as in cmake.define.X=ON, or inside the value, as in setup-args=-DX=ON.
        words += [f"{key}={value} {value}" for value in values]
    text = " ".join(words)
    arguments = dict.fromkeys(_ARGUMENT.findall(text), "ON")
    definitions = dict(_DEFINITION.findall(text))
    return variables | arguments | definitions


def _with_switch(inputs: BuildInputs, switch: Switch, given: Mapping[str, str]) -> BuildInputs:
    """Return the inputs with an option that turns CUDA on added to their config settings or their variables."""
    flag, key, value = switch.as_flag
    inputs = replace(inputs, switches=(*inputs.switches, str(switch)))
    if flag == "-C":
        values = [*inputs.config_settings.get(key, ()), value]
        return replace(inputs, config_settings=inputs.config_settings | {key: values})
    if switch.kind == "cmake-args":
        value = f"{given.get(key, '')} {value}".strip()
    return replace(inputs, variables=inputs.variables | {key: value})
