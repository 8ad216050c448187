"""`index` on 10,000 small wheels, and pip and uv against the site that it makes."""

import shutil
import sys
import tempfile
from itertools import product
from pathlib import Path

from benchmarks.harness import SCRIPTS, WHEELKIT, finish, measure, print_table
from tests.support.sites import contents, served, wheel
from tms_wheelkit.platforms import ARCHES, LOCKED_MINORS, PythonVersion, host_arch

PROJECTS, VERSIONS = 5, 50
LABELS = [f"cu{cuda}torch{torch}" for cuda, torch in product((128, 130), ("2.10", "2.11"))]
PIN = f"demo0==1.7+{LABELS[-1]}"


def make_wheels(folder: Path) -> list[Path]:
    """Five projects with fifty releases each, for two CUDAs, two torches, two architectures and five Pythons."""
    pythons = [PythonVersion(minor).abi_tag for minor in LOCKED_MINORS]
    return [
        wheel(
            folder,
            f"1.{version}+{label}",
            name=f"demo{project}",
            tag=f"{python}-{python}-manylinux_2_28_{arch}",
            requires=["torch"],
            origin=f"{label} {arch} {python}",
        )
        for project, version, label, arch, python in product(
            range(PROJECTS), range(VERSIONS), LABELS, ARCHES, pythons
        )
    ]


def main(folder: Path) -> None:
    wheels, site, again = make_wheels(folder / "wheels"), folder / "site", folder / "again"
    late = wheels[0].rename(folder / wheels[0].name)
    index = [WHEELKIT, "index", "-o"]
    rows = [
        measure(f"{len(wheels) - 1:,} wheels into a new site", [*index, site, folder / "wheels"]),
        measure("one more into that site", [*index, site, late]),
        measure("all again, and so skipped", [*index, site, late, folder / "wheels"]),
    ]
    measure("all in one call", [*index, again, folder / "wheels", late])
    is_same = contents(again) == contents(site)
    installed = []
    with served(site) as server:
        target = folder / "target"
        install = ["install", PIN, "--no-deps", "--no-cache-dir", "--target", target]
        install += ["--index-url", f"{server.url}/{LABELS[-1]}/"]
        for label, command in (
            (
                "pip install",
                [sys.executable, "-m", "pip", "--isolated", *install, "--disable-pip-version-check"],
            ),
            ("uv pip install", [SCRIPTS / "uv", "--no-config", "pip", *install, "--python", sys.executable]),
        ):
            rows.append(measure(label, command, runs=3, before=lambda: shutil.rmtree(target, True)))
            installed.append((target / "demo0" / "__init__.py").read_text())
    print_table("index", rows)
    print(f"The front page has {(site / 'index.html').stat().st_size / 1e6:.1f} MB.\n")
    right = f"origin = '{LABELS[-1]} {host_arch()} {PythonVersion.running().abi_tag}'"
    finish(
        {
            "one call and three give the same bytes": is_same,
            "pip and uv install the right wheel": installed == [right, right],
        }
    )


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(Path(scratch))
