"""Throwaway Debian forky systems, each a layer over a debootstrap tree that is kept in build/."""

import shutil
import subprocess
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from harness.installation import ROOT
from harness.process import HarnessError, output_of

TREES = ROOT / "build/debian"
ENVIRONMENT = {
    "PATH": "/usr/sbin:/usr/bin",
    "LANG": "C.UTF-8",
    "DEBIAN_FRONTEND": "noninteractive",
}
APT_INSTALL = "apt-get update -qq && apt-get install -qq -y --no-install-recommends"

# Mounts and processes end with the command, since it has namespaces of its own.
NAMESPACES = ["unshare", "--mount", "--pid", "--fork", "--kill-child"]
ENTER = """
    mount -t overlay overlay -o "lowerdir=$1,upperdir=changes,workdir=work" root
    mount -t proc proc root/proc
    if [ "$2" ]; then mkdir -p root/usr/local/cuda; mount -o bind,ro "$2" root/usr/local/cuda; fi
    exec chroot root bash -euo pipefail -c "$3"
"""


@dataclass
class System:
    """What is written in it goes to `files`, and the layers below stay as they are."""

    folder: Path
    layers: Sequence[Path]

    def __post_init__(self) -> None:
        for name in ("changes", "work", "root"):
            (self.folder / name).mkdir(parents=True, exist_ok=True)
            (self.folder / name).chmod(0o755)
        self.files = self.folder / "changes"

    def run(self, script: str, cuda_toolkit: Path | None = None) -> str:
        arguments = [":".join(map(str, self.layers)), str(cuda_toolkit or ""), script]
        command = [*NAMESPACES, "sh", "-ec", ENTER, "enter", *arguments]
        return output_of(command, cwd=self.folder, env=ENVIRONMENT, stdin=subprocess.DEVNULL)


def minimal_layers() -> list[Path]:
    tree = TREES / "minimal"
    if not tree.exists():
        if shutil.which("debootstrap") is None:
            raise HarnessError("Install debootstrap.")
        unfinished = fresh_folder()
        # An older debootstrap does not know the release, so it is given the script that all share.
        output_of([*NAMESPACES, "debootstrap", "--variant=minbase", "forky", unfinished, "", "sid"])
        # Packages must not start their servers, which would take this machine's ports.
        (unfinished / "usr/sbin/policy-rc.d").write_text("#!/bin/sh\nexit 101\n")
        (unfinished / "usr/sbin/policy-rc.d").chmod(0o755)
        # They use this machine's mirror, so they fetch as it does.
        shutil.copy("/etc/hosts", unfinished / "etc")
        fetching = output_of(["apt-config", "dump", "Acquire::http", "Acquire::Check-Valid-Until"])
        (unfinished / "etc/apt/apt.conf.d/99host").write_text(fetching)
        unfinished.rename(tree)
    return [tree]


def layers_with(packages: str) -> list[Path]:
    below = minimal_layers()
    layer = TREES / packages.replace(" ", "+")
    if not layer.exists():
        system = System(fresh_folder(), below)
        system.run(f"{APT_INSTALL} {packages} && apt-get clean")
        system.files.rename(layer)
    return [layer, *below]


def fresh_folder() -> Path:
    folder = TREES / "unfinished"
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir(parents=True)
    return folder
