"""Tells the user what is going on."""

import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

import psycopg

REPORT_EVERY_SECONDS = 15


@contextmanager
def step(title: str, status: Callable[[], str] = lambda: "still working") -> Iterator[None]:
    """Prints the title, the status now and then, and the time taken."""
    started = time.monotonic()
    finished = threading.Event()

    def report() -> None:
        while not finished.wait(REPORT_EVERY_SECONDS):
            # If the server is gone, the step itself says so.
            with suppress(psycopg.OperationalError):
                print(f"\n  {time.monotonic() - started:.0f} s: {status()}", end=" ...", flush=True)

    print(title, end=" ...", flush=True)
    threading.Thread(target=report, daemon=True).start()
    try:
        yield
    finally:
        finished.set()
        print(f" {time.monotonic() - started:.1f} s", flush=True)
