"""ann for ann-benchmarks. README.md says how to run it."""

import os
import uuid
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import psycopg
from pgvector.psycopg import register_vector

from ..base.module import BaseANN

# From a metric of ann-benchmarks to the operator and its class.
METRICS = {"euclidean": ("<->", "vector_l2_ops"), "angular": ("<=>", "vector_cosine_ops")}
# Wider rows do not fit in a page.
MAX_INLINE_WIDTH = 2000
CORES = len(os.sched_getaffinity(0))


def connect() -> psycopg.Connection:
    return psycopg.connect(os.environ.get("ANN_CONNINFO", ""), autocommit=True)


class PgAnn(BaseANN):
    def __init__(self, metric: str, method: str) -> None:
        if metric not in METRICS:
            raise ValueError(f"The metric must be {' or '.join(METRICS)}, not {metric}.")
        self._operator, self._operator_class = METRICS[metric]
        self._method = method
        self._target_recall = None
        self._table = f"ann_benchmarks_{uuid.uuid4().hex}"
        self._db = connect()
        self._db.execute("CREATE EXTENSION IF NOT EXISTS ann CASCADE")
        (self._device,) = self._db.execute("SELECT name FROM ann_devices").fetchone()
        # Single queries use the first; a batch uses them all.
        self._connections = [self._db, *(connect() for _ in range(CORES - 1))]
        for db in self._connections:
            register_vector(db)

    def fit(self, rows: np.ndarray) -> None:
        self._load(rows)
        self._db.execute(f"SET max_parallel_maintenance_workers = {CORES - 1}")
        self._db.execute(
            f"CREATE INDEX {self._table}_idx ON {self._table}"
            f" USING {self._method} (embedding {self._operator_class})"
        )
        self._db.execute("SELECT ann_prewarm(%s)", [f"{self._table}_idx"])

    def set_query_arguments(self, target_recall: float) -> None:
        self._target_recall = target_recall
        for db in self._connections:
            db.execute("SELECT set_config('ann.target_recall', %s, false)", [str(target_recall)])

    def query(self, query: np.ndarray, count: int) -> list[int]:
        rows = self._db.execute(self._nearest("%b", count), [query], prepare=True, binary=True)
        return [row[0] for row in rows]

    def batch_query(self, queries: np.ndarray, count: int) -> None:
        statement = f"""
            SELECT array_agg(id)
            FROM unnest(%b::vector[]) WITH ORDINALITY AS queries (query, number),
                 LATERAL ({self._nearest("query", count)}) AS found
            GROUP BY number ORDER BY number
        """

        def search(db: psycopg.Connection, share: np.ndarray) -> list[list[int]]:
            return [row[0] for row in db.execute(statement, [list(share)], binary=True)]

        shares = np.array_split(queries, min(CORES, len(queries)))
        with ThreadPoolExecutor(CORES) as pool:
            self._results = [
                ids for found in pool.map(search, self._connections, shares) for ids in found
            ]

    def get_batch_results(self) -> list[list[int]]:
        return self._results

    def get_memory_usage(self) -> float:
        """The index's size in kB. The table holds the vectors besides."""
        size = "SELECT coalesce(pg_relation_size(to_regclass(%s)), 0)"
        return self._db.execute(size, [f"{self._table}_idx"]).fetchone()[0] / 1024

    def done(self) -> None:
        self._db.execute(f"DROP TABLE IF EXISTS {self._table}")
        for db in self._connections:
            db.close()

    def __str__(self) -> str:
        effort = "" if self._target_recall is None else f", target_recall={self._target_recall}"
        return f"PgAnn({self._method}{effort}, {self._device})"

    def _nearest(self, query: str, count: int) -> str:
        return (
            f"SELECT id FROM {self._table}"
            f" ORDER BY embedding {self._operator} {query} LIMIT {count:d}"
        )

    def _load(self, rows: np.ndarray) -> None:
        width = rows.shape[1]
        storage = "PLAIN" if width <= MAX_INLINE_WIDTH else "EXTERNAL"
        self._db.execute(
            f"CREATE TABLE {self._table} (id int, embedding vector({width}) STORAGE {storage})"
        )
        with self._db.cursor().copy(f"COPY {self._table} FROM STDIN (FORMAT binary)") as copy:
            copy.set_types(["int4", "vector"])
            for numbered_row in enumerate(rows):
                copy.write_row(numbered_row)
        self._db.execute(f"VACUUM ANALYZE {self._table}")
