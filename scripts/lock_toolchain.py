"""Pin the specs of data/toolchain.toml to exact files and hashes: python scripts/lock_toolchain.py

It adds the sets that the lock lacks, and leaves the other pins as they are.
"""

import argparse
import json
from collections.abc import Iterator

from tms_wheelkit.platforms import ARCHES, known_pythons
from tms_wheelkit.runtime import conda
from tms_wheelkit.runtime.conda import (
    GLIBC_VERSIONS,
    LOCK_FILE,
    PackageSet,
    emulator_set,
    package_set,
    python_set,
)
from tms_wheelkit.session import Session, open_session
from tms_wheelkit.settings.keys import Settings

CUDA_12_COMPILERS = ("12.8.93", "12.9.86")


def package_sets() -> Iterator[PackageSet]:
    for host in ARCHES:
        yield package_set("build-tools", host, host)
        yield package_set("simde", host, host)
        yield package_set(f"old-libstdcxx-{host}", host, host)
        yield from (python_set(host, python) for python in known_pythons())
        yield from (package_set("nvcc-12", host, host, version=version) for version in CUDA_12_COMPILERS)
        for target in ARCHES:
            yield package_set("compilers", host, target)
            if target != host:
                yield from (emulator_set(host, target, glibc) for glibc in GLIBC_VERSIONS)


def pins(packages: PackageSet, session: Session, *, update: bool) -> dict[str, list[str]]:
    """Of the set, or else of its essential part. A mirror may lack what is pinned already, and that stays."""
    archives = packages.locked_archives()
    if update or not archives:
        try:
            archives = conda.solve(packages, session)
        except conda.NotOnChannel as error:
            print(f"{'kept as it is' if archives else 'left to be solved on first use'}: {error.message}")
    if archives:
        return {str(packages): [" ".join(map(str, archive)) for archive in archives]}
    return pins(packages.essential.packages, session, update=update) if packages.essential else {}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--update", action="store_true", help="take the newest packages for every set")
    update, lock = parser.parse_args().update, {}
    with open_session(Settings()) as session:
        for packages in package_sets():
            lock |= pins(packages, session, update=update)
    LOCK_FILE.write_text(json.dumps(lock, indent=1, sort_keys=True) + "\n")


if __name__ == "__main__":
    main()
