"""--machine: the target is what doctor found there."""

import json
from pathlib import Path

import pytest

from tests.support.binaries import library, module
from tests.support.cli import call_cli
from tests.support.environments import binary, install, judge, judged, versions
from tms_wheelkit.platforms import PythonVersion, host_arch

SPARK = {
    "arch": "aarch64",
    "page_size": 4096,
    "glibc": "2.31",
    "driver": {"version": "580.95.05", "cuda": "13.0"},
    "gpus": [{"name": "NVIDIA GB10", "code": "sm_121"}],
    "python": {"version": "3.12.3"},
    "libraries": ["libxcb.so.1", "libc.so.6", "libm.so.6", "libgcc_s.so.1", "libstdc++.so.6"],
}


def machine(**facts):
    Path("machine.json").write_text(json.dumps(SPARK | facts))
    return "--machine", "machine.json"


def test_doctors_own_output_names_this_machine(index):
    Path("machine.json").write_text(call_cli("doctor", "--format", "json").stdout)
    facts = json.loads(Path("machine.json").read_text())
    assert "libc.so.6" in facts["libraries"] and facts["glibc"].startswith("2.")
    index.wheel("demo", tag="py3-none-any")
    target = judge(index, "demo", "--machine", "machine.json")["packages"][0]["target"]
    assert host_arch() in target and str(PythonVersion.parse(facts["python"]["version"])) in target


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("arch", None),
        ("arch", " "),
        ("libraries", "libc.so.6"),
        ("page_size", float("nan")),
        ("page_size", "65536"),
        ("glibc", "new"),
        ("gpus", ["sm_121"]),
    ],
)
def test_a_fact_that_doctor_would_not_write_is_refused_by_name(index, name, value):
    message = judge(index, "demo", *machine(**{name: value}), exit_code=2)["error"]["message"]
    assert "not the output of doctor" in message and name in message


def test_a_slip_in_an_edited_file_is_named_by_its_line(index):
    Path("machine.json").write_text('{\n"arch": aarch64\n}')
    error = judge(index, "demo", "--machine", "machine.json", exit_code=2)["error"]
    assert "not valid JSON on line 2" in error["message"]


def test_its_gpu_counts_unless_a_flag_names_another(index):
    binary(index, "demo", gpus=[90])
    assert judge(index, "demo", *machine())["errors"]["demo"][0] == "gpu-unsupported"
    assert judge(index, "demo", *machine(), "--gpu", "gh200")["ok"]


def test_a_system_library_is_known_to_be_there_or_not(index):
    binary(index, "demo", needs=["libxcb.so.1"])
    assert judge(index, "demo", *machine())["findings"] == []
    lacking = judge(index, "demo", *machine(libraries=SPARK["libraries"][1:]))
    assert lacking["errors"] == {"demo": ("system-library", "sudo apt install libxcb1")}
    unknown = judge(index, "demo", *machine(libraries=None))
    assert [each["severity"] for each in unknown["findings"]] == ["warning"]


def test_its_glibc_rules_out_newer_wheels(index):
    index.wheel("demo", "1.0")
    newer = index.wheel(
        "demo", "2.0", {"demo/liba.so": library("liba.so")}, tag="py3-none-manylinux_2_34_aarch64"
    )
    assert versions(judge(index, "demo", *machine())) == {"demo": "1.0"}
    assert "has 2.31" in str(judged(newer, "--index-url", index.url, *machine())["findings"])


def severities(report):
    return [each["severity"] for each in report["findings"] if each["check"] == "executable-stack"]


@pytest.mark.parametrize(("glibc", "severity"), [("2.40", "warning"), ("2.41", "error")])
def test_an_executable_stack_is_an_error_where_glibc_refuses_it(index, monkeypatch, glibc, severity):
    flags, arch = ("-Wl,-z,execstack",), host_arch()
    wheel = binary(index, "demo", arch=arch, files={"demo/_C.so": module(flags=flags, arch=arch)})
    assert severities(judge(index, "demo", *machine(arch=arch, glibc=glibc))) == [severity]
    assert severities(judge(index, "demo", "--arch", arch, "--python", "3.12")) == ["warning"]

    install(wheel, arch=arch)
    monkeypatch.setattr("os.confstr", lambda name: f"glibc {glibc}")
    assert severities(judged("--venv", "env", "--index-url", index.url)) == [severity]


def test_an_executable_stack_in_an_optional_plugin_stays_a_warning(index):
    binary(index, "demo", files={"demo/libplugin.so": library("libplugin.so", flags=("-Wl,-z,execstack",))})
    assert severities(judge(index, "demo", *machine(glibc="2.41"))) == ["warning"]


def test_an_old_driver_is_an_error(index):
    index.wheel(
        "nvidia-cuda-runtime", "13.0.96", {"nvidia/cu13/lib/libcudart.so.13": library("libcudart.so.13")}
    )
    binary(index, "demo", gpus=[120], needs=["libcudart.so.13"], requires=["nvidia-cuda-runtime"])
    report = judge(index, "demo", *machine(driver={"version": "570.1", "cuda": None}))
    assert "needs a driver for CUDA 13" in str(report["findings"])


@pytest.mark.parametrize("text", ["", "[]", "system  Linux", json.dumps(SPARK | {"gpus": 1})])
def test_any_other_file_is_refused(index, text):
    Path("machine.json").write_text(text)
    assert (
        "doctor --format json"
        in judge(index, "demo", "--machine", "machine.json", exit_code=2)["error"]["fix"]
    )
