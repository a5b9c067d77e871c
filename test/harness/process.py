"""Running other programs, and ending this one tidily."""

import os
import signal
import subprocess
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NoReturn

import psycopg


class HarnessError(Exception):
    """A failure whose message says enough without a traceback."""


def core_count() -> int:
    return len(os.sched_getaffinity(0))


def output_of(command: Sequence[str | Path], **options: Any) -> str:  # noqa: ANN401
    """Runs a command that must succeed."""
    done = subprocess.run(command, capture_output=True, text=True, check=False, **options)
    if done.returncode != 0:
        raise HarnessError(f"{Path(command[0]).name} failed:\n{done.stdout}{done.stderr}")
    return str(done.stdout)


def interrupt_on_termination() -> None:
    """Makes SIGTERM and SIGHUP unwind like Ctrl-C, so that servers stop and folders go."""
    for number in (signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, signal.default_int_handler)


def run_main(main: Callable[[], int | None]) -> NoReturn:
    interrupt_on_termination()
    try:
        sys.exit(main())
    except (HarnessError, psycopg.Error) as error:
        sys.exit(f"error: {error}")
    except KeyboardInterrupt:
        sys.exit(130)
