"""Installs a conda-forge package on a machine without micromamba: conda_install.py PACKAGE PREFIX CACHE."""

import asyncio
import sys
from pathlib import Path

import rattler


async def install(package: str, prefix: Path, cache: Path) -> None:
    records = await rattler.solve(["conda-forge"], [package], virtual_packages=rattler.VirtualPackage.detect())
    await rattler.install(records, prefix, cache_dir=cache, show_progress=False)


if __name__ == "__main__":
    asyncio.run(install(sys.argv[1], Path(sys.argv[2]), Path(sys.argv[3])))
