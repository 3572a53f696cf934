"""Installs the peers from conda-forge, each into a folder of its own under the given one."""

import asyncio
import os
import sys
from pathlib import Path

import rattler

PEERS = {
    "containers": ["buildah=1.43", "cosign=3", "podman=5"],
    "mpich": ["mpich ==4.1.2 h*"],
    "old-glibc": ["sysroot_linux-64=2.17"],
    "linters": ["actionlint"],
    "apptainer-1.3.6": ["apptainer=1.3.6"],
    "apptainer-1.4.5": ["apptainer=1.4.5"],
}


async def install(folder: Path) -> None:
    for name, packages in PEERS.items():
        done = folder / name / ".installed"
        if done.exists() and done.read_text() == repr(packages):
            continue
        machine = rattler.VirtualPackage.detect()
        records = await rattler.solve(["conda-forge"], packages, virtual_packages=machine)
        await rattler.install(records, folder / name, show_progress=False)
        done.write_text(repr(packages))


if __name__ == "__main__":
    asyncio.run(install(Path(sys.argv[1])))
    # rattler's threads can crash an interpreter that shuts down under them.
    os._exit(0)
