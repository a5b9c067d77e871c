"""The peak memory of a build, from samples taken while it runs."""

import re
import subprocess
import threading
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from harness.cluster import Cluster, Connection

SAMPLE_MS = 20
BUILDERS = "SELECT pid FROM pg_stat_activity WHERE %s IN (pid, leader_pid)"
CARD = ["nvidia-smi", "--id=0", "--query-gpu=memory.used", "--format=csv,noheader,nounits"]


def private_megabytes(pid: int) -> int:
    """Shared buffers are left out. 0 for a process that has ended."""
    with suppress(FileNotFoundError, ProcessLookupError):
        if match := re.search(r"RssAnon:\s*(\d+)", Path(f"/proc/{pid}/status").read_text()):
            return int(match[1]) >> 10
    return 0


def sample(connection: Connection, backend_pid: int) -> Counter[str]:
    charged, engine = connection.execute(
        "SELECT memory_used, engine_pid FROM ann_devices"
    ).fetchall()[0]
    builders = connection.execute(BUILDERS, [backend_pid]).fetchall()
    return Counter(
        {
            "counted against the device's limit": charged >> 20,
            "the engine's host memory": private_megabytes(engine),
            "the largest backend": max((private_megabytes(pid) for (pid,) in builders), default=0),
        }
    )


@contextmanager
def watching_card(peaks: Counter[str]) -> Iterator[None]:
    """What the driver says, which includes scratch memory and the engine's context."""
    if not Path("/dev/nvidiactl").exists():
        yield
        return
    with subprocess.Popen([*CARD, f"--loop-ms={SAMPLE_MS}"], stdout=subprocess.PIPE) as watcher:
        assert watcher.stdout is not None
        lines = [watcher.stdout.readline()]
        reader = threading.Thread(target=lines.extend, args=[watcher.stdout])
        reader.start()
        try:
            yield
        finally:
            watcher.terminate()
            reader.join()
    if used := [int(line) for line in lines if line.strip().isdigit()]:
        peaks["the whole card before the build"] = used[0]
        peaks["the whole card"] = max(used)


@contextmanager
def reporting_peaks(
    cluster: Cluster, backend_pid: int, report: Callable[[str], None]
) -> Iterator[None]:
    peaks: Counter[str] = Counter()
    card: Counter[str] = Counter()
    done = threading.Event()

    def watch() -> None:
        nonlocal peaks
        with cluster.connect() as connection:
            while not done.wait(SAMPLE_MS / 1e3):
                peaks |= sample(connection, backend_pid)

    watcher = threading.Thread(target=watch)
    with watching_card(card):
        watcher.start()
        try:
            yield
        finally:
            done.set()
            watcher.join()
    report(
        "peak memory: " + ", ".join(f"{name} {size:,} MB" for name, size in (peaks | card).items())
    )
