"""Debian's packages of any release and architecture, unpacked into a folder. Nothing is installed."""

import shutil
import subprocess
import tempfile
from contextlib import suppress
from pathlib import Path

FOLDER = Path(__file__).parents[2] / ".tools/debian"
SUITES = {11: "bullseye", 12: "bookworm", 13: "trixie"}


def unpacked(release, architecture, *packages):
    """A root folder with the packages and all that they need. It is fetched once."""
    root = FOLDER.resolve() / "_".join((str(release), architecture, *packages))
    if not root.exists():
        print(f"Fetching from Debian {release} for {architecture}: {' '.join(packages)}", flush=True)
        root.parent.mkdir(parents=True, exist_ok=True)
        draft = Path(tempfile.mkdtemp(dir=root.parent))
        try:
            command = ["mmdebstrap", "--quiet", "--mode=chrootless", "--variant=extract"]
            command += [f"--architectures={architecture}", f"--include={','.join(packages)}"]
            subprocess.run([*command, SUITES[release], draft], check=True)
            for modules in draft.glob("lib/modules/*"):
                subprocess.run(["/sbin/depmod", "--basedir", draft, modules.name], check=True)
            with suppress(OSError):  # Another run was faster.
                draft.rename(root)
        finally:
            shutil.rmtree(draft, ignore_errors=True)
    return root


def loader(release):
    """The start of a command that runs a program with that release's libnftables and C library."""
    root = unpacked(release, "amd64", "nftables")
    folders = [root / each / "x86_64-linux-gnu" for each in ("lib", "usr/lib")]
    program = next(found for folder in folders for found in folder.glob("ld-linux*"))
    return [program, "--library-path", ":".join(map(str, folders))]


def nft(release):
    return [*loader(release), unpacked(release, "amd64", "nftables") / "usr/sbin/nft"]


if __name__ == "__main__":  # Tests have no way to the mirror.
    for each in SUITES:
        nft(each)
    unpacked(12, "amd64", "linux-image-amd64", "busybox-static")
