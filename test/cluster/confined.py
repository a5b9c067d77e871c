"""A server in namespaces of its own, as in a container: it is PID 1, and has one small disk."""

import os
import re
import signal
import subprocess
from contextlib import suppress
from pathlib import Path

import psycopg

from harness.cluster import Cluster
from harness.sandbox import server_account

UNSHARE = ["unshare", "--map-current-user", "--keep-caps", "--pid", "--mount-proc", "--kill-child"]
DISK_MEGABYTES = 16
MOUNT_AND_RUN = f'mount -t tmpfs -o size={DISK_MEGABYTES}m,mode=700 none "$0" && exec "$@"'


def confine(disk, *command):
    return [*UNSHARE, "sh", "-c", MOUNT_AND_RUN, disk, *command]


def is_permitted(folder):
    with suppress(FileNotFoundError):
        trial = subprocess.run(confine(folder, "true"), capture_output=True, **server_account())
        return trial.returncode == 0
    return False


def descendants(pid):
    with suppress(FileNotFoundError, ProcessLookupError):
        for child in map(int, Path(f"/proc/{pid}/task/{pid}/children").read_text().split()):
            yield child
            yield from descendants(child)


class ConfinedCluster(Cluster):
    """Process ids from inside mean something else out here, so pg_ctl must never see them."""

    @property
    def disk(self):
        return self.folder / "disk"

    def _server_command(self):
        self.disk.mkdir(exist_ok=True)
        return confine(self.disk, *super()._server_command())

    def _has_started(self, postmaster):
        assert postmaster.poll() is None, self.log()
        with suppress(psycopg.OperationalError), self.connect():
            return True
        return False

    def signal(self, inner_pid, number):
        for pid in descendants(self._postmaster.pid):
            with suppress(FileNotFoundError, ProcessLookupError):
                status = Path(f"/proc/{pid}/status").read_text()
                if int(re.search(r"NSpid:.*\s(\d+)", status)[1]) == inner_pid:
                    os.kill(pid, number)
                    return
        raise ProcessLookupError(inner_pid)

    def stop(self, mode="fast"):
        if self._postmaster is not None and self.is_running():
            self.signal(1, {"fast": signal.SIGINT, "immediate": signal.SIGQUIT}[mode])
            self._postmaster.wait()
