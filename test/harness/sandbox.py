"""A temporary folder that holds a copy of the installation, ann and any number of clusters.

PostgreSQL refuses to run as root, and the account that stands in may have no way into the
checkout. A socket's path is also limited to 107 bytes. So nothing runs from the checkout.
"""

import os
import pwd
import re
import shutil
import stat
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path
from typing import Any

from harness.installation import Installation, staged_files
from harness.process import HarnessError, output_of

LONGEST_PARENT = 50


def server_account() -> dict[str, Any]:
    """Arguments for subprocess that run a program as the owner of the clusters."""
    if os.geteuid() != 0:
        return {}
    nobody = pwd.getpwnam("nobody")
    return {"user": nobody.pw_uid, "group": nobody.pw_gid, "extra_groups": []}


def suits_a_server(folder: Path) -> bool:
    if len(bytes(folder)) > LONGEST_PARENT or not os.access(folder, os.W_OK | os.X_OK):
        return False
    is_open = all(path.stat().st_mode & stat.S_IXOTH for path in (folder, *folder.parents))
    return (is_open or not server_account()) and not os.statvfs(folder).f_flag & os.ST_NOEXEC


def temporary_parent() -> Path:
    # /var/tmp comes before /tmp, which is often in memory.
    for name in filter(None, (os.environ.get("TMPDIR"), "/var/tmp", "/tmp")):
        if suits_a_server(Path(name).resolve()):
            return Path(name).resolve()
    raise HarnessError("Set TMPDIR to a short path that every user can enter and run programs in.")


def copy_for_all(source: Path, target: Path) -> None:
    target.parent.mkdir(parents=True, exist_ok=True)
    shutil.copyfile(source, target)
    target.chmod(0o755 if source.stat().st_mode & stat.S_IXUSR else 0o644)


def repoint(program: Path, old_prefix: Path, new_prefix: Path) -> None:
    """Rewrites the paths in a program from conda, which pads them to make room for this."""
    image = program.read_bytes()
    for folder in ("bin", "etc", "lib", "share", "share/zoneinfo"):
        old, new = bytes(old_prefix / folder), bytes(new_prefix / folder)
        width = max(len(old), len(new)) + 1
        image = image.replace(old.ljust(width, b"\0"), new.ljust(width, b"\0"))
    program.write_bytes(image)


class Sandbox:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.installation = Installation(folder / "pg_config")

    @cached_property
    def sanitizer(self) -> str:
        """AddressSanitizer's library if ann was built with it. The server must load it first."""
        module = self.installation.pkglibdir / "ann.so"
        listing = output_of(["ldd", module], env=self.installation.environment())
        return "".join(re.findall(r"libasan\S* => (\S+)", listing))

    @staticmethod
    def make_folder() -> Path:
        folder = Path(tempfile.mkdtemp(prefix="ann-", dir=temporary_parent()))
        if server_account():
            folder.chmod(0o711)
        return folder

    @classmethod
    def install(cls, folder: Path) -> "Sandbox":
        """Puts PostgreSQL and the current build of ann into the folder, replacing older ones."""
        source = Installation.chosen()
        prefix = folder / "install"
        shutil.rmtree(prefix, ignore_errors=True)
        files = {path: path for path in source.runtime_files()}
        files |= {source.destination_of(path): path for path in staged_files()}
        umask = os.umask(0o022)
        try:
            for place, origin in files.items():
                copy_for_all(origin, prefix / place.relative_to(source.prefix))
        finally:
            os.umask(umask)
        bindir = prefix / source.bindir.relative_to(source.prefix)
        if source.fixed_prefix is not None:
            # initdb and the server look for other files; the rest need only their libraries.
            for name in ("initdb", "postgres"):
                repoint(bindir / name, source.fixed_prefix, prefix)
        (folder / "pg_config").unlink(missing_ok=True)
        (folder / "pg_config").symlink_to(bindir / "pg_config")
        return cls(folder)

    @classmethod
    @contextmanager
    def temporary(cls) -> Iterator["Sandbox"]:
        folder = cls.make_folder()
        try:
            yield cls.install(folder)
        finally:
            shutil.rmtree(folder, ignore_errors=True)

    def make_server_folder(self) -> Path:
        """A new folder that only the server's account can enter."""
        folder = Path(tempfile.mkdtemp(prefix="cluster-", dir=self.folder))
        if account := server_account():
            os.chown(folder, account["user"], account["group"])
        return folder
