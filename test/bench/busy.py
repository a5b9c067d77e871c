"""One client's searches while another session writes or builds, and how long VACUUM takes."""

import argparse
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial

from psycopg.errors import QueryCanceled

from bench.load_generator import Load, LoadGenerator
from bench.options import METHODS, K, add_method_options, duration, positive
from bench.report import number, table
from bench.server import common_settings, graph_megabytes, processor_name
from bench.sweep import INDEX, create_index, timed
from bench.workloads import EMBEDDINGS
from harness import datasets
from harness.cluster import Cluster, Connection, scalar
from harness.datasets import Dataset, Vectors
from harness.maintenance import wait_for_maintenance
from harness.process import core_count, run_main
from harness.progress import step
from harness.vectors import copy_rows, copy_rows_in_parallel

QUERIES = 1001
SEARCH = f"SELECT id FROM items ORDER BY v <-> $1 LIMIT {K}"
SETTLING_SECONDS = 3600

Work = Callable[[Connection], object]


@contextmanager
def repeating(cluster: Cluster, work: Work) -> Iterator[None]:
    stop = threading.Event()

    def repeat(connection: Connection) -> None:
        while not stop.is_set():
            work(connection)

    with cluster.connect() as connection, ThreadPoolExecutor(1) as pool:
        running = pool.submit(repeat, connection)
        try:
            yield
        finally:
            stop.set()
            connection.cancel()
        if not isinstance(running.exception(), QueryCanceled):
            running.result()


@dataclass
class Writer:
    """Commits so many rows at a time, and pauses to stay within a rate."""

    rows: Vectors
    commit_rows: int
    rows_per_second: int
    written: int = 0
    started: float = field(default_factory=time.monotonic)

    def __call__(self, connection: Connection) -> None:
        first = self.written % len(self.rows)
        rows = self.rows[first : first + self.commit_rows]
        copy_rows(connection, rows, first_id=self.written)
        self.written += len(rows)
        time.sleep(max(self.started + self.written / self.rows_per_second - time.monotonic(), 0))


@dataclass
class Bench:
    cluster: Cluster
    db: Connection
    dataset: Dataset
    options: argparse.Namespace
    searches: list[list[str]] = field(default_factory=list)
    vacuums: list[list[str]] = field(default_factory=list)

    def measure(self, method: str) -> None:
        self._load_table()
        self.db.execute(create_index(method, "vector", "l2"))
        self.db.execute("CHECKPOINT")
        with LoadGenerator(self.cluster, Load(SEARCH, self.dataset.queries, "vector", K)) as load:
            search = partial(self._search, load, method)
            load.warm_up(1, self.options.seconds / 10)
            search("nothing", lambda _: time.sleep(0.1))
            search("a build", self._rebuild)
            self.db.execute(f"DROP INDEX IF EXISTS {INDEX}_ccnew, {INDEX}_ccold")
            spare_rows = self.dataset.rows[self.options.rows :]
            search("single inserts", Writer(spare_rows, 1, 500))
            search("COPY", Writer(spare_rows, 1000, 10_000))
            wait_for_maintenance(self.db, SETTLING_SECONDS)
            self._vacuum(method)

    def _load_table(self) -> None:
        self.db.execute("DROP TABLE IF EXISTS items")
        self.db.execute(f"CREATE TABLE items (id integer, v vector({self.dataset.rows.shape[1]}))")
        copy_rows_in_parallel(self.cluster, self.dataset.rows[: self.options.rows])
        self.db.execute("VACUUM (FREEZE, ANALYZE) items")

    def _rebuild(self, connection: Connection) -> None:
        connection.execute(f"REINDEX INDEX CONCURRENTLY {INDEX}")

    def _search(self, load: LoadGenerator, method: str, name: str, work: Work) -> None:
        with repeating(self.cluster, work):
            run = load.run(1, self.options.seconds)
            written = work.written / self.options.seconds if isinstance(work, Writer) else None
        figures = (written, run.median_ms, run.p99_ms, run.queries_per_second)
        self.searches.append([method, name, *map(number, figures)])

    def _vacuum(self, method: str) -> None:
        count = self.db.execute("DELETE FROM items WHERE id % 10 = 0").rowcount
        self.vacuums.append([method, number(count), number(timed(self.db, "VACUUM items"))])

    def report(self) -> str:
        headings = ["method", "beside", "rows/s written", "median ms", "p99 ms", "queries/s"]
        vacuums = table(["method", "rows deleted", "VACUUM s"], self.vacuums)
        return f"{table(headings, self.searches)}\n\n{vacuums}"


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="busy", description=__doc__)
    add = parser.add_argument
    add("workload", nargs="?", choices=list(EMBEDDINGS), default="emb768", help="(%(default)s)")
    add("--rows", type=positive, default=100_000, help="before any is written (%(default)s)")
    add_method_options(add, METHODS)
    add("--seconds", type=duration, default=5.0, help="for each measurement (%(default)s)")
    return parser.parse_args()


def main() -> None:
    options = parse_options()
    width, latent_width = EMBEDDINGS[options.workload]
    data = datasets.embeddings(
        2 * options.rows, width, latent_width=latent_width, query_count=QUERIES
    )
    settings = common_settings(data.rows.shape, options.device, options.methods) | {
        "maintenance_work_mem": f"{graph_megabytes(*data.rows.shape)}MB",
        "hnsw.ef_search": 200,
        "enable_seqscan": "off",
    }
    with Cluster.temporary(settings) as cluster, cluster.connect() as db:
        db.execute("CREATE EXTENSION ann CASCADE")
        device = scalar(db, "SELECT name FROM ann_devices")
        bench = Bench(cluster, db, data, options)
        try:
            for method in options.methods:
                with step(f"Measuring {method}"):
                    bench.measure(method)
        finally:
            print(f"\n- {options.rows:,} x {width}, LIMIT {K}")
            print(f"- {core_count()} cores of {processor_name()}; ann on {device}\n")
            print(bench.report())


if __name__ == "__main__":
    run_main(main)
