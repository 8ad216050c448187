"""The package that the SBOM names for a library. The package manager and the compiler say what is right."""

import json
import subprocess
from pathlib import Path
from urllib.parse import unquote

from tests.support.binaries import compilers, module
from tests.support.cli import call_cli
from tests.support.wheels import make_wheel, members_of
from tms_wheelkit.repair.sbom import package_url


def test_libgomp_has_the_version_of_the_compiler_that_it_came_with(tmp_path):
    wheel = make_wheel(tmp_path, {"demo/_C.so": module(needs=["libgomp.so.1"])})
    (repaired,) = call_cli("repair", wheel, "-o", tmp_path / "out", "--format=json").json()["wheels"]
    sbom = json.loads(members_of(repaired["path"])["demo-1.0.dist-info/sboms/tms-wheelkit.cdx.json"])
    (gomp,) = sbom["components"]
    assert gomp["version"] == compilers("aarch64").gcc_version
    assert gomp["purl"].startswith("pkg:conda/") and f"@{gomp['version']}?build=" in gomp["purl"]


def test_a_library_of_this_system_has_its_debian_package():
    def ask(*arguments):
        return subprocess.check_output(["dpkg-query", *arguments], text=True)

    library = next(Path(line) for line in ask("-L", "libstdc++6").split() if "libstdc++.so.6." in line)
    assert unquote(package_url(library)).endswith("/libstdc++6@" + ask("-Wf${Version}", "libstdc++6"))
