"""Build time and one client's latency for every operator class, beside pgvector and no index."""

import argparse
from dataclasses import dataclass

import numpy as np
from psycopg.errors import InvalidParameterValue

from bench.load_generator import Load, LoadGenerator
from bench.options import METHODS, PEER, K, add_method_options, duration, positive
from bench.report import number, table
from bench.server import LOADING_SETTINGS, common_settings, graph_megabytes
from bench.sweep import INDEX, create_index, timed
from harness import datasets
from harness.cluster import Cluster, Connection, scalar
from harness.datasets import Vectors
from harness.plans import explain, scans_index
from harness.process import HarnessError, run_main
from harness.progress import step
from harness.vectors import copy_rows, literal

QUERIES = 1001
JUDGED_QUERIES = 100
# From a vector to each type.
CONVERSIONS = {"vector": "{}", "halfvec": "{}::halfvec", "bit": "binary_quantize({})"}
OPERATOR = """
    SELECT oprname FROM pg_opclass JOIN pg_am ON pg_am.oid = opcmethod
        JOIN pg_amop ON amopfamily = opcfamily JOIN pg_operator ON pg_operator.oid = amopopr
    WHERE amname = %s AND opcname = %s"""
CLASSES = """
    SELECT opcname FROM pg_opclass JOIN pg_am ON pg_am.oid = opcmethod
    WHERE amname = 'gpu_flat' AND opcname ~ %s ORDER BY opcintype, pg_opclass.oid"""


@dataclass
class ClassBench:
    cluster: Cluster
    db: Connection
    queries: Vectors
    name: str
    seconds: float

    def __post_init__(self) -> None:
        self.type_name, self.metric, _ = self.name.split("_")
        self.operator = scalar(self.db, OPERATOR, "gpu_flat", self.name)

    def measure(self, names: list[str]) -> list[list[str]]:
        column = f"{CONVERSIONS[self.type_name].format('v')}::{self.type_name}"
        width = self.queries.shape[1]
        self.db.execute(f"CREATE TABLE items AS SELECT id, {column}({width}) AS v FROM source")
        self.db.execute("VACUUM (FREEZE, ANALYZE) items")
        limits = self._distances()[:, -1:]
        lines = [[self.name, "no index", "-", "-", number(self._median_ms("RESET ALL")), "-"]]
        for method in names:
            if self.db.execute(OPERATOR, [method.partition("-")[0], self.name]).rowcount:
                lines.append([self.name, method, *self._measure_index(method, limits)])
        self.db.execute("DROP TABLE items")
        return lines

    def _measure_index(self, method: str, limits: Vectors) -> list[str]:
        try:
            build = timed(self.db, create_index(method, self.type_name, self.metric))
        except InvalidParameterValue:
            return ["unsupported", "-", "-", "-"]
        if not scans_index(explain(self.db, self._sample("id", self.queries[0])), INDEX):
            raise HarnessError(f"The planner does not use {method} with {self.name}.")
        # By distance, since bit strings tie.
        recall = (self._distances() <= limits).mean()
        usual = self._median_ms("RESET ALL")
        exact = None if method == PEER else self._median_ms("SET ann.target_recall = 1")
        self.db.execute(f"DROP INDEX {INDEX}")
        return [number(build), f"{recall:.3f}", number(usual), number(exact)]

    def _search(self, output: str, vector: str) -> str:
        distance = f"v {self.operator} {CONVERSIONS[self.type_name].format(f'{vector}::vector')}"
        return f"SELECT {output or distance} FROM items ORDER BY {distance} LIMIT {K}"

    def _sample(self, output: str, query: Vectors) -> str:
        return self._search(output, f"'{literal(query)}'")

    def _distances(self) -> Vectors:
        distances = np.full((JUDGED_QUERIES, K), np.inf, np.float32)
        for line, query in zip(distances, self.queries, strict=False):
            found = [row[0] for row in self.db.execute(self._sample("", query))]
            line[: len(found)] = found
        return distances

    def _median_ms(self, setting: str) -> float:
        load = Load(self._search("id", "$1"), self.queries, "vector", K)
        with LoadGenerator(self.cluster, load) as generator:
            generator.begin_point(setting)
            return generator.warm_latency_ms(self.seconds)


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="classes", description=__doc__)
    add = parser.add_argument
    add("classes", nargs="?", default="", help="a regular expression, such as 'l1|bit' (all)")
    add("--rows", type=positive, default=50_000, help="(%(default)s)")
    add("--width", type=positive, default=384, help="(%(default)s)")
    add_method_options(add, METHODS)
    add("--ef-search", type=positive, default=100, help="hnsw.ef_search (%(default)s)")
    add("--seconds", type=duration, default=0.2, help="for each measurement (%(default)s)")
    return parser.parse_args()


def main() -> None:
    options = parse_options()
    data = datasets.embeddings(options.rows, options.width, query_count=QUERIES)
    settings = common_settings(data.rows.shape, options.device, options.methods)
    settings |= LOADING_SETTINGS | {
        "maintenance_work_mem": f"{graph_megabytes(*data.rows.shape)}MB",
        "hnsw.ef_search": options.ef_search,
    }
    lines = []
    with Cluster.temporary(settings) as cluster, cluster.connect() as db:
        db.execute("CREATE EXTENSION ann CASCADE; TABLE ann_devices")
        db.execute("CREATE TABLE source (id integer, v vector)")
        copy_rows(db, data.rows, table="source")
        try:
            for (name,) in db.execute(CLASSES, [options.classes]).fetchall():
                with step(f"Measuring {name}"):
                    bench = ClassBench(cluster, db, data.queries, name, options.seconds)
                    lines += bench.measure(options.methods)
        finally:
            print(table(["class", "method", "build s", "recall", "median ms", "exact ms"], lines))


if __name__ == "__main__":
    run_main(main)
