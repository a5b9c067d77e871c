"""Many searches in one statement, in one process and with parallel workers."""

import time

import numpy as np

from bench.options import K
from bench.results import BatchResult
from harness import truth
from harness.cluster import Cluster, scalar
from harness.datasets import Dataset
from harness.plans import explain
from harness.process import HarnessError, core_count
from harness.vectors import OPERATORS, copy_rows

JUDGED_QUERIES = 2000


def load_queries(cluster: Cluster, dataset: Dataset, type_name: str, count: int) -> None:
    """The workload's queries and then its rows, which repeat only if there are too few."""
    distinct = np.concatenate([dataset.queries, dataset.rows[:count]])
    rows = np.resize(distinct, (count, distinct.shape[1]))
    with cluster.connect() as connection:
        connection.execute(f"CREATE TABLE queries (id integer, v {type_name}({rows.shape[1]}))")
        copy_rows(connection, rows, table="queries", type_name=type_name)
        connection.execute("VACUUM (FREEZE, ANALYZE) queries")


def measure(cluster: Cluster, metric: str, true_ids: truth.Ids, count: int) -> BatchResult:
    nearest = f"SELECT id FROM items ORDER BY v {OPERATORS[metric]} q.v LIMIT {K}"
    statement = f"SELECT sum(n.id) FROM queries q, LATERAL ({nearest}) n"
    judged = min(JUDGED_QUERIES, len(true_ids), count)

    def queries_per_second(workers: int) -> float:
        connection.execute(f"SET max_parallel_workers_per_gather = {workers}")
        connection.execute(f"SET max_parallel_workers = {workers}")
        if "AnnBatch" not in explain(connection, statement):
            raise HarnessError("The planner does not batch the searches.")
        started = time.perf_counter()
        scalar(connection, statement)
        return count / (time.perf_counter() - started)

    with cluster.connect() as connection:
        found: dict[int, list[int]] = dict(
            connection.execute(f"SELECT id, array({nearest}) FROM queries q WHERE id < {judged}")
        )
        recall = truth.recall(np.array([found[i] for i in range(judged)]), true_ids[:judged])
        workers = core_count() - 1
        return BatchResult(recall, *map(queries_per_second, (0, 0, workers, workers)))
