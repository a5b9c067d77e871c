"""Waiting for ann's background worker."""

import time

from harness.cluster import Connection, scalar, wait_until

WORKERS = "SELECT count(*) FROM pg_stat_activity WHERE backend_type = 'ann maintenance'"
# A worker that has been asked for takes a moment to appear.
START_SECONDS = 0.3


def wait_for_maintenance(connection: Connection, seconds: float = 120) -> None:
    idle_since = time.monotonic()

    def is_settled() -> bool:
        nonlocal idle_since
        if scalar(connection, WORKERS) > 0:
            idle_since = time.monotonic()
        return time.monotonic() - idle_since > START_SECONDS

    wait_until(is_settled, "maintenance ended", seconds)
