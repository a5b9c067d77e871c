"""`make demo`: one table, one index, and the same queries with and without it."""

import argparse
import re
import statistics
import time

import numpy as np

from harness import datasets, truth
from harness.cluster import Cluster, Connection, scalar
from harness.datasets import Dataset, Vectors
from harness.plans import explain, scans_index
from harness.process import HarnessError, run_main
from harness.progress import step
from harness.vectors import copy_rows_in_parallel, literal

WIDTH = 768
INDEX_QUERIES = 500
SCAN_QUERIES = 5
CREATE_INDEX = "CREATE INDEX ON items USING gpu_ivfpq (v vector_l2_ops)"
QUERY = "SELECT id FROM items ORDER BY v <-> %s LIMIT 10"


def search(connection: Connection, queries: Vectors, true_ids: truth.Ids) -> tuple[float, float]:
    """The median latency in milliseconds, and the recall."""
    seconds, found = [], []
    for vector in map(literal, queries):
        started = time.perf_counter()
        rows = connection.execute(QUERY, [vector], prepare=True).fetchall()
        seconds.append(time.perf_counter() - started)
        found.append([row_id for (row_id,) in rows])
    return 1e3 * statistics.median(seconds), truth.recall(np.array(found), true_ids[: len(found)])


def load(cluster: Cluster, dataset: Dataset) -> None:
    with step("CREATE EXTENSION ann CASCADE"):
        cluster.execute("CREATE EXTENSION ann CASCADE")
    with step(f"Loading {len(dataset.rows):,} synthetic embeddings of {WIDTH} dimensions"):
        cluster.execute(f"CREATE TABLE items (id integer, v vector({WIDTH}))")
        copy_rows_in_parallel(cluster, dataset.rows)
        cluster.execute("VACUUM ANALYZE items")


def show_plan(connection: Connection, vector: Vectors) -> None:
    plan = re.sub(r"\[.*\]", "[...]", explain(connection, QUERY, literal(vector)))
    print(f"\n{QUERY % '$1'}\n{plan}\n")
    if not scans_index(plan, "items_v_idx"):
        raise HarnessError("The planner did not use the index.")


def compare(connection: Connection, dataset: Dataset) -> None:
    true_ids = truth.nearest(dataset.rows, dataset.queries, "l2")
    device = scalar(connection, "SELECT name FROM ann_devices")
    with step("Searching without an index"):
        scan_ms, scan_recall = search(connection, dataset.queries[:SCAN_QUERIES], true_ids)
    with step(CREATE_INDEX):
        started = time.perf_counter()
        connection.execute(CREATE_INDEX)
        build_seconds = time.perf_counter() - started
    with step("Searching with it"):
        index_ms, index_recall = search(connection, dataset.queries, true_ids)
    show_plan(connection, dataset.queries[0])
    print(f"Device           {device}")
    print(f"Index build      {build_seconds:.1f} s")
    print(f"Sequential scan  {scan_ms:7.2f} ms a query, recall@10 {scan_recall:.3f}")
    print(f"gpu_ivfpq        {index_ms:7.2f} ms a query, recall@10 {index_recall:.3f}", end="")
    print(f", {scan_ms / index_ms:.0f} times as fast")


def main() -> None:
    parser = argparse.ArgumentParser(prog="demo")
    parser.add_argument("--rows", type=int, default=50_000, help="(%(default)s)")
    parser.add_argument("--device", choices=["auto", "gpu", "cpu"], default="auto")
    options = parser.parse_args()
    if options.rows < 10:
        parser.error("--rows must be at least 10")
    dataset = datasets.embeddings(options.rows, WIDTH, query_count=INDEX_QUERIES)
    with Cluster.temporary({"ann.device": options.device, "shared_buffers": "512MB"}) as cluster:
        load(cluster, dataset)
        with cluster.connect() as connection:
            compare(connection, dataset)


if __name__ == "__main__":
    run_main(main)
