"""Regenerate tms_wheelkit/data/catalogue from NVIDIA's wheels: python -m scripts.catalogue"""

import argparse
import json
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor

from packaging.version import Version

from scripts.catalogue import tables
from scripts.catalogue.exports import read_exports
from scripts.catalogue.libraries import read_versions
from scripts.catalogue.survey import Project, survey, toolkit_wheels
from tms_wheelkit.cuda.catalogue import DATA
from tms_wheelkit.files import atomic_write
from tms_wheelkit.index.client import Index
from tms_wheelkit.index.toolkit import read_pins
from tms_wheelkit.platforms import ARCHES
from tms_wheelkit.session import open_session
from tms_wheelkit.settings.keys import Settings

OLDEST_READ_MAJOR = 12  # of CUDA 11 only the file lists are kept
# torch pins these, so they are read whatever the budget.
MOST_USED_RELEASES = ("12.8.1", "13.0.2")
MOST_USED_CUDNN = {"nvidia-cudnn-cu12": "9.10.2.21", "nvidia-cudnn-cu13": "9.19.0.56"}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--lists-only", action="store_true", help="read no library; keep libraries.json and exports.json"
    )
    parser.add_argument(
        "--budget", type=float, default=0.95, metavar="GB",
        help="how much to read of each package and architecture, in search of versions that differ",
    )  # fmt: skip
    parser.add_argument("--jobs", type=int, default=4, help="libraries to read at once")
    options = parser.parse_args()
    with open_session(Settings()) as session:
        index = session.index
        with ThreadPoolExecutor(12) as pool:
            projects = survey(index, pool)
        write("packages", {project.name: tables.package_entry(project) for project in projects}, depth=3)
        write("releases", {project.name: tables.release_entries(project) for project in projects}, depth=3)
        write("headers", tables.header_entries(projects), depth=1)
        write("toolkit", tables.toolkit_entries(index), depth=2)
        if not options.lists_only:
            write("exports", read_exports(index), depth=3)
            write(
                "libraries", read_libraries(index, projects, int(options.budget * 1e9), options.jobs), depth=3
            )


def read_libraries(index: Index, projects: list[Project], budget: int, jobs: int) -> tables.Table:
    pinned = defaultdict(set, {name: {Version(text)} for name, text in MOST_USED_CUDNN.items()})
    for file in toolkit_wheels(index):
        if str(file.version) in MOST_USED_RELEASES:
            for name, version in read_pins(index.metadata(file).requires).items():
                pinned[name].add(version)
    with ThreadPoolExecutor(jobs) as pool:
        readings = {
            project.name: [
                pool.submit(
                    read_versions,
                    index,
                    [w for w in project.wheels if w.arch == arch],
                    budget,
                    pinned[project.name],
                )
                for arch in ARCHES
            ]
            for project in projects
            if (project.cuda_major or OLDEST_READ_MAJOR) >= OLDEST_READ_MAJOR
        }
    entries = {
        name: tables.library_entries(reading for future in futures for reading in future.result())
        for name, futures in readings.items()
    }
    return {name: entry for name, entry in entries.items() if entry}


def write(name: str, table: tables.Table, depth: int) -> None:
    with atomic_write(DATA / f"{name}.json") as partial:
        partial.write_text(to_json(table, depth) + "\n", encoding="utf-8")


def to_json(value: object, depth: int, indent: str = "") -> str:
    """One item to a line down to `depth`, so that a diff shows what changed."""
    if not depth or not value or not isinstance(value, dict | list):
        return json.dumps(value)
    inner = indent + " "
    if isinstance(value, list):
        return "[\n" + ",\n".join(inner + to_json(item, depth - 1, inner) for item in value) + f"\n{indent}]"
    lines = (f"{inner}{json.dumps(key)}: {to_json(item, depth - 1, inner)}" for key, item in value.items())
    return "{\n" + ",\n".join(lines) + f"\n{indent}}}"


if __name__ == "__main__":
    main()
