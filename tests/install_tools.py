"""Installs the real programs that the lab runs, from conda-forge, into the given folder."""

import asyncio
import sys

from rattler import VirtualPackage, install, solve

PACKAGES = [
    "kubernetes-server==1.34.3",
    "kubernetes-client==1.34.3",
    "kubernetes-helm",
    "etcd",
    "coredns==1.8.4",
    "traefik==3.7.1",
]


async def main(folder):
    print(f"Installing into {folder}, from conda-forge: {', '.join(PACKAGES)}", flush=True)
    records = await solve(["conda-forge"], PACKAGES, virtual_packages=VirtualPackage.detect())
    await install(records, target_prefix=folder, show_progress=False)


if __name__ == "__main__":
    asyncio.run(main(sys.argv[1]))
