"""Insert throughput with and without an index, and how an index created empty settles."""

import argparse
import multiprocessing
import time
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass, field
from multiprocessing.synchronize import Barrier

import numpy as np

from bench import options as choices
from bench.report import number, table
from bench.server import MEGABYTE, common_settings, graph_megabytes, processor_name
from bench.workloads import EMBEDDINGS
from harness import datasets, truth
from harness.cluster import Cluster, Connection, scalar
from harness.datasets import Dataset, Vectors
from harness.maintenance import wait_for_maintenance
from harness.plans import explain, scans_index
from harness.process import HarnessError, core_count, run_main
from harness.progress import step
from harness.vectors import COPY_HEADER, COPY_TRAILER, copy_tuples, drain, literal

NO_INDEX = "no index"
TRANSACTION_ROWS = 1000
WRITE_ROWS = 100
# A lone client inserts this share of the rows.
LONE_SHARE = 8
QUERIES = 200
SETTLING_SECONDS = 3600
SEARCH = f"SELECT id FROM items ORDER BY v <-> %s LIMIT {choices.K}"

# What forked clients inherit.
job: tuple[str, Vectors, Barrier]


def encode_transaction(rows: Vectors, first: int) -> list[bytes]:
    end = min(first + TRANSACTION_ROWS, len(rows))
    starts = range(first, end, WRITE_ROWS)
    pieces = [copy_tuples(rows[at : min(at + WRITE_ROWS, end)], at, "vector") for at in starts]
    return [COPY_HEADER, *pieces, COPY_TRAILER]


def run_client(client: int) -> tuple[float, float]:
    """Sends every nth transaction, and returns when it began and ended."""
    conninfo, rows, barrier = job
    firsts = range(client * TRANSACTION_ROWS, len(rows), barrier.parties * TRANSACTION_ROWS)
    transactions = [encode_transaction(rows, first) for first in firsts]
    with Connection.connect(conninfo, autocommit=True) as connection:
        barrier.wait(timeout=600)
        started = time.monotonic()
        for pieces in transactions:
            with connection.cursor().copy("COPY items FROM STDIN (FORMAT binary)") as copy:
                for piece in pieces:
                    copy.write(piece)
                    drain(connection)
        return started, time.monotonic()


def rows_per_second(cluster: Cluster, rows: Vectors, clients: int) -> float:
    global job
    forking = multiprocessing.get_context("fork")
    job = (cluster.conninfo(), rows, forking.Barrier(clients))
    with ProcessPoolExecutor(clients, forking) as pool:
        starts, ends = zip(*pool.map(run_client, range(clients)), strict=True)
    return float(len(rows) / (max(ends) - min(starts)))


@dataclass
class Bench:
    cluster: Cluster
    db: Connection
    dataset: Dataset
    clients: int
    true_ids: truth.Ids
    rates: dict[str, tuple[float, float]] = field(default_factory=dict)
    qualities: list[list[str]] = field(default_factory=list)

    def fill(self, method: str, row_count: int, clients: int) -> float:
        width = self.dataset.rows.shape[1]
        self.db.execute("DROP TABLE IF EXISTS items")
        self.db.execute(f"CREATE TABLE items (id integer, v vector({width}))")
        if method != NO_INDEX:
            self.db.execute(f"CREATE INDEX items_v ON items USING {method} (v vector_l2_ops)")
        self.db.execute("CHECKPOINT")
        return rows_per_second(self.cluster, self.dataset.rows[:row_count], clients)

    def measure(self, method: str, lone_rows: int, shared_rows: int) -> None:
        with step(f"Inserting with {method}"):
            lone = self.fill(method, lone_rows, 1)
            self.rates[method] = (lone, self.fill(method, shared_rows, self.clients))

    def settle(self, method: str) -> None:
        with step(f"Letting {method} settle, then building it afresh"):
            started = time.monotonic()
            wait_for_maintenance(self.db, SETTLING_SECONDS)
            self._judge(method, "settled", time.monotonic() - started)
            started = time.monotonic()
            self.db.execute("REINDEX INDEX items_v")
            self._judge(method, "fresh", time.monotonic() - started)

    def _judge(self, method: str, how: str, seconds: float) -> None:
        queries = [literal(query) for query in self.dataset.queries]
        if not scans_index(explain(self.db, SEARCH, queries[0]), "items_v"):
            raise HarnessError(f"The planner does not use the {method} index.")
        found = [[row[0] for row in self.db.execute(SEARCH, [query])] for query in queries]
        # The server's own time, since sending a vector as text would hide any difference.
        timed = f"EXPLAIN (ANALYZE, TIMING off, FORMAT json) {SEARCH}"
        times = [scalar(self.db, timed, query)[0]["Execution Time"] for query in queries]
        shape = "SELECT segments, log_rows, pg_relation_size(index) FROM ann_indexes"
        segments, log_rows, size = self.db.execute(shape).fetchall()[0]
        recall = truth.recall(np.array(found), self.true_ids)
        figures = map(number, (seconds, float(np.median(times)), size / MEGABYTE))
        self.qualities.append([method, how, f"{recall:.3f}", *figures, f"{segments}+{log_rows}"])

    def report(self) -> str:
        def row(method: str, lone: float, shared: float) -> list[str]:
            return [method, number(lone), number(shared), f"{shared / self.rates[NO_INDEX][1]:.2f}"]

        headings = ["rows/s", "1 client", f"{self.clients} clients", "of no index"]
        rates = table(headings, [row(method, *pair) for method, pair in self.rates.items()])
        headings = ["method", "index", "recall", "took s", "median ms", "MB", "segments+log rows"]
        return f"{rates}\n\n{table(headings, self.qualities)}"


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="inserts", description=__doc__)
    add, count = parser.add_argument, choices.positive
    add("workload", nargs="?", choices=list(EMBEDDINGS), default="emb768", help="(%(default)s)")
    add("--rows", type=count, default=128_000, help="for all clients together (%(default)s)")
    add("--clients", type=count, default=16, help="beside a single client (%(default)s)")
    choices.add_method_options(add, choices.OWN_METHODS, choices.METHODS)
    add("--peer-rows", type=count, default=2000, help="for hnsw, which is slow (%(default)s)")
    add("--set", type=choices.assignment, action="append", default=[], help="a server setting")
    options = parser.parse_args()
    if options.rows < TRANSACTION_ROWS:
        parser.error(f"--rows must be at least {TRANSACTION_ROWS}")
    return options


def settings(dataset: Dataset, options: argparse.Namespace) -> dict[str, object]:
    values = common_settings(dataset.rows.shape, options.device, options.methods) | {
        "max_connections": options.clients + 20,
        "max_parallel_workers": core_count(),
        "max_parallel_maintenance_workers": core_count() - 1,
        "enable_seqscan": "off",
        # WAL files are reused, as on a server that has run for a while.
        "min_wal_size": f"{4 * graph_megabytes(*dataset.rows.shape)}MB",
    }
    return values | dict(options.set)


def run(bench: Bench, options: argparse.Namespace) -> None:
    lone_rows = max(options.rows // LONE_SHARE, TRANSACTION_ROWS)
    with step("Warming up buffers, WAL files and the engine"):
        bench.fill("gpu_flat", options.rows, options.clients)
    bench.measure(NO_INDEX, lone_rows, options.rows)
    for method in options.methods:
        if method == choices.PEER:
            shared_rows = max(options.peer_rows, options.clients * TRANSACTION_ROWS)
            bench.measure(method, options.peer_rows, shared_rows)
        else:
            bench.measure(method, lone_rows, options.rows)
            bench.settle(method)


def main() -> None:
    options = parse_options()
    width, latent_width = EMBEDDINGS[options.workload]
    with step(f"Preparing {options.workload}"):
        data = datasets.embeddings(
            options.rows, width, latent_width=latent_width, query_count=QUERIES
        )
        true_ids = truth.nearest(data.rows, data.queries, "l2", choices.K)
    with Cluster.temporary(settings(data, options)) as cluster, cluster.connect() as db:
        db.execute("CREATE EXTENSION ann CASCADE")
        device = scalar(db, "SELECT name FROM ann_devices")
        bench = Bench(cluster, db, data, options.clients, true_ids)
        try:
            run(bench, options)
        finally:
            print(
                f"\n- {options.rows:,} x {width}, binary COPY of {TRANSACTION_ROWS} rows a commit"
            )
            print(f"- {core_count()} cores of {processor_name()}; ann on {device}\n")
            print(bench.report())


if __name__ == "__main__":
    run_main(main)
