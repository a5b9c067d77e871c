"""Drives the C client in client/."""

import subprocess
from contextlib import suppress
from dataclasses import dataclass

import numpy as np

from harness import truth
from harness.cluster import Cluster
from harness.datasets import Vectors
from harness.installation import build_dir
from harness.process import HarnessError
from harness.vectors import to_wire

UNANSWERED = -2
MOST_WARM_UP_ROUNDS = 8


@dataclass
class Measurement:
    queries_per_second: float
    median_ms: float
    p99_ms: float


@dataclass
class Load:
    query: str
    vectors: Vectors
    type_name: str
    k: int
    connections: int = 1
    threads: int = 1


class LoadGenerator:
    def __init__(self, cluster: Cluster, load: Load) -> None:
        self._threads = load.threads
        count = len(load.vectors)
        queries, answers = cluster.sandbox.folder / "queries", cluster.sandbox.folder / "answers"
        to_wire(load.vectors, load.type_name).tofile(queries)
        self._answers = np.memmap(answers, np.int32, mode="w+", shape=(count, load.k))
        program = build_dir() / "bench-client"
        arguments = [cluster.conninfo(), load.connections, load.query, queries, count, answers]
        self._process = subprocess.Popen(
            [program, *map(str, arguments)],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            bufsize=0,
            env=cluster.environment(),
        )

    def __enter__(self) -> "LoadGenerator":
        return self

    def __exit__(self, *_: object) -> None:
        self._process.terminate()
        self._process.communicate()

    def begin_point(self, statement: str) -> None:
        """Runs the statement on every connection, and forgets the answers so far."""
        self._ask(f"sql {statement}")
        self._answers[:] = UNANSWERED

    def run(self, clients: int, seconds: float) -> Measurement:
        reply = self._ask(f"run {clients} {min(clients, self._threads)} {seconds}")
        queries, elapsed, median_us, p99_us = map(float, reply.split())
        return Measurement(queries / elapsed, median_us / 1e3, p99_us / 1e3)

    def warm_up(self, clients: int, seconds: float) -> None:
        """Runs until throughput stops rising, as backends map the buffers that they read."""
        speeds: list[float] = []
        for _ in range(MOST_WARM_UP_ROUNDS):
            speeds.append(self.run(clients, seconds).queries_per_second)
            # One round that is no faster may be noise.
            if len(speeds) > 2 and max(speeds[-2:]) < 1.02 * max(speeds[:-2]):
                return

    def warm_latency_ms(self, seconds: float) -> float:
        """One client's median, in the second of two runs of this length."""
        first = self.run(1, seconds).median_ms
        # A query that takes longer than the run is its own warm-up.
        return first if first >= 1e3 * seconds else self.run(1, seconds).median_ms

    def recall(self, true_ids: truth.Ids) -> tuple[float, int]:
        """The recall of the queries answered at this point, and their number."""
        answered = self._answers[:, 0] != UNANSWERED
        found = self._answers[answered].astype(np.int64)
        return truth.recall(found, true_ids[answered]), len(found)

    def _ask(self, command: str) -> str:
        commands, replies = self._process.stdin, self._process.stdout
        assert commands is not None
        assert replies is not None
        with suppress(BrokenPipeError):
            commands.write(f"{command}\n".encode())
        reply: bytes = replies.readline()
        if not reply:
            raise HarnessError("The benchmark's client stopped.")
        return reply.decode()
